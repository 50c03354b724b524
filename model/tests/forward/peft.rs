//! Merged adapters against PEFT's `merge_and_unload`.

use std::path::Path;

use qconv_convert::{Adapter, Checkpoint};
use qconv_format::{Section, TensorSource};
use qconv_kernels::Precision;
use qconv_model::{LoadOptions, Model};

use crate::cpu;
use crate::transformers::{Expected, check_logits, from_environment, torch_script};

#[test]
#[ignore = "needs QCONV_SHARED and QCONV_TORCH_PYTHON"]
fn a_merged_adapter_gives_the_logits_of_merge_and_unload() {
    let folder = tempfile::tempdir().unwrap();
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/peers/peft_merges.py");
    let models = from_environment("QCONV_SHARED").join("models");
    assert!(torch_script(&script).args([&models, folder.path()]).status().unwrap().success());
    let cases = Vec::from_iter(folder.path().join("cases").read_dir().unwrap().map(|entry| entry.unwrap().path()));
    assert_eq!(cases.len(), 31);
    for case in cases {
        print!("{} ", case.file_name().unwrap().display());
        let adapter = Adapter::open(case.join("adapter")).unwrap();
        let base = adapter.base().unwrap().to_owned();
        let merged = Checkpoint::open_with(&base, Some(adapter.into())).unwrap();
        // transformers has no MTP head.
        let options = LoadOptions { precision: Precision::Full, mtp: false };
        let model = Model::load(cpu(), &merged, options).unwrap();
        check_logits(&model, &Expected::read(&case.join("logits.safetensors")), 24);
        if case.join("merged").exists() {
            compare_towers(&merged, &Checkpoint::open(case.join("merged")).unwrap(), &Checkpoint::open(base).unwrap());
        }
    }
}

/// Sums in another order may round a rare weight to the next bf16 value.
fn compare_towers(ours: &Checkpoint, theirs: &Checkpoint, base: &Checkpoint) {
    let tower = |source: &Checkpoint| {
        let specs = source.architecture().section_tensors(Section::Vision);
        Vec::from_iter(specs.iter().flat_map(|spec| source.read_f32(spec).unwrap()))
    };
    let [ours, theirs, base] = [ours, theirs, base].map(tower);
    assert!(ours.len() == theirs.len() && theirs != base);
    let unequal = Vec::from_iter(ours.iter().zip(&theirs).filter(|(ours, theirs)| ours != theirs));
    println!("  {} of the tower's {} weights differ", unequal.len(), ours.len());
    assert!(unequal.iter().all(|&(ours, theirs)| (ours - theirs).abs() <= theirs.abs() / 128.0 + 1e-8), "{unequal:?}");
    assert!(unequal.len() < ours.len() / 1000);
}
