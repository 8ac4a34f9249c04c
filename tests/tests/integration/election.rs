//! Sampling from logits that stay cut across cards.

use bytemuck::cast_slice;
use fastrand::Rng;
use laguna_compiler::config::{DrafterConfig, ModelConfig, dimensions};
use laguna_compiler::format::{Float, Format};
use laguna_compiler::plan::{BufferId, Family, Kernel, Launch, Nomination, Output, Plan, Score};
use laguna_compiler::step::{self, DRAWN, Edit, NOT_FINITE, StepInput};
use laguna_compiler::tensors::Role;
use laguna_compiler::{Model, Program};
use laguna_device::{Device, Job};
use laguna_runtime::{Request, Sampling};
use laguna_tests::checks::shaping::Cycle;
use laguna_tests::{
    Generated, Setup, compile_in, emulator_counts, exhaustive, generate, golden, on_emulator,
};
use pollster::block_on;
use serde_json::json;

const ROWS: u32 = 16;

/// A model's plans for cards of a kind that samples from slices.
fn compile(model: &Model, cards: usize, shapes: &[(Role, Family, u32)]) -> Program {
    let mut card = Setup::CPU.device().cards()[0].capabilities;
    card.fast.samples_slices = true;
    compile_in(Format::Float(Float::Bf16), model, &vec![card; cards], shapes)
}

/// Rows of logits, and how each is to be sampled.
struct Trial {
    logits: Vec<Vec<f32>>,
    step: StepInput,
}

impl Trial {
    fn random(vocab: u32, rng: &mut Rng) -> Self {
        let mut step = StepInput::default();
        let edits = |step: &mut StepInput, count: usize, rng: &mut Rng| {
            let mut tokens = rng.choose_multiple(0..vocab, count);
            tokens.sort_unstable();
            // Whole numbers, which leave ties.
            let edit = |token| Edit::new(token, rng.bool(), f32::from(rng.i8(-3..=3)));
            step.push_edits(&tokens.into_iter().map(edit).collect::<Vec<_>>())
        };
        let shared = edits(&mut step, vocab as usize / 2, rng);
        for row in 0..ROWS - rng.u32(..3) {
            // The sparsest masks leave some cards no token, and now and then all of them.
            let allowed = [2, vocab / 3][rng.usize(..2)];
            let mut word = || (0..32).map(|bit| u32::from(rng.u32(..allowed) == 0) << bit).sum();
            let mask: Vec<u32> = (0..vocab.div_ceil(32)).map(|_| word()).collect();
            let output = step::Output {
                row,
                temperature: [0.0, 1e-5, 0.3, 1.0, 1.0, 3.0][rng.usize(..6)],
                top_k: [0, 0, 0, 1, 2, 20, 20, 63, 64, 64, 65][rng.usize(..11)],
                top_p: [1.0, 1.0, 0.93, 0.31][rng.usize(..4)],
                min_p: [0.0, 0.0, 0.1][rng.usize(..3)],
                noise_key: [rng.u32(..), rng.u32(..)],
                mask_at: if rng.u8(..4) == 0 { step.push_mask(&mask) } else { 0 },
                edits: if rng.u8(..4) == 0 { shared } else { Default::default() },
                own_edits: edits(&mut step, [0, 0, 15][rng.usize(..3)], rng),
                repetition: [2.0, 0.5],
                scores: [0, 1, 2, 4, 21][rng.usize(..5)],
                scored: if rng.bool() { DRAWN } else { rng.u32(..vocab) },
            };
            step.outputs.push(output);
        }
        Self { logits: step.outputs.iter().map(|_| random_logits(vocab, rng)).collect(), step }
    }
}

fn random_logits(vocab: u32, rng: &mut Rng) -> Vec<f32> {
    let kind = rng.u8(..12);
    let logit = |token: u32| match kind {
        // Far more ties than a card has candidates: among all, or just below a few.
        0 => 1.5,
        1..=3 if rng.u32(..vocab) < 12 => f32::from(rng.u8(1..6)),
        1..=3 => -f32::from(rng.u8(..2)),
        // All the likely tokens are on the last card.
        4 => token as f32 / 64.0,
        5 if token < vocab * 3 / 4 => f32::NEG_INFINITY,
        _ => 24.0 * rng.f32() * rng.f32() - 9.0,
    };
    let mut logits: Vec<f32> = (0..vocab).map(logit).collect();
    if kind == 6 {
        logits[rng.usize(..vocab as usize)] =
            [f32::NAN, f32::from_bits(u32::MAX >> 1), -f32::NAN, f32::INFINITY][rng.usize(..4)];
    }
    logits
}

/// A token, and the words of its scores that the row asks for.
type Drawn = (u32, Vec<u32>);

/// The launches of a decode plan that follow its head, on a device.
struct Sampler {
    device: Box<dyn Device>,
    program: Program,
}

impl Sampler {
    fn new(setup: Setup, vocab: u32) -> Self {
        let config = json!({
            "model_type": "llama", "num_hidden_layers": 1, "vocab_size": vocab, "hidden_size": 64,
            "intermediate_size": 64, "num_attention_heads": 8, "num_key_value_heads": 8,
            "rope_theta": 10_000,
        });
        let model = Model::new(&ModelConfig::parse(&config).unwrap(), None).unwrap();
        let mut device = setup.device();
        let program = compile(&model, setup.layout.0, &[(Role::Target, Family::Decode, ROWS)]);
        block_on(device.allocate(&program.buffers)).unwrap();
        Self { device, program }
    }

    /// What each row gets: from the plan, and then from its gathering, if it has one.
    fn run(&mut self, trial: &Trial) -> Vec<Vec<Drawn>> {
        let plan = &self.program.plans[0];
        let samples = |launch: &&Launch| match &launch.kernel {
            Kernel::Exchange(exchange) => exchange.rows.outputs,
            kernel => {
                ["slice_max", "sample", "score", "nominate", "elect"].contains(&kernel.name())
            }
        };
        let launches: Vec<Launch> = plan.launches.iter().filter(samples).cloned().collect();
        for launch in &launches {
            let Kernel::SliceMax(slices) = launch.kernel else { continue };
            for (row, logits) in trial.logits.iter().enumerate() {
                let own = &logits[slices.first_token as usize..][..slices.logits.width as usize];
                let at = 4 * slices.logits.row(row).start as u64;
                self.device.write(launch.card, slices.logits.buffer, at, cast_slice(own)).unwrap();
            }
        }
        let step = self.program.encoder.encode(&trial.step);
        let writes: Vec<_> = step.map(|(at, words)| (BufferId::Step, at, words)).collect();
        let ways = [
            (launches, [Output::Tokens, Output::Scores]),
            (plan.gathering.clone(), [Output::GatheredTokens, Output::GatheredScores]),
        ];
        let run = |(launches, outputs): (Vec<Launch>, [Output; 2])| {
            let views = outputs.map(|output| plan.output(output).unwrap().1);
            let reads = views.map(|view| (0, view.buffer, (ROWS * view.stride) as usize));
            let plan = block_on(self.device.prepare(&plan.with_launches(launches))).unwrap();
            let job = Job { writes: &writes, plan, context: 1, reads: &reads };
            let read = block_on(self.device.complete(job)).unwrap();
            let drawn = |(row, output): (usize, &step::Output)| {
                let token = read[0][views[0].row(row)][0];
                let asked = if token == NOT_FINITE { 0 } else { 2 * output.scores as usize };
                (token, read[1][views[1].row(row)][..asked.saturating_sub(1)].to_vec())
            };
            trial.step.outputs.iter().enumerate().map(drawn).collect()
        };
        ways.into_iter().filter(|(launches, _)| !launches.is_empty()).map(run).collect()
    }
}

fn is_alike((token, scores): &Drawn, (other_token, other_scores): &Drawn) -> bool {
    let agree = |(index, (&one, &other)): (usize, (&u32, &u32))| {
        let [logprob, other_logprob] = [one, other].map(f32::from_bits);
        let is_near = (logprob - other_logprob).abs() <= 1e-5 * (1.0 + logprob.abs());
        if index % 2 == 1 { one == other } else { is_near && logprob >= Score::LOWEST }
    };
    token == other_token && scores.iter().zip(other_scores).enumerate().all(agree)
}

/// Each size is a number of cards, a vocabulary, and a number of trials.
fn check_against_one_card(setup: Setup, sizes: &[(usize, u32, u64)]) {
    let (mut elected, mut broken) = (0, 0);
    for &(cards, vocab, trials) in sizes {
        let mut samplers =
            [Setup::CPU, setup, setup.across(cards, 1)].map(|on| Sampler::new(on, vocab));
        for seed in 0..if exhaustive() { 10 * trials } else { trials } {
            let trial = Trial::random(vocab, &mut Rng::with_seed(seed + u64::from(vocab)));
            let [on_cpu, on_one, across] = samplers.each_mut().map(|sampler| sampler.run(&trial));
            assert_eq!(across[1], on_one[0], "the gathered logits are those of one card");
            for (row, output) in trial.step.outputs.iter().enumerate() {
                let (expected, found) = (&on_one[0][row], &across[0][row]);
                let context = format!("{cards} cards, {vocab} ids, seed {seed}, {output:?}");
                assert!(is_alike(expected, &on_cpu[0][row]), "{context}");
                if Nomination::suffices_for(output) {
                    assert!(is_alike(found, expected), "{found:?}, not {expected:?}: {context}");
                    elected += 1;
                }
                assert_eq!(found.0 == NOT_FINITE, expected.0 == NOT_FINITE, "{context}");
                broken += usize::from(found.0 == NOT_FINITE);
            }
        }
    }
    assert!(elected > 100 && broken > 5, "{elected} rows were elected, and {broken} broken");
}

/// Cards get 2 or 3 tokens, 12 or 13, just as many as they nominate, uneven hundreds, and more
/// slices than the usual top-k.
const SIZES: [(usize, u32); 5] = [(8, 21), (8, 101), (2, 128), (8, 1999), (2, 11_003)];

#[test]
fn on_the_cpu_an_election_draws_and_scores_as_one_card_does() {
    check_against_one_card(Setup::CPU, &SIZES.map(|(cards, vocab)| (cards, vocab, 20)));
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn on_cuda_an_election_draws_and_scores_as_one_card_does() {
    let sizes = SIZES.map(|(cards, vocab)| (cards, vocab, if vocab > 1000 { 3 } else { 5 }));
    on_emulator(&[], || check_against_one_card(Setup::CUDA, &sizes));
}

#[test]
fn on_eight_cards_a_row_of_s_sends_688_bytes_from_each_in_place_of_50_176() {
    let [target, drafter] = ["s-2.1", "s-2.1-dflash"].map(|name| dimensions::config(name).unwrap());
    let (target, drafter) = (ModelConfig::parse(&target), DrafterConfig::parse(&drafter));
    let model = Model::new(&target.unwrap(), Some(&drafter.unwrap())).unwrap();
    let shapes = [(Role::Drafter, Family::Decode, 8), (Role::Target, Family::Decode, 1)];
    let [draft, verify] = <[Plan; 2]>::try_from(compile(&model, 8, &shapes).plans).unwrap();
    let sent = |launches: &[Launch]| -> Vec<u32> {
        let of_launch = |launch: &Launch| match &launch.kernel {
            Kernel::Exchange(exchange) if exchange.rows.outputs => exchange
                .sources
                .iter()
                .map(|piece| 4 * piece.words / exchange.rows.capacity)
                .collect(),
            _ => Vec::new(),
        };
        launches.iter().flat_map(of_launch).collect()
    };
    for plan in [&draft, &verify] {
        assert_eq!(sent(&plan.launches), [688; 8]);
        assert!(plan.launches.iter().all(|launch| !matches!(launch.kernel, Kernel::Score(_))));
    }
    assert_eq!(sent(&verify.gathering), [50_176; 8]);
    let gathering: Vec<_> = verify.gathering.iter().map(|launch| launch.kernel.name()).collect();
    assert_eq!(gathering, ["exchange", "spans", "slice_max", "sample", "score"]);
    assert!(draft.gathering.is_empty());
}

/// Two that can be elected, and two that cannot.
fn requests(prompt: &[u32]) -> [Request; 4] {
    let settings = [(20, 0.9), (0, 1.0), (0, 0.9), (100, 1.0)];
    settings.map(|(top_k, top_p)| {
        let mut request = Request::new(prompt.to_vec(), 6);
        (request.sampling, request.logprobs) = (Sampling::GREEDY, Some(3));
        let sampling = &mut request.sampling;
        (sampling.temperature, sampling.top_k, sampling.top_p) = (1.0, top_k, top_p);
        sampling.seed = top_k.into();
        request.penalties.repetition = 1.3;
        request.constraint = (top_k == 20).then(|| Box::new(Cycle::default()) as _);
        request
    })
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn neither_drafts_nor_a_row_that_gathers_change_a_bit_of_another() {
    let (target, drafter) = (golden("s-bf16"), golden("s-dflash"));
    let results = |all: Vec<Generated>| -> Vec<_> {
        all.into_iter().map(|found| (found.tokens, found.logprobs)).collect()
    };
    on_emulator(&[], || {
        for cards in [2].into_iter().chain(exhaustive().then_some(8)) {
            let engine = |inspect| {
                Setup::CUDA.across(cards, 1).engine(&target, Some(&drafter), |s| {
                    (s.max_num_seqs, s.prefix_caching, s.inspect) = (4, false, inspect);
                    s.num_speculative_tokens = Some(3);
                })
            };
            let (mut electing, mut gathering) = (engine(false), engine(true));
            let mut graphs = Vec::new();
            let alone = requests(&[5, 9, 2]).map(|mut request| {
                request.draft_width = Some(0);
                let before = emulator_counts("graph_launches")[0];
                let found = generate(&mut electing, [request]).remove(0);
                graphs.push(emulator_counts("graph_launches")[0] - before);
                found
            });
            assert_eq!(graphs, [6, 6, 12, 12], "only steps that need all the logits gather them");
            assert_eq!(
                results(generate(&mut electing, requests(&[5, 9, 2]))),
                results(alone.into())
            );

            // A longer prompt draws its first token in a prefill step.
            let [elected, gathered] = [&mut electing, &mut gathering].map(|engine| {
                let short = requests(&[7; 20]).map(|mut request| {
                    request.max_tokens = 2;
                    request
                });
                results(generate(engine, short))
            });
            assert!(elected.iter().zip(&gathered).all(|(one, other)| one.0 == other.0));
            assert_eq!(elected[2..], gathered[2..]);
        }
    });
}
