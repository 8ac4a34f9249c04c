//! Standard output, for text that a model or a file has had a hand in.

use std::io::{self, IsTerminal, Stdout, Write};

use laguna_chat::visible;

/// A terminal is shown control characters as text. A pipe or a file gets them as they are.
pub(crate) struct Output(Stdout);

pub(crate) fn stdout() -> Output {
    Output(io::stdout())
}

impl Write for Output {
    /// `bytes` are whole characters.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.is_terminal() {
            self.0.write_all(visible(&String::from_utf8_lossy(bytes)).as_bytes())?;
        } else {
            self.0.write_all(bytes)?;
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
