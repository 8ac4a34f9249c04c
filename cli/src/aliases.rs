//! The flags of vLLM, SGLang and llama-server, so that their commands work after `laguna-rt serve`.
//!
//! They are rewritten before the arguments are parsed, which keeps them out of `--help`.

use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};
use clap::error::ErrorKind;
use serde_json::{Map, Value};

const DRAFT: &str = "--draft";
const DRAFT_REVISION: &str = "--draft-revision";
const DRAFT_WIDTH: &str = "--num-speculative-tokens";
const MAX_DRAFT_WIDTH: usize = 15;

#[derive(Clone, Copy)]
enum Meaning {
    Model,
    /// A file in the model's repository on the hub.
    HubFile,
    /// One of our flags, with the same value.
    Same(&'static str),
    /// Has no value and no effect.
    Switch,
    /// Has a value and no effect.
    Setting,
    /// Chooses what is always on here, and must have this value.
    Always(&'static str),
    SpeculativeConfig,
    GenerationConfig,
    /// The drafts and the token before them.
    DraftBlock,
    /// llama-server clamps this, where we refuse.
    DraftLimit,
    /// 0 is the model's own.
    ContextSize,
    /// Our own flag, whose list vLLM writes as JSON.
    Origins,
}

fn meaning(flag: &str) -> Option<Meaning> {
    Some(match flag {
        "--model" | "--model-path" | "-m" | "-hf" | "-hfr" | "--hf-repo" => Meaning::Model,
        "-hff" | "--hf-file" => Meaning::HubFile,
        "-hfd" | "-hfrd" | "--hf-repo-draft" | "--spec-draft-hf" => Meaning::Same(DRAFT),
        "--speculative-draft-model-path" | "--model-draft" | "-md" => Meaning::Same(DRAFT),
        "--speculative-draft-model-revision" => Meaning::Same(DRAFT_REVISION),
        "-tp" | "--tp" | "--tp-size" => Meaning::Same("--tensor-parallel-size"),
        "-pp" | "--pp-size" => Meaning::Same("--pipeline-parallel-size"),
        "--context-length" => Meaning::Same("--max-model-len"),
        "-np" | "--parallel" | "--max-running-requests" => Meaning::Same("--max-num-seqs"),
        "-ub" | "--ubatch-size" => Meaning::Same("--max-num-batched-tokens"),
        "--mem-fraction-static" => Meaning::Same("--gpu-memory-utilization"),
        "--alias" => Meaning::Same("--served-model-name"),
        "--temp" => Meaning::Same("--temperature"),
        "--chat-template-file" => Meaning::Same("--chat-template"),
        "--chat-template-kwargs" => Meaning::Same("--default-chat-template-kwargs"),
        "--enable-auto-tool-choice"
        | "--trust-remote-code"
        | "--enforce-eager"
        | "--enable-prefix-caching"
        | "--enable-chunked-prefill"
        | "--disable-custom-all-reduce"
        | "--jinja"
        | "--no-mmap" => Meaning::Switch,
        "--dtype" | "--moe-backend" | "-fa" | "--flash-attn" | "-ngl" | "--n-gpu-layers" | "-b"
        | "--batch-size" => Meaning::Setting,
        "--tool-call-parser" | "--reasoning-parser" => Meaning::Always("poolside_v1"),
        "--speculative-algorithm" => Meaning::Always("dflash"),
        "--spec-type" => Meaning::Always("draft-dflash"),
        "--speculative-config" => Meaning::SpeculativeConfig,
        "--override-generation-config" => Meaning::GenerationConfig,
        "--speculative-num-draft-tokens" => Meaning::DraftBlock,
        "--spec-draft-n-max" => Meaning::DraftLimit,
        "-c" | "--ctx-size" => Meaning::ContextSize,
        "--allowed-origins" => Meaning::Origins,
        _ => return None,
    })
}

/// The process's arguments in our own terms. Exits as the parser does if an alias is misused.
pub(crate) fn arguments() -> Vec<OsString> {
    match Translation::of(std::env::args_os()) {
        Ok(Translation { arguments, ignored, .. }) => {
            if !ignored.is_empty() {
                eprintln!("note: these have no effect here: {}", ignored.join(", "));
            }
            arguments
        }
        Err(error) => clap::Error::raw(ErrorKind::InvalidValue, format!("{error:#}\n")).exit(),
    }
}

#[derive(Default)]
struct Translation {
    arguments: Vec<OsString>,
    /// What was accepted and has no effect.
    ignored: Vec<String>,
    model: Option<OsString>,
    hub_file: Option<String>,
}

impl Translation {
    fn of(mut given: impl Iterator<Item = OsString>) -> Result<Self> {
        let mut all = Self { arguments: given.by_ref().take(2).collect(), ..Self::default() };
        let is_serve = all.arguments.get(1).is_some_and(|command| command == "serve");
        while let Some(argument) = given.next() {
            let text = argument.to_str().filter(|_| is_serve).unwrap_or_default();
            let (flag, attached) =
                text.split_once('=').map_or((text, None), |(flag, value)| (flag, Some(value)));
            match meaning(flag) {
                None => all.arguments.push(argument),
                Some(Meaning::Switch) => all.ignored.push(flag.to_owned()),
                Some(meaning) => {
                    let value = attached.map(OsString::from).or_else(|| given.next());
                    let value = value.with_context(|| format!("{flag} needs a value"))?;
                    all.add(flag, meaning, value).with_context(|| format!("invalid {flag}"))?;
                }
            }
        }
        if let Some(file) = &all.hub_file {
            let model = all.model.as_ref().and_then(|model| model.to_str());
            let model = model.context("--hf-file needs --hf-repo")?;
            let repository = model.split_once(':').map_or(model, |(repository, _)| repository);
            all.model = Some(format!("{repository}:{file}").into());
        }
        if let Some(model) = all.model.take() {
            // First, where a flag with a list of values cannot take it.
            all.arguments.insert(2, model);
        }
        Ok(all)
    }

    fn add(&mut self, flag: &str, meaning: Meaning, value: OsString) -> Result<()> {
        let text = value.to_string_lossy().into_owned();
        match meaning {
            Meaning::Model => {
                ensure!(self.model.replace(value).is_none(), "the model is named twice");
            }
            Meaning::HubFile => self.hub_file = Some(text),
            Meaning::Same(ours) => self.set(ours, value),
            Meaning::Switch | Meaning::Setting => self.ignored.push(format!("{flag} {text}")),
            Meaning::Always(only) => {
                ensure!(text.eq_ignore_ascii_case(only), "only {only} is implemented, not {text}");
                self.ignored.push(flag.to_owned());
            }
            Meaning::SpeculativeConfig | Meaning::GenerationConfig => {
                let members: Map<String, Value> =
                    serde_json::from_str(&text).context("it must be a JSON object")?;
                for (key, value) in members {
                    self.add_member(flag, meaning, &key, &value)?;
                }
            }
            Meaning::DraftBlock => {
                self.set(DRAFT_WIDTH, text.parse::<usize>()?.saturating_sub(1).to_string())
            }
            Meaning::DraftLimit => {
                self.set(DRAFT_WIDTH, text.parse::<usize>()?.min(MAX_DRAFT_WIDTH).to_string())
            }
            Meaning::Origins => match serde_json::from_str::<Vec<String>>(&text) {
                Ok(origins) => origins.into_iter().for_each(|origin| self.set(flag, origin)),
                Err(_) => self.set(flag, value),
            },
            Meaning::ContextSize if text == "0" => {}
            Meaning::ContextSize => self.set("--max-model-len", value),
        }
        Ok(())
    }

    fn add_member(&mut self, flag: &str, meaning: Meaning, key: &str, value: &Value) -> Result<()> {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        match (meaning, key) {
            (Meaning::SpeculativeConfig, "model") => self.set(DRAFT, text),
            (Meaning::SpeculativeConfig, "revision") if !value.is_null() => {
                self.set(DRAFT_REVISION, text)
            }
            (Meaning::SpeculativeConfig, "num_speculative_tokens") => self.set(DRAFT_WIDTH, text),
            (Meaning::SpeculativeConfig, "method") if text == "dflash" => {}
            (Meaning::SpeculativeConfig, "method") => {
                bail!("only dflash is implemented, not {text}")
            }
            (Meaning::GenerationConfig, "top_k") if text == "-1" => self.set("--top-k", "0"),
            (Meaning::GenerationConfig, "temperature" | "top_k" | "top_p" | "min_p") => {
                self.set(&format!("--{}", key.replace('_', "-")), text);
            }
            _ => self.ignored.push(format!("{key} in {flag}")),
        }
        Ok(())
    }

    fn set(&mut self, flag: &str, value: impl Into<OsString>) {
        self.arguments.extend([flag.into(), value.into()]);
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    fn translate(command: &str) -> Result<Translation> {
        Translation::of(format!("laguna-rt {command}").split_whitespace().map(OsString::from))
    }

    #[test]
    fn the_commands_of_other_servers_become_ours() {
        for (theirs, ours, ignored) in [
            (
                r#"--served-model-name a b --model M -tp 4 --tool-call-parser poolside_v1
                   --enable-auto-tool-choice --quantization compressed-tensors
                   --speculative-config={"model":"D","num_speculative_tokens":7,"method":"dflash"}
                   --override-generation-config {"top_p":0.9,"other":1}"#,
                "M --served-model-name a b --tensor-parallel-size 4 --quantization \
                 compressed-tensors --draft D --num-speculative-tokens 7 --top-p 0.9",
                3,
            ),
            (
                "--model-path M --speculative-algorithm DFLASH --speculative-draft-model-path D
                 --speculative-num-draft-tokens 16 --port 30000",
                "M --draft D --num-speculative-tokens 15 --port 30000",
                1,
            ),
            (
                "-m M -md D --spec-type draft-dflash --spec-draft-n-max 64 -fa on --jinja -c 0
                 --temp 0.7",
                "M --draft D --num-speculative-tokens 15 --temperature 0.7",
                3,
            ),
            (
                r#"M --revision a --speculative-config {"model":"D","revision":"b"}"#,
                "M --revision a --draft D --draft-revision b",
                0,
            ),
            ("M -md D --speculative-draft-model-revision b", "M --draft D --draft-revision b", 0),
            ("-hff f.gguf -hf O/M:Q8_0 -hfd O/D:BF16", "O/M:f.gguf --draft O/D:BF16", 0),
        ] {
            let translation = translate(&format!("serve {theirs}")).unwrap();
            assert_eq!(translation.arguments[2..].join(" ".as_ref()), ours);
            assert_eq!(translation.ignored.len(), ignored, "{theirs}");
            assert!(crate::Cli::try_parse_from(translation.arguments).is_ok(), "{ours}");
        }
        assert_eq!(translate("run M --prompt -m").unwrap().arguments.len(), 5);
    }

    #[test]
    fn a_misused_alias_is_named() {
        for (flags, message) in [
            ("-md", "-md needs a value"),
            ("-hff f.gguf", "--hf-file needs --hf-repo"),
            ("--tool-call-parser hermes", "invalid --tool-call-parser: only poolside_v1"),
            ("--speculative-config 7", "invalid --speculative-config: it must be a JSON object"),
            (r#"--speculative-config {"method":"eagle"}"#, "only dflash is implemented, not eagle"),
        ] {
            let error = format!("{:#}", translate(&format!("serve M {flags}")).err().unwrap());
            assert!(error.contains(message), "{error}");
        }
    }
}
