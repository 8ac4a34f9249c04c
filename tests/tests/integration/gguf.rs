//! GGUF files: those that llama.cpp wrote, and conversions of the committed cases.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use half::f16;
use laguna_compiler::compile;
use laguna_device::gpu::desktop;
use laguna_runtime::{
    Blueprint, Checkpoint, DeviceSettings, Engine, ModelFiles, Request, Settings, StreamedFile,
};
use laguna_shaders::Tiling;
use laguna_tests::checks::golden::{Fusion, check_exact, check_logits, check_long_prompts};
use laguna_tests::checks::speculation::{EVERY_COUNT, Pair, check_acceptance, check_draft_logits};
use laguna_tests::{Gguf, Setup, Tensors, generate, golden, logits, max_difference, on_emulator};
use pollster::block_on;
use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::tempdir;

/// With `MORE_TYPES` and the golden cases, these have every format of weights.
const QUANTISED: &[&str] = &["gguf/mixed", "gguf/small-types", "fp8-block", "nvfp4"];
/// The IQ1, IQ2 and IQ3 types, both FP4s, Q4_1, Q5_0 and Q5_1.
const MORE_TYPES: &str = "gguf/more-types";
const GGUF: Pair = ("gguf/s-bf16", "gguf/s-dflash", 15);

#[test]
fn cpu_k_quants_fp8_and_nvfp4() {
    check_exact(Setup::CPU, Fusion::On, QUANTISED);
    check_long_prompts(Setup::CPU, &["gguf/mixed"], &[50]);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_k_quants_fp8_and_nvfp4() {
    check_exact(Setup::WGPU, Fusion::On, QUANTISED);
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn cuda_k_quants_fp8_and_nvfp4() {
    on_emulator(&[], || check_exact(Setup::CUDA, Fusion::On, QUANTISED));
}

#[test]
fn cpu_k_quants_split_by_tensor() {
    check_exact(Setup::CPU.across(2, 1), Fusion::On, &["gguf/mixed"]);
}

/// What differs from the cases above is read on the host: files in parts, and a drafter's names.
fn check_other_files(setup: Setup) {
    check_exact(setup, Fusion::On, &["gguf/mixed-split", "gguf/s-bf16"]);
    check_draft_logits(setup, true, &[GGUF]);
    check_acceptance(setup, &[GGUF], EVERY_COUNT, &[50]);
}

#[test]
#[ignore = "needs LAGUNA_TEST_DATA"]
fn cpu_files_in_parts_and_a_drafter() {
    check_other_files(Setup::CPU);
}

#[test]
#[ignore = "long; needs LAGUNA_TEST_DATA, a wgpu adapter"]
fn wgpu_files_in_parts_a_drafter_and_two_cards() {
    check_other_files(Setup::WGPU);
    check_exact(Setup::WGPU.across(2, 1), Fusion::On, &["gguf/mixed"]);
}

#[test]
#[ignore = "long; needs LAGUNA_TEST_DATA, the CUDA emulator"]
fn cuda_files_in_parts_a_drafter_and_two_cards() {
    on_emulator(&[], || {
        check_other_files(Setup::CUDA);
        check_exact(Setup::CUDA.across(2, 1), Fusion::On, &["gguf/mixed"]);
    });
}

#[test]
fn cpu_more_types() {
    for setup in [Setup::CPU, Setup::CPU.split(), Setup::CPU.across(2, 1)] {
        check_logits(setup, MORE_TYPES, 1e-3);
    }
}

/// At WebGPU's limits, where the grids take one of only eight bindings.
#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_more_types() {
    check_logits(Setup::PORTABLE, MORE_TYPES, 1e-3);
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn cuda_more_types() {
    on_emulator(&[], || check_logits(Setup::CUDA, MORE_TYPES, 2e-3));
}

#[test]
fn weights_take_within_a_tenth_of_their_files_on_a_device() {
    for folder in QUANTISED
        .iter()
        .chain(&["s-bf16", "s-w8a16", "w4a16-asym", MORE_TYPES])
        .map(|case| golden(case))
    {
        let files = std::fs::read_dir(&folder).unwrap().map(Result::unwrap);
        let weights = files.filter(|file| file.file_name().to_string_lossy().starts_with("model"));
        let in_files: u64 = weights.map(|file| file.metadata().unwrap().len()).sum();
        let (blueprint, formats) =
            Blueprint::from_names(folder.to_str().unwrap(), None, None, None).unwrap();
        let options = Settings::default().options(&blueprint).unwrap();
        let program =
            compile(&blueprint.model, &formats, &[desktop(Tiling::GPU)], &options).unwrap();
        let on_device = program.footprint().weights;
        println!("{}: {on_device} bytes on a device, {in_files} in files", folder.display());
        assert!(10 * on_device.abs_diff(in_files) <= in_files);
    }
}

fn converted(case: &str) -> Gguf {
    Gguf::convert(&golden(case))
}

fn logits_of(gguf: &Gguf) -> Vec<f32> {
    let folder = tempdir().unwrap();
    logits(&gguf.write(folder.path().join("m.gguf")))
}

struct InPieces(String, Vec<u8>);

impl StreamedFile for InPieces {
    fn name(&self) -> &str {
        &self.0
    }

    fn size(&self) -> u64 {
        self.1.len() as u64
    }

    fn read(&self, range: Range<u64>) -> std::io::Result<Vec<u8>> {
        let bytes = &self.1[range.start as usize..range.end as usize];
        assert!(bytes.len() <= 1 << 20, "a piece of {} bytes", bytes.len());
        Ok(bytes.to_vec())
    }
}

#[test]
fn files_that_are_streamed_give_the_bits_of_mapped_ones() {
    let folder = tempdir().unwrap();
    write_llama(folder.path(), false);
    let llama = Gguf::convert(folder.path()).write_split(folder.path(), "llama", 2);
    for parts in [vec![golden("gguf/mixed").join("model.gguf")], llama] {
        let part = |path: &PathBuf| {
            let name = path.file_name().unwrap().to_str().unwrap().to_owned();
            Arc::new(InPieces(name, std::fs::read(path).unwrap())) as _
        };
        let streamed = ModelFiles::streamed(parts.iter().rev().map(part).collect());
        let [streamed, mapped] = [streamed, ModelFiles::at(&parts[0])].map(|files| {
            let target = Checkpoint::from_files(&files.unwrap()).unwrap();
            let (device, mut settings) =
                (DeviceSettings::default().adopt(Setup::CPU.device()), Settings::default());
            settings.max_model_len = Some(16);
            let mut engine =
                block_on(Engine::new(device, &target, None, &settings, |_| {})).unwrap();
            let mut request = Request::new(vec![1, 2, 3, 4], 1);
            request.logprobs = Some(20);
            engine.submit(request).unwrap();
            block_on(engine.step()).unwrap().remove(0).logprobs
        });
        assert!(streamed == mapped && !mapped.is_empty());
    }
}

#[test]
fn a_target_and_a_drafter_may_each_be_in_either_container() {
    let (target, drafter) = (golden("s-bf16"), golden("s-dflash"));
    let (expected, counts) = (Tensors::expected(&target), Tensors::expected(&drafter));
    let folder = tempdir().unwrap();
    let gguf = |case: &str| converted(case).write(folder.path().join(format!("{case}.gguf")));
    let (gguf_target, gguf_drafter) = (gguf("s-bf16"), gguf("s-dflash"));
    for (target, drafter) in
        [(&gguf_target, &gguf_drafter), (&gguf_target, &drafter), (&target, &gguf_drafter)]
    {
        let mut engine =
            Setup::CPU.engine(target, Some(drafter), |s| s.num_speculative_tokens = Some(7));
        let found = generate(&mut engine, [Request::new(expected.ids("prompt_ids"), 32)]).remove(0);
        assert_eq!(found.tokens, expected.ids("greedy_ids"), "{target:?}");
        assert_eq!(found.accepted, counts.ids("spec.accepted_k7"), "{drafter:?}");
    }
}

#[test]
fn what_writers_may_choose_changes_no_logit() {
    let (usual, expected) = (converted("f16-overflow"), logits(&golden("f16-overflow")));
    let check = |what: &str, change: &dyn Fn(&mut Gguf)| {
        let mut gguf = usual.clone();
        change(&mut gguf);
        let error = max_difference(&logits_of(&gguf), &expected);
        assert!(error < 1e-4, "{what}: {error}");
    };
    check("wide numbers", &|gguf| gguf.wide = true);
    for (key, value) in [
        ("general.alignment", json!(1024)),
        ("general.nested", json!([[1], [2, 3]])),
        ("laguna.attention.sliding_window_pattern", Value::Null),
        ("laguna.attention.sliding_window_pattern", json!(2)),
        ("laguna.attention.sliding_window_pattern", json!([0, 1])),
        ("laguna.attention.head_count_kv", json!([2, 2])),
        ("laguna.feed_forward_length", json!([128, 0])),
        ("laguna.expert_shared_feed_forward_length", Value::Null),
        ("laguna.vocab_size", Value::Null),
        ("laguna.rope.scaling.yarn_attn_factor", json!(1.0)),
    ] {
        check(key, &|gguf| gguf.set(key, value.clone()));
    }
    check("stacked q, k and v", &|gguf| {
        let parts = ["q", "k", "v"].map(|part| format!("blk.1.attn_{part}.weight"));
        let [q, k, v] = parts.map(|name| gguf.tensors.remove(&name).unwrap());
        let stacked = (q.0, vec![q.1[0] + 2 * k.1[0], q.1[1]], [q.2, k.2, v.2].concat());
        gguf.tensors.insert("blk.1.attn_qkv.weight".into(), stacked);
    });
    check("a gate per element", &|gguf| {
        let (_, shape, bytes) = gguf.tensors.get_mut("blk.0.attn_gate.weight").unwrap();
        *bytes = bytes.chunks(2 * shape[1]).flat_map(|row| row.repeat(32)).collect();
        shape[0] *= 32;
    });
}

/// Every matrix of floats as Q8_0, and the same weights as F32.
fn quantised(gguf: &Gguf) -> [Gguf; 2] {
    let (mut blocks, mut floats) = (gguf.clone(), gguf.clone());
    for (name, (kind, shape, bytes)) in gguf.tensors.iter().filter(|(_, tensor)| tensor.1.len() > 1)
    {
        let size = if *kind == Gguf::BF16 { 2 } else { 4 };
        let widen =
            |x: &[u8]| f32::from_le_bytes([&[0; 4][size..], x].concat().try_into().unwrap());
        let (mut codes, mut values) = (Vec::new(), Vec::new());
        for block in bytes.chunks(size).map(widen).collect::<Vec<_>>().chunks(32) {
            let scale = f16::from_f32(block.iter().fold(0.0, |most, x| x.abs().max(most)) / 127.0);
            let own = block.iter().map(|x| (x / scale.to_f32()).round() as i8);
            codes.extend(scale.to_le_bytes().into_iter().chain(own.clone().map(i8::cast_unsigned)));
            values.extend(own.flat_map(|code| (f32::from(code) * scale.to_f32()).to_le_bytes()));
        }
        blocks.tensors.insert(name.clone(), (Gguf::Q8_0, shape.clone(), codes));
        floats.tensors.insert(name.clone(), (Gguf::F32, shape.clone(), values));
    }
    [blocks, floats]
}

#[test]
fn blocks_give_the_logits_of_their_weights() {
    let [blocks, floats] = quantised(&converted("f16-overflow")).map(|gguf| logits_of(&gguf));
    assert!(max_difference(&blocks, &floats) < 1e-3);
}

/// llama.cpp's converter writes a tensor of scales beside NVFP4 that comes from safetensors.
#[test]
fn nvfp4_is_multiplied_by_its_tensor_of_scales() {
    const NVFP4: u32 = 40;
    let (mut scaled, mut rng) = (converted("s-bf16"), fastrand::Rng::with_seed(2));
    let mut folded = scaled.clone();
    for module in ["blk.1.ffn_up_exps", "blk.1.attn_v"] {
        let shape = scaled.tensors[&format!("{module}.weight")].1.clone();
        let experts = if shape.len() == 3 { shape[0] } else { 1 };
        let (mut blocks, mut factors) = ([Vec::new(), Vec::new()], Vec::new());
        for expert in 0..experts {
            // Halving a normal FP8 number takes 8 off its bits.
            let halvings = 1 + expert as u8 % 3;
            factors.extend(0.5_f32.powi(halvings.into()).to_le_bytes());
            for _ in 0..shape.iter().product::<usize>() / experts / 64 {
                let (scales, codes) = ([0; 4].map(|_| rng.u8(32..40)), [0; 32].map(|_| rng.u8(..)));
                blocks[0].extend(scales.into_iter().chain(codes));
                blocks[1].extend(scales.map(|scale| scale - 8 * halvings).into_iter().chain(codes));
            }
        }
        for (gguf, blocks) in [&mut scaled, &mut folded].into_iter().zip(blocks) {
            gguf.tensors.insert(format!("{module}.weight"), (NVFP4, shape.clone(), blocks));
        }
        scaled.tensors.insert(format!("{module}.scale"), (Gguf::F32, vec![experts], factors));
    }
    assert_eq!(logits_of(&scaled), logits_of(&folded));
}

#[test]
fn granite_gives_the_same_logits_as_a_gguf() {
    let expected = logits(&golden("granite"));
    assert!(max_difference(&logits_of(&converted("granite")), &expected) < 1e-4);
}

/// A Llama 3 with random weights, whose tables are stretched from the 16th position on.
fn write_llama(folder: &Path, tied: bool) {
    let config = json!({
        "model_type": "llama", "vocab_size": 384, "hidden_size": 64, "intermediate_size": 32, "head_dim": 16,
        "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 256, "rope_theta": 100.0, "tie_word_embeddings": tied,
        "rope_scaling": {
            "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 16,
        },
    });
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
    let (blueprint, _) = Blueprint::from_configs(folder, None).unwrap();
    let (tensors, mut rng) = (blueprint.model.tensors(), fastrand::Rng::with_seed(1));
    let matrices = (tensors.matrices.iter()).map(|matrix| {
        (format!("{}.weight", matrix.module), vec![matrix.stored_rows, matrix.columns])
    });
    let vectors = tensors.vectors.iter().map(|vector| (vector.name.clone(), vec![vector.len]));
    let random = matrices.chain(vectors).map(|(name, shape)| {
        let bytes = (0..shape.iter().product()).flat_map(|_: u32| (rng.f32() - 0.5).to_le_bytes());
        (name, (Dtype::F32, shape.iter().map(|&size| size as usize).collect(), bytes.collect()))
    });
    Tensors(random.collect()).write(&folder.join("model.safetensors"));
}

#[test]
fn llama_has_its_heads_put_back_in_order_and_its_frequencies_scaled() {
    for tied in [false, true] {
        let folder = tempdir().unwrap();
        write_llama(folder.path(), tied);
        let (expected, mut gguf) = (logits(folder.path()), Gguf::convert(folder.path()));
        assert!(max_difference(&logits_of(&gguf), &expected) > 0.01, "the scaling must matter");

        let factors = (0..8).flat_map(|pair| {
            let turns = 16.0 * 100_f32.powf(-pair as f32 / 8.0) / std::f32::consts::TAU;
            let kept = ((turns - 1.0) / 3.0).clamp(0.0, 1.0);
            (1.0 / ((1.0 - kept) / 8.0 + kept)).to_le_bytes()
        });
        gguf.tensors.insert("rope_freqs.weight".into(), (Gguf::F32, vec![8], factors.collect()));
        assert!(max_difference(&logits_of(&gguf), &expected) < 1e-4);
        let [blocks, floats] = quantised(&gguf).map(|gguf| logits_of(&gguf));
        assert!(max_difference(&blocks, &floats) < 1e-3);
    }
}

fn assert_refused(target: &Gguf, drafter: &Gguf, causes: &[&str]) {
    let folder = tempdir().unwrap();
    let target = target.write(folder.path().join("target.gguf"));
    let drafter = drafter.write(folder.path().join("drafter.gguf"));
    let planned = Blueprint::from_names(target.to_str().unwrap(), drafter.to_str(), None, None);
    let error = planned.err().expect(causes[0]).to_string();
    assert!(causes.iter().all(|cause| error.contains(cause)), "{causes:?} are not in: {error}");
}

#[test]
fn wrong_tensors_and_keys_are_refused_by_name() {
    const EXPERTS: &str = "blk.2.ffn_up_exps.weight";
    let (target, drafter) = (converted("s-bf16"), converted("s-dflash"));
    let in_target = |change: &dyn Fn(&mut Gguf), causes: &[&str]| {
        let mut changed = target.clone();
        change(&mut changed);
        assert_refused(&changed, &drafter, &[causes, &["target.gguf"]].concat());
    };
    let in_drafter = |change: &dyn Fn(&mut Gguf), causes: &[&str]| {
        let mut changed = drafter.clone();
        change(&mut changed);
        assert_refused(&target, &changed, &[causes, &["drafter.gguf"]].concat());
    };
    let retype = |id| move |gguf: &mut Gguf| gguf.tensors.get_mut(EXPERTS).unwrap().0 = id;
    in_target(&retype(34), &[EXPERTS, "TQ1_0", "Q4_K, Q5_K, Q6_K"]);
    in_target(&retype(777), &[EXPERTS, "number 777"]);
    in_target(&retype(12), &[EXPERTS, "rows of 64", "256"]);
    in_target(&retype(Gguf::F32), &["overlap"]);
    in_target(
        &|gguf| gguf.tensors.get_mut(EXPERTS).unwrap().1.reverse(),
        &[EXPERTS, "[64, 256, 16]"],
    );
    for name in [EXPERTS, "output.weight", "blk.1.exp_probs_b.bias", "blk.3.attn_gate.weight"] {
        in_target(&|gguf| drop(gguf.tensors.remove(name)), &[name, "missing"]);
    }
    for name in ["enc.aux_norm.weight", "blk.1.attn_gate.weight"] {
        in_drafter(&|gguf| drop(gguf.tensors.remove(name)), &[name, "missing"]);
    }
    for name in ["blk.0.attn_sinks.weight", "rope_freqs.weight"] {
        let add =
            |gguf: &mut Gguf| drop(gguf.tensors.insert(name.into(), (0, vec![1], vec![0; 4])));
        in_target(&add, &[name, "not part of the model"]);
        in_drafter(&add, &[name, "not part of the model"]);
    }

    for (key, value) in [
        ("general.architecture", json!("qwen3")),
        ("general.type", json!("adapter")),
        ("laguna.block_count", Value::Null),
        ("laguna.attention.head_count", json!([48, 72])),
        ("laguna.attention.head_count_kv", json!([8, 8, 4, 8])),
        ("laguna.attention.value_length", json!(64)),
        ("laguna.expert_gating_func", json!(1)),
        ("laguna.expert_weights_norm", json!(false)),
        ("laguna.rope.scaling.type", json!("longrope")),
        ("laguna.rope.freq_base", json!(1e300)),
    ] {
        in_target(&|gguf| gguf.set(key, value.clone()), &[key]);
    }
    for (key, value, cause) in [
        ("general.architecture", json!("dflash-draft"), "dialect"),
        ("dflash.decoder_arch", Value::Null, "dflash.decoder_arch"),
        ("dflash.attention.causal", json!(false), "dflash.attention.causal"),
        ("dflash.target_layers", json!([0, 4]), "has 0"),
        ("dflash.target_layers", json!([2, 3]), "layer count of 3"),
        ("tokenizer.ggml.mask_token_id", Value::Null, "mask_token_id"),
    ] {
        in_drafter(&|gguf| gguf.set(key, value.clone()), &[cause]);
    }
    assert_refused(&drafter, &drafter, &["is a DFlash drafter", "--draft"]);
    assert_refused(&target, &target, &["not a DFlash drafter"]);
}
