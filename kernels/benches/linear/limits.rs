//! What the processor can do at best, to hold the kernels' speeds against.

use std::hint::black_box;
use std::time::Instant;

use crate::cpu::pool::Pool;
use crate::cpu::simd::{Isa, LANES, Simd, Width, dispatch, dispatch_dots};

/// Several times any cache.
const READ_BYTES: usize = 512 << 20;
const STEPS: usize = 1 << 20;

/// The best of a few runs, in seconds.
fn least_seconds(run: impl Fn()) -> f64 {
    let once = |_| {
        let began = Instant::now();
        run();
        began.elapsed().as_secs_f64()
    };
    (0..4).map(once).fold(f64::INFINITY, f64::min)
}

pub(crate) struct Processor {
    pub(crate) isa: Isa,
    pub(crate) pool: Pool,
}

impl Processor {
    /// Bytes a second that all threads read from memory, in the best of several patterns.
    pub(crate) fn read_bandwidth(&self) -> std::io::Result<f64> {
        let mut memory = memmap2::MmapMut::map_anon(READ_BYTES)?;
        // As the weights do.
        #[cfg(target_os = "linux")]
        let _ = memory.advise(memmap2::Advice::HugePage);
        self.pool.chunks_mut(&mut memory, 8 << 20, |_, bytes| bytes.fill(1));
        let shares: Vec<&[u8]> = memory.chunks(READ_BYTES.div_ceil(self.pool.threads())).collect();
        let seconds = [1, 2, 4, 8].map(|streams| {
            least_seconds(|| {
                self.pool.run(shares.len(), |share| dispatch!(self.isa, |simd| read(simd, shares[share], streams)));
            })
        });
        Ok(READ_BYTES as f64 / seconds.into_iter().fold(f64::INFINITY, f64::min))
    }

    /// Operations a second on values in registers, two for each multiply-add: of `f32`, and of small integers.
    pub(crate) fn arithmetic_limits(&self) -> [f64; 2] {
        let threads = self.pool.threads();
        let rate = |terms: usize, run: &(dyn Fn() + Sync)| {
            (2 * STEPS * terms * threads) as f64 / least_seconds(|| self.pool.run(threads, |_| run()))
        };
        // It takes enough sums to hide the latency, and few enough to stay in registers. Processors differ in both.
        let floats = [
            rate(6 * LANES, &|| dispatch!(self.isa, |simd| multiply_floats::<_, 6>(simd))),
            rate(12 * LANES, &|| dispatch!(self.isa, |simd| multiply_floats::<_, 12>(simd))),
        ];
        let bytes = [
            rate(4 * 4 * LANES, &|| dispatch_dots!(self.isa, |simd| multiply_bytes::<_, 4>(simd))),
            rate(12 * 4 * LANES, &|| dispatch_dots!(self.isa, |simd| multiply_bytes::<_, 12>(simd))),
        ];
        [floats, bytes].map(|[few, many]| few.max(many))
    }
}

/// Walks `streams` equal parts side by side.
#[inline(always)]
fn read<S: Simd>(simd: S, bytes: &[u8], streams: usize) {
    let lines = bytes.as_chunks().0;
    let mut seen = simd.splat_int(0);
    let length = lines.len() / streams;
    for index in 0..length {
        for stream in 0..streams {
            let line = &lines[stream * length + index];
            simd.prefetch(line.as_ptr().wrapping_add(2048));
            seen = simd.or(seen, simd.load_bytes(line));
        }
    }
    black_box(seen);
}

#[inline(always)]
fn multiply_floats<S: Simd, const SUMS: usize>(simd: S) {
    let factor = black_box(simd.splat(0.5));
    let mut sums = black_box([simd.splat(1.0); SUMS]);
    for _ in 0..STEPS {
        for sum in &mut sums {
            *sum = simd.mul_add(*sum, factor, factor);
        }
    }
    black_box(sums);
}

#[inline(always)]
fn multiply_bytes<S: Simd, const SUMS: usize>(simd: S) {
    let (codes, inputs) = black_box((simd.splat_int(1), [[1; SUMS]; 64]));
    let mut sums = [simd.splat_int(0); SUMS];
    for step in 0..STEPS {
        for (sum, &quad) in sums.iter_mut().zip(&inputs[step % inputs.len()]) {
            *sum = simd.dot_step(*sum, codes, quad, Width::Narrow);
        }
    }
    black_box(sums);
}
