//! One GGUF model of a repository, from the hub or from the cache.

use std::collections::BTreeMap;
use std::fs;
use std::io::Read;
use std::path::Path;

use qconv_error::{Result, bail, error};
use qconv_format::{FileStart, GgufFiles, GgufListing, MANIFEST_FILE, SIGNATURE_FILE};

use super::job::Weights;
use super::offline::Cached;
use super::online::Online;
use super::quants::QuantNeeded;
use crate::file::is_contained;
use crate::range::Range;
use crate::retry::Failure;
use crate::{HubFile, RepoId, Snapshot};

/// A header does not say how long it is, so ever more is asked for. Qwen3.5's has 11 MB, nearly all of it tokenizer.
const HEADER_LENGTHS: [u64; 5] = [1 << 18, 1 << 20, 1 << 22, 1 << 24, 1 << 28];

/// What a pull needs to know of GGUF's contents.
#[derive(Clone, Copy)]
pub struct GgufReader<'a> {
    /// Whether these first bytes of a file end inside its header.
    pub is_cut: fn(&[u8]) -> bool,
    /// Gets a snapshot with only the headers, before any weights are fetched. Its error ends the pull.
    pub check: &'a dyn Fn(&Snapshot) -> Result<()>,
}

/// The files that the repository's name picks. `None` if it has neither a GGUF model nor a size.
fn choose<'a>(
    repo: &RepoId,
    names: impl Iterator<Item = &'a str>,
    size: impl Fn(&str) -> Option<u64>,
    allows_inexact: impl Fn(&str) -> bool,
) -> Result<Option<GgufFiles<String>>> {
    let names = Vec::from_iter(names.filter(|name| is_contained(name)));
    let listing = GgufListing::new(names.iter().copied());
    let find =
        |quant| listing.find(quant).filter(|_| listing.has_exactly(quant) || allows_inexact(&inexact_mark(quant)));
    match repo.quant().and_then(find) {
        Some(first) => Ok(Some(listing.files_of(first, true))),
        None => QuantNeeded::new(repo, &names, size).map_or(Ok(None), |needed| Err(needed.into())),
    }
}

/// The cache holds only some files. There, `Q4_K_M` means `UD-Q4_K_M` only once the hub has shown that it has no closer
/// match, which is noted as the absence of a file of this name.
fn inexact_mark(quant: &str) -> String {
    format!("{}.quant", quant.to_ascii_uppercase())
}

impl Online<'_> {
    pub(super) fn choose_gguf(&self) -> Result<Option<GgufFiles<String>>> {
        let allow = |mark: &str| {
            self.job.cache.mark_absent(&self.listing.pin.commit, mark);
            true
        };
        choose(self.job.repo, self.listing.names(), |name| self.listing.size(name), allow)
    }

    pub(super) fn gguf(self, reader: GgufReader) -> Result<Snapshot> {
        let repo = self.job.repo;
        let Some(names) = self.choose_gguf()? else {
            bail!(
                "`{}` has no GGUF model and no sizes",
                repo.with_quant(None),
                hint = "leave out the `:` and what follows it"
            );
        };
        let listed = |name: &String| {
            let hint = "the upload may be unfinished; try again later, or try another revision";
            self.listing.file(name)?.ok_or_else(|| error!("`{repo}` lacks its part `{name}`", hint = hint).into())
        };
        let parts = names.parts.iter().map(listed).collect::<Result<Vec<_>>>()?;
        let companions = names.companions().map(listed).collect::<Result<Vec<_>>>()?;
        let all = || parts.iter().chain(&companions);

        let missing_bytes = self.missing_bytes(all());
        let is_outline = matches!(self.job.weights, Weights::Unfetched);
        let mut outline = Snapshot { missing_bytes, ..self.job.snapshot(&self.listing.pin.commit, Vec::new()) };
        outline.gguf = Some(names.map(|name| outline.folder.join(name)));
        let (in_lfs, in_git): (Vec<_>, Vec<_>) = all().cloned().partition(|file| file.hash.is_sha256());
        if !is_outline {
            // Also without a key, for a later command that has one and no hub.
            self.fetch_json(SIGNATURE_FILE)?;
            self.job.check_signed(&outline.folder, &in_lfs)?;
        }
        if is_outline || missing_bytes > 0 {
            let is_absent = |file: &&HubFile| {
                outline.folder.join(&file.name).metadata().ok().is_none_or(|found| found.len() != file.size)
            };
            let start = |file: &HubFile| Ok((outline.folder.join(&file.name), self.start_of(file, reader.is_cut)?));
            outline.unfetched = all().filter(is_absent).map(start).collect::<Result<_>>()?;
            (reader.check)(&outline)?;
        }
        if is_outline {
            return Ok(outline);
        }
        let snapshot = self.finish(Vec::new(), companions, parts)?;
        self.job.check_signed(&snapshot.folder, &in_git)?;
        Ok(Snapshot { gguf: outline.gguf, ..snapshot })
    }

    /// No hash covers these bytes, so they serve only to plan and to refuse.
    fn start_of(&self, file: &HubFile, is_cut: fn(&[u8]) -> bool) -> Result<FileStart> {
        let subject = format!("`{}` of `{}`", file.name, self.job.repo.with_quant(None));
        let fetch = |length: u64| {
            let response = self.listing.pin.get(self.client, &file.name, &(0..length), &subject)?;
            let Range { start, total } = Range::of(&response);
            let mut bytes = Vec::new();
            response.take(length).read_to_end(&mut bytes).map_err(Failure::broken)?;
            let is_right = start == Some(0) && total.is_none_or(|total| total == file.size);
            let is_whole = is_right && bytes.len() as u64 == length;
            if is_whole { Ok(bytes) } else { Err(Failure::transient("the server did not send the range asked for")) }
        };
        let mut bytes = Vec::new();
        for length in HEADER_LENGTHS.map(|length| length.min(file.size)) {
            if (bytes.len() as u64) < length && is_cut(&bytes) {
                bytes = self.client.backoff().run(&subject, self.job.progress, || fetch(length))?;
            }
        }
        Ok(FileStart { bytes, size: file.size })
    }
}

/// The files in a snapshot and in its folders, with their sizes.
pub(crate) fn files_in(snapshot: &Path) -> BTreeMap<String, u64> {
    let mut files = BTreeMap::new();
    let mut folders = vec![String::new()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(snapshot.join(&folder)).into_iter().flatten().flatten() {
            let name = format!("{folder}{}", entry.file_name().to_string_lossy());
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                folders.push(name + "/");
            } else {
                files.insert(name, entry.path().metadata().map_or(0, |file| file.len()));
            }
        }
    }
    files
}

impl Cached<'_> {
    pub(super) fn choose_gguf(&self) -> Result<Option<GgufFiles<String>>> {
        let files = files_in(&self.folder);
        let is_marked = |mark: &str| self.job.cache.absence_marker(&self.commit, mark).exists();
        // Inspecting a size fetches only its manifest.
        let is_bare_manifest = |name: &str| {
            let has_shards =
                |size| files.keys().any(|other| other.starts_with(size) && other.ends_with(".safetensors"));
            name.strip_suffix(MANIFEST_FILE).is_some_and(|size| !has_shards(size))
        };
        let names = files.keys().map(String::as_str).filter(|name| !is_bare_manifest(name));
        let chosen = choose(self.job.repo, names, |name| files.get(name).copied(), is_marked);
        // The hub may well have the size.
        chosen.map_err(|error| match error.downcast_ref().and_then(QuantNeeded::labels) {
            Some(labels) if self.job.repo.quant().is_some() => {
                self.lacks("the files").context(format!("only {labels} can be used offline")).into()
            }
            _ => error,
        })
    }

    /// A pull fetches the companions first, so a model whose parts are there has them all.
    pub(super) fn gguf_files(&self) -> Result<(GgufFiles<String>, Vec<HubFile>)> {
        let names = self.choose_gguf()?.ok_or_else(|| self.lacks("a GGUF file"))?;
        let files = names.parts.iter().chain(names.companions()).map(|name| self.file(name)).collect::<Result<_>>()?;
        Ok((names, files))
    }

    pub(super) fn gguf(self) -> Result<Snapshot> {
        let (names, mut files) = self.gguf_files()?;
        if let Weights::Unfetched = self.job.weights {
            files.clear();
        }
        self.verify_all(&files)?;
        self.job.check_signed(&self.folder, &files)?;
        Ok(Snapshot { gguf: Some(names.map(|name| self.folder.join(name))), ..self.job.snapshot(&self.commit, files) })
    }
}
