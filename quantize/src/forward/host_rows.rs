//! Rows of floats on the host: in memory while they are few, and in a nameless file beyond.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use qconv_error::Result;

use crate::work::disk_error;

pub(crate) const MAX_BYTES_IN_MEMORY: usize = 512 << 20;

pub(super) struct HostRows {
    columns: usize,
    place: Place,
}

enum Place {
    Memory(Vec<f32>),
    /// Readers on several threads share the file's position.
    Disk {
        file: Mutex<File>,
        folder: PathBuf,
    },
}

impl HostRows {
    pub fn new(rows: usize, columns: usize, folder: &Path) -> Result<Self> {
        if 4 * rows * columns > MAX_BYTES_IN_MEMORY {
            return Self::on_disk(columns, folder);
        }
        Ok(Self { columns, place: Place::Memory(vec![0.0; rows * columns]) })
    }

    fn on_disk(columns: usize, folder: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).map_err(|error| disk_error(folder, error))?;
        Ok(Self { columns, place: Place::Disk { file: Mutex::new(file), folder: folder.to_owned() } })
    }

    pub fn write(&mut self, first_row: usize, values: &[f32]) -> Result<()> {
        let start = first_row * self.columns;
        match &mut self.place {
            Place::Memory(all) => all[start..][..values.len()].copy_from_slice(values),
            Place::Disk { file, folder } => at(file, start, |file| file.write_all(bytemuck::cast_slice(values)))
                .map_err(|error| disk_error(folder, error))?,
        }
        Ok(())
    }

    pub fn gather(&self, rows: &[usize]) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(rows.len() * self.columns);
        for run in rows.chunk_by(|row, next| row + 1 == *next) {
            let start = run[0] * self.columns;
            let count = run.len() * self.columns;
            let filled = values.len();
            match &self.place {
                Place::Memory(all) => values.extend_from_slice(&all[start..][..count]),
                Place::Disk { file, folder } => {
                    values.resize(filled + count, 0.0);
                    at(file, start, |file| file.read_exact(bytemuck::cast_slice_mut(&mut values[filled..])))
                        .map_err(|error| disk_error(folder, error))?;
                }
            }
        }
        Ok(values)
    }
}

fn at(file: &Mutex<File>, value: usize, access: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
    let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
    file.seek(SeekFrom::Start(4 * value as u64))?;
    access(&mut file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disk_and_memory_hold_the_same() {
        let folder = tempfile::tempdir().unwrap();
        let values = Vec::from_iter((0..30u8).map(f32::from));
        for rows in [HostRows::new(10, 3, folder.path()), HostRows::on_disk(3, folder.path())] {
            let mut rows = rows.unwrap();
            rows.write(7, &values[21..]).unwrap();
            rows.write(0, &values[..21]).unwrap();
            assert_eq!(rows.gather(&[6, 7, 2]).unwrap(), [&values[18..24], &values[6..9]].concat());
        }
    }
}
