//! The items of a Responses request. OpenAI keeps adding types, so they go by their endings.

use laguna_chat::Message;

use super::{History, arguments, id_among, reasoning};
use crate::http::error::ApiError;
use crate::http::fields::Fields;
use crate::http::options::read_tool_name;

/// Where an item keeps what a tool gave.
const RESULT_KEYS: [&str; 5] = ["output", "outputs", "result", "results", "error"];

impl History {
    pub(in crate::http) fn add_item(&mut self, item: &Fields<'_>) -> Result<(), ApiError> {
        let is_reference = item.raw("role").is_none() && item.raw("id").is_some();
        let unnamed = if is_reference { "item_reference" } else { "message" };
        match item.text("type").as_deref().unwrap_or(unnamed) {
            "message" => self.add_message(item)?,
            "reasoning" => {
                let mut answer = self.take_answer();
                match reasoning::of_block(item) {
                    Some(text) => answer.append_reasoning(&text),
                    None => self.parts.omit("reasoning"),
                }
                self.messages.push(answer);
            }
            kind if kind.ends_with("_call") || kind == "program" => self.add_call(kind, item)?,
            kind if kind.ends_with("_output") => {
                let (id, result) = (id_among(item, &["call_id", "id"]), self.result_in(item));
                self.push_result(id, item, &result.unwrap_or_default());
            }
            kind => {
                let text = self.parts.gathered(item, kind, 0);
                match item.text("role").as_deref() {
                    Some("assistant") => {
                        let mut answer = self.take_answer();
                        answer.append_text(&text);
                        self.messages.push(answer);
                    }
                    Some(role @ ("system" | "developer")) => self.add_text(role, &text),
                    _ => self.add_text("user", &text),
                }
            }
        }
        Ok(())
    }

    fn add_call(&mut self, kind: &str, item: &Fields<'_>) -> Result<(), ApiError> {
        let name = read_tool_name(item)?;
        let name = name.unwrap_or_else(|| kind.trim_end_matches("_call").to_owned());
        let (id, mut answer) = (id_among(item, &["call_id", "id"]), self.take_answer());
        answer.append_call(id.clone(), name, arguments(item)?);
        self.messages.push(answer);

        // A tool that OpenAI ran has its result in the call's own item, if anywhere.
        let is_clients = matches!(kind, "function_call" | "custom_tool_call" | "tool_search_call");
        if !is_clients && item.raw("call_id").is_none() {
            let result = if kind.starts_with("image") { None } else { self.result_in(item) };
            let result = result.unwrap_or_else(|| self.parts.note(kind));
            self.messages.push(Message::tool_result(id, &result));
        }
        Ok(())
    }

    fn result_in(&mut self, item: &Fields<'_>) -> Option<String> {
        let mut texts: Vec<_> =
            RESULT_KEYS.iter().flat_map(|key| self.parts.result_texts(item.raw(key))).collect();
        texts.extend(self.parts.gather(item, &["tools", "content", "text"], 0));
        (!texts.is_empty()).then(|| texts.join("\n"))
    }
}
