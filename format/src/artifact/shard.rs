//! How tensors are laid out in safetensors files.

use qconv_error::{Context, Result, ensure};
use qconv_kernels::{DType, Encoding};
use safetensors::Dtype;
use serde_json::{Map, Value, json};

use crate::{SafetensorsHeader, TensorEntry, TensorSpec};

/// Small enough that a model's shards hash in parallel. A larger tensor gets a shard to itself.
pub const TARGET_BYTES: u64 = 2 << 30;
const LENGTH_BYTES: usize = size_of::<u64>();
const DATA_ALIGNMENT: usize = 64;

pub struct ShardPlan {
    pub name: String,
    pub header: Vec<u8>,
    pub tensors: Vec<(TensorSpec, DType)>,
}

/// Cuts the tensors, in order, into shards.
pub fn plan(tensors: Vec<(TensorSpec, DType)>, target_bytes: u64) -> Vec<ShardPlan> {
    let mut groups: Vec<Vec<(TensorSpec, DType)>> = Vec::new();
    let mut filled = 0;
    for (spec, dtype) in tensors {
        let bytes = spec.bytes(dtype) as u64;
        // safetensors allows no padding, and its PyTorch reader cannot view floats at an unaligned offset.
        let aligned = dtype != DType::F32 || filled % 4 == 0;
        match groups.last_mut() {
            Some(group) if aligned && filled + bytes <= target_bytes => group.push((spec, dtype)),
            _ => {
                groups.push(vec![(spec, dtype)]);
                filled = 0;
            }
        }
        filled += bytes;
    }
    let count = groups.len();
    let shard = |(tensors, number): (Vec<(TensorSpec, DType)>, usize)| {
        let stored = tensors.iter().map(|(spec, dtype)| (&spec.name, stored_as(&spec.shape, *dtype)));
        let header = safetensors_header(None, stored, DATA_ALIGNMENT);
        ShardPlan { name: format!("qconv-{number:05}-of-{count:05}.safetensors"), header, tensors }
    };
    groups.into_iter().zip(1..).map(shard).collect()
}

pub fn is_shard_name(name: &str) -> bool {
    let numbers = name.strip_prefix("qconv-").and_then(|rest| rest.strip_suffix(".safetensors")?.split_once("-of-"));
    let is_number = |text: &str| text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
    numbers.is_some_and(|(number, count)| is_number(number) && is_number(count))
}

/// The type and shape that safetensors sees: a quantized row is a row of bytes.
fn stored_as(shape: &[usize], dtype: DType) -> (Dtype, Vec<usize>) {
    let mut shape = shape.to_vec();
    match dtype.encoding() {
        Encoding::F32 => (Dtype::F32, shape),
        Encoding::Bf16 => (Dtype::BF16, shape),
        Encoding::F16 => (Dtype::F16, shape),
        Encoding::Grid(_) | Encoding::Codebook(_) | Encoding::Trellis(_) => {
            shape.last_mut().into_iter().for_each(|columns| *columns = dtype.row_bytes(*columns));
            (Dtype::U8, shape)
        }
    }
}

/// The header for tensors, by name, type and shape, that follow one another from a multiple of `alignment` on.
///
/// The safetensors crate wants every tensor at once and sorts them, so it is written here.
pub fn safetensors_header<'a>(
    metadata: Option<Value>,
    tensors: impl Iterator<Item = (&'a String, (Dtype, Vec<usize>))>,
    alignment: usize,
) -> Vec<u8> {
    let mut entries = Map::from_iter(metadata.map(|metadata| ("__metadata__".to_owned(), metadata)));
    let mut start = 0;
    for (name, (dtype, shape)) in tensors {
        let end = start + shape.iter().product::<usize>() * dtype.bitsize() / 8;
        entries.insert(name.clone(), json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] }));
        start = end;
    }
    let mut text = Value::Object(entries).to_string().into_bytes();
    text.resize((LENGTH_BYTES + text.len()).next_multiple_of(alignment) - LENGTH_BYTES, b' ');
    [&(text.len() as u64).to_le_bytes(), &text[..]].concat()
}

/// Checks that a shard's own header describes exactly the tensors that the manifest puts in it.
pub fn check_header(header: &SafetensorsHeader, tensors: &[&TensorEntry]) -> Result<()> {
    let SafetensorsHeader { data_start, tensors: metadata } = header;
    for tensor in tensors {
        let name = &tensor.name;
        let info = metadata.info(name).with_context(|| format!("its header has no tensor `{name}`"))?;
        let same_layout = (info.dtype, info.shape.clone()) == stored_as(&tensor.shape, tensor.dtype);
        ensure!(same_layout, "its header gives `{name}` another type or shape than the manifest does");
        let offset = (data_start + info.data_offsets.0) as u64;
        ensure!(offset == tensor.offset, "its header puts `{name}` at byte {offset} instead of {}", tensor.offset);
    }
    ensure!(metadata.tensors().len() == tensors.len(), "its header has tensors that the manifest does not list");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Role, Section};

    fn sizes(tensors: &[(usize, DType)], target_bytes: u64) -> Vec<usize> {
        let spec = |columns| TensorSpec {
            name: format!("t{columns}"),
            section: Section::Output,
            role: Role::Up,
            shape: vec![columns],
        };
        let shards = plan(tensors.iter().map(|&(columns, dtype)| (spec(columns), dtype)).collect(), target_bytes);
        assert!(shards.iter().all(|shard| is_shard_name(&shard.name) && shard.header.len() % DATA_ALIGNMENT == 0));
        shards.iter().map(|shard| shard.tensors.len()).collect()
    }

    #[test]
    fn shards_fill_to_the_target_and_a_larger_tensor_stands_alone() {
        assert_eq!(sizes(&[10, 15, 1, 100, 2, 3].map(|columns| (columns, DType::F32)), 100), [2, 1, 1, 2]);
    }

    #[test]
    fn floats_never_start_at_an_unaligned_offset() {
        assert_eq!(sizes(&[(32, DType::Q8_0), (1, DType::F32)], 1000), [1, 1]);
        assert_eq!(sizes(&[(64, DType::Q8_0), (1, DType::F32)], 1000), [2]);
    }
}
