//! Values that come from other cards.

use super::{Lowering, Task};
use crate::ir::{Node, NodeId};
use crate::plan::*;

impl Lowering<'_> {
    /// Brings a node's inputs to its card, in one exchange with the other cards that want the
    /// same. Gives where they arrive.
    pub(super) fn fetch(&mut self, node: &Node, inputs: &[View]) -> Vec<View> {
        let rows = self.rows(self.graph[node.inputs[0]].shape.rows);
        let mut parts = inputs.to_vec();
        let buffer = self.value(rows.total(), parts.iter().map(|part| part.stride).sum()).buffer;
        let mut offset = 0;
        for part in &mut parts {
            (part.buffer, part.offset) = (buffer, offset);
            offset = offset.saturating_add(rows.total().saturating_mul(part.stride));
        }
        let kernel = self.shared_launch(node, inputs, |lowering| {
            let piece = |(&id, view): (&NodeId, &View)| Piece {
                card: lowering.graph[id].card,
                buffer: view.buffer,
                words: rows.total().saturating_mul(view.stride),
            };
            let sources = node.inputs.iter().zip(inputs).map(piece).collect();
            Kernel::Exchange(Exchange { rows, sources, destinations: Vec::new() })
        });
        if let Kernel::Exchange(exchange) = kernel {
            exchange.destinations.push((node.card, buffer));
        }
        parts
    }

    /// Adds up a node's inputs, in one launch of all their cards. Gives where its own card has that.
    pub(super) fn sum(&mut self, node: &Node, inputs: &[View]) -> View {
        let (rows, width) = (self.rows(node.shape.rows), node.shape.width);
        let kernel = self.shared_launch(node, inputs, |lowering| {
            let family = lowering.shape.family;
            let rounded = family == Family::Prefill && lowering.context.options.round_inputs;
            let term = |(&id, &part): (&NodeId, &View)| {
                let card = lowering.graph[id].card;
                let epilogue = Epilogue::store(lowering.value_on(card, rows.total(), width));
                let workspace = lowering.value_on(card, 0, 0).buffer;
                Term { card, part, workspace, epilogue, prefetch: Vec::new() }
            };
            let terms = node.inputs.iter().zip(inputs).map(term).collect();
            let sum = Sum { family, rows, width, rounded, terms };
            // How large those are follows from the sum as a whole.
            for term in &sum.terms {
                if let BufferId::Scratch(value) = term.workspace {
                    lowering.schedule.sizes[value as usize].1 = 4 * sum.workspace_words();
                }
            }
            Kernel::Sum(sum)
        });
        let Kernel::Sum(Sum { terms, .. }) = kernel else { unreachable!("it was made as a sum") };
        let own = terms.iter().find(|term| term.card == node.card);
        own.expect("a sum is wanted only by cards that have a part in it").epilogue.out
    }

    /// The launch that all nodes with these inputs share, which `make` gives for the first.
    fn shared_launch(
        &mut self,
        node: &Node,
        inputs: &[View],
        make: impl FnOnce(&mut Self) -> Kernel,
    ) -> &mut Kernel {
        assert!(inputs.iter().all(|view| view.offset == 0), "only whole values cross cards");
        if !self.exchanges.contains_key(&node.inputs) {
            let (card, scope) = (self.graph[node.inputs[0]].card, node.scope.clone());
            let launch = Launch { card, scope, ops: vec![node.op.name()], kernel: make(self) };
            self.exchanges.insert(node.inputs.clone(), self.schedule.tasks.len());
            self.schedule.tasks.push(Task { launch, stack: Vec::new() });
        }
        &mut self.schedule.tasks[self.exchanges[&node.inputs]].launch.kernel
    }
}
