use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use qconv_convert::Checkpoint;
use qconv_format::{LayerKind, RopeScaling, Section, TensorSource};
use qconv_kernels::{Cpu, DType, Inference, KvType, Precision, Reference, blocks};
use qconv_model::streaming::{self, LoadedSection};
use qconv_model::{Activations, Model, Sublayer};
use safetensors::{Dtype, SafeTensors};

use crate::{cache_for, cpu, fixture, load, rows_of, segment};

/// The largest difference allowed with f32 activations and cache.
const LIMIT: f32 = 1e-3;

pub struct Expected {
    tokens: Vec<u32>,
    values: HashMap<String, Vec<f32>>,
}

impl Expected {
    pub fn read(path: &Path) -> Self {
        let bytes = std::fs::read(path).unwrap();
        let file = SafeTensors::deserialize(&bytes).unwrap();
        let tokens =
            file.tensor("input_ids").unwrap().data().as_chunks().0.iter().map(|id| u32::from_le_bytes(*id)).collect();
        let floats = file.iter().filter(|(_, tensor)| tensor.dtype() == Dtype::F32);
        Self {
            tokens,
            values: floats.map(|(name, tensor)| (name.to_owned(), blocks::decode(DType::F32, tensor.data()))).collect(),
        }
    }

    fn check(&self, name: &str, found: &[f32]) {
        assert_eq!(found.len(), self.values[name].len(), "{name}");
        let errors = found.iter().zip(&self.values[name]).map(|(found, expected)| (found - expected).abs());
        let worst = errors.max_by(f32::total_cmp).unwrap();
        println!("{name}: {worst:e}");
        assert!(worst <= LIMIT, "{name} is off by {worst}");
    }

    /// Some files keep only the last rows of a draft step.
    fn check_whole_or_tail(&self, name: &str, found: &[f32]) {
        match self.values.get(&format!("{name}_tail")) {
            Some(tail) => self.check(&format!("{name}_tail"), &found[found.len() - tail.len()..]),
            None => self.check(name, found),
        }
    }
}

/// Runs through the cache in chunks of `chunk` tokens, then drafts two deep from every position.
pub fn check_logits(model: &Model, expected: &Expected, chunk: usize) {
    let device = model.device();
    let tokens = &expected.tokens;
    let (mut cache, pages) = cache_for(model, tokens.len(), KvType::F32);
    let logits = |states: &_| device.download(&model.logits(states)).unwrap();
    let chunks: Vec<_> = (0..tokens.len())
        .step_by(chunk)
        .map(|start| {
            model
                .forward(
                    &mut cache,
                    &[segment(tokens, start..tokens.len().min(start + chunk), &pages)],
                    model.inputs(&[segment(tokens, start..tokens.len().min(start + chunk), &pages)]),
                )
                .unwrap()
        })
        .collect();
    expected.check("logits", &chunks.iter().flat_map(logits).collect::<Vec<_>>());
    if !model.has_mtp() {
        return;
    }
    let mut first = Vec::new();
    let mut second = Vec::new();
    for index in 1..tokens.len() {
        let previous = rows_of(device, &chunks[(index - 1) / chunk], [(index - 1) % chunk]);
        let drafted = model.draft(
            &mut cache,
            &[segment(tokens, index..index + 1, &pages)],
            &model.inputs(&[segment(tokens, index..index + 1, &pages)]),
            &previous,
        );
        first.extend(logits(&drafted));
        if index + 1 < tokens.len() {
            second.extend(logits(&model.draft(
                &mut cache,
                &[segment(tokens, index + 1..index + 2, &pages)],
                &model.inputs(&[segment(tokens, index + 1..index + 2, &pages)]),
                &drafted,
            )));
        }
    }
    expected.check_whole_or_tail("mtp_logits_1", &first);
    expected.check_whole_or_tail("mtp_logits_2", &second);
}

fn check_hidden_states(device: Arc<dyn Inference>, source: &dyn TensorSource, expected: &Expected) {
    let architecture = source.architecture();
    let sequences = [expected.tokens.clone()];
    let check = |name: &str, found: &_| expected.check(name, &device.download(found).unwrap());
    let mut stream = None;
    for section in streaming::language_sections(architecture) {
        let loaded = LoadedSection::load(device.clone(), source, section, Precision::Full).unwrap();
        let trace = loaded.forward(&sequences, stream).unwrap();
        let name = match section {
            Section::Embedding => "model.language_model.embed_tokens".into(),
            Section::Layer(index) => format!("model.language_model.layers.{index}"),
            Section::Output => {
                expected.check("logits", &streaming::logits(&*device, source, trace.output()).unwrap());
                "model.language_model.norm".into()
            }
            _ => {
                check("mtp.fc", &trace.input);
                check("mtp.norm", trace.output());
                "mtp.layers.0".to_owned()
            }
        };
        check(&name, if loaded.layer.is_some() { trace.last_residual() } else { trace.output() });
        let mixer =
            if architecture.layer_kind(section) == Some(LayerKind::Attention) { "self_attn" } else { "linear_attn" };
        for ((sublayer, part), Activations { hidden, .. }) in
            Sublayer::ALL.into_iter().zip([mixer, "mlp"]).zip(&trace.sublayers)
        {
            check(&format!("{name}.{part}"), &loaded.layer.as_ref().unwrap().output(sublayer, hidden));
            if let Some(experts) = &hidden.experts {
                expected.check(
                    &format!("{name}.mlp.gate.weights"),
                    &device.routes(&experts.router.routing).unwrap().shares,
                );
            }
        }
        stream = Some(rows_of(&*device, trace.output(), 0..trace.output().rows()));
    }
}

fn check_trained_model(folder: &Path) {
    let source = Checkpoint::open(folder).unwrap();
    let [short, long] =
        ["hidden", "logits"].map(|name| Expected::read(&folder.join(format!("expected/{name}.safetensors"))));
    let variants = Cpu::every_variant(2).into_iter().map(|cpu| Arc::new(cpu) as Arc<dyn Inference>);
    for device in variants.chain([Arc::new(Reference) as _]) {
        check_hidden_states(device.clone(), &source, &short);
        check_logits(&load(device, &source, Precision::Full), &short, 5);
    }
    let model = load(cpu(), &source, Precision::Full);
    check_logits(&model, &long, 1);
    check_logits(&model, &long, 150);
}

pub fn from_environment(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("set {variable}, or use tests/run-all")).into()
}

pub fn torch_script(script: &Path) -> Command {
    let mut command = Command::new(from_environment("QCONV_TORCH_PYTHON"));
    command.arg(script).env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

#[test]
fn the_dense_model_matches() {
    check_trained_model(&fixture());
}

#[test]
#[ignore = "needs QCONV_SHARED"]
fn the_moe_model_matches() {
    check_trained_model(&from_environment("QCONV_SHARED").join("models/tiny-moe"));
}

#[test]
#[ignore = "needs QCONV_SHARED and QCONV_TORCH_PYTHON"]
fn three_value_heads_per_key_head_match() {
    let shared = from_environment("QCONV_SHARED");
    let folder = tempfile::tempdir().unwrap();
    let mut config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(shared.join("models/tiny-moe/config.json")).unwrap()).unwrap();
    config["text_config"]["linear_num_value_heads"] = 6.into();
    let [config_path, model, outputs] =
        ["config.json", "model", "outputs.safetensors"].map(|name| folder.path().join(name));
    std::fs::write(&config_path, config.to_string()).unwrap();
    assert!(
        torch_script(&shared.join("tools/make_shaped.py")).args([&config_path, &model]).status().unwrap().success()
    );
    let ids: Vec<String> = (0..40).map(|index| (index * 37 % 1980).to_string()).collect();
    let mut reference = torch_script(&shared.join("tools/reference.py"));
    assert!(reference.args([&model, &outputs]).args(["--ids", &ids.join(",")]).status().unwrap().success());
    let source = Checkpoint::open(&model).unwrap();
    assert_eq!(source.architecture().delta_net.map(|delta| (delta.key_heads, delta.value_heads)), Some((2, 6)));
    check_logits(&load(cpu(), &source, Precision::Full), &Expected::read(&outputs), 7);
}

#[test]
#[ignore = "needs QCONV_TORCH_PYTHON"]
fn the_other_families_and_rotary_scalings_match() {
    let folder = tempfile::tempdir().unwrap();
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/peers/transformers_families.py");
    assert!(torch_script(&script).arg(folder.path()).status().unwrap().success());
    let expected = |name: &str| Expected::read(&folder.path().join(format!("{name}.safetensors")));
    for name in ["llama", "llama3", "qwen2-linear", "qwen3", "qwen3-yarn"] {
        let source = Checkpoint::open(folder.path().join(name)).unwrap();
        check_logits(&load(cpu(), &source, Precision::Full), &expected(name), 9);
    }
    // The two Qwen3 models share their weights, so asking for YaRN must turn one into the other.
    let source = Checkpoint::open(folder.path().join("qwen3")).unwrap();
    let mut model = load(cpu(), &source, Precision::Full);
    model.scale_rope(RopeScaling::Yarn { factor: 4.0, original_context: 256 }).unwrap();
    assert_eq!(model.architecture().context_length, 1024);
    check_logits(&model, &expected("qwen3-yarn"), 9);
}
