//! Reads a conversation, in any API's form, into messages of plain text.
//!
//! What an agent has put in its history comes back with every later request, so refusing it would
//! end the conversation. Whatever has text gives its text, and the rest becomes a note.

mod items;
mod parts;
mod reasoning;
#[cfg(test)]
mod tests;
mod tool_data;

use laguna_chat::{Chat, Json, Message};
use serde_json::json;
use serde_json::value::RawValue;

use super::error::ApiError;
use super::fields::{Fields, as_text};
use parts::{Parts, each};

/// The one argument of a custom tool, which takes free text.
pub(super) const CUSTOM_ARGUMENT: &str = "input";
/// Marks an `encrypted_content` as ours, which holds the reasoning as it is.
pub(super) const REASONING_MARK: &str = "laguna-rt:";
/// Where a result names its call.
const RESULT_IDS: [&str; 4] = ["tool_call_id", "tool_use_id", "call_id", "id"];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Api {
    Chat,
    Messages,
    Responses,
}

pub(super) struct History {
    api: Api,
    messages: Vec<Message>,
    parts: Parts,
}

impl History {
    /// It starts with the instructions that a request has beside its messages.
    pub(super) fn new(api: Api, request: &Fields<'_>) -> Self {
        let mut history = Self { api, messages: Vec::new(), parts: Parts::default() };
        for text in ["system", "instructions"].iter().filter_map(|name| request.raw(name)) {
            history.add_instructions("system", Some(text));
        }
        history
    }

    /// The conversation of a request that has `messages`.
    pub(super) fn read(api: Api, request: &Fields<'_>) -> Result<Chat, ApiError> {
        request.require::<&RawValue>("messages")?;
        let (mut history, messages) = (Self::new(api, request), request.list("messages")?);
        if messages.len() == 0 {
            return Err(ApiError::invalid("messages", "There must be at least one message."));
        }
        for message in messages {
            history.add_message(&message?)?;
        }
        Ok(history.finish())
    }

    pub(super) fn finish(self) -> Chat {
        self.parts.log_omissions();
        Chat::new(self.messages)
    }

    pub(super) fn add_text(&mut self, role: &str, text: &str) {
        self.messages.push(Message::text(role, text));
    }

    fn add_message(&mut self, sent: &Fields<'_>) -> Result<(), ApiError> {
        let before = self.messages.len();
        // No client has these in a history. They are mistakes, which show at the first request.
        let role: String = sent.require("role")?;
        let roles = "`system`, `developer`, `user`, `assistant` or `tool`";
        let is_scalar =
            sent.raw("content").is_some_and(|it| !it.get().starts_with(['"', '[', '{']));
        match known_role(&role).ok_or_else(|| sent.unknown("role", &role, roles))? {
            "tool" => self.add_tool_message(sent),
            _ if is_scalar => {
                let message = "Content must be a string or a list of parts.";
                return Err(ApiError::invalid(sent.param("content"), message));
            }
            role @ ("system" | "developer") => self.add_instructions(role, sent.raw("content")),
            role => self.add_turn(role, sent)?,
        }
        if let Some(message) = self.messages[before..].last_mut() {
            message.name = message.name.take().or(sent.text("name"));
        }
        Ok(())
    }

    fn add_instructions(&mut self, role: &str, content: Option<&RawValue>) {
        let texts = self.parts.texts(content);
        let text = if self.api == Api::Messages { steady(&texts) } else { texts.join("\n") };
        self.add_text(role, &text);
    }

    fn add_result(&mut self, sent: &Fields<'_>) {
        let text = self.parts.result_texts(sent.raw("content")).join("\n");
        self.push_result(id_among(sent, &RESULT_IDS), sent, &text);
    }

    fn push_result(&mut self, id: Option<String>, sent: &Fields<'_>, text: &str) {
        let mut result = Message::tool_result(id, text);
        result.name = sent.text("name").or(sent.text("tool_name"));
        self.messages.push(result);
    }

    /// It is one result, unless it holds blocks that each are. Other parts then join the last.
    fn add_tool_message(&mut self, sent: &Fields<'_>) {
        let (mut blocks, mut others) = (Vec::new(), Vec::new());
        for raw in each(sent.raw("content")) {
            match Fields::of(raw, "").filter(|it| it.text("type").as_deref() == Some("tool_result"))
            {
                Some(block) => blocks.push(block),
                None => others.push(raw),
            }
        }
        if blocks.is_empty() {
            return self.add_result(sent);
        }
        let mut outer_id = id_among(sent, &RESULT_IDS);
        for (index, block) in blocks.iter().enumerate() {
            let others = if index + 1 == blocks.len() { &others[..] } else { &[] };
            let contents = block.raw("content").into_iter().chain(others.iter().copied());
            let texts: Vec<_> =
                contents.flat_map(|raw| self.parts.result_texts(Some(raw))).collect();
            let id = id_among(block, &RESULT_IDS).or_else(|| outer_id.take());
            self.push_result(id, block, &texts.join("\n"));
        }
    }

    /// Results among the blocks become messages of their own. They go ahead of a user's text, and
    /// cut an answer in two.
    fn add_turn(&mut self, role: &str, sent: &Fields<'_>) -> Result<(), ApiError> {
        let is_answer = role == "assistant";
        // Outside chat, an answer's text blocks are one text that calls have cut up.
        let gap = if is_answer && self.api != Api::Chat { "" } else { "\n" };
        let mut message = if is_answer { self.take_answer() } else { Message::text(role, "") };
        let reasoning = reasoning::of_message(sent);
        reasoning.iter().for_each(|text| message.append_reasoning(text));

        let (mut texts, mut has_results) = (Vec::new(), false);
        for (index, raw) in each(sent.raw("content")).into_iter().enumerate() {
            let Some(block) = Fields::of(raw, &format!("{}[{index}]", sent.param("content")))
            else {
                texts.extend(self.parts.texts(Some(raw)));
                continue;
            };
            let kind = block.text("type").unwrap_or_default();
            if kind.ends_with("tool_result") {
                if is_answer {
                    message.append_text(&std::mem::take(&mut texts).join(gap));
                    let so_far = std::mem::replace(&mut message, Message::text(role, ""));
                    self.messages.extend((!so_far.is_empty()).then_some(so_far));
                }
                self.add_result(&block);
                has_results = true;
            } else if is_answer && kind.ends_with("tool_use") {
                let (id, name) = (id_among(&block, &["id"]), block.require("name")?);
                message.append_call(id, name, block.get("input")?);
            } else if is_answer && reasoning::is_kind(&kind) {
                match reasoning::of_block(&block) {
                    _ if reasoning.is_some() => {}
                    Some(text) => message.append_reasoning(&text),
                    None => self.parts.omit(&kind),
                }
            } else {
                texts.push(self.parts.text(&block, raw));
            }
        }
        texts.extend(sent.text("refusal").filter(|text| !text.is_empty()));
        texts.extend(self.parts.attachments(sent));
        message.append_text(&texts.join(gap));
        if is_answer {
            append_calls(sent, &mut message)?;
        }
        if !(has_results && texts.is_empty() && message.is_empty()) {
            self.messages.push(message);
        }
        Ok(())
    }

    /// The answer to add to. In Responses, adjacent reasoning, text and calls are one turn.
    fn take_answer(&mut self) -> Message {
        let goes_on = |last: &mut Message| self.api == Api::Responses && last.is_assistant();
        self.messages.pop_if(goes_on).unwrap_or_else(|| Message::text("assistant", ""))
    }
}

/// The calls that chat keeps beside a message's content.
fn append_calls(sent: &Fields<'_>, answer: &mut Message) -> Result<(), ApiError> {
    let calls = each(sent.raw("tool_calls")).into_iter().chain(sent.raw("function_call"));
    for call in calls.filter_map(|raw| Fields::of(raw, &sent.param("tool_calls[]"))) {
        let inner = call.object(call.first(&["function", "custom"]))?;
        let function = inner.as_ref().unwrap_or(&call);
        let id = id_among(&call, &["id"]);
        let name = function.text("name").unwrap_or_default();
        // Clients that have no null write a blank call where there is none.
        if id.is_some() || !name.is_empty() {
            answer.append_call(id, name, arguments(function)?);
        }
    }
    Ok(())
}

/// The arguments of a call of a function, of a custom tool, or of one of OpenAI's own tools.
fn arguments(call: &Fields<'_>) -> Result<Option<Json>, ApiError> {
    let only = |key: &str, value| Some(Json::string(json!({key: value}).to_string()));
    if let Some(text) = call.text("input") {
        return Ok(only(CUSTOM_ARGUMENT, json!(text)));
    }
    let is_sent = |name: &&str| call.raw(name).is_some();
    if let Some(name) = ["arguments", "input", "action", "operation"].into_iter().find(is_sent) {
        return call.get(name);
    }
    match ["code", "queries", "actions", "revised_prompt"].into_iter().find(is_sent) {
        Some(name) => Ok(only(name, call.require(name)?)),
        None => Ok(None),
    }
}

/// The first of `names` that is there. Some clients number their calls.
fn id_among(sent: &Fields<'_>, names: &[&str]) -> Option<String> {
    let raw = names.iter().find_map(|name| sent.raw(name))?;
    Some(as_text(raw).unwrap_or_else(|| raw.get().to_owned()))
}

/// The role that templates have for one that a client names.
fn known_role(sent: &str) -> Option<&'static str> {
    Some(match sent.to_ascii_lowercase().as_str() {
        "system" => "system",
        "developer" => "developer",
        "user" | "human" => "user",
        "assistant" | "model" | "ai" => "assistant",
        "tool" | "function" | "ipython" | "observation" => "tool",
        _ => return None,
    })
}

/// Leaves out what Claude Code changes on every request, which would void the prefix cache.
fn steady(blocks: &[String]) -> String {
    let blocks = blocks.iter().filter(|block| !block.starts_with("x-anthropic-billing-header"));
    let lines = blocks.flat_map(|block| block.split_inclusive('\n')).filter(|line| {
        !(line.starts_with("<total_tokens>") && line.trim_end().ends_with("</total_tokens>"))
    });
    lines.collect()
}
