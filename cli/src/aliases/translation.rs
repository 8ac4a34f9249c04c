//! A command in our own flags, as it is built up from another server's.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use anyhow::{Context, Result, ensure};
use laguna_runtime::{builtin, merge_json};
use serde_json::{Value, json};

use super::mapped::DRAFTING;
use super::meanings::ONE_KEY;
use super::samplers::{self, Sampler};
use super::values;
use crate::cache_type;

const DRAFT: &str = "--draft";

pub(super) struct Command {
    /// What follows `serve`.
    pub arguments: Vec<OsString>,
    pub variables: Vec<(&'static str, OsString)>,
    pub notes: Vec<String>,
}

#[derive(Default)]
pub(super) struct Translation {
    /// Our flags, each with its values; a switch has none.
    flags: BTreeMap<String, Vec<OsString>>,
    /// The flags that hold a JSON object, to which several of theirs may add.
    objects: BTreeMap<&'static str, Value>,
    /// What was accepted and has no effect, by the reason.
    ignored: BTreeMap<&'static str, Vec<String>>,
    model: Option<OsString>,
    pub hub_file: Option<String>,
    pub tokenizer: Option<OsString>,
    /// Of the keys and of the values.
    pub cache_types: [Option<String>; 2],
    pub penalty_window: Option<i64>,
    pub samplers: Option<Vec<Sampler>>,
    /// That word is taken for the model, but may have been meant as a second key.
    pub has_word_after_key: bool,
    pub variables: Vec<(&'static str, OsString)>,
    pub notes: Vec<String>,
}

impl Translation {
    pub(super) fn name_model(&mut self, model: OsString) -> Result<()> {
        let is_first = self.model.replace(model).is_none();
        ensure!(is_first || !self.has_word_after_key, ONE_KEY);
        ensure!(is_first, "the model is named twice");
        Ok(())
    }

    /// As in the other servers, the last one given counts. `None` leaves the default.
    pub(super) fn set(&mut self, flag: &str, value: Option<impl Into<OsString>>) {
        match value {
            Some(value) => self.flags.insert(flag.to_owned(), vec![value.into()]),
            None => self.flags.remove(flag),
        };
    }

    pub(super) fn add(&mut self, flag: &str, value: impl AsRef<OsStr>) {
        self.flags.entry(flag.to_owned()).or_default().push(value.as_ref().to_owned());
    }

    pub(super) fn switch_on(&mut self, flag: &str) {
        self.flags.insert(flag.to_owned(), Vec::new());
    }

    pub(super) fn has(&self, flag: &str) -> bool {
        self.flags.contains_key(flag)
    }

    pub(super) fn merge(&mut self, flag: &'static str, object: &Value) {
        merge_json(self.objects.entry(flag).or_default(), object);
    }

    /// Adds to the list under `key` in the flag's object.
    pub(super) fn append(&mut self, flag: &'static str, key: &str, item: Value) {
        match &mut self.objects.entry(flag).or_default()[key] {
            Value::Array(list) => list.push(item),
            other => *other = json!([item]),
        }
    }

    pub(super) fn ignore(&mut self, what: &str, reason: &'static str) {
        self.ignored.entry(reason).or_default().push(what.to_owned());
    }

    /// Settles what depends on several flags.
    pub(super) fn finish(mut self) -> Result<Command> {
        if let Some(file) = &self.hub_file {
            let model = self.model.as_ref().and_then(|model| model.to_str());
            let model = model.context("--hf-file needs --hf-repo")?;
            let repository = model.split_once(':').map_or(model, |(repository, _)| repository);
            self.model = Some(format!("{repository}:{file}").into());
        }
        ensure!(
            self.tokenizer.is_none() || self.tokenizer == self.model,
            "--tokenizer cannot be honoured: laguna-rt uses the model's own. Leave it out"
        );
        self.settle_drafting();
        self.settle_cache_type();
        self.settle_samplers()?;
        self.settle_penalty_window()?;
        for (flag, object) in std::mem::take(&mut self.objects) {
            self.set(flag, Some(object.to_string()));
        }

        let mut arguments = Vec::new();
        for (flag, values) in self.flags {
            arguments.extend(values.is_empty().then(|| flag.clone().into()));
            // Attached, a value may start with a hyphen.
            arguments.extend(values.iter().map(|it| [flag.as_ref(), &**it].join("=".as_ref())));
        }
        arguments.extend(self.model.into_iter().flat_map(|model| ["--".into(), model]));
        self.notes.extend(self.ignored.iter().map(|(reason, flags)| {
            let reason = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
            format!("these have no effect here: {}{reason}", flags.join(", "))
        }));
        Ok(Command { arguments, variables: self.variables, notes: self.notes })
    }

    /// Drafting changes no token, so a way of it that we lack is left out.
    fn settle_drafting(&mut self) {
        let Some(Value::Object(mut keys)) = self.objects.remove(DRAFTING) else { return };
        keys.retain(|_, value| !value.is_null());
        let text = |value: Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let is_dflash =
            |method: &str| ["dflash", "draft-dflash"].contains(&&*method.to_lowercase());
        if let Some(method) = keys.remove("method").map(text)
            && !method.split(',').any(is_dflash)
        {
            return self.ignore(
                &format!("drafting by {method}"),
                "drafts come from DFlash and by look-up",
            );
        }
        let is_builtin = self.model.as_ref().is_none_or(|model| model == builtin::NAME);
        if !(keys.contains_key("model") || self.has(DRAFT) || is_builtin) {
            return self.ignore("the flags for drafting", "no drafter is named; see --draft");
        }
        for (key, value) in keys {
            match key.as_str() {
                "model" => self.set(DRAFT, Some(text(value))),
                "revision" => self.set("--draft-revision", Some(text(value))),
                "num_speculative_tokens" => self.set("--num-speculative-tokens", Some(text(value))),
                _ => self.ignore(&format!("{key} in {DRAFTING}"), ""),
            }
        }
    }

    /// We have one type for keys and values, so the more precise counts. llama-server's is f16.
    fn settle_cache_type(&mut self) {
        if self.cache_types == [None, None] {
            return;
        }
        let [keys, values] = self.cache_types.each_ref().map(|it| it.as_deref().unwrap_or("f16"));
        let ours = cache_type::at_least(&[keys, values]);
        if [keys, values] != [ours; 2] {
            self.notes.push(format!("keys in {keys} and values in {values} are cached as {ours}"));
        }
        self.set("--kv-cache-dtype", Some(ours));
    }

    /// Whether each of the sampler's flags does something; `None` if it is not given.
    fn effects(&self, sampler: Sampler) -> impl Iterator<Item = Option<bool>> {
        sampler.flags().iter().map(move |&(flag, none)| {
            let value = self.flags.get(flag)?[0].to_str()?;
            Some(!values::is_same(value, none) && (sampler, value) != (Sampler::TopK, "-1"))
        })
    }

    fn turn_off(&mut self, sampler: Sampler) {
        sampler.flags().iter().for_each(|&(flag, none)| self.set(flag, Some(none)));
    }

    fn settle_samplers(&mut self) -> Result<()> {
        let Some(mut listed) = self.samplers.take() else { return Ok(()) };
        for sampler in samplers::OURS.into_iter().filter(|sampler| !listed.contains(sampler)) {
            if self.effects(sampler).any(|it| it == Some(true)) {
                self.notes
                    .push(format!("{} is not among the samplers, and is off", sampler.name()));
            }
            self.turn_off(sampler);
        }
        listed.retain(|&sampler| !self.effects(sampler).all(|it| it == Some(false)));
        self.notes.extend(samplers::check_order(&listed)?);
        Ok(())
    }

    fn settle_penalty_window(&mut self) -> Result<()> {
        const REASON: &str = "penalties count all earlier tokens";
        match self.penalty_window {
            None | Some(-1) => {}
            Some(0) => self.turn_off(Sampler::Penalties),
            // 64 is llama-server's default, and so says no more than a penalty alone does.
            Some(tokens) => {
                ensure!(
                    tokens == 64 || !self.effects(Sampler::Penalties).any(|it| it == Some(true)),
                    "--repeat-last-n cannot be honoured: {REASON}. Leave it out, or set it to -1"
                );
                self.notes.push(format!("--repeat-last-n is not followed: {REASON}"));
            }
        }
        Ok(())
    }
}
