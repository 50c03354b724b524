//! Routing, which never leaves the card. A visit is one token's stay with one of its experts.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use qconv_kernels::{Device, DeviceError, Matrix, Routes, Weights};

use super::linear::Options;
use super::values::count;
use crate::runtime::{Buffer, arguments, lock};
use crate::{Cuda, Program};

/// `Tile` in `tile.cuh`.
const TILE_BYTES: usize = 16;

pub(super) struct Visits {
    count: usize,
    active: usize,
    /// Of the whole layer, and of those the ones that the weights hold.
    all_experts: usize,
    held: usize,
    experts: Buffer,
    shares: Buffer,
    /// By the most rows in a tile.
    tiles: Mutex<BTreeMap<usize, Arc<Tiles>>>,
}

pub(super) struct Tiles {
    pub tiles: Buffer,
    /// The most that any choice of experts needs.
    pub count: usize,
    pub order: Option<Buffer>,
}

impl Visits {
    pub(super) fn tokens(&self) -> usize {
        self.count / self.active
    }

    pub(super) fn per_expert(&self) -> usize {
        self.count / self.all_experts
    }
}

impl Cuda {
    pub(super) fn choose_experts(
        &self,
        logits: &Matrix,
        active: usize,
        forced: Option<&[u32]>,
        held: Range<u32>,
    ) -> Visits {
        let (count, all_experts) = (logits.rows() * active, logits.columns());
        let is_valid = |forced: &[u32]| forced.len() == count && forced.iter().all(|&id| (id as usize) < all_experts);
        assert!(active <= all_experts && forced.is_none_or(is_valid), "the experts to choose");
        let forced = forced.map(|forced| self.card.filled(forced));
        let [experts, shares, tiles] = [4, 4, TILE_BYTES].map(|bytes| self.card.allocate(bytes * count, "routing"));
        let arguments =
            arguments![logits, forced, experts, shares, tiles, all_experts, active, held.start as usize, held.len()];
        self.card.launch((Program::Experts, "route"), [logits.rows(), 1, 1], [32, 1, 1], arguments);
        let tiles = Mutex::new(BTreeMap::from([(1, Arc::new(Tiles { tiles, count, order: None }))]));
        Visits { count, active, all_experts, held: held.len(), experts, shares, tiles }
    }

    pub(super) fn tiles(&self, visits: &Visits, tile_rows: usize) -> Arc<Tiles> {
        let group = || {
            let count = visits.count.min(visits.held + visits.count / tile_rows);
            let [counts, order, tiles] = [4 * visits.held, 4 * visits.count, TILE_BYTES * count]
                .map(|bytes| self.card.allocate(bytes, "routing"));
            let arguments =
                arguments![visits.experts, counts, order, tiles, visits.count, visits.held, tile_rows, count];
            self.card.launch((Program::Experts, "group_visits"), [1, 1, 1], [256, 1, 1], arguments);
            Arc::new(Tiles { tiles, count, order: Some(order) })
        };
        lock(&visits.tiles).entry(tile_rows).or_insert_with(group).clone()
    }

    pub(super) fn read_routes(&self, visits: &Visits) -> Result<Routes, DeviceError> {
        let (mut experts, mut shares) = (vec![0u32; visits.count], vec![0f32; visits.count]);
        self.read(&mut [
            (visits.experts.address(), bytemuck::cast_slice_mut(&mut experts)),
            (visits.shares.address(), bytemuck::cast_slice_mut(&mut shares)),
        ])?;
        experts.iter_mut().filter(|expert| **expert == u32::MAX).for_each(|expert| *expert = 0);
        Ok(Routes { active: visits.active, experts, shares })
    }

    pub(super) fn routed_linear(&self, input: &Matrix, visits: &Visits, weights: &[&Weights]) -> Vec<Matrix> {
        assert!([visits.count, visits.tokens()].contains(&input.rows()), "rows of an expert layer's input");
        let output = |weights: &&Weights| {
            assert_eq!(weights.shape().experts, visits.held, "experts of a layer");
            // No kernel writes the rows of experts that are elsewhere.
            let new = if visits.held < visits.all_experts { Self::zeros } else { Self::matrix };
            new(self, visits.count, weights.shape().rows)
        };
        let outputs: Vec<Matrix> = weights.iter().map(output).collect();
        let options = Options { visits: Some(visits), ..Options::default() };
        self.multiply(input, weights, &outputs.iter().collect::<Vec<_>>(), options);
        outputs
    }

    pub(super) fn combine_experts(&self, experts: &Matrix, visits: &Visits, shared: &Matrix, gate: &Matrix) -> Matrix {
        assert!(experts.rows() == visits.count && count(experts) == visits.active * count(shared), "rows to combine");
        let (output, count) = (self.matrix(shared.rows(), shared.columns()), count(shared));
        let arguments =
            arguments![experts, visits.shares, shared, gate, output, count as u64, shared.columns(), visits.active];
        self.card.launch_for_each((Program::Experts, "combine"), count, arguments);
        output
    }
}
