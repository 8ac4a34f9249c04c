//! wasm-bindgen's tool must be of the library's very version. Built from one lock file, it is.

use anyhow::bail;
use wasm_bindgen_cli_support::Bindgen;

fn main() -> anyhow::Result<()> {
    let [_, wasm, folder] = &std::env::args_os().collect::<Vec<_>>()[..] else {
        bail!("usage: laguna-bindgen WASM FOLDER");
    };
    let mut bindgen = Bindgen::new();
    bindgen.input_path(wasm).web(true)?.remove_name_section(true).remove_producers_section(true);
    bindgen.generate(folder)
}
