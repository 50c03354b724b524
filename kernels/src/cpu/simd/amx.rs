//! Intel's AMX, which multiplies tiles of bytes. Its sums are exact integers, so it changes no bit of a result.
//!
//! Stable Rust has no intrinsics for it. The compiler never uses the tile registers, so they keep their contents from
//! one `asm!` to the next.

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, __m512i, _mm512_add_epi32};
use std::marker::PhantomData;
use std::sync::LazyLock;

use super::LANES;
use super::avx512::Avx512Vnni;

/// Sixteen rows of sixteen `i32`, or of sixteen quads of bytes.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Tile(pub(crate) [[i32; LANES]; LANES]);

const ROW_BYTES: usize = 4 * LANES;

/// The proof that this process may use AMX on bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Amx(Avx512Vnni);

/// Linux saves a process's tiles only after it has asked, and refuses if it cannot.
#[cfg(target_os = "linux")]
fn is_permitted() -> bool {
    const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
    const XFEATURE_XTILEDATA: libc::c_long = 18;
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
}

#[cfg(not(target_os = "linux"))]
fn is_permitted() -> bool {
    false
}

/// What `ldtilecfg` reads.
#[derive(Default)]
#[repr(C, align(64))]
struct Shapes {
    palette: [u8; 16],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Amx {
    pub(crate) fn detect() -> Option<Self> {
        const TILE_AND_INT8: u32 = 3 << 24;
        static IS_USABLE: LazyLock<bool> =
            LazyLock::new(|| __cpuid_count(7, 0).edx & TILE_AND_INT8 == TILE_AND_INT8 && is_permitted());
        Avx512Vnni::detect().filter(|_| *IS_USABLE).map(Self)
    }

    pub(crate) fn vectors(self) -> Avx512Vnni {
        self.0
    }

    #[inline(always)]
    pub(crate) fn add(self, a: __m512i, b: __m512i) -> __m512i {
        // SAFETY: `self` holds the proof of AVX-512.
        unsafe { _mm512_add_epi32(a, b) }
    }

    /// Shapes this thread's tiles for dot products of so many quads. Tiles 0 to 3 are sums, 4 and 5 left factors, and
    /// 6 and 7 right ones. A thread has one set of tiles, so it must not hold two results of this.
    pub(crate) fn configure<const QUADS: usize>(self) -> Tiles<QUADS> {
        const { assert!(0 < QUADS && QUADS <= LANES) };
        let mut shapes = Shapes::default();
        shapes.palette[0] = 1;
        shapes.row_bytes[..8].fill(ROW_BYTES as u16);
        shapes.row_bytes[4..6].fill(4 * QUADS as u16);
        shapes.rows[..6].fill(LANES as u8);
        shapes.rows[6..8].fill(QUADS as u8);
        // SAFETY: `self` proves the instruction, and the shapes are valid.
        unsafe { asm!("ldtilecfg [{0}]", in(reg) &raw const shapes, options(nostack, readonly, preserves_flags)) };
        Tiles(PhantomData)
    }
}

/// This thread's tiles, which are not `Send`. No shape is larger than a [`Tile`].
pub(crate) struct Tiles<const QUADS: usize>(PhantomData<*const ()>);

impl<const QUADS: usize> Drop for Tiles<QUADS> {
    /// Tiles in use make every switch of threads save 8 KiB.
    fn drop(&mut self) {
        // SAFETY: `self` proves the instruction.
        unsafe { asm!("tilerelease", options(nostack, nomem, preserves_flags)) };
    }
}

impl Tiles<8> {
    /// The first 8 quads of each row of `signed`, times the 8 quads in each lane of two factors of unsigned bytes.
    #[inline(always)]
    pub(crate) fn dot_bytes(&self, signed: &Tile, unsigned: [&[u8; 8 * ROW_BYTES]; 2], dots: &mut [Tile; 2]) {
        // SAFETY: `self` proves the instructions and the shapes, which the arguments cover.
        unsafe {
            asm!(
                "tileloadd tmm4, [{left} + {stride}]",
                "tileloadd tmm6, [{first} + {stride}]",
                "tileloadd tmm7, [{second} + {stride}]",
                "tilezero tmm0",
                "tilezero tmm1",
                "tdpbsud tmm0, tmm4, tmm6",
                "tdpbsud tmm1, tmm4, tmm7",
                "tilestored [{dots} + {stride}], tmm0",
                "tilestored [{dots} + {stride} + 1024], tmm1",
                left = in(reg) signed, first = in(reg) unsigned[0], second = in(reg) unsigned[1],
                dots = in(reg) dots, stride = in(reg) ROW_BYTES,
                options(nostack, preserves_flags),
            );
        }
    }
}

/// Twice 64 terms of 16 bits, each time as a tile of their unsigned low bytes and one of their signed high bytes.
pub(crate) type SplitTerms = [[Tile; 2]; 2];

impl Tiles<LANES> {
    /// The terms in each row of `left` times those in each lane of `right`. The three `dots` count 1, 2⁸ and 2¹⁶ times.
    #[inline(always)]
    pub(crate) fn dot_split(&self, left: &SplitTerms, right: &SplitTerms, dots: &mut [Tile; 3]) {
        // SAFETY: `self` proves the instructions and the shapes, which the arguments cover.
        unsafe {
            asm!("tilezero tmm0", "tilezero tmm1", "tilezero tmm2", options(nostack, nomem, preserves_flags));
            for (left, right) in left.iter().zip(right) {
                asm!(
                    "tileloadd tmm4, [{left} + {stride}]",
                    "tileloadd tmm6, [{right} + {stride}]",
                    "tdpbuud tmm0, tmm4, tmm6",
                    "tileloadd tmm7, [{right} + {stride} + 1024]",
                    "tdpbusd tmm1, tmm4, tmm7",
                    "tileloadd tmm5, [{left} + {stride} + 1024]",
                    "tdpbssd tmm2, tmm5, tmm7",
                    "tdpbsud tmm1, tmm5, tmm6",
                    left = in(reg) left, right = in(reg) right, stride = in(reg) ROW_BYTES,
                    options(nostack, readonly, preserves_flags),
                );
            }
            asm!(
                "tilestored [{dots} + {stride}], tmm0",
                "tilestored [{dots} + {stride} + 1024], tmm1",
                "tilestored [{dots} + {stride} + 2048], tmm2",
                dots = in(reg) dots, stride = in(reg) ROW_BYTES,
                options(nostack, preserves_flags),
            );
        }
    }
}
