//! Any bytes as the start of a GGUF file.
#![no_main]

use laguna_compiler::config::Config;
use laguna_compiler::config::gguf::Header;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(header) = Header::parse(bytes)
        && let Ok(config) = Config::from_gguf(&header.keys)
    {
        laguna_fuzz::build_graphs(config);
    }
});
