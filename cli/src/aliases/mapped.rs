//! The flags of other servers that are honoured, and what each means here.

pub(super) const API_KEY: &str = "--api-key";
pub(super) const CONFIG: &str = "--hf-overrides";
pub(super) const GENERATION: &str = "--override-generation-config";
pub(super) const KWARGS: &str = "--default-chat-template-kwargs";
pub(super) const MODEL_LENGTH: &str = "--max-model-len";
/// llama-server's context, which its slots share. 0 is the model's own.
pub(super) const TOTAL_CONTEXT: &str = "--ctx-size";
/// vLLM's flag. All that concerns drafting is gathered under it, and at last becomes our own flags.
pub(super) const DRAFTING: &str = "--speculative-config";

#[derive(Clone, Copy)]
pub(super) enum Meaning {
    /// One of our flags, with the same value.
    Same(&'static str),
    /// The same, for a number that may be written `4k`, or be left open with `auto` or -1.
    Count(&'static str),
    /// One of our flags that adds up, given a JSON list or one with commas.
    List(&'static str),
    /// One of our flags that has no value.
    Switch(&'static str),
    /// A JSON object, which adds to what that flag has been given.
    Object(&'static str),
    /// A variable of the environment, with the same value.
    Variable(&'static str),
    /// A key of [`DRAFTING`].
    Drafting(&'static str),
    /// A rotary setting, as `config.json` names it. 0 or less leaves the model's.
    Rope(&'static str),
    Model,
    /// A file in the model's repository on the hub.
    HubFile,
    /// Only the model's own will do.
    Tokenizer,
    Offline,
    Threads,
    /// A count, or `all`.
    GpuLayers,
    LoadFormat,
    ApiKey,
    ApiKeyFile,
    /// This flag or the other for the context. Whichever comes last counts.
    Context(&'static str),
    /// A method, or only a kernel for one.
    Quantization,
    /// A switch that changes the result there, with what happens here.
    Differs(&'static str),
    /// Their names, or their letters.
    Samplers {
        are_letters: bool,
    },
    /// Of the keys (0) or the values (1).
    CacheType(usize),
    /// The drafts and the token before them.
    DraftBlock,
    /// llama-server clamps this, where we refuse.
    DraftLimit,
    RopeKind,
    /// One over the factor.
    RopeFrequencyScale,
    GgufKeys,
    Seed,
    MaxTokens,
    PenaltyWindow,
    LogitBias,
    SuppressedTokens,
    SamplingDefaults,
    Reasoning,
    ReasoningEffort,
    PreserveReasoning(bool),
}

/// Some of the names are our own too, with values that our parser would not take.
pub(super) const MAPPED: &[(&str, Meaning)] = {
    use Meaning::*;
    &[
        ("--model --model-path -m -hf -hfr --hf-repo", Model),
        ("-hff --hf-file", HubFile),
        ("--tokenizer --tokenizer-path", Tokenizer),
        ("-hft --hf-token", Variable("HF_TOKEN")),
        ("--download-dir", Variable("HF_HUB_CACHE")),
        ("--offline", Offline),
        ("-t --threads", Threads),
        ("--load-format", LoadFormat),
        ("-q --quantization", Quantization),
        // The server.
        ("--api-key", ApiKey),
        ("--api-key-file", ApiKeyFile),
        ("-a --alias", List("--served-model-name")),
        ("--allowed-origins --cors-origins", List("--allowed-origins")),
        ("--max-num-queued-reqs", Count("--max-queued-requests")),
        ("--watchdog-timeout", Same("--step-timeout")),
        // The engine.
        ("-tp --tp --tp-size --tensor-parallel", Same("--tensor-parallel-size")),
        ("-pp --pp --pp-size --pipeline-parallel", Same("--pipeline-parallel-size")),
        ("--max-model-len --context-length --context-len", Context(MODEL_LENGTH)),
        ("-c --ctx-size", Context(TOTAL_CONTEXT)),
        ("-np --parallel --max-running-requests", Count("--max-num-seqs")),
        ("--max-num-batched-tokens -ub --ubatch-size", Count("--max-num-batched-tokens")),
        ("--chunked-prefill-size --chunked-prefill", Count("--max-num-batched-tokens")),
        ("--mem-fraction-static --mem-fraction --mem-frac", Same("--gpu-memory-utilization")),
        ("--device-memory-utilization --gpu-memory-util", Same("--gpu-memory-utilization")),
        ("--kv-cache-memory", Same("--kv-cache-memory-bytes")),
        ("--max-total-tokens", Count("--max-total-tokens")),
        ("-ctk --cache-type-k", CacheType(0)),
        ("-ctv --cache-type-v", CacheType(1)),
        ("--disable-prefix-caching --no-cache-prompt", Switch("--no-enable-prefix-caching")),
        ("--disable-radix-cache --disable-radix", Switch("--no-enable-prefix-caching")),
        ("-cram", Same("--cache-ram")),
        ("--slot-save-path", Same("--cache-dir")),
        ("-cmoe", Switch("--cpu-moe")),
        ("-ncmoe", Same("--n-cpu-moe")),
        ("-ngl --gpu-layers --n-gpu-layers", GpuLayers),
        ("-ot --override-tensor", List("--override-tensor")),
        // The drafter.
        ("--speculative-config -sc", Object(DRAFTING)),
        ("--speculative-algorithm --speculative-algo", Drafting("method")),
        ("--spec-type --spec-method", Drafting("method")),
        ("--speculative-draft-model-path --speculative-draft-model", Drafting("model")),
        (
            "--speculative-model --spec-model --spec-draft-model --model-draft -md",
            Drafting("model"),
        ),
        ("-hfd -hfrd --hf-repo-draft --spec-draft-hf", Drafting("model")),
        ("--speculative-draft-model-revision", Drafting("revision")),
        ("--spec-tokens", Drafting("num_speculative_tokens")),
        ("--speculative-num-draft-tokens --speculative-dflash-block-size", DraftBlock),
        ("--spec-draft-n-max --draft-max --draft-n", DraftLimit),
        // The model's config.
        ("--hf-overrides --json-model-override-args", Object(CONFIG)),
        ("--override-kv", GgufKeys),
        ("--rope-scaling", RopeKind),
        ("--rope-scale", Rope("factor")),
        ("--rope-freq-scale", RopeFrequencyScale),
        ("--rope-freq-base --rope-theta", Rope("rope_theta")),
        ("--yarn-orig-ctx", Rope("original_max_position_embeddings")),
        ("--yarn-beta-fast", Rope("beta_fast")),
        ("--yarn-beta-slow", Rope("beta_slow")),
        // Sampling.
        ("--override-generation-config --preferred-sampling-params", Object(GENERATION)),
        ("--sampling-defaults", SamplingDefaults),
        ("--temp", Same("--temperature")),
        ("--repeat-penalty", Same("--repetition-penalty")),
        ("--repeat-last-n", PenaltyWindow),
        ("--samplers", Samplers { are_letters: false }),
        ("--sampler-seq --sampling-seq", Samplers { are_letters: true }),
        ("-s --seed", Seed),
        ("-n --predict --n-predict", MaxTokens),
        ("-l --logit-bias", LogitBias),
        ("--masked-token-ids", SuppressedTokens),
        // The prompt.
        ("--chat-template-file", Same("--chat-template")),
        ("--default-chat-template-kwargs --chat-template-kwargs", Object(KWARGS)),
        ("--prefill-assistant --no-prefill-assistant", Differs(PREFILL)),
        ("-rea --reasoning", Reasoning),
        ("--reasoning-effort", ReasoningEffort),
        ("--reasoning-budget", Count("--thinking-token-budget")),
        ("--reasoning-preserve", PreserveReasoning(true)),
        ("--no-reasoning-preserve", PreserveReasoning(false)),
    ]
};

/// Ways to read the weights that give the same weights. Ours finds the format by itself.
pub(super) const LOAD_FORMATS: &str = "hf safetensors fastsafetensors instanttensor gguf pt \
                                       npcache layered runai_streamer tensorizer";

/// Values of `--quantization` that name a kernel, or leave it open. The checkpoint has the method.
pub(super) const KERNELS: &str = "auto None moe_wna16 marlin awq_marlin gptq_marlin gptq_marlin_24 \
                                  bitblas gptq_bitblas ipex petit_nvfp4";

const PREFILL: &str = "a last message of the assistant is continued on /v1/messages, and elsewhere \
                       only if the request has continue_final_message";
