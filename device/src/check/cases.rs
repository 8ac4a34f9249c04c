//! The models and steps that devices are checked on.

use std::ops::Range;

use laguna_compiler::Rounded;
use laguna_compiler::config::{ModelConfig, dimensions};
use laguna_compiler::format::{CacheElement, Float, Format, Grid};
use laguna_compiler::plan::{Family, Kernel};
use laguna_compiler::tensors::Matrix;
use serde_json::{Value, json};

/// One step of a model with random weights.
pub struct Case {
    pub name: String,
    pub config: ModelConfig,
    pub format: Box<dyn Fn(&Matrix) -> Format>,
    pub cache_element: CacheElement,
    pub fuse: bool,
    /// The device may round operands to 16 bits.
    pub rounds: bool,
    pub rounded: Rounded,
    /// Some rows of weights are so small that scales in f16 are subnormal, which a driver may flush.
    pub subnormal_scales: bool,
    /// Kernels that round to 16 bits get wider bounds, since a false alarm would turn a fast path off.
    pub spares_rounding: bool,
    /// The model is cut across so many cards, and the first one's launches are compared.
    pub tensor: u32,
    /// Cuts weights and the cache at this size, if the device's limit is higher.
    pub split_bytes: u64,
    /// Cuts launches at this much work, if the device's limit is higher.
    pub submission_flops: u64,
    /// The plan's family and rows.
    pub family: Family,
    pub rows: u32,
    /// The positions of each sequence's rows. The cache holds those before them.
    pub segments: Vec<Range<u32>>,
    /// Which launches to compare.
    pub checks: fn(&Kernel) -> bool,
    pub seed: u64,
}

impl Case {
    /// A fused step in BF16 with an f16 cache, all of it compared. `config` is a valid `config.json`.
    pub fn new(
        name: &str,
        config: Value,
        family: Family,
        segments: impl IntoIterator<Item = Range<u32>>,
    ) -> Self {
        let config = ModelConfig::parse(&config).unwrap_or_else(|error| panic!("{name}: {error}"));
        Self::of(name, config, family, segments)
    }

    pub(super) fn of(
        name: &str,
        config: ModelConfig,
        family: Family,
        segments: impl IntoIterator<Item = Range<u32>>,
    ) -> Self {
        let segments: Vec<Range<u32>> = segments.into_iter().collect();
        Self {
            name: name.into(),
            config,
            format: Box::new(|_| BF16),
            cache_element: CacheElement::F16,
            fuse: true,
            rounds: false,
            rounded: Rounded::Neither,
            subnormal_scales: false,
            spares_rounding: false,
            tensor: 1,
            split_bytes: u64::MAX,
            submission_flops: u64::MAX,
            family,
            rows: segments
                .iter()
                .map(|positions| positions.len() as u32)
                .sum::<u32>()
                .next_power_of_two(),
            segments,
            checks: |_| true,
            seed: 1,
        }
    }

    pub(super) fn context(&self) -> u32 {
        self.segments.iter().map(|positions| positions.end).max().unwrap_or(1)
    }

    fn with_experts_in(self, format: Format) -> Self {
        let routed =
            move |matrix: &Matrix| if matrix.module.contains(".experts.") { format } else { BF16 };
        Self { format: Box::new(routed), ..self }
    }
}

const BF16: Format = Format::Float(Float::Bf16);

fn int(bits: u32, group: u32, zero_points: bool) -> Format {
    Format::int(bits, group, Float::Bf16, zero_points)
}

/// A built-in model cut down to a dense full layer and a sparse sliding one, with `changes` made.
fn laguna(name: &str, changes: Value) -> Value {
    let mut config = dimensions::config(name).expect("the name is built in");
    config["num_hidden_layers"] = 2.into();
    for key in ["layer_types", "num_attention_heads_per_layer"] {
        config[key].as_array_mut().expect("a list by layer").truncate(2);
    }
    for (key, value) in changes.as_object().into_iter().flatten() {
        config[key] = value.clone();
    }
    config
}

fn reads_weights(kernel: &Kernel) -> bool {
    matches!(kernel, Kernel::Matmul(_) | Kernel::Embed(_))
}

fn is_expert_matmul(kernel: &Kernel) -> bool {
    matches!(kernel, Kernel::Matmul(matmul) if matmul.experts.is_some())
}

/// Few and small shaders, as compiling them is most of the time that the check takes.
pub(super) fn start_up() -> [Case; 2] {
    let config = laguna(
        "s-2.1",
        json!({
            "vocab_size": 600, "hidden_size": 256, "head_dim": 64, "num_hidden_layers": 1,
            "num_key_value_heads": 2, "num_attention_heads_per_layer": [4], "layer_types": ["full_attention"],
            "mlp_only_layers": [], "num_experts": 8, "num_experts_per_tok": 2,
            "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,
        }),
    );
    let decode = Case::new("start-up decode", config.clone(), Family::Decode, [150..151, 0..1]);
    let prefill = Case::new("start-up prefill", config, Family::Prefill, Some(0..20));
    let gate_and_up = |kernel: &Kernel| matches!(kernel, Kernel::Matmul(matmul) if matmul.paired);
    [
        Case { format: Box::new(|_| int(8, 32, false)), ..decode },
        Case { checks: gate_and_up, ..prefill },
    ]
}

/// Every kernel at Laguna's real dimensions, in the formats that it is published in.
pub fn real_cases() -> Vec<Case> {
    let (s, xs) = (|| laguna("s-2.1", json!({})), || laguna("xs-2.1", json!({})));
    let verify =
        Case::new("S 2.1 W4A16, verify, f32 cache", s(), Family::Decode, [1020..1028, 3..8]);
    let largest =
        Case::new("S 2.1 BF16, experts in the largest binding", s(), Family::Decode, Some(0..1));
    let gguf = Case::new("XS 2.1 Q4_K_M, verify", xs(), Family::Decode, Some(0..4));
    let grids = Case::new("XS 2.1 IQ2_XXS, one row", xs(), Family::Decode, Some(0..1));
    let fp4 = Case::new("XS 2.1 NVFP4, prefill", xs(), Family::Prefill, Some(0..20));
    let fp8 = Case::new("XS 2.1 FP8, one row, int8 cache", xs(), Family::Decode, Some(700..701));
    vec![
        Case::new("S 2.1 W8A16, one row", s(), Family::Decode, Some(4200..4201))
            .with_experts_in(int(8, 32, false)),
        Case { cache_element: CacheElement::F32, ..verify }.with_experts_in(int(4, 32, true)),
        Case::new("XS 2.1 INT4, prefill", xs(), Family::Prefill, Some(500..540))
            .with_experts_in(int(4, 128, false)),
        Case { format: Box::new(q4_k_m), checks: reads_weights, ..gguf },
        Case { checks: is_expert_matmul, ..grids }.with_experts_in(Format::of_grid(Grid::Iq2Xxs)),
        Case { checks: is_expert_matmul, ..fp4 }.with_experts_in(Format::NVFP4),
        Case {
            cache_element: CacheElement::Int8,
            checks: |kernel| {
                is_expert_matmul(kernel)
                    || matches!(kernel, Kernel::Spans(_) | Kernel::Attention(_))
            },
            ..fp8
        }
        .with_experts_in(Format::fp8(128, Float::Bf16)),
        Case { checks: is_expert_matmul, ..largest },
    ]
}

/// A mixture of types such as GGUF files have.
fn q4_k_m(matrix: &Matrix) -> Format {
    match matrix.module.rsplit('.').next() {
        Some("gate") => Format::Float(Float::F32),
        Some("lm_head" | "v_proj") => Format::Q6_K,
        Some("down_proj") => Format::Q5_K,
        Some("o_proj") => Format::Q8_0,
        _ => Format::Q4_K,
    }
}
