//! Made-up steps of any model size, for tests and the benchmark.

use laguna_runtime::trace::*;

pub(crate) const PROMPT: &str =
    "\u{3008}|EOS|\u{3009}<user>Write a function for Fibonacci numbers.</user>\n<assistant><think>";
pub(crate) const REPLY: &str = "The user wants Fibonacci numbers. Two variables are enough, and a \
    loop avoids the recursion.</think>Here is a short version:\n\n```python\ndef fibonacci(n):\n    \
    a, b = 0, 1\n    for _ in range(n):\n        a, b = b, a + b\n    return a\n```\n\nI will \
    save it.\n<tool_call>write_file<arg_key>path</arg_key><arg_value>src/fibonacci.py</arg_value>\
    </tool_call></assistant>";
const DRAFTS: usize = 15;

/// An endless run in which one request after another gets [`REPLY`].
pub(crate) struct Synthetic {
    target: Model,
    /// Token `i` is the text's piece `i`.
    pieces: Vec<&'static str>,
    prompt_length: usize,
    rng: fastrand::Rng,
    index: u64,
    request: u64,
    /// Tokens of the current request so far; 0 before its prefill.
    length: usize,
}

/// Cuts before each space and `<`, and after each `>` and newline.
fn pieces(text: &'static str) -> Vec<&'static str> {
    let is_cut = |&at: &usize| {
        text.is_char_boundary(at)
            && (text[..at].ends_with(['>', '\n'])
                || (text[at..].starts_with([' ', '<']) && !text[..at].ends_with(' ')))
    };
    let cuts: Vec<_> = [0].into_iter().chain((1..text.len()).filter(is_cut)).collect();
    let ends = cuts[1..].iter().copied().chain([text.len()]);
    cuts.iter().zip(ends).map(|(&start, end)| &text[start..end]).collect()
}

impl Synthetic {
    pub(crate) fn new(sparse_layers: u32, experts: u32, experts_per_token: u32) -> Self {
        let target = Model {
            name: "made-up".to_owned(),
            layers: sparse_layers + 1,
            sparse_layers: (1..=sparse_layers).collect(),
            experts,
            experts_per_token,
        };
        Self {
            target,
            pieces: [pieces(PROMPT), pieces(REPLY)].concat(),
            prompt_length: pieces(PROMPT).len(),
            rng: fastrand::Rng::with_seed(1),
            index: 0,
            request: 0,
            length: 0,
        }
    }

    pub(crate) fn header(&self) -> Header {
        let launches = (0..self.target.layers).flat_map(|layer| {
            [("attention", "attention"), ("matmul", "norm linear"), ("experts", "linear silu mul")]
                .map(|(kernel, ops)| Launch {
                    scope: format!("layers.{layer}"),
                    kernel: kernel.to_owned(),
                    ops: ops.split(' ').map(str::to_owned).collect(),
                    bytes: 3 << 20,
                    flops: 5_000_000,
                    ..Launch::default()
                })
        });
        let name = "target decode".to_owned();
        Header {
            target: self.target.clone(),
            drafter: Some(Drafter {
                name: "made-up drafter".to_owned(),
                max_drafts: DRAFTS as u32,
            }),
            device: "no device".to_owned(),
            plans: vec![Plan { name, is_draft: false, rows: 16, launches: launches.collect() }],
            vocabulary: self.pieces.iter().map(|&piece| Piece::Text(piece.to_owned())).collect(),
            ..Header::default()
        }
    }

    fn routes(&mut self, rows: usize) -> Vec<Routes> {
        let Model { experts, experts_per_token: top_k, .. } = self.target;
        let layer = |&layer: &u32| {
            let mut routes = Routes::default();
            for row in 0..rows {
                while routes.experts.len() < (row + 1) * top_k as usize {
                    // Some experts are more popular than others, and not the same in each layer.
                    let popular = (self.rng.f32().powi(2) * experts as f32) as u32;
                    let expert = ((popular * 37 + layer * 11) % experts) as u16;
                    if !routes.experts[row * top_k as usize..].contains(&expert) {
                        routes.experts.push(expert);
                        routes.weights.push((0.5 + self.rng.f32()) / top_k as f32);
                    }
                }
            }
            routes
        };
        self.target.sparse_layers.iter().map(layer).collect()
    }

    fn sequence(&mut self) -> Sequence {
        let is_prefill = self.length == 0;
        let next = self.length.max(self.prompt_length);
        let left = self.pieces.len() - next;
        let drafts = if is_prefill { 0 } else { DRAFTS };
        let accepted = ((self.rng.f32().powi(2) * 10.0) as usize).min(drafts).min(left - 1);
        let rows = if is_prefill { next } else { drafts + 1 };
        let token = |offset: usize| ((next + offset) % self.pieces.len()) as u32;
        let draft = |at: usize| Draft {
            matched: None,
            token: token(if at < accepted { at } else { at + 2 }),
            probability: if at < accepted { 0.95 } else { 0.5 } - at as f32 / 40.0,
        };
        let choice = |at: usize| Choice {
            token: token(at),
            probability: if at < accepted { 0.98 } else { 0.7 },
            rank: (at < drafts).then_some(if at < accepted { 1 } else { 3 }),
        };
        let candidate = |drafts: u32| Candidate {
            drafts,
            tokens: 5.0 - 4.0 * 0.8f32.powi(drafts as i32),
            seconds: 0.01 + drafts as f32 / 4000.0,
        };
        let history = History { tokens: (0..next as u32).collect(), prompt_length: next as u32 };
        let sequence = Sequence {
            request: self.request,
            position: self.length.saturating_sub(1) as u32,
            rows: rows as u32,
            history: is_prefill.then_some(history),
            decision: (!is_prefill).then(|| Decision {
                drafts: drafts as u32,
                reason: Reason::Probe,
                candidates: (0..=drafts as u32).map(candidate).collect(),
            }),
            drafts: (0..drafts).map(draft).collect(),
            choices: (0..=drafts).map(choice).collect(),
            accepted: accepted as u32,
            emitted: accepted as u32 + 1,
            finish: (accepted + 1 == left).then_some(Ending::Stop),
            elapsed: None,
            routes: self.routes(rows),
        };
        self.length = next + accepted + 1;
        if sequence.finish.is_some() {
            (self.request, self.length) = (self.request + 1, 0);
        }
        sequence
    }
}

impl Iterator for Synthetic {
    type Item = Step;

    fn next(&mut self) -> Option<Step> {
        let launches = if self.index % 100 == 1 { 3 * self.target.layers } else { 0 };
        let launch_seconds = (0..launches).map(|launch| (1 + launch % 3) as f32 * 4e-5).collect();
        let step = Step {
            index: self.index,
            time: self.index as f64 / 50.0,
            stage: if self.length == 0 { Stage::Prefill } else { Stage::Decode },
            seconds: Phases { schedule: 1e-4, draft: 0.003, verify: 0.012, accept: 2e-4 },
            passes: vec![Pass { plan: 0, launch_seconds }],
            sequences: vec![self.sequence()],
            ..Step::default()
        };
        self.index += 1;
        Some(step)
    }
}

/// A busy server: `requests` arrive evenly over about `steps` steps, and four run at once.
pub(crate) fn crowd(synthetic: Synthetic, requests: u64, steps: u64) -> impl Iterator<Item = Step> {
    const SLOTS: u64 = 4;
    let samples: Vec<Step> = synthetic.take(64).collect();
    let each = steps * SLOTS / requests;
    (0..steps).map(move |index| {
        let (first, turn) = (index / each * SLOTS, index % each);
        let is_prefill = turn < SLOTS || turn % 16 == 0;
        let mut alike =
            samples.iter().cycle().filter(|it| (it.stage == Stage::Prefill) == is_prefill);
        let sample = alike.nth(turn as usize % 32).expect("there are both kinds of step");
        let time = index as f64 / 50.0;
        let change = |request, state| Change {
            request,
            state,
            arrival: Some(Arrival {
                time,
                id: Some(format!("chatcmpl-{request:024x}")),
                prompt_length: 9,
            }),
            ..Change::default()
        };
        let changes = (first..requests.min(first + 2 * SLOTS)).filter(|_| turn == 0);
        let changes = changes
            .map(|id| change(id, if id < first + SLOTS { State::Running } else { State::Queued }));
        let working = if is_prefill {
            first + turn % SLOTS..first + turn % SLOTS + 1
        } else {
            first..first + SLOTS
        };
        let sequence = |request| Sequence {
            request,
            finish: (turn + 1 == each).then_some(Ending::Stop),
            ..sample.sequences[0].clone()
        };
        let (changes, sequences) = (changes.collect(), working.map(sequence).collect());
        let (stage, seconds, passes) = (sample.stage, sample.seconds, sample.passes.clone());
        Step { index, time, stage, seconds, passes, changes, sequences, ..Step::default() }
    })
}
