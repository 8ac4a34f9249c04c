//! Keys that the user puts in place of a checkpoint's own.
//!
//! They are keys of `config.json`, or of a GGUF's header, which have a dot. The context and the
//! rotary settings may be given in the words of `config.json` for either.

use serde_json::{Map, Value, json};

type Keys = Map<String, Value>;

const CONTEXT: &str = "max_position_embeddings";
const KIND: &str = "rope_type";
const FACTOR: &str = "factor";
const TRAINED: &str = "original_max_position_embeddings";
const THETA: &str = "rope_theta";
/// The longest context that a config may have.
const MAX_POSITIONS: f64 = (1 << 24) as f64;

/// What a GGUF calls each rotary setting, after the name of its architecture.
const ROTARY_IN_GGUF: [(&str, &str); 6] = [
    (KIND, "rope.scaling.type"),
    (FACTOR, "rope.scaling.factor"),
    (TRAINED, "rope.scaling.original_context_length"),
    (THETA, "rope.freq_base"),
    ("beta_fast", "rope.scaling.yarn_beta_fast"),
    ("beta_slow", "rope.scaling.yarn_beta_slow"),
];

#[derive(Clone, Default)]
pub(super) struct Overrides {
    /// For the layers with full attention. Sliding layers never see far, and keep their table.
    rotary: Keys,
    context: Option<Value>,
    others: Keys,
}

impl Overrides {
    pub(super) fn new(keys: &Keys) -> Self {
        let mut all = Self::default();
        let is_flat = |section: &Keys| !section.values().any(Value::is_object);
        for (key, value) in keys.clone() {
            match (key.as_str(), value) {
                ("rope_scaling" | "rope_parameters", Value::Object(own)) if is_flat(&own) => {
                    all.rotary.extend(own);
                }
                ("rope_scaling", Value::Null) => {
                    _ = all.rotary.insert(KIND.into(), "default".into())
                }
                (THETA, value) => _ = all.rotary.insert(key, value),
                (CONTEXT, value) => all.context = Some(value),
                (_, value) => _ = all.others.insert(key, value),
            }
        }
        if let Some(kind) = all.rotary.remove("type") {
            all.rotary.entry(KIND).or_insert(kind);
        }
        all
    }

    /// Those that the checkpoint lacks, which may be misspelt.
    pub(super) fn new_keys(&self, own: &Keys) -> Vec<String> {
        self.others.keys().filter(|key| !own.contains_key(*key)).cloned().collect()
    }

    pub(super) fn apply_to_json(&self, config: &mut Value) -> Result<(), String> {
        if let Some(key) = self.others.keys().find(|key| key.contains('.')) {
            return Err(format!("`{key}` cannot be overridden: it is a key of a GGUF"));
        }
        // Parsing refuses any other config.
        if !config.is_object() {
            return Ok(());
        }
        for (key, value) in &self.others {
            merge_json(&mut config[key], value);
        }
        if !self.rotary.is_empty() {
            let context = config[CONTEXT].clone();
            let trained = [&config["rope_parameters"][TRAINED], &config[TRAINED], &context];
            let trained = trained.into_iter().find(|it| !it.is_null()).cloned().unwrap_or_default();
            let section = full_attention_section(config);
            if let Some(kind) = section.remove("type") {
                section.entry(KIND).or_insert(kind);
            }
            if self.rotary.contains_key(FACTOR) {
                // It follows from the factor.
                section.remove("attention_factor");
                if section.get(KIND).is_none_or(|kind| kind == "default") {
                    section.insert(KIND.into(), "linear".into());
                }
            }
            section.extend(self.rotary.clone());
            section.entry(FACTOR).or_insert(1.into());
            let trained = section.entry(TRAINED).or_insert(trained);
            config[CONTEXT] = self.stretched(&context, trained);
        }
        if let Some(context) = &self.context {
            config[CONTEXT] = context.clone();
        }
        Ok(())
    }

    pub(super) fn apply_to_gguf(&self, keys: &mut Keys) -> Result<(), String> {
        let refusal = |key: &str| format!("`{key}` cannot be overridden: a GGUF has no such key");
        if let Some(key) = self.others.keys().find(|key| !key.contains('.')) {
            return Err(refusal(key));
        }
        keys.extend(self.others.clone());
        let architecture = keys.get("general.architecture").and_then(Value::as_str);
        let architecture = architecture.unwrap_or_default().to_owned();
        let named = |key: &str| format!("{architecture}.{key}");
        let own = |keys: &Keys, key: &str| keys.get(&named(key)).cloned();

        if !self.rotary.is_empty() {
            let theta = own(keys, "rope.freq_base").unwrap_or(10_000.into());
            keys.entry(named("rope.freq_base_swa")).or_insert(theta);
            for (key, value) in &self.rotary {
                let spelling = ROTARY_IN_GGUF.iter().find(|(ours, _)| ours == key);
                let value = if value == "default" { "none".into() } else { value.clone() };
                keys.insert(named(spelling.ok_or_else(|| refusal(key))?.1), value);
            }
            let context = own(keys, "context_length").unwrap_or_default();
            let trained = named("rope.scaling.original_context_length");
            let stretched =
                self.stretched(&context, keys.entry(trained).or_insert(context.clone()));
            keys.insert(named("context_length"), stretched);
        }
        keys.extend(self.context.clone().map(|context| (named("context_length"), context)));
        Ok(())
    }

    /// A new factor lengthens the context to so many times the one first `trained` on.
    fn stretched(&self, context: &Value, trained: &Value) -> Value {
        let factor = self.rotary.get(FACTOR).and_then(Value::as_f64);
        match factor.zip(trained.as_f64()).map(|(factor, trained)| factor * trained) {
            Some(positions) if context.as_f64().is_some_and(|own| own < positions) => {
                (positions.min(MAX_POSITIONS) as u32).into()
            }
            _ => context.clone(),
        }
    }
}

/// If sliding layers shared the section, they are first given a copy.
fn full_attention_section(config: &mut Value) -> &mut Keys {
    let section = if config["rope_parameters"]["full_attention"].is_object() {
        &mut config["rope_parameters"]["full_attention"]
    } else {
        let has_parameters = config["rope_parameters"].is_object();
        let key = if has_parameters { "rope_parameters" } else { "rope_scaling" };
        if !config[key].is_object() {
            config[key] = json!({});
        }
        if config["swa_rope_parameters"].is_null() {
            config["swa_rope_parameters"] = config[key].clone();
        }
        &mut config[key]
    };
    section.as_object_mut().expect("it is an object on both paths")
}

/// Objects are merged key by key, and any other value is replaced.
#[doc(hidden)]
pub fn merge_json(own: &mut Value, given: &Value) {
    match given.as_object().filter(|_| own.is_object()) {
        Some(given) => given.iter().for_each(|(key, value)| merge_json(&mut own[key], value)),
        None => *own = given.clone(),
    }
}
