//! The state of all running sequences: KV pages and recurrent slots, numbered alike in every layer.

use std::sync::Arc;

use anyhow::Result;
use qconv_format::{Architecture, Attention, DeltaNet, LayerKind, Section};
use qconv_kernels::{AttentionShape, DeltaShape, Device, KvCache, KvType, RecurrentCache};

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
    pub(crate) fn of(architecture: &Architecture, section: Section) -> Option<Self> {
        Some(match architecture.layer_kind(section)? {
            LayerKind::Attention => {
                let Attention { heads, kv_heads, head_size, gated, .. } = architecture.attention;
                Self::Attention(AttentionShape { heads, kv_heads, head_size, gated })
            }
            LayerKind::DeltaNet => {
                let DeltaNet { key_heads, value_heads, head_size, conv_kernel } = architecture.delta_net?;
                Self::DeltaNet(DeltaShape { key_heads, value_heads, head_size, conv_kernel })
            }
        })
    }
}

pub(crate) enum LayerCache {
    Pages(KvCache),
    Slots(RecurrentCache),
}

impl LayerCache {
    pub(crate) fn new(device: &dyn Device, mixer: Mixer, size: CacheSize) -> Result<Self> {
        Ok(match mixer {
            Mixer::Attention(shape) => Self::Pages(device.kv_cache(shape, size.kv_type, size.pages)?),
            Mixer::DeltaNet(shape) => Self::Slots(device.recurrent_cache(shape, size.slots)?),
        })
    }
}

/// The caller decides which sequence owns which pages and slot.
pub struct Cache {
    pub(crate) device: Arc<dyn Device>,
    /// The main model's layers, then the MTP layer.
    pub(crate) layers: Vec<LayerCache>,
}

impl Cache {
    /// Moves the first `rows` tentative tokens of the slot's latest segment into its recurrent state.
    pub fn accept(&mut self, slot: usize, rows: usize) {
        for layer in &mut self.layers {
            if let LayerCache::Slots(slots) = layer {
                self.device.accept(slots, slot, rows);
            }
        }
    }

    pub fn copy_slot(&mut self, from: usize, to: usize) {
        for layer in &mut self.layers {
            if let LayerCache::Slots(slots) = layer {
                self.device.copy_slot(slots, from, to);
            }
        }
    }

    pub fn copy_page(&mut self, from: u32, to: u32) {
        for layer in &mut self.layers {
            if let LayerCache::Pages(pages) = layer {
                self.device.copy_page(pages, from, to);
            }
        }
    }
}
