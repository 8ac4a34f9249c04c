//! The text of a message's parts, and the notes that stand for parts without any.

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::value::RawValue;

use super::tool_data::is_data;
use crate::http::fields::{Fields, as_text};
use crate::http::remarks::quoted;

/// Each level reads its text once more. A fetched page in a hosted tool's result is four deep.
pub(super) const MAX_DEPTH: usize = 8;
const MAX_LOGGED_KINDS: usize = 8;

/// The notes hold nothing of the request, so that the prompt before a turn never changes.
const IMAGE_NOTE: &str = "[An image was left out: this model reads only text.]";
const AUDIO_NOTE: &str = "[Audio was left out: this model reads only text.]";
const VIDEO_NOTE: &str = "[A video was left out: this model reads only text.]";
const FILE_NOTE: &str = "[A file was left out: this model reads only text.]";
const OTHER_NOTE: &str = "[Content that cannot be shown was left out.]";

/// By a word in the type of a part that has no text.
const MEDIA: [(&str, &str); 4] = [
    ("image", IMAGE_NOTE),
    ("screenshot", IMAGE_NOTE),
    ("audio", AUDIO_NOTE),
    ("video", VIDEO_NOTE),
];
/// The types of parts, and of documents' sources, that are files.
pub(super) const FILES: [&str; 5] = ["file", "input_file", "base64", "url", "container_upload"];
/// The members that say what a part is when it has no type.
pub(super) const UNTYPED_MEDIA: [&str; 5] =
    ["image_url", "input_audio", "audio_url", "video_url", "file"];

/// Where documents, search results, tools' results and summaries keep their text, in the order in
/// which it is shown.
pub(super) const TEXT_KEYS: [&str; 24] = [
    "title",
    "url",
    "context",
    "source",
    "resource",
    "text",
    "refusal",
    "thinking",
    "summary",
    "content",
    "snippet",
    "lines",
    "json",
    "value",
    "arguments",
    "output",
    "stdout",
    "stderr",
    "logs",
    "message",
    "error_code",
    "current_time",
    "tool_references",
    "tools",
];

/// Reads parts, and remembers which it had to leave out.
#[derive(Default)]
pub(super) struct Parts {
    omitted: usize,
    omitted_kinds: BTreeSet<String>,
}

/// The items of a list, or else the value itself.
pub(super) fn each(content: Option<&RawValue>) -> Vec<&RawValue> {
    match content {
        Some(list) if list.get().starts_with('[') => {
            let items: Vec<Option<_>> = serde_json::from_str(list.get()).unwrap_or_default();
            items.into_iter().flatten().collect()
        }
        _ => content.into_iter().collect(),
    }
}

impl Parts {
    /// A text for each part of content that is a string, a part, or a list of either.
    pub(super) fn texts(&mut self, content: Option<&RawValue>) -> Vec<String> {
        self.texts_at(content, 0)
    }

    /// The same for a tool's result, which may be JSON that only looks like parts.
    pub(super) fn result_texts(&mut self, content: Option<&RawValue>) -> Vec<String> {
        let texts = each(content).into_iter().map(|raw| match Fields::of(raw, "") {
            Some(part) if !is_data(&part, raw) => self.text(&part, raw),
            _ => as_text(raw).unwrap_or_else(|| raw.get().to_owned()),
        });
        texts.collect()
    }

    /// `part` is `raw`, parsed.
    pub(super) fn text(&mut self, part: &Fields<'_>, raw: &RawValue) -> String {
        self.text_at(part, raw, 0)
    }

    /// The notes for the media that some APIs keep beside a message's content.
    pub(super) fn attachments(&mut self, message: &Fields<'_>) -> Vec<String> {
        let mut texts = Vec::new();
        for kind in ["images", "audio"] {
            for raw in each(message.raw(kind)) {
                let spoken = Fields::of(raw, "").and_then(|audio| audio.text("transcript"));
                texts.push(spoken.unwrap_or_else(|| self.note(kind)));
            }
        }
        texts
    }

    fn texts_at(&mut self, content: Option<&RawValue>, depth: usize) -> Vec<String> {
        let texts = each(content).into_iter().map(|raw| match Fields::of(raw, "") {
            Some(_) if depth > MAX_DEPTH => self.note("nested too deeply"),
            Some(part) => self.text_at(&part, raw, depth),
            None => as_text(raw).unwrap_or_else(|| raw.get().to_owned()),
        });
        texts.collect()
    }

    fn text_at(&mut self, part: &Fields<'_>, raw: &RawValue, depth: usize) -> String {
        let has = |key: &&str| part.raw(key).is_some();
        let untyped = || UNTYPED_MEDIA.into_iter().find(has).map(str::to_owned);
        match part.text("type").or_else(untyped).as_deref() {
            None if !["text", "stdout"].iter().any(has) => raw.get().to_owned(),
            // A document's source calls its text `data`.
            Some("text" | "input_text" | "output_text") => {
                self.texts_at(part.raw("text").or(part.raw("data")), depth + 1).concat()
            }
            Some(kind) if FILES.contains(&kind) => {
                let file = part.raw("file").and_then(|raw| Fields::of(raw, ""));
                text_of_file(file.as_ref().unwrap_or(part)).unwrap_or_else(|| self.note(kind))
            }
            Some(kind) if medium(kind).is_some() => {
                part.text("transcript").or(part.text("text")).unwrap_or_else(|| self.note(kind))
            }
            kind => self.gathered(part, kind.unwrap_or_default(), depth),
        }
    }

    /// All the text of a part or an item of the type `kind`, or else a note.
    pub(super) fn gathered(&mut self, part: &Fields<'_>, kind: &str, depth: usize) -> String {
        if let Some(name) = part.text("tool_name") {
            return available(&name);
        }
        let mut texts = self.gather(part, &TEXT_KEYS, depth);
        let outcome = part.raw("outcome").and_then(|raw| Fields::of(raw, ""));
        let code = outcome.as_ref().and_then(|it| it.raw("exit_code")).or(part.raw("return_code"));
        texts.extend(code.map(|code| format!("Exit code: {code}")));
        if texts.is_empty() { self.note(kind) } else { texts.join("\n") }
    }

    /// The texts under `keys` that are not empty. Of `tools`, that is their names.
    pub(super) fn gather(&mut self, part: &Fields<'_>, keys: &[&str], depth: usize) -> Vec<String> {
        let mut texts = Vec::new();
        for &key in keys {
            if key == "tools" {
                let tools = each(part.raw(key)).into_iter().filter_map(|raw| Fields::of(raw, ""));
                texts.extend(tools.filter_map(|tool| Some(available(&tool.text("name")?))));
            } else {
                texts.extend(self.texts_at(part.raw(key), depth + 1));
            }
        }
        // A part of a type that is new to us may carry its bytes in a URL.
        texts.retain(|text| !text.is_empty() && data_url(text).is_none());
        texts
    }

    /// What stands for a part of the type `kind`.
    pub(super) fn note(&mut self, kind: &str) -> String {
        self.omit(kind);
        let other = if FILES.contains(&kind) { FILE_NOTE } else { OTHER_NOTE };
        medium(kind).unwrap_or(other).to_owned()
    }

    /// Counts a part that the model will not see.
    pub(super) fn omit(&mut self, kind: &str) {
        self.omitted += 1;
        if self.omitted_kinds.len() < MAX_LOGGED_KINDS {
            self.omitted_kinds.insert(quoted(kind));
        }
    }

    pub(super) fn log_omissions(self) {
        if self.omitted > 0 {
            let (count, kinds) = (self.omitted, Vec::from_iter(self.omitted_kinds).join(", "));
            tracing::warn!("parts without text are left out of a prompt: {count}, of type {kinds}");
        }
    }
}

pub(super) fn medium(kind: &str) -> Option<&'static str> {
    MEDIA.iter().find(|(word, _)| kind.contains(word)).map(|&(_, note)| note)
}

fn available(tool: &str) -> String {
    format!("[The tool {tool} is available.]")
}

/// The media type and the base64 of a `data:` URL.
fn data_url(text: &str) -> Option<(&str, &str)> {
    text.strip_prefix("data:")?.split_once(";base64,").filter(|(media, _)| !media.contains(' '))
}

/// The content of a file that is sent along, and says that it is text.
fn text_of_file(file: &Fields<'_>) -> Option<String> {
    let (data, media) = (file.text("file_data").or(file.text("data"))?, file.text("media_type"));
    let (media, base64) = data_url(&data).or(media.as_deref().map(|it| (it, data.as_str())))?;
    let is_text = media.starts_with("text/") || media.starts_with("application/json");
    String::from_utf8(is_text.then(|| STANDARD.decode(base64).ok())??).ok()
}
