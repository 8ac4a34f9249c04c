//! Grammars of strings as the model writes them in a call: with no quotes and no escapes.

use llguidance::regex_to_lark;
use regex_syntax::hir::Look;
use serde_json::Value;

use super::forms::Form;
use super::schema::literal;
use crate::parser::{CALL, CALL_END, KEY_END, VALUE, VALUE_END};

/// The terminals that the others here use. `TEXT` is any text that does not end inside a value of a
/// call of its own, so that a file may hold examples of calls. `parser::value_end` agrees with it.
///
/// What is negated ends in `BYTES`: llguidance sees at once that nothing is outside that, where for
/// `ANY`, which is UTF-8, it would search until its fuel ran out.
pub(super) fn terminals() -> String {
    let [call, call_end, key_end, value, value_end] =
        [CALL, CALL_END, KEY_END, VALUE, VALUE_END].map(|tag| literal([tag]));
    format!(
        "ANY: /(?s:.*)/\n\
         BYTES: ~/[^\\s\\S]/\n\
         SPACE: /[ \\t\\r\\n]*/\n\
         IN_CALL: ~(BYTES {call_end} BYTES)\n\
         IN_VALUE: ~(BYTES ({call_end} | {value_end}) BYTES)\n\
         TEXT: ANY & ~(BYTES {call} IN_CALL {key_end} IN_CALL {value} IN_VALUE)\n\
         UNTAGGED: ANY & ~(BYTES ({value} | {value_end}) BYTES)\n"
    )
}

pub(super) const ANY_TEXT: &str = "TEXT";

/// The strings of `form`, as an expression of terminals.
pub(super) fn strings(form: &Form<'_>) -> Result<String, String> {
    let mut conditions = Vec::new();
    let least = form.all("minLength").filter_map(Value::as_u64).max().unwrap_or(0);
    let most = form.all("maxLength").filter_map(Value::as_u64).min();
    if least > 0 || most.is_some() {
        let most = most.map(|most| most.to_string()).unwrap_or_default();
        conditions.push(format!("/(?s:.{{{least},{most}}})/"));
    }
    for pattern in form.all("pattern").filter_map(Value::as_str).filter(|it| !it.is_empty()) {
        conditions.push(search(pattern)?);
    }
    for name in form.all("format").filter_map(Value::as_str) {
        let regex = format_regex(name).ok_or_else(|| format!("the format `{name}` is unknown"))?;
        conditions.push(format!("/{}/", regex_to_lark(&regex, "dw")));
    }
    if let Some(values) = form.values() {
        let texts: Vec<&str> = values.into_iter().filter_map(Value::as_str).collect();
        if texts.iter().any(|text| text.contains(VALUE) || text.contains(VALUE_END)) {
            return Err(format!("a listed string cannot hold `{VALUE}` or `{VALUE_END}`"));
        }
        let options: Vec<String> = texts.into_iter().map(|text| literal([text])).collect();
        conditions.push(format!("({})", options.join(" | ")));
    } else if conditions.is_empty() {
        return Ok(ANY_TEXT.to_owned());
    } else {
        conditions.push("UNTAGGED".to_owned());
    }
    Ok(format!("({})", conditions.join(" & ")))
}

/// A schema's pattern may match any part of a string, but a terminal must match all of it. An anchor
/// in one branch holds for all, which allows too little rather than too much.
fn search(pattern: &str) -> Result<String, String> {
    let regex = regex_to_lark(pattern, "dw");
    let parsed = regex_syntax::parse(&regex).map_err(|_| "a `pattern` is not supported")?;
    let anchors = parsed.properties().look_set();
    let [before, after] =
        [Look::Start, Look::End].map(|anchor| if anchors.contains(anchor) { "" } else { "ANY" });
    Ok(format!("({before} /{regex}/ {after})"))
}

/// The usual strings of a format. llguidance has these too, but only between quotes.
fn format_regex(name: &str) -> Option<String> {
    const LEAP_YEAR: &str = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)";
    const DAY: &str =
        r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
    const CLOCK: &str = r"([01]\d|2[0-3]):[0-5]\d";
    const LABEL: &str = r"[a-zA-Z\d]([a-zA-Z\d-]{0,61}[a-zA-Z\d])?";
    const ATOM: &str = r"[\w!#$%&'*+/=?^`{|}~-]+";
    const OCTET: &str = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
    const HEX: &str = "[0-9a-fA-F]";
    let date = format!(r"(\d{{4}}-{DAY}|{LEAP_YEAR}-02-29)");
    let time = format!(r"{CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{CLOCK})");
    Some(match name {
        "date" => date,
        "time" => time,
        "date-time" => format!("{date}T{time}"),
        "duration" => {
            let time = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)";
            format!(r"P(\d+W|{time}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({time})?)")
        }
        "hostname" => format!(r"{LABEL}(\.{LABEL})*"),
        "email" => format!(r"{ATOM}(\.{ATOM})*@{LABEL}(\.{LABEL})+"),
        "ipv4" => format!(r"{OCTET}(\.{OCTET}){{3}}"),
        "ipv6" => {
            let groups = |most: usize| match most {
                0 => String::new(),
                _ => format!("({HEX}{{1,4}}(:{HEX}{{1,4}}){{0,{}}})?", most - 1),
            };
            let short =
                (0..=7).map(|before| format!("|{}::{}", groups(before), groups(7 - before)));
            format!("{HEX}{{1,4}}(:{HEX}{{1,4}}){{7}}{}", short.collect::<String>())
        }
        "uuid" => format!("{HEX}{{8}}(-{HEX}{{4}}){{3}}-{HEX}{{12}}"),
        "uri" => {
            let rest = format!(r"([\w.~!$&'()*+,;=:@/?-]|%{HEX}{{2}})*");
            format!(r"[a-zA-Z][a-zA-Z\d+.-]*:{rest}(#{rest})?")
        }
        _ => return None,
    })
}
