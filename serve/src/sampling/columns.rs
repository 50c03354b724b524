//! Which token each logit of a row belongs to.

use qconv_kernels::{ROW_GROUP, Recycled};

/// The whole vocabulary, or some of its groups of [`ROW_GROUP`] ids side by side.
pub(crate) struct Columns {
    vocabulary: usize,
    pub groups: Option<Recycled<u32>>,
}

impl Columns {
    pub(crate) fn all(vocabulary: usize) -> Self {
        Self { vocabulary, groups: None }
    }

    /// `groups` must ascend.
    pub(crate) fn of_groups(vocabulary: usize, groups: Recycled<u32>) -> Self {
        Self { vocabulary, groups: (groups.len() < vocabulary.div_ceil(ROW_GROUP)).then_some(groups) }
    }

    /// How many columns are ids. The vocabulary's last group may be followed by padding.
    pub(super) fn len(&self) -> usize {
        let Some(groups) = &self.groups else { return self.vocabulary };
        let end = groups.last().map_or(0, |&last| (last as usize + 1) * ROW_GROUP);
        groups.len() * ROW_GROUP - end.saturating_sub(self.vocabulary)
    }

    pub(super) fn id(&self, column: usize) -> u32 {
        match &self.groups {
            None => column as u32,
            Some(groups) => groups[column / ROW_GROUP] * ROW_GROUP as u32 + (column % ROW_GROUP) as u32,
        }
    }

    /// Changes the logit of `id`, if the row has one.
    pub(super) fn update(&self, logits: &mut [f32], id: u32, change: impl FnOnce(f32) -> f32) {
        let column = match &self.groups {
            None => Some(id as usize),
            Some(groups) => {
                let found = groups.binary_search(&(id / ROW_GROUP as u32));
                found.ok().map(|group| group * ROW_GROUP + id as usize % ROW_GROUP)
            }
        };
        if let Some(logit) = column.and_then(|column| logits.get_mut(column)) {
            *logit = change(*logit);
        }
    }
}
