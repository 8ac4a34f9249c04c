//! The system's clocks, and threads on which a stranger's schema can do no harm.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use laguna_chat::{Compilation, Grammar, GrammarError, Host, Queue};

use crate::http::Readers;

const COMPILE_TIME_LIMIT: Duration = Duration::from_secs(5);
/// Compiling cannot be interrupted, so one that is given up runs on, but only so many at once.
const MAX_ABANDONED: usize = 2;
/// A schema is compiled by recursion, and an overflow would end the process.
const STACK_BYTES: usize = 64 << 20;

pub(crate) struct SystemHost {
    started: Instant,
    threads: Queue,
    max_threads: usize,
    time_limit: Duration,
}

impl SystemHost {
    pub(crate) fn new() -> Self {
        let max_threads = Readers::threads() + MAX_ABANDONED;
        let (started, threads) = (Instant::now(), Queue::default());
        Self { started, threads, max_threads, time_limit: COMPILE_TIME_LIMIT }
    }
}

impl Host for SystemHost {
    fn now(&self) -> Duration {
        self.started.elapsed()
    }

    fn date(&self) -> jiff::ZonedDateTime {
        jiff::ZonedDateTime::now()
    }

    fn compile(&self, compilation: Compilation) -> Result<Grammar, GrammarError> {
        let place = self.threads.join_within(self.max_threads).ok_or(GrammarError::Busy)?;
        let (report, result) = mpsc::channel();
        let compile = move || {
            let _place = place;
            compilation()
        };
        let thread = thread::Builder::new().name("grammar".to_owned()).stack_size(STACK_BYTES);
        thread.spawn(move || report.send(compile()).is_ok()).map_err(|_| GrammarError::Busy)?;
        result.recv_timeout(self.time_limit).map_err(|_| GrammarError::TooSlow(self.time_limit))?
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_compilation_is_given_up_and_keeps_its_thread() {
        let host = SystemHost { max_threads: 1, time_limit: Duration::ZERO, ..SystemHost::new() };
        let (_keep_compiling, compiling) = mpsc::channel::<()>();
        let slow =
            host.compile(Box::new(move || Err(compiling.recv().unwrap_err().to_string().into())));
        assert!(matches!(slow, Err(GrammarError::TooSlow(_))));
        assert!(matches!(host.compile(Box::new(|| unreachable!())), Err(GrammarError::Busy)));
    }
}
