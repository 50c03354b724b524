//! Rounds the model layer by layer, with GPTQ (Frantar et al. 2022, arXiv:2210.17323) in its LDLQ form: the Cholesky
//! factor is that of the Hessian itself, not of its inverse.
//!
//! Streams of activations go through the model: the source's, and for each size that of the model as rounded so far.
//! The source's goes through the source's own weights, so it is the same for every size. For each input of some
//! matrices:
//!
//! 1. `layer.rs` or `experts.rs` gathers the input from the source's stream and from one size's.
//! 2. `hessian.rs` sums the Hessian, has the device make its Cholesky factor, and moves the weights so that they make
//!    up for the difference between the streams (asymmetric calibration).
//! 3. `matrix.rs` hands the weights and the factor to [`Solver::round_gptq`](qconv_kernels::Solver::round_gptq),
//!    which feeds each column's error forward. The module `qconv_kernels::solver` says where.
//! 4. For attention's queries and keys, `heads.rs` also feeds errors from row to row.
//!
//! At the lowest effort there are no streams, and each weight is rounded to nearest, weighted by the imatrix.

mod experts;
mod heads;
mod hessian;
mod layer;
mod matrix;
mod rounder;
mod stored;

use qconv_error::Result;
use qconv_format::{Section, TensorSource};

use crate::forward::{ActivationStore, Batches};
use crate::run::Run;
use crate::transform::Examined;
use crate::types::Types;
use crate::weights::SourceWeights;
use crate::work::Work;
use crate::{Effort, Stage};
pub(crate) use experts::VISITS_AT_ONCE;
pub(crate) use hessian::MAX_HELD_OUT;
use layer::Original;
use rounder::Rounder;
pub(crate) use stored::Stored;

/// One model to make.
pub(crate) struct Size<'a> {
    /// Its place in the ladder, and its name if there are others.
    pub index: usize,
    pub label: Option<&'a str>,
    pub work: &'a Work,
    pub types: &'a Types,
}

/// Leaves every section's tensors in each size's work folder, for [`Stored`] to read.
pub(crate) fn round_models(run: &Run, sizes: &[Size], sequences: &[Vec<u32>]) -> Result<()> {
    let batches = &Batches::new(run.device, sequences, run.work.folder());
    let pass = Vec::from_iter(sizes.iter().map(|size| size.index.to_string())).join("+");
    let is_finished = |section| sizes.iter().all(|size| Stored::is_finished(size.work, section));
    run.sweep(Stage::Rounding, &pass, is_finished, |source, section, streams| {
        if run.effort != Effort::Fast && section != Section::Embedding {
            return with_gptq(run, batches, sizes, source, section, streams);
        }
        let examined = Examined::new(run, section, SourceWeights { source, layer: None })?;
        for size in sizes.iter().filter(|size| !Stored::is_finished(size.work, section)) {
            let prepared = examined.prepare(size.types);
            let mut rounder = Rounder::new(run, batches, size, &prepared)?;
            rounder.without_gptq()?;
            rounder.finish()?;
        }
        // A table that is only looked up has no inputs to learn from, and is where the streams begin.
        if run.effort != Effort::Fast {
            streams.push(batches.embed(source)?);
            for size in sizes {
                streams.push(batches.embed(&Stored::of_sections(source, size.work, &[section])?)?);
            }
        }
        Ok(())
    })
}

fn with_gptq(
    run: &Run,
    batches: &Batches,
    sizes: &[Size],
    source: &dyn TensorSource,
    section: Section,
    streams: &mut [ActivationStore],
) -> Result<()> {
    let (stream, rounded) = streams.split_first_mut().expect("the streams begin at the embedding");
    let mut unfinished = Vec::new();
    for (size, stream) in sizes.iter().zip(rounded) {
        match Stored::is_finished(size.work, section) {
            // An interrupted run got further than its streams were saved. Nothing reads them after the MTP head.
            true if section == Section::Mtp => {}
            true => batches
                .advance(&batches.load(&Stored::of_sections(source, size.work, &[section])?, section)?, stream)?,
            false => unfinished.push((size, stream)),
        }
    }
    let exact = batches.load(source, section)?;
    if unfinished.is_empty() {
        return batches.advance(&exact, stream);
    }
    let examined = Examined::new(run, section, SourceWeights { source, layer: exact.layer.as_ref() })?;
    let prepared = Vec::from_iter(unfinished.iter().map(|(size, _)| examined.prepare(size.types)));
    let mut rounders = Vec::new();
    for ((size, stream), prepared) in unfinished.into_iter().zip(&prepared) {
        rounders.push((Rounder::new(run, batches, size, prepared)?, stream));
    }
    match &exact.layer {
        Some(layer) => Original { batches, source, section, layer, stream }.round_layer(&mut rounders)?,
        None => {
            batches.advance(&exact, stream)?;
            for (rounder, rounded) in &mut rounders {
                batches.advance(&exact, rounded)?;
                rounder.output_head(stream, rounded)?;
            }
        }
    }
    rounders.into_iter().try_for_each(|(rounder, _)| rounder.finish())
}
