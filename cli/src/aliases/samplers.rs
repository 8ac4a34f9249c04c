//! llama-server's list of samplers, which gives their order and turns the others off.

use anyhow::{Context, Result, ensure};

use Sampler::{MinP, Penalties, Temperature, TopK, TopP};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sampler {
    Penalties,
    Temperature,
    TopK,
    TopP,
    MinP,
}

/// In the order in which they act.
pub(super) const OURS: [Sampler; 5] = [Penalties, Temperature, TopK, TopP, MinP];
/// llama-server's default.
const THEIRS: [Sampler; 5] = [Penalties, TopK, TopP, MinP, Temperature];

/// Each with its letter and its names. Those that we lack do nothing, since the flags and fields
/// that would turn them on are refused.
const KNOWN: [(&str, &str, Option<Sampler>); 11] = [
    ("e", "penalties", Some(Penalties)),
    ("t", "temperature temp", Some(Temperature)),
    ("k", "top_k", Some(TopK)),
    ("p", "top_p nucleus", Some(TopP)),
    ("m", "min_p", Some(MinP)),
    ("d", "dry", None),
    ("s", "top_n_sigma", None),
    ("y", "typ_p typ typical typical_p", None),
    ("x", "xtc", None),
    ("a", "adaptive_p", None),
    ("f", "tfs_z tfs", None),
];

impl Sampler {
    pub(super) fn name(self) -> &'static str {
        match self {
            Penalties => "penalties",
            Temperature => "temperature",
            TopK => "top_k",
            TopP => "top_p",
            MinP => "min_p",
        }
    }

    /// Each with the value that turns it off.
    pub(super) fn flags(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Penalties => &[
                ("--repetition-penalty", "1"),
                ("--presence-penalty", "0"),
                ("--frequency-penalty", "0"),
            ],
            Temperature => &[("--temperature", "1")],
            TopK => &[("--top-k", "0")],
            TopP => &[("--top-p", "1")],
            MinP => &[("--min-p", "0")],
        }
    }
}

/// Those in the list that we have.
pub(super) fn read(text: &str, are_letters: bool) -> Result<Vec<Sampler>> {
    let words = text.split(if are_letters { "" } else { ";" }).map(str::trim);
    let samplers = words.filter(|word| !word.is_empty()).map(|word| {
        let spelt = word.to_lowercase().replace('-', "_");
        let known = KNOWN.into_iter().find(|&(letter, names, _)| {
            (if are_letters { letter } else { names }).split(' ').any(|name| name == spelt)
        });
        Ok(known.with_context(|| format!("the sampler {word} is not implemented"))?.2)
    });
    samplers.filter_map(Result::transpose).collect()
}

/// Their default order says no more than a command without a list does, so it gets only a note.
pub(super) fn check_order(listed: &[Sampler]) -> Result<Option<String>> {
    let follows = |order: [Sampler; 5]| {
        let mut order = order.iter();
        listed.iter().all(|sampler| order.any(|it| it == sampler))
    };
    let reason = format!("the order of the samplers is {}", OURS.map(Sampler::name).join(";"));
    ensure!(follows(OURS) || follows(THEIRS), "--samplers cannot be honoured: {reason}");
    Ok((!follows(OURS)).then(|| format!("the temperature does not come last: {reason}")))
}
