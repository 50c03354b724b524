//! The families of types that allocation chooses from.

use qconv_error::{Error, invalid};
use qconv_format::{Architecture, Section, TensorSpec};
use qconv_kernels::DType;

/// Up to this many bits per weight, the trellis types were measured to do clearly better.
const TRELLIS_WINS_UP_TO: f64 = 5.5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive, parse_err_ty = Error, parse_err_fn = unknown_codec)]
pub enum Codec {
    /// GGUF's block types, which can be exported.
    #[default]
    Gguf,
    /// Trellis-coded weights, which are better at equal size, and which only qconv runs.
    Trellis,
}

fn unknown_codec(text: &str) -> Error {
    invalid!("`{text}` is not a codec", hint = "use gguf or trellis")
}

impl Codec {
    pub(crate) fn of(dtype: DType) -> Self {
        if dtype.is_trellis() { Self::Trellis } else { Self::Gguf }
    }

    /// The types that allocation may give a tensor. One that no trellis type fits gets GGUF's.
    pub(crate) fn candidates(self, spec: &TensorSpec) -> impl Iterator<Item = DType> {
        let takes_trellis = self == Self::Trellis && spec.fits(DType::Trellis4);
        let belongs = move |dtype: DType| dtype.is_trellis() == takes_trellis || dtype <= DType::Q8_0;
        DType::ALL.into_iter().filter(move |&dtype| dtype.is_candidate() && belongs(dtype) && spec.fits(dtype))
    }

    /// The bits per weight of a file that takes at most so many on a GPU, which pads a trellis type's blocks.
    pub fn stored_bits(self, architecture: &Architecture, bits_on_gpu: f64) -> f64 {
        if self == Self::Gguf {
            return bits_on_gpu;
        }
        let smallest = DType::Trellis2;
        let block_len = smallest.block_len();
        let filled = |spec: TensorSpec| spec.columns() as f64 / spec.columns().next_multiple_of(block_len) as f64;
        let least_filled = matrices(architecture).filter(|spec| spec.fits(smallest)).map(filled).fold(1.0, f64::min);
        let scales = 8.0 * (smallest.padded_block_bytes() - smallest.block_bytes()) as f64 / block_len as f64;
        (100.0 * (bits_on_gpu * least_filled - scales)).floor() / 100.0
    }
}

fn matrices(architecture: &Architecture) -> impl Iterator<Item = TensorSpec> {
    architecture.tensors().into_iter().filter(|spec| spec.section != Section::Vision && spec.role.is_quantizable())
}

/// What to tell someone who is about to make this model at this size in GGUF's types.
pub fn trellis_advice(architecture: &Architecture, bits: f64) -> Option<&'static str> {
    let fitting: usize =
        matrices(architecture).filter(|spec| spec.fits(DType::Trellis4)).map(|spec| spec.elements()).sum();
    let all: usize = matrices(architecture).map(|spec| spec.elements()).sum();
    (bits <= TRELLIS_WINS_UP_TO && 2 * fitting > all).then_some(
        "at this size, `quantize --codec trellis` gives a clearly better model, but one that only qconv can run",
    )
}
