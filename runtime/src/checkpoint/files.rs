//! The tensors of a checkpoint, over all its files and in either container.

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::path::PathBuf;

use laguna_compiler::format::{Float, Format};
use safetensors::Dtype;

use super::folder::File;
use crate::LoadError;
use crate::repack::Ggml;

/// The type of a tensor.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Element {
    Safetensors(Dtype),
    Ggml(Ggml),
}

pub(super) struct Entry {
    pub element: Element,
    /// Slowest first.
    pub shape: Vec<usize>,
    /// Its bytes, which lie within the file and are as many as the type and the shape imply.
    pub at: Range<u64>,
}

pub(super) struct TensorFiles {
    /// For messages about the checkpoint as a whole.
    pub path: PathBuf,
    files: Vec<File>,
    /// By name: the file's index, and the place in it.
    tensors: HashMap<String, (usize, Entry)>,
}

/// A tensor in its file.
#[derive(Clone, Copy)]
pub(super) struct Tensor<'a> {
    file: &'a File,
    pub name: &'a str,
    pub element: Element,
    pub shape: &'a [usize],
    pub stored_bytes: u64,
    offset: u64,
    /// They may start at any address. Empty if only the file's header was fetched.
    pub bytes: &'a [u8],
}

impl TensorFiles {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, files: Vec::new(), tensors: HashMap::new() }
    }

    pub(super) fn add(
        &mut self,
        file: File,
        entries: impl IntoIterator<Item = (String, Entry)>,
    ) -> Result<(), LoadError> {
        let index = self.files.len();
        self.files.push(file);
        for (name, entry) in entries {
            if let Some((other, _)) = self.tensors.insert(name.clone(), (index, entry)) {
                let problem =
                    format!("the tensor {name} is also in {}", self.files[other].path.display());
                return Err(LoadError::at(&self.files[index].path, problem));
            }
        }
        Ok(())
    }

    pub(super) fn files(&self) -> &[File] {
        &self.files
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub(super) fn get(&self, name: &str) -> Option<Tensor<'_>> {
        let (name, (file, Entry { element, shape, at })) = self.tensors.get_key_value(name)?;
        let (file, stored_bytes) = (&self.files[*file], at.end - at.start);
        let (offset, bytes) = (at.start, file.bytes(at));
        Some(Tensor { file, name, element: *element, shape, stored_bytes, offset, bytes })
    }

    pub(super) fn require(&self, name: &str) -> Result<Tensor<'_>, LoadError> {
        self.get(name).ok_or_else(|| self.missing(name))
    }

    pub(super) fn missing(&self, name: &str) -> LoadError {
        LoadError::at(&self.path, format_args!("the tensor {name} is missing"))
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Safetensors(dtype) => dtype.fmt(f),
            Self::Ggml(ggml) => f.write_str(ggml.name()),
        }
    }
}

impl Tensor<'_> {
    pub(super) fn error(&self, problem: impl fmt::Display) -> LoadError {
        LoadError::at(&self.file.path, format_args!("the tensor {} {problem}", self.name))
    }

    pub(super) fn is(&self, dtype: Dtype) -> bool {
        self.element == Element::Safetensors(dtype)
    }

    pub(super) fn expect_shape(&self, expected: &[usize]) -> Result<(), LoadError> {
        let (mut found, mut expected) = (self.shape.to_vec(), expected.to_vec());
        let mut source = "config.json";
        if let Element::Ggml(_) = self.element {
            // In the order in which llama.cpp shows them. Its writers may drop the last ones.
            for shape in [&mut found, &mut expected] {
                shape.reverse();
                while shape.len() > 1 && shape.pop_if(|size| *size == 1).is_some() {}
            }
            source = "the header";
        }
        if found == expected {
            return Ok(());
        }
        Err(self.error(format_args!("has shape {found:?}, but {source} implies {expected:?}")))
    }

    pub(super) fn expect_type(&self, expected: Dtype) -> Result<(), LoadError> {
        if self.is(expected) { Ok(()) } else { Err(self.wrong_type(expected)) }
    }

    fn wrong_type(&self, expected: impl fmt::Display) -> LoadError {
        let found = self.element;
        self.error(format_args!("has type {found}, which is not supported; expected {expected}"))
    }

    pub(super) fn float(&self) -> Result<Float, LoadError> {
        match self.element {
            Element::Safetensors(Dtype::F32) => Ok(Float::F32),
            Element::Safetensors(Dtype::F16) => Ok(Float::F16),
            Element::Safetensors(Dtype::BF16) => Ok(Float::Bf16),
            Element::Ggml(ggml) if let Format::Float(float) = ggml.format() => Ok(float),
            _ => Err(self.wrong_type("BF16, F16 or F32")),
        }
    }

    /// One row of a tensor of floats; empty if only the header was fetched.
    pub(super) fn row(&self, index: usize) -> Result<Vec<f32>, LoadError> {
        let (float, columns) = (self.float()?, self.shape.last().copied().unwrap_or(1));
        let row_bytes = columns * float.bytes() as usize;
        let fetched = self.fetch(index..index + 1, row_bytes)?;
        let mapped = self.bytes.get(index * row_bytes..(index + 1) * row_bytes);
        let Some(bytes) = fetched.as_deref().or(mapped) else {
            return Ok(Vec::new());
        };
        let mut values = vec![0.0; columns];
        float.decode(bytes, &mut values);
        Ok(values)
    }

    /// Those rows, if its file is streamed and it has them.
    pub(super) fn fetch(
        &self,
        rows: Range<usize>,
        row_bytes: usize,
    ) -> Result<Option<Vec<u8>>, LoadError> {
        let [start, end] = [rows.start, rows.end].map(|row| row as u64 * row_bytes as u64);
        if end > self.stored_bytes {
            return Ok(None);
        }
        self.file.fetch(self.offset + start..self.offset + end)
    }

    /// Says that `bytes`, a part of this tensor, will not be read again soon.
    pub(super) fn release(&self, bytes: &[u8]) {
        self.file.release(bytes);
    }
}
