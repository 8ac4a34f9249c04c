//! The words that model files are written in.

use std::ops::Range;

use super::{CacheId, Graph, NodeId, Op, Resources};
use crate::plan::{Binary, CacheLayer, Output, Unary};
use crate::rope::Rope;
use crate::tensors::{Matrix, MatrixId, Role, Vector, VectorId};

/// Builds one graph. Weight names are relative to the enclosing [`Builder::scope`]s.
pub(crate) struct Builder<'a> {
    graph: Graph,
    resources: &'a mut Resources,
    role: Role,
    norm_eps: f32,
    path: String,
}

impl<'a> Builder<'a> {
    pub(crate) fn new(resources: &'a mut Resources, role: Role, norm_eps: f32) -> Self {
        Self { graph: Graph::default(), resources, role, norm_eps, path: String::new() }
    }

    /// Takes further weights from another checkpoint.
    pub(crate) fn switch_to(&mut self, role: Role, norm_eps: f32) {
        (self.role, self.norm_eps) = (role, norm_eps);
    }

    pub(crate) fn finish(self) -> Graph {
        self.graph
    }

    pub(crate) fn scope<T>(&mut self, name: &str, build: impl FnOnce(&mut Self) -> T) -> T {
        let inner = self.name(name);
        let outer = std::mem::replace(&mut self.path, inner);
        let built = build(self);
        self.path = outer;
        built
    }

    pub(crate) fn output(&mut self, output: Output, value: NodeId) {
        self.graph.outputs.push((output, value));
    }

    pub(crate) fn width(&self, value: NodeId) -> u32 {
        self.graph[value].shape.width
    }

    pub(crate) fn embed(&mut self, module: &str, vocab: u32, hidden: u32) -> NodeId {
        let table = self.matrix(module, vocab, 0..vocab, hidden);
        self.push(Op::Embed(table), &[])
    }

    pub(crate) fn linear(&mut self, module: &str, rows: u32, x: NodeId) -> NodeId {
        self.linear_rows(module, rows, 0..rows, x)
    }

    /// A linear by some `rows` of a stored matrix.
    pub(crate) fn linear_rows(
        &mut self,
        module: &str,
        stored_rows: u32,
        rows: Range<u32>,
        x: NodeId,
    ) -> NodeId {
        let matrix = self.matrix(module, stored_rows, rows, self.width(x));
        self.push(Op::Linear(vec![matrix]), &[x])
    }

    /// A linear by `experts.{e}.{module}`, for the expert `e` of each slot.
    pub(crate) fn expert_linear(
        &mut self,
        module: &str,
        rows: u32,
        x: NodeId,
        routing: NodeId,
    ) -> NodeId {
        let (count, columns) = (self.width(self.graph[routing].inputs[0]), self.width(x));
        let experts = (0..count)
            .map(|e| vec![self.matrix(&format!("experts.{e}.{module}"), rows, 0..rows, columns)])
            .collect();
        self.push(Op::ExpertLinear(experts), &[x, routing])
    }

    pub(crate) fn norm(&mut self, module: &str, x: NodeId) -> NodeId {
        self.norm_each(module, self.width(x), x)
    }

    /// Norms each run of `span` columns by itself, with one weight for all.
    pub(crate) fn norm_each(&mut self, module: &str, span: u32, x: NodeId) -> NodeId {
        let weight = self.vector(&format!("{module}.weight"), span);
        self.push(Op::Norm { weight, eps: self.norm_eps }, &[x])
    }

    pub(crate) fn rope(&mut self, rope: &Rope, head_dim: u32, x: NodeId) -> NodeId {
        let ropes = &mut self.resources.ropes;
        let table = ropes.iter().position(|known| known == rope).unwrap_or_else(|| {
            ropes.push(rope.clone());
            ropes.len() - 1
        });
        self.push(Op::Rope { table, head_dim }, &[x])
    }

    /// Writes the cache of the current scope, which every graph of the model shares.
    pub(crate) fn store(
        &mut self,
        window: Option<u32>,
        head_dim: u32,
        keys: NodeId,
        values: NodeId,
    ) -> NodeId {
        let kv_heads = self.width(keys) / head_dim;
        let cache = CacheLayer { name: self.label(), window, kv_heads, head_dim };
        let caches = &mut self.resources.caches;
        let index = caches.iter().position(|known| *known == cache).unwrap_or_else(|| {
            caches.push(cache);
            caches.len() - 1
        });
        self.push(Op::Store(CacheId(index)), &[keys, values])
    }

    pub(crate) fn attention(&mut self, queries: NodeId, store: NodeId) -> NodeId {
        let Op::Store(cache) = self.graph[store].op else { panic!("attention needs a store") };
        self.push(Op::Attention(cache), &[queries, store])
    }

    pub(crate) fn route(&mut self, bias: &str, top_k: u32, scale: f32, scores: NodeId) -> NodeId {
        let bias = Some(self.vector(bias, self.width(scores)));
        self.push(Op::Route { bias, top_k, softmax: false, scale, shared: false }, &[scores])
    }

    /// The largest logits, weighted by their softmax.
    pub(crate) fn route_by_softmax(&mut self, top_k: u32, logits: NodeId) -> NodeId {
        let route = Op::Route { bias: None, top_k, softmax: true, scale: 1.0, shared: false };
        self.push(route, &[logits])
    }

    pub(crate) fn combine(&mut self, pairs: NodeId, routing: NodeId) -> NodeId {
        self.push(Op::Combine, &[pairs, routing])
    }

    pub(crate) fn add(&mut self, a: NodeId, b: NodeId) -> NodeId {
        self.push(Op::Binary(Binary::Add), &[a, b])
    }

    pub(crate) fn mul(&mut self, a: NodeId, b: NodeId) -> NodeId {
        self.push(Op::Binary(Binary::Mul), &[a, b])
    }

    pub(crate) fn scale(&mut self, factor: f32, x: NodeId) -> NodeId {
        if factor == 1.0 { x } else { self.push(Op::Scale(factor), &[x]) }
    }

    pub(crate) fn silu(&mut self, x: NodeId) -> NodeId {
        self.push(Op::Unary(Unary::Silu), &[x])
    }

    pub(crate) fn sigmoid(&mut self, x: NodeId) -> NodeId {
        self.push(Op::Unary(Unary::Sigmoid), &[x])
    }

    pub(crate) fn softplus(&mut self, x: NodeId) -> NodeId {
        self.push(Op::Unary(Unary::Softplus), &[x])
    }

    pub(crate) fn tanh(&mut self, x: NodeId) -> NodeId {
        self.push(Op::Unary(Unary::Tanh), &[x])
    }

    pub(crate) fn repeat(&mut self, times: u32, x: NodeId) -> NodeId {
        self.push(Op::Repeat(times), &[x])
    }

    pub(crate) fn concat(&mut self, parts: &[NodeId]) -> NodeId {
        self.push(Op::Concat, parts)
    }

    pub(crate) fn select_outputs(&mut self, x: NodeId) -> NodeId {
        self.push(Op::SelectOutputs, &[x])
    }

    pub(crate) fn sample(&mut self, logits: NodeId) -> NodeId {
        self.push(Op::Sample, &[logits])
    }

    pub(crate) fn score(&mut self, logits: NodeId, tokens: NodeId) -> NodeId {
        self.push(Op::Score, &[logits, tokens])
    }

    fn push(&mut self, op: Op, inputs: &[NodeId]) -> NodeId {
        self.graph.push(op, inputs, (&self.label(), 0), self.resources)
    }

    fn name(&self, name: &str) -> String {
        if self.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.path) }
    }

    fn label(&self) -> String {
        match (self.role, self.path.as_str()) {
            (Role::Target, "") => "model".into(),
            (Role::Target, path) => path.trim_start_matches("model.").into(),
            (Role::Drafter, "") => "drafter".into(),
            (Role::Drafter, path) => format!("drafter.{path}"),
        }
    }

    fn matrix(
        &mut self,
        module: &str,
        stored_rows: u32,
        rows: Range<u32>,
        columns: u32,
    ) -> MatrixId {
        let (role, module) = (self.role, self.name(module));
        self.resources.tensors.matrix(Matrix { role, module, stored_rows, rows, columns })
    }

    fn vector(&mut self, name: &str, len: u32) -> VectorId {
        let (role, name) = (self.role, self.name(name));
        self.resources.tensors.vector(Vector { role, name, len })
    }
}
