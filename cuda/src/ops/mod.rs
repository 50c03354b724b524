//! The operations, each as the launches of its kernels.

mod attention;
mod cache_copies;
mod delta_net;
mod experts;
mod linear;
mod rotation;
mod routing;
mod rows;
mod sampling;
mod solver;
mod tiling;
mod values;
mod vision;
mod weights;

use std::ops::Range;

use qconv_error::{Error, Kind, error};
use qconv_kernels::cache_copies::CacheCopies;
use qconv_kernels::sampling::Sampling;
use qconv_kernels::vision::VisionOps;
use qconv_kernels::{
    AttentionInputs, AttentionShape, DType, DeltaInputs, DeltaShape, Inference, KeyInputs, KvCache, KvType, Matrix,
    Memo, Memory, Mixture, Opaque, Precision, ROW_GROUP, Rank, RecurrentCache, Routes, Routing, Span, WeightShape,
    Weights,
};
use values::{Values, changed, count, floats, matrix_of, places};

use crate::compile::is_flash;
use crate::runtime::{Recordings, arguments, lock, send};
use crate::{Cuda, Program};

/// With more rows than this, a few blocks for each already fill the GPU.
const FEW_ROWS: usize = 16;

impl Cuda {
    /// [`Gpu::read`](crate::runtime::Gpu::read), which ends a step.
    fn read(&self, parts: &mut [(u64, &mut [u8])]) -> Result<(), Error> {
        self.tables.clear();
        self.gpu.read(parts)
    }

    /// The result, unless something has failed since the last report. The host does not wait.
    fn unless_failed<T>(&self, result: T) -> Result<T, Error> {
        self.gpu.report().map(|()| result)
    }

    fn check_head_size(&self, size: usize, most: usize) -> Result<(), Error> {
        let what = format!("heads of {size} dimensions; it takes up to {most}");
        if size <= most { Ok(()) } else { Err(self.unsupported(what)) }
    }

    fn unsupported(&self, what: String) -> Error {
        error!("{} cannot run {what}", self.name(), hint = "use --device cpu").with_kind(Kind::Unsupported)
    }
}

impl Inference for Cuda {
    fn name(&self) -> String {
        self.gpu.info.to_string()
    }

    fn numerics(&self) -> String {
        format!("cuda sm_{} ({})", self.gpu.info.capability, lock(&self.gpu.modules).toolchain())
    }

    fn cache_copies(&self) -> Option<&dyn CacheCopies> {
        Some(self)
    }

    fn memory(&self) -> Option<Memory> {
        Some(self.gpu.memory())
    }

    fn reserve(&self, bytes: usize) -> Result<(), Error> {
        self.gpu.reserve(bytes)
    }

    fn sampling(&self) -> Option<&dyn Sampling> {
        Some(self)
    }

    fn vision(&self) -> Option<&dyn VisionOps> {
        Some(self)
    }

    fn upload(&self, rows: usize, columns: usize, values: Vec<f32>) -> Matrix {
        matrix_of(rows, columns, self.gpu.filled(&values))
    }

    fn zeros(&self, rows: usize, columns: usize) -> Matrix {
        matrix_of(rows, columns, self.gpu.zeroed(4 * rows * columns, "activations"))
    }

    fn download(&self, matrix: &Matrix) -> Result<Vec<f32>, Error> {
        Ok(self.download_all(&[matrix])?.remove(0))
    }

    fn download_all(&self, matrices: &[&Matrix]) -> Result<Vec<Vec<f32>>, Error> {
        let mut all: Vec<Vec<f32>> = matrices.iter().map(|matrix| vec![0.0; count(matrix)]).collect();
        let addresses = matrices.iter().map(|matrix| floats(matrix).address());
        self.read(&mut Vec::from_iter(addresses.zip(all.iter_mut().map(|values| bytemuck::cast_slice_mut(values)))))?;
        Ok(all)
    }

    fn receive(&self, from: &dyn Inference, matrix: &Matrix) -> Result<Matrix, Error> {
        match matrix.data.try_get::<Values>() {
            Some(values) => Ok(matrix_of(matrix.rows(), matrix.columns(), send(&values.floats, &self.gpu)?)),
            None => Ok(self.upload(matrix.rows(), matrix.columns(), from.download(matrix)?)),
        }
    }

    fn all_reduce(&self, ranks: Vec<Rank>) -> Result<(), Error> {
        rows::add_across_gpus(ranks)
    }

    fn repeat(&self, memo: &Memo, sum: &mut Matrix, input: &Matrix, work: &dyn Fn(&mut Matrix, &Matrix)) {
        assert_eq!(sum.rows(), input.rows(), "rows of repeated work");
        let runs = memo.0.get_or_init(|| Opaque::new(Recordings::default())).get();
        self.gpu.repeat(runs, places(changed(sum), input), || {
            work(sum, input);
            places(changed(sum), input)
        });
    }

    fn load(&self, shape: WeightShape, dtype: DType, precision: Precision, bytes: &[u8]) -> Result<Weights, Error> {
        let panels = self.pack(self.room_for_panels(shape, dtype, precision), shape, dtype, bytes);
        self.unless_failed(Weights { shape, dtype, data: Opaque::new(panels) })
    }

    /// The kernels read the rows over the bus, so a step stays one graph, even where the GPU itself drafts the tokens.
    fn load_on_host(
        &self,
        shape: WeightShape,
        dtype: DType,
        precision: Precision,
        bytes: &[u8],
    ) -> Result<Weights, Error> {
        let (loaded, input) = dtype.loaded(precision);
        let buffer = self.gpu.allocate_on_host(shape.padded_bytes(loaded))?;
        let panels = self.pack(weights::Panels { buffer, dtype: loaded, input }, shape, dtype, bytes);
        self.unless_failed(Weights { shape, dtype, data: Opaque::new(panels) })
    }

    fn embed(&self, table: &Weights, tokens: &[u32]) -> Matrix {
        self.embed_chosen(table, &self.upload(tokens.len(), 1, tokens.iter().map(|&token| token as f32).collect()))
    }

    fn gather(&self, rows: &[(&Matrix, usize)]) -> Matrix {
        let columns = rows[0].0.columns();
        let address = |&(matrix, row): &(&Matrix, usize)| {
            assert!(matrix.columns() == columns && row < matrix.rows(), "a row to gather");
            floats(matrix).at(4 * row * columns)
        };
        let addresses = self.gpu.filled(&rows.iter().map(address).collect::<Vec<_>>());
        // A few rows are on their way to the output head.
        let (output, fields) = match rows.len() {
            count @ ..=FEW_ROWS => self.activations(count, columns),
            count => self.unrounded(count, columns),
        };
        let arguments = arguments![addresses, fields, count(&output) as u64, columns];
        self.gpu.launch_for_each((Program::Rows, "gather"), count(&output), arguments);
        output
    }

    fn join(&self, left: &Matrix, right: &Matrix) -> Matrix {
        assert_eq!(left.rows(), right.rows(), "rows of joined matrices");
        self.widen(left, Some(right), right.columns())
    }

    fn add(&self, sum: &mut Matrix, addend: &Matrix) {
        let sum = changed(sum);
        assert!(sum.columns() == addend.columns() && [1, sum.rows()].contains(&addend.rows()), "shapes of a sum");
        let arguments = arguments![sum, addend, count(sum) as u64, count(addend) as u64];
        self.gpu.launch_for_each((Program::Rows, "add"), count(sum), arguments);
    }

    fn rms_norm(&self, input: &Matrix, weight: &Matrix, eps: f32) -> Matrix {
        let (output, norm) = self.room_for_norm(input, weight, eps);
        let blocks = input.columns().div_ceil(if input.rows() <= FEW_ROWS { 256 } else { 2048 });
        self.gpu.launch((Program::Rows, "rms_norm"), [input.rows(), blocks, 1], [256, 1, 1], norm);
        output
    }

    fn swiglu(&self, gate: &Matrix, up: &Matrix) -> Matrix {
        assert_eq!((gate.rows(), gate.columns()), (up.rows(), up.columns()), "shapes of a gate");
        let (output, fields) = self.activations(up.rows(), up.columns());
        self.gpu.launch_for_each((Program::Rows, "swiglu"), count(up), arguments![gate, up, fields, count(up) as u64]);
        output
    }

    fn linear(&self, input: &Matrix, weights: &[&Weights]) -> Vec<Matrix> {
        let outputs: Vec<_> = weights.iter().map(|weights| self.matrix(input.rows(), weights.shape().rows)).collect();
        self.multiply(input, weights, &outputs.iter().collect::<Vec<_>>(), linear::Options::default());
        outputs
    }

    fn add_linear(&self, sum: &mut Matrix, input: &Matrix, weights: &Weights) {
        assert_eq!((sum.rows(), sum.columns()), (input.rows(), weights.shape().rows), "shapes of a sum");
        self.multiply(input, &[weights], &[changed(sum)], linear::Options { adds: true, ..Default::default() });
    }

    fn linear_groups(&self, input: &Matrix, weights: &Weights, groups: &[u32]) -> Matrix {
        assert!(groups.iter().all(|&group| group as usize * ROW_GROUP < weights.shape().rows), "groups of outputs");
        let output = self.matrix(input.rows(), groups.len() * ROW_GROUP);
        let panels = self.gpu.filled(groups);
        self.multiply(input, &[weights], &[&output], linear::Options { panels: Some(&panels), ..Default::default() });
        output
    }

    fn route(&self, logits: &Matrix, active: usize, forced: Option<&[u32]>) -> Routing {
        self.route_among(logits, active, forced, 0..logits.columns() as u32)
    }

    fn route_among(&self, logits: &Matrix, active: usize, forced: Option<&[u32]>, held: Range<u32>) -> Routing {
        Routing(Opaque::new(self.choose_experts(logits, None, active, forced, held)))
    }

    fn routes(&self, routing: &Routing) -> Result<Routes, Error> {
        self.read_routes(routing.0.get())
    }

    fn expert_linear(&self, input: &Matrix, routing: &Routing, weights: &[&Weights]) -> Vec<Matrix> {
        self.routed_linear(input, routing.0.get(), weights, &[])
    }

    fn combine(&self, experts: &Matrix, routing: &Routing, shared: &Matrix, shared_gate: &Matrix) -> Matrix {
        let output = self.matrix(shared.rows(), shared.columns());
        self.combine_experts(&output, experts, routing.0.get(), Some((shared, shared_gate)));
        output
    }

    fn add_mixture(&self, sum: &mut Matrix, mixture: &Mixture, forced: Option<&[u32]>) -> Option<Routing> {
        let is_alike = mixture.shared_expert[0].shape().rows == mixture.experts[0].shape().rows;
        is_alike.then(|| Routing(Opaque::new(self.run_mixture(changed(sum), mixture, forced))))
    }

    fn kv_cache(&self, shape: AttentionShape, kv_type: KvType, pages: usize) -> Result<KvCache, Error> {
        self.check_head_size(shape.head_size, 512)?;
        self.unless_failed(KvCache(Opaque::new(attention::Pages::new(&self.gpu, shape, kv_type, pages))))
    }

    fn rounds_attention(&self, shape: AttentionShape, kv_type: KvType) -> bool {
        is_flash(shape.head_size, kv_type, self.gpu.info.capability)
    }

    fn copy_page(&self, cache: &mut KvCache, from: u32, to: u32) {
        cache.0.get::<attention::Pages>().copy(from as usize, to as usize);
    }

    fn attention(&self, inputs: &AttentionInputs, cache: &mut KvCache, spans: &[Span]) -> Matrix {
        self.attend(inputs, cache.0.get(), spans)
    }

    fn store_keys(&self, inputs: &KeyInputs, cache: &mut KvCache, spans: &[Span]) {
        self.store_heads(inputs, cache.0.get(), spans);
    }

    fn recurrent_cache(&self, shape: DeltaShape, slots: usize) -> Result<RecurrentCache, Error> {
        self.check_head_size(shape.head_size, 256)?;
        self.unless_failed(RecurrentCache(Opaque::new(delta_net::Slots::new(&self.gpu, shape, slots))))
    }

    fn copy_slot(&self, cache: &mut RecurrentCache, from: usize, to: usize) {
        cache.0.get_mut::<delta_net::Slots>().copy(from, to);
    }

    fn delta_net(&self, inputs: &DeltaInputs, cache: &mut RecurrentCache, spans: &[Span]) -> Matrix {
        self.run_delta_net(inputs, cache.0.get_mut(), spans)
    }

    fn accept(&self, cache: &mut RecurrentCache, slot: usize, rows: usize) {
        cache.0.get_mut::<delta_net::Slots>().accept(slot, rows);
    }
}
