//! What a publish changes at its destination, and which of that it may not do unasked.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;

use qconv_error::{Result, ensure};
use serde_json::Value;

use super::ReleaseFile;
use super::card::{CARD_FILE, matches_own_hash};
use super::shard::is_shard_name;
use crate::checksums::{self, hash_reader};
use crate::files::{CHECKSUMS_FILE, EXPORT_FILE, MANIFEST_FILE, SIGNATURE_FILE, is_export, read_small};
use crate::signing::signer_of;
use crate::{MAX_KEY_BYTES, PublicKey};

/// How a destination differs from the files to publish.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Changes {
    /// Files that it lacks, or has with other contents.
    pub missing: Vec<String>,
    /// Files of an earlier release that this one does not have.
    pub removed: Vec<String>,
    /// Files that qconv did not write, which stay.
    pub foreign: Vec<String>,
}

/// A folder or a branch, before anything is published to it.
pub trait Destination {
    /// `None` for a file that it lacks.
    fn size(&self, name: &str) -> Option<u64>;

    /// One of its small files.
    fn read(&self, name: &str) -> Result<Vec<u8>>;

    /// `None` for what cannot be read as a file.
    fn sha256(&self, name: &str) -> Result<Option<String>>;

    fn has(&self, name: &str) -> bool {
        self.size(name).is_some()
    }
}

/// The folder of a ladder's size with its `/`, or else nothing, and the rest of the name.
fn split_folder(name: &str) -> (&str, &str) {
    name.split_at(name.rfind('/').map_or(0, |slash| slash + 1))
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        self.missing.is_empty() && self.removed.is_empty()
    }

    /// Refuses to replace another artifact or someone's edits, and to drop, change or break a signature. It names
    /// them all, since forcing one forces every one.
    pub fn refuse_losses(&self, files: &[ReleaseFile], destination: &dyn Destination, shown: &str) -> Result<()> {
        let mut losses = self.lost_artifacts(destination);
        losses.extend(self.lost_exports(files, destination)?);
        for name in self.edited_files(files, destination)? {
            losses.push(format!("its `{name}` is not as qconv published it, and would be replaced"));
        }
        losses.extend(self.signature_losses(files, destination)?);
        ensure!(
            losses.is_empty(),
            "nothing was published to `{shown}`:\n  {}",
            losses.join("\n  "),
            hint = "publish elsewhere, or add --force to do it all the same"
        );
        Ok(())
    }

    /// The files that the destination has now, and would not have afterwards.
    fn overwritten<'a>(&'a self, destination: &dyn Destination) -> Vec<&'a String> {
        self.missing.iter().chain(&self.removed).filter(|name| destination.has(name)).collect()
    }

    fn lost_artifacts(&self, destination: &dyn Destination) -> Vec<String> {
        let loss = |name: &String| {
            let (folder, MANIFEST_FILE) = split_folder(name) else { return None };
            Some(match (folder.strip_suffix('/'), self.removed.contains(name)) {
                (None, false) => "it holds a different artifact".to_owned(),
                (None, true) => "it holds a single artifact, which would be removed".to_owned(),
                (Some(label), false) => format!("its size `{label}` is a different artifact"),
                (Some(label), true) => format!("its size `{label}` would be removed"),
            })
        };
        self.overwritten(destination).into_iter().filter_map(loss).collect()
    }

    /// A release of GGUF files alone says which artifact each of its `sizes` was exported from.
    fn lost_exports(&self, files: &[ReleaseFile], destination: &dyn Destination) -> Result<Vec<String>> {
        if !self.overwritten(destination).iter().any(|name| *name == EXPORT_FILE) {
            return Ok(Vec::new());
        }
        let parse = |bytes: Vec<u8>| serde_json::from_slice::<Value>(&bytes).unwrap_or_default();
        let ours = files.iter().find(|file| file.name == EXPORT_FILE).map(|file| read_small(&file.path));
        let ours = parse(ours.transpose()?.unwrap_or_default());
        let theirs = parse(destination.read(EXPORT_FILE)?);
        let Some(sizes) = theirs["sizes"].as_object() else { return Ok(vec!["it holds a different export".into()]) };
        let loss = |(label, size): (&String, &Value)| {
            let fate = match &ours["sizes"][label]["manifest_sha256"] {
                Value::Null => "would be removed",
                hash if *hash != size["manifest_sha256"] => "is of a different artifact",
                _ => return None,
            };
            Some(format!("its GGUF model `{}` {fate}", label.escape_debug()))
        };
        Ok(sizes.iter().filter_map(loss).collect())
    }

    /// Nobody edits a shard, so one that differs is damaged, and is repaired. People do edit a GGUF file's metadata.
    pub(super) fn edited_files(&self, files: &[ReleaseFile], destination: &dyn Destination) -> Result<Vec<&String>> {
        let overwritten = self.overwritten(destination);
        let mut lists = BTreeMap::new();
        for folder in BTreeSet::from_iter(overwritten.iter().map(|name| split_folder(name).0)) {
            let name = format!("{folder}{CHECKSUMS_FILE}");
            let list = destination.has(&name).then(|| destination.read(&name)).transpose()?;
            lists.insert(folder, checksums::parse(&list.unwrap_or_default()).unwrap_or_default());
        }
        // Nothing is lost of a file that the new one begins with, such as a copy that was cut short.
        let is_start_of_ours = |name: &str, found: &str| -> Result<bool> {
            let ours = files.iter().find(|file| file.name == name);
            let Some((ours, size)) = ours.zip(destination.size(name)) else { return Ok(false) };
            Ok(hash_reader(File::open(&ours.path)?.take(size), |_| {})? == found)
        };
        let mut edited = Vec::new();
        for name in overwritten {
            let (folder, own_name) = split_folder(name);
            let is_ours = match lists[folder].get(own_name) {
                _ if [MANIFEST_FILE, CHECKSUMS_FILE, SIGNATURE_FILE].contains(&own_name) => true,
                _ if is_shard_name(own_name) => true,
                Some(hash) => match destination.sha256(name)? {
                    Some(found) if found == *hash && name == CARD_FILE => {
                        matches_own_hash(&destination.read(name)?) == Some(true) || is_start_of_ours(name, &found)?
                    }
                    Some(found) => found == *hash || is_export(name) && is_start_of_ours(name, &found)?,
                    None => false,
                },
                None => false,
            };
            edited.extend((!is_ours).then_some(name));
        }
        Ok(edited)
    }

    fn signature_losses(&self, files: &[ReleaseFile], destination: &dyn Destination) -> Result<Vec<String>> {
        // One key signs a ladder and each of its sizes, so each loss is named once.
        let signatures = self.overwritten(destination).into_iter();
        let signatures = Vec::from_iter(signatures.filter(|name| split_folder(name).1 == SIGNATURE_FILE));
        let Some(signature) = files.iter().find(|file| file.name == SIGNATURE_FILE) else {
            let loss = signatures.first().map(|_| "it is signed, and without --sign it would not be".into());
            return Ok(Vec::from_iter(loss));
        };
        let signer = signer_of(&read_small(&signature.path)?);
        let mut losses = BTreeSet::new();
        for name in signatures {
            losses.extend(match signer_of(&destination.read(name)?) {
                None => Some("its signature is damaged or rests on a certificate, and would be replaced".to_owned()),
                theirs if theirs == signer => None,
                _ => Some("its signature is not by this key, so its users' --key would fail".to_owned()),
            });
        }
        let mut losses = Vec::from_iter(losses);
        // Verification lets the key itself pass.
        let saved_key = |name: &str| {
            destination.size(name).filter(|&size| size < MAX_KEY_BYTES)?;
            Some(PublicKey::saved_as(name, &destination.read(name).ok()?)?.fingerprint())
        };
        let others = self.foreign.iter().filter(|name| saved_key(name) != signer);
        let others: Vec<_> = others.map(|name| format!("`{}`", name.escape_debug())).collect();
        if !others.is_empty() {
            losses.push(format!("its other files would make a copy fail the signature: {}", others.join(", ")));
        }
        Ok(losses)
    }
}
