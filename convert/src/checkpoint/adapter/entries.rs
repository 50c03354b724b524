//! An adapter's tensors, by what PEFT's names say of them.

use qconv_error::{Result, ensure};

use crate::checkpoint::matrix::StoredMatrix;
use crate::checkpoint::names::{HEAD, VISION_PREFIX, short_name};
use crate::checkpoint::shards::Stored;

const PREFIX: &str = "base_model.model.";
/// What a wrapper calls the module inside it.
const INNER: &str = ".base_layer";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    /// A whole tensor that was saved as it stood in the model.
    Saved,
    /// The same, from the trained copy that `modules_to_save` makes. PEFT also saves it under the plain name.
    TrainedCopy,
    /// A whole tensor from inside a wrapper: what the LoRA is added to, or what a trained copy stands in for.
    Wrapped,
    A,
    B,
    EmbeddingA,
    EmbeddingB,
    Magnitude,
    BiasOfB,
    Tokens,
}

const ENDINGS: [(&str, Kind); 8] = [
    (".lora_A.weight", Kind::A),
    (".lora_B.weight", Kind::B),
    (".lora_B.bias", Kind::BiasOfB),
    (".lora_embedding_A", Kind::EmbeddingA),
    (".lora_embedding_B", Kind::EmbeddingB),
    (".lora_magnitude_vector", Kind::Magnitude),
    (".lora_magnitude_vector.weight", Kind::Magnitude),
    (".token_adapter.trainable_tokens_delta", Kind::Tokens),
];
const WRAPPERS: [(&str, Kind); 4] = [
    (".token_adapter.base_layer.", Kind::Wrapped),
    (".base_layer.", Kind::Wrapped),
    (".original_module.", Kind::Wrapped),
    (".modules_to_save.", Kind::TrainedCopy),
];

pub(super) struct Entry {
    pub kind: Kind,
    /// The module that it belongs to, or for a whole tensor that tensor, as the model in training named it.
    pub owner: String,
    pub matrix: StoredMatrix,
}

impl Entry {
    fn new(stored: Stored) -> Result<Self> {
        let name = stored.name.strip_prefix(PREFIX).unwrap_or(&stored.name);
        let of_module = ENDINGS.iter().find_map(|(ending, kind)| Some((*kind, name.strip_suffix(ending)?.to_owned())));
        let wrapped = || {
            let (wrapper, kind) = WRAPPERS.iter().find(|(wrapper, _)| name.contains(wrapper))?;
            Some((*kind, name.replace(wrapper, ".")))
        };
        let (kind, owner) = of_module.or_else(wrapped).unwrap_or((Kind::Saved, name.to_owned()));
        Ok(Self { kind, owner, matrix: StoredMatrix::plain(stored)? })
    }

    pub fn name(&self) -> &str {
        &self.matrix.stored.name
    }

    pub fn shape(&self) -> &[usize] {
        &self.matrix.stored.shape
    }

    pub fn is_whole(&self) -> bool {
        self.kind <= Kind::Wrapped
    }

    /// Without the wrappers that nest when several parameters of one module have a LoRA.
    pub fn module(&self) -> &str {
        self.owner.trim_end_matches(INNER)
    }

    pub fn layer(&self) -> Option<usize> {
        layer_of(&short_name(&self.owner))
    }
}

/// The language model's layer that a short name is in.
pub(super) fn layer_of(name: &str) -> Option<usize> {
    name.strip_prefix("layers.")?.split('.').next()?.parse().ok()
}

/// From the embedding through the layers to the head, and then the tower. A module's entries are neighbours.
pub(super) fn sorted(tensors: Vec<Stored>) -> Result<Vec<Entry>> {
    ensure!(
        !tensors.is_empty(),
        "it holds no tensors",
        hint = "save the adapter again; under DeepSpeed or FSDP, gather its weights first"
    );
    let mut entries = tensors.into_iter().map(Entry::new).collect::<Result<Vec<_>>>()?;
    entries.sort_by_cached_key(|entry| {
        let name = short_name(&entry.owner);
        let is_head = HEAD.starts_with(&name);
        (name.starts_with(VISION_PREFIX), is_head, entry.layer(), entry.owner.clone(), entry.kind)
    });
    Ok(entries)
}
