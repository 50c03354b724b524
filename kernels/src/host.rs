//! The operations that only move a few values, which the CPU and the reference share.

use crate::handles::HostRoutes;
use crate::{Matrix, Recycled, Routes, Routing, Span};

pub(crate) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

pub(crate) fn softmax(scores: &[f32]) -> Recycled<f32> {
    let largest = scores.iter().copied().fold(f32::MIN, f32::max);
    let total: f32 = scores.iter().map(|score| (score - largest).exp()).sum();
    scores.iter().map(|score| (score - largest).exp() / total).collect()
}

/// A matrix whose values are those of the `parts`, one after another.
fn concatenate<'a>(rows: usize, columns: usize, parts: impl Iterator<Item = &'a [f32]>) -> Matrix {
    let mut values = Recycled::with_capacity(rows * columns);
    parts.for_each(|part| values.extend_from_slice(part));
    Matrix::on_host(rows, columns, values.into())
}

pub(crate) fn gather(rows: &[(&Matrix, usize)]) -> Matrix {
    concatenate(rows.len(), rows[0].0.columns(), rows.iter().map(|(matrix, row)| matrix.host_row(*row)))
}

pub(crate) fn join(left: &Matrix, right: &Matrix) -> Matrix {
    let halves = (0..left.rows()).flat_map(|row| [left.host_row(row), right.host_row(row)]);
    concatenate(right.rows(), left.columns() + right.columns(), halves)
}

pub(crate) fn route(logits: &Matrix, active: usize, forced: Option<&[u32]>) -> Routing {
    let mut routes = HostRoutes { active, experts: Recycled::new(), shares: Recycled::new() };
    for row in 0..logits.rows() {
        let logits = logits.host_row(row);
        let mut experts: Recycled<u32> = (0..logits.len() as u32).collect();
        let best_first = |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));
        experts.select_nth_unstable_by(active - 1, best_first);
        experts[..active].sort_unstable_by(best_first);
        let chosen = forced.map_or(&experts[..active], |forced| &forced[row * active..][..active]);
        routes.shares.extend(softmax(&Recycled::from_iter(chosen.iter().map(|&expert| logits[expert as usize]))));
        routes.experts.extend_from_slice(chosen);
    }
    Routing::on_host(routes)
}

pub(crate) fn routes(routing: &Routing) -> Routes {
    let HostRoutes { active, experts, shares } = routing.0.get();
    Routes { active: *active, experts: experts.to_vec(), shares: shares.to_vec() }
}

/// Each row's pages, and its index in its sequence.
pub(crate) fn places<'a>(spans: &[Span<'a>]) -> impl Iterator<Item = (&'a [u32], usize)> {
    spans.iter().flat_map(|span| (span.start..span.start + span.rows).map(|index| (span.pages, index)))
}
