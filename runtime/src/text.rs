//! From the names of texts to texts that the quantizer can read.

use std::path::{Path, PathBuf};

use qconv_error::Result;
use qconv_hub::{DATASET_PREFIX, DatasetReader, HubConfig, pull_dataset};
use qconv_quantize::{Generated, TextAmount, TextSource};

use crate::observer::Observer;

/// Reads a value of `--calibration` or `--text`. A file that exists wins over any other meaning.
pub fn parse_text(name: PathBuf) -> TextSource {
    let is_dataset = |name: &str| [DATASET_PREFIX, "https://", "http://"].iter().any(|start| name.starts_with(start));
    match name.to_str().filter(|name| !Path::new(name).is_file()) {
        Some(TextSource::BUILT_IN) => TextSource::BuiltIn,
        Some(TextSource::GENERATED) => TextSource::Generated(Generated::default()),
        Some(name) if is_dataset(name) => TextSource::Dataset { name: name.into(), files: Vec::new() },
        _ => TextSource::File(name),
    }
}

/// The text of `eval --text`, with what has to be fetched for so many chunks.
pub fn evaluation_text(name: PathBuf, chunks: Option<usize>, observer: &dyn Observer) -> Result<TextSource> {
    let mut text = parse_text(name);
    fetch_text(&mut text, &["test", "validation", "train"], TextAmount::to_evaluate(chunks), observer).map(|()| text)
}

/// Brings the first files of a dataset into the cache, until they hold `amount`. Other texts need nothing.
pub(crate) fn fetch_text(
    text: &mut TextSource,
    splits: &[&str],
    amount: TextAmount,
    observer: &dyn Observer,
) -> Result<()> {
    let TextSource::Dataset { name, files } = text else { return Ok(()) };
    let config = HubConfig::from_env()?;
    let reader = DatasetReader { splits, is_enough: &|paths| amount.is_in(paths) };
    let snapshot = pull_dataset(&config, &config.parse_dataset(name)?, reader, &*observer.download_progress())?;
    let part = snapshot.repo.quant().unwrap_or_default();
    *name = format!("{DATASET_PREFIX}{}@{}:{part}", snapshot.repo.full_name(), snapshot.commit);
    *files = snapshot.files.iter().map(|file| snapshot.folder.join(&file.name)).collect();
    observer.note(&format_args!("taking text from {name}"));
    Ok(())
}
