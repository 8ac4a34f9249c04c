//! Fitting a model to cards, before anything is loaded: the layout, the context length and the
//! size of the cache. What fits here runs.
#![allow(missing_docs, reason = "internal to laguna-rt")]

mod advice;
mod candidate;
mod checked;
mod ladder;
mod room;
mod slots;
mod survey;

pub use advice::Advice;
pub use candidate::Candidate;
use candidate::Speeds;
pub(crate) use checked::fit_checked;
use laguna_compiler::format::Format;
use laguna_compiler::step::PAGE;
use laguna_compiler::{Capabilities, CompileError, Layout, Options, Program, compile};
use room::Room;
pub use survey::Survey;

use super::Settings;
use super::cache::SlidingSize;
use super::settings::with_cache;
use crate::{Blueprint, LoadError};
use laguna_device::{Description, Memory, names};

/// Where memory is shared with other programs, or unknown, a context is this long unless asked.
const MODEST_CONTEXT: u32 = 32 << 10;
/// There, the cache holds this many tokens for concurrent requests, or one whole context.
const MODEST_CACHE: u32 = 16 << 10;
/// A default context that would be shorter than this is refused instead.
const SHORTEST_CONTEXT: u32 = 512;

/// A model, the cards that it may use, and what is asked of it.
#[derive(Clone)]
pub struct Fitting<'a> {
    blueprint: &'a Blueprint,
    formats: &'a [Format],
    cards: &'a [Description],
    /// As they were given, and as this [rung](ladder) has them.
    asked: &'a Settings,
    settings: Settings,
    /// The cache holds one context and the running sequences' windows, and no more.
    is_lean: bool,
    /// Of the experts that live in host memory.
    hosted_bytes: u64,
    /// The longest context and the largest cache that would be taken, with memory to spare.
    wanted: Options,
    shortest_context: u32,
}

impl<'a> Fitting<'a> {
    pub fn new(
        blueprint: &'a Blueprint,
        formats: &'a [Format],
        cards: &'a [Description],
        settings: &'a Settings,
    ) -> Result<Self, LoadError> {
        Self::on_rung(blueprint, formats, cards, (settings, settings.clone()))
    }

    fn on_rung(
        blueprint: &'a Blueprint,
        formats: &'a [Format],
        cards: &'a [Description],
        (given, settings): (&'a Settings, Settings),
    ) -> Result<Self, LoadError> {
        let asked = settings.options(blueprint)?;
        let dedicated = cards.iter().all(|card| matches!(card.memory, Memory::Dedicated { .. }));
        let longest = asked.max_model_len;
        let tokens = settings.cache_tokens.map(|tokens| u32::try_from(tokens).unwrap_or(u32::MAX));
        let (shortest_context, context) = match settings.max_model_len {
            Some(_) => (longest, longest),
            None if let Some(tokens) = tokens => {
                let shortest = SHORTEST_CONTEXT.min(longest);
                (shortest, tokens.clamp(shortest, longest))
            }
            None if dedicated || settings.preferred_model_len.is_some() => {
                (SHORTEST_CONTEXT.min(longest), longest)
            }
            None => (SHORTEST_CONTEXT.min(longest), MODEST_CONTEXT.min(longest)),
        };
        let is_bounded = dedicated || settings.cache_bytes.is_some();
        let usual = if is_bounded { u32::MAX } else { MODEST_CACHE / PAGE };
        let usual = usual.min(asked.max_sequences * context.div_ceil(PAGE));
        let pages = tokens.map_or(usual, |tokens| tokens.div_ceil(PAGE));
        let wanted = with_cache(&asked, blueprint, context, pages);
        Ok(Self {
            blueprint,
            formats,
            cards,
            asked: given,
            settings,
            is_lean: false,
            hosted_bytes: 0,
            wanted,
            shortest_context,
        })
    }

    /// Compiles the model in the layout that was asked for, or else the best.
    pub(super) fn best(&self) -> Result<(Options, Program), LoadError> {
        let sizes = [self.settings.tensor_parallel_size, self.settings.pipeline_parallel_size];
        if self.cards.len() == 1 && sizes.into_iter().all(|size| size <= Some(1)) {
            self.check_sizes()?;
            let rung = match &self.rungs()?[..] {
                [only] => only.clone(),
                _ => self.climb(|rung| rung.plan(Layout::one_card(), Speeds::Plain), |it| it)?.0,
            };
            return rung.compile_in(Layout::one_card());
        }
        let (rung, chosen, fits_alone) = self.choose()?;
        let Layout { tensor, stage_layers, .. } = &chosen;
        tracing::info!(
            "layout: {tensor} tensor x {} pipeline, with {stage_layers:?} layers a stage",
            stage_layers.len()
        );
        rung.compile_in(chosen.clone())
            .map_err(|error| self.with_drafter_advice(error, &chosen, fits_alone))
    }

    fn wanted_in(&self, layout: Layout) -> Options {
        let cards = self.capabilities(&layout);
        let mut options = self.settings.in_layout(&self.wanted, layout, &cards);
        if options.offload.layers > 0 {
            // Two steps at once would evict each other's experts.
            options.overlapped = false;
            options.offload.cpu_computes &= cards.len() == 1;
            if !self.is_lean {
                options.offload.slot_bytes = vec![u64::MAX; cards.len()];
                options.offload.streamed_rows =
                    self.streamed_rows(&options, options.offload.most_share);
            }
        }
        options
    }

    fn usable(&self, card: usize) -> u64 {
        let memory = self.cards[card].memory;
        // No rig has this much, and sums of it cannot overflow.
        let usable = memory.usable(self.settings.gpu_memory_utilization).unwrap_or(1 << 50);
        let hosted = if matches!(memory, Memory::Host(_)) { self.hosted_bytes } else { 0 };
        usable.saturating_sub(hosted / self.cards.len() as u64)
    }

    fn capabilities(&self, layout: &Layout) -> Vec<Capabilities> {
        self.cards[..layout.cards()].iter().map(|card| card.capabilities).collect()
    }

    fn room(&self, program: &Program, options: &Options) -> Option<Room> {
        Room::new(program, options.pages, |card| self.usable(card), self.settings.cache_bytes)
    }

    /// Pages that the full-attention pool could have. The windows of waiting conversations come
    /// before a longer context than was asked for.
    fn full_pages(&self, room: Option<&Room>, options: &Options) -> u32 {
        let needed = self.shortest_context.div_ceil(PAGE);
        room.map_or(0, |room| room.full_pages(self.sliding_size(options), needed))
    }

    fn sliding_size(&self, options: &Options) -> SlidingSize {
        SlidingSize::new(options, self.blueprint, self.settings.prefix_caching && !self.is_lean)
    }

    /// Each round gives up what the last was short of: first the windows beyond their share, then
    /// room for other requests, then context, and last that share.
    fn compile_in(&self, layout: Layout) -> Result<(Options, Program), LoadError> {
        let (cards, name) = (self.capabilities(&layout), names(&self.cards[..layout.cards()]));
        let wanted = self.wanted_in(layout);
        let (mut context, mut pages, mut most_sliding) =
            (wanted.max_model_len, wanted.pages[0], u32::MAX);
        loop {
            let context_pages = context.div_ceil(PAGE);
            pages = pages.max(context_pages);
            let mut options = with_cache(&wanted, self.blueprint, context, pages);
            let sliding = self.sliding_size(&options);
            options.pages[1] =
                sliding.wanted(options.pages[0]).min(most_sliding).max(sliding.least);
            let is_shortest = context == self.shortest_context && pages == context_pages;
            let is_least = is_shortest && options.pages[1] == sliding.least;
            let fewer = match compile(&self.blueprint.model, self.formats, &cards, &options) {
                Ok(program) => match self.room(&program, &options) {
                    Some(room) if room.holds(options.pages) => {
                        let filled = self.fill_with_slots((options, program), |options| {
                            compile(&self.blueprint.model, self.formats, &cards, options)
                        });
                        return filled.map_err(|error| LoadError(format!("{name}: {error}")));
                    }
                    _ if is_least => return Err(self.too_big(&program, &name, &options)),
                    Some(room) => {
                        let needed = self.shortest_context.div_ceil(PAGE);
                        let fewer = pages.min(self.full_pages(Some(&room), &options)).max(needed);
                        most_sliding = room.most_sliding_pages(fewer);
                        fewer
                    }
                    // A shorter context has smaller page tables.
                    None if is_shortest => {
                        most_sliding = 0;
                        pages
                    }
                    None => 0,
                },
                Err(CompileError::CacheTooLarge) if !is_least => {
                    if is_shortest {
                        most_sliding = options.pages[1] / 2;
                    }
                    pages / 2
                }
                Err(error @ CompileError::CacheTooLarge) => {
                    return Err(LoadError(format!(
                        "{name}: {error}; lower --max-model-len from {context}"
                    )));
                }
                Err(error) => return Err(LoadError(format!("{name}: {error}"))),
            };
            pages = fewer;
            context = context.min(pages.saturating_mul(PAGE)).max(self.shortest_context);
        }
    }
}
