//! One layout, planned but not loaded.

use laguna_compiler::plan::Family;
use laguna_compiler::predict::Workload;
use laguna_compiler::step::{DECODE_ROWS, PAGE};
use laguna_compiler::tensors::Role;
use laguna_compiler::{
    CompileError, Footprint, Layout, Offload, Options, Program, compile_shapes, deal_layers,
};

use super::{Fitting, with_cache};
use crate::LoadError;

/// The sizes of the decode plans that one sequence's drafts can take.
const DRAFTING_ROWS: [u32; 3] = [4, 8, DECODE_ROWS];

#[derive(Debug)]
pub struct Candidate {
    pub layout: Layout,
    /// For each card, with only the sliding pages that running sequences need. The rest of the
    /// cache takes what is left.
    pub footprints: Vec<Footprint>,
    /// For each card, the sliding pages beyond those, for conversations that wait.
    pub kept_window_bytes: Vec<u64>,
    /// Tokens that the full-attention pool has room for.
    pub kv_tokens: u64,
    /// Of a page of each pool, on all cards together.
    pub page_bytes: [usize; 2],
    /// It holds the context that was asked for, or else a useful one.
    pub fits: bool,
    /// Of a one-row step, on all cards together.
    pub weight_bytes_read: u64,
    pub exchanges: usize,
    pub workload: Workload,
    pub offload: Offload,
    /// Requests that run at once.
    pub sequences: u32,
}

/// What a candidate's speed can be predicted for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Speeds {
    Plain,
    /// This takes six more plans, which no choice depends on.
    AlsoDrafting,
}

impl Candidate {
    /// Tensor by pipeline, as in `4x2`.
    pub fn name(&self) -> String {
        self.layout.to_string()
    }

    /// The bytes of experts in host memory, and the share of them that the cards have slots for.
    pub fn hosted(&self) -> Option<(u64, f64)> {
        let [host, slots] = [|it: &Footprint| it.host, |it: &Footprint| it.slots]
            .map(|of| self.footprints.iter().map(of).sum::<u64>());
        (host > 0).then(|| (host, (slots as f64 / host as f64).min(1.0)))
    }

    /// What the card that needs most takes.
    pub fn fullest(&self) -> u64 {
        self.footprints.iter().map(|footprint| footprint.total()).max().unwrap_or(0)
    }
}

impl Fitting<'_> {
    pub(super) fn layout(&self, (tensor, pipeline): (usize, usize)) -> Layout {
        let stage_bytes = |stage| {
            (0..tensor).map(|rank| self.usable(stage * tensor + rank)).min().unwrap_or(0)
                * tensor as u64
        };
        let capacities: Vec<u64> = (0..pipeline).map(stage_bytes).collect();
        let model = &self.blueprint.model;
        Layout {
            tensor: tensor as u32,
            stage_layers: deal_layers(model, self.formats, &self.wanted, &capacities),
            cards_differ: self.cards_differ(tensor * pipeline),
        }
    }

    /// Among the first so many.
    pub(super) fn cards_differ(&self, count: usize) -> bool {
        self.cards[..count].windows(2).any(|pair| pair[0].name != pair[1].name)
    }

    pub(super) fn plan(&self, layout: Layout, speeds: Speeds) -> Result<Candidate, LoadError> {
        let name = laguna_device::names(&self.cards[..layout.cards()]);
        self.candidate(layout, speeds).map_err(|error| LoadError(format!("{name}: {error}")))
    }

    pub(super) fn candidate(
        &self,
        layout: Layout,
        speeds: Speeds,
    ) -> Result<Candidate, CompileError> {
        // The pool's size does not matter here, and a small one is sure to be bindable.
        let wanted = self.wanted_in(layout);
        let mut options = with_cache(&wanted, self.blueprint, wanted.max_model_len, 0);
        options = Options { pages: [options.pages[0].min(1), options.pages[1]], ..options };
        let drafts =
            match self.blueprint.drafter.as_ref().filter(|_| speeds == Speeds::AlsoDrafting) {
                None => 0..0,
                Some(drafter) if self.settings.num_speculative_tokens.is_none() => {
                    1..drafter.max_drafts() + 1
                }
                Some(_) => options.usual_drafts.max(1)..options.usual_drafts + 1,
            };
        let compile = |options: &Options| self.compile_typical(options, !drafts.is_empty());
        let mut program = compile(&options)?;

        let room = self.room(&program, &options);
        let mut pages = self.full_pages(room.as_ref(), &options);
        let sliding = self.sliding_size(&options).wanted(pages);
        let kept_window_bytes = room.map_or(vec![0; program.buffers.len()], |room| {
            let kept = sliding.min(room.most_sliding_pages(pages)).saturating_sub(options.pages[1]);
            room.sliding_bytes(kept).collect()
        });
        let fits = pages >= self.shortest_context.div_ceil(PAGE);
        // Only a model with no full-attention layer has room for any number.
        let has_pool = options.pages[0] > 0;
        if self.is_lean && has_pool {
            pages = pages.min(wanted.pages[0]);
        }
        let mut pool_pages = 0;
        if fits && self.is_lean && self.hosted_bytes > 0 {
            pool_pages = if has_pool { pages } else { 0 };
            options.pages[0] = pool_pages;
            program = compile(&options)?;
            (options, program) = self.fill_with_slots((options, program), compile)?;
        }
        let without_pool = |(buffers, page_bytes): (_, &u64)| {
            let footprint = Footprint::of(buffers);
            Footprint { cache: footprint.cache - u64::from(pool_pages) * page_bytes, ..footprint }
        };
        let [.., chunk, one_row] = &program.plans[..] else { unreachable!("these two come last") };
        Ok(Candidate {
            footprints: program.buffers.iter().zip(&program.page_bytes).map(without_pool).collect(),
            kept_window_bytes,
            kv_tokens: u64::from(pages) * u64::from(PAGE),
            page_bytes: program.page_map.page_bytes(),
            fits,
            weight_bytes_read: one_row.cost(&one_row.launches_at(1), 1).weight_bytes,
            exchanges: one_row.launches.iter().filter(|it| it.kernel.crosses_cards()).count(),
            workload: Workload::new(&program.plans, &options, chunk.shape.rows, drafts),
            sequences: options.max_sequences,
            offload: options.offload,
            layout: options.layout,
        })
    }

    /// The plans that take the most memory, and those that predictions need. The last two are of a
    /// prompt's longest step and of one row.
    fn compile_typical(&self, options: &Options, drafts: bool) -> Result<Program, CompileError> {
        let cards = self.capabilities(&options.layout);
        let roles = self.blueprint.drafter.iter().map(|_| Role::Drafter).chain([Role::Target]);
        let (mut busiest, mut chunk) =
            (options.decode_rows, options.prefill_rows.min(options.max_model_len));
        let mut streamed = options.streamed_sizes().peekable();
        loop {
            let mut sizes = vec![busiest];
            sizes.extend(DRAFTING_ROWS.iter().filter(|&&rows| rows != busiest && drafts));
            let decode = |role| sizes.iter().map(move |&rows| (role, Family::Decode, rows));
            let family = if chunk > DECODE_ROWS { Family::Prefill } else { Family::Decode };
            let prompts = [chunk].into_iter().chain(streamed.peek().copied());
            let last = prompts.map(|rows| (Role::Target, family, rows)).chain([(
                Role::Target,
                Family::Decode,
                1,
            )]);
            let shapes: Vec<_> = (roles.clone().flat_map(decode).chain(last))
                .map(|(role, family, rows)| options.step_shape(role, family, rows))
                .collect();
            match compile_shapes(&self.blueprint.model, self.formats, &cards, options, &shapes) {
                Err(CompileError::StepTooLarge(_)) if streamed.next().is_some() => {}
                Err(CompileError::StepTooLarge(rows)) if rows > DECODE_ROWS => {
                    (busiest, chunk) = (busiest.min(rows / 2), chunk.min(rows / 2));
                }
                result => return result,
            }
        }
    }
}
