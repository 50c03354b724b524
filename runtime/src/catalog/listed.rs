//! The models that `qconv list` shows and that can be served without the hub.

use qconv_error::{Result, ensure, error};
use qconv_format::Artifact;
use qconv_hub::QuantNeeded;

use super::Choice;
use crate::fetch::{self, Download};
use crate::location::Location;
use crate::observer::{Observer, Silent};
use crate::source::is_adapter;
use crate::store::{self, ItemKind};

/// Each under the name that `qconv list` shows, qconv's own artifacts first. A download that holds several sizes or
/// GGUF models gives one for each.
pub fn listed_models(observer: &dyn Observer) -> Result<Vec<Choice>> {
    let mut found = Vec::new();
    for item in store::items()? {
        match item.kind {
            ItemKind::Model if Artifact::is_artifact(&item.path) => {
                found.push((item.name, Location::folder(&item.path)))
            }
            ItemKind::Model => found.push((item.name, Err(error!("it is an export for other programs").into()))),
            ItemKind::Download => found.extend(in_download(item.name)),
            ItemKind::Unfinished => {}
        }
    }
    let choice = |(name, location): (String, Result<Location>)| {
        let skip = |error: &_| observer.note(&format_args!("leaving out {name}: {error:#}"));
        Some(Choice { location: location.inspect_err(skip).ok()?, given: name.clone(), name: Some(name) })
    };
    let choices = Vec::from_iter(found.into_iter().filter_map(choice));
    ensure!(!choices.is_empty(), "`qconv list` shows no model to serve", hint = "run `qconv pull` or `qconv quantize`");
    Ok(choices)
}

fn in_download(name: String) -> Vec<(String, Result<Location>)> {
    let whole = cached(&name);
    let Some(QuantNeeded { quants, .. }) = whole.as_ref().err().and_then(|error| error.downcast_ref()) else {
        return vec![(name, whole)];
    };
    let names = quants.iter().map(|(quant, _)| format!("{name}:{quant}"));
    names.map(|name| (name.clone(), cached(&name))).collect()
}

fn cached(name: &str) -> Result<Location> {
    let snapshot = fetch::offline(|| fetch::pull(name, None, Download::Outline, &Silent))?;
    ensure!(snapshot.missing_bytes == 0, "its weights have not been pulled");
    ensure!(!is_adapter(&snapshot.folder, Some(&snapshot)), "it is an adapter");
    Ok(Location::Repository { name: name.into(), commit: Some(snapshot.commit) })
}
