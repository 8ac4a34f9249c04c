//! An earlier answer's reasoning, wherever a client has put it.

use serde_json::value::RawValue;

use super::REASONING_MARK;
use super::parts::{MAX_DEPTH, each};
use crate::http::fields::{Fields, as_text};

/// Those of vLLM, DeepSeek, Copilot, Ollama, LiteLLM and OpenRouter. A client may fill several
/// with the same text, so only one is read.
const MESSAGE_KEYS: [&str; 6] = [
    "reasoning",
    "reasoning_content",
    "reasoning_text",
    "thinking",
    "thinking_blocks",
    "reasoning_details",
];

/// A summary comes last, since it is not the text that the model wrote.
const BLOCK_KEYS: [&str; 5] = ["thinking", "reasoning", "content", "text", "summary"];

/// Whether a block of this type holds reasoning.
pub(super) fn is_kind(kind: &str) -> bool {
    kind.contains("thinking") || kind.contains("reasoning") || kind == "think"
}

pub(super) fn of_message(message: &Fields<'_>) -> Option<String> {
    first_text(message, &MESSAGE_KEYS, 0)
}

/// `None` if it is empty, or sealed by another server.
pub(super) fn of_block(block: &Fields<'_>) -> Option<String> {
    let sealed = block.text("encrypted_content").unwrap_or_default();
    let ours = sealed.strip_prefix(REASONING_MARK).map(str::to_owned);
    ours.or_else(|| first_text(block, &BLOCK_KEYS, 0))
}

fn first_text(holder: &Fields<'_>, keys: &[&str], depth: usize) -> Option<String> {
    let text = |raw: &RawValue| match Fields::of(raw, "") {
        Some(block) if depth < MAX_DEPTH => first_text(&block, &BLOCK_KEYS, depth + 1),
        _ => as_text(raw),
    };
    keys.iter().find_map(|&key| {
        let joined = |blocks: Vec<&RawValue>| {
            let texts: Vec<_> = blocks.into_iter().filter_map(text).collect();
            Some(texts.join(if key == "summary" { "\n\n" } else { "" })).filter(|it| !it.is_empty())
        };
        let (summaries, own) = each(holder.raw(key)).into_iter().partition(|raw| is_summary(raw));
        joined(own).or_else(|| joined(summaries))
    })
}

fn is_summary(raw: &RawValue) -> bool {
    Fields::of(raw, "").is_some_and(|block| {
        block.text("type").is_some_and(|kind| kind.contains("summary"))
            || BLOCK_KEYS.iter().find(|key| block.raw(key).is_some()) == Some(&"summary")
    })
}
