//! Damaged headers and configs, from a fixed seed: each loads or is refused, and none makes a
//! reader allocate much. `fuzz/` searches the same readers for longer.
#![cfg(test)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use laguna_compiler::config::gguf::Header;
use laguna_runtime::Summary;
use laguna_tests::{Gguf, copy_of, exhaustive, golden};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::{Value, json};

/// The files are under 1 MB.
const MAX_ALLOCATION: usize = 16 << 20;

static LARGEST: AtomicUsize = AtomicUsize::new(0);

struct Watched;

// SAFETY: every call is passed on to the system's allocator unchanged.
#[expect(unsafe_code)]
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGEST.fetch_max(layout.size(), Ordering::Relaxed);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `alloc` above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Watched = Watched;

/// Has `damage` write a model for each case, and reads it as `inspect` does. Both outcomes must
/// occur, or the cases would not be reaching far.
fn check<S: Strategy>(cases: S, model: &Path, damage: impl Fn(S::Value)) {
    let config = Config {
        cases: if exhaustive() { 20_000 } else { 300 },
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..Config::default()
    };
    let outcomes = [Cell::new(0), Cell::new(0)];
    let result = TestRunner::new(config).run(&cases, |case| {
        damage(case);
        outcomes[usize::from(Summary::of(model.to_str().unwrap()).is_ok())]
            .update(|count| count + 1);
        prop_assert!(LARGEST.swap(0, Ordering::Relaxed) <= MAX_ALLOCATION);
        Ok(())
    });
    result.map_err(|error| error.to_string()).unwrap();
    assert!(outcomes.iter().all(|count| count.get() > 0), "{outcomes:?}");
}

fn edges() -> impl Strategy<Value = u64> {
    (0..64_u32, 0..3_u64).prop_map(|(power, step)| (1_u64 << power).wrapping_add(step) - 1)
}

fn values() -> impl Strategy<Value = Value> {
    let words = ["", "laguna", "llama", "dflash", "yarn", "linear", "float", "block", "re:("];
    let number = prop_oneof![
        (-2..70).prop_map(Value::from),
        edges().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
    ];
    let others = select(vec![Value::Null, json!(true), json!(false), json!({}), json!([[]])]);
    prop_oneof![
        4 => number,
        1 => others,
        1 => select(words.to_vec()).prop_map(Value::from),
        1 => vec(0..8_u32, 0..4).prop_map(Value::from),
    ]
}

/// Overwrites parts of a file's first `header_bytes`, with bytes and with large counts.
fn check_bytes(original: &[u8], header_bytes: usize, file: &Path) {
    let change = (0..header_bytes, edges(), select(vec![1, 4, 8]));
    check(vec(change, 1..3), file, |changes| {
        let mut bytes = original.to_vec();
        for (at, value, width) in changes {
            bytes[at..at + width].copy_from_slice(&value.to_le_bytes()[..width]);
        }
        fs::write(file, bytes).unwrap();
    });
}

/// The JSON pointers of everything in `value`.
fn pointers(value: &Value, own: &str) -> Vec<String> {
    let keys: Vec<String> = match value {
        Value::Object(object) => object.keys().cloned().collect(),
        Value::Array(list) => (0..list.len()).map(|index| index.to_string()).collect(),
        _ => Vec::new(),
    };
    let children = keys.iter().map(|key| format!("/{key}"));
    let below =
        children.flat_map(|key| pointers(value.pointer(&key).unwrap(), &format!("{own}{key}")));
    below.chain([own.to_owned()]).collect()
}

/// One test, since the allocator is shared.
#[test]
fn damaged_files_load_or_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("m.gguf");
    for case in ["f16-overflow", "odd-dflash"] {
        let mut gguf = Gguf::convert(&golden(case));
        // The vocabulary would take most of the damage.
        gguf.keys.retain(|_, value| value.as_array().is_none_or(|list| list.len() < 10));
        let bytes = gguf.to_bytes();
        check_bytes(&bytes, Header::parse(&bytes).unwrap().tensors[0].offset as usize, &file);

        let keys: Vec<String> = gguf.keys.keys().cloned().collect();
        check(vec((select(keys), values()), 1..3), &file, |changes| {
            let mut gguf = gguf.clone();
            changes.into_iter().for_each(|(key, value)| gguf.set(&key, value));
            gguf.write(file.clone());
        });
    }

    for case in ["w4a16-asym", "odd-dflash"] {
        let copy = copy_of(case);
        let path = copy.path().join("config.json");
        let original: Value = fs::read_to_string(&path).unwrap().parse().unwrap();
        check(vec((select(pointers(&original, "")), values()), 1..3), copy.path(), |changes| {
            let mut config = original.clone();
            for (pointer, value) in changes {
                if let Some(old) = config.pointer_mut(&pointer) {
                    *old = value;
                }
            }
            fs::write(&path, config.to_string()).unwrap();
        });
    }
}
