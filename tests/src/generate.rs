//! Running requests to their end.

use laguna_runtime::{Engine, Finish, Logprobs, Request};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Generated {
    pub tokens: Vec<u32>,
    /// For each step that speculated, the drafts that it accepted.
    pub accepted: Vec<u32>,
    pub cached_tokens: usize,
    pub finish: Option<Finish>,
    pub error: Option<String>,
    pub logprobs: Vec<Logprobs>,
    pub prompt_logprobs: Vec<Logprobs>,
}

/// Submits all the requests at once, and steps until the engine is idle.
pub fn generate(
    engine: &mut Engine,
    requests: impl IntoIterator<Item = Request>,
) -> Vec<Generated> {
    let ids: Vec<_> = requests
        .into_iter()
        .map(|request| engine.submit(request).expect("a valid request"))
        .collect();
    let mut results = vec![Generated::default(); ids.len()];
    while !engine.is_idle() {
        for update in pollster::block_on(engine.step()).expect("the device works") {
            let result =
                &mut results[ids.binary_search(&update.id).expect("the id is one of ours")];
            assert_eq!(result.finish, None, "an update came after the last");
            result.tokens.extend(update.tokens);
            result.logprobs.extend(update.logprobs);
            result.prompt_logprobs.extend(update.prompt_logprobs);
            result.error = update.error;
            result.accepted.extend((update.drafted > 0).then_some(update.accepted as u32));
            (result.cached_tokens, result.finish) = (update.cached_tokens, update.finish);
        }
    }
    assert_eq!(engine.load().cache_usage, 0.0, "pages have leaked");
    results
}

/// A model's logits for some fixed tokens, on the CPU: to tell whether two checkpoints are alike.
pub fn logits(model: &std::path::Path) -> Vec<f32> {
    let mut engine = crate::Setup::CPU.engine(model, None, |s| s.inspect = true);
    let tokens: Vec<u32> = (0..24).map(|position| position * 37 % 384).collect();
    pollster::block_on(engine.inspect(&tokens, &[])).expect("valid tokens").logits
}
