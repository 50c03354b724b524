//! Keys and values, stored in pages as the panels that attention multiplies by.
//!
//! A page's keys for one head are a panel whose lanes are its sixteen tokens. Its values are one panel per sixteen
//! dimensions, whose columns are the tokens. In `q8` both are bytes in that order, followed by scales by run and token.
//! In `q4` a byte holds one lane of two columns, the even one in its low half.

use half::bf16;
use memmap2::MmapMut;
use qconv_error::Error;

use super::memory;
use super::simd::{LANES, Simd};
use super::tile::{self, BF16, Line, STEP_BYTES};
use crate::{AttentionShape, KvType, PAGE_TOKENS};

/// Values that share a scale.
const RUN: usize = 32;
/// Anything larger could round to infinity in bf16.
const LARGEST_VALUE: f32 = 1e38;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Side {
    Keys,
    Values,
}

pub(super) struct KvPages {
    pub(super) shape: AttentionShape,
    pub(super) kv_type: KvType,
    /// Bytes of one side of one head in one page.
    part_bytes: usize,
    memory: MmapMut,
}

impl KvPages {
    pub(super) fn new(shape: AttentionShape, kv_type: KvType, pages: usize) -> Result<Self, Error> {
        let page_bytes = shape.page_bytes(kv_type);
        let memory = memory::reserve(pages.saturating_mul(page_bytes), "KV cache")?;
        Ok(Self { shape, kv_type, part_bytes: page_bytes / (2 * shape.kv_heads), memory })
    }

    pub(super) fn copy_page(&mut self, from: u32, to: u32) {
        let bytes = self.shape.page_bytes(self.kv_type);
        self.memory.copy_within(from as usize * bytes..(from as usize + 1) * bytes, to as usize * bytes);
    }

    pub(super) fn page(&self, page: u32) -> &[u8] {
        let bytes = self.shape.page_bytes(self.kv_type);
        &self.memory[page as usize * bytes..][..bytes]
    }

    pub(super) fn page_mut(&mut self, page: u32) -> &mut [u8] {
        let bytes = self.shape.page_bytes(self.kv_type);
        &mut self.memory[page as usize * bytes..][..bytes]
    }

    fn offset(&self, page: u32, head: usize, side: Side) -> usize {
        ((page as usize * self.shape.kv_heads + head) * 2 + side as usize) * self.part_bytes
    }

    pub(super) fn part(&self, page: u32, head: usize, side: Side) -> &[u8] {
        &self.memory[self.offset(page, head, side)..][..self.part_bytes]
    }

    /// Attention multiplies a whole page of values, the unseen ones by zero, so values must stay finite. A token with
    /// a bad value gets a NaN key, which spoils exactly the rows that see it.
    pub(super) fn store(&mut self, page: u32, token: usize, head: usize, key: &[f32], value: &[f32]) {
        if value.iter().fold(true, |finite, value| finite & (value.abs() < LARGEST_VALUE)) {
            self.store_side(page, token, head, Side::Keys, key);
            self.store_side(page, token, head, Side::Values, value);
        } else {
            self.store_side(page, token, head, Side::Keys, &vec![f32::NAN; key.len()]);
        }
    }

    #[inline(always)]
    fn store_side(&mut self, page: u32, token: usize, head: usize, side: Side, vector: &[f32]) {
        let offset = self.offset(page, head, side);
        let part = &mut self.memory[offset..][..self.part_bytes];
        let column_and_lane = |dim: usize| match side {
            Side::Keys => (dim, token),
            Side::Values => (dim / LANES * PAGE_TOKENS + token, dim % LANES),
        };
        let places = (0..vector.len()).map(column_and_lane).zip(vector);
        match self.kv_type {
            KvType::F32 => {
                let part = part.as_chunks_mut().0;
                places.for_each(|((column, lane), value)| part[column * LANES + lane] = value.to_le_bytes());
            }
            KvType::Bf16 => {
                let part = part.as_chunks_mut().0;
                for ((column, lane), &value) in places {
                    part[(column / 2 * LANES + lane) * 2 + column % 2] = bf16::from_f32(value).to_le_bytes();
                }
            }
            KvType::Q8 => {
                let (codes, scales) = part.split_at_mut(vector.len() * PAGE_TOKENS);
                for (run, values) in vector.chunks(RUN).enumerate() {
                    let scale = largest_magnitude(values) / 127.0;
                    scales.as_chunks_mut().0[run * PAGE_TOKENS + token] = scale.to_le_bytes();
                    for (dim, value) in (run * RUN..).zip(values) {
                        let (column, lane) = column_and_lane(dim);
                        codes[column * LANES + lane] = (value / scale).round() as i8 as u8;
                    }
                }
            }
            KvType::Q4 => {
                let (codes, steps) = part.split_at_mut(vector.len() / 2 * PAGE_TOKENS);
                for (run, values) in vector.chunks(RUN).enumerate() {
                    let step = bf16::from_f32(largest_magnitude(values) / 8.0);
                    steps.as_chunks_mut().0[run * PAGE_TOKENS + token] = step.to_le_bytes();
                    let step = step.to_f32();
                    for (dim, value) in (run * RUN..).zip(values) {
                        let (column, lane) = column_and_lane(dim);
                        let code = (((value / step).floor() + 8.0) as u8).min(15);
                        let (byte, shift) = (&mut codes[column / 2 * LANES + lane], column % 2 * 4);
                        *byte = *byte & (0xf0 >> shift) | code << shift;
                    }
                }
            }
        }
    }

    /// Expands one part of a page into `f32` lines, in runs of [`PAGE_TOKENS`] columns that start `stride` apart.
    ///
    /// It prefetches the part `ahead`.
    #[inline(always)]
    pub(super) fn expand<S: Simd>(
        &self,
        simd: S,
        part: &[u8],
        ahead: &[u8],
        side: Side,
        lines: &mut [Line],
        stride: usize,
    ) {
        let runs = self.shape.head_size / PAGE_TOKENS;
        for (run, lines) in lines.chunks_mut(stride).take(runs).enumerate() {
            for offset in (0..part.len() / runs).step_by(STEP_BYTES) {
                simd.prefetch(ahead.as_ptr().wrapping_add(run * (part.len() / runs) + offset));
            }
            let first = run * PAGE_TOKENS;
            let lines = &mut lines[..PAGE_TOKENS];
            match self.kv_type {
                KvType::F32 => lines.copy_from_slice(&bytemuck::cast_slice(part)[first..][..PAGE_TOKENS]),
                KvType::Bf16 => tile::widen::<S, BF16>(simd, &part[first / 2 * STEP_BYTES..], lines),
                KvType::Q8 => {
                    let (codes, scales) = part.split_at(self.shape.head_size * PAGE_TOKENS);
                    let scales = &bytemuck::cast_slice(scales)[first / RUN];
                    scale_codes(simd, &codes.as_chunks().0[first..], scales, side, lines);
                }
                KvType::Q4 => {
                    let (codes, steps) = part.split_at(self.shape.head_size / 2 * PAGE_TOKENS);
                    let steps: &[u16; PAGE_TOKENS] = &bytemuck::cast_slice(steps)[first / RUN];
                    // In half steps, the levels are integers.
                    let mut levels = [[[0; LANES]; 2]; PAGE_TOKENS / 2];
                    for ([even, odd], codes) in levels.iter_mut().zip(&codes.as_chunks::<LANES>().0[first / 2..]) {
                        for lane in 0..LANES {
                            even[lane] = (2 * (codes[lane] & 15)).wrapping_sub(15);
                            odd[lane] = (2 * (codes[lane] >> 4)).wrapping_sub(15);
                        }
                    }
                    let mut scales = [0.0; PAGE_TOKENS];
                    for (scale, &step) in scales.iter_mut().zip(steps) {
                        *scale = 0.5 * f32::from_bits(u32::from(step) << 16);
                    }
                    scale_codes(simd, levels.as_flattened(), &scales, side, lines);
                }
            }
        }
    }
}

/// As integers, magnitudes order with NaN on top, so a NaN is not lost.
fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits())))
}

/// Signed bytes times their tokens' scales.
#[inline(always)]
fn scale_codes<S: Simd>(simd: S, codes: &[[u8; LANES]], scales: &[f32; PAGE_TOKENS], side: Side, lines: &mut [Line]) {
    for ((line, codes), scale) in lines.iter_mut().zip(codes).zip(scales) {
        let scale = if side == Side::Keys { simd.load(scales) } else { simd.splat(*scale) };
        line.0 = simd.unload(simd.mul(simd.to_float(simd.widen_bytes(codes)), scale));
    }
}
