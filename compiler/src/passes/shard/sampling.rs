//! Where a graph across cards samples: from logits that are gathered on the first card, or from
//! each card's nominations.

use super::{Sharder, Value};
use crate::ir::{Node, NodeId, Op};
use crate::plan::{Elect, Output, Score};

impl Sharder<'_, '_> {
    /// The value of an [`Op::Sample`] or an [`Op::Score`].
    pub(super) fn sampling(&mut self, node: &Node, stage: usize) -> Value {
        let (logits, scope) = (node.inputs[0], node.scope.as_str());
        let (op, inputs) = match self.cuts[logits.index()].filter(|_| self.elects) {
            None => {
                let inputs = node.inputs.iter().map(|&input| self.on_first_rank(input));
                (node.op.clone(), inputs.collect())
            }
            Some(cut) if node.op == Op::Sample => {
                let (parts, ranks) = (self.settled(logits), self.layout.tensor);
                let vocab = self.graph[logits].shape.width;
                let nominations = self.on_each(scope, stage, |_, rank| {
                    let first_token = cut.share(vocab, rank, ranks).start;
                    (Op::Nominate { first_token }, vec![parts[rank as usize]])
                });
                let election = self.on_first(scope, stage, Op::Elect, &nominations);
                (Op::Slice { start: 0, width: 1 }, vec![election])
            }
            Some(_) => {
                let tokens = self.on_first_rank(node.inputs[1]);
                let scores = Op::Slice { start: Elect::SCORES_AT, width: Score::WIDTH };
                (scores, self.new[tokens].inputs.clone())
            }
        };
        Value { nodes: vec![self.on_first(scope, stage, op, &inputs)], is_partial: false }
    }

    /// If there was an election, samples from the gathered logits too. It comes after all else, so
    /// that a step can leave it out.
    pub(super) fn gather_logits(&mut self) {
        let mut nodes = self.graph.nodes.iter();
        let Some(sample) = nodes.find(|node| node.op == Op::Sample) else { return };
        if self.cuts[sample.inputs[0].index()].is_none() {
            return;
        }
        let logits = self.on_first_rank(sample.inputs[0]);
        let stage = self.stage(logits);
        let tokens = self.on_first(&sample.scope, stage, Op::Sample, &[logits]);
        let scores = self.on_first(&sample.scope, stage, Op::Score, &[logits, tokens]);
        self.new
            .outputs
            .extend([(Output::GatheredTokens, tokens), (Output::GatheredScores, scores)]);
    }

    fn on_first(&mut self, scope: &str, stage: usize, op: Op, inputs: &[NodeId]) -> NodeId {
        self.new.push(op, inputs, (scope, self.layout.card(stage, 0)), &self.parts.resources)
    }
}
