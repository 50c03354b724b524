//! The state of all running sequences: KV pages and recurrent slots, numbered alike in every layer.

use std::ops::Range;
use std::sync::Arc;

use qconv_error::{Error, Result, bail, ensure};
use qconv_format::{Architecture, Attention, DeltaNet, LayerKind, Section};
use qconv_kernels::cache_copies::CacheCopies;
use qconv_kernels::{AttentionShape, DeltaShape, Inference, KvCache, KvType, RecurrentCache};

use crate::Share;

#[derive(Clone, Copy, Debug)]
pub struct CacheSize {
    pub pages: usize,
    pub slots: usize,
    pub kv_type: KvType,
}

/// The kind and shape of a layer's token mixer, which decide what it caches.
#[derive(Clone, Copy)]
pub(crate) enum Mixer {
    Attention(AttentionShape),
    DeltaNet(DeltaShape),
}

impl Mixer {
    /// Of a share's heads.
    pub(crate) fn of(architecture: &Architecture, section: Section, share: &Share) -> Option<Self> {
        let heads = share.heads.len();
        Some(match architecture.layer_kind(section)? {
            LayerKind::Attention => {
                let Attention { head_size, gated, .. } = architecture.attention;
                let kv_heads = if heads == 0 { 0 } else { share.kv_heads(architecture).len() };
                Self::Attention(AttentionShape { heads, kv_heads, head_size, gated })
            }
            LayerKind::DeltaNet => {
                let DeltaNet { key_heads, value_heads, head_size, conv_kernel } = architecture.delta_net?;
                Self::DeltaNet(DeltaShape {
                    key_heads: heads,
                    value_heads: heads * value_heads / key_heads,
                    head_size,
                    conv_kernel,
                })
            }
        })
    }

    pub(crate) fn page_bytes(self, kv_type: KvType) -> usize {
        if let Self::Attention(shape) = self { shape.page_bytes(kv_type) } else { 0 }
    }

    pub(crate) fn slot_bytes(self) -> usize {
        if let Self::DeltaNet(shape) = self { shape.slot_bytes() } else { 0 }
    }
}

pub(crate) enum Store {
    Pages(KvCache),
    Slots(RecurrentCache),
}

/// What one device keeps for one layer.
pub(crate) struct LayerCache {
    device: Arc<dyn Inference>,
    pub store: Store,
    /// Of the copy of one page or slot on the host.
    copied_bytes: usize,
}

impl LayerCache {
    pub(crate) fn new(device: &Arc<dyn Inference>, mixer: Mixer, size: CacheSize) -> Result<Self> {
        let (store, copied_bytes) = match mixer {
            Mixer::Attention(shape) => {
                (Store::Pages(device.kv_cache(shape, size.kv_type, size.pages)?), shape.page_bytes(size.kv_type))
            }
            Mixer::DeltaNet(shape) => {
                let bytes = device.cache_copies().map_or(0, |copies| copies.copied_slot_bytes(shape));
                (Store::Slots(device.recurrent_cache(shape, size.slots)?), bytes)
            }
        };
        Ok(Self { device: device.clone(), store, copied_bytes })
    }

    fn has_pages(&self) -> bool {
        matches!(self.store, Store::Pages(_))
    }

    pub(crate) fn accept(&mut self, slot: usize, rows: usize) {
        if let Store::Slots(slots) = &mut self.store {
            self.device.accept(slots, slot, rows);
        }
    }
}

/// The caller decides which sequence owns which pages and slot.
pub struct Cache {
    /// The main model's layers, then the MTP layer; in each, one for every device that has some of its heads.
    pub(crate) layers: Vec<Vec<LayerCache>>,
}

impl Cache {
    /// Lets the first `rows` drafts of the slot's latest segment enter its recurrent state. See [`Inference::accept`].
    pub fn accept(&mut self, slot: usize, rows: usize) {
        self.layers.iter_mut().flatten().for_each(|cache| cache.accept(slot, rows));
    }

    pub fn copy_slot(&mut self, from: usize, to: usize) {
        for LayerCache { device, store, .. } in self.layers.iter_mut().flatten() {
            if let Store::Slots(slots) = store {
                device.copy_slot(slots, from, to);
            }
        }
    }

    pub fn copy_page(&mut self, from: u32, to: u32) {
        for LayerCache { device, store, .. } in self.layers.iter_mut().flatten() {
            if let Store::Pages(pages) = store {
                device.copy_page(pages, from, to);
            }
        }
    }

    /// Of one page's copy on the host, over all layers and devices.
    pub fn page_bytes(&self) -> usize {
        self.copied_bytes(true)
    }

    /// Of one slot's copy on the host, over all layers and devices. 0 for a model without recurrent layers.
    pub fn slot_bytes(&self) -> usize {
        self.copied_bytes(false)
    }

    /// The first half of [`copy_page`](Self::copy_page). Places that no token has filled yet hold whatever was there.
    pub fn read_page(&mut self, page: u32, out: &mut [u8]) -> Result<()> {
        self.read(true, page as usize, out)
    }

    /// Takes what [`read_page`](Self::read_page) gave under the same [numerics](crate::Model::numerics) and KV type.
    pub fn write_page(&mut self, page: u32, bytes: &[u8]) -> Result<()> {
        self.write(true, page as usize, bytes)
    }

    /// The first half of [`copy_slot`](Self::copy_slot): the state, its pending drafts, and how many are accepted.
    pub fn read_slot(&mut self, slot: usize, out: &mut [u8]) -> Result<()> {
        self.read(false, slot, out)
    }

    /// Takes what [`read_slot`](Self::read_slot) gave under the same [numerics](crate::Model::numerics). After an error
    /// the slot serves only a sequence that starts afresh.
    pub fn write_slot(&mut self, slot: usize, bytes: &[u8]) -> Result<()> {
        self.write(false, slot, bytes)
    }

    fn copied_bytes(&self, of_pages: bool) -> usize {
        self.layers.iter().flatten().filter(|it| it.has_pages() == of_pages).map(|it| it.copied_bytes).sum()
    }

    fn read(&mut self, of_pages: bool, index: usize, out: &mut [u8]) -> Result<()> {
        self.copy_parts(of_pages, out.len(), |copies, store, range| match store {
            Store::Pages(pages) => copies.read_page(pages, index as u32, &mut out[range]),
            Store::Slots(slots) => copies.read_slot(slots, index, &mut out[range]),
        })
    }

    fn write(&mut self, of_pages: bool, index: usize, bytes: &[u8]) -> Result<()> {
        self.copy_parts(of_pages, bytes.len(), |copies, store, range| match store {
            Store::Pages(pages) => copies.write_page(pages, index as u32, &bytes[range]),
            Store::Slots(slots) => copies.write_slot(slots, index, &bytes[range]),
        })
    }

    /// Calls `copy` with each store of pages, or each of slots, and its range among the `length` bytes.
    fn copy_parts(
        &mut self,
        of_pages: bool,
        length: usize,
        mut copy: impl FnMut(&dyn CacheCopies, &mut Store, Range<usize>) -> Result<(), Error>,
    ) -> Result<()> {
        let expected = self.copied_bytes(of_pages);
        let unit = if of_pages { "page" } else { "slot" };
        ensure!(length == expected, "a {unit} of this cache has {expected} bytes, not {length}");
        let mut range = 0..0;
        for part in self.layers.iter_mut().flatten().filter(|it| it.has_pages() == of_pages) {
            let Some(copies) = part.device.cache_copies() else {
                bail!("{} cannot copy its cache to the host", part.device.name());
            };
            range = range.end..range.end + part.copied_bytes;
            copy(copies, &mut part.store, range.clone())?;
        }
        Ok(())
    }
}
