//! A kernel's parameter list, built together with the arguments of one launch.

use std::mem::offset_of;

use laguna_compiler::plan::{
    Access, Binary, BufferId, CacheView, Epilogue, Expr, Norm, Rows, Unary, View,
};
use laguna_compiler::step::Header;
use serde_json::Value;

use super::Argument;

/// The grid, the threads of a block, and its dynamic shared memory.
pub(super) struct Geometry {
    pub grid: [u32; 3],
    pub threads: u32,
    pub shared_bytes: u32,
}

/// A template with all that it needs.
pub(super) struct Specialised {
    pub template: &'static str,
    pub values: Value,
    pub geometry: Geometry,
    pub arguments: Vec<Argument>,
}

/// Each method makes a name available in the kernel's body: a parameter, or a local that gathers
/// several. What goes this way is not part of the source, so launches that differ in it share one.
pub(super) struct Parameters {
    declarations: Vec<String>,
    locals: Vec<String>,
    arguments: Vec<Argument>,
    operands: usize,
}

impl Parameters {
    pub(super) fn without_step() -> Self {
        Self { declarations: vec![], locals: vec![], arguments: vec![], operands: 0 }
    }

    /// Declares `step`, `slots` and `active_rows`, which counts pairs if there are slots.
    pub(super) fn new(rows: Rows) -> Self {
        let mut parameters = Self::without_step();
        let count_at =
            if rows.outputs { offset_of!(Header, outputs) } else { offset_of!(Header, rows) };
        parameters.buffer("step", "const unsigned", BufferId::Step);
        parameters.words([("count_at", count_at as u32 / 4), ("slots", rows.slots)]);
        parameters.local("const unsigned active_rows = step[count_at] * slots;".into());
        parameters
    }

    pub(super) fn local(&mut self, statement: String) {
        self.locals.push(format!("    {statement}"));
    }

    /// No plan reads and writes one buffer under two names, but two may be written.
    pub(super) fn buffer(&mut self, name: &str, element: &str, buffer: BufferId) {
        let qualifier = if element.starts_with("const") { " __restrict__" } else { "" };
        self.declarations.push(format!("{element}*{qualifier} {name}"));
        self.arguments.push(Argument::Buffer(buffer));
    }

    pub(super) fn address(&mut self, name: &str, element: &str, address: u64) {
        self.declarations.push(format!("{element}* {name}"));
        self.arguments.push(Argument::Address(address));
    }

    pub(super) fn word(&mut self, name: &str, value: u32) {
        self.declarations.push(format!("unsigned {name}"));
        self.arguments.push(Argument::Word(value));
    }

    pub(super) fn words<const N: usize>(&mut self, words: [(&str, u32); N]) {
        words.into_iter().for_each(|(name, value)| self.word(name, value));
    }

    pub(super) fn float(&mut self, name: &str, value: f32) {
        self.word(&format!("{name}_bits"), value.to_bits());
        self.local(format!("const float {name} = __uint_as_float({name}_bits);"));
    }

    pub(super) fn view(&mut self, name: &str, element: &str, view: View) {
        self.buffer(&format!("{name}_buffer"), element, view.buffer);
        self.word(&format!("{name}_offset"), view.offset);
        self.word(&format!("{name}_stride"), view.stride);
        self.local(format!(
            "const View<{element}> {name} = {{{name}_buffer + {name}_offset, {name}_stride}};"
        ));
    }

    /// Declares `gains` and `eps`, after `prefix`.
    pub(super) fn norm(&mut self, prefix: &str, norm: Norm) {
        self.buffer(&format!("{prefix}gains"), "const float", norm.weight);
        self.float(&format!("{prefix}eps"), norm.eps);
    }

    /// Declares the function `{name}_page`, from a page's id to its first byte.
    pub(super) fn cache(&mut self, name: &str, cache: &CacheView, access: Access) {
        let element = if access == Access::Read { "const unsigned char" } else { "unsigned char" };
        let head_bytes = cache.element.head_page_bytes(cache.head_dim);
        self.word(&format!("{name}_page_bytes"), cache.heads.len() as u32 * head_bytes);
        self.word(&format!("{name}_shard_pages"), cache.pages_per_shard);
        let mut choices = String::new();
        for (index, &shard) in cache.shards.iter().enumerate() {
            self.buffer(&format!("{name}{index}"), element, shard);
            let start = format!("{name}{index} + page * {name}_page_bytes");
            choices += &if index + 1 == cache.shards.len() {
                format!("return {start};")
            } else {
                format!(
                    "if (page < {name}_shard_pages) return {start}; page -= {name}_shard_pages; "
                )
            };
        }
        self.local(format!("const auto {name}_page = [&](unsigned page) {{ {choices} }};"));
    }

    /// Declares, after `prefix`, `out` and the function `store`, which takes a row, a column and the
    /// two results there.
    pub(super) fn epilogue(&mut self, prefix: &str, epilogue: &Epilogue) {
        let value = self.expr(&epilogue.expr);
        self.view(&format!("{prefix}out"), "float", epilogue.out);
        self.local(format!(
            "const auto {prefix}store = [&](unsigned row, unsigned column, float r0, float r1) {{ {prefix}out.row(row)[column] = {value}; }};"
        ));
    }

    fn expr(&mut self, expr: &Expr) -> String {
        match expr {
            Expr::Result(index) => format!("r{index}"),
            Expr::Constant(constant) => format!("__uint_as_float({:#x}u)", constant.to_bits()),
            Expr::Load { view, repeat } => {
                let name = format!("operand{}", self.operands);
                self.operands += 1;
                self.view(&name, "const float", *view);
                format!("{name}.row(row)[column / {repeat}]")
            }
            Expr::Unary(Unary::Tanh, x) => format!("tanhf({})", self.expr(x)),
            Expr::Unary(op, x) => format!("{}({})", op.name(), self.expr(x)),
            Expr::Binary(Binary::Add, a, b) => format!("({} + {})", self.expr(a), self.expr(b)),
            Expr::Binary(Binary::Mul, a, b) => format!("mul({}, {})", self.expr(a), self.expr(b)),
        }
    }

    pub(super) fn finish(
        self,
        template: &'static str,
        geometry: Geometry,
        mut values: Value,
    ) -> Specialised {
        values["parameters"] = format!("\n    {}\n", self.declarations.join(",\n    ")).into();
        values["locals"] = self.locals.join("\n").into();
        Specialised { template, values, geometry, arguments: self.arguments }
    }
}
