//! `laguna-rt inspect`: what a checkpoint holds, and what would be used of it.

use std::io::Write;

use anyhow::Result;
use laguna_chat::TextSummary;
use laguna_compiler::config::{Config, Gate, Layer, Mlp};
use laguna_compiler::human_bytes;
use laguna_runtime::{ModelName, Summary, TensorGroup};
use serde_json::{Value, json};

use crate::output::stdout;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A target or a drafter: a folder, a GGUF file, or a huggingface.co id. No weights are downloaded
    model: String,
    /// The branch, tag or commit of a huggingface.co id [default: main]
    #[arg(long)]
    revision: Option<String>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

struct Report {
    summary: Summary,
    /// A drafter uses its target's.
    text: Option<TextSummary>,
    /// Those that loading would log.
    warnings: Vec<String>,
}

pub(crate) fn main(args: Args) -> Result<()> {
    let summary = Summary::of(ModelName::new(&args.model, args.revision.as_deref()))?;
    let mut warnings = summary.config.body().warnings.clone();
    let files = summary.files.as_ref().filter(|_| matches!(summary.config, Config::Target(_)));
    let text = files.map(TextSummary::of);
    match &text {
        Some(Err(error)) => warnings.push(format!("`serve` and `run` would stop at {error}")),
        Some(Ok(text)) => {
            warnings.extend(text.template.clone().err().into_iter().chain(text.warnings.clone()));
        }
        None => {}
    }
    let report = Report { text: text.and_then(Result::ok), summary, warnings };
    let text = if args.json { format!("{:#}\n", report.as_json()) } else { report.as_text() };
    Ok(stdout().write_all(text.as_bytes())?)
}

/// Each distinct description once, after the number of layers that it fits.
fn kinds(layers: &[Layer], describe: impl Fn(&Layer) -> String) -> Vec<String> {
    let mut kinds: Vec<(usize, String)> = Vec::new();
    for description in layers.iter().map(describe) {
        match kinds.iter_mut().find(|(_, known)| *known == description) {
            Some((count, _)) => *count += 1,
            None => kinds.push((1, description)),
        }
    }
    kinds.into_iter().map(|(count, description)| format!("{count} x {description}")).collect()
}

fn attention(layer: &Layer) -> String {
    let reach = layer.window.map_or("full".into(), |window| format!("window of {window}"));
    let gate = match layer.gate {
        Gate::None => "",
        Gate::PerHead | Gate::Unstated => ", gated by head",
        Gate::PerElement => ", gated by element",
    };
    format!("{reach}, {} heads, {} channels rotated{gate}", layer.heads, layer.rope.rotated())
}

fn mlp(layer: &Layer) -> String {
    match layer.mlp {
        Mlp::Dense { width } => format!("dense, {width} wide"),
        Mlp::Sparse(experts) => {
            let routed =
                format!("{} of {} experts, {} wide", experts.top_k, experts.count, experts.width);
            match experts.shared_width {
                0 => routed,
                width => format!("{routed}, and a shared one {width} wide"),
            }
        }
    }
}

impl Report {
    fn architecture(&self) -> &'static str {
        match &self.summary.config {
            Config::Drafter(_) => "dflash",
            Config::Target(config) => config.architecture.name(),
        }
    }

    fn container(&self) -> &'static str {
        match (self.summary.is_gguf, self.summary.file_bytes.is_empty()) {
            (true, _) => "gguf",
            (false, false) => "safetensors",
            (false, true) => "config only",
        }
    }

    fn total(&self, of: impl Fn(&TensorGroup) -> u64) -> u64 {
        self.summary.groups.iter().map(of).sum()
    }

    fn as_json(&self) -> Value {
        let Summary { config, file_bytes, groups, .. } = &self.summary;
        let body = config.body();
        let group = |group: &TensorGroup| {
            json!({
                "name": group.name, "format": group.format.to_string(), "parameters": group.parameters,
                "file_bytes": group.file_bytes, "device_bytes": group.device_bytes,
            })
        };
        let mut report = json!({
            "architecture": self.architecture(), "container": self.container(),
            "files": file_bytes.len(), "file_bytes": file_bytes.iter().sum::<u64>(),
            "parameters": self.total(|group| group.parameters), "device_bytes": self.total(|group| group.device_bytes),
            "layers": body.layers.len(), "hidden_size": body.hidden, "vocab_size": body.vocab, "head_dim": body.head_dim,
            "kv_heads": body.kv_heads, "context": body.max_positions, "tied_embeddings": body.tied_embeddings,
            "attention": kinds(&body.layers, attention), "mlps": kinds(&body.layers, mlp),
            "groups": groups.iter().map(group).collect::<Value>(), "warnings": self.warnings,
        });
        if let Config::Drafter(drafter) = config {
            (report["block_size"], report["captures"]) =
                (json!(drafter.block_size), json!(drafter.captures));
        }
        if let Some(TextSummary { template, stop_tokens, sampling, penalties, .. }) = &self.text {
            report["chat_template"] = json!(template.as_ref().ok());
            report["stop_tokens"] =
                stop_tokens.iter().map(|(id, text)| json!({ "id": id, "text": text })).collect();
            report["sampling"] = json!({
                "temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p, "min_p": sampling.min_p,
                "repetition_penalty": penalties.repetition,
            });
        }
        report
    }

    fn as_text(&self) -> String {
        let Summary { config, file_bytes, groups, .. } = &self.summary;
        let body = config.body();
        let mut text = String::new();
        let mut field = |name: &str, value: String| text += &format!("{name:15}{value}\n");
        let list = |lines: Vec<String>| lines.join(&format!("\n{:15}", ""));

        field("architecture", self.architecture().into());
        let size = human_bytes(file_bytes.iter().sum());
        field(
            "files",
            match file_bytes.len() {
                0 => self.container().into(),
                1 => format!("{}, {size}", self.container()),
                files => format!("{}, {size} in {files} files", self.container()),
            },
        );
        let tied = if body.tied_embeddings { " (the embedding is also the head)" } else { "" };
        field(
            "dimensions",
            format!(
                "{} layers, hidden size {}, {} key-value heads of {}, vocabulary {}{tied}, context {}",
                body.layers.len(),
                body.hidden,
                body.kv_heads,
                body.head_dim,
                body.vocab,
                body.max_positions,
            ),
        );
        field("attention", list(kinds(&body.layers, attention)));
        field("MLPs", list(kinds(&body.layers, mlp)));
        if let Config::Drafter(drafter) = config {
            let (most, captures) = (drafter.max_drafts(), &drafter.captures);
            field("drafts", format!("up to {most}, from the target's layers {captures:?}"));
        }
        if let Some(TextSummary { template, stop_tokens, sampling, penalties, .. }) = &self.text {
            field("chat template", template.as_deref().unwrap_or("none").into());
            field(
                "stop tokens",
                list(stop_tokens.iter().map(|(id, text)| format!("{id} {text}")).collect()),
            );
            field(
                "sampling",
                format!(
                    "temperature {}, top-k {}, top-p {}, min-p {}, repetition penalty {}",
                    sampling.temperature,
                    sampling.top_k,
                    sampling.top_p,
                    sampling.min_p,
                    penalties.repetition,
                ),
            );
        }

        let heading = ["tensors", "format", "parameters", "in the files", "on a device"];
        let row = |name: &str, format: String, [parameters, file, device]: [u64; 3]| {
            let file = if file_bytes.is_empty() { "-".into() } else { human_bytes(file) };
            [name.into(), format, parameters.to_string(), file, human_bytes(device)]
        };
        let sizes = |group: &TensorGroup| [group.parameters, group.file_bytes, group.device_bytes];
        let rows =
            groups.iter().map(|group| row(group.name, group.format.to_string(), sizes(group)));
        let all =
            row("all", String::new(), [0, 1, 2].map(|size| self.total(|group| sizes(group)[size])));
        text += "\n";
        for [name, format, parameters, file, device] in
            [heading.map(String::from)].into_iter().chain(rows).chain([all])
        {
            text += &format!("{name:20}{format:16}{parameters:>14}{file:>14}{device:>14}\n");
        }
        self.warnings.iter().for_each(|warning| text += &format!("\nwarning: {warning}\n"));
        text
    }
}
