//! Folders as people have them, FP8's kinds of scale, and the published configs and tensor lists.

use std::fs;
use std::path::{Path, PathBuf};

use laguna_compiler::format::Format;
use laguna_runtime::{
    Blueprint, Checkpoint, DeviceSettings, Engine, ModelFiles, Settings, Summary,
};
use laguna_tests::{
    Gguf, Setup, copy_of, golden, logits, max_difference, published, rewrite_tensors,
};
use safetensors::Dtype;
use serde_json::{Map, Value, json};
use tempfile::tempdir;

const SHARD: &str = "model-00002-of-00002.safetensors";
const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";

fn read_json(path: PathBuf) -> Value {
    fs::read_to_string(path).unwrap().parse().unwrap()
}

fn edit_config(folder: &Path, change: impl FnOnce(&mut Value)) {
    let mut config = read_json(folder.join("config.json"));
    change(&mut config);
    fs::write(folder.join("config.json"), config.to_string()).unwrap();
}

fn assert_refused(path: &Path, causes: &[&str]) {
    let error = Checkpoint::open(path).err().expect(causes[0]).to_string();
    assert!(causes.iter().all(|cause| error.contains(cause)), "{causes:?} are not in: {error}");
}

fn scatter_extra_files(folder: &Path) {
    for name in ["README.md", "consolidated.safetensors", "._m.gguf", "mmproj-F16.gguf", "a.part"] {
        fs::write(folder.join(name), "something else").unwrap();
    }
}

/// Moves a folder's files into the layout of the hub's cache, and gives the snapshot.
#[cfg(unix)]
fn into_hub_cache(folder: &Path) -> PathBuf {
    let names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name()).collect();
    let snapshot = folder.join("snapshots/abc");
    for made in [&snapshot, &folder.join("blobs"), &folder.join("refs")] {
        fs::create_dir_all(made).unwrap();
    }
    fs::write(folder.join("refs/main"), "abc").unwrap();
    for (hash, name) in names.iter().enumerate() {
        fs::rename(folder.join(name), folder.join(format!("blobs/{hash}"))).unwrap();
        std::os::unix::fs::symlink(format!("../../blobs/{hash}"), snapshot.join(name)).unwrap();
    }
    snapshot
}

#[test]
fn safetensors_load_the_same_however_they_are_kept_and_named() {
    let (copy, root) = (copy_of("s-w8a16"), tempdir().unwrap());
    let folder = root.path().join("my modèls (v2)");
    fs::rename(copy.path(), &folder).unwrap();
    scatter_extra_files(&folder);
    fs::write(folder.join("model-Q4_K_M.gguf"), "another model").unwrap();
    for name in ["config.json", "model.safetensors.index.json"] {
        let text = fs::read_to_string(folder.join(name)).unwrap().replace('\n', "\r\n");
        fs::write(folder.join(name), format!("\u{feff}{text}")).unwrap();
    }
    let expected = logits(&golden("s-w8a16"));
    for name in ["", SHARD, "config.json"] {
        assert_eq!(logits(&folder.join(name)), expected, "{name}");
    }
    #[cfg(unix)]
    for path in [into_hub_cache(&folder).join(SHARD), folder] {
        assert_eq!(logits(&path), expected, "{path:?}");
    }
}

#[test]
fn a_gguf_loads_the_same_however_it_is_kept_and_named() {
    let (gguf, root) = (Gguf::convert(&golden("f16-overflow")), tempdir().unwrap());
    let expected = logits(&gguf.write(root.path().join("sha256-without-an-extension")));
    let folder = root.path().join("my models");
    fs::create_dir(&folder).unwrap();
    let parts = gguf.write_split(&folder, "m v1-BF16", 3);
    scatter_extra_files(&folder);
    fs::copy(golden("s-bf16").join("config.json"), folder.join("config.json")).unwrap();
    let drafter = Gguf::convert(&golden("odd-dflash")).write(folder.join("m-DFlash-BF16.gguf"));
    for path in [&parts[0], &parts[2], &folder.join("")] {
        assert_eq!(logits(path), expected, "{path:?}");
    }
    assert_eq!(ModelFiles::locate_drafter(folder.to_str().unwrap()).unwrap().path(), drafter);
    #[cfg(unix)]
    for path in [into_hub_cache(&folder).join(parts[1].file_name().unwrap()), folder] {
        assert_eq!(logits(&path), expected, "{path:?}");
    }
}

#[test]
fn files_in_memory_need_no_folder() {
    static FILES: [(&str, &[u8]); 2] = [
        ("config.json", include_bytes!("../../data/golden/resaved/config.json")),
        ("model.safetensors", include_bytes!("../../data/golden/resaved/model.safetensors")),
    ];
    let open = |files| Checkpoint::from_files(&ModelFiles::in_memory("embedded", files)?);
    open(&FILES).unwrap();
    assert!(open(&FILES[..1]).err().unwrap().to_string().starts_with("embedded: no weights"));
}

#[test]
fn what_is_not_a_whole_gguf_is_explained() {
    let (gguf, folder) = (Gguf::convert(&golden("f16-overflow")), tempdir().unwrap());
    let (path, bytes) = (folder.path().join("m.gguf"), gguf.to_bytes());
    let with_version = |version: [u8; 4]| [b"GGUF", &version[..], &bytes[8..]].concat();
    for (contents, causes) in [
        (POINTER.as_bytes(), &["Git LFS pointer", "git lfs pull"][..]),
        (b"<!DOCTYPE html>", &["not a GGUF"]),
        (&with_version([0, 0, 0, 3]), &["big-endian"]),
        (&with_version([1, 0, 0, 0]), &["version 1"]),
        (
            &bytes[..bytes.len() - 1],
            &["truncated", &bytes.len().to_string(), "finish the download"],
        ),
        (&bytes[..1000], &["truncated"]),
        (&[], &["truncated"]),
    ] {
        fs::write(&path, contents).unwrap();
        assert_refused(&path, &[causes, &["m.gguf"]].concat());
    }
    fs::rename(&path, path.with_extension("gguf.crdownload")).unwrap();
    assert_refused(&path, &["m.gguf.crdownload", "half-finished"]);
    assert_refused(folder.path(), &["m.gguf.crdownload", "half-finished"]);
    gguf.write(path.clone());
    fs::write(path.with_extension("gguf.aria2"), "").unwrap();
    assert_refused(&path, &["aria2 has not finished"]);

    let parts = gguf.write_split(folder.path(), "split", 3);
    assert_refused(folder.path(), &["several GGUFs", "m.gguf, split-00001-of-00003.gguf"]);
    fs::copy(&parts[1], &parts[2]).unwrap();
    assert_refused(&parts[0], &["00003-of-00003.gguf", "this is part 2 of 3"]);
    fs::rename(&parts[0], folder.path().join("renamed.gguf")).unwrap();
    assert_refused(&folder.path().join("renamed.gguf"), &["part 1 of 3", "must keep their names"]);
    assert_refused(&parts[1], &["split-00001-of-00003.gguf is missing", "finish the download"]);
}

#[test]
fn pointers_and_other_tools_checkpoints_are_explained() {
    let copy = copy_of("s-w8a16");
    fs::write(copy.path().join(SHARD), POINTER).unwrap();
    assert_refused(copy.path(), &[SHARD, "Git LFS pointer", "git lfs pull"]);
    // That is how people clone a repository to see what would fit.
    Blueprint::from_names(copy.path().to_str().unwrap(), None, None, None).unwrap();

    for (key, value, tool) in [
        ("quantization", json!({ "bits": 4, "group_size": 64 }), "MLX"),
        ("quantization_config", json!({ "quant_method": "awq", "bits": 4 }), "AWQ"),
        ("quantization_config", json!({ "quant_method": "gptq", "bits": 4 }), "GPTQ"),
    ] {
        let copy = copy_of("f16-overflow");
        edit_config(copy.path(), |config| config[key] = value);
        assert_refused(copy.path(), &[&format!("an {tool} checkpoint"), "GGUF release"]);
    }
    for (name, tool) in [("mlp.switch_mlp.up_proj.weight", "MLX"), ("mlp.up_proj.qweight", "GPTQ")]
    {
        let copy = rewrite_tensors(&golden("f16-overflow"), |tensors| {
            tensors.0.insert(name.into(), (Dtype::U8, vec![1], vec![0]));
        });
        assert_refused(copy.path(), &[name, tool]);
    }
}

/// The attention's query matrices become random FP8 codes whose scale at a row and a column is the
/// entry `index(row, column)` of a tensor of `shape`; and the same weights as F32.
fn fp8_queries(
    scale_name: &str,
    shape: &[usize],
    index: fn(usize, usize) -> usize,
) -> [tempfile::TempDir; 2] {
    const NAME: &str = "model.layers.1.self_attn.q_proj.weight";
    let (mut rng, matrix) = (fastrand::Rng::with_seed(2), vec![192, 64]);
    let codes: Vec<u8> = (0..192 * 64).map(|_| rng.u8(8..64) | rng.u8(..2) << 7).collect();
    let scales: Vec<f32> = (0..shape.iter().product()).map(|_: usize| 0.1 + rng.f32()).collect();
    let weights = codes.iter().enumerate().flat_map(|(at, &code)| {
        let size = (1.0 + f32::from(code & 7) / 8.0) * 2_f32.powi(i32::from(code >> 3 & 15) - 7);
        (if code < 128 { size } else { -size } * scales[index(at / 64, at % 64)]).to_le_bytes()
    });
    let floats = rewrite_tensors(&golden("f16-overflow"), |tensors| {
        tensors.0.insert(NAME.into(), (Dtype::F32, matrix.clone(), weights.collect()));
    });
    let quantised = rewrite_tensors(&golden("f16-overflow"), |tensors| {
        let scales = (Dtype::F32, shape.to_vec(), bytemuck::cast_slice(&scales).to_vec());
        tensors.0.insert(NAME.replace("weight", scale_name), scales);
        tensors.0.insert(NAME.into(), (Dtype::F8_E4M3, matrix, codes));
    });
    [quantised, floats]
}

#[test]
fn fp8_takes_a_scale_for_each_tensor_channel_group_or_block() {
    let check = |[quantised, floats]: [tempfile::TempDir; 2], declared: Value| {
        edit_config(quantised.path(), |config| config["quantization_config"] = declared);
        assert!(max_difference(&logits(quantised.path()), &logits(floats.path())) < 1e-3);
    };
    let declare = |strategy: &str, block: Value| {
        let weights = json!({ "type": "float", "num_bits": 8, "strategy": strategy, "block_structure": block });
        let group =
            json!({ "targets": ["Linear"], "weights": weights, "format": "float-quantized" });
        json!({ "quant_method": "compressed-tensors", "config_groups": { "all": group } })
    };
    let scaled = |shape: &[usize], index| fp8_queries("weight_scale", shape, index);
    check(scaled(&[], |_, _| 0), declare("tensor", Value::Null));
    check(scaled(&[1], |_, _| 0), declare("tensor", Value::Null));
    check(scaled(&[192, 1], |row, _| row), declare("channel", Value::Null));
    check(scaled(&[192, 2], |row, column| 2 * row + column / 32), declare("group", Value::Null));
    // The last block is partial, so the scales' shape alone would suggest blocks of 96 rows.
    check(scaled(&[2, 1], |row, _| row / 128), declare("block", json!([128, 128])));
    check(
        fp8_queries("weight_scale_inv", &[2, 2], |row, column| row / 160 * 2 + column / 32),
        json!({ "quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [160, 32] }),
    );
    let [unexplained, _] = scaled(&[5, 1], |_, _| 0);
    let error = Summary::of(unexplained.path().to_str().unwrap()).err().unwrap().to_string();
    assert!(error.contains("weight_scale has shape [5, 1]; expected [2, 1]"), "{error}");
}

#[test]
#[ignore = "needs LAGUNA_TEST_DATA"]
fn every_published_config_plans_or_is_refused_for_its_reason() {
    let configs = published("configs");
    let mut seen = 0;
    for folder in fs::read_dir(&configs).unwrap().map(|entry| entry.unwrap().path()) {
        let (path, name) =
            (folder.to_str().unwrap(), folder.file_name().unwrap().to_str().unwrap());
        if !folder.join("config.json").exists() {
            continue;
        }
        let planned = match path.strip_suffix("-DFlash") {
            Some(target) => Blueprint::from_names(target, Some(path), None, None),
            None => Blueprint::from_names(path, None, None, None),
        };
        let error = planned.err().map(|error| error.to_string());
        assert_eq!(
            error.as_ref().map(|error| error.contains("an MLX")),
            name.ends_with("mlx").then_some(true),
            "{error:?}"
        );
        seen += 1;
    }
    assert_eq!(seen, 6);

    // Only this key of M.1's config is known. It quantises every MLP.
    let folder = copy_of("f16-overflow");
    let declared = read_json(configs.join("Laguna-M.1-NVFP4/quantization_config.json"));
    edit_config(folder.path(), |config| config["quantization_config"] = declared);
    let (blueprint, formats) = Blueprint::from_configs(folder.path(), None).unwrap();
    for (matrix, format) in blueprint.model.tensors().matrices.iter().zip(formats) {
        let is_mlp = matrix.module.contains(".mlp.") && matrix.module.ends_with("_proj");
        assert_eq!(format == Format::NVFP4, is_mlp, "{}", matrix.module);
    }
}

/// Writes a safetensors file that is one hole, but for its header and its scalars, which are 1.
fn write_hollow(folder: &Path, mut tensors: Vec<(String, Value, Vec<usize>)>) -> u64 {
    tensors.sort_by_key(|(.., shape)| shape.len());
    let scalars = tensors.iter().filter(|(.., shape)| shape.is_empty()).count();
    let (mut header, mut end) = (Map::new(), 0);
    for (name, dtype, shape) in tensors {
        let bits = serde_json::from_value::<Dtype>(dtype.clone()).unwrap().bitsize();
        let offsets = [end, end + shape.iter().product::<usize>() * bits / 8];
        header.insert(name, json!({ "dtype": dtype, "shape": shape, "data_offsets": offsets }));
        end = offsets[1];
    }
    let (header, path) = (Value::from(header).to_string(), folder.join("model.safetensors"));
    let ones = 1_f32.to_le_bytes().repeat(scalars);
    fs::write(&path, [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &ones].concat())
        .unwrap();
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();
    end as u64
}

#[test]
#[ignore = "needs LAGUNA_TEST_DATA"]
fn the_published_tensor_lists_are_consumed_whole() {
    let configs = published("configs");
    let list = |name: &str| read_json(configs.join(name).join("tensors.json"));
    let shape = |shape: &Value| serde_json::from_value::<Vec<usize>>(shape.clone()).unwrap();
    let summarise = |config: &str, tensors| {
        let folder = tempdir().unwrap();
        fs::copy(configs.join(config).join("config.json"), folder.path().join("config.json"))
            .unwrap();
        let bytes = write_hollow(folder.path(), tensors);
        let Summary { groups, file_bytes, .. } =
            Summary::of(folder.path().to_str().unwrap()).unwrap();
        assert_eq!(file_bytes.len(), 1, "the tensors were read, not the config alone");
        let read: u64 = groups.iter().map(|group| group.file_bytes).sum();
        (groups.iter().map(|group| group.parameters).sum::<u64>(), bytes - read)
    };

    let drafter = list("Laguna-S-2.1-DFlash-NVFP4");
    let drafter = drafter.as_object().unwrap().iter();
    let drafter =
        drafter.map(|(name, one)| (name.clone(), one["dtype"].clone(), shape(&one["shape"])));
    assert_eq!(summarise("Laguna-S-2.1-DFlash", drafter.collect()), (1_114_977_792, 0));

    // This list is folded: N stands for layers, E for experts, and a second shape for sliding layers.
    let mut target = Vec::new();
    for (name, folded) in list("Laguna-S-2.1-NVFP4").as_object().unwrap() {
        let (layers, experts) = match folded["count"].as_u64().unwrap() {
            1 => (0..1, 1),
            48 => (0..48, 1),
            count => (1..48, count / 47),
        };
        for (layer, expert) in
            layers.flat_map(|layer| (0..experts).map(move |expert| (layer, expert)))
        {
            let name =
                name.replace(".N.", &format!(".{layer}.")).replace(".E.", &format!(".{expert}."));
            let own =
                folded["shapes"].get(usize::from(layer % 4 > 0)).unwrap_or(&folded["shapes"][0]);
            target.push((name, folded["dtype"].clone(), shape(own)));
        }
    }
    assert_eq!(target.len(), 145_153);
    // What is left are the scales of activations, and of an FP8 cache.
    let skipped = 3 * 12_032 * 4 + 2 * 48 * 2;
    assert_eq!(summarise("Laguna-S-2.1", target), (117_561_977_600, skipped));
}

#[test]
fn granite_loads_under_transformers_own_names_and_misses_a_tensor_by_its_published_one() {
    const DOWN: &str = "model.layers.1.block_sparse_moe.output_linear.weight";
    let published = golden("granite");
    let internal = rewrite_tensors(&published, |tensors| {
        let rename = |(name, tensor): (String, _)| {
            let name = name.replace("input_linear.weight", "experts.gate_up_proj");
            let name = name.replace("output_linear.weight", "experts.down_proj");
            (name.replace("router.layer", "router"), tensor)
        };
        tensors.0 = std::mem::take(&mut tensors.0).into_iter().map(rename).collect();
    });
    assert_eq!(logits(internal.path()), logits(&published));

    let damaged = rewrite_tensors(&published, |tensors| drop(tensors.0.remove(DOWN)));
    let error = Checkpoint::open(damaged.path()).err().unwrap().to_string();
    assert!(error.contains(&format!("{DOWN} is missing")), "{error}");
}

#[test]
fn a_nan_among_fp8_weights_or_scales_is_refused_at_load() {
    for (case, nan) in [("fp8-block", 0x7f), ("nvfp4", 0xff)] {
        let mut module = String::new();
        let broken = rewrite_tensors(&golden(case), |tensors| {
            let mut all = tensors.0.iter_mut();
            let (name, (.., bytes)) =
                all.find(|(_, (dtype, ..))| *dtype == Dtype::F8_E4M3).unwrap();
            *bytes.last_mut().unwrap() = nan;
            module = name.rsplit_once('.').unwrap().0.to_owned();
        });
        let checkpoint = Checkpoint::open(broken.path()).unwrap();
        let device = DeviceSettings::default().adopt(Setup::CPU.device());
        let loaded = pollster::block_on(Engine::new(
            device,
            &checkpoint,
            None,
            &Settings::default(),
            |_| {},
        ));
        let error = loaded.err().expect("the model is refused").to_string();
        assert!(error.contains(&module) && error.contains("NaN"), "{error}");
    }
}
