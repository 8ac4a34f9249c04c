//! Where a GGUF keeps the weights that the models call by their published names.

use laguna_compiler::config::{Config, ModelConfig};
use laguna_compiler::tensors::{Matrix, Vector};

use crate::LoadError;
use crate::checkpoint::files::{Element, Tensor, TensorFiles};
use crate::checkpoint::matrix::StoredMatrix;
use crate::repack::{Encoding, Ggml};

const HEAD: &str = "output.weight";
/// Llama 3's scaling, as a divisor for each frequency.
pub(crate) const ROPE_FACTORS: &str = "rope_freqs.weight";

/// A published name as its layer, if it is in one, and the rest, without `model.` and `.weight`.
fn split(name: &str) -> (Option<usize>, &str) {
    let name = name.trim_start_matches("model.").trim_end_matches(".weight");
    let in_layer = name.strip_prefix("layers.").and_then(|rest| rest.split_once('.'));
    in_layer.map_or((None, name), |(layer, rest)| (layer.parse().ok(), rest))
}

fn gguf_name(layer: Option<usize>, published: &str) -> String {
    let name = match published {
        "embed_tokens" => "token_embd.weight",
        "lm_head" => HEAD,
        "norm" => "output_norm.weight",
        "fc" => "fc.weight",
        "hidden_norm" => "enc.output_norm.weight",
        "aux_hidden_norms" => "enc.aux_norm.weight",
        "input_layernorm" => "attn_norm.weight",
        "post_attention_layernorm" => "ffn_norm.weight",
        "self_attn.qkv_proj" => "attn_qkv.weight",
        "self_attn.q_proj" => "attn_q.weight",
        "self_attn.k_proj" => "attn_k.weight",
        "self_attn.v_proj" => "attn_v.weight",
        "self_attn.o_proj" => "attn_output.weight",
        "self_attn.g_proj" => "attn_gate.weight",
        "self_attn.q_norm" => "attn_q_norm.weight",
        "self_attn.k_norm" => "attn_k_norm.weight",
        "mlp.gate_proj" => "ffn_gate.weight",
        "mlp.up_proj" => "ffn_up.weight",
        "mlp.down_proj" => "ffn_down.weight",
        "mlp.gate" => "ffn_gate_inp.weight",
        "mlp.experts.e_score_correction_bias" => "exp_probs_b.bias",
        "mlp.experts.gate_proj" => "ffn_gate_exps.weight",
        "mlp.experts.up_proj" => "ffn_up_exps.weight",
        "mlp.experts.down_proj" => "ffn_down_exps.weight",
        "mlp.shared_expert.gate_proj" => "ffn_gate_shexp.weight",
        "mlp.shared_expert.up_proj" => "ffn_up_shexp.weight",
        "mlp.shared_expert.down_proj" => "ffn_down_shexp.weight",
        other => unreachable!("no model has a weight called {other}"),
    };
    layer.map_or_else(|| name.to_owned(), |layer| format!("blk.{layer}.{name}"))
}

/// For a member of a stack, such as `mlp.experts.7.up_proj`: the stack's name, and the index.
fn unstack(name: &str) -> (String, Option<usize>) {
    let is_index = |part: &&str| part.starts_with(|first: char| first.is_ascii_digit());
    let (index, rest): (Vec<&str>, Vec<&str>) = name.split('.').partition(is_index);
    (rest.join("."), index.first().and_then(|index| index.parse().ok()))
}

/// NVFP4 that was converted from safetensors keeps each expert's global scale in another tensor.
fn with_scale<'a>(
    files: &'a TensorFiles,
    weight: Tensor<'a>,
    first_row: usize,
    expert: usize,
) -> Result<StoredMatrix<'a>, LoadError> {
    let scales = (weight.element == Element::Ggml(Ggml::Nvfp4))
        .then(|| files.get(&weight.name.replace(".weight", ".scale")));
    let Some(scales) = scales.flatten() else { return StoredMatrix::plain(weight, first_row) };
    let (experts, columns) = match *weight.shape {
        [experts, _, columns] => (experts, columns),
        ref shape => (1, shape.last().copied().unwrap_or(1)),
    };
    scales.expect_shape(&[experts])?;
    let factor = scales.row(0)?.get(expert).copied().unwrap_or(1.0);
    if !(factor.is_normal() && factor > 0.0) {
        return Err(scales.error(format_args!("holds {factor}, but must be positive")));
    }
    let encoding = Encoding::ScaledGgmlNvfp4(factor);
    Ok(StoredMatrix::new(weight, columns as u32, encoding, first_row, vec![scales]))
}

pub(crate) fn matrix<'a>(
    files: &'a TensorFiles,
    config: &ModelConfig,
    matrix: &Matrix,
) -> Result<StoredMatrix<'a>, LoadError> {
    const QKV: [&str; 3] = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"];
    let (layer, module) = split(&matrix.module);
    let (rows, columns) = (matrix.row_count() as usize, matrix.columns as usize);
    let whole = |module: &str| {
        let tensor = files.require(&gguf_name(layer, module))?;
        tensor.expect_shape(&[rows, columns])?;
        with_scale(files, tensor, 0, 0)
    };
    let Some(own) = layer.map(|layer| &config.layers[layer]) else { return whole(module) };

    if let (stack, Some(expert)) = unstack(module) {
        let tensor = files.require(&gguf_name(layer, &stack))?;
        tensor.expect_shape(&[own.mlp.expert_count() as usize, rows, columns])?;
        return with_scale(files, tensor, expert * rows, expert);
    }

    // A drafter's checkpoint stacks queries, keys and values, and a GGUF of any model may.
    let (q, kv) = (own.heads * config.head_dim, config.kv_heads * config.head_dim);
    let starts = [0, q, q + kv];
    let part = match module {
        "self_attn.qkv_proj" => starts.iter().position(|&start| start == matrix.rows.start),
        module => QKV.iter().position(|&part| part == module),
    };
    let Some(part) = part else { return whole(module) };
    let stored = match files.get(&gguf_name(layer, "self_attn.qkv_proj")) {
        Some(stacked) => {
            stacked.expect_shape(&[(q + 2 * kv) as usize, columns])?;
            with_scale(files, stacked, starts[part] as usize, 0)?
        }
        None => whole(QKV[part])?,
    };
    // llama.cpp rotates Llama's neighbouring channels, so its converter interleaves a head's halves.
    let is_interleaved = config.architecture.attends_as_llama() && part < 2;
    Ok(if is_interleaved { stored.interleaved(config.head_dim) } else { stored })
}

/// The tensor that holds a vector, and the row of it.
pub(crate) fn vector<'a>(
    files: &'a TensorFiles,
    config: &Config,
    vector: &Vector,
) -> Result<(Tensor<'a>, usize), LoadError> {
    let (layer, name) = split(&vector.name);
    let (name, index) = unstack(name);
    let tensor = files.require(&gguf_name(layer, &name))?;
    match (index, config) {
        (Some(_), Config::Drafter(drafter)) => {
            tensor.expect_shape(&[drafter.captures.len(), vector.len as usize])?;
        }
        _ => tensor.expect_shape(&[vector.len as usize])?,
    }
    Ok((tensor, index.unwrap_or(0)))
}

pub(crate) fn gate_rows(files: &TensorFiles, layer: usize) -> Option<usize> {
    files.get(&gguf_name(Some(layer), "self_attn.g_proj"))?.shape.first().copied()
}

/// Completes a Llama's or a Granite's config with what only its tensors say.
pub(crate) fn settle_llama(files: &TensorFiles, config: &mut ModelConfig) -> Result<(), LoadError> {
    config.tied_embeddings = files.get(HEAD).is_none();
    let Some(tensor) = files.get(ROPE_FACTORS) else { return Ok(()) };
    let pairs = config.head_dim as usize / 2;
    tensor.expect_shape(&[pairs])?;
    let factors = tensor.row(0)?;
    if let Some(bad) = factors.iter().find(|factor| !factor.is_normal() || **factor < 0.0) {
        return Err(tensor.error(format_args!("holds {bad}, but its factors must be positive")));
    }
    config.layers.iter_mut().for_each(|layer| layer.rope.slow_down(&factors));
    Ok(())
}
