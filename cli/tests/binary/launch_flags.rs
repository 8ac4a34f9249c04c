//! `serve` with the flags of other servers' published commands.

use std::fs;
use std::path::Path;

use laguna_tests::{Gguf, as_really_sent, copy_of, golden};
use serde_json::{Value, json};
use tempfile::tempdir;

use crate::server_process::{ServerProcess, command};

const CHAT: &str = "/v1/chat/completions";

fn serve(model: impl AsRef<Path>, flags: &str) -> ServerProcess {
    ServerProcess::start(command("serve", model.as_ref()).args(flags.split_whitespace()))
}

fn refusal(model: impl AsRef<Path>, flags: &str) -> String {
    let mut serve = command("serve", model.as_ref());
    let output = serve.args(["--port", "0"]).args(flags.split_whitespace()).output().unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

/// The choice for a request that leaves all to the defaults, but for `fields`.
fn chat(server: &ServerProcess, mut fields: Value) -> Value {
    fields["messages"] =
        json!([{"role": "user", "content": "Give me a long list of random words."}]);
    fields["return_token_ids"] = true.into();
    server.ask(CHAT, &fields)["choices"][0].take()
}

#[test]
fn every_published_line_starts_a_server_that_answers() {
    let lines = as_really_sent("launch-flags.txt");
    let expected = [
        "cached as int8",
        "--mlock",
        "keys in q4_0 and values in q4_0 are cached as int8",
        "equal requests get equal answers",
        "ready: ",
        "there is no host tier",
        "--prefix-match-unit",
        "--enable-prompt-tokens-details",
        "q8_0 is taken as int8",
        "--enable-expert-parallel",
    ];
    assert_eq!(lines.lines().count(), expected.len());
    for (line, note) in lines.lines().zip(expected) {
        let server = serve("builtin", &format!("--max-num-seqs 1 {line}"));
        assert!(server.log().contains(note), "{line}");
        assert_eq!(chat(&server, json!({"max_tokens": 2}))["finish_reason"], "length");
        let models: Value = server.get("/v1/models").1.parse().unwrap();
        let context = if line.contains(" 4k") { 4000 } else { 4096 };
        assert_eq!(models["data"][0]["max_model_len"] == context, line.contains("len 4"), "{line}");
        assert_eq!(models["data"][0]["id"] == "laguna", line.contains("-a laguna"), "{line}");
    }
}

#[test]
fn flags_give_the_defaults_that_a_request_could_ask_for() {
    let plain = serve("builtin", "-c 512");
    let flagged = serve(
        "builtin",
        "-c 512 --generation-config vllm --repeat-penalty 1.3 --presence-penalty 1 --seed 7 -n 40 \
         --frequency-penalty 0.5 --reasoning-budget 3 -l 100+2 \
         --override-generation-config.temperature 1.5",
    );
    let asked = json!({
        "top_k": 0, "min_p": 0, "repetition_penalty": 1.3, "presence_penalty": 1, "seed": 7,
        "max_tokens": 40, "frequency_penalty": 0.5, "thinking_token_budget": 3,
        "logit_bias": {"100": 2}, "temperature": 1.5,
    });
    let expected = chat(&plain, asked);
    assert_eq!(expected["token_ids"].as_array().unwrap().len(), 40);
    assert_eq!(chat(&flagged, json!({})), expected);

    let own = json!({
        "top_k": 20, "min_p": 0.1, "repetition_penalty": 1, "presence_penalty": 0, "seed": 8,
        "max_tokens": 50, "frequency_penalty": 0, "thinking_token_budget": 9,
        "logit_bias": {"100": 0}, "temperature": 0.8,
    });
    assert_eq!(chat(&flagged, own.clone()), chat(&plain, own));
}

#[test]
fn a_context_beyond_the_models_is_shared_and_a_template_may_be_inline() {
    let flags = "-c 1024 -np 4 --hf-overrides.max_position_embeddings 256 \
                 --chat-template <{{messages[0].content}}>";
    let server = serve(golden("s-bf16"), flags);
    server.wait_for_log("the model has 256 positions");
    server.wait_for_log("cache for 1024 tokens");
    let tokenized =
        server.ask("/tokenize", &json!({"messages": [{"role": "user", "content": "a"}]}));
    assert_eq!(tokenized["max_model_len"], 256);
    assert_eq!(server.ask("/detokenize", &tokenized)["prompt"], "<a>");

    let models: Value = serve("builtin", "-c 300 -np 2").get("/v1/models").1.parse().unwrap();
    assert_eq!(models["data"][0]["max_model_len"], 300);
}

#[test]
fn a_key_in_a_file_guards_the_server() {
    let folder = tempdir().unwrap();
    let file = folder.path().join("keys");
    let flags = format!("-c 64 --api-key-file {}", file.display());
    fs::write(&file, "# ours\r\nsecret\r\n\r\n").unwrap();
    let server = serve("builtin", &flags);
    let body = r#"{"prompt": "a", "max_tokens": 1}"#;
    let status = |key| server.post_with("/v1/completions", ("x-api-key", key), body).0;
    assert_eq!([status("secret"), status("# ours")], [200, 401]);

    for (keys, count) in [("\n", "has 0"), ("a\nb\n", "has 2")] {
        fs::write(&file, keys).unwrap();
        assert!(refusal("builtin", &flags).contains(count));
    }
}

#[test]
fn rope_flags_act_as_the_same_settings_in_the_checkpoint() {
    let logprobs = |model: &Path, flags: &str| {
        let request = json!({"prompt": (100..124).collect::<Vec<_>>(), "max_tokens": 1, "logprobs": 3, "seed": 1});
        let server = serve(model, &format!("-np 1 -c 300 {flags}"));
        server.ask("/v1/completions", &request)["choices"][0]["logprobs"]["top_logprobs"].take()
    };
    let expected = logprobs(&golden("s-bf16"), "");

    let folder = copy_of("s-bf16");
    let path = folder.path().join("config.json");
    let mut config: Value = fs::read_to_string(&path).unwrap().parse().unwrap();
    config["max_position_embeddings"] = 256.into();
    let full = &mut config["rope_parameters"]["full_attention"];
    (full["factor"], full["original_max_position_embeddings"]) = (4.into(), 64.into());
    (full["rope_theta"], full["attention_factor"]) = (1000.into(), 1.1.into());
    fs::write(path, config.to_string()).unwrap();
    let elsewhere = tempdir().unwrap();
    let gguf = Gguf::convert(folder.path()).write(elsewhere.path().join("m.gguf"));

    let flags = "--rope-scaling yarn --rope-scale 128 --yarn-orig-ctx 8192 --rope-freq-base 500000";
    assert_eq!(logprobs(folder.path(), flags), expected);
    assert_eq!(logprobs(&gguf, flags), expected);
    assert_ne!(logprobs(folder.path(), "--hf-overrides.max_position_embeddings 300"), expected);
    assert_ne!(logprobs(&gguf, "--override-kv laguna.context_length=int:300"), expected);

    let error = refusal(&gguf, r#"--hf-overrides {"num_experts_per_tok":2}"#);
    assert!(error.contains("`num_experts_per_tok` cannot be overridden"), "{error}");
}

#[test]
fn what_cannot_be_honoured_or_is_misspelt_stops_the_start() {
    for (flags, message) in [
        ("--lora a.gguf", "--lora cannot be honoured"),
        ("--cache-typ-k f16", "did you mean --cache-type-k?"),
        ("--chat-template chatml", "a Jinja file or its text, and not a name"),
        ("--chat-template {{", "the chat template is not valid"),
        ("--load-format dumy", "invalid value 'dumy'"),
        ("--generation-config nowhere", "generation_config.json"),
        (r#"--override-generation-config {"num_beams":4}"#, "`num_beams` is not implemented"),
        (r#"--hf-overrides {"hidden_act":"gelu"}"#, "`hidden_act` is \"gelu\""),
    ] {
        let error = refusal("builtin", flags);
        assert!(error.contains(message), "{error}");
    }
}
