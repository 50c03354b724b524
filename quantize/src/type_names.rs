//! Types as people name them, which is often by one of llama.cpp's presets.

use qconv_error::{Error, invalid};
use qconv_kernels::DType::{self, *};

/// llama.cpp's names for what qconv does not make, each with the nearest type and about the bits per weight that it
/// comes to on Llama 3.1 8B, by llama.cpp's own table. `None` is not in that table, or below what qconv makes.
const ELSEWHERE: [(&str, DType, Option<f64>); 22] = [
    ("iq1_s", Q2K, None),
    ("iq1_m", Q2K, None),
    ("iq2_xxs", Q2K, None),
    ("iq2_xs", Q2K, None),
    ("iq2_s", Q2K, Some(2.8)),
    ("iq2_m", Q2K, Some(2.9)),
    ("q2_k_s", Q2K, Some(3.0)),
    ("iq3_xxs", Q3K, Some(3.3)),
    ("iq3_xs", Q3K, Some(3.5)),
    ("iq3_s", Q3K, Some(3.7)),
    ("iq3_m", Q3K, Some(3.8)),
    ("q3_k_s", Q3K, Some(3.6)),
    ("q3_k_m", Q3K, Some(4.0)),
    ("q3_k_l", Q3K, Some(4.3)),
    ("mxfp4", Iq4Xs, None),
    ("q4_k_s", Q4K, Some(4.7)),
    ("q4_k_m", Q4K, Some(4.9)),
    ("q4_1", Q4K, Some(5.1)),
    ("q5_k_s", Q5K, Some(5.6)),
    ("q5_k_m", Q5K, Some(5.7)),
    ("q5_1", Q5K, Some(6.0)),
    ("f16", Bf16, Some(16.0)),
];

/// For a name from another tool, the error gives the equivalent.
pub fn parse_type(text: &str) -> Result<DType, Error> {
    let parsed = text.parse::<DType>();
    if let Some(dtype) = parsed.as_ref().ok().filter(|dtype| dtype.can_be_made()) {
        return Ok(*dtype);
    }
    let name = text.to_lowercase();
    // Publishers' own mixes, such as `UD-Q4_K_XL`, are named after their main type.
    let name = name.trim_start_matches("ud-");
    let mix = || DType::made().find(|dtype| name.starts_with(dtype.name())).map(|dtype| (dtype, None));
    let preset = ELSEWHERE.iter().find(|(known, ..)| *known == name).map(|&(_, dtype, bits)| (dtype, bits));
    let cause = match parsed {
        Ok(dtype) => invalid!("qconv reads {dtype}, but cannot make it"),
        Err(_) => invalid!("`{text}` is no type of qconv's"),
    };
    Err(cause.with_hint(match preset.or_else(mix) {
        _ if name.starts_with("trellis") => {
            "the trellis types are trellis1 to trellis6, and `--codec trellis --bits 3.5` chooses a mix of them".into()
        }
        _ if name.starts_with("iq2_x") => "`--codec trellis --bits 2.4` gives about that size".into(),
        Some((dtype, Some(bits))) => {
            format!("--bits {bits} chooses a mix of about that size, and the nearest single type is {dtype}")
        }
        Some((dtype, None)) => format!("the nearest single type is {dtype}, and --size chooses a mix of a given size"),
        None => format!("use one of {}", Vec::from_iter(DType::made().map(DType::name)).join(", ")),
    }))
}
