//! Adaptive count against plain decoding and every fixed count, on the built-in model.
//!
//! Arguments name the devices to measure, `cpu` and `wgpu`; by default both. It fails if tokens
//! differ between counts, or if adaptive count falls short of 95% of the best.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use laguna_runtime::{Engine, Precision, Request};
use laguna_tests::{Setup, rewrite_tensors};
use pollster::block_on;
use serde_json::Value;

const MOST_DRAFTS: usize = 15;
const MAX_TOKENS: usize = 96;
const GOAL: f64 = 0.95;
/// The best of many noisy figures is too high. So a short survey only picks the finalists, and the
/// figures that count come from new rounds.
const SURVEY_ROUNDS: u64 = 3;
const FINALISTS: usize = 3;
/// The final has at least so many rounds, and goes on for at least so long.
const FINAL_ROUNDS: u64 = 15;
const FINAL_TIME: Duration = Duration::from_secs(15);

/// `None` is adaptive.
type Drafts = Option<usize>;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

fn prompts(kind: &str) -> Vec<Vec<u32>> {
    let text = std::fs::read_to_string(in_repository("tests/data/builtin-greedy.jsonl"));
    let text = text.expect("the prompts are committed");
    let cases = text.lines().map(|line| serde_json::from_str::<Value>(line).expect("a case"));
    let ids = |case: Value| serde_json::from_value(case["prompt"].clone()).expect("token ids");
    cases.filter(|case| case["kind"] == kind).map(ids).collect()
}

/// The drafter, with the bf16 elements of each matrix shuffled.
fn random_drafter(trained: &Path) -> tempfile::TempDir {
    let mut rng = fastrand::Rng::with_seed(0);
    rewrite_tensors(trained, |tensors| {
        for (dtype, _, bytes) in tensors.0.values_mut().filter(|(_, shape, _)| shape.len() == 2) {
            assert_eq!(*dtype, safetensors::Dtype::BF16);
            rng.shuffle(bytes.as_chunks_mut::<2>().0);
        }
    })
}

struct Contest {
    /// Two, so that the policy learns nothing from the runs at fixed counts.
    fixed: Engine,
    adaptive: Engine,
    prompts: Vec<Vec<u32>>,
    temperature: f32,
}

impl Contest {
    fn new(setup: Setup, drafter: &Path, kind: &str, temperature: f32) -> Self {
        let engine = || {
            let target = in_repository("runtime/builtin/target");
            let mut engine = setup.engine(&target, Some(drafter), |s| {
                (s.precision, s.max_model_len, s.max_num_seqs) = (Precision::Fast, Some(1024), 1);
                (s.num_speculative_tokens, s.prefix_caching) = (None, false);
            });
            block_on(engine.warm_up()).expect("the device works");
            engine
        };
        Self { fixed: engine(), adaptive: engine(), prompts: prompts(kind), temperature }
    }

    fn request(&self, round: u64, count: Drafts) -> Request {
        let prompt = &self.prompts[round as usize % self.prompts.len()];
        let mut request = Request::new(prompt.clone(), MAX_TOKENS);
        (request.stop_tokens, request.draft_width) = (vec![2, 24], count);
        (request.sampling.temperature, request.sampling.top_k) = (self.temperature, 20);
        request.sampling.seed = round;
        request
    }

    /// The tokens after the first, and their rate per second.
    fn run(&mut self, round: u64, count: Drafts) -> (Vec<u32>, f64) {
        let request = self.request(round, count);
        let engine = if count.is_some() { &mut self.fixed } else { &mut self.adaptive };
        engine.submit(request).expect("a valid request");
        let mut step = || block_on(engine.step()).expect("the device works").pop();
        while step().is_none() {}
        let started = Instant::now();
        let tokens: Vec<u32> = std::iter::from_fn(step).flat_map(|update| update.tokens).collect();
        let rate = tokens.len() as f64 / started.elapsed().as_secs_f64();
        (tokens, rate)
    }

    /// For each count, its rate in each round. A round runs one request at every count.
    fn rounds(&mut self, rounds: impl Iterator<Item = u64>, counts: &[Drafts]) -> Vec<Vec<f64>> {
        let mut rates = vec![Vec::new(); counts.len()];
        for round in rounds {
            let (mut order, mut expected): (Vec<usize>, _) = ((0..counts.len()).collect(), None);
            fastrand::Rng::with_seed(round).shuffle(&mut order);
            for index in order {
                let (tokens, rate) = self.run(round, counts[index]);
                assert_eq!(expected.get_or_insert_with(|| tokens.clone()), &tokens);
                rates[index].push(rate);
            }
        }
        rates
    }

    /// Adaptive count's rate as a share of the best other.
    fn decide(&mut self, name: &str) -> f64 {
        let all: Vec<Drafts> = (0..=MOST_DRAFTS).map(Some).chain([None]).collect();
        let survey: Vec<f64> =
            self.rounds(0..SURVEY_ROUNDS, &all).into_iter().map(median).collect();
        println!(
            "  {name}\n    tok/s at counts 0 to {MOST_DRAFTS}: {:.0?}",
            &survey[..=MOST_DRAFTS]
        );
        let mut finalists = all[..=MOST_DRAFTS].to_vec();
        finalists.sort_by(|a, b| survey[b.unwrap_or(0)].total_cmp(&survey[a.unwrap_or(0)]));
        finalists.truncate(FINALISTS);
        finalists.push(None);

        let (started, fewest) = (Instant::now(), SURVEY_ROUNDS + FINAL_ROUNDS);
        let goes_on = |&round: &u64| round < fewest || started.elapsed() < FINAL_TIME;
        let mut rates = self.rounds((SURVEY_ROUNDS..).take_while(goes_on), &finalists);
        let adaptive = rates.remove(FINALISTS);
        let share =
            |fixed: &[f64]| median(adaptive.iter().zip(fixed).map(|(a, b)| a / b).collect());
        let shares = rates.iter().map(|fixed| share(fixed)).enumerate();
        let (best, share) = shares.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there are finalists");
        let rounds = adaptive.len();
        println!(
            "    adaptive {:.0} tok/s; best is count {} with {:.0}; ratio {share:.3} in {rounds} rounds",
            median(adaptive),
            finalists[best].unwrap_or(0),
            median(rates.remove(best)),
        );
        share
    }

    /// The curves that the policy's unit tests are driven with.
    fn print_costs(&mut self) {
        self.fixed.set_tracing(true);
        // The counts take turns, as the machine's speed drifts.
        let mut steps = [0, 1, 3, 4, 7, 8, MOST_DRAFTS].map(|count| (count, Vec::new()));
        for round in 0..SURVEY_ROUNDS {
            for (count, phases) in &mut steps {
                self.fixed.submit(self.request(round, Some(*count))).expect("a valid request");
                while !self.fixed.is_idle() {
                    block_on(self.fixed.step()).expect("the device works");
                    phases.extend(self.fixed.take_trace().map(|step| step.seconds));
                }
            }
        }
        let (mut draft, mut verify) = (Vec::new(), Vec::new());
        for (count, phases) in steps {
            let milliseconds = |of: fn(&laguna_runtime::trace::Phases) -> f32| {
                (count + 1, median(phases.iter().map(|step| 1e3 * f64::from(of(step))).collect()))
            };
            draft.extend((count > 0).then(|| milliseconds(|step| step.draft)));
            verify.push(milliseconds(|step| step.verify));
        }
        println!("  ms by rows\n    drafter: {draft:.2?}\n    target: {verify:.2?}");
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn main() -> ExitCode {
    let named: Vec<String> = std::env::args().skip(1).filter(|arg| !arg.starts_with('-')).collect();
    let trained = in_repository("runtime/builtin/drafter");
    let random = random_drafter(&trained);
    let scenarios = [
        ("predictable text", &*trained, "code", 0.0),
        ("a drafter of random weights", random.path(), "code", 0.0),
        ("unpredictable text", &*trained, "random", 1.0),
    ];
    let mut worst = f64::INFINITY;
    for (device, setup) in [("cpu", Setup::CPU), ("wgpu", Setup::WGPU)] {
        if !named.is_empty() && !named.iter().any(|name| name == device) {
            continue;
        }
        println!("{device}");
        for (index, (name, drafter, kind, temperature)) in scenarios.into_iter().enumerate() {
            let mut contest = Contest::new(setup, drafter, kind, temperature);
            worst = worst.min(contest.decide(name));
            if index + 1 == scenarios.len() {
                contest.print_costs();
            }
        }
    }
    if (GOAL..f64::INFINITY).contains(&worst) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
