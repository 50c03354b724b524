//! A whole model, on one device or several.

use std::sync::Arc;

use qconv_error::{Context, Error, Result, ensure};
use qconv_format::{Architecture, LayerKind, Role, RopeScaling, Section, TensorSource};
use qconv_kernels::{Inference, KvType, Matrix, Precision, Recycled, Weights};

use crate::batch::{on_each, pieces, rows_of, stack, text_positions};
use crate::cache::{LayerCache, Mixer};
use crate::layer::StepState;
use crate::rope::Rotary;
use crate::section::{Tensors, one_each};
use crate::selection::Selection;
use crate::sharded_layer::{LayerPart, ShardedLayer};
use crate::vision::{Position, Tower};
use crate::{Cache, CacheSize, Capacity, Layer, Placement, Segment, Share};

#[derive(Clone, Copy, Debug)]
pub struct LoadOptions {
    pub precision: Precision,
    /// Whether to load the MTP head, if there is one.
    pub mtp: bool,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self { precision: Precision::Reduced, mtp: true }
    }
}

/// Every matrix that it takes or gives is on its [main device](Self::device).
pub struct Model {
    architecture: Architecture,
    pub(crate) devices: Vec<Arc<dyn Inference>>,
    precision: Precision,
    piece_rows: Option<usize>,
    room: Option<Capacity>,
    rotary: Rotary,
    embedding: Weights,
    pub(crate) layers: Vec<ShardedLayer>,
    output: Tensors,
    mtp: Option<Layer>,
    tower: Option<Tower>,
}

/// What enters the model for each row of a batch. An image's rows and positions replace those of its placeholders.
pub struct Inputs {
    pub embeddings: Matrix,
    pub positions: Recycled<Position>,
}

/// Watches a pass from layer to layer, as the check of the fingerprint does.
pub(crate) trait Observer {
    /// Choices of experts to use in place of the router's.
    fn forced(&self, _section: Section) -> Option<&[u32]> {
        None
    }

    fn after_layer(&mut self, _device: &dyn Inference, _residual: &Matrix) {}
}

impl Observer for () {}

/// The residual stream, and the index of the device that has it.
struct Stream {
    residual: Matrix,
    device: usize,
}

impl Model {
    pub fn load(device: Arc<dyn Inference>, source: &dyn TensorSource, options: LoadOptions) -> Result<Self> {
        Self::load_placed(vec![device], &Placement::by_layer(source.architecture(), |_| 0), source, options)
    }

    pub fn load_placed(
        devices: Vec<Arc<dyn Inference>>,
        placement: &Placement,
        source: &dyn TensorSource,
        options: LoadOptions,
    ) -> Result<Self> {
        let mut architecture = source.architecture().clone();
        let precision = options.precision;
        architecture.mtp = architecture.mtp.filter(|_| options.mtp);
        architecture.validate().context("the model cannot be run as asked")?;
        ensure!(!devices.is_empty(), "a model needs a device");
        placement.validate(&architecture, devices.len())?;
        let main = || devices[0].clone();
        let layer = |(index, shares): (usize, &Vec<_>)| {
            ShardedLayer::load(&devices, source, Section::Layer(index), shares, precision)
        };
        let model = Self {
            rotary: Rotary::new(&architecture.rope),
            embedding: load_embedding(&*main(), source, precision, placement.embedding_on_host)?,
            // A tensor is in memory twice while it loads, so the largest go first.
            output: Tensors::load(main(), source, Section::Output, precision, |spec| Some(Selection::whole(spec)))?,
            layers: placement.layers.iter().enumerate().map(layer).collect::<Result<_>>()?,
            mtp: architecture.mtp.map(|_| Layer::load(main(), source, Section::Mtp, precision)).transpose()?,
            tower: None,
            precision,
            piece_rows: placement.piece_rows,
            room: placement.room,
            architecture,
            devices,
        };
        model.download(&[])?;
        Ok(model)
    }

    /// Lets the model take images, which are scaled down to `most_tokens` each. The tower goes on the main device.
    pub fn load_tower(&mut self, source: &dyn TensorSource, most_tokens: usize) -> Result<()> {
        self.tower = Some(Tower::load(self.devices[0].clone(), source, most_tokens)?);
        Ok(())
    }

    /// Lowers the `most_tokens` of a tower that has been loaded.
    pub fn limit_image_tokens(&mut self, most_tokens: usize) {
        self.tower.iter_mut().for_each(|tower| tower.limit(most_tokens));
    }

    /// `None` until it has been [loaded](Self::load_tower).
    pub fn tower(&self) -> Option<&Tower> {
        self.tower.as_ref()
    }

    /// Replaces the model's own rotary scaling. YaRN also extends its context. The fingerprint no longer holds.
    pub fn scale_rope(&mut self, scaling: RopeScaling) -> Result<()> {
        let mut architecture = self.architecture.clone();
        architecture.scale_rope(scaling);
        architecture.validate().context("the model cannot be run as asked")?;
        self.rotary = Rotary::new(&architecture.rope);
        self.architecture = architecture;
        Ok(())
    }

    /// As loaded, so with the [`LoadOptions`] and any other rotary scaling applied.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// The main device, which holds the embedding and both heads.
    pub fn device(&self) -> &dyn Inference {
        self.devices[0].as_ref()
    }

    /// What to call its devices in messages.
    pub fn device_names(&self) -> String {
        self.devices.iter().map(|device| device.name()).collect::<Vec<_>>().join(" + ")
    }

    /// All that decides the bits and the layout of its cache, beside the weights, the KV type and qconv's version.
    /// Threads, tuning and the size of batches change neither.
    pub fn numerics(&self) -> String {
        let part = |part: &LayerPart| {
            let Share { heads, width, experts, .. } = &part.layer.share;
            format!("{} heads {heads:?} width {width:?} experts {experts:?}", part.layer.device().numerics())
        };
        let layers = self.layers.iter().map(|layer| Vec::from_iter(layer.0.iter().map(part)).join(" + "));
        let Self { precision, architecture: Architecture { rope, .. }, .. } = self;
        let whole = format!("{}, precision {precision:?}, {rope:?}, MTP {}", self.device().numerics(), self.has_mtp());
        Vec::from_iter([whole].into_iter().chain(layers)).join("\n")
    }

    /// The cache and the batch that its placement has left room for, if that was planned.
    pub fn room(&self) -> Option<Capacity> {
        self.room
    }

    /// Brings results to the host, and with them the failure of any device.
    pub fn download(&self, matrices: &[&Matrix]) -> Result<Vec<Vec<f32>>, Error> {
        let values = self.device().download_all(matrices);
        self.devices[1..].iter().try_for_each(|device| device.download_all(&[]).map(drop)).and(values)
    }

    /// [`download`](Self::download) for matrices that are needed no more, so that those on the host are not copied.
    /// A missing one gives no values.
    pub fn take<const N: usize>(&self, matrices: [Option<Matrix>; N]) -> Result<[Recycled<f32>; N], Error> {
        let elsewhere = Vec::from_iter(matrices.iter().flatten().filter(|matrix| !matrix.is_on_host()));
        let mut downloaded = self.download(&elsewhere)?.into_iter().map(Recycled::from);
        Ok(matrices
            .map(|matrix| matrix.and_then(|it| it.into_host().ok().or_else(|| downloaded.next())).unwrap_or_default()))
    }

    pub fn has_mtp(&self) -> bool {
        self.mtp.is_some()
    }

    /// Whether some of a sequence's state is not in its pages, and so cannot be cut back.
    pub fn is_recurrent(&self) -> bool {
        self.architecture.layers.contains(&LayerKind::DeltaNet)
    }

    pub(crate) fn mixers(&self) -> impl Iterator<Item = (&Arc<dyn Inference>, Mixer)> {
        let of_head = self.mtp.iter().map(|head| (&self.devices[0], head.mixer));
        self.layers.iter().flat_map(ShardedLayer::mixers).chain(of_head)
    }

    /// Bytes of one page, over all layers.
    pub fn page_bytes(&self, kv_type: KvType) -> usize {
        self.mixers().map(|(_, mixer)| mixer.page_bytes(kv_type)).sum()
    }

    /// Bytes of one slot, over all layers.
    pub fn slot_bytes(&self) -> usize {
        self.mixers().map(|(_, mixer)| mixer.slot_bytes()).sum()
    }

    pub fn new_cache(&self, size: CacheSize) -> Result<Cache> {
        let of_head = self.mtp.iter().map(|head| Ok(vec![LayerCache::new(&self.devices[0], head.mixer, size)?]));
        Ok(Cache {
            layers: self.layers.iter().map(|layer| layer.new_caches(size)).chain(of_head).collect::<Result<_>>()?,
        })
    }

    /// The state of each token after the final norm.
    pub fn forward(&self, cache: &mut Cache, segments: &[Segment], inputs: Inputs) -> Result<Matrix, Error> {
        let Some(most) = self.piece_rows.filter(|&most| most < inputs.positions.len()) else {
            return self.forward_observed(cache, segments, inputs, &mut ());
        };
        // Pipeline parallelism: a GPU starts on the next piece while the one after it has the last.
        let mut streams = Vec::new();
        let mut rows = 0..0;
        for piece in pieces(segments, most) {
            rows = rows.end..rows.end + piece.iter().map(|segment| segment.tokens.len()).sum::<usize>();
            let embeddings = rows_of(self.device(), &inputs.embeddings, rows.clone());
            let inputs = Inputs { embeddings, positions: inputs.positions[rows.clone()].to_vec().into() };
            streams.push(self.run_layers(cache, &piece, inputs, &mut ())?);
        }
        let device = streams[0].device;
        let residual = stack(&*self.devices[device], streams.iter().map(|stream| &stream.residual));
        self.final_norm(Stream { residual, device })
    }

    pub(crate) fn forward_observed(
        &self,
        cache: &mut Cache,
        segments: &[Segment],
        inputs: Inputs,
        observer: &mut dyn Observer,
    ) -> Result<Matrix, Error> {
        self.final_norm(self.run_layers(cache, segments, inputs, observer)?)
    }

    fn run_layers(
        &self,
        cache: &mut Cache,
        segments: &[Segment],
        inputs: Inputs,
        observer: &mut dyn Observer,
    ) -> Result<Stream, Error> {
        let rotaries = self.rotaries(&self.devices, &inputs.positions);
        let batches = on_each(segments, &rotaries);
        let mut stream = Stream { residual: inputs.embeddings, device: 0 };
        let mut copies = Vec::new();
        for (index, (layer, caches)) in self.layers.iter().zip(&mut cache.layers).enumerate() {
            stream = self.moved(stream, layer.lead())?;
            let forced = observer.forced(Section::Layer(index));
            layer.step(&mut stream.residual, &mut copies, &batches, caches, forced, &mut |_, _| {})?;
            observer.after_layer(&*self.devices[stream.device], &stream.residual);
        }
        Ok(stream)
    }

    fn moved(&self, stream: Stream, device: usize) -> Result<Stream, Error> {
        if stream.device == device {
            return Ok(stream);
        }
        Ok(Stream { residual: self.devices[device].receive(&*self.devices[stream.device], &stream.residual)?, device })
    }

    /// Runs the MTP head, which the model must have. Each output row predicts the token after that row's.
    ///
    /// The row for index `i` joins token `i` with its row of `previous`: the main model's state at `i - 1`, or the last
    /// draft step's output. So there is no row at index 0. Its key and value go to index `i` of the same pages, which
    /// keeps a page dependent only on the tokens up to its end. An index may be written again.
    pub fn draft(&self, cache: &mut Cache, segments: &[Segment], inputs: &Inputs, previous: &Matrix) -> Matrix {
        self.draft_observed(cache, segments, inputs, previous, &mut ())
    }

    pub(crate) fn draft_observed(
        &self,
        cache: &mut Cache,
        segments: &[Segment],
        inputs: &Inputs,
        previous: &Matrix,
        observer: &mut dyn Observer,
    ) -> Matrix {
        let (head, mut residual, rotary) = self.begin_draft(segments, inputs, previous);
        let batches = on_each(segments, &rotary);
        let sequences = Some((&batches[0], &mut cache.layers[self.layers.len()][0]));
        head.step(&mut residual, StepState { sequences, forced: observer.forced(Section::Mtp) }, None);
        observer.after_layer(self.device(), &residual);
        head.mtp_output(&residual)
    }

    /// Leaves in the cache what [`draft`](Self::draft) would: only keys and values are computed.
    pub fn store_draft_keys(&self, cache: &mut Cache, segments: &[Segment], inputs: &Inputs, previous: &Matrix) {
        let (head, residual, rotary) = self.begin_draft(segments, inputs, previous);
        let cache = &mut cache.layers[self.layers.len()][0];
        head.store_keys(&residual, &on_each(segments, &rotary)[0], cache);
    }

    /// The MTP head, the residual stream that enters its layer, and the rotary angles.
    fn begin_draft(
        &self,
        segments: &[Segment],
        Inputs { embeddings, positions }: &Inputs,
        previous: &Matrix,
    ) -> (&Layer, Matrix, Recycled<Matrix>) {
        let head = self.mtp.as_ref().expect("drafting needs an MTP head");
        assert!(segments.iter().all(|segment| segment.start > 0), "the MTP head has no row at index 0");
        (head, head.mtp_residual(&head.mtp_input(embeddings, previous)), self.rotaries(&self.devices[..1], positions))
    }

    pub fn logits(&self, states: &Matrix) -> Matrix {
        let [logits] = one_each(self.device().linear(states, &[self.head()]));
        logits
    }

    /// Some groups of logits only, as [`Inference::linear_groups`] lays them out.
    pub fn logits_of_groups(&self, states: &Matrix, groups: &[u32]) -> Matrix {
        self.device().linear_groups(states, self.head(), groups)
    }

    /// For text alone. Tokens must lie within the vocabulary.
    pub fn inputs(&self, segments: &[Segment]) -> Inputs {
        Inputs { embeddings: self.embed(segments), positions: text_positions(segments) }
    }

    /// A row for each of the segments' tokens.
    pub fn embed(&self, segments: &[Segment]) -> Matrix {
        let tokens: Recycled<u32> = segments.iter().flat_map(|segment| segment.tokens).copied().collect();
        self.device().embed(self.embedding(), &tokens)
    }

    /// The table, for [`Sampling::embed_chosen`](qconv_kernels::sampling::Sampling::embed_chosen).
    pub fn embedding(&self) -> &Weights {
        &self.embedding
    }

    /// The rotary angles on each of some devices.
    pub(crate) fn rotaries(&self, devices: &[Arc<dyn Inference>], positions: &[Position]) -> Recycled<Matrix> {
        devices.iter().map(|device| self.rotary.table(&**device, positions.iter().copied())).collect()
    }

    fn final_norm(&self, stream: Stream) -> Result<Matrix, Error> {
        Ok(self.output.norm(Role::OutputNorm, &self.moved(stream, 0)?.residual))
    }

    fn head(&self) -> &Weights {
        match self.architecture.tied_embeddings {
            true => self.embedding(),
            false => self.output.weights(Role::OutputHead),
        }
    }
}

fn load_embedding(
    device: &dyn Inference,
    source: &dyn TensorSource,
    precision: Precision,
    on_host: bool,
) -> Result<Weights> {
    let spec = source.architecture().tensor(Section::Embedding, Role::Embedding).context("no embedding")?;
    let load = if on_host { Inference::load_on_host } else { Inference::load };
    let loaded = source
        .read(&spec)
        .and_then(|bytes| Ok(load(device, spec.weight_shape(), source.dtype(&spec), precision, &bytes)?));
    loaded.with_context(|| format!("cannot load `{}`", spec.name))
}
