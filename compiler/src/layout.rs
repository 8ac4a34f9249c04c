//! How a model is spread over cards.

/// A pipeline of stages, each of which cuts its layers across `tensor` cards.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub tensor: u32,
    /// The layers of each stage. The last stage takes all that are left, whatever its entry says.
    pub stage_layers: Vec<u32>,
    /// The cards are not all of one kind, so the same kernel may round differently on two.
    pub cards_differ: bool,
}

impl Layout {
    pub fn one_card() -> Self {
        Self { tensor: 1, stage_layers: vec![0], cards_differ: false }
    }

    pub fn pipeline(&self) -> usize {
        self.stage_layers.len()
    }

    pub fn cards(&self) -> usize {
        self.tensor as usize * self.pipeline()
    }

    /// The cards of a stage are neighbours.
    pub fn card(&self, stage: usize, rank: u32) -> usize {
        stage * self.tensor as usize + rank as usize
    }
}

/// Tensor by pipeline, as in `4x2`.
impl std::fmt::Display for Layout {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}x{}", self.tensor, self.pipeline())
    }
}
