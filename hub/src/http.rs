//! Single requests to a hub: redirects, the token, and what each refusal means.

use std::error::Error;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use reqwest::blocking::Response;
use reqwest::header::{ACCEPT_ENCODING, LOCATION, RANGE, RETRY_AFTER};
use reqwest::{StatusCode, Url, redirect};

use crate::retry::{Failure, Transient};
use crate::{HubConfig, RepoId, Token};

const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Speaks to one hub about one repository.
pub(crate) struct Client<'a> {
    http: reqwest::blocking::Client,
    endpoint: Url,
    token: Option<&'a Token>,
    pub repo: &'a RepoId,
}

impl<'a> Client<'a> {
    pub(crate) fn new(config: &'a HubConfig, repo: &'a RepoId) -> Result<Self> {
        // The value is not quoted, as a mirror's address may hold a password.
        let endpoint = Url::parse(&config.endpoint)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .context("HF_ENDPOINT is not an http or https URL\nhint: unset it, or write it as `https://host`")?;
        // This fails only when a provider is already installed.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds far faster than aws-lc")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let http = reqwest::blocking::Client::builder()
            .user_agent(concat!("qconv/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT.min(config.idle_timeout))
            // The blocking client applies this to each read, not to the whole transfer.
            .timeout(config.idle_timeout)
            .build()
            .map_err(|error| {
                let cause = root_cause(&error);
                anyhow!("cannot set up HTTPS: {cause}\nhint: install the system's CA certificates or set SSL_CERT_FILE")
            })?;
        Ok(Self { http, endpoint, token: config.token.as_ref(), repo })
    }

    /// The hub's address, fit to print.
    pub(crate) fn origin(&self) -> String {
        self.endpoint.origin().ascii_serialization()
    }

    pub(crate) fn url<'s>(&self, segments: impl IntoIterator<Item = &'s str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an http URL has a path").pop_if_empty().extend(segments);
        url
    }

    /// Asks for the bytes from `offset` on. The answer is a success, or 416 to an offset.
    ///
    /// Redirects are followed here so that one line decides who sees the token.
    pub(crate) fn get(&self, mut url: Url, offset: u64, subject: &str) -> Result<Response, Failure> {
        for _ in 0..=MAX_REDIRECTS {
            if url.scheme() != "https" && url.scheme() != self.endpoint.scheme() {
                let (hub, scheme) = (self.origin(), url.scheme());
                let hint = "check HF_ENDPOINT and any proxy";
                return Err(
                    anyhow!("{hub} points to an insecure `{scheme}` address for {subject}\nhint: {hint}").into()
                );
            }
            let mut request = self.http.get(url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(token) = self.token.filter(|_| url.origin() == self.endpoint.origin()) {
                request = request.bearer_auth(token.secret());
            }
            if offset > 0 {
                request = request.header(RANGE, format!("bytes={offset}-"));
            }
            let response = request.send().map_err(|error| Failure::transient(root_cause(&error.without_url())))?;
            let status = response.status();
            if status.is_success() || (offset > 0 && status == StatusCode::RANGE_NOT_SATISFIABLE) {
                return Ok(response);
            }
            match header(&response, LOCATION.as_str()).and_then(|location| url.join(location).ok()) {
                Some(next) if status.is_redirection() => url = next,
                _ => return Err(self.explain(&response, subject)),
            }
        }
        Err(anyhow!("the hub redirects without end for {subject}\nhint: check HF_ENDPOINT and any proxy").into())
    }

    fn explain(&self, response: &Response, subject: &str) -> Failure {
        let status = response.status();
        let origin = response.url().origin().ascii_serialization();
        if status.is_server_error() || matches!(status.as_u16(), 408 | 429) {
            let cause = format!("{origin} answered {status}");
            return Failure::Transient(Transient { cause, retry_after: retry_after(response) });
        }
        let (meaning, hint) = if origin == self.origin() {
            self.meaning(status, header(response, "x-error-code"))
        } else {
            let hint = "try again; if that host needs your token, set HF_ENDPOINT to it";
            ("the hub sent the request there, and the token goes only to the hub".to_owned(), hint.to_owned())
        };
        let said = header(response, "x-error-message").map(|text| format!(" (it says: {})", self.printable(text)));
        anyhow!("{origin} answered {status} for {subject}: {meaning}{}\nhint: {hint}", said.unwrap_or_default()).into()
    }

    /// What a refusal means, and the next move.
    fn meaning(&self, status: StatusCode, code: Option<&str>) -> (String, String) {
        let page = format!("{}/{}", self.origin(), self.repo.full_name());
        let (meaning, hint) = match (status.as_u16(), code) {
            (401, _) if self.token.is_some() => {
                ("the access token was not accepted", "set HF_TOKEN to a valid token; a public model needs none".into())
            }
            (401, Some("GatedRepo")) => {
                ("the model is gated and no token was given", format!("accept its terms at {page}, then set HF_TOKEN"))
            }
            (401, _) => (
                "the repository is private or does not exist, and no token was given",
                "check the spelling; for a private model set HF_TOKEN".into(),
            ),
            (403, _) => (
                "access is denied, as for a gated model whose terms are not accepted",
                format!("request access at {page}, and set HF_TOKEN to a token that may read it"),
            ),
            (404, Some("RevisionNotFound")) => {
                ("there is no such branch, tag or commit", format!("pick a revision at {page}, or leave it out"))
            }
            (404, Some("EntryNotFound")) => {
                ("the file is listed but not served", "try again later; a mirror may be incomplete".into())
            }
            (404, _) => (
                "it does not exist, or is hidden from this account",
                "check the spelling of the owner, name and revision".into(),
            ),
            _ => ("that is not an answer a hub gives", "check HF_ENDPOINT and any proxy".into()),
        };
        (meaning.to_owned(), hint)
    }

    /// A server's words, short, on one line, and without the token should they echo it.
    pub(crate) fn printable(&self, text: &str) -> String {
        let text = self.token.map_or_else(|| text.to_owned(), |token| text.replace(token.secret(), "[token]"));
        text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(300).collect()
    }
}

pub(crate) fn header<'r>(response: &'r Response, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// Seconds from `Retry-After`, or from the hub's own `RateLimit: "api";r=0;t=SECONDS`.
fn retry_after(response: &Response) -> Option<Duration> {
    let until_reset = || {
        let limit = header(response, "ratelimit").filter(|_| response.status() == StatusCode::TOO_MANY_REQUESTS)?;
        limit.split(';').find_map(|field| field.trim().strip_prefix("t="))
    };
    header(response, RETRY_AFTER.as_str()).or_else(until_reset)?.trim().parse().ok().map(Duration::from_secs)
}

/// The outer layers say only "error sending request", or quote a signed URL.
pub(crate) fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
