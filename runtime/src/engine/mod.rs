//! The engine: requests in, tokens out, one step at a time. It has no thread of its own.

mod cache;
mod copying;
mod drafting;
mod fit;
mod inspect;
mod load;
mod look_up;
mod measure;
mod offload;
mod policy;
mod prefetch;
mod request;
mod runner;
mod scheduler;
mod sequence;
mod settings;
mod shaping;
mod step;
#[cfg(test)]
mod tests;
mod tracer;
mod widths;

use std::time::Duration;

use cache::{Cache, Identity, SlidingSize, Tiers};
pub use cache::{Tier, TierSizes};
pub(crate) use fit::fit_checked;
pub use fit::{Advice, Candidate, Fitting, Survey};
pub use inspect::Inspection;
use laguna_compiler::format::Format;
use laguna_compiler::plan::{BufferId, Family};
use laguna_compiler::step::{DECODE_ROWS, Edit, PAGE};
use laguna_compiler::tensors::Role;
use laguna_compiler::{Footprint, Program, human_bytes};
pub use load::Progress;
pub use measure::{DraftTiming, StepTiming};
use policy::Policy;
pub use request::{
    Constraint, Finish, Limits, Load, Logprobs, Penalties, Request, RequestError, RequestId,
    Restored, Sampling, TierLoad, Update,
};
use runner::Runner;
use scheduler::{Room, Scheduler};
use sequence::Sequence;
pub use settings::{CacheType, Precision, Quantize, Settings};
use smallvec::SmallVec;
use tracer::Tracer;

use crate::checkpoint::Weights;
use crate::{Blueprint, Checkpoint, DeviceError, LoadError, OpenDevice};
use laguna_device::{Counters, Device, names};

/// A model on a device, and the requests that it is working on.
///
/// When it is dropped, it first writes the turns that have ended to [`Settings::cache_dir`].
pub struct Engine {
    /// It is dropped first, as its copies need the device.
    scheduler: Scheduler,
    runner: Runner,
    limits: Limits,
    block: Option<Block>,
    /// For a request that names none. `None` leaves it to the policy.
    fixed_drafts: Option<usize>,
    policy: Policy,
    tracer: Tracer,
    planned_bytes: Vec<u64>,
    planned_host_bytes: u64,
    next_id: u64,
    /// How long the last step took, if it was a prefill step.
    last_prefill: Duration,
}

/// A value for each row of a segment. A decode step's need no allocation, which the device would
/// wait for several times a sequence.
type PerRow<T> = SmallVec<[T; DECODE_ROWS as usize]>;

/// What a drafter is given: an anchor, then masks.
#[derive(Clone, Copy)]
struct Block {
    size: usize,
    mask_token: u32,
}

impl Block {
    fn tokens(self, anchor: u32, drafts: usize) -> PerRow<u32> {
        [anchor].into_iter().chain(std::iter::repeat_n(self.mask_token, drafts)).collect()
    }
}

impl Engine {
    /// Checks the checkpoints, compiles them for the device and loads their weights. On a GPU, it
    /// first checks the kernels that they need against the CPU's.
    pub async fn new(
        device: OpenDevice,
        target: &Checkpoint,
        drafter: Option<&Checkpoint>,
        settings: &Settings,
        progress: impl FnMut(Progress),
    ) -> Result<Self, LoadError> {
        let blueprint = Blueprint::from_checkpoints(target, drafter)?;
        let weights = Weights::find(blueprint.model.tensors(), target, drafter)?;
        let formats: Vec<_> = weights.matrices.iter().map(|matrix| matrix.format).collect();
        let fill = async |device: &mut dyn Device, program: &Program| {
            load::upload(device, program, &weights, settings.cache_dir.is_some(), progress).await
        };
        Self::build(device, &blueprint, &formats, settings, fill).await
    }

    /// An engine whose weights are random, for benchmarks.
    #[doc(hidden)]
    pub async fn with_dummy_weights(
        device: OpenDevice,
        blueprint: &Blueprint,
        formats: &[Format],
        settings: &Settings,
        progress: impl FnMut(Progress),
    ) -> Result<Self, LoadError> {
        let tensors = blueprint.model.tensors();
        let fill = async |device: &mut dyn Device, program: &Program| {
            // They follow from the config and the formats.
            load::fill_randomly(device, program, tensors, progress).map(|()| 0)
        };
        Self::build(device, blueprint, formats, settings, fill).await
    }

    /// `fill` gives a digest of the weights.
    async fn build(
        device: OpenDevice,
        blueprint: &Blueprint,
        formats: &[Format],
        settings: &Settings,
        fill: impl AsyncFnOnce(&mut dyn Device, &Program) -> Result<u128, LoadError>,
    ) -> Result<Self, LoadError> {
        let Blueprint { config, .. } = blueprint;
        let (open, options, mut program) =
            fit_checked(device, blueprint, formats, settings).await?;
        let cards = open.cards.clone();
        // Where the CPU computes misses, the state of the experts' cache changes bits anyway.
        let checks_widths = open.needs_check
            && cards.iter().any(|card| card.tiling.is_some())
            && !options.offload.cpu_computes;
        tracing::info!("placement: {}", offload::placement(blueprint, &options, &program));
        let footprint = program.footprint();
        if footprint.host == 0 && (settings.cpu_moe_layers > 0 || settings.cpu_offload_bytes > 0) {
            tracing::warn!(
                "no experts were moved to host memory: the device is the CPU, those layers have none, or \
                 RAM has no room for them"
            );
        }
        let cache_tokens = options.pages[0].saturating_mul(PAGE).max(options.max_model_len);
        let sliding = SlidingSize::new(&options, blueprint, settings.prefix_caching);
        let windows = sliding.conversations(options.pages[1]);
        let windows = windows.map(|count| format!(" in up to about {count} conversations"));
        tracing::info!(
            "context: {} tokens (the model allows {}; see --max-model-len); cache for {cache_tokens} tokens{}; {} of weights, {} in all",
            options.max_model_len,
            config.max_positions,
            windows.unwrap_or_default(),
            human_bytes(footprint.weights),
            human_bytes(footprint.total()),
        );
        // A card that the layout leaves out is still given each step.
        let inputs = program.buffers[0]
            .iter()
            .filter(|(id, _)| matches!(id, BufferId::Step | BufferId::PageTable(_)));
        let inputs = inputs.map(|(&id, &bytes)| (id, bytes)).collect();
        program.buffers.resize(cards.len(), inputs);
        let used = &cards[..options.layout.cards()];
        let mut sizes = TierSizes::new(settings, used, footprint.host);
        let identity =
            sizes.folder.as_ref().map(|_| Identity::new(blueprint, formats, &options, used));
        let identity = identity.transpose().unwrap_or_else(|error| {
            tracing::warn!(
                "--cache-dir is not used, as this program's own file cannot be read: {error}"
            );
            sizes.folder = None;
            None
        });
        let mut device = offload::allocate(open, &options, &program).await?;
        let digest = fill(device.as_mut(), &program).await?;
        let root = identity.map(|identity| identity.with_weights(digest)).unwrap_or_default();
        let tiers = Tiers::new(device.as_mut(), &program.page_map, options.pages, &sizes);
        let planned_bytes = program.buffers.iter().map(|it| Footprint::of(it).total()).collect();

        let runner = Runner::new(device, program.plans, program.encoder, settings.step_deadline);
        // Every running sequence must fit in one step, in the drafter's plans too.
        let largest = |role| runner.shapes(role, Family::Decode).last().map(|shape| shape.rows);
        let decode_rows =
            [Role::Target, Role::Drafter].into_iter().filter_map(largest).min().unwrap_or(1);
        let (fixed_drafts, most_drafts) =
            match (&blueprint.drafter, settings.num_speculative_tokens) {
                (drafter, None) => (None, drafter.as_ref().map_or(0, |it| it.max_drafts())),
                _ => (Some(options.usual_drafts as usize), options.usual_drafts),
            };
        let sequences =
            options.max_sequences.min(decode_rows / (fixed_drafts.unwrap_or(0) as u32 + 1));
        let window = cache::widest_window(blueprint).unwrap_or(0);
        let cache =
            Cache::new(&options, sequences, window, settings.prefix_caching.then_some(root), tiers);
        let prefill_shapes: Vec<_> = runner.shapes(Role::Target, Family::Prefill).collect();
        let limits = Limits {
            max_model_len: options.max_model_len as usize,
            vocab_size: config.vocab as usize,
            draft_width: most_drafts as usize,
            cache_tokens: cache_tokens as usize,
        };
        let room = Room {
            drafts: limits.draft_width,
            decode_rows: decode_rows as usize,
            edits: Edit::budget(config.vocab) as usize,
            streams: prefill_shapes.last().is_some_and(|it| it.rows > options.prefill_rows),
            prefill_shapes,
            chunk_steps: 1 + usize::from(options.overlapped),
        };
        let scheduler = Scheduler::new(cache, options.prefill_rows as usize, room);
        let block = blueprint.drafter.as_ref().map(|drafter| Block {
            size: drafter.block_size as usize,
            mask_token: drafter.mask_token,
        });
        let max_num_batched_tokens =
            (options.prefill_rows as usize) << u32::from(options.overlapped);
        let max_num_seqs = options.max_sequences as usize;
        let settings = &Settings { max_num_batched_tokens, max_num_seqs, ..settings.clone() };
        let tracer = Tracer::new(blueprint, names(&cards), settings, limits);
        let policy = Policy::default();
        let mut engine = Self {
            runner,
            scheduler,
            limits,
            block,
            fixed_drafts,
            policy,
            tracer,
            planned_bytes,
            planned_host_bytes: footprint.host,
            next_id: 0,
            last_prefill: Duration::ZERO,
        };
        if checks_widths {
            engine.keep_widths_alike().await?;
        }
        Ok(engine)
    }

    /// Compiles every kernel now, so that no step has to. Without it, each is compiled at first use.
    pub async fn warm_up(&mut self) -> Result<(), DeviceError> {
        self.runner.warm_up(&mut self.scheduler.cache).await?;
        let traffic = self.runner.experts.traffic;
        self.choose_prefetching().await?;
        self.runner.experts.traffic = traffic;
        Ok(())
    }

    /// What requests it can take.
    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// How busy it is.
    pub fn load(&self) -> Load {
        let traffic = self.runner.experts.traffic;
        Load {
            expert_hits: traffic.hits,
            expert_misses: traffic.misses,
            expert_bytes_copied: traffic.copied_bytes,
            ..self.scheduler.load()
        }
    }

    /// The requests that have their cache pages, oldest first. A step begins by admitting them.
    pub fn running(&self) -> impl Iterator<Item = RequestId> {
        let ready = self.scheduler.running.iter().filter(|running| !running.pages.is_restoring());
        ready.map(|running| running.sequence.id)
    }

    /// Whether it has no request.
    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    #[doc(hidden)]
    pub fn device_counters(&self) -> Counters {
        self.runner.device.counters()
    }

    /// For each card, the bytes of all its buffers.
    #[doc(hidden)]
    pub fn planned_bytes(&self) -> &[u64] {
        &self.planned_bytes
    }

    /// Of the experts that live in host memory.
    #[doc(hidden)]
    pub fn planned_host_bytes(&self) -> u64 {
        self.planned_host_bytes
    }

    /// Queues a request. Requests start in the order in which they came, but later ones may
    /// pass one that waits for room, or for another to compute the start of its prompt.
    pub fn submit(&mut self, mut request: Request) -> Result<RequestId, RequestError> {
        self.limits.check(&request)?;
        let id = RequestId(self.next_id);
        self.next_id += 1;
        let asked = request.draft_width.map(|drafts| drafts.min(self.limits.draft_width));
        request.draft_width = asked.or(self.fixed_drafts);
        self.scheduler.add(Sequence::new(id, request, self.limits));
        Ok(id)
    }

    /// Drops a request and frees its pages. One that has already ended is ignored.
    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.remove(id);
        self.tracer.note_closed(id);
        self.start_copies_if_settled();
    }

    /// Forgets every cached prefix, in all tiers. Running requests go on, but no other starts from
    /// their pages.
    pub fn reset_prefix_cache(&mut self) {
        self.scheduler.cache.forget_all();
        self.start_copies_if_settled();
    }
}
