//! Finding and reading test data.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytemuck::{Pod, pod_collect_to_vec};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

fn committed(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("data").join(path)
}

/// The golden cases that are too large to commit.
const OUTSIDE: [&str; 8] = [
    "xs-bf16",
    "xs-dflash",
    "s-w4a16",
    "mixed-int4",
    "wide-router",
    "gguf/mixed-split",
    "gguf/s-bf16",
    "gguf/s-dflash",
];

fn published_root() -> Option<PathBuf> {
    std::env::var_os("LAGUNA_TEST_DATA").filter(|root| !root.is_empty()).map(PathBuf::from)
}

/// For a check that widens to all the cases that there are.
pub fn has_published_data() -> bool {
    published_root().is_some()
}

/// A path under `LAGUNA_TEST_DATA`, which has what is too large to commit or is not ours.
pub fn published(path: &str) -> PathBuf {
    existing(published_root().expect("this test needs LAGUNA_TEST_DATA").join(path))
}

fn existing(path: PathBuf) -> PathBuf {
    assert!(path.exists(), "{} is missing", path.display());
    path
}

/// A copy of a committed case, to be changed.
pub fn copy_of(case: &str) -> tempfile::TempDir {
    let copy = tempfile::tempdir().expect("a temporary folder");
    for entry in std::fs::read_dir(committed("golden").join(case)).expect("a folder").flatten() {
        let bytes = std::fs::read(entry.path()).expect("a readable file");
        std::fs::write(copy.path().join(entry.file_name()), bytes).expect("room for a copy");
    }
    copy
}

/// The folder of a golden case. Those that llama.cpp wrote are called `gguf/NAME`.
pub fn golden(case: &str) -> PathBuf {
    let path = match case.strip_prefix("gguf/") {
        Some(name) => format!("golden-gguf/{name}"),
        None => format!("golden/{case}"),
    };
    if OUTSIDE.contains(&case) { published(&path) } else { existing(committed(&path)) }
}

/// A file of requests, slips or flags, as clients, models and guides really write them.
pub fn as_really_sent(name: &str) -> String {
    std::fs::read_to_string(committed("requests").join(name)).expect("a readable file")
}

/// The folder of a config with a real model's dimensions.
pub fn config(name: &str) -> PathBuf {
    committed(&format!("configs/{name}"))
}

/// A safetensors file in memory: by name, each tensor's type, shape and bytes.
pub struct Tensors(pub BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>);

impl Tensors {
    pub fn read(path: &Path) -> Self {
        let bytes = std::fs::read(path).expect("the file is readable");
        let file = SafeTensors::deserialize(&bytes).expect("the file is safetensors");
        let own = |(name, view): (&str, TensorView)| {
            (name.to_owned(), (view.dtype(), view.shape().to_vec(), view.data().to_vec()))
        };
        Self(file.iter().map(own).collect())
    }

    pub fn write(&self, path: &Path) {
        let views = self.0.iter().map(|(name, (dtype, shape, bytes))| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).expect("the bytes fit the shape"))
        });
        safetensors::serialize_to_file(views, None, path).expect("room for weights");
    }

    /// What a golden case must compute. A GGUF that only repackages another case has that one's.
    pub fn expected(folder: &Path) -> Self {
        const FILE: &str = "expected.safetensors";
        let name = folder.file_name().and_then(|name| name.to_str()).expect("a case's folder");
        let source = match name.strip_suffix("-split") {
            _ if folder.join(FILE).exists() => folder.to_owned(),
            Some(whole) => folder.with_file_name(whole),
            None => committed("golden").join(name),
        };
        Self::read(&source.join(FILE))
    }

    pub fn ids(&self, name: &str) -> Vec<u32> {
        self.values(name, Dtype::I32)
    }

    pub fn floats(&self, name: &str) -> Vec<f32> {
        self.values(name, Dtype::F32)
    }

    fn values<T: Pod>(&self, name: &str, wanted: Dtype) -> Vec<T> {
        let (dtype, _, bytes) = &self.0[name];
        assert_eq!(*dtype, wanted, "{name}");
        pod_collect_to_vec(bytes)
    }
}

/// A copy of a one-file checkpoint, with `change` made to its tensors.
pub fn rewrite_tensors(folder: &Path, change: impl FnOnce(&mut Tensors)) -> tempfile::TempDir {
    let copy = tempfile::tempdir().expect("a temporary folder");
    let config = std::fs::read(folder.join("config.json")).expect("a config");
    std::fs::write(copy.path().join("config.json"), config).expect("room for a config");
    let mut tensors = Tensors::read(&folder.join("model.safetensors"));
    change(&mut tensors);
    tensors.write(&copy.path().join("model.safetensors"));
    copy
}

/// The largest absolute difference; infinite if there is a NaN.
pub fn max_difference(a: &[f32], b: &[f32]) -> f32 {
    assert!(a.len() == b.len() && !a.is_empty(), "comparing {} values with {}", a.len(), b.len());
    let differences = a.iter().zip(b).map(|(a, b)| (a - b).abs());
    differences
        .map(|difference| if difference.is_nan() { f32::INFINITY } else { difference })
        .fold(0.0, f32::max)
}
