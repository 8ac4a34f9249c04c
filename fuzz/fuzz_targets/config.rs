//! Any bytes as a `config.json`.
#![no_main]

use laguna_compiler::config::Config;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(json) = serde_json::from_slice(bytes)
        && let Ok(config) = Config::parse(&json)
    {
        laguna_fuzz::build_graphs(config);
    }
});
