//! The order of a publish: check the token, upload the large files, make one commit, read it all back.

mod api;
mod lfs;
mod xet;

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use qconv_error::{Error, Result, bail, ensure, error};
use qconv_format::{
    CHECKSUMS_FILE, Changes, Destination, EXPORT_FILE, MANIFEST_FILE, ReleaseFile, SIGNATURE_FILE, hash_bytes,
    labels_among, listed_names,
};
use reqwest::StatusCode;

use self::xet::Xet;
use crate::credentials::Access;
use crate::file::is_commit;
use crate::http::{BROKEN_HUB_HINT, Client};
use crate::listing::Listing;
use crate::parallel::for_each;
use crate::range::Range;
use crate::retry::Failure;
use crate::select::CONFIG;
use crate::{HubConfig, Progress, RepoId, Stage};

/// How much of the end of each large file is fetched again and compared.
const TAIL_BYTES: u64 = 1 << 16;
const MAX_SMALL_FILE_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, Default)]
pub struct PublishOptions {
    /// Create the repository as private, and refuse one that is public.
    pub private: bool,
    /// Publish over a model that is not an artifact, or at [a loss](Changes::refuse_losses).
    pub force: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Published {
    /// The commit that holds the files, which is not new if nothing changed.
    pub commit: String,
    pub changes: Changes,
}

/// Publishes to one branch of one repository. Its calls block.
pub struct Publisher<'a> {
    client: Client<'a>,
    options: PublishOptions,
}

/// The commit that a publish builds on.
struct ParentCommit<'a> {
    publisher: &'a Publisher<'a>,
    listing: Listing,
    /// The branch that is at it: the one to publish to, or else the default one, from which that will start.
    branch: &'a str,
}

impl ParentCommit<'_> {
    fn is_for_new_branch(&self) -> bool {
        self.branch != self.publisher.client.repo.revision()
    }

    /// Then all that is replaced stays there. A publish that fails after it made its branch leaves this too.
    fn is_also_on_default_branch(&self) -> Result<bool> {
        if self.branch == RepoId::DEFAULT_REVISION {
            return Ok(self.is_for_new_branch());
        }
        let default = self.publisher.client.listing(RepoId::DEFAULT_REVISION)?;
        Ok(default.is_some_and(|default| default.pin.commit == self.listing.pin.commit))
    }
}

impl Destination for ParentCommit<'_> {
    fn size(&self, name: &str) -> Option<u64> {
        self.listing.size(name)
    }

    fn sha256(&self, name: &str) -> Result<Option<String>> {
        Ok(Some(match self.listing.file(name)?.map(|file| file.hash) {
            Some(hash) if hash.is_sha256() => hash.0,
            _ => hash_bytes(&self.read(name)?),
        }))
    }

    fn read(&self, name: &str) -> Result<Vec<u8>> {
        self.publisher.fetch_checked(&self.listing, name)
    }
}

impl<'a> Publisher<'a> {
    pub fn new(
        config: &'a HubConfig,
        repo: &'a RepoId,
        options: PublishOptions,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        ensure!(
            !config.offline,
            "HF_HUB_OFFLINE is set",
            hint = "unset it to publish to a hub, or publish to a folder"
        );
        ensure!(
            !is_commit(repo.revision()) && !repo.revision().starts_with("refs/"),
            "`{repo}` does not name a branch",
            hint = "publish to `owner/name` or `owner/name@branch`"
        );
        Ok(Self { client: Client::new(config, repo, Access::Write, progress)?, options })
    }

    /// Finds out, without changing anything, whether the token may write. Call it before long preparations.
    pub fn check_access(&self) -> Result<()> {
        self.client.check_access()
    }

    /// What [`publish`](Self::publish) would change. It only reads.
    pub fn changes(&self, files: &[ReleaseFile]) -> Result<Changes> {
        match self.parent()? {
            Some(parent) => self.allowed_changes(files, &parent),
            None => Ok(Changes { missing: files.iter().map(|file| file.name.clone()).collect(), ..Changes::default() }),
        }
    }

    /// The branch moves only once every file has arrived. The hub keeps the files that a killed run finished.
    pub fn publish(&self, files: &[ReleaseFile], summary: &str) -> Result<Published> {
        let client = &self.client;
        let parent = match self.parent()? {
            Some(parent) => parent,
            None => {
                let listing = client.create_repo(self.options.private)?;
                ParentCommit { publisher: self, listing, branch: RepoId::DEFAULT_REVISION }
            }
        };
        let changes = self.allowed_changes(files, &parent)?;
        let in_lfs = client.files_for_lfs(files, parent.branch)?;
        // Unchanged files are offered too: only the storage knows whether it still has them.
        // A ladder's sizes share some, such as the tokenizer.
        let mut seen = HashSet::new();
        let distinct = Vec::from_iter(in_lfs.iter().filter(|file| seen.insert(&file.sha256)));
        let xet = Xet::new(client, parent.branch);
        for_each(client.config.parallel_files, &distinct, &|file, cancelled| {
            let is_new = changes.missing.contains(&file.name);
            lfs::Upload { client, file, is_new, branch: parent.branch, xet: xet.as_ref(), cancelled }.run()?;
            client.progress.update(&file.name, Stage::Done, file.bytes, file.bytes);
            Ok(())
        })?;
        // Only now, so that a failed upload leaves no branch that shows the default one's artifact.
        if parent.is_for_new_branch() {
            client.create_branch()?;
        }
        let commit = match changes.is_empty() {
            true => parent.listing.pin.commit,
            false => self.commit(files, &in_lfs, &changes, &parent.listing.pin.commit, summary)?,
        };
        let unusable = format!("commit {commit} of `{}` must not be used", client.repo.full_name());
        self.read_back(files, &commit).map_err(|error| Error::from(error).context(unusable))?;
        Ok(Published { commit, changes })
    }

    /// `None` if there is no such repository.
    fn parent(&self) -> Result<Option<ParentCommit<'_>>> {
        let mut branches = vec![self.client.repo.revision(), RepoId::DEFAULT_REVISION];
        branches.dedup();
        for branch in branches {
            if let Some(listing) = self.client.listing(branch)? {
                return Ok(Some(ParentCommit { publisher: self, listing, branch }));
            }
        }
        Ok(None)
    }

    fn allowed_changes(&self, files: &[ReleaseFile], parent: &ParentCommit) -> Result<Changes> {
        let repo = self.client.repo;
        let listing = &parent.listing;
        ensure!(
            !self.options.private || listing.pin.private != Some(false),
            "`{repo}` is public, and --private was asked for",
            hint = "make it private in its settings, or choose another name"
        );
        let changes = self.compare(files, listing)?;
        if self.options.force {
            return Ok(changes);
        }
        let folders = release_folders(listing);
        let is_in_a_size = |name: &str| folders.iter().any(|folder| !folder.is_empty() && name.starts_with(folder));
        let is_model = |name: &&str| (*name == CONFIG || name.ends_with(".safetensors")) && !is_in_a_size(name);
        if let Some(name) = listing.names().find(is_model).filter(|_| !listing.has(MANIFEST_FILE)) {
            bail!(
                "`{repo}` holds a model that is not an artifact, with `{}`",
                name.escape_debug(),
                hint = "choose another name, or add --force to publish over it"
            );
        }
        if !parent.is_also_on_default_branch()? {
            changes.refuse_losses(files, parent, &repo.to_string())?;
        }
        Ok(changes)
    }

    /// A small file that says what may be replaced or deleted, so it must be this commit's.
    fn fetch_checked(&self, listing: &Listing, name: &str) -> Result<Vec<u8>> {
        let (bytes, _) = self.fetch(listing, name, 0, MAX_SMALL_FILE_BYTES)?;
        ensure!(
            listing.file(name)?.is_some_and(|listed| listed.matches_bytes(&bytes)),
            "the `{name}` of `{}` fails the hub's hash",
            self.client.repo,
            hint = "publish again; if that fails too, check HF_ENDPOINT, or delete that file on the hub"
        );
        Ok(bytes)
    }

    fn compare(&self, files: &[ReleaseFile], listing: &Listing) -> Result<Changes> {
        let mut earlier = vec![SIGNATURE_FILE.to_owned()];
        for folder in release_folders(listing) {
            let list = format!("{folder}{CHECKSUMS_FILE}");
            let listed = listing.has(&list).then(|| self.fetch_checked(listing, &list)).transpose()?;
            let names = listed_names(&listed.unwrap_or_default());
            let names = names.iter().map(String::as_str).chain([CHECKSUMS_FILE, SIGNATURE_FILE]);
            earlier.extend(names.map(|name| format!("{folder}{name}")));
        }
        let others = listing.names().filter(|name| ![".gitattributes", ".gitignore"].contains(name));
        let others = others.filter(|name| files.iter().all(|file| file.name != *name)).map(str::to_owned);
        let (removed, foreign) = others.partition(|name| earlier.contains(name));
        let mut missing = Vec::new();
        for file in files {
            if difference(file, listing)?.is_some() {
                missing.push(file.name.clone());
            }
        }
        Ok(Changes { missing, removed, foreign })
    }

    fn commit(
        &self,
        files: &[ReleaseFile],
        in_lfs: &[&ReleaseFile],
        changes: &Changes,
        parent: &str,
        summary: &str,
    ) -> Result<String> {
        let added = files.iter().filter(|file| changes.missing.contains(&file.name));
        let added: Vec<_> = added.map(|file| (file, in_lfs.contains(&file))).collect();
        self.client.commit(&added, &changes.removed, parent, summary).or_else(|error| {
            // The commit may have been made and only its answer lost, in which case trying again was refused.
            let head = self.client.listing(self.client.repo.revision()).ok().flatten();
            let is_ours = |head: &Listing| self.compare(files, head).is_ok_and(|changes| changes.is_empty());
            head.filter(is_ours).map(|head| head.pin.commit).ok_or(error)
        })
    }

    /// The hub hashes small files itself. For a large one it may only repeat our words, so its end is fetched too.
    fn read_back(&self, files: &[ReleaseFile], commit: &str) -> Result<()> {
        const HINT: &str = "publish again; if that fails too, first delete the file under Settings, Storage";
        let listing = self.client.listing(commit)?.ok_or_else(|| error!("the hub does not have it", hint = HINT))?;
        for_each(self.client.config.parallel_files, files, &|file, _| {
            let ReleaseFile { name, bytes, .. } = file;
            if let Some(difference) = difference(file, &listing)? {
                bail!("{difference}", hint = HINT);
            }
            if listing.file(name)?.is_some_and(|listed| listed.hash.is_sha256()) {
                let start = bytes.saturating_sub(TAIL_BYTES);
                let (tail, length) = self.fetch(&listing, name, start, TAIL_BYTES)?;
                let length = length.unwrap_or(start + tail.len() as u64);
                ensure!(length == *bytes, "the hub stored {length} of the {bytes} bytes of `{name}`", hint = HINT);
                ensure!(tail == read_range(&file.path, start, TAIL_BYTES)?, "the hub altered `{name}`", hint = HINT);
            }
            Ok(())
        })
    }

    /// At most `limit` bytes of a file from `start` on, and its whole length if the hub gives it.
    fn fetch(&self, listing: &Listing, name: &str, start: u64, limit: u64) -> Result<(Vec<u8>, Option<u64>)> {
        let subject = format!("`{name}` of `{}`", self.client.repo);
        let fetch = || {
            let mut response = listing.pin.get(&self.client, name, &(start..u64::MAX), &subject)?;
            let Range { start: sent_from, total: length } = Range::of(&response);
            if response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
                return Ok((Vec::new(), length));
            }
            let skipped = sent_from.and_then(|sent_from| start.checked_sub(sent_from)).ok_or_else(|| {
                error!("the hub does not send the range asked for of {subject}", hint = BROKEN_HUB_HINT)
            })?;
            let mut bytes = Vec::new();
            io::copy(&mut (&mut response).take(skipped), &mut io::sink())
                .and_then(|_| response.take(limit).read_to_end(&mut bytes))
                .map_err(Failure::broken)?;
            Ok((bytes, length))
        };
        Ok(self.client.persist(&subject, fetch)?)
    }
}

/// The folders whose checksum lists say what an earlier release had: the top one, and those of any sizes. Each
/// is the text that its files' names start with.
fn release_folders(listing: &Listing) -> Vec<String> {
    if listing.has(MANIFEST_FILE) || listing.has(EXPORT_FILE) {
        return vec![String::new()];
    }
    let mut folders = Vec::from_iter(labels_among(listing.names()).iter().map(|label| format!("{label}/")));
    folders.extend(folders.first().map(|_| String::new()));
    folders
}

/// How the hub's entry differs from the file.
fn difference(file: &ReleaseFile, listing: &Listing) -> Result<Option<String>> {
    let ReleaseFile { name, path, bytes, sha256 } = file;
    let Some(listed) = listing.file(name)? else { return Ok(Some(format!("the hub lacks `{name}`"))) };
    if listed.size != *bytes {
        return Ok(Some(format!("the hub stored {} of the {bytes} bytes of `{name}`", listed.size)));
    }
    let same = match listed.hash.is_sha256() {
        true => listed.hash.0 == *sha256,
        false => listed.matches(path, &|_| {}).map_err(|error| read_error(path, &error))?,
    };
    Ok((!same).then(|| format!("the hub's `{name}` has another hash")))
}

fn open_range(path: &Path, start: u64, length: u64) -> Result<io::Take<File>> {
    let open = |mut file: File| file.seek(SeekFrom::Start(start)).map(|_| file.take(length));
    File::open(path).and_then(open).map_err(|error| read_error(path, &error))
}

fn read_range(path: &Path, start: u64, length: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open_range(path, start, length)?.read_to_end(&mut bytes).map_err(|error| read_error(path, &error))?;
    Ok(bytes)
}

fn read_error(path: &Path, error: &io::Error) -> anyhow::Error {
    error!("cannot read `{}`: {error}", path.display(), hint = "leave the artifact in place, and publish again").into()
}
