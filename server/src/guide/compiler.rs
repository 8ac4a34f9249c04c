//! Compiles grammars, within a time limit.

use std::fmt::Display;
use std::num::NonZero;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::TokEnv;
use llguidance::{Matcher, ParserFactory};

use super::grammar::{Calls, Format, lark};
use crate::queue::Queue;
use crate::vocabulary::Vocabulary;

const TIME_LIMIT: Duration = Duration::from_secs(5);
/// Compiling cannot be interrupted, so one that is given up runs on, but only so many at once.
const MAX_ABANDONED: usize = 2;
/// A schema is compiled by recursion, and an overflow would end the process.
const STACK_BYTES: usize = 64 << 20;
const MAX_REASON_BYTES: usize = 300;

#[derive(Debug)]
pub(crate) enum Refusal {
    /// With the reason.
    Invalid(String),
    /// Other requests' grammars take all the threads.
    Busy,
}

impl From<String> for Refusal {
    fn from(reason: String) -> Self {
        Self::Invalid(reason)
    }
}

pub(crate) struct Compiler {
    factory: Arc<ParserFactory>,
    threads: Queue,
    max_threads: usize,
}

impl Compiler {
    pub(crate) fn new(vocabulary: Arc<Vocabulary>) -> Result<Self, String> {
        let mut factory = ParserFactory::new_simple(&(vocabulary as TokEnv)).map_err(reason)?;
        // Otherwise its errors quote the answer so far, and its warnings go to standard error.
        factory.quiet().limits_mut().verbose_errors = false;
        // An object with the most properties allowed needs twice the default.
        factory.limits_mut().max_items_in_row = 5000;
        // The server reads one request on each core.
        let max_threads = thread::available_parallelism().map_or(2, NonZero::get) + MAX_ABANDONED;
        Ok(Self { factory: Arc::new(factory), threads: Queue::default(), max_threads })
    }

    /// A matcher for content in `format` or for `calls`, whichever are given.
    pub(crate) fn compile(
        &self,
        format: Option<&Format>,
        calls: Option<&Calls<'_>>,
    ) -> Result<Matcher, Refusal> {
        let with = |call_rules: Option<String>| self.matcher(lark(format, call_rules.as_deref())?);
        // A tool's schema is a hint to the model, and no reason to refuse a request.
        match calls.and_then(Calls::typed_rules).map(|rules| with(Some(rules))) {
            None | Some(Err(Refusal::Invalid(_))) => with(calls.map(Calls::untyped_rules)),
            Some(result) => result,
        }
    }

    fn matcher(&self, lark: String) -> Result<Matcher, Refusal> {
        let place = self.threads.join_within(self.max_threads).ok_or(Refusal::Busy)?;
        let (factory, (report, result)) = (self.factory.clone(), mpsc::channel());
        let compile = move || {
            let _place = place;
            let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark)));
            // Much of the work waits for the first mask, and would fall to the engine's thread.
            matcher.compute_mask_or_eos().map(|_| matcher).map_err(reason)
        };
        let thread = thread::Builder::new().name("grammar".to_owned()).stack_size(STACK_BYTES);
        thread.spawn(move || report.send(compile()).is_ok()).map_err(|_| Refusal::Busy)?;
        let too_slow = |_| format!("it did not compile within {TIME_LIMIT:?}");
        Ok(result.recv_timeout(TIME_LIMIT).map_err(too_slow)??)
    }
}

/// The start of one of llguidance's errors, which go on to quote the grammar.
pub(super) fn reason(error: impl Display) -> String {
    let error = error.to_string().replace("NoExtensionBias", "no text satisfies it");
    let line = error.lines().next().unwrap_or_default();
    // A position in the grammar means nothing to the client, who did not write it.
    let place = line.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    let line = place.map_or(line, |(_, rest)| rest);
    line[..line.floor_char_boundary(MAX_REASON_BYTES)].to_owned()
}
