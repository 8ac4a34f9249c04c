//! What a user calls a model.

use std::fmt;
use std::path::Path;

use serde_json::{Map, Value};

use crate::checkpoint::gguf;
use crate::checkpoint::overrides::Overrides;
use crate::{LoadError, builtin};

/// A path, a built-in name, or a huggingface.co id and perhaps its revision. A string converts to
/// it.
///
/// ```no_run
/// use laguna_runtime::{ModelFiles, ModelName};
///
/// let files = ModelFiles::locate(ModelName::new("ORG/REPO:Q4_K_M", Some("v1.0")))?;
/// # Ok::<(), laguna_runtime::LoadError>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ModelName<'a> {
    text: &'a str,
    revision: Option<&'a str>,
    overrides: Option<&'a Map<String, Value>>,
}

/// A model in a repository on the hub.
#[derive(Clone, Copy)]
pub(super) struct HubName<'a> {
    /// `ORG/REPO`.
    pub id: &'a str,
    /// Picks a GGUF.
    pub tag: Option<&'a str>,
    pub revision: Option<&'a str>,
}

impl<'a> ModelName<'a> {
    /// `revision` is a branch, tag or commit, and `main` by default. Only an id can have one:
    /// locating anything else with a revision is an error.
    pub fn new(name: &'a str, revision: Option<&'a str>) -> Self {
        Self { text: name, revision, overrides: None }
    }

    /// The model with `keys` in place of those of its config. Its drafter keeps its own.
    #[doc(hidden)]
    pub fn overriding(self, keys: Option<&'a Map<String, Value>>) -> Self {
        Self { overrides: keys, ..self }
    }

    pub(in crate::checkpoint) fn overrides(self) -> Overrides {
        self.overrides.map(Overrides::new).unwrap_or_default()
    }

    pub(super) fn has_overrides(self) -> bool {
        self.overrides.is_some()
    }

    /// This model's drafter. With no revision of its own, one in the same repository has this
    /// model's.
    pub fn drafter(self, name: &'a str, revision: Option<&'a str>) -> Self {
        let drafter = Self::new(name, revision);
        let repositories = self.on_hub().zip(drafter.on_hub());
        let is_together = repositories.is_some_and(|(own, drafters)| own.id == drafters.id);
        Self::new(name, revision.or(self.revision.filter(|_| is_together)))
    }

    pub(in crate::checkpoint) fn text(self) -> &'a str {
        self.text
    }

    pub(super) fn is_local(self) -> bool {
        self.text == builtin::NAME || Path::new(self.text).exists()
    }

    /// `None` unless it has the form of an id, and nothing on this machine has that name.
    pub(super) fn on_hub(self) -> Option<HubName<'a>> {
        let Self { text, revision, .. } = self;
        let (id, tag) = text.split_once(':').map_or((text, None), |(id, tag)| (id, Some(tag)));
        let is_word = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let is_id = id.split_once('/').is_some_and(|(org, repo)| is_word(org) && is_word(repo));
        let is_file_name = tag.is_none() && gguf::has_extension(text);
        (is_id && !is_file_name && !self.is_local()).then_some(HubName { id, tag, revision })
    }

    /// For a name that is not an id.
    pub(in crate::checkpoint) fn expect_no_revision(self) -> Result<(), LoadError> {
        let Self { text, revision: Some(revision), .. } = self else { return Ok(()) };
        let what =
            if self.is_local() { "is on this machine" } else { "is not a huggingface.co id" };
        Err(LoadError(format!(
            "{text} {what}, so it has no revision `{revision}`; only a download can have one"
        )))
    }
}

impl<'a, Text: AsRef<str> + ?Sized> From<&'a Text> for ModelName<'a> {
    fn from(name: &'a Text) -> Self {
        Self::new(name.as_ref(), None)
    }
}

impl fmt::Display for HubName<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.id)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        self.revision.iter().try_for_each(|revision| write!(f, " at revision {revision}"))
    }
}
