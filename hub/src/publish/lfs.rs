//! Brings one large file into the hub's storage, by git LFS's `basic` transfer, the hub's `multipart` one, or Xet.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use qconv_error::{Error, Result, bail, error};
use qconv_format::ReleaseFile;
use reqwest::Url;
use reqwest::blocking::Body;
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{JSON, PATIENCE};
use super::open_range;
use super::xet::Xet;
use crate::http::{BROKEN_HUB_HINT, Client, header};
use crate::retry::{Cause, Failure};

const LFS_JSON: &str = "application/vnd.git-lfs+json";
/// The storage's addresses are signed for a limited time, so a refusal is worth asking for new ones.
const MAX_OFFERS: u32 = 3;
const POLL: Duration = Duration::from_millis(50);
/// Ends a request that was given up on, if nothing else has.
const LONGEST_REQUEST: Duration = Duration::from_secs(24 * 3600);

/// Counts the bytes that the connection takes, and stops once nobody watches the count.
struct Counted {
    file: io::Take<File>,
    sent: Weak<AtomicU64>,
}

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let sent = self.sent.upgrade().ok_or(io::ErrorKind::ConnectionAborted)?;
        self.file.read(buffer).inspect(|&count| {
            sent.fetch_add(count as u64, Ordering::Relaxed);
        })
    }
}

#[derive(Deserialize)]
struct Offer {
    /// Absent if the storage has the file.
    actions: Option<Actions>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Actions {
    upload: Option<Action>,
    verify: Option<Action>,
}

#[derive(Deserialize)]
struct Action {
    href: String,
    /// For a multipart upload, `chunk_size` and an address under each part's number. Otherwise, headers to send.
    header: Option<BTreeMap<String, Value>>,
}

impl Action {
    fn headers(&self) -> Vec<(&str, &str)> {
        self.header.iter().flatten().filter_map(|(name, value)| Some((name.as_str(), value.as_str()?))).collect()
    }
}

/// How the hub wants a file.
enum Transfer {
    /// It has it.
    Needless,
    Lfs {
        upload: Action,
        verify: Option<Action>,
    },
    Xet,
}

pub(super) struct Upload<'a> {
    pub client: &'a Client<'a>,
    pub file: &'a ReleaseFile,
    /// Whether the branch lacks it.
    pub is_new: bool,
    /// One that exists.
    pub branch: &'a str,
    /// Offered to the hub, if it can be used.
    pub xet: Option<&'a Xet<'a>>,
    /// Set when another file has failed for good.
    pub cancelled: &'a AtomicBool,
}

impl Upload<'_> {
    pub fn run(&self) -> Result<()> {
        for offers in 1.. {
            let (upload, verify) = match self.offer()? {
                Transfer::Needless => break,
                Transfer::Lfs { upload, verify } => (upload, verify),
                Transfer::Xet => return self.xet.ok_or_else(|| self.malformed())?.upload(self.file, self.cancelled),
            };
            match self.transfer(&upload) {
                Ok(()) => return verify.map_or(Ok(()), |verify| self.verify(&verify)),
                Err(error) if offers < MAX_OFFERS && error.is_status(403) => {
                    let warning = format!("{}: the address has expired; asking for another", self.subject());
                    self.client.progress.warn(&warning);
                }
                Err(error) => bail!(self.client.explain_write(error, &self.subject())),
            }
        }
        Ok(())
    }

    fn subject(&self) -> String {
        format!("uploading `{}`", self.file.name)
    }

    fn object(&self) -> Value {
        json!({"oid": self.file.sha256, "size": self.file.bytes})
    }

    fn post(&self, url: &Url, body: &Value) -> Result<Value, Failure> {
        self.client.call(url, Some((LFS_JSON, &body.to_string())), &[], &self.subject())
    }

    fn malformed(&self) -> Error {
        error!("the hub's instructions for {} make no sense", self.subject(), hint = BROKEN_HUB_HINT)
    }

    /// Asked for just before the upload, so that the addresses are fresh.
    fn offer(&self) -> Result<Transfer> {
        let Self { client, file, .. } = self;
        let repo = client.repo;
        let url = client.url([repo.owner(), &format!("{}.git", repo.name()), "info", "lfs", "objects", "batch"]);
        let request = json!({
            "operation": "upload",
            "transfers": Vec::from_iter(["basic", "multipart"].into_iter().chain(self.xet.map(|_| "xet"))),
            "objects": [self.object()],
            "hash_algo": "sha256",
            "ref": {"name": self.branch},
        });
        let answer = self.post(&url, &request).map_err(|error| self.client.explain_write(error, &self.subject()))?;
        let object = answer["objects"].as_array().into_iter().flatten().find(|object| object["oid"] == file.sha256);
        let offer = object.and_then(|object| Offer::deserialize(object).ok()).ok_or_else(|| self.malformed())?;
        if let Some(error) = offer.error {
            let said = client.printable(error["message"].as_str().unwrap_or("no reason"));
            bail!("the hub refuses `{}`: {said}", file.name, hint = "check the account's storage, and publish again");
        }
        let actions = offer.actions.and_then(|Actions { upload, verify }| Some((upload?, verify)));
        Ok(match (answer["transfer"].as_str(), actions) {
            // The hub's own clients read no actions for Xet, so their absence alone proves nothing.
            (Some("xet"), actions) if actions.is_some() || self.is_new => Transfer::Xet,
            (None | Some("basic" | "multipart" | "xet"), None) => Transfer::Needless,
            (None | Some("basic" | "multipart"), Some((upload, verify))) => Transfer::Lfs { upload, verify },
            _ => bail!(self.malformed()),
        })
    }

    fn address(&self, href: Option<&str>) -> Result<Url, Error> {
        href.and_then(|href| self.client.storage_url(href)).ok_or_else(|| self.malformed())
    }

    fn transfer(&self, action: &Action) -> Result<(), Failure> {
        let url = self.address(Some(&action.href))?;
        let size = self.file.bytes;
        let Some((header, part_size)) = action.header.as_ref().and_then(|all| Some((all, all.get("chunk_size")?)))
        else {
            return self.put(&url, &action.headers(), 0..size).map(drop);
        };
        let part_size = part_size.as_u64().or_else(|| part_size.as_str()?.parse().ok()).filter(|&size| size > 0);
        let addresses: BTreeMap<u64, _> =
            header.iter().filter_map(|(key, url)| Some((key.parse().ok()?, url))).collect();
        let part_size = part_size.filter(|&part_size| size.div_ceil(part_size) == addresses.len() as u64);
        let part_size = part_size.ok_or_else(|| self.malformed())?;
        let mut parts = Vec::new();
        for (index, address) in (0..).zip(addresses.values()) {
            let range = index * part_size..size.min((index + 1).saturating_mul(part_size));
            let etag = self.put(&self.address(address.as_str())?, &[], range)?.ok_or_else(|| self.malformed())?;
            parts.push(json!({"partNumber": index + 1, "etag": etag}));
        }
        self.post(&url, &json!({"oid": self.file.sha256, "parts": parts})).map(drop)
    }

    /// Gives the storage's `ETag` for the bytes. The address is its own permission, so the token stays here.
    fn put(&self, url: &Url, headers: &[(&str, &str)], range: Range<u64>) -> Result<Option<String>, Failure> {
        self.client.persist(&self.subject(), || self.try_put(url, headers, range.clone()))
    }

    /// The client can limit only a request's whole time, so the request gets a thread and this one watches it.
    fn try_put(&self, url: &Url, headers: &[(&str, &str)], range: Range<u64>) -> Result<Option<String>, Failure> {
        let client = self.client;
        let length = range.end - range.start;
        let sent = Arc::new(AtomicU64::new(0));
        let body = Counted { file: open_range(&self.file.path, range.start, length)?, sent: Arc::downgrade(&sent) };
        let request =
            client.put(url, headers, &self.subject())?.timeout(LONGEST_REQUEST).body(Body::sized(body, length));
        let (answer, answered) = mpsc::channel();
        thread::spawn(move || answer.send(request.send()).is_ok());

        let mut seen = 0;
        let mut moved = Instant::now();
        let response = loop {
            client.progress.sent(&self.file.name, range.start + seen, self.file.bytes);
            match answered.recv_timeout(POLL) {
                Ok(response) => break response.map_err(|error| Failure::broken(error.without_url()))?,
                Err(RecvTimeoutError::Timeout) if !self.cancelled.load(Ordering::Relaxed) => {}
                Err(_) => return Err(error!("cancelled").into()),
            }
            let now = sent.load(Ordering::Relaxed);
            if now > seen {
                seen = now;
                moved = Instant::now();
            }
            // After the last byte, the system's buffers still have to drain.
            if moved.elapsed() > client.config.idle_timeout * if seen == length { PATIENCE } else { 1 } {
                return Err(Failure::transient("the connection went silent"));
            }
        };
        match response.status().is_success() {
            true => Ok(header(&response, "etag").map(str::to_owned)),
            false => Err(client.explain(response, &self.subject())),
        }
    }

    /// Has the hub compare what its storage received with the file's size.
    fn verify(&self, action: &Action) -> Result<()> {
        let url = self.address(Some(&action.href))?;
        match self.client.call(&url, Some((JSON, &self.object().to_string())), &action.headers(), &self.subject()) {
            Ok(_) => Ok(()),
            Err(Failure { cause: Cause::Refused(400 | 404 | 422, said), .. }) => bail!(
                "the hub did not store all of `{}` (it says: {}), so nothing was committed",
                self.file.name,
                said.as_deref().unwrap_or("nothing"),
                hint = "publish again"
            ),
            Err(failure) => bail!(self.client.explain_write(failure, &self.subject())),
        }
    }
}
