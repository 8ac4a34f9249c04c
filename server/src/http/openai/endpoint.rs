//! What chat and completions each have of their own.

use laguna_chat::{Event, Generation, Model, Piece, Score, Vocabulary};
use serde::Serialize;
use serde_json::Value;

use super::delivery::Delivery;
use crate::http::error::ApiError;
use crate::http::fields::Fields;

/// What differs between the endpoints that generate.
pub(super) trait Endpoint: 'static {
    /// The field to blame for a prompt that the engine refuses.
    const PROMPT_FIELD: &str;
    const ID_PREFIX: &str;
    /// The `object` of a whole reply, and of a chunk.
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Whether `prompt_token_ids` goes in each choice rather than beside `choices`.
    const PROMPT_IDS_IN_CHOICES: bool;

    /// A generation with the request's prompts and `max_tokens`, and what else only this endpoint
    /// has.
    fn generation(fields: &Fields<'_>, model: &Model) -> Result<Generation, ApiError>;

    /// The member of a choice that holds all its output.
    fn output(whole: &Event, delivery: Delivery) -> (&'static str, Value);

    /// The member of a streamed choice that holds a piece, or nothing. `calls` have begun so far.
    fn delta(piece: Option<&Piece>, calls: usize, delivery: Delivery) -> (&'static str, Value);

    /// A choice's `logprobs`.
    fn logprobs<'a>(scores: &'a [Score], vocabulary: &'a Vocabulary) -> impl Serialize;

    /// The member with the output in a chunk that opens each streamed choice, if there is one.
    fn opening() -> Option<(&'static str, Value)>;
}
