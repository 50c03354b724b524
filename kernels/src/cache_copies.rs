//! Exact copies of pages and slots to and from the host.

use qconv_error::{Error, ensure};

use crate::{DeltaShape, KvCache, MAX_TENTATIVE, RecurrentCache};

/// Reached through [`Inference::cache_copies`](crate::Inference::cache_copies), whose rules hold here too.
///
/// The bytes have the device's own layout. A page takes [`page_bytes`](crate::AttentionShape::page_bytes).
pub trait CacheCopies {
    fn read_page(&self, cache: &KvCache, page: u32, out: &mut [u8]) -> Result<(), Error>;

    fn write_page(&self, cache: &mut KvCache, page: u32, bytes: &[u8]) -> Result<(), Error>;

    /// Of one slot's copy, with its [`Drafts`].
    fn copied_slot_bytes(&self, shape: DeltaShape) -> usize;

    fn read_slot(&self, cache: &RecurrentCache, slot: usize, out: &mut [u8]) -> Result<(), Error>;

    fn write_slot(&self, cache: &mut RecurrentCache, slot: usize, bytes: &[u8]) -> Result<(), Error>;
}

/// The tentative rows of a slot's latest span. They come first in its copy.
#[derive(Clone, Copy, Default)]
pub struct Drafts {
    pub count: usize,
    pub accepted: usize,
}

impl Drafts {
    pub const BYTES: usize = 2;

    /// Gives the bytes that follow.
    pub fn write(self, out: &mut [u8]) -> Result<&mut [u8], Error> {
        self.check()?;
        let (counts, rest) = out.split_at_mut(Self::BYTES);
        counts.copy_from_slice(&[self.count as u8, self.accepted as u8]);
        Ok(rest)
    }

    /// Also gives the bytes that follow.
    pub fn read(bytes: &[u8]) -> Result<(Self, &[u8]), Error> {
        let drafts = Self { count: bytes[0].into(), accepted: bytes[1].into() };
        drafts.check()?;
        Ok((drafts, &bytes[Self::BYTES..]))
    }

    fn check(self) -> Result<(), Error> {
        let Self { count, accepted } = self;
        ensure!(
            accepted <= count && count <= MAX_TENTATIVE,
            "a slot cannot have {accepted} of {count} drafts accepted"
        );
        Ok(())
    }
}
