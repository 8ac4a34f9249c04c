//! The parameters with which a kernel asks for the weights that come after it.

use std::mem::offset_of;

use laguna_compiler::plan::Stretch;
use laguna_compiler::step::Header;

use super::parameters::Parameters;

/// Declares the function `prefetch_weights`. It takes a thread's index among all that call it, and
/// their number.
pub(super) fn declare(parameters: &mut Parameters, stretches: &[Stretch]) {
    let mut calls = String::new();
    for (index, stretch) in stretches.iter().enumerate() {
        let name = format!("stretch{index}");
        parameters.buffer(&name, "const unsigned char", stretch.buffer);
        parameters.word(&format!("{name}_offset"), stretch.offset as u32);
        parameters.word(&format!("{name}_bytes"), stretch.bytes);
        calls +=
            &format!("prefetch_stretch({name} + {name}_offset, {name}_bytes, thread, threads); ");
    }
    let wanted = offset_of!(Header, prefetch) / 4;
    parameters.local(format!(
        "const auto prefetch_weights = [&](unsigned thread, unsigned threads) {{ if (step[{wanted}] != 0) {{ {calls}}} }};"
    ));
}
