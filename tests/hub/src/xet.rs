//! The local server of Xet's own repository, behind the storage's origin, where requests are recorded and spoilt.

use std::sync::Arc;

use axum::body::Bytes;
use axum::http::request::Parts;
use axum::response::Response;
use tokio::sync::oneshot;
use xet_client::cas_client::{DeletionControlableClient, DirectAccessClient, LocalServer, MemoryClient};
use xet_runtime::config::XetConfig;
use xet_runtime::core::XetContext;

pub(crate) struct XetServer {
    url: String,
    store: Arc<MemoryClient>,
    http: reqwest::Client,
    _stop: oneshot::Sender<()>,
}

pub(crate) fn is_for_xet(path: &str) -> bool {
    ["/v1/", "/v2/", "/simulation/"].iter().any(|start| path.starts_with(start))
}

impl XetServer {
    /// On the runtime that calls this.
    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.expect("a free loopback port");
        let address = listener.local_addr().unwrap();
        let store =
            MemoryClient::new(XetContext::from_external(tokio::runtime::Handle::current(), XetConfig::default()));
        let server = LocalServer::from_client(store.clone(), None, address.ip().to_string(), address.port());
        let (stop, stopped) = oneshot::channel();
        tokio::spawn(async move { server.serve_until_stopped(listener, stopped).await });
        #[allow(deprecated)]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        Self { url: format!("http://{address}"), store, http, _stop: stop }
    }

    /// The `Host` header goes along, so the addresses that the server hands out lead back here.
    pub async fn forward(&self, head: Parts, body: Bytes) -> Response {
        let url = format!("{}{}", self.url, head.uri.path_and_query().expect("a path"));
        let answer = self.http.request(head.method, url).headers(head.headers).body(body).send().await.unwrap();
        let mut response = Response::builder().status(answer.status());
        if let Some(kind) = answer.headers().get("content-type") {
            response = response.header("content-type", kind);
        }
        response.body(answer.bytes().await.unwrap().into()).expect("valid headers")
    }

    /// Every file that was registered, put together from its chunks.
    pub async fn files(&self) -> Vec<Bytes> {
        let mut files = Vec::new();
        for (hash, _) in self.store.list_file_shard_entries().await.unwrap() {
            files.push(self.store.get_file_data(&hash, None).await.unwrap());
        }
        files
    }
}
