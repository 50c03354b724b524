//! The thread that writes an engine's files, in the order in which it is asked to.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use qconv_error::{Context, Result, error};

use super::Store;
use super::names::{Chain, Name};

/// Nothing more is copied while this much waits to be written.
const BACKLOG_BYTES: usize = 64 << 20;

/// The pages of a prefix that are not on disk, by ascending index.
pub(super) type Missing = Vec<(usize, Name)>;

/// A prefix whose pages are to be on disk.
#[derive(Clone)]
pub(super) struct Wanted {
    pub tokens: Arc<[u32]>,
    /// The first page that was computed, not cached. Files from there on are checked, as damage may be the cause.
    pub first_new: usize,
}

pub(super) enum Task {
    /// Records a use of a prefix's pages, and answers which of them must be written.
    Survey(Wanted, Sender<Missing>),
    Page(Name, Vec<u8>),
    Snapshot(Arc<[u32]>, Vec<u8>),
}

impl Task {
    fn bytes(&self) -> usize {
        match self {
            Self::Survey(..) => 0,
            Self::Page(_, bytes) | Self::Snapshot(_, bytes) => bytes.len(),
        }
    }

    fn run(self, Store { folder, model, page_bytes, .. }: &Store) -> io::Result<()> {
        match self {
            Self::Survey(Wanted { tokens, first_new }, answer) => {
                let chain = Chain::new(model, &tokens);
                let pages = (0..chain.whole_pages()).map(|index| (index, chain.page(index)));
                let is_missing = |(index, name): &(usize, Name)| match *index < first_new {
                    true => !folder.touch(name),
                    false => folder.read(name, *page_bytes).is_none(),
                };
                let _ = answer.send(pages.filter(is_missing).collect());
                Ok(())
            }
            Self::Page(name, bytes) => folder.write(&name, &bytes),
            Self::Snapshot(tokens, bytes) => folder.write(&Chain::new(model, &tokens).snapshot(tokens.len()), &bytes),
        }
    }
}

#[derive(Default)]
struct Backlog {
    bytes: usize,
    /// After a failure, tasks are skipped until the engine has something new to save.
    has_failed: bool,
}

#[derive(Default)]
struct Shared {
    backlog: Mutex<Backlog>,
    shrunk: Condvar,
}

pub(super) struct Writer {
    shared: Arc<Shared>,
    thread: Option<(Sender<Task>, JoinHandle<()>)>,
}

impl Writer {
    pub(super) fn start(store: Arc<Store>) -> Result<Self> {
        let shared = Arc::<Shared>::default();
        let (sender, tasks) = mpsc::channel();
        let theirs = shared.clone();
        let thread = thread::Builder::new().name("cache writer".into()).spawn(move || work(&store, &theirs, tasks));
        Ok(Self { shared, thread: Some((sender, thread.context("cannot start the prompt cache's thread")?)) })
    }

    /// Whether it takes more bytes, now or within `patience`.
    pub(super) fn has_room(&self, patience: Duration) -> bool {
        let mut backlog = self.shared.backlog.lock();
        self.shared.shrunk.wait_while_for(&mut backlog, |backlog| backlog.bytes >= BACKLOG_BYTES, patience);
        backlog.bytes < BACKLOG_BYTES
    }

    pub(super) fn has_failed(&self) -> bool {
        self.shared.backlog.lock().has_failed
    }

    pub(super) fn try_again(&self) {
        self.shared.backlog.lock().has_failed = false;
    }

    pub(super) fn send(&self, task: Task) {
        let mut backlog = self.shared.backlog.lock();
        let bytes = task.bytes();
        if self.thread.as_ref().is_some_and(|(sender, _)| sender.send(task).is_ok()) {
            backlog.bytes += bytes;
        }
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.thread.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

fn work(store: &Store, shared: &Shared, tasks: Receiver<Task>) {
    let mut has_warned = false;
    let mut report = |outcome: &io::Result<()>| {
        if let (Err(error), false) = (outcome, has_warned) {
            let folder = store.folder.path().display();
            let warning = error!(
                "cannot write the prompt cache in `{folder}`: {error}; replies are not affected",
                hint = "if the disk is full, free some space or lower --prompt-cache-disk"
            );
            tracing::warn!("{warning}");
        }
        has_warned = outcome.is_err();
    };
    report(&store.folder.tidy());
    for task in tasks {
        let bytes = task.bytes();
        let is_write = !matches!(task, Task::Survey(..));
        let is_skipped = shared.backlog.lock().has_failed;
        let outcome = if is_skipped { Ok(()) } else { task.run(store) };
        if is_write && !is_skipped {
            report(&outcome);
        }
        let mut backlog = shared.backlog.lock();
        backlog.bytes -= bytes;
        backlog.has_failed |= outcome.is_err();
        shared.shrunk.notify_one();
    }
}
