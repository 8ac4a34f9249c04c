//! One choice of a generation as the engine takes it, with the model's defaults filled in.

use laguna_runtime::{Constraint, Request, RequestError};

use super::request::Generation;
use super::suppression::Suppression;
use crate::model::Model;

pub(crate) fn engine_request(
    model: &Model,
    generation: &Generation,
    choice: usize,
) -> Result<Request, RequestError> {
    let prompt = generation.prompts[choice / generation.choices_per_prompt].clone();
    let defaults = &model.text.defaults;
    // The engine stops at the end of the context.
    let max_tokens = generation.max_tokens.or(model.text.default_max_tokens());
    let mut request = Request::new(prompt, max_tokens.unwrap_or(usize::MAX).max(1));
    request.min_tokens = match generation.min_tokens {
        0 => defaults.min_tokens,
        asked => asked,
    };
    request.stop_tokens.clone_from(&generation.stop_tokens);
    if !generation.ignore_eos || generation.has_grammar() {
        request.stop_tokens.extend(&model.text.end_tokens);
    }
    request.sampling =
        generation.sampling.resolve(&defaults.sampling, choice % generation.choices_per_prompt);
    request.penalties = generation.sampling.penalties(&defaults.sampling);
    // Of two biases for one token, the engine takes the later.
    let is_known = |(token, _): &&(u32, f32)| (*token as usize) < model.limits.vocab_size;
    let biases = defaults.logit_bias.iter().filter(is_known).chain(&generation.logit_bias);
    request.logit_bias = biases.copied().collect();
    request.constraint = generation.guide.as_ref().map(Constraint::boxed_clone);
    if let Some(bans) = &defaults.bans {
        let guide = request.constraint.take();
        request.constraint = Some(Box::new(Suppression::new(model, bans, &request.prompt, guide)));
    }
    request.logprobs = generation.logprobs.as_ref().map(|asked| asked.top);
    request.prompt_logprobs = generation.logprobs.is_some() && !generation.echoes.is_empty();
    request.landmarks.clone_from(&generation.landmarks);
    request.cache_salt.clone_from(&generation.cache_salt);
    request.cache_prompt = generation.cache_prompt;
    request.reply_id.clone_from(&generation.id);
    request.draft_width = generation.draft_count;
    model.limits.check(&request).map(|()| request)
}
