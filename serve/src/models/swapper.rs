//! The thread that loads and unloads models.
//!
//! It serves the request that has waited longest. A model that must make room gets no new lease, so its running
//! requests end and its new ones queue up behind the others. No model can starve another.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;
use qconv_error::{Error, Kind, error};

use super::{LoadLimits, Loader, Shared, State, Waiter};
use crate::Service;
use crate::engine::Stats;

/// How soon a model that is making room takes requests again once the client that it was for has left.
const DEPARTURE_POLL: Duration = Duration::from_millis(250);

pub(super) struct Swapper {
    pub shared: Arc<Shared>,
    pub loader: Box<dyn Loader>,
    pub limits: LoadLimits,
}

impl State {
    fn loaded(&self) -> Vec<usize> {
        (0..self.slots.len()).filter(|&model| self.slots[model].listing.service.is_some()).collect()
    }

    /// The loaded model that has been without a request for longest, or else any that is at work.
    fn least_recently_used(&self) -> Option<usize> {
        self.loaded().into_iter().min_by_key(|&model| (self.slots[model].leases > 0, self.slots[model].last_used))
    }

    fn is_wanted(&mut self, model: usize) -> bool {
        self.forget_departed();
        self.waiting.iter().any(|waiter| waiter.model == model)
    }

    fn take_waiters(&mut self, is_taken: impl Fn(&Self, usize) -> bool) -> Vec<Waiter> {
        let (taken, left): (Vec<_>, Vec<_>) =
            std::mem::take(&mut self.waiting).into_iter().partition(|waiter| is_taken(self, waiter.model));
        self.waiting = left.into();
        taken
    }
}

impl Swapper {
    pub(super) fn run(self) {
        while let Some(model) = self.next_wanted() {
            let began = Instant::now();
            let loaded = panic::catch_unwind(AssertUnwindSafe(|| self.load(model)));
            match loaded.unwrap_or_else(|_| Err(error!("loading panicked"))) {
                Ok(Some(service)) => self.install(model, service, began),
                Ok(None) => {}
                Err(error) => self.fail(model, error),
            }
            self.grant_leases();
        }
    }

    /// Waits for a request, and meanwhile unloads the models that stay idle. `None` once the server stops.
    fn next_wanted(&self) -> Option<usize> {
        let mut state = self.shared.state.lock();
        while !state.is_closed {
            state.forget_departed();
            if let Some(waiter) = state.waiting.front() {
                return Some(waiter.model);
            }
            let idle = state.least_recently_used().filter(|&model| state.slots[model].leases == 0);
            match idle.and_then(|model| Some((model, state.slots[model].last_used + self.limits.idle_time?))) {
                Some((model, end)) if end <= Instant::now() => self.unload(&mut state, model, "as it was idle"),
                Some((_, end)) => drop(self.shared.changed.wait_until(&mut state, end)),
                None => self.shared.changed.wait(&mut state),
            }
        }
        None
    }

    /// `None` if its requests have left in the meantime.
    fn load(&self, model: usize) -> Result<Option<Service>, Error> {
        let mut needs_everything = false;
        loop {
            let opened = self.loader.open(model)?;
            let is_alone = loop {
                let loaded = self.shared.state.lock().loaded();
                let may_join = !needs_everything && loaded.len() < self.limits.max_loaded;
                if loaded.is_empty() || may_join && opened.fits_beside(&loaded) {
                    break loaded.is_empty();
                }
                if !self.unload_one_for(model) {
                    return Ok(None);
                }
            };
            // The model that was to make room may not be the one that did.
            self.grant_leases();
            match opened.load().map_err(Error::from) {
                // Another program may have taken memory since the estimate.
                Err(error) if error.kind == Kind::OutOfMemory && !is_alone => needs_everything = true,
                result => return result.map(Some),
            }
        }
    }

    /// Waits until a model has no lease, and unloads it. False if nobody wants `model` any more.
    fn unload_one_for(&self, model: usize) -> bool {
        let mut state = self.shared.state.lock();
        while state.is_wanted(model) {
            let Some(oldest) = state.least_recently_used() else { return true };
            if state.slots[oldest].leases == 0 {
                self.unload(&mut state, oldest, "to make room");
                return true;
            }
            // It stays the same one, or two busy models could take turns for ever.
            state.draining.get_or_insert(oldest);
            self.shared.changed.wait_for(&mut state, DEPARTURE_POLL);
        }
        false
    }

    fn unload(&self, state: &mut MutexGuard<State>, model: usize, reason: &str) {
        let Some(service) = state.slots[model].listing.service.take() else { return };
        let name = state.slots[model].listing.name.clone();
        let Stats { steps, rows, preemptions, .. } = service.engine().stats();
        state.retired = state.retired + Stats { steps, rows, preemptions, ..Stats::default() };
        state.failure = state.failure.take().or_else(|| service.engine().failure());
        state.draining.take_if(|draining| *draining == model);
        state.is_unloading = true;
        MutexGuard::unlocked(state, || {
            drop(service);
            self.loader.after_unloading();
            tracing::info!("unloaded {name} {reason}");
        });
        state.is_unloading = false;
        self.shared.changed.notify_all();
    }

    fn install(&self, model: usize, service: Service, began: Instant) {
        let mut state = self.shared.state.lock();
        if state.is_closed {
            return drop(state);
        }
        let slot = &mut state.slots[model];
        let seconds = began.elapsed().as_secs_f64();
        let context = service.engine().context();
        tracing::info!("loaded {} in {seconds:.1} s, with a context of {context} tokens", slot.listing.name);
        slot.listing.description = Some(service.description().clone());
        slot.listing.service = Some(Arc::new(service));
        slot.last_used = Instant::now();
    }

    fn fail(&self, model: usize, cause: Error) {
        self.loader.after_unloading();
        let mut state = self.shared.state.lock();
        if cause.kind == Kind::DeviceLost {
            state.failure = Some(cause.clone());
        }
        let slot = &mut state.slots[model];
        let error = cause.context(format_args!("cannot load `{}`", slot.listing.name)).with_kind(Kind::NotLoaded);
        tracing::error!("{error}");
        slot.failure = Some((Instant::now(), error.clone()));
        for waiter in state.take_waiters(|_, wanted| wanted == model) {
            // Its client may have left.
            let _ = waiter.sender.send(Err(error.clone()));
        }
    }

    /// Lets in every request whose model is loaded.
    fn grant_leases(&self) {
        let mut state = self.shared.state.lock();
        state.draining = None;
        let waiters = state.take_waiters(|state, model| state.slots[model].listing.service.is_some());
        let granted = waiters.into_iter().filter_map(|it| Some((state.lease(&self.shared, it.model)?, it.sender)));
        let granted = Vec::from_iter(granted);
        drop(state);
        // A lease whose client has left ends here.
        granted.into_iter().for_each(|(lease, sender)| drop(sender.send(Ok(lease))));
    }
}
