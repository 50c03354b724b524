//! The instruction sets that the kernels are compiled for, and the choice among them.

use std::env;

use qconv_error::{Result, invalid};

use super::Portable;
#[cfg(target_arch = "aarch64")]
use super::neon::Neon;
#[cfg(target_arch = "x86_64")]
use super::{amx::Amx, avx2::Avx2, avx2::AvxVnni, avx512::Avx512, avx512::Avx512Vnni, sse::Avx, sse::Ssse3};

/// Names the best instruction set that may be used.
const CAP_VARIABLE: &str = "QCONV_MAX_ISA";

/// An instruction set that this processor has. The fastest come first.
#[derive(Clone, Copy, Debug, strum::IntoStaticStr, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Isa {
    #[cfg(target_arch = "x86_64")]
    Amx(Amx),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512Vnni),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(AvxVnni),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx(Avx),
    #[cfg(target_arch = "x86_64")]
    Ssse3(Ssse3),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
    Portable(Portable),
}

impl Isa {
    const NAMES: &[&str] = <Self as strum::VariantNames>::VARIANTS;

    /// Those within the cap, fastest first; never empty. A cap that [`check_isa_cap`] refuses does not count.
    pub(crate) fn available() -> Vec<Self> {
        let allowed = allowed_names().unwrap_or(Self::NAMES);
        let found = [
            // Detecting it asks Linux for larger signal stacks, which a cap should be able to avoid.
            #[cfg(target_arch = "x86_64")]
            allowed.contains(&"amx").then(Amx::detect).flatten().map(Self::Amx),
            #[cfg(target_arch = "x86_64")]
            Avx512Vnni::detect().map(Self::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            AvxVnni::detect().map(Self::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx::detect().map(Self::Avx),
            #[cfg(target_arch = "x86_64")]
            Ssse3::detect().map(Self::Ssse3),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Self::Neon),
            Some(Self::Portable(Portable)),
        ];
        found.into_iter().flatten().filter(|isa| allowed.contains(&isa.into())).collect()
    }

    pub(crate) fn without_amx(self) -> Self {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Amx(amx) => Self::Avx512Vnni(amx.vectors()),
            _ => self,
        }
    }

    pub(crate) fn without_vnni(self) -> Self {
        match self.without_amx() {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(simd) => Self::Avx512(simd.into()),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(simd) => Self::Avx2(simd.into()),
            isa => isa,
        }
    }

    pub(crate) fn has_fma(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx(_) | Self::Ssse3(_) => false,
            Self::Portable(_) => cfg!(target_arch = "aarch64"),
            _ => true,
        }
    }

    /// Whether [`Simd::dot_pairs`](super::Simd::dot_pairs) beats multiplying floats.
    pub(crate) fn has_fast_pairs(self) -> bool {
        cfg!(target_arch = "x86_64") && !matches!(self, Self::Portable(_))
    }
}

fn allowed_names() -> Result<&'static [&'static str]> {
    let cap = env::var_os(CAP_VARIABLE).unwrap_or_default();
    let cap = cap.to_string_lossy();
    let name = cap.trim().to_ascii_lowercase().replace(['-', '_'], "");
    let first = Isa::NAMES.iter().position(|known| name.is_empty() || *known == name);
    let hint = || format!("unset it, or use one of {}", Isa::NAMES.join(", "));
    let first =
        first.ok_or_else(|| invalid!("{CAP_VARIABLE} is `{cap}`, which is no instruction set", hint = hint()))?;
    Ok(&Isa::NAMES[first..])
}

/// Refuses a `QCONV_MAX_ISA` that names no instruction set.
pub fn check_isa_cap() -> Result<()> {
    allowed_names().map(drop)
}

/// `dispatch!(isa, |simd| body)` compiles `body` once for each kind of vectors, and runs the one that `isa` has.
macro_rules! dispatch {
    (@ $isa:expr, |$simd:ident| $body:expr; $($name:ident $($arch:literal)?),*) => {
        match $isa {
            $($(#[cfg(target_arch = $arch)])?
            $crate::cpu::simd::Isa::$name($simd) => $crate::cpu::simd::Simd::enter($simd, #[inline(always)] || $body),)*
            #[cfg(target_arch = "x86_64")]
            _ => unreachable!("the caller took the extensions away"),
        }
    };
    ($isa:expr, |$simd:ident| $body:expr) => {
        $crate::cpu::simd::dispatch!($isa.without_vnni(), |$simd| $body;)
    };
    ($isa:expr, |$simd:ident| $body:expr; $($more:ident)*) => {
        $crate::cpu::simd::dispatch!(@ $isa, |$simd| $body; $($more "x86_64",)*
            Avx512 "x86_64", Avx2 "x86_64", Avx "x86_64", Ssse3 "x86_64", Neon "aarch64", Portable)
    };
}

/// As [`dispatch!`], for a kernel of integer dot products, which is also compiled with VNNI.
macro_rules! dispatch_dots {
    ($isa:expr, |$simd:ident| $body:expr) => {
        $crate::cpu::simd::dispatch!($isa.without_amx(), |$simd| $body; Avx512Vnni AvxVnni)
    };
}
pub(crate) use {dispatch, dispatch_dots};
