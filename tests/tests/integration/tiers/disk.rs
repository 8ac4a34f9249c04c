//! What a new engine finds in the folder of an earlier one.

use std::fs;
use std::path::{Path, PathBuf};

use laguna_runtime::{CacheType, Engine, Precision, Quantize, Settings, Tier, TierSizes};
use laguna_tests::{Generated, Setup, Tensors, copy_of, golden, on_emulator};
use pollster::block_on;
use serde_json::{Value, json};

use super::{PAGE_BYTES, ask, noise, observed_engine, request, small_settings};

/// What a page's file occupies.
pub(super) const FILE_BYTES: u64 = PAGE_BYTES + 4096 + 256;

fn start(folder: &Path, adjust: impl FnOnce(&mut Settings)) -> Engine {
    start_on(Setup::CPU, &golden("w4a16-asym"), None, folder, adjust)
}

fn start_on(
    setup: Setup,
    model: &Path,
    drafter: Option<&Path>,
    folder: &Path,
    adjust: impl FnOnce(&mut Settings),
) -> Engine {
    setup.engine(model, drafter, |s| {
        small_settings(s);
        s.cache_dir = Some(folder.into());
        adjust(s);
    })
}

pub(super) fn pages_in(folder: &Path) -> Vec<PathBuf> {
    let all = fs::read_dir(folder.join(TierSizes::FOLDER)).unwrap().map(|it| it.unwrap().path());
    all.filter(|path| path.extension().is_some()).collect()
}

/// Checks the answer, and gives how many tokens were cached.
fn again(engine: &mut Engine, prompt: &[u32], expected: &Generated) -> usize {
    let found = ask(engine, prompt);
    assert_eq!(found.logprobs, expected.logprobs);
    found.cached_tokens
}

fn check_restart(setup: Setup) {
    let (folder, prompt) = (tempfile::tempdir().unwrap(), noise(0, 50));
    let start = |setup| start_on(setup, &golden("w4a16-asym"), None, folder.path(), |_| {});
    let expected = ask(&mut start(setup), &prompt);
    assert_eq!(ask(&mut start(Setup::CPU), &prompt).cached_tokens, 0);
    let mut engine = start(setup);
    assert_eq!(again(&mut engine, &prompt, &expected), 48);
    assert_eq!(engine.load().disk_tier.restored_tokens, 48);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_finds_its_own_pages_after_a_restart_and_the_cpu_does_not() {
    check_restart(Setup::WGPU);
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn so_does_cuda() {
    on_emulator(&[], || check_restart(Setup::CUDA.across(2, 2)));
}

#[test]
fn a_page_is_found_only_while_all_that_shaped_it_is_the_same() {
    let (folder, prompt) = (tempfile::tempdir().unwrap(), noise(0, 50));
    let (model, drafter) = (copy_of("s-bf16"), copy_of("s-dflash"));
    let cached = |setup, has_drafter: bool, adjust: fn(&mut Settings)| {
        let drafter = has_drafter.then_some(drafter.path());
        ask(&mut start_on(setup, model.path(), drafter, folder.path(), adjust), &prompt)
            .cached_tokens
    };
    let as_usual = || cached(Setup::CPU, true, |_| {});
    assert_eq!([as_usual(), as_usual()], [0, 48]);
    let other_sizes = |s: &mut Settings| {
        (s.max_model_len, s.cache_tokens, s.max_num_seqs) = (Some(99), Some(999), 5)
    };
    assert_eq!(cached(Setup::CPU, true, other_sizes), 48);

    assert_eq!(cached(Setup::CPU, false, |_| {}), 0);
    assert_eq!(cached(Setup::CPU.across(2, 1), true, |_| {}), 0);
    assert_eq!(cached(Setup::CPU, true, |s| s.quantize = Some(Quantize::Int8)), 0);
    assert_eq!(cached(Setup::CPU, true, |s| s.kv_cache_dtype = CacheType::F16), 0);
    let fast =
        |s: &mut Settings| (s.precision, s.kv_cache_dtype) = (Precision::Fast, CacheType::F32);
    assert_eq!(cached(Setup::CPU, true, fast), 0);
    assert_eq!(as_usual(), 48);

    // One bit of one weight, in a file of the same name, size and time.
    for (checkpoint, tensor) in [
        (&model, "0.self_attn.k_proj.weight"),
        (&model, "0.input_layernorm.weight"),
        (&drafter, "fc.weight"),
    ] {
        let path = checkpoint.path().join("model.safetensors");
        let (mut tensors, time) =
            (Tensors::read(&path), fs::metadata(&path).unwrap().modified().unwrap());
        tensors.0.iter_mut().find(|(name, _)| name.ends_with(tensor)).unwrap().1.2[0] ^= 1;
        tensors.write(&path);
        fs::File::options().write(true).open(&path).unwrap().set_modified(time).unwrap();
        assert_eq!([as_usual(), as_usual()], [0, 48], "{tensor}");
    }
    let path = model.path().join("config.json");
    for key in ["/rms_norm_eps", "/rope_parameters/full_attention/rope_theta"] {
        let mut config: Value = fs::read_to_string(&path).unwrap().parse().unwrap();
        let value = config.pointer_mut(key).unwrap();
        *value = json!(value.as_f64().unwrap() * 2.0);
        fs::write(&path, config.to_string()).unwrap();
        assert_eq!([as_usual(), as_usual()], [0, 48], "{key}");
    }
}

#[test]
fn damage_to_any_file_costs_one_hit_at_most() {
    let (folder, prompt) = (tempfile::tempdir().unwrap(), noise(0, 70));
    let expected = ask(&mut start(folder.path(), |_| {}), &prompt);
    let damages: [fn(&Path, Vec<u8>); 4] = [
        |path, mut bytes| {
            bytes[5000] ^= 0x40;
            fs::write(path, bytes).unwrap();
        },
        |path, bytes| fs::write(path, &bytes[..bytes.len() - 1]).unwrap(),
        |path, bytes| fs::write(path, vec![0; bytes.len()]).unwrap(),
        |path, _| fs::remove_file(path).unwrap(),
    ];
    let full_pages =
        pages_in(folder.path()).into_iter().filter(|it| it.extension().unwrap() == "full");
    let mut victims = Vec::from_iter(full_pages.map(|page| vec![page]));
    victims.push(
        pages_in(folder.path())
            .into_iter()
            .filter(|it| it.extension().unwrap() == "sliding")
            .collect(),
    );
    assert_eq!(victims.len(), 5);
    // Before the engine has listed the files, and after.
    for (index, (damage, victims)) in
        damages.into_iter().flat_map(|it| victims.iter().map(move |all| (it, all))).enumerate()
    {
        let running = (index % 2 == 0).then(|| start(folder.path(), |_| {}));
        victims.iter().for_each(|path| damage(path, fs::read(path).unwrap()));
        let mut engine = running.unwrap_or_else(|| start(folder.path(), |_| {}));
        assert!(again(&mut engine, &prompt, &expected) < 64);
        block_on(engine.finish_copies()).unwrap();
        engine.audit_cache();
        drop(engine);
        assert_eq!(again(&mut start(folder.path(), |_| {}), &prompt, &expected), 64);
    }
}

#[test]
fn a_second_engine_leaves_the_folder_alone_until_the_first_has_gone() {
    let folder = tempfile::tempdir().unwrap();
    let (mut first, mut second) = (start(folder.path(), |_| {}), start(folder.path(), |_| {}));
    let [own, other, later] = [0, 1, 2].map(|seed| noise(seed, 50));
    let expected = ask(&mut first, &own);
    ask(&mut second, &other);
    block_on(second.finish_copies()).unwrap();
    drop(first);
    ask(&mut second, &later);
    block_on(second.finish_copies()).unwrap();
    assert_eq!(again(&mut second, &own, &expected), 48);
    drop(second);
    let mut third = start(folder.path(), |_| {});
    assert_eq!(
        [own, other, later].map(|prompt| ask(&mut third, &prompt).cached_tokens),
        [48, 0, 48]
    );
}

#[test]
fn the_least_recently_used_goes_first_even_after_a_restart_and_no_other_file_does() {
    let folder = tempfile::tempdir().unwrap();
    // Each takes 3 full-attention pages and 2 sliding ones.
    let cached = |room: u64, seeds: &[u64]| {
        let mut engine = start(folder.path(), |s| s.cache_dir_bytes = room * 5 * FILE_BYTES);
        Vec::from_iter(seeds.iter().map(|&seed| ask(&mut engine, &noise(seed, 50)).cached_tokens))
    };
    assert_eq!(cached(3, &[0, 1, 2, 0]), [0, 0, 0, 48]);
    let others =
        [folder.path().join("slot.bin"), folder.path().join(TierSizes::FOLDER).join("notes")];
    others.iter().for_each(|path| fs::write(path, "mine").unwrap());
    assert_eq!(cached(3, &[3]), [0]);
    assert_eq!(cached(3, &[2, 3, 0]), [48; 3]);
    assert_eq!(cached(1, &[0, 1]), [48, 0]);
    assert_eq!(pages_in(folder.path()).len(), 5);
    assert!(others.iter().all(|path| path.exists()));
}

#[test]
fn a_busy_conversations_old_windows_go_before_one_that_waits() {
    let folder = tempfile::tempdir().unwrap();
    // Room for the full-attention pages of both, and the windows of their last turns.
    let start = || start(folder.path(), |s| s.cache_dir_bytes = (3 + 15 + 2 + 4) * FILE_BYTES);
    let mut engine = start();
    ask(&mut engine, &noise(0, 50));
    for turn in 1..=7 {
        ask(&mut engine, &noise(1, 20 + 32 * turn));
        block_on(engine.finish_copies()).unwrap();
    }
    drop(engine);
    let mut engine = start();
    assert_eq!(
        [(0, 50), (1, 244)]
            .map(|(seed, length)| ask(&mut engine, &noise(seed, length)).cached_tokens),
        [48, 240]
    );
}

#[test]
fn a_folder_that_is_deleted_is_made_again() {
    let (folder, prompt) = (tempfile::tempdir().unwrap(), noise(0, 50));
    let mut engine = start(&folder.path().join("a/b"), |_| {});
    fs::remove_dir_all(folder.path().join("a")).unwrap();
    let expected = ask(&mut engine, &prompt);
    drop(engine);
    assert_eq!(again(&mut start(&folder.path().join("a/b"), |_| {}), &prompt, &expected), 48);
}

#[cfg(unix)]
#[test]
fn only_its_owner_can_read_it_and_a_planted_link_is_not_followed() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let [folder, shared] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let own = folder.path().join(TierSizes::FOLDER);
    fs::create_dir(&own).unwrap();
    fs::set_permissions(&own, fs::Permissions::from_mode(0o777)).unwrap();
    symlink(&own, shared.path().join(TierSizes::FOLDER)).unwrap();
    ask(&mut start(shared.path(), |_| {}), &noise(0, 50));
    assert_eq!(fs::read_dir(&own).unwrap().count(), 0);

    ask(&mut start(folder.path(), |_| {}), &noise(0, 50));
    let mode = |path: &PathBuf| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(
        (mode(&own), Vec::from_iter(pages_in(folder.path()).iter().map(mode))),
        (0o700, vec![0o600; 5])
    );
}

#[test]
fn a_prefix_that_is_wanted_does_not_make_way_for_a_turn_that_is_being_written() {
    let folder = tempfile::tempdir().unwrap();
    let (mut engine, seen) = observed_engine(|s| {
        (s.cache_dir, s.cache_dir_bytes) = (Some(folder.path().into()), 10 * FILE_BYTES);
    });
    let expected = [0, 1].map(|seed| ask(&mut engine, &noise(seed, 50)));
    block_on(engine.push_down_to(Tier::Disk)).unwrap();

    let gate = seen.gate.lock().unwrap();
    ask(&mut engine, &noise(2, 50));
    engine.submit(request(&noise(0, 50), 1)).unwrap();
    assert_eq!(block_on(engine.step()).unwrap(), []);
    drop(gate);
    let update =
        std::iter::repeat_with(|| block_on(engine.step()).unwrap()).flatten().next().unwrap();
    assert_eq!((update.cached_tokens, &update.logprobs[0]), (48, &expected[0].logprobs[0]));
}
