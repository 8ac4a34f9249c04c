//! `/v1/models`, in a form that both OpenAI's and Anthropic's clients read.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use serde_json::{Value, json};

use super::app::App;
use super::error::ApiError;

pub(super) async fn list(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    let models = app.names.iter().map(|name| describe(&app, name));
    Ok(Json(json!({
        "object": "list",
        "data": models.collect::<Result<Value, _>>()?,
        "has_more": false,
        "first_id": app.names.first(),
        "last_id": app.names.last(),
    })))
}

pub(super) async fn retrieve(
    State(app): State<Arc<App>>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let Path(name) = name.map_err(|rejection| ApiError::invalid("model", rejection.body_text()))?;
    match app.names.contains(&name) {
        true => describe(&app, &name).map(Json),
        false => Err(ApiError::unknown_model(&name, &app.names)),
    }
}

fn describe(app: &App, name: &str) -> Result<Value, ApiError> {
    let context = app.model()?.limits.max_model_len;
    let started = jiff::Timestamp::from_second(app.started).expect("it came from the clock");
    Ok(json!({
        "id": name,
        "object": "model",
        "created": app.started,
        "owned_by": "laguna-rt",
        "root": app.root,
        "max_model_len": context,
        "type": "model",
        "display_name": name,
        "created_at": started.to_string(),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
    }))
}
