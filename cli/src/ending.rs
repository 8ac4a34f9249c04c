//! Two ways for the process to end that the standard library does not offer.
#![expect(unsafe_code)]

/// Ends the process without running exit handlers. A driver's would free what a loading thread is
/// still using, and a hung driver can block in its own, so that no supervisor would restart us.
pub(crate) fn exit_at_once(status: u8) -> ! {
    // SAFETY: it takes no pointer, and may be called at any time, in a signal handler too.
    unsafe { libc::_exit(status.into()) }
}

/// Reading a mapped file beyond its end raises SIGBUS, which would end the process without a word.
#[cfg(unix)]
pub(crate) fn explain_unreadable_mappings() {
    extern "C" fn explain(_: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        const MESSAGE: &str = "error: a file of the model was cut short or became unreadable while it was \
                               loading (SIGBUS); let what is writing it finish, or check its disk, and start again\n";
        // SAFETY: under SA_SIGINFO the system passes a valid `info`. `write` may be called in a signal
        // handler, and is given a constant with its length.
        unsafe {
            if matches!((*info).si_code, libc::BUS_ADRERR | libc::BUS_OBJERR) {
                libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
                exit_at_once(1);
            }
            // Any other cause is a bug, which should leave its core dump.
            libc::signal(libc::SIGBUS, libc::SIG_DFL);
            libc::raise(libc::SIGBUS);
        }
    }
    // SAFETY: zeroes are a valid `sigaction`, and the handler has the form that SA_SIGINFO asks for.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = explain as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, std::ptr::null_mut());
    }
}
