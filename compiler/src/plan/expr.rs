//! The elementwise expressions that fusion attaches to a kernel.

use super::View;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unary {
    Silu,
    Sigmoid,
    Softplus,
    Tanh,
}

impl Unary {
    pub fn name(self) -> &'static str {
        match self {
            Self::Silu => "silu",
            Self::Sigmoid => "sigmoid",
            Self::Softplus => "softplus",
            Self::Tanh => "tanh",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binary {
    Add,
    Mul,
}

impl Binary {
    pub fn name(self) -> &'static str {
        match self {
            Self::Add => "add",
            Self::Mul => "mul",
        }
    }
}

/// The value of one element, at a row and a column.
#[derive(Clone, Debug, PartialEq)]
pub enum Expr {
    /// What the kernel computed there. A paired matmul has results 0 and 1; others only 0.
    Result(usize),
    /// The same row of another value, at the column divided by `repeat`.
    Load {
        view: View,
        repeat: u32,
    },
    Constant(f32),
    Unary(Unary, Box<Expr>),
    Binary(Binary, Box<Expr>, Box<Expr>),
}

impl Expr {
    pub fn load(view: View) -> Self {
        Self::Load { view, repeat: 1 }
    }

    pub fn unary(op: Unary, x: Self) -> Self {
        Self::Unary(op, Box::new(x))
    }

    pub fn binary(op: Binary, a: Self, b: Self) -> Self {
        Self::Binary(op, Box::new(a), Box::new(b))
    }

    pub(crate) fn leaves_mut(&mut self) -> Vec<&mut Self> {
        match self {
            Self::Unary(_, x) => x.leaves_mut(),
            Self::Binary(_, a, b) => a.leaves_mut().into_iter().chain(b.leaves_mut()).collect(),
            leaf => vec![leaf],
        }
    }
}

/// What a kernel does with each result: evaluates `expr` and stores it.
#[derive(Clone, Debug, PartialEq)]
pub struct Epilogue {
    pub expr: Expr,
    pub out: View,
}

impl Epilogue {
    /// Stores the result as it is.
    pub fn store(out: View) -> Self {
        Self { expr: Expr::Result(0), out }
    }
}
