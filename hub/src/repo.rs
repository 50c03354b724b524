//! Names of repositories. Every name that gets through here is safe in a path and in a URL.

use std::fmt;
use std::str::FromStr;

use qconv_error::{Result, error};
use qconv_format::{is_gguf_name, states_a_size};

use crate::file::{is_commit, is_contained};

const HOSTS: [&str; 3] = ["huggingface.co", "www.huggingface.co", "hf.co"];

/// A model repository and a branch, tag or commit of it, and perhaps one of its sizes or GGUF files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepoId {
    owner: String,
    name: String,
    revision: String,
    /// The branch or tag that was named, even once it is [`pinned`](Self::pinned). `main` if only a commit was.
    pub(crate) branch: String,
    quant: Option<String>,
    is_dataset: bool,
}

impl RepoId {
    pub(crate) const DEFAULT_REVISION: &str = "main";

    /// `owner/name`, without the revision.
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.owner, self.name)
    }

    pub fn owner(&self) -> &str {
        &self.owner
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn revision(&self) -> &str {
        &self.revision
    }

    /// What follows the colon: a ladder's size, such as `4.5bit`, or a GGUF file's quant, such as `Q4_K_M`, or its name.
    pub fn quant(&self) -> Option<&str> {
        self.quant.as_deref()
    }

    pub fn with_quant(&self, quant: Option<&str>) -> Self {
        Self { quant: quant.map(String::from), ..self.clone() }
    }

    pub(crate) fn into_dataset(self) -> Self {
        Self { is_dataset: true, ..self }
    }

    /// As the hub's API and the cache name it.
    pub(crate) fn kind(&self) -> &'static str {
        if self.is_dataset { "datasets" } else { "models" }
    }

    /// The path of its page on the hub.
    pub(crate) fn page(&self) -> impl Iterator<Item = &str> {
        self.is_dataset.then_some(self.kind()).into_iter().chain([self.owner(), self.name()])
    }

    /// At the commit that its revision once stood for.
    pub fn pinned(&self, commit: &str) -> Result<Self> {
        let pinned: Self = format!("{}@{commit}", self.full_name()).parse()?;
        Ok(Self { revision: pinned.revision, ..self.clone() })
    }

    /// Like `from_str`, and also takes URLs under `endpoint`.
    pub(crate) fn parse(text: &str, endpoint: Option<&str>) -> Result<Self> {
        let parsed = match hub_path(text, endpoint) {
            Some(path) => Self::with_any_quant(path, Self::from_url_path),
            None if text.contains("://") => Err("the URL is on neither huggingface.co nor HF_ENDPOINT"),
            None => Self::with_any_quant(text, Self::from_name),
        };
        parsed.map_err(|reason| {
            let error = error!("`{}` does not name a model repository: {reason}", text.escape_debug());
            error
                .with_hint(
                    "write `owner/name`, `owner/name@revision`, `owner/name:QUANT` or the URL of the model's page",
                )
                .into()
        })
    }

    /// The quant may come before or after a revision.
    fn with_any_quant(text: &str, parse: fn(&str) -> Result<Self, &'static str>) -> Result<Self, &'static str> {
        let Some((repo, rest)) = text.split_once(':').filter(|(repo, _)| !repo.contains(['?', '#'])) else {
            return parse(text);
        };
        let (quant, revision) = rest.split_at(rest.find('@').unwrap_or(rest.len()));
        if !is_contained(quant) {
            return Err("what follows the colon is not a quant or a file's name");
        }
        Ok(parse(&format!("{repo}{revision}"))?.with_quant(Some(quant)))
    }

    fn from_name(text: &str) -> Result<Self, &'static str> {
        let (repo, revision) = text.split_once('@').unwrap_or((text, Self::DEFAULT_REVISION));
        let (owner, name) = repo.split_once('/').ok_or("it has no owner")?;
        Self::checked(owner, name, revision)
    }

    fn from_url_path(path: &str) -> Result<Self, &'static str> {
        let path = path.split(['?', '#']).next().unwrap_or_default().trim_end_matches('/');
        let segments: Vec<&str> = path.split('/').collect();
        let (owner, name, page) = match segments.as_slice() {
            ["datasets" | "spaces" | "collections", ..] => return Err("it is a data set, a space or a collection"),
            [owner, name, page @ ..] => (owner, name, page),
            _ => return Err("the URL lacks an owner or a name"),
        };
        if let ["blob" | "resolve", revision, file @ ..] = page
            && *revision != "refs"
            && let file = file.join("/")
            && is_gguf_name(&file)
            && is_contained(&file)
        {
            return Ok(Self::from_url_path(&format!("{owner}/{name}/tree/{revision}"))?.with_quant(Some(&file)));
        }
        if let ["tree", revision, label] = page
            && *revision != "refs"
            && states_a_size(label)
        {
            return Ok(Self::from_url_path(&format!("{owner}/{name}/tree/{revision}"))?.with_quant(Some(label)));
        }
        let revision = match page {
            [] => Self::DEFAULT_REVISION.to_owned(),
            ["tree", "refs", kind, id] | ["blob" | "resolve", "refs", kind, id, _] => format!("refs/{kind}/{id}"),
            ["tree" | "commit", revision] | ["blob" | "resolve", revision, _] => (*revision).to_owned(),
            _ => return Err("the URL leads to a subfolder or to some other page"),
        };
        Self::checked(owner, name, &revision.replace("%2F", "/").replace("%2f", "/"))
    }

    fn checked(owner: &str, name: &str, revision: &str) -> Result<Self, &'static str> {
        if !is_name(owner) || !is_name(name) {
            return Err("an owner and a name are each 1 to 96 letters, digits, `_` and single inner `-` or `.`");
        }
        if !is_revision(revision) {
            return Err("the revision is not the name of a branch, tag or commit");
        }
        let branch = if is_commit(revision) { Self::DEFAULT_REVISION } else { revision }.to_owned();
        Ok(Self {
            owner: owner.to_owned(),
            name: name.to_owned(),
            revision: revision.to_owned(),
            branch,
            quant: None,
            is_dataset: false,
        })
    }
}

/// The label of a ladder that the text after a colon means, in any case.
pub(crate) fn label_named<'a>(wanted: &str, labels: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let alike = labels.into_iter().filter(|label| label.eq_ignore_ascii_case(wanted));
    alike.min_by_key(|label| *label != wanted).map(str::to_owned)
}

/// What follows the host, if `text` is an address on the hub.
pub(crate) fn hub_path<'a>(text: &'a str, endpoint: Option<&str>) -> Option<&'a str> {
    let bare = text.strip_prefix("https://").or_else(|| text.strip_prefix("http://")).unwrap_or(text);
    let under = |text: &'a str, root: &str| text.strip_prefix(root.trim_end_matches('/'))?.strip_prefix('/');
    endpoint.and_then(|endpoint| under(text, endpoint)).or_else(|| HOSTS.iter().find_map(|host| under(bare, host)))
}

/// The hub's rule. `--` separates the owner from the name in the cache.
fn is_name(text: &str) -> bool {
    (1..=96).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && !text.starts_with(['-', '.'])
        && !text.ends_with(['-', '.'])
        && !text.contains("--")
        && !text.contains("..")
}

fn is_revision(text: &str) -> bool {
    text.len() <= 255 && is_contained(text) && !text.contains(|c: char| c.is_whitespace() || "~^?*[".contains(c))
}

impl FromStr for RepoId {
    type Err = anyhow::Error;

    /// Takes `owner/name`, `owner/name@revision`, either with `:QUANT`, or a URL on huggingface.co.
    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text, None)
    }
}

impl fmt::Display for RepoId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)?;
        if self.revision != Self::DEFAULT_REVISION {
            write!(f, "@{}", self.revision)?;
        }
        self.quant.iter().try_for_each(|quant| write!(f, ":{quant}"))
    }
}
