//! A hub on this machine, with the same files under `org/open` and `org/gated`.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::{Value, json};

pub(crate) const TOKEN: &str = "letmein";

#[derive(Default)]
pub(crate) struct State {
    pub(crate) files: BTreeMap<String, Vec<u8>>,
    pub(crate) commit: u32,
    /// Bytes of files that have been sent.
    pub(crate) sent: usize,
    /// Answers break off before this byte of a file.
    pub(crate) breaks_at: Option<usize>,
    pub(crate) ignores_ranges: bool,
    /// The size that the listing gives for weights, in place of the true one.
    pub(crate) claimed_size: Option<u64>,
}

pub(crate) struct Hub {
    pub(crate) url: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub(crate) fn start(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = State { files: files.into_iter().collect(), ..State::default() };
        let url = format!("http://{}", listener.local_addr().unwrap());
        let hub = Self { url, state: Arc::new(Mutex::new(state)) };
        let state = hub.state.clone();
        thread::spawn(move || {
            listener.incoming().for_each(|connection| answer(connection.unwrap(), &state));
        });
        hub
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl State {
    pub(crate) fn commit(&self) -> String {
        format!("{:040x}", self.commit)
    }

    fn listing(&self) -> Value {
        let entry = |(path, bytes): (&String, &Vec<u8>)| {
            let id = BuildHasherDefault::<DefaultHasher>::new().hash_one(bytes);
            let is_large = path.ends_with(".gguf") || path.ends_with(".safetensors");
            let size = self.claimed_size.filter(|_| is_large).unwrap_or(bytes.len() as u64);
            let lfs = is_large.then(|| json!({ "size": size }));
            json!({ "type": "file", "path": path, "oid": format!("{id:040x}"), "size": size, "lfs": lfs })
        };
        self.files.iter().map(entry).collect()
    }
}

fn answer(mut connection: TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(&connection).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
    let [method, target, ..] = head[0].split([' ', '?']).collect::<Vec<_>>()[..] else { return };
    let path: Vec<&str> = target.trim_start_matches("/api/models").splitn(6, '/').collect();

    let mut state = state.lock().unwrap();
    let whole = |body: Value| (200, body.to_string().len(), body.to_string().into_bytes());
    let (status, length, body) = match path[2..] {
        ["gated", ..] if header("authorization: Bearer ") != Some(TOKEN) => (401, 0, Vec::new()),
        ["open" | "gated", "revision", _] => {
            whole(json!({ "id": "org/open", "sha": state.commit() }))
        }
        ["open" | "gated", "tree", _] => whole(state.listing()),
        ["open" | "gated", "resolve", _, name] if let Some(file) = state.files.get(name) => {
            let range = header("range: bytes=").filter(|_| !state.ignores_ranges);
            let range = range.and_then(|range| range.split_once('-'));
            let range = range.map(|(first, last)| [first, last].map(|at| at.parse().unwrap()));
            let [first, last]: [usize; 2] = range.unwrap_or([0, file.len() - 1]);
            let end = state.breaks_at.unwrap_or(usize::MAX).clamp(first, last + 1);
            let body = if method == "GET" { file[first..end].to_vec() } else { Vec::new() };
            state.sent += body.len();
            (if range.is_some() { 206 } else { 200 }, last + 1 - first, body)
        }
        _ => (404, 0, Vec::new()),
    };
    let head =
        format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n");
    // The client hangs up once it has what it wants.
    connection.write_all(&[head.into_bytes(), body].concat()).ok();
}
