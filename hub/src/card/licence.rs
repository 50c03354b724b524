//! The source's licence, in the hub's terms.

use std::fs;
use std::io::Read;
use std::str::FromStr;

use qconv_error::{Result, ensure};
use qconv_format::CARD_FILE;

use super::header::header_value;
use crate::cache::RepoCache;
use crate::credentials::Access;
use crate::http::{Client, WHOLE};
use crate::listing::Listing;
use crate::retry::{Backoff, Failure};
use crate::{HubConfig, NoProgress, Progress, RepoId};

const MAX_CARD_BYTES: u64 = 16 << 20;
const OTHER: &str = "other";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Licence {
    /// Such as `apache-2.0`, or `other` for one that the hub has no name for.
    pub id: String,
    /// What an `other` licence is called.
    pub name: Option<String>,
    pub link: Option<String>,
}

/// The hub's rule for identifiers and names.
fn is_identifier(text: &str) -> bool {
    (1..=100).contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'))
}

impl FromStr for Licence {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let id = text.trim().to_ascii_lowercase();
        ensure!(is_identifier(&id), "expected one of the hub's identifiers, such as apache-2.0, mit or other");
        Ok(Self { name: (id == OTHER).then(|| "custom".to_owned()), id, link: None })
    }
}

impl Licence {
    /// What the model card of `repo` declares: from the cache if it is there, else from the hub.
    pub fn of_repo(config: &HubConfig, repo: &RepoId, progress: &dyn Progress) -> Result<Option<Self>> {
        let cache = RepoCache::new(config, repo);
        let cached =
            cache.commit_of(repo.revision()).and_then(|commit| fs::read(cache.snapshot(&commit).join(CARD_FILE)).ok());
        let card = cached.map_or_else(|| fetch_card(config, repo, progress), Ok)?;
        Ok(Self::of_card(&String::from_utf8_lossy(&card)))
    }

    /// Reads the three keys from a card's YAML header. A value of any other form than the hub's is left out.
    pub fn of_card(card: &str) -> Option<Self> {
        let value = |key: &str| header_value(card, key);
        let licence: Self = value("license").filter(|id| id != "null")?.parse().ok()?;
        let name = value("license_name").filter(|name| licence.id == OTHER && is_identifier(name));
        let is_link = |link: &String| link.starts_with("https://") && link.bytes().all(|byte| byte.is_ascii_graphic());
        Some(Self { name: name.or(licence.name), link: value("license_link").filter(is_link), id: licence.id })
    }

    /// Recognizes Apache 2.0 and MIT by how their texts begin, and calls any other `other`.
    pub fn of_text(text: &[u8]) -> Self {
        let words = String::from_utf8_lossy(text).split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
        let known = [("apache license version 2.0, january 2004", "apache-2.0"), ("mit license", "mit")];
        let id = known.iter().find(|(start, _)| words.starts_with(start)).map_or(OTHER, |(_, id)| id);
        id.parse().expect("these are identifiers")
    }
}

/// Empty if the repository has no card.
fn fetch_card(config: &HubConfig, repo: &RepoId, progress: &dyn Progress) -> Result<Vec<u8>> {
    ensure!(!config.offline, "HF_HUB_OFFLINE is set");
    // A publish to a folder can do without the answer, and should not wait long for it.
    let backoff = Backoff { first: config.backoff, attempts: config.attempts.min(3) };
    let client = Client::new(config, repo, Access::Read, progress)?;
    let subject = format!("the card of `{repo}`");
    let listing = match backoff.run(&format!("`{repo}`"), &NoProgress, || Listing::fetch(&client, repo.revision())) {
        Err(failure) if failure.is_status(404) => return Ok(Vec::new()),
        listing => listing?,
    };
    let Some(file) = listing.file(CARD_FILE)? else { return Ok(Vec::new()) };
    let fetch = || {
        let mut response = listing.pin.get(&client, CARD_FILE, &WHOLE, &subject)?.take(MAX_CARD_BYTES);
        let mut card = Vec::new();
        response.read_to_end(&mut card).map_err(Failure::broken)?;
        if file.matches_bytes(&card) { Ok(card) } else { Err(Failure::transient("it fails the hub's hash")) }
    };
    Ok(backoff.run(&subject, &NoProgress, fetch)?)
}
