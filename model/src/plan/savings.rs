//! What a plan gives up before it shortens the context or leaves layers to the CPU. None of it costs any quality.

use qconv_format::{Architecture, FeedForward};
use serde::Serialize;

use super::{ServingNeeds, Split};

const PARALLEL: usize = 4;
/// Rows of a prompt that a GPU works on at once.
const PIECE_ROWS: usize = 512;
/// Saved recurrent states: a chat needs a few, and gets more only from memory that is left over.
const FEW_SNAPSHOTS: usize = 4;

/// In the order of their cost to the user.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Saving {
    HostEmbedding,
    HalfPieces,
    /// Where a layer does not fit whole, the next GPU takes the rest of its experts, so that no GPU is left part empty.
    SharedExperts,
    QuarterPieces,
    TwoRequests,
    OneRequest,
    TwoSnapshots,
}

impl Saving {
    /// Those that suit the model, and that change nothing that was asked for.
    pub(super) fn possible(architecture: &Architecture, gpus: usize, needs: &ServingNeeds) -> Vec<Self> {
        let has_experts = matches!(architecture.feed_forward, FeedForward::Experts { .. });
        let all = [
            (Self::HostEmbedding, !architecture.tied_embeddings),
            (Self::HalfPieces, needs.prefill_rows.is_none()),
            (Self::SharedExperts, has_experts && gpus > 1 && needs.split == Split::Layer),
            (Self::QuarterPieces, needs.prefill_rows.is_none()),
            (Self::TwoRequests, needs.parallel.is_none()),
            (Self::OneRequest, needs.parallel.is_none()),
            (Self::TwoSnapshots, true),
        ];
        all.into_iter().filter_map(|(saving, is_possible)| is_possible.then_some(saving)).collect()
    }
}

/// The defaults, after some savings.
pub(super) struct Allowance {
    pub parallel: usize,
    pub piece_rows: usize,
    pub snapshots: usize,
}

impl Allowance {
    pub(super) fn after(savings: &[Saving]) -> Self {
        let mut allowance = Self { parallel: PARALLEL, piece_rows: PIECE_ROWS, snapshots: FEW_SNAPSHOTS };
        for saving in savings {
            match saving {
                Saving::HalfPieces => allowance.piece_rows = PIECE_ROWS / 2,
                Saving::QuarterPieces => allowance.piece_rows = PIECE_ROWS / 4,
                Saving::TwoRequests => allowance.parallel = 2,
                Saving::OneRequest => allowance.parallel = 1,
                Saving::TwoSnapshots => allowance.snapshots = 2,
                Saving::HostEmbedding | Saving::SharedExperts => {}
            }
        }
        allowance
    }
}
