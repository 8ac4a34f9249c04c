//! How other servers spell their flags' values.

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

/// `None` for `auto` and -1. As in vLLM, `4k` is 4000 and `4K` is 4096.
pub(super) fn count(text: &str) -> Result<Option<u64>> {
    if text == "-1" || text.eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    let units = [('k', 1e3), ('m', 1e6), ('K', 1024.0), ('M', 1024.0 * 1024.0)];
    let scaled = units.into_iter().find_map(|(letter, unit)| {
        let number: f64 = text.strip_suffix(letter)?.parse().ok()?;
        (number.is_finite() && number >= 0.0).then(|| (number * unit).round() as u64)
    });
    let count = scaled.or(text.parse().ok());
    count.map(Some).with_context(|| format!("{text} is not a count, such as 4096, 4K or auto"))
}

pub(super) fn number(text: &str) -> Result<f64> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite());
    number.with_context(|| format!("{text} is not a number"))
}

/// `Some(None)` is `auto`.
pub(super) fn on_or_off(text: &str) -> Option<Option<bool>> {
    match text.to_ascii_lowercase().as_str() {
        "on" | "true" | "enabled" | "1" => Some(Some(true)),
        "off" | "false" | "disabled" | "0" => Some(Some(false)),
        "auto" | "-1" => Some(None),
        _ => None,
    }
}

pub(super) fn is_same(text: &str, neutral: &str) -> bool {
    match (text.parse::<Value>(), neutral.parse::<Value>()) {
        (Ok(Value::Number(given)), Ok(Value::Number(own))) => given.as_f64() == own.as_f64(),
        (Ok(given), Ok(own)) => given == own,
        _ => text.eq_ignore_ascii_case(neutral),
    }
}

/// The object that vLLM makes of `--flag.a.b VALUE`, or of `--flag.a+ X,Y` for a list.
pub(super) fn dotted(path: &str, text: &str) -> Value {
    let (path, value) = match path.strip_suffix('+') {
        Some(path) => (path, text.split(',').collect()),
        None => {
            let as_count = || count(text).ok().flatten().map_or(text.into(), Value::from);
            (path, text.parse().unwrap_or_else(|_| as_count()))
        }
    };
    path.rsplit('.').fold(value, |value, key| json!({ key: value }))
}

/// llama-server's `KEY=TYPE:VALUE`.
pub(super) fn gguf_key(text: &str) -> Result<Value> {
    let parts = text.split_once('=').and_then(|(key, rest)| Some((key, rest.split_once(':')?)));
    let (key, value) = match parts {
        Some((key, ("int", value))) => (key, json!(value.parse::<i64>()?)),
        Some((key, ("float", value))) => (key, json!(number(value)?)),
        Some((key, ("bool", value))) => (key, json!(value.parse::<bool>()?)),
        Some((key, ("str", value))) => (key, json!(value)),
        _ => bail!("{text} is not KEY=TYPE:VALUE, with a type of int, float, bool or str"),
    };
    Ok(json!({ key: value }))
}

/// llama-server's `ID+BIAS` or `ID-BIAS`, where the bias may be `inf`.
pub(super) fn logit_bias(text: &str) -> Result<(u32, f32)> {
    let parts = text.find(['+', '-']).map(|sign| text.split_at(sign));
    let parsed = parts.and_then(|(token, bias)| token.parse().ok().zip(bias.parse().ok()));
    let parsed = parsed.filter(|(_, bias): &(u32, f32)| !bias.is_nan());
    parsed.with_context(|| format!("{text} is not a token id and a bias, such as 15043+1.5"))
}
