//! `laguna-rt dump`.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytemuck::cast_slice;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::Value;

use crate::model::EngineArgs;

/// Room after the tokens for a drafter's block.
const BLOCK_ROOM: usize = 64;

/// In a dump's metadata. Another engine's logits may have the same names and shapes as ours.
const MARK: (&str, &str) = ("written_by", "laguna-rt dump");
/// A dump's header lists at most four tensors.
const MAX_HEADER_BYTES: u64 = 4096;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A JSON array of token ids
    #[arg(long, value_name = "FILE")]
    tokens: PathBuf,
    /// The safetensors file to write: `logits` [T, V] and `experts` [sparse layers, T, K]. Only an earlier dump is replaced
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Also write `hidden_states` [layers + 1, T, H]
    #[arg(long)]
    hidden: bool,
    /// Also write `draft_logits` [n, block, V], for these context lengths, such as 1,7,16
    #[arg(long, value_name = "LENGTHS", value_delimiter = ',', requires = "draft")]
    draft_at: Vec<usize>,
    /// Run every op of the model as its own launch
    #[arg(long)]
    no_fuse: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

pub(crate) fn main(args: Args) -> Result<()> {
    let tokens = read_tokens(&args.tokens).with_context(|| args.tokens.display().to_string())?;
    let cannot_write = || format!("cannot write {}", args.out.display());
    // Found out now, not after a long run.
    destination(&args.out).with_context(cannot_write)?;

    let mut settings = args.engine.settings();
    (settings.inspect, settings.fuse) = (true, !args.no_fuse);
    settings.preferred_model_len = Some(tokens.len() + BLOCK_ROOM);
    let mut engine = args.engine.load_with(&settings)?;
    let found = pollster::block_on(engine.inspect(&tokens, &args.draft_at))?;

    let (rows, vocab) = (tokens.len(), engine.limits().vocab_size);
    let (experts, draft_logits) = (found.experts.concat(), found.draft_logits.concat());
    let hidden = if args.hidden { found.hidden_states.concat() } else { Vec::new() };
    let mut tensors = vec![("logits", Dtype::F32, vec![rows, vocab], cast_slice(&found.logits))];
    if let Some(first) = found.experts.first() {
        let shape = vec![found.experts.len(), rows, first.len() / rows];
        tensors.push(("experts", Dtype::I32, shape, cast_slice(&experts)));
    }
    if args.hidden {
        let shape = vec![found.hidden_states.len(), rows, found.hidden_states[0].len() / rows];
        tensors.push(("hidden_states", Dtype::F32, shape, cast_slice(&hidden)));
    }
    if let Some(first) = found.draft_logits.first() {
        let shape = vec![found.draft_logits.len(), first.len() / vocab, vocab];
        tensors.push(("draft_logits", Dtype::F32, shape, cast_slice(&draft_logits)));
    }
    let view = |(name, dtype, shape, bytes)| Ok((name, TensorView::new(dtype, shape, bytes)?));
    let views = tensors.into_iter().map(view).collect::<Result<Vec<_>>>()?;
    let out = destination(&args.out).with_context(cannot_write)?;
    // This writes beside the file and then renames, so a failure leaves an earlier dump whole.
    safetensors::serialize_to_file(views, Some([(MARK.0.into(), MARK.1.into())].into()), &out)
        .map_err(|error| anyhow::anyhow!("{}: {error}", cannot_write()))
}

/// Where `out` leads, if nothing is lost by writing there.
fn destination(out: &Path) -> Result<PathBuf> {
    match out.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let folder = out.parent().filter(|folder| !folder.as_os_str().is_empty());
            ensure!(folder.is_none_or(Path::is_dir), "no such folder");
            Ok(out.to_owned())
        }
        _ => {
            let path = out.canonicalize()?;
            let found = path.metadata()?;
            ensure!(
                found.is_file() && (found.len() == 0 || is_dump(&path)?),
                "it exists, and `dump` did not write it; choose another name, or delete it"
            );
            Ok(path)
        }
    }
}

fn is_dump(path: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    File::open(path)?.take(MAX_HEADER_BYTES).read_to_end(&mut start)?;
    let header = start.split_first_chunk().and_then(|(length, rest)| {
        let json = rest.get(..usize::try_from(u64::from_le_bytes(*length)).ok()?)?;
        serde_json::from_slice::<Value>(json).ok()
    });
    Ok(header.is_some_and(|header| header["__metadata__"][MARK.0] == MARK.1))
}

fn read_tokens(path: &Path) -> Result<Vec<u32>> {
    let text = fs::read_to_string(path)?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .context("expected a JSON array of token ids")
}
