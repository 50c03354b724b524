//! How the caller learns what is going on.

use std::fmt::Display;

use qconv_error::Error;
use qconv_format::Architecture;
use qconv_model::plan::MemoryPlan;

pub trait Observer {
    fn note(&self, message: &dyn Display);

    fn warn(&self, warning: &dyn Display);

    /// Warns that `auto` takes the CPU on a machine that has a GPU.
    fn fell_back_to_cpu(&self, warning: Error);

    /// A model is about to be loaded on GPUs in this way.
    fn planned(&self, architecture: &Architecture, plan: &MemoryPlan);

    /// Follows work that counts bytes done and bytes in all. It is dropped when the work ends.
    fn byte_progress(&self, activity: &'static str) -> Box<dyn Fn(u64, u64) + Sync>;

    /// Follows the files of one download. It is dropped when that ends.
    fn download_progress(&self) -> Box<dyn qconv_hub::Progress>;
}

/// For a look at the devices ahead of the real choice, which says all that there is to say.
pub(crate) struct Silent;

impl Observer for Silent {
    fn note(&self, _: &dyn Display) {}

    fn warn(&self, _: &dyn Display) {}

    fn fell_back_to_cpu(&self, _: Error) {}

    fn planned(&self, _: &Architecture, _: &MemoryPlan) {}

    fn byte_progress(&self, _: &'static str) -> Box<dyn Fn(u64, u64) + Sync> {
        Box::new(|_, _| {})
    }

    fn download_progress(&self) -> Box<dyn qconv_hub::Progress> {
        Box::new(qconv_hub::NoProgress)
    }
}
