//! The models that the tests of downloads share.

mod access;
mod choosing;
mod integrity;
mod outages;
mod revisions;
mod stand_in;
mod user;

use std::net::TcpListener;

use laguna_tests::{Gguf, golden};
use stand_in::Hub;
use tempfile::tempdir;
use user::files_in;

const RUN: &str =
    "run --backend cpu --max-model-len 256 --prompt Hi --max-tokens 8 --temperature 0";
const PULL: &str = "pull org/open";
/// The shards of [`safetensors_hub`].
const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

fn safetensors_hub() -> Hub {
    Hub::start(files_in(&golden("s-w8a16")))
}

/// Has a model in three parts in a folder, a drafter that does not fit it, and one that we refuse.
fn gguf_hub() -> Hub {
    let (mut gguf, folder) = (Gguf::convert(&golden("f16-overflow")), tempdir().unwrap());
    gguf.write_split(folder.path(), "m-BF16", 3);
    let parts =
        files_in(folder.path()).into_iter().map(|(name, bytes)| (format!("BF16/{name}"), bytes));
    let whole = ("m-Q4_K_M.gguf".into(), gguf.to_bytes());
    let drafter = Gguf::convert(&golden("odd-dflash")).to_bytes();
    gguf.tensors.get_mut("output.weight").unwrap().0 = 34;
    let others = [("m-TQ1_0.gguf".into(), gguf.to_bytes()), ("m-DFlash-BF16.gguf".into(), drafter)];
    Hub::start(parts.chain([whole]).chain(others).collect())
}

/// A URL on this machine where nothing listens.
fn dead_hub() -> String {
    format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap())
}

/// The same length, and for weights the same header.
fn with_last_byte_changed(bytes: &[u8]) -> Vec<u8> {
    let mut changed = bytes.to_vec();
    *changed.last_mut().unwrap() ^= 1;
    changed
}
