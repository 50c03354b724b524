//! The HTTP server.

mod auth;
mod body;
mod error;
mod exchange;
mod metrics;
mod origin;
mod page;
mod routes;
mod tokens;
mod writers;

use std::future::IntoFuture;
use std::net::TcpListener;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use axum::serve::ListenerExt;
use tokio::sync::{oneshot, watch};

use crate::Service;
use crate::engine::Stats;

/// How many prompts are rendered and tokenized at once, which bounds the memory that takes.
const PREPARING_THREADS: usize = 4;
/// How long clients get to read the end of their replies once the engine has given them up.
const FLUSH_TIME: Duration = Duration::from_secs(1);
/// How often the server looks whether the engine has lost a device, or has ended its last reply.
const ENGINE_POLL: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct ServerOptions {
    /// The key that every route but `/health` and the chat page demands.
    pub api_key: Option<String>,
    /// How long running replies may go on once the server is told to stop.
    pub shutdown_grace: Duration,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self { api_key: None, shutdown_grace: Duration::from_secs(30) }
    }
}

impl ServerOptions {
    /// What [`serve`] would refuse, for callers that want to know before they load a model.
    pub fn check(&self) -> Result<()> {
        ensure!(
            self.api_key.as_ref().is_none_or(|key| !key.is_empty() && key.trim() == key),
            "the API key is empty, or begins or ends with white space\nhint: check the value of --api-key"
        );
        Ok(())
    }
}

/// Stops a server from another thread, as a signal would.
#[derive(Clone, Default)]
pub struct Shutdown {
    requests: watch::Sender<usize>,
}

impl Shutdown {
    /// The first call lets running replies finish within the grace period. A second one ends them at once.
    pub fn request(&self) {
        self.requests.send_modify(|count| *count += 1);
    }

    async fn requested(&self, times: usize) {
        // This fails only when every sender is gone, and `self` is one.
        let _ = self.requests.subscribe().wait_for(|&count| count >= times).await;
    }
}

/// A server's settings, for those who need more than [`ServerOptions`] has.
#[derive(Clone, Default)]
pub struct Server {
    options: ServerOptions,
    origins: Vec<String>,
}

impl Server {
    pub fn new(options: ServerOptions) -> Self {
        Self { options, origins: Vec::new() }
    }

    /// Lets the pages of these web origins, such as `https://chat.example`, use the server. `*` is any.
    pub fn allow_origins(mut self, origins: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        for origin in origins {
            self.origins.push(origin::parse(origin.as_ref())?);
        }
        Ok(self)
    }

    /// Answers requests until SIGTERM or Ctrl-C, then lets running replies finish. Blocks.
    pub fn serve(self, service: impl Into<Arc<Service>>, listener: TcpListener) -> Result<()> {
        block_on(async {
            let shutdown = Shutdown::default();
            forward_signals(&shutdown).context("cannot listen for signals")?;
            run(service.into(), listener, self, &shutdown).await
        })
    }

    /// Like [`serve`](Self::serve), but stops on `shutdown` and leaves signals alone.
    pub fn serve_until(
        self,
        service: impl Into<Arc<Service>>,
        listener: TcpListener,
        shutdown: &Shutdown,
    ) -> Result<()> {
        block_on(run(service.into(), listener, self, shutdown))
    }
}

/// [`Server::serve`] with nothing but `options`.
pub fn serve(service: impl Into<Arc<Service>>, listener: TcpListener, options: ServerOptions) -> Result<()> {
    Server::new(options).serve(service, listener)
}

/// [`Server::serve_until`] with nothing but `options`.
pub fn serve_until(
    service: impl Into<Arc<Service>>,
    listener: TcpListener,
    options: ServerOptions,
    shutdown: &Shutdown,
) -> Result<()> {
    Server::new(options).serve_until(service, listener, shutdown)
}

/// One thread moves all the bytes, which leaves the cores to the engine.
fn block_on(server: impl Future<Output = Result<()>>) -> Result<()> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.max_blocking_threads(PREPARING_THREADS).enable_all().build()?;
    let result = runtime.block_on(server);
    runtime.shutdown_timeout(FLUSH_TIME);
    result
}

async fn run(service: Arc<Service>, listener: TcpListener, server: Server, shutdown: &Shutdown) -> Result<()> {
    let Server { options, origins } = server;
    options.check()?;
    let address = listener.local_addr()?;
    let is_private = options.api_key.is_none() && address.ip().is_loopback();
    let router =
        routes::router(service.clone(), options.api_key, origin::Policy { origins, is_private, port: address.port() });
    listener.set_nonblocking(true)?;
    // Without this, a token can wait for the acknowledgement of the one before. Replies work either way.
    let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|socket| drop(socket.set_nodelay(true)));
    let (stop_accepting, stopped) = oneshot::channel::<()>();
    let server = axum::serve(listener, router);
    let mut server = pin!(server.with_graceful_shutdown(async { drop(stopped.await) }).into_future());
    tokio::select! {
        result = &mut server => return Ok(result?),
        () = shutdown.requested(1) => {}
        failure = failure_of(&service) => {
            // Until then `/health` and every request say that the server has failed.
            let _ = tokio::time::timeout(FLUSH_TIME, server).await;
            bail!(failure);
        }
    }

    let grace = options.shutdown_grace;
    tracing::info!("stopping; running replies have {} s to finish", grace.as_secs());
    service.engine().close(grace);
    drop(stop_accepting);
    tokio::select! {
        result = &mut server => return Ok(result?),
        () = tokio::time::sleep(grace) => {}
        () = shutdown.requested(2) => service.engine().close(Duration::ZERO),
    }
    tokio::select! {
        result = server => Ok(result?),
        () = last_replies_of(&service) => Ok(()),
    }
}

/// The engine fails its replies only between steps, and a step can take longer than the time to flush them.
async fn last_replies_of(service: &Service) {
    let has_work = |stats: Stats| stats.running + stats.waiting > 0;
    while has_work(service.engine().stats()) {
        tokio::time::sleep(ENGINE_POLL).await;
    }
    tokio::time::sleep(FLUSH_TIME).await;
}

async fn failure_of(service: &Service) -> String {
    loop {
        match service.engine().failure() {
            Some(failure) => return failure,
            None => tokio::time::sleep(ENGINE_POLL).await,
        }
    }
}

fn forward_signals(shutdown: &Shutdown) -> std::io::Result<()> {
    #[cfg(unix)]
    let signals = {
        use tokio::signal::unix::{SignalKind, signal};
        [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]
    };
    #[cfg(windows)]
    let signals = [tokio::signal::windows::ctrl_c()?];
    for mut signal in signals {
        let shutdown = shutdown.clone();
        tokio::spawn(async move {
            while signal.recv().await.is_some() {
                shutdown.request();
            }
        });
    }
    Ok(())
}
