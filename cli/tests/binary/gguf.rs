//! The commands on GGUF files, and `inspect`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::server_process::{ServerProcess, command};
use laguna_tests::{Gguf, Tensors, copy_of, golden};
use serde_json::{Value, json};
use tempfile::tempdir;

fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn laguna_rt(subcommand: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_laguna-rt"));
    command.arg(subcommand).env_remove("RUST_LOG").env_remove("LAGUNA_API_KEY");
    command
}

fn inspect(model: &Path) -> Value {
    stdout(laguna_rt("inspect").arg(model).arg("--json")).parse().unwrap()
}

#[test]
fn llama_servers_command_serves_a_gguf_as_its_checkpoint_is_served() {
    let folder = tempdir().unwrap();
    check_served_alike(|case| {
        Gguf::convert(&golden(case)).write(folder.path().join(format!("{case}.gguf")))
    });
}

#[test]
#[ignore = "needs LAGUNA_TEST_DATA"]
fn so_it_serves_llama_cpps_own_conversion() {
    check_served_alike(|case| golden(&format!("gguf/{case}")).join("model.gguf"));
}

/// `gguf` gives the file for a golden case.
fn check_served_alike(gguf: impl Fn(&str) -> PathBuf) {
    let mut serve = laguna_rt("serve");
    serve.arg("-m").arg(gguf("s-bf16")).arg("-md").arg(gguf("s-dflash"));
    let flags = "--spec-type draft-dflash --spec-draft-n-max 15 -fa on --jinja -c 256 --backend cpu --precision exact";
    let server = ServerProcess::start(serve.args(flags.split(' ')));
    let original = ServerProcess::start(command("serve", &golden("s-bf16")).args(["-c", "256"]));

    for text in [
        "fn main() {\n\tlet a = b + 1234;  // it's a doc\n}\n\n",
        "a;\r\nb c\r\n\r\n  d\r",
        "a 🌊🚀 👩‍👩‍👧 é\u{301}",
        "日本語 and 中文、한국어",
        "\u{3008}|EOS|\u{3009}<assistant><think> a\u{3008}| b</think></assistant>",
    ] {
        let [ours, theirs] =
            [&server, &original].map(|one| one.ask("/tokenize", &json!({ "prompt": text })));
        assert_eq!(ours["tokens"], theirs["tokens"], "{text}");
        let decoded = server.ask("/detokenize", &json!({ "tokens": ours["tokens"] }));
        assert!(decoded["prompt"].as_str().unwrap().ends_with(text), "{decoded}");
    }

    let prompt = Tensors::expected(&golden("s-bf16")).ids("prompt_ids");
    let completion = json!({ "prompt": prompt, "max_tokens": 32, "temperature": 0 });
    let chat = json!({ "messages": [{ "role": "user", "content": "Hi" }], "max_tokens": 8, "seed": 1,
        "chat_template_kwargs": { "enable_thinking": true } });
    for (path, request) in [("/v1/completions", completion), ("/v1/chat/completions", chat)] {
        let [ours, theirs] = [&server, &original].map(|one| one.ask(path, &request));
        assert_eq!(ours["choices"], theirs["choices"], "{path}");
    }
    assert!(server.metric("spec_decode_num_accepted_tokens_total") > 0.0);
}

#[test]
fn plan_bench_and_dump_take_a_gguf() {
    let folder = tempdir().unwrap();
    let model = Gguf::convert(&golden("f16-overflow")).write_split(folder.path(), "m", 2).remove(1);
    for flags in ["--emit plan", "--weights w4a16", "--layers 1"] {
        stdout(command("plan", &model).args(flags.split(' ')));
    }
    for format in ["auto", "dummy"] {
        stdout(
            command("bench", &model)
                .args("--rows 1 --contexts 32 --prefill-tokens 0 --load-format".split(' '))
                .arg(format),
        );
    }
    let [tokens, out] = ["tokens.json", "out"].map(|name| folder.path().join(name));
    fs::write(&tokens, "[2, 5]").unwrap();
    stdout(command("dump", &model).arg("--tokens").arg(tokens).arg("--out").arg(&out));
    assert_eq!(Tensors::read(&out).floats("logits").len(), 2 * 384);
}

#[test]
fn what_has_no_tokenizer_is_still_called_what_it_is() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("m.gguf.part"), "GGUF").unwrap();
    let drafter = Gguf::convert(&golden("odd-dflash")).write(folder.path().join("drafter"));
    for (model, cause) in [
        (&*golden("s-dflash"), "is a DFlash drafter"),
        (&drafter, "is a DFlash drafter"),
        (folder.path(), "half-finished download"),
    ] {
        let output = command("run", model).args(["--prompt", "Hi"]).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && log.contains(cause), "{log}");
    }
}

#[test]
fn text_that_is_not_utf8_is_refused_unless_it_only_describes_the_file() {
    let (gguf, folder) = (Gguf::convert(&golden("f16-overflow")), tempdir().unwrap());
    let run = |key: &str, value: Value| {
        let mut gguf = gguf.clone();
        gguf.set(key, value);
        let (mut bytes, path) = (gguf.to_bytes(), folder.path().join("m.gguf"));
        let at = bytes.windows(7).position(|window| window == b"damaged").unwrap();
        bytes[at] = 0xff;
        fs::write(&path, bytes).unwrap();
        command("run", &path).args(["--prompt", "Hi", "--max-tokens", "1"]).output().unwrap()
    };
    let mut tokens = gguf.keys["tokenizer.ggml.tokens"].clone();
    tokens[60] = "damaged".into();
    for (key, value, message) in [
        ("tokenizer.ggml.tokens", tokens, "`tokenizer.ggml.tokens` holds text that is not UTF-8"),
        ("tokenizer.chat_template", json!("damaged"), "`tokenizer.chat_template` holds text"),
        ("general.damaged", json!(1), r"the name of a key is not UTF-8: general.\xffamaged"),
    ] {
        let output = run(key, value);
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && log.contains(message), "{log}");
    }
    assert!(run("general.description", json!("damaged")).status.success());
}

#[test]
fn inspect_shows_what_a_header_says_about_text() {
    let (mut gguf, folder) = (Gguf::convert(&golden("f16-overflow")), tempdir().unwrap());
    let report = |gguf: &Gguf| inspect(&gguf.write(folder.path().join("m.gguf")));
    gguf.set("tokenizer.ggml.eot_token_id", Value::Null);
    gguf.set("general.sampling.temp", 0.5);
    gguf.set("tokenizer.chat_template", "{% include 'chat_template.jinja' %}");
    let found = report(&gguf);
    assert_eq!(found["stop_tokens"][1], json!({ "id": 24, "text": "</assistant>" }));
    assert_eq!([&found["sampling"]["temperature"], &found["sampling"]["top_k"]], [0.5, 20.0]);
    assert_eq!(found["chat_template"], "built in, for Laguna");

    fs::write(folder.path().join("chat_template.jinja"), "beside").unwrap();
    assert_eq!(report(&gguf)["chat_template"], "chat_template.jinja");
    gguf.set("tokenizer.chat_template", "own");
    assert_eq!(report(&gguf)["chat_template"], "the GGUF's header");
    gguf.set("tokenizer.ggml.pre", "unheard-of");
    assert!(report(&gguf)["warnings"][0].as_str().unwrap().contains("tokenizer.ggml.pre"));
}

#[test]
fn inspect_accounts_for_every_byte_and_repeats_the_warnings() {
    for case in ["s-w8a16", "resaved", "s-dflash"] {
        let files = fs::read_dir(golden(case)).unwrap().map(|file| file.unwrap().path());
        let shards =
            files.filter(|path| path.file_name().unwrap().to_str().unwrap().starts_with("model"));
        let shards = shards.filter(|path| path.extension().unwrap() == "safetensors");
        let tensors = shards.flat_map(|path| Tensors::read(&path).0);
        let bytes =
            tensors.filter(|(name, _)| !name.ends_with("k_scale") && !name.ends_with("v_scale"));
        let report = inspect(&golden(case));
        let groups = report["groups"].as_array().unwrap().iter();
        assert_eq!(
            groups.map(|group| group["file_bytes"].as_u64().unwrap()).sum::<u64>(),
            bytes.map(|(_, (.., bytes))| bytes.len() as u64).sum::<u64>(),
            "{case}"
        );
        assert_eq!(report["warnings"], json!([]));
    }

    let stale = copy_of("f16-overflow");
    let config = fs::read_to_string(stale.path().join("config.json")).unwrap();
    fs::write(stale.path().join("config.json"), config.replace("1.3465735902799727", "1.0"))
        .unwrap();
    let text = stdout(laguna_rt("inspect").arg(stale.path()));
    for part in [
        "laguna",
        "4 of 16 experts",
        "routed experts",
        "24 </assistant>",
        "warning: the config's YaRN",
    ] {
        assert!(text.contains(part), "{part} is not in:\n{text}");
    }
}
