//! Experts that live in host memory, for devices whose kernels cannot fetch them from there.

mod books;
mod feed;
mod misses;
mod served;

pub use books::{Admitted, Books, Traffic};
pub use served::Served;
