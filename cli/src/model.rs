//! The flags that name a model and set up its engine, which the commands share.

use std::num::{NonZeroU32, NonZeroUsize};
use std::sync::OnceLock;
use std::time::Instant;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use indicatif::{ProgressBar, ProgressStyle};
use laguna_compiler::format::{FileType, Format};
use laguna_compiler::tensors::Role;
use laguna_runtime::{
    Blueprint, CacheType, Checkpoint, Engine, ModelFiles, ModelName, OpenDevice, Precision,
    Progress, Quantize, Settings, builtin,
};
use pollster::block_on;
use serde_json::{Map, Value};

use crate::cache_type;
use crate::device::DeviceArgs;
use crate::offload::{ForeignPlacement, OffloadArgs};
use crate::tiers::TierArgs;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum LoadFormat {
    /// The checkpoint's weights
    Auto,
    /// Random weights, made on the device; only the config and the headers are read
    Dummy,
}

#[derive(Clone, Copy, ValueEnum)]
enum QuantizeName {
    /// 8-bit integers, with a scale for each 32
    Int8,
}

#[derive(Clone, Copy, ValueEnum)]
enum PrecisionName {
    /// Keys and values are cached as f16, a drafter is held in 8 bits, and inputs may be rounded to 8 or 16 bits
    Fast,
    /// Everything but the stored weights is f32
    Exact,
}

fn json_object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}

/// How weights that are not read are taken to be stored.
#[derive(Clone, Copy)]
enum Stored {
    /// And the rest in BF16, as in poolside's releases.
    Experts(Format),
    File(FileType),
}

fn stored() -> impl TypedValueParser<Value = Stored> {
    let experts = Format::NAMED.map(|(name, format)| (name, Stored::Experts(format)));
    let all = [&experts[..], &FileType::ALL.map(|it| (it.name, Stored::File(it)))].concat();
    PossibleValuesParser::new(all.iter().map(|&(name, _)| name)).map(move |name| {
        let named = all.iter().find(|(known, _)| known.eq_ignore_ascii_case(&name));
        named.expect("the parser takes only these names").1
    })
}

fn card_count() -> RangedU64ValueParser<usize> {
    (1..=64).into()
}

#[derive(Clone, clap::Args)]
pub(crate) struct Revisions {
    /// The branch, tag or commit of a huggingface.co id [default: main]
    #[arg(long, value_name = "REVISION")]
    revision: Option<String>,
    /// The same for --draft [default: --revision if both are in one repository, and else main]
    #[arg(long, value_name = "REVISION", requires = "draft")]
    draft_revision: Option<String>,
}

impl Revisions {
    pub(crate) fn of_model<'a>(&'a self, model: &'a str) -> ModelName<'a> {
        ModelName::new(model, self.revision.as_deref())
    }

    pub(crate) fn of_drafter<'a>(&'a self, model: &'a str, drafter: &'a str) -> ModelName<'a> {
        self.of_model(model).drafter(drafter, self.draft_revision.as_deref())
    }
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Model")]
pub(crate) struct EngineArgs {
    /// A GGUF file, a folder with config.json and safetensors, or a huggingface.co id: ORG/REPO, or ORG/REPO:Q4_K_M
    /// for a GGUF. `builtin` is a toy with its own drafter. Where no weights are read, s-2.1 and xs-2.1 stand for the
    /// real models' dimensions
    #[arg(help_heading = "Arguments", default_value = builtin::NAME)]
    model: String,
    /// The model's DFlash drafter, in any of the same forms
    #[arg(long, value_name = "PATH")]
    draft: Option<String>,
    #[command(flatten)]
    revisions: Revisions,
    /// Keys to use in place of those of the model's config.json or GGUF header, such as {"rope_scaling": {"factor": 32}}
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    hf_overrides: Option<Map<String, Value>>,
    /// The drafter's drafts verified in each step, at most 15. Any count turns look-up drafts off [default: as many of both as pay, step by step]
    #[arg(long, value_name = "N")]
    num_speculative_tokens: Option<usize>,
    /// Where rounding is allowed for speed
    #[arg(long, default_value = "fast")]
    precision: PrecisionName,
    /// How keys and values are cached: f16, f32, int8 (half the memory of f16), or auto, which follows --precision
    #[arg(long, value_name = "TYPE", default_value = "auto", value_parser = cache_type::parse)]
    kv_cache_dtype: CacheType,
    /// Round float matrices as they are loaded, except routers and an embedding that is not the head
    #[arg(long, value_name = "TYPE")]
    quantize: Option<QuantizeName>,
    /// Prompt and output of one request, in tokens [default: the model's, as far as it fits]
    #[arg(long, value_name = "N")]
    max_model_len: Option<usize>,
    /// Prompt tokens of one request in one chunk [default: 512, or 2048 on CUDA cards that share layers]
    #[arg(long, value_name = "N")]
    max_num_batched_tokens: Option<NonZeroUsize>,
    /// Requests that run at once; more wait [default: 16, or down to 4 where a card is short of memory]
    #[arg(long, value_name = "N")]
    max_num_seqs: Option<usize>,
    /// Compute every prompt whole, even if the cache holds its start
    #[arg(long)]
    no_enable_prefix_caching: bool,
    /// Cards that share each layer [default: the layout predicted to be fastest]
    #[arg(long, value_name = "N", value_parser = card_count())]
    tensor_parallel_size: Option<usize>,
    /// Stages that the layers are dealt out to [default: the layout predicted to be fastest]
    #[arg(long, value_name = "N", value_parser = card_count())]
    pipeline_parallel_size: Option<usize>,
    /// The share of each card's memory for weights, workspace and cache [default: 0.9, or up to 0.98 where a card is short of memory]
    #[arg(long, value_name = "SHARE")]
    gpu_memory_utilization: Option<f64>,
    /// The size of the cache on each card, such as 8GiB [default: what the memory leaves]
    #[arg(long, value_name = "SIZE")]
    kv_cache_memory_bytes: Option<ByteSize>,
    /// Tokens that the cache holds for all requests together, as far as they fit, and the longest default context
    #[arg(long, value_name = "N")]
    max_total_tokens: Option<usize>,
    #[command(flatten)]
    tiers: TierArgs,
    #[command(flatten)]
    offload: OffloadArgs,
    /// Where the weights come from
    #[arg(long, value_name = "FORMAT", default_value = "auto")]
    load_format: LoadFormat,
    /// Where no weights are read: how the routed experts are stored, or a kind of GGUF such as q4_k_m
    #[arg(long, value_name = "FORMAT", ignore_case = true, value_parser = stored())]
    weights: Option<Stored>,
    /// Where no weights are read: keep only the first N layers
    #[arg(long, value_name = "N")]
    layers: Option<NonZeroU32>,
    #[command(flatten)]
    pub device: DeviceArgs,
    /// It is the context if the model has as many positions, and else the size of the cache.
    #[arg(skip)]
    total_context: Option<usize>,
    #[arg(skip)]
    foreign_placement: ForeignPlacement,
    /// Found once, so that the text files and the weights are of the same upload.
    #[arg(skip)]
    files: OnceLock<ModelFiles>,
}

impl EngineArgs {
    /// The model as the user named it.
    pub(crate) fn name(&self) -> &str {
        &self.model
    }

    fn model_name(&self) -> ModelName<'_> {
        self.revisions.of_model(&self.model).overriding(self.hf_overrides.as_ref())
    }

    /// One request at a time needs fewer plans and a smaller cache, and so starts sooner.
    pub(crate) fn for_one_request(self) -> Self {
        Self { max_num_seqs: Some(self.max_num_seqs.map_or(1, |asked| asked.min(1))), ..self }
    }

    pub(crate) fn with_foreign(
        self,
        total_context: Option<usize>,
        placement: ForeignPlacement,
    ) -> Self {
        Self { total_context, foreign_placement: placement, ..self }
    }

    /// Whether its sizes are those of a checkpoint as it is.
    pub(crate) fn is_as_stored(&self) -> bool {
        self.weights.is_none() && self.layers.is_none()
    }

    /// The built-in model brings its own.
    pub(crate) fn drafter(&self) -> Option<&str> {
        self.draft.as_deref().or((self.model == builtin::NAME).then_some(builtin::NAME))
    }

    /// The model's files, downloaded first if need be.
    pub(crate) fn files(&self) -> Result<ModelFiles> {
        if let Some(files) = self.files.get() {
            return Ok(files.clone());
        }
        let files = ModelFiles::locate(self.model_name())?;
        Ok(self.files.get_or_init(|| files).clone())
    }

    pub(crate) fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        settings.precision = match self.precision {
            PrecisionName::Fast => Precision::Fast,
            PrecisionName::Exact => Precision::Exact,
        };
        settings.kv_cache_dtype = self.kv_cache_dtype;
        settings.quantize = self.quantize.map(|QuantizeName::Int8| Quantize::Int8);
        settings.num_speculative_tokens = self.num_speculative_tokens;
        settings.max_model_len = self.max_model_len;
        settings.max_num_batched_tokens = self.max_num_batched_tokens.map_or(0, NonZeroUsize::get);
        settings.max_num_seqs = self.max_num_seqs.unwrap_or(settings.max_num_seqs);
        settings.may_lower_seqs = self.max_num_seqs.is_none();
        settings.cache_bytes = self.kv_cache_memory_bytes.map(|size| size.as_u64());
        settings.cache_tokens = self.max_total_tokens;
        settings.prefix_caching = !self.no_enable_prefix_caching;
        settings.tensor_parallel_size = self.tensor_parallel_size;
        settings.pipeline_parallel_size = self.pipeline_parallel_size;
        settings.gpu_memory_utilization =
            self.gpu_memory_utilization.unwrap_or(settings.gpu_memory_utilization);
        settings.may_raise_utilization = self.gpu_memory_utilization.is_none();
        self.tiers.apply(&mut settings);
        self.offload.apply(&mut settings);
        settings
    }

    /// An engine that is warmed up.
    pub(crate) fn load(&self) -> Result<Engine> {
        let mut settings = self.settings();
        if let Some(total) = self.total_context {
            let positions = self.blueprint(None)?.0.config.max_positions as usize;
            if total <= positions {
                settings.max_model_len = Some(total);
            } else {
                tracing::warn!(
                    "-c is {total}, but the model has {positions} positions; it is taken as \
                     --max-total-tokens, for all requests together"
                );
                settings.cache_tokens.get_or_insert(total);
            }
        }
        if self.foreign_placement.is_given() {
            let layers = self.foreign_placement.cpu_moe_layers(&self.blueprint(None)?.0.config);
            settings.cpu_moe_layers = settings.cpu_moe_layers.max(layers);
        }
        let mut engine = self.load_with(&settings)?;
        let started = Instant::now();
        block_on(engine.warm_up())?;
        tracing::info!("kernels ready in {:.1?}", started.elapsed());
        Ok(engine)
    }

    /// The model without its weights, with the formats that they would have.
    pub(crate) fn blueprint(&self, drafter: Option<&str>) -> Result<(Blueprint, Vec<Format>)> {
        let model = self.model_name();
        let drafter = drafter.map(|name| self.revisions.of_drafter(&self.model, name));
        let experts = self.weights.map(|stored| match stored {
            Stored::Experts(format) => format,
            Stored::File(_) => Format::Q4_K,
        });
        let (blueprint, mut formats) = Blueprint::from_names(model, drafter, experts, self.layers)?;
        if let Some(Stored::File(file_type)) = self.weights {
            let matrices = formats.iter_mut().zip(&blueprint.model.tensors().matrices);
            for (format, matrix) in matrices.filter(|(_, matrix)| matrix.role == Role::Target) {
                *format = file_type.format(matrix);
            }
        }
        Ok((blueprint, formats))
    }

    pub(crate) fn load_with(&self, settings: &Settings) -> Result<Engine> {
        self.load_on(|| self.device.open(settings), settings)
    }

    /// The device is opened only once the files have been found.
    pub(crate) fn load_on(
        &self,
        open: impl FnOnce() -> Result<OpenDevice>,
        settings: &Settings,
    ) -> Result<Engine> {
        let style = ProgressStyle::with_template(
            "loading {wide_bar} {bytes}/{total_bytes} {bytes_per_sec}",
        )?;
        let bar = ProgressBar::no_length().with_style(style);
        let show = |progress: Progress| {
            bar.set_length(progress.total_bytes);
            bar.set_position(progress.loaded_bytes);
        };
        let engine = if self.load_format == LoadFormat::Dummy {
            let (blueprint, formats) = self.blueprint(self.drafter())?;
            block_on(Engine::with_dummy_weights(open()?, &blueprint, &formats, settings, show))
        } else {
            ensure!(self.is_as_stored(), "--weights and --layers need --load-format dummy");
            let target = Checkpoint::from_files(&self.files()?)?;
            let open_drafter = |name| {
                let name = self.revisions.of_drafter(&self.model, name);
                Checkpoint::from_files(&ModelFiles::locate_drafter(name)?)
            };
            let drafter = self.drafter().map(open_drafter).transpose()?;
            block_on(Engine::new(open()?, &target, drafter.as_ref(), settings, show))
        };
        bar.finish_and_clear();
        Ok(engine?)
    }
}
