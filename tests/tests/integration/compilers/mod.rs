//! Other compilers' opinions of the WGSL, which need no GPU.

mod amd;
mod hlsl;
mod tint;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use laguna_compiler::Model;
use laguna_compiler::config::{DrafterConfig, ModelConfig, dimensions};
use laguna_compiler::format::Format;
use laguna_compiler::plan::Family;
use laguna_compiler::tensors::Role;
use laguna_device::gpu::{desktop, webgpu};
use laguna_shaders::{Emitter, Shader, Tiling};
use laguna_tests::compile_rounding;

const WITH_SUBGROUPS: Tiling = Tiling { subgroups: true, ..Tiling::NATIVE };
const WITH_INTEGERS: Tiling = Tiling { integer_dots: true, ..WITH_SUBGROUPS };

/// The distinct shaders of XS, S and their drafters, each with a name: at one row, at 16, and in prefill.
fn every_shader(tilings: &[Tiling], formats: &[(&str, Format)]) -> Vec<(String, Shader)> {
    let shapes = [
        (Role::Target, Family::Decode, 1),
        (Role::Target, Family::Decode, 16),
        (Role::Target, Family::Prefill, 64),
        (Role::Drafter, Family::Decode, 16),
    ];
    let mut by_source = BTreeMap::new();
    for size in ["xs-2.1", "s-2.1"] {
        let config = ModelConfig::parse(&dimensions::config(size).unwrap()).unwrap();
        let drafter = dimensions::config(&format!("{size}-dflash")).unwrap();
        let drafted = Model::new(&config, Some(&DrafterConfig::parse(&drafter).unwrap())).unwrap();
        // These have every kind of layer.
        let short = ModelConfig { layers: config.layers[..5].to_vec(), ..config };
        let short = Model::new(&short, None).unwrap();
        for (&(format_name, format), &tiling) in
            formats.iter().flat_map(|it| tilings.iter().map(move |tiling| (it, tiling)))
        {
            // A drafter is stored in BF16, or rounded to 8 bits.
            let has_drafter = ["bf16", "w8a16"].contains(&format_name);
            let (model, shapes) =
                if has_drafter { (&drafted, &shapes[..]) } else { (&short, &shapes[..3]) };
            let card = if tiling == Tiling::GPU { webgpu(tiling) } else { desktop(tiling) };
            let program = compile_rounding(true, format, model, &[card], shapes);
            let mut emitter = Emitter::new(tiling);
            let launches = program.plans.iter().flat_map(|plan| &plan.launches);
            launches.for_each(|launch| drop(emitter.emit(&launch.kernel)));
            for shader in emitter.shaders() {
                let name = format!("{}-{}-{size}-{format_name}", by_source.len(), shader.name);
                by_source.entry(shader.source.clone()).or_insert((name, shader.clone()));
            }
        }
    }
    println!("{} shaders", by_source.len());
    by_source.into_values().collect()
}

fn tool(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("compilers").join(name)
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success(), "{command:?}: {}, after {stdout}{stderr}", output.status);
    stdout.replace('\r', "")
}

/// Shares the files among the cores. The program prints `ok` for each that it accepts, and else why not.
fn refusals(files: &[String], command: impl Fn() -> Command + Sync) -> Vec<String> {
    // Few enough for one command line on Windows.
    let batches = std::sync::Mutex::new(files.chunks(16));
    let next = || batches.lock().unwrap().next();
    let work = || {
        std::iter::from_fn(next).map(|batch| output_of(command().args(batch))).collect::<String>()
    };
    let output: String = std::thread::scope(|scope| {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        workers.into_iter().map(|worker| worker.join().unwrap()).collect()
    });
    let (accepted, refused): (Vec<_>, Vec<_>) =
        output.lines().map(String::from).partition(|line| line == "ok");
    assert!(accepted.len() == files.len() || !refused.is_empty());
    refused
}
