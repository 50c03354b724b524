//! Where a left-out SOURCE or MODEL comes from: `./qconv.toml`, or else the previous command.

use std::fs;

use qconv_error::{Context, Result, invalid};
use qconv_runtime::destination::RECIPE_FILE;
use qconv_runtime::store::{self, home};
use qconv_runtime::{Location, OpenedModel};
use serde::{Deserialize, Serialize};

use crate::output::{note, warn};
use crate::recipe::RecipeFile;

const PREVIOUS_FILE: &str = "previous.json";

fn from_project(key: &str, text: Option<&str>) -> Result<Option<Location>> {
    text.map(|text| Location::parse(text.trim()).with_context(|| format!("`{key}` in {RECIPE_FILE}"))).transpose()
}

/// What the previous command worked on. The model, if there is one, was made from the source or named after it.
#[derive(Default, Serialize, Deserialize)]
pub struct Previous {
    pub source: Option<Location>,
    /// What was merged into the source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapter: Option<Location>,
    pub model: Option<Location>,
}

impl Previous {
    pub fn of(source: &OpenedModel, model: Option<Location>) -> Self {
        Self { source: Some(source.location.clone()), adapter: source.named_adapter().cloned(), model }
    }

    /// A record that is missing or damaged is as good as none.
    pub fn read() -> Self {
        let read = || serde_json::from_slice(&fs::read(home().ok()?.join(PREVIOUS_FILE)).ok()?).ok();
        read().unwrap_or_default()
    }

    /// The command has done its work, so failing here is only worth a warning.
    pub fn save(&self) {
        if let Err(error) = store::save(PREVIOUS_FILE, self) {
            warn(format_args!("the next command will need the model's name, as QCONV_HOME cannot be written: {error}"));
        }
    }
}

pub fn remember_model(model: &Location) {
    Previous { model: Some(model.clone()), ..Previous::read() }.save();
}

/// Makes a checkpoint or a repository that was pulled both the SOURCE and the MODEL of the next command.
pub fn remember_source(source: &Location) {
    Previous { source: Some(source.clone()), ..Previous::default() }.save();
}

pub fn remember(opened: &OpenedModel) {
    if opened.manifest().is_some() { remember_model(&opened.location) } else { Previous::of(opened, None).save() }
}

fn announced(location: Location, origin: &str) -> Location {
    note(format_args!("using {location}, from {origin}"));
    location
}

pub fn default_source() -> Result<Option<Location>> {
    if let Some(source) = from_project("source", RecipeFile::read()?.source.as_deref())? {
        return Ok(Some(announced(source, RECIPE_FILE)));
    }
    Ok(Previous::read().source.map(|source| announced(source, "the previous command")))
}

/// The adapter that goes with the [`default_source`], which without it would be another model.
pub fn default_adapter() -> Result<Option<String>> {
    let project = RecipeFile::read()?;
    let (adapter, origin) = match project.source {
        Some(_) => (project.adapter, RECIPE_FILE),
        None => (Previous::read().adapter.map(|adapter| adapter.to_string()), "the previous command"),
    };
    Ok(adapter.inspect(|adapter| note(format_args!("using the adapter {adapter}, from {origin}"))))
}

pub fn source(given: Option<&str>) -> Result<Location> {
    let missing = invalid!(
        "no SOURCE was given",
        hint = "name a hub repository, a checkpoint folder or a GGUF file, or run `qconv pull` first"
    );
    given.map_or_else(|| Ok(default_source()?.ok_or(missing)?), Location::parse)
}

pub fn model(given: Option<&str>) -> Result<Location> {
    if let Some(text) = given {
        return Location::parse(text);
    }
    let project = RecipeFile::read()?;
    let previous = Previous::read();
    if let Some(model) = from_project("model", project.model.as_deref())? {
        return Ok(announced(model, RECIPE_FILE));
    }
    // What was made from another source belongs to another project.
    if let Some(source) = from_project("source", project.source.as_deref())?
        && previous.source.as_ref().is_none_or(|previous| previous.to_string() != source.to_string())
    {
        return Ok(announced(source, RECIPE_FILE));
    }
    let missing =
        invalid!("no MODEL was given", hint = "name a folder, a GGUF file or a hub repository, or run `qconv pull`");
    Ok(announced(previous.model.or(previous.source).ok_or(missing)?, "the previous command"))
}
