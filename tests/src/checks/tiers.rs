//! A card with a host tier gives what a card that holds everything would.

use laguna_runtime::{Engine, Logprobs, Request, Settings, trace};
use pollster::block_on;

use crate::{Setup, Tensors, golden};

const PAGE: usize = 16;
const CONVERSATIONS: usize = 8;
/// Of one conversation.
const CONTEXT: usize = 112;
const REPLY: usize = 4;

/// All of a turn that a wrong bit in the cache would change.
#[derive(Debug, Default, PartialEq)]
struct Turn {
    cached_tokens: usize,
    tokens: Vec<u32>,
    logprobs: Vec<Logprobs>,
    /// For each step: the drafts with the drafter's probabilities, and how many were accepted.
    drafts: Vec<(Vec<trace::Draft>, u32)>,
}

/// Steps until the engine is idle. Gives each request's turn, and the rows that all took.
fn run(engine: &mut Engine, prompts: &[Vec<u32>], reply: usize) -> (Vec<Turn>, usize) {
    let submit = |prompt: &Vec<u32>| {
        let mut request = Request::new(prompt.clone(), reply);
        request.logprobs = Some(20);
        engine.submit(request).expect("a valid request").number()
    };
    let first = prompts.iter().map(submit).min().expect("there is a prompt");
    let (mut turns, mut rows) = (Vec::from_iter(prompts.iter().map(|_| Turn::default())), 0);
    engine.set_tracing(true);
    while !engine.is_idle() {
        for update in block_on(engine.step()).expect("the device works") {
            let turn = &mut turns[(update.id.number() - first) as usize];
            turn.cached_tokens = update.cached_tokens;
            turn.tokens.extend(update.tokens);
            turn.logprobs.extend(update.logprobs);
        }
        for sequence in engine.take_trace().into_iter().flat_map(|step| step.sequences) {
            rows += sequence.rows as usize;
            turns[(sequence.request - first) as usize]
                .drafts
                .push((sequence.drafts, sequence.accepted));
        }
    }
    (turns, rows)
}

/// Eight conversations take so many turns on a card that holds two.
pub fn check_turns(setup: Setup, turns: usize, adjust: fn(&mut Settings)) {
    let expected = Tensors::expected(&golden("s-bf16"));
    let (text, sequel) = (expected.ids("prompt_ids"), expected.ids("greedy_ids"));
    let converse = |held: usize| {
        let (target, drafter) = (golden("s-bf16"), golden("s-dflash"));
        let mut engine = setup.with_own_memory().engine(&target, Some(&drafter), |s| {
            (s.max_model_len, s.cache_tokens) = (Some(CONTEXT), Some(held * CONTEXT));
            s.num_speculative_tokens = Some(3);
            adjust(s);
        });
        // The first keeps to the text that the drafter knows.
        let opening =
            |index: usize| text[index..][..if index == 0 { text.len() } else { 45 }].to_vec();
        let mut histories: Vec<_> = (0..CONVERSATIONS).map(opening).collect();
        let mut all = Vec::new();
        for turn in 0..turns {
            for history in &mut histories {
                // The last token of a reply has never been through the model.
                let seen = if turn == 0 { 0 } else { (history.len() - 1) / PAGE * PAGE };
                history.extend(&sequel[12 * turn..][..12 - REPLY]);
                let found = run(&mut engine, std::slice::from_ref(history), REPLY).0.remove(0);
                assert_eq!(found.cached_tokens, seen, "{setup:?}, turn {turn}");
                history.extend(&found.tokens);
                all.push(found);
            }
        }
        block_on(engine.finish_copies()).expect("the device works");
        engine.audit_cache();
        (all, engine.load().host_tier.restored_tokens as usize)
    };
    let [(expected, 0), (found, restored)] = [2 * CONVERSATIONS, 2].map(converse) else {
        panic!("{setup:?}: the large card has evicted something");
    };
    assert_eq!(found, expected, "{setup:?}");
    let cached: usize = found.iter().map(|turn| turn.cached_tokens).sum();
    assert!(4 * restored >= 3 * cached, "{setup:?}: {restored} of {cached} came from the host");
    let mut steps = found.iter().flat_map(|turn| &turn.drafts);
    assert!(steps.any(|&(_, accepted)| accepted > 0), "no draft was accepted");
}

/// Two requests outgrow the card, and the first then takes all the pages of the second.
pub fn check_preemption(setup: Setup) {
    const PROMPT: usize = 30;
    let prompts = [70, 170].map(|first| Vec::from_iter(first..first + PROMPT as u32));
    let [(expected, rows, _), (found, more_rows, load)] = [2, 1].map(|held| {
        let mut engine = setup.with_own_memory().engine(&golden("w4a16-asym"), None, |s| {
            (s.max_model_len, s.cache_tokens) = (Some(CONTEXT), Some(held * CONTEXT));
        });
        let (turns, rows) = run(&mut engine, &prompts, CONTEXT - PROMPT);
        (Vec::from_iter(turns.into_iter().map(|turn| turn.logprobs)), rows, engine.load())
    });
    assert_eq!((load.preemptions, load.host_tier.restored_tokens), (1, 48), "{setup:?}");
    assert!(more_rows < rows + PAGE, "{setup:?}: {more_rows} rows for {rows}");
    assert_eq!(found, expected, "{setup:?}");
}
