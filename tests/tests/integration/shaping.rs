//! Penalties, biases, constraints and log-probabilities.

use laguna_runtime::{Constraint, Finish, Request};
use laguna_tests::checks::shaping::{Cycle, check_logprobs, check_shaping};
use laguna_tests::{Setup, Tensors, generate, golden};

#[test]
#[ignore = "needs a wgpu adapter"]
fn shaping_follows_its_definition_and_drafting_changes_no_token() {
    check_shaping(Setup::CPU, &[Some(1), Some(11), None]);
    check_shaping(Setup::CPU.across(1, 2), &[Some(7)]);
    check_shaping(Setup::WGPU, &[Some(7)]);
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn logprobs_are_those_of_the_golden_logits() {
    for setup in [Setup::CPU, Setup::WGPU] {
        check_logprobs(setup);
    }
}

#[derive(Clone)]
struct GivesUp {
    after: usize,
    quietly: bool,
}

impl Constraint for GivesUp {
    fn allowed(&mut self) -> Result<Option<&[u32]>, String> {
        match (self.after, self.quietly) {
            (0, true) => Ok(Some(&[])),
            (0, false) => Err("out of fuel".into()),
            _ => Ok(None),
        }
    }

    fn push(&mut self, _: u32) -> Result<(), String> {
        self.after -= 1;
        Ok(())
    }

    fn pop(&mut self, count: usize) {
        self.after += count;
    }

    fn boxed_clone(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}

#[test]
fn a_failing_constraint_ends_only_its_own_request() {
    let (target, drafter) = (golden("odd-shapes"), golden("odd-dflash"));
    let expected = Tensors::expected(&target);
    let greedy = expected.ids("greedy_ids");
    let mut engine = Setup::CPU.engine(&target, Some(&drafter), |_| {});
    for (after, quietly, message) in [(0, false, "fuel"), (9, false, "fuel"), (9, true, "no token")]
    {
        let good = Request::new(expected.ids("prompt_ids"), 32);
        let mut doomed = good.clone();
        doomed.constraint = Some(Box::new(GivesUp { after, quietly }));
        let found = generate(&mut engine, [doomed, good]);
        assert_eq!(
            (&found[0].tokens[..], found[0].finish),
            (&greedy[..after], Some(Finish::ConstraintFailed))
        );
        assert!(found[0].error.as_ref().unwrap().contains(message));
        assert_eq!(found[1].tokens, greedy);
    }
}

#[test]
fn a_constraint_that_allows_only_the_end_outranks_min_tokens() {
    let target = golden("odd-shapes");
    let mut engine = Setup::CPU.engine(&target, None, |_| {});
    let mut request = Request::new(vec![2], 8);
    (request.min_tokens, request.stop_tokens) =
        (5, (0..389).filter(|token| token % 3 != 0).collect());
    request.constraint = Some(Box::new(Cycle::default()));
    let found = generate(&mut engine, [request]).remove(0);
    assert_eq!((found.tokens.len(), found.finish), (3, Some(Finish::Stop)));
}

#[test]
fn requests_whose_edits_overfill_a_step_take_turns() {
    let (target, drafter) = (golden("odd-shapes"), golden("odd-dflash"));
    let expected = Tensors::expected(&target);
    let mut engine = Setup::CPU.engine(&target, Some(&drafter), |s| s.max_num_seqs = 8);
    let mut request = Request::new(expected.ids("prompt_ids"), 32);
    request.logit_bias = (0..389).map(|token| (token, 0.0)).collect();
    let found = generate(&mut engine, vec![request; 8]);
    assert!(found.iter().all(|found| found.tokens == expected.ids("greedy_ids")));
}

#[test]
fn values_out_of_range_are_refused_by_name() {
    let mut engine = Setup::CPU.engine(&golden("odd-shapes"), None, |_| {});
    type Spoil = fn(&mut Request);
    let cases: [(&str, Spoil); 6] = [
        ("389", |request| request.logit_bias = vec![(389, 1.0)]),
        ("logit_bias", |request| request.logit_bias = vec![(1, f32::NAN)]),
        ("logprobs", |request| request.logprobs = Some(21)),
        ("repetition_penalty", |request| request.penalties.repetition = 0.0),
        ("presence_penalty", |request| request.penalties.presence = 2.5),
        ("frequency_penalty", |request| request.penalties.frequency = f32::INFINITY),
    ];
    for (name, spoil) in cases {
        let mut request = Request::new(vec![2], 1);
        spoil(&mut request);
        assert!(engine.submit(request).unwrap_err().to_string().contains(name), "{name}");
    }
}
