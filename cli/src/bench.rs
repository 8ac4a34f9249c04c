//! `laguna-rt bench`.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Instant;

use anyhow::Result;
use laguna_compiler::plan::{Cost, Launch};
use laguna_compiler::predict::CardModel;
use laguna_runtime::{Engine, Request, StepTiming};
use pollster::block_on;
use serde_json::{Value, json};

use crate::bench_tiers;
use crate::model::EngineArgs;
use crate::output::stdout;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Rows of the decode steps to time. Several rows are verifies of 8, each of its own sequence
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "1,4,8,16,32,64,128")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    rows: Vec<u16>,
    /// Contexts to time them at. After the first, only steps of up to 8 rows are timed
    #[arg(long, value_name = "N,..", value_delimiter = ',', default_value = "4096,32768,131072")]
    contexts: Vec<usize>,
    /// Length of the prompt that prefill is timed on; 0 skips it
    #[arg(long, value_name = "N", default_value_t = 2048)]
    prefill_tokens: usize,
    /// Also time each kernel of one prefill step that ends at this position
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    prefill_context: Option<u32>,
    /// Also time a prefix of N tokens: computed, and brought back from each tier of the cache
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(16..))]
    restore_tokens: Option<u32>,
    /// Print the figures as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

pub(crate) fn main(args: Args) -> Result<()> {
    let mut settings = args.engine.settings();
    settings.min_decode_rows = args.rows.iter().copied().max().unwrap_or(1).into();
    let prefill_context = args.prefill_context.map(|context| context as usize);
    let contexts = args.contexts.iter().copied().chain(prefill_context);
    let restored = args.restore_tokens.map(|tokens| tokens as usize);
    let contexts = contexts.chain(restored.map(|tokens| tokens + 2));
    let longest = contexts.fold(args.prefill_tokens.saturating_add(1), usize::max);
    settings.preferred_model_len = Some(longest);
    let sequences = settings.min_decode_rows.div_ceil(8);
    settings.cache_tokens =
        Some(args.contexts[0].next_multiple_of(16).saturating_mul(sequences).max(longest));

    let (mut name, mut bandwidth) = (String::new(), 0.0);
    let open = || {
        let mut device = args.engine.device.open(&settings)?;
        device.insist();
        (name, bandwidth) = (device.name(), block_on(device.copy_bandwidth())?);
        Ok(device)
    };
    let mut engine = args.engine.load_on(open, &settings)?;
    let limit = engine.limits().max_model_len;

    let prefill_tokens = args.prefill_tokens.min(limit - 1);
    let prefill =
        (prefill_tokens > 0).then(|| prefill_rate(&mut engine, prefill_tokens)).transpose()?;
    let mut contexts: Vec<usize> =
        args.contexts.iter().map(|&context| context.min(limit)).collect();
    contexts.dedup();
    let mut steps = Vec::new();
    for (index, &context) in contexts.iter().enumerate() {
        for rows in
            args.rows.iter().map(|&rows| usize::from(rows)).filter(|&rows| index == 0 || rows <= 8)
        {
            match block_on(engine.time_step(rows, context))? {
                Some(timing) => steps.push(step_report(rows, context, &timing, bandwidth)),
                None => {
                    tracing::warn!("there is no room for {rows} rows at a context of {context}")
                }
            }
        }
    }

    let timed = prefill_context.map(|it| prefill_report(&mut engine, it.min(limit), bandwidth));
    let folder = settings.cache_dir.as_deref();
    let restore =
        restored.map(|tokens| bench_tiers::report(&mut engine, tokens.min(limit - 2), folder));
    let peak = CardModel::find(&name).map(|card| card.flops_per_second / 1e12);
    let report = json!({
        "model": args.engine.name(), "device": name, "copy_gb_per_second": bandwidth / 1e9,
        "maker_tflops_per_second": peak, "prefill_step": timed.transpose()?,
        "prefill": prefill.map(|rate| json!({ "tokens": prefill_tokens, "tokens_per_second": rate })),
        "steps": steps, "drafting": drafting_report(&mut engine, contexts[0])?,
        "restore": restore.transpose()?,
    });
    let text = if args.json {
        format!("{report:#}\n")
    } else {
        as_text(&report) + &bench_tiers::as_text(&report["restore"])
    };
    Ok(stdout().write_all(text.as_bytes())?)
}

pub(crate) fn arbitrary_prompt(tokens: usize, vocab: usize, variant: usize) -> Vec<u32> {
    (0..tokens).map(|index| ((index * 7919 + variant) % vocab) as u32).collect()
}

/// Null if there is no prefill plan.
fn prefill_report(engine: &mut Engine, context: usize, bandwidth: f64) -> Result<Value> {
    let Some((rows, timing)) = block_on(engine.time_prefill(context))? else {
        tracing::warn!("there is no prefill step that ends at position {context}");
        return Ok(Value::Null);
    };
    let flops: u64 = timing.launches.iter().map(|(_, cost, _)| cost.flops).sum();
    let mut report = step_report(rows, context, &timing, bandwidth);
    report["tflops_per_second"] = json!(flops as f64 / timing.time.as_secs_f64() / 1e12);
    Ok(report)
}

/// Tokens a second, on the second of two prompts: the first compiles.
fn prefill_rate(engine: &mut Engine, tokens: usize) -> Result<f64> {
    let mut seconds = 0.0;
    for round in 0..2 {
        let prompt = arbitrary_prompt(tokens, engine.limits().vocab_size, round);
        engine.submit(Request::new(prompt, 1))?;
        let started = Instant::now();
        while !engine.is_idle() {
            block_on(engine.step())?;
        }
        seconds = started.elapsed().as_secs_f64();
    }
    Ok(tokens as f64 / seconds)
}

/// For each count of drafts, what a step of one sequence takes, and so how many tokens it must give to be as
/// fast as steps that do not draft. Null without a drafter.
fn drafting_report(engine: &mut Engine, context: usize) -> Result<Value> {
    let most = engine.limits().draft_width;
    let plain = if most > 0 { block_on(engine.time_step(1, context))? } else { None };
    let Some(plain) = plain.map(|timing| timing.time.as_secs_f64()) else { return Ok(Value::Null) };
    let mut counts = Vec::new();
    for drafts in 1..=most {
        let Some(timing) = block_on(engine.time_drafting(drafts, context))? else { break };
        let [drafter, target] = [timing.drafter, timing.target].map(|time| time.as_secs_f64());
        counts.push(json!({
            "width": drafts, "drafter_milliseconds": 1e3 * drafter, "verify_milliseconds": 1e3 * target,
            "break_even_acceptance_length": (drafter + target) / plain,
        }));
    }
    Ok(json!({ "context": context, "plain_milliseconds": 1e3 * plain, "widths": counts }))
}

fn step_report(rows: usize, context: usize, timing: &StepTiming, bandwidth: f64) -> Value {
    let rate = |bytes: u64, seconds: f64, cards: usize| {
        let per_second = (seconds > 0.0).then(|| bytes as f64 / seconds);
        let share = per_second.map(|rate| rate / (bandwidth * cards as f64));
        json!({ "milliseconds": 1e3 * seconds, "bytes": bytes, "gb_per_second": per_second.map(|rate| rate / 1e9), "bandwidth_share": share })
    };
    // By kernel, shape and rounding: launches, their cost, and seconds.
    let mut kernels: BTreeMap<(&str, String, bool), (usize, Cost, f64)> = BTreeMap::new();
    let mut bytes_read = 0;
    for (Launch { kernel, .. }, cost, time) in &timing.launches {
        let shape = kernel.detail();
        let shape = shape.split(" =>").next().unwrap_or_default().to_owned();
        let sums = kernels.entry((kernel.name(), shape, kernel.is_rounded())).or_default();
        *sums = (sums.0 + 1, sums.1 + *cost, sums.2 + time.as_secs_f64());
        bytes_read += cost.weight_bytes + cost.cache_bytes;
    }
    let mut kernels: Vec<_> = kernels.into_iter().collect();
    kernels.sort_by(|(_, a), (_, b)| b.2.total_cmp(&a.2));
    let kernels = kernels.into_iter().map(|((name, shape, rounded), (launches, cost, seconds))| {
        let mut report = rate(cost.weight_bytes + cost.cache_bytes + cost.value_bytes, seconds, 1);
        (report["kernel"], report["shape"], report["launches"]) =
            (name.into(), shape.into(), launches.into());
        (report["flops"], report["rounded"]) = (cost.flops.into(), rounded.into());
        report
    });

    let cards = timing.launches.iter().map(|(launch, ..)| launch.card + 1).max().unwrap_or(1);
    let mut report = rate(bytes_read, timing.time.as_secs_f64(), cards);
    (report["rows"], report["context"]) = (rows.into(), context.into());
    report["kernels"] = kernels.collect();
    report
}

fn as_text(report: &Value) -> String {
    let number = |value: &Value| value.as_f64().unwrap_or(f64::NAN);
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let rates = |row: &Value| {
        let [time, rate, share] =
            ["milliseconds", "gb_per_second", "bandwidth_share"].map(|key| number(&row[key]));
        format!("{time:10.3} {rate:9.1} {:5.0}%", 100.0 * share)
    };
    let mut lines = vec![
        format!("{} on {}", text(&report["model"]), text(&report["device"])),
        format!(
            "copy bandwidth of one card: {:.1} GB/s, read and written together",
            number(&report["copy_gb_per_second"])
        ),
    ];
    if let Some(rate) = report["prefill"]["tokens_per_second"].as_f64() {
        lines.push(format!("prefill of {} tokens: {rate:.1} tok/s", report["prefill"]["tokens"]));
    }
    let steps = report["steps"].as_array().map_or(&[][..], Vec::as_slice);
    lines.push("\nBytes are the plan's: with several rows, as if no two shared an expert.".into());
    lines.push(" rows  context         ms      GB/s  share".into());
    lines.extend(steps.iter().map(|step| {
        format!("{:5} {:8} {}", number(&step["rows"]), number(&step["context"]), rates(step))
    }));
    if let Some(counts) = report["drafting"]["widths"].as_array() {
        lines.push(format!(
            "\nDrafting pays above these acceptance lengths. A step without it takes {:.3} ms.",
            number(&report["drafting"]["plain_milliseconds"])
        ));
        lines.push("drafts  drafter ms   verify ms  acceptance length".into());
        lines.extend(counts.iter().map(|row| {
            let [drafts, drafter, verify, length] = [
                "width",
                "drafter_milliseconds",
                "verify_milliseconds",
                "break_even_acceptance_length",
            ]
            .map(|key| number(&row[key]));
            let remark =
                if length > drafts + 1.0 { ", which so few drafts cannot reach" } else { "" };
            format!("{drafts:6} {drafter:11.3} {verify:11.3}  {length:.2}{remark}")
        }));
    }
    let first = steps.first().map(|step| ("The first step".into(), step));
    let prefill = Some(&report["prefill_step"]).filter(|step| !step.is_null()).map(|step| {
        let (rows, rate) = (&step["rows"], number(&step["tflops_per_second"]));
        (format!("A prefill step of {rows} rows, at {rate:.2} TFLOP/s"), step)
    });
    for (title, step) in first.into_iter().chain(prefill) {
        lines.push(format!("\n{title}, by kernel:\nlaunches         ms      GB/s  share"));
        for row in step["kernels"].as_array().into_iter().flatten() {
            lines.push(format!(
                "{:8} {}  {} {}",
                number(&row["launches"]),
                rates(row),
                text(&row["kernel"]),
                text(&row["shape"])
            ));
        }
    }
    lines.join("\n") + "\n"
}
