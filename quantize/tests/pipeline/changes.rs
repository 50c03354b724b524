//! Sources that change under a job.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::{Arc, Once};

use qconv_convert::{ExportOptions, GgufModel, export_compressed_tensors, export_gguf};
use qconv_format::Artifact;
use qconv_quantize::{Stage, calibrate, convert};

use crate::*;

fn edit(mut file: File) {
    file.seek(SeekFrom::End(-64)).unwrap();
    file.write_all(&[0; 64]).unwrap();
}

fn cut(file: File) {
    file.set_len(100).unwrap();
}

fn writer(path: &Path) -> File {
    File::options().write(true).open(path).unwrap()
}

fn copy_of_fixture() -> TempDir {
    let copy = tempfile::tempdir().unwrap();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/tiny-dense");
    for path in fixture.read_dir().unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_file()) {
        fs::write(copy.path().join(path.file_name().unwrap()), fs::read(path).unwrap()).unwrap();
    }
    copy
}

#[track_caller]
fn assert_stopped<T>(result: Result<T>, path: &Path) {
    let message = format!("{:#}", result.map(drop).unwrap_err());
    assert!(message.contains(&format!("`{}` changed while", path.display())), "{message}");
}

#[test]
fn a_change_stops_quantizing_and_taints_none_of_the_work_that_is_kept() {
    let start = |folder: &Path| Trial::new(checkpoint(folder), Target::Type(DType::Q8_0), Effort::Fast);
    let expected = start(copy_of_fixture().path()).run();
    let copy = copy_of_fixture();
    let trial = start(copy.path());
    let job = || Job { source: checkpoint(copy.path()), ..trial.job.clone() };
    // Each run goes on from the one before. The config is read again only for writing, so the last rounds everything.
    for (name, change) in [("model.safetensors", edit as fn(File)), ("model.safetensors", cut), ("config.json", edit)] {
        let path = copy.path().join(name);
        let original = fs::read(&path).unwrap();
        let once = Once::new();
        let changed = path.clone();
        let progress = Arc::new(move |event| {
            if let Event::Advanced { stage: Stage::Rounding, .. } = event {
                once.call_once(|| change(writer(&changed)));
            }
        });
        assert_stopped(quantize(&Job { progress, ..job() }), &path);
        assert!(!trial.job.destination.exists());
        fs::write(&path, original).unwrap();
    }
    assert_eq!(quantize(&job()).unwrap().manifest, expected);
    assert!(!trial.events.lock().unwrap().iter().any(|event| matches!(event, Event::Rounded { .. })));
}

#[test]
fn a_change_stops_every_other_reader_of_every_kind_of_source() {
    let made = Trial::new(fixture(), Target::Default, Effort::Fast);
    convert(&made.job).unwrap();
    let gguf = made.folder.path().join("model.gguf");
    export_gguf(&*made.job.source, &gguf, ExportOptions::default()).unwrap();
    let copy = copy_of_fixture();
    let sources: [(Source, _); 3] = [
        (checkpoint(copy.path()), copy.path().join("model.safetensors")),
        (
            Arc::new(Artifact::open(&made.job.destination).unwrap()),
            made.job.destination.join("qconv-00001-of-00001.safetensors"),
        ),
        (Arc::new(GgufModel::open(&gguf, &Default::default()).unwrap()), gguf),
    ];
    for (source, path) in sources {
        cut(writer(&path));
        let Trial { job, folder: _folder, .. } = Trial::new(source.clone(), Target::Default, Effort::Fast);
        assert_stopped(convert(&job), &path);
        assert_stopped(calibrate(&job), &path);
        assert_stopped(evaluate(&job.device, &[&*source], &*source, &EvaluationText::default(), &job.progress), &path);
        assert_stopped(export_gguf(&*source, &job.destination, ExportOptions::default()), &path);
        // That export needs a checkpoint's config.
        if path.extension().unwrap() != "gguf" {
            assert_stopped(export_compressed_tensors(&*source, &job.destination, ExportOptions::default()), &path);
        }
        assert!(!job.destination.exists());
    }
}
