//! Writes a model as a Hugging Face checkpoint in the compressed-tensors format, for vLLM and SGLang.
//!
//! `q4_0` and `q8_0` are that format's symmetric integers in groups of 32, so their codes and scales are only moved.

mod config;
mod encode;
mod schemes;
mod small_files;

use std::path::Path;

use qconv_error::{Result, error};
use qconv_format::{ExportFolder, Free, MODEL_FILES, Outcome, Section, Sink, TensorSource, safetensors_header};
use serde_json::{Map, json};

use crate::ExportOptions;
use crate::checkpoint::Original;
use crate::export::{refuse_head_with_own_experts, refuse_trellis};
use encode::OutputTensor;

/// Well below the size at which a hub's plain downloads stop working.
const SHARD_BYTES: usize = 5_000_000_000;

/// The folder appears by rename. Of the options, `name` only goes into the folder's description.
pub fn export_compressed_tensors(source: &dyn TensorSource, folder: &Path, options: ExportOptions) -> Result<Outcome> {
    let mut architecture = source.architecture().clone();
    architecture.mtp = architecture.mtp.filter(|_| options.mtp);
    architecture.vision = architecture.vision.filter(|_| options.vision);
    refuse_head_with_own_experts(&architecture, "compressed-tensors")?;
    refuse_trellis(source, &architecture, "compressed-tensors")?;
    schemes::check(source, &architecture)?;
    let originals = Original::all(&architecture);
    let config = config::rewrite(source, &architecture, schemes::quantization_config(source, &originals))?;
    let wrapper = if architecture.vision.is_some() { "model.language_model." } else { "model." };
    let parts: Vec<_> = originals
        .iter()
        .flat_map(|original| OutputTensor::all(source, original, &full_name(original, wrapper)))
        .collect();

    let description =
        json!({"format": "compressed-tensors", "source": options.name, "qconv_version": env!("CARGO_PKG_VERSION")});
    let mut output = ExportFolder::create(folder, &description)?;
    output.add("config.json", format!("{config:#}\n").as_bytes())?;
    for name in MODEL_FILES.into_iter().filter(|name| *name != "config.json") {
        let file = small_files::file(source, name, &architecture, options.end_of_turn)?;
        file.map_or(Ok(()), |bytes| output.add(name, &bytes))?;
    }
    let total = parts.iter().map(|part| part.bytes() as u64).sum();
    let mut done = 0;
    Free::disk_at(folder).require_disk(total, folder)?;
    let shards = into_shards(parts, SHARD_BYTES);
    let mut weight_map = Map::new();
    for (shard, number) in shards.iter().zip(1..) {
        let name = format!("model-{number:05}-of-{:05}.safetensors", shards.len());
        weight_map.extend(shard.iter().map(|part| (part.name.clone(), name.as_str().into())));
        output.stream(&name, |sink: Sink| {
            let tensors = shard.iter().map(|part| (&part.name, (part.dtype, part.shape.clone())));
            sink(&safetensors_header(Some(json!({"format": "pt"})), tensors, size_of::<i64>()))?;
            shard.iter().try_for_each(|part| {
                part.write(source, &mut |bytes| {
                    done += bytes.len() as u64;
                    (options.progress)(done, total);
                    sink(bytes)
                })
            })
        })?;
    }
    let index = json!({"metadata": {"total_size": total}, "weight_map": weight_map});
    output.add("model.safetensors.index.json", format!("{index:#}\n").as_bytes())?;
    output.commit(options.force)
}

fn full_name(original: &Original, wrapper: &str) -> String {
    let is_outermost = original.specs[0].section == Section::Mtp || original.name.starts_with("lm_head.");
    let wrapper = if original.is_vision() { "model." } else { wrapper };
    format!("{}{}", if is_outermost { "" } else { wrapper }, original.name)
}

fn into_shards(parts: Vec<OutputTensor>, limit: usize) -> Vec<Vec<OutputTensor>> {
    let mut shards = Vec::<Vec<OutputTensor>>::new();
    let mut filled = 0;
    for part in parts {
        filled += part.bytes();
        match shards.last_mut() {
            Some(shard) if filled <= limit || !part.starts_tensor() => shard.push(part),
            _ => {
                filled = part.bytes();
                shards.push(vec![part]);
            }
        }
    }
    // The format has no padding, so the widest elements go first to keep every tensor aligned.
    shards.iter_mut().for_each(|shard| shard.sort_by_key(|part| std::cmp::Reverse(part.dtype.bitsize())));
    shards
}

fn unsupported(cause: impl std::fmt::Display, hint: &str) -> anyhow::Error {
    error!("this model cannot be exported as compressed-tensors: {cause}", hint = hint).into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synthetic::{Synthetic, tiny_moe};

    #[test]
    fn shards_keep_to_their_limit_and_lose_nothing() {
        let source = Synthetic::new(tiny_moe(), 1);
        let originals = Original::all(&tiny_moe());
        let limit = 400_000;
        let parts = originals.iter().flat_map(|original| OutputTensor::all(&source, original, &original.name));
        let shards = into_shards(parts.collect(), limit);
        assert!(
            shards
                .iter()
                .all(|shard| shard.len() == 1 || shard.iter().map(OutputTensor::bytes).sum::<usize>() <= limit)
        );
        assert!(shards.iter().map(Vec::len).sum::<usize>() == originals.len() && shards.len() < originals.len() / 2);
    }
}
