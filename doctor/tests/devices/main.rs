//! Every device against the reference.

mod counts;
mod cpu;
mod cuda;

use qconv_doctor::{Speed, timings};
use qconv_kernels::Device;

fn speeds(device: &dyn Device, bytes: usize, is_wanted: impl Fn(&str) -> bool) -> Vec<Speed> {
    let mut speeds = Vec::new();
    timings()
        .iter()
        .filter(|timing| is_wanted(&timing.name))
        .for_each(|timing| timing.run(device, bytes, &mut speeds).unwrap());
    speeds
}
