//! Text as a JSON string.

/// `text` as the inside of a JSON string.
pub(super) fn escape(text: &str) -> String {
    let quoted = quote(text);
    quoted[1..quoted.len() - 1].to_owned()
}

pub(super) fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}
