//! A NaN spoils its own position and those after it, and nothing else.

use std::path::Path;

use laguna_runtime::{CacheType, Finish, Request};
use pollster::block_on;

use crate::{Setup, Tensors, exhaustive, generate, golden, rewrite_tensors};

/// The drafter's first draft after the golden prompt, which the target refuses.
const CURSED: u32 = 380;

fn with_a_nan_embedding(folder: &Path) -> tempfile::TempDir {
    rewrite_tensors(folder, |tensors| {
        let embedding = tensors.0.get_mut("model.embed_tokens.weight");
        let (_, shape, bytes) = embedding.expect("the model has an embedding");
        bytes[2 * shape[1] * CURSED as usize..][..2 * shape[1]].fill(0xff);
    })
}

/// Compiling a GPU's kernels takes most of the time, so only an exhaustive run has other caches than
/// the default.
pub fn check_nans(setup: Setup) {
    let caches = [CacheType::F16, CacheType::F32, CacheType::Int8];
    for &cache in if exhaustive() { &caches[..] } else { &caches[..1] } {
        check_with_one_cache(Setup { cache, ..setup });
    }
}

fn check_with_one_cache(setup: Setup) {
    let (target, drafter) = (golden("s-bf16"), golden("s-dflash"));
    let (broken, prompt) =
        (with_a_nan_embedding(&target), Tensors::expected(&target).ids("prompt_ids"));
    let mut engine = setup.engine(broken.path(), Some(&drafter), |s| {
        (s.num_speculative_tokens, s.max_num_batched_tokens) = (Some(3), 64);
    });
    let request = |prompt: &[u32], drafts| {
        let mut request = Request::new(prompt.to_vec(), 4);
        request.draft_width = Some(drafts);
        request
    };

    // The NaN is in the tile of the rows before it, and its request leaves before any logit.
    for at in [32, 35] {
        let mut poisoned = [&prompt[..], &prompt[..40]].concat();
        poisoned[at] = CURSED;
        engine.reset_prefix_cache();
        let id = engine.submit(request(&poisoned, 0)).expect("a valid request");
        assert!(block_on(engine.step()).expect("the device works").is_empty());
        engine.cancel(id);
        let clean = &generate(&mut engine, [request(&prompt[..40], 0)])[0];
        assert_eq!((clean.cached_tokens, clean.finish), (32, Some(Finish::Length)), "{setup:?}");
        // It is not the last row, and still no token comes of it.
        let spoilt = &generate(&mut engine, [request(&poisoned[..at + 3], 0)])[0];
        assert_eq!((spoilt.tokens.len(), spoilt.finish), (0, Some(Finish::NotFinite)), "{setup:?}");
    }

    let plain = generate(&mut engine, [request(&prompt, 0)]).remove(0);
    engine.set_tracing(true);
    engine.submit(request(&prompt, 3)).expect("a valid request");
    let (mut tokens, mut drafts) = (Vec::new(), Vec::new());
    while !engine.is_idle() {
        let updates = block_on(engine.step()).expect("the device works");
        tokens.extend(updates.into_iter().flat_map(|update| update.tokens));
        let sequences = engine.take_trace().into_iter().flat_map(|step| step.sequences);
        drafts.extend(sequences.flat_map(|sequence| sequence.drafts).map(|draft| draft.token));
    }
    assert_eq!((drafts[0], plain.tokens.len()), (CURSED, 4), "{setup:?}");
    assert_eq!(tokens, plain.tokens, "{setup:?}");
}

/// Keys alone, and then values alone, are far beyond what f16 and int8 hold.
pub fn check_cache_overflow(setup: Setup) {
    let folder = golden("f16-overflow");
    for tensor in ["k_norm", "v_proj"] {
        let huge = rewrite_tensors(&folder, |tensors| {
            let weight = tensors.0.get_mut(&format!("model.layers.0.self_attn.{tensor}.weight"));
            let (dtype, _, bytes) = weight.expect("the layer has the tensor");
            assert_eq!(*dtype, safetensors::Dtype::BF16);
            for bits in bytes.as_chunks_mut().0 {
                let value = f32::from_bits(u32::from(u16::from_le_bytes(*bits)) << 16);
                *bits = (((value * (1 << 24) as f32).to_bits() >> 16) as u16).to_le_bytes();
            }
        });
        for (cache, expected) in [
            (CacheType::F16, Finish::NotFinite),
            (CacheType::Int8, Finish::NotFinite),
            (CacheType::F32, Finish::Length),
        ] {
            let mut engine = Setup { cache, ..setup }.engine(huge.path(), None, |_| {});
            let found = generate(&mut engine, [Request::new(vec![5], 2)]).remove(0);
            assert_eq!(found.finish, Some(expected), "{tensor}, {cache:?}, {setup:?}");
        }
    }
}
