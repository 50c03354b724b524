//! The engine on emulated CUDA cards.

mod faults;
mod memory;
mod splits;
mod steps;
mod vision;

use std::sync::Arc;

use qconv_cuda::Cuda;
use qconv_kernels::Cpu;

use crate::placement::Devices;

/// The cards with their links tested, and then a CPU.
fn connected(cards: Vec<Cuda>) -> Devices {
    Cuda::connect(&cards.iter().collect::<Vec<_>>()).unwrap();
    cards.into_iter().map(|card| Arc::new(card) as _).chain([Arc::new(Cpu::new(1)) as _]).collect()
}
