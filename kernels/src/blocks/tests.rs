use std::io::Write;
use std::process::{Command, Stdio};

use fastrand::Rng;

use super::*;
use crate::{Cpu, Matrix, Search, Solver};

fn grids() -> impl Iterator<Item = (DType, Grid)> {
    DType::ALL.into_iter().filter_map(|dtype| Some((dtype, dtype.grid()?)))
}

/// Any bytes at all, so long as the values are finite.
fn random_blocks(random: &mut Rng, dtype: DType, count: usize) -> Vec<u8> {
    let blocks = std::iter::repeat_with(|| (0..dtype.block_bytes()).map(|_| random.u8(..)).collect::<Vec<u8>>());
    let finite = blocks.filter(|bytes| decode(dtype, bytes).iter().all(|value| value.is_finite()));
    finite.take(count).flatten().collect()
}

#[test]
fn reading_and_writing_keeps_every_bit_and_stays_within_the_grid() {
    let random = &mut Rng::with_seed(1);
    for (dtype, grid) in grids() {
        let mut block = Block::default();
        let mut written = vec![0xaa; dtype.block_bytes()];
        for bytes in random_blocks(random, dtype, 200).chunks_exact(dtype.block_bytes()) {
            block.read(dtype, bytes);
            block.write(dtype, &mut written);
            assert_eq!(written, bytes, "{dtype}");
            let (lowest, highest) = grid.scale_range;
            assert!(block.scales[..grid.groups()].iter().all(|scale| (lowest..=highest).contains(scale)), "{dtype}");
            assert!(block.mins[..grid.groups()].iter().all(|&min| min <= grid.max_min), "{dtype}");
            assert!(
                block.codes[..grid.block_len].iter().all(|&code| u32::from(code) >> grid.code_bits == 0),
                "{dtype}"
            );
        }
    }
}

#[test]
fn writing_and_reading_keeps_every_field_that_the_grid_allows() {
    let random = &mut Rng::with_seed(2);
    for (dtype, grid) in grids().filter(|(dtype, _)| dtype.can_be_made()).flat_map(|pair| [pair; 200]) {
        let mut block = Block { d: f16::from_f32(random.f32() - 0.5), ..Block::default() };
        if grid.has_mins() {
            block.dmin = f16::from_f32(random.f32());
        }
        block.scales[..grid.groups()].fill_with(|| random.i8(grid.scale_range.0..=grid.scale_range.1));
        block.mins[..grid.groups()].fill_with(|| random.u8(..=grid.max_min));
        block.codes[..grid.block_len].fill_with(|| random.u8(..) >> (8 - grid.code_bits));
        let mut bytes = vec![0; dtype.block_bytes()];
        let mut read = Block::default();
        block.write(dtype, &mut bytes);
        read.read(dtype, &bytes);
        assert_eq!(read, block, "{dtype}");
    }
}

#[test]
fn float_types_round_to_nearest_even() {
    let values = [0.0, -1.5, 1.0 + 1.0 / 256.0, 1.0 + 3.0 / 256.0];
    assert_eq!(decode(DType::F32, &encode_f32(&values)), values);
    assert_eq!(decode(DType::Bf16, &encode_bf16(&values)), [0.0, -1.5, 1.0, 1.0 + 4.0 / 256.0]);
}

/// What the `gguf` Python package makes of `bytes`.
fn decode_with_python(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    const SCRIPT: &str = "import sys, gguf, numpy
blocks = numpy.frombuffer(sys.stdin.buffer.read(), numpy.uint8)
sys.stdout.buffer.write(gguf.dequantize(blocks, gguf.GGMLQuantizationType[sys.argv[1]]).astype('<f4').tobytes())";
    let python = std::env::var_os("QCONV_PYTHON").expect("QCONV_PYTHON names a Python with the gguf package");
    let mut command = Command::new(python);
    command.args(["-c", SCRIPT, &dtype.name().to_uppercase()]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdin.take().unwrap().write_all(bytes).unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "Python failed on {dtype}");
    decode(DType::F32, &output.stdout)
}

#[test]
#[ignore = "needs QCONV_PYTHON"]
fn every_block_type_decodes_bit_for_bit_as_the_gguf_package_does() {
    let random = &mut Rng::with_seed(3);
    let weights = Matrix::on_host(8, 512, (0..4096).map(|_| (random.f32() - 0.5) * random.f32()).collect());
    for dtype in DType::ALL.into_iter().filter(|dtype| dtype.is_quantized() && dtype.gguf().is_some()) {
        let rounded = dtype.can_be_made().then(|| Cpu::new(1).round(&weights, dtype, None, Search::Normal).unwrap());
        let mut bytes = rounded.unwrap_or_default();
        bytes.extend(random_blocks(random, dtype, 500));
        let ours = decode(dtype, &bytes);
        let theirs = decode_with_python(dtype, &bytes);
        assert_eq!(ours.len(), theirs.len(), "{dtype}");
        let differing = ours.iter().zip(&theirs).find(|(ours, theirs)| ours.to_bits() != theirs.to_bits());
        assert_eq!(differing, None, "{dtype}");
    }
}
