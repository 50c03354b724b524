//! How close an artifact is to its source, when it counts as damaged, and how that is said.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Section;

/// In nats. From here on, the source's tokens are typically 40% less likely in the model. Usual sizes stay below 0.1.
const DAMAGED_KLD: f64 = 0.5;

/// The artifact measured against its source, on text that calibration never saw.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Quality {
    /// Mean KL divergence from the source's next-token distribution, in nats.
    pub kld: f64,
    /// The standard error of `kld`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kld_error: Option<f64>,
    pub kld_p99: f64,
    /// The share of positions, from 0 to 1, where both pick the same best token.
    pub top1: f64,
    /// The standard error of `top1`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub top1_error: Option<f64>,
    pub perplexity: f64,
    pub base_perplexity: f64,
    /// The share of MTP drafts accepted, from 0 to 1; null without a head.
    pub mtp_acceptance: Option<f64>,
    pub base_mtp_acceptance: Option<f64>,
    /// How many positions were scored.
    pub tokens: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub long_context: Option<LongContext>,
    /// Only where `kld` is 0.5 or more.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub damage: Option<Damage>,
}

/// The same measures far into a long text, where errors have had time to build up in the recurrent state.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct LongContext {
    /// The length of each sequence, in tokens.
    pub context: usize,
    pub kld: f64,
    /// The standard error of `kld`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kld_error: Option<f64>,
    pub top1: f64,
    /// How many positions were scored.
    pub tokens: usize,
}

/// Where a damaged model departs from its source. Each part was run alone, on the source's input to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Damage {
    /// The KL divergence that the output head causes alone.
    pub output_kld: f64,
    /// The parts with the largest errors, the worst first.
    pub worst: Vec<SectionError>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SectionError {
    pub section: Section,
    /// What it leaves in the residual stream, relative to that.
    pub error: f64,
}

impl Quality {
    pub fn is_damaged(&self) -> bool {
        self.kld >= DAMAGED_KLD
    }

    /// The part that does the most harm, where that was measured.
    pub fn damaged_section(&self) -> Option<Section> {
        let damage = self.damage.as_ref()?;
        if damage.is_in_output(self.kld) { Some(Section::Output) } else { Some(damage.worst.first()?.section) }
    }

    /// Of a damaged model, sentences that say how badly and where.
    pub fn damage_report(&self) -> Option<String> {
        let Self { kld, top1, .. } = self.is_damaged().then_some(self)?;
        let place = self.damage.as_ref().map_or(String::new(), |damage| damage.place(*kld));
        Some(format!(
            "Its KL divergence from the source is {kld:.2}, where a sound model has under 0.1, and it picks another \
             best token {:.0}% of the time.{place}",
            100.0 * (1.0 - top1)
        ))
    }
}

impl Damage {
    fn is_in_output(&self, kld: f64) -> bool {
        self.output_kld >= kld / 2.0
    }

    fn place(&self, kld: f64) -> String {
        if self.is_in_output(kld) {
            return format!(" The damage is mostly in the output head, which alone causes {:.2}.", self.output_kld);
        }
        let describe = |part: &SectionError| format!("{} ({:.0}% off)", part.section, 100.0 * part.error);
        format!(" The damage is worst in: {}.", self.worst.iter().map(describe).collect::<Vec<_>>().join(", "))
    }
}
