//! The keys that sign a release.

use std::path::Path;

use qconv_error::{Result, ensure};
use qconv_format::{PrivateKey, PublicKey, StagedFile};

use crate::destination;

/// Gives the public key, and whether the private one was already there. A key is never replaced, since whatever it
/// signed could then never be signed again.
pub fn make_keys(private: &Path, public: &Path) -> Result<(PublicKey, bool)> {
    // A key that is there is read, not written.
    destination::check(if private.exists() { public } else { private }, &[], None)?;
    let existing = private.symlink_metadata().is_ok().then(|| PrivateKey::read(private)).transpose()?;
    let already_there = existing.is_some();
    let key = existing.map_or_else(PrivateKey::generate, Ok)?;
    ensure!(
        !public.exists() || PublicKey::read(public).is_ok_and(|found| found == key.public_key()),
        "`{}` belongs to another key",
        public.display(),
        hint = "choose another folder with -o"
    );
    if !already_there {
        key.write(private)?;
    }
    if !public.exists() {
        let pem = key.public_key().to_pem();
        let mut file = StagedFile::create(public, pem.len() as u64, false)?;
        file.write(pem.as_bytes())?;
        file.commit()?;
    }
    Ok((key.public_key(), already_there))
}
