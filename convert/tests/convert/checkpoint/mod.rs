mod adapters;
mod as_left;
mod bad_input;
mod canonical;
mod config;
mod layouts;
mod saved;
mod sources;

use qconv_format::{TensorSource, TensorSpec};

fn spec(source: &dyn TensorSource, name: &str) -> TensorSpec {
    source.architecture().tensors().into_iter().find(|spec| spec.name == name).unwrap_or_else(|| panic!("no {name}"))
}

fn values(source: &dyn TensorSource, name: &str) -> Vec<f32> {
    source.read_f32(&spec(source, name)).unwrap()
}

/// Asserts an error that holds every one of `words` and ends with a hint.
#[track_caller]
fn assert_refused<T>(result: anyhow::Result<T>, words: &[&str]) {
    let Err(error) = result else { panic!("accepted, instead of refused for {words:?}") };
    let message = format!("{error:#}");
    assert!(words.iter().all(|word| message.contains(word)), "expected {words:?} in: {message}");
    assert!(message.lines().last().unwrap().starts_with("hint: "), "no hint in: {message}");
}

/// Asserts that random row ranges of every tensor are the matching part of the whole.
fn assert_ranges_agree(source: &dyn TensorSource) {
    let mut random = fastrand::Rng::with_seed(7);
    for spec in source.architecture().tensors() {
        let whole = source.read(&spec).unwrap();
        let dtype = source.dtype(&spec);
        assert_eq!(whole.len(), spec.bytes(dtype), "{}", spec.name);
        let row = dtype.row_bytes(spec.columns());
        for _ in 0..4 {
            let start = random.usize(..=spec.rows());
            let end = random.usize(start..=spec.rows());
            let part = source.read_rows(&spec, start..end).unwrap();
            assert!(*part == whole[start * row..end * row], "{} rows {start}..{end}", spec.name);
        }
        assert!(source.read_rows(&spec, 0..spec.rows() + 1).is_err());
    }
}
