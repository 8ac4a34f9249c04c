//! Tint, which browsers use, is stricter than naga about uniformity.

use std::collections::BTreeMap;
use std::io::Seek;
use std::process::Command;

use laguna_compiler::format::Format;
use laguna_shaders::{Shader, Tiling};

use super::{WITH_INTEGERS, every_shader, output_of, tool};

/// `names` are by source. Gives the script's lines.
fn ask_tint(names: &BTreeMap<String, String>, making: &str) -> String {
    let mut input = tempfile::tempfile().unwrap();
    let shaders: Vec<_> = names.iter().map(|(source, name)| [name, source]).collect();
    serde_json::to_writer(std::io::BufWriter::new(&input), &shaders).unwrap();
    input.rewind().unwrap();
    output_of(Command::new("node").arg(tool("tint.cjs")).arg(making).stdin(input))
}

#[test]
#[ignore = "needs Tint"]
fn every_shader_of_xs_and_s_is_accepted_in_each_format() {
    let with_directive = |(name, Shader { source, .. })| {
        // Natively, wgpu takes subgroups as a feature of the device, with no directive.
        let directive = if source.contains("subgroupShuffle") { "enable subgroups;\n" } else { "" };
        (format!("{directive}{source}"), name)
    };
    for (tiling, making) in [(Tiling::GPU, "pipelines"), (WITH_INTEGERS, "modules")] {
        let shaders = every_shader(&[tiling], &Format::NAMED);
        let names: BTreeMap<_, _> = shaders.into_iter().map(with_directive).collect();
        assert!(names.len() > 500, "{}", names.len());
        assert_eq!(ask_tint(&names, making), format!("{} accepted\n", names.len()));
    }
}

#[test]
#[ignore = "needs Tint"]
fn a_barrier_that_only_some_threads_reach_is_refused() {
    let source = "@compute @workgroup_size(2)
        fn main(@builtin(local_invocation_index) thread: u32) { if thread == 0u { workgroupBarrier(); } }";
    let lines = ask_tint(&BTreeMap::from([(source.into(), "divergent".into())]), "modules");
    assert!(lines.contains("uniform control flow") && lines.ends_with("0 accepted\n"), "{lines}");
}
