//! Pages and slots to and from the host.

use qconv_error::Error;
use qconv_kernels::cache_copies::{CacheCopies, Drafts};
use qconv_kernels::{DeltaShape, KvCache, RecurrentCache};

use super::attention::Pages;
use super::delta_net::Slots;
use crate::Cuda;

impl CacheCopies for Cuda {
    fn read_page(&self, cache: &KvCache, page: u32, out: &mut [u8]) -> Result<(), Error> {
        self.read(&mut [(cache.0.get::<Pages>().address(page as usize, out.len()), out)])
    }

    fn write_page(&self, cache: &mut KvCache, page: u32, bytes: &[u8]) -> Result<(), Error> {
        self.gpu.write(cache.0.get::<Pages>().address(page as usize, bytes.len()), bytes);
        self.gpu.report()
    }

    fn copied_slot_bytes(&self, shape: DeltaShape) -> usize {
        Drafts::BYTES + shape.padded_slot_bytes()
    }

    fn read_slot(&self, cache: &RecurrentCache, slot: usize, out: &mut [u8]) -> Result<(), Error> {
        let slots: &Slots = cache.0.get();
        let out = slots.drafts[slot].write(out)?;
        self.read(&mut [(slots.address(slot, out.len()), out)])
    }

    fn write_slot(&self, cache: &mut RecurrentCache, slot: usize, bytes: &[u8]) -> Result<(), Error> {
        let slots: &mut Slots = cache.0.get_mut();
        let (drafts, bytes) = Drafts::read(bytes)?;
        slots.drafts[slot] = drafts;
        self.gpu.write(slots.address(slot, bytes.len()), bytes);
        self.gpu.report()
    }
}
