//! Our files in other programs, and theirs in ours.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use qconv_convert::gguf::Gguf;
use qconv_convert::synthetic::{tiny, tiny_moe};
use qconv_convert::{Checkpoint, ExportOptions, Imatrix, ImatrixEntry, export_gguf};
use qconv_format::{Family, TensorSource};
use qconv_kernels::DType;
use serde_json::{Value as Json, json};

use super::{Model, refused};

fn setting(name: &str) -> PathBuf {
    std::env::var_os(name).unwrap_or_else(|| panic!("{name} is not set")).into()
}

fn script(python: &str, name: &str) -> Command {
    let mut command = Command::new(setting(python));
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/peers").join(name));
    command
}

fn llama_script(name: &str, model: &Path, expected: &Path) -> Command {
    let mut command = script("QCONV_PYTHON", name);
    command.args([&setting("QCONV_LLAMA_CPP"), model, expected]);
    command
}

/// Gives what a successful command printed.
#[track_caller]
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let [printed, logged] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(output.status.success(), "{command:?} failed:\n{printed}\n{logged}");
    printed
}

fn export(source: &dyn TensorSource, folder: &Path, mtp: bool) -> Vec<PathBuf> {
    let options = ExportOptions { mtp, force: true, ..ExportOptions::default() };
    export_gguf(source, folder.join("model.gguf"), options).unwrap().into_iter().map(|file| file.path).collect()
}

fn adler32(bytes: &[u8]) -> u32 {
    let step =
        |(low, high): (u32, u32), &byte: &u8| ((low + u32::from(byte)) % 65521, (high + low + u32::from(byte)) % 65521);
    let (low, high) = bytes.iter().fold((1, 0), step);
    high << 16 | low
}

#[test]
#[ignore = "needs QCONV_PYTHON"]
fn the_gguf_package_reads_every_type() {
    let folder = tempfile::tempdir().unwrap();
    let types: Vec<_> = super::gguf_types().into_iter().chain([DType::Q6K; 12]).collect();
    let model = Model::new(tiny_moe()).with_types(&types);
    let printed = run(script("QCONV_PYTHON", "gguf_package.py").arg("read").args(export(&model, folder.path(), true)));
    let read: Json = serde_json::from_str(&printed).unwrap();
    for spec in model.architecture().tensors().iter().filter(|spec| spec.role.is_quantizable()) {
        let checksum = adler32(&model.read(spec).unwrap());
        assert_eq!(
            read["tensors"][&spec.name],
            json!({"type": model.dtype(spec), "shape": spec.shape, "adler32": checksum})
        );
    }
    assert_eq!(read["file_type"], "MOSTLY_Q6_K");
    assert_eq!(read["keys"]["qwen35moe.rope.dimension_sections"], json!([3, 3, 2, 0]));
    assert_eq!(read["keys"]["tokenizer.ggml.tokens"][32], "Ġ");
}

#[test]
#[ignore = "needs QCONV_PYTHON"]
fn unknown_keys_and_tensors_in_an_imatrix_are_stepped_over() {
    let file = tempfile::NamedTempFile::new().unwrap();
    run(script("QCONV_PYTHON", "gguf_package.py").arg("write").arg(file.path()));
    let entry = ImatrixEntry { sums: vec![0.0, 1.0, 2.0, 3.0, 4.0, 5.0], counts: vec![7.0, 0.0] };
    let entries = [("a.weight".into(), entry)].into();
    let datasets = vec!["prose.txt".into()];
    assert_eq!(Imatrix::read(file).unwrap(), Imatrix { entries, datasets, chunk_count: 3, chunk_size: 512 });
}

#[test]
#[ignore = "needs QCONV_LLAMA_CPP"]
fn an_imatrix_goes_from_llama_cpp_and_back_with_the_same_effect() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    let llama = |program: &str, arguments: &str| {
        run(Command::new(setting("QCONV_LLAMA_CPP").join(program)).args(arguments.split(' ')).current_dir(&folder))
    };
    export(&Model::new(tiny_moe()), folder.path(), false);
    fs::write(path("text.txt"), "The tide turned twice before noon. ".repeat(4)).unwrap();
    llama("llama-imatrix", "-m model.gguf -f text.txt -o theirs.gguf -c 32 -b 32 --chunks 2 -t 1 --no-ppl");
    let imatrix = Imatrix::read(path("theirs.gguf")).unwrap();
    assert_eq!((&imatrix.datasets[..], imatrix.chunk_count, imatrix.chunk_size), (&["text.txt".into()][..], 2, 32));
    let experts = &imatrix.entries["blk.0.ffn_up_exps.weight"];
    assert_eq!((experts.columns(), experts.counts.len(), experts.counts.iter().sum()), (256, 4, 2.0 * 64.0));

    imatrix.write(path("ours.gguf"), false).unwrap();
    let quantized = ["--imatrix theirs.gguf", "--imatrix ours.gguf", "--leave-output-tensor"].map(|option| {
        llama("llama-quantize", &format!("{option} model.gguf small.gguf q4_0 1"));
        fs::read(path("small.gguf")).unwrap()
    });
    let [theirs, ours, without] = quantized.each_ref().map(|bytes| Gguf::parse(bytes).unwrap().tensors);
    assert!(theirs == ours && ours["blk.0.ffn_up_exps.weight"] != without["blk.0.ffn_up_exps.weight"]);

    llama("llama-imatrix", "-m model.gguf --in-file ours.gguf --output-format dat -o old.dat -t 1");
    refused(Imatrix::read(path("old.dat")), "legacy .dat");
    llama("llama-imatrix", "-m model.gguf --in-file old.dat -o new.gguf -t 1");
    assert!(Imatrix::read(path("new.gguf")).unwrap().entries.keys().eq(imatrix.entries.keys()));
}

fn llama_cpp_gives_the_chats_of(name: &str) {
    let source = setting("QCONV_SHARED").join("models").join(name);
    let folder = tempfile::tempdir().unwrap();
    let checkpoint = Checkpoint::open(&source).unwrap();
    let chats = source.join("expected/chats.json");
    let files = export(&checkpoint, folder.path(), true);
    print!("{}", run(llama_script("llama_chats.py", &files[0], &chats).arg("--mtp")));
    let files = export(&checkpoint, folder.path(), false);
    let printed = run(llama_script("llama_chats.py", &files[0], &chats).arg("--mmproj").arg(&files[1]));
    assert_eq!(printed, "17 of 17 chats match\n");
}

#[test]
#[ignore = "needs QCONV_SHARED, QCONV_PYTHON and QCONV_LLAMA_CPP"]
fn llama_cpp_gives_the_tiny_dense_models_chats() {
    llama_cpp_gives_the_chats_of("tiny-dense");
}

#[test]
#[ignore = "needs QCONV_SHARED, QCONV_PYTHON and QCONV_LLAMA_CPP"]
fn llama_cpp_gives_the_tiny_mixtures_chats() {
    llama_cpp_gives_the_chats_of("tiny-moe");
}

#[test]
#[ignore = "needs QCONV_TORCH_PYTHON, QCONV_PYTHON and QCONV_LLAMA_CPP"]
fn llama_cpp_agrees_with_transformers_on_every_family_and_rotary_scaling() {
    let folder = tempfile::tempdir().unwrap();
    run(script("QCONV_TORCH_PYTHON", "random_decoders.py").arg(folder.path()));
    let families = [Family::Llama, Family::Qwen2, Family::Qwen3, Family::Qwen35];
    for (name, family) in ["llama", "qwen2", "qwen3", "qwen3_5_text"].into_iter().zip(families) {
        let source = folder.path().join(name);
        for (file, bytes) in Model::new(tiny(family)).files {
            fs::write(source.join(file), bytes).unwrap();
        }
        let files = export(&Checkpoint::open(&source).unwrap(), folder.path(), true);
        print!("{name}: {}", run(&mut llama_script("llama_logprobs.py", &files[0], &source.join("expected.json"))));
    }
}
