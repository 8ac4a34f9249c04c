//! The ways in which a call may begin: the format's own, and the slips that name an offered tool.

use super::ahead::{Ahead, Found, Miss, Otherwise, require};
use super::tags::{CALL, CALL_END, KEY, VALUE};
use super::tools::{Offered, Schemas};

#[derive(Clone, Copy)]
pub(super) enum Head<'a> {
    /// Pairs follow the tool's name.
    Markup(&'a str),
    /// An object follows, which holds the name too if none came before it.
    Json(Option<&'a str>),
}

pub(super) fn head<'a>(at: Ahead<'a>, tools: &Schemas) -> Found<(Head<'a>, Ahead<'a>)> {
    let rest = at.tag(CALL)?;
    let slipped = || slipped_head(rest.strays(|at| at.tag(CALL))?, tools);
    plain_name(rest).map(|(name, rest)| (Head::Markup(name), rest)).otherwise(slipped)
}

/// The name after the opening tag of a well-formed call.
pub(super) fn plain_name(at: Ahead<'_>) -> Found<(&str, Ahead<'_>)> {
    let (name, rest) = at.space().name()?;
    rest.one_of(&[KEY, CALL_END]).map(|_| (name, rest))
}

/// A call whose opening tag is missing, or is the closing one.
pub(super) fn bare_head<'a>(at: Ahead<'a>, tools: &Schemas) -> Found<(Head<'a>, Ahead<'a>)> {
    let start = at.maybe(CALL_END)?.space();
    let (name, rest) = match start.name() {
        // Other text is not held back.
        Err(Miss::NotYet) if !tools.has_name_from(start.text) => return Err(Miss::Never),
        found => found?,
    };
    let tool = tools.repairable(name).ok_or(Miss::Never)?;
    known_key(rest.tag(KEY)?.space(), |key| tool.has_key(key))?;
    Ok((Head::Markup(name), rest))
}

/// The turn ends, or goes on to an offered tool, which shows that the call before is over.
pub(super) fn after_a_call<'a>(at: Ahead<'a>, tools: &Schemas) -> Found<Ahead<'a>> {
    let at = at.space();
    let next_call = || match head(at, tools)?.0 {
        Head::Markup(name) => tools.get(name).map(|_| at).ok_or(Miss::Never),
        Head::Json(_) => Ok(at),
    };
    let swapped_end = || at.tag(CALL)?.end_of_turn();
    at.end_of_turn().otherwise(next_call).otherwise(swapped_end)
}

/// A key that `is_known`, with any tag of a pair after it.
pub(super) fn known_key(at: Ahead<'_>, is_known: impl Fn(&str) -> bool) -> Found<Ahead<'_>> {
    let (key, rest) = at.key()?;
    require(is_known(key))?;
    rest.argument_tag().map(|_| rest)
}

/// Whatever tags of a pair come first, the call goes on to its end or to a key that `is_known`.
pub(super) fn goes_on(at: Ahead<'_>, is_known: impl Fn(&str) -> bool) -> Found<Ahead<'_>> {
    let rest = at.argument_tags()?;
    rest.tag(CALL_END).otherwise(|| known_key(rest, is_known))
}

fn slipped_head<'a>(at: Ahead<'a>, tools: &Schemas) -> Found<(Head<'a>, Ahead<'a>)> {
    if let Some(object) = object_start(at).optional()? {
        return Ok((Head::Json(None), object));
    }
    let (word, rest) = at.name()?;
    let markup = (Head::Markup(word), rest);
    let only_doubled = require(tools.get(word).is_some()).and_then(|()| plain_name(at));
    let after_the_name = |tool: &Offered| {
        let object = object_start(rest.strays(|at| Ok(at.one_of(&["(", VALUE])?.1))?);
        let pairs = || goes_on(rest, |key| tool.has_key(key)).map(|_| markup);
        object.map(|object| (Head::Json(Some(word)), object)).otherwise(pairs)
    };
    // Without the tag between them, the name and the first key are one word.
    let joined = || {
        let fits = |&length: &usize| {
            tools.repairable(&word[..length]).is_some_and(|tool| tool.has_key(&word[length..]))
        };
        rest.argument_tag()?;
        let mut lengths = (1..word.len()).filter(fits);
        match (lengths.next(), lengths.next()) {
            (Some(length), None) => Ok((Head::Markup(&word[..length]), at.skip(length))),
            _ => Err(Miss::Never),
        }
    };
    (only_doubled.map(|_| markup))
        .otherwise(|| tools.repairable(word).ok_or(Miss::Never).and_then(after_the_name))
        .otherwise(joined)
}

/// The text from the brace of an object, which may be in a code fence.
fn object_start(at: Ahead<'_>) -> Found<Ahead<'_>> {
    let fenced = at.tag("```").and_then(|rest| rest.maybe("json"));
    let object = fenced.otherwise(|| Ok(at))?.space();
    object.tag("{")?.space().one_of(&["\"", "'", "}"]).map(|_| object)
}
