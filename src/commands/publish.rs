//! `qconv publish` and `keygen`.

use std::path::{Path, PathBuf};

use qconv_error::{Error, Kind, Result, bail, ensure, invalid};
use qconv_format::{
    Artifact, Changes, Layout, PrivateKey, Provenance, ReleaseFile, SIGNATURE_FILE, canonical_or_absolute,
    ladder_labels, size,
};
use qconv_hub::{HubConfig, Progress, PublishOptions, Published, Publisher, RepoId, Stage};
use qconv_runtime::fetch::Download;
use qconv_runtime::location::{expand_home, is_only_a_path};
use qconv_runtime::release::{self, Release};
use qconv_runtime::store::{self, Scratch};
use qconv_runtime::{Location, artifact, destination};
use serde_json::json;

use super::{Common, summary};
use crate::arguments::{Keygen, Publish, whole_repository};
use crate::output::{Table, note, print, warn};
use crate::{own_program, progress, settings};

/// The hub takes no file above 50 GB through git LFS.
const MAX_GGUF_BYTES: u64 = 49_000_000_000;

enum Target {
    Folder(PathBuf),
    Repository(RepoId),
}

impl Target {
    /// Nothing goes to a hub if it could have meant a folder.
    fn parse(text: &str, config: &HubConfig) -> Result<Self> {
        let path = expand_home(text);
        if path.exists() || is_only_a_path(text) {
            return Ok(Self::Folder(path));
        }
        let has_parent = text.split('/').next().is_some_and(|first| Path::new(first).is_dir());
        match config.parse_repo(text) {
            Ok(_) if has_parent => bail!(invalid!(
                "`{text}` could be a new folder or a hub repository",
                hint = "write `./{text}` for the folder, or `hf.co/{text}` for the repository"
            )),
            Ok(repo) => Ok(Self::Repository(whole_repository(repo)?)),
            Err(_) if has_parent => Ok(Self::Folder(path)),
            Err(error) => {
                let error = Error::from(error).with_kind(Kind::Invalid);
                let hint = format!("{}, or start a folder's path with `./`", error.hint.as_deref().unwrap_or_default());
                bail!(error.with_hint(hint))
            }
        }
    }
}

/// Verifies the one artifact, or else each of a ladder's `sizes`.
fn open_artifacts(
    common: &Common,
    location: &mut Location,
    sizes: Vec<(String, PathBuf)>,
) -> Result<Vec<(Option<String>, Artifact)>> {
    let mut folders = Vec::from_iter(sizes.into_iter().map(|(label, folder)| (Some(label), folder)));
    if folders.is_empty() {
        folders.push((None, artifact::folder(location, Download::Everything(None), common)?));
    }
    let open = |(label, folder): (_, PathBuf)| {
        let artifact = artifact::open(&folder, || artifact::verify(location, &folder, None, common))?;
        summary::warn_of_damage(artifact.manifest().quality.as_ref());
        Ok((label, artifact))
    };
    folders.into_iter().map(open).collect()
}

/// Refuses a folder in which a release would replace what it is made from.
fn check_folder(release: &Release, output: &Path, location: &Location, arguments: &Publish) -> Result<()> {
    let paths = release.artifacts.iter().flat_map(|(_, it)| artifact::paths(it.folder(), it.manifest()));
    let mut inputs = Vec::from_iter(paths.chain(arguments.sign.clone()).chain(arguments.card_text.clone()));
    if let Location::Folder(folder) = location {
        inputs.push(folder.clone());
    }
    destination::check(output, &inputs, Some(arguments.force))?;
    let Layout::Ladder(labels) = release.layout else { return Ok(()) };
    // A size may go into a signed ladder, which this command signs anew or is refused for.
    let earlier = ladder_labels(output)?;
    labels.iter().chain(&earlier).try_for_each(|label| destination::check(&output.join(label), &inputs, Some(true)))
}

fn commit_summary(release: &Release) -> String {
    let name = |(label, artifact): &(Option<String>, Artifact)| {
        label.clone().unwrap_or_else(|| format!("{:.2} bits per weight", artifact.manifest().bits_per_weight()))
    };
    format!("Publish {} with qconv", Vec::from_iter(release.artifacts.iter().map(name)).join(", "))
}

pub(super) fn publish(common: &Common, arguments: Publish) -> Result<()> {
    let config = HubConfig::from_env()?;
    let bars = progress::Downloads::default();
    let target = Target::parse(&arguments.to, &config)?;
    let key = arguments.sign.as_deref().map(PrivateKey::read).transpose()?;
    let mut location = settings::model(arguments.model.as_deref())?;
    let origin = arguments.origin.read()?;
    let card_text = arguments.card_text.as_deref().map(release::read_card_text).transpose()?;
    let sizes = if let Location::Folder(folder) = &location { release::sizes_to_publish(folder)? } else { Vec::new() };
    let layout = match &sizes[..] {
        _ if arguments.gguf_only => Layout::Gguf,
        [] => Layout::Artifact,
        sizes => Layout::Ladder(sizes.iter().map(|(label, _)| label.clone()).collect()),
    };
    let repo = if let Target::Repository(repo) = &target { Some(repo) } else { None };
    if let Target::Folder(folder) = &target {
        let shown = folder.display();
        let misplaced =
            invalid!("--private is for a repository, and `{shown}` is a folder", hint = "write `owner/name`");
        ensure!(!arguments.private, misplaced);
        layout.check(folder)?;
    }
    let options = PublishOptions { private: arguments.private, force: arguments.force };
    let connect = |repo| {
        let publisher = Publisher::new(&config, repo, options, &bars)?;
        publisher.check_access().map(|()| publisher)
    };
    let publisher = match repo.map(connect).transpose() {
        Err(error) if arguments.dry_run => {
            warn(Error::from(error).context("this would fail, and the hub was not asked what it has"));
            None
        }
        publisher => publisher?,
    };

    let artifacts = open_artifacts(common, &mut location, sizes)?;
    let first = &artifacts[0].1;
    let Provenance { repository, commit, .. } = &first.manifest().provenance;
    let scratch = Scratch::open(&arguments.to)?;
    let release = Release {
        layout: &layout,
        artifacts: &artifacts,
        repo,
        origin: origin.complete(first, (repository.as_deref(), commit.as_deref()), common)?,
        adds_gguf: arguments.gguf,
        max_gguf_bytes: arguments.split_size.unwrap_or(MAX_GGUF_BYTES),
        card_text: card_text.as_deref(),
        key: key.as_ref(),
        scratch: &scratch.folder,
    };
    if let Target::Folder(output) = &target {
        check_folder(&release, output, &location, &arguments)?;
    }
    if arguments.gguf || arguments.gguf_only {
        own_program::isolate_templates();
    }
    let files = release.assemble(common)?;
    let (changes, commit) = match (&target, publisher) {
        (Target::Folder(folder), _) if arguments.dry_run => (layout.changes(&files, folder, arguments.force)?, None),
        (Target::Folder(folder), _) => {
            store::record_output(folder);
            let show = |file: &ReleaseFile, done| match done < file.bytes {
                true => bars.sent(&file.name, done, file.bytes),
                false => bars.update(&file.name, Stage::Done, done, file.bytes),
            };
            (layout.publish(&files, folder, arguments.force, &show)?, None)
        }
        (_, None) => {
            (Changes { missing: files.iter().map(|file| file.name.clone()).collect(), ..Changes::default() }, None)
        }
        (_, Some(publisher)) if arguments.dry_run => (publisher.changes(&files)?, None),
        (_, Some(publisher)) => {
            let Published { commit, changes } = publisher.publish(&files, &commit_summary(&release))?;
            (changes, Some(commit))
        }
    };
    if !arguments.dry_run {
        settings::remember_model(&location);
    }
    if changes.removed.iter().any(|name| name == SIGNATURE_FILE) {
        warn("the earlier release was signed and this one is not; --sign signs it");
    }
    if arguments.force && key.is_some() && !changes.foreign.is_empty() {
        warn(format_args!("a copy with these other files there fails its signature: {}", changes.foreign.join(", ")));
    }
    let reference = match (&target, &commit) {
        (Target::Repository(repo), Some(commit)) => format!("{}@{commit}", repo.full_name()),
        (Target::Repository(repo), None) => repo.to_string(),
        (Target::Folder(folder), _) => canonical_or_absolute(folder)?.display().to_string(),
    };
    let describe = |file: &ReleaseFile| {
        let changed = changes.missing.contains(&file.name);
        json!({"name": file.name, "bytes": file.bytes, "sha256": file.sha256, "changed": changed})
    };
    let fields = json!({
        "reference": reference,
        "repository": repo.map(RepoId::full_name),
        "commit": commit,
        "files": files.iter().map(describe).collect::<Vec<_>>(),
        "removed": changes.removed,
        "signed_by": key.map(|key| key.public_key().fingerprint()),
        "already_there": changes.is_empty(),
        "dry_run": arguments.dry_run,
    });
    if arguments.dry_run || common.json {
        return common.print(fields, format!("{}nothing was sent to {reference}\n", listing(&files, &changes)));
    }
    note(match changes.is_empty() {
        true => "every file was already there".to_owned(),
        false => format!("published {} of {} files, and read them back", changes.missing.len(), files.len()),
    });
    print(reference + "\n")
}

fn listing(files: &[ReleaseFile], changes: &Changes) -> String {
    let line = |file: &ReleaseFile| {
        let action = if changes.missing.contains(&file.name) { "send" } else { "keep" };
        format!("{action:6}  {:>10}  {}\n", size(file.bytes), file.name)
    };
    files.iter().map(line).chain(changes.removed.iter().map(|name| format!("remove  {:10}  {name}\n", ""))).collect()
}

pub(super) fn keygen(common: &Common, arguments: Keygen) -> Result<()> {
    let folder = arguments.output.map_or_else(|| store::home().map(|home| home.join("keys")), Ok)?;
    let private = folder.join("private.pem");
    let public = folder.join("public.pem");
    let (key, already_there) = release::make_keys(&private, &public)?;
    if already_there {
        note(format_args!("{} is already there, and stays", private.display()));
    }
    let private = private.to_string_lossy();
    let public = public.to_string_lossy();
    let fingerprint = key.fingerprint();
    common.print(
        json!({"private_key": private, "public_key": public, "fingerprint": fingerprint, "already_there": already_there}),
        Table::default().add("private key", &private).add("public key", &public).add("fingerprint", &fingerprint),
    )
}
