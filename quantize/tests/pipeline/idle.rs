//! Stand-ins with which a job at real widths makes all its allocations and launches, and computes nothing.

use qconv_error::Error;
use qconv_kernels::solver::ResidentOps;
use qconv_kernels::{
    AttentionInputs, AttentionShape, DeltaInputs, DeltaShape, Device, Factor, Inference, KeyInputs, KvCache, KvType,
    Matrix, Memory, Precision, RecurrentCache, Regularization, Routes, Routing, Search, Solver, Span, WeightShape,
    Weights,
};

use crate::*;

/// A model whose weights are all alike, and cost nothing to make.
pub struct Flat(pub Synthetic);

impl TensorSource for Flat {
    fn architecture(&self) -> &Architecture {
        self.0.architecture()
    }

    fn dtype(&self, spec: &TensorSpec) -> DType {
        self.0.dtype(spec)
    }

    fn read_rows(&self, spec: &TensorSpec, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        Ok(vec![0x3c; rows.len() * self.dtype(spec).row_bytes(spec.columns())].into())
    }

    fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        self.0.file(name)
    }
}

/// A GPU that does not execute gives back zeros, for which a job would skip most of its work. This one gives uneven
/// statistics, and routes to every expert.
pub struct Idle {
    pub gpu: Arc<dyn Device>,
    pub experts: usize,
}

macro_rules! pass_on {
    ($($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        $(fn $name(&self, $($argument: $type),*) $(-> $result)? { self.gpu.$name($($argument),*) })*
    };
}

type Found<T> = Result<T, Error>;

impl Inference for Idle {
    fn download(&self, matrix: &Matrix) -> Found<Vec<f32>> {
        let values = self.gpu.download(matrix)?;
        Ok(if matrix.rows() == 1 { (0..values.len()).map(|index| (1 + index % 7) as f32).collect() } else { values })
    }

    fn routes(&self, routing: &Routing) -> Found<Routes> {
        let routes = self.gpu.routes(routing)?;
        Ok(Routes { experts: (0..self.experts as u32).cycle().take(routes.experts.len()).collect(), ..routes })
    }

    pass_on! {
        name() -> String;
        memory() -> Option<Memory>;
        upload(rows: usize, columns: usize, values: Vec<f32>) -> Matrix;
        zeros(rows: usize, columns: usize) -> Matrix;
        receive(from: &dyn Inference, matrix: &Matrix) -> Found<Matrix>;
        load(shape: WeightShape, dtype: DType, precision: Precision, bytes: &[u8]) -> Found<Weights>;
        embed(table: &Weights, tokens: &[u32]) -> Matrix;
        gather(rows: &[(&Matrix, usize)]) -> Matrix;
        join(left: &Matrix, right: &Matrix) -> Matrix;
        add(sum: &mut Matrix, addend: &Matrix);
        rms_norm(input: &Matrix, weight: &Matrix, eps: f32) -> Matrix;
        swiglu(gate: &Matrix, up: &Matrix) -> Matrix;
        linear(input: &Matrix, weights: &[&Weights]) -> Vec<Matrix>;
        linear_groups(input: &Matrix, weights: &Weights, groups: &[u32]) -> Matrix;
        route(logits: &Matrix, active: usize, forced: Option<&[u32]>) -> Routing;
        route_among(logits: &Matrix, active: usize, forced: Option<&[u32]>, held: Range<u32>) -> Routing;
        expert_linear(input: &Matrix, routing: &Routing, weights: &[&Weights]) -> Vec<Matrix>;
        combine(experts: &Matrix, routing: &Routing, shared: &Matrix, gate: &Matrix) -> Matrix;
        kv_cache(shape: AttentionShape, kv_type: KvType, pages: usize) -> Found<KvCache>;
        copy_page(cache: &mut KvCache, from: u32, to: u32);
        attention(inputs: &AttentionInputs, cache: &mut KvCache, spans: &[Span]) -> Matrix;
        store_keys(inputs: &KeyInputs, cache: &mut KvCache, spans: &[Span]);
        recurrent_cache(shape: DeltaShape, slots: usize) -> Found<RecurrentCache>;
        copy_slot(cache: &mut RecurrentCache, from: usize, to: usize);
        delta_net(inputs: &DeltaInputs, cache: &mut RecurrentCache, spans: &[Span]) -> Matrix;
        accept(cache: &mut RecurrentCache, slot: usize, rows: usize);
    }
}

impl Solver for Idle {
    fn for_calibration(&self) -> Option<Arc<dyn Device>> {
        self.gpu.for_calibration().map(|gpu| Arc::new(Self { gpu, ..*self }) as _)
    }

    pass_on! {
        resident() -> Option<&dyn ResidentOps>;
        add_column_squares(sums: &mut Matrix, input: &Matrix);
        add_hessian(hessian: &mut Matrix, input: &Matrix);
        add_cross(sum: &mut Matrix, left: &Matrix, right: &Matrix);
        product(input: &Matrix, weights: &Matrix) -> Matrix;
        add_scaled(sum: &mut Matrix, factor: f32, addend: &Matrix);
        scale_rows(matrix: &mut Matrix, factors: &[f32]);
        scale_columns(matrix: &mut Matrix, factors: &[f32]);
        row_rms(matrix: &Matrix) -> Matrix;
        diagonal(matrix: &Matrix) -> Matrix;
        factorize(hessian: &Matrix, dtypes: &[DType], regularization: Regularization) -> Found<Factor>;
        solve(rows: &Matrix, factor: &Factor) -> Matrix;
        round(weights: &Matrix, dtype: DType, importance: Option<&Matrix>, search: Search) -> Found<Vec<u8>>;
        round_gptq(weights: &Matrix, dtype: DType, factor: &Factor, search: Search) -> Found<Vec<u8>>;
        rounding_error(weights: &Matrix, dtype: DType, bytes: &[u8]) -> Matrix;
        sum_of_squares(matrix: &Matrix, importance: Option<&Matrix>) -> Found<f64>;
        quadratic_form(rows: &Matrix, hessian: &Matrix) -> Found<f64>;
    }
}
