//! Tokens, and the variables that say where the hub and the cache are.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::thread;

use super::stand_in::{Hub, TOKEN};
use super::user::{NO_RETRIES, OFFLINE, User, Variables};
use super::{PULL, RUN, SHARDS, dead_hub, gguf_hub, safetensors_hub};

#[test]
fn a_token_follows_neither_a_redirect_nor_a_next_page_to_another_server() {
    // Another port of the same address, and another name for it.
    for host in ["127.0.0.1", "localhost"] {
        let (hub, other, user) = (safetensors_hub(), safetensors_hub(), User::new());
        hub.state().refers_to = Some(other.url.replace("127.0.0.1", host));
        // The hub first redirects to a private model of its own, which needs the token.
        user.run("pull org/moved", &hub.url, &[("HF_TOKEN", TOKEN)]).unwrap();

        assert!(hub.state().requests.iter().all(|request| request.token.as_deref() == Some(TOKEN)));
        let state = other.state();
        for text in ["?page=1", SHARDS[0], SHARDS[1]] {
            assert!(state.requests.iter().any(|request| request.target.contains(text)), "{text}");
        }
        assert!(state.requests.iter().all(|request| request.token.is_none()));
    }
}

#[test]
fn a_model_that_cannot_be_had_is_explained() {
    let (hub, ggufs, user) = (safetensors_hub(), gguf_hub(), User::new());
    let (gated, stranger) =
        ("is gated: accept its terms on its page on the hub", ("HF_TOKEN", "other"));
    let cases: [(_, _, Variables, _); 9] = [
        ("org/absent", &hub.url, &[], "the hub has no such model"),
        ("org/private", &hub.url, &[], "if it is private or gated, set HF_TOKEN"),
        ("org/private", &hub.url, &[stranger], "the token that was sent does not give access"),
        ("org/gated", &hub.url, &[], &format!("{gated}; set HF_TOKEN")),
        ("org/gated", &ggufs.url, &[], &format!("{gated}; set HF_TOKEN")),
        ("org/gated", &hub.url, &[stranger], &format!("{gated}; the token that was sent")),
        ("org/open", &hub.url, &[OFFLINE], "not in the cache, and HF_HUB_OFFLINE is set"),
        ("org/open", &hub.url, &[("TRANSFORMERS_OFFLINE", "Yes")], "TRANSFORMERS_OFFLINE is set"),
        ("org/open", &dead_hub(), &[NO_RETRIES], "cannot reach the hub"),
    ];
    for (id, hub, variables, cause) in cases {
        let error = user.run(&format!("{RUN} {id}"), hub, variables).unwrap_err();
        assert!(error.contains(id) && error.contains(cause), "{error}");
    }
    let answer = user.run(&format!("{RUN} org/gated"), &hub.url, &[("HF_TOKEN", TOKEN)]).unwrap();
    // Without the token the hub hides the checksums, and the cached copy still runs.
    assert_eq!(user.run(&format!("{RUN} org/gated"), &hub.url, &[]).unwrap(), answer);
}

#[test]
fn a_bad_variable_is_named() {
    let (hub, user) = (Hub::start([].into()), User::new());
    for variable in
        [("HF_ENDPOINT", "127.0.0.1"), ("HF_TOKEN", "sécret"), ("LAGUNA_HUB_RETRY_SECONDS", "1m")]
    {
        let error = user.run(PULL, &hub.url, &[variable]).unwrap_err();
        assert!(error.contains(variable.0) && !error.contains("sécret"), "{error}");
    }
}

#[test]
fn the_token_is_found_as_python_finds_it() {
    let (hub, user) = (Hub::start([].into()), User::new());
    for (folder, token) in [(".cache/huggingface", "saved\r\n"), ("other", "elsewhere")] {
        fs::create_dir_all(user.home().join(folder)).unwrap();
        fs::write(user.home().join(folder).join("token"), token).unwrap();
    }
    let cases: [(Variables, _); 9] = [
        (&[], Some("saved")),
        (&[("HF_TOKEN", " given\n"), ("HUGGING_FACE_HUB_TOKEN", "older")], Some("given")),
        (&[("HF_TOKEN", ""), ("HUGGING_FACE_HUB_TOKEN", "older")], Some("older")),
        (&[("HF_TOKEN", "\n")], Some("saved")),
        (&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0")], Some("saved")),
        (&[("HF_HUB_DISABLE_IMPLICIT_TOKEN", "true"), ("HF_TOKEN", "given")], None),
        (&[("HF_HOME", "~/other")], Some("elsewhere")),
        (&[("HF_TOKEN_PATH", "$HOME/other/token")], Some("elsewhere")),
        (&[("HF_HUB_CACHE", "~/other")], Some("saved")),
    ];
    for (variables, token) in cases {
        user.run("pull org/absent", &hub.url, variables).unwrap_err();
        let request = hub.state().requests.pop().unwrap();
        assert_eq!(request.token.as_deref(), token, "{variables:?}");
    }
}

#[test]
fn the_cache_is_found_as_python_finds_it() {
    let (hub, user) = (safetensors_hub(), User::new());
    let cases: [(Variables, _); 6] = [
        (&[("HF_HUB_OFFLINE", "0")], ".cache/huggingface/hub"),
        (&[("XDG_CACHE_HOME", "~/a")], "a/huggingface/hub"),
        (&[("XDG_CACHE_HOME", "~/a"), ("HF_HOME", "$HOME/b")], "b/hub"),
        (&[("HF_HOME", "~/b"), ("HUGGINGFACE_HUB_CACHE", "${HOME}/c")], "c"),
        (&[("HUGGINGFACE_HUB_CACHE", "~/c"), ("HF_HUB_CACHE", "~/$DISK/d"), ("DISK", "e")], "e/d"),
        (&[("HF_HUB_CACHE", "~/$HF_NOT_SET")], "$HF_NOT_SET"),
    ];
    for (variables, folder) in cases {
        let printed = user.run(PULL, &hub.url, variables).unwrap();
        let expected = user.home().join(folder).join("models--org--open");
        assert!(std::path::Path::new(printed.trim()).starts_with(expected), "{printed}");
    }
}

#[test]
fn a_proxy_is_taken_from_the_environment() {
    let (hub, user) = (safetensors_hub(), User::new());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let proxy = thread::spawn(move || {
        BufReader::new(listener.accept().unwrap().0).lines().next().unwrap().unwrap()
    });
    user.run(PULL, &hub.url, &[("HTTP_PROXY", &url), NO_RETRIES]).unwrap_err();
    assert!(hub.state().requests.is_empty());
    let asked = proxy.join().unwrap();
    assert!(asked.contains(hub.url.trim_start_matches("http://")), "{asked}");
    user.run(PULL, &hub.url, &[("HTTP_PROXY", &url), ("NO_PROXY", "127.0.0.1"), NO_RETRIES])
        .unwrap();
}
