//! The command that `plan` ends with, where the one that it was given does not fit.

use laguna_runtime::Advice;

/// What `serve` does not take, or is better left to find out, with whether each has a value.
const ONLY_FOR_PLANS: [(&str, bool); 6] = [
    ("--rig", true),
    ("--host-memory", true),
    ("--rows", true),
    ("--measured", true),
    ("--emit", true),
    ("--no-fuse", false),
];

/// `given` is what follows `plan`. The command `serves` if the model is a checkpoint that stays as it is.
pub(super) fn that_fits(
    given: impl Iterator<Item = String>,
    advice: &Advice,
    serves: bool,
) -> String {
    let file = advice.file_type.map(|it| ("--weights", it.name.to_owned()));
    let added: Vec<_> = file.into_iter().chain(advice.flags.iter().cloned()).collect();
    let serves = serves && advice.file_type.is_none();
    let mut dropped = vec![("--json", false), ("--context", true)];
    dropped.extend(added.iter().map(|&(flag, _)| (flag, true)));
    dropped.extend(ONLY_FOR_PLANS.iter().filter(|_| serves));

    let mut words = vec!["laguna-rt".to_owned(), if serves { "serve" } else { "plan" }.to_owned()];
    let mut given = given.filter(|word| word != "--");
    while let Some(word) = given.next() {
        let name = word.split_once('=').map_or(&word[..], |(name, _)| name);
        match dropped.iter().find(|&&(flag, _)| flag == name) {
            Some(&(_, true)) if name == word => _ = given.next(),
            Some(_) => {}
            None => words.push(word),
        }
    }
    words.extend(added.into_iter().flat_map(|(flag, value)| [flag.to_owned(), value]));
    shlex::try_join(words.iter().map(String::as_str)).expect("no argument holds a nul")
}
