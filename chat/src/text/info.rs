//! What a model tells the clients that build their own prompts.

use super::TextModel;

impl TextModel {
    /// The Jinja source of the chat template in use.
    pub fn template_source(&self) -> Option<&str> {
        Some(self.template.as_ref().ok()?.source())
    }

    /// The text of a token that the checkpoint names, such as `eos_token`.
    pub fn named_token(&self, name: &str) -> Option<String> {
        let named = self.template.as_ref().ok().and_then(|template| template.default_text(name));
        // A model without a template or a tokenizer's config still starts and ends its texts.
        let used = || match name {
            "bos_token" => self.tokenizer.encode("", true).ok()?.first().copied(),
            "eos_token" => self.end_tokens.first().copied(),
            _ => None,
        };
        named.map(str::to_owned).or_else(|| self.tokenizer.token_of(used()?))
    }
}
