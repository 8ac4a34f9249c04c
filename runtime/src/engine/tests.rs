//! What only a test inside the engine can do to it: spoil a page behind its back.

use pollster::block_on;

use super::*;
use crate::{Backend, DeviceSettings, ModelFiles, builtin};

/// Runs a request alone. Gives its tokens, how many of its prompt's were cached, and its end.
fn run(engine: &mut Engine, prompt: &[u32]) -> (Vec<u32>, usize, Option<Finish>) {
    engine.submit(Request::new(prompt.to_vec(), 8)).unwrap();
    let mut outcome = (Vec::new(), 0, None);
    while !engine.is_idle() {
        for update in block_on(engine.step()).unwrap() {
            outcome.0.extend(update.tokens);
            (outcome.1, outcome.2) = (update.cached_tokens, update.finish);
        }
    }
    outcome
}

#[test]
fn a_cached_page_that_goes_bad_leaves_the_cache_and_fails_no_request() {
    let target = Checkpoint::from_files(&ModelFiles::locate(builtin::NAME).unwrap()).unwrap();
    let settings = Settings { max_model_len: Some(128), max_num_seqs: 1, ..Settings::default() };
    let device = block_on(DeviceSettings::new(Backend::Cpu).open()).unwrap();
    let mut engine = block_on(Engine::new(device, &target, None, &settings, |_| {})).unwrap();
    let prompt: Vec<u32> = (100..140).collect();
    let (tokens, ..) = run(&mut engine, &prompt);

    // The first keys of the first page that was handed out.
    engine.runner.device.write(0, BufferId::Cache(0), 0, &[0xff; 64]).unwrap();
    for cached in [0, 32] {
        assert_eq!(run(&mut engine, &prompt), (tokens.clone(), cached, Some(Finish::Length)));
    }
}
