//! Parses a GGUF file, believing none of its lengths.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;

use qconv_error::{Context, Result, bail, ensure};
use qconv_kernels::DType;

use super::{DEFAULT_ALIGNMENT, GgmlType, MAGIC, MAX_AXES, Metadata, VERSION, Value, kind};

/// Of arrays in arrays.
const MAX_DEPTH: usize = 8;

/// What a file says of itself. A tensor's `bytes` are where in the file it lies.
#[derive(Debug)]
pub struct Header {
    pub metadata: Metadata,
    /// Those whose values are of no kind in [`Value`].
    pub skipped_keys: Vec<String>,
    pub tensors: BTreeMap<String, Tensor<Range<usize>>>,
}

/// A whole file in memory.
#[derive(Debug)]
pub struct Gguf<'a> {
    pub metadata: Metadata,
    pub tensors: BTreeMap<String, Tensor<&'a [u8]>>,
}

#[derive(Debug, PartialEq)]
pub struct Tensor<Bytes> {
    /// Row-major, the reverse of the file's order.
    pub shape: Vec<usize>,
    pub ggml_type: GgmlType,
    /// `None` for a type that cannot be read.
    pub bytes: Option<Bytes>,
}

impl<'a> Tensor<&'a [u8]> {
    /// `None` unless the type is in qconv's table.
    pub fn data(&self) -> Option<(DType, &'a [u8])> {
        self.ggml_type.dtype().zip(self.bytes)
    }
}

impl<'a> Gguf<'a> {
    pub fn is_gguf(bytes: &[u8]) -> bool {
        bytes.starts_with(MAGIC)
    }

    pub fn parse(file: &'a [u8]) -> Result<Self> {
        let Header { metadata, tensors, .. } = Header::parse(file, file.len())?;
        let with_bytes = |(name, Tensor { shape, ggml_type, bytes }): (_, Tensor<Range<usize>>)| {
            (name, Tensor { shape, ggml_type, bytes: bytes.map(|range| &file[range]) })
        };
        Ok(Self { metadata, tensors: tensors.into_iter().map(with_bytes).collect() })
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        find(&self.metadata, key)
    }
}

fn find<'a>(metadata: &'a Metadata, key: &str) -> Option<&'a Value> {
    metadata.iter().find(|(name, _)| name == key).map(|(_, value)| value)
}

impl Header {
    /// From the first bytes of a file that has `file_size` in all.
    pub fn parse(start: &[u8], file_size: usize) -> Result<Self> {
        let mut cursor = Cursor { rest: start, ran_out: false };
        let (mut header, entries) = cursor.header()?;
        let alignment = match find(&header.metadata, "general.alignment") {
            None => DEFAULT_ALIGNMENT,
            // The specification asks for the one, and ggml for the other.
            Some(&Value::U32(bytes @ 1..)) if bytes.is_multiple_of(8) || bytes.is_power_of_two() => bytes as usize,
            Some(_) => bail!("its alignment is neither a multiple of 8 nor a power of two"),
        };
        let data = (start.len() - cursor.rest.len()).next_multiple_of(alignment).min(file_size)..file_size;
        for entry in entries {
            let name = &entry.name;
            let tensor = entry.locate(&data, alignment).with_context(|| format!("the tensor {name:?}"))?;
            ensure!(header.tensors.insert(name.clone(), tensor).is_none(), "it has the tensor {name:?} twice");
        }
        // Tensors that share their bytes could make a small file decode to any size.
        let all = header.tensors.values().filter_map(|tensor| tensor.bytes.as_ref());
        ensure!(all.map(Range::len).fold(0, usize::saturating_add) <= data.len(), "its tensors overlap");
        Ok(header)
    }

    /// Whether the first bytes of a file end inside its header, with nothing wrong before that.
    pub fn is_cut(start: &[u8]) -> bool {
        let mut cursor = Cursor { rest: start, ran_out: false };
        start.len() < MAGIC.len() || cursor.header().is_err() && cursor.ran_out
    }
}

struct TensorEntry {
    name: String,
    shape: Vec<usize>,
    ggml_type: GgmlType,
    offset: usize,
}

impl TensorEntry {
    fn locate(&self, data: &Range<usize>, alignment: usize) -> Result<Tensor<Range<usize>>> {
        let Self { ref shape, ggml_type, offset, .. } = *self;
        let elements = shape.iter().try_fold(1usize, |product, &length| product.checked_mul(length));
        let elements = elements.context("its shape is impossibly large")?;
        ensure!(offset.is_multiple_of(alignment), "its data is not aligned");
        let bytes = ggml_type.dtype().map(|dtype| {
            ensure!(dtype.fits(*shape.last().unwrap_or(&1)), "its rows are not whole {dtype} blocks");
            let end =
                (elements / dtype.block_len()).checked_mul(dtype.block_bytes()).and_then(|it| it.checked_add(offset));
            let end = end.filter(|&end| end <= data.len()).context("the file is truncated before its end")?;
            anyhow::Ok(data.start + offset..data.start + end)
        });
        Ok(Tensor { shape: shape.clone(), ggml_type, bytes: bytes.transpose()? })
    }
}

struct Cursor<'a> {
    /// The bytes not read yet.
    rest: &'a [u8],
    ran_out: bool,
}

impl<'a> Cursor<'a> {
    /// The header without its tensors, and their entries.
    fn header(&mut self) -> Result<(Header, Vec<TensorEntry>)> {
        self.rest = self.rest.strip_prefix(MAGIC).context("it is not a GGUF file")?;
        let version = self.u32()?;
        // Version 2 has the same layout.
        ensure!((2..=VERSION).contains(&version), "it has GGUF version {version}, not little-endian version 2 or 3");
        let tensor_count = self.size()?;
        let mut header = Header { metadata: Metadata::new(), skipped_keys: Vec::new(), tensors: BTreeMap::new() };
        let mut keys = HashSet::new();
        for _ in 0..self.size()? {
            let key = self.string()?;
            ensure!(keys.insert(key.clone()), "it has the key {key:?} twice");
            match self.value().with_context(|| format!("the key {key:?}"))? {
                Some(value) => header.metadata.push((key, value)),
                None => header.skipped_keys.push(key),
            }
        }
        Ok((header, self.repeat(tensor_count, Self::tensor_entry)?))
    }

    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.ran_out = length > self.rest.len();
        self.rest.split_off(..length).context("the file is truncated inside its header")
    }

    fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into()?)
    }

    fn u32(&mut self) -> Result<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    fn i32(&mut self) -> Result<i32> {
        self.fixed().map(i32::from_le_bytes)
    }

    fn f32(&mut self) -> Result<f32> {
        self.fixed().map(f32::from_le_bytes)
    }

    fn bool(&mut self) -> Result<bool> {
        self.fixed().map(|[byte]| byte != 0)
    }

    fn size(&mut self) -> Result<usize> {
        Ok(self.fixed().map(u64::from_le_bytes)?.try_into()?)
    }

    /// Lossy, because an imatrix records file names in whatever encoding they had.
    fn string(&mut self) -> Result<String> {
        let length = self.size()?;
        Ok(String::from_utf8_lossy(self.take(length)?).into_owned())
    }

    /// Memory grows with what was read, never with what `count` claims.
    fn repeat<T>(&mut self, count: usize, read: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        self.ran_out = count > self.rest.len();
        ensure!(!self.ran_out, "the file is truncated, or too short for a list of {count} entries");
        (0..count).map(|_| read(self)).collect()
    }

    /// Steps over `count` values that lie inside `depth` arrays.
    fn skip(&mut self, kind: u32, count: usize, depth: usize) -> Result<()> {
        let width = match kind {
            kind::U8 | kind::I8 | kind::BOOL => 1,
            kind::U16 | kind::I16 => 2,
            kind::U32 | kind::I32 | kind::F32 => 4,
            kind::U64 | kind::I64 | kind::F64 => 8,
            kind::STRING => return self.repeat(count, |cursor| cursor.string().map(drop)).map(drop),
            kind::ARRAY if depth < MAX_DEPTH => {
                let inner = |cursor: &mut Self| {
                    let kind = cursor.u32()?;
                    let count = cursor.size()?;
                    cursor.skip(kind, count, depth + 1)
                };
                return self.repeat(count, inner).map(drop);
            }
            kind::ARRAY => bail!("its arrays nest more than {MAX_DEPTH} deep"),
            _ => bail!("its type, {kind}, is unknown"),
        };
        self.take(count.saturating_mul(width)).map(drop)
    }

    fn value(&mut self) -> Result<Option<Value>> {
        Ok(Some(match self.u32()? {
            kind::U32 => Value::U32(self.u32()?),
            kind::I32 => Value::I32(self.i32()?),
            kind::F32 => Value::F32(self.f32()?),
            kind::U16 => Value::U32(self.fixed().map(u16::from_le_bytes)?.into()),
            kind::U64 | kind::I64 => return Ok(self.fixed().map(u64::from_le_bytes)?.try_into().ok().map(Value::U32)),
            kind::F64 => Value::F32(self.fixed().map(f64::from_le_bytes)? as f32),
            kind::BOOL => Value::Bool(self.bool()?),
            kind::STRING => Value::String(self.string()?),
            kind::ARRAY => match (self.u32()?, self.size()?) {
                (kind::I32 | kind::U32, count) => Value::I32s(self.repeat(count, Self::i32)?),
                (kind::F32, count) => Value::F32s(self.repeat(count, Self::f32)?),
                (kind::BOOL, count) => Value::Bools(self.repeat(count, Self::bool)?),
                (kind::STRING, count) => Value::Strings(self.repeat(count, Self::string)?),
                (other, count) => return self.skip(other, count, 1).map(|()| None),
            },
            other => return self.skip(other, 1, 0).map(|()| None),
        }))
    }

    fn tensor_entry(&mut self) -> Result<TensorEntry> {
        let name = self.string()?;
        let axes = self.u32()? as usize;
        ensure!(axes <= MAX_AXES, "the tensor {name:?} has {axes} axes");
        let mut shape = self.repeat(axes, Self::size)?;
        shape.reverse();
        Ok(TensorEntry { name, shape, ggml_type: GgmlType(self.u32()?), offset: self.size()? })
    }
}
