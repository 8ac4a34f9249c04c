//! A hub on this machine, with the same files under `org/open`, `org/gated` and `org/private`.

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use ring::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};

pub(super) const TOKEN: &str = "letmein";
const FILES_PER_PAGE: usize = 4;

pub(super) type Files = BTreeMap<String, Vec<u8>>;

/// What happens to one request in place of its answer.
#[derive(Clone, Copy)]
pub(super) enum Fault {
    /// With a line for the head, or none.
    Status(u16, &'static str),
    HangUp,
    /// The answer breaks off after this many bytes.
    Cut(usize),
}

pub(super) struct Request {
    pub target: String,
    pub token: Option<String>,
    /// The first and the last byte.
    pub range: Option<[usize; 2]>,
}

#[derive(Default)]
pub(super) struct State {
    /// `main` is the last.
    commits: Vec<Files>,
    /// Branches and tags, as they stand in a URL.
    pub refs: BTreeMap<&'static str, usize>,
    pub requests: Vec<Request>,
    /// Bytes of files that have been sent.
    pub sent: usize,
    /// Each befalls the next request whose target has its text, in turn.
    pub faults: VecDeque<(&'static str, Fault)>,
    /// Sent in place of the files that the listing describes.
    pub impostors: Files,
    /// Answers break off before this byte of a file.
    pub breaks_at: Option<usize>,
    pub ignores_ranges: bool,
    /// The size that the listing gives for weights, in place of the true one.
    pub claimed_size: Option<u64>,
    pub hides_checksums: bool,
    /// The URL of a server that has the weights, and the later pages of listings.
    pub refers_to: Option<String>,
}

pub(super) struct Hub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

struct Answer {
    status: u16,
    headers: Vec<String>,
    body: Vec<u8>,
    /// More than the body's, if that breaks off.
    length: usize,
}

impl Hub {
    pub(super) fn start(files: Files) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = State { commits: vec![files], ..State::default() };
        let url = format!("http://{}", listener.local_addr().unwrap());
        let hub = Self { url, state: Arc::new(Mutex::new(state)) };
        let state = hub.state.clone();
        thread::spawn(move || {
            listener.incoming().for_each(|connection| serve(connection.unwrap(), &state));
        });
        hub
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Those of `main`.
    pub(super) fn files(&self) -> Files {
        self.state().commits.last().unwrap().clone()
    }

    pub(super) fn main_commit(&self) -> String {
        commit(self.state().commits.len() - 1)
    }

    /// Makes a new commit on `main`.
    pub(super) fn upload(&self, changed: impl IntoIterator<Item = (String, Vec<u8>)>) {
        let mut files = self.files();
        files.extend(changed);
        self.state().commits.push(files);
    }

    /// The bytes of files that have been sent since the last call.
    pub(super) fn take_sent(&self) -> usize {
        std::mem::take(&mut self.state().sent)
    }
}

pub(super) fn commit(index: usize) -> String {
    hex(&SHA1_FOR_LEGACY_USE_ONLY, &index.to_le_bytes())
}

pub(super) fn sha256(bytes: &[u8]) -> String {
    hex(&SHA256, bytes)
}

/// For weights, that of the pointer which git holds.
pub(super) fn git_id(name: &str, bytes: &[u8]) -> String {
    let in_git = if is_large(name) { sha256(bytes).into_bytes() } else { bytes.to_vec() };
    hex(
        &SHA1_FOR_LEGACY_USE_ONLY,
        &[format!("blob {}\0", in_git.len()).into_bytes(), in_git].concat(),
    )
}

fn hex(algorithm: &'static Algorithm, bytes: &[u8]) -> String {
    digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn is_large(name: &str) -> bool {
    name.ends_with(".gguf") || name.ends_with(".safetensors")
}

impl Answer {
    fn new(status: u16, header: &str, body: Vec<u8>) -> Self {
        Self { status, headers: header.lines().map(Into::into).collect(), length: body.len(), body }
    }

    fn empty(status: u16, header: &str) -> Self {
        Self::new(status, header, Vec::new())
    }

    fn json(header: &str, body: &Value) -> Self {
        Self::new(200, header, body.to_string().into_bytes())
    }
}

impl State {
    fn find(&self, revision: &str) -> Option<usize> {
        let main = (revision == "main").then_some(self.commits.len() - 1);
        let by_hash = (0..self.commits.len()).find(|&index| commit(index).starts_with(revision));
        main.or(self.refs.get(revision).copied()).or(by_hash)
    }

    fn answer(&self, request: &Request) -> Answer {
        let (path, query) = request.target.split_once('?').unwrap_or((&request.target, ""));
        let parts: Vec<&str> = path.trim_start_matches("/api/models").splitn(6, '/').collect();
        let [_, "org", model, action, revision, ref name @ ..] = parts[..] else {
            return Answer::empty(404, "");
        };
        let has_access = model == "open" || request.token.as_deref() == Some(TOKEN);
        match (model, action, self.find(revision)) {
            // As on the real hub, where a model has been renamed.
            ("moved", ..) => Answer::empty(
                307,
                &format!("location: {}", request.target.replace("moved", "private")),
            ),
            ("absent", ..) => Answer::empty(404, "x-error-code: RepoNotFound"),
            ("private", ..) if !has_access => Answer::empty(401, ""),
            ("gated", "resolve", _) if !has_access => Answer::empty(
                if request.token.is_some() { 403 } else { 401 },
                "x-error-code: GatedRepo",
            ),
            (_, _, None) => Answer::empty(404, "x-error-code: RevisionNotFound"),
            (_, "revision", Some(index)) => Answer::json("", &json!({ "sha": commit(index) })),
            (_, "tree", Some(index)) => {
                let page = query.strip_prefix("page=").map_or(0, |page| page.parse().unwrap());
                self.listing(&self.commits[index], path, page, has_access)
            }
            (_, _, Some(index)) => self.file(&self.commits[index], name[0], request),
        }
    }

    fn listing(&self, files: &Files, path: &str, page: usize, has_access: bool) -> Answer {
        let entry = |(name, bytes): (&String, &Vec<u8>)| {
            let size = self.claimed_size.filter(|_| is_large(name)).unwrap_or(bytes.len() as u64);
            let oid =
                if has_access && !self.hides_checksums { sha256(bytes) } else { "*".repeat(64) };
            let lfs = is_large(name).then(|| json!({ "oid": oid, "size": size }));
            json!({ "type": "file", "path": name, "oid": git_id(name, bytes), "size": size, "lfs": lfs })
        };
        let server = self.refers_to.as_deref().unwrap_or_default();
        let next =
            format!("link: <{}{}?page={}>; rel=\"next\"", server, self.public(path), page + 1);
        let is_last = files.len() <= (page + 1) * FILES_PER_PAGE;
        let entries = files.iter().skip(page * FILES_PER_PAGE).take(FILES_PER_PAGE).map(entry);
        Answer::json(if is_last { "" } else { &next }, &entries.collect())
    }

    /// The other server asks for no token, as a CDN with signed links does not.
    fn public(&self, path: &str) -> String {
        if self.refers_to.is_some() { path.replace("private", "open") } else { path.to_owned() }
    }

    fn file(&self, files: &Files, name: &str, request: &Request) -> Answer {
        if let Some(server) = self.refers_to.as_ref().filter(|_| is_large(name)) {
            return Answer::empty(
                302,
                &format!("location: {server}{}", self.public(&request.target)),
            );
        }
        let name = name.replace("%20", " ").replace("%23", "#");
        let Some(file) = self.impostors.get(&name).or(files.get(&name)) else {
            return Answer::empty(404, "x-error-code: EntryNotFound");
        };
        let (first, mut answer) = match request.range.filter(|_| !self.ignores_ranges) {
            Some([first, last]) => {
                let last = last.min(file.len() - 1);
                let header = format!("content-range: bytes {first}-{last}/{}", file.len());
                (first, Answer::new(206, &header, file[first..=last].to_vec()))
            }
            None => (0, Answer::new(200, "", file.clone())),
        };
        answer.body.truncate(self.breaks_at.unwrap_or(usize::MAX).saturating_sub(first));
        answer
    }
}

fn serve(mut connection: TcpStream, state: &Mutex<State>) {
    let lines = BufReader::new(&connection).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
    assert_eq!(header("accept-encoding: "), Some("identity"));
    let range = header("range: bytes=").and_then(|range| range.split_once('-'));
    let request = Request {
        target: head[0].split(' ').nth(1).unwrap().to_owned(),
        token: header("authorization: ").map(|value| value.trim_start_matches("Bearer ").into()),
        range: range.map(|(first, last)| [first, last].map(|at| at.parse().unwrap())),
    };

    let mut state = state.lock().unwrap();
    let fault = state.faults.pop_front_if(|(text, _)| request.target.contains(*text));
    let (mut answer, is_file) = (state.answer(&request), request.target.contains("/resolve/"));
    state.requests.push(request);
    match fault {
        Some((_, Fault::HangUp)) => return,
        Some((_, Fault::Status(status, header))) => answer = Answer::empty(status, header),
        Some((_, Fault::Cut(bytes))) => answer.body.truncate(bytes),
        None => {}
    }
    state.sent += if is_file { answer.body.len() } else { 0 };
    drop(state);

    let Answer { status, headers, body, length } = answer;
    let headers: String = headers.iter().map(|line| format!("{line}\r\n")).collect();
    let head = format!(
        "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n"
    );
    // The client hangs up once it has what it wants.
    connection.write_all(&[head.into_bytes(), body].concat()).ok();
}
