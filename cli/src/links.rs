//! `laguna-rt links`, which `scripts/gpu-check` runs.

use std::io::Write;

use anyhow::{Result, ensure};
use laguna_compiler::plan::Family;
use laguna_cuda::{Cuda, Timing, Trial};
use serde_json::{Value, json};

use crate::output::stdout;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The CUDA cards, stage by stage; one may repeat
    #[arg(long, value_name = "IDS", value_delimiter = ',', required = true)]
    device_ids: Vec<usize>,
    /// Cards in a stage [default: all]
    #[arg(long, value_name = "N")]
    tensor_parallel_size: Option<usize>,
}

pub(crate) fn main(args: Args) -> Result<()> {
    let cards = args.device_ids.len();
    let tensor = args.tensor_parallel_size.unwrap_or(cards);
    ensure!(cards > 1, "--device-ids must name two cards or more");
    ensure!(
        tensor > 0 && cards.is_multiple_of(tensor),
        "--tensor-parallel-size {tensor} does not divide the {cards} cards"
    );
    let trials = Cuda::open(&args.device_ids)?.try_transports(tensor, cards / tensor)?;
    let transports: Value = trials.iter().map(as_json).collect();
    let report = json!({ "cards": cards, "tensor": tensor, "transports": transports });
    Ok(writeln!(stdout(), "{report:#}")?)
}

fn as_json(trial: &Trial) -> Value {
    let sum = |&Timing { rows, received_bytes, time }: &Timing| json!({ "rows": rows, "received_bytes": received_bytes, "seconds": time.as_secs_f64() });
    json!({
        "name": trial.transport.name(),
        "phase": if trial.family == Family::Decode { "decode" } else { "prefill" },
        "chosen": trial.is_chosen,
        "error": trial.outcome.as_ref().err(),
        "sums": trial.outcome.iter().flatten().map(sum).collect::<Value>(),
    })
}
