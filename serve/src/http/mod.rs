//! The HTTP server.

mod auth;
mod body;
mod client;
mod connections;
mod dispatch;
mod embeddings;
mod error;
mod exchange;
mod listing;
mod metrics;
mod options;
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

use axum::middleware;
use client::Client;
use connections::Connections;
pub use options::ServerOptions;
use qconv_error::{Context, Error, Result, bail};
use tokio::sync::{oneshot, watch};

use crate::Models;
use crate::engine::Stats;

/// How many prompts are rendered and tokenized at once, which bounds the memory that takes.
const PREPARING_THREADS: usize = 4;
/// Those threads end as soon as they are idle. `tokenizers` keeps a cache of words in each for every tokenizer that it
/// has used, and frees none of them when a model is unloaded.
const PREPARING_IDLE_TIME: Duration = Duration::from_millis(1);
/// How long clients get to read the end of their replies once the engine has given them up.
const FLUSH_TIME: Duration = Duration::from_secs(1);
/// How often the server looks whether the engine has lost a device, or has ended its last reply.
const ENGINE_POLL: Duration = Duration::from_millis(250);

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

/// Answers requests until it is told to stop, then lets running replies finish. Blocks.
pub fn serve(models: impl Into<Models>, listener: TcpListener, options: ServerOptions) -> Result<()> {
    serve_models(Arc::new(models.into()), listener, options)
}

/// Not generic, so that the server is compiled here, and not again in each caller.
fn serve_models(models: Arc<Models>, listener: TcpListener, options: ServerOptions) -> Result<()> {
    // One thread moves all the bytes, which leaves the cores to the engine.
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.max_blocking_threads(PREPARING_THREADS).thread_keep_alive(PREPARING_IDLE_TIME);
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(run(models.clone(), listener, options));
    runtime.shutdown_timeout(FLUSH_TIME);
    models.unload_all();
    result
}

async fn run(models: Arc<Models>, listener: TcpListener, options: ServerOptions) -> Result<()> {
    let shutdown =
        options.shutdown.clone().map_or_else(shutdown_on_signals, Ok).context("cannot listen for signals")?;
    let policy = options.policy(listener.local_addr()?)?;
    let connections = Connections::new(listener, &options)?;
    let router = routes::router(models.clone(), &options, policy).layer(middleware::from_fn(client::attend));
    let (stop_accepting, stopped) = oneshot::channel::<()>();
    let server = axum::serve(connections, router.into_make_service_with_connect_info::<Client>());
    let mut server = pin!(server.with_graceful_shutdown(async { drop(stopped.await) }).into_future());
    tokio::select! {
        result = &mut server => return Ok(result?),
        () = shutdown.requested(1) => {}
        failure = failure_of(&models) => {
            // Until then `/health` and every request say that the server has failed.
            let _ = tokio::time::timeout(FLUSH_TIME, server).await;
            bail!(failure);
        }
    }

    let grace = options.shutdown_grace;
    tracing::info!("stopping; running replies have {} s to finish", grace.as_secs());
    models.close(grace);
    drop(stop_accepting);
    tokio::select! {
        result = &mut server => return Ok(result?),
        () = tokio::time::sleep(grace) => {}
        () = shutdown.requested(2) => models.close(Duration::ZERO),
    }
    tokio::select! {
        result = server => Ok(result?),
        () = last_replies_of(&models) => Ok(()),
    }
}

/// The engine fails its replies only between steps, and a step can take longer than the time to flush them.
async fn last_replies_of(models: &Models) {
    let has_work = |stats: Stats| stats.running + stats.waiting > 0;
    while has_work(models.stats()) {
        tokio::time::sleep(ENGINE_POLL).await;
    }
    tokio::time::sleep(FLUSH_TIME).await;
}

async fn failure_of(models: &Models) -> Error {
    loop {
        match models.failure() {
            Some(failure) => return failure,
            None => tokio::time::sleep(ENGINE_POLL).await,
        }
    }
}

fn shutdown_on_signals() -> std::io::Result<Shutdown> {
    let shutdown = Shutdown::default();
    // On Windows each signal has a type of its own.
    macro_rules! listen {
        ($signal:expr, $requests:literal) => {{
            let (mut signal, shutdown) = ($signal?, shutdown.clone());
            tokio::spawn(async move {
                while signal.recv().await.is_some() {
                    (0..$requests).for_each(|_| shutdown.request());
                }
            });
        }};
    }
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        listen!(signal(SignalKind::interrupt()), 1);
        listen!(signal(SignalKind::terminate()), 1);
    }
    #[cfg(windows)]
    {
        use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close, ctrl_shutdown};
        listen!(ctrl_c(), 1);
        listen!(ctrl_break(), 1);
        // Windows ends the process about five seconds after these, so replies get no grace.
        listen!(ctrl_close(), 2);
        listen!(ctrl_shutdown(), 2);
    }
    Ok(shutdown)
}
