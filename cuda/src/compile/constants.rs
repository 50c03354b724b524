//! A type's row of the table, as the constants that its kernels are compiled with.

use std::fmt::Display;

use qconv_kernels::codebook::{self, Field, Signs};
use qconv_kernels::grid::{self, Levels, Plane, Scales};
use qconv_kernels::solver::{METRIC_SHIFT, MOST_METRIC, ROW_WEIGHTS, TARGETS};
use qconv_kernels::trellis::{Code, SIGNS, TAPS};
use qconv_kernels::{DType, Encoding};

type Constants<'a> = &'a [(&'a str, &'a dyn Display)];

pub(super) fn define(constants: Constants) -> String {
    constants.iter().map(|(name, value)| format!("#define {name} ({value})\n")).collect()
}

/// Without parentheses, for types and lists.
fn spell(constants: Constants) -> String {
    constants.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect()
}

fn list(words: impl IntoIterator<Item = u32>) -> String {
    Vec::from_iter(words.into_iter().map(|word| format!("{word:#x}u"))).join(",")
}

pub(super) fn of_type(dtype: DType) -> String {
    match dtype.encoding() {
        Encoding::F32 | Encoding::Bf16 | Encoding::F16 => {
            define(&[("VALUE_BYTES", &dtype.block_bytes()), ("IS_F16", &u8::from(dtype == DType::F16))])
        }
        Encoding::Grid(layout) => of_blocks(dtype) + &of_grid(layout, dtype.block_len()),
        Encoding::Codebook(layout) => of_blocks(dtype) + &of_codebook(layout),
        Encoding::Trellis(code) => of_blocks(dtype) + &of_rate(code) + &of_trellis(),
    }
}

/// With one of the next three, what `gguf.cuh` asks for.
fn of_blocks(dtype: DType) -> String {
    let table = dtype.level_table().unwrap_or_default().map(i8::cast_unsigned);
    define(&[
        ("BLOCK_LEN", &dtype.block_len()),
        ("BLOCK_BYTES", &dtype.padded_block_bytes()),
        ("GROUP_LEN", &dtype.group_len().min(32)),
        ("IS_TRELLIS", &u8::from(dtype.is_trellis())),
        ("HAS_TABLE", &u8::from(dtype.level_table().is_some())),
    ]) + &spell(&[("LEVEL_TABLE", &list(table.as_chunks().0.iter().copied().map(u32::from_le_bytes)))])
}

fn of_grid(layout: grid::Layout, block_len: usize) -> String {
    let planes = |planes: &[Plane]| {
        let spell = |Plane { at, bits, width, shift }: &Plane| format!("Plane<{at}, {bits}, {width}, {shift}>");
        [0, 1].map(|index| planes.get(index).map_or("NoPlane".into(), spell)).join(", ")
    };
    let grid = layout.grid(block_len);
    let scales = match layout.scales {
        Scales::Absent | Scales::Minimum | Scales::Exponent | Scales::SixBit => planes(&[]),
        Scales::Signed(signed) => planes(signed),
        Scales::Nibbles(at) => planes(&[Plane { at, bits: 8, width: grid.groups(), shift: 0 }]),
    };
    // The kernels take an exponent for `d`.
    let (lowest, highest) = if grid.has_exponent { (1, 1) } else { grid.scale_range };
    define(&[
        ("IS_CODEBOOK", &0),
        ("CODE_BITS", &grid.code_bits),
        ("LEVEL_OFFSET", &if let Levels::Offset(offset) = grid.levels { offset } else { 0 }),
        ("SCALE_BITS", &(u32::from(highest.abs_diff(lowest)) + 1).ilog2()),
        ("LOWEST_SCALE", &lowest),
        ("HAS_MINS", &u8::from(grid.has_mins())),
        ("HAS_EXPONENT", &u8::from(grid.has_exponent)),
    ]) + &spell(&[("LAYOUT", &format!("{}, {}, {scales}", layout.d, planes(layout.codes)))])
}

fn of_codebook(layout: codebook::Layout) -> String {
    let field =
        |Field { at, bits, stride, run, run_stride }| format!("Field<{at}, {bits}, {stride}, {run}, {run_stride}>");
    let (Signs::Each(signs) | Signs::Shared(signs, _)) = layout.signs;
    define(&[
        ("IS_CODEBOOK", &1),
        // The words of a unit: the low bytes of its indices, and its signs.
        ("CODE_BITS", &(layout.vectors() / 4 + usize::from(layout.shared_signs() == 0))),
        ("LEVEL_OFFSET", &0),
        ("SCALE_BITS", &layout.scales.bits),
        ("HAS_MINS", &0),
        ("HAS_EXPONENT", &0),
        ("VECTOR_LEN", &layout.codebook.vector_len),
        ("STEP", &format!("{:?}f", layout.codebook.step)),
        ("SHARED_SIGNS", &layout.shared_signs()),
        ("HAS_PARITY", &u8::from(layout.has_parity())),
    ]) + &spell(&[
        ("ENTRIES", &list(layout.codebook.entries.iter().copied())),
        ("D_FIELD", &field(layout.d)),
        ("LOW_INDICES", &field(layout.low_indices)),
        ("HIGH_INDICES", &field(layout.high_indices)),
        ("SIGNS", &field(signs)),
        ("SCALES", &field(layout.scales)),
    ])
}

fn of_rate(code: Code) -> String {
    let table = if code.bits == 1 { code.levels() } else { code.magnitudes.to_vec() };
    let words = table.as_chunks().0.iter().map(|bytes| u32::from_le_bytes(bytes.map(i8::cast_unsigned)));
    define(&[("CODE_BITS", &code.bits)])
        + &define(
            &["IS_CODEBOOK", "LEVEL_OFFSET", "SCALE_BITS", "LOWEST_SCALE", "HAS_MINS", "HAS_EXPONENT"]
                .map(|name| (name, &0 as _)),
        )
        + &spell(&[("TABLE", &list(words))])
}

/// What all rates share.
pub(super) fn of_trellis() -> String {
    define(&[("TARGETS", &TARGETS), ("METRIC_SHIFT", &METRIC_SHIFT), ("MOST_METRIC", &MOST_METRIC)])
        + &spell(&[
            ("ROTATION_SIGNS", &list(SIGNS.map(u32::from))),
            ("TAPS", &list(TAPS.map(u32::from))),
            ("ROW_WEIGHTS", &ROW_WEIGHTS.map(|weight| format!("{weight:?}f")).join(",")),
        ])
}
