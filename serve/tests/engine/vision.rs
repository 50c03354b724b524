//! Images against transformers: patches, the tower, positions and logits. `gpus` runs the same on CUDA.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use qconv_convert::Checkpoint;
use qconv_kernels::{Cpu, DType, Inference, KvType, Precision, blocks};
use qconv_model::vision::{DEFAULT_TOKENS, EncodedImage, Layout};
use qconv_model::{CacheSize, LoadOptions, Model, Segment};
use safetensors::SafeTensors;

use crate::support::shared;

pub const IMAGE_PAD: u32 = 1992;
/// The largest difference allowed with f32 activations and cache.
const LIMIT: f32 = 1e-3;
/// Far below one level in 255.
const PIXEL_LIMIT: f32 = 1e-6;

fn compare(file: &SafeTensors, name: &str, found: &[f32], limit: f32) {
    let expected = blocks::decode(DType::F32, file.tensor(name).unwrap().data());
    let found = if name.ends_with("_tail") { &found[found.len() - expected.len()..] } else { found };
    assert_eq!(found.len(), expected.len(), "{name}");
    let worst = found.iter().zip(expected).map(|(found, expected)| (found - expected).abs()).max_by(f32::total_cmp);
    println!("{name}: {worst:?}");
    assert!(worst.unwrap() <= limit, "{name} is off by {worst:?}");
}

/// `folder` has the images, and `image.safetensors` for a prompt with them all.
fn check(device: Arc<dyn Inference>, model: &Path, most_tokens: usize, folder: &Path, images: &[&str]) {
    let source = Checkpoint::open(model).unwrap();
    let bytes = std::fs::read(folder.join("image.safetensors")).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let integers = |name| -> Vec<u32> {
        file.tensor(name).unwrap().data().as_chunks().0.iter().map(|id| u32::from_le_bytes(*id)).collect()
    };
    let mut model = Model::load(device, &source, LoadOptions { precision: Precision::Full, mtp: true }).unwrap();
    model.load_tower(&source, most_tokens).unwrap();
    let device = model.device();
    let tower = model.tower().unwrap();
    let tokens = integers("input_ids");

    let mut layout = Layout::default();
    let mut pixels = Vec::new();
    let mut features = Vec::new();
    let mut end = 0;
    for name in images {
        let image = EncodedImage::open(std::fs::read(folder.join(name)).unwrap()).unwrap();
        let grid = tower.processor().grid(&image);
        let start = (end..).find(|&at| tokens[at] == IMAGE_PAD).unwrap();
        layout.0.push((start, grid));
        end = start + grid.tokens();
        let scaled = tower.processor().scale(&image).unwrap();
        // transformers has each channel of a patch twice, for its two frames.
        pixels.extend(tower.processor().patches(&scaled).chunks(16 * 16).flat_map(|it| it.repeat(2)));
        let mut encoding = tower.begin(&scaled);
        features.extend((0..).find_map(|_| tower.advance(&mut encoding).unwrap()).unwrap());
        if file.tensor("vision_last_block").is_ok() {
            compare(&file, "vision_last_block", &device.download(encoding.residual()).unwrap(), LIMIT);
        }
    }
    compare(&file, "pixel_values", &pixels, PIXEL_LIMIT);
    compare(&file, "vision_embeddings", &features, LIMIT);
    let positions: qconv_kernels::Recycled<_> = (0..tokens.len()).map(|index| layout.position(index)).collect();
    let by_axis: Vec<u32> = (0..3).flat_map(|axis| positions.iter().map(move |at| at[axis] as u32)).collect();
    assert_eq!(by_axis, integers("position_ids"));

    let pages = Vec::from_iter(0..tokens.len().div_ceil(16) as u32);
    let width = model.architecture().hidden_size;
    let mut cache = model.new_cache(CacheSize { pages: pages.len(), slots: 1, kv_type: KvType::F32 }).unwrap();
    let segment = |start: usize| [Segment { tokens: &tokens[start..], start, pages: &pages, slot: 0, tentative: 0 }];
    let upload = |values: &[f32]| device.upload(values.len() / width, width, values.to_vec());
    let mut embeddings = device.download(&model.embed(&segment(0))).unwrap();
    let placeholders = embeddings.chunks_mut(width).zip(&tokens).filter(|(_, token)| **token == IMAGE_PAD);
    placeholders.zip(features.chunks(width)).for_each(|((row, _), seen)| row.copy_from_slice(seen));
    let states = model
        .forward(&mut cache, &segment(0), qconv_model::Inputs { embeddings: upload(&embeddings), positions })
        .unwrap();
    compare(&file, "logits_tail", &device.download(&model.logits(&states)).unwrap(), LIMIT);
    if file.tensor("mtp_logits_1").is_ok() {
        let positions = (1..tokens.len()).map(|index| layout.draft_position(index)).collect();
        let previous = upload(&device.download(&states).unwrap()[..embeddings.len() - width]);
        let drafts = model.draft(
            &mut cache,
            &segment(1),
            &qconv_model::Inputs { embeddings: upload(&embeddings[width..]), positions },
            &previous,
        );
        compare(&file, "mtp_logits_1", &device.download(&model.logits(&drafts)).unwrap(), LIMIT);
    }
}

pub fn check_both_models(device: Arc<dyn Inference>) {
    for model in [shared("tiny-dense"), shared("tiny-moe")] {
        check(device.clone(), &model, DEFAULT_TOKENS, &model.join("expected"), &["image.png"]);
    }
}

#[test]
#[ignore = "needs QCONV_SHARED"]
fn an_image_matches_on_every_variant_of_the_cpu() {
    Cpu::every_variant(2).into_iter().for_each(|cpu| check_both_models(Arc::new(cpu)));
}

#[test]
#[ignore = "needs QCONV_SHARED and QCONV_TORCH_PYTHON"]
fn several_images_of_many_kinds_match_with_the_mtp_head() {
    const MOST_TOKENS: usize = 100;
    let model = shared("tiny-moe");
    let folder = tempfile::tempdir().unwrap();
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/peers/transformers_images.py");
    let mut python = Command::new(std::env::var_os("QCONV_TORCH_PYTHON").expect("set QCONV_TORCH_PYTHON"));
    let arguments =
        [script, shared("../tools"), model.clone(), MOST_TOKENS.to_string().into(), PathBuf::from(folder.path())];
    assert!(python.args(arguments).env("PYTHONDONTWRITEBYTECODE", "1").status().unwrap().success());
    check(Arc::new(Cpu::new(2)), &model, MOST_TOKENS, folder.path(), &["0.png", "1.webp", "2.gif", "3.png", "4.png"]);
}
