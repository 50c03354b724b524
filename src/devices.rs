//! What `--device` names.

use std::str::FromStr;
use std::sync::Arc;

use anyhow::Result;
use qconv_cuda::{Compiler, Cuda, CudaError, LinkReport};
use qconv_kernels::Device;

use crate::output::warn;
use crate::settings;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Choice {
    /// Every card that works, or else the CPU.
    Auto,
    Cpu,
    /// In this order; every card if there is no list.
    Cuda(Option<Vec<usize>>),
}

impl FromStr for Choice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = || format!("`{text}` is not a device\nhint: use auto, cpu, cuda, or cards such as cuda:0,1");
        let lower = text.trim().to_ascii_lowercase();
        let list = match lower.as_str() {
            "auto" => return Ok(Self::Auto),
            "cpu" => return Ok(Self::Cpu),
            "cuda" => return Ok(Self::Cuda(None)),
            other => other.strip_prefix("cuda:").ok_or_else(wrong)?,
        };
        let mut indices = Vec::new();
        for entry in list.split(',').map(str::trim) {
            let index = entry.strip_prefix("cuda:").unwrap_or(entry).parse().map_err(|_| wrong())?;
            if indices.contains(&index) {
                return Err(format!("`{text}` names cuda:{index} twice\nhint: name each card once"));
            }
            indices.push(index);
        }
        Ok(Self::Cuda(Some(indices)))
    }
}

pub fn compiler() -> Result<Arc<Compiler>> {
    Ok(Arc::new(Compiler::new(&settings::home()?)))
}

impl Choice {
    /// None, for the CPU.
    pub fn open_cards(&self) -> Result<Vec<Arc<Cuda>>> {
        let indices = match (self, (*self != Self::Cpu).then(qconv_cuda::cards)) {
            (_, None) | (Self::Auto, Some(Err(CudaError::NoDriver | CudaError::NoCards))) => return Ok(Vec::new()),
            (Self::Auto, Some(Err(error))) => {
                warn(format_args!("using the CPU, because {error}"));
                return Ok(Vec::new());
            }
            (Self::Cuda(Some(indices)), _) => indices.clone(),
            (_, Some(cards)) => (0..cards?.len()).collect(),
        };
        let (compiler, mut cards) = (compiler()?, Vec::new());
        for index in indices {
            match Cuda::open(index, compiler.clone()) {
                Ok(card) => cards.push(Arc::new(card)),
                Err(error) if *self == Self::Auto => warn(format_args!("not using cuda:{index}, because {error}")),
                Err(error) => return Err(error.into()),
            }
        }
        Ok(cards)
    }
}

pub fn free_bytes(card: &Cuda) -> usize {
    card.memory().map_or(0, |memory| memory.free)
}

/// Tests the links between the cards.
pub fn connect(cards: &[Arc<Cuda>]) -> Result<Vec<LinkReport>> {
    let reports = Cuda::connect(&cards.iter().map(Arc::as_ref).collect::<Vec<_>>())?;
    for LinkReport { from, to, .. } in reports.iter().filter(|report| report.is_faulty) {
        warn(format_args!(
            "direct copies from cuda:{from} to cuda:{to} arrive damaged, so they go through the host\n\
             hint: an IOMMU or the board's ACS setting is the usual cause"
        ));
    }
    Ok(reports)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_are_read_in_every_usual_spelling() {
        for text in ["cuda:1,0", "CUDA:1, 0", "cuda:1,cuda:0"] {
            assert_eq!(text.parse(), Ok(Choice::Cuda(Some(vec![1, 0]))), "{text}");
        }
        for text in ["", "gpu", "cuda:", "cuda:0,", "cuda:0,0", "cuda:-1", "cuda0"] {
            assert!(text.parse::<Choice>().is_err(), "{text}");
        }
    }
}
