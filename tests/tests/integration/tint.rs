//! A second opinion on the WGSL: Tint, which browsers use, is stricter than naga about uniformity.

use std::collections::BTreeMap;
use std::io::Seek;
use std::process::Command;

use laguna_compiler::Model;
use laguna_compiler::config::{ModelConfig, dimensions};
use laguna_compiler::format::Format;
use laguna_compiler::plan::Family;
use laguna_compiler::tensors::Role;
use laguna_device::gpu::webgpu;
use laguna_shaders::{Emitter, Tiling};
use laguna_tests::compile_in;

/// `names` are by source. Gives the script's lines.
fn ask_tint(names: &BTreeMap<String, String>) -> String {
    let mut input = tempfile::tempfile().unwrap();
    let shaders: Vec<_> = names.iter().map(|(source, name)| [name, source]).collect();
    serde_json::to_writer(std::io::BufWriter::new(&input), &shaders).unwrap();
    input.rewind().unwrap();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tint.cjs");
    let output = Command::new("node").arg(script).stdin(input).output().expect("Node.js runs");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "needs Tint"]
fn every_shader_of_xs_and_s_is_accepted_in_each_format() {
    let shapes = [(Family::Decode, 1), (Family::Decode, 16), (Family::Prefill, 64)]
        .map(|(family, rows)| (Role::Target, family, rows));
    let mut names = BTreeMap::new();
    for size in ["xs-2.1", "s-2.1"] {
        let mut config = ModelConfig::parse(&dimensions::config(size).unwrap()).unwrap();
        // These have every kind of layer.
        config.layers.truncate(5);
        let model = Model::new(&config, None).unwrap();
        for (format_name, format) in Format::NAMED {
            let program = compile_in(format, &model, &[webgpu(Tiling::GPU)], &shapes);
            for subgroups in [false, true] {
                let mut emitter = Emitter::new(Tiling { subgroups, ..Tiling::GPU });
                let launches = program.plans.iter().flat_map(|plan| &plan.launches);
                launches.for_each(|launch| drop(emitter.emit(&launch.kernel)));
                for shader in emitter.shaders() {
                    // Natively, wgpu takes subgroups as a feature of the device, with no directive.
                    let uses_subgroups = shader.source.contains("subgroupShuffle");
                    let directive = if uses_subgroups { "enable subgroups;\n" } else { "" };
                    let name = format!("{} of {size} in {format_name}", shader.name);
                    names.entry(format!("{directive}{}", shader.source)).or_insert(name);
                }
            }
        }
    }
    assert!(names.len() > 500, "{}", names.len());
    println!("{} shaders", names.len());
    assert_eq!(ask_tint(&names), format!("{} accepted\n", names.len()));
}

#[test]
#[ignore = "needs Tint"]
fn a_barrier_that_only_some_threads_reach_is_refused() {
    let source = "@compute @workgroup_size(2)
        fn main(@builtin(local_invocation_index) thread: u32) { if thread == 0u { workgroupBarrier(); } }";
    let lines = ask_tint(&BTreeMap::from([(source.into(), "divergent".into())]));
    assert!(lines.contains("uniform control flow") && lines.ends_with("0 accepted\n"), "{lines}");
}
