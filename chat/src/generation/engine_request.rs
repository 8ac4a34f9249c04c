//! One choice of a generation as the engine takes it, with the model's defaults filled in.

use laguna_runtime::{Constraint, Request, RequestError};

use super::request::Generation;
use crate::model::Model;

pub(crate) fn engine_request(
    model: &Model,
    generation: &Generation,
    choice: usize,
) -> Result<Request, RequestError> {
    let prompt = generation.prompts[choice / generation.choices_per_prompt].clone();
    // The engine stops at the end of the context.
    let mut request = Request::new(prompt, generation.max_tokens.unwrap_or(usize::MAX).max(1));
    request.min_tokens = generation.min_tokens;
    request.stop_tokens.clone_from(&generation.stop_tokens);
    if !generation.ignore_eos || generation.has_grammar() {
        request.stop_tokens.extend(&model.text.end_tokens);
    }
    request.sampling = generation
        .sampling
        .resolve(&model.text.default_sampling, choice % generation.choices_per_prompt);
    request.penalties = generation.sampling.penalties(&model.text.default_sampling);
    request.logit_bias.clone_from(&generation.logit_bias);
    request.constraint = generation.guide.as_ref().map(Constraint::boxed_clone);
    request.logprobs = generation.logprobs.as_ref().map(|asked| asked.top);
    request.prompt_logprobs = generation.logprobs.is_some() && !generation.echoes.is_empty();
    request.landmarks.clone_from(&generation.landmarks);
    request.cache_salt.clone_from(&generation.cache_salt);
    request.cache_prompt = generation.cache_prompt;
    request.draft_width = generation.draft_count;
    model.limits.check(&request).map(|()| request)
}
