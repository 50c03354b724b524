//! Operations on rows of activations.

use fastrand::Rng;

use super::{Check, EXACT};
use crate::inputs::{random_matrix, rows_of};

pub(super) fn checks() -> Vec<Check> {
    let ragged = [(1, 1), (3, 37), (2, 5120), (70, 576)].map(|(rows, columns)| {
        Check::new(format!("row operations, {rows} x {columns}"), EXACT, move |device| {
            let random = &mut Rng::with_seed(1);
            let [mut a, b, weight] = [rows, rows, 1].map(|rows| random_matrix(device, random, rows, columns));
            device.add(&mut a, &b);
            device.add(&mut a, &weight);
            device.add(&mut a, &device.zeros(rows, columns));
            let joined = device.join(&device.rms_norm(&a, &weight, 1e-6), &device.swiglu(&a, &b));
            Ok(device
                .download_all(&[&rows_of(device, &joined, (0..rows).rev()), &device.receive(device, &a)?])?
                .concat())
        })
    });
    let large = Check::new("row operations past 65,504", EXACT, |device| {
        let gate = device.upload(1, 6, vec![-1e6, -100.0, -20.0, 0.0, 100.0, 1e6]);
        let up = device.upload(1, 6, vec![1e5, 1e5, 1e5, 1.0, 1.0, 1e-4]);
        Ok(device.download_all(&[&device.swiglu(&gate, &up), &device.rms_norm(&up, &gate, 1e-6)])?.concat())
    });
    ragged.into_iter().chain([large]).collect()
}
