//! Compiled programs in one file, which a release appends to the executable.
//!
//! A pack is a zstd frame for each program, an index with a line `NAME LENGTH` for each frame, the index's length, and
//! [`MAGIC`]. So it is read from its end, whatever stands before it. The programs and the index carry their hashes.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Mutex;

use super::{Compiled, cache};
use crate::runtime::lock;

const MAGIC: &[u8; 16] = b"qconv kernels v1";
const FOOTER_BYTES: u64 = 8 + MAGIC.len() as u64;
/// The highest levels save an eighth, in twenty times the time.
const LEVEL: i32 = 9;

/// One program, ready to be joined with others.
pub struct Packed {
    name: String,
    frame: Vec<u8>,
}

impl Packed {
    pub(super) fn new(name: String, compiled: Compiled) -> Self {
        // The log holds timings, which would make each pack differ.
        let bytes = cache::encode(&Compiled { log: String::new(), ..compiled });
        Self { name, frame: zstd::bulk::compress(&bytes, LEVEL).expect("zstd takes any bytes") }
    }

    pub fn join(programs: &[Self]) -> Vec<u8> {
        let lines = programs.iter().map(|Self { name, frame }| format!("{name} {}\n", frame.len()));
        let index = cache::seal(lines.collect::<String>().as_bytes());
        let length = (index.len() as u64).to_le_bytes();
        let frames = programs.iter().map(|program| &program.frame[..]);
        Vec::from_iter(frames.chain([&index[..], &length, MAGIC])).concat()
    }
}

pub(super) struct Pack {
    file: Mutex<File>,
    places: HashMap<String, Range<u64>>,
}

impl Pack {
    pub(super) fn of_executable() -> Option<Self> {
        Self::ending(qconv_format::open_running_program().ok()?)
    }

    /// The pack at the end of a file, if there is one.
    pub(super) fn ending(file: File) -> Option<Self> {
        let length = file.metadata().ok()?.len();
        let index_end = length.checked_sub(FOOTER_BYTES)?;
        let footer = read(&file, index_end..length)?;
        let index_bytes = u64::from_le_bytes(footer.strip_suffix(MAGIC)?.try_into().ok()?);
        let places = read_index(&file, index_end, index_bytes).or_else(warn_of_damage)?;
        Some(Self { file: Mutex::new(file), places })
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.places.contains_key(name)
    }

    pub(super) fn get(&self, name: &str) -> Option<Compiled> {
        let frame = read(&lock(&self.file), self.places.get(name)?.clone());
        frame.and_then(|frame| cache::decode(&zstd::decode_all(&frame[..]).ok()?)).or_else(warn_of_damage)
    }
}

fn read_index(file: &File, index_end: u64, index_bytes: u64) -> Option<HashMap<String, Range<u64>>> {
    let mut end = index_end.checked_sub(index_bytes)?;
    let index = read(file, end..index_end)?;
    let mut places = HashMap::new();
    for line in str::from_utf8(cache::unseal(&index)?).ok()?.lines().rev() {
        let (name, length) = line.split_once(' ')?;
        let start = end.checked_sub(length.parse().ok()?)?;
        places.insert(name.to_owned(), start..end);
        end = start;
    }
    Some(places)
}

fn read(mut file: &File, place: Range<u64>) -> Option<Vec<u8>> {
    let mut bytes = vec![0; usize::try_from(place.end - place.start).ok()?];
    file.seek(SeekFrom::Start(place.start)).and_then(|_| file.read_exact(&mut bytes)).ok()?;
    Some(bytes)
}

fn warn_of_damage<T>() -> Option<T> {
    tracing::warn!("the GPU kernels that are built into qconv are damaged; install qconv again");
    None
}

#[cfg(test)]
pub(super) mod tests {
    use std::io::Write;

    use super::*;

    pub fn pack_ending(bytes: &[u8]) -> Option<Pack> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        Pack::ending(file)
    }

    pub fn program(ptx: &str) -> Compiled {
        Compiled { cubin: vec![1, 2, 3], ptx: ptx.into(), log: String::new() }
    }

    #[test]
    fn a_pack_is_found_after_any_bytes_and_damage_never_gives_a_wrong_program() {
        let names = ["sm_60-a", "sm_61-a"];
        let pack = Packed::join(&names.map(|name| Packed::new(name.into(), program(name))));
        let found = |bytes: &[u8]| {
            let pack = pack_ending(bytes);
            let programs = names.into_iter().filter_map(|name| Some((name, pack.as_ref()?.get(name)?)));
            programs.inspect(|(name, compiled)| assert_eq!(*compiled, program(name))).count()
        };
        assert_eq!([found(&pack), found(&[b"an executable", &pack[..]].concat()), found(b"an executable")], [2, 2, 0]);
        for index in 0..pack.len() {
            let mut flipped = pack.clone();
            flipped[index] ^= 1;
            found(&flipped);
            assert_eq!(found(&pack[..index]), 0);
        }
        let mut flipped = pack.clone();
        flipped[20] ^= 1;
        assert_eq!(found(&flipped), 1, "damage to one program spares the other");
    }
}
