//! The types of the KV cache, by our names and by those of other servers.

use laguna_runtime::CacheType;

/// Ours, from the least precise, each with the other names that it has.
const OURS: [(CacheType, &str, &[&str]); 4] = [
    (CacheType::Int8, "int8", &[]),
    (CacheType::F16, "f16", &["fp16", "float16"]),
    (CacheType::F32, "f32", &["fp32", "float32"]),
    (CacheType::Auto, "auto", &[]),
];

/// Types of 8 bits or fewer: llama-server's, and then how those of vLLM and SGLang start.
const GGML: [&str; 7] = ["q8_0", "q6_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"];
const FAMILIES: [&str; 10] = [
    "fp8",
    "mxfp8",
    "int8_",
    "int4",
    "fp4",
    "nvfp4",
    "mxfp4",
    "turboquant",
    "ultraquant",
    "octave",
];

/// The place in `OURS` of the type, or of the nearest one that has no fewer bits.
pub(crate) fn nearest(name: &str) -> Result<usize, String> {
    let is_narrow = GGML.contains(&name) || FAMILIES.iter().any(|start| name.starts_with(start));
    let name = match name {
        "bf16" | "bfloat16" => "f16",
        _ if is_narrow => "int8",
        _ => name,
    };
    let place = OURS.iter().position(|(_, ours, others)| *ours == name || others.contains(&name));
    place.ok_or("the types are auto, f16, f32 and int8".into())
}

/// Our name for the nearest type that can stand for each of these.
pub(crate) fn at_least(names: &[&str]) -> &'static str {
    OURS[names.iter().filter_map(|name| nearest(name).ok()).max().unwrap_or(0)].1
}

/// The value of `--kv-cache-dtype`.
pub(crate) fn parse(name: &str) -> Result<CacheType, String> {
    let (cache_type, ours, others) = OURS[nearest(name)?];
    if name != ours && !others.contains(&name) {
        eprintln!("note: --kv-cache-dtype {name} is taken as {ours}");
    }
    Ok(cache_type)
}
