//! A row of activations for every token. Rows stay on a GPU as far as it has memory to spare. The others are in the
//! host's memory while they are few, and in a nameless file beyond. Where a row is changes no bit.

use std::io::Read;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use qconv_error::Result;
use qconv_kernels::solver::ResidentOps;
use qconv_kernels::{Device, Matrix};

use super::host_rows::HostRows;
use crate::tensors::{pick_rows, runs};
use crate::work::{Unsealed, disk_error};

const ROWS_PER_COPY: usize = 1024;

pub(crate) struct ActivationStore {
    device: Arc<dyn Device>,
    rows: usize,
    columns: usize,
    /// The first rows.
    on_device: Option<Matrix>,
    /// Those after them.
    on_host: HostRows,
}

impl ActivationStore {
    /// Rows that do not fit in memory go to `folder`.
    pub fn new(device: &Arc<dyn Device>, rows: usize, columns: usize, folder: &Path) -> Result<Self> {
        let on_device = device.resident().and_then(|resident| resident.spare_rows(rows, columns));
        Self::with_room(device, on_device, rows, columns, folder)
    }

    fn with_room(
        device: &Arc<dyn Device>,
        on_device: Option<Matrix>,
        rows: usize,
        columns: usize,
        folder: &Path,
    ) -> Result<Self> {
        let on_host = HostRows::new(rows - on_device.as_ref().map_or(0, Matrix::rows), columns, folder)?;
        Ok(Self { device: device.clone(), rows, columns, on_device, on_host })
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    fn first_on_host(&self) -> usize {
        self.on_device.as_ref().map_or(0, Matrix::rows)
    }

    pub fn write(&mut self, first_row: usize, matrix: &Matrix) -> Result<()> {
        let first_on_host = self.first_on_host();
        let staying = first_on_host.saturating_sub(first_row).min(matrix.rows());
        if let Some(kept) = self.on_device.as_mut().filter(|_| staying > 0) {
            resident(&*self.device).copy_rows(kept, first_row, matrix, 0..staying);
        }
        if staying < matrix.rows() {
            let values = self.device.download(matrix)?;
            self.on_host.write(first_row + staying - first_on_host, &values[staying * self.columns..])?;
        }
        Ok(())
    }

    pub fn read(&self, rows: Range<usize>) -> Result<Matrix> {
        self.gather(&*self.device, &Vec::from_iter(rows))
    }

    /// Some rows, for the store's own device or for one that helps it.
    pub fn gather(&self, to: &dyn Device, rows: &[usize]) -> Result<Matrix> {
        let own = &*self.device;
        let first_on_host = self.first_on_host();
        let on_host: Vec<usize> = rows.iter().filter_map(|row| row.checked_sub(first_on_host)).collect();
        let values = self.on_host.gather(&on_host)?;
        let Some(kept) = self.on_device.as_ref().filter(|_| on_host.len() < rows.len()) else {
            return Ok(to.upload(rows.len(), self.columns, values));
        };
        let uploaded = own.upload(on_host.len(), self.columns, values);
        let mut next = 0..;
        let place =
            |&row: &usize| if row < first_on_host { (kept, row) } else { (&uploaded, next.next().unwrap_or(0)) };
        let gathered = own.gather(&rows.iter().map(place).collect::<Vec<_>>());
        Ok(if std::ptr::addr_eq(own, to) { gathered } else { to.receive(own, &gathered)? })
    }

    /// All rows, on the host.
    pub fn values(&self) -> Result<Vec<f32>> {
        let pieces = runs(0..self.rows, ROWS_PER_COPY).map(|rows| self.values_of(rows));
        Ok(pieces.collect::<Result<Vec<_>>>()?.concat())
    }

    fn values_of(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        let middle = self.first_on_host().clamp(rows.start, rows.end);
        let on_host = self.on_host.gather(&Vec::from_iter((middle..rows.end).map(|row| row - self.first_on_host())))?;
        let Some(kept) = self.on_device.as_ref().filter(|_| rows.start < middle) else { return Ok(on_host) };
        Ok([self.device.download(&pick_rows(&*self.device, kept, rows.start..middle))?, on_host].concat())
    }

    pub fn write_values(&mut self, first_row: usize, values: &[f32]) -> Result<()> {
        for (index, piece) in values.chunks(ROWS_PER_COPY * self.columns).enumerate() {
            let matrix = self.device.upload(piece.len() / self.columns, self.columns, piece.to_vec());
            self.write(first_row + index * ROWS_PER_COPY, &matrix)?;
        }
        Ok(())
    }

    pub fn duplicate(&self, folder: &Path) -> Result<Self> {
        let mut copy = Self::new(&self.device, self.rows, self.columns, folder)?;
        runs(0..self.rows, ROWS_PER_COPY).try_for_each(|rows| copy.write(rows.start, &self.read(rows)?))?;
        Ok(copy)
    }

    pub fn save(&self, file: &mut Unsealed) -> Result<()> {
        file.write(bytemuck::bytes_of(&[self.rows as u64, self.columns as u64]))?;
        runs(0..self.rows, ROWS_PER_COPY).try_for_each(|rows| file.write(bytemuck::cast_slice(&self.values_of(rows)?)))
    }

    pub fn restore(device: &Arc<dyn Device>, file: &mut impl Read, folder: &Path) -> Result<Self> {
        let mut shape = [0u64; 2];
        file.read_exact(bytemuck::bytes_of_mut(&mut shape)).map_err(|error| disk_error(folder, error))?;
        let mut store = Self::new(device, shape[0] as usize, shape[1] as usize, folder)?;
        for rows in runs(0..store.rows, ROWS_PER_COPY) {
            let mut values = vec![0f32; rows.len() * store.columns];
            file.read_exact(bytemuck::cast_slice_mut(&mut values)).map_err(|error| disk_error(folder, error))?;
            store.write_values(rows.start, &values)?;
        }
        Ok(store)
    }
}

fn resident(device: &dyn Device) -> &dyn ResidentOps {
    device.resident().expect("the device has lent its memory")
}

#[cfg(test)]
mod tests {
    use qconv_kernels::{Cpu, Inference, Reference};

    use super::*;
    use crate::work::Work;

    #[test]
    fn a_store_holds_the_same_wherever_its_rows_are() {
        let folder = tempfile::tempdir().unwrap();
        let work = Work::open(&folder.path().join("out"), &0).unwrap();
        let device: Arc<dyn Device> = Arc::new(Reference);
        let mut random = fastrand::Rng::with_seed(5);
        let values: Vec<f32> = (0..1200 * 3).map(|_| random.f32()).collect();
        for on_device in [0, 1, 700, 1100, 1200] {
            let room = (on_device > 0).then(|| device.zeros(on_device, 3));
            let mut store = ActivationStore::with_room(&device, room, 1200, 3, work.folder()).unwrap();
            store.write_values(700, &values[2100..]).unwrap();
            store.write_values(0, &values[..2100]).unwrap();
            let rows = Vec::from_iter((0..50).map(|_| random.usize(..1200)));
            let expected = Vec::from_iter(rows.iter().flat_map(|row| &values[3 * row..][..3]).copied());
            let helper = Cpu::new(1);
            assert_eq!(helper.download(&store.gather(&helper, &rows).unwrap()).unwrap(), expected);

            let mut file = work.create("store").unwrap();
            store.duplicate(work.folder()).unwrap().save(&mut file).unwrap();
            file.seal().unwrap();
            let restored = ActivationStore::restore(&device, &mut work.sealed("store").unwrap(), work.folder());
            assert_eq!(
                [restored.unwrap().values().unwrap(), store.values().unwrap()],
                [values.clone(), values.clone()]
            );
        }
    }
}
