//! From one schema to its grammar. The result depends on the schema alone, never on the time taken.

use std::collections::HashSet;
use std::fmt::Display;

use llguidance::api::TopLevelGrammar;
use llguidance::earley::CGrammar;
use llguidance::{Matcher, ParserFactory};
use serde_json::{Map, Value, json};

use super::arguments::Arguments;
use super::relax::{Losses, Relaxing};
use super::schema::{check_bytes, each_schema, json_rule, prepare, standalone};

const MAX_REASON_BYTES: usize = 300;
/// A symbol with its name and its rules.
const SYMBOL_BYTES: usize = 256;

/// What the content must be.
pub struct Format {
    pub schema: Map<String, Value>,
    /// Whether a keyword that cannot be enforced is an error, rather than ignored.
    pub is_strict: bool,
}

/// A grammar at its start. Requests share it, and each use of it is a copy.
pub(crate) struct Compiled {
    matcher: Matcher,
    /// About how much memory it takes.
    pub(super) bytes: usize,
    pub(super) losses: Losses,
}

impl Compiled {
    pub(super) fn format(
        factory: &ParserFactory,
        mut schema: Value,
        is_strict: bool,
    ) -> Result<Self, String> {
        prepare(&mut schema);
        let exact = Self::json(factory, schema.clone(), false);
        if is_strict {
            return exact;
        }
        let losses = ["keywords that cannot be enforced"].into();
        exact.or_else(|_| Ok(Self { losses, ..Self::json(factory, schema, true)? }))
    }

    /// The arguments of a tool whose schema is `sent`, and the end of its call.
    pub(super) fn tool(
        factory: &ParserFactory,
        sent: &minijinja::Value,
        is_strict: bool,
        gap: &'static str,
    ) -> Result<Self, String> {
        let mut schema = serde_json::to_value(sent).map_err(reason)?;
        if !schema.is_object() {
            schema = json!({});
        }
        prepare(&mut schema);
        each_schema(&mut schema, &mut |keywords| drop(keywords.shift_remove("description")));
        let compile = |schema: &Value| {
            // This finds every keyword that cannot be enforced.
            Self::json(factory, standalone(schema.clone(), schema)?, false)?;
            Self::new(factory, Arguments { schema, sent, gap }.lark()?)
        };
        let exact = compile(&schema);
        if is_strict || exact.is_ok() {
            return exact;
        }
        // Any other tool's schema is a hint to the model, and no reason to refuse a request.
        let compiles = |schema| Self::json(factory, schema, false).is_ok();
        let mut relaxing = Relaxing { schema, losses: Losses::new(), compiles: &compiles };
        relaxing.drop_keywords();
        let relaxed = compile(&relaxing.schema)
            .or_else(|_| {
                relaxing.drop_arguments(|schema| compile(schema).is_ok());
                compile(&relaxing.schema)
            })
            .or_else(|_| {
                relaxing.drop_all();
                compile(&relaxing.schema)
            })?;
        Ok(Self { losses: relaxing.losses, ..relaxed })
    }

    fn json(factory: &ParserFactory, schema: Value, is_lenient: bool) -> Result<Self, String> {
        check_bytes(schema.to_string().len())?;
        Self::new(factory, format!("start: {}\n", json_rule(schema, is_lenient)?))
    }

    fn new(factory: &ParserFactory, lark: String) -> Result<Self, String> {
        let parser = factory.create_parser(TopLevelGrammar::from_lark(lark)).map_err(reason)?;
        let grammar = parser.parser.grammar();
        // The grammar and the lexer each have the expressions.
        let bytes = 2 * parser.parser.lexer_stats().num_bytes + SYMBOL_BYTES * symbols(grammar);
        let mut matcher = Matcher::new(Ok(parser));
        // Much of the work waits for the first mask, and would fall to the engine's step.
        matcher.compute_mask_or_eos().map_err(reason)?;
        Ok(Self { matcher, bytes, losses: Losses::new() })
    }

    /// With a lexer of its own, because that grows with use and has limits.
    pub(super) fn start(&self) -> Matcher {
        self.matcher.deep_clone()
    }
}

fn symbols(grammar: &CGrammar) -> usize {
    let (mut seen, mut unread) = (HashSet::new(), vec![grammar.start()]);
    while let Some(symbol) = unread.pop() {
        let parts = grammar.rules_of(symbol).iter().flat_map(|&rule| grammar.rule_rhs(rule).0);
        unread.extend(parts.filter(|part| seen.insert(part.as_index())));
    }
    seen.len()
}

/// The start of one of llguidance's errors, which go on to quote the grammar.
pub(super) fn reason(error: impl Display) -> String {
    let error = error.to_string().replace("NoExtensionBias", "no text satisfies it");
    let line = error.lines().next().unwrap_or_default();
    // A position in the grammar means nothing to the client, who did not write it.
    let place = line.strip_prefix("at ").and_then(|rest| rest.split_once("): "));
    let line = place.map_or(line, |(_, rest)| rest);
    if line.contains("oneOf constraints are not supported") {
        return "a value may fit several branches of a `oneOf`; use `anyOf`".to_owned();
    }
    // The cause of this one comes after a quotation of the pattern.
    let cause =
        error.lines().find(|it| line.ends_with("parse error:") && it.starts_with("error: "));
    let line = cause.map_or(line.to_owned(), |cause| format!("a pattern has an {cause}"));
    line[..line.floor_char_boundary(MAX_REASON_BYTES)].to_owned()
}
