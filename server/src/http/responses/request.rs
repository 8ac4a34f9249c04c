//! From a Responses request to a chat.

use laguna_chat::ChatRequest;

use super::tools::{Origin, Toolbox};
use crate::http::error::ApiError;
use crate::http::fields::Fields;
use crate::http::history::{Api, History};
use crate::http::options::{read_chat_request, read_tool_choice};

pub(in crate::http) fn read_request(
    fields: &Fields<'_>,
) -> Result<(ChatRequest, Toolbox), ApiError> {
    refuse_stored(fields)?;
    let (mut toolbox, mut tools) = (Toolbox::default(), Vec::new());
    toolbox.read(fields, Origin::Request, &mut tools)?;
    let mut history = History::new(Api::Responses, fields);
    if let Some(text) = fields.text("input") {
        history.add_text("user", &text);
    } else {
        let items = fields.list("input")?;
        if items.len() == 0 {
            return Err(fields.missing("input"));
        }
        for item in items {
            let item = item?;
            let kind = item.text("type").unwrap_or_default();
            // The tools that these bring may be called from here on.
            if kind == "additional_tools" || kind == "tool_search_output" {
                toolbox.read(&item, Origin::History, &mut tools)?;
            }
            if kind != "additional_tools" {
                history.add_item(&item)?;
            }
        }
    }
    let mut request = read_chat_request(fields, history.finish())?;
    (request.tool_choice, request.allowed_tools) = read_tool_choice(fields, &tools)?;
    request.chat.tools = tools;
    Ok((request, toolbox))
}

fn refuse_stored(fields: &Fields<'_>) -> Result<(), ApiError> {
    let refuse = |name: &str, advice: &str| {
        let message =
            format!("`{name}` is not implemented. This server stores nothing, so {advice}.");
        Err(ApiError::unsupported(name, message))
    };
    for name in ["previous_response_id", "conversation", "prompt"] {
        if fields.raw(name).is_some() {
            return refuse(name, "send the whole conversation as `input`");
        }
    }
    if fields.get("background")? == Some(true) {
        return refuse("background", "leave it out");
    }
    Ok(())
}
