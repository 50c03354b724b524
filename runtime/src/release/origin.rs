//! What a model was made from, and under which licence.

use qconv_convert::Credits;
use qconv_error::{Error, Result};
use qconv_format::TensorSource;
use qconv_hub::{HubConfig, Licence, RepoId};

use crate::fetch::pinned;
use crate::observer::Observer;

pub struct Origin {
    pub base_model: Option<RepoId>,
    pub licence: Option<Licence>,
}

impl Origin {
    /// Fills in what the user left out. The base is the source's repository, at its commit. The licence is what that
    /// one's card declares, or else what the model's licence file is.
    pub fn complete(
        self,
        model: &dyn TensorSource,
        (repository, commit): (Option<&str>, Option<&str>),
        observer: &dyn Observer,
    ) -> Result<Self> {
        let config = HubConfig::from_env()?;
        let base_model = self.base_model.or_else(|| pinned(&config, repository?, commit).ok());
        let declared = || {
            let found = Licence::of_repo(&config, base_model.as_ref()?, &*observer.download_progress());
            found.unwrap_or_else(|error| {
                let cause = Error::from(error).message;
                observer.warn(&format_args!("cannot read the licence in the base model's card: {cause}"));
                None
            })
        };
        let of_file = model.file("LICENSE")?.map(|text| Licence::of_text(&text));
        Ok(Self { licence: self.licence.or_else(declared).or(of_file), base_model })
    }

    /// For a GGUF file's metadata.
    pub fn credits(&self) -> Credits {
        let licence = self.licence.as_ref();
        Credits {
            licence: licence.map(|licence| licence.id.clone()),
            licence_name: licence.and_then(|licence| licence.name.clone()),
            licence_link: licence.and_then(|licence| licence.link.clone()),
            base_model: self.base_model.as_ref().map(RepoId::full_name),
        }
    }
}
