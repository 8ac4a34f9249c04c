//! Text as a JSON string.

/// `text` as the inside of a JSON string.
pub(super) fn escape(text: &str) -> String {
    let quoted = quote(text);
    quoted[1..quoted.len() - 1].to_owned()
}

pub(super) fn quote(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Follows the strings of JSON or of a Python literal, in which tags are data.
#[derive(Clone, Default)]
pub(super) struct Quotes {
    open: Option<u8>,
    is_escaped: bool,
}

impl Quotes {
    /// How many bytes of `text` come before a `<` that is in no string.
    pub(super) fn until_tag(&mut self, text: &str) -> usize {
        text.bytes().position(|byte| self.is_tag(byte)).unwrap_or(text.len())
    }

    fn is_tag(&mut self, byte: u8) -> bool {
        match (self.open, byte) {
            _ if std::mem::take(&mut self.is_escaped) => {}
            (None, b'"' | b'\'') => self.open = Some(byte),
            (None, _) => return byte == b'<',
            (_, b'\\') => self.is_escaped = true,
            // No string spans lines, so a stray quote does not hide the rest of the turn.
            (Some(quote), _) if byte == quote || byte == b'\n' => self.open = None,
            _ => {}
        }
        false
    }
}
