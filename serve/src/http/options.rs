//! How a server is set up.

use std::net::SocketAddr;
use std::time::Duration;

use qconv_error::{Result, ensure};

use super::Shutdown;
use super::origin::Policy;
use crate::RequestDefaults;

#[derive(Clone)]
pub struct ServerOptions {
    /// The key that every route but `/health` and the chat page demands.
    pub api_key: Option<String>,
    /// Lets a server without a key listen beyond loopback, for anyone who can reach it.
    pub open: bool,
    /// Web origins whose pages may use the server, such as `https://chat.example`. `*` is any.
    pub allowed_origins: Vec<String>,
    /// Names by which a server on loopback without a key may be called, such as a proxy's. `*` is any.
    pub allowed_hosts: Vec<String>,
    /// What a request gets for the fields that it leaves out.
    pub defaults: RequestDefaults,
    /// How long a client may keep the server waiting: for a request, for the rest of one, or to read a reply.
    pub client_timeout: Duration,
    /// With more connections than this that keep the server waiting, the slowest are closed before their time.
    pub max_idle_connections: usize,
    /// The longest silence in a stream, after which it gets an event that says nothing.
    pub keep_alive: Duration,
    /// How long running replies may go on once the server is told to stop.
    pub shutdown_grace: Duration,
    /// What tells it to stop. Without one, SIGTERM and Ctrl-C do.
    pub shutdown: Option<Shutdown>,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            api_key: None,
            open: false,
            allowed_origins: Vec::new(),
            allowed_hosts: Vec::new(),
            defaults: RequestDefaults::default(),
            client_timeout: Duration::from_secs(30),
            // Half of Linux's usual limit on open files.
            max_idle_connections: 512,
            keep_alive: Duration::from_secs(15),
            shutdown_grace: Duration::from_secs(30),
            shutdown: None,
        }
    }
}

impl ServerOptions {
    /// Whether these options lack a key that a server on `address` must have.
    pub fn needs_key(&self, address: SocketAddr) -> bool {
        self.api_key.is_none() && !self.open && !address.ip().to_canonical().is_loopback()
    }

    /// What [`serve`](super::serve) would refuse, for callers that want to know before they load a model.
    pub fn check(&self, address: SocketAddr) -> Result<()> {
        self.policy(address).map(drop)
    }

    pub(super) fn policy(&self, address: SocketAddr) -> Result<Policy> {
        ensure!(
            self.api_key.as_ref().is_none_or(|key| !key.is_empty() && key.trim() == key),
            "the API key is empty, or begins or ends with white space",
            hint = "check the value of --api-key"
        );
        ensure!(
            !self.needs_key(address),
            "anyone who can reach {address} could use the server",
            hint = "set `api_key`, or `open` if that is meant"
        );
        let is_private = self.api_key.is_none() && address.ip().to_canonical().is_loopback();
        Policy::new(&self.allowed_origins, &self.allowed_hosts, is_private)
    }
}
