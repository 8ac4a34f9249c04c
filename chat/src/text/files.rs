//! What concerns text in a checkpoint: its small files, or the keys of its GGUF header.

use std::path::PathBuf;

use laguna_runtime::ModelFiles;
use minijinja::Value as Variable;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::generation_keys::keys_of_gguf;
use super::gguf::{Vocabulary, get};
use super::tokenizer::Tokenizer;
use crate::error::SetupError;
use crate::template::Json;

const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const TOKENIZER: &str = "tokenizer.json";
const TEMPLATE: &str = "chat_template.jinja";

/// The keys of `tokenizer_config.json` that transformers hands to a chat template.
const NAMED_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
pub(super) enum TokenIds {
    One(u32),
    Many(Vec<u32>),
}

impl TokenIds {
    pub(super) fn as_slice(&self) -> &[u32] {
        match self {
            Self::One(id) => std::slice::from_ref(id),
            Self::Many(ids) => ids,
        }
    }
}

#[derive(Default, Deserialize)]
struct Config {
    model_type: Option<String>,
    eos_token_id: Option<TokenIds>,
}

#[derive(Default, Deserialize)]
struct GenerationConfig {
    eos_token_id: Option<TokenIds>,
    default_chat_template_kwargs: Option<Json>,
}

/// A file that is absent counts as empty. A GGUF's keys are put where these files would have them.
#[derive(Default)]
pub(super) struct TextFiles {
    config: Config,
    generation: GenerationConfig,
    /// All the keys of `generation_config.json`.
    pub(super) generation_keys: Map<String, Value>,
    tokenizer_config: Map<String, Value>,
    tokenizer_json: String,
    /// A chat template, and where it was found.
    pub(super) template: Option<(String, &'static str)>,
    /// The files to name in messages.
    pub(super) generation_path: PathBuf,
    tokenizer_path: PathBuf,
}

impl TextFiles {
    pub(super) fn read(files: &ModelFiles) -> Result<Self, SetupError> {
        let template_file =
            || Ok::<_, SetupError>(read_text(files, TEMPLATE)?.map(|text| (text, TEMPLATE)));
        if let Some(keys) = files.gguf_keys().map_err(|error| SetupError::Load(error.into()))? {
            let invalid = |reason| SetupError::File { path: files.path(), reason };
            let mut all = Self::from_gguf(&keys).map_err(invalid)?;
            // GGUFs of several models often share a folder, so a file there comes second.
            if all.template.is_none() {
                all.template = template_file()?;
            }
            return Ok(Self { generation_path: files.path(), tokenizer_path: files.path(), ..all });
        }
        let (tokenizer_config, tokenizer_path) =
            (read_json(files, TOKENIZER_CONFIG)?, files.path_of(TOKENIZER));
        let tokenizer_json = read_text(files, TOKENIZER)?.ok_or_else(|| SetupError::File {
            path: tokenizer_path.clone(),
            reason: "the file is missing, and text cannot be read or written without it".into(),
        })?;
        Ok(Self {
            config: read_config(files)?,
            generation: read_json(files, GENERATION_CONFIG)?,
            generation_keys: read_json(files, GENERATION_CONFIG)?,
            template: template_file()?
                .or_else(|| Some((template_in(&tokenizer_config)?.to_owned(), TOKENIZER_CONFIG))),
            tokenizer_config,
            tokenizer_json,
            generation_path: files.path_of(GENERATION_CONFIG),
            tokenizer_path,
        })
    }

    fn from_gguf(keys: &Map<String, Value>) -> Result<Self, String> {
        // In the order of `NAMED_TOKENS`, with the format's own spelling.
        const NAMES: [&str; 7] = ["bos", "eos", "unknown", "seperator", "padding", "cls", "mask"];
        let vocabulary = Vocabulary::new(keys)?;
        let mut tokenizer_config = Map::new();
        for (key, name) in NAMED_TOKENS.into_iter().zip(NAMES) {
            tokenizer_config
                .extend(vocabulary.named(name)?.map(|(_, text)| (key.into(), text.into())));
        }
        let template =
            get(keys, "tokenizer.chat_template")?.filter(|source: &&str| !is_stub(source));
        Ok(Self {
            config: Config {
                model_type: get(keys, "general.architecture")?,
                eos_token_id: Some(TokenIds::Many(vocabulary.end_tokens()?)),
            },
            generation_keys: keys_of_gguf(keys),
            tokenizer_config,
            tokenizer_json: vocabulary.tokenizer_json()?,
            template: template.map(|source| (source.to_owned(), "the GGUF's header")),
            ..Self::default()
        })
    }

    pub(super) fn tokenizer(&self) -> Result<Tokenizer, SetupError> {
        Tokenizer::parse(&self.tokenizer_json, self.token("bos_token"))
            .map_err(|reason| SetupError::File { path: self.tokenizer_path.clone(), reason })
    }

    pub(super) fn is_laguna(&self) -> bool {
        self.config.model_type.as_deref() == Some("laguna")
    }

    /// The text of a named token such as `bos_token`, which older files wrap in an object.
    pub(super) fn token(&self, name: &str) -> Option<&str> {
        let token = self.tokenizer_config.get(name)?;
        token.get("content").unwrap_or(token).as_str()
    }

    pub(super) fn end_token_ids(&self) -> Vec<u32> {
        let lists = [&self.generation.eos_token_id, &self.config.eos_token_id];
        lists.into_iter().flatten().flat_map(TokenIds::as_slice).copied().collect()
    }

    /// What every rendering of the chat template starts with.
    pub(super) fn template_variables(&self) -> Vec<(String, Variable)> {
        let tokens = NAMED_TOKENS
            .into_iter()
            .filter_map(|name| Some((name.to_owned(), Variable::from(self.token(name)?))));
        let defaults = self.generation.default_chat_template_kwargs.as_ref();
        tokens.chain(defaults.and_then(Json::entries).unwrap_or_default()).collect()
    }
}

fn template_in(tokenizer_config: &Map<String, Value>) -> Option<&str> {
    let source = match tokenizer_config.get("chat_template")? {
        Value::Array(named) => &named.iter().find(|one| one["name"] == "default")?["template"],
        source => source,
    };
    source.as_str().filter(|source| !is_stub(source))
}

/// Some checkpoints hold only a pointer to the template file, or nothing.
fn is_stub(source: &str) -> bool {
    let is_one_tag = source.matches("{%").count() == 1;
    source.is_empty() || (is_one_tag && source.contains("include") && source.contains(TEMPLATE))
}

fn read_text(files: &ModelFiles, name: &str) -> Result<Option<String>, SetupError> {
    files.text(name).map_err(|error| SetupError::Load(error.into()))
}

fn read_config(files: &ModelFiles) -> Result<Config, SetupError> {
    let json = files.config_json().map_err(|error| SetupError::Load(error.into()))?;
    json.map_or(Ok(Config::default()), serde_path_to_error::deserialize).map_err(|error| {
        SetupError::File { path: files.path_of("config.json"), reason: error.to_string() }
    })
}

fn read_json<T: DeserializeOwned + Default>(
    files: &ModelFiles,
    name: &str,
) -> Result<T, SetupError> {
    let Some(text) = read_text(files, name)? else { return Ok(T::default()) };
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&text))
        .map_err(|error| SetupError::File { path: files.path_of(name), reason: error.to_string() })
}
