//! The endpoints that work on text and generate nothing.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use laguna_chat::{Close, End, Markup, Schemas, Tool, ToolChoice, Turn};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::app::App;
use super::body::Body;
use super::error::ApiError;
use super::fields::Fields;
use super::limits;
use super::openai::read_chat;
use super::options::{read_prompt_options, read_tool_choice, unwrapped};

pub(super) async fn tokenize(
    State(app): State<Arc<App>>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let reply = app.read(body, |fields, app| {
        app.check_model_name(fields)?;
        let (model, tokens) = (app.model()?, read_tokens(&unwrapped(fields)?, app)?);
        let names = fields.get("return_token_strs")?.unwrap_or(false).then(|| {
            tokens.iter().map(|&id| model.text.tokenizer.token_of(id)).collect::<Vec<_>>()
        });
        Ok(Json(json!({
            "count": tokens.len(),
            "max_model_len": model.limits.max_model_len,
            "tokens": tokens,
            "token_strs": names,
        })))
    });
    reply.await
}

fn read_tokens(fields: &Fields<'_>, app: &App) -> Result<Vec<u32>, ApiError> {
    let add_special_tokens = fields.get::<bool>("add_special_tokens")?;
    // `content` is llama-server's name, and there a BOS has to be asked for.
    for (name, adds_by_default) in [("prompt", true), ("content", false)] {
        if let Some(text) = fields.get::<String>(name)? {
            let adds = add_special_tokens.unwrap_or(adds_by_default);
            return Ok(app.model()?.tokenize(&text, adds, name)?);
        }
    }
    if fields.raw("messages").is_none() {
        return Err(ApiError::invalid("prompt", "`prompt` or `messages` is required."));
    }
    Ok(read_prompt_options(fields, read_chat(fields)?)?.prompt(app.model()?)?.1)
}

/// What lm-eval needs in order to use `/tokenize` in place of a tokenizer of its own.
pub(super) async fn tokenizer_info(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    let model = app.model()?;
    let mut info = json!({
        "chat_template": model.text.template_source(),
        "model_max_length": model.limits.max_model_len,
    });
    for name in ["bos_token", "eos_token", "pad_token", "unk_token"] {
        info[name] = json!(model.text.named_token(name));
    }
    Ok(Json(info))
}

pub(super) async fn detokenize(
    State(app): State<Arc<App>>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let reply = app.read(body, |fields, app| {
        app.check_model_name(fields)?;
        let (model, tokens) = (app.model()?, fields.require::<Vec<u32>>("tokens")?);
        limits::check_ids(model, "tokens", tokens.iter().copied())?;
        let text = model.text.tokenizer.decode(&tokens);
        Ok(Json(json!({"prompt": text.map_err(|reason| ApiError::invalid("tokens", reason))?})))
    });
    reply.await
}

#[derive(Serialize)]
pub(super) struct Parsed {
    reasoning: Option<String>,
    content: Option<String>,
    tool_calls: Vec<ParsedCall>,
    finish_reason: &'static str,
}

#[derive(Serialize)]
struct ParsedCall {
    name: String,
    /// Raw, so that numbers keep every digit.
    arguments: Box<RawValue>,
}

pub(super) async fn parse(
    State(app): State<Arc<App>>,
    body: Body,
) -> Result<Json<Parsed>, ApiError> {
    app.read(body, |fields, _| parse_output(fields).map(Json)).await
}

fn parse_output(fields: &Fields<'_>) -> Result<Parsed, ApiError> {
    let (end, close) = match fields.get::<String>("engine_finish")?.as_deref() {
        None | Some("stop") => (End::Answered, Close::EndToken),
        Some("length") => (End::Length, Close::Cut),
        Some(other) => return Err(fields.unknown("engine_finish", other, "`stop` or `length`")),
    };
    let tools: Vec<Tool> = fields.get("tools")?.unwrap_or_default();
    let (choice, _) = read_tool_choice(fields, &tools)?;
    let has_tools = !tools.is_empty() && choice != ToolChoice::None;
    let markup = Markup {
        prompt_opens_think: Some(fields.get("prompt_opens_think")?.unwrap_or(false)),
        tools: has_tools.then(|| Arc::new(Schemas::new(&tools))),
        single_call: !fields.get("parallel_tool_calls")?.unwrap_or(true),
        calls_come_first: false,
    };
    let Turn { reasoning, content, calls } =
        Turn::parse(&markup, &fields.require::<String>("output")?, close);
    let finish_reason =
        end.finish_reason(!calls.is_empty() && !matches!(choice, ToolChoice::Named(_)));
    let calls = calls.into_iter().map(|call| ParsedCall {
        name: call.name,
        arguments: RawValue::from_string(call.arguments).expect("a complete call holds JSON"),
    });
    Ok(Parsed { reasoning, content, tool_calls: calls.collect(), finish_reason })
}
