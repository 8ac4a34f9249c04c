//! The flags that keep experts in host memory.

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use fancy_regex::Regex;
use laguna_compiler::config::{Mlp, ModelConfig};
use laguna_runtime::Settings;

#[derive(Clone, clap::Args)]
pub(crate) struct OffloadArgs {
    /// Keep the routed experts in host memory, and as few on the card as can run
    #[arg(long)]
    cpu_moe: bool,
    /// Keep them in host memory, and on the card only as many as the layers after the first N have
    #[arg(long, value_name = "N")]
    n_cpu_moe: Option<usize>,
    /// Keep them in host memory, and at least so many GiB of them off each card
    #[arg(long, value_name = "GIB", value_parser = gibibytes)]
    cpu_offload_gb: Option<u64>,
    /// In decode on one card, the CPU computes the experts that the card lacks. That can be faster, but what the card happens to hold can then change a token at a near tie
    #[arg(long)]
    cpu_computes_misses: bool,
    /// The host's memory, such as 64GiB, in place of what is free
    #[arg(long, value_name = "SIZE")]
    host_memory: Option<ByteSize>,
}

pub(crate) fn gibibytes(text: &str) -> Result<u64> {
    let count: f64 = text.parse()?;
    ensure!(count >= 0.0, "it must be 0 or more");
    Ok((count * f64::from(1 << 30)) as u64)
}

impl OffloadArgs {
    pub(crate) fn apply(&self, settings: &mut Settings) {
        settings.cpu_moe_layers =
            if self.cpu_moe { usize::MAX } else { self.n_cpu_moe.unwrap_or(0) };
        settings.cpu_offload_bytes = self.cpu_offload_gb.unwrap_or(0);
        settings.cpu_computes_misses = self.cpu_computes_misses;
        settings.host_memory = self.host_memory.map(|size| size.as_u64());
    }
}

/// llama-server's ways to say what a card holds. What they come to depends on the model's layers.
#[derive(Clone, Default, clap::Args)]
pub(crate) struct ForeignPlacement {
    #[arg(long, hide = true)]
    gpu_layers: Option<usize>,
    #[arg(long, hide = true, value_parser = rule)]
    override_tensor: Vec<Rule>,
}

/// Tensors whose GGUF name matches go to the CPU, or else to a card.
#[derive(Clone)]
struct Rule {
    pattern: Regex,
    is_cpu: bool,
}

fn rule(text: &str) -> Result<Rule> {
    let (pattern, place) = text.rsplit_once('=').context("it must be PATTERN=DEVICE")?;
    let is_cpu = place.to_uppercase().starts_with("CPU") || place.ends_with("_Host");
    Ok(Rule { pattern: Regex::new(pattern)?, is_cpu })
}

impl ForeignPlacement {
    pub(crate) fn is_given(&self) -> bool {
        self.gpu_layers.is_some() || !self.override_tensor.is_empty()
    }

    /// The `--n-cpu-moe` that leaves as many experts off the card. As there, the card takes the last
    /// layers, and the first rule that matches a tensor comes before that.
    pub(crate) fn cpu_moe_layers(&self, config: &ModelConfig) -> usize {
        const MATRICES: [&str; 3] = ["gate", "up", "down"];
        let on_cpu = config.layers.len().saturating_sub(self.gpu_layers.unwrap_or(usize::MAX));
        let layers = config.layers.iter().enumerate();
        let mut sparse =
            layers.filter_map(|(index, it)| matches!(it.mlp, Mlp::Sparse(_)).then_some(index));
        let is_on_cpu = |layer: usize, matrix: &str| {
            let name = format!("blk.{layer}.ffn_{matrix}_exps.weight");
            let mut rules = self.override_tensor.iter();
            let rule = rules.find(|rule| rule.pattern.is_match(&name).unwrap_or(false));
            rule.map_or(layer < on_cpu, |rule| rule.is_cpu)
        };
        let each = sparse.clone().flat_map(|layer| MATRICES.map(|matrix| is_on_cpu(layer, matrix)));
        let count = each.filter(|&is_on_cpu| is_on_cpu).count().div_ceil(MATRICES.len());
        if count == 0 && self.override_tensor.iter().any(|rule| rule.is_cpu) {
            tracing::warn!(
                "-ot has no effect: only routed experts can stay in host memory, and it names none"
            );
        }
        count.checked_sub(1).and_then(|last| sparse.nth(last)).map_or(0, |layer| layer + 1)
    }
}

#[cfg(test)]
mod tests {
    use laguna_compiler::config::dimensions;

    use super::*;

    #[test]
    fn patterns_and_gpu_layers_leave_as_many_experts_off_the_card() {
        let config = ModelConfig::parse(&dimensions::config("xs-2.1").unwrap()).unwrap();
        for (gpu_layers, rules, expected) in [
            (None, &["exps=CPU"][..], 40),
            (Some(999), &[".ffn_.*_exps.=CPU"], 40),
            (None, &[r"blk\.(2[0-9]|3[0-9])\.ffn_.*_exps\.=CPU"], 21),
            (None, &[".ffn_(up|down)_exps.=CPU"], 27),
            (None, &[r"blk\.[0-9]\.ffn.*=CUDA0", "exps=CPU"], 31),
            (None, &["token_embd=CPU"], 0),
            (Some(30), &[], 10),
            (Some(40), &[], 0),
            (Some(0), &[], 40),
        ] {
            let override_tensor = rules.iter().map(|text| rule(text).unwrap()).collect();
            let placement = ForeignPlacement { gpu_layers, override_tensor };
            assert_eq!(placement.cpu_moe_layers(&config), expected, "{gpu_layers:?} {rules:?}");
        }
    }
}
