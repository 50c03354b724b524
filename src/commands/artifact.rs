//! `qconv inspect`, `verify` and `export`.

use anyhow::Result;
use qconv_convert::{ExportOptions, export_gguf};
use qconv_format::{Manifest, Outcome, StagedFile};
use serde_json::json;

use super::{Common, summary};
use crate::arguments::{Export, Inspect, Verify};
use crate::output::{note, print, print_json};
use crate::source::{self, Source, artifact_folder};
use crate::{progress, report, settings, units};

pub(super) fn inspect(common: &Common, arguments: Inspect) -> Result<()> {
    let location = settings::model(arguments.model.as_deref())?;
    let manifest = Manifest::read(artifact_folder(&location)?)?;
    settings::remember_model(&location);
    match arguments.html {
        Some(Some(path)) => {
            let page = report::page(&manifest);
            let mut file = StagedFile::create(&path, page.len() as u64, arguments.force)?;
            file.write(page.as_bytes())?;
            file.commit()?;
            print(&format!("{}\n", path.display())).map(drop)
        }
        Some(None) => print(&report::page(&manifest)).map(drop),
        None if common.json => print_json(&manifest),
        None => summary::of_artifact(&location.to_string(), &manifest).print(),
    }
}

pub(super) fn verify(common: &Common, arguments: Verify) -> Result<()> {
    let location = settings::model(arguments.model.as_deref())?;
    let manifest = source::verify(&artifact_folder(&location)?)?;
    settings::remember_model(&location);
    let files: Vec<_> = manifest.shards.iter().chain(&manifest.files).collect();
    let (count, bytes) = (files.len(), files.iter().map(|file| file.bytes).sum());
    if common.json {
        return print_json(&json!({"path": location.to_string(), "files": count, "bytes": bytes}));
    }
    print(&format!("{location} is whole: {count} files, {}\n", units::size(bytes))).map(drop)
}

pub(super) fn export(common: &Common, arguments: Export) -> Result<()> {
    let model = Source::open(settings::model(arguments.model.as_deref())?)?;
    let options = ExportOptions {
        mtp: !arguments.no_mtp,
        vision: true,
        // A folder's name would make the bytes depend on where the model lies.
        name: model.repository(),
        force: arguments.force,
        progress: &progress::bytes("exporting"),
    };
    let files = export_gguf(&*model.tensors(), &arguments.output, options)?;
    model.remember();
    for file in files.iter().filter(|file| file.outcome == Outcome::AlreadyThere) {
        note(format_args!("{} is already there", file.path.display()));
    }
    let paths: Vec<_> = files.iter().map(|file| file.path.to_string_lossy()).collect();
    if common.json { print_json(&json!({"files": paths})) } else { print(&(paths.join("\n") + "\n")).map(drop) }
}
