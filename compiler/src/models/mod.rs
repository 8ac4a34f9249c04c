//! The models, each written once as a graph.

mod blocks;
mod dflash;
mod granite;
mod laguna;
mod llama;
mod rounding;

pub use rounding::Rounded;
pub(crate) use rounding::routers;

use crate::config::{Architecture, ConfigError, DrafterConfig, ModelConfig};
use crate::ir::{Builder, Graph, Resources};
use crate::plan::{CacheLayer, Output};
use crate::tensors::{Role, Tensors};

/// A target and, if there is one, its drafter.
#[derive(Clone, Debug)]
pub struct Model {
    pub(crate) resources: Resources,
    /// Tokens to logits. With a drafter, it also extends the drafter's context.
    pub(crate) target: Graph,
    /// A block of an anchor and masks to drafts.
    pub(crate) draft: Option<Graph>,
}

impl Model {
    pub fn new(config: &ModelConfig, drafter: Option<&DrafterConfig>) -> Result<Self, ConfigError> {
        drafter.map(|drafter| drafter.check_fits(config)).transpose()?;
        let mut resources = Resources::default();

        let mut b = Builder::new(&mut resources, Role::Target, config.norm_eps);
        let mut hidden = vec![blocks::embed(&mut b, config)];
        for (index, layer) in config.layers.iter().enumerate() {
            let x = hidden[index];
            hidden.push(b.scope(&format!("model.layers.{index}"), |b| match config.architecture {
                Architecture::Laguna => laguna::layer(b, config, layer, index as u32, x),
                Architecture::Granite => granite::layer(b, config, layer, index as u32, x),
                Architecture::Llama => llama::layer(b, config, layer, x),
            }));
        }
        for (index, &x) in hidden.iter().enumerate() {
            b.output(Output::Hidden(index as u32), x);
        }
        let x = b.select_outputs(hidden[config.layers.len()]);
        let x = b.norm("model.norm", x);
        blocks::head(&mut b, config, x);
        if let Some(drafter) = drafter {
            dflash::context(&mut b, drafter, &hidden[1..]);
        }
        let target = b.finish();

        let draft = drafter.map(|drafter| {
            let mut b = Builder::new(&mut resources, Role::Target, config.norm_eps);
            dflash::block(&mut b, config, drafter);
            b.finish()
        });
        Ok(Self { resources, target, draft })
    }

    /// The weights that the checkpoints must supply.
    pub fn tensors(&self) -> &Tensors {
        &self.resources.tensors
    }

    pub fn caches(&self) -> &[CacheLayer] {
        &self.resources.caches
    }

    /// The graphs as text, before any pass.
    pub fn print(&self) -> String {
        let target = format!("graph target\n{}", self.target.print(&self.resources));
        match &self.draft {
            Some(draft) => format!("{target}\ngraph draft\n{}", draft.print(&self.resources)),
            None => target,
        }
    }
}
