//! Pins a revision to a commit, and reaches that commit on a mirror that knows it only by a branch or tag.

use std::sync::atomic::{AtomicBool, Ordering};

use qconv_error::{Result, ensure, error};
use reqwest::blocking::Response;
use serde::Deserialize;

use crate::file::is_commit;
use crate::http::{BROKEN_HUB_HINT, Bytes, Client, ServedCommit, WHOLE};
use crate::retry::{Cause, Failure};

pub(crate) struct Pin {
    pub commit: String,
    /// The branch or tag to ask for when the hub answers 404 to the commit.
    pub name: String,
    /// `None` if the hub does not say.
    pub private: Option<bool>,
    /// The front matter of the repository's card, if the hub gives it.
    pub card: serde_json::Value,
    /// The listing or a file has come by name.
    pub relies_on_name: AtomicBool,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
    private: Option<bool>,
    #[serde(default, rename = "cardData")]
    card: serde_json::Value,
}

impl Pin {
    pub(crate) fn fetch(client: &Client, revision: &str) -> Result<Self, Failure> {
        let name = if is_commit(revision) { &client.repo.branch } else { revision };
        let Revision { sha: commit, private, card } = match describe(client, revision) {
            Err(failure) if failure.is_status(404) && is_commit(revision) => {
                describe(client, name).map_err(|second| if second.is_status(404) { failure } else { second })?
            }
            described => described?,
        };
        ensure!(!is_commit(revision) || commit == revision, elsewhere(client, name, revision, &commit));
        Ok(Self { commit, name: name.to_owned(), private, card, relies_on_name: AtomicBool::new(false) })
    }

    /// The commit that the name stands for now, if that is another.
    pub(crate) fn moved_to(&self, client: &Client) -> Result<Option<String>, Failure> {
        describe(client, &self.name).map(|now| (now.sha != self.commit).then_some(now.sha))
    }

    /// Some bytes of a file. It may come by name, so the caller must hold it to the listing's hash.
    pub(crate) fn get(&self, client: &Client, file: &str, bytes: &Bytes, subject: &str) -> Result<Response, Failure> {
        match client.get(client.file_url(&self.commit, file), bytes, subject) {
            Err(failure) if failure.is_status(404) => self.relies_on_name.store(true, Ordering::Relaxed),
            answer => return answer,
        }
        self.get_by_name(client, file, bytes, subject)
    }

    fn get_by_name(&self, client: &Client, file: &str, bytes: &Bytes, subject: &str) -> Result<Response, Failure> {
        let response = client.get(client.file_url(&self.name, file), bytes, subject)?;
        match response.extensions().get() {
            Some(ServedCommit(served)) if *served != self.commit => {
                Err(elsewhere(client, &self.name, &self.commit, served))
            }
            _ => Ok(response),
        }
    }

    /// Fails if the pull relies on a name that has moved on, which is then why `file` is not as listed.
    pub(crate) fn ensure_unmoved(&self, client: &Client, file: &str) -> Result<()> {
        if !self.relies_on_name.load(Ordering::Relaxed) {
            return Ok(());
        }
        if let Ok(Some(now)) = self.moved_to(client) {
            return Err(elsewhere(client, &self.name, &self.commit, &now).into());
        }
        // A mirror may go on naming the old commit, while its files come with the new one.
        match self.get_by_name(client, file, &WHOLE, file) {
            Err(Failure { cause: Cause::BranchMoved, error }) => Err(error.into()),
            _ => Ok(()),
        }
    }
}

fn describe(client: &Client, revision: &str) -> Result<Revision, Failure> {
    let (described, _) = client.get_json::<Revision>(&client.api_url("revision", revision))?;
    let sha = client.printable(&described.sha);
    let is_sound = is_commit(&described.sha) && (!is_commit(revision) || described.sha == revision);
    ensure!(is_sound, "the hub says `{}` is at `{sha}`, which is not its commit", client.repo, hint = BROKEN_HUB_HINT);
    client.is_repo_found.store(true, Ordering::Relaxed);
    Ok(described)
}

pub(crate) fn elsewhere(client: &Client, name: &str, wanted: &str, found: &str) -> Failure {
    let repo = client.repo.full_name();
    let first_choice = match is_commit(client.repo.revision()) {
        true => format!("pull `{repo}@{name}` to take that one"),
        false => "pull again once the mirror has caught up".to_owned(),
    };
    let hub = client.origin();
    let error = error!(
        "{hub} does not serve commit {wanted} of `{repo}`, and its `{name}` is at {found}",
        hint = "{first_choice}, or set HF_ENDPOINT to a hub that has the commit"
    );
    Failure { cause: Cause::BranchMoved, error }
}
