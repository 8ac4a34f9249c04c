//! The buffers that each kernel reads and writes.

use super::*;
use crate::plan::{Access, Expr};

type Uses<'a> = Vec<(&'a mut BufferId, Access)>;

impl Kernel {
    /// The distinct buffers that the kernel binds, the step's first.
    pub fn bindings(&self) -> Vec<(BufferId, Access)> {
        let mut bindings = vec![(BufferId::Step, Access::Read)];
        if let Self::Attention(attention) = self {
            bindings.push((BufferId::PageTable(attention.cache.pool), Access::Read));
        }
        if let Self::Matmul(Matmul { weights, .. }) | Self::Embed(Embed { weights, .. }) = self
            && weights.parts.iter().any(|part| part.format.has_grid())
        {
            bindings.push((BufferId::Grids, Access::Read));
        }
        if let Self::Matmul(Matmul { experts: Some(experts), .. }) = self {
            bindings.extend(experts.places.map(|places| (places.table, Access::Read)));
        }
        if let Self::Admit(admit) = self {
            bindings.extend([BufferId::Ledger, admit.table].map(|id| (id, Access::Write)));
            for layer in [&admit.layer].into_iter().chain(&admit.ahead) {
                bindings.extend([(layer.buffer, Access::Read), (layer.bank.buffer, Access::Write)]);
            }
        }
        for (&mut buffer, access) in self.clone().buffers_mut() {
            if !bindings.contains(&(buffer, access)) {
                bindings.push((buffer, access));
            }
        }
        bindings
    }

    /// How many of those it needs at once. A matmul's workspace takes the place of its input.
    pub fn bound_at_once(&self) -> u32 {
        let replaced = if let Self::Matmul(_) = self { self.workspaces().len() } else { 0 };
        (self.bindings().len() - replaced) as u32
    }

    /// The buffers that it binds for writing, but whose content is undefined afterwards.
    pub fn workspaces(&self) -> Vec<BufferId> {
        match self {
            Self::Matmul(matmul) => matmul.narrowed.into_iter().chain(matmul.arranged).collect(),
            Self::Attention(attention) => {
                let queries = attention.spans.as_ref().map(|_| attention.queries.buffer);
                let partials = attention.merge.as_ref().map(|_| attention.partials.buffer);
                queries.into_iter().chain(partials).collect()
            }
            _ => Vec::new(),
        }
    }

    pub(crate) fn epilogue_mut(&mut self) -> Option<&mut Epilogue> {
        match self {
            Self::Matmul(Matmul { epilogue, .. }) | Self::Map(Map { epilogue, .. }) => {
                Some(epilogue)
            }
            _ => None,
        }
    }

    pub(crate) fn weights_mut(&mut self) -> Option<&mut Weights> {
        match self {
            Self::Matmul(Matmul { weights, .. }) | Self::Embed(Embed { weights, .. }) => {
                Some(weights)
            }
            _ => None,
        }
    }

    /// Every mention of a buffer that a pass may rename.
    pub(crate) fn buffers_mut(&mut self) -> Uses<'_> {
        use Access::{Read, Write};
        let mut uses = Uses::new();
        match self {
            Self::Embed(Embed { weights, out, .. }) => {
                uses.extend(weights.parts.iter_mut().map(|part| (&mut part.buffer, Read)));
                uses.push((&mut out.buffer, Write));
            }
            Self::Matmul(Matmul {
                input,
                norm,
                weights,
                experts,
                epilogue,
                route,
                combine,
                select,
                narrowed,
                arranged,
                ..
            }) => {
                let routing_access = if route.is_some() { Write } else { Read };
                if let Some(route) = route {
                    route_uses(route, Read, &mut uses);
                }
                uses.push((&mut input.buffer, Read));
                uses.extend(norm.iter_mut().map(|norm| (&mut norm.weight, Read)));
                uses.extend(weights.parts.iter_mut().map(|part| (&mut part.buffer, Read)));
                uses.extend(experts.iter_mut().map(|experts| match &mut experts.source {
                    TileSource::Routing(routing) => (&mut routing.buffer, routing_access),
                    TileSource::Groups(groups) => (&mut groups.buffer, Read),
                }));
                epilogue_uses(epilogue, &mut uses);
                if let Some(combine) = combine {
                    uses.push((&mut combine.routing.buffer, Read));
                    epilogue_uses(&mut combine.epilogue, &mut uses);
                }
                if let Some(select) = select {
                    route_uses(&mut select.route, Write, &mut uses);
                    if let Some(Group { routing, out, .. }) = &mut select.group {
                        uses.extend([(&mut routing.buffer, Write), (&mut out.buffer, Write)]);
                    }
                }
                uses.extend(narrowed.iter_mut().chain(arranged).map(|buffer| (buffer, Write)));
            }
            Self::Map(Map { source, epilogue, .. }) => {
                match source {
                    Some(MapSource::Combine { pairs, routing }) => {
                        uses.extend([(&mut pairs.buffer, Read), (&mut routing.buffer, Read)]);
                    }
                    Some(MapSource::Merge { partials, .. }) => {
                        uses.push((&mut partials.buffer, Read))
                    }
                    None => {}
                }
                epilogue_uses(epilogue, &mut uses);
            }
            Self::Spans(spans) => spans_uses(spans, &mut uses),
            Self::Attention(Attention {
                queries, cache, partials, spans, merge, prefetch, ..
            }) => {
                let made_here = if spans.is_some() { Write } else { Read };
                if let Some(spans) = spans {
                    spans_uses(spans, &mut uses);
                }
                uses.push((&mut queries.buffer, made_here));
                uses.extend(cache.shards.iter_mut().map(|shard| (shard, made_here)));
                uses.push((&mut partials.buffer, Write));
                if let Some(epilogue) = merge {
                    epilogue_uses(epilogue, &mut uses);
                }
                uses.extend(prefetch.iter_mut().map(|stretch| (&mut stretch.buffer, Read)));
            }
            Self::Route(route) => route_uses(route, Read, &mut uses),
            Self::Group(Group { routing, out, .. }) => {
                uses.extend([(&mut routing.buffer, Read), (&mut out.buffer, Write)]);
            }
            Self::Admit(admit) => uses.push((&mut admit.routing.buffer, Read)),
            Self::SliceMax(Slices { logits, shaped, maxima, .. }) => {
                uses.push((&mut logits.buffer, Read));
                uses.extend([(&mut shaped.buffer, Write), (&mut maxima.buffer, Write)]);
            }
            Self::Sample(Sample { slices, out }) | Self::Nominate(Nominate { slices, out }) => {
                let Slices { logits, shaped, maxima, .. } = slices;
                uses.extend([logits, shaped, maxima].map(|view| (&mut view.buffer, Read)));
                uses.push((&mut out.buffer, Write));
            }
            Self::Score(Score { logits, tokens, out, .. }) => {
                uses.extend([(&mut logits.buffer, Read), (&mut tokens.buffer, Read)]);
                uses.push((&mut out.buffer, Write));
            }
            Self::Elect(Elect { nominations, out, .. }) => {
                uses.extend([(&mut nominations.buffer, Read), (&mut out.buffer, Write)]);
            }
            Self::Exchange(Exchange { sources, destinations, .. }) => {
                uses.extend(sources.iter_mut().map(|piece| (&mut piece.buffer, Read)));
                uses.extend(destinations.iter_mut().map(|(_, buffer)| (buffer, Write)));
            }
            // The weights that it prefetches are bound by the launches that read them.
            Self::Sum(Sum { terms, .. }) => {
                for Term { part, workspace, epilogue, .. } in terms {
                    uses.extend([(&mut part.buffer, Read), (workspace, Write)]);
                    epilogue_uses(epilogue, &mut uses);
                }
            }
        }
        uses
    }
}

fn spans_uses<'a>(spans: &'a mut Spans, uses: &mut Uses<'a>) {
    for SpanJob { input, norm, sink, .. } in &mut spans.jobs {
        uses.push((&mut input.buffer, Access::Read));
        uses.extend(norm.iter_mut().map(|norm| (&mut norm.weight, Access::Read)));
        match sink {
            Sink::View(out) => uses.push((&mut out.buffer, Access::Write)),
            Sink::Cache(cache, _) => {
                uses.extend(cache.shards.iter_mut().map(|shard| (shard, Access::Write)));
            }
        }
    }
}

fn route_uses<'a>(route: &'a mut Route, of_scores: Access, uses: &mut Uses<'a>) {
    uses.push((&mut route.scores.buffer, of_scores));
    uses.extend(route.bias.iter_mut().map(|bias| (bias, Access::Read)));
    uses.push((&mut route.out.buffer, Access::Write));
}

fn epilogue_uses<'a>(epilogue: &'a mut Epilogue, uses: &mut Uses<'a>) {
    for leaf in epilogue.expr.leaves_mut() {
        if let Expr::Load { view, .. } = leaf {
            uses.push((&mut view.buffer, Access::Read));
        }
    }
    uses.push((&mut epilogue.out.buffer, Access::Write));
}
