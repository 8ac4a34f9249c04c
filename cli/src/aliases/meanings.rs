//! What each kind of mapped flag does to the command.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::mapped::{API_KEY, CONFIG, DRAFTING, GENERATION, KWARGS, LOAD_FORMATS, Meaning};
use super::mapped::{KERNELS, MODEL_LENGTH, TOTAL_CONTEXT};
use super::samplers;
use super::translation::Translation;
use super::values;
use crate::cache_type;

const MAX_DRAFT_WIDTH: usize = 15;
pub(super) const ONE_KEY: &str = "laguna-rt takes exactly one API key";

impl Translation {
    /// `given` has as many values as the flag takes.
    pub(super) fn apply(&mut self, flag: &str, meaning: Meaning, given: &[OsString]) -> Result<()> {
        let first = given.first().map_or(OsStr::new(""), OsString::as_os_str);
        let is_path =
            matches!(meaning, Meaning::Same(_) | Meaning::Variable(_) | Meaning::ApiKeyFile);
        let text = first.to_str().or(is_path.then_some("")).context("it is not UTF-8")?;
        let value = first.to_owned();
        match meaning {
            Meaning::Same(ours) => self.set(ours, Some(value)),
            Meaning::Count(ours) => self.set(ours, values::count(text)?.map(|it| it.to_string())),
            Meaning::List(ours) => {
                let with_commas = || text.split(',').map(|item| item.trim().to_owned()).collect();
                let items: Vec<String> =
                    serde_json::from_str(text).unwrap_or_else(|_| with_commas());
                items.iter().for_each(|item| self.add(ours, item));
            }
            Meaning::Switch(ours) => self.switch_on(ours),
            Meaning::Object(ours) => self.merge(ours, &object(text)?),
            // Without a value, vLLM's --hf-token asks for the saved token, which we use anyway.
            Meaning::Variable(_) if given.is_empty() => self.ignore(flag, ""),
            Meaning::Variable(name) => self.set_variable(flag, name, value),
            Meaning::Offline => self.set_variable(flag, "HF_HUB_OFFLINE", "1".into()),
            Meaning::Threads => match values::count(text)? {
                None | Some(0) => {}
                Some(count) => {
                    self.set_variable(flag, "RAYON_NUM_THREADS", count.to_string().into())
                }
            },

            Meaning::GpuLayers => {
                let count = if text == "all" || text == "-2" { None } else { values::count(text)? };
                self.set("--gpu-layers", count.map(|it| it.to_string()));
            }
            Meaning::Model => self.name_model(value)?,
            Meaning::HubFile => self.hub_file = Some(text.to_owned()),
            Meaning::Tokenizer => self.tokenizer = Some(value),
            Meaning::LoadFormat if LOAD_FORMATS.split(' ').any(|name| name == text) => {
                self.ignore(flag, "");
            }
            Meaning::LoadFormat => self.set(flag, Some(value)),
            Meaning::ApiKey => self.set_key(value)?,
            Meaning::ApiKeyFile => self.set_key(read_key(value.as_ref())?.into())?,
            Meaning::Context(ours) => {
                let size = values::count(text)?.filter(|&size| size > 0 || ours == MODEL_LENGTH);
                for flag in [MODEL_LENGTH, TOTAL_CONTEXT] {
                    self.set(flag, size.filter(|_| flag == ours).map(|size| size.to_string()));
                }
            }
            Meaning::Quantization if KERNELS.split(' ').any(|name| name == text) => {
                self.ignore(&format!("{flag} {text}"), "the checkpoint's format picks the kernels");
            }
            Meaning::Quantization => {
                self.set("--quantization", Some(text.replace("compressed_", "compressed-")));
            }
            Meaning::Differs(here) => self.notes.push(format!("{flag} is not followed: {here}")),
            Meaning::CacheType(half) => {
                cache_type::nearest(text).map_err(anyhow::Error::msg)?;
                self.cache_types[half] = Some(text.to_owned());
            }

            Meaning::Drafting(key) => self.merge(DRAFTING, &json!({ key: text })),
            Meaning::DraftBlock => self.set_drafts(text.parse::<usize>()?.saturating_sub(1)),
            Meaning::DraftLimit => self.set_drafts(text.parse::<usize>()?.min(MAX_DRAFT_WIDTH)),

            Meaning::Rope(key) => self.set_rope(key, values::number(text)?),
            Meaning::RopeFrequencyScale => self.set_rope("factor", values::number(text)?.recip()),
            Meaning::RopeKind => {
                let scaling = match text {
                    "none" => json!({ "rope_type": "default" }),
                    "linear" | "yarn" => json!({ "rope_type": text }),
                    _ => object(text).ok().context("it must be none, linear, yarn or JSON")?,
                };
                self.merge(CONFIG, &json!({ "rope_scaling": scaling }));
            }
            Meaning::GgufKeys => {
                for entry in text.split(',') {
                    self.merge(CONFIG, &values::gguf_key(entry)?);
                }
            }

            // llama-server's seed has 32 bits, and all of them set is its -1.
            Meaning::Seed if text == "-1" || text == "4294967295" => {
                self.set("--seed", None::<&str>)
            }
            Meaning::Seed => {
                self.notes.push(format!("with {flag}, equal requests get equal answers"));
                self.set("--seed", Some(value));
            }
            Meaning::MaxTokens => {
                // -2 asks for the rest of the context, which no limit gives here too.
                let limit = if text == "-2" { None } else { values::count(text)? };
                ensure!(limit != Some(0), "an answer has at least one token");
                self.merge(GENERATION, &json!({ "max_new_tokens": limit }));
            }
            Meaning::Samplers { are_letters } => {
                self.samplers = Some(samplers::read(text, are_letters)?);
            }
            Meaning::PenaltyWindow => self.penalty_window = Some(text.parse()?),
            Meaning::LogitBias => match values::logit_bias(text)? {
                (token, f32::NEG_INFINITY) => self.suppress(token),
                (token, bias) => {
                    self.append(GENERATION, "sequence_bias", json!([[token], bias.min(f32::MAX)]));
                }
            },
            Meaning::SuppressedTokens => {
                for token in given {
                    self.suppress(token.to_string_lossy().parse()?);
                }
            }
            Meaning::SamplingDefaults => match text {
                "model" => self.set("--generation-config", Some("auto")),
                "openai" => self.set("--generation-config", Some("vllm")),
                _ => bail!("it must be model or openai"),
            },

            Meaning::Reasoning => {
                let asked =
                    if given.is_empty() { Some(Some(true)) } else { values::on_or_off(text) };
                if let Some(is_on) = asked.context("it must be on, off or auto")? {
                    self.merge(KWARGS, &json!({ "enable_thinking": is_on }));
                }
            }
            Meaning::ReasoningEffort if text == "default" => self.ignore(flag, ""),
            // As in a request: Laguna's template has no levels, so any but `none` is thinking.
            Meaning::ReasoningEffort => {
                let is_on = text != "none";
                self.merge(KWARGS, &json!({ "reasoning_effort": text, "enable_thinking": is_on }));
            }
            Meaning::PreserveReasoning(is_on) => {
                self.merge(KWARGS, &json!({ "preserve_thinking": is_on }));
            }
        }
        Ok(())
    }

    fn set_variable(&mut self, flag: &str, name: &'static str, value: OsString) {
        self.notes.push(format!("{flag} sets {name}"));
        self.variables.push((name, value));
    }

    /// If the last one counted, the holder of another would be locked out without a word.
    fn set_key(&mut self, key: OsString) -> Result<()> {
        ensure!(!self.has(API_KEY), ONE_KEY);
        self.set(API_KEY, Some(key));
        Ok(())
    }

    fn set_drafts(&mut self, count: usize) {
        self.merge(DRAFTING, &json!({ "num_speculative_tokens": count }));
    }

    fn set_rope(&mut self, key: &str, value: f64) {
        if value > 0.0 && value.is_finite() {
            self.merge(CONFIG, &json!({ "rope_scaling": { key: value } }));
        }
    }

    fn suppress(&mut self, token: u32) {
        self.append(GENERATION, "suppress_tokens", token.into());
    }
}

fn object(text: &str) -> Result<Value> {
    Ok(serde_json::from_str::<Map<_, _>>(text).context("it must be a JSON object")?.into())
}

/// The file has a key on each line that is not empty or a comment.
fn read_key(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).with_context(|| path.display().to_string())?;
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    match lines.filter(|line| !line.is_empty() && !line.starts_with('#')).collect::<Vec<_>>()[..] {
        [key] => Ok(key.to_owned()),
        ref keys => bail!("{ONE_KEY}, but {} has {}", path.display(), keys.len()),
    }
}
