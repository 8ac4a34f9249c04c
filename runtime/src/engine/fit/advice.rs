//! Why a model does not fit, and what would.

use std::fmt::{self, Display, Formatter};

use laguna_compiler::format::{FileType, Format};
use laguna_compiler::tensors::Role;
use laguna_compiler::{Footprint, Layout, Options, Program, human_bytes};

use super::{Fitting, SHORTEST_CONTEXT, Speeds};
use crate::{LoadError, Quantize};

/// A change that leaves less context than this is advised only if none leaves more.
const USEFUL_CONTEXT: u32 = 16 << 10;
const FILE_TYPES: [&str; 3] = ["q4_k_m", "q3_k_m", "iq2_m"];

/// The least change with which a model fits.
#[derive(Clone, Debug, Default)]
pub struct Advice {
    /// A GGUF of the same model, in place of the checkpoint.
    pub file_type: Option<FileType>,
    /// Each with its value.
    pub flags: Vec<(&'static str, String)>,
}

impl Display for Advice {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let file = self.file_type.map(|it| format!("a GGUF in {}", it.name.to_uppercase()));
        let flags: Vec<_> =
            self.flags.iter().map(|(flag, value)| format!("{flag} {value}")).collect();
        let parts = file.into_iter().chain((!flags.is_empty()).then(|| flags.join(" ")));
        write!(f, "{} would fit", parts.collect::<Vec<_>>().join(" with "))
    }
}

impl Fitting<'_> {
    /// For a model that does not fit in `layout`. It gives up context and concurrency before accuracy.
    pub fn advice(&self, layout: &Layout) -> Option<Advice> {
        let files = FileType::ALL.into_iter().filter(|it| FILE_TYPES.contains(&it.name));
        let has_floats = self.formats.iter().any(|format| matches!(format, Format::Float(_)));
        let quantize = (has_floats && self.asked.quantize.is_none()).then_some((None, true));
        let weights =
            [(None, false)].into_iter().chain(quantize).chain(files.map(|it| (Some(it), false)));
        let mut short = None;
        for (file_type, quantizes) in weights {
            for is_alone in [false, true] {
                match self.try_change(layout, file_type, quantizes, is_alone) {
                    Some((advice, context))
                        if context >= USEFUL_CONTEXT.min(self.wanted.max_model_len) =>
                    {
                        return Some(advice);
                    }
                    Some((advice, _)) => _ = short.get_or_insert(advice),
                    None => {}
                }
            }
        }
        short
    }

    /// If it fits: the advice, and the context that it gives.
    fn try_change(
        &self,
        layout: &Layout,
        file_type: Option<FileType>,
        quantizes: bool,
        is_alone: bool,
    ) -> Option<(Advice, u32)> {
        let (mut settings, mut flags) = (self.asked.clone(), Vec::new());
        if quantizes {
            settings.quantize = Some(Quantize::Int8);
            flags.push(("--quantize", "int8".to_owned()));
        }
        if is_alone {
            (settings.max_num_seqs, settings.max_num_batched_tokens) = (1, 128);
            flags.extend([
                ("--max-num-seqs", "1".into()),
                ("--max-num-batched-tokens", "128".into()),
            ]);
        }
        let matrices = self.blueprint.model.tensors().matrices.iter().zip(self.formats);
        let formats: Vec<Format> = matrices
            .map(|(matrix, &own)| {
                file_type
                    .filter(|_| matrix.role == Role::Target)
                    .map_or(own, |it| it.format(matrix))
            })
            .collect();
        let changed = Fitting::new(self.blueprint, &formats, self.cards, &settings).ok()?;
        let size = (layout.tensor as usize, layout.pipeline());
        let (rung, found) =
            changed.climb(|rung| rung.plan(rung.layout(size), Speeds::Plain), |it| it).ok()?;
        let context = found.kv_tokens.min(rung.wanted.max_model_len.into()) as u32;
        if !found.fits {
            flags.push(("--max-model-len", context.to_string()));
        }
        let is_change = file_type.is_some() || !flags.is_empty();
        (is_change && (found.fits || context >= SHORTEST_CONTEXT))
            .then_some((Advice { file_type, flags }, context))
    }

    /// If the host has no room for all the experts, a clause that says so.
    pub fn lack_of_ram(&self) -> Option<String> {
        let experts: u64 =
            self.blueprint.model.expert_bytes(self.formats, self.wanted.rounded).iter().sum();
        let usable = self.usable_host_bytes();
        (experts > usable).then(|| {
            let [experts, usable] = [experts, usable].map(human_bytes);
            format!("its experts take {experts}, and only {usable} of the host's RAM can be used for them")
        })
    }

    pub(super) fn too_big(&self, program: &Program, name: &str, options: &Options) -> LoadError {
        let context = options.max_model_len;
        let footprints = program.buffers.iter().map(Footprint::of);
        let needed = footprints.clone().map(|footprint| footprint.cache).max().unwrap_or(0);
        if let Some(given) = self.settings.cache_bytes.filter(|&given| given < needed) {
            let [given, needed] = [given, needed].map(human_bytes);
            return LoadError(format!(
                "--kv-cache-memory-bytes is {given}, but a context of {context} tokens needs {needed}; \
                 raise it, or lower --max-model-len or --max-num-seqs"
            ));
        }
        let fullest = footprints
            .enumerate()
            .max_by_key(|&(card, footprint)| footprint.total().saturating_sub(self.usable(card)));
        let (card, footprint) = fullest.unwrap_or_default();
        let on = if program.buffers.len() > 1 { format!("on card {card} ") } else { String::new() };
        let Footprint { weights, cache, workspace, slots, host } = footprint;
        let even = if host > 0 {
            format!("even with {} of experts in host memory, ", human_bytes(host))
        } else {
            String::new()
        };
        let [total, weights, cache, workspace, usable] =
            [footprint.total(), weights + slots, cache, workspace, self.usable(card)]
                .map(human_bytes);
        let ram = self.lack_of_ram().map(|clause| format!("; {clause}")).unwrap_or_default();
        let advice = self.advice(&options.layout).map_or_else(
            || "no smaller file or setting would fit: it needs more memory, or more cards".into(),
            |advice| advice.to_string(),
        );
        LoadError(format!(
            "the model does not fit on {name}: {even}{on}it needs {total} of memory ({weights} of weights, {cache} of \
             cache for {context} tokens, {workspace} of workspace) and {usable} can be used{ram}; {advice}",
        ))
    }
}
