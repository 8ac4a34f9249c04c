//! `laguna-rt digests`, by which `scripts/gpu-check` finds a result that changes when it must not.
//! Digests can be compared only among runs of one binary.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;

use anyhow::{Result, ensure};
use laguna_runtime::{Engine, Finish, Request, Update};
use pollster::block_on;
use serde_json::{Map, json};

use crate::bench::arbitrary_prompt;
use crate::model::EngineArgs;
use crate::output::stdout;

/// The sizes of decode steps that are compared, and a prompt that takes several of each.
const STEP_ROWS: [usize; 3] = [1, 8, 16];
const SCORED_TOKENS: usize = 32;
const SAMPLED_TOKENS: usize = 16;
const PROMPT_REPEATS: usize = 3;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How often one decode step is run
    #[arg(long, value_name = "N", default_value_t = 200)]
    repeats: usize,
    /// Length of the prompt that is run three times. Over a chunk, several steps are under way at once
    #[arg(long, value_name = "N", default_value_t = 5000, value_parser = clap::value_parser!(u16).range(1..))]
    prompt_tokens: u16,
    #[command(flatten)]
    engine: EngineArgs,
}

pub(crate) fn main(args: Args) -> Result<()> {
    let prompt_tokens = usize::from(args.prompt_tokens);
    let mut settings = args.engine.settings();
    settings.preferred_model_len = Some(prompt_tokens.max(SCORED_TOKENS) + 1);
    (settings.max_num_seqs, settings.prefix_caching) = (1, false);
    let engine = &mut args.engine.load_with(&settings)?;
    let vocab = engine.limits().vocab_size;
    let request = |tokens, is_scored| {
        let mut request = Request::new(arbitrary_prompt(tokens, vocab, 0), 1);
        // A prompt that is scored goes through the decode kernels.
        (request.logprobs, request.prompt_logprobs) = (Some(vocab.min(20)), is_scored);
        request
    };

    let prompt = tally(engine, &request(prompt_tokens, false), PROMPT_REPEATS)?;
    let mut sampled = Request::new(arbitrary_prompt(8, vocab, 0), SAMPLED_TOKENS);
    (sampled.sampling.temperature, sampled.sampling.top_k) = (1.0, 20);
    let tokens: Vec<u32> = run(engine, sampled)?.into_iter().flat_map(|it| it.tokens).collect();
    let mut rows = Map::new();
    for count in STEP_ROWS {
        engine.set_chunk(count);
        rows.insert(count.to_string(), digest(&run(engine, request(SCORED_TOKENS, true))?).into());
    }
    let step = tally(engine, &request(8, true), args.repeats)?;
    let report = json!({ "rows": rows, "step": step, "prompt": prompt, "tokens": tokens });
    Ok(writeln!(stdout(), "{report:#}")?)
}

fn run(engine: &mut Engine, request: Request) -> Result<Vec<Update>> {
    engine.submit(request)?;
    let mut updates = Vec::new();
    while !engine.is_idle() {
        updates.extend(block_on(engine.step())?);
    }
    let finish = updates.last().and_then(|update| update.finish);
    ensure!(finish != Some(Finish::NotFinite), "a logit is NaN or infinite");
    Ok(updates)
}

/// How often each digest came.
fn tally(
    engine: &mut Engine,
    request: &Request,
    repeats: usize,
) -> Result<BTreeMap<String, usize>> {
    let mut counts = BTreeMap::new();
    for _ in 0..repeats {
        *counts.entry(digest(&run(engine, request.clone())?)).or_default() += 1;
    }
    Ok(counts)
}

/// Of the bits of all log-probabilities.
fn digest(updates: &[Update]) -> String {
    let mut hasher = DefaultHasher::new();
    for row in
        updates.iter().flat_map(|update| update.prompt_logprobs.iter().chain(&update.logprobs))
    {
        row.logprob.to_bits().hash(&mut hasher);
        row.top.iter().for_each(|(token, logprob)| (token, logprob.to_bits()).hash(&mut hasher));
    }
    format!("{:016x}", hasher.finish())
}
