//! The values that templates are rendered with, and the bindings that those values name.

use laguna_compiler::format::CacheElement;
use laguna_compiler::plan::{
    Access, Binary, BufferId, CacheView, Epilogue, Expr, Groups, Norm, Rows, Unary, View,
};
use serde_json::{Value, json};

/// The type of a binding's elements.
pub(crate) type Element = &'static str;
pub(crate) const F32: Element = "f32";
pub(crate) const U32: Element = "u32";
pub(crate) const F32X4: Element = "vec4<f32>";
pub(crate) const U32X2: Element = "vec2<u32>";
pub(crate) const U32X4: Element = "vec4<u32>";

/// A template with all that it needs.
pub(crate) struct Specialised {
    pub template: &'static str,
    pub values: Value,
    pub bindings: Vec<(BufferId, Access)>,
    pub uniform: Option<[u32; 2]>,
    pub workgroups: [u32; 3],
}

struct Binding {
    buffer: BufferId,
    access: Access,
    element: Element,
    name: String,
}

/// Gives buffers their bindings and their names in the shader.
pub(crate) struct Binder(Vec<Binding>);

impl Binder {
    pub(crate) fn new() -> Self {
        let mut binder = Self(Vec::new());
        binder.bind("step_words", BufferId::Step, Access::Read, U32);
        binder
    }

    /// The name of `buffer`: `wanted`, unless the buffer has one or the name is taken.
    pub(crate) fn bind(
        &mut self,
        wanted: &str,
        buffer: BufferId,
        access: Access,
        element: Element,
    ) -> String {
        let same = |known: &&Binding| {
            (known.buffer, known.access, known.element) == (buffer, access, element)
        };
        if let Some(known) = self.0.iter().find(same) {
            return known.name.clone();
        }
        let taken = self.0.iter().any(|known| known.name == wanted);
        let name = if taken { format!("{wanted}_{}", self.0.len()) } else { wanted.to_owned() };
        self.0.push(Binding { buffer, access, element, name: name.clone() });
        name
    }

    pub(crate) fn view(
        &mut self,
        wanted: &str,
        view: View,
        access: Access,
        element: Element,
    ) -> Value {
        let name = self.bind(wanted, view.buffer, access, element);
        json!({ "name": name, "offset": view.offset, "width": view.width, "stride": view.stride })
    }

    pub(crate) fn norm(&mut self, norm: Option<Norm>, element: Element) -> Value {
        norm.map_or(Value::Null, |Norm { weight, eps }| {
            json!({ "name": self.bind("gains", weight, Access::Read, element), "eps": float(eps) })
        })
    }

    pub(crate) fn groups(&mut self, groups: Groups, access: Access) -> Value {
        json!({ "name": self.bind("groups", groups.buffer, access, U32)})
    }

    pub(crate) fn cache(&mut self, cache: &CacheView, access: Access, element: Element) -> Value {
        let shards: Vec<String> =
            cache.shards.iter().map(|&shard| self.bind("cache", shard, access, element)).collect();
        // With one shard, any page is in it, and the shader need not depend on the pool's size.
        let pages_per_shard = if shards.len() == 1 { 1 << 31 } else { cache.pages_per_shard };
        json!({
            "shards": shards,
            "pages_per_shard": pages_per_shard,
            "pool": cache.pool as u32,
            "element": cache.element.name(),
            "head_page_bytes": cache.element.head_page_bytes(cache.head_dim),
            "int8_scales": CacheElement::INT8_SCALES.map(float),
        })
    }

    pub(crate) fn epilogue(&mut self, epilogue: &Epilogue) -> Value {
        json!({ "expr": self.expr(&epilogue.expr), "out": self.view("out", epilogue.out, Access::Write, F32) })
    }

    /// WGSL in terms of `row`, `column` and the results `r0` and `r1`.
    fn expr(&mut self, expr: &Expr) -> String {
        match expr {
            Expr::Result(index) => format!("r{index}"),
            Expr::Constant(constant) => float(*constant),
            Expr::Load { view, repeat } => {
                let name = self.bind("operand", view.buffer, Access::Read, F32);
                let column =
                    if *repeat == 1 { "column".into() } else { format!("column / {repeat}u") };
                format!("{name}[row * {}u + {}u + {column}]", view.stride, view.offset)
            }
            Expr::Unary(Unary::Tanh, x) => format!("bounded_tanh({})", self.expr(x)),
            Expr::Unary(op, x) => format!("{}({})", op.name(), self.expr(x)),
            Expr::Binary(Binary::Add, a, b) => format!("({} + {})", self.expr(a), self.expr(b)),
            Expr::Binary(Binary::Mul, a, b) => format!("({} * {})", self.expr(a), self.expr(b)),
        }
    }

    /// Adds to `values` what the prelude needs.
    pub(crate) fn finish(
        self,
        template: &'static str,
        rows: Rows,
        threads: u32,
        workgroups: [u32; 3],
        mut values: Value,
    ) -> Specialised {
        let declare = |Binding { access, element, name, .. }: &Binding| {
            let access = if *access == Access::Read { "read" } else { "read_write" };
            json!({ "name": name, "element": element, "access": access })
        };
        values["bindings"] = self.0.iter().map(declare).collect();
        values["threads"] = threads.into();
        values["outputs"] = rows.outputs.into();
        values["slots"] = rows.slots.into();
        let bindings = self.0.iter().map(|binding| (binding.buffer, binding.access)).collect();
        Specialised { template, values, bindings, uniform: None, workgroups }
    }
}

/// A literal that reads back as the same f32.
pub(crate) fn float(value: f32) -> String {
    format!("{value:?}f")
}
