//! The header of a GGUF file: its keys, and the directory of its tensors.
//!
//! No count in the file sizes an allocation. Lists grow as their bytes are read.

use serde_json::{Map, Number, Value};

const MAGIC: &[u8] = b"GGUF";
const DEFAULT_ALIGNMENT: u64 = 32;
const MAX_RANK: u32 = 4;
const MAX_NESTING: u32 = 4;
/// A value takes up to 72 times its bytes once read, and a damaged count may have a whole model's
/// bytes behind it. The largest vocabulary that we accept needs about half of these.
const MAX_VALUES: u32 = 1 << 22;
/// Of a value, by its type.
const LEAST_BYTES: [u64; 13] = [1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8];

/// Why a file's header could not be read.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum HeaderError {
    /// The bytes end before the header does.
    Truncated,
    Invalid(String),
}

#[derive(Clone, Debug)]
pub struct Header {
    /// Numbers of every width are JSON numbers, except that one that is not finite is a string.
    pub keys: Map<String, Value>,
    pub tensors: Vec<TensorEntry>,
}

#[derive(Clone, Debug)]
pub struct TensorEntry {
    pub name: String,
    /// Slowest first, as in PyTorch; the file has them the other way round.
    pub shape: Vec<u64>,
    pub ggml_type: u32,
    /// From the start of the file. Nothing says that the file is this long.
    pub offset: u64,
}

fn invalid<T>(problem: impl Into<String>) -> Result<T, HeaderError> {
    Err(HeaderError::Invalid(problem.into()))
}

impl Header {
    pub fn is_gguf(start: &[u8]) -> bool {
        start.starts_with(MAGIC)
    }

    /// Reads the header from the first bytes of a file.
    pub fn parse(bytes: &[u8]) -> Result<Self, HeaderError> {
        let mut reader = Reader { rest: bytes, values: 0 };
        if reader.array::<4>()? != MAGIC {
            return invalid("not a GGUF file: it does not start with the letters GGUF");
        }
        match reader.u32()? {
            // Version 3 added only the other byte order.
            2 | 3 => {}
            version if version.swap_bytes() <= 3 && version != 0 => {
                return invalid("a big-endian GGUF file; use the little-endian one");
            }
            version => return invalid(format!("GGUF version {version}; supported: 2, 3")),
        }
        let (tensor_count, key_count) = (reader.u64()?, reader.u64()?);

        let mut keys = Map::new();
        for _ in 0..key_count {
            let (key, kind) = (reader.name("a key")?, reader.u32()?);
            if keys.insert(key.clone(), reader.value(&key, kind, 0)?).is_some() {
                return invalid(format!("the key {key:.100} is there twice"));
            }
        }
        let mut tensors = Vec::new();
        for _ in 0..tensor_count {
            tensors.push(reader.tensor()?);
        }

        let alignment =
            keys.get("general.alignment").map_or(Some(DEFAULT_ALIGNMENT), Value::as_u64);
        let header_bytes = (bytes.len() - reader.rest.len()) as u64;
        let Some(data_at) = alignment.and_then(|step| header_bytes.checked_next_multiple_of(step))
        else {
            return invalid("`general.alignment` must be a positive integer");
        };
        for tensor in &mut tensors {
            tensor.offset = tensor.offset.saturating_add(data_at);
        }
        Ok(Self { keys, tensors })
    }
}

struct Reader<'a> {
    rest: &'a [u8],
    /// Values and tensors so far.
    values: u32,
}

impl<'a> Reader<'a> {
    fn array<const N: usize>(&mut self) -> Result<[u8; N], HeaderError> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(HeaderError::Truncated)?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn u32(&mut self) -> Result<u32, HeaderError> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, HeaderError> {
        self.array().map(u64::from_le_bytes)
    }

    fn string(&mut self) -> Result<&'a [u8], HeaderError> {
        let length = usize::try_from(self.u64()?).ok();
        length.and_then(|length| self.rest.split_off(..length)).ok_or(HeaderError::Truncated)
    }

    fn name(&mut self, of: &str) -> Result<String, HeaderError> {
        let bytes = self.string()?;
        str::from_utf8(bytes).map(str::to_owned).or_else(|_| {
            let start = bytes[..bytes.len().min(100)].escape_ascii();
            invalid(format!("the header is damaged: the name of {of} is not UTF-8: {start}"))
        })
    }

    /// Only the tokenizer's text reaches a prompt or an answer. Any other either describes the
    /// file, and is not read, or must be one of a few known words.
    fn text(&mut self, key: &str) -> Result<Value, HeaderError> {
        let bytes = self.string()?;
        if key.starts_with("tokenizer.") && str::from_utf8(bytes).is_err() {
            return invalid(format!("`{key:.100}` holds text that is not UTF-8"));
        }
        Ok(String::from_utf8_lossy(bytes).into())
    }

    fn count_value(&mut self) -> Result<(), HeaderError> {
        self.values += 1;
        if self.values > MAX_VALUES {
            return invalid(format!("the header is damaged: it has over {MAX_VALUES} values"));
        }
        Ok(())
    }

    fn value(&mut self, key: &str, kind: u32, nesting: u32) -> Result<Value, HeaderError> {
        // `Value::from` would give null, which counts as absent and so would get a default.
        let float =
            |x: f64| Number::from_f64(x).map_or_else(|| x.to_string().into(), Value::Number);
        self.count_value()?;
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => float(f32::from_le_bytes(self.array()?).into()),
            7 => (self.array()? != [0]).into(),
            8 => self.text(key)?,
            9 if nesting < MAX_NESTING => {
                let (kind, count) = (self.u32()?, self.u64()?);
                // Or a damaged count would have the weights read as the array's values.
                let least_bytes = LEAST_BYTES.get(kind as usize).copied().unwrap_or(0);
                if count.saturating_mul(least_bytes) > self.rest.len() as u64 {
                    return Err(HeaderError::Truncated);
                }
                let mut list = Vec::new();
                for _ in 0..count {
                    list.push(self.value(key, kind, nesting + 1)?);
                }
                list.into()
            }
            9 => return invalid("the header is damaged: its arrays are nested too deeply"),
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            12 => float(f64::from_le_bytes(self.array()?)),
            _ => return invalid(format!("the header is damaged: no value has the type {kind}")),
        })
    }

    fn tensor(&mut self) -> Result<TensorEntry, HeaderError> {
        self.count_value()?;
        let (name, rank) = (self.name("a tensor")?, self.u32()?);
        if rank > MAX_RANK {
            return invalid(format!("the header is damaged: {name:.100} has {rank} dimensions"));
        }
        let mut shape = (0..rank).map(|_| self.u64()).collect::<Result<Vec<_>, _>>()?;
        shape.reverse();
        Ok(TensorEntry { name, shape, ggml_type: self.u32()?, offset: self.u64()? })
    }
}
