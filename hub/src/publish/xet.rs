//! Uploads through Xet, which cuts a file into chunks and sends only those that the hub's storage lacks.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use qconv_error::{Error, Result, ensure, error};
use qconv_format::ReleaseFile;
use reqwest::Url;
use serde::Deserialize;
use xet::XetError;
use xet::xet_session::{
    HeaderMap, HeaderValue, Sha256Policy, XetConfig, XetSession, XetSessionBuilder, XetUploadCommit, header,
};

use super::api::PATIENCE;
use crate::credentials::is_exposed;
use crate::http::{BROKEN_HUB_HINT, Client};

const POLL: Duration = Duration::from_millis(100);
const HINT: &str = "publish again, and what has arrived is kept; HF_HUB_DISABLE_XET=1 uploads through git LFS instead";

/// The hub's leave to write one repository's files to its storage, for a short time.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Grant {
    cas_url: String,
    access_token: String,
    /// In seconds since 1970.
    exp: u64,
}

pub(super) struct Xet<'a> {
    client: &'a Client<'a>,
    cache: &'a Path,
    grant_url: Url,
    /// It has threads of its own, so it starts only once a hub asks for Xet.
    session: OnceLock<Result<XetSession, Error>>,
}

impl<'a> Xet<'a> {
    /// `None` if Xet is turned off, or if its requests would take a token through a proxy unencrypted: unlike ours,
    /// they cannot be told to go around it.
    pub fn new(client: &'a Client<'a>, branch: &str) -> Option<Self> {
        let cache = client.config.xet_cache.as_deref()?;
        let is_safe = !(client.is_plain_http() && client.config.has_http_proxy);
        is_safe.then(|| Self {
            client,
            cache,
            grant_url: client.api_url("xet-write-token", branch),
            session: OnceLock::new(),
        })
    }

    /// The storage registers each file as it ends, so a kill costs none that is whole.
    pub fn upload(&self, file: &ReleaseFile, cancelled: &AtomicBool) -> Result<()> {
        let subject = format!("uploading `{}` through Xet", file.name);
        let grant = self.grant(&subject)?;
        let failed = |error: XetError| {
            let cause = self.client.printable(&error.to_string().replace(&grant.access_token, "[token]"));
            error!("{subject} failed: {cause}", hint = HINT)
        };
        let session = self.session.get_or_init(|| self.start().map_err(failed)).clone()?;
        // Only the renewal of a grant, which is a request to the hub, carries the user's token.
        let upload = session.new_upload_commit().map_err(failed)?;
        let upload = upload.with_token_refresh_url(self.grant_url.as_str(), self.authorization()?);
        let upload = upload.with_endpoint(grant.cas_url.trim_end_matches('/'));
        let upload = upload.with_token_info(&grant.access_token, grant.exp).build_blocking().map_err(failed)?;
        self.watching(&upload, file, cancelled, || {
            // The hub finds the chunks by the hash that is registered with them, so it must be that of the bytes read.
            let read = upload.upload_from_path_blocking(file.path.clone(), Sha256Policy::Compute);
            let read = read.and_then(|read| read.finalize_ingestion_blocking()).map_err(failed)?;
            ensure!(
                read.xet_info.sha256.as_ref() == Some(&file.sha256),
                "`{}` changed while qconv was reading it, so nothing was committed",
                file.path.display(),
                hint = "publish again"
            );
            Ok(upload.commit_blocking().map(drop).map_err(failed)?)
        })
    }

    fn start(&self) -> Result<XetSession, XetError> {
        let ours = self.client.config;
        let mut config = XetConfig::new();
        config.telemetry.enabled = false;
        config.client.retry_max_attempts = ours.attempts as usize;
        config.client.retry_base_delay = ours.backoff;
        config.client.read_timeout = ours.idle_timeout * PATIENCE;
        XetSessionBuilder::new_with_config(config).with_cache_dir(self.cache).build()
    }

    fn authorization(&self) -> Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        if let Some(token) = self.client.credentials.token() {
            let mut value = HeaderValue::from_str(&format!("Bearer {}", token.secret))?;
            value.set_sensitive(true);
            headers.insert(header::AUTHORIZATION, value);
        }
        Ok(headers)
    }

    /// Xet would also take a folder on this machine for the storage, or send the grant in the clear.
    fn grant(&self, subject: &str) -> Result<Grant> {
        let client = self.client;
        let answer = client.call(&self.grant_url, None, &[], subject);
        let answer = answer.map_err(|failure| client.explain_write(failure, subject))?;
        let grant = Grant::deserialize(answer).ok().filter(|grant| !grant.access_token.is_empty());
        let grant = grant.ok_or_else(|| error!("the hub gives no token for {subject}", hint = BROKEN_HUB_HINT))?;
        let is_secure = |url: Url| match url.scheme() {
            "https" => true,
            "http" => client.is_plain_http() && !is_exposed(&url),
            _ => false,
        };
        ensure!(
            Url::parse(&grant.cas_url).is_ok_and(is_secure),
            "{} points to an insecure address for {subject}",
            client.origin(),
            hint = "check HF_ENDPOINT, or set HF_HUB_DISABLE_XET=1"
        );
        Ok(grant)
    }

    /// Reports the progress of `work`, and stops it once another file has failed.
    fn watching(
        &self,
        upload: &XetUploadCommit,
        file: &ReleaseFile,
        cancelled: &AtomicBool,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let progress = self.client.progress;
        let (running, ended) = mpsc::channel::<()>();
        thread::scope(|scope| {
            scope.spawn(move || {
                while !cancelled.load(Ordering::Relaxed) {
                    progress.sent(&file.name, upload.progress().total_bytes_completed.min(file.bytes), file.bytes);
                    if ended.recv_timeout(POLL) != Err(mpsc::RecvTimeoutError::Timeout) {
                        return;
                    }
                }
                let _ = upload.abort();
            });
            let _running = running;
            work()
        })
    }
}
