//! What a pull or a publish tells its caller while it works.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Hashing bytes that are already on disk.
    Checking,
    /// Another process is fetching the same file.
    Waiting,
    Downloading,
    /// Checked and in place.
    Done,
}

/// Called from several threads at once.
pub trait Progress: Sync {
    /// `bytes` of the file's `size` have been through this stage. The count goes back when a file starts over.
    fn update(&self, file: &str, stage: Stage, bytes: u64, size: u64);

    /// Like [`update`](Self::update), for a file that is being published.
    fn sent(&self, _file: &str, _bytes: u64, _size: u64) {}

    /// Something went wrong and the work goes on.
    fn warn(&self, message: &str) {
        tracing::warn!("{message}");
    }
}

/// Shows no progress, and logs warnings.
pub struct NoProgress;

impl Progress for NoProgress {
    fn update(&self, _: &str, _: Stage, _: u64, _: u64) {}
}
