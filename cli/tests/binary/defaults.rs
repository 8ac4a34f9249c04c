//! The defaults for generation that a checkpoint brings.

use std::fs;
use std::path::Path;

use laguna_tests::{Gguf, Tensors, copy_of, golden};
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::server_process::{ServerProcess, command};

pub(crate) fn with_generation_config(keys: &Value) -> TempDir {
    let folder = copy_of("s-bf16");
    fs::write(folder.path().join("generation_config.json"), keys.to_string()).unwrap();
    folder
}

/// With the golden drafter.
fn serve(model: &Path) -> ServerProcess {
    let mut serve = command("serve", model);
    let flags = "--max-model-len 256 --max-num-seqs 1 --num-speculative-tokens 3 --draft";
    ServerProcess::start(serve.args(flags.split(' ')).arg(golden("s-dflash")))
}

fn golden_ids(name: &str) -> Vec<u32> {
    Tensors::expected(&golden("s-bf16")).ids(name)
}

/// What follows the golden prompt.
fn tokens(server: &ServerProcess, mut fields: Value) -> Vec<u32> {
    (fields["prompt"], fields["max_tokens"]) = (golden_ids("prompt_ids").into(), 24.into());
    fields["return_token_ids"] = true.into();
    let mut reply = server.ask("/v1/completions", &fields);
    serde_json::from_value(reply["choices"][0]["token_ids"].take()).unwrap()
}

#[test]
fn do_sample_and_the_repetition_penalty_are_defaults_in_either_format() {
    let keys = json!({"do_sample": false, "temperature": 5, "repetition_penalty": 9, "num_beams": 4, "typical_p": 1.0});
    let (folder, elsewhere) = (with_generation_config(&keys), tempdir().unwrap());
    let mut gguf = Gguf::convert(&golden("s-bf16"));
    gguf.set("general.sampling.temp", 0.0);
    gguf.set("general.sampling.penalty_repeat", 9.0);
    gguf.set("general.sampling.mirostat", 2);
    let gguf = gguf.write(elsewhere.path().join("m.gguf"));

    let greedy = &golden_ids("greedy_ids")[..24];
    for (model, unhonoured) in [(folder.path(), "`num_beams`"), (&gguf, "sampling.mirostat`")] {
        let server = serve(model);
        let penalised = tokens(&server, json!({"temperature": 0, "repetition_penalty": 9}));
        assert_ne!(penalised, greedy);
        assert_eq!(tokens(&server, json!({})), penalised);
        assert_eq!(tokens(&server, json!({"repetition_penalty": 1})), greedy);
        assert_ne!(tokens(&server, json!({"temperature": 5, "seed": 1})), penalised);
        server.wait_for_log(unhonoured);
        assert!(!server.log().contains("typical_p"));
    }
}

#[test]
fn banned_tokens_are_never_drawn_with_or_without_drafts() {
    const END: u32 = 24;
    let [always, first, pair] = [golden_ids("greedy_ids")[0], 134, 135];
    let folder = with_generation_config(&json!({
        "do_sample": false, "suppress_tokens": [always, 99_999], "begin_suppress_tokens": [first],
        "bad_words_ids": [[pair, pair]], "min_new_tokens": 5, "max_new_tokens": 3,
    }));
    let server = serve(folder.path());
    let favouring = |token: u32| {
        let bias = json!({ token.to_string(): 100 });
        let [drafted, plain] = [3, 0].map(|drafts| {
            tokens(&server, json!({"logit_bias": bias, "num_speculative_tokens": drafts}))
        });
        assert_eq!(drafted, plain);
        plain.into_iter().map(|drawn| drawn == token).collect::<Vec<_>>()
    };
    assert!(!favouring(always).contains(&true));
    assert_eq!(favouring(first)[..3], [false, true, true]);
    assert_eq!(favouring(pair)[..4], [true, false, true, false]);
    assert_eq!(favouring(END), [false, false, false, false, false, true]);

    let chat = json!({"messages": [{"role": "user", "content": "Hi"}]});
    assert_eq!(server.ask("/v1/chat/completions", &chat)["usage"]["completion_tokens"], 3);
}

#[test]
fn a_grammar_spells_its_text_without_a_suppressed_token() {
    let request = json!({
        "prompt": "a", "max_tokens": 40, "return_token_ids": true, "temperature": 0,
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": "z a a z"}}},
    });
    let tokenizer = fs::read_to_string(golden("s-bf16").join("tokenizer.json")).unwrap();
    let vocabulary = tokenizer.parse::<Value>().unwrap()["model"]["vocab"].take();
    // No other token has the quote, so the grammar needs it.
    let (merged, quote) = (&vocabulary["Ġa"], &vocabulary["\""]);
    let folder = with_generation_config(&json!({"suppress_tokens": [merged, quote]}));
    let choice = serve(folder.path()).ask("/v1/completions", &request)["choices"][0].take();
    assert_eq!([&choice["text"], &choice["finish_reason"]], ["\"z a a z\"", "stop"]);
    assert!(!choice["token_ids"].as_array().unwrap().contains(merged), "{choice}");
}
