//! The doctor's report.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use qconv_doctor::{Speed, Verdict};
use qconv_format::hash_bytes;
use serde::{Deserialize, Serialize};

/// Keeps the outputs of all checks to a few megabytes.
const MOST_SAMPLED: usize = 16_384;

#[derive(Default, Serialize)]
pub struct Findings {
    pub version: &'static str,
    /// For NVIDIA's, the newest CUDA that it runs.
    pub driver: Option<String>,
    /// For people, one for each backend that has a driver.
    #[serde(skip)]
    pub driver_descriptions: Vec<String>,
    #[serde(rename = "cards")]
    pub gpus: Vec<String>,
    /// Why a GPU, a link or a timing cannot be had.
    pub problems: Vec<String>,
    pub links: Vec<String>,
    pub devices: Vec<DeviceFindings>,
}

#[derive(Default, Serialize)]
pub struct DeviceFindings {
    pub name: String,
    pub free_bytes: Option<usize>,
    pub built_in_kernels: Option<String>,
    pub nvrtc: Option<String>,
    pub checks: Vec<Checked>,
    /// Those that the checks ran inside graphs, by what the driver loaded them from.
    pub kernels_from_cubins: BTreeSet<String>,
    pub kernels_from_ptx: BTreeSet<String>,
    pub speeds: Vec<Speed>,
}

#[derive(Serialize, Deserialize)]
pub struct Checked {
    #[serde(flatten)]
    pub verdict: Verdict,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub outputs: Option<Outputs>,
}

/// What a check computed, as little-endian `f32`, to compare with another run.
#[derive(Serialize, Deserialize)]
pub struct Outputs {
    sha256: String,
    /// In base64. Of a long result, values at even steps.
    sample: String,
}

impl Outputs {
    pub(super) fn of(values: &[f32]) -> Self {
        let bytes = |step| values.iter().step_by(step).flat_map(|value| value.to_le_bytes()).collect::<Vec<u8>>();
        let sample = BASE64_STANDARD.encode(bytes(values.len().div_ceil(MOST_SAMPLED).max(1)));
        Self { sha256: hash_bytes(&bytes(1)), sample }
    }
}
