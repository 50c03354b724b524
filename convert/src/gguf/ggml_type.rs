//! ggml's tensor types: those in qconv's table, and the names of the rest.

use qconv_kernels::DType;

/// A ggml type number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct GgmlType(pub u32);

#[rustfmt::skip]
const MAINLINE: [(u32, &str); 13] = [
    (9, "q8_1"), (15, "q8_k"), (24, "i8"), (25, "i16"), (26, "i32"), (27, "i64"), (28, "f64"), (34, "tq1_0"),
    (35, "tq2_0"), (40, "nvfp4"), (41, "q1_0"), (42, "q2_0"), (43, "f8_e4m3"),
];

/// ik_llama.cpp's own. Those with `_r4` and the like have several rows interleaved.
#[rustfmt::skip]
const OF_IK: [(u32, &str); 48] = [
    (133, "q6_0"), (134, "iq1_bn"), (135, "iq2_bn"), (137, "iq2_k"), (138, "iq3_k"), (139, "iq4_k"), (140, "iq5_k"),
    (141, "iq6_k"), (144, "iq4_ks"), (145, "iq2_ks"), (146, "iq4_kss"), (151, "q8_kv"), (152, "iq5_ks"),
    (153, "iq2_kt"), (154, "iq3_kt"), (155, "iq4_kt"), (156, "iq3_ks"), (157, "iq2_kl"), (158, "iq1_kt"),
    (202, "q4_0_r8"), (206, "q5_0_r4"), (208, "q8_0_r8"), (210, "q2_k_r4"), (211, "q3_k_r4"), (212, "q4_k_r4"),
    (213, "q5_k_r4"), (214, "q6_k_r4"), (216, "iq2_xxs_r4"), (217, "iq2_xs_r4"), (218, "iq3_xxs_r4"),
    (219, "iq1_s_r4"), (220, "iq4_nl_r4"), (221, "iq3_s_r4"), (222, "iq2_s_r4"), (223, "iq4_xs_r8"),
    (229, "iq1_m_r4"), (230, "bf16_r16"), (233, "q6_0_r4"), (335, "iq2_bn_r4"), (337, "iq2_k_r4"), (338, "iq3_k_r4"),
    (339, "iq4_k_r4"), (340, "iq5_k_r4"), (344, "iq4_ks_r4"), (352, "iq5_ks_r4"), (353, "mxfp4_r8"),
    (398, "q8_kv_r8"), (399, "q8_k_r8"),
];

impl GgmlType {
    pub fn dtype(self) -> Option<DType> {
        DType::ALL.into_iter().find(|dtype| dtype.gguf().is_some_and(|ids| ids.tensor == self.0))
    }

    pub fn name(self) -> String {
        let among = |names: &[(u32, &'static str)]| names.iter().find(|(number, _)| *number == self.0).map(|it| it.1);
        match (self.dtype().map(DType::name).or(among(&MAINLINE)), among(&OF_IK)) {
            (Some(name), _) => name.into(),
            (_, Some(name)) => format!("ik_llama.cpp's {name}"),
            _ => format!("type number {}", self.0),
        }
    }
}
