//! A layer of the main model on the devices that share it.

use std::sync::Arc;

use anyhow::{Context, Result};
use qconv_format::{Section, TensorSource};
use qconv_kernels::{Device, DeviceError, Matrix, Precision};

use crate::batch::Batch;
use crate::cache::{CacheSize, LayerCache, Mixer};
use crate::{Layer, Share};

pub(crate) struct Part {
    pub share: Share,
    pub layer: Layer,
}

/// The first part leads.
pub(crate) struct SharedLayer(pub Vec<Part>);

/// Sees each part's index, and what it adds to the residual stream, on its own device.
pub(crate) type Observer<'a> = dyn FnMut(usize, &Matrix) + 'a;

impl SharedLayer {
    pub(crate) fn load(
        devices: &[Arc<dyn Device>],
        source: &dyn TensorSource,
        section: Section,
        shares: &[Share],
        precision: Precision,
    ) -> Result<Self> {
        let part = |(index, share): (usize, &Share)| {
            let device = &devices[share.device];
            let layer = Layer::load_share(device.clone(), source, section, precision, share, index == 0);
            Ok(Part { share: share.clone(), layer: layer.with_context(|| format!("on {}", device.name()))? })
        };
        shares.iter().enumerate().map(part).collect::<Result<_>>().map(Self)
    }

    /// The index of the device that holds the residual stream.
    pub(crate) fn lead(&self) -> usize {
        self.0[0].share.device
    }

    /// The parts that have heads.
    pub(crate) fn mixers(&self) -> impl Iterator<Item = (&Arc<dyn Device>, Mixer)> {
        let parts = self.0.iter().filter(|part| !part.share.heads.is_empty());
        parts.map(|part| (&part.layer.tensors.device, part.layer.mixer))
    }

    /// One for each of [`mixers`](Self::mixers).
    pub(crate) fn new_caches(&self, size: CacheSize) -> Result<Vec<LayerCache>> {
        self.mixers().map(|(device, mixer)| LayerCache::new(device, mixer, size)).collect()
    }

    /// `batches` has the batch as each device holds it.
    pub(crate) fn step(
        &self,
        residual: &mut Matrix,
        batches: &[Batch],
        caches: &mut [LayerCache],
        forced: Option<&[u32]>,
        observe: &mut Observer,
    ) -> Result<(), DeviceError> {
        let lead = &self.0[0].layer;
        if self.0.len() == 1 {
            lead.step(residual, &batches[self.lead()], &mut caches[0], forced);
            return Ok(());
        }
        let (input, mut caches) = (lead.mixer_input(residual), caches.iter_mut());
        let mix = |Part { share, layer }: &Part, input: &Matrix| {
            let cache = caches.next().expect("a cache for each mixer");
            layer.mixer_output(&layer.mix_cached(input, &batches[share.device], cache))
        };
        self.add_parts(residual, &input, |share| !share.heads.is_empty(), mix, observe)?;
        let input = lead.ffn_input(residual);
        let feed_forward =
            |Part { share, layer }: &Part, input: &Matrix| layer.share_of_feed_forward(share, input, forced);
        self.add_parts(
            residual,
            &input,
            |share| !share.width.is_empty() || !share.experts.is_empty(),
            feed_forward,
            observe,
        )
    }

    /// Every input is sent before any part starts, so that they all work at once. The sum is `f32`, in their order.
    fn add_parts(
        &self,
        residual: &mut Matrix,
        input: &Matrix,
        takes_part: impl Fn(&Share) -> bool,
        mut compute: impl FnMut(&Part, &Matrix) -> Matrix,
        observe: &mut Observer,
    ) -> Result<(), DeviceError> {
        let lead = self.0[0].layer.device();
        let parts: Vec<_> = self.0.iter().enumerate().filter(|(_, part)| takes_part(&part.share)).collect();
        let send =
            |&(index, part): &(usize, &Part)| (index > 0).then(|| part.layer.device().receive(lead, input)).transpose();
        let copies = parts.iter().map(send).collect::<Result<Vec<_>, _>>()?;
        let outputs: Vec<Matrix> =
            parts.iter().zip(&copies).map(|((_, part), copy)| compute(part, copy.as_ref().unwrap_or(input))).collect();
        for ((index, part), output) in parts.into_iter().zip(outputs) {
            observe(index, &output);
            lead.add(residual, &if index == 0 { output } else { lead.receive(part.layer.device(), &output)? });
        }
        Ok(())
    }
}
