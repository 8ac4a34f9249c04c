//! A config's `quantization_config`.
//!
//! Loading takes each matrix's format from its tensors, and reads this only to refuse what it
//! could not tell from them. Planning has no tensors, and takes the formats from here.

use fancy_regex::Regex;
use laguna_compiler::format::{COLUMN_ALIGNMENT, Float, Format};
use laguna_compiler::tensors::Matrix;
use serde_json::Value;

const KEY: &str = "quantization_config";
/// The block of nearly every FP8 release.
const USUAL_BLOCK: [u32; 2] = [128, 128];

/// What to say about a checkpoint that another tool has quantised.
pub(super) fn foreign(tool: &str) -> String {
    format!(
        "this is an {tool} checkpoint, which is not supported; use the model's BF16, FP8, NVFP4, \
         INT4 or GGUF release"
    )
}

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
        return Err(format!("`quantization` is set: {}", foreign("MLX")));
    }
    if is_empty(section) {
        return Ok(());
    }
    let method = &section["quant_method"];
    match method.as_str().map(str::to_uppercase).as_deref() {
        Some(tool @ ("AWQ" | "GPTQ")) => {
            return Err(format!("`{KEY}.quant_method` is {method}: {}", foreign(tool)));
        }
        None => return Err(format!("`{KEY}.quant_method` is missing")),
        Some(_) => one_of(method, "quant_method", &["compressed-tensors".into(), "fp8".into()])?,
    }
    one_of(&section["fmt"], "fmt", &["e4m3".into()])?;
    check_format(&section["format"], "format")?;
    one_of(&section["quantization_status"], "quantization_status", &["compressed".into()])?;
    if !is_empty(&section["sparsity_config"]) {
        return Err(format!(
            "`{KEY}.sparsity_config` is set, but sparse weights are not supported"
        ));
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

fn check_format(format: &Value, path: &str) -> Result<(), String> {
    // FP8 weights are called naive where the activations are not quantised too.
    let formats = ["pack", "float", "naive", "nvfp4-pack"].map(|kind| format!("{kind}-quantized"));
    let formats = formats.into_iter().chain(["mixed-precision".into()]).map(Value::from);
    one_of(format, path, &formats.collect::<Vec<_>>())
}

/// How a group of modules is quantised. A `group` of `None` is a scale per channel, or per tensor.
#[derive(Clone, Copy)]
enum Scheme {
    Int { bits: u32, group: Option<u32>, zero_points: bool },
    Fp8 { block_rows: u32, group: Option<u32> },
    Nvfp4,
}

impl Scheme {
    /// Reads the entry of `config_groups` that has this name.
    fn parse(name: &str, entry: &Value) -> Result<Self, String> {
        check_format(&entry["format"], &format!("config_groups.{name}.format"))?;
        let weights = &entry["weights"];
        let path = |key: &str| format!("config_groups.{name}.weights.{key}");
        let check = |key: &str, supported: &[Value]| one_of(&weights[key], &path(key), supported);
        let group = || {
            let size = Some(&weights["group_size"]).filter(|size| !size.is_null() && **size != -1);
            size.map(|size| group_size(size, &path("group_size"))).transpose()
        };
        check("type", &["int".into(), "float".into()])?;
        check("num_bits", &[4.into(), 8.into()])?;
        check("actorder", &["weight".into(), "static".into(), false.into()])?;
        let bits = weights["num_bits"].as_u64().unwrap_or(8) as u32;
        if weights["type"] != "float" {
            check("strategy", &["group".into(), "channel".into()])?;
            return Ok(Self::Int {
                bits,
                group: group()?,
                zero_points: weights["symmetric"] == false,
            });
        }
        check("symmetric", &[true.into()])?;
        if bits == 4 {
            check("strategy", &["tensor_group".into()])?;
            return check("group_size", &[16.into()]).map(|()| Self::Nvfp4);
        }
        check("strategy", &["block", "group", "channel", "tensor"].map(Value::from))?;
        match &weights["block_structure"] {
            Value::Null => Ok(Self::Fp8 { block_rows: 1, group: group()? }),
            block => Self::fp8_blocks(block, &path("block_structure")),
        }
    }

    fn fp8_blocks(block: &Value, path: &str) -> Result<Self, String> {
        let rows = block[0].as_u64().and_then(|rows| u32::try_from(rows).ok());
        let rows = rows.filter(|&rows| rows > 0);
        let block_rows = rows.ok_or_else(|| format!("`{KEY}.{path}` is {block}, not two sizes"))?;
        Ok(Self::Fp8 { block_rows, group: Some(group_size(&block[1], path)?) })
    }
}

fn group_size(size: &Value, path: &str) -> Result<u32, String> {
    let columns = size.as_u64().filter(|columns| (1..=1 << 16).contains(columns));
    let columns = columns.map(|columns| columns as u32);
    columns.filter(|columns| columns.is_multiple_of(COLUMN_ALIGNMENT)).ok_or_else(|| {
        format!("`{KEY}.{path}` has groups of {size}; supported: multiples of {COLUMN_ALIGNMENT}")
    })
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
    groups: Vec<(Vec<Pattern>, Scheme)>,
}

impl Declared {
    pub(super) fn new(config: &Value) -> Result<Self, String> {
        check_supported(config)?;
        let plain = match config["dtype"].as_str().or(config["torch_dtype"].as_str()) {
            Some("float32") => Float::F32,
            Some("float16") => Float::F16,
            _ => Float::Bf16,
        };
        let section = &config[KEY];
        if section["quant_method"] == "fp8" {
            let scheme = match &section["weight_block_size"] {
                Value::Null => Scheme::Fp8 { block_rows: 1, group: None },
                block => Scheme::fp8_blocks(block, "weight_block_size")?,
            };
            let mut ignored = vec![Pattern::Name("lm_head".into())];
            for key in ["ignored_layers", "modules_to_not_convert"] {
                ignored.extend(Pattern::list(&section[key])?);
            }
            return Ok(Self { plain, ignored, groups: vec![(vec![Pattern::Linear], scheme)] });
        }
        // A group without weights quantises only activations, which we leave as they are.
        let groups = groups(section).filter(|(_, entry)| !entry["weights"].is_null());
        let groups = groups.map(|(name, entry)| {
            Ok((Pattern::list(&entry["targets"])?, Scheme::parse(name, entry)?))
        });
        let groups = groups.collect::<Result<_, String>>()?;
        Ok(Self { plain, ignored: Pattern::list(&section["ignore"])?, groups })
    }

    fn scheme(&self, matrix: &Matrix) -> Option<Scheme> {
        let rank = |patterns: &[Pattern]| {
            patterns.iter().filter_map(|pattern| pattern.rank(&matrix.module)).min()
        };
        let matching =
            self.groups.iter().filter_map(|(targets, scheme)| Some((rank(targets)?, *scheme)));
        let (_, scheme) = matching.min_by_key(|&(rank, _)| rank)?;
        rank(&self.ignored).is_none().then_some(scheme)
    }

    /// Without its zero points, an asymmetric matrix would pass for a symmetric one.
    pub(super) fn has_zero_points(&self, matrix: &Matrix) -> bool {
        let is_asymmetric = |scheme| matches!(scheme, Scheme::Int { zero_points: true, .. });
        self.groups.iter().any(|&(_, scheme)| is_asymmetric(scheme))
            && self.scheme(matrix).is_some_and(is_asymmetric)
    }

    /// The rows and columns of an FP8 block. A partial last block hides them from the tensors.
    pub(super) fn block(&self, matrix: &Matrix) -> [u32; 2] {
        match self.scheme(matrix) {
            Some(Scheme::Fp8 { block_rows, group: Some(group) }) => [block_rows, group],
            _ => USUAL_BLOCK,
        }
    }

    pub(super) fn format(&self, matrix: &Matrix) -> Format {
        let row = matrix.columns.next_multiple_of(COLUMN_ALIGNMENT);
        match self.scheme(matrix) {
            Some(Scheme::Int { bits, group, zero_points }) => {
                Format::int(bits, group.unwrap_or(row), self.plain, zero_points)
            }
            Some(Scheme::Fp8 { group, .. }) => Format::fp8(group.unwrap_or(row), self.plain),
            Some(Scheme::Nvfp4) => Format::NVFP4,
            None => Format::Float(self.plain),
        }
    }
}
