//! Whether the access token goes to the hub, and why not.

use std::net::IpAddr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use reqwest::Url;

use crate::{HubConfig, Progress, Token};

/// Why a user's token is not sent, and what would change that.
pub(crate) struct Withheld {
    pub cause: String,
    pub hint: &'static str,
}

const RENEW: &str = "log in again with `hf auth login`, or set HF_TOKEN to a valid token";

pub(crate) struct Credentials<'a> {
    token: Option<&'a Token>,
    withheld: OnceLock<Withheld>,
    /// Who hears that a read goes on without the token. `None` for writes, which cannot.
    reader: Option<&'a dyn Progress>,
    is_announced: AtomicBool,
}

impl<'a> Credentials<'a> {
    pub(crate) fn for_reading(config: &'a HubConfig, endpoint: &Url, progress: &'a dyn Progress) -> Self {
        let credentials = Self { reader: Some(progress), ..Self::for_writing(config, endpoint) };
        if config.implicit_token {
            return credentials;
        }
        let cause = "HF_HUB_DISABLE_IMPLICIT_TOKEN is set, so no token was sent".to_owned();
        let withheld = Withheld { cause, hint: "for a private or gated model, unset that variable and set HF_TOKEN" };
        // The user asked for this, so it needs no warning.
        Self { withheld: withheld.into(), is_announced: true.into(), ..credentials }
    }

    pub(crate) fn for_writing(config: &'a HubConfig, endpoint: &Url) -> Self {
        let withheld = match (&config.token, &config.token_fault) {
            (Some(token), _) if is_exposed(endpoint) => OnceLock::from(Withheld {
                cause: format!(
                    "the access token in {} is not sent over plain HTTP to {}",
                    token.place(),
                    endpoint.host_str().unwrap_or_default()
                ),
                hint: "to use the token, set HF_ENDPOINT to an https address or to a tunnel on localhost",
            }),
            (None, Some(fault)) => OnceLock::from(Withheld { cause: fault.clone(), hint: RENEW }),
            _ => OnceLock::new(),
        };
        Self { token: config.token.as_ref(), withheld, reader: None, is_announced: false.into() }
    }

    /// The token to send to the hub.
    pub(crate) fn token(&self) -> Option<&'a Token> {
        self.token.filter(|_| self.withheld().is_none())
    }

    /// The token's text, whether or not it is sent.
    pub(crate) fn secret(&self) -> Option<&'a str> {
        self.token.map(Token::secret)
    }

    pub(crate) fn withheld(&self) -> Option<&Withheld> {
        self.withheld.get()
    }

    pub(crate) fn is_optional(&self) -> bool {
        self.reader.is_some()
    }

    /// Sends no token from now on. `said` is the hub's reason, fit to print.
    pub(crate) fn reject(&self, token: &Token, said: Option<String>) {
        let said = said.map(|said| format!(" (the hub says: {said})")).unwrap_or_default();
        let cause = format!("the access token in {} was not accepted{said}", token.place());
        self.withheld.get_or_init(|| Withheld { cause, hint: RENEW });
    }

    /// Call it when a request has succeeded. It says, once, that this was without the user's token.
    pub(crate) fn announce(&self) {
        if let (Some(progress), Some(Withheld { cause, hint })) = (self.reader, self.withheld())
            && !self.is_announced.swap(true, Ordering::Relaxed)
        {
            progress.warn(&format!("{cause}; going on without a token\nhint: {hint}"));
        }
    }
}

/// Whether a request to `url` crosses a network unencrypted. A name counts as written, whatever it resolves to.
pub(crate) fn is_exposed(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    url.scheme() != "https" && host != "localhost" && !address.is_ok_and(|address| address.to_canonical().is_loopback())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::NoProgress;

    #[test]
    fn a_token_goes_only_over_https_or_to_loopback() {
        let config = HubConfig { token: Some(Token::new("hf_a").unwrap()), ..HubConfig::new("", "") };
        let safe = ["https://hub.test", "http://LOCALHOST:1", "http://127.0.0.9", "http://[::1]:1"];
        let exposed = [
            "http://hub.test:443",
            "http://192.0.2.1",
            "http://[2001:db8::1]",
            "http://localhost.hub.test",
            "http://127.0.0.1.hub.test",
            "http://localhost@hub.test",
        ];
        for endpoint in safe.into_iter().chain(exposed) {
            let url = endpoint.parse().unwrap();
            for credentials in
                [Credentials::for_reading(&config, &url, &NoProgress), Credentials::for_writing(&config, &url)]
            {
                assert_eq!(credentials.token().is_some(), safe.contains(&endpoint), "{endpoint}");
            }
        }
    }
}
