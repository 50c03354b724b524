//! A CPU that a test can watch, pause and break.

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};

use qconv_error::Error;
use qconv_kernels::vision::VisionOps;
use qconv_kernels::*;

/// Sees the tokens of each pass, the MTP head's too, and may spoil their embeddings or panic.
type EmbedHook = dyn Fn(&[u32], &mut [f32]) + Send + Sync;

pub struct Probe {
    cpu: Cpu,
    hook: Box<EmbedHook>,
    /// How often each weight was multiplied, by its address.
    pub reads: Mutex<HashMap<usize, u64>>,
    /// The most groups that the output head was read in part for.
    pub most_groups: Mutex<usize>,
    /// Weights with this many outputs give NaNs in their first row of results.
    pub broken_rows: Mutex<Option<usize>>,
}

impl Probe {
    pub fn new(hook: impl Fn(&[u32], &mut [f32]) + Send + Sync + 'static) -> Arc<Self> {
        let (reads, most_groups, broken_rows) = Default::default();
        Arc::new(Self { cpu: Cpu::new(1), hook: Box::new(hook), reads, most_groups, broken_rows })
    }

    fn count(&self, weights: &[&Weights]) {
        let mut reads = self.reads.lock().unwrap();
        weights.iter().for_each(|&weights| *reads.entry(std::ptr::from_ref(weights).addr()).or_default() += 1);
    }
}

/// Holds each pass at its start. Dropping it lets all of them through.
pub struct Turnstile {
    arrivals: Receiver<Vec<u32>>,
    permits: Sender<()>,
}

impl Turnstile {
    pub fn new() -> (Self, Arc<Probe>) {
        Self::before(|_, _| ())
    }

    /// The hook gets each pass that has been let through.
    pub fn before(hook: impl Fn(&[u32], &mut [f32]) + Send + Sync + 'static) -> (Self, Arc<Probe>) {
        let (announce, arrivals) = mpsc::channel();
        let (permits, permitted) = mpsc::channel();
        let permitted = Mutex::new(permitted);
        let probe = Probe::new(move |tokens, embeddings| {
            if announce.send(tokens.to_vec()).is_ok() {
                let _ = permitted.lock().unwrap().recv();
            }
            hook(tokens, embeddings);
        });
        (Self { arrivals, permits }, probe)
    }

    /// Waits for a pass to arrive, and gives its tokens.
    pub fn held(&self) -> Vec<u32> {
        self.arrivals.recv().unwrap()
    }

    /// Lets the held pass go, and holds the next.
    pub fn next(&self) -> Vec<u32> {
        self.permits.send(()).unwrap();
        self.held()
    }
}

macro_rules! pass_on {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $output:ty)?;)*) => {
        $(fn $name(&self, $($argument: $type),*) $(-> $output)? { self.cpu.$name($($argument),*) })*
    };
}

impl Inference for Probe {
    fn embed(&self, table: &Weights, tokens: &[u32]) -> Matrix {
        let rows = self.cpu.embed(table, tokens);
        let mut values = self.download(&rows).unwrap();
        (self.hook)(tokens, &mut values);
        self.upload(rows.rows(), rows.columns(), values)
    }

    fn linear(&self, input: &Matrix, weights: &[&Weights]) -> Vec<Matrix> {
        self.count(weights);
        let mut outputs = self.cpu.linear(input, weights);
        let broken = *self.broken_rows.lock().unwrap();
        for output in outputs.iter_mut().filter(|output| Some(output.columns()) == broken) {
            let mut values = self.download(output).unwrap();
            values[0] = f32::NAN;
            *output = self.upload(output.rows(), output.columns(), values);
        }
        outputs
    }

    fn expert_linear(&self, input: &Matrix, routing: &Routing, weights: &[&Weights]) -> Vec<Matrix> {
        self.count(weights);
        self.cpu.expert_linear(input, routing, weights)
    }

    fn linear_groups(&self, input: &Matrix, weights: &Weights, groups: &[u32]) -> Matrix {
        let mut most = self.most_groups.lock().unwrap();
        *most = groups.len().max(*most);
        self.cpu.linear_groups(input, weights, groups)
    }

    pass_on! {
        fn name() -> String;
        fn numerics() -> String;
        fn cache_copies() -> Option<&dyn cache_copies::CacheCopies>;
        fn vision() -> Option<&dyn VisionOps>;
        fn upload(rows: usize, columns: usize, values: Vec<f32>) -> Matrix;
        fn download(matrix: &Matrix) -> Result<Vec<f32>, Error>;
        fn load(shape: WeightShape, dtype: DType, precision: Precision, bytes: &[u8]) -> Result<Weights, Error>;
        fn gather(rows: &[(&Matrix, usize)]) -> Matrix;
        fn join(left: &Matrix, right: &Matrix) -> Matrix;
        fn add(sum: &mut Matrix, addend: &Matrix);
        fn rms_norm(input: &Matrix, weight: &Matrix, eps: f32) -> Matrix;
        fn swiglu(gate: &Matrix, up: &Matrix) -> Matrix;
        fn route(logits: &Matrix, active: usize, forced: Option<&[u32]>) -> Routing;
        fn routes(routing: &Routing) -> Result<Routes, Error>;
        fn combine(experts: &Matrix, routing: &Routing, shared: &Matrix, shared_gate: &Matrix) -> Matrix;
        fn kv_cache(shape: AttentionShape, kv_type: KvType, pages: usize) -> Result<KvCache, Error>;
        fn copy_page(cache: &mut KvCache, from: u32, to: u32);
        fn attention(inputs: &AttentionInputs, cache: &mut KvCache, spans: &[Span]) -> Matrix;
        fn store_keys(inputs: &KeyInputs, cache: &mut KvCache, spans: &[Span]);
        fn recurrent_cache(shape: DeltaShape, slots: usize) -> Result<RecurrentCache, Error>;
        fn copy_slot(cache: &mut RecurrentCache, from: usize, to: usize);
        fn delta_net(inputs: &DeltaInputs, cache: &mut RecurrentCache, spans: &[Span]) -> Matrix;
        fn accept(cache: &mut RecurrentCache, slot: usize, rows: usize);
    }
}
