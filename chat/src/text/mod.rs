//! Everything that a checkpoint says about text.

mod defaults;
mod detokenizer;
mod files;
mod generation_keys;
mod gguf;
mod info;
mod pieces;
mod stop_strings;
mod tokenizer;
mod visible;

use jiff::ZonedDateTime;
use laguna_runtime::{ModelFiles, Penalties, Sampling};
use minijinja::Value;
use serde_json::Map;

pub(crate) use defaults::Bans;
pub(crate) use detokenizer::Detokenizer;
pub(crate) use stop_strings::{Released, StopStrings};
pub use tokenizer::Tokenizer;
pub use visible::visible;

use crate::error::{ChatError, SetupError};
use crate::sampling::SamplingOptions;
use crate::template::{Chat, ChatTemplate};
use defaults::Defaults;
use files::TextFiles;

/// Ends a Laguna turn. Some checkpoints leave it out of their end tokens.
const LAGUNA_END_OF_TURN: &str = "</assistant>";

/// What the command line puts in place of a checkpoint's own settings.
#[derive(Default)]
pub struct Overrides {
    pub chat_template: Option<String>,
    pub template_variables: Vec<(String, Value)>,
    pub sampling: SamplingOptions,
    /// How many tokens the model may reason, unless a request says.
    pub thinking_budget: Option<usize>,
    /// Replaces all the defaults in `generation_config.json`. Its end tokens stay.
    pub generation_config: Option<Map<String, serde_json::Value>>,
    /// Replace some of them. `sampling` wins over these.
    pub generation_keys: Map<String, serde_json::Value>,
}

impl Overrides {
    /// Refuses settings for generation that are malformed, or that cannot be honoured.
    pub fn validate(&self) -> Result<(), String> {
        self.sampling.validate().map_err(|error| error.to_string())?;
        if let Some(keys) = &self.generation_config {
            Defaults::read(keys).map_err(|reason| format!("the generation config: {reason}"))?;
        }
        defaults::check_given(&self.generation_keys)
    }
}

/// A model's tokenizer, chat template and defaults for generation.
pub struct TextModel {
    pub tokenizer: Tokenizer,
    /// The tokens that end an answer.
    pub(crate) end_tokens: Vec<u32>,
    /// An end token's text, which also ends an answer when it is spelled in pieces.
    pub(crate) end_text: Option<&'static str>,
    pub(crate) defaults: Defaults,
    pub(crate) default_thinking_budget: Option<usize>,
    /// Whether it marks reasoning and tool calls in the way that `parser` reads.
    pub(crate) has_markup: bool,
    /// A model with no usable template still serves completions, so the reason is kept for chats.
    template: Result<ChatTemplate, String>,
}

impl TextModel {
    #[cfg(test)]
    pub(crate) fn load(path: &std::path::Path) -> Result<Self, SetupError> {
        Self::load_with(&ModelFiles::at(path).expect("the path exists"), &Overrides::default())
    }

    pub fn load_with(files: &ModelFiles, overrides: &Overrides) -> Result<Self, SetupError> {
        let files = TextFiles::read(files)?;
        let model = Self::new(&files, overrides)?;
        model.defaults.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        if let Err(reason) = &model.template {
            tracing::warn!("{reason}");
        } else if files.template.is_none() && overrides.chat_template.is_none() {
            tracing::info!(
                "the checkpoint has no chat template; using the built-in one for Laguna"
            );
        }
        Ok(model)
    }

    fn new(files: &TextFiles, overrides: &Overrides) -> Result<Self, SetupError> {
        let tokenizer = files.tokenizer()?;
        let end_text = files.is_laguna().then_some(LAGUNA_END_OF_TURN);

        let defaults = Defaults::new(&files.generation_keys, overrides)
            .map_err(|reason| SetupError::File { path: files.generation_path.clone(), reason })?;

        let mut end_tokens = files.end_token_ids();
        end_tokens.extend(&defaults.end_tokens);
        let named = [files.token("eos_token"), end_text];
        end_tokens.extend(named.into_iter().flatten().filter_map(|text| tokenizer.id_of(text)));
        end_tokens.sort_unstable();
        end_tokens.dedup();

        let template = chat_template(files, overrides);
        Ok(Self {
            tokenizer,
            end_tokens,
            end_text,
            defaults,
            default_thinking_budget: overrides.thinking_budget,
            has_markup: files.is_laguna(),
            template,
        })
    }

    /// The most tokens in an answer whose request sets no limit.
    pub fn default_max_tokens(&self) -> Option<usize> {
        self.defaults.max_tokens
    }

    /// The prompt's text. It holds the special tokens, so encode it without adding any.
    pub(crate) fn render(&self, chat: &Chat, date: ZonedDateTime) -> Result<String, ChatError> {
        match &self.template {
            Ok(template) => template.render(chat, date),
            Err(reason) => Err(ChatError::new("messages", reason)),
        }
    }
}

/// What a checkpoint's text files come to, for `laguna-rt inspect`.
pub struct TextSummary {
    /// Where the chat template comes from, or why there is none.
    pub template: Result<&'static str, String>,
    pub stop_tokens: Vec<(u32, String)>,
    pub sampling: Sampling,
    pub penalties: Penalties,
    /// Of the defaults for generation that are not honoured.
    pub warnings: Vec<String>,
}

impl TextSummary {
    pub fn of(files: &ModelFiles) -> Result<Self, SetupError> {
        let files = TextFiles::read(files)?;
        let model = TextModel::new(&files, &Overrides::default())?;
        let place = files.template.map_or("built in, for Laguna", |(_, place)| place);
        let named = |&id: &u32| (id, model.tokenizer.decode(&[id]).unwrap_or_default());
        let sampling = &model.defaults.sampling;
        Ok(Self {
            template: model.template.as_ref().map(|_| place).map_err(Clone::clone),
            stop_tokens: model.end_tokens.iter().map(named).collect(),
            sampling: sampling.resolve(sampling, 0),
            penalties: sampling.penalties(sampling),
            warnings: model.defaults.warnings.clone(),
        })
    }
}

fn chat_template(files: &TextFiles, overrides: &Overrides) -> Result<ChatTemplate, String> {
    let own = files.template.as_ref().map(|(source, _)| source.as_str());
    let source = match overrides.chat_template.as_deref().or(own) {
        Some(source) => source,
        None if files.is_laguna() => ChatTemplate::LAGUNA,
        None => {
            return Err("This model has no chat template, so it can only complete prompts. \
                        To chat with it, add a chat_template.jinja to its folder."
                .to_owned());
        }
    };
    let variables = [files.template_variables(), overrides.template_variables.clone()].concat();
    ChatTemplate::new(source, variables)
        .map_err(|error| format!("This model's chat template does not compile: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::template::Message;
    use crate::test_data::{date, folder_with};

    const LAGUNA: (&str, &str) = ("config.json", r#"{"model_type": "laguna"}"#);
    const LLAMA: (&str, &str) = ("config.json", r#"{"model_type": "llama", "eos_token_id": 7}"#);

    fn load(files: &[(&str, &str)]) -> Result<TextModel, SetupError> {
        TextModel::load(folder_with(files).path())
    }

    fn render(files: &[(&str, &str)]) -> Result<String, String> {
        let chat = Chat::new(vec![Message::text("user", "hi")]);
        load(files).unwrap().render(&chat, date()).map_err(|error| error.message)
    }

    #[test]
    fn end_tokens_come_from_all_three_files() {
        let generation = ("generation_config.json", "\u{feff}{\"eos_token_id\": [9, 7]}");
        let tokenizer = ("tokenizer_config.json", r#"{"eos_token": {"content": "<think>"}}"#);
        assert_eq!(load(&[LLAMA, generation, tokenizer]).unwrap().end_tokens, [7, 9, 18]);
    }

    #[test]
    fn laguna_always_stops_at_the_end_of_a_turn() {
        assert_eq!(load(&[LAGUNA]).unwrap().end_tokens, [24]);
    }

    #[test]
    fn sampling_defaults_are_read_and_checked() {
        let good = ("generation_config.json", r#"{"temperature": 0.5, "top_k": -1}"#);
        let sampling = load(&[LLAMA, good]).unwrap().defaults.sampling;
        assert_eq!(
            (sampling.temperature, sampling.top_k, sampling.top_p),
            (Some(0.5), Some(0), None)
        );

        for bad in [r#"{"top_p": 2}"#, r#"{"top_p": "high"}"#] {
            let error = load(&[LLAMA, ("generation_config.json", bad)]).err().unwrap().to_string();
            assert!(error.contains("generation_config.json: top_p"), "{error}");
        }
    }

    #[test]
    fn the_template_file_wins_over_the_tokenizer_config() {
        let config = r#"{"bos_token": "<s>", "chat_template": "{{ bos_token }}config"}"#;
        let config = ("tokenizer_config.json", config);
        assert_eq!(render(&[LLAMA, config]).unwrap(), "<s>config");
        let file = ("chat_template.jinja", "\u{feff}file");
        assert_eq!(render(&[LLAMA, config, file]).unwrap(), "file");
    }

    #[test]
    fn the_default_of_several_named_templates_is_used() {
        let config = r#"{"chat_template": [
            {"name": "rag", "template": "a"}, {"name": "default", "template": "b"}]}"#;
        assert_eq!(render(&[LLAMA, ("tokenizer_config.json", config)]).unwrap(), "b");
    }

    #[test]
    fn laguna_falls_back_to_the_built_in_template() {
        let stub = r#"{"chat_template": "{% include 'chat_template.jinja' %}"}"#;
        let thinking = r#"{"default_chat_template_kwargs": {"enable_thinking": false}}"#;
        let files = [LAGUNA, ("tokenizer_config.json", stub), ("generation_config.json", thinking)];
        assert_eq!(
            render(&files).unwrap(),
            "\u{3008}|EOS|\u{3009}<user>hi</user>\n<assistant></think>"
        );
    }

    #[test]
    fn a_missing_or_broken_template_fails_only_the_chat() {
        assert!(render(&[LLAMA]).unwrap_err().contains("has no chat template"));
        let error = render(&[LLAMA, ("chat_template.jinja", "{% if %}")]).unwrap_err();
        assert!(error.contains("does not compile"), "{error}");
    }
}
