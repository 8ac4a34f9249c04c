//! The bytes that a decode step's kernels read, counted from the plan, against what the step needs.
//!
//! The count assumes that no cache helps: each tile of rows reads its weights and keys again. It
//! includes the activations that each launch reads and writes.

use laguna_compiler::config::{Mlp, ModelConfig};
use laguna_compiler::format::{Float, Format};
use laguna_compiler::plan::{Attention, Family, Kernel, Matmul, Plan};
use laguna_compiler::step::PAGE;
use laguna_compiler::tensors::Role;
use laguna_compiler::{Blocking, Capabilities, compile_shapes};
use laguna_cuda::kernels::Card;
use laguna_device::gpu::desktop;
use laguna_runtime::{Blueprint, Settings};
use laguna_shaders::Tiling;

/// Sequences of as many rows each, which end at position `context`.
#[derive(Clone, Copy, Debug)]
struct Batch {
    sequences: u32,
    rows_each: u32,
    context: u32,
    /// The share of a row's experts that all rows pick. No two rows share any other.
    common: f64,
}

impl Batch {
    fn rows(self) -> u32 {
        self.sequences * self.rows_each
    }

    /// The sum of `each` over the routed experts in use. It is given an expert's rows.
    fn over_experts(self, top_k: u32, each: impl Fn(u32) -> f64) -> f64 {
        let own = (1.0 - self.common) * f64::from(self.rows());
        f64::from(top_k) * (self.common * each(self.rows()) + own * each(1))
    }
}

/// From the config alone, for W8A16 with an f16 cache: each weight, key and value in use, once.
fn needed(config: &ModelConfig, step: Batch) -> f64 {
    let [hidden, head_dim, kv_heads] =
        [config.hidden, config.head_dim, config.kv_heads].map(f64::from);
    let mlp = |width: u32| 3.0 * hidden * f64::from(width);
    let (mut bf16, mut int8, mut cached) =
        (hidden * f64::from(config.vocab + step.rows()), 0.0, 0.0);
    for layer in &config.layers {
        let heads = f64::from(layer.heads);
        bf16 += hidden * (2.0 * (heads + kv_heads) * head_dim + heads);
        match layer.mlp {
            Mlp::Dense { width } => bf16 += mlp(width),
            Mlp::Sparse(experts) => {
                bf16 += hidden * f64::from(experts.count) + mlp(experts.shared_width);
                int8 += step.over_experts(experts.top_k, |_| mlp(experts.width));
            }
        }
        let keys = layer.window.map_or(step.context, |window| window + step.rows_each - 1);
        cached += 2.0 * kv_heads * head_dim * f64::from(keys * step.sequences);
    }
    2.0 * bf16 + 34.0 / 32.0 * int8 + 2.0 * cached
}

fn weights_read(matmul: &Matmul, step: Batch) -> f64 {
    let tiles = |rows: u32| f64::from(rows.div_ceil(matmul.tile_rows));
    let mut bytes = 0.0;
    for part in &matmul.weights.parts {
        let layout = part.format.row_layout(matmul.weights.columns);
        let matrix = layout.matrix_bytes(part.rows.len() as u32) as f64;
        for expert in part.experts.clone() {
            bytes += match matmul.experts.filter(|experts| expert < experts.routed) {
                Some(experts) => {
                    matrix * step.over_experts(experts.top_k, tiles) / f64::from(experts.routed)
                }
                None => matrix * tiles(step.rows()),
            };
        }
    }
    bytes
}

/// Each part of a tile reads the whole pages that any of its rows sees.
fn cache_read(attention: &Attention, step: Batch) -> f64 {
    let Attention { cache, keys, window, workgroup_rows, .. } = attention;
    let pages_of_part = |first: u32| {
        let start = window.map_or(0, |window| (first + 1).saturating_sub(window)).max(keys.start);
        let end = (first + workgroup_rows).min(step.context).min(keys.end);
        end.div_ceil(PAGE).saturating_sub(start / PAGE)
    };
    let firsts = (step.context - step.rows_each..step.context).step_by(*workgroup_rows as usize);
    let pages = firsts.map(pages_of_part).sum::<u32>() * step.sequences;
    f64::from(pages) * f64::from(2 * 2 * PAGE * cache.heads.len() as u32 * cache.head_dim)
}

fn read(plan: &Plan, step: Batch) -> f64 {
    let kernels = plan.launches.iter().map(|launch| &launch.kernel);
    let bytes = kernels.filter(|kernel| kernel.runs_at(step.context)).map(|kernel| {
        let cost = kernel.cost(step.context);
        match kernel {
            Kernel::Matmul(matmul) => weights_read(matmul, step) + cost.value_bytes as f64,
            // It writes its partial sums. They count where they are merged.
            Kernel::Attention(attention) => {
                cache_read(attention, step) + f64::from(4 * step.rows() * attention.queries.width)
            }
            _ => (cost.weight_bytes + cost.value_bytes) as f64,
        }
    });
    bytes.sum()
}

/// What is read for each byte needed: by one row, a verify of eight and eight sequences, whose rows
/// have none, half and all of their experts in common.
fn ratios(model: &str, card: Capabilities, context: u32) -> [[f64; 3]; 3] {
    let names =
        Blueprint::from_names(model, None, Some(Format::int(8, 32, Float::Bf16, false)), None);
    let (blueprint, formats) = names.expect("a built-in model");
    let mut settings = Settings::default();
    settings.max_model_len = Some(context as usize);
    let options = settings.options(&blueprint).expect("valid settings");
    let shapes = [1, 8].map(|rows| options.step_shape(Role::Target, Family::Decode, rows));
    let program = compile_shapes(&blueprint.model, &formats, &[card], &options, &shapes);
    let plans = program.expect("it compiles").plans;
    let ratios = [(1, 1), (1, 8), (8, 1)].map(|(sequences, rows_each)| {
        [0.0, 0.5, 1.0].map(|common| {
            let step = Batch { sequences, rows_each, context, common };
            let ratio =
                read(&plans[usize::from(step.rows() > 1)], step) / needed(&blueprint.config, step);
            assert!(ratio >= 1.0, "{model}, {step:?}: the count has missed something");
            ratio
        })
    });
    println!("{model} at {context}: {ratios:.3?}");
    ratios
}

/// Eight consecutive rows of XS 2.1 are reported to touch 39 experts a layer, and with half in
/// common they touch 36. With all in common, XS misses the goal at 4K.
fn check(card: Capabilities) {
    let of_model = |model| [4 << 10, 128 << 10].map(|context| ratios(model, card, context));
    let all = ["s-2.1", "xs-2.1"].map(of_model);
    for &[none, half, _] in all.as_flattened().as_flattened() {
        assert!(none <= 1.05 && half <= 1.05);
    }
}

#[test]
fn the_wgsl_kernels_read_little_more_than_a_step_needs() {
    check(desktop(Tiling::NATIVE));
}

#[test]
fn so_do_the_cuda_kernels() {
    let h100 = Card {
        compute_capability: (9, 0),
        multiprocessors: 132,
        shared_bytes: 227 << 10,
        has_watchdog: false,
    };
    check(h100.capabilities());
}

#[test]
fn tiles_that_read_weights_or_keys_again_are_counted() {
    let usual = Tiling::NATIVE.blocking;
    for blocking in [Blocking { decode_rows: 4, ..usual }, Blocking { queries: 1, ..usual }] {
        let [_, [.., verify], _] =
            ratios("xs-2.1", desktop(Tiling { blocking, ..Tiling::NATIVE }), 32 << 10);
        assert!(verify > 1.5);
    }
}
