//! Has a request's grammars compiled by the host, and keeps them: agents send the same every turn.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use llguidance::ParserFactory;
use llguidance::toktrie::TokEnv;
use lru::LruCache;
use serde_json::Value;

use super::grammar::{Compiled, Format, reason};
use crate::error::{ChatError, ChatErrorKind};
use crate::host::{Grammar, GrammarError, Host};
use crate::parser::{Access, Schemas};
use crate::vocabulary::Vocabulary;

/// For the grammars that are kept, for those of one request's tools, and for those that requests
/// still use after they left the cache. A small tool takes about 160 KiB.
const MAX_BYTES: usize = 256 << 20;
/// For all of a request's tools. What was compiled by then is kept, so a second try gets further.
const TOOLS_TIME_LIMIT: Duration = Duration::from_secs(30);
const MAX_LOGGED_TOOLS: usize = 8;

pub(crate) struct Compiler {
    factory: Arc<ParserFactory>,
    host: Arc<dyn Host>,
    cache: Mutex<Cache>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Source {
    schema: String,
    is_strict: bool,
    /// A format has none.
    gap: Option<&'static str>,
}

struct Cache {
    grammars: LruCache<Source, Arc<Compiled>>,
    bytes: usize,
    evicted: Vec<(Weak<Compiled>, usize)>,
}

impl Compiler {
    pub(crate) fn new(vocabulary: Arc<Vocabulary>, host: Arc<dyn Host>) -> Result<Self, String> {
        let mut factory = ParserFactory::new_simple(&(vocabulary as TokEnv)).map_err(reason)?;
        // Otherwise its errors quote the answer so far, and its warnings go to standard error.
        factory.quiet().limits_mut().verbose_errors = false;
        // An object with the most properties allowed needs twice the default.
        factory.limits_mut().max_items_in_row = 5000;
        let cache =
            Mutex::new(Cache { grammars: LruCache::unbounded(), bytes: 0, evicted: Vec::new() });
        Ok(Self { factory: Arc::new(factory), host, cache })
    }

    /// `param` is the field that `format` came from.
    pub(crate) fn format(&self, format: &Format, param: &str) -> Result<Arc<Compiled>, ChatError> {
        let (schema, is_strict) = (Value::from(format.schema.clone()), format.is_strict);
        let source = Source { schema: schema.to_string(), is_strict, gap: None };
        let (grammar, is_new) = self
            .get(&source, move |factory| Compiled::format(factory, schema, is_strict))
            .map_err(|error| refusal(error, param, ""))?;
        if is_new && !grammar.losses.is_empty() {
            tracing::warn!("a response format that is not strict has keywords that are ignored");
        }
        Ok(grammar)
    }

    /// The grammars of the tools that are held to their schemas, by name.
    pub(crate) fn tools<'a>(
        &self,
        tools: &'a Schemas,
        gap: &'static str,
    ) -> Result<HashMap<&'a str, Arc<Compiled>>, ChatError> {
        let (mut grammars, mut bytes, mut relaxed) = (HashMap::new(), 0, Vec::new());
        let started = self.host.now();
        let mut held = tools.iter().filter(|(_, tool)| tool.access == Access::Held);
        let result = held.try_for_each(|(name, tool)| {
            let refuse = |error| refusal(error, "tools", &format!("the schema of `{name}`: "));
            if self.host.now().saturating_sub(started) > TOOLS_TIME_LIMIT {
                return Err(refuse(GrammarError::Busy));
            }
            let (sent, is_strict) = (tool.parameters.clone(), tool.is_strict);
            let schema = serde_json::to_string(&sent).map_err(|it| refuse(reason(it).into()))?;
            let source = Source { schema, is_strict, gap: Some(gap) };
            let compile = move |factory: &_| Compiled::tool(factory, &sent, is_strict, gap);
            let (grammar, is_new) = self.get(&source, compile).map_err(refuse)?;
            if is_new && !grammar.losses.is_empty() {
                let losses = Vec::from_iter(grammar.losses.iter().copied());
                relaxed.push(format!("`{name}` ({})", losses.join(", ")));
            }
            bytes += grammar.bytes;
            if bytes > MAX_BYTES {
                let why = format!("their grammars take more than {} MiB", MAX_BYTES >> 20);
                return Err(ChatError::cannot_apply("tools", &why));
            }
            grammars.insert(name, grammar);
            Ok(())
        });
        if !relaxed.is_empty() {
            let (count, first) = (relaxed.len(), &relaxed[..relaxed.len().min(MAX_LOGGED_TOOLS)]);
            tracing::warn!(
                "tools whose schemas are not enforced in full: {count}: {}",
                first.join(", ")
            );
        }
        result.map(|()| grammars)
    }

    /// The grammar of `source`, and whether it had to be compiled.
    fn get(
        &self,
        source: &Source,
        compile: impl FnOnce(&ParserFactory) -> Result<Compiled, String> + Send + 'static,
    ) -> Result<(Arc<Compiled>, bool), GrammarError> {
        let cache = || self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(grammar) = cache().grammars.get(source) {
            return Ok((grammar.clone(), false));
        }
        if cache().evicted_bytes() > MAX_BYTES {
            return Err(GrammarError::Busy);
        }
        let factory = self.factory.clone();
        let Grammar(grammar) =
            self.host.compile(Box::new(move || Ok(Grammar(Arc::new(compile(&factory)?)))))?;
        let is_new = cache().keep(source, &grammar);
        Ok((grammar, is_new))
    }
}

impl Cache {
    fn evicted_bytes(&mut self) -> usize {
        self.evicted.retain(|(grammar, _)| grammar.strong_count() > 0);
        self.evicted.iter().map(|(_, bytes)| bytes).sum()
    }

    /// False if another request was quicker.
    fn keep(&mut self, source: &Source, grammar: &Arc<Compiled>) -> bool {
        if self.grammars.contains(source) {
            return false;
        }
        self.grammars.put(source.clone(), grammar.clone());
        self.bytes += source.schema.len() + grammar.bytes;
        while self.bytes > MAX_BYTES
            && let Some((source, grammar)) = self.grammars.pop_lru()
        {
            self.bytes -= source.schema.len() + grammar.bytes;
            self.evicted.push((Arc::downgrade(&grammar), grammar.bytes));
        }
        true
    }
}

/// `subject` says which schema in the field `param` is meant.
fn refusal(error: GrammarError, param: &str, subject: &str) -> ChatError {
    let reason = match error {
        GrammarError::Invalid(reason) => reason,
        GrammarError::TooSlow(limit) => format!("it did not compile within {limit:?}"),
        GrammarError::Busy => {
            let error = ChatError::new(param, "Too many schemas are being compiled.");
            return error.of_kind(ChatErrorKind::Busy);
        }
    };
    ChatError::cannot_apply(param, &format!("{subject}{reason}"))
}
