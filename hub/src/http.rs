//! Single requests to a hub: redirects, the token, and what each refusal means.

use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use qconv_error::{Error, Result, bail, ensure, error};
use reqwest::blocking::{ClientBuilder, RequestBuilder, Response};
use reqwest::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderMap, LOCATION, RANGE, RETRY_AFTER};
use reqwest::{Method, StatusCode, Url, redirect};
use serde::de::DeserializeOwned;

use crate::credentials::{Access, Credentials, is_exposed};
use crate::file::is_commit;
use crate::retry::{Backoff, Cause, Failure};
use crate::{HubConfig, Progress, RepoId};

/// A part of a file.
pub(crate) type Bytes = std::ops::Range<u64>;
pub(crate) const WHOLE: Bytes = 0..u64::MAX;

const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ERROR_BYTES: u64 = 1 << 16;
const MAX_PAGE_BYTES: u64 = 64 << 20;
pub(crate) const BROKEN_HUB_HINT: &str = "check that HF_ENDPOINT is a Hugging Face hub";

/// Among a response's extensions: the commit that the hub named for it, which may have been in a redirect.
#[derive(Clone)]
pub(crate) struct ServedCommit(pub String);

/// Speaks to one hub about one repository.
pub(crate) struct Client<'a> {
    http: reqwest::blocking::Client,
    /// For a hub on loopback that gets the token over plain HTTP, which a proxy would take off this machine.
    unproxied: Option<reqwest::blocking::Client>,
    endpoint: Url,
    pub credentials: Credentials<'a>,
    pub config: &'a HubConfig,
    pub repo: &'a RepoId,
    pub progress: &'a dyn Progress,
    /// The hub has described the repository, so no later refusal means that it is missing.
    pub is_repo_found: AtomicBool,
}

impl<'a> Client<'a> {
    pub(crate) fn new(
        config: &'a HubConfig,
        repo: &'a RepoId,
        access: Access,
        progress: &'a dyn Progress,
    ) -> Result<Self> {
        // The value is not quoted, as a mirror's address may hold a password.
        let Some(endpoint) = Url::parse(&config.endpoint).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
        else {
            bail!("HF_ENDPOINT is not an http or https URL", hint = "unset it, or write it as `https://host`");
        };
        // This fails only when a provider is already installed.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but builds far faster than aws-lc")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let credentials = Credentials::new(config, &endpoint, access);
        let http = build(ClientBuilder::new(), config)?;
        let is_token_plain = endpoint.scheme() == "http" && credentials.token().is_some();
        let unproxied = is_token_plain.then(|| build(ClientBuilder::new().no_proxy(), config)).transpose()?;
        Ok(Self { http, unproxied, endpoint, credentials, config, repo, progress, is_repo_found: false.into() })
    }

    pub(crate) fn backoff(&self) -> Backoff {
        Backoff { first: self.config.backoff, attempts: self.config.attempts }
    }

    pub(crate) fn is_repo_found(&self) -> bool {
        self.is_repo_found.load(Ordering::Relaxed)
    }

    /// The hub's address, fit to print.
    pub(crate) fn origin(&self) -> String {
        self.endpoint.origin().ascii_serialization()
    }

    pub(crate) fn is_plain_http(&self) -> bool {
        self.endpoint.scheme() == "http"
    }

    pub(crate) fn url<'s>(&self, segments: impl IntoIterator<Item = &'s str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an http URL has a path").pop_if_empty().extend(segments);
        url
    }

    pub(crate) fn api_url(&self, route: &str, last: &str) -> Url {
        self.url(["api", self.repo.kind(), self.repo.owner(), self.repo.name(), route, last])
    }

    pub(crate) fn file_url(&self, revision: &str, name: &str) -> Url {
        self.url(self.repo.page().chain(["resolve", revision]).chain(name.split('/')))
    }

    /// An address that the hub gave for an upload. A mirror passes on the real hub's, and means itself.
    pub(crate) fn storage_url(&self, href: &str) -> Option<Url> {
        match href.strip_prefix("https://huggingface.co/") {
            Some(path) => Url::parse(&format!("{}/{path}", self.endpoint.as_str().trim_end_matches('/'))).ok(),
            None => self.endpoint.join(href).ok(),
        }
    }

    /// Asks for some bytes, which are not none. The answer is a success, or the server's refusal of the range.
    pub(crate) fn get(&self, url: Url, bytes: &Bytes, subject: &str) -> Result<Response, Failure> {
        let last = if bytes.end == WHOLE.end { String::new() } else { (bytes.end - 1).to_string() };
        let ranged = |request: RequestBuilder| request.header(RANGE, format!("bytes={}-{last}", bytes.start));
        self.send(Method::GET, url, subject, &|request| if *bytes == WHOLE { request } else { ranged(request) })
    }

    /// One page of JSON about the repository, and the address of the next page if there is one.
    pub(crate) fn get_json<T: DeserializeOwned>(&self, url: &Url) -> Result<(T, Option<Url>), Failure> {
        let response = self.get(url.clone(), &WHOLE, &format!("`{}`", self.repo))?;
        let links = response.headers().get_all("link").iter();
        let next = links.filter_map(|link| next_link(link.to_str().ok()?)).find_map(|to| response.url().join(to).ok());
        let mut body = Vec::new();
        response.take(MAX_PAGE_BYTES).read_to_end(&mut body).map_err(Failure::broken)?;
        // A proxy's or a captive portal's page means that the hub was not reached.
        let value = serde_json::from_slice(&body).map_err(|error| {
            Failure::transient(format!("the answer is not a hub's JSON ({})", self.printable(&error.to_string())))
        })?;
        Ok((value, next))
    }

    /// A request that carries no token.
    pub(crate) fn put(&self, url: &Url, headers: &[(&str, &str)], subject: &str) -> Result<RequestBuilder> {
        let request = self.request(Method::PUT, url);
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        self.ensure_secure(url, &headers_of(&request), subject).map(|()| request)
    }

    fn request(&self, method: Method, url: &Url) -> RequestBuilder {
        let unproxied = self.unproxied.as_ref().filter(|_| url.scheme() == "http" && !is_exposed(url));
        unproxied.unwrap_or(&self.http).request(method, url.clone())
    }

    /// The hub may hand the token back, in an address or among the headers to send there.
    fn ensure_secure(&self, url: &Url, headers: &HeaderMap, subject: &str) -> Result<()> {
        let hub = self.origin();
        let scheme = url.scheme();
        let holds = |secret: &str| {
            url.as_str().contains(secret)
                || headers.values().any(|value| String::from_utf8_lossy(value.as_bytes()).contains(secret))
        };
        let leaks = is_exposed(url) && self.credentials.token().is_some_and(|token| holds(&token.secret));
        ensure!(
            (scheme == "https" || scheme == self.endpoint.scheme()) && !leaks,
            "{hub} points to an insecure `{scheme}` address for {subject}",
            hint = "check HF_ENDPOINT and any proxy"
        );
        Ok(())
    }

    /// Redirects are followed here so that one line decides who sees the token.
    pub(crate) fn send(
        &self,
        method: Method,
        mut url: Url,
        subject: &str,
        complete: &dyn Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response, Failure> {
        let mut served = None;
        for _ in 0..=MAX_REDIRECTS {
            let mut request = complete(self.request(method.clone(), &url).header(ACCEPT_ENCODING, "identity"));
            let headers = headers_of(&request);
            self.ensure_secure(&url, &headers, subject)?;
            let has = |name| headers.contains_key(name);
            let token =
                self.credentials.token().filter(|_| url.origin() == self.endpoint.origin() && !has(AUTHORIZATION));
            if let Some(token) = token {
                request = request.bearer_auth(&token.secret);
            }
            let mut response = request.send().map_err(|error| Failure::broken(error.without_url()))?;
            let commit = header(&response, "x-repo-commit").filter(|commit| is_commit(commit));
            served = served.or(commit.map(|commit| ServedCommit(commit.to_owned())));
            let status = response.status();
            if let (Some(token), 401, Access::Read) = (token, status.as_u16(), self.credentials.access) {
                self.credentials.reject(token, server_message(response).map(|text| self.printable(&text)));
                continue;
            }
            if status.is_success() || (has(RANGE) && matches!(status.as_u16(), 400 | 416 | 501)) {
                if let Some(served) = served {
                    response.extensions_mut().insert(served);
                }
                self.credentials.announce(self.progress);
                return Ok(response);
            }
            match header(&response, LOCATION.as_str()).and_then(|location| url.join(location).ok()) {
                Some(next) if status.is_redirection() => url = next,
                _ => return Err(self.explain(response, subject)),
            }
        }
        Err(error!("the hub redirects without end for {subject}", hint = "check HF_ENDPOINT and any proxy").into())
    }

    pub(crate) fn explain(&self, response: Response, subject: &str) -> Failure {
        let status = response.status();
        let origin = response.url().origin().ascii_serialization();
        if status.is_server_error() || matches!(status.as_u16(), 408 | 429) {
            let cause = Cause::Transient(retry_after(&response).unwrap_or_default());
            return Failure { cause, error: error!("{origin} answered {status}") };
        }
        let meaning = match origin == self.origin() {
            true => self.meaning(status, header(&response, "x-error-code")),
            false => error!(
                "the hub sent the request there, and the token goes only to the hub",
                hint = "try again; if that host needs your token, set HF_ENDPOINT to it"
            ),
        };
        let said = server_message(response).map(|text| self.printable(&text));
        refusal(status.as_u16(), said, meaning.context(format!("{origin} answered {status} for {subject}")))
    }

    /// What a refusal means, and the next move.
    pub(crate) fn meaning(&self, status: StatusCode, code: Option<&str>) -> Error {
        if let Some(why) = self.credentials.withheld.get() {
            // Some hubs answer 404 to a stranger who asks for a private repository.
            let may_be_private = !self.is_repo_found() && code != Some("RevisionNotFound");
            match status.as_u16() {
                401 | 403 if !may_be_private => return and_because("it takes a token", why),
                401 | 403 | 404 if may_be_private => return and_because("the repository is private or misspelt", why),
                _ => {}
            }
        }
        let page = format!("{}/{}", self.origin(), Vec::from_iter(self.repo.page()).join("/"));
        let kind = self.repo.kind().trim_end_matches('s');
        match (status.as_u16(), code) {
            (401, _) if self.credentials.token().is_some() => {
                error!("the access token was not accepted", hint = "set HF_TOKEN to a valid token")
            }
            (401, Some("GatedRepo")) => error!(
                "the {kind} is gated and no token was given",
                hint = "accept its terms at {page}, then set HF_TOKEN"
            ),
            (401, _) if self.is_repo_found() => error!("it takes a token, and none was given", hint = "set HF_TOKEN"),
            (401, _) => error!("the repository is private or does not exist, and no token was given")
                .with_hint(format!("check the spelling; for a private {kind} set HF_TOKEN")),
            (403, _) => error!("access is denied, as for a gated {kind} whose terms are not accepted")
                .with_hint(format!("request access at {page}, and set HF_TOKEN to a token that may read it")),
            (404, _) if self.is_repo_found() => {
                error!("it is listed but not served", hint = "try again later; a mirror may be incomplete")
            }
            (404, Some("RevisionNotFound")) => {
                error!("there is no such branch, tag or commit", hint = "pick a revision at {page}, or leave it out")
            }
            (404, _) => error!("it does not exist, or is hidden from this account")
                .with_hint("check the spelling of the owner, name and revision"),
            _ => error!("that is not an answer a hub gives", hint = "check HF_ENDPOINT and any proxy"),
        }
    }

    /// A server's words, short, on one line, and without the token should they echo it.
    pub(crate) fn printable(&self, text: &str) -> String {
        let text = self.config.token.as_ref().map_or(text.into(), |token| text.replace(&token.secret, "[token]"));
        text.chars().map(|c| if c.is_control() { ' ' } else { c }).take(300).collect()
    }
}

/// Adds the server's own words to `error`.
pub(crate) fn refusal(status: u16, said: Option<String>, mut error: Error) -> Failure {
    error.message.extend(said.iter().map(|said| format!(" (it says: {said})")));
    Failure { cause: Cause::Refused(status, said), error }
}

/// `trouble`, followed by why the token is withheld, with the hint of that.
pub(crate) fn and_because(trouble: &str, withheld: &Error) -> Error {
    Error { message: format!("{trouble}, and {}", withheld.message), ..withheld.clone() }
}

fn build(builder: ClientBuilder, config: &HubConfig) -> Result<reqwest::blocking::Client, Error> {
    let builder = builder.user_agent(concat!("qconv/", env!("CARGO_PKG_VERSION"))).redirect(redirect::Policy::none());
    // The blocking client applies the timeout to each read, not to the whole transfer.
    let builder = builder.connect_timeout(CONNECT_TIMEOUT.min(config.idle_timeout)).timeout(config.idle_timeout);
    builder.build().map_err(|error| {
        let error = Failure::broken(error).error.context("cannot set up HTTPS");
        error.with_hint("install the system's CA certificates or set SSL_CERT_FILE")
    })
}

fn headers_of(request: &RequestBuilder) -> HeaderMap {
    let built = request.try_clone().and_then(|request| request.build().ok());
    built.map(|built| built.headers().clone()).unwrap_or_default()
}

pub(crate) fn header<'r>(response: &'r Response, name: &str) -> Option<&'r str> {
    response.headers().get(name)?.to_str().ok()
}

/// From the hub's header, or else from the JSON body, where the hub says `error` and git LFS `message`.
fn server_message(response: Response) -> Option<String> {
    header(&response, "x-error-message").map(str::to_owned).or_else(|| {
        let body: serde_json::Value = serde_json::from_reader(response.take(MAX_ERROR_BYTES)).ok()?;
        body["error"].as_str().or(body["message"].as_str()).map(str::to_owned)
    })
}

/// Seconds from `Retry-After`, or from the hub's own `RateLimit: "api";r=0;t=SECONDS`.
fn retry_after(response: &Response) -> Option<Duration> {
    let until_reset = || {
        let limit = header(response, "ratelimit").filter(|_| response.status() == StatusCode::TOO_MANY_REQUESTS)?;
        limit.split(';').find_map(|field| field.trim().strip_prefix("t="))
    };
    header(response, RETRY_AFTER.as_str()).or_else(until_reset)?.trim().parse().ok().map(Duration::from_secs)
}

/// The target of `<URL>; rel="next"` in a `Link` header.
fn next_link(header: &str) -> Option<&str> {
    let is_next = |parameter: &str| matches!(parameter.trim(), "rel=\"next\"" | "rel=next");
    let mut links = header.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.split([';', ',']).any(is_next)).map(|(target, _)| target)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{NoProgress, Token};

    /// Requests are only built here, never sent.
    #[test]
    fn a_token_that_the_hub_hands_back_does_not_go_out_over_plain_http() {
        let config = HubConfig { token: Some(Token::new("hf_a").unwrap()), ..HubConfig::new("http://127.0.0.1:1", "") };
        let repo = "a/b".parse().unwrap();
        let client = Client::new(&config, &repo, Access::Write, &NoProgress).unwrap();
        for (url, authorization, is_allowed) in [
            ("http://storage.test/x", "Bearer hf_a", false),
            ("http://storage.test/x?token=hf_a", "", false),
            ("http://storage.test/x", "Bearer signed", true),
            ("https://storage.test/x", "Bearer hf_a", true),
        ] {
            let request = client.put(&url.parse().unwrap(), &[("authorization", authorization)], "it");
            assert_eq!(request.is_ok(), is_allowed, "{url} {authorization}");
        }
    }
}
