//! Brings a request to the model that it names.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::http::StatusCode;
use qconv_error::error;
use tokio::sync::oneshot;

use super::body::{self, Body};
use super::error::HttpError;
use super::metrics::Metrics;
use crate::error::Result;
use crate::models::{Lease, Listed};
use crate::request::{Dialect, Field};
use crate::service::{Preparation, Purpose};
use crate::{Models, RequestDefaults};

/// What every handler can reach.
#[derive(Clone)]
pub(super) struct ServerState {
    pub models: Arc<Models>,
    pub defaults: Arc<RequestDefaults>,
    pub metrics: Arc<Metrics>,
    /// The longest silence in a stream.
    pub keep_alive: Duration,
}

/// A request whose body has come and whose model is loaded.
pub(super) struct Call {
    pub service: Lease,
    body: Body,
    defaults: Arc<RequestDefaults>,
}

/// While it waits for its model, a request is kept as bytes, which take far less memory than its parsed JSON.
pub(super) async fn dispatch(state: &ServerState, request: Request, purpose: Purpose) -> Result<Call, HttpError> {
    let mut body = body::read(request).await?;
    let mut name = None;
    if state.models.count() > 1 {
        (name, body) = off_thread(move |_| Ok((body.model()?, body))).await?;
    }
    let model = state.models.find(name.as_deref(), purpose)?;
    let Listed { name, description, .. } = state.models.listed(model);
    // Before another model is unloaded for it.
    description.map_or(Ok(()), |description| description.check(purpose, &name))?;
    let service = state.models.lease(model).await.map_err(crate::RequestError::from)?;
    Ok(Call { service, body, defaults: state.defaults.clone() })
}

impl Call {
    /// Has `work` look at the request's JSON, with the server's defaults filled in.
    pub async fn handle<T: Send + 'static>(
        self,
        dialect: Dialect,
        work: impl FnOnce(&Preparation) -> Result<T> + Send + 'static,
    ) -> Result<(T, Lease), HttpError> {
        let Self { service, mut body, defaults } = self;
        off_thread(move |check_wanted| {
            let mut request = body.parse()?;
            defaults.complete(&mut request, dialect);
            let request = Field::root(&request)?;
            let result = work(&Preparation { service: &service, request, dialect, defaults: &defaults, check_wanted })?;
            Ok((result, service))
        })
        .await
    }
}

/// Runs `work` on a thread where it may take its time. Dropping the future makes its argument fail.
async fn off_thread<T: Send + 'static>(
    work: impl FnOnce(&dyn Fn() -> Result<()>) -> Result<T, HttpError> + Send + 'static,
) -> Result<T, HttpError> {
    let (sender, result) = oneshot::channel();
    tokio::task::spawn_blocking(move || {
        let check_wanted =
            || -> Result<()> { if sender.is_closed() { Err(error!("the client has left").into()) } else { Ok(()) } };
        let result = check_wanted().map_err(HttpError::from).and_then(|()| work(&check_wanted));
        // Nobody reads it if the client has left.
        let _ = sender.send(result);
    });
    let panicked = error!("cannot prepare the prompt");
    result.await.map_err(|_| HttpError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", panicked))?
}
