//! Whether the model reasons, for how long, and whether the client sees it.

use laguna_chat::{Chat, switch_from_word};

use super::foreign::sifted_object;
use crate::http::error::ApiError;
use crate::http::fields::Fields;
use crate::http::remarks::{say_no_effect, say_unread};

/// Each is a boolean, a word for one, or an effort. Of two, the later wins.
const SWITCHES: [&str; 5] =
    ["reasoning_effort", "reasoning", "think", "thinking", "enable_thinking"];

const BUDGETS: [&str; 5] = [
    "thinking_token_budget",
    "thinking_budget",
    "thinking_budget_tokens",
    "reasoning_budget",
    "reasoning_budget_tokens",
];

/// Sets the chat's switches, and gives the budget for reasoning.
pub(super) fn read(fields: &Fields<'_>, chat: &mut Chat) -> Result<Option<usize>, ApiError> {
    let (mut is_on, mut budget) = (None, None);
    if let Some(output) = sifted_object(fields, "output_config") {
        is_on = switch(&output, "effort")?;
    }
    for name in SWITCHES {
        if let Some(object) = sifted_object(fields, name) {
            let limit = read_budget(&object, &["budget_tokens", "max_tokens"])?;
            is_on = read_object(&object)?.or(limit.map(|_| true)).or(is_on);
            budget = limit.or(budget);
            say_unread(&object);
        } else {
            is_on = switch(fields, name)?.or(is_on);
        }
    }
    // Other models' templates have these variables. Laguna's would not see them.
    if let Some(variables) = fields.raw("chat_template_kwargs").and_then(|it| Fields::of(it, "")) {
        for name in ["reasoning_effort", "thinking"] {
            is_on = switch(&variables, name).unwrap_or_default().or(is_on);
        }
    }
    is_on.into_iter().for_each(|is_on| chat.set_thinking(is_on));
    if let Some(is_kept) = switch(fields, "preserve_thinking")? {
        chat.set_switch("preserve_thinking", is_kept);
    }
    Ok(read_budget(fields, &BUDGETS)?.or(budget))
}

/// Whether the reply has the reasoning's text.
pub(super) fn is_shown(fields: &Fields<'_>) -> Result<bool, ApiError> {
    let reasoning = sifted_object(fields, "reasoning");
    let is_excluded = reasoning.map(|it| it.get::<bool>("exclude")).transpose()?.flatten();
    Ok(fields.get("include_reasoning")?.unwrap_or(true) && is_excluded != Some(true))
}

/// Anthropic's `thinking`, or the `reasoning` of OpenAI and OpenRouter.
fn read_object(object: &Fields<'_>) -> Result<Option<bool>, ApiError> {
    // `is_shown` acts on it.
    object.raw("exclude");
    let by_type = match object.text("type").as_deref() {
        None => None,
        Some("enabled" | "adaptive") => Some(true),
        // With `between_tools`, the model writes only plain text between its calls.
        Some("disabled" | "between_tools" | "none") => Some(false),
        Some(other) => switch_from_word(other).or_else(|| {
            say_no_effect(object, "type");
            None
        }),
    };
    Ok(by_type.or(switch(object, "enabled")?).or(switch(object, "effort")?))
}

/// Laguna thinks or does not, so any effort but `none` is on.
fn switch(fields: &Fields<'_>, name: &str) -> Result<Option<bool>, ApiError> {
    let number = fields.raw(name).and_then(|raw| raw.get().parse::<f64>().ok());
    match (fields.text(name), number) {
        (Some(word), _) => Ok(Some(switch_from_word(&word).unwrap_or(word != "none"))),
        (_, Some(number)) => Ok(Some(number != 0.0)),
        _ => fields.get(name),
    }
}

/// -1 is no limit.
fn read_budget(fields: &Fields<'_>, names: &[&str]) -> Result<Option<usize>, ApiError> {
    let name = fields.first(names);
    if fields.get::<i64>(name)? == Some(-1) { Ok(Some(usize::MAX)) } else { fields.get(name) }
}
