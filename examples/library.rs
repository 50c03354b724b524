//! Quantizes a checkpoint and asks the result a question, through the crates alone.
//!
//! `cargo run --release --example library -- CHECKPOINT OUTPUT 'What is the capital of France?'`

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};
use qconv_convert::Checkpoint;
use qconv_format::{Artifact, Provenance};
use qconv_kernels::{Cpu, DType, Device};
use qconv_model::{LoadOptions, Model};
use qconv_quantize::{Effort, Job, Recipe, Target};
use qconv_runtime::Hardware;
use qconv_serve::Service;
use qconv_serve::engine::EngineConfig;
use serde_json::json;

pub fn quantize_and_ask(checkpoint: &Path, output: &Path, question: &str) -> Result<String> {
    let device: Arc<dyn Device> = Arc::new(Cpu::new(Hardware::default().threads()));
    let source = Checkpoint::open(checkpoint)?;
    // The hashes let a second run know its own output.
    let source_files = source.hashes(&Default::default(), &|_, _| {})?;
    let recipe = Recipe {
        target: Target::Type(DType::Q8_0),
        effort: Effort::Fast,
        calibration_tokens: Some(256),
        evaluation_chunks: Some(1),
        ..Recipe::default()
    };
    let report = qconv_quantize::quantize(&Job {
        device: device.clone(),
        source: Arc::new(source),
        provenance: Provenance { source_files, ..Provenance::default() },
        destination: output.into(),
        force: false,
        free: Default::default(),
        recipe,
        progress: Arc::new(|_| {}),
    })?;
    if let Some(quality) = &report.manifest.quality {
        eprintln!("{:.2} bits per weight, KL divergence {:.5}", report.manifest.bits_per_weight(), quality.kld);
    }

    let artifact = Artifact::open(output)?;
    artifact.verify()?;
    let model = Model::load(device, &artifact, LoadOptions::default())?;
    let service = Service::new("example", Arc::new(model), &artifact, EngineConfig::default())?;
    let request = json!({"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 1000});
    service.chat(&request)?.map(|update| Ok(update?.delta.content)).collect()
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [checkpoint, output, question] = &arguments[..] else { bail!("usage: library CHECKPOINT OUTPUT QUESTION") };
    println!("{}", quantize_and_ask(checkpoint.as_ref(), output.as_ref(), question)?);
    Ok(())
}
