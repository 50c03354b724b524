//! The vision tower: a transformer over an image's patches, and a merger that turns them into the model's rows.

use std::collections::HashMap;
use std::sync::Arc;

use qconv_error::{Context, Error, Result, ensure};
use qconv_format::{Section, TensorSource, TensorSpec, Vision};
use qconv_kernels::vision::{Gelu, MAX_HEAD_SIZE, VisionOps};
use qconv_kernels::{DType, Inference, Matrix, Precision, WeightShape, Weights};

use super::{Grid, Processor, Scaled};
use crate::batch::{rows_of, stack};
use crate::section::one_each;

const NORM_EPS: f32 = 1e-6;
const ROTARY_BASE: f32 = 10_000.0;
/// The feed-forward network is the widest part of a block, so it takes this many patches at a time.
const FFN_PATCHES: usize = 2048;
const PATCH_WEIGHTS: &str = "v.patch_embd.weight";
const POSITION_TABLE: &str = "v.position_embd.weight";

pub struct Tower {
    device: Arc<dyn Inference>,
    shape: Vision,
    processor: Processor,
    /// By their canonical names.
    weights: HashMap<String, Weights>,
    parameters: HashMap<String, Matrix>,
    /// The learned square of positions, on the host.
    positions: Vec<f32>,
}

/// An image on its way through the tower.
pub struct Encoding {
    residual: Matrix,
    rotary: Matrix,
    blocks_done: usize,
}

impl Encoding {
    /// A row for each patch.
    pub fn residual(&self) -> &Matrix {
        &self.residual
    }
}

/// The bytes that an image of `tokens` keeps on the device between blocks, and the most that a block adds to them.
pub(crate) fn scratch(vision: &Vision, hidden_size: usize, tokens: usize) -> (usize, usize) {
    let patches = tokens * vision.merge_size.pow(2);
    let width = vision.width;
    // A GPU copies a linear layer's input to pad it.
    let embedding = patches * 2 * (vision.channels * vision.patch_size.pow(2) + width);
    let feeding = patches * 2 * width + patches.min(FFN_PATCHES) * 2 * (vision.ffn_width + width);
    let in_block = (patches * 6 * width).max(embedding).max(feeding) + tokens * hidden_size;
    // A quarter more, for the gaps between buffers that come and go.
    (5 * patches * (width + width / vision.heads), 5 * in_block)
}

impl Tower {
    pub(crate) fn load(device: Arc<dyn Inference>, source: &dyn TensorSource, most_tokens: usize) -> Result<Self> {
        let mut tower = Self::without_weights(device, source, most_tokens)?;
        tower.hold(source, |_| true)?;
        Ok(tower)
    }

    /// Fails for a tower that cannot run. It has to be told which part to hold before each step.
    pub(crate) fn without_weights(
        device: Arc<dyn Inference>,
        source: &dyn TensorSource,
        most_tokens: usize,
    ) -> Result<Self> {
        let shape = source.architecture().vision.context("the model has no vision tower")?;
        let Vision { width, heads, channels, positions, .. } = shape;
        ensure!(device.vision().is_some(), "{} cannot run a vision tower", device.name());
        ensure!(
            width.is_multiple_of(4 * heads) && width / heads <= MAX_HEAD_SIZE,
            "the vision tower has {heads} heads in a width of {width}, \
             but a head's size must be a multiple of 4 up to {MAX_HEAD_SIZE}"
        );
        ensure!(channels == 3, "the vision tower takes {channels} channels, not 3");
        ensure!(positions.isqrt().pow(2) == positions, "the vision tower's {positions} positions are not a square");

        let processor = Processor::new(source, &shape, most_tokens)?;
        let (weights, parameters, positions) = Default::default();
        Ok(Self { device, shape, processor, weights, parameters, positions })
    }

    /// Keeps only what [`begin`](Self::begin) needs.
    pub(crate) fn hold_embedding(&mut self, source: &dyn TensorSource) -> Result<&Self> {
        self.hold(source, |name| name.starts_with("v.patch_embd.") || name == POSITION_TABLE)
    }

    /// Keeps only what [`advance`](Self::advance) needs for one block, which for the last includes the merger.
    pub(crate) fn hold_block(&mut self, source: &dyn TensorSource, block: usize) -> Result<&Self> {
        let (own, is_last) = (format!("v.blk.{block}."), block + 1 == self.shape.depth);
        let is_of_merger = |name: &str| name.starts_with("v.post_ln.") || name.starts_with("mm.");
        self.hold(source, |name| name.starts_with(&own) || is_last && is_of_merger(name))
    }

    fn hold(&mut self, source: &dyn TensorSource, is_wanted: impl Fn(&str) -> bool) -> Result<&Self> {
        (self.weights, self.parameters, self.positions) = Default::default();
        let mut specs = source.architecture().section_tensors(Section::Vision);
        specs.retain(|spec| is_wanted(&spec.name));
        let (frames, others): (Vec<_>, Vec<_>) = specs.iter().partition(|spec| spec.name.starts_with(PATCH_WEIGHTS));
        if !frames.is_empty() {
            self.load_frames(source, &frames)?;
        }
        for spec in others {
            self.load_one(source, spec).with_context(|| format!("cannot load `{}`", spec.name))?;
        }
        Ok(self)
    }

    /// A still image is the same in every frame, so the frames' weights add up.
    fn load_frames(&mut self, source: &dyn TensorSource, frames: &[&TensorSpec]) -> Result<()> {
        let mut sums = vec![0.0; frames[0].elements()];
        for frame in frames {
            sums.iter_mut().zip(source.read_f32(frame)?).for_each(|(sum, weight)| *sum += weight);
        }
        let shape = WeightShape::dense(self.shape.width, sums.len() / self.shape.width);
        let bytes: Vec<u8> = sums.into_iter().flat_map(f32::to_le_bytes).collect();
        self.weights.insert(PATCH_WEIGHTS.into(), self.device.load(shape, DType::F32, Precision::Full, &bytes)?);
        Ok(())
    }

    fn load_one(&mut self, source: &dyn TensorSource, spec: &TensorSpec) -> Result<()> {
        if spec.name == POSITION_TABLE {
            self.positions = source.read_f32(spec)?;
        } else if let [length] = spec.shape[..] {
            self.parameters.insert(spec.name.clone(), self.device.upload(1, length, source.read_f32(spec)?));
        } else {
            let shape = spec.weight_shape();
            let dtype = source.dtype(spec);
            let weights = self.device.load(shape, dtype, Precision::Reduced, &source.read(spec)?)?;
            self.weights.insert(spec.name.clone(), weights);
        }
        Ok(())
    }

    pub fn processor(&self) -> &Processor {
        &self.processor
    }

    pub(crate) fn device(&self) -> &dyn Inference {
        &*self.device
    }

    pub(crate) fn depth(&self) -> usize {
        self.shape.depth
    }

    pub(crate) fn limit(&mut self, most_tokens: usize) {
        self.processor.limit(most_tokens);
    }

    /// The most that an image takes on the device, for a model of this width.
    pub fn scratch_bytes(&self, hidden_size: usize) -> usize {
        let (kept, in_block) = scratch(&self.shape, hidden_size, self.processor.most_tokens());
        kept + in_block
    }

    pub fn begin(&self, image: &Scaled) -> Encoding {
        let grid = image.grid;
        let values = self.processor.patches(image);
        let device = &self.device;
        let patches = grid.tokens() * self.shape.merge_size.pow(2);
        let mut residual = device.upload(patches, self.shape.width, self.position_embeddings(grid));
        let rotary = device.upload(patches, self.shape.width / self.shape.heads, self.angles(grid));
        self.add_linear(&mut residual, "v.patch_embd", &device.upload(patches, values.len() / patches, values));
        Encoding { residual, rotary, blocks_done: 0 }
    }

    /// Runs one block, so that other work can go on in between. After the last, gives the image's rows.
    pub fn advance(&self, encoding: &mut Encoding) -> Result<Option<Vec<f32>>, Error> {
        let Encoding { residual, rotary, blocks_done } = encoding;
        let name = |part: &str| format!("v.blk.{blocks_done}.{part}");
        let mut qkv = self.product(&name("attn_qkv"), &self.norm(&name("ln1"), residual));
        self.device.add(&mut qkv, self.bias(&name("attn_qkv")));
        let attended = self.operations().whole_attention(qkv, rotary, self.shape.heads);
        self.add_linear(residual, &name("attn_out"), &attended);
        drop(attended);
        let feed = |first: usize| {
            let mut piece = rows_of(&*self.device, residual, first..residual.rows().min(first + FFN_PATCHES));
            let hidden = self.activated(&name("ffn_up"), self.norm(&name("ln2"), &piece), Gelu::Tanh);
            self.add_linear(&mut piece, &name("ffn_down"), &hidden);
            piece
        };
        let pieces = Vec::from_iter((0..residual.rows()).step_by(FFN_PATCHES).map(feed));
        // The old stream goes first, so that the new one takes its place and leaves no gap.
        *residual = self.device.zeros(0, 0);
        *residual = stack(&*self.device, &pieces);
        drop(pieces);
        *blocks_done += 1;
        if *blocks_done < self.shape.depth {
            return self.device.download_all(&[]).map(|_| None);
        }
        self.merge(residual).map(Some)
    }

    fn merge(&self, residual: &Matrix) -> Result<Vec<f32>, Error> {
        let device = &self.device;
        let merged = self.shape.merge_size.pow(2);
        let values = device.download(&self.norm("v.post_ln", residual))?;
        let joined = device.upload(residual.rows() / merged, residual.columns() * merged, values);
        let mut rows = self.product("mm.2", &self.activated("mm.0", joined, Gelu::Exact));
        device.add(&mut rows, self.bias("mm.2"));
        device.download(&rows)
    }

    /// The learned square, stretched bilinearly so that its corners meet the image's.
    fn position_embeddings(&self, grid: Grid) -> Vec<f32> {
        let width = self.shape.width;
        let side = self.shape.positions.isqrt();
        let neighbours = |at: usize, tokens: usize| {
            let exact = (at * (side - 1)) as f64 / (tokens * self.shape.merge_size - 1).max(1) as f64;
            [(exact as usize, 1.0 - exact.fract()), ((exact as usize + 1).min(side - 1), exact.fract())]
        };
        let mut values = vec![0.0; grid.tokens() * self.shape.merge_size.pow(2) * width];
        for (sums, (row, column)) in values.chunks_exact_mut(width).zip(self.processor.places(grid)) {
            for (y, y_share) in neighbours(row, grid.rows) {
                for (x, x_share) in neighbours(column, grid.columns) {
                    let learned = &self.positions[(y * side + x) * width..];
                    let share = (y_share * x_share) as f32;
                    sums.iter_mut().zip(learned).for_each(|(sum, value)| *sum += share * value);
                }
            }
        }
        values
    }

    /// Half of a head's pairs turn with the patch's row, and half with its column.
    fn angles(&self, grid: Grid) -> Vec<f32> {
        let pairs = self.shape.width / self.shape.heads / 4;
        let frequencies: Vec<f32> = (0..pairs).map(|pair| ROTARY_BASE.powf(-(pair as f32) / pairs as f32)).collect();
        let mut values = Vec::new();
        for place in self.processor.places(grid) {
            let along = |at: usize| frequencies.iter().map(move |frequency| at as f32 * frequency);
            let angles = along(place.0).chain(along(place.1));
            values.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
        }
        values
    }

    fn operations(&self) -> &dyn VisionOps {
        self.device.vision().expect("the device was asked at load")
    }

    fn bias(&self, name: &str) -> &Matrix {
        &self.parameters[&format!("{name}.bias")]
    }

    fn norm(&self, name: &str, input: &Matrix) -> Matrix {
        self.operations().layer_norm(input, &self.parameters[&format!("{name}.weight")], self.bias(name), NORM_EPS)
    }

    /// Without the bias.
    fn product(&self, name: &str, input: &Matrix) -> Matrix {
        let [output] = one_each(self.device.linear(input, &[&self.weights[&format!("{name}.weight")]]));
        output
    }

    fn activated(&self, name: &str, input: Matrix, form: Gelu) -> Matrix {
        let mut output = self.product(name, &input);
        self.operations().gelu(&mut output, self.bias(name), form);
        output
    }

    fn add_linear(&self, sum: &mut Matrix, name: &str, input: &Matrix) {
        self.device.add_linear(sum, input, &self.weights[&format!("{name}.weight")]);
        self.device.add(sum, self.bias(name));
    }
}
