//! A model cut down to what has the same kernels: a layer of each kind, with a small vocabulary.
//!
//! Widths, heads and the count of experts stay, as they choose the kernels' forms. Only a few of
//! many experts get weights. The drafter is left out: a wrong draft costs time, and changes no token.

use std::collections::HashMap;
use std::rc::Rc;

use laguna_compiler::Options;
use laguna_compiler::config::{Gate, Mlp, ModelConfig};
use laguna_compiler::format::Format;
use laguna_compiler::plan::{Family, Plan};
use laguna_compiler::step::DECODE_ROWS;
use laguna_compiler::tensors::{Matrix, Role};

use super::Case;

/// Each layer takes the CPU some hundred megabytes, and some GGUF files have dozens of kinds.
const MOST_LAYERS: usize = 4;
/// Enough rows of the head, and of a dense layer, to fill a card as the whole ones do.
const VOCAB: u32 = 4096;
const DENSE_WIDTH_FOR_EACH_CARD: u32 = 2048;
/// What a dense layer loses is a multiple of every format's blocks.
const WIDTH_UNIT: u32 = 256;
/// A prefill plan's size chooses its tiles, but only its active rows cost the CPU anything.
const MOST_PREFILL_ROWS: u32 = 1024;
const ACTIVE_PREFILL_ROWS: u32 = 40;
const LONGEST_HISTORY: u32 = 1024;

/// A model that is about to be loaded, and how it was compiled.
#[derive(Clone, Copy)]
pub struct Loading<'a> {
    pub config: &'a ModelConfig,
    pub matrices: &'a [Matrix],
    /// For each matrix.
    pub formats: &'a [Format],
    pub options: &'a Options,
    pub plans: &'a [Plan],
}

/// Something about a layer that its kernels depend on.
#[derive(Clone, PartialEq)]
enum Trait {
    Attention {
        heads: u32,
        window: Option<u32>,
        gate: Gate,
    },
    Mlp(Mlp),
    /// A matrix's last name, and whether it is a routed expert's.
    Stored(String, bool, Format),
}

/// The layer of a matrix, if it is in one, and its name there.
fn place(module: &str) -> (Option<usize>, &str) {
    let within = module.strip_prefix("model.layers.").and_then(|rest| rest.split_once('.'));
    within.map_or((None, module), |(layer, name)| (layer.parse().ok(), name))
}

impl Loading<'_> {
    fn stored(&self) -> impl Iterator<Item = (Option<usize>, &str, Format)> {
        let all = self.matrices.iter().zip(self.formats);
        all.filter(|(matrix, _)| matrix.role == Role::Target).map(|(matrix, &format)| {
            let (layer, name) = place(&matrix.module);
            (layer, name, format)
        })
    }

    /// Few layers, in their order, that have most between them. Kinds of layer come before formats.
    fn typical_layers(&self) -> Vec<usize> {
        let kinds = self.config.layers.iter().map(|layer| {
            let (heads, window, gate) = (layer.heads, layer.window, layer.gate);
            vec![Trait::Attention { heads, window, gate }, Trait::Mlp(layer.mlp)]
        });
        let mut unseen: Vec<Vec<Trait>> = kinds.collect();
        for (layer, name, format) in self.stored() {
            let last_name = name.rsplit('.').next().unwrap_or(name);
            let stored = Trait::Stored(last_name.into(), name.contains(".experts."), format);
            if let Some(layer) = layer.filter(|&layer| !unseen[layer].contains(&stored)) {
                unseen[layer].push(stored);
            }
        }
        let worth = |traits: &[Trait]| {
            (traits.iter().filter(|it| !matches!(it, Trait::Stored(..))).count(), traits.len())
        };
        let mut chosen = Vec::new();
        while chosen.len() < MOST_LAYERS
            && let Some(best) = (0..unseen.len()).rev().max_by_key(|&layer| worth(&unseen[layer]))
            && !unseen[best].is_empty()
        {
            let seen = unseen[best].clone();
            unseen.iter_mut().for_each(|traits| traits.retain(|it| !seen.contains(it)));
            chosen.push(best);
        }
        chosen.sort_unstable();
        chosen
    }

    fn config_of(&self, layers: &[usize]) -> ModelConfig {
        let mut config = self.config.clone();
        config.vocab = config.vocab.min(VOCAB);
        config.layers = layers.iter().map(|&layer| self.config.layers[layer].clone()).collect();
        for layer in &mut config.layers {
            if let Mlp::Dense { width } = &mut layer.mlp {
                let spare =
                    width.saturating_sub(DENSE_WIDTH_FOR_EACH_CARD * self.options.layout.tensor);
                *width -= spare / WIDTH_UNIT * WIDTH_UNIT;
            }
        }
        config
    }

    /// One row, both sizes of tile in decode, and prefill. The first sequence has outgrown the window.
    pub(super) fn cases(&self) -> Vec<Case> {
        let layers = self.typical_layers();
        let config = self.config_of(&layers);
        let renamed = self.stored().filter_map(|(layer, name, format)| {
            let Some(layer) = layer else { return Some((name.to_owned(), format)) };
            Some((format!("model.layers.{}.{name}", layers.binary_search(&layer).ok()?), format))
        });
        let formats: Rc<HashMap<String, Format>> = Rc::new(renamed.collect());

        let window = config.layers.iter().filter_map(|layer| layer.window).max();
        let start = window.unwrap_or(64).min(LONGEST_HISTORY) + 37;
        let rows = |count| start..start + count;
        let mut steps = vec![
            ("one row", Family::Decode, 1, vec![rows(1)]),
            ("a few rows", Family::Decode, DECODE_ROWS / 2, vec![rows(4), 0..1]),
            ("many rows", Family::Decode, DECODE_ROWS, vec![rows(9)]),
        ];
        let prefills = self.plans.iter().filter(|plan| plan.shape.family == Family::Prefill);
        if let Some(most) = prefills.map(|plan| plan.shape.rows).max() {
            let active = vec![rows(most.min(ACTIVE_PREFILL_ROWS))];
            steps.push(("prefill", Family::Prefill, most.min(MOST_PREFILL_ROWS), active));
        }
        let case = |(name, family, rows, segments)| {
            let formats = formats.clone();
            Case {
                format: Box::new(move |matrix| formats[&matrix.module]),
                cache_element: self.options.cache_element,
                fuse: self.options.fuse,
                rounds: self.options.round_inputs,
                rounded: self.options.rounded,
                tensor: self.options.layout.tensor,
                subnormal_scales: true,
                spares_rounding: true,
                rows,
                ..Case::of(name, config.clone(), family, segments)
            }
        };
        steps.into_iter().map(case).collect()
    }
}

#[cfg(test)]
mod tests {
    use laguna_compiler::Model;
    use laguna_compiler::config::dimensions;

    use super::*;
    use crate::check::state::options;

    #[test]
    fn s_is_cut_down_to_its_kinds_of_layer_and_keeps_their_formats() {
        let config = ModelConfig::parse(&dimensions::config("s-2.1").unwrap()).unwrap();
        let model = Model::new(&config, None).unwrap();
        let matrices = &model.tensors().matrices;
        let odd = |matrix: &Matrix| matrix.module == "model.layers.30.self_attn.v_proj";
        let options = &options(&Case::of("", config.clone(), Family::Decode, Some(0..1)));
        for (format, layers) in [(Format::Q4_K, &[0, 1][..]), (Format::Q6_K, &[0, 1, 30])] {
            let formats: &Vec<Format> =
                &matrices.iter().map(|it| if odd(it) { format } else { Format::Q4_K }).collect();
            let loading = Loading { config: &config, matrices, formats, options, plans: &[] };
            assert_eq!(loading.typical_layers(), layers);

            let case = loading.cases().remove(0);
            let cut = Model::new(&case.config, None).unwrap();
            let mut values =
                cut.tensors().matrices.iter().filter(|it| it.module.ends_with("v_proj"));
            assert_eq!((case.format)(values.next_back().unwrap()), format);
        }
    }
}
