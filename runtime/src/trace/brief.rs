//! Writes measured numbers with four significant digits, which halves a trace.

use serde::Serializer;

/// JSON has no NaN or infinity, and serde_json's `null` for them could not be read back.
fn rounded(value: f32) -> f32 {
    if !value.is_normal() {
        return 0.0;
    }
    let scale = 10f64.powi(3 - value.abs().log10().floor() as i32);
    (((f64::from(value) * scale).round() / scale) as f32).clamp(f32::MIN, f32::MAX)
}

pub(super) fn one<S: Serializer>(value: &f32, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f32(rounded(*value))
}

pub(super) fn all<S: Serializer>(values: &[f32], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(values.iter().copied().map(rounded))
}

pub(super) fn is_zero(value: &f32) -> bool {
    *value == 0.0
}
