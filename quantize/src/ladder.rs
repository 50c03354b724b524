//! Jobs that differ only in their sizes, and so share the importance, the sensitivities and the source's activations.

use qconv_error::Result;
use serde::Serialize;

use crate::Job;
use crate::setup::Setup;

/// One job is a ladder too. The unfinished work of them all is kept beside the first one's destination.
pub(crate) struct Ladder<'a> {
    pub jobs: &'a [Job],
    pub setups: Vec<Setup>,
}

impl<'a> Ladder<'a> {
    pub fn new(jobs: &'a [Job]) -> Result<Self> {
        Ok(Self { jobs, setups: jobs.iter().map(Setup::new).collect::<Result<_>>()? })
    }

    /// What saved work must have been done for.
    pub fn identity(&self) -> impl Serialize {
        Vec::from_iter(self.jobs.iter().zip(&self.setups).map(|(job, setup)| setup.identity(job)))
    }

    /// What tells a size from the others, if there are any.
    pub fn label(&self, index: usize) -> Option<&str> {
        self.jobs[index].destination.file_name()?.to_str().filter(|_| self.jobs.len() > 1)
    }

    /// Each once.
    pub fn warnings(&self) -> Vec<String> {
        let mut all = Vec::new();
        for warning in self.setups.iter().flat_map(|setup| &setup.warnings) {
            if !all.contains(warning) {
                all.push(warning.clone());
            }
        }
        all
    }
}
