//! The vision tower's part: what each of its blocks adds for a small fixed image, and the rows that come out.
//!
//! A block's addition is compared, not the stream after it, of which a wrong block can be a small part.

use std::sync::Arc;

use qconv_error::{Result, bail, ensure};
use qconv_format::{LayerSummary, TensorSource};
use qconv_kernels::Inference;

use super::check::{EXPLAINED_SHARE, MOST_NUDGES, TOLERANCE, layer_distance, mismatch};
use super::summarize_rows;
use crate::vision::{Encoding, Grid, Scaled, Tower};

/// Not square, so that rows cannot pass for columns.
const GRID: Grid = Grid { rows: 2, columns: 3 };

/// Holds one block at a time. Empty without a tower that can run, as text is served all the same.
pub(super) fn record(device: Arc<dyn Inference>, source: &dyn TensorSource) -> Result<Vec<LayerSummary>> {
    let Ok(mut tower) = Tower::without_weights(device, source, GRID.tokens()) else { return Ok(Vec::new()) };
    let mut run = Run::begin(tower.hold_embedding(source)?, None)?;
    for block in 0..tower.depth() {
        run.advance(tower.hold_block(source, block)?)?;
    }
    let is_finite = run.stages.iter().flat_map(|stage| &stage.rms).all(|rms| rms.is_finite());
    ensure!(is_finite, "the output of the vision tower is not finite");
    Ok(run.stages)
}

/// Fails at the first part of a loaded tower that is farther from the record than rounding explains. An artifact from
/// before towers were recorded has an empty record, and passes.
pub fn check_tower(tower: &Tower, recorded: &[LayerSummary]) -> Result<()> {
    if recorded.is_empty() {
        return Ok(());
    }
    ensure!(
        recorded.len() == tower.depth() + 2,
        "the manifest's fingerprint does not fit its vision tower",
        hint = "make the artifact again from its source"
    );
    let found = Run::whole(tower, None)?;
    let distances = |other: &[LayerSummary]| {
        Vec::from_iter(found.iter().zip(other).map(|(found, other)| layer_distance(found, other, &(0..GRID.tokens()))))
    };
    let offsets = distances(recorded);
    if offsets.iter().all(|&off| off <= TOLERANCE) {
        return Ok(());
    }
    // As for the language model: rounding repeats itself, and a wrong tower is as steady under a nudge as a right one.
    let nudges = if Run::whole(tower, None)? == found { MOST_NUDGES } else { 0 };
    let moves = (0..nudges).map(|seed| Ok(distances(&Run::whole(tower, Some(seed))?))).collect::<Result<Vec<_>>>()?;
    for (stage, off) in offsets.into_iter().enumerate() {
        let is_rounding = moves.iter().any(|moved| moved[stage].is_finite() && moved[stage] >= EXPLAINED_SHARE * off);
        if off > TOLERANCE && !is_rounding {
            let part = match stage {
                0 => "the vision tower's patch embedding".into(),
                _ if stage > tower.depth() => "the vision tower's merger".into(),
                _ => format!("block {} of the vision tower", stage - 1),
            };
            bail!(mismatch(&tower.device().name(), &part, "recorded with the model", off));
        }
    }
    Ok(())
}

/// The fixed image on its way through a tower.
struct Run {
    encoding: Encoding,
    residual: Vec<f32>,
    /// Each has a row for each token, in which that token's patches stand side by side.
    stages: Vec<LayerSummary>,
}

impl Run {
    fn whole(tower: &Tower, nudge_seed: Option<u64>) -> Result<Vec<LayerSummary>> {
        let mut run = Self::begin(tower, nudge_seed)?;
        (0..tower.depth()).try_for_each(|_| run.advance(tower))?;
        Ok(run.stages)
    }

    fn begin(tower: &Tower, nudge_seed: Option<u64>) -> Result<Self> {
        let encoding = tower.begin(&image(tower, nudge_seed));
        let residual = tower.device().download(encoding.residual())?;
        Ok(Self { stages: vec![summarize(&residual)], encoding, residual })
    }

    fn advance(&mut self, tower: &Tower) -> Result<()> {
        let output = tower.advance(&mut self.encoding)?;
        let residual = tower.device().download(self.encoding.residual())?;
        let added = Vec::from_iter(residual.iter().zip(&self.residual).map(|(after, before)| after - before));
        self.stages.push(summarize(&added));
        self.stages.extend(output.as_deref().map(summarize));
        self.residual = residual;
        Ok(())
    }
}

fn summarize(values: &[f32]) -> LayerSummary {
    summarize_rows(values, values.len() / GRID.tokens())
}

/// The levels are part of the format. With a seed, each goes up or down by one, which is 1 part in 128 of their range
/// about the middle.
fn image(tower: &Tower, nudge_seed: Option<u64>) -> Scaled {
    let mut random = nudge_seed.map(fastrand::Rng::with_seed);
    tower.processor().draw(GRID, |y, x, channel| {
        let level = ((3 * x + 5 * y + x * y / 8 + 85 * channel) % 256) as u8;
        level.saturating_add_signed(random.as_mut().map_or(0, |random| if random.bool() { 1 } else { -1 }))
    })
}
