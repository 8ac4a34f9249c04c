//! Safetensors checkpoints: their shards, and the tensors that make each weight.

use laguna_compiler::config::Architecture;
use laguna_compiler::config::gguf::HeaderError;
use laguna_compiler::format::COLUMN_ALIGNMENT;
use laguna_compiler::tensors::{Matrix, Vector};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::ModelFiles;
use super::files::{Element, Entry, Tensor, TensorFiles};
use super::matrix::StoredMatrix;
use super::quantization::{Declared, foreign};
use crate::LoadError;
use crate::repack::Encoding;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// What Granite calls a layer's `mlp`.
const GRANITE_MLP: &str = "block_sparse_moe";

pub(super) fn open(model: &ModelFiles) -> Result<TensorFiles, LoadError> {
    let mut files = TensorFiles::new(model.path());
    for name in model.shards()? {
        let (file, (data_at, metadata)) = model.folder.open(&name, parse_header)?;
        let size = data_at.saturating_add(metadata.data_len() as u64);
        if size != file.size {
            return Err(file.truncated(Some(size)));
        }
        let entries = metadata.tensors().into_iter().map(|(name, info)| {
            let at = data_at + info.data_offsets.0 as u64..data_at + info.data_offsets.1 as u64;
            let element = Element::Safetensors(info.dtype);
            (name, Entry { element, shape: info.shape.clone(), at })
        });
        files.add(file, entries)?;
    }
    // Their configs do not always say so.
    for (mark, tool) in [(".switch_mlp.", "MLX"), (".qweight", "AWQ or GPTQ")] {
        if let Some(name) = files.names().filter(|name| name.contains(mark)).min() {
            let problem = format!("{name} is among its tensors: {}", foreign(tool));
            return Err(LoadError::at(&files.path, problem));
        }
    }
    Ok(files)
}

/// Where the data starts, and what it holds. The crate's own reader wants the whole file.
fn parse_header(bytes: &[u8]) -> Result<(u64, Metadata), HeaderError> {
    let invalid =
        |why: String| HeaderError::Invalid(format!("not a valid safetensors file: {why}"));
    let (length, rest) = bytes.split_first_chunk().ok_or(HeaderError::Truncated)?;
    let length = u64::from_le_bytes(*length);
    if length > MAX_HEADER_BYTES {
        return Err(invalid(format!("it claims a header of {length} bytes")));
    }
    let json = rest.get(..length as usize).ok_or(HeaderError::Truncated)?;
    Ok((8 + length, serde_json::from_slice(json).map_err(|error| invalid(error.to_string()))?))
}

pub(super) fn vector<'a>(files: &'a TensorFiles, vector: &Vector) -> Result<Tensor<'a>, LoadError> {
    let internal = || files.get(&vector.name.replace(".experts.e_score", ".gate.e_score"));
    let tensor = files.get(&vector.name).or_else(internal);
    let tensor = tensor.ok_or_else(|| files.missing(&vector.name))?;
    tensor.expect_shape(&[vector.len as usize]).map(|()| tensor)
}

pub(super) fn gate_rows(files: &TensorFiles, prefix: &str, layer: usize) -> Option<usize> {
    let part = |part| files.get(&format!("{prefix}layers.{layer}.self_attn.g_proj.{part}"));
    part("weight").or_else(|| part("weight_packed"))?.shape.first().copied()
}

/// A matrix's format is read from the tensors that are there.
pub(super) fn matrix<'a>(
    files: &'a TensorFiles,
    declared: &Declared,
    architecture: Architecture,
    matrix: &Matrix,
) -> Result<StoredMatrix<'a>, LoadError> {
    let (rows, columns) = (matrix.stored_rows as usize, matrix.columns as usize);
    let granites =
        |router: &str| matrix.module.replace(".mlp.gate", &format!(".{GRANITE_MLP}.{router}"));
    // The published name, and then transformers' internal one.
    let names = match architecture {
        Architecture::Granite => [granites("router.layer"), granites("router")],
        _ => [matrix.module.clone(), matrix.module.replace(".shared_expert.", ".shared_experts.")],
    };
    for name in &names {
        let module = Module { files, name, matrix, declared, rows, columns };
        match (module.part("weight_packed"), module.part("weight")) {
            (Some(codes), _) if codes.is(Dtype::U8) => return module.nvfp4(codes),
            (Some(codes), _) => return module.integers(codes),
            (_, Some(codes)) if codes.is(Dtype::F8_E4M3) => return module.fp8(codes),
            (_, Some(weight)) => {
                weight.expect_shape(&[rows, columns])?;
                return StoredMatrix::plain(weight, matrix.rows.start as usize);
            }
            (None, None) => {}
        }
    }
    let mut missing = format!("{}.weight", names[0]);
    if let Some((names, expert, half, halves)) = fused_experts(architecture, &matrix.module) {
        if let Some(fused) = names.iter().find_map(|name| files.get(name)) {
            let stored_experts = fused.shape.first().copied().unwrap_or(0);
            fused.expect_shape(&[stored_experts.max(expert + 1), halves * rows, columns])?;
            return StoredMatrix::plain(fused, (expert * halves + half) * rows);
        }
        if architecture == Architecture::Granite {
            missing.clone_from(&names[0]);
        }
    }
    Err(files.missing(&missing))
}

/// For `….experts.7.up_proj`: the names of a tensor that holds all experts, the expert, and which of
/// how many matrices of that expert it is. Granite is published so, and transformers holds any so.
fn fused_experts(
    architecture: Architecture,
    module: &str,
) -> Option<(Vec<String>, usize, usize, usize)> {
    let (layer, rest) = module.split_once(".mlp.experts.")?;
    let (expert, projection) = rest.split_once('.')?;
    let (internal, published, half, halves) = match projection {
        "gate_proj" => ("gate_up_proj", "input_linear", 0, 2),
        "up_proj" => ("gate_up_proj", "input_linear", 1, 2),
        other => (other, "output_linear", 0, 1),
    };
    let names = match architecture {
        Architecture::Granite => vec![
            format!("{layer}.{GRANITE_MLP}.{published}.weight"),
            format!("{layer}.{GRANITE_MLP}.experts.{internal}"),
        ],
        _ => vec![format!("{layer}.mlp.experts.{internal}")],
    };
    Some((names, expert.parse().ok()?, half, halves))
}

/// The tensors of one quantised linear layer.
struct Module<'a, 'b> {
    files: &'a TensorFiles,
    name: &'b str,
    matrix: &'b Matrix,
    declared: &'b Declared,
    rows: usize,
    columns: usize,
}

impl<'a> Module<'a, '_> {
    fn part(&self, part: &str) -> Option<Tensor<'a>> {
        self.files.get(&format!("{}.{part}", self.name))
    }

    fn require(&self, part: &str) -> Result<Tensor<'a>, LoadError> {
        self.files.require(&format!("{}.{part}", self.name))
    }

    fn stored(
        &self,
        codes: Tensor<'a>,
        encoding: Encoding<'a>,
        others: impl IntoIterator<Item = Tensor<'a>>,
    ) -> StoredMatrix<'a> {
        let others = others.into_iter().chain(self.part("weight_shape")).collect();
        let first_row = self.matrix.rows.start as usize;
        StoredMatrix::new(codes, self.matrix.columns, encoding, first_row, others)
    }

    /// The columns that share a scale, if `groups` scales cut a row evenly.
    fn group(&self, scales: Tensor, groups: usize) -> Result<u32, LoadError> {
        let (columns, alignment) = (self.columns, COLUMN_ALIGNMENT as usize);
        match groups {
            1 => Ok(columns.next_multiple_of(alignment) as u32),
            _ if columns.is_multiple_of(groups * alignment) => Ok((columns / groups) as u32),
            _ => Err(scales.error(format_args!(
                "has {groups} groups for {columns} columns; the group size must be a multiple of \
                 {alignment}"
            ))),
        }
    }

    /// compressed-tensors' `pack-quantized`.
    fn integers(&self, codes: Tensor<'a>) -> Result<StoredMatrix<'a>, LoadError> {
        let Self { rows, columns, .. } = *self;
        if let Some(order) = self.part("weight_g_idx") {
            return Err(order.error("orders columns by activation, which is not supported"));
        }
        codes.expect_type(Dtype::I32)?;
        let packed = |bits: usize| [rows, (columns * bits).div_ceil(32)];
        let Some(bits) = [8, 4].into_iter().find(|&bits| codes.shape == packed(bits)) else {
            let (found, int8, int4) = (codes.shape, packed(8), packed(4));
            return Err(codes.error(format_args!(
                "has shape {found:?}, but config.json implies {int8:?} for 8 bits or {int4:?} for 4"
            )));
        };

        let scales = self.require("weight_scale")?;
        let groups = scales.shape.get(1).copied().unwrap_or(1).max(1);
        scales.expect_shape(&[rows, groups])?;
        let zero_points = match self.require("weight_zero_point") {
            Err(missing) if self.declared.has_zero_points(self.matrix) => return Err(missing),
            found => found.ok(),
        };
        if let Some(zero_points) = zero_points {
            zero_points.expect_type(Dtype::I32)?;
            zero_points.expect_shape(&[(rows * bits).div_ceil(32), groups])?;
        }
        let encoding = Encoding::Int {
            bits: bits as u32,
            group: self.group(scales, groups)?,
            scale: scales.float()?,
            scales: scales.bytes,
            zero_points: zero_points.map(|tensor| tensor.bytes),
        };
        Ok(self.stored(codes, encoding, [scales].into_iter().chain(zero_points)))
    }

    /// compressed-tensors' `float-quantized`, and the `fp8` method, which differs by a name.
    fn fp8(&self, codes: Tensor<'a>) -> Result<StoredMatrix<'a>, LoadError> {
        let Self { rows, columns, .. } = *self;
        codes.expect_shape(&[rows, columns])?;
        let scales =
            self.part("weight_scale_inv").map_or_else(|| self.require("weight_scale"), Ok)?;
        let block = self.declared.block(self.matrix);
        let blocks = [rows.div_ceil(block[0] as usize), columns.div_ceil(block[1] as usize)];
        let (block_rows, group) = match *scales.shape {
            [] | [1] | [1, 1] => (u32::MAX, self.group(scales, 1)?),
            [channels] if channels == rows => (1, self.group(scales, 1)?),
            _ if scales.shape == blocks => (block[0], block[1]),
            [channels, groups] if channels == rows && groups > 0 => {
                (1, self.group(scales, groups)?)
            }
            _ => {
                return Err(scales.error(format_args!(
                    "has shape {:?}; expected {blocks:?} for blocks of {block:?}, [{rows}, 1] for \
                     a scale per channel, or one scale",
                    scales.shape,
                )));
            }
        };
        let encoding =
            Encoding::Fp8 { block_rows, group, scale: scales.float()?, scales: scales.bytes };
        Ok(self.stored(codes, encoding, [scales]))
    }

    /// compressed-tensors' `nvfp4-pack-quantized`.
    fn nvfp4(&self, codes: Tensor<'a>) -> Result<StoredMatrix<'a>, LoadError> {
        const GROUP: usize = 16;
        let Self { rows, columns, .. } = *self;
        codes.expect_shape(&[rows, columns.div_ceil(2)])?;
        if !columns.is_multiple_of(GROUP) {
            return Err(
                codes.error(format_args!("has {columns} columns, not a multiple of {GROUP}"))
            );
        }
        let (scales, global) =
            (self.require("weight_scale")?, self.require("weight_global_scale")?);
        scales.expect_type(Dtype::F8_E4M3)?;
        scales.expect_shape(&[rows, columns / GROUP])?;
        if !global.shape.is_empty() {
            global.expect_shape(&[1])?;
        }
        let global_scale = global.row(0)?.first().copied().unwrap_or(1.0);
        if !(global_scale.is_normal() && global_scale > 0.0) {
            return Err(global.error(format_args!("is {global_scale}, but must be positive")));
        }
        let encoding = Encoding::Nvfp4 { scales: scales.bytes, global_scale };
        Ok(self.stored(codes, encoding, [scales, global]))
    }
}
