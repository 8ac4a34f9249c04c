//! `laguna-rt plan`.

mod command;
mod constants;
mod layouts;
mod measured;
mod rig;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use laguna_compiler::config::dimensions;
use laguna_compiler::human_bytes;
use laguna_compiler::plan::{Cost, Family, Kernel, Plan};
use laguna_compiler::predict::{Assumptions, CardModel, Turn};
use laguna_compiler::step::DECODE_ROWS;
use laguna_compiler::tensors::Role;
use laguna_compiler::{Capabilities, Footprint, Program, compile_shapes};
use laguna_device::{Description, gpu, names};
use laguna_runtime::{Fitting, TierSizes};
use laguna_shaders::{Emitter, Tiling};
use serde_json::{Value, json};

use self::layouts::Layouts;
use self::measured::Measured;
use self::rig::PlannedCards;
use crate::device::DeviceArgs;
use crate::model::EngineArgs;
use crate::output::stdout;

#[derive(Clone, Copy, ValueEnum)]
enum Emit {
    /// The model as unfused mathematics
    Graph,
    /// The launches, with what each fused
    Plan,
    /// The shaders
    Wgsl,
}

#[derive(clap::Args)]
#[command(mut_arg("backend", |arg| arg.help("Plan for this device [default: a GPU with 2 GiB bindings]")))]
pub(crate) struct Args {
    /// Rows in the step: up to 16 is a decode step, and more is a prefill step
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=65_535))]
    rows: u32,
    /// Positions of the sequence, for attention's cost [default: --max-model-len]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    context: Option<u32>,
    /// Cards to plan for, such as 8x3090, 1x3090,1x4090, 7900XTX, M4Max:64GiB or 12GiB [default: this machine's]
    #[arg(long, conflicts_with = "backend")]
    rig: Option<PlannedCards>,
    /// Predict with what a report of scripts/gpu-check has measured, and by default for its cards
    #[arg(long, value_name = "FILE", conflicts_with = "emit")]
    measured: Option<PathBuf>,
    /// Print the figures, and each launch, as JSON
    #[arg(long, conflicts_with = "emit")]
    json: bool,
    /// Print a stage of compilation instead of the figures
    #[arg(long, value_name = "STAGE")]
    emit: Option<Emit>,
    /// Keep every op of the model as its own launch
    #[arg(long)]
    no_fuse: bool,
    #[command(flatten)]
    engine: EngineArgs,
}

pub(crate) fn main(mut args: Args) -> Result<()> {
    let report = args.measured.take();
    let of_report = || report.as_ref().map(|path| path.display().to_string()).unwrap_or_default();
    let measured = report.as_deref().map(Measured::read).transpose().with_context(of_report)?;
    if args.rig.is_none() && args.engine.device.backend.is_none() {
        args.rig = measured.as_ref().and_then(Measured::rig);
    }
    // A rig is sized with the drafter that it will want.
    let of_rig = dimensions::drafter_of(args.engine.name()).filter(|_| args.rig.is_some());
    let drafter = args.engine.drafter().or(of_rig.as_deref());
    let (blueprint, formats) = args.engine.blueprint(drafter)?;
    let mut settings = args.engine.settings();
    settings.fuse = !args.no_fuse;
    let mut options = settings.options(&blueprint)?;
    let context = args.context.unwrap_or(options.max_model_len);
    ensure!(
        context <= options.max_model_len,
        "--context is more than the {} positions of --max-model-len",
        options.max_model_len
    );

    let has_layout = settings.tensor_parallel_size.or(settings.pipeline_parallel_size).is_some();
    let is_named = args.rig.is_some() || args.engine.device.backend.is_some();
    let (mut layouts, mut named) = (None, None);
    // A stage of compilation, for no cards in particular, needs no layout.
    if args.emit.is_none() || is_named || has_layout {
        let cards = match &args.rig {
            Some(rig) => rig.cards(args.engine.device.device_memory, settings.host_memory)?,
            None => args.engine.device.describe(&settings)?,
        };
        let fitting = Fitting::new(&blueprint, &formats, &cards, &settings)?;
        let Description { name, capabilities, .. } = fitting.slowest_card();
        let usual = Assumptions::new(name, capabilities);
        let are_listed = cards.iter().all(|card| CardModel::find(&card.name).is_some());
        let assumed = match &measured {
            Some(measured) => Some(measured.applied_to(usual, name).with_context(of_report)?),
            None => are_listed.then_some(usual),
        };
        let survey = fitting.survey()?;
        let chosen = survey.chosen();
        if is_named || has_layout {
            let used = cards[..chosen.layout.cards()].iter().map(|card| card.capabilities);
            options = settings.in_layout(&options, chosen.layout.clone(), &Vec::from_iter(used));
        }
        if is_named {
            options.offload = chosen.offload.clone();
            options.overlapped &= options.offload.layers == 0;
        }
        let advice = if chosen.fits { None } else { fitting.advice(&chosen.layout) };
        let serves = args.engine.is_as_stored() && dimensions::config(args.engine.name()).is_none();
        let given = || std::env::args_os().skip(2).map(|word| word.to_string_lossy().into_owned());
        let hosted = chosen.hosted().map_or(0, |(bytes, _)| bytes);
        layouts = Some(Layouts {
            cards: names(&cards),
            assumed,
            turn: Turn::within(survey.longest_context),
            command: advice.map(|advice| command::that_fits(given(), &advice, serves)),
            lack_of_ram: fitting
                .lack_of_ram()
                .filter(|_| !chosen.fits || chosen.hosted().is_some()),
            usable_host_bytes: fitting.usable_host_bytes(),
            tiers: TierSizes::new(&settings, &cards[..chosen.layout.cards()], hosted),
            survey,
        });
        named = is_named.then_some(cards);
    }
    let count = options.layout.cards();
    let (device, cards, tiling) = match named {
        Some(all) => {
            let cards = all[..count].iter().map(|card| card.capabilities).collect();
            (names(&all), cards, all[0].tiling.unwrap_or(Tiling::NATIVE))
        }
        None => {
            let (name, card, tiling) = unnamed_device(&args.engine.device);
            (name, vec![card; count], tiling)
        }
    };
    let submission = cards[0].longest_submission;

    let family = if args.rows <= DECODE_ROWS { Family::Decode } else { Family::Prefill };
    let draft = drafter
        .map(|_| options.step_shape(Role::Drafter, Family::Decode, options.usual_drafts + 1));
    let shapes: Vec<_> =
        draft.into_iter().chain([options.step_shape(Role::Target, family, args.rows)]).collect();
    let program = compile_shapes(&blueprint.model, &formats, &cards, &options, &shapes)?;

    let text = match args.emit {
        Some(Emit::Graph) => blueprint.model.print(),
        Some(Emit::Plan) => {
            program.plans.iter().rev().map(Plan::to_string).collect::<Vec<_>>().join("\n")
        }
        Some(Emit::Wgsl) => shaders(&program, tiling)?,
        None if args.json => {
            let mut report = as_json(&program, &device, context, submission);
            layouts.inspect(|layouts| layouts.add_json(&mut report));
            format!("{report:#}\n")
        }
        None => {
            as_text(&program, &device, context, submission)
                + &layouts.iter().map(Layouts::as_text).collect::<String>()
        }
    };
    Ok(stdout().write_all(text.as_bytes())?)
}

fn unnamed_device(args: &DeviceArgs) -> (String, Capabilities, Tiling) {
    let tiling = if args.portable { Tiling::GPU } else { Tiling::NATIVE };
    let card = if args.portable { gpu::webgpu(tiling) } else { gpu::desktop(tiling) };
    let card = card.split_at(args.max_binding_size.unwrap_or(u64::MAX));
    (format!("a GPU with bindings of {}", human_bytes(card.split_bytes)), card, tiling)
}

fn shaders(program: &Program, tiling: Tiling) -> Result<String> {
    let mut emitter = Emitter::new(tiling);
    let mut text = String::new();
    let launches = program.plans.iter().rev().flat_map(|plan| &plan.launches);
    for launch in
        launches.filter(|it| !it.kernel.crosses_cards() && !matches!(it.kernel, Kernel::Admit(_)))
    {
        let known = emitter.shaders().len();
        emitter.emit(&launch.kernel);
        for shader in &emitter.shaders()[known..] {
            shader.check().map_err(anyhow::Error::msg)?;
            let (name, scope, ops) = (shader.name, &launch.scope, launch.ops.join(" "));
            text +=
                &format!("// ==== {name}, first used in {scope} for: {ops}\n{}\n", shader.source);
        }
    }
    Ok(text)
}

struct Figures {
    launches: Vec<usize>,
    cost: Cost,
    submissions: usize,
    max_submission_flops: u64,
}

impl Figures {
    fn of(plan: &Plan, context: u32, submission: Cost) -> Self {
        let submissions = plan.submissions(context, submission);
        let launches = submissions.concat();
        Self {
            cost: plan.cost(&launches, context),
            launches,
            submissions: submissions.len(),
            max_submission_flops: submissions
                .iter()
                .map(|batch| plan.cost(batch, context).flops)
                .max()
                .unwrap_or(0),
        }
    }
}

fn as_json(program: &Program, device: &str, context: u32, submission: Cost) -> Value {
    let step = |plan: &Plan| {
        let figures = Figures::of(plan, context, submission);
        let launch = |&index: &usize| {
            let launch = &plan.launches[index];
            let cost = launch.kernel.cost(context);
            json!({
                "kernel": launch.kernel.name(), "card": launch.card, "scope": launch.scope, "ops": launch.ops, "flops": cost.flops,
                "weight_bytes_read": cost.weight_bytes, "cache_bytes_read": cost.cache_bytes,
            })
        };
        json!({
            "rows": plan.shape.rows,
            "launches": figures.launches.len(),
            "weight_bytes_read": figures.cost.weight_bytes,
            "cache_bytes_read": figures.cost.cache_bytes,
            "flops": figures.cost.flops,
            "submissions": figures.submissions,
            "max_submission_flops": figures.max_submission_flops,
            "kernels": figures.launches.iter().map(launch).collect::<Value>(),
        })
    };
    let Footprint { weights, cache, workspace, slots, host } = program.footprint();
    let mut report = json!({
        "device": device, "context": context,
        "memory": { "weight_bytes": weights, "cache_bytes": cache, "workspace_bytes": workspace, "slot_bytes": slots, "host_bytes": host },
    });
    for plan in program.plans.iter().rev() {
        match (plan.shape.role, step(plan)) {
            (Role::Target, Value::Object(fields)) => {
                fields.into_iter().for_each(|(key, value)| report[key] = value)
            }
            (_, draft) => report["draft"] = draft,
        }
    }
    report
}

fn as_text(program: &Program, device: &str, context: u32, submission: Cost) -> String {
    let Footprint { weights, cache, workspace, slots, .. } = program.footprint();
    let [weights, cache, workspace] = [weights + slots, cache, workspace].map(human_bytes);
    let mut text = format!(
        "For {device}, at a context of {context}; counted from the plan, not measured.\n\
         memory: {weights} of weights, {cache} of cache for one sequence, {workspace} of workspace\n"
    );
    for plan in program.plans.iter().rev() {
        let Figures { launches, cost, submissions, max_submission_flops } =
            Figures::of(plan, context, submission);
        text += &format!(
            "\n{}\n  launches:     {}\n  weights read: {}\n  cache read:   {}\n  work:         {:.1} GFLOP\n  \
             submissions:  {submissions}, of at most {:.1} GFLOP\n",
            plan.shape,
            launches.len(),
            human_bytes(cost.weight_bytes),
            human_bytes(cost.cache_bytes),
            cost.flops as f64 / 1e9,
            max_submission_flops as f64 / 1e9,
        );
    }
    text
}
