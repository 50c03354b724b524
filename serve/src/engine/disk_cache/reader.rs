//! Finds the longest prefix of a prompt that is on disk, and reads it, on a thread of its own.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SendError, SyncSender};
use std::thread;

use qconv_kernels::PAGE_TOKENS;

use super::Store;
use super::names::Chain;

/// How far a reader goes ahead of the engine.
const READ_AHEAD_BYTES: usize = 16 << 20;
const READ_AHEAD_PAGES: usize = 256;

/// The checked contents of a file.
pub(super) enum Piece {
    Page { index: usize, bytes: Vec<u8> },
    Snapshot { length: usize, bytes: Vec<u8> },
}

/// Pages in order, and then their snapshot if the model needs one. It may end at any point.
/// Dropping it stops the reader.
pub(super) type Load = Receiver<Piece>;

/// Reads what the disk has of `tokens` beyond the first `cached`.
pub(super) fn start(store: Arc<Store>, tokens: Vec<u32>, cached: usize) -> Option<Load> {
    let (sender, receiver) = mpsc::sync_channel((READ_AHEAD_BYTES / store.page_bytes.max(1)).min(READ_AHEAD_PAGES));
    let read = move || {
        let chain = Chain::new(&store.model, &tokens);
        let mut reader = Reader { store: &store, chain, sender, next_page: cached / PAGE_TOKENS };
        // An error means that the engine wants no more.
        let _ = match store.snapshot_bytes {
            Some(bytes) => reader.send_with_snapshot(cached, tokens.len(), bytes),
            None => reader.send_pages(tokens.len() / PAGE_TOKENS).map(drop),
        };
    };
    thread::Builder::new().name("cache reader".into()).spawn(read).ok().map(|_| receiver)
}

struct Reader<'a> {
    store: &'a Store,
    chain: Chain<'a>,
    sender: SyncSender<Piece>,
    next_page: usize,
}

impl Reader<'_> {
    /// Goes on up to page `end`. False if it stopped at one that is missing or damaged.
    fn send_pages(&mut self, end: usize) -> Result<bool, SendError<Piece>> {
        for index in self.next_page..end {
            let Some(bytes) = self.store.folder.read(&self.chain.page(index), self.store.page_bytes) else {
                return Ok(false);
            };
            self.sender.send(Piece::Page { index, bytes })?;
            self.next_page += 1;
        }
        Ok(true)
    }

    /// Sends the latest sound snapshot within `most` tokens that has all of its pages.
    fn send_with_snapshot(&mut self, cached: usize, most: usize, bytes: usize) -> Result<(), SendError<Piece>> {
        let folder = &self.store.folder;
        // One that memory keeps supplying, such as that of a system prompt, is still in use.
        folder.touch(&self.chain.snapshot(cached));
        let missing = (self.next_page..self.chain.whole_pages()).find(|&index| !folder.has(&self.chain.page(index)));
        let mut end = missing.map_or(most + 1, |index| (index + 1) * PAGE_TOKENS);
        while let Some(length) = (cached + PAGE_TOKENS..end).rfind(|&length| folder.has(&self.chain.snapshot(length))) {
            if !self.send_pages(length / PAGE_TOKENS)? {
                end = (self.next_page + 1) * PAGE_TOKENS;
            } else if let Some(bytes) = folder.read(&self.chain.snapshot(length), bytes) {
                return self.sender.send(Piece::Snapshot { length, bytes });
            } else {
                end = length;
            }
        }
        Ok(())
    }
}
