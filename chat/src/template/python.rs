//! A Jinja environment that behaves like the one in transformers.

use jiff::ZonedDateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::tojson::tojson;

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_unknown_method_callback(call_method);
    environment.add_filter("tojson", tojson);
    environment.add_filter("trim", |state: &mut State, text: Value, characters: Option<Value>| {
        call_method(state, &Value::from(text.to_string()), "strip", characters.as_slice())
    });
    environment.add_function("raise_exception", |message: String| -> Result<Value, Error> {
        Err(Error::new(ErrorKind::InvalidOperation, message))
    });
    Ok(environment)
}

/// A function that writes `date` in the format that it is given.
pub(super) fn strftime(date: ZonedDateTime) -> Value {
    Value::from_function(move |format: &str| {
        jiff::fmt::strtime::format(format, &date)
            .map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))
    })
}

/// Makes a template's source into what minijinja can compile to the same output.
pub(super) fn translate(source: &str) -> String {
    // Jinja reads every kind of line ending as a newline.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    // `{% generation %}` marks the assistant's text for training. Its own `if` renders the same.
    let tags = source.split("{%").enumerate().map(|(index, rest)| {
        let tag = rest.split_once("%}").filter(|_| index > 0).map(|(tag, _)| tag);
        match tag.map(|tag| tag.trim_matches(['-', '+']).trim()) {
            Some(name @ "generation") => rest.replacen(name, "if true", 1),
            Some(name @ "endgeneration") => rest.replacen(name, "endif", 1),
            _ => rest.to_owned(),
        }
    });
    tags.collect::<Vec<_>>().join("{%")
}

/// Python's whitespace is Unicode's and the four separator controls.
fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\u{1c}'..='\u{1f}').contains(&character)
}

fn call_method(
    state: &mut State,
    value: &Value,
    method: &str,
    arguments: &[Value],
) -> Result<Value, Error> {
    match (value.as_str(), method, arguments) {
        (Some(text), "strip", []) => Ok(text.trim_matches(is_space).into()),
        (Some(text), "lstrip", []) => Ok(text.trim_start_matches(is_space).into()),
        (Some(text), "rstrip", []) => Ok(text.trim_end_matches(is_space).into()),
        (Some(text), "split", []) => {
            Ok(text.split(is_space).filter(|word| !word.is_empty()).collect())
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
    }
}
