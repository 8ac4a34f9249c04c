//! Pairs tools' results with their calls.
//!
//! Laguna's templates write no ids, so the model can tell whose result it reads only by its place.

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};

use super::messages::{Message, ToolCall};

/// Holds the place of a result that is missing, so that the next is not taken for it.
const NO_RESULT: &str = "[This call has no result.]";

/// Adjacent answers, and the messages up to the next one.
#[derive(Default)]
struct Turn<'a> {
    answers: Vec<&'a Message>,
    calls: Vec<(&'a ToolCall, Option<&'a Message>)>,
    /// Results whose id is absent, unknown or used up.
    strays: Vec<&'a Message>,
    /// `None` is the place of a result.
    others: VecDeque<Option<&'a Message>>,
}

/// The messages, with each result after the answer that has its call, in the order of the calls.
/// Other messages keep their places.
pub(super) fn in_order_of_calls(messages: &[Message]) -> Vec<Cow<'_, Message>> {
    let mut ordered = Vec::with_capacity(messages.len());
    for mut turn in turns(messages) {
        let mut results = turn.results().into_iter().peekable();
        ordered.extend(turn.answers.into_iter().map(Cow::Borrowed));
        for other in turn.others {
            while let Some(note) =
                results.next_if(|it| other.is_none() && matches!(it, Cow::Owned(_)))
            {
                ordered.push(note);
            }
            ordered.extend(other.map(Cow::Borrowed).or_else(|| results.next()));
        }
    }
    ordered
}

/// An id belongs to the latest turn that has it, whose calls with that id are answered in turn.
fn turns(messages: &[Message]) -> Vec<Turn<'_>> {
    let mut turns: Vec<Turn<'_>> = Vec::new();
    let mut open: HashMap<&str, (usize, VecDeque<usize>)> = HashMap::new();
    for run in messages.chunk_by(|one, next| one.is_assistant() || !next.is_assistant()) {
        let (now, mut turn) = (turns.len(), Turn::default());
        let (answers, others) = run.split_at(run.partition_point(Message::is_assistant));
        turn.answers.extend(answers);
        for call in answers.iter().flat_map(|answer| &answer.calls) {
            if let Some(id) = &call.id {
                let (owner, places) = open.entry(id).or_default();
                if std::mem::replace(owner, now) != now {
                    places.clear();
                }
                places.push_back(turn.calls.len());
            }
            turn.calls.push((call, None));
        }
        turns.push(turn);
        for message in others {
            if message.role != "tool" {
                turns[now].others.push_back(Some(message));
                continue;
            }
            let found = message.call_id.as_deref().and_then(|id| open.get_mut(id));
            let found = found.and_then(|(owner, places)| Some((*owner, places.pop_front()?)));
            match found {
                Some((owner, place)) => turns[owner].calls[place].1 = Some(message),
                None => turns[now].strays.push(message),
            }
            match found {
                Some((owner, _)) if owner != now => turns[owner].others.push_front(None),
                _ => turns[now].others.push_back(None),
            }
        }
    }
    turns
}

impl<'a> Turn<'a> {
    /// Borrowed, with an owned note for each gap. A stray goes to the first call that is left of
    /// the tool that it names, or else of any, or else to the end.
    fn results(&mut self) -> Vec<Cow<'a, Message>> {
        let mut open: HashMap<&str, VecDeque<_>> = HashMap::new();
        for (call, result) in self.calls.iter_mut().filter(|(_, result)| result.is_none()) {
            open.entry(&call.name).or_default().push_back(result);
        }
        self.strays.retain(|&stray| {
            let place = stray.name.as_deref().and_then(|name| open.get_mut(name)?.pop_front());
            place.map(|place| *place = Some(stray)).is_none()
        });

        let mut strays = self.strays.iter().copied();
        let mut results = Vec::new();
        for (call, result) in &self.calls {
            let note = || Cow::Owned(Message::tool_result(call.id.clone(), NO_RESULT));
            results.push(result.or_else(|| strays.next()).map_or_else(note, Cow::Borrowed));
        }
        results.extend(strays.map(Cow::Borrowed));
        results
    }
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
            ("ab b=2 c a=1 c=3", "|12|3"),
            ("ab a=1 . ? b=2 .", "|12.|."),
            ("a . b b=2 a=1", "|1.|2"),
            ("a . a a=1 a=2", "|.|12"),
            ("ab ?=2 c a=1", "|12|"),
        ] {
            assert_eq!(order(script), expected, "{script}");
        }
    }
}
