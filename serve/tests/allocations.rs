//! A decoding step calls the allocator on no thread. The counts are the whole process's, so this binary has one test.

#[allow(dead_code, reason = "the engine's tests need more of it")]
#[path = "engine/support.rs"]
mod support;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Context, Poll, Wake, Waker};

use fastrand::Rng;
use qconv_convert::synthetic::{Synthetic, tiny, tiny_moe};
use qconv_format::{Architecture, Family};
use qconv_kernels::{Cpu, KvType};
use qconv_serve::engine::{Draft, Engine, EngineConfig, Event, Reply, Request, Usage};
use qconv_serve::sampling::SamplingParams;
use support::{Quantized, config, greedy, load_on, random_ids, run, start};

/// More than one KV block. With the reply it is less than twice that, so its list of tokens grows only at the start.
const PROMPT: usize = 260;
const REPLY: usize = 240;
/// The count starts when every reply has this many tokens, and ends shortly before one of them does.
const WARM: usize = 64;
const LAST: usize = REPLY - 8;

static CALLS: AtomicUsize = AtomicUsize::new(0);
static BYTES: AtomicUsize = AtomicUsize::new(0);
static TOKENS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.fetch_add(1, SeqCst);
        BYTES.fetch_add(layout.size(), SeqCst);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        CALLS.fetch_add(1, SeqCst);
        BYTES.fetch_sub(layout.size(), SeqCst);
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Reads a reply as its waker, and so on the engine's thread. It never falls behind, however busy the machine is.
struct Reader {
    reading: Mutex<Reading>,
    finished: Condvar,
    /// A wake that comes during another is left to that one.
    wakes: AtomicUsize,
}

struct Reading {
    reply: Reply,
    /// At each of its tokens, all replies' tokens so far and the allocator's calls.
    marks: Vec<(usize, usize)>,
    last: Option<Event>,
}

impl Wake for Reader {
    fn wake(self: Arc<Self>) {
        let waker = Waker::from(self.clone());
        let mut is_due = self.wakes.fetch_add(1, SeqCst) == 0;
        while is_due {
            let mut reading = self.reading.lock().unwrap();
            while let Poll::Ready(Some(event)) = reading.reply.poll_recv(&mut Context::from_waker(&waker)) {
                if let Event::Token(_) = event {
                    reading.marks.push((TOKENS.fetch_add(1, SeqCst), CALLS.load(SeqCst)));
                } else {
                    reading.last = Some(event);
                    self.finished.notify_one();
                }
            }
            is_due = self.wakes.fetch_sub(1, SeqCst) > 1;
        }
    }
}

impl Reader {
    fn start(reply: Reply) -> Arc<Self> {
        let reading = Mutex::new(Reading { reply, marks: Vec::with_capacity(REPLY), last: None });
        let reader = Arc::new(Self { reading, finished: Condvar::new(), wakes: 0.into() });
        reader.clone().wake();
        reader
    }

    /// The marks at [`WARM`] and [`LAST`].
    fn finish(&self) -> ((usize, usize), (usize, usize), Usage) {
        let reading = self.finished.wait_while(self.reading.lock().unwrap(), |now| now.last.is_none()).unwrap();
        let Some(Event::Finished { usage, .. }) = reading.last else { panic!("{:?}", reading.last) };
        (reading.marks[WARM], reading.marks[LAST], usage)
    }
}

/// The allocator's calls while all of the replies were in full flow, and the first one's usage.
fn count(engine: &Engine, requests: &[Request]) -> (usize, Usage) {
    let readers = Vec::from_iter(engine.submit(requests.to_vec()).unwrap().into_iter().map(Reader::start));
    let results = Vec::from_iter(readers.iter().map(|reader| reader.finish()));
    let from = results.iter().map(|result| result.0).max().unwrap();
    let to = results.iter().map(|result| result.1).min().unwrap();
    assert!(to.0 >= from.0 + 100, "too few tokens were counted: from {from:?} to {to:?}");
    (to.1 - from.1, results[0].2)
}

/// Which thread gets which task is chance, and a thread sets up its scratch space when it first needs it. So a run may
/// be repeated: what a step allocates shows in every run.
fn assert_no_calls(name: &str, engine: &Engine, requests: &[Request]) -> Usage {
    let mut counts = Vec::new();
    while counts.len() < 5 {
        match count(engine, requests) {
            (0, usage) => return usage,
            (calls, _) => counts.push(calls),
        }
    }
    panic!("{name}: the runs called the allocator {counts:?} times");
}

#[test]
fn a_warm_decoding_step_allocates_nothing_and_an_idle_engine_keeps_no_buffers() {
    let load = |architecture| load_on(Arc::new(Cpu::new(2)), &Quantized::gguf(Synthetic::new(architecture, 7)));
    let engine = |model, drafts, kv_type| start(model, EngineConfig { kv_type, ..config(Draft::Fixed(drafts)) });
    let plain = greedy(&random_ids(&mut Rng::with_seed(1), PROMPT), REPLY);
    let sampled =
        |seed, sampling| Request { sampling: SamplingParams { seed: Some(seed), ..sampling }, ..plain.clone() };
    let as_qwen = SamplingParams { top_k: 20, top_p: 0.95, presence_penalty: 1.5, ..SamplingParams::default() };
    let mixed = [sampled(1, as_qwen), sampled(1, SamplingParams::default()), plain.clone()];
    let alike = [1, 2, 3].map(|seed| sampled(seed, SamplingParams::default()));

    // Drafts read only a part of so large an output head.
    let dense = load(Architecture { vocab_size: 34 * 1024, ..tiny(Family::Qwen35) });
    let mixture = load(tiny_moe());
    let without_head = load(tiny(Family::Qwen2));
    assert_no_calls("greedy", &engine(&mixture, 0, KvType::Bf16), &mixed[2..]);
    assert_no_calls("plain steps together", &engine(&without_head, 0, KvType::Q4), &mixed);
    assert_no_calls("drafts by lookup", &engine(&without_head, 3, KvType::Q8), &mixed[2..]);
    assert_no_calls("drafts with filters", &engine(&dense, 3, KvType::Bf16), &mixed[..1]);
    for (name, model, requests) in [("drafts", &dense, &alike[..1]), ("drafts together", &mixture, &alike[..])] {
        let usage = assert_no_calls(name, &engine(model, 3, KvType::Bf16), requests);
        assert!(usage.accepted > 0 && usage.rejected > 0, "{name}: {usage:?}");
    }

    let (calls, _) = count(&engine(&without_head, 0, KvType::Bf16), &[Request { logprobs: Some(1), ..plain.clone() }]);
    assert!(calls >= LAST - WARM, "log-probabilities are allocated, but only {calls} calls were counted");

    // A reply of one token has no decoding step, and its end shows that the engine has dealt with the reply before.
    let engine = start(&dense, EngineConfig { prompt_cache_memory: Some(0), ..config(Draft::Fixed(3)) });
    let [before, after] = [1, 8].map(|tokens| {
        [tokens, 1].into_iter().for_each(|tokens| drop(run(&engine, &greedy(&plain.prompt[..40], tokens))));
        BYTES.load(SeqCst)
    });
    let logits = 4 * dense.architecture().vocab_size * size_of::<f32>();
    assert!(after < before + logits, "an idle engine holds {} bytes more after decoding", after - before);
}
