//! Microsoft's two HLSL compilers, under Wine. wgpu takes DXC if it finds it, and else Windows's own FXC.
//! Both come with the npm package that has Tint.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use laguna_compiler::format::Format;
use laguna_shaders::{Shader, Tiling};
use naga::back::hlsl::{Options, ShaderModel, Writer};

use super::{WITH_SUBGROUPS, every_shader, output_of, refusals, tool};

fn translate(shader: &Shader, shader_model: ShaderModel) -> String {
    let (module, info) = shader.check().unwrap();
    let options = Options {
        shader_model,
        zero_initialize_workgroup_memory: false,
        restrict_indexing: false,
        force_loop_bounding: false,
        ..Options::default()
    };
    let mut text = String::new();
    Writer::new(&mut text, &options, &Default::default()).write(&module, &info, None).unwrap();
    text
}

fn ask(library: &str, model: ShaderModel, shaders: &[(String, Shader)]) -> Vec<String> {
    let folder = tempfile::tempdir().unwrap();
    let packages = PathBuf::from(std::env::var_os("NODE_PATH").expect("NODE_PATH leads to webgpu"));
    // Under another name, so that Wine does not take its own.
    let original = packages.join("webgpu/dist/win32-x64").join(library);
    std::fs::copy(original, folder.path().join("compiler.dll")).unwrap();
    let mut build = Command::new("x86_64-w64-mingw32-gcc");
    output_of(
        build.args(["-Wall", "-Werror", "-o", "hlsl.exe"]).arg(tool("hlsl.c")).current_dir(&folder),
    );
    let write = |(name, shader): &(String, Shader)| {
        std::fs::write(folder.path().join(name), translate(shader, model)).unwrap();
        name.clone()
    };
    let wine = |program: &str| {
        let (mut wine, prefix) =
            (Command::new("wine"), concat!(env!("CARGO_TARGET_TMPDIR"), "/wine"));
        wine.arg(program).current_dir(&folder).env("WINEDEBUG", "-all").env("WINEPREFIX", prefix);
        wine
    };
    let files: Vec<_> = shaders.iter().map(write).collect();
    // Wine's services outlive the program that starts them, and would hold its pipes open.
    assert!(
        wine("hlsl.exe").stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap().success()
    );
    refusals(&files, || wine("hlsl.exe"))
}

#[test]
#[ignore = "long; needs Tint, Wine"]
fn dxc_accepts_every_shader_of_xs_and_s_in_each_format() {
    let shaders = every_shader(&[WITH_SUBGROUPS], &Format::NAMED);
    assert_eq!(ask("dxcompiler.dll", ShaderModel::V6_0, &shaders), [""; 0]);
}

/// It takes seconds for each. Without DXC there are no subgroups.
#[test]
#[ignore = "long; needs Tint, Wine"]
fn fxc_accepts_every_shader_of_xs_and_s_in_q4_k() {
    let shaders = every_shader(&[Tiling::NATIVE], &[("q4_k", Format::Q4_K)]);
    assert_eq!(ask("d3dcompiler_47.dll", ShaderModel::V5_1, &shaders), [""; 0]);
}

#[test]
#[ignore = "long; needs Tint, Wine"]
fn both_refuse_too_much_workgroup_memory() {
    let source = "var<workgroup> room: array<u32, 9000>;
        @group(0) @binding(0) var<storage, read_write> out: array<u32>;
        @compute @workgroup_size(1) fn main() { room[out[0]] = 1u; out[1] = room[out[2]]; }";
    let shaders = [("roomy".into(), Shader { name: "roomy", source: source.into() })];
    for (library, model) in
        [("dxcompiler.dll", ShaderModel::V6_0), ("d3dcompiler_47.dll", ShaderModel::V5_1)]
    {
        assert!(ask(library, model, &shaders).concat().contains("32768"), "{library}");
    }
}
