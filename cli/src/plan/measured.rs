//! What `scripts/gpu-check` has measured on a rig, in place of what predictions would guess.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use laguna_compiler::predict::{Assumptions, CardModel, Constant, Link, Source};
use serde_json::Value;

use super::rig::PlannedCards;

/// How the report's line of JSON starts.
const MARK: &str = r#"{"gpu_check""#;

pub(super) struct Measured(Value);

impl Measured {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path)?;
        let text = String::from_utf8_lossy(&bytes);
        let line = text.lines().map(str::trim).find(|line| line.starts_with(MARK));
        let line = line.context("it is not a report of scripts/gpu-check")?;
        let block: Value = serde_json::from_str(line).context("its measurements are damaged")?;
        ensure!(block["gpu_check"] == 1, "it is from another version of scripts/gpu-check");
        ensure!(
            block["is_real"] == true,
            "it is from an emulator or tiny models, and has no speeds"
        );
        Ok(Self(block))
    }

    fn card(&self) -> Option<&str> {
        self.0["card"].as_str()
    }

    /// The report's own cards, if they are of a listed kind.
    pub(super) fn rig(&self) -> Option<PlannedCards> {
        format!("{}x{}", self.0["cards"], CardModel::find(self.card()?)?.name).parse().ok()
    }

    /// `assumed` is for cards of this name. What the report lacks stays as it is.
    pub(super) fn applied_to(&self, assumed: Assumptions, name: &str) -> Result<Assumptions> {
        if let Some(card) = self.card().filter(|it| CardModel::find(it) != CardModel::find(name)) {
            bail!("it was measured on {card}, but the plan is for {name}");
        }
        let mut measured = assumed;
        let Assumptions { card, launch_seconds, host_seconds, .. } = assumed;
        if let Some(step) = self.0.get("decode") {
            let fixed = number(step, "launches")? * launch_seconds.value + host_seconds.value;
            let reading = number(step, "seconds")? - fixed;
            let rate = number(step, "bytes")? / reading;
            ensure!(rate.is_finite() && rate > 0.0, "its decode step is shorter than its launches");
            let how = "by gpu-check, from a step of XS less its launches and host time";
            measured.bandwidth_share = constant(rate / card.bytes_per_second, how);
        }
        let rates = &self.0["flops_per_second"];
        for (key, share) in [
            ("matmul", &mut measured.compute_share),
            ("rounded_matmul", &mut measured.rounded_matmul_share),
            ("rounded_attention", &mut measured.rounded_attention_share),
        ] {
            if rates.get(key).is_some() {
                let how = "by gpu-check, in a prefill step of S";
                *share = constant(number(rates, key)? / card.flops_per_second, how);
            }
        }
        if let Some([first, .., last]) = self.sums("decode") {
            measured.decode_link = self.decode_link(first, last)?;
        }
        if let Some([.., sum]) = self.sums("prefill") {
            // One size cannot tell a fixed part, and beside so many bytes there is little.
            let rate = number(sum, "received_bytes")? / number(sum, "seconds")?;
            measured.prefill_link = link(0.0, rate, "by gpu-check, as a rate, in a large sum");
        }
        ensure!(measured != assumed, "no check that measures a speed has run");
        Ok(measured)
    }

    /// The timed sums of the transport that start-up chose for a phase.
    fn sums(&self, phase: &str) -> Option<&[Value]> {
        let mut transports = self.0["links"]["transports"].as_array()?.iter();
        let chosen = transports.find(|it| it["phase"] == phase && it["chosen"] == true)?;
        chosen["sums"].as_array().map(Vec::as_slice)
    }

    /// The line through the times of two sums.
    fn decode_link(&self, small: &Value, large: &Value) -> Result<Link> {
        let cards = number(&self.0["links"], "tensor")?;
        ensure!(cards > 1.0, "its sums are of one card");
        // A card writes one row for each 2 (N - 1) / N that it reads.
        let moved = |sum| {
            number(sum, "received_bytes").map(|read| read * (1.0 + cards / (2.0 * (cards - 1.0))))
        };
        let (bytes, seconds) = (moved(small)?, number(small, "seconds")?);
        let (more_bytes, longer) = (moved(large)? - bytes, number(large, "seconds")? - seconds);
        ensure!(more_bytes > 0.0, "its sums in decode are not of two sizes");
        // Noise may make the larger sum seem the quicker, or leave no time for the fixed part.
        let per_byte = (longer / more_bytes).clamp(1e-3 * seconds / bytes, seconds / bytes);
        let fixed = (seconds - bytes * per_byte).max(0.0);
        Ok(link(fixed, per_byte.recip(), "by gpu-check, in sums of two sizes"))
    }
}

fn number(object: &Value, key: &str) -> Result<f64> {
    let number = object[key].as_f64().filter(|&number| number > 0.0);
    number.with_context(|| format!("`{key}` is not a number above 0"))
}

fn constant(value: f64, how: &'static str) -> Constant {
    Constant { value, source: Source::Measured(how) }
}

fn link(seconds: f64, bytes_per_second: f64, how: &'static str) -> Link {
    Link { seconds: constant(seconds, how), bytes_per_second: constant(bytes_per_second, how) }
}
