//! `laguna-rt pull`: downloads a model ahead of its use.

use std::io::Write;

use anyhow::Result;
use laguna_runtime::ModelFiles;

use crate::model::Revisions;
use crate::output::stdout;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A huggingface.co id: ORG/REPO, or ORG/REPO:Q4_K_M for a GGUF
    model: String,
    /// The model's DFlash drafter, in the same form
    #[arg(long, value_name = "ID")]
    draft: Option<String>,
    #[command(flatten)]
    revisions: Revisions,
}

/// Prints the model's path, and the drafter's on a second line.
pub(crate) fn main(Args { model, draft, revisions }: Args) -> Result<()> {
    let files = ModelFiles::pull(revisions.of_model(&model))?;
    writeln!(stdout(), "{}", files.path().display())?;
    if let Some(draft) = draft {
        let files = ModelFiles::pull_drafter(revisions.of_drafter(&model, &draft))?;
        writeln!(stdout(), "{}", files.path().display())?;
    }
    Ok(())
}
