//! Penalties, biases, constraints and log-probabilities, against their definitions.

use laguna_runtime::{Constraint, Logprobs, Request};
use pollster::block_on;

use crate::{Setup, Tensors, generate, golden};

/// Of every three tokens, the first two are free and the third is 1 modulo 3.
#[derive(Clone, Default)]
pub struct Cycle {
    length: usize,
    mask: Vec<u32>,
}

impl Cycle {
    fn allows(length: usize, token: u32) -> bool {
        length % 3 < 2 || token % 3 == 1
    }
}

impl Constraint for Cycle {
    fn allowed(&mut self) -> Result<Option<&[u32]>, String> {
        let bit = |token| u32::from(Self::allows(self.length, token)) << (token % 32);
        self.mask = (0..16).map(|word| (32 * word..32 * word + 32).map(bit).sum()).collect();
        Ok((!self.length.is_multiple_of(3)).then_some(&self.mask[..]))
    }

    fn push(&mut self, token: u32) -> Result<(), String> {
        assert!(Self::allows(self.length, token), "it was given a token that it had ruled out");
        self.length += 1;
        Ok(())
    }

    fn pop(&mut self, count: usize) {
        self.length -= count;
    }

    fn boxed_clone(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }
}

/// The token that a greedy `request` is to draw from these logits, having generated `before`.
fn defined_choice(request: &Request, before: &[u32], logits: &[f32]) -> u32 {
    let shaped = |token: u32| {
        let count = before.iter().filter(|&&earlier| earlier == token).count() as f32;
        let (mut logit, penalties) = (logits[token as usize], request.penalties);
        if count > 0.0 || request.prompt.contains(&token) {
            logit *= if logit > 0.0 { penalties.repetition.recip() } else { penalties.repetition };
        }
        let bias = request.logit_bias.iter().find(|&&(biased, _)| biased == token);
        logit + bias.map_or(0.0, |&(_, bias)| bias)
            - penalties.frequency * count
            - penalties.presence * count.min(1.0)
    };
    let allowed = (0..logits.len() as u32).filter(|token| {
        (request.constraint.is_none() || Cycle::allows(before.len(), *token))
            && (before.len() >= request.min_tokens || !request.stop_tokens.contains(token))
    });
    allowed.max_by(|&a, &b| shaped(a).total_cmp(&shaped(b))).expect("a token is allowed")
}

/// `None` among the draft_counts is the adaptive one.
pub fn check_shaping(setup: Setup, draft_counts: &[Option<usize>]) {
    let (target, drafter) = (golden("odd-shapes"), golden("odd-dflash"));
    let expected = Tensors::expected(&target);
    let greedy = expected.ids("greedy_ids");
    let changes: [&dyn Fn(&mut Request); 6] = [
        &|request| request.penalties.repetition = 1.5,
        // A reward makes tokens recur within a block of drafts.
        &|request| (request.penalties.presence, request.penalties.frequency) = (1.5, -2.0),
        &|request| request.logit_bias = vec![(greedy[12], -100.0), (388, 3.0)],
        &|request| (request.stop_tokens, request.min_tokens) = (vec![greedy[9], 1 << 30], 20),
        &|request| request.constraint = Some(Box::new(Cycle::default())),
        &|request| {
            (request.penalties.repetition, request.penalties.frequency) = (0.8, 0.5);
            (request.logit_bias, request.logprobs) = (vec![(greedy[3], 2.0)], Some(3));
            request.constraint = Some(Box::new(Cycle::default()));
        },
    ];
    let mut requests = Vec::new();
    for (change, temperature) in changes.iter().flat_map(|change| [(change, 0.0), (change, 0.7)]) {
        let mut request = Request::new(expected.ids("prompt_ids"), 24);
        (request.sampling.temperature, request.sampling.top_k) = (temperature, 3);
        change(&mut request);
        requests.push(request);
    }

    let mut reference = Setup::CPU.engine(&target, None, |s| s.inspect = true);
    // With short chunks every row goes through the decode kernels, so reuse changes no bit.
    let mut engine = setup.engine(&target, Some(&drafter), |s| {
        (s.num_speculative_tokens, s.max_num_batched_tokens) = (None, 16);
    });
    let mut run = |drafts| {
        let requests = requests.iter().cloned().map(|mut request| {
            request.draft_width = drafts;
            request
        });
        generate(&mut engine, requests)
    };
    let plain = run(Some(0));
    for (request, found) in requests.iter().zip(&plain).step_by(2) {
        assert_ne!(found.tokens, greedy[..24], "it has no effect: {request:?}");
        let all = [&request.prompt[..], &found.tokens].concat();
        let logits = block_on(reference.inspect(&all, &[])).expect("valid tokens").logits;
        let rows = logits.chunks(logits.len() / all.len()).skip(request.prompt.len() - 1);
        for ((index, &token), logits) in found.tokens.iter().enumerate().zip(rows) {
            let defined = defined_choice(request, &found.tokens[..index], logits);
            assert_eq!(token, defined, "token {index} of {request:?}");
        }
    }
    for &drafts in draft_counts {
        let drafted = run(drafts);
        for (drafted, plain) in drafted.iter().zip(&plain) {
            assert_eq!((&drafted.tokens, &drafted.logprobs), (&plain.tokens, &plain.logprobs));
        }
        let has_accepted =
            drafted.iter().map(|found| found.accepted.iter().any(|&count| count > 0));
        assert!(drafts.is_none() || has_accepted.step_by(2).all(|has| has), "drafts {drafts:?}");
    }
}

fn assert_logprobs(found: &Logprobs, token: u32, logits: &[f32]) {
    let mass: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
    let is_right = |token: u32, logprob: f32| {
        (f64::from(logits[token as usize] - logprob) - mass.ln()).abs() < 1e-3
    };
    assert!(is_right(token, found.logprob));
    let mut sorted = logits.to_vec();
    sorted.sort_by(|a, b| b.total_cmp(a));
    assert_eq!(found.top.len(), 20);
    for (&(token, logprob), ranked) in found.top.iter().zip(sorted) {
        assert!(is_right(token, logprob) && (logits[token as usize] - ranked).abs() < 1e-3);
    }
}

pub fn check_logprobs(setup: Setup) {
    let (target, drafter) = (golden("odd-shapes"), golden("odd-dflash"));
    let expected = Tensors::expected(&target);
    let (tokens, logits) = (expected.ids("input_ids"), expected.floats("logits"));
    let rows: Vec<&[f32]> = logits.chunks(logits.len() / tokens.len()).collect();
    let mut engine = setup.engine(&target, Some(&drafter), |_| {});
    let mut request = Request::new(tokens.clone(), 1);
    (request.logprobs, request.prompt_logprobs) = (Some(20), true);
    // Neither these nor a cached prefix may change the figures.
    (request.sampling.temperature, request.sampling.top_k) = (0.5, 5);
    request.penalties.repetition = 2.0;
    generate(&mut engine, [Request::new(tokens.clone(), 1)]);
    for found in generate(&mut engine, [request.clone(), request]) {
        assert_eq!((found.prompt_logprobs.len(), found.logprobs.len()), (tokens.len() - 1, 1));
        let scored = tokens[1..].iter().chain(&found.tokens);
        let logprobs = found.prompt_logprobs.iter().chain(&found.logprobs);
        for ((found, &token), logits) in logprobs.zip(scored).zip(&rows) {
            assert_logprobs(found, token, logits);
        }
    }
}
