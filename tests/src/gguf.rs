//! Writes GGUF files, and converts checkpoints as llama.cpp does, for tests from a bare clone.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use half::bf16;
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use crate::Tensors;

/// A GGUF in memory.
#[derive(Clone)]
pub struct Gguf {
    pub keys: Map<String, Value>,
    /// By name: the ggml type, the shape with the slowest dimension first, and the bytes.
    pub tensors: BTreeMap<String, (u32, Vec<usize>, Vec<u8>)>,
    /// Numbers are written in 64 bits, not 32.
    pub wide: bool,
}

/// What each part of a published name becomes, tried in this order.
#[rustfmt::skip]
const RENAMED: [(&str, &str); 23] = [
    ("block_sparse_moe.router.layer", "ffn_gate_inp"), ("block_sparse_moe.input_linear", "ffn_gate_up_exps"),
    ("block_sparse_moe.output_linear", "ffn_down_exps"),
    ("model.", ""), ("layers.", "blk."), ("embed_tokens", "token_embd"), ("lm_head", "output"),
    ("aux_hidden_norms", "enc.aux_norm"), ("hidden_norm", "enc.output_norm"),
    ("input_layernorm", "attn_norm"), ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.g_proj", "attn_gate"), ("self_attn.o_proj", "attn_output"), ("self_attn.", "attn_"),
    ("mlp.experts.e_score_correction_bias", "exp_probs_b.bias"), ("mlp.gate.", "ffn_gate_inp."),
    ("mlp.experts.", "exps:"), ("mlp.shared_expert.", "shexp:"), ("mlp.", "ffn_"), ("_proj", ""),
    ("exps:gate", "ffn_gate_exps"), ("exps:up", "ffn_up_exps"), ("exps:down", "ffn_down_exps"),
];

fn read_json(path: PathBuf) -> Option<Value> {
    Some(std::fs::read_to_string(path).ok()?.parse().expect("the file is JSON"))
}

impl Gguf {
    pub const F32: u32 = 0;
    pub const Q8_0: u32 = 8;
    pub const BF16: u32 = 30;

    /// From a folder with one safetensors file of floats: a Laguna, its drafter, a Llama or a Granite.
    pub fn convert(folder: &Path) -> Self {
        let config = read_json(folder.join("config.json")).expect("a config");
        let (architecture, own) = architecture_keys(&config);
        let mut gguf = Self { keys: Map::new(), tensors: BTreeMap::new(), wide: false };
        gguf.set("general.architecture", architecture);
        own.into_iter().for_each(|(key, value)| gguf.set(&format!("{architecture}.{key}"), value));
        gguf.add_tokenizer();
        gguf.add_tensors(Tensors::read(&folder.join("model.safetensors")), &config);
        gguf
    }

    /// Null removes the key.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        match value.into() {
            Value::Null => self.keys.remove(key),
            value => self.keys.insert(key.to_owned(), value),
        };
    }

    /// The one that the golden cases share.
    fn add_tokenizer(&mut self) {
        let folder = crate::golden("s-bf16");
        let tokenizer = read_json(folder.join("tokenizer.json")).expect("a tokenizer");
        let vocabulary = tokenizer["model"]["vocab"].as_object().expect("a vocabulary");
        let mut tokens: BTreeMap<_, _> =
            vocabulary.iter().map(|(text, id)| (id.as_u64(), (json!(text), 1))).collect();
        for added in tokenizer["added_tokens"].as_array().expect("added tokens") {
            let kind = if added["special"] == true { 3 } else { 4 };
            tokens.insert(added["id"].as_u64(), (added["content"].clone(), kind));
        }
        let merges: Vec<[String; 2]> =
            serde_json::from_value(tokenizer["model"]["merges"].clone()).expect("pairs");
        let (tokens, types): (Vec<_>, Vec<_>) = tokens.into_values().unzip();
        let keys = json!({
            "model": "gpt2", "pre": "laguna", "tokens": tokens, "token_type": types, "add_bos_token": true,
            "merges": merges.iter().map(|pair| pair.join(" ")).collect::<Value>(),
            "bos_token_id": 2, "eos_token_id": 2, "eot_token_id": 24, "mask_token_id": 12,
        });
        for (key, value) in object(keys) {
            self.set(&format!("tokenizer.ggml.{key}"), value);
        }
    }

    fn add_tensors(&mut self, tensors: Tensors, config: &Value) {
        let size = |key: &str| config[key].as_u64().expect("a size") as usize;
        // Experts and the drafter's norms are stacked, in the order of their numbers.
        let unstack = |(name, tensor): (String, _)| {
            let stacks = ["experts.", "aux_hidden_norms."];
            let member = stacks.into_iter().find_map(|stack| {
                let (before, after) = name.split_once(stack)?;
                let (index, rest) = after.split_once('.')?;
                Some((format!("{before}{stack}{rest}"), index.parse::<usize>().ok()))
            });
            (member.unwrap_or((name, None)), tensor)
        };
        for ((name, index), (dtype, shape, bytes)) in
            BTreeMap::from_iter(tensors.0.into_iter().map(unstack))
        {
            let mut name = RENAMED.iter().fold(name, |name, (old, new)| name.replace(old, new));
            if let Some((layer, rest)) = name.split_once("shexp:") {
                name = format!("{layer}ffn_{}", rest.replace('.', "_shexp."));
            } else if name == "norm.weight" {
                name.insert_str(0, "output_");
            }
            let (kind, mut bytes) = match dtype {
                Dtype::BF16 if shape.len() == 2 && !name.contains("gate_inp") => {
                    (Self::BF16, bytes)
                }
                Dtype::BF16 => {
                    let values =
                        bytes.as_chunks().0.iter().map(|&x| bf16::from_le_bytes(x).to_f32());
                    (Self::F32, values.flat_map(f32::to_le_bytes).collect())
                }
                _ => (Self::F32, bytes),
            };
            let row_bytes = bytes.len() / shape[0];
            if index.is_some() {
                let empty = (kind, [&[0], &shape[..]].concat(), Vec::new());
                let stack = self.tensors.entry(name).or_insert(empty);
                stack.1[0] += 1;
                stack.2.extend(bytes);
            } else if name.contains("gate_up") {
                let halves = bytes.chunks(row_bytes / 2);
                for (skipped, part) in ["gate", "up"].into_iter().enumerate() {
                    let own = halves.clone().skip(skipped).step_by(2).flatten().copied().collect();
                    let shape = vec![shape[0], shape[1] / 2, shape[2]];
                    self.tensors.insert(name.replace("gate_up", part), (kind, shape, own));
                }
            } else if name.contains("attn_qkv") {
                let kv = size("num_key_value_heads") * size("head_dim");
                for (part, rows) in [("v", kv), ("k", kv), ("q", shape[0] - 2 * kv)] {
                    let own = bytes.split_off(bytes.len() - rows * row_bytes);
                    self.tensors
                        .insert(name.replace("qkv", part), (kind, vec![rows, shape[1]], own));
                }
            } else {
                let is_llama = ["llama", "granitemoe"]
                    .contains(&config["model_type"].as_str().unwrap_or_default());
                if is_llama && (name.contains("_q.") || name.contains("_k.")) {
                    let head_dim = size("hidden_size") / size("num_attention_heads");
                    bytes = interleave_halves(&bytes, row_bytes, head_dim);
                }
                self.tensors.insert(name, (kind, shape, bytes));
            }
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let alignment = self.keys.get("general.alignment").and_then(Value::as_u64);
        let alignment = alignment.map_or(32, |bytes| bytes.clamp(1, 4096)) as usize;
        let mut header = b"GGUF\x03\0\0\0".to_vec();
        header.extend([self.tensors.len(), self.keys.len()].map(length).as_flattened());
        for (key, value) in &self.keys {
            let (kind, bytes) = encode(value, self.wide);
            header.extend([string(key), kind.to_le_bytes().into(), bytes].concat());
        }
        let mut data = Vec::new();
        for (name, (kind, shape, bytes)) in &self.tensors {
            header.extend(string(name));
            header.extend((shape.len() as u32).to_le_bytes());
            header.extend(shape.iter().rev().copied().flat_map(length));
            header.extend(kind.to_le_bytes());
            data.resize(data.len().next_multiple_of(alignment), 0);
            header.extend(length(data.len()));
            data.extend(bytes);
        }
        header.resize(header.len().next_multiple_of(alignment), 0);
        [header, data].concat()
    }

    pub fn write(&self, path: PathBuf) -> PathBuf {
        std::fs::write(&path, self.to_bytes()).expect("room for a GGUF");
        path
    }

    /// As `STEM-00001-of-0000N.gguf` and so on. The first part has the keys and no tensors.
    pub fn write_split(&self, folder: &Path, stem: &str, count: usize) -> Vec<PathBuf> {
        let part = |index: usize| {
            let own = self.tensors.iter().enumerate().filter(|(n, _)| 1 + n % (count - 1) == index);
            let tensors = own.map(|(_, (name, tensor))| (name.clone(), tensor.clone())).collect();
            let keys = if index == 0 { self.keys.clone() } else { Map::new() };
            let mut part = Self { keys, tensors, wide: self.wide };
            part.set("split.no", index);
            part.set("split.count", count);
            part.set("split.tensors.count", self.tensors.len());
            part.write(folder.join(format!("{stem}-{:05}-of-{count:05}.gguf", index + 1)))
        };
        (0..count).map(part).collect()
    }
}

fn object(value: Value) -> Map<String, Value> {
    serde_json::from_value(value).expect("an object")
}

/// The architecture's name, and its keys without that prefix.
fn architecture_keys(config: &Value) -> (&'static str, Map<String, Value>) {
    let mut keys = object(json!({
        "block_count": config["num_hidden_layers"], "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"], "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"], "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": config["head_dim"], "attention.value_length": config["head_dim"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"], "attention.sliding_window": config["sliding_window"],
        "rope.freq_base": config["rope_theta"], "vocab_size": config["vocab_size"],
    }));
    if config["model_type"] == "llama" {
        return ("llama", keys);
    }
    if config["model_type"] == "granitemoe" {
        keys.extend(object(json!({
            "expert_count": config["num_local_experts"], "expert_used_count": config["num_experts_per_tok"],
            "embedding_scale": config["embedding_multiplier"], "attention.scale": config["attention_multiplier"],
            "residual_scale": config["residual_multiplier"], "logit_scale": config["logits_scaling"],
            "rope.freq_base": config["rope_parameters"]["rope_theta"],
        })));
        return ("granitemoe", keys);
    }
    if let Some(dflash) = config.get("dflash_config") {
        let inputs = &config["eagle_aux_hidden_state_layer_ids"];
        keys.extend(object(json!({
            "decoder_arch": "laguna", "block_size": dflash["block_size"], "target_layers": inputs,
        })));
        return ("dflash", keys);
    }
    let [full, sliding] =
        ["full_attention", "sliding_attention"].map(|kind| &config["rope_parameters"][kind]);
    let rotated = |rope: &Value| {
        let share = rope["partial_rotary_factor"].as_f64().unwrap_or(1.0);
        config["head_dim"].as_f64().map(|head_dim| (head_dim * share) as u32)
    };
    let kinds = config["layer_types"].as_array().expect("the kinds of layer");
    keys.extend(object(json!({
        "attention.head_count": config["num_attention_heads_per_layer"], "leading_dense_block_count": 1,
        "attention.sliding_window_pattern": kinds.iter().map(|kind| kind == "sliding_attention").collect::<Value>(),
        "expert_count": config["num_experts"], "expert_used_count": config["num_experts_per_tok"],
        "expert_feed_forward_length": config["moe_intermediate_size"], "expert_gating_func": 2,
        "expert_shared_feed_forward_length": config["shared_expert_intermediate_size"],
        "expert_weights_norm": true, "expert_weights_scale": config["moe_routed_scaling_factor"],
        "rope.freq_base": full["rope_theta"], "rope.dimension_count": rotated(full),
        "rope.freq_base_swa": sliding["rope_theta"], "rope.dimension_count_swa": rotated(sliding),
        "rope.scaling.type": "yarn", "rope.scaling.factor": full["factor"],
        "rope.scaling.original_context_length": full["original_max_position_embeddings"],
        "rope.scaling.yarn_beta_fast": full["beta_fast"], "rope.scaling.yarn_attn_factor": full["attention_factor"],
    })));
    ("laguna", keys)
}

fn interleave_halves(bytes: &[u8], row_bytes: usize, head_rows: usize) -> Vec<u8> {
    let pairs = bytes.chunks(head_rows * row_bytes).flat_map(|head| {
        let (first, second) = head.split_at(head.len() / 2);
        first.chunks(row_bytes).zip(second.chunks(row_bytes))
    });
    pairs.flat_map(|(first, second)| [first, second].concat()).collect()
}

fn length(length: usize) -> [u8; 8] {
    (length as u64).to_le_bytes()
}

fn string(text: &str) -> Vec<u8> {
    [&length(text.len()), text.as_bytes()].concat()
}

/// A value's type, and its bytes.
fn encode(value: &Value, wide: bool) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::Number(number) => match (number.as_i64(), number.as_f64().expect("a number")) {
            (Some(integer), _) if !wide && let Ok(narrow) = i32::try_from(integer) => {
                (5, narrow.to_le_bytes().into())
            }
            (Some(integer), _) => (11, integer.to_le_bytes().into()),
            (None, float) if wide => (12, float.to_le_bytes().into()),
            (None, float) => (6, (float as f32).to_le_bytes().into()),
        },
        Value::Array(list) => {
            let (kinds, bytes): (Vec<_>, Vec<_>) = list.iter().map(|one| encode(one, wide)).unzip();
            let kind = kinds.first().copied().unwrap_or(0).to_le_bytes();
            (9, [&kind[..], &length(list.len()), &bytes.concat()].concat())
        }
        other => (8, string(other.as_str().unwrap_or_default())),
    }
}
