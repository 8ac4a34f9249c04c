//! Tells a tool's own JSON, which the model should see whole, from the parts that the APIs define.

use serde_json::value::RawValue;

use super::parts::{FILES, TEXT_KEYS, UNTYPED_MEDIA, medium};
use crate::http::fields::Fields;

/// What any part may have beside its content.
const LABELS: [&str; 6] =
    ["type", "cache_control", "annotations", "citations", "_meta", "created_by"];
/// What a part without a type has, if it is text or a shell's output.
const UNTYPED_TEXT: [&str; 5] = ["text", "stdout", "stderr", "outcome", "return_code"];
/// Where a medium or a file is, besides [`UNTYPED_MEDIA`].
const CARRIERS: [&str; 8] =
    ["source", "data", "base64", "file_data", "file_id", "file_url", "image", "transcript"];
/// What else may describe one that is given by its URL.
const LINK: [&str; 6] = ["url", "detail", "filename", "media_type", "mime_type", "mimeType"];
/// Words in the types of the parts that have text among members that are of no use to the model.
const WRAPPERS: [&str; 7] =
    ["document", "resource", "search", "fetch", "execution", "tool_result", "tool_reference"];

/// No word, path or hash is as long.
const LEAST_BASE64_BYTES: usize = 256;

/// `part` is `raw`, parsed.
pub(super) fn is_data(part: &Fields<'_>, raw: &RawValue) -> bool {
    let has = |keys: &[&str]| keys.iter().any(|key| part.raw(key).is_some());
    let has_only =
        |keys: &[&str]| part.names().all(|it| LABELS.contains(&it) || keys.contains(&it));
    let is_part = match part.text("type").as_deref() {
        None => {
            has_only(&UNTYPED_TEXT) || (has_only(&UNTYPED_MEDIA) && part.text("file").is_none())
        }
        Some("text" | "input_text" | "output_text") => has(&["text", "data"]) || has_only(&[]),
        Some(kind) if FILES.contains(&kind) || medium(kind).is_some() => {
            has(&CARRIERS) || has(&UNTYPED_MEDIA) || has_only(&LINK)
        }
        Some(kind) if WRAPPERS.iter().any(|word| kind.contains(word)) => {
            has(&TEXT_KEYS) || has(&["tool_name"])
        }
        Some(_) => has(&TEXT_KEYS) && has_only(&TEXT_KEYS),
    };
    !is_part && !has(&["encrypted_content"]) && !has_bytes(raw.get())
}

fn has_bytes(json: &str) -> bool {
    let is_base64 = |it: char| it.is_ascii_alphanumeric() || "+/".contains(it);
    json.contains(";base64,")
        || json.split(|it| !is_base64(it)).any(|run| run.len() >= LEAST_BASE64_BYTES)
}
