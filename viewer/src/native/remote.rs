//! The two requests that the viewer makes of a server.

use std::io::{BufRead, BufReader};
use std::thread;
use std::time::Duration;

use serde_json::Value;
use ureq::http::{Response, Uri};
use ureq::{Agent, Body, RequestBuilder};

use crate::feed::Status;
use crate::prompter::{Asked, Inbox};

/// An idle server sends something every ten seconds, so this much silence means that it is gone.
const LONGEST_SILENCE: Duration = Duration::from_secs(25);

#[derive(Clone)]
pub(crate) struct Remote {
    /// Without a trailing slash.
    base: String,
    api_key: Option<String>,
    agent: Agent,
}

/// Why there is no stream to read.
pub(crate) struct Refusal {
    pub(crate) reason: String,
    /// Whether the server is there, and asks to be tried again.
    pub(crate) is_temporary: bool,
}

impl Remote {
    /// Takes the server's root, or the address of its trace or of its API.
    pub(crate) fn new(url: &str, api_key: Option<String>) -> Result<Self, String> {
        let uri: Uri = url.parse().map_err(|error| format!("{url} is not a URL: {error}"))?;
        let (Some("http"), Some(host)) = (uri.scheme_str(), uri.authority()) else {
            return Err(format!("{url}: the viewer speaks only http://; use an SSH tunnel"));
        };
        let path = uri.path().trim_end_matches('/');
        let base =
            format!("http://{host}{}", path.trim_end_matches("/trace").trim_end_matches("/v1"));
        // The trace holds users' text, which should pass through no proxy.
        let config = Agent::config_builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_connect(Some(Duration::from_secs(5)))
            .timeout_per_read(Some(LONGEST_SILENCE));
        Ok(Self { base, api_key, agent: config.build().into() })
    }

    pub(crate) fn trace(&self) -> Result<impl BufRead + use<>, Refusal> {
        stream(self.authorised(self.agent.get(format!("{}/trace", self.base))).call())
    }

    pub(crate) fn chat(&self, body: &Value) -> Result<impl BufRead + use<>, Refusal> {
        let request = self.agent.post(format!("{}/v1/chat/completions", self.base));
        stream(self.authorised(request).content_type("application/json").send(body.to_string()))
    }

    fn authorised<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.api_key {
            Some(key) => request.header("authorization", format!("Bearer {key}")),
            None => request,
        }
    }
}

fn stream(response: Result<Response<Body>, ureq::Error>) -> Result<impl BufRead, Refusal> {
    let mut response = response
        .map_err(|error| Refusal { reason: error.into_io().to_string(), is_temporary: false })?;
    let status = response.status().as_u16();
    let reason = match status {
        200 => return Ok(BufReader::new(response.into_body().into_reader())),
        401 => Some("the API key is wrong or missing; see --api-key".to_owned()),
        _ => error_message(&response.body_mut().read_to_string().unwrap_or_default()),
    };
    let reason = reason.unwrap_or_else(|| format!("HTTP status {status}"));
    Err(Refusal { reason, is_temporary: status == 503 })
}

impl Inbox {
    /// Has a server answer all the prompts.
    pub(super) fn forward_to(self, remote: &Remote) {
        while let Some(asked) = self.next() {
            self.settle(self.forward(&asked, remote).err());
        }
    }

    /// Hanging up is what cancels the request.
    fn forward(&self, asked: &Asked, remote: &Remote) -> Result<(), String> {
        // Steps that run before the trace is connected would never be seen.
        while self.is_wanted(asked) && self.feed.lock().status != Status::Live {
            thread::sleep(Duration::from_millis(20));
        }
        if !self.is_wanted(asked) {
            return Ok(());
        }
        let max_drafts = self.feed.lock().recording.as_ref().and_then(|it| it.max_drafts());
        let reply = remote.chat(&asked.prompt.body(max_drafts)).map_err(|it| it.reason)?;
        for line in reply.lines().take_while(|_| self.is_wanted(asked)) {
            let line = line.map_err(|error| error.to_string())?;
            if let Some(message) = line.strip_prefix("data: ").and_then(error_message) {
                return Err(message);
            }
        }
        Ok(())
    }
}

/// The message of an error in OpenAI's form.
fn error_message(json: &str) -> Option<String> {
    Some(json.parse::<Value>().ok()?["error"]["message"].as_str()?.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_of_a_servers_addresses_names_it() {
        let base = |url: &str| Remote::new(url, None).map(|remote| remote.base);
        for path in ["", "/", "/trace", "/v1/"] {
            assert_eq!(base(&format!("http://rig:8000{path}")).unwrap(), "http://rig:8000");
        }
        assert_eq!(base("http://trace").unwrap(), "http://trace");
        assert_eq!(base("http://rig/laguna/v1").unwrap(), "http://rig/laguna");
        assert!(base("https://rig").unwrap_err().contains("only http://"));
    }
}
