//! Tuning on wgpu: what it may choose, and what it keeps.

use laguna_device::disk_cache::DiskCache;
use laguna_device::gpu::tuning::knobs;
use laguna_shaders::Tiling;
use laguna_tests::{Setup, Tensors, best_adapter, exhaustive, golden, max_difference};
use pollster::block_on;

/// The logits of a prefill step, and then of a decode step of seven rows.
fn logits(tiling: Tiling) -> Vec<f32> {
    const CHUNK: usize = 40;
    let folder = golden("w4a16-asym");
    let tokens = Tensors::expected(&folder).ids("input_ids").repeat(2);
    let mut engine = Setup { tiling: Some(tiling), ..Setup::WGPU }
        .engine(&folder, None, |s| (s.inspect, s.max_num_batched_tokens) = (true, CHUNK));
    let mut inspect =
        |count| block_on(engine.inspect(&tokens[..count], &[])).expect("valid tokens");
    [inspect(CHUNK + 7).logits, inspect(1).logits].concat()
}

/// With all the knobs turned at once, to their first other value and to their last.
fn check_no_bit_changes(usual: Tiling) {
    let expected = logits(usual);
    for pick in [<[u32]>::first, <[u32]>::last].into_iter().take(1 + usize::from(exhaustive())) {
        let turned = knobs(usual, None)
            .iter()
            .fold(usual, |tiling, knob| knob.set(tiling, *pick(&knob.values).unwrap()));
        assert_eq!(max_difference(&logits(turned), &expected), 0.0, "{turned:?}");
    }
}

#[test]
#[ignore = "long; needs a wgpu adapter"]
fn no_choice_for_a_software_driver_changes_a_bit() {
    check_no_bit_changes(Tiling::SOFTWARE);
}

#[test]
#[ignore = "long; needs a wgpu adapter"]
fn no_choice_for_a_real_gpu_changes_a_bit() {
    check_no_bit_changes(Tiling::GPU);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn tuning_is_done_once_and_again_if_its_file_is_damaged() {
    let adapter = best_adapter();
    let folder = tempfile::tempdir().unwrap();
    let tuned = || block_on(adapter.tuned(false, &DiskCache::at(folder.path())));
    let first = tuned();
    let mut files = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let file = files.find(|path| path.extension().unwrap() == "tiles").unwrap();
    let written = || file.metadata().unwrap().modified().unwrap();
    let first_written = written();
    assert_eq!((tuned(), written()), (first, first_written));

    std::fs::write(&file, "damaged").unwrap();
    tuned();
    assert!(std::fs::read(&file).unwrap().ends_with(b"}"));
}
