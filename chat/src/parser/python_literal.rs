//! Reads a Python literal, which models sometimes write in place of JSON.

use super::quoting::quote;
use super::tags::skip_space;

/// Keeps the recursion within any thread's stack.
const MAX_DEPTH: usize = 128;

/// `None` if `text` is not a literal, or one that JSON cannot hold.
pub(super) fn to_json(text: &str) -> Option<String> {
    let mut reader = Reader(text);
    let json = reader.value(0)?;
    skip_space(reader.0).is_empty().then_some(json)
}

/// Holds the text that is still unread.
struct Reader<'a>(&'a str);

impl Reader<'_> {
    fn eat(&mut self, token: &str) -> bool {
        self.0 = skip_space(self.0);
        self.0.strip_prefix(token).map(|rest| self.0 = rest).is_some()
    }

    fn value(&mut self, depth: usize) -> Option<String> {
        if depth > MAX_DEPTH {
            return None;
        }
        for (python, json) in [("True", "true"), ("False", "false"), ("None", "null")] {
            if self.eat(python) {
                return Some(json.to_owned());
            }
        }
        if let Some(delimiter) = ["'''", "\"\"\"", "'", "\""].into_iter().find(|it| self.eat(it)) {
            return self.string(delimiter).map(|text| quote(&text));
        }
        if self.eat("{") {
            let (members, _) = self.items("}", |reader| reader.member(depth + 1))?;
            return Some(format!("{{{}}}", members.join(", ")));
        }
        for (open, close) in [("[", "]"), ("(", ")")] {
            if self.eat(open) {
                let (mut items, has_comma) = self.items(close, |reader| reader.value(depth + 1))?;
                let only_groups = open == "(" && items.len() == 1 && !has_comma;
                return if only_groups {
                    items.pop()
                } else {
                    Some(format!("[{}]", items.join(", ")))
                };
            }
        }
        self.number()
    }

    /// The items up to `close`, and whether a comma follows the last.
    fn items(
        &mut self,
        close: &str,
        item: impl Fn(&mut Self) -> Option<String>,
    ) -> Option<(Vec<String>, bool)> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(",") {
                return self.eat(close).then_some((items, false));
            }
        }
        Some((items, true))
    }

    fn member(&mut self, depth: usize) -> Option<String> {
        let key = self.value(depth).filter(|key| !key.starts_with(['[', '{']))?;
        let key = if key.starts_with('"') { key } else { quote(&key) };
        self.eat(":").then_some(())?;
        Some(format!("{key}: {}", self.value(depth)?))
    }

    fn string(&mut self, delimiter: &str) -> Option<String> {
        let mut text = String::new();
        while !self.0.starts_with(delimiter) {
            match self.next()? {
                '\\' => self.escaped(&mut text)?,
                '\n' if delimiter.len() == 1 => return None,
                character => text.push(character),
            }
        }
        self.0 = &self.0[delimiter.len()..];
        Some(text)
    }

    fn escaped(&mut self, text: &mut String) -> Option<()> {
        let octal = self.0.bytes().take(3).take_while(|byte| matches!(byte, b'0'..=b'7')).count();
        if octal > 0 {
            text.push(self.code_point(octal, 8)?);
            return Some(());
        }
        match self.next()? {
            '\n' => {}
            'a' => text.push('\x07'),
            'b' => text.push('\x08'),
            'f' => text.push('\x0c'),
            'n' => text.push('\n'),
            'r' => text.push('\r'),
            't' => text.push('\t'),
            'v' => text.push('\x0b'),
            'x' => text.push(self.code_point(2, 16)?),
            'u' => text.push(self.code_point(4, 16)?),
            'U' => text.push(self.code_point(8, 16)?),
            character @ ('\\' | '\'' | '"') => text.push(character),
            character => text.extend(['\\', character]),
        }
        Some(())
    }

    fn code_point(&mut self, digits: usize, radix: u32) -> Option<char> {
        let code =
            (0..digits).try_fold(0, |code, _| Some(code * radix + self.next()?.to_digit(radix)?));
        char::from_u32(code?)
    }

    fn next(&mut self) -> Option<char> {
        let character = self.0.chars().next()?;
        self.0 = &self.0[character.len_utf8()..];
        Some(character)
    }

    fn number(&mut self) -> Option<String> {
        let sign = if !self.eat("+") && self.eat("-") { "-" } else { "" };
        let text = skip_space(self.0);
        self.0 =
            text.trim_start_matches(|it: char| it.is_ascii_alphanumeric() || "._+-".contains(it));
        let word = &text[..text.len() - self.0.len()];
        if !word.starts_with(|it: char| it.is_ascii_digit() || it == '.') || word.ends_with('_') {
            return None;
        }
        let word = word.replace('_', "").to_ascii_lowercase();
        for (prefix, radix) in [("0x", 16), ("0o", 8), ("0b", 2)] {
            if let Some(digits) = word.strip_prefix(prefix) {
                return Some(format!("{sign}{}", u128::from_str_radix(digits, radix).ok()?));
            }
        }
        if word.bytes().all(|byte| byte.is_ascii_digit()) {
            return (word == "0" || !word.starts_with('0')).then(|| format!("{sign}{word}"));
        }
        let number = word.parse::<f64>().ok().filter(|number| number.is_finite())?;
        Some(format!("{sign}{number:?}"))
    }
}
