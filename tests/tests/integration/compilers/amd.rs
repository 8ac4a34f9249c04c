//! AMD's compiler in Mesa, for a Radeon RX 6800 that its driver pretends to have.

use std::process::Command;

use laguna_compiler::format::Format;
use laguna_shaders::Shader;
use naga::back::spv;

use super::{WITH_INTEGERS, WITH_SUBGROUPS, every_shader, output_of, refusals, tool};

fn ask(shaders: &[(String, Shader)]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let mut build = Command::new("cc");
    build.args(["-Wall", "-Werror", "-o", "amd"]).arg(tool("amd.c")).arg("-lvulkan");
    output_of(build.current_dir(&folder));
    let options = spv::Options {
        lang_version: (1, 6),
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        ..Default::default()
    };
    let write = |(name, shader): &(String, Shader)| {
        let (module, info) = shader.check().unwrap();
        let words = spv::write_vec(&module, &info, &options, None).unwrap();
        // The file's name ends with the binding of its uniform buffer, which is the last if it has one.
        let uniform =
            module.global_variables.iter().find(|(_, it)| it.space == naga::AddressSpace::Uniform);
        let file = format!(
            "{name}@{}",
            uniform.and_then(|(_, it)| it.binding).map_or(31, |it| it.binding)
        );
        std::fs::write(folder.path().join(&file), bytemuck::cast_slice(&words)).unwrap();
        file
    };
    let driver =
        std::env::var_os("LAGUNA_TEST_RADV").expect("LAGUNA_TEST_RADV names RADV's manifest");
    refusals(&shaders.iter().map(write).collect::<Vec<_>>(), || {
        let mut amd = Command::new(folder.path().join("amd"));
        amd.current_dir(&folder).env("VK_DRIVER_FILES", &driver).env("VK_ICD_FILENAMES", &driver);
        amd.env("RADV_FORCE_FAMILY", "navi21").env("MESA_SHADER_CACHE_DISABLE", "true");
        amd
    })
}

#[test]
#[ignore = "long; needs RADV"]
fn no_shader_of_xs_or_s_spills_in_any_format() {
    assert_eq!(ask(&every_shader(&[WITH_SUBGROUPS, WITH_INTEGERS], &Format::NAMED)), [""; 0]);
}

#[test]
#[ignore = "long; needs RADV"]
fn a_spill_is_found() {
    let each =
        |line: &str| (0..400).map(|at| line.replace('#', &at.to_string())).collect::<String>();
    let source = format!(
        "@group(0) @binding(0) var<storage, read_write> out: array<f32>;
        @compute @workgroup_size(64) fn main(@builtin(local_invocation_index) at: u32) {{
            {} for (var turn = 0u; turn < at; turn++) {{ {} }} {} }}",
        each("var v# = out[at + #u];"),
        each("v# = v# * v# + out[turn];"),
        each("out[at * #u] = v#;"),
    );
    let refused = ask(&[("greedy".into(), Shader { name: "greedy", source })]);
    assert!(refused.concat().contains("Spilled VGPRs"), "{refused:?}");
}
