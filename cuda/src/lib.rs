//! [`Device`](qconv_kernels::Device) on NVIDIA cards.
//!
//! The driver and NVRTC are loaded at run time, so building needs no toolkit. Operations only record commands, which
//! go to the card together when a result is asked for: as one graph, if the same commands have been seen before.

mod compile;
mod ops;
mod runtime;

use std::sync::Arc;

use compile::Tuning;
pub use compile::{Compiled, Compiler, Program};
use qconv_kernels::DeviceError;
use runtime::{Card, Tables};
pub use runtime::{CardInfo, LinkReport, UsedKernel, cards, driver_version};

/// Why a card cannot be used.
#[derive(Clone, Debug, thiserror::Error)]
pub enum CudaError {
    #[error("there is no NVIDIA driver\nhint: install one, from version 525 on, or use --device cpu")]
    NoDriver,
    #[error(
        "this machine has an NVIDIA card, but no driver for it\n\
         hint: install NVIDIA's, from version 525 on; a container needs to be started with --gpus all"
    )]
    CardWithoutDriver,
    #[error("the NVIDIA driver finds no card\nhint: check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use --device cpu")]
    NoCards,
    #[error(
        "the NVIDIA driver is for CUDA {0}, and 12.0 is the oldest that works\nhint: install one from version 525 on"
    )]
    OldDriver(String),
    #[error("the NVIDIA driver fails: {0}\nhint: check `nvidia-smi`, or use --device cpu")]
    Driver(String),
    #[error("there is no cuda:{index}; the cards are {cards}\nhint: give --device one of those")]
    NoSuchCard { index: usize, cards: String },
    #[error("{0} is older than Pascal (sm_60)\nhint: use --device cpu")]
    OldCard(String),
    #[error("the kernels for sm_{capability} need NVRTC, and {problem}\nhint: {fix}")]
    NoCompiler { capability: u32, problem: String, fix: String },
    #[error(
        "NVRTC cannot compile the kernels for {program}:\n{log}\nhint: report this, with the output of `qconv doctor`"
    )]
    Compile { program: String, log: String },
    #[error("cannot write compiled kernels to `{folder}`: {reason}\nhint: name another folder")]
    Unwritable { folder: String, reason: String },
    #[error("QCONV_TUNING has `{entry}`\nhint: unset it, or give NAME=VALUE,... from {known}")]
    WrongTuning { entry: String, known: String },
    #[error(transparent)]
    Device(#[from] DeviceError),
}

/// One card, with a stream of its own. A failure is reported once, to whoever asks for a result next.
pub struct Cuda {
    card: Arc<Card>,
    tables: Tables,
    tuning: Tuning,
}

impl Cuda {
    /// Fails unless kernels can be loaded.
    pub fn open(index: usize, compiler: Arc<Compiler>) -> Result<Self, CudaError> {
        let all = cards()?;
        let Some(info) = all.get(index) else {
            let cards = all.iter().map(CardInfo::to_string).collect::<Vec<_>>().join(", ");
            return Err(CudaError::NoSuchCard { index, cards });
        };
        if info.capability < 60 {
            return Err(CudaError::OldCard(info.to_string()));
        }
        let tuning = compiler.tuning.clone();
        Ok(Self { card: Arc::new(Card::open(info.clone(), compiler)?), tables: Tables::default(), tuning })
    }

    pub fn info(&self) -> &CardInfo {
        &self.card.info
    }

    /// For checks: from now on every kernel runs inside a graph, and a graph that cannot be made is a failure.
    pub fn always_use_graphs(&self) {
        self.card.always_use_graphs();
    }

    /// The kernels that it has loaded so far.
    pub fn used_kernels(&self) -> Vec<UsedKernel> {
        self.card.used_kernels()
    }

    /// Tests the way from each card to each other with a known pattern, and uses peer access wherever that passes.
    /// Cards that were never connected copy through the host.
    pub fn connect(cards: &[&Self]) -> Result<Vec<LinkReport>, DeviceError> {
        let pairs = cards.iter().flat_map(|from| cards.iter().map(move |to| (&from.card, &to.card)));
        pairs.filter(|(from, to)| !Arc::ptr_eq(from, to)).map(|(from, to)| runtime::connect(from, to)).collect()
    }
}
