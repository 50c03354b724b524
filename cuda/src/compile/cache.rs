//! Compiled programs on disk: a SHA-256 of the rest, and then the cubin, the PTX and the log, each after its length.

use std::io::{self, Write};
use std::path::Path;

use sha2::{Digest, Sha256};

use super::Compiled;

/// `None` for a file that is missing or damaged.
pub(super) fn read(path: &Path) -> Option<Compiled> {
    let bytes = std::fs::read(path).ok()?;
    let (_, mut rest) = bytes.split_at_checked(32).filter(|(hash, rest)| **hash == Sha256::digest(rest)[..])?;
    let mut part = || {
        let length = u64::from_le_bytes(rest.split_off(..8)?.try_into().ok()?);
        Some(rest.split_off(..usize::try_from(length).ok()?)?.to_vec())
    };
    Some(Compiled { cubin: part()?, ptx: String::from_utf8(part()?).ok()?, log: String::from_utf8(part()?).ok()? })
}

pub(super) fn write(path: &Path, compiled: &Compiled) -> io::Result<()> {
    let mut bytes = Vec::new();
    for part in [&compiled.cubin[..], compiled.ptx.as_bytes(), compiled.log.as_bytes()] {
        bytes.extend((part.len() as u64).to_le_bytes());
        bytes.extend(part);
    }
    let folder = path.parent().unwrap_or(path);
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(&Sha256::digest(&bytes))?;
    file.write_all(&bytes)?;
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
