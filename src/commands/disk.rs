//! `qconv pull`, `list` and `rm`.

use std::path::{Path, PathBuf};

use qconv_error::{Result, bail, ensure, invalid};
use qconv_format::{canonical_or_absolute, size};
use qconv_runtime::fetch::{self, Download};
use qconv_runtime::location::{Location, parse_repository};
use qconv_runtime::spelling::did_you_mean;
use qconv_runtime::store::{self, Item, ItemKind};
use serde_json::json;

use super::Common;
use crate::arguments::{Pull, Rm};
use crate::output::{Table, note};
use crate::settings::{self, Previous};

const DEFAULT_REPOSITORY: &str = "Qwen/Qwen3.5-0.8B";

pub(super) fn pull(common: &Common, arguments: Pull) -> Result<()> {
    let key = arguments.trust.read()?;
    let name = arguments.repo.map_or_else(default_repository, |text| Ok(parse_repository(&text)?))?;
    let snapshot = fetch::pull(&name, None, Download::Everything(key.as_ref()), common)?;
    if snapshot.is_artifact() {
        qconv_runtime::artifact::check(&snapshot.folder, key.as_ref(), Some(&snapshot), common)?;
    }
    let commit = &snapshot.commit;
    settings::remember_source(&Location::Repository { name, commit: Some(commit.clone()) });

    let repository = snapshot.repo.full_name();
    let bytes = snapshot.files.iter().map(|file| file.size).sum();
    let path = snapshot.gguf.as_ref().map_or(&snapshot.folder, |files| &files.parts[0]).to_string_lossy();
    let files: Vec<_> = snapshot.files.iter().map(|file| &file.name).collect();
    let fields = json!({"repository": repository, "commit": commit, "path": path, "files": files, "bytes": bytes});
    let files = format!("{} checked, {}", files.len(), size(bytes));
    let mut table = Table::default();
    common
        .print(fields, table.add("repository", repository).add("commit", commit).add("files", files).add("path", path))
}

fn default_repository() -> Result<String> {
    match settings::default_source()? {
        Some(Location::Repository { name, .. }) => Ok(name),
        Some(local) => {
            bail!(invalid!("`{local}` is on this machine, so there is nothing to pull", hint = "name a repository"))
        }
        None => {
            note(format_args!("no repository was named; taking {DEFAULT_REPOSITORY}"));
            Ok(DEFAULT_REPOSITORY.into())
        }
    }
}

pub(super) fn list(common: &Common) -> Result<()> {
    let items = store::items()?;
    let bytes = store::total_bytes(&items);
    common.print(json!({"items": items, "bytes": bytes}), format!("{}{} in all\n", table(&items), size(bytes)))
}

pub(super) fn rm(common: &Common, arguments: Rm) -> Result<()> {
    let mut items = store::items()?;
    let is_asked = |item: &Item| arguments.names.iter().any(|name| is_named(item, name));
    let sizes = Vec::from_iter(items.iter().flat_map(Item::size_items));
    items.extend(sizes);
    // Every name is checked before anything goes.
    if let Some(name) = arguments.names.iter().find(|name| !items.iter().any(|item| is_named(item, name))) {
        if let Some((repository, _)) =
            name.split_once(':').filter(|(start, _)| items.iter().any(|item| item.name == *start))
        {
            let sizes = items.iter().filter(|item| item.name == repository).flat_map(|item| &item.sizes);
            let sizes = Vec::from_iter(sizes.map(|size| size.name.as_str())).join(", ");
            let hint = format!("`qconv rm` takes {sizes}, or {repository} for all of it");
            ensure!(sizes.is_empty(), invalid!("the cache has no size `{name}`", hint = hint));
            let hint = format!("`qconv rm {repository}` removes all of its quants");
            bail!(invalid!("a download is removed only as a whole", hint = hint));
        }
        let guess = did_you_mean(name, items.iter().map(|item| item.name.as_str()));
        bail!(invalid!("qconv keeps nothing named `{name}`", hint = "{guess}`qconv list` shows the names"));
    }
    items.retain(|item| is_asked(item) || arguments.names.is_empty() && !item.in_use);
    // A whole download takes its sizes along.
    let taken = Vec::from_iter(items.iter().flat_map(|item| &item.sizes).map(|size| size.name.clone()));
    items.retain(|item| !taken.contains(&item.name));
    items.retain(|item| item.kind == ItemKind::Unfinished || !arguments.unfinished);
    if let Some(item) = items.iter().find(|item| item.in_use) {
        bail!("`{}` is in use", item.name, hint = "wait for that job to finish, or stop it");
    }
    // Unfinished work goes first, since clearing it can put back a model that was being replaced.
    for index in (0..items.len()).rev() {
        if arguments.dry_run {
            items[index].bytes = items[index].bytes_to_free(&items[index + 1..]);
            continue;
        }
        let item = &mut items[index];
        item.bytes = item.remove()?;
        if item.kind != ItemKind::Unfinished {
            forget(item);
        }
        if item.kind == ItemKind::Model && item.path.exists() {
            note(format_args!("{} stays, with the files in it that qconv did not write", item.path.display()));
        }
    }
    let bytes = items.iter().map(|item| item.bytes).sum();
    let verb = if arguments.dry_run { "would be freed" } else { "freed" };
    let fields = json!({"items": items, "bytes": bytes, "dry_run": arguments.dry_run});
    common.print(fields, format!("{}{} {verb}\n", table(&items), size(bytes)))
}

fn is_named(item: &Item, name: &str) -> bool {
    let path = canonical_or_absolute(Path::new(name));
    let is_its_ladder = |ladder: &PathBuf| {
        item.name.rsplit_once('/').is_some_and(|(start, _)| start == name)
            || path.as_ref().is_ok_and(|path| path == ladder)
    };
    item.name == name
        || item.ladder.as_ref().is_some_and(is_its_ladder)
        || path.is_ok_and(|path| path == item.output || path == item.path)
}

/// The next command must not take a removed model for its default, or it would fail or download it again.
fn forget(item: &Item) {
    let is_other = |location: &Location| match location {
        Location::Folder(path) if item.ladder.as_ref() == Some(path) => path.exists(),
        Location::Folder(path) | Location::File(path) => !path.starts_with(&item.path),
        Location::Repository { name, .. } => {
            name.split(['@', ':']).next() != Some(&item.name)
                && !location.without_revision().eq_ignore_ascii_case(&item.name)
        }
    };
    let Previous { source, adapter, model } = Previous::read();
    let source = source.filter(|source| is_other(source) && adapter.as_ref().is_none_or(is_other));
    Previous { adapter: adapter.filter(|_| source.is_some()), source, model: model.filter(is_other) }.save();
}

fn table(items: &[Item]) -> String {
    let line = |item: &Item| {
        let kind = json!(item.kind);
        let in_use = if item.in_use { " (in use)" } else { "" };
        let sizes = item.sizes.iter().map(|part| format!("{:10}  {:>10}  {}\n", "  size", size(part.bytes), part.name));
        format!("{:10}  {:>10}  {}{in_use}\n", kind.as_str().unwrap_or_default(), size(item.bytes), item.name)
            + &String::from_iter(sizes)
    };
    items.iter().map(line).collect()
}
