//! A sequence's images. Each goes through the tower when the sequence reaches it, and its rows are kept only until
//! both the model and the MTP head have read them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use qconv_error::Result;
use qconv_kernels::{Inference, Matrix, Recycled};
use qconv_model::vision::{Encoding, Layout, Position, Tower};
use qconv_model::{Inputs, Segment};
use sha2::{Digest, Sha256};

use super::image_scaling::{BackgroundScaler, ScalableImage};

/// No token id has this bit.
const IMAGE_KEY: u32 = 1 << 31;

/// The images of a prompt, which has a placeholder token for each of their rows.
#[derive(Clone, Default)]
pub struct PromptImages {
    pub(crate) layout: Layout,
    /// In the layout's order.
    pub(crate) files: Vec<Arc<ScalableImage>>,
}

impl PromptImages {
    /// What the prompt cache knows a prompt by: its tokens, with pieces of a digest for each image's placeholders.
    /// That is of its file and of the size that it is scaled to, which another run of the server may choose otherwise.
    pub(super) fn keys(&self, prompt: &[u32]) -> Vec<u32> {
        let mut keys = prompt.to_vec();
        for (&(start, grid), file) in self.layout.0.iter().zip(&self.files) {
            let sides = [grid.rows, grid.columns].map(|side| (side as u64).to_le_bytes());
            let digest = Sha256::new().chain_update(file.image.digest()).chain_update(sides.as_flattened()).finalize();
            let words = digest.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word) | IMAGE_KEY);
            keys[start..][..grid.tokens()].iter_mut().zip(words.cycle()).for_each(|(key, word)| *key = word);
        }
        keys
    }
}

/// A sequence's images, and the embeddings that the tower has made of them so far.
#[derive(Default)]
pub(super) struct PendingImages {
    pub images: PromptImages,
    /// By an image's number.
    rows: BTreeMap<usize, Vec<f32>>,
    /// The one that is in the tower.
    pub encoding: Option<Encoding>,
}

impl PendingImages {
    pub(super) fn new(images: PromptImages) -> Self {
        Self { images, ..Self::default() }
    }

    /// The number and the start of the first image that has a token from `index` on and has no rows yet.
    pub(super) fn next_unencoded(&self, index: usize) -> Option<(usize, usize)> {
        let mut places = self.images.layout.0.iter().enumerate();
        places
            .find(|(number, (start, grid))| start + grid.tokens() > index && !self.rows.contains_key(number))
            .map(|(number, &(start, _))| (number, start))
    }

    /// Takes the next unencoded image through one more block of the tower, if its pixels are there within `patience`.
    pub(super) fn advance(
        &mut self,
        tower: &Tower,
        index: usize,
        scaler: &mut BackgroundScaler,
        patience: Duration,
    ) -> Result<()> {
        let Some((number, _)) = self.next_unencoded(index) else { return Ok(()) };
        let mut encoding = match self.encoding.take() {
            Some(encoding) => encoding,
            None => match scaler.scale(&self.images.files[number], patience)? {
                Some(scaled) => tower.begin(&scaled),
                None => return Ok(()),
            },
        };
        match tower.advance(&mut encoding)? {
            Some(rows) => drop(self.rows.insert(number, rows)),
            None => self.encoding = Some(encoding),
        }
        Ok(())
    }

    /// Drops the rows of the images that end before `index`.
    pub(super) fn forget_before(&mut self, index: usize) {
        let places = &self.images.layout.0;
        self.rows.retain(|&number, _| places[number].0 + places[number].1.tokens() > index);
    }

    fn row(&self, index: usize, width: usize) -> Option<&[f32]> {
        self.rows.iter().find_map(|(&number, rows)| {
            rows.chunks_exact(width).nth(index.checked_sub(self.images.layout.0[number].0)?)
        })
    }
}

/// A batch's `embeddings` with the images' rows in place of their placeholders, and each row's `position`.
/// `pending` has each segment's images.
pub(super) fn inputs<'a>(
    device: &dyn Inference,
    embeddings: Matrix,
    segments: &[Segment],
    pending: impl Iterator<Item = &'a PendingImages>,
    position: fn(&Layout, usize) -> Position,
) -> Inputs {
    let width = embeddings.columns();
    let mut positions = Recycled::new();
    let mut places = Vec::new();
    let mut values = Vec::new();
    for (segment, pending_images) in segments.iter().zip(pending) {
        for index in (segment.start..).take(segment.tokens.len()) {
            if let Some(row) = pending_images.row(index, width) {
                places.push(positions.len());
                values.extend_from_slice(row);
            }
            positions.push(position(&pending_images.images.layout, index));
        }
    }
    if places.is_empty() {
        return Inputs { embeddings, positions };
    }
    let seen = device.upload(places.len(), width, values);
    let source = |row: usize| places.binary_search(&row).map_or((&embeddings, row), |found| (&seen, found));
    Inputs { embeddings: device.gather(&(0..positions.len()).map(source).collect::<Vec<_>>()), positions }
}
