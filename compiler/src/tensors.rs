//! The weights that a model's graphs name, and so the tensors that its checkpoints must hold.

use std::collections::HashMap;
use std::ops::{Index, Range};

use crate::format::Format;

/// Which of the two checkpoints something belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Target,
    Drafter,
}

/// Some rows of a `[rows, columns]` matrix of a checkpoint; nearly always all of them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    pub role: Role,
    /// The published name without its last part, such as `model.layers.0.self_attn.q_proj`.
    pub module: String,
    pub stored_rows: u32,
    pub rows: Range<u32>,
    pub columns: u32,
}

/// A card's part of a model's matrix.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Shard {
    pub matrix: MatrixId,
    /// Counted from the first that the matrix [takes](Matrix::rows).
    pub rows: Range<u32>,
    pub columns: Range<u32>,
    /// The matrix's own, except that a cut inside a group makes the groups smaller, that floats may
    /// be [rounded](crate::Rounded), and that its order is the device's.
    pub format: Format,
}

impl Matrix {
    /// The index of its layer, if it is in one of the target's.
    pub fn layer(&self) -> Option<u32> {
        let within =
            self.module.strip_prefix("model.layers.").filter(|_| self.role == Role::Target);
        within?.split_once('.')?.0.parse().ok()
    }

    pub fn is_routed(&self) -> bool {
        self.module.contains(".experts.")
    }

    pub fn row_count(&self) -> u32 {
        self.rows.end - self.rows.start
    }
}

/// A norm's weight or a router's bias. Devices hold it as f32.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Vector {
    pub role: Role,
    /// The published name of the tensor.
    pub name: String,
    pub len: u32,
}

/// An index into [`Tensors::matrices`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixId(pub u32);

/// An index into [`Tensors::vectors`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct VectorId(pub u32);

/// Every weight once, however many graphs use it.
#[derive(Clone, Debug, Default)]
pub struct Tensors {
    pub matrices: Vec<Matrix>,
    pub vectors: Vec<Vector>,
    matrix_ids: HashMap<Matrix, MatrixId>,
    vector_ids: HashMap<Vector, VectorId>,
}

impl Tensors {
    pub(crate) fn matrix(&mut self, matrix: Matrix) -> MatrixId {
        *self.matrix_ids.entry(matrix).or_insert_with_key(|matrix| {
            self.matrices.push(matrix.clone());
            MatrixId(self.matrices.len() as u32 - 1)
        })
    }

    /// Adds a part of a matrix, whose name says nothing of which part.
    pub(crate) fn push_shard(&mut self, whole: &Matrix, shard: &Shard) -> MatrixId {
        let rows = whole.rows.start + shard.rows.start..whole.rows.start + shard.rows.end;
        self.matrices.push(Matrix { rows, columns: shard.columns.len() as u32, ..whole.clone() });
        MatrixId(self.matrices.len() as u32 - 1)
    }

    /// The same vectors, and no matrices.
    pub(crate) fn only_vectors(&self) -> Self {
        Self { vectors: self.vectors.clone(), ..Self::default() }
    }

    pub(crate) fn vector(&mut self, vector: Vector) -> VectorId {
        *self.vector_ids.entry(vector).or_insert_with_key(|vector| {
            self.vectors.push(vector.clone());
            VectorId(self.vectors.len() as u32 - 1)
        })
    }
}

impl Index<MatrixId> for Tensors {
    type Output = Matrix;

    fn index(&self, id: MatrixId) -> &Matrix {
        &self.matrices[id.0 as usize]
    }
}

impl Index<VectorId> for Tensors {
    type Output = Vector;

    fn index(&self, id: VectorId) -> &Vector {
        &self.vectors[id.0 as usize]
    }
}
