use std::collections::HashSet;

use clap::Parser;

use super::*;

const NO_PENALTY: &str = "--frequency-penalty=0 --presence-penalty=0 --repetition-penalty=1";

fn translated(flags: &str) -> Result<Command> {
    translate(flags.split_whitespace().map(OsString::from).collect())
}

/// Checks that our own parser takes the result.
fn ours(flags: &str) -> (String, String) {
    let Command { arguments, notes, .. } = translated(flags).expect(flags);
    let command = ["laguna-rt".into(), "serve".into()].into_iter().chain(arguments.clone());
    crate::Cli::try_parse_from(command).map(drop).expect(flags);
    (arguments.join(" ".as_ref()).into_string().unwrap(), notes.join("\n"))
}

#[test]
fn the_commands_of_other_servers_become_ours() {
    for (theirs, expected) in [
        (
            r#"--served-model-name a b --model M -tp 4 --tool-call-parser poolside_v1
               --speculative-config={"model":"D","num_speculative_tokens":7,"method":"dflash"}"#,
            "--draft=D --num-speculative-tokens=7 --served-model-name=a --served-model-name=b \
             --tensor-parallel-size=4 -- M",
        ),
        (
            "--model-path M --speculative-algorithm DFLASH --speculative-draft-model-path D
             --speculative-num-draft-tokens 16 --speculative-draft-model-revision b",
            "--draft=D --draft-revision=b --num-speculative-tokens=15 -- M",
        ),
        (
            "-m M -md D --spec-type draft-dflash --spec-draft-n-max 64 -fa on -c 0 --temp 0.7",
            "--draft=D --num-speculative-tokens=15 --temperature=0.7 -- M",
        ),
        ("M -sc.model D --speculative_config.revision=b", "--draft=D --draft-revision=b -- M"),
        ("M -md D --spec-type draft-mtp --spec-draft-n-max 3", "-- M"),
        ("M --draft-max 3", "-- M"),
        ("-hff f.gguf -hf O/M:Q8_0 -hfd O/D:BF16", "--draft=O/D:BF16 -- O/M:f.gguf"),
        ("-fa M --mlock --no-mlock -O3 -cc.mode 3 --cudagraph-capture-sizes 1 2 4", "-- M"),
        ("--no-context-shift --disable-log-requests --no-disable-log-stats -- -M", "-- -M"),
        ("--max_model_len 25.6k -ub=4K", "--max-model-len=25600 --max-num-batched-tokens=4096"),
        ("-c 64 --max-model-len -1 -np -1 --port 1 --port 2", "--port=2"),
        ("--top-k -1 --presence_penalty -0.5 -s -1", "--presence-penalty=-0.5 --top-k=-1"),
        ("--mirostat 0 --typical 1.0 --reasoning-format DeepSeek M --tokenizer M", "-- M"),
        ("--max-model-len 64 -c 256K", "--ctx-size=262144"),
        ("--samplers top_k;top_p;min_p;temperature;dry;typ_p;xtc --repeat-penalty 2", NO_PENALTY),
        ("--sampling-seq kpmt", NO_PENALTY),
        ("--sampler-seq edskypmxt", ""),
        ("--samplers penalties;temp;top-k;min_p --top-p 0.5", "--top-p=1"),
        ("--sampling-seq eptkm --top-p 1.0", "--top-p=1.0"),
        ("-q moe_wna16 --reasoning-parser deepseek_r1 --tool-call-parser glm47", ""),
        ("--quantization compressed_tensors", "--quantization=compressed-tensors"),
        (
            "-cmoe -ncmoe 3 -ngl all --cpu-offload-gb 2.5",
            "--cpu-moe --cpu-offload-gb=2.5 --n-cpu-moe=3",
        ),
        (
            "-ngl 20 -ot a=CUDA0,b=CPU",
            "--gpu-layers=20 --override-tensor=a=CUDA0 --override-tensor=b=CPU",
        ),
        ("--api-key k M", "--api-key=k -- M"),
        ("-ctk q4_0 -ctv q8_0", "--kv-cache-dtype=int8"),
        ("-ctk q8_0", "--kv-cache-dtype=f16"),
        ("-ctk f32 -ctv q8_0", "--kv-cache-dtype=f32"),
        ("--disable-radix-cache --no_enable_prefix_caching", "--no-enable-prefix-caching"),
        ("--load-format safetensors -a a,b", "--served-model-name=a --served-model-name=b"),
        (
            "--load-format dummy --reasoning-budget 0",
            "--load-format=dummy --thinking-token-budget=0",
        ),
        (
            r#"--chat-template-kwargs {"a":1} -rea off --reasoning-preserve"#,
            r#"--default-chat-template-kwargs={"a":1,"enable_thinking":false,"preserve_thinking":true}"#,
        ),
        (
            "-n 9 -l 5+1.5 -l 6-inf --masked-token-ids 7 8",
            r#"--override-generation-config={"max_new_tokens":9,"sequence_bias":[[[5],1.5]],"suppress_tokens":[6,7,8]}"#,
        ),
        (
            "--rope-scaling yarn --rope-freq-scale 0.25 --yarn-orig-ctx 0 --override-kv a.b=int:3",
            r#"--hf-overrides={"rope_scaling":{"rope_type":"yarn","factor":4.0},"a.b":3}"#,
        ),
        ("--repeat-penalty 1.2 --repeat-last-n 0", NO_PENALTY),
    ] {
        assert_eq!(ours(theirs).0, expected, "{theirs}");
    }
}

#[test]
fn what_is_not_taken_as_it_is_gets_a_note_that_holds_no_secret() {
    let flags = "M --mlock -sm row -ctk q4_0 -ctv q4_0 --spec-type ngram-mod -hft secret -t 3";
    let notes = ours(flags).1;
    for part in [
        "no effect here: --mlock\n",
        "-sm (laguna-rt lays the model out itself;",
        "keys in q4_0 and values in q4_0 are cached as int8",
        "drafting by ngram-mod (drafts come from DFlash and by look-up)",
    ] {
        assert!(notes.contains(part), "{part} is not in: {notes}");
    }
    assert!(!notes.contains("secret"), "{notes}");
    let variables = [("HF_TOKEN", "secret".into()), ("RAYON_NUM_THREADS", OsString::from("3"))];
    assert_eq!(translated(flags).unwrap().variables, variables);
}

#[test]
fn a_flag_that_changes_the_result_there_is_not_said_to_have_no_effect() {
    for (flags, note) in [
        ("--no-prefill-assistant", "is continued on /v1/messages"),
        ("--repeat-penalty 1.1 --repeat-last-n 64", "is not followed: penalties count all"),
        ("--sampling-seq ekpmt", "the temperature does not come last"),
        ("--sampling-seq etkp --min-p 0.1", "min_p is not among the samplers"),
    ] {
        let notes = ours(flags).1;
        assert!(notes.contains(note) && !notes.contains("no effect"), "{notes}");
    }
}

#[test]
fn a_flag_that_is_misused_or_cannot_be_honoured_is_named() {
    for (flags, message) in [
        ("-md", "-md needs a value"),
        ("-ngl --mlock", "-ngl needs a value"),
        ("--mlock=1", "--mlock takes no value"),
        ("--port.a 1", "--port is not a JSON object"),
        ("-hff f.gguf", "--hf-file needs --hf-repo"),
        ("--speculative-config 7", "invalid --speculative-config: it must be a JSON object"),
        ("--max-model-len 4x", "invalid --max-model-len: 4x is not a count"),
        ("-ctk q9_9", "invalid -ctk: the types are"),
        ("--max-modle-len 4", "'--max-modle-len'; did you mean --max-model-len?"),
        ("--enable-expert-paralel", "did you mean --enable-expert-parallel?"),
        ("--no-port", "unexpected argument '--no-port'"),
        ("--tool-call-parser hermes", "Leave it out, or set it to poolside_v1"),
        ("--mirostat 2", "--mirostat cannot be honoured: this way of sampling"),
        ("--ssl-keyfile k", "--ssl-keyfile cannot be honoured: laguna-rt has no TLS"),
        ("--lora-modules a=b c=d", "--lora-modules cannot be honoured"),
        ("--no-jinja", "--no-jinja cannot be honoured"),
        ("M --tokenizer other", "--tokenizer cannot be honoured"),
        ("--repeat-penalty 1.1 --repeat-last-n 256", "--repeat-last-n cannot be honoured"),
        ("--api-key secret --api-key secret2", "exactly one API key"),
        ("M --api-key secret secret2", "after --api-key: laguna-rt takes exactly one API key"),
        ("--api-key secret secret2 --model M", "exactly one API key"),
        ("--samplers min_p;top_p", "the order of the samplers is penalties;temperature;"),
        ("--sampling-seq ki", "the sampler i is not implemented"),
    ] {
        let error = format!("{:#}", translated(flags).err().expect(flags));
        assert!(error.contains(message) && !error.contains("secret"), "{error}");
    }
}

#[test]
fn no_flag_is_in_two_tables() {
    let mut names: HashSet<_> = known::own().into_iter().map(|(name, _)| name).collect();
    let mapped: Vec<_> = known::mapped().map(|(name, _)| name).collect();
    assert_eq!(mapped.iter().collect::<HashSet<_>>().len(), mapped.len());
    names.extend(mapped);
    for (name, _) in known::foreign() {
        assert!(is_flag(name.as_ref()) && names.insert(name.clone()), "{name}");
    }
}
