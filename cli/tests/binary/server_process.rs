//! Runs `laguna-rt serve` on the CPU and talks to it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

/// Only a hung server takes this long. The exhaustive tests have prompts that take minutes.
fn patience() -> Duration {
    Duration::from_secs(if laguna_tests::exhaustive() { 3600 } else { 300 })
}

/// `laguna-rt SUBCOMMAND MODEL` on the CPU, in the arithmetic of the golden values.
pub(crate) fn command(subcommand: &str, model: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_laguna-rt"));
    command.arg(subcommand).arg(model).args(["--backend", "cpu", "--precision", "exact"]);
    command.env_remove("RUST_LOG").env_remove("LAGUNA_API_KEY").env("NO_COLOR", "1");
    command
}

/// The same command, under a limit in the words of the shell's `ulimit`.
#[cfg(unix)]
pub(crate) fn under_ulimit(limit: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!(r#"ulimit {limit} && exec "$@""#), "sh"]);
    shell.arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    shell
}

#[cfg(unix)]
pub(crate) fn signal(child: &Child, name: &str) {
    let kill = format!("kill -{name} {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

/// Waits for the process to end. One that hangs is killed, and has no code.
#[cfg(unix)]
pub(crate) fn exit_code(child: &mut Child) -> Option<i32> {
    let started = Instant::now();
    while child.try_wait().unwrap().is_none() && started.elapsed() < patience() {
        thread::sleep(Duration::from_millis(10));
    }
    child.kill().ok();
    child.wait().unwrap().code()
}

/// A server that is killed when dropped.
pub(crate) struct ServerProcess {
    pub(crate) child: Child,
    /// `HOST:PORT`.
    pub(crate) address: String,
    agent: ureq::Agent,
    log: Arc<Mutex<Vec<String>>>,
}

impl ServerProcess {
    /// Starts `serve` on a free port and waits until it can generate.
    pub(crate) fn start(serve: &mut Command) -> Self {
        let child = serve.args(["--port", "0"]).stderr(Stdio::piped()).spawn().unwrap();
        let mut server = Self::new(child, String::new());

        let log = BufReader::new(server.child.stderr.take().unwrap()).lines();
        let kept = server.log.clone();
        let mut log = log.map_while(Result::ok).inspect(move |line| {
            eprintln!("{line}");
            kept.lock().unwrap().push(line.clone());
        });
        let listening = log.find(|line| line.contains("listening on")).expect("the server ended");
        server.address = listening.split_once("http://").unwrap().1.trim().to_owned();
        log.find(|line| line.contains("ready: ")).expect("the model did not load");
        thread::spawn(move || log.count());
        server
    }

    /// Like [`Self::start`], for a test that has the log in its own hands.
    #[cfg(unix)]
    pub(crate) fn start_logging_to(serve: &mut Command, log: impl Into<Stdio>) -> Self {
        let free = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let child = serve.args(["--port", &free.port().to_string()]).stderr(log).spawn().unwrap();
        let server = Self::new(child, free.to_string());
        let health = || server.agent.get(format!("http://{free}/health")).call();
        wait_until("the server's start", || health().is_ok_and(|reply| reply.status() == 200));
        server
    }

    fn new(child: Child, address: String) -> Self {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(patience())).build().into();
        Self { child, address, agent, log: Arc::default() }
    }

    /// Sends SIGTERM, and gives the exit code.
    #[cfg(unix)]
    pub(crate) fn terminate(&mut self) -> Option<i32> {
        signal(&self.child, "TERM");
        exit_code(&mut self.child)
    }

    /// In bytes: `VmRSS` is the resident memory, and `VmHWM` its peak.
    #[cfg(target_os = "linux")]
    pub(crate) fn memory(&self, name: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with(name)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() << 10
    }

    pub(crate) fn get(&self, path: &str) -> (u16, String) {
        status_and_text(self.agent.get(format!("http://{}{path}", self.address)).call())
    }

    pub(crate) fn post(&self, path: &str, body: &str) -> (u16, String) {
        status_and_text(self.agent.post(format!("http://{}{path}", self.address)).send(body))
    }

    pub(crate) fn post_with(&self, path: &str, header: (&str, &str), body: &str) -> (u16, String) {
        let request = self.agent.post(format!("http://{}{path}", self.address));
        status_and_text(request.header(header.0, header.1).send(body))
    }

    /// The reply to a request that must succeed.
    pub(crate) fn ask(&self, path: &str, request: &Value) -> Value {
        let (status, text) = self.post(path, &request.to_string());
        assert_eq!(status, 200, "{text}");
        text.parse().unwrap()
    }

    /// The chunks of the streamed reply to a request that must succeed.
    pub(crate) fn stream(&self, path: &str, request: &Value) -> Vec<Value> {
        let mut request = request.clone();
        request["stream"] = true.into();
        let (status, text) = self.post(path, &request.to_string());
        assert_eq!(status, 200, "{text}");
        let frames = text.strip_suffix("data: [DONE]\n\n").expect("a stream ends with [DONE]");
        let frames = frames.split_terminator("\n\n").filter(|frame| *frame != ": ping");
        frames.map(|frame| frame.strip_prefix("data: ").unwrap().parse().unwrap()).collect()
    }

    /// Sends a request and leaves its reply unread. Dropping the connection hangs up.
    pub(crate) fn open(&self, path: &str, request: &Value) -> TcpStream {
        let body = request.to_string();
        self.send(&format!("POST {path} HTTP/1.1\r\ncontent-length: {}", body.len()), &body)
    }

    /// Sends a request line with any headers, and a body, as they are.
    pub(crate) fn send(&self, head: &str, body: &str) -> TcpStream {
        let mut connection = TcpStream::connect(&self.address).unwrap();
        connection.set_read_timeout(Some(patience())).unwrap();
        write!(connection, "{head}\r\nhost: test\r\nconnection: close\r\n\r\n{body}").unwrap();
        connection
    }

    pub(crate) fn log(&self) -> String {
        self.log.lock().unwrap().join("\n")
    }

    /// The first line of the log that contains `text`.
    pub(crate) fn wait_for_log(&self, text: &str) -> String {
        let find = || self.log().lines().find(|line| line.contains(text)).map(str::to_owned);
        wait_until(text, || find().is_some());
        find().unwrap()
    }

    /// The values of the metric `vllm:NAME` whose labels contain `label`.
    pub(crate) fn series(&self, name: &str, label: &str) -> Vec<f64> {
        let (_, text) = self.get("/metrics");
        let lines = text.lines().filter(|line| line.starts_with(&format!("vllm:{name}{{")));
        let lines = lines.filter(|line| line.contains(label));
        lines.map(|line| line.rsplit_once(' ').unwrap().1.parse().unwrap()).collect()
    }

    pub(crate) fn metric(&self, name: &str) -> f64 {
        let values = self.series(name, r#"engine="0""#);
        assert_eq!(values.len(), 1, "{name}");
        values[0]
    }

    pub(crate) fn wait_for_metric(&self, name: &str, condition: impl Fn(f64) -> bool) {
        wait_until(name, || condition(self.metric(name)));
    }
}

fn wait_until(what: &str, has_happened: impl Fn() -> bool) {
    let started = Instant::now();
    while !has_happened() {
        assert!(started.elapsed() < patience(), "waited in vain for {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        // It may have ended by itself.
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

fn status_and_text(
    response: Result<ureq::http::Response<ureq::Body>, ureq::Error>,
) -> (u16, String) {
    let mut response = response.unwrap();
    (response.status().as_u16(), response.body_mut().with_config().read_to_string().unwrap())
}
