//! Decodes the stored bytes of any type on the host, and moves a grid type's fields in and out of them.

#[cfg(test)]
mod tests;

use std::ops::Range;

use half::{bf16, f16};

use crate::dtype::with_block_type;
use crate::grid::{Grid, Layout, Plane, Scales};
use crate::{DType, Encoding, trellis};

/// The most values, and the most groups, in any block.
pub const MAX_BLOCK_LEN: usize = 256;
pub const MAX_GROUPS: usize = 16;

/// One block with its bit fields spread out. Entries past the type's length are unused.
#[derive(Clone, Debug, PartialEq)]
pub struct Block {
    pub d: f16,
    pub dmin: f16,
    pub scales: [i8; MAX_GROUPS],
    pub mins: [u8; MAX_GROUPS],
    pub codes: [u8; MAX_BLOCK_LEN],
}

impl Default for Block {
    fn default() -> Self {
        Self {
            d: f16::ZERO,
            dmin: f16::ZERO,
            scales: [1; MAX_GROUPS],
            mins: [0; MAX_GROUPS],
            codes: [0; MAX_BLOCK_LEN],
        }
    }
}

impl Block {
    /// Fills the fields that the grid type `dtype` uses from one stored block.
    pub fn read(&mut self, dtype: DType, bytes: &[u8]) {
        let no_grid = || panic!("{dtype} has no grid");
        with_block_type!(dtype, TYPE, Grid => self.read_as::<TYPE>(bytes), Codebook => no_grid(), Trellis => no_grid());
    }

    /// With the layout as constants, the loops vectorize.
    #[inline(always)]
    fn read_as<const TYPE: usize>(&mut self, bytes: &[u8]) {
        let (grid, layout) = const { grid_and_layout(DType::ALL[TYPE]) };
        let half_at = |at: usize| f16::from_le_bytes([bytes[at], bytes[at + 1]]);
        self.d = if grid.has_exponent { f16::ONE } else { half_at(layout.d) };
        self.dmin = if grid.has_mins() { half_at(layout.d + 2) } else { f16::ZERO };
        read_fields(layout.codes, bytes, &mut self.codes[..grid.block_len]);
        self.scales = [1; MAX_GROUPS];
        self.mins = [0; MAX_GROUPS];
        match layout.scales {
            Scales::Absent => {}
            Scales::Minimum => {
                self.dmin = -self.dmin;
                self.mins[0] = 1;
            }
            Scales::Exponent => self.scales[0] = i8::MIN.wrapping_add_unsigned(bytes[layout.d]),
            Scales::Signed(planes) => {
                let fields = &mut [0; MAX_GROUPS][..grid.groups()];
                read_fields(planes, bytes, fields);
                for (scale, &field) in self.scales.iter_mut().zip(&*fields) {
                    *scale = grid.scale_range.0.wrapping_add_unsigned(field);
                }
            }
            Scales::Nibbles(at) => {
                for (group, field) in bytes[at..][..grid.groups()].iter().enumerate() {
                    self.scales[group] = (field & 15) as i8;
                    self.mins[group] = field >> 4;
                }
            }
            Scales::SixBit => {
                for group in 0..4 {
                    let [scale, min, rest] = [4, 8, 12].map(|at| bytes[at + group]);
                    self.scales[group] = (scale & 63) as i8;
                    self.mins[group] = min & 63;
                    self.scales[group + 4] = (rest & 15 | scale >> 6 << 4) as i8;
                    self.mins[group + 4] = rest >> 4 | min >> 6 << 4;
                }
            }
        }
    }

    /// Stores the block in `dtype.block_bytes()` bytes. The fields must lie within the type's grid.
    pub fn write(&self, dtype: DType, bytes: &mut [u8]) {
        let (grid, layout) = grid_and_layout(dtype);
        bytes.fill(0);
        if !grid.has_exponent {
            bytes[layout.d..][..2].copy_from_slice(&self.d.to_le_bytes());
        }
        if grid.has_mins() {
            bytes[layout.d + 2..][..2].copy_from_slice(&self.dmin.to_le_bytes());
        }
        write_fields(layout.codes, &self.codes[..grid.block_len], bytes);
        let scales = self.scales.map(|scale| scale.wrapping_sub(grid.scale_range.0) as u8);
        let mins = self.mins;
        match layout.scales {
            Scales::Absent => {}
            Scales::Minimum => bytes[layout.d + 2..][..2].copy_from_slice(&(-self.dmin).to_le_bytes()),
            Scales::Exponent => bytes[layout.d] = scales[0],
            Scales::Signed(planes) => write_fields(planes, &scales[..grid.groups()], bytes),
            Scales::Nibbles(at) => {
                (0..grid.groups()).for_each(|group| bytes[at + group] = scales[group] | mins[group] << 4);
            }
            Scales::SixBit => {
                for group in 0..4 {
                    bytes[4 + group] = scales[group] | scales[group + 4] >> 4 << 6;
                    bytes[8 + group] = mins[group] | mins[group + 4] >> 4 << 6;
                    bytes[12 + group] = scales[group + 4] & 15 | mins[group + 4] << 4;
                }
            }
        }
    }

    /// Writes the `grid.block_len` weights, rounded as GGUF's decoders round them.
    pub fn decode(&self, grid: &Grid, values: &mut [f32]) {
        let d = self.d.to_f32();
        let dmin = self.dmin.to_f32();
        let groups = values.chunks_exact_mut(grid.group_len).zip(self.codes.chunks_exact(grid.group_len));
        for (group, (values, codes)) in groups.enumerate() {
            let scale = self.scales[group];
            let scale = if grid.has_exponent { libm::exp2f(scale.into()) } else { d * f32::from(scale) };
            let min = dmin * f32::from(self.mins[group]);
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = scale * grid.level(code) as f32 - min;
            }
        }
    }
}

const fn grid_and_layout(dtype: DType) -> (Grid, Layout) {
    let Encoding::Grid(layout) = dtype.encoding() else { panic!("only a grid type has such blocks") };
    (layout.grid(dtype.block_len()), layout)
}

#[inline(always)]
fn read_fields(planes: &[Plane], bytes: &[u8], fields: &mut [u8]) {
    fields.fill(0);
    planes[0].read(bytes, fields);
    if let Some(high) = planes.get(1) {
        high.read(bytes, fields);
    } else if planes[0].bits == 8 {
        fields.iter_mut().for_each(|field| *field ^= 0x80);
    }
}

fn write_fields(planes: &[Plane], fields: &[u8], bytes: &mut [u8]) {
    planes.iter().for_each(|plane| plane.write(fields, bytes));
    if planes[0].bits == 8 {
        bytes[planes[0].at..][..fields.len()].iter_mut().for_each(|byte| *byte ^= 0x80);
    }
}

/// [`decode`] into `values`.
pub(crate) fn decode_into(dtype: DType, bytes: &[u8], values: &mut [f32]) {
    assert_eq!(bytes.len(), dtype.row_bytes(values.len()), "{dtype} bytes for {} values", values.len());
    match dtype.encoding() {
        Encoding::F32 => {
            values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, &bytes)| *value = f32::from_le_bytes(bytes));
        }
        Encoding::Bf16 => {
            for (value, &bytes) in values.iter_mut().zip(bytes.as_chunks().0) {
                *value = f32::from_bits(u32::from(u16::from_le_bytes(bytes)) << 16);
            }
        }
        Encoding::F16 => {
            values
                .iter_mut()
                .zip(bytes.as_chunks().0)
                .for_each(|(value, &bytes)| *value = f16::from_le_bytes(bytes).into());
        }
        Encoding::Codebook(layout) => {
            let blocks = bytes.chunks_exact(dtype.block_bytes()).zip(values.chunks_exact_mut(dtype.block_len()));
            blocks.for_each(|(bytes, values)| layout.decode(bytes, values));
        }
        Encoding::Grid(layout) => {
            let grid = layout.grid(dtype.block_len());
            let mut block = Block::default();
            for (bytes, values) in bytes.chunks_exact(dtype.block_bytes()).zip(values.chunks_exact_mut(grid.block_len))
            {
                block.read(dtype, bytes);
                block.decode(&grid, values);
            }
        }
        Encoding::Trellis(_) => panic!("{dtype} is decoded by rows"),
    }
}

/// Decodes whole blocks of a type whose blocks stand alone, which is any but the trellis types.
pub fn decode(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / dtype.block_bytes() * dtype.block_len()];
    decode_into(dtype, bytes, &mut values);
    values
}

/// Decodes a matrix of any type.
pub fn decode_matrix(dtype: DType, columns: usize, bytes: &[u8]) -> Vec<f32> {
    decode_rows(dtype, columns, bytes, 0..bytes.len() / dtype.row_bytes(columns).max(1))
}

/// Decodes some rows of a matrix of any type.
pub fn decode_rows(dtype: DType, columns: usize, bytes: &[u8], rows: Range<usize>) -> Vec<f32> {
    let mut values = vec![0.0; rows.len() * columns];
    decode_rows_into(dtype, columns, bytes, rows, &mut values);
    values
}

pub(crate) fn decode_rows_into(dtype: DType, columns: usize, bytes: &[u8], rows: Range<usize>, values: &mut [f32]) {
    let row_bytes = dtype.row_bytes(columns);
    match dtype.trellis() {
        Some(code) => code.decode(bytes, columns, rows, values),
        None => decode_into(dtype, &bytes[rows.start * row_bytes..rows.end * row_bytes], values),
    }
}

/// The stored form of `values` as `f32`.
pub fn encode_f32(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// The stored form of `values` as `bf16`, rounded to nearest.
pub fn encode_bf16(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect()
}

/// The stored form of `values` in a float type. A block type takes a [`Solver`](crate::Solver).
pub fn encode(dtype: DType, values: &[f32]) -> Vec<u8> {
    match dtype.encoding() {
        Encoding::F32 => encode_f32(values),
        Encoding::Bf16 => encode_bf16(values),
        Encoding::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
        Encoding::Grid(_) | Encoding::Codebook(_) | Encoding::Trellis(_) => panic!("{dtype} is not a float type"),
    }
}

/// Rounds whole blocks to the nearest `q8_0` codes, with each block's largest value at 127, as llama.cpp does.
pub fn round_q8_0(values: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; DType::Q8_0.row_bytes(values.len())];
    for (block, values) in bytes.as_chunks_mut::<34>().0.iter_mut().zip(values.as_chunks::<32>().0) {
        // The bits of magnitudes are ordered as they are, and unlike floats they are compared in vectors.
        let d = f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits()))) / 127.0;
        let inverse = if d > 0.0 { 1.0 / d } else { 0.0 };
        block[..2].copy_from_slice(&f16::from_f32(d).to_le_bytes());
        for (code, value) in block[2..].iter_mut().zip(values) {
            // `round`, without its call into the C library.
            *code = (value * inverse + 0.5f32.next_down().copysign(*value)) as i8 as u8;
        }
    }
    bytes
}

/// Gives one block about these float scales, which makes weights of a known size out of any bytes.
pub fn set_scales(dtype: DType, bytes: &mut [u8], d: f32, dmin: f32) {
    match dtype.encoding() {
        Encoding::Codebook(layout) => return layout.set_d(bytes, f16::from_f32(d)),
        Encoding::Trellis(_) => return bytes[0] = trellis::scale_byte(d),
        _ => {}
    }
    let mut block = Block::default();
    block.read(dtype, bytes);
    block.d = f16::from_f32(d);
    block.dmin = f16::from_f32(dmin);
    if grid_and_layout(dtype).0.has_exponent {
        block.scales[0] = d.abs().log2() as i8;
    }
    block.write(dtype, bytes);
}
