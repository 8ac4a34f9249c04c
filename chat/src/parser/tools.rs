//! The tools that a request offers, as the parser needs them.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound::{Included, Unbounded};
use std::sync::OnceLock;

use minijinja::Value;

use super::schema::{Types, listed_keys};
use super::tags::is_callable;
use crate::template::Tool;

/// What a request lets the model do with a tool.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Access {
    /// It writes the arguments as it likes, so it may slip.
    Free,
    /// A grammar holds its calls to their schema. A repair could break that, so there is none.
    Held,
    /// The tool is only in the prompt.
    Barred,
}

/// A request's tools, by name.
pub struct Schemas(BTreeMap<String, Offered>);

pub(crate) struct Offered {
    pub(crate) access: Access,
    pub(crate) is_strict: bool,
    pub(crate) parameters: Value,
    /// Each type is found once, because a schema may be large and a turn may have many pairs.
    keys: OnceLock<HashMap<String, OnceLock<Types>>>,
    other_keys: OnceLock<Types>,
}

impl Schemas {
    pub fn new(tools: &[Tool]) -> Self {
        Self::with_access(tools, |_| Access::Free)
    }

    pub(crate) fn with_access(tools: &[Tool], access: impl Fn(&Tool) -> Access) -> Self {
        let mut all = BTreeMap::new();
        for tool in tools.iter().filter(|tool| is_callable(tool.name())) {
            // The first of two with one name wins.
            all.entry(tool.name().to_owned()).or_insert_with(|| Offered {
                access: access(tool),
                is_strict: tool.needs_its_whole_schema(),
                parameters: tool.parameters(),
                keys: OnceLock::new(),
                other_keys: OnceLock::new(),
            });
        }
        Self(all)
    }

    /// In the order of their names.
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &Offered)> {
        self.0.iter().map(|(name, tool)| (name.as_str(), tool))
    }

    /// Whether a guide watches the turn's calls.
    pub(crate) fn is_guided(&self) -> bool {
        self.0.values().any(|tool| tool.access != Access::Free)
    }

    pub(super) fn get(&self, name: &str) -> Option<&Offered> {
        self.0.get(name)
    }

    pub(super) fn repairable(&self, name: &str) -> Option<&Offered> {
        self.get(name).filter(|tool| tool.access == Access::Free)
    }

    pub(super) fn has_name_from(&self, start: &str) -> bool {
        let mut later = self.0.range::<str, _>((Included(start), Unbounded));
        later.next().is_some_and(|(name, _)| name.starts_with(start))
    }
}

impl Offered {
    pub(super) fn has_key(&self, key: &str) -> bool {
        self.keys().contains_key(key)
    }

    pub(super) fn types_of(&self, key: &str) -> Types {
        let types = self.keys().get(key).unwrap_or(&self.other_keys);
        *types.get_or_init(|| Types::of_argument(&self.parameters, key))
    }

    fn keys(&self) -> &HashMap<String, OnceLock<Types>> {
        let unknown = |key| (key, OnceLock::new());
        self.keys.get_or_init(|| listed_keys(&self.parameters).into_iter().map(unknown).collect())
    }
}
