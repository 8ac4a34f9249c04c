//! One matrix of a checkpoint: its format, read from the tensors that are there, and its rows,
//! repacked without loss for a device.

use std::ops::Range;

use laguna_compiler::format::{COLUMN_ALIGNMENT, Format};
use laguna_compiler::tensors::{Matrix, Shard};
use safetensors::Dtype;

use super::Checkpoint;
use super::files::Tensor;
use crate::LoadError;
use crate::repack::{Encoding, Source};

pub(crate) struct StoredMatrix<'a> {
    pub format: Format,
    source: Source<'a>,
    /// Where the matrix starts among the rows of its tensors.
    first_row: usize,
    codes: Plane<'a>,
    scales: Option<Plane<'a>>,
    /// `[rows / per word][groups]` words: packed down the rows, unlike the codes.
    zero_points: Option<Tensor<'a>>,
    shape: Option<Tensor<'a>>,
}

/// A tensor as rows of bytes.
#[derive(Clone, Copy)]
struct Plane<'a> {
    tensor: Tensor<'a>,
    row_bytes: usize,
}

impl<'a> Plane<'a> {
    fn new(tensor: Tensor<'a>) -> Self {
        Self { tensor, row_bytes: tensor.shape.last().unwrap_or(&1) * tensor.dtype.bitsize() / 8 }
    }

    fn rows(self, rows: Range<usize>) -> &'a [u8] {
        &self.tensor.bytes[rows.start * self.row_bytes..rows.end * self.row_bytes]
    }
}

impl<'a> StoredMatrix<'a> {
    pub(super) fn find(checkpoint: &'a Checkpoint, matrix: &Matrix) -> Result<Self, LoadError> {
        let (rows, columns) = (matrix.stored_rows as usize, matrix.columns as usize);
        // The second spelling, like the fused experts below, is transformers' internal one.
        for module in
            [matrix.module.clone(), matrix.module.replace(".shared_expert.", ".shared_experts.")]
        {
            let part = |part: &str| checkpoint.files.get(&format!("{module}.{part}"));
            if let Some(codes) = part("weight_packed") {
                let required = |name| {
                    part(name).ok_or_else(|| checkpoint.missing(&format!("{module}.{name}")))
                };
                if let Some(order) = part("weight_g_idx") {
                    return Err(order.error("orders columns by activation, which is not supported"));
                }
                if part("weight_zero_point").is_none()
                    && checkpoint.config.declared.has_zero_points(matrix)
                {
                    return Err(checkpoint.missing(&format!("{module}.weight_zero_point")));
                }
                return Self::packed(
                    matrix,
                    codes,
                    required("weight_scale")?,
                    part("weight_zero_point"),
                    part("weight_shape"),
                );
            }
            if let Some(weight) = part("weight") {
                weight.expect_shape(&[rows, columns])?;
                return Self::plain(weight, matrix.rows.start as usize);
            }
        }
        if let Some((name, expert, half, halves)) = fused_experts(&matrix.module)
            && let Some(fused) = checkpoint.files.get(&name)
        {
            let stored_experts = fused.shape.first().copied().unwrap_or(0);
            fused.expect_shape(&[stored_experts.max(expert + 1), halves * rows, columns])?;
            return Self::plain(fused, (expert * halves + half) * rows);
        }
        Err(checkpoint.missing(&format!("{}.weight", matrix.module)))
    }

    fn plain(weight: Tensor<'a>, first_row: usize) -> Result<Self, LoadError> {
        let (codes, columns) = (Plane::new(weight), *weight.shape.last().unwrap_or(&1) as u32);
        let source =
            Source { codes: weight.bytes, columns, encoding: Encoding::Float(weight.float()?) };
        Ok(Self {
            format: source.format(),
            source,
            first_row,
            codes,
            scales: None,
            zero_points: None,
            shape: None,
        })
    }

    /// compressed-tensors' `pack-quantized`.
    fn packed(
        matrix: &Matrix,
        codes: Tensor<'a>,
        scales: Tensor<'a>,
        zero_points: Option<Tensor<'a>>,
        shape: Option<Tensor<'a>>,
    ) -> Result<Self, LoadError> {
        let (rows, columns) = (matrix.stored_rows as usize, matrix.columns as usize);
        codes.expect_type(Dtype::I32)?;
        let packed_shape = |bits: usize| [rows, (columns * bits).div_ceil(32)];
        let bits = [8, 4].into_iter().find(|&bits| codes.shape == packed_shape(bits)).ok_or_else(|| {
            let (found, int8, int4) = (codes.shape, packed_shape(8), packed_shape(4));
            codes.error(format_args!("has shape {found:?}, but config.json implies {int8:?} for 8 bits or {int4:?} for 4"))
        })?;

        let groups = scales.shape.get(1).copied().unwrap_or(1).max(1);
        scales.expect_shape(&[rows, groups])?;
        let alignment = COLUMN_ALIGNMENT as usize;
        let group =
            if groups == 1 { columns.next_multiple_of(alignment) } else { columns / groups };
        if groups > 1 && (group * groups != columns || group % alignment != 0) {
            let problem = format!(
                "has {groups} groups for {columns} columns; the group size must be a multiple of {alignment}"
            );
            return Err(scales.error(problem));
        }
        if let Some(zero_points) = zero_points {
            zero_points.expect_type(Dtype::I32)?;
            zero_points.expect_shape(&[(rows * bits).div_ceil(32), groups])?;
        }
        let encoding = Encoding::Int {
            bits: bits as u32,
            group: group as u32,
            scale: scales.float()?,
            scales: scales.bytes,
            zero_points: zero_points.map(|tensor| tensor.bytes),
        };
        let source = Source { codes: codes.bytes, columns: matrix.columns, encoding };
        Ok(Self {
            format: source.format(),
            source,
            first_row: matrix.rows.start as usize,
            codes: Plane::new(codes),
            scales: Some(Plane::new(scales)),
            zero_points,
            shape,
        })
    }

    pub(super) fn tensor_names(&self) -> impl Iterator<Item = &'a str> {
        let scales = self.scales.map(|scales| scales.tensor);
        [Some(self.codes.tensor), scales, self.zero_points, self.shape]
            .into_iter()
            .flatten()
            .map(|tensor| tensor.name)
    }

    /// Writes a shard's rows in the device's layout, each into the next of `out`, which are zeroed.
    pub(crate) fn pack<'b>(&self, shard: &Shard, out: impl Iterator<Item = &'b mut [u8]>) {
        self.source.repack(self.first_row, shard, out);
        let rows =
            self.first_row + shard.rows.start as usize..self.first_row + shard.rows.end as usize;
        for plane in [Some(self.codes), self.scales].into_iter().flatten() {
            plane.tensor.release(plane.rows(rows.clone()));
        }
        self.zero_points.inspect(|tensor| tensor.release(tensor.bytes));
    }
}

/// For `….experts.7.up_proj`: the tensor that holds all experts, the expert, and which of how many
/// matrices of that expert it is.
fn fused_experts(module: &str) -> Option<(String, usize, usize, usize)> {
    let (mlp, rest) = module.split_once(".experts.")?;
    let (expert, projection) = rest.split_once('.')?;
    let (tensor, half, halves) = match projection {
        "gate_proj" => ("gate_up_proj", 0, 2),
        "up_proj" => ("gate_up_proj", 1, 2),
        other => (other, 0, 1),
    };
    Some((format!("{mlp}.experts.{tensor}"), expert.parse().ok()?, half, halves))
}
