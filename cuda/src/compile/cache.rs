//! Compiled programs on disk: a SHA-256 of the rest, and then the cubin, the PTX and the log, each after its length.

use std::io::{self, Write};
use std::path::Path;

use sha2::{Digest, Sha256};

use super::Compiled;

/// Puts their hash before the bytes.
pub(super) fn seal(bytes: &[u8]) -> Vec<u8> {
    [&Sha256::digest(bytes)[..], bytes].concat()
}

pub(super) fn unseal(sealed: &[u8]) -> Option<&[u8]> {
    let (hash, bytes) = sealed.split_at_checked(32)?;
    (*hash == Sha256::digest(bytes)[..]).then_some(bytes)
}

pub(super) fn decode(bytes: &[u8]) -> Option<Compiled> {
    let mut rest = unseal(bytes)?;
    let mut part = || {
        let length = u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?);
        Some(rest.split_off(..usize::try_from(length).ok()?)?.to_vec())
    };
    Some(Compiled { cubin: part()?, ptx: String::from_utf8(part()?).ok()?, log: String::from_utf8(part()?).ok()? })
}

pub(super) fn encode(compiled: &Compiled) -> Vec<u8> {
    let mut bytes = Vec::new();
    for part in [&compiled.cubin[..], compiled.ptx.as_bytes(), compiled.log.as_bytes()] {
        bytes.extend((part.len() as u64).to_le_bytes());
        bytes.extend(part);
    }
    seal(&bytes)
}

/// `None` for a file that is missing or damaged.
pub(super) fn read(path: &Path) -> Option<Compiled> {
    decode(&std::fs::read(path).ok()?)
}

pub(super) fn write(path: &Path, compiled: &Compiled) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&encode(compiled))?;
    // Unlike `persist`, this takes a long path on Windows.
    std::fs::rename(file.into_temp_path(), path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_or_cut_file_counts_as_missing() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/program");
        let compiled = Compiled { cubin: vec![1, 2, 3], ptx: ".entry".into(), log: String::new() };
        write(&path, &compiled).unwrap();
        assert_eq!(read(&path), Some(compiled));
        let bytes = std::fs::read(&path).unwrap();
        for index in 0..bytes.len() {
            let mut flipped = bytes.clone();
            flipped[index] ^= 1;
            for damaged in [&flipped[..], &bytes[..index]] {
                std::fs::write(&path, damaged).unwrap();
                assert_eq!(read(&path), None);
            }
        }
    }
}
