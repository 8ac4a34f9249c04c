//! What the engine and the server add to each step: the time for which a device waits for the host.
//!
//! Sixteen clients stream chat completions from S 2.1's plans, over HTTP, on a device that only
//! waits and makes up tokens. It fails if a median is 200 µs or more.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::ExitCode;
use std::sync::mpsc::{Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use laguna_compiler::plan::{BufferId, Family, Plan, StepShape};
use laguna_compiler::step::StepView;
use laguna_compiler::tensors::Role;
use laguna_cuda::kernels::Card;
use laguna_device::{Counters, Deadline, Description, Device, Job, Pending, PlanId, Reads, Ticket};
use laguna_runtime::{Blueprint, DeviceError, DeviceSettings, Engine, ModelFiles, Settings};
use laguna_server::{BoxError, ModelSource, Server, ServerOptions};
use laguna_tests::golden;
use serde_json::json;

const H200: Card = Card {
    compute_capability: (9, 0),
    multiprocessors: 132,
    shared_bytes: 227 << 10,
    has_watchdog: false,
};
const STREAMS: usize = 16;
const STEPS: usize = 300;
/// Between the lengths of prompts. Streams at the same positions would share their rotary rows.
const SPACING: usize = 256;
const GOAL: Duration = Duration::from_micros(200);
/// The share of drafts that are right.
const ACCEPTANCE: f32 = 0.75;

/// A decode step that all streams were in.
struct Sample {
    waited: Duration,
    rows: usize,
}

struct StandIn {
    card: [Description; 1],
    shapes: Vec<StepShape>,
    /// Of the one job in flight.
    reads: Reads,
    idle_since: Instant,
    /// Since the target's last pass.
    waited: Duration,
    samples: Sender<Sample>,
    steps_left: usize,
}

impl StandIn {
    /// The words of each read: tokens, and then perhaps scores.
    fn pretend(&mut self, job: Job) -> Result<Reads, DeviceError> {
        self.waited += self.idle_since.elapsed();
        let StepShape { role, family, .. } = self.shapes[job.plan.0];
        let step = job.writes.iter().find(|(buffer, ..)| *buffer == BufferId::Step);
        let step = StepView::new(step.expect("every job has a step").2);
        let sequences = step.tiles.chunk_by(|a, b| a.table_at == b.table_at).count();
        if role == Role::Target {
            let sample = Sample { waited: std::mem::take(&mut self.waited), rows: step.rows.len() };
            if family == Family::Decode && sequences == STREAMS {
                self.samples.send(sample).expect("the benchmark listens");
                let left = self.steps_left.checked_sub(1);
                self.steps_left = left.ok_or(DeviceError::new("that is enough".into()))?;
            }
        }

        let mut reads: Vec<_> = job.reads.iter().map(|&(.., words)| vec![0; words]).collect();
        for (index, output) in step.outputs.iter().enumerate() {
            // Both models get the same noise for a position. These ids have text.
            let token = 100 + output.noise_key[0] % 200;
            let is_wrong = role == Role::Drafter && fastrand::f32() > ACCEPTANCE;
            let confidence = (0.5 + 0.5 * fastrand::f32()).ln();
            for (read, word) in
                reads.iter_mut().zip([token + u32::from(is_wrong), confidence.to_bits()])
            {
                let stride = read.len() / step.outputs.len();
                read[index * stride] = word;
            }
        }
        // About an H200's times, so that the drafting policy has something to choose.
        let microseconds = match (role, family) {
            (Role::Target, Family::Decode) => 10_000 + 60 * step.rows.len(),
            (Role::Drafter, _) => 1_000 + 5 * step.rows.len(),
            (_, Family::Prefill) => 0,
        };
        // It polls, as the CUDA backend does.
        let done = Instant::now() + Duration::from_micros(microseconds as u64);
        while Instant::now() < done {
            thread::yield_now();
        }
        self.idle_since = Instant::now();
        Ok(reads)
    }
}

impl Device for StandIn {
    fn cards(&self) -> &[Description] {
        &self.card
    }

    fn allocate<'a>(&'a mut self, _: &'a [BTreeMap<BufferId, u64>]) -> Pending<'a, ()> {
        Box::pin(async { Ok(()) })
    }

    fn write(&mut self, _: usize, _: BufferId, _: u64, _: &[u8]) -> Result<(), DeviceError> {
        Ok(())
    }

    fn copy(&mut self, _: usize, _: BufferId, _: u64, _: u64, _: u64) -> Result<(), DeviceError> {
        Ok(())
    }

    fn prepare<'a>(&'a mut self, plan: &'a Plan) -> Pending<'a, PlanId> {
        self.shapes.push(plan.shape);
        Box::pin(async { Ok(PlanId(self.shapes.len() - 1)) })
    }

    fn submit(&mut self, job: Job) -> Result<Ticket, DeviceError> {
        self.reads = self.pretend(job)?;
        Ok(Ticket(0))
    }

    fn wait<'a>(&'a mut self, _: Ticket, _: &'a Deadline) -> Pending<'a, Reads> {
        Box::pin(async { Ok(std::mem::take(&mut self.reads)) })
    }

    fn time<'a>(&'a mut self, _: Job<'a>, _: &'a Deadline) -> Pending<'a, Vec<Duration>> {
        unreachable!("nobody reads the trace")
    }

    fn counters(&self) -> Counters {
        Counters::default()
    }
}

struct Source {
    drafter: Option<&'static str>,
    drafts: Option<usize>,
    samples: Sender<Sample>,
}

impl ModelSource for Source {
    fn name(&self) -> &str {
        "s-2.1"
    }

    fn files(&self) -> Result<ModelFiles, BoxError> {
        Ok(ModelFiles::at(&golden("s-bf16"))?)
    }

    fn load(&self) -> Result<Engine, BoxError> {
        let (blueprint, formats) = Blueprint::from_names(self.name(), self.drafter, None, None)?;
        let stand_in = StandIn {
            card: [H200.describe("a stand-in".into(), 300 << 30)],
            reads: Vec::new(),
            shapes: Vec::new(),
            idle_since: Instant::now(),
            waited: Duration::ZERO,
            samples: self.samples.clone(),
            steps_left: STEPS,
        };
        let device = DeviceSettings::default().adopt(Box::new(stand_in));
        let mut settings = Settings::default();
        (settings.max_model_len, settings.num_speculative_tokens) = (Some(64 << 10), self.drafts);
        let engine = Engine::with_dummy_weights(device, &blueprint, &formats, &settings, |_| {});
        Ok(pollster::block_on(engine)?)
    }
}

/// Reads one answer for as long as it goes on.
fn stream(address: SocketAddr, letters: usize) -> io::Result<()> {
    let text: String = std::iter::repeat_with(fastrand::lowercase).take(letters).collect();
    let messages = [json!({ "role": "user", "content": text })];
    let body = json!({ "messages": messages, "stream": true, "ignore_eos": true }).to_string();
    let head = format!("POST /v1/chat/completions HTTP/1.0\r\ncontent-length: {}", body.len());
    loop {
        let mut connection = TcpStream::connect(address)?;
        connection.write_all(format!("{head}\r\n\r\n{body}").as_bytes())?;
        let mut status = [0; 12];
        connection.read_exact(&mut status)?;
        match &status[9..] {
            b"200" => return io::copy(&mut connection, &mut io::sink()).map(drop),
            b"503" => thread::sleep(Duration::from_millis(200)),
            _ => panic!("{}", io::read_to_string(connection)?),
        }
    }
}

fn measure(drafter: Option<&'static str>, drafts: Option<usize>, letters: usize) -> Vec<Sample> {
    let free = TcpListener::bind("127.0.0.1:0").and_then(|listener| listener.local_addr());
    let address = free.expect("a port is free");
    let server = Server::bind("127.0.0.1", address.port()).expect("the port is still free");
    for index in 0..STREAMS {
        thread::spawn(move || stream(address, letters + index * SPACING));
    }
    let (samples, taken) = channel();
    let ending = server.run(Source { drafter, drafts, samples }, ServerOptions::default());
    let samples: Vec<Sample> = taken.try_iter().collect();
    assert!(samples.len() > STEPS, "the server ended early: {ending:?}");
    samples
}

fn main() -> ExitCode {
    let drafter = Some("s-2.1-dflash");
    // Each letter of a prompt is a token.
    let cases = [
        ("no drafter", None, None, 4 << 10),
        ("no drafter, at 32K", None, None, 32 << 10),
        ("7 drafts", drafter, Some(7), 4 << 10),
        ("adaptive", drafter, None, 4 << 10),
    ];
    let mut worst = Duration::ZERO;
    for (name, drafter, drafts, letters) in cases {
        let mut samples = measure(drafter, drafts, letters);
        samples.sort_by_key(|sample| sample.waited);
        let [tenth, median, ninth] = [1, 5, 9].map(|tenths| samples[STEPS * tenths / 10].waited);
        let rows = samples.iter().map(|sample| sample.rows).sum::<usize>() / samples.len();
        println!("{name}: {median:.0?} a step of {rows} rows; 80% are {tenth:.0?} to {ninth:.0?}");
        worst = worst.max(median);
    }
    if worst < GOAL { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
