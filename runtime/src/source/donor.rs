//! Opens a model to lend one of its parts to another.

use std::sync::Arc;

use qconv_convert::{Checkpoint, GgufModel, WithMtpFrom, WithVisionFrom};
use qconv_error::Result;

use super::{Companions, Contents, OpenedModel, gguf, is_artifact_or_remains};
use crate::fetch::{Download, Part, fetch};
use crate::location::Location;
use crate::observer::Observer;

impl OpenedModel {
    /// Of a checkpoint, only the part's shards are fetched.
    pub(super) fn donor(
        location: Location,
        part: Part,
        is_for_planning: bool,
        observer: &dyn Observer,
    ) -> Result<Self> {
        let (folder, snapshot) = fetch(&location, Download::Part { part, is_for_planning }, observer)?;
        let alone = &Companions::default();
        let contents = match (gguf::files(&location, snapshot.as_ref()), part) {
            (Some((files, unfetched)), Part::MtpHead) => Ok(Contents::Gguf(
                GgufModel::open_mtp_head(&files.parts[0], files.mtp_head.as_deref(), &unfetched)?.into(),
            )),
            (Some((mut files, unfetched)), Part::VisionTower) => {
                files.mtp_head = None;
                let model = Self::of_gguf(location, folder, snapshot, (files, unfetched), alone, observer)?;
                return Ok(Self { is_for_planning, ..model });
            }
            (None, Part::MtpHead) => Checkpoint::open_mtp_head(&folder).map(Arc::new).map(Contents::Checkpoint),
            (None, Part::VisionTower) => Checkpoint::open_vision_tower(&folder).map(Arc::new).map(Contents::Checkpoint),
        };
        match contents {
            Ok(contents) => Ok(Self { is_for_planning, ..Self::new(location, folder, snapshot, contents) }),
            Err(_) if is_for_planning => Self::outline(location, alone, None, observer),
            Err(_) if is_artifact_or_remains(&folder) => Self::open(location, None, alone, observer),
            Err(error) => Err(error),
        }
    }

    pub(super) fn take_mtp_head(&mut self, donor: Self) -> Result<()> {
        self.tensors = Arc::new(WithMtpFrom::new(self.tensors.clone(), donor.tensors.clone())?);
        self.mtp_donor = Some(donor.into());
        Ok(())
    }

    pub(super) fn take_vision_tower(&mut self, donor: Self) -> Result<()> {
        self.tensors = Arc::new(WithVisionFrom::new(self.tensors.clone(), donor.tensors.clone())?);
        self.vision_donor = Some(donor.into());
        Ok(())
    }
}
