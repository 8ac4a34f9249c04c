//! The variables of Hugging Face's Python library, read as it reads them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io};

use fancy_regex::{Captures, Regex};

use crate::LoadError;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
/// Twice the five minutes over which the hub counts requests.
const DEFAULT_RETRY_TIME: Duration = Duration::from_secs(600);
pub(super) const RETRY_VARIABLE: &str = "LAGUNA_HUB_RETRY_SECONDS";

pub(super) struct Environment {
    /// Without a trailing slash.
    pub endpoint: String,
    pub cache_folder: PathBuf,
    pub offline_variable: Option<&'static str>,
    pub allows_symlinks: bool,
    /// How long a hub that is busy or down is tried again.
    pub retry_time: Duration,
    token_file: PathBuf,
}

impl Environment {
    pub(super) fn read() -> Result<Self, LoadError> {
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| expand("~/.cache".into()));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let cache_folder = path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE"));
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        let offline = ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"];
        let offline = offline.into_iter().find(|name| text(name).is_some());
        let retry_time = text(RETRY_VARIABLE).map(|seconds| {
            let problem = format!("{RETRY_VARIABLE} must be a whole number, not `{seconds}`");
            seconds.parse().map(Duration::from_secs).map_err(|_| LoadError(problem))
        });
        Ok(Self {
            endpoint: endpoint.trim().trim_end_matches('/').to_owned(),
            cache_folder: cache_folder.unwrap_or_else(|| home.join("hub")),
            offline_variable: offline.filter(|name| is_on(name)),
            allows_symlinks: !is_on("HF_HUB_DISABLE_SYMLINKS"),
            retry_time: retry_time.transpose()?.unwrap_or(DEFAULT_RETRY_TIME),
            token_file: path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token")),
        })
    }

    /// From a variable, or else as `hf auth login` saved it.
    pub(super) fn token(&self) -> Option<String> {
        if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
            return None;
        }
        let clean = |token: String| {
            Some(token.replace(['\r', '\n'], "").trim().to_owned())
                .filter(|token| !token.is_empty())
        };
        let given = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN"));
        given.and_then(clean).or_else(|| saved_token(&self.token_file).and_then(clean))
    }
}

fn saved_token(file: &Path) -> Option<String> {
    let warn = |error: &io::Error| {
        if error.kind() != io::ErrorKind::NotFound {
            tracing::warn!("going on without the token in {}: {error}", file.display());
        }
    };
    fs::read_to_string(file).inspect_err(warn).ok()
}

/// An empty variable counts as not set.
fn text(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    text(name).is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"))
}

fn path(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(expand)
}

/// Replaces a leading `~`, and `$NAME` or `${NAME}` where that is set: service files and `.env`
/// files leave them in.
fn expand(path: OsString) -> PathBuf {
    let pattern =
        if cfg!(windows) { r"\$(\w+)|\$\{([^}]+)\}|%(\w+)%" } else { r"\$(\w+)|\$\{([^}]+)\}" };
    let variables = Regex::new(pattern).expect("the pattern is valid");
    let value = |found: &Captures| {
        let name = found.iter().skip(1).flatten().next().expect("each form has a group");
        env::var(name.as_str()).unwrap_or_else(|_| found[0].to_owned())
    };
    let replaced = path.to_str().and_then(|text| variables.try_replacen(text, 0, value).ok());
    let path = replaced.map_or_else(|| PathBuf::from(&path), |text| PathBuf::from(&*text));
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}
