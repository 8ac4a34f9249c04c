//! The flags of vLLM, SGLang and llama-server, so that their commands work after `laguna-rt serve`.
//!
//! They are rewritten before the arguments are parsed, which keeps them out of `--help`. A flag is
//! in one of three tables: `mapped.rs`, `ignored.txt` or `refused.txt`.

mod known;
mod mapped;
mod meanings;
mod samplers;
#[cfg(test)]
mod tests;
mod translation;
mod values;

use std::ffi::{OsStr, OsString};
use std::iter::Peekable;

use anyhow::{Context, Result, bail, ensure};
use clap::error::ErrorKind;

use known::{KnownFlags, Treatment, Values};
use mapped::Meaning;
use translation::{Command, Translation};

/// The process's arguments in our own terms. Exits as the parser does if a flag is misused. It sets
/// variables of the environment, so call it before any thread starts.
#[expect(unsafe_code)]
pub(crate) fn arguments() -> Vec<OsString> {
    let mut given: Vec<_> = std::env::args_os().collect();
    if given.get(1).is_none_or(|command| command != "serve") {
        return given;
    }
    let command = translate(given.split_off(2)).unwrap_or_else(|error| {
        clap::Error::raw(ErrorKind::InvalidValue, format!("{error:#}\n")).exit()
    });
    for (name, value) in command.variables {
        // SAFETY: this is the first thing that `main` does, so there is no other thread.
        unsafe { std::env::set_var(name, value) };
    }
    // The log's thread starts with its first line.
    command.notes.iter().for_each(|note| eprintln!("note: {note}"));
    given.extend(command.arguments);
    given
}

/// `given` is what follows `serve`.
fn translate(given: Vec<OsString>) -> Result<Command> {
    let (known, mut all) = (KnownFlags::new(), Translation::default());
    let (mut given, mut last) = (given.into_iter().peekable(), String::from("the model"));
    while let Some(argument) = given.next() {
        if argument == "--" {
            given.try_for_each(|model| all.name_model(model))?;
        } else if is_flag(&argument) {
            last = read_flag(&argument, &mut given, &known, &mut all)?;
        } else {
            // It is not repeated, since it may be a second API key.
            all.has_word_after_key |= last == mapped::API_KEY;
            let stray = || format!("there is a word too many after {last}");
            all.name_model(argument).with_context(stray)?;
        }
    }
    all.finish()
}

/// A negative number is a value.
fn is_flag(argument: &OsStr) -> bool {
    matches!(argument.as_encoded_bytes(), [b'-', next, ..] if *next == b'-' || next.is_ascii_alphabetic())
}

/// Takes the flag's values from `rest`, and gives its name.
fn read_flag(
    argument: &OsStr,
    rest: &mut Peekable<impl Iterator<Item = OsString>>,
    known: &KnownFlags,
    all: &mut Translation,
) -> Result<String> {
    let text = argument.to_str().context("a value that is not UTF-8 must be a word of its own")?;
    let (written, attached) =
        text.split_once('=').map_or((text, None), |(flag, value)| (flag, Some(value)));
    let (name, path) = match written.split_once('.') {
        Some((name, path)) if known.find(written).is_none() => (name, Some(path)),
        _ => (written, None),
    };
    let name = name.replace('_', "-");
    let Some((count, treatment)) = known.find(&name) else {
        let tip = known.most_like(&name).map(|known| format!("; did you mean {known}?"));
        bail!("unexpected argument '{written}'{}", tip.unwrap_or_default());
    };

    let mut values: Vec<OsString> = attached.map(OsString::from).into_iter().collect();
    let is_on_or_off = |next: &OsString| next.to_str().and_then(values::on_or_off).is_some();
    match count {
        Values::None => ensure!(values.is_empty(), "{name} takes no value"),
        _ if attached.is_some() => {}
        Values::One | Values::Optional => values.extend(rest.next_if(|next| !is_flag(next))),
        Values::OnOrOff => values.extend(rest.next_if(is_on_or_off)),
        Values::Several => values.extend(std::iter::from_fn(|| rest.next_if(|it| !is_flag(it)))),
    }
    let is_own_list = count == Values::Several && matches!(treatment, Treatment::Own { .. });
    ensure!(!values.is_empty() || (count != Values::One && !is_own_list), "{name} needs a value");

    match (treatment, path) {
        (Treatment::Ignored { reason }, _) => all.ignore(&name, reason),
        (Treatment::Refused { reason, neutral }, _) => {
            check_neutral(&values, neutral).map_err(|advice| {
                anyhow::anyhow!("{name} cannot be honoured: {reason}. {advice}")
            })?;
            all.ignore(&name, "");
        }
        (Treatment::Mapped(Meaning::Object(ours)), Some(path)) => {
            all.merge(ours, &values::dotted(path, &values[0].to_string_lossy()));
        }
        (_, Some(_)) => bail!("{name} is not a JSON object, so it has no key as in {written}"),
        (Treatment::Own { .. }, None) if count == Values::None => all.switch_on(&name),
        (Treatment::Own { adds_up: true }, None) => values.iter().for_each(|it| all.add(&name, it)),
        (Treatment::Own { adds_up: false }, None) => all.set(&name, values.pop()),
        (Treatment::Mapped(meaning), None) => {
            all.apply(&name, meaning, &values).with_context(|| format!("invalid {name}"))?;
        }
    }
    Ok(name)
}

/// The error is advice.
fn check_neutral(given: &[OsString], neutral: Option<&str>) -> Result<(), String> {
    let mut neutral = neutral.into_iter().flat_map(|values| values.split('|'));
    let advice = match neutral.clone().find(|value| !value.is_empty()) {
        Some(value) => format!("Leave it out, or set it to {value}"),
        None => "Leave it out".to_owned(),
    };
    let given = given.first().and_then(|value| value.to_str());
    given.filter(|given| neutral.any(|value| values::is_same(given, value))).map(drop).ok_or(advice)
}
