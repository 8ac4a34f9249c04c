//! Every flag that `serve` takes, from the tables and from our own parser.

use std::collections::BTreeMap;

use clap::CommandFactory;

use super::mapped::{MAPPED, Meaning};

/// How alike two names must be, from 0 to 1, for one to be suggested.
const LEAST_LIKENESS: f64 = 0.6;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Values {
    None,
    One,
    /// One, if a value follows.
    Optional,
    /// One, if a word such as `on` follows.
    OnOrOff,
    Several,
}

#[derive(Clone, Copy)]
pub(super) enum Treatment {
    /// `adds_up` says that a second one does not replace the first.
    Own {
        adds_up: bool,
    },
    Mapped(Meaning),
    /// The reason may be empty.
    Ignored {
        reason: &'static str,
    },
    /// Unless its value is one of `neutral`, which has `|` between them.
    Refused {
        reason: &'static str,
        neutral: Option<&'static str>,
    },
}

pub(super) type Flag = (Values, Treatment);

pub(super) struct KnownFlags(BTreeMap<String, Flag>);

impl KnownFlags {
    /// Of two entries for one name, the later counts.
    pub(super) fn new() -> Self {
        Self(foreign().into_iter().chain(own()).chain(mapped()).collect())
    }

    /// A flag without a value may also be negated, which asks for nothing that we lack.
    pub(super) fn find(&self, name: &str) -> Option<Flag> {
        let plain = name.replacen("--no-", "--", 1);
        let opposites = [
            plain.replacen("--enable-", "--disable-", 1),
            plain.replacen("--disable-", "--enable-", 1),
        ];
        let is_foreign_switch = |name: &String| {
            use Treatment::{Ignored, Refused};
            matches!(self.0.get(name), Some((Values::None, Ignored { .. } | Refused { .. })))
        };
        let is_negation = is_foreign_switch(&plain) || opposites.iter().any(is_foreign_switch);
        let negated = is_negation.then_some((Values::None, Treatment::Ignored { reason: "" }));
        self.0.get(name).copied().or(negated)
    }

    pub(super) fn most_like(&self, name: &str) -> Option<&str> {
        let likeness = |known: &str| {
            strsim::normalized_damerau_levenshtein(known.trim_matches('-'), name.trim_matches('-'))
        };
        let all = self.0.keys().map(|known| (likeness(known), known.as_str()));
        let best = all.max_by(|a, b| a.0.total_cmp(&b.0));
        best.filter(|&(likeness, _)| likeness >= LEAST_LIKENESS).map(|(_, known)| known)
    }
}

pub(super) fn own() -> Vec<(String, Flag)> {
    let mut cli = crate::Cli::command();
    cli.build();
    let serve = cli.find_subcommand("serve").expect("it is one of the commands");
    let names = |argument: &clap::Arg| {
        let values = match argument.get_num_args().map_or(0, |range| range.max_values()) {
            0 => Values::None,
            1 => Values::One,
            _ => Values::Several,
        };
        let adds_up = matches!(argument.get_action(), clap::ArgAction::Append);
        let long = argument.get_long().map(|long| format!("--{long}"));
        let names = long.into_iter().chain(argument.get_short().map(|short| format!("-{short}")));
        names.map(move |name| (name, (values, Treatment::Own { adds_up })))
    };
    serve.get_arguments().flat_map(names).collect()
}

pub(super) fn mapped() -> impl Iterator<Item = (String, Flag)> {
    MAPPED.iter().flat_map(|&(names, meaning)| {
        let values = match meaning {
            Meaning::Switch(_)
            | Meaning::Differs(_)
            | Meaning::Offline
            | Meaning::PreserveReasoning(_) => Values::None,
            Meaning::Variable(_) => Values::Optional,
            Meaning::Reasoning => Values::OnOrOff,
            Meaning::SuppressedTokens => Values::Several,
            _ => Values::One,
        };
        names.split(' ').map(move |name| (name.to_owned(), (values, Treatment::Mapped(meaning))))
    })
}

/// Those that are not honoured. `refused.txt` describes the notation.
pub(super) fn foreign() -> Vec<(String, Flag)> {
    let (mut flags, mut reason) = (Vec::new(), "");
    for (table, is_refused) in
        [(include_str!("ignored.txt"), false), (include_str!("refused.txt"), true)]
    {
        for line in table.lines().filter(|line| !line.starts_with('#')) {
            if let Some(heading) = line.strip_prefix('[') {
                reason = heading.trim_end_matches(']');
                continue;
            }
            for entry in line.split_whitespace() {
                let (name, mark) =
                    entry.split_at(entry.find(['=', '!', '?', '+']).unwrap_or(entry.len()));
                let values = match mark {
                    "!" => Values::None,
                    "?" => Values::OnOrOff,
                    "+" => Values::Several,
                    _ => Values::One,
                };
                let treatment = match is_refused {
                    true => Treatment::Refused { reason, neutral: mark.strip_prefix('=') },
                    false => Treatment::Ignored { reason },
                };
                flags.push((name.to_owned(), (values, treatment)));
            }
        }
    }
    flags
}
