//! Several sizes at once.

use std::fs;

use qconv_quantize::Stage;

use crate::resume::interrupt_ladder;
use crate::*;

/// The last leaves nothing to allocate.
const BITS: [f64; 3] = [3.5, 5.0, 17.0];

fn jobs(trial: &Trial, folder: &str) -> Vec<Job> {
    let job = |bits: f64| Job {
        destination: trial.folder.path().join(folder).join(format!("{bits}bit")),
        recipe: Recipe { target: Target::Bits(bits), ..trial.job.recipe.clone() },
        ..trial.job.clone()
    };
    BITS.map(job).into()
}

fn checksums(jobs: &[Job]) -> Vec<String> {
    jobs.iter().map(|job| fs::read_to_string(job.destination.join("SHA256SUMS")).unwrap()).collect()
}

fn run(jobs: &[Job]) -> Vec<bool> {
    Quantization::new(jobs, &[]).unwrap().run().unwrap().iter().map(|report| report.already_there).collect()
}

fn remove_snapshots(folder: &Path) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            remove_snapshots(&path);
        } else if path.to_string_lossy().contains(" streams ") {
            fs::remove_file(path).unwrap();
        }
    }
}

#[test]
fn each_size_has_the_bytes_that_it_has_alone_however_the_ladder_is_stopped() {
    let trial = Trial::new(everything(), Target::Default, Effort::Normal);
    let [alone, ladder] = ["alone", "ladder"].map(|folder| jobs(&trial, folder));
    alone.iter().for_each(|job| drop(quantize(job).unwrap()));

    // Between two sizes of one layer, and then with no streams saved, as on a GPU.
    let is_rounded = |event: &Event| matches!(event, Event::Rounded { .. });
    assert!(interrupt_ladder(&ladder, 4, is_rounded) && interrupt_ladder(&ladder, 7, is_rounded));
    remove_snapshots(trial.folder.path());
    assert!(interrupt_ladder(&ladder, 3, |event| matches!(event, Event::Advanced { stage: Stage::Evaluation, .. })));
    assert!(interrupt_ladder(&ladder, 2, |event| matches!(event, Event::Started { stage: Stage::Writing, .. })));
    assert!(!interrupt_ladder(&ladder, 1, |event| matches!(
        event,
        Event::Started { stage: Stage::Rounding | Stage::Evaluation, .. }
    )));
    assert_eq!(checksums(&ladder), checksums(&alone));
    assert_eq!(trial.folder.path().join("ladder").read_dir().unwrap().count(), BITS.len());
}

#[test]
fn a_ladder_makes_only_the_sizes_that_are_missing_and_measures_sensitivity_once() {
    let trial = Trial::new(fixture(), Target::Default, Effort::Fast);
    let [alone, ladder] = ["alone", "ladder"].map(|folder| jobs(&trial, folder));
    alone.iter().for_each(|job| drop(quantize(job).unwrap()));
    quantize(&ladder[2]).unwrap();
    trial.events.lock().unwrap().clear();
    assert_eq!(run(&ladder), [false, false, true]);
    assert_eq!(checksums(&ladder), checksums(&alone));
    for stage in [Stage::Importance, Stage::Sensitivity, Stage::Rounding, Stage::Evaluation] {
        let starts = |event: &&Event| matches!(event, Event::Started { stage: own, .. } if *own == stage);
        assert_eq!(trial.events.lock().unwrap().iter().filter(starts).count(), 1, "{stage}");
    }
    assert_eq!(run(&ladder), [true; 3]);
}
