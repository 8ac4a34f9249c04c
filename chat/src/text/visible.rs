//! Text that a terminal shows, and does not obey.

/// Writes each control character but a newline or a tab as JSON would, such as `\u001b`.
pub fn visible(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            shown += &format!("\\u{:04x}", u32::from(character));
        } else {
            shown.push(character);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_control_characters_change() {
        let shown = super::visible("a\x1b]0;é\x07\r\n\t\0\x7f\u{9b}🌊\\");
        assert_eq!(shown, "a\\u001b]0;é\\u0007\\u000d\n\t\\u0000\\u007f\\u009b🌊\\");
    }
}
