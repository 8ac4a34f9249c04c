//! Pairs tools' results with their calls.
//!
//! Laguna's templates write no ids, so the model can tell whose result it reads only by its place.

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};

use super::messages::{Message, ToolCall};

/// Holds the place of a result that is missing, so that the next is not taken for it.
const NO_RESULT: &str = "[This call has no result.]";

/// The messages, with the results between two answers in the order of the first one's calls.
/// Other messages keep their places.
pub(super) fn in_order_of_calls(messages: &[Message]) -> Vec<Cow<'_, Message>> {
    let (mut ordered, mut calls) = (Vec::with_capacity(messages.len()), Vec::new());
    for run in messages.chunk_by(|one, next| one.is_assistant() == next.is_assistant()) {
        let mut results = paired(&calls, run).into_iter().peekable();
        for message in run {
            if is_result(message) {
                while let Some(note) = results.next_if(|it| matches!(it, Cow::Owned(_))) {
                    ordered.push(note);
                }
                ordered.extend(results.next());
            } else {
                ordered.push(Cow::Borrowed(message));
            }
        }
        calls = run.iter().flat_map(|message| &message.calls).collect();
    }
    ordered
}

fn is_result(message: &Message) -> bool {
    message.role == "tool"
}

/// The results in `run`, borrowed, with an owned note for each gap before the last of them.
/// Calls that share an id are answered in turn. A result whose id is absent, unknown or used up
/// goes to the first call that is left, or else to the end.
fn paired<'a>(calls: &[&ToolCall], run: &'a [Message]) -> Vec<Cow<'a, Message>> {
    let mut open: HashMap<&str, VecDeque<usize>> = HashMap::new();
    for (place, call) in calls.iter().enumerate() {
        if let Some(id) = &call.id {
            open.entry(id).or_default().push_back(place);
        }
    }
    let (mut places, mut strays) = (vec![None; calls.len()], VecDeque::new());
    for result in run.iter().filter(|message| is_result(message)) {
        match result.call_id.as_deref().and_then(|id| open.get_mut(id)?.pop_front()) {
            Some(place) => places[place] = Some(result),
            None => strays.push_back(result),
        }
    }
    places.iter_mut().filter(|it| it.is_none()).for_each(|place| *place = strays.pop_front());
    places.truncate(places.iter().rposition(Option::is_some).map_or(0, |last| last + 1));

    let answers = places.into_iter().zip(calls).map(|(result, call)| match result {
        Some(result) => Cow::Borrowed(result),
        None => Cow::Owned(Message::tool_result(call.id.clone(), NO_RESULT)),
    });
    answers.chain(strays.into_iter().map(Cow::Borrowed)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In `script`, `ab` is an answer with the calls a and b, `a=1` is a's result, `?` stands for
    /// no id, and `.` is the user.
    fn order(script: &str) -> String {
        let id = |letter: char| (letter != '?').then(|| letter.to_string());
        let message = |word: &str| match word.split_once('=') {
            Some((call, text)) => Message::tool_result(call.chars().next().and_then(id), text),
            None if word == "." => Message::text("user", "."),
            None => {
                let mut answer = Message::text("assistant", "|");
                word.chars().for_each(|call| answer.append_call(id(call), "f".into(), None));
                answer
            }
        };
        let messages: Vec<_> = script.split(' ').map(message).collect();
        let ordered = in_order_of_calls(&messages);
        ordered.iter().map(|message| message.content.replace(NO_RESULT, "-")).collect()
    }

    #[test]
    fn results_follow_their_calls() {
        for (script, expected) in [
            ("abc c=3 a=1 b=2", "|123"),
            ("ab b=2 . a=1 .", "|1.2."),
            ("a b b=2 a=1", "||12"),
            ("ab b=2 a=1 ba a=4 b=3", "|12|34"),
            ("aba b=2 a=1 a=3", "|123"),
            ("abc c=3 ?=1 x=2", "|123"),
            ("?? ?=1 ?=2", "|12"),
            ("ab x=3 b=2 a=1 a=4", "|1234"),
            ("abcd c=3", "|--3"),
            ("a . b b=1", "|.|1"),
            ("b=1 a=2", "12"),
        ] {
            assert_eq!(order(script), expected, "{script}");
        }
    }
}
