//! Turning fast paths off by hand, to time them or to get round a fault.

use laguna_compiler::FastPaths;
use laguna_device::DeviceError;

use crate::Result;

const VARIABLE: &str = "LAGUNA_CUDA_PLAIN";

/// `paths` without those that the environment names.
///
/// # Errors
///
/// If it names something else.
pub fn wanted_paths(mut paths: FastPaths) -> Result<FastPaths> {
    let asked = std::env::var_os(VARIABLE).unwrap_or_default();
    for name in asked.to_string_lossy().split(',').map(str::trim).filter(|name| !name.is_empty()) {
        let mut each = paths.each_mut();
        match each.iter_mut().find(|(known, _)| *known == name) {
            Some((_, is_on)) => **is_on = false,
            None if name == "all" => paths = FastPaths::NONE,
            None => {
                let known = each.map(|(known, _)| known).join(", ");
                return Err(DeviceError::new(format!(
                    "{VARIABLE} has {name:?}: use all, or some of these with commas between: {known}"
                )));
            }
        }
    }
    Ok(paths)
}
