//! wgpu reports a device that is lost during a wait by a panic. Here that becomes an error.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// Gives the message of a panic in `call`, which is not printed: it is no bug of ours.
///
/// What `call` touched must not be trusted after an error.
pub(super) fn catch<T>(call: impl FnOnce() -> T) -> Result<T, String> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let earlier = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            // Where panics abort, as in a browser, this is the only report.
            if cfg!(panic = "abort") || !IS_CATCHING.get() {
                earlier(info);
            }
        }));
    });
    IS_CATCHING.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(call));
    IS_CATCHING.set(false);
    outcome.map_err(|payload| {
        let message = payload.downcast_ref::<String>().map_or("wgpu failed", String::as_str);
        message.split_whitespace().collect::<Vec<_>>().join(" ")
    })
}
