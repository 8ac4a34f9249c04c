//! The viewer on the built-in model, already generating.

#[cfg(not(target_arch = "wasm32"))]
mod native;

#[cfg(not(target_arch = "wasm32"))]
fn main() -> std::process::ExitCode {
    native::main()
}

/// The page's scripts call what the library exports.
#[cfg(target_arch = "wasm32")]
fn main() {
    use laguna_viewer as _;
}
