//! Compiles grammars, wherever the host has that done.

use std::fmt::Display;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::TokEnv;
use llguidance::{Matcher, ParserFactory};

use super::grammar::{Calls, Format, lark};
use crate::host::{Compilation, Grammar, GrammarError, Host};
use crate::vocabulary::Vocabulary;

const MAX_REASON_BYTES: usize = 300;

pub(crate) struct Compiler {
    factory: Arc<ParserFactory>,
}

impl Compiler {
    pub(crate) fn new(vocabulary: Arc<Vocabulary>) -> Result<Self, String> {
        let mut factory = ParserFactory::new_simple(&(vocabulary as TokEnv)).map_err(reason)?;
        // Otherwise its errors quote the answer so far, and its warnings go to standard error.
        factory.quiet().limits_mut().verbose_errors = false;
        // An object with the most properties allowed needs twice the default.
        factory.limits_mut().max_items_in_row = 5000;
        Ok(Self { factory: Arc::new(factory) })
    }

    /// A grammar for content in `format` or for `calls`, whichever are given.
    pub(crate) fn compile(
        &self,
        format: Option<&Format>,
        calls: Option<&Calls<'_>>,
        host: &dyn Host,
    ) -> Result<Grammar, GrammarError> {
        let with = |call_rules: Option<String>| {
            host.compile(self.compilation(lark(format, call_rules.as_deref())?))
        };
        // A tool's schema is a hint to the model, and no reason to refuse a request.
        match calls.and_then(Calls::typed_rules).map(|rules| with(Some(rules))) {
            None | Some(Err(GrammarError::Invalid(_))) => with(calls.map(Calls::untyped_rules)),
            Some(result) => result,
        }
    }

    fn compilation(&self, lark: String) -> Compilation {
        let factory = self.factory.clone();
        Box::new(move || {
            let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark)));
            // Much of the work waits for the first mask, and would fall to the engine's step.
            matcher.compute_mask_or_eos().map_err(reason)?;
            Ok(Grammar(matcher))
        })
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
