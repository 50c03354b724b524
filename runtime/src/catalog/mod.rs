//! The models that a server was started with, and how each is loaded when a request names it.
//!
//! All fetching is done at the start. A request never makes the server ask the hub.

mod listed;
mod room;

use std::sync::Arc;

pub use listed::listed_models;
use qconv_error::{Error, Result, bail, ensure, invalid};
use qconv_format::embedding;
use qconv_kernels::KvType;
use qconv_serve::{Description, ImageHosts, Listing, Loadable, Loader, Service};
use room::Room;

use crate::fetch;
use crate::load::load_opened;
use crate::location::Location;
use crate::observer::Observer;
use crate::options::ModelOptions;
use crate::source::{Companions, OpenedModel};

/// OpenAI's limit. With its whole context, an embedding model would leave little room for the one that it serves.
const EMBEDDING_CONTEXT: usize = 8192;

/// A model as the user names it.
pub struct Choice {
    pub location: Location,
    /// What the user typed, or what `qconv list` shows.
    pub given: String,
    /// What clients are to call it, if not by its own name.
    pub name: Option<String>,
}

pub struct Catalog {
    entries: Vec<Entry>,
    image_hosts: ImageHosts,
    observer: Box<dyn Observer + Send>,
    /// Returns to the system what the allocator keeps of freed memory.
    trim_heap: fn(),
}

struct Entry {
    name: String,
    /// At the commit that was fetched.
    location: Location,
    options: ModelOptions,
    room: Room,
}

impl Entry {
    fn new(name: String, source: &OpenedModel, options: &ModelOptions) -> Result<Self> {
        let mut options = options.clone();
        if embedding::pooling(&*source.tensors)?.is_some() {
            // Documents share no prefixes worth keeping.
            options = ModelOptions { prompt_cache: Some(0), prompt_cache_dir: None, chat_template: None, ..options };
        }
        Ok(Self { name, location: source.location.clone(), options, room: Room::ALL })
    }
}

impl Catalog {
    pub fn new(image_hosts: ImageHosts, observer: impl Observer + Send + 'static, trim_heap: fn()) -> Self {
        Self { entries: Vec::new(), image_hosts, observer: Box::new(observer), trim_heap }
    }

    /// Loads the server's only model, which `on_loaded` then gets to see.
    pub fn add_only(
        &mut self,
        choice: Choice,
        options: &ModelOptions,
        on_loaded: impl FnOnce(&OpenedModel),
    ) -> Result<Listing> {
        let source = OpenedModel::open(choice.location, options.key.as_ref(), &options.companions, &*self.observer)?;
        self.entries.push(Entry::new(choice.name.unwrap_or_else(|| source.name()), &source, options)?);
        Ok(Arc::new(self.start(&self.entries[0], source, on_loaded)?).into())
    }

    fn start(&self, entry: &Entry, source: OpenedModel, on_loaded: impl FnOnce(&OpenedModel)) -> Result<Service> {
        let model = load_opened(source, &entry.options, &*self.observer)?;
        on_loaded(&model.source);
        // What loading has freed must count as free when the context is chosen.
        (self.trim_heap)();
        let service = model.into_service()?.named(&entry.name).fetch_images_from(self.image_hosts.clone());
        (self.trim_heap)();
        Ok(service)
    }

    /// Fetches and describes several models, and loads none. One on this machine that cannot be read is listed all the
    /// same, and fails its own requests.
    pub fn add_several(&mut self, choices: Vec<Choice>, options: &ModelOptions) -> Result<Vec<Listing>> {
        let hint = "put that part into the model with `qconv convert`, or serve it alone";
        let problem = invalid!("--mmproj, --mtp-from, --vision-from and --adapter are for one model", hint = hint);
        ensure!(options.companions == Companions::default(), problem);
        let mut listings = Vec::new();
        let mut failures = Vec::new();
        for choice in &choices {
            let (entry, description) = match self.examine(choice, options) {
                Ok((entry, description)) => (entry, Some(description)),
                Err(error) if matches!(choice.location, Location::Repository { commit: None, .. }) => {
                    return Err(error);
                }
                Err(error) => {
                    failures.push(Error::from(error).context(format_args!("cannot serve `{}`", choice.given)));
                    let name = choice.name.as_ref().unwrap_or(&choice.given).clone();
                    let location = choice.location.clone();
                    (Entry { name, location, options: options.clone(), room: Room::ALL }, None)
                }
            };
            self.entries.push(entry);
            listings.push(Listing {
                name: String::new(),
                alias: Some(choice.given.clone()),
                description,
                service: None,
            });
        }
        ensure!(failures.len() < choices.len(), failures.remove(0));
        failures.iter().for_each(|failure| self.observer.warn(failure));
        let names = distinct_names(&choices, &self.entries)?;
        for ((entry, listing), name) in self.entries.iter_mut().zip(&mut listings).zip(names) {
            listing.name.clone_from(&name);
            entry.name = name;
        }
        (self.trim_heap)();
        Ok(listings)
    }

    fn examine(&self, Choice { location, name, .. }: &Choice, options: &ModelOptions) -> Result<(Entry, Description)> {
        let observer = &*self.observer;
        let mut source = OpenedModel::open_for_planning(location.clone(), &options.companions, observer)?;
        if source.missing_bytes() > 0 || matches!(location, Location::Repository { commit: None, .. }) {
            source = OpenedModel::open(location.clone(), options.key.as_ref(), &options.companions, observer)?;
        }
        let mut entry = Entry::new(name.clone().unwrap_or_else(|| source.name()), &source, options)?;
        let tensors = &*source.tensors;
        let options = &mut entry.options;
        if embedding::pooling(tensors)?.is_some() {
            // They are meant for the chat model, and would make new vectors disagree with those in an index.
            options.yarn = None;
            options.kv_type = KvType::default();
            options.context = Some(options.context.map_or(EMBEDDING_CONTEXT, |context| context.min(EMBEDDING_CONTEXT)));
        }
        let architecture = options.architecture(tensors.architecture());
        // One --context stands for all models.
        options.context = options.context.map(|context| context.min(architecture.context_length));
        options.engine_config(tensors.architecture())?;
        entry.room = Room::plan(tensors, options)?;
        let takes_images = architecture.vision.is_some() && options.image_tokens != Some(0);
        let description =
            Description::read(tensors, options.chat_template.as_deref(), entry.room.context, takes_images)?;
        Ok((entry, description))
    }
}

/// Two sizes of one model have the same name of their own, and then go by what the user called them.
fn distinct_names(choices: &[Choice], entries: &[Entry]) -> Result<Vec<String>> {
    let is_shared = |name: &String| entries.iter().filter(|entry| entry.name == *name).count() > 1;
    let name = |(choice, entry): (&Choice, &Entry)| match choice.name.is_none() && is_shared(&entry.name) {
        true => choice.given.clone(),
        false => entry.name.clone(),
    };
    let names = Vec::from_iter(choices.iter().zip(entries).map(name));
    if let Some((_, twice)) = names.iter().enumerate().find(|&(index, name)| names[..index].contains(name)) {
        bail!(invalid!("two models have the name `{twice}`", hint = "leave one out, or give each its own --name"));
    }
    Ok(names)
}

impl Loader for Catalog {
    fn open(&self, model: usize) -> Result<Box<dyn Loadable + '_>> {
        let entry @ Entry { location, options, .. } = &self.entries[model];
        let open = || OpenedModel::open(location.clone(), options.key.as_ref(), &options.companions, &*self.observer);
        let source = fetch::offline(open)?;
        Ok(Box::new(Opened { catalog: self, entry, source }))
    }

    fn after_unloading(&self) {
        (self.trim_heap)();
    }
}

struct Opened<'a> {
    catalog: &'a Catalog,
    entry: &'a Entry,
    source: OpenedModel,
}

impl Loadable for Opened<'_> {
    fn fits_beside(&self, loaded: &[usize]) -> bool {
        let others = Vec::from_iter(loaded.iter().map(|&model| &self.catalog.entries[model].room));
        self.entry.room.is_left_by(&others, &*self.source.tensors, &self.entry.options)
    }

    fn load(self: Box<Self>) -> Result<Service> {
        self.catalog.start(self.entry, self.source, |_| ())
    }
}
