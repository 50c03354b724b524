//! Streams a GGUF file: the header first, then the tensors in pieces of any size.

use std::collections::VecDeque;
use std::path::Path;

use qconv_error::{Context, Result, bail, ensure};
use qconv_format::{Outcome, StagedFile};
use qconv_kernels::DType;

use super::{DEFAULT_ALIGNMENT, MAGIC, MAX_AXES, VERSION, Value, kind};

/// ggml keeps a name in 64 bytes with its terminator.
const MAX_NAME_BYTES: usize = 63;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    pub name: String,
    /// Row-major.
    pub shape: Vec<usize>,
    pub dtype: DType,
}

impl TensorInfo {
    pub fn bytes(&self) -> usize {
        self.dtype.row_bytes(self.shape.iter().product())
    }

    /// With its entry in the header, and its padding.
    pub fn stored_bytes(&self) -> usize {
        let entry = 8 + self.name.len() + 4 + 8 * self.shape.len() + 4 + 8;
        entry + self.bytes().next_multiple_of(DEFAULT_ALIGNMENT)
    }

    fn is_storable(&self) -> bool {
        self.name.len() <= MAX_NAME_BYTES
            && self.shape.len() <= MAX_AXES
            && self.shape.last().is_some_and(|&columns| self.dtype.fits(columns))
            && self.bytes() > 0
    }
}

/// The file gets its name in [`finish`](Self::finish).
pub struct Writer {
    file: StagedFile,
    unfinished: VecDeque<TensorInfo>,
    /// Bytes of the first unfinished tensor.
    written: usize,
}

impl Writer {
    /// A different file in the way needs `force`.
    pub fn create(path: &Path, metadata: &[(String, Value)], tensors: Vec<TensorInfo>, force: bool) -> Result<Self> {
        let mut header = Header::new(metadata, tensors.len());
        let mut offset = 0;
        for tensor in &tensors {
            let ids = tensor.dtype.gguf().filter(|_| tensor.is_storable());
            let ids = ids.with_context(|| format!("GGUF cannot hold {tensor:?}"))?;
            header.string(&tensor.name).u32(tensor.shape.len() as u32);
            for &length in tensor.shape.iter().rev() {
                header.size(length);
            }
            header.u32(ids.tensor).size(offset);
            offset += tensor.bytes().next_multiple_of(DEFAULT_ALIGNMENT);
        }
        header.bytes(padding(header.0.len()));
        let mut file = StagedFile::create(path, (header.0.len() + offset) as u64, force)?;
        file.write(&header.0)?;
        Ok(Self { file, unfinished: tensors.into(), written: 0 })
    }

    /// The most that a file has besides its tensors' [`stored_bytes`](TensorInfo::stored_bytes).
    pub fn overhead(metadata: &[(String, Value)]) -> usize {
        Header::new(metadata, 0).0.len() + DEFAULT_ALIGNMENT
    }

    /// Appends to the current tensor, and moves on to the next when it is full.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        let tensor = self.unfinished.front().context("there are more bytes after the last tensor")?;
        self.written += bytes.len();
        ensure!(self.written <= tensor.bytes(), "`{}` got more than its {} bytes", tensor.name, tensor.bytes());
        self.file.write(bytes)?;
        if self.written == tensor.bytes() {
            self.file.write(padding(self.written))?;
            self.unfinished.pop_front();
            self.written = 0;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Outcome> {
        match self.unfinished.front() {
            Some(tensor) => bail!("`{}` was not written in full", tensor.name),
            None => self.file.commit(),
        }
    }
}

fn padding(length: usize) -> &'static [u8] {
    &[0; DEFAULT_ALIGNMENT][..length.next_multiple_of(DEFAULT_ALIGNMENT) - length]
}

struct Header(Vec<u8>);

impl Header {
    /// Up to the first tensor's entry.
    fn new(metadata: &[(String, Value)], tensors: usize) -> Self {
        let mut header = Self(MAGIC.to_vec());
        header.u32(VERSION).size(tensors).size(metadata.len());
        for (key, value) in metadata {
            header.string(key).value(value);
        }
        header
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn u32(&mut self, number: u32) -> &mut Self {
        self.bytes(&number.to_le_bytes())
    }

    fn size(&mut self, size: usize) -> &mut Self {
        self.bytes(&(size as u64).to_le_bytes())
    }

    fn string(&mut self, text: &str) -> &mut Self {
        self.size(text.len()).bytes(text.as_bytes())
    }

    fn array<'a, T>(
        &'a mut self,
        kind: u32,
        items: &[T],
        put: impl Fn(&'a mut Self, &T) -> &'a mut Self,
    ) -> &'a mut Self {
        items.iter().fold(self.u32(kind::ARRAY).u32(kind).size(items.len()), put)
    }

    fn value(&mut self, value: &Value) -> &mut Self {
        match value {
            Value::U16(number) => self.u32(kind::U16).bytes(&number.to_le_bytes()),
            Value::U32(number) => self.u32(kind::U32).u32(*number),
            Value::I32(number) => self.u32(kind::I32).u32(number.cast_unsigned()),
            Value::F32(number) => self.u32(kind::F32).u32(number.to_bits()),
            Value::Bool(flag) => self.u32(kind::BOOL).bytes(&[u8::from(*flag)]),
            Value::String(text) => self.u32(kind::STRING).string(text),
            Value::I32s(items) => self.array(kind::I32, items, |header, number| header.u32(number.cast_unsigned())),
            Value::F32s(items) => self.array(kind::F32, items, |header, number| header.u32(number.to_bits())),
            Value::Bools(items) => self.array(kind::BOOL, items, |header, flag| header.bytes(&[u8::from(*flag)])),
            Value::Strings(items) => self.array(kind::STRING, items, |header, text| header.string(text)),
        }
    }
}
