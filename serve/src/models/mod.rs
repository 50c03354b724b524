//! The models of one server: which there are, which are loaded, and who is using them.
//!
//! A request takes a [`Lease`] on its model, and a model with a lease is never unloaded. If the model is not loaded,
//! the request waits for the thread in `swapper.rs`.

mod swapper;

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use qconv_error::{Context, Error, Kind, Result, bail, ensure, error};
use swapper::Swapper;
use tokio::sync::oneshot;

use crate::engine::Stats;
use crate::service::Purpose;
use crate::{Description, RequestError, Service};

/// For so long after a model has failed to load, its requests get that error without another try, so that a client
/// that keeps asking does not keep pushing other models out.
const RETRY_TIME: Duration = Duration::from_secs(30);

/// Brings models into memory. A model is its index among the [`Listing`]s.
pub trait Loader: Send {
    /// Reads and checks the model's files. Nothing is unloaded for a model that fails here.
    fn open(&self, model: usize) -> Result<Box<dyn Loadable + '_>>;

    /// Called once a model's memory has been freed.
    fn after_unloading(&self) {}
}

pub trait Loadable {
    /// Whether memory holds it beside these models, with all that it would have alone.
    fn fits_beside(&self, loaded: &[usize]) -> bool;

    fn load(self: Box<Self>) -> Result<Service>;
}

/// One model that a server offers.
pub struct Listing {
    pub name: String,
    /// What the user called it, which picks it too.
    pub alias: Option<String>,
    /// `None` if it could not be read.
    pub description: Option<Description>,
    /// If it is loaded already.
    pub service: Option<Arc<Service>>,
}

impl From<Arc<Service>> for Listing {
    fn from(service: Arc<Service>) -> Self {
        let description = Some(service.description().clone());
        Self { name: service.name().into(), alias: None, description, service: Some(service) }
    }
}

#[derive(Clone, Copy)]
pub struct LoadLimits {
    /// The most models in memory, however many would fit.
    pub max_loaded: usize,
    /// How long a model stays loaded without a request.
    pub idle_time: Option<Duration>,
    /// The most requests that wait for a model to load.
    pub max_waiting: usize,
}

pub struct Models {
    shared: Arc<Shared>,
    max_waiting: usize,
}

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    slots: Vec<Slot>,
    /// In order of arrival.
    waiting: VecDeque<Waiter>,
    /// The model that gets no new lease, because it has to make room.
    draining: Option<usize>,
    /// Whether an engine is being stopped, which writes its prompt cache to disk.
    is_unloading: bool,
    is_closed: bool,
    /// A device that was lost while a model loaded.
    failure: Option<Error>,
    /// The counters of the engines that have been unloaded.
    retired: Stats,
}

struct Slot {
    listing: Listing,
    leases: usize,
    last_used: Instant,
    failure: Option<(Instant, Error)>,
}

struct Waiter {
    model: usize,
    sender: oneshot::Sender<Result<Lease, Error>>,
}

/// A loaded model, which stays so until this is dropped.
pub(crate) struct Lease {
    // Dropped first, so that the last owner is always the thread that unloads.
    service: Arc<Service>,
    _count: LeaseCount,
}

struct LeaseCount {
    shared: Arc<Shared>,
    model: usize,
}

impl Deref for Lease {
    type Target = Service;

    fn deref(&self) -> &Service {
        &self.service
    }
}

impl Drop for LeaseCount {
    fn drop(&mut self) {
        let slot = &mut self.shared.state.lock().slots[self.model];
        slot.leases -= 1;
        slot.last_used = Instant::now();
        self.shared.changed.notify_all();
    }
}

impl State {
    /// The lease must not be dropped while the state is locked.
    fn lease(&mut self, shared: &Arc<Shared>, model: usize) -> Option<Lease> {
        let slot = &mut self.slots[model];
        let service = slot.listing.service.clone().filter(|_| self.draining != Some(model))?;
        slot.leases += 1;
        Some(Lease { service, _count: LeaseCount { shared: shared.clone(), model } })
    }

    fn services(&self) -> impl Iterator<Item = &Arc<Service>> {
        self.slots.iter().filter_map(|slot| slot.listing.service.as_ref())
    }

    fn forget_departed(&mut self) {
        self.waiting.retain(|waiter| !waiter.sender.is_closed());
    }
}

/// A model as clients are told of it.
pub(crate) struct Listed {
    pub name: String,
    pub description: Option<Description>,
    pub is_loaded: bool,
}

impl From<Arc<Service>> for Models {
    /// One model that stays loaded.
    fn from(service: Arc<Service>) -> Self {
        Self::listing(vec![service.into()], 0)
    }
}

impl From<Service> for Models {
    fn from(service: Service) -> Self {
        Arc::new(service).into()
    }
}

impl Models {
    /// Models that `loader` loads when they are asked for. There must be at least one.
    pub fn new(listings: Vec<Listing>, loader: impl Loader + 'static, limits: LoadLimits) -> Result<Self> {
        ensure!(!listings.is_empty(), "there is no model to serve");
        let models = Self::listing(listings, limits.max_waiting);
        let swapper = Swapper { shared: models.shared.clone(), loader: Box::new(loader), limits };
        let thread = std::thread::Builder::new().name("models".into()).spawn(move || swapper.run());
        thread.map(|_| models).context("cannot start the thread that loads models")
    }

    fn listing(listings: Vec<Listing>, max_waiting: usize) -> Self {
        let slot = |listing| Slot { listing, leases: 0, last_used: Instant::now(), failure: None };
        let state = State { slots: listings.into_iter().map(slot).collect(), ..State::default() };
        Self { shared: Arc::new(Shared { state: Mutex::new(state), changed: Condvar::new() }), max_waiting }
    }

    pub(crate) fn count(&self) -> usize {
        self.shared.state.lock().slots.len()
    }

    pub(crate) fn listed(&self, model: usize) -> Listed {
        let Listing { name, description, service, .. } = &self.shared.state.lock().slots[model].listing;
        Listed { name: name.clone(), description: description.clone(), is_loaded: service.is_some() }
    }

    /// The model of this name. Without a name it is the first of the wanted kind. A lone model answers to any name.
    pub(crate) fn find(&self, name: Option<&str>, purpose: Purpose) -> Result<usize, RequestError> {
        let state = self.shared.state.lock();
        let listings = || state.slots.iter().map(|slot| &slot.listing);
        let Some(name) = name.filter(|name| !name.is_empty() && state.slots.len() > 1) else {
            let suits = |it: &Description| it.embeds() == (purpose == Purpose::Embeddings);
            return Ok(listings().position(|listing| listing.description.as_ref().is_some_and(suits)).unwrap_or(0));
        };
        let by_alias = || listings().position(|listing| listing.alias.as_deref() == Some(name));
        listings().position(|listing| listing.name == name).or_else(by_alias).ok_or_else(|| {
            let names = Vec::from_iter(listings().map(|listing| format!("`{}`", listing.name))).join(", ");
            let error = error!("this server has no model `{name:.200}`", hint = "its models are {names}");
            RequestError::new("model", error.with_kind(Kind::UnknownModel))
        })
    }

    /// Refuses a request before it is read, if the only model's queue is full.
    pub(crate) fn check_room(&self) -> Result<(), RequestError> {
        let state = self.shared.state.lock();
        let only = state.services().next().filter(|_| state.slots.len() == 1);
        only.map_or(Ok(()), |service| service.admit().map(drop))
    }

    /// Waits until the model is loaded. Dropping the future gives up the wait.
    pub(crate) async fn lease(&self, model: usize) -> Result<Lease, Error> {
        let (sender, answer) = oneshot::channel();
        {
            let mut state = self.shared.state.lock();
            if let Some(lease) = state.lease(&self.shared, model) {
                return Ok(lease);
            }
            ensure!(!state.is_closed, shutting_down());
            if let Some((_, failure)) = state.slots[model].failure.as_ref().filter(|it| it.0.elapsed() < RETRY_TIME) {
                bail!(failure.clone());
            }
            state.forget_departed();
            let full = || error!("too many requests wait for a model to load", hint = "try again in a moment");
            ensure!(state.waiting.len() < self.max_waiting, full().with_kind(Kind::Busy));
            state.waiting.push_back(Waiter { model, sender });
            self.shared.changed.notify_all();
        }
        answer.await.unwrap_or_else(|_| Err(shutting_down()))
    }

    pub(crate) fn is_healthy(&self) -> bool {
        let state = self.shared.state.lock();
        !state.is_closed && state.failure.is_none() && state.services().all(|service| service.engine().is_healthy())
    }

    /// Why the server cannot go on, if a device was lost.
    pub(crate) fn failure(&self) -> Option<Error> {
        let state = self.shared.state.lock();
        state.failure.clone().or_else(|| state.services().find_map(|service| service.engine().failure()))
    }

    /// Of all engines together. A request that waits for its model counts as waiting.
    pub(crate) fn stats(&self) -> Stats {
        let mut state = self.shared.state.lock();
        state.forget_departed();
        let own = Stats { waiting: state.waiting.len(), ..state.retired };
        state.services().fold(own, |sum, service| sum + service.engine().stats())
    }

    /// Loads nothing more, and gives running replies `grace` to finish.
    pub(crate) fn close(&self, grace: Duration) {
        let mut state = self.shared.state.lock();
        state.is_closed = true;
        state.waiting.clear();
        state.services().for_each(|service| service.engine().close(grace));
        self.shared.changed.notify_all();
    }

    /// Stops every engine, and waits for that. It does not wait for a model that is loading, which can take minutes.
    pub(crate) fn unload_all(&self) {
        self.close(Duration::ZERO);
        let mut state = self.shared.state.lock();
        self.shared.changed.wait_while(&mut state, |state| state.is_unloading);
        let services = Vec::from_iter(state.slots.iter_mut().filter_map(|slot| slot.listing.service.take()));
        drop(state);
        drop(services);
    }
}

impl Drop for Models {
    fn drop(&mut self) {
        self.unload_all();
    }
}

fn shutting_down() -> Error {
    error!("the server is shutting down").with_kind(Kind::ShuttingDown)
}
