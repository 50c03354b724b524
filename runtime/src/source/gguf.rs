//! Opens a GGUF model with the projector and the MTP head that go with it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use qconv_convert::{GgufModel, Unfetched, gguf_files_beside};
use qconv_error::{Error, Result};
use qconv_format::{GgufFiles, TensorSource};
use qconv_hub::Snapshot;

use super::{Companions, Contents, OpenedModel};
use crate::location::Location;
use crate::observer::Observer;

/// The files that a location means, if it is a GGUF model, and the headers of those that have not been fetched.
pub(super) fn files(location: &Location, snapshot: Option<&Snapshot>) -> Option<(GgufFiles<PathBuf>, Unfetched)> {
    match location {
        Location::File(path) => Some((gguf_files_beside(path), Unfetched::new())),
        _ => snapshot.and_then(|snapshot| Some((snapshot.gguf.clone()?, snapshot.unfetched.clone()))),
    }
}

impl OpenedModel {
    /// A companion that the user named must be usable. One that was only found beside the model need not be.
    pub(super) fn of_gguf(
        location: Location,
        folder: PathBuf,
        snapshot: Option<Snapshot>,
        (files, unfetched): (GgufFiles<PathBuf>, Unfetched),
        named: &Companions,
        observer: &dyn Observer,
    ) -> Result<Self> {
        let report = |part: &str, file: &Path, taken: Result<()>| match taken {
            Ok(()) => observer
                .note(&format_args!("taking the {part} from {}", file.file_name().unwrap_or_default().display())),
            Err(error) => observer.warn(&Error::from(error).context(format!("going on without the {part}"))),
        };
        let mut model = GgufModel::open(&files.parts[0], &unfetched)?;
        match (&named.projector, &files.projector) {
            (Some(file), _) => model.add_projector(file, &unfetched)?,
            (None, Some(file)) if named.vision_from.is_none() => {
                report("vision tower", file, model.add_projector(file, &unfetched))
            }
            (None, _) => {}
        }
        let lacks_head = model.architecture().mtp.is_none() && named.mtp_from.is_none();
        let mut opened = Self::new(location, folder, snapshot, Contents::Gguf(Arc::new(model)));
        if let Some(file) = files.mtp_head.filter(|_| lacks_head) {
            let borrow = |head: GgufModel| {
                let location = Location::File(file.clone());
                let contents = Contents::Gguf(Arc::new(head));
                opened.take_mtp_head(Self::new(location, opened.folder.clone(), opened.snapshot.clone(), contents))
            };
            report("MTP head", &file, GgufModel::open_mtp_head(&file, None, &unfetched).and_then(borrow));
        }
        Ok(opened)
    }
}
