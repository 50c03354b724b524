//! A folder held against its signature.

use std::path::Path;
use std::{fs, io};

use qconv_error::{Result, bail};

use super::PublicKey;
use super::bundle::{self, NEVER_SIGNED, Signed};
use crate::checksums::hash_bytes;
use crate::files::{CHECKSUMS_FILE, MANIFEST_FILE, SIGNATURE_FILE, read_small};

pub(crate) const DISTRUST_HINT: &str =
    "check that the key is the publisher's; if it is, do not use this copy, and get the model from them again";

impl Signed {
    pub fn read(folder: &Path, key: &PublicKey) -> Result<Self> {
        let path = folder.join(SIGNATURE_FILE);
        let shown = folder.display();
        let bytes = match read_small(&path) {
            Ok(bytes) => bytes,
            Err(error) if error.kind() == io::ErrorKind::NotFound => bail!(
                "`{shown}` is not signed: it has no `{SIGNATURE_FILE}`",
                hint = "ask the publisher for a signed copy, or leave out --key to check only the hashes"
            ),
            Err(error) => bail!("cannot read `{}`: {error}", path.display(), hint = "check the file's permissions"),
        };
        bundle::open(&bytes, key).or_else(|error| bail!("the signature of `{shown}` {error}", hint = DISTRUST_HINT))
    }

    /// What is wrong if `name` has this hash.
    pub fn objection(&self, name: &str, hash: &str) -> Option<String> {
        match self.files.get(name) {
            Some(signed) if signed == hash => None,
            Some(_) => Some(format!("`{name}` is not the file that was signed")),
            None => Some(format!("`{name}` is not covered by the signature")),
        }
    }

    pub fn ignores(&self, name: &str) -> bool {
        !self.files.contains_key(name) && self.ignored.iter().any(|ignored| Path::new(name).starts_with(ignored))
    }
}

/// Checks that `key` signed the folder's manifest and checksum list, which is possible before the weights are there.
pub fn check_signature(folder: &Path, key: &PublicKey) -> Result<()> {
    let hashed = |name| (name, hash_bytes(&read_small(&folder.join(name)).unwrap_or_default()));
    check_signed_files(folder, key, &[MANIFEST_FILE, CHECKSUMS_FILE].map(hashed))
}

/// Checks that the folder's signature is by `key`, and has these hashes for the files of these names.
pub fn check_signed_files(folder: &Path, key: &PublicKey, files: &[(&str, String)]) -> Result<()> {
    let signed = Signed::read(folder, key)?;
    match files.iter().find_map(|(name, hash)| signed.objection(name, hash)) {
        Some(objection) => bail!("in `{}`, {objection}", folder.display(), hint = DISTRUST_HINT),
        None => Ok(()),
    }
}

/// The paths of everything in and below `folder` that a signature should cover and `is_covered` does not.
pub(crate) fn unsigned_entries(folder: &Path, is_covered: &dyn Fn(&str) -> bool) -> io::Result<Vec<String>> {
    let mut found = Vec::new();
    let mut prefixes = vec![String::new()];
    while let Some(prefix) = prefixes.pop() {
        for entry in fs::read_dir(folder.join(&prefix))? {
            let entry = entry?;
            let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
            if NEVER_SIGNED.contains(&name.as_str()) || is_covered(&name) {
                continue;
            }
            if entry.file_type()?.is_dir() { prefixes.push(name + "/") } else { found.push(name) }
        }
    }
    found.sort();
    Ok(found)
}
