//! The three things that are asked of the hub: a revision's commit, its files, and their bytes.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Read};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::Body;
use ureq::http::{Response, StatusCode};

use super::checksum::{Checksum, is_hex};
use super::environment::{Environment, RETRY_VARIABLE};
use super::failure::{Failure, Subject, Wording};
use super::http::{Http, header, next_page};
use super::retry::{Backoff, Patience};
use crate::LoadError;
use crate::paths::is_inside;

/// The hub's CDN refuses to send more than 50 GB in one answer.
const MAX_ANSWER_BYTES: u64 = 1 << 30;
/// A page of a listing, with its thousand files, has under 1 MiB.
const MAX_JSON_BYTES: u64 = 64 << 20;
const PIECE_BYTES: usize = 256 << 10;
/// A hub that has never answered more likely means a machine with no network than an outage.
const FIRST_CONTACT_TIME: Duration = Duration::from_secs(10);
/// What must be escaped in one part of a URL's path.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub(super) type Listing = BTreeMap<String, ListedFile>;

pub(super) struct ListedFile {
    pub size: u64,
    /// The hub hides it from those who may not read a gated model.
    pub checksum: Option<Checksum>,
    /// Of the file itself if it is small, and else of the pointer to it.
    pub git_id: Option<Checksum>,
}

#[derive(Deserialize)]
struct RevisionInfo {
    sha: Option<String>,
}

#[derive(Deserialize)]
struct TreeEntry {
    r#type: String,
    path: String,
    size: Option<u64>,
    oid: Option<String>,
    lfs: Option<LargeFileInfo>,
}

#[derive(Deserialize)]
struct LargeFileInfo {
    oid: Option<String>,
}

pub(super) struct Client {
    id: String,
    endpoint: String,
    http: Http,
    retry_time: Duration,
    has_answered: AtomicBool,
}

impl Client {
    pub(super) fn new(environment: &Environment, id: &str) -> Result<Self, LoadError> {
        Ok(Self {
            id: id.to_owned(),
            endpoint: environment.endpoint.clone(),
            http: Http::new(environment)?,
            retry_time: environment.retry_time,
            has_answered: AtomicBool::new(false),
        })
    }

    pub(super) fn id(&self) -> &str {
        &self.id
    }

    pub(super) fn commit(&self, revision: &str, patience: Patience) -> Result<String, LoadError> {
        let Self { endpoint, id, .. } = self;
        let url = format!("{endpoint}/api/models/{id}/revision/{}", escape(revision));
        let (info, _) = self.json::<RevisionInfo>(&url, Subject::Revision(revision), patience)?;
        let commit = info.sha.filter(|commit| is_hex(commit));
        let commit =
            commit.ok_or_else(|| LoadError(format!("the hub names no commit for {id}")))?;
        if revision.len() == commit.len() && is_hex(revision) && revision != commit {
            return Err(LoadError(format!("the hub gives commit {commit} of {id} for {revision}")));
        }
        Ok(commit)
    }

    /// Names become paths in the cache, so those that would leave it are dropped.
    pub(super) fn list(&self, commit: &str, patience: Patience) -> Result<Listing, LoadError> {
        let Self { endpoint, id, .. } = self;
        let mut next = Some(format!("{endpoint}/api/models/{id}/tree/{commit}?recursive=true"));
        let (mut files, mut seen) = (Listing::new(), HashSet::new());
        while let Some(url) = next {
            let entries: Vec<TreeEntry>;
            (entries, next) = self.json(&url, Subject::Listing, patience)?;
            if !seen.insert(url) {
                return Err(LoadError(format!("the hub's list of the files of {id} never ends")));
            }
            files.extend(entries.into_iter().filter_map(TreeEntry::into_file));
        }
        Ok(files)
    }

    /// Gives `sink` a range of a file of `size` bytes in order, and asks again for the rest when an
    /// answer breaks off.
    pub(super) fn read(
        &self,
        commit: &str,
        (name, size): (&str, u64),
        mut range: Range<u64>,
        mut sink: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> Result<(), LoadError> {
        let path: Vec<String> = name.split('/').map(escape).collect();
        let url = format!("{}/{}/resolve/{commit}/{}", self.endpoint, self.id, path.join("/"));
        let wording = Wording { id: &self.id, subject: Subject::File(name) };
        let mut backoff = Backoff::default();
        while !range.is_empty() {
            let first = range.start;
            let asked = first..range.end.min(first.saturating_add(MAX_ANSWER_BYTES));
            let answer = self.get(&url, Some(&asked), wording, Patience::Full);
            let outcome =
                answer.and_then(|answer| receive(answer, size, &mut range, &mut sink, wording));
            let has_advanced = range.start > first;
            if has_advanced {
                backoff = Backoff::default();
            }
            match outcome {
                Ok(()) => {}
                Err(failure) if failure.is_temporary && has_advanced => {
                    tracing::info!("{}; going on from byte {}", failure.message, range.start);
                }
                Err(failure) => self.wait_out(failure, &mut backoff, Patience::Full)?,
            }
        }
        Ok(())
    }

    /// A page, and the URL of the next.
    fn json<T: DeserializeOwned>(
        &self,
        url: &str,
        subject: Subject,
        patience: Patience,
    ) -> Result<(T, Option<String>), LoadError> {
        let wording = Wording { id: &self.id, subject };
        let page = || {
            let answer = self.get(url, None, wording, patience)?;
            let (next, mut bytes) = (next_page(&answer), Vec::new());
            let mut body = answer.into_body().into_reader().take(MAX_JSON_BYTES);
            body.read_to_end(&mut bytes).map_err(|error| wording.broke_off(error))?;
            let value = serde_json::from_slice(&bytes).map_err(|error| {
                wording.lasting(format!("the answer is not that of a Hugging Face hub: {error}"))
            })?;
            Ok((value, next))
        };
        let mut backoff = Backoff::default();
        loop {
            match page() {
                Ok(page) => return Ok(page),
                Err(failure) => self.wait_out(failure, &mut backoff, patience)?,
            }
        }
    }

    fn get(
        &self,
        url: &str,
        range: Option<&Range<u64>>,
        wording: Wording,
        patience: Patience,
    ) -> Result<Response<Body>, Failure> {
        let answer =
            self.http.get(url, range, patience).map_err(|error| wording.unanswered(error))?;
        self.has_answered.store(true, Ordering::Relaxed);
        if answer.status().is_success() {
            Ok(answer)
        } else {
            Err(wording.refused(&answer, &self.http))
        }
    }

    /// Returns when it is time for another try, or gives the failure back if there is to be none.
    fn wait_out(
        &self,
        failure: Failure,
        backoff: &mut Backoff,
        patience: Patience,
    ) -> Result<(), LoadError> {
        let Failure { message, is_temporary, pause } = failure;
        if !is_temporary || patience == Patience::Brief {
            return Err(LoadError(message));
        }
        let has_answered = self.has_answered.load(Ordering::Relaxed);
        let limit =
            if has_answered { self.retry_time } else { self.retry_time.min(FIRST_CONTACT_TIME) };
        if backoff.wait(&message, pause, limit) {
            return Ok(());
        }
        if !has_answered {
            return Err(LoadError(message));
        }
        let asked = pause.map(|pause| format!(", and asks for a pause of {} s", pause.as_secs()));
        Err(LoadError(format!(
            "{message}{}; {RETRY_VARIABLE} allows {} s of waiting; the same command goes on \
             from here",
            asked.unwrap_or_default(),
            limit.as_secs(),
        )))
    }
}

impl TreeEntry {
    fn into_file(self) -> Option<(String, ListedFile)> {
        let size = self.size.filter(|_| self.r#type == "file" && is_inside(&self.path))?;
        let parse = |oid: Option<String>| Checksum::parse(&oid?);
        let git_id = parse(self.oid);
        let checksum = self.lfs.map_or_else(|| git_id.clone(), |large| parse(large.oid));
        Some((self.path, ListedFile { size, checksum, git_id }))
    }
}

/// Gives `sink` what an answer holds of `wanted`, whose start moves past it.
fn receive(
    answer: Response<Body>,
    size: u64,
    wanted: &mut Range<u64>,
    mut sink: impl FnMut(&[u8]) -> io::Result<()>,
    wording: Wording,
) -> Result<(), Failure> {
    let held = held_range(&answer, size).map_err(|problem| wording.lasting(problem))?;
    if !held.contains(&wanted.start) {
        return Err(wording.lasting("the server sends another part than was asked for"));
    }
    let (mut body, end) = (answer.into_body().into_reader(), held.end.min(wanted.end));
    let skipped = io::copy(&mut body.by_ref().take(wanted.start - held.start), &mut io::sink());
    skipped.map_err(|error| wording.broke_off(error))?;
    let mut piece = vec![0; PIECE_BYTES];
    while wanted.start < end {
        let count = body.by_ref().take(end - wanted.start).read(&mut piece);
        let count = count.map_err(|error| wording.broke_off(error))?;
        if count == 0 {
            return Err(wording.broke_off("the file ends early"));
        }
        sink(&piece[..count]).map_err(|error| wording.lasting(error))?;
        wanted.start += count as u64;
    }
    Ok(())
}

/// Which bytes of a file of `size` bytes an answer holds. Some mirrors always send all of them.
fn held_range(answer: &Response<Body>, size: u64) -> Result<Range<u64>, String> {
    if let Some(encoding) = header(answer, "content-encoding").filter(|&name| name != "identity") {
        return Err(format!("the server sends it as {encoding}, though asked not to"));
    }
    let (range, total) = if answer.status() == StatusCode::PARTIAL_CONTENT {
        let range = header(answer, "content-range").and_then(parse_content_range);
        range.ok_or("the server sends a part of it without saying which")?
    } else {
        (0..size, answer.body().content_length())
    };
    match total {
        Some(total) if total != size => {
            Err(format!("the server's file has {total} bytes, but the hub lists {size}"))
        }
        _ => Ok(range),
    }
}

/// `bytes FIRST-LAST/TOTAL`, where the total may be `*`.
fn parse_content_range(text: &str) -> Option<(Range<u64>, Option<u64>)> {
    let (range, total) = text.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    Some((first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?, total.parse().ok()))
}

fn escape(part: &str) -> String {
    utf8_percent_encode(part, RESERVED).to_string()
}
