//! The policy against simulated text, with costs from tables in place of a clock.

use fastrand::Rng;

use super::*;

/// Milliseconds of each pass at some row counts, between which they grow evenly.
struct Curves {
    name: &'static str,
    draft: &'static [(usize, f64)],
    verify: &'static [(usize, f64)],
}

/// Modelled on figures published for XS 2.1 on an RTX 3090, and continued to large batches.
const GPU: Curves = Curves {
    name: "a modelled GPU",
    draft: &[(1, 2.7), (16, 3.0), (128, 6.0)],
    verify: &[(1, 6.5), (6, 11.8), (8, 13.5), (16, 19.0), (32, 30.0), (128, 80.0)],
};

/// These two are the built-in model's on two cores: medians from its trace, noise included. The
/// benchmark `adaptive_width` prints such curves.
const CPU: Curves = Curves {
    name: "a CPU",
    draft: &[(2, 0.20), (4, 0.22), (5, 0.21), (8, 0.29), (9, 0.44), (16, 0.54)],
    verify: &[(1, 0.36), (2, 0.58), (4, 0.81), (5, 0.61), (8, 0.75), (9, 1.10), (16, 1.18)],
};
const LAVAPIPE: Curves = Curves {
    name: "lavapipe",
    draft: &[(2, 2.28), (4, 3.06), (5, 3.69), (8, 4.26), (9, 5.07), (16, 7.38)],
    verify: &[(1, 5.09), (2, 7.13), (4, 8.64), (5, 9.87), (8, 10.67), (9, 12.23), (16, 16.77)],
};

/// An expert of S in Q4_K, at 25 GB/s.
const MISS_SECONDS: f64 = 212e-6;
const CURVES: [Curves; 3] = [GPU, CPU, LAVAPIPE];

fn cost(curve: &[(usize, f64)], rows: usize) -> f64 {
    let pair = curve.windows(2).find(|pair| pair[1].0 >= rows).unwrap();
    let ((fewer, low), (more, high)) = (pair[0], pair[1]);
    (low + (high - low) * (rows as f64 - fewer as f64) / (more - fewer) as f64) / 1000.0
}

/// At a position: the chance that a draft of it is right, and the drafter's confidence.
type Text = fn(u32) -> (f64, f32);

const PREDICTABLE: Text = |_| (0.95, 0.9);
const UNPREDICTABLE: Text = |_| (0.2, 0.2);
const SURE_AND_WRONG: Text = |_| (0.0, 0.9);
const MIXED: Text = |at| if at / 40 % 3 == 0 || at % 11 == 0 { (0.3, 0.3) } else { (0.98, 0.97) };

struct Simulation<'a> {
    curves: &'a Curves,
    policy: Policy,
    /// Each sequence's length. The token at a position is that position.
    sequences: Vec<(u32, Bets)>,
    rng: Rng,
    /// By which every cost is multiplied.
    slowdown: f64,
    /// Experts that a row lacks on average, each of which takes [`MISS_SECONDS`].
    misses_per_row: f64,
    drafting_steps: usize,
}

impl<'a> Simulation<'a> {
    fn new(curves: &'a Curves, sequences: u32) -> Self {
        Self {
            curves,
            policy: Policy::default(),
            sequences: (0..sequences).map(|index| (17 * index, Bets::default())).collect(),
            rng: Rng::with_seed(1),
            slowdown: 1.0,
            misses_per_row: 0.0,
            drafting_steps: 0,
        }
    }

    /// Tokens per second over `steps` steps.
    fn run(&mut self, text: Text, fixed: Option<usize>, steps: usize) -> f64 {
        let (tokens, seconds): (Vec<_>, Vec<_>) =
            (0..steps).map(|_| self.step(text, fixed)).unzip();
        tokens.iter().sum::<usize>() as f64 / seconds.iter().sum::<f64>()
    }

    fn step(&mut self, text: Text, fixed: Option<usize>) -> (usize, f64) {
        let count = self.sequences.len();
        let situation = situation(vec![15; count]);
        let mut intent = fixed.is_none().then(|| self.policy.intend(&situation));
        let depth = intent.as_ref().map(|intent| intent.depth).or(fixed).unwrap();
        let mut draft = |position: u32| {
            let (chance, confidence) = text(position);
            let token = if self.rng.f64() < chance { position } else { u32::MAX };
            Draft { token, evidence: Evidence::Confidence(confidence) }
        };
        let blocks: Vec<Vec<Draft>> = (self.sequences.iter())
            .map(|&(length, _)| (length..).take(depth).map(&mut draft).collect())
            .collect();
        let verified = match &mut intent {
            Some(intent) => {
                let blocks: Vec<&[Draft]> = blocks.iter().map(Vec::as_slice).collect();
                self.policy.choose(&situation, intent, &blocks)
            }
            None => vec![depth; count],
        };

        let mut gained = 0;
        for (((length, bets), block), &drafts) in
            self.sequences.iter_mut().zip(&blocks).zip(&verified)
        {
            let accepted =
                block[..drafts].iter().take_while(|draft| draft.token != u32::MAX).count();
            let tokens: Vec<u32> = (*length..).take(accepted + 1).collect();
            self.policy.odds.settle(bets, block, &tokens);
            (*length, gained) = (*length + tokens.len() as u32, gained + tokens.len());
        }
        self.drafting_steps += usize::from(depth > 0);
        let rows = [situation.drafter_rows_at(depth), count + verified.iter().sum::<usize>()];
        let draft = if depth > 0 { cost(self.curves.draft, rows[0]) } else { 0.0 };
        let mut seconds =
            [draft, cost(self.curves.verify, rows[1])].map(|cost| cost * self.slowdown);
        let mut misses = 0;
        if self.misses_per_row > 0.0 {
            misses = (2.0 * self.rng.f64() * self.misses_per_row * rows[1] as f64) as u64;
            seconds[1] += misses as f64 * MISS_SECONDS;
        }
        // As a clock would see them: with jitter, and now and then a stall.
        let [draft, verify] = seconds.map(|seconds| {
            seconds * if self.rng.u8(..50) == 0 { 5.0 } else { 0.9 + 0.2 * self.rng.f64() }
        });
        let verify = self.policy.misses.record(rows[1], misses, verify);
        self.policy.record(&situation, (rows[0], draft), (rows[1], verify));
        (gained, seconds[0] + seconds[1])
    }
}

fn situation(rooms: Vec<usize>) -> Situation {
    let (sequences, verify_room) = (rooms.len(), rooms.iter().sum());
    Situation { sequences, target_rows: sequences, rooms, verify_room, ..Default::default() }
}

fn best_fixed(curves: &Curves, sequences: u32, text: Text) -> f64 {
    let rate = |drafts| Simulation::new(curves, sequences).run(text, Some(drafts), 3000);
    (0..=15).map(rate).fold(0.0, f64::max)
}

#[test]
fn from_a_cold_start_it_comes_within_5_percent_of_the_best_fixed_count() {
    let loads = CURVES.iter().map(|curves| (curves, 1)).chain([(&GPU, 3), (&GPU, 8)]);
    for (curves, sequences) in loads {
        for (index, text) in
            [PREDICTABLE, UNPREDICTABLE, SURE_AND_WRONG, MIXED].into_iter().enumerate()
        {
            let adaptive = Simulation::new(curves, sequences).run(text, None, 3000);
            let share = adaptive / best_fixed(curves, sequences, text);
            println!("{}, {sequences} sequences, text {index}: {share:.3}", curves.name);
            assert!(share >= 0.95);
        }
    }
}

#[test]
fn it_learns_what_a_miss_costs_and_drafting_does_not_lose() {
    for misses_per_row in [10.0, 120.0] {
        for text in [PREDICTABLE, UNPREDICTABLE, SURE_AND_WRONG, MIXED] {
            let simulation = || Simulation { misses_per_row, ..Simulation::new(&GPU, 1) };
            let mut adaptive = simulation();
            let share = adaptive.run(text, None, 6000) / simulation().run(text, Some(0), 6000);
            let learnt = adaptive.policy.misses.seconds_per_row() / (misses_per_row * MISS_SECONDS);
            println!(
                "{misses_per_row} misses a row: {share:.3} of plain, {learnt:.2} of their cost"
            );
            assert!(share >= 0.95 && (0.6..1.4).contains(&learnt));
        }
    }
}

#[test]
fn on_mixed_text_it_beats_every_fixed_count() {
    let adaptive = Simulation::new(&GPU, 1).run(MIXED, None, 3000);
    assert!(adaptive > 1.05 * best_fixed(&GPU, 1, MIXED));
}

#[test]
fn it_stops_drafting_warns_probes_and_starts_again() {
    let mut simulation = Simulation::new(&GPU, 1);
    simulation.run(PREDICTABLE, None, 300);
    assert!(!simulation.policy.odds.has_warned());

    simulation.run(SURE_AND_WRONG, None, 2000);
    assert!(simulation.policy.odds.has_warned());
    simulation.drafting_steps = 0;
    simulation.run(SURE_AND_WRONG, None, 1000);
    assert!((1..50).contains(&simulation.drafting_steps), "{}", simulation.drafting_steps);

    simulation.run(PREDICTABLE, None, 1000);
    assert!(simulation.run(PREDICTABLE, None, 3000) >= 0.95 * best_fixed(&GPU, 1, PREDICTABLE));
}

#[test]
fn a_machine_that_changes_its_speed_does_not_mislead_it() {
    for text in [PREDICTABLE, UNPREDICTABLE] {
        for slowdown in [0.25, 4.0] {
            let mut simulation = Simulation::new(&GPU, 1);
            simulation.run(text, None, 300);
            simulation.slowdown = slowdown;
            let share = slowdown * simulation.run(text, None, 1500) / best_fixed(&GPU, 1, text);
            assert!(share >= 0.95, "{slowdown}: {share}");
        }
    }
}

#[test]
fn no_sequence_is_given_more_drafts_than_it_has_room_for() {
    let mut simulation = Simulation::new(&GPU, 2);
    simulation.run(PREDICTABLE, None, 200);
    assert_eq!(simulation.policy.intend(&situation(vec![0, 0])).reason, Reason::NoRoom);
    assert_eq!(simulation.policy.intend(&situation(vec![2, 0])).depth, 2);
}

#[test]
fn look_up_drafts_are_verified_while_matches_of_their_length_come_true() {
    let mut policy = Policy::default();
    let without_drafter = Situation { verify_room: 15, ..situation(vec![0]) };
    let block = |matched: usize| -> Vec<Draft> {
        (matched..matched + 15)
            .map(|it| Draft { token: 7, evidence: Evidence::Match(it) })
            .collect()
    };
    let verified = |policy: &mut Policy, matched| {
        let mut intent = policy.intend(&without_drafter);
        policy.choose(&without_drafter, &mut intent, &[&block(matched)])[0]
    };
    assert_eq!(verified(&mut policy, 64), 0, "nothing has been timed");
    for rows in [1, 1, 8, 8, 16, 16] {
        policy.record(&without_drafter, (0, 0.0), (rows, cost(GPU.verify, rows)));
    }
    assert_eq!([4, 64].map(|matched| verified(&mut policy, matched)), [0, 7]);
    policy.odds.settle_look_up(&block(64), &[7; 15]);
    assert_eq!(verified(&mut policy, 64), 15);
    assert_eq!([11, 12].map(|matched| policy.relies_on(&block(matched))), [false, true]);

    for _ in 0..100 {
        policy.odds.settle_look_up(&block(4), &[7; 3]);
        policy.odds.settle_look_up(&block(64), &[8]);
    }
    assert!(verified(&mut policy, 4) >= 3 && verified(&mut policy, 64) == 0);
    assert!(!policy.relies_on(&block(64)) && !policy.odds.has_warned());
}
