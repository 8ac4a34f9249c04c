//! A trace's first line: all that stays the same from step to step.

use laguna_compiler::plan::{self, Cost};
use laguna_compiler::tensors::Role;
use serde::{Deserialize, Serialize};

/// The version of the format that this build writes, and the newest that it reads.
pub const VERSION: u32 = 1;

/// A launch's bytes and FLOPs are counted for a sequence of this many positions.
const COSTED_CONTEXT: u32 = 1024;

/// What is running, and how.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    /// Of the format.
    pub version: u32,
    /// The program that wrote the trace, with its release.
    pub producer: String,
    /// Differs between two starts of a server, whose steps and requests are numbered anew.
    pub run: String,
    /// The model whose tokens come out.
    pub target: Model,
    /// Absent without speculation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drafter: Option<Drafter>,
    /// The backend and its cards, for people.
    pub device: String,
    /// The engine's settings by name, for people.
    pub settings: serde_json::Map<String, serde_json::Value>,
    /// Every compiled plan. A [`Pass`](super::Pass) names one by its index.
    pub plans: Vec<Plan>,
    /// The text of each token id. Empty if the writer has no tokenizer.
    pub vocabulary: Vec<Piece>,
}

impl Default for Header {
    fn default() -> Self {
        Self {
            version: VERSION,
            producer: concat!("laguna-rt ", env!("CARGO_PKG_VERSION")).to_owned(),
            run: String::new(),
            target: Model::default(),
            drafter: None,
            device: String::new(),
            settings: serde_json::Map::new(),
            plans: Vec::new(),
            vocabulary: Vec::new(),
        }
    }
}

/// The target.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Model {
    /// Its checkpoint.
    pub name: String,
    /// Dense and sparse ones together.
    pub layers: u32,
    /// The layers that route to experts, from 0, in order.
    pub sparse_layers: Vec<u32>,
    /// Routed experts in a sparse layer.
    pub experts: u32,
    /// How many of them a row is sent to.
    pub experts_per_token: u32,
}

/// The model that proposes tokens.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Drafter {
    /// Its checkpoint.
    pub name: String,
    /// The most drafts that a step can verify for one sequence.
    #[serde(rename = "max_width")]
    pub max_drafts: u32,
}

/// A compiled step of one model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Plan {
    /// For people.
    pub name: String,
    /// Whether it is the drafter's, not the target's.
    pub is_draft: bool,
    /// The most rows that it takes.
    pub rows: u32,
    /// In the order in which they run.
    pub launches: Vec<Launch>,
}

/// One run of a kernel.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Launch {
    /// Where in the model it is.
    pub scope: String,
    /// The kernel's name.
    pub kernel: String,
    /// The card that runs it.
    pub card: u32,
    /// The graph's operations that were fused into it.
    pub ops: Vec<String>,
    /// Its shapes and formats, for people.
    pub detail: String,
    /// Read and written with all rows active, at a context of 1,024, if no rows share an expert.
    pub bytes: u64,
    /// Counted likewise.
    pub flops: u64,
}

impl From<&plan::Plan> for Plan {
    fn from(plan: &plan::Plan) -> Self {
        let describe = |launch: &plan::Launch| {
            let runs = launch.kernel.runs_at(COSTED_CONTEXT);
            let cost =
                if runs { launch.kernel.cost_for(COSTED_CONTEXT, 1) } else { Cost::default() };
            Launch {
                scope: launch.scope.clone(),
                kernel: launch.kernel.name().to_owned(),
                card: launch.card as u32,
                ops: launch.ops.iter().map(|&op| op.to_owned()).collect(),
                detail: launch.kernel.detail(),
                bytes: cost.weight_bytes + cost.cache_bytes + cost.value_bytes,
                flops: cost.flops,
            }
        };
        Self {
            name: plan.shape.to_string(),
            is_draft: plan.shape.role == Role::Drafter,
            rows: plan.shape.rows,
            launches: plan.launches.iter().map(describe).collect(),
        }
    }
}

/// What a token stands for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Piece {
    /// Whole characters.
    Text(String),
    /// Bytes that are UTF-8 only together with their neighbours'.
    Bytes(Vec<u8>),
}

impl Piece {
    /// Its bytes, in either form.
    pub fn as_bytes(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Bytes(bytes) => bytes,
        }
    }
}

impl From<Vec<u8>> for Piece {
    fn from(bytes: Vec<u8>) -> Self {
        String::from_utf8(bytes).map_or_else(|error| Self::Bytes(error.into_bytes()), Self::Text)
    }
}
