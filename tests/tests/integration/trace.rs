//! What the engine tells the trace, against the golden data.

use laguna_runtime::trace::{Ending, Reason, Sequence, Step};
use laguna_runtime::{Engine, Request};
use laguna_tests::{Setup, Tensors, golden};
use pollster::block_on;

fn traced(engine: &mut Engine, request: Request) -> Vec<Step> {
    engine.set_tracing(true);
    engine.submit(request).unwrap();
    let mut steps = Vec::new();
    while !engine.is_idle() {
        block_on(engine.step()).unwrap();
        steps.push(engine.take_trace().unwrap());
    }
    steps
}

fn sequences(steps: &[Step]) -> impl Iterator<Item = &Sequence> {
    steps.iter().flat_map(|step| &step.sequences)
}

fn emitted(steps: &[Step]) -> Vec<u32> {
    let choices =
        sequences(steps).flat_map(|sequence| &sequence.choices[..sequence.emitted as usize]);
    choices.map(|choice| choice.token).collect()
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn the_experts_are_the_golden_ones() {
    let folder = golden("s-bf16");
    let expected = Tensors::expected(&folder);
    for setup in [Setup::CPU, Setup::CPU.across(2, 2), Setup::WGPU] {
        // A prefill step, and then a decode step for the rest.
        let mut engine = setup.engine(&folder, None, |s| s.max_num_batched_tokens = 60);
        let steps = traced(&mut engine, Request::new(expected.ids("input_ids"), 1));
        let target = engine.trace_header().target;
        let mut found = Vec::new();
        for layer in 0..target.sparse_layers.len() {
            for routes in sequences(&steps).map(|sequence| &sequence.routes[layer]) {
                let top_k = target.experts_per_token as usize;
                for (experts, weights) in
                    routes.experts.chunks(top_k).zip(routes.weights.chunks(top_k))
                {
                    let mut experts: Vec<u32> = experts.iter().copied().map(u32::from).collect();
                    experts.sort_unstable();
                    found.extend(experts);
                    assert!((weights.iter().sum::<f32>() - 2.5).abs() < 1e-5);
                }
            }
        }
        assert_eq!(found, expected.ids("experts"));
    }
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn the_acceptance_is_the_golden_one_and_timing_launches_changes_nothing() {
    let (target, drafter) = (golden("s-bf16"), golden("s-dflash"));
    let (expected, counts) = (Tensors::expected(&target), Tensors::expected(&drafter));
    for setup in [Setup::CPU, Setup::WGPU] {
        let mut engine = setup.engine(&target, Some(&drafter), |_| {});
        let steps = traced(&mut engine, Request::new(expected.ids("prompt_ids"), 32));
        assert_eq!(emitted(&steps), expected.ids("greedy_ids"));
        let verifies: Vec<&Sequence> = sequences(&steps).skip(1).collect();
        let accepted: Vec<u32> = verifies.iter().map(|verify| verify.accepted).collect();
        assert_eq!(accepted, counts.ids("spec.accepted_k7"));
        assert_eq!(verifies.last().unwrap().finish, Some(Ending::Length));
        assert_eq!(verifies[0].decision.as_ref().unwrap().reason, Reason::Fixed);
        for verify in verifies {
            assert_eq!(verify.choices.len(), verify.drafts.len() + 1);
            for (choice, draft) in verify.choices.iter().zip(&verify.drafts) {
                assert_eq!(choice.rank == Some(1), choice.token == draft.token);
                assert!(
                    [choice.probability, draft.probability]
                        .iter()
                        .all(|p| (1e-3..=1.0).contains(p))
                );
            }
        }

        let plans = engine.trace_header().plans;
        let timed = steps[1].passes.iter().map(|pass| (&plans[pass.plan], &pass.launch_seconds));
        let timed: Vec<_> = timed
            .map(|(plan, times)| (plan.is_draft, plan.launches.len() == times.len()))
            .collect();
        assert_eq!(timed, [(true, true), (false, true)]);
    }
}

#[test]
fn a_reader_that_joins_late_is_told_the_history_and_with_none_nothing_is_kept() {
    let (target, drafter) = (golden("odd-shapes"), golden("odd-dflash"));
    let expected = Tensors::expected(&target);
    let (prompt, greedy) = (expected.ids("prompt_ids"), expected.ids("greedy_ids"));
    let mut engine =
        Setup::CPU.engine(&target, Some(&drafter), |s| s.num_speculative_tokens = None);
    engine.submit(Request::new(prompt.clone(), 32)).unwrap();
    let mut tokens = prompt.clone();
    for step in 0.. {
        if step == 2 || step == 4 {
            engine.set_tracing(true);
        }
        let before = tokens.clone();
        tokens
            .extend(block_on(engine.step()).unwrap().into_iter().flat_map(|update| update.tokens));
        let traced = engine.take_trace().map(|mut step| step.sequences.remove(0));
        assert_eq!(traced.is_some(), step >= 2);
        if let Some(sequence) = traced {
            assert_eq!(
                sequence.history.map(|history| history.tokens),
                (step == 2 || step == 4).then_some(before)
            );
            assert_ne!(sequence.decision.unwrap().reason, Reason::Fixed);
        }
        if engine.is_idle() {
            break;
        }
    }
    assert_eq!(tokens, [prompt, greedy].concat());
}
