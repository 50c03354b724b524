//! The part of a tensor that a [`Share`] needs.

use std::borrow::Cow;
use std::ops::Range;

use qconv_error::{Result, ensure};
use qconv_format::{Architecture, Role, TensorSource, TensorSpec};
use qconv_kernels::WeightShape;

use crate::Share;

/// Runs of rows and of columns, each side by side. Rows count over all experts.
pub(crate) struct Selection {
    experts: usize,
    rows: Vec<Range<usize>>,
    columns: Vec<Range<usize>>,
}

fn scaled(range: &Range<usize>, size: usize) -> Range<usize> {
    range.start * size..range.end * size
}

impl Selection {
    pub(crate) fn whole(spec: &TensorSpec) -> Self {
        let (rows, columns) = (0..spec.rows(), 0..spec.columns());
        Self { experts: spec.weight_shape().experts, rows: Vec::from([rows]), columns: Vec::from([columns]) }
    }

    /// `None` if the share needs none of the tensor.
    pub(crate) fn of(share: &Share, leads: bool, architecture: &Architecture, spec: &TensorSpec) -> Option<Self> {
        use Role::*;
        let Share { heads, width, experts, .. } = share;
        let attention = architecture.attention;
        let delta = architecture.delta_net;
        let queries = || vec![scaled(heads, attention.head_size * if attention.gated { 2 } else { 1 })];
        let keys = || vec![scaled(&share.kv_heads(architecture), attention.head_size)];
        // Value head `j` reads key head `j % key_heads`, so value heads come in runs as queries and keys do.
        let runs = |more: usize, size: usize| {
            let (key_heads, value_heads) = delta.map_or((1, 0), |delta| (delta.key_heads, delta.value_heads));
            let starts = (0..more * key_heads + value_heads).step_by(key_heads);
            starts.map(|first| scaled(&(first + heads.start..first + heads.end), size)).collect()
        };
        let whole = Self::whole(spec);
        let size = delta.map_or(0, |delta| delta.head_size);
        let (is_needed, selection) = match spec.role {
            Query => (!heads.is_empty(), Self { rows: queries(), ..whole }),
            QueryBias => (!heads.is_empty(), Self { columns: queries(), ..whole }),
            Key | Value => (!heads.is_empty(), Self { rows: keys(), ..whole }),
            KeyBias | ValueBias => (!heads.is_empty(), Self { columns: keys(), ..whole }),
            AttentionOutput => (!heads.is_empty(), Self { columns: vec![scaled(heads, attention.head_size)], ..whole }),
            QueryNorm | KeyNorm | DeltaNorm => (!heads.is_empty(), whole),
            DeltaQkv | DeltaConv => (!heads.is_empty(), Self { rows: runs(2, size), ..whole }),
            DeltaGate => (!heads.is_empty(), Self { rows: runs(0, size), ..whole }),
            DeltaAlpha | DeltaBeta => (!heads.is_empty(), Self { rows: runs(0, 1), ..whole }),
            DeltaDecayRate | DeltaDtBias => (!heads.is_empty(), Self { columns: runs(0, 1), ..whole }),
            DeltaOutput => (!heads.is_empty(), Self { columns: runs(0, size), ..whole }),
            Gate | Up => (!width.is_empty(), Self { rows: vec![width.clone()], ..whole }),
            Down => (!width.is_empty(), Self { columns: vec![width.clone()], ..whole }),
            SharedExpertGate => (!width.is_empty(), whole),
            Router => (!experts.is_empty(), whole),
            ExpertGate | ExpertUp | ExpertDown => {
                let rows = vec![scaled(experts, spec.weight_shape().rows)];
                (!experts.is_empty(), Self { experts: experts.len(), rows, ..whole })
            }
            _ => (share.holds_stream(leads), whole),
        };
        is_needed.then_some(selection)
    }

    pub(crate) fn shape(&self) -> WeightShape {
        let [rows, columns] = [&self.rows, &self.columns].map(|runs| runs.iter().map(Range::len).sum::<usize>());
        WeightShape { experts: self.experts, rows: rows / self.experts, columns }
    }

    /// As stored.
    pub(crate) fn read<'a>(&self, source: &'a dyn TensorSource, spec: &TensorSpec) -> Result<Cow<'a, [u8]>> {
        let dtype = source.dtype(spec);
        let shape = self.shape();
        if shape == spec.weight_shape() {
            return source.read(spec);
        }
        let is_whole_tiles =
            |run: &Range<usize>| [run.start, run.end].iter().all(|row| row.is_multiple_of(dtype.tile_rows()));
        ensure!(self.rows.iter().all(is_whole_tiles), "the split would cut through its {dtype} tiles");
        if let ([rows], true) = (&self.rows[..], shape.columns == spec.columns()) {
            return source.read_rows(spec, rows.clone());
        }
        let is_edge = |column: usize| column.is_multiple_of(dtype.block_len()) || column == spec.columns();
        let is_aligned = |run: &Range<usize>| is_edge(run.start) && is_edge(run.end);
        ensure!(self.columns.iter().all(is_aligned), "the split would cut through its {dtype} blocks");
        let mut bytes = Vec::with_capacity(shape.experts * shape.rows * dtype.row_bytes(shape.columns));
        for rows in &self.rows {
            for row in source.read_rows(spec, rows.clone())?.chunks_exact(dtype.row_bytes(spec.columns())) {
                self.columns
                    .iter()
                    .for_each(|run| bytes.extend(&row[dtype.row_bytes(run.start)..dtype.row_bytes(run.end)]));
            }
        }
        Ok(bytes.into())
    }
}
