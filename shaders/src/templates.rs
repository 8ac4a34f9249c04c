//! What the emitters of WGSL and of CUDA share: their templates' settings and vocabulary, and a
//! memory of what has been rendered.

use std::collections::HashMap;
use std::mem::offset_of;

use laguna_compiler::format::{Codes, Field, Grid, Quantised, Scales, Signs};
use laguna_compiler::step::{Header, Output, PAGE, Row, Tile};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior};
use serde_json::{Value, json};

/// Kernels' templates, and the distinct texts made from them, each held as a `T`.
pub struct Templates<T> {
    environment: Environment<'static>,
    rendered: Vec<T>,
    /// By template and parameters.
    known: HashMap<(&'static str, String), usize>,
}

impl<T> Templates<T> {
    /// From each template's name and text. A fault in one is our own bug, and panics.
    pub fn new(templates: &[(&'static str, &'static str)]) -> Self {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).keep_trailing_newline(true).build();
        environment.set_syntax(syntax.expect("the delimiters are the default ones"));
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        for &(name, text) in templates {
            environment.add_template(name, text).unwrap_or_else(|error| panic!("{error:#}"));
        }
        for (name, value) in step_layout() {
            environment.add_global(name, Serde(value));
        }
        Self { environment, rendered: Vec::new(), known: HashMap::new() }
    }

    /// The index in [`rendered`](Self::rendered) of a template with these values.
    pub fn render(
        &mut self,
        name: &'static str,
        values: &Value,
        hold: impl FnOnce(String) -> T,
    ) -> usize {
        *self.known.entry((name, values.to_string())).or_insert_with(|| {
            let template = self.environment.get_template(name);
            let text = template.and_then(|template| template.render(Serde(values)));
            self.rendered.push(hold(text.unwrap_or_else(|error| panic!("{error:#}"))));
            self.rendered.len() - 1
        })
    }

    /// In the order of their first use.
    pub fn rendered(&self) -> &[T] {
        &self.rendered
    }
}

/// For each record of the step buffer, its length and its fields' offsets, in words.
fn step_layout() -> [(&'static str, Value); 5] {
    macro_rules! record {
        ($record:ty: $($field:ident),*) => {
            json!({ "words": size_of::<$record>() / 4, $(stringify!($field): offset_of!($record, $field) / 4),* })
        };
    }
    [
        ("header", record!(Header: rows, outputs, tiles, rows_at, tiles_at, outputs_at, rope_at)),
        ("row", record!(Row: token, position, pages)),
        ("tile", record!(Tile: first_row, rows, position, table_at)),
        (
            "output",
            record!(Output: row, temperature, top_k, top_p, min_p, noise_key, mask_at, edits, own_edits, repetition, scores, scored),
        ),
        ("page", json!(PAGE)),
    ]
}

/// A format as templates read it. Each backend adds any codebook, in the form that suits it.
pub fn describe(quantised: Quantised) -> Value {
    let field = |field: Field| json!({ "bits": field.bits, "columns": field.columns, "straddles": field.straddles() });
    json!({
        "planes": quantised.planes(),
        "zero": quantised.zero(),
        "minimums": quantised.has_minimums(),
        "scale": field(quantised.scale_field()),
        "extra": quantised.extra_field().map(field),
        "codes": match quantised.codes {
            Codes::Int => "integer",
            Codes::ZeroPoints => "zero_points",
            Codes::Table(_) => "table",
            Codes::Grid(_) => "grid",
            Codes::E4m3 => "e4m3",
        },
        "scales": match quantised.scales {
            Scales::Float(float) => float.name(),
            Scales::E4m3 => "e4m3",
            Scales::F16Pair => "f16_pair",
            Scales::E8m0 => "e8m0",
            Scales::Int { .. } => "integer",
            Scales::Odd { .. } => "odd",
        },
        "grid": quantised.grid().map(describe_grid),
    })
}

fn describe_grid(grid: Grid) -> Value {
    json!({
        "first_entry": grid.first_entry(),
        "indices": grid.indices(),
        "index_bits": grid.index_bits(),
        "scale_bits": grid.scale_bits(),
        "spill_bits": grid.spill_bits(),
        "spills_at": (0..4).map(|run| grid.spill_at(run)).collect::<Value>(),
        "signs": match grid.signs() {
            Signs::Each => "each",
            Signs::Even => "even",
            Signs::Run => "run",
            Signs::Group => "group",
        },
    })
}
