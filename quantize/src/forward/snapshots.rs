//! Saves the streams between two sections, so that an interrupted pass can go on from there.

use std::sync::Arc;
use std::time::{Duration, Instant};

use qconv_error::Result;
use qconv_kernels::Device;

use super::ActivationStore;
use crate::work::Work;

/// A GPU is idle while a snapshot is written, at about a gigabyte a second. This much work between two, for each of
/// their values, keeps that to some 3% of its time.
const GPU_TIME_PER_VALUE: Duration = Duration::from_nanos(120);

pub(crate) struct Snapshots<'a> {
    work: &'a Work,
    device: &'a Arc<dyn Device>,
    /// Tells the passes of one job apart.
    pass: String,
    /// How many sections were done at each snapshot that is on the disk.
    kept: Vec<usize>,
    since: Instant,
}

impl<'a> Snapshots<'a> {
    pub fn new(work: &'a Work, device: &'a Arc<dyn Device>, pass: String) -> Self {
        Self { work, device, pass, kept: Vec::new(), since: Instant::now() }
    }

    fn name(&self, done: usize) -> String {
        format!("{} streams {done}", self.pass)
    }

    /// The latest streams after at most so many sections, and that number. At the start there are none.
    pub fn restore(&mut self, most: usize) -> Result<(usize, Vec<ActivationStore>)> {
        let mut streams = Vec::new();
        let latest = (1..=most).rev().find_map(|done| Some((done, self.work.sealed(&self.name(done))?)));
        let Some((done, mut file)) = latest else { return Ok((0, streams)) };
        while file.limit() > 0 {
            streams.push(ActivationStore::restore(self.device, &mut file, self.work.folder())?);
        }
        self.kept = Vec::from_iter((1..=done).filter(|&done| self.work.folder().join(self.name(done)).exists()));
        Ok((done, streams))
    }

    pub fn save_if_due(&mut self, done: usize, streams: &[ActivationStore]) -> Result<()> {
        let values: usize = streams.iter().map(|stream| stream.rows() * stream.columns()).sum();
        if self.device.memory().is_some() && self.since.elapsed() < GPU_TIME_PER_VALUE.mul_f64(values as f64) {
            return Ok(());
        }
        let mut file = self.work.create(&self.name(done))?;
        streams.iter().try_for_each(|stream| stream.save(&mut file))?;
        file.seal()?;
        self.kept.push(done);
        // The snapshot before the newest stays, as a power cut may yet tear the newest.
        self.discard_all_but(2);
        self.since = Instant::now();
        Ok(())
    }

    pub fn discard_all_but(&mut self, latest: usize) {
        let kept = self.kept.split_off(self.kept.len().saturating_sub(latest));
        std::mem::replace(&mut self.kept, kept).into_iter().for_each(|done| self.work.discard(&self.name(done)));
    }
}
