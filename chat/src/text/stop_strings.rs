//! Finds stop strings in text that arrives in pieces.

use std::sync::Arc;

/// Passes text through, holding back an ending that may turn out to start a stop string.
pub(crate) struct StopStrings {
    /// None of them is empty.
    stops: Arc<[String]>,
    held: String,
}

/// Text that is certain to precede any stop string.
#[derive(Debug, PartialEq)]
pub(crate) struct Released {
    pub(crate) text: String,
    /// The stop string that follows `text`, if one does.
    pub(crate) stop: Option<String>,
}

impl StopStrings {
    pub(crate) fn new(stops: Arc<[String]>) -> Self {
        Self { stops, held: String::new() }
    }

    pub(crate) fn push(&mut self, piece: &str) -> Released {
        let mut text = std::mem::take(&mut self.held) + piece;
        let matches = self.stops.iter().filter_map(|stop| Some((text.find(stop.as_str())?, stop)));
        // The one that ends first is the one that would win if the text came a character at a time.
        if let Some((start, stop)) =
            matches.min_by_key(|&(start, stop)| (start + stop.len(), start))
        {
            text.truncate(start);
            return Released { text, stop: Some(stop.clone()) };
        }
        let may_start_a_stop =
            |&start: &usize| self.stops.iter().any(|stop| stop.starts_with(&text[start..]));
        if let Some(start) = text.char_indices().map(|(start, _)| start).find(may_start_a_stop) {
            self.held = text.split_off(start);
        }
        Released { text, stop: None }
    }

    /// What is still held when the text ends without a stop string.
    pub(crate) fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matcher(stops: &[&str]) -> StopStrings {
        StopStrings::new(stops.iter().map(|&stop| stop.to_owned()).collect())
    }

    fn run(stops: &[&str], pieces: &[&str]) -> (String, Option<String>) {
        let (mut matcher, mut text) = (matcher(stops), String::new());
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
    fn only_a_possible_start_is_held() {
        let mut matcher = matcher(&["END"]);
        assert_eq!(matcher.push("the EN").text, "the ");
        assert_eq!(matcher.push("VY").text, "ENVY");
    }
}
