//! llama.cpp's split format. The first part has all the metadata, and each part has whole tensors.

use qconv_error::{Result, ensure, invalid};
use qconv_format::{TensorSource, size};

use super::{FilePlan, prefixed};
use crate::gguf::{Metadata, Value, Writer};

fn part_keys(index: u16, parts: u16, tensors: i32) -> Metadata {
    prefixed("split", [("no", Value::U16(index)), ("count", Value::U16(parts)), ("tensors.count", Value::I32(tensors))])
}

/// No part has more than `limit` bytes. A model that fits stays one file.
pub(super) fn into_parts(mut whole: FilePlan, source: &dyn TensorSource, limit: u64) -> Result<Vec<FilePlan>> {
    let length = |plan: &FilePlan| {
        (Writer::overhead(&plan.metadata) + plan.infos(source).iter().map(|info| info.stored_bytes()).sum::<usize>())
            as u64
    };
    if length(&whole) <= limit {
        return Ok(vec![whole]);
    }
    let too_large = |what: &str, bytes| {
        let hint = format!("give a --split-size of at least {bytes}B");
        invalid!("{what} needs a file of {}, and the limit is {}", size(bytes), size(limit), hint = hint)
    };
    let infos = whole.infos(source);
    let specs = std::mem::take(&mut whole.specs);
    let bare = Writer::overhead(&part_keys(0, 0, 0)) as u64;
    let mut used = length(&whole) + bare;
    let largest = infos.iter().map(|info| (bare + info.stored_bytes() as u64, format!("`{}`", info.name)));
    let (bytes, what) = largest.fold((used, "the GGUF metadata".to_owned()), std::cmp::max);
    ensure!(bytes <= limit, too_large(&what, bytes));

    let path = whole.path.clone();
    let mut parts = vec![whole];
    for (info, spec) in infos[infos.len() - specs.len()..].iter().zip(specs) {
        used += info.stored_bytes() as u64;
        if used > limit {
            parts.push(FilePlan { path: path.clone(), metadata: Vec::new(), rope_factors: None, specs: Vec::new() });
            used = bare + info.stored_bytes() as u64;
        }
        parts.last_mut().expect("there is a first part").specs.push(spec);
    }
    let count = u16::try_from(parts.len())?;
    let title = path.file_stem().unwrap_or_default().to_string_lossy();
    for (index, part) in (0..).zip(&mut parts) {
        part.path.set_file_name(format!("{title}-{:05}-of-{count:05}.gguf", index + 1));
        part.metadata.extend(part_keys(index, count, infos.len().try_into()?));
    }
    Ok(parts)
}
