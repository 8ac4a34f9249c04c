//! A busy hub, a failing one and a dropped connection are waited out, and nothing is fetched twice.

use std::fs;

use super::stand_in::Fault;
use super::user::{NO_RETRIES, User};
use super::{PULL, RUN, dead_hub, gguf_hub, safetensors_hub};

const FILE: &str = "m-Q4_K_M.gguf";
/// It is read before the download.
const HEADER_BYTES: usize = 64 << 10;

/// Pulls [`FILE`] through `faults`, and gives the log.
fn pull_through(faults: &[(&'static str, Fault)]) -> String {
    let (hub, user) = (gguf_hub(), User::new());
    hub.state().faults.extend(faults);
    let (_, log) = user.run_logged(PULL, &hub.url, &[]).unwrap();
    assert!(hub.state().faults.is_empty());
    let file = fs::read(user.snapshot(&hub).join(FILE)).unwrap();
    assert!(file == hub.files()[FILE]);
    assert_eq!(hub.take_sent(), HEADER_BYTES + file.len());
    log
}

/// Lets the header through, and then breaks the download off.
const BREAK_OFF: [(&str, Fault); 2] =
    [(FILE, Fault::Cut(HEADER_BYTES)), (FILE, Fault::Cut(100_000))];

#[test]
fn a_429_is_waited_out_for_as_long_as_the_hub_asks() {
    let limited = ("/revision/", Fault::Status(429, r#"ratelimit: "api";r=0;t=1"#));
    let in_download = (FILE, Fault::Status(429, "retry-after: 2"));
    let log = pull_through(&[limited, BREAK_OFF[0], BREAK_OFF[1], in_download]);
    for pause in ["1.0s", "2.0s"] {
        assert!(log.contains(&format!("429 Too Many Requests; trying again in {pause}")), "{log}");
    }
}

#[test]
fn a_5xx_is_waited_out_with_growing_pauses() {
    let [listing, first, second] = [("/tree/", 500), (FILE, 502), (FILE, 503)]
        .map(|(text, code)| (text, Fault::Status(code, "")));
    let log = pull_through(&[listing, BREAK_OFF[0], BREAK_OFF[1], first, second]);
    assert!(log.contains("502 Bad Gateway; trying again in 250.0ms"), "{log}");
    assert!(log.contains("503 Service Unavailable; trying again in 500.0ms"), "{log}");
}

#[test]
fn a_dropped_connection_is_resumed() {
    let log = pull_through(&[
        ("/revision/", Fault::HangUp),
        ("/tree/", Fault::Cut(10)),
        BREAK_OFF[0],
        BREAK_OFF[1],
        (FILE, Fault::HangUp),
        (FILE, Fault::Cut(50_000)),
    ]);
    assert!(log.contains("going on from byte 150000"), "{log}");
}

#[test]
fn a_broken_download_goes_on_from_where_it_stopped() {
    const BREAK: usize = 300_000;
    for ignores_ranges in [false, true] {
        let (hub, user, run) = (gguf_hub(), User::new(), format!("{RUN} org/open:Q4_K_M"));
        hub.state().ignores_ranges = ignores_ranges;
        hub.state().breaks_at = Some(BREAK);
        let error = user.run(&run, &hub.url, &[NO_RETRIES]).unwrap_err();
        assert!(error.contains("the same command goes on from here"), "{error}");

        hub.state().breaks_at = None;
        hub.take_sent();
        user.run(&run, &hub.url, &[]).unwrap();
        let file = fs::read(user.snapshot(&hub).join(FILE)).unwrap();
        assert!(file == hub.files()[FILE]);
        assert_eq!(hub.state().requests.last().unwrap().range, Some([BREAK, file.len() - 1]));
        assert!(ignores_ranges || hub.take_sent() == HEADER_BYTES + file.len() - BREAK);
    }
}

#[test]
fn a_pause_that_is_too_long_ends_the_command() {
    let (hub, user) = (safetensors_hub(), User::new());
    hub.state().faults.push_back(("/revision/", Fault::Status(429, "retry-after: 3600")));
    let error = user.run(PULL, &hub.url, &[]).unwrap_err();
    assert!(error.contains("a pause of 3600 s; LAGUNA_HUB_RETRY_SECONDS allows 600 s"), "{error}");
}

#[test]
fn only_a_whole_cached_copy_stands_in_for_a_busy_hub() {
    let (hub, user, run) = (safetensors_hub(), User::new(), format!("{RUN} org/open"));
    // This leaves the config in the cache, and no weights.
    user.run("inspect org/open", &hub.url, &[]).unwrap();
    for reaction in ["trying again", "using the cached copy"] {
        hub.state().faults.push_back(("/revision/", Fault::Status(429, "")));
        let (_, log) = user.run_logged(&run, &hub.url, &[]).unwrap();
        assert!(log.contains(&format!("429 Too Many Requests; {reaction}")), "{log}");
    }
    let error = user.run(PULL, &dead_hub(), &[NO_RETRIES]).unwrap_err();
    assert!(error.contains("cannot reach the hub"), "{error}");
}
