//! Why a request failed, in words for the user, and whether another try may help.

use std::fmt::Display;
use std::io::ErrorKind;
use std::time::{Duration, SystemTime};

use ureq::http::Response;
use ureq::{Body, Error};

use super::http::{Http, header};
use super::{DEFAULT_BRANCH, retry};

pub(super) struct Failure {
    pub message: String,
    pub is_temporary: bool,
    /// The pause that the server asked for.
    pub pause: Option<Duration>,
}

/// What a request is for.
#[derive(Clone, Copy)]
pub(super) enum Subject<'a> {
    Revision(&'a str),
    Listing,
    File(&'a str),
}

/// Words the failures of one request.
#[derive(Clone, Copy)]
pub(super) struct Wording<'a> {
    /// `ORG/REPO`.
    pub id: &'a str,
    pub subject: Subject<'a>,
}

impl Wording<'_> {
    fn what(self) -> String {
        match self.subject {
            Subject::File(name) => format!("{name} of {}", self.id),
            Subject::Revision(_) | Subject::Listing => format!("the files of {}", self.id),
        }
    }

    pub(super) fn lasting(self, problem: impl Display) -> Failure {
        let message = format!("cannot download {}: {problem}", self.what());
        Failure { message, is_temporary: false, pause: None }
    }

    pub(super) fn broke_off(self, cause: impl Display) -> Failure {
        Failure { is_temporary: true, ..self.lasting(format!("the answer broke off: {cause}")) }
    }

    pub(super) fn unanswered(self, error: Error) -> Failure {
        let is_temporary = match &error {
            // That is how a refused certificate arrives.
            Error::Io(error) => error.kind() != ErrorKind::InvalidData,
            Error::Timeout(_) | Error::HostNotFound | Error::ConnectionFailed => true,
            Error::Protocol(_) | Error::ConnectProxyFailed(_) => true,
            _ => false,
        };
        let message = format!("cannot reach the hub for {}: {}", self.what(), error.into_io());
        Failure { message, is_temporary, pause: None }
    }

    /// For an answer whose status is not a success.
    pub(super) fn refused(self, response: &Response<Body>, http: &Http) -> Failure {
        let status = response.status();
        let is_temporary = matches!(status.as_u16(), 408 | 429) || status.is_server_error();
        // A CDN's refusal says nothing of the model or the token.
        let advice = http.is_from_hub(response).then(|| self.advice(response, http.has_token()));
        let plain = self.lasting(format!("the server answers {status}{}", detail(response)));
        Failure {
            message: advice.flatten().unwrap_or(plain.message),
            is_temporary,
            pause: retry::asked_pause(response.headers(), SystemTime::now()),
        }
    }

    fn advice(self, response: &Response<Body>, has_token: bool) -> Option<String> {
        let id = self.id;
        let token = if has_token {
            "the token that was sent does not give access, so set HF_TOKEN to one that does"
        } else {
            "set HF_TOKEN to a token of your account"
        };
        let code = header(response, "x-error-code").unwrap_or_default();
        Some(match (response.status().as_u16(), code, self.subject) {
            (_, "GatedRepo", _) => {
                format!("{id} is gated: accept its terms on its page on the hub; {token}")
            }
            // The hub answers alike for a private model and for one that does not exist.
            (401, _, Subject::Revision(_)) => format!(
                "{id} is not a folder, and the hub has no public model of that name; if it is \
                 private or gated, {token}"
            ),
            (401 | 403, ..) => format!(
                "the hub refuses access to {id}{}; if it is gated, accept its terms on its page; \
                 {token}",
                detail(response)
            ),
            (404, "RevisionNotFound", Subject::Revision(revision)) => {
                format!("{id} has no branch, tag or commit `{revision}`")
            }
            (404, "RepoNotFound", _) | (404, _, Subject::Revision(DEFAULT_BRANCH)) => {
                format!("{id} is not a folder, and the hub has no such model")
            }
            (404, _, Subject::Revision(revision)) => {
                format!("the hub has no model {id} with a branch, tag or commit `{revision}`")
            }
            _ => return None,
        })
    }
}

/// The hub's own explanation, in brackets.
fn detail(response: &Response<Body>) -> String {
    header(response, "x-error-message").map(|text| format!(" ({text})")).unwrap_or_default()
}
