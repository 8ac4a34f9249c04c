//! Which knobs were being tried when a process ended. A candidate may reset the driver or hang the
//! machine, and would otherwise do so at every start.

use super::Files;

const EXTENSION: &str = "trying";

pub(super) struct Marks<'a> {
    files: &'a Files,
    /// The names that earlier processes left, each on a line.
    left: String,
}

impl<'a> Marks<'a> {
    pub(super) fn read(files: &'a Files) -> Self {
        let left = files.read(EXTENSION).and_then(|file| String::from_utf8(file).ok());
        Self { files, left: left.unwrap_or_default() }
    }

    pub(super) fn left(&self) -> impl Iterator<Item = &str> {
        self.left.lines()
    }

    /// Runs `trial` under a mark of this name.
    pub(super) async fn during<T>(&self, name: &str, trial: impl Future<Output = T>) -> T {
        self.write(&format!("{}{name}\n", self.left));
        let outcome = trial.await;
        self.write(&self.left);
        outcome
    }

    fn write(&self, names: &str) {
        let Files { cache, version, .. } = self.files;
        cache.write_durably(&self.files.name(EXTENSION), version, names.as_bytes());
    }
}
