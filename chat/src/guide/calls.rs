//! Follows a call's opening tag and its name byte by byte, up to where that tool's grammar starts.

use std::collections::HashMap;
use std::sync::Arc;

use super::grammar::Compiled;
use super::spell;
use crate::error::ChatError;
use crate::parser::{Access, CALL, SPACE, Schemas, is_name_byte};

/// The tools that the model may call.
pub(crate) struct Calls {
    /// At least one, in the order of their names. A tool that has no grammar takes any arguments.
    tools: Vec<(String, Option<Arc<Compiled>>)>,
    /// Whether anything else may follow the tag too.
    is_open: bool,
}

/// A place in the answer that is in no grammar.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Spot {
    /// With how many bytes of the opening tag the text ends.
    Text(usize),
    /// Right after that tag. What may follow depends on whether it opens a call.
    Tag,
    /// After `length` bytes of a name, with which the tools `first..end` start.
    Name { first: usize, end: usize, length: usize },
}

impl Calls {
    pub(crate) fn new(
        tools: &Schemas,
        mut grammars: HashMap<&str, Arc<Compiled>>,
        is_open: bool,
    ) -> Result<Self, ChatError> {
        let allowed = tools.iter().filter(|(_, tool)| tool.access != Access::Barred);
        let tools = Vec::from_iter(allowed.map(|(name, _)| (name.into(), grammars.remove(name))));
        if tools.is_empty() {
            let message =
                "To be called, a tool needs a name of 1 to 128 letters, digits and `_.:/-`.";
            return Err(ChatError::new("tools", message));
        }
        Ok(Self { tools, is_open })
    }

    pub(super) fn any_name(&self) -> &str {
        &self.tools[0].0
    }

    pub(super) fn before_name(&self) -> Spot {
        Spot::Name { first: 0, end: self.tools.len(), length: 0 }
    }

    /// The grammar of the tool whose whole name ends at `spot`.
    pub(super) fn grammar_at(&self, spot: Spot) -> Option<&Compiled> {
        let Spot::Name { first, length, .. } = spot else { return None };
        let (name, grammar) = &self.tools[first];
        grammar.as_deref().filter(|_| name.len() == length)
    }

    /// Where a token's `bytes` lead. `None` if they are not allowed, or run on into what has rules
    /// of its own: those start with a token.
    pub(super) fn after(&self, spot: Spot, bytes: &[u8]) -> Option<Spot> {
        bytes.iter().try_fold(spot, |spot, &byte| self.step(spot, byte))
    }

    fn step(&self, spot: Spot, byte: u8) -> Option<Spot> {
        let text = |spelled| Some(spell(CALL, spelled, &[byte]).map_or(Spot::Tag, Spot::Text));
        let (first, end, length) = match spot {
            Spot::Text(spelled) => return text(spelled),
            Spot::Tag => return None,
            Spot::Name { first, end, length } => (first, end, length),
        };
        if is_name_byte(byte) {
            let count = |before: u8| {
                let is_before =
                    |name: &str| name.as_bytes().get(length).is_none_or(|&it| it < before);
                first + self.tools[first..end].partition_point(|(name, _)| is_before(name))
            };
            let (first, end) = (count(byte), count(byte + 1));
            let name = (first < end).then_some(Spot::Name { first, end, length: length + 1 });
            return name.or(text(0).filter(|_| self.is_open));
        }
        match (length, &self.tools[first]) {
            (0, _) if self.is_open && SPACE.contains(&byte.into()) => Some(spot),
            // A call in JSON could name any tool, and get round its grammar.
            (0, _) if byte == b'{' => None,
            (_, (name, grammar)) if name.len() == length => text(0).filter(|_| grammar.is_none()),
            _ => text(0).filter(|_| self.is_open),
        }
    }
}
