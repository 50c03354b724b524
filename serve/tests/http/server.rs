//! A server of our own on a free port.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use qconv_convert::Checkpoint;
use qconv_format::TensorSource;
use qconv_kernels::{Cpu, Inference};
use qconv_model::{LoadOptions, Model, vision};
use qconv_serve::engine::{Draft, EngineConfig, Stats};
use qconv_serve::{Models, ServerOptions, Service, Shutdown};
use serde_json::{Value, json};

use crate::client::{PATIENCE, Response, send};
use crate::probe::Turnstile;
use crate::with;

pub fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/tiny-dense")
}

pub fn config() -> EngineConfig {
    EngineConfig { draft: Draft::Fixed(2), ..EngineConfig::default() }
}

pub fn service(source: &dyn TensorSource, config: EngineConfig) -> Service {
    let image_tokens = if source.architecture().vision.is_some() { vision::DEFAULT_TOKENS } else { 0 };
    service_on(Arc::new(Cpu::new(1)), source, image_tokens, config)
}

/// With 0 `image_tokens` it has no tower.
pub fn service_on(
    device: Arc<dyn Inference>,
    source: &dyn TensorSource,
    image_tokens: usize,
    config: EngineConfig,
) -> Service {
    let mut model = Model::load(device, source, LoadOptions::default()).unwrap();
    if image_tokens > 0 {
        model.load_tower(source, image_tokens).unwrap();
    }
    Service::new("tiny", Arc::new(model), source, config).unwrap()
}

/// For the tests that do not depend on what else the server is doing.
pub static SHARED: LazyLock<Server> = LazyLock::new(|| Server::with(config(), ServerOptions::default()));

/// In front of any models.
pub struct Listener {
    pub address: SocketAddr,
    pub shutdown: Shutdown,
    thread: Option<JoinHandle<anyhow::Result<()>>>,
}

impl Listener {
    pub fn start(models: Models, options: ServerOptions) -> Self {
        Self::on(TcpListener::bind("127.0.0.1:0").unwrap(), models, options)
    }

    fn on(listener: TcpListener, models: Models, options: ServerOptions) -> Self {
        let address = listener.local_addr().unwrap();
        let shutdown = Shutdown::default();
        let options = ServerOptions { shutdown: Some(shutdown.clone()), ..options };
        let thread = thread::spawn(move || qconv_serve::serve(models, listener, options));
        Self { address, shutdown, thread: Some(thread) }
    }

    pub fn get(&self, path: &str) -> Response {
        Response::read(send(self.address, &format!("GET {path}"), "", ""))
    }

    /// Sends a request and leaves the response unread.
    pub fn begin(&self, path: &str, request: &Value) -> TcpStream {
        send(self.address, &format!("POST {path}"), "Content-Type: application/json\r\n", &request.to_string())
    }

    pub fn post(&self, path: &str, request: &Value) -> Response {
        Response::read(self.begin(path, request))
    }

    /// Waits for `serve` to return.
    pub fn join(&mut self) -> anyhow::Result<()> {
        self.thread.take().unwrap().join().unwrap()
    }
}

/// In front of one model.
pub struct Server {
    listener: Listener,
    pub service: Arc<Service>,
}

impl Deref for Server {
    type Target = Listener;

    fn deref(&self) -> &Listener {
        &self.listener
    }
}

impl DerefMut for Server {
    fn deref_mut(&mut self) -> &mut Listener {
        &mut self.listener
    }
}

pub fn wait_until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE);
        thread::sleep(Duration::from_millis(2));
    }
}

impl Server {
    pub fn start(service: Service, options: ServerOptions) -> Self {
        Self::on(TcpListener::bind("127.0.0.1:0").unwrap(), service, options)
    }

    pub fn on(listener: TcpListener, service: Service, options: ServerOptions) -> Self {
        let service = Arc::new(service);
        Self { listener: Listener::on(listener, service.clone().into(), options), service }
    }

    /// Serves the fixture.
    pub fn with(config: EngineConfig, options: ServerOptions) -> Self {
        Self::start(service(&Checkpoint::open(fixture()).unwrap(), config), options)
    }

    /// Serves the fixture with an engine that stays in its first pass until the turnstile is dropped.
    pub fn held(image_tokens: usize, config: EngineConfig, options: ServerOptions) -> (Self, Turnstile) {
        let (turnstile, probe) = Turnstile::new();
        let source = Checkpoint::open(fixture()).unwrap();
        (Self::start(service_on(probe, &source, image_tokens, config), options), turnstile)
    }

    /// The whole response, after checking that the streamed one says the same. Tool calls lose their random ids.
    #[track_caller]
    pub fn both_ways(&self, path: &str, request: &Value) -> Value {
        let streamed = with(request.clone(), json!({"stream": true, "stream_options": {"include_usage": true}}));
        let [whole, streamed] =
            [self.post(path, request).json(200), self.post(path, &streamed).assembled()].map(without_call_ids);
        assert_eq!(streamed["choices"], whole["choices"]);
        for count in ["prompt_tokens", "completion_tokens", "total_tokens"] {
            assert_eq!(streamed["usage"][count], whole["usage"][count]);
        }
        whole
    }

    pub fn wait_for(&self, condition: impl Fn(Stats) -> bool) {
        wait_until(|| condition(self.service.engine().stats()));
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.shutdown.request();
        self.shutdown.request();
    }
}

fn without_call_ids(mut response: Value) -> Value {
    let mut ids = std::collections::HashSet::new();
    let choices = response["choices"].as_array_mut().unwrap().iter_mut();
    for call in choices.filter_map(|choice| choice.pointer_mut("/message/tool_calls")?.as_array_mut()).flatten() {
        let id = call.as_object_mut().unwrap().remove("id").unwrap();
        assert!(id.as_str().unwrap().starts_with("call_") && ids.insert(id.to_string()), "{id}");
    }
    response
}
