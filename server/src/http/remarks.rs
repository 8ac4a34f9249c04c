//! Log lines about what is in requests. Clients choose the names in them, so they are bounded.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Mutex, PoisonError};

use super::fields::Fields;

const MAX_REMARKS: usize = 1024;
const MAX_NAME_CHARACTERS: usize = 64;

/// Like the log itself, it belongs to the process.
static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Agents send the same fields with every request, and one line is enough.
pub(super) fn say_once(remark: fmt::Arguments<'_>) {
    let remark = remark.to_string();
    let mut said = SAID.lock().unwrap_or_else(PoisonError::into_inner);
    if said.len() < MAX_REMARKS && said.insert(remark.clone()) {
        let is_last = said.len() == MAX_REMARKS;
        drop(said);
        tracing::warn!("{remark}");
        if is_last {
            tracing::warn!("that makes {MAX_REMARKS} remarks on requests; no more are logged");
        }
    }
}

/// Names each member that nobody has asked for.
pub(super) fn say_unread(fields: &Fields<'_>) {
    fields.unread().for_each(|name| say_no_effect(fields, name));
}

pub(super) fn say_no_effect(fields: &Fields<'_>, name: &str) {
    say_once(format_args!("the request field {} has no effect", quoted(&fields.param(name))));
}

pub(super) fn say_skipped_tool(kind: &str) {
    say_once(format_args!("a tool of type {} is skipped, since nothing runs it", quoted(kind)));
}

/// A client's name for something, made fit for the log.
pub(super) fn quoted(name: &str) -> String {
    let start = name.chars().take(MAX_NAME_CHARACTERS).flat_map(char::escape_debug);
    format!("`{}`", start.collect::<String>())
}
