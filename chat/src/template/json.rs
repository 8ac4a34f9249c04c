//! JSON read as Python reads it: keys keep their order and integers every digit.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Object, ObjectRepr, ValueKind};
use serde::de::{self, Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// The limit that `serde_json` has, but does not apply to raw values.
const MAX_DEPTH: usize = 128;

/// Any JSON value, ready for a template.
#[derive(Clone, Debug)]
pub struct Json(pub(super) Value);

impl Json {
    pub fn string(text: String) -> Self {
        Self(text.into())
    }

    /// An object's keys and values; `None` for anything else.
    pub fn entries(&self) -> Option<Vec<(String, Value)>> {
        let object = self.0.as_object().filter(|_| self.0.kind() == ValueKind::Map)?;
        Some(object.try_iter_pairs()?.map(|(key, value)| (key.to_string(), value)).collect())
    }
}

impl<'de> Deserialize<'de> for Json {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let raw = <&RawValue>::deserialize(deserializer)?;
        convert(raw.get(), MAX_DEPTH).map(Self).map_err(de::Error::custom)
    }
}

/// A map of the members that are present, in order.
pub(super) fn object<const N: usize>(members: [(&str, Option<Value>); N]) -> Value {
    Value::from_pairs(members.into_iter().filter_map(|(key, value)| Some((key, value?))))
}

/// JSON text with U+FFFD for each escape of half a surrogate pair. JavaScript writes one when it
/// cuts a string inside an emoji, and no Rust string can hold it.
pub fn mend_surrogates(json: &str) -> Cow<'_, str> {
    const ESCAPE: &str = r"\ufffd";
    let unit = |at: usize| {
        let digits = json.get(at..at + ESCAPE.len())?.strip_prefix(r"\u")?;
        u16::from_str_radix(digits, 16).ok()
    };
    let (mut mended, mut read) = (Cow::Borrowed(json), 0);
    for (at, _) in json.match_indices('\\') {
        if at < read {
            continue;
        }
        let next = at + ESCAPE.len();
        read = match unit(at) {
            Some(0xd800..0xdc00) if matches!(unit(next), Some(0xdc00..0xe000)) => {
                next + ESCAPE.len()
            }
            Some(0xd800..0xe000) => {
                mended.to_mut().replace_range(at..next, ESCAPE);
                next
            }
            // The escaped character may be a backslash.
            _ => at + 2,
        };
    }
    mended
}

/// `text` is valid JSON with no space around it.
fn convert(text: &str, depth_left: usize) -> serde_json::Result<Value> {
    let child = |raw: &RawValue| match depth_left.checked_sub(1) {
        Some(depth_left) => convert(raw.get(), depth_left),
        None => Err(de::Error::custom(format!("nested more than {MAX_DEPTH} levels deep"))),
    };
    match text.as_bytes().first() {
        Some(b'{') => {
            let members = serde_json::Deserializer::from_str(text).deserialize_map(Members)?;
            let pairs = members.into_iter().map(|(key, raw)| Ok((key, child(raw)?)));
            Ok(Value::from_pairs(pairs.collect::<serde_json::Result<Vec<_>>>()?))
        }
        Some(b'[') => {
            serde_json::from_str::<Vec<&RawValue>>(text)?.into_iter().map(child).collect()
        }
        Some(b'-' | b'0'..=b'9') if text.contains(['.', 'e', 'E']) => {
            text.parse::<f64>().map(Value::from).map_err(de::Error::custom)
        }
        Some(b'-' | b'0'..=b'9') => Ok(match text.parse::<i64>() {
            Ok(integer) => Value::from(integer),
            Err(_) => Value::from_object(BigInteger(text.to_owned())),
        }),
        _ => serde_json::from_str(text),
    }
}

/// Collects an object's members in order, leaving their values unparsed.
struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}

/// An integer beyond 64 bits. A template can print it, but not compute with it.
#[derive(Debug)]
pub(super) struct BigInteger(String);

impl Object for BigInteger {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}
