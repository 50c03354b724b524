//! The bytes depend on neither threads nor interruptions.

use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};

use qconv_format::{Artifact, Description, write_artifact};
use qconv_quantize::Stage;

use crate::*;

fn trial() -> Trial {
    Trial::new(everything(), Target::Bits(4.0), Effort::Normal)
}

/// Stops the job dead at the `nth` event that `counts` picks. Gives whether it got that far.
pub fn interrupt(trial: &Trial, nth: usize, counts: fn(&Event) -> bool) -> bool {
    interrupt_ladder(slice::from_ref(&trial.job), nth, counts)
}

pub fn interrupt_ladder(jobs: &[Job], nth: usize, counts: fn(&Event) -> bool) -> bool {
    let seen = AtomicUsize::new(0);
    let progress = Arc::new(move |event| {
        if counts(&event) && seen.fetch_add(1, Ordering::Relaxed) + 1 == nth {
            resume_unwind(Box::new(()));
        }
    });
    let jobs = Vec::from_iter(jobs.iter().map(|job| Job { progress: progress.clone(), ..job.clone() }));
    catch_unwind(AssertUnwindSafe(|| Quantization::new(&jobs, &[]).unwrap().run().unwrap())).is_err()
}

fn same_bytes_with_one_thread_and_two(source: Source) {
    let [one, two] = [1, 2].map(|threads| {
        let mut trial = Trial::new(source.clone(), Target::Bits(3.5), Effort::Normal);
        (trial.job.device, trial.job.recipe.calibration_tokens) = (Arc::new(Cpu::new(threads)), Some(1200));
        trial.run();
        fs::read_to_string(trial.job.destination.join("SHA256SUMS")).unwrap()
    });
    assert_eq!(one, two);
}

#[test]
fn threads_change_no_byte_of_the_fixture() {
    same_bytes_with_one_thread_and_two(fixture());
}

#[test]
#[ignore = "needs QCONV_SHARED"]
fn threads_change_no_byte_of_the_tiny_mixture() {
    same_bytes_with_one_thread_and_two(shared("tiny-moe"));
}

#[test]
fn a_job_stopped_after_every_section_ends_the_same() {
    let (trial, expected) = (trial(), trial().run());
    let is_saved = |event: &Event| matches!(event, Event::Advanced { stage, .. } if !matches!(stage, Stage::Fingerprint | Stage::Writing));
    // Five sections in each of five stages, and the logits. A run that repeated one would never get through.
    for _ in 0..26 {
        assert!(interrupt(&trial, 1, is_saved) && !trial.job.destination.exists());
    }
    assert!(interrupt(&trial, 20, |event| matches!(event, Event::Advanced { stage: Stage::Writing, .. })));
    assert!(!interrupt(&trial, 1, is_saved));
    assert_eq!(Manifest::read(&trial.job.destination).unwrap(), expected);
    assert_eq!(trial.folder.path().read_dir().unwrap().count(), 1);
    assert!(quantize(&trial.job).unwrap().already_there);
}

#[test]
fn work_that_was_torn_is_done_again() {
    let expected = trial().run();
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..2 {
        let trial = trial();
        assert!(interrupt(&trial, 4, |event| matches!(event, Event::Rounded { .. })));
        let entries = |folder: PathBuf| folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
        let job_folder = entries(trial.folder.path().join("out.qconv-work")).find(|path| path.is_dir()).unwrap();
        let inside = |path: PathBuf| if path.is_dir() { entries(path).collect() } else { vec![path] };
        let mut files: Vec<_> = entries(job_folder).flat_map(inside).collect();
        files.sort();
        for file in random.choose_multiple(&files, 6) {
            let mut bytes = fs::read(file).unwrap();
            let place = random.usize(..bytes.len());
            if random.bool() {
                bytes.truncate(place)
            } else {
                bytes[place] ^= 1
            }
            fs::write(file, bytes).unwrap();
        }
        assert_eq!(trial.run(), expected);
    }
}

#[test]
fn another_recipe_for_the_same_output_leaves_unfinished_work_alone() {
    let mut trial = Trial::new(everything(), Target::Type(DType::Q4K), Effort::Fast);
    let is_rounded = |event: &Event| matches!(event, Event::Rounded { .. });
    assert!(interrupt(&trial, 4, is_rounded));
    quantize(&Job {
        recipe: Recipe { target: Target::Type(DType::Q8_0), ..trial.job.recipe.clone() },
        ..trial.job.clone()
    })
    .unwrap();
    assert!(trial.warnings().contains("unfinished work"));
    trial.job.force = true;
    assert!(!interrupt(&trial, 3, is_rounded));
}

#[test]
fn force_makes_an_artifact_again_unless_its_calibration_tokens_are_known_to_be_the_same() {
    let mut trial = Trial::new(fixture(), Target::Type(DType::Q8_0), Effort::Fast);
    let made = trial.run();
    let recorded = made.provenance.calibration.clone().unwrap().sequences_sha256;
    for (hash, unforced, forced) in
        [(recorded, Some(true), true), (None, Some(true), false), (Some("0".into()), None, false)]
    {
        let artifact = Artifact::open(&trial.job.destination).unwrap();
        let Manifest { mut provenance, quality, fingerprint, .. } = made.clone();
        provenance.calibration.as_mut().unwrap().sequences_sha256 = hash;
        let description = Description { provenance, notes: Default::default(), quality, fingerprint };
        write_artifact(&artifact, &trial.job.destination, description, true, &|_, _| {}).unwrap();
        trial.job.force = false;
        assert_eq!(quantize(&trial.job).ok().map(|report| report.already_there), unforced);
        trial.job.force = true;
        assert_eq!(quantize(&trial.job).unwrap().already_there, forced);
    }
}
