//! A config's `quantization_config`.
//!
//! Loading takes each matrix's format from its tensors, and reads this only to refuse what it
//! could not tell from them. Planning has no tensors, and takes the formats from here.

use fancy_regex::Regex;
use laguna_compiler::format::{COLUMN_ALIGNMENT, Float, Format, Quantised};
use laguna_compiler::tensors::Matrix;
use serde_json::Value;

const KEY: &str = "quantization_config";

fn is_empty(value: &Value) -> bool {
    value.is_null() || value.as_object().is_some_and(|object| object.is_empty())
}

fn groups(section: &Value) -> impl Iterator<Item = (&String, &Value)> {
    section["config_groups"].as_object().into_iter().flatten()
}

/// Refuses `value`, found at `path`, unless it is absent or one of `supported`.
fn one_of(value: &Value, path: &str, supported: &[Value]) -> Result<(), String> {
    if value.is_null() || supported.contains(value) {
        return Ok(());
    }
    let supported: Vec<String> = supported.iter().map(Value::to_string).collect();
    Err(format!("`{KEY}.{path}` is {value}; supported: {}", supported.join(", ")))
}

fn check_supported(config: &Value) -> Result<(), String> {
    let section = &config[KEY];
    if !is_empty(&config["quantization"]) {
        return Err("`quantization` marks an MLX conversion, which is not supported; use the original release".into());
    }
    if is_empty(section) {
        return Ok(());
    }
    if section["quant_method"].is_null() {
        return Err(format!("`{KEY}.quant_method` is missing; supported: \"compressed-tensors\""));
    }
    one_of(&section["quant_method"], "quant_method", &["compressed-tensors".into()])?;
    one_of(&section["format"], "format", &["pack-quantized".into(), "mixed-precision".into()])?;
    one_of(&section["quantization_status"], "quantization_status", &["compressed".into()])?;
    if !is_empty(&section["sparsity_config"]) {
        return Err(format!(
            "`{KEY}.sparsity_config` is set, but sparse weights are not supported"
        ));
    }
    for (name, group) in groups(section) {
        let weights = |key: &str, supported: &[Value]| {
            one_of(
                &group["weights"][key],
                &format!("config_groups.{name}.weights.{key}"),
                supported,
            )
        };
        one_of(
            &group["format"],
            &format!("config_groups.{name}.format"),
            &["pack-quantized".into()],
        )?;
        weights("type", &["int".into()])?;
        weights("num_bits", &[4.into(), 8.into()])?;
        weights("strategy", &["group".into(), "channel".into()])?;
        weights("actorder", &["weight".into(), "static".into(), false.into()])?;
        if let Some(size) = group["weights"]["group_size"].as_u64()
            && (size % u64::from(COLUMN_ALIGNMENT) != 0 || size > u64::from(u32::MAX))
        {
            return Err(format!(
                "`{KEY}.config_groups.{name}.weights.group_size` is {size}; supported: multiples of 32"
            ));
        }
    }
    // At these two locations a rotation is already multiplied into the stored weights.
    for (name, transform) in groups(&section["transform_config"]) {
        for application in transform["apply"].as_array().into_iter().flatten() {
            let path = format!("transform_config.config_groups.{name}.apply.location");
            one_of(
                &application["location"],
                &path,
                &["weight_input".into(), "weight_output".into()],
            )?;
        }
    }
    Ok(())
}

/// How a config names modules. Where several match, the earlier kind wins.
enum Pattern {
    Name(String),
    Expression(Regex),
    Linear,
}

impl Pattern {
    fn list(patterns: &Value) -> Result<Vec<Self>, String> {
        let parse = |pattern: &str| match pattern.strip_prefix("re:") {
            Some(expression) => Regex::new(&format!("^(?:{expression})"))
                .map(Self::Expression)
                .map_err(|error| format!("`{KEY}` has the invalid pattern {pattern}: {error}")),
            None if pattern == "Linear" => Ok(Self::Linear),
            None => Ok(Self::Name(pattern.to_owned())),
        };
        patterns.as_array().into_iter().flatten().filter_map(Value::as_str).map(parse).collect()
    }

    /// The pattern's precedence, lowest first, if it matches.
    fn rank(&self, module: &str) -> Option<u8> {
        match self {
            Self::Name(name) => (name == module).then_some(0),
            Self::Expression(expression) => {
                expression.is_match(module).unwrap_or(false).then_some(1)
            }
            // The embedding and the router are modules of other classes.
            Self::Linear => {
                (!module.ends_with("embed_tokens") && !module.ends_with(".mlp.gate")).then_some(2)
            }
        }
    }
}

/// The formats that a config declares.
pub(super) struct Declared {
    plain: Float,
    ignored: Vec<Pattern>,
    /// A group size of 0 stands for a scale per channel.
    groups: Vec<(Vec<Pattern>, Format)>,
}

impl Declared {
    pub(super) fn new(config: &Value) -> Result<Self, String> {
        check_supported(config)?;
        let plain = match config["dtype"].as_str().or(config["torch_dtype"].as_str()) {
            Some("float32") => Float::F32,
            Some("float16") => Float::F16,
            _ => Float::Bf16,
        };
        let group = |(_, group): (_, &Value)| {
            let weights = &group["weights"];
            let format = Format::int(
                weights["num_bits"].as_u64().unwrap_or(8) as u32,
                weights["group_size"].as_u64().unwrap_or(0) as u32,
                plain,
                weights["symmetric"] == false,
            );
            Ok((Pattern::list(&group["targets"])?, format))
        };
        let groups = groups(&config[KEY]).map(group).collect::<Result<_, String>>()?;
        Ok(Self { plain, ignored: Pattern::list(&config[KEY]["ignore"])?, groups })
    }

    /// Without its zero points, an asymmetric matrix would pass for a symmetric one.
    pub(super) fn has_zero_points(&self, matrix: &Matrix) -> bool {
        self.groups.iter().any(|(_, format)| format.has_zero_points())
            && self.format(matrix).has_zero_points()
    }

    pub(super) fn format(&self, matrix: &Matrix) -> Format {
        let rank = |patterns: &[Pattern]| {
            patterns.iter().filter_map(|pattern| pattern.rank(&matrix.module)).min()
        };
        let matching =
            self.groups.iter().filter_map(|(targets, format)| Some((rank(targets)?, *format)));
        match matching.min_by_key(|&(rank, _)| rank).filter(|_| rank(&self.ignored).is_none()) {
            Some((_, Format::Quantised(format))) if format.group == 0 => {
                Format::Quantised(Quantised {
                    group: matrix.columns.next_multiple_of(COLUMN_ALIGNMENT),
                    ..format
                })
            }
            Some((_, format)) => format,
            None => Format::Float(self.plain),
        }
    }
}
