//! From an image to the patches that the tower reads, as transformers' image processor makes them.

use qconv_error::{Context, Result, ensure};
use qconv_format::{TensorSource, Vision};
use serde_json::Value;

use super::resize::resize;
use super::{EncodedImage, Grid};
use crate::text::read_json;

/// The least and the most pixels in every release of the family.
const DEFAULT_AREAS: (usize, usize) = (1 << 16, 1 << 24);

/// An image at the size that the tower reads.
pub struct Scaled {
    pub(super) grid: Grid,
    /// Three bytes each, row by row.
    pixels: Vec<u8>,
}

impl Scaled {
    pub fn bytes(&self) -> usize {
        self.pixels.len()
    }
}

#[derive(Clone)]
pub struct Processor {
    patch_size: usize,
    merge_size: usize,
    least_pixels: usize,
    most_pixels: usize,
    /// Per channel, of levels from 0 to 1.
    mean: [f32; 3],
    deviation: [f32; 3],
}

impl Processor {
    pub(super) fn new(source: &dyn TensorSource, vision: &Vision, most_tokens: usize) -> Result<Self> {
        let config = match read_json(source, "preprocessor_config.json")? {
            Value::Null => read_json(source, "processor_config.json")?["image_processor"].clone(),
            config => config,
        };
        let area = |name: &str, edge: &str| {
            let places = [&config[name], &config["size"][edge], &config["size"][name]];
            places.into_iter().find_map(Value::as_u64).map(|area| area as usize)
        };
        let per_channel = |name: &str| {
            let values: Option<[f32; 3]> = serde_json::from_value(config[name].clone())
                .with_context(|| format!("the image processor's `{name}` is not three numbers"))?;
            anyhow::Ok(values.unwrap_or([0.5; 3]))
        };
        let mean = per_channel("image_mean")?;
        let deviation = per_channel("image_std")?;
        ensure!(deviation.iter().all(|&value| value > 0.0), "the image processor's `image_std` is not positive");
        let mut processor = Self {
            patch_size: vision.patch_size,
            merge_size: vision.merge_size,
            least_pixels: area("min_pixels", "shortest_edge").unwrap_or(DEFAULT_AREAS.0),
            most_pixels: area("max_pixels", "longest_edge").unwrap_or(DEFAULT_AREAS.1),
            mean,
            deviation,
        };
        processor.limit(most_tokens);
        Ok(processor)
    }

    fn token_pixels(&self) -> usize {
        (self.patch_size * self.merge_size).pow(2)
    }

    pub(super) fn limit(&mut self, most_tokens: usize) {
        let token_pixels = self.token_pixels();
        self.most_pixels = self.most_pixels.min(most_tokens.saturating_mul(token_pixels)).max(token_pixels);
        self.least_pixels = self.least_pixels.clamp(1, self.most_pixels);
    }

    pub(super) fn most_tokens(&self) -> usize {
        self.most_pixels / self.token_pixels()
    }

    /// The size to which an image is scaled.
    pub fn grid(&self, image: &EncodedImage) -> Grid {
        let side = self.patch_size * self.merge_size;
        let sides = [image.height as f64, image.width as f64];
        let unit = side as f64;
        let area = sides[0] * sides[1];
        let (least, most) = (self.least_pixels as f64, self.most_pixels as f64);
        let nearest = sides.map(|length| (length / unit).round_ties_even());
        let [rows, columns] = match nearest[0] * nearest[1] * unit * unit {
            pixels if pixels > most => sides.map(|length| (length / (area / most).sqrt() / unit).floor()),
            pixels if pixels < least => sides.map(|length| (length * (least / area).sqrt() / unit).ceil()),
            _ => nearest,
        }
        .map(|tokens| (tokens as usize).max(1));
        // Rounding up can pass a low cap, which memory has been planned for.
        let most_tokens = self.most_tokens();
        let short = rows.min(columns).min(most_tokens.isqrt());
        let long = rows.max(columns).min(most_tokens / short);
        if rows <= columns { Grid { rows: short, columns: long } } else { Grid { rows: long, columns: short } }
    }

    /// The row and column of each patch, in the order that keeps a token's patches together.
    pub(super) fn places(&self, grid: Grid) -> impl Iterator<Item = (usize, usize)> + use<> {
        let merge = self.merge_size;
        (0..grid.tokens() * merge * merge).map(move |patch| {
            let token = patch / (merge * merge);
            let part = patch % (merge * merge);
            (token / grid.columns * merge + part / merge, token % grid.columns * merge + part % merge)
        })
    }

    /// Decodes and resizes an image, which for a large photo takes seconds.
    pub fn scale(&self, image: &EncodedImage) -> Result<Scaled> {
        let grid = self.grid(image);
        let [height, width] = [grid.rows, grid.columns].map(|tokens| tokens * self.merge_size * self.patch_size);
        Ok(Scaled { grid, pixels: resize(&image.pixels(width, height)?, width, height) })
    }

    /// An image of exactly this size, from the level at each row, column and channel.
    pub(crate) fn draw(&self, grid: Grid, mut level: impl FnMut(usize, usize, usize) -> u8) -> Scaled {
        let width = grid.columns * self.merge_size * self.patch_size;
        let pixels =
            (0..3 * grid.tokens() * self.token_pixels()).map(|at| level(at / 3 / width, at / 3 % width, at % 3));
        Scaled { grid, pixels: pixels.collect() }
    }

    /// The values of each patch, by channel, row and column. Unlike transformers', they are of one frame.
    pub fn patches(&self, &Scaled { grid, ref pixels }: &Scaled) -> Vec<f32> {
        let size = self.patch_size;
        let width = grid.columns * self.merge_size * size;
        let mut values = Vec::with_capacity(pixels.len());
        for (row, column) in self.places(grid) {
            for (channel, y) in (0..3).flat_map(|channel| (0..size).map(move |y| (channel, y))) {
                let line = &pixels[3 * ((row * size + y) * width + column * size)..][..3 * size];
                let mean = 255.0 * self.mean[channel];
                let deviation = 255.0 * self.deviation[channel];
                values.extend(line[channel..].iter().step_by(3).map(|&level| (f32::from(level) - mean) / deviation));
            }
        }
        values
    }
}
