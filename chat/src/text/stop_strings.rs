//! Finds stop strings in text that arrives in pieces.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use aho_corasick::automaton::{Automaton, StateID};
use aho_corasick::nfa::contiguous::NFA;
use aho_corasick::{Anchored, MatchKind};

/// Passes text through, holding back an ending that may turn out to start a stop string. Clones
/// share the automaton, which is all the cost of a long list.
#[derive(Clone, Default)]
pub(crate) struct StopStrings {
    search: Option<(Arc<Stops>, StateID)>,
    held: VecDeque<u8>,
}

struct Stops {
    automaton: NFA,
    /// By state: how many bytes of a stop string have matched. The most stands for any more, too.
    depths: Vec<u16>,
}

/// Text that is certain to precede any stop string.
#[derive(Debug, PartialEq)]
pub(crate) struct Released {
    pub(crate) text: String,
    /// The stop string that follows `text`, if one does.
    pub(crate) stop: Option<String>,
}

impl StopStrings {
    /// None of `stops` is empty.
    pub(crate) fn new(stops: &[impl AsRef<str>]) -> Self {
        if stops.is_empty() {
            return Self::default();
        }
        // Up to the first match, where the search ends, all kinds of automaton agree. But the usual
        // kind lists in each state all the stops that end there: a gigabyte, for some lists. This
        // kind lists one, if no two are equal.
        let stops: BTreeSet<&str> = stops.iter().map(AsRef::as_ref).collect();
        let mut builder = NFA::builder();
        builder.match_kind(MatchKind::LeftmostFirst).prefilter(false).dense_depth(1);
        let automaton = builder.build(&stops).expect("the stops have fewer than 2^31 states");
        let start = automaton.start_state(Anchored::No).expect("an NFA has both starts");
        let mut depths = vec![0; start.as_usize() + 1];
        for stop in stops {
            let mut state = start;
            for (byte, depth) in stop.bytes().zip(1_usize..) {
                state = automaton.next_state(Anchored::No, state, byte);
                if automaton.is_match(state) {
                    break;
                }
                depths.resize(depths.len().max(state.as_usize() + 1), 0);
                depths[state.as_usize()] = depth.try_into().unwrap_or(u16::MAX);
            }
        }
        depths.shrink_to_fit();
        Self { search: Some((Arc::new(Stops { automaton, depths }), start)), held: VecDeque::new() }
    }

    /// Of the stop strings that end first, the longest wins, however the text is cut into pieces.
    pub(crate) fn push(&mut self, piece: &str) -> Released {
        let Some((stops, state)) = &mut self.search else {
            return Released { text: piece.to_owned(), stop: None };
        };
        let Stops { automaton, depths } = &**stops;
        for byte in piece.bytes() {
            self.held.push_back(byte);
            *state = automaton.next_state(Anchored::No, *state, byte);
            if automaton.is_match(*state) {
                let length = automaton.pattern_len(automaton.match_pattern(*state, 0));
                return Released { text: self.release(length), stop: Some(self.finish()) };
            }
        }
        let depth = depths[state.as_usize()];
        let kept = if depth == u16::MAX { self.held.len() } else { depth.into() };
        Released { text: self.release(kept), stop: None }
    }

    /// What is still held. Any further text is passed through.
    pub(crate) fn finish(&mut self) -> String {
        self.search = None;
        self.release(0)
    }

    /// All that is held but the last `kept` bytes.
    fn release(&mut self, kept: usize) -> String {
        let bytes = self.held.drain(..self.held.len() - kept).collect();
        String::from_utf8(bytes).expect("a stop string starts where a character does")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(stops: &[&str], pieces: &[&str]) -> (String, Option<String>) {
        let (mut matcher, mut text) = (StopStrings::new(stops), String::new());
        for piece in pieces {
            let released = matcher.push(piece);
            text += &released.text;
            if released.stop.is_some() {
                return (text, released.stop);
            }
        }
        (text + &matcher.finish(), None)
    }

    #[test]
    fn the_result_does_not_depend_on_where_the_text_is_split() {
        let cases: [(&[&str], _, _, _); 4] = [
            (&["aab"], "xaaab!", "xa", Some("aab")),
            (&["éa", "zz"], "ééézéa", "éééz", Some("éa")),
            (&["abcd", "bc"], "abcd", "a", Some("bc")),
            (&["</end>"], "1 < 2 </en", "1 < 2 </en", None),
        ];
        for (stops, text, before, stop) in cases {
            for (split, _) in text.char_indices() {
                let result = run(stops, &[&text[..split], &text[split..]]);
                assert_eq!(result, (before.to_owned(), stop.map(str::to_owned)), "{text} {split}");
            }
        }
    }

    #[test]
    fn random_stops_end_and_hold_text_as_a_plain_search_does() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut text = |least, most| -> String {
            (0..random.usize(least..most)).filter_map(|_| random.choice(['a', 'b', 'é'])).collect()
        };
        for _ in 0..2000 {
            let stops = [text(1, 9), text(2, 7), text(3, 7), text(3, 9)];
            let (mut matcher, mut written, mut out) =
                (StopStrings::new(&stops), String::new(), String::new());
            for character in text(0, 30).chars() {
                written.push(character);
                let released = matcher.push(&character.to_string());
                out += &released.text;
                let ended = stops.iter().filter(|&stop| written.ends_with(stop));
                assert_eq!(released.stop.as_ref(), ended.max_by_key(|stop| stop.len()));
                if let Some(stop) = released.stop {
                    assert_eq!(out + &stop, written);
                    break;
                }
                let may_start = |&at: &usize| stops.iter().any(|it| it.starts_with(&written[at..]));
                let held = written.char_indices().map(|(at, _)| at).find(may_start);
                assert_eq!(out, written[..held.unwrap_or(written.len())], "{stops:?}");
            }
        }
    }

    #[test]
    fn the_longest_lists_take_at_most_24_bytes_for_each_of_theirs() {
        let nested = |index| match index {
            0..512 => "a".repeat(index + 1),
            _ => format!("{index}{}", "a".repeat(1020)),
        };
        let equal = |index| if index < 512 { "a".to_owned() } else { nested(index) };
        let distinct = |index| format!("{index:04}{}", "b".repeat(1020));
        for stop in [&nested as &dyn Fn(usize) -> String, &equal, &distinct] {
            let matcher = StopStrings::new(&(0..1024).map(stop).collect::<Vec<_>>());
            let (stops, _) = matcher.search.unwrap();
            let bytes = stops.automaton.memory_usage() + size_of_val(&stops.depths[..]);
            assert!(bytes <= 24 << 20, "{bytes}");
        }
    }

    #[test]
    fn only_a_possible_start_is_held() {
        let mut matcher = StopStrings::new(&["END"]);
        assert_eq!(matcher.push("the EN").text, "the ");
        assert_eq!(matcher.push("VY").text, "ENVY");
    }
}
