//! The families of types that allocation chooses from.

use qconv_error::{Error, invalid};
use qconv_format::{Architecture, TensorSpec};
use qconv_kernels::DType;
use qconv_model::plan::Sizes;

/// In bits per weight. Above it, the widest trellis type is soon too narrow for the sensitive matrices.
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

    /// Refuses a type of the other codec.
    pub fn check_type(self, dtype: DType) -> Result<(), Error> {
        if Self::of(dtype) == self {
            return Ok(());
        }
        let types = if self == Self::Trellis { "from trellis2 to trellis6" } else { "such as q4_k" };
        Err(invalid!(
            "{dtype} is not a type of --codec {self}",
            hint = "give a size such as --bits 4, or a type {types}, or leave out --codec"
        ))
    }

    /// The types that allocation may give a tensor. One that no trellis type fits gets GGUF's.
    pub(crate) fn candidates(self, spec: &TensorSpec) -> impl Iterator<Item = DType> {
        let takes_trellis = self == Self::Trellis && spec.fits(DType::Trellis4);
        let belongs = move |dtype: DType| dtype.is_trellis() == takes_trellis || dtype <= DType::Q8_0;
        DType::ALL.into_iter().filter(move |&dtype| dtype.is_candidate() && belongs(dtype) && spec.fits(dtype))
    }

    /// What the planner takes for a model of so many bits per weight.
    pub fn sizes(self) -> fn(f64) -> Sizes<'static> {
        if self == Self::Trellis { Sizes::TrellisBits } else { Sizes::Bits }
    }
}

/// What to tell someone who is about to make this model at this size in GGUF's types.
pub fn trellis_advice(architecture: &Architecture, bits: f64) -> Option<String> {
    let matrices = architecture.tensors().into_iter().filter(|spec| spec.role.is_quantizable());
    let fitting: usize = matrices.clone().filter(|spec| spec.fits(DType::Trellis4)).map(|spec| spec.elements()).sum();
    let all: usize = matrices.map(|spec| spec.elements()).sum();
    (bits <= TRELLIS_WINS_UP_TO && 2 * fitting > all).then(|| {
        format!("at {bits:.2} bits per weight, `quantize --codec trellis` is clearly better, but only qconv runs it")
    })
}
