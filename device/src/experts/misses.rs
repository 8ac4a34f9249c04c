//! The CPU computes a layer's misses, with the kernels that the card runs on its hits.

use laguna_compiler::plan::{Admit, BufferId, ExpertTiles, Kernel, Launch, Part, TileSource, View};

use crate::cpu::{Processor, Stage};

pub(super) struct Misses {
    stages: Vec<Stage>,
    /// What the first matmul reads, and the pairs that the last one writes.
    pub input: View,
    out: View,
}

impl Misses {
    /// `launches` follow `admit`. Also gives how many of them are its experts' work.
    pub(super) fn new(admit: &Admit, launches: &[Launch]) -> (Self, usize) {
        let matmuls =
            launches.iter().enumerate().filter_map(|(index, launch)| match &launch.kernel {
                Kernel::Matmul(matmul) if matmul.experts?.places.is_some() => Some((index, matmul)),
                _ => None,
            });
        let ends = matmuls.clone().next().zip(matmuls.clone().next_back());
        let ((_, first), (end, last)) = ends.expect("an admission is for some matmuls");
        let own = launches[..=end].iter().map(|launch| from_host(admit, launch.kernel.clone()));
        let stages = own.flat_map(|kernel| Stage::all_of(&kernel)).collect();
        (Self { stages, input: first.input, out: last.epilogue.out }, end + 1)
    }

    /// Computes the pairs of the experts that are `missed`, and gives the writes that put them on the
    /// card. The `host` has the step and the norms' gains.
    pub(super) fn compute(
        &self,
        host: &mut Processor,
        (admit, missed): (&Admit, &[u32]),
        [routing, input]: [&[u32]; 2],
        rows: u32,
    ) -> Vec<(BufferId, usize, Vec<u32>)> {
        if missed.iter().all(|&is_missed| is_missed == 0) {
            return Vec::new();
        }
        let places =
            missed.iter().zip(admit.layer.experts + 1..).map(|(is_missed, id)| is_missed * id);
        let table: Vec<u32> = places.chain([0]).collect();
        for (buffer, words) in
            [(admit.table, &table[..]), (admit.routing.buffer, routing), (self.input.buffer, input)]
        {
            host.words(buffer)[..words.len()].copy_from_slice(words);
        }
        host.run(&self.stages, u32::MAX);

        let slots = admit.routing.width as usize / 2;
        let picks = (0..rows as usize).flat_map(|row| &routing[admit.routing.row(row)][..slots]);
        let own = picks.enumerate().filter(|&(_, &expert)| missed.get(expert as usize) == Some(&1));
        let results = host.read(self.out.buffer);
        let write = |(pair, _)| {
            (self.out.buffer, self.out.row(pair).start, results[self.out.row(pair)].to_vec())
        };
        own.map(write).collect()
    }
}

/// The kernel with the layer's experts in place of its slots, and without the shared expert.
fn from_host(admit: &Admit, mut kernel: Kernel) -> Kernel {
    let layer = &admit.layer;
    if let Kernel::Matmul(matmul) = &mut kernel {
        let source = TileSource::Routing(admit.routing);
        matmul.experts = matmul.experts.map(|experts| ExpertTiles { source, ..experts });
        matmul.weights.parts.retain(|part| part.buffer == layer.bank.buffer);
        for part in &mut matmul.weights.parts {
            let matrix = layer.matrices.iter().rfind(|matrix| matrix.offset <= part.offset);
            *part = Part {
                experts: layer.experts + 1..2 * layer.experts + 1,
                format: matrix.expect("the first is at the start").format,
                buffer: layer.buffer,
                expert_stride: layer.expert_bytes,
                ..part.clone()
            };
        }
    }
    kernel
}
