//! What the steps of one job share, and how each goes through the model so that it can be resumed.

use std::sync::Arc;
use std::{panic, thread};

use qconv_convert::Imatrix;
use qconv_error::Result;
use qconv_format::{Architecture, Section, TensorSource};
use qconv_kernels::Device;
use qconv_model::streaming::language_sections;

use crate::device_pool::DevicePool;
use crate::forward::{ActivationStore, ReadAhead, Snapshots};
use crate::work::Work;
use crate::{Effort, Event, Progress, Stage};

pub(crate) struct Run<'a> {
    pub device: &'a Arc<dyn Device>,
    pub pool: DevicePool<'a>,
    pub source: &'a dyn TensorSource,
    pub work: &'a Work,
    pub progress: &'a Progress,
    pub effort: Effort,
    pub imatrix: Option<&'a Imatrix>,
    pub measures_importance: bool,
}

impl<'a> Run<'a> {
    pub fn architecture(&self) -> &'a Architecture {
        self.source.architecture()
    }

    /// Calls `step` for each section after the latest snapshot of an interrupted run. It saves its results, which
    /// `is_finished` looks for, and leaves the streams as the next section needs them. `pass` tells the sweeps of one
    /// stage apart. On a GPU, the source that it gets has read the section while the one before it ran.
    pub fn sweep(
        &self,
        stage: Stage,
        pass: &str,
        is_finished: impl Fn(Section) -> bool,
        mut step: impl FnMut(&dyn TensorSource, Section, &mut Vec<ActivationStore>) -> Result<()>,
    ) -> Result<()> {
        let sections = language_sections(self.architecture());
        let total = sections.len();
        let finished = sections.iter().take_while(|&&section| is_finished(section)).count();
        if finished == total {
            return Ok(());
        }
        let mut snapshots = Snapshots::new(self.work, self.device, format!("{stage:?} {pass}"));
        let (start, mut streams) = snapshots.restore(finished)?;
        (self.progress)(Event::Started { stage, done: start, total });
        let is_on_gpu = self.device.memory().is_some();
        let mut source = ReadAhead::new(self.source, None);
        for (&section, done) in sections.iter().zip(1..).skip(start) {
            let next = sections.get(done).copied().filter(|_| is_on_gpu);
            source = thread::scope(|scope| {
                let reading = scope.spawn(|| ReadAhead::new(self.source, next));
                let result = step(&source, section, &mut streams);
                result.map(|()| reading.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
            })?;
            if done < total {
                snapshots.save_if_due(done, &streams)?;
            }
            (self.progress)(Event::Advanced { stage, done, total });
        }
        snapshots.discard_all_but(0);
        Ok(())
    }
}
