//! One page of the hub's JSON about a repository.

use std::io::Read;

use reqwest::Url;
use serde::de::DeserializeOwned;

use crate::http::{Client, root_cause};
use crate::retry::Failure;

const MAX_PAGE_BYTES: u64 = 64 << 20;

/// The answer, and the address of the next page if there is one.
pub(crate) fn page<T: DeserializeOwned>(client: &Client, url: &Url) -> Result<(T, Option<Url>), Failure> {
    let response = client.get(url.clone(), 0, &format!("`{}`", client.repo))?;
    let links = response.headers().get_all("link").iter();
    let next = links.filter_map(|link| next_link(link.to_str().ok()?)).find_map(|to| response.url().join(to).ok());
    let mut body = Vec::new();
    response.take(MAX_PAGE_BYTES).read_to_end(&mut body).map_err(|error| Failure::transient(root_cause(&error)))?;
    // A proxy's or a captive portal's page means that the hub was not reached.
    let value = serde_json::from_slice(&body).map_err(|error| {
        Failure::transient(format!("the answer is not a hub's JSON ({})", client.printable(&error.to_string())))
    })?;
    Ok((value, next))
}

/// The target of `<URL>; rel="next"` in a `Link` header.
fn next_link(header: &str) -> Option<&str> {
    let is_next = |parameter: &str| matches!(parameter.trim(), "rel=\"next\"" | "rel=next");
    let mut links = header.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.split([';', ',']).any(is_next)).map(|(target, _)| target)
}
