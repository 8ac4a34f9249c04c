//! GGUF checkpoints: their parts, and the tensors in those.

mod file_names;
mod tensor_names;

#[cfg(feature = "hub")]
pub(super) use file_names::choose;
use file_names::part_names;
pub(super) use file_names::{first_part, has_extension, models};
use laguna_compiler::config::gguf::{Header, TensorEntry};
use serde_json::{Map, Value};
pub(super) use tensor_names::{ROPE_FACTORS, gate_rows, matrix, settle_llama, vector};

use super::files::{Element, Entry, TensorFiles};
use super::folder::{File, Folder};
use crate::LoadError;
use crate::repack::Ggml;

/// The types that llama.cpp has and we do not, by id.
#[rustfmt::skip]
const OTHER_TYPES: [(u32, &str); 15] = [
    (9, "Q8_1"), (15, "Q8_K"), (24, "I8"), (25, "I16"), (26, "I32"), (27, "I64"), (28, "F64"),
    (31, "Q4_0_4_4"), (32, "Q4_0_4_8"), (33, "Q4_0_8_8"), (34, "TQ1_0"), (35, "TQ2_0"), (41, "Q1_0"),
    (42, "Q2_0"), (43, "F8_E4M3"),
];

/// The names of the parts, which are all there.
pub(super) fn parts(folder: &Folder, first: &str) -> Result<Vec<String>, LoadError> {
    let parts: Vec<String> = part_names(first).collect();
    folder.expect_all("part", &parts).map(|()| parts)
}

pub(super) fn open_first(folder: &Folder, first: &str) -> Result<(File, Header), LoadError> {
    parts(folder, first)?;
    open_part(folder, first, 0)
}

/// Opens a part, and checks that it knows its place to be the one that its name gives it.
fn open_part(folder: &Folder, name: &str, index: usize) -> Result<(File, Header), LoadError> {
    let (file, header) = folder.open(name, Header::parse)?;
    let number = |key| header.keys.get(key).and_then(Value::as_u64).unwrap_or(0);
    let (own_index, count) = (number("split.no"), number("split.count").max(1));
    if (own_index, count) != (index as u64, part_names(name).count() as u64) {
        let number = own_index.saturating_add(1);
        let problem = format!(
            "this is part {number} of {count}, but its name says otherwise; the parts of a split \
             GGUF must keep their names, such as NAME-{number:05}-of-{count:05}.gguf"
        );
        return Err(LoadError::at(&file.path, problem));
    }
    Ok((file, header))
}

/// The tensors of all parts, and what `read_keys` makes of the first part's keys.
pub(super) fn open<T>(
    folder: &Folder,
    first: &str,
    read_keys: impl FnOnce(Map<String, Value>) -> Result<T, LoadError>,
) -> Result<(T, TensorFiles), LoadError> {
    let (file, Header { keys, tensors }) = open_first(folder, first)?;
    let (config, mut files) = (read_keys(keys)?, TensorFiles::new(file.path.clone()));
    let mut add = |file: File, tensors: Vec<TensorEntry>| {
        let entries = entries(&file, tensors)?;
        files.add(file, entries)
    };
    add(file, tensors)?;
    for (index, name) in part_names(first).enumerate().skip(1) {
        let (file, header) = open_part(folder, &name, index)?;
        add(file, header.tensors)?;
    }
    Ok((config, files))
}

fn entries(file: &File, tensors: Vec<TensorEntry>) -> Result<Vec<(String, Entry)>, LoadError> {
    let mut entries = Vec::new();
    for TensorEntry { name, shape, ggml_type, offset } in tensors {
        let error =
            |problem| LoadError::at(&file.path, format!("the tensor {name:.100} {problem}"));
        let ggml = Ggml::from_id(ggml_type).ok_or_else(|| error(unsupported(ggml_type)))?;
        let (block, columns) = (ggml.block_weights().into(), shape.last().copied().unwrap_or(1));
        if !columns.is_multiple_of(block) {
            let name = ggml.name();
            return Err(error(format!("has rows of {columns}, but a {name} block holds {block}")));
        }
        let weights = shape.iter().try_fold(1_u64, |all, &size| all.checked_mul(size));
        let bytes = weights.and_then(|all| (all / block).checked_mul(ggml.block_bytes().into()));
        let end = bytes.and_then(|bytes| offset.checked_add(bytes));
        let sizes = shape.iter().map(|&size| usize::try_from(size).ok()).collect();
        let (Some(end), Some(sizes)) = (end, sizes) else {
            return Err(error(format!("has the impossible shape {shape:?}; the file is damaged")));
        };
        entries.push((name, Entry { element: Element::Ggml(ggml), shape: sizes, at: offset..end }));
    }

    entries.sort_by_key(|(_, entry)| (entry.at.start, entry.at.end));
    if let Some(pair) = entries.windows(2).find(|pair| pair[0].1.at.end > pair[1].1.at.start) {
        let problem = format!("the tensors {} and {} overlap; it is damaged", pair[0].0, pair[1].0);
        return Err(LoadError::at(&file.path, problem));
    }
    match entries.last() {
        Some((_, last)) if last.at.end > file.size => Err(file.truncated(Some(last.at.end))),
        _ => Ok(entries),
    }
}

fn unsupported(id: u32) -> String {
    let name = OTHER_TYPES.iter().find(|&&(other, _)| other == id);
    let name = name.map_or_else(|| format!("number {id}"), |(_, name)| (*name).to_owned());
    let supported = Ggml::ALL.iter().map(|ggml| ggml.name()).collect::<Vec<_>>().join(", ");
    format!("has type {name}, which is not supported; use a file with only these: {supported}")
}
