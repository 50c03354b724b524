//! Pins a revision to a commit and lists that commit's files.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;

use anyhow::{Context, Result, anyhow};
use reqwest::Url;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::file::is_commit;
use crate::http::{Client, root_cause};
use crate::retry::{Backoff, Failure};
use crate::{Hash, HubFile, Progress};

const MAX_PAGE_BYTES: u64 = 64 << 20;
const MAX_PAGES: usize = 1000;
pub(crate) const BROKEN_HUB_HINT: &str = "hint: check that HF_ENDPOINT is a Hugging Face hub";

pub(crate) struct Listing {
    pub commit: String,
    /// `None` if the hub does not say.
    pub private: Option<bool>,
    entries: BTreeMap<String, Entry>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
    private: Option<bool>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
    size: u64,
}

impl Listing {
    /// A transient failure means that the tries ran out.
    pub(crate) fn fetch(
        client: &Client,
        revision: &str,
        backoff: Backoff,
        progress: &dyn Progress,
    ) -> Result<Self, Failure> {
        let mut api = Api { client, backoff, progress };
        let Revision { sha: commit, private } = api.revision(revision)?;
        let entries = api.entries(&commit)?;
        Ok(Self { commit, private, entries })
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.entries.contains_key(name)
    }

    /// Hashes are parsed only on demand: a gated repository masks them, and its refusal of `config.json` says more.
    pub(crate) fn file(&self, name: &str) -> Result<Option<HubFile>> {
        let Some(entry) = self.entries.get(name) else { return Ok(None) };
        let (oid, size) = entry.lfs.as_ref().map_or((&entry.oid, entry.size), |lfs| (&lfs.oid, lfs.size));
        let hash = Hash::parse(oid)
            .with_context(|| format!("the hub gives no valid hash for `{name}`, to check it by\n{BROKEN_HUB_HINT}"))?;
        Ok(Some(HubFile { name: name.to_owned(), size, hash }))
    }
}

struct Api<'a> {
    client: &'a Client<'a>,
    backoff: Backoff,
    progress: &'a dyn Progress,
}

impl Api<'_> {
    fn url(&self, route: &str, revision: &str) -> Url {
        self.client.url(["api", "models", self.client.repo.owner(), self.client.repo.name(), route, revision])
    }

    fn revision(&mut self, revision: &str) -> Result<Revision, Failure> {
        let repo = self.client.repo;
        let (Revision { sha, private }, _) = self.page(&self.url("revision", revision))?;
        if !is_commit(&sha) || (is_commit(revision) && sha != revision) {
            let sha = self.client.printable(&sha);
            return Err(
                anyhow!("the hub says `{repo}` is at `{sha}`, which is not its commit\n{BROKEN_HUB_HINT}").into()
            );
        }
        Ok(Revision { sha, private })
    }

    fn entries(&mut self, commit: &str) -> Result<BTreeMap<String, Entry>, Failure> {
        let mut url = self.url("tree", commit);
        url.set_query(Some("recursive=true&expand=false"));
        let mut entries = BTreeMap::new();
        let mut visited = HashSet::new();
        while visited.len() < MAX_PAGES && visited.insert(url.clone()) {
            let (page, next): (Vec<Entry>, _) = self.page(&url)?;
            entries.extend(page.into_iter().filter(|entry| entry.kind == "file").map(|file| (file.path.clone(), file)));
            match next {
                Some(next) => url = next,
                None => return Ok(entries),
            }
        }
        Err(anyhow!("the hub's listing of `{}` has no last page\n{BROKEN_HUB_HINT}", self.client.repo).into())
    }

    /// A JSON answer, and the address of the next page if there is one.
    fn page<T: DeserializeOwned>(&mut self, url: &Url) -> Result<(T, Option<Url>), Failure> {
        let (client, subject) = (self.client, format!("`{}`", self.client.repo));
        self.backoff.run(&subject, self.progress, || Self::try_page(client, url, &subject))
    }

    fn try_page<T: DeserializeOwned>(client: &Client, url: &Url, subject: &str) -> Result<(T, Option<Url>), Failure> {
        let response = client.get(url.clone(), 0, subject)?;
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
}

/// The target of `<URL>; rel="next"` in a `Link` header.
fn next_link(header: &str) -> Option<&str> {
    let is_next = |parameter: &str| matches!(parameter.trim(), "rel=\"next\"" | "rel=next");
    let mut links = header.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, parameters)| parameters.split([';', ',']).any(is_next)).map(|(target, _)| target)
}
