//! A local Hugging Face hub that misbehaves on request, for tests.

mod repos;
mod routes;
mod writes;
mod xet;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fs, net, thread};

use axum::body::Bytes;
use serde_json::Value;
use tokio::sync::{OnceCell, oneshot, watch};

use repos::Repos;

/// The token that the hub gives out for its Xet storage.
pub const XET_GRANT: &str = "xet_grant";

/// What happens to a request in place of a good answer.
#[derive(Clone, Debug)]
pub enum Fault {
    /// This status, with an error message that echoes the `Authorization` header.
    Status(u16),
    /// 429 with `Retry-After`.
    RateLimit { seconds: u64 },
    /// The connection drops after this many bytes of the body.
    Cut { after: usize },
    /// The body pauses after this many bytes, until [`TestHub::release_stalls`].
    Stall { after: usize },
    /// One bit of the body is flipped; of an upload, in its last byte.
    Corrupt,
    /// 200 with this body.
    Body(String),
    /// 200 with a short web page, and no length.
    WebPage,
    /// The whole file, as a 206 whatever range was asked for.
    WrongRange,
    /// The range that was asked for, with status 200, and with only those headers that are set here.
    SliceAs200 { content_range: bool, content_length: bool },
    /// The range that was asked for, under this `Content-Range`.
    ContentRange(String),
    /// 302 to this location.
    Redirect(String),
    /// The storage keeps half of an upload, and reports success.
    StoreShort,
    /// A write is neither read nor answered.
    Ignore,
}

/// What a token may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Write,
    Read,
    /// A fine-grained token for other repositories.
    OtherRepos,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// With its query, still percent-encoded.
    pub path: String,
    pub range_start: Option<u64>,
    /// The last byte that is asked for.
    pub range_end: Option<u64>,
    pub token: Option<String>,
    /// It came to the second origin, where [`TestHub::redirect_files`] sends downloads.
    pub to_storage: bool,
    pub content_type: Option<String>,
    pub body: Bytes,
}

impl Request {
    /// The body, with NDJSON as an array of its lines; null if it is neither.
    pub fn json(&self) -> Value {
        let values = serde_json::Deserializer::from_slice(&self.body).into_iter().collect::<Result<Vec<Value>, _>>();
        let is_lines = self.content_type.as_deref() == Some("application/x-ndjson");
        values.map(|mut values| if is_lines { values.into() } else { values.pop().into() }).unwrap_or_default()
    }
}

type ListingEdit = Box<dyn Fn(&mut Vec<Value>) + Send>;

#[derive(Default)]
struct State {
    repos: Repos,
    token: Option<String>,
    accounts: HashMap<String, Access>,
    private: HashSet<String>,
    private_by_default: bool,
    storage: writes::Storage,
    expired_tokens: HashSet<String>,
    gated: bool,
    /// The routes that take only the name of a branch or tag.
    hidden_commits: Vec<&'static str>,
    omit_commit_header: bool,
    /// Part of a path, and the repository and commit whose `main` a request for it moves.
    pending_move: Option<(String, String, String)>,
    page_size: Option<usize>,
    ignore_range: bool,
    redirect_files: bool,
    edit_listing: Option<ListingEdit>,
    /// Part of a path, its fault, and how many more times it strikes.
    faults: Vec<(String, Fault, usize)>,
    requests: Vec<Request>,
}

struct Shared {
    url: String,
    storage_url: String,
    state: Mutex<State>,
    release: watch::Sender<()>,
    xet: OnceCell<xet::XetServer>,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("no request handler panicked")
    }
}

/// Serves on loopback from its own thread until dropped.
pub struct TestHub {
    shared: Arc<Shared>,
    running: Option<(oneshot::Sender<()>, thread::JoinHandle<()>)>,
}

impl TestHub {
    pub fn start() -> Self {
        let listeners = [(); 2].map(|()| net::TcpListener::bind("127.0.0.1:0").expect("a free loopback port"));
        let [url, storage_url] =
            listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let shared = Arc::new(Shared {
            url,
            storage_url,
            state: Mutex::default(),
            release: watch::Sender::new(()),
            xet: OnceCell::new(),
        });
        let routers = [false, true].map(|to_storage| routes::router(shared.clone(), to_storage));
        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(move || {
            tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
                for (listener, router) in listeners.into_iter().zip(routers) {
                    listener.set_nonblocking(true).unwrap();
                    tokio::spawn(
                        axum::serve(tokio::net::TcpListener::from_std(listener).unwrap(), router).into_future(),
                    );
                }
                let _ = stopped.await;
            });
        });
        Self { shared, running: Some((stop, thread)) }
    }

    /// The value for `HF_ENDPOINT`. As `HTTP_PROXY`, it makes the hub answer for any host.
    pub fn url(&self) -> &str {
        &self.shared.url
    }

    /// Commits exactly these files to `main` of `owner/name`, and returns the commit. Safetensors go into LFS.
    pub fn add_repo<N: Into<String>, B: Into<Vec<u8>>>(
        &self,
        repo: &str,
        files: impl IntoIterator<Item = (N, B)>,
    ) -> String {
        self.shared.state().repos.commit(repo, files.into_iter().map(|(name, bytes)| (name.into(), bytes.into())))
    }

    /// [`add_repo`](Self::add_repo) with the files in and below a folder.
    pub fn add_folder(&self, repo: &str, folder: impl AsRef<Path>) -> String {
        self.add_repo(repo, read_tree(folder.as_ref(), ""))
    }

    /// Points a branch or tag at a commit.
    pub fn set_revision(&self, repo: &str, revision: &str, commit: &str) {
        self.shared.state().repos.set_revision(repo, revision, commit);
    }

    /// Points `main` at a commit just before the next request whose path contains `path_part` is answered.
    pub fn move_main_at(&self, path_part: &str, repo: &str, commit: &str) {
        self.shared.state().pending_move = Some((path_part.to_owned(), repo.to_owned(), commit.to_owned()));
    }

    /// These routes, of `revision`, `tree` and `resolve`, answer 404 to a commit, as a mirror that keeps only branches.
    pub fn hide_commits(&self, routes: &[&'static str]) {
        self.shared.state().hidden_commits = routes.to_vec();
    }

    /// Files come without `X-Repo-Commit`.
    pub fn omit_commit_header(&self) {
        self.shared.state().omit_commit_header = true;
    }

    /// Every request with this token gets 401, even for a public repository.
    pub fn expire_token(&self, token: &str) {
        let mut state = self.shared.state();
        state.accounts.remove(token);
        state.expired_tokens.insert(token.to_owned());
    }

    /// Every request without this token gets 401.
    pub fn require_token(&self, token: &str) {
        self.shared.state().token = Some(token.to_owned());
    }

    /// Writing needs a token that was added here.
    pub fn add_token(&self, token: &str, access: Access) {
        self.shared.state().accounts.insert(token.to_owned(), access);
    }

    /// Larger uploads are asked for in parts of this size.
    pub fn set_part_size(&self, bytes: u64) {
        self.shared.state().storage.part_size = Some(bytes);
    }

    /// A client that can use Xet is told to, and gets grants that last for so many seconds.
    pub fn offer_xet(&self, grant_seconds: u64) {
        self.shared.state().storage.xet_grant_seconds = Some(grant_seconds);
    }

    /// The size and hash of an upload are no longer checked, and listings repeat what the commit said.
    pub fn trust_uploads(&self) {
        self.shared.state().storage.credulous = true;
    }

    /// What a revision holds, if it exists.
    pub fn files(&self, repo: &str, revision: &str) -> Option<BTreeMap<String, Vec<u8>>> {
        let state = self.shared.state();
        let files = state.repos.find(repo, revision).ok()?.files.iter();
        Some(files.map(|(name, blob)| (name.clone(), blob.bytes.to_vec())).collect())
    }

    /// As an organization can set it.
    pub fn make_private_by_default(&self) {
        self.shared.state().private_by_default = true;
    }

    pub fn is_private(&self, repo: &str) -> bool {
        self.shared.state().private.contains(repo)
    }

    /// Listings mask their LFS hashes, and files get 401 without a token and 403 with one.
    pub fn gate(&self) {
        self.shared.state().gated = true;
    }

    pub fn set_page_size(&self, entries: usize) {
        self.shared.state().page_size = Some(entries);
    }

    pub fn ignore_range(&self) {
        self.shared.state().ignore_range = true;
    }

    /// Downloads are redirected to another origin, as the real hub sends them to its storage.
    pub fn redirect_files(&self) {
        self.shared.state().redirect_files = true;
    }

    /// Changes the entries of every listing before they are sent.
    pub fn edit_listing(&self, edit: impl Fn(&mut Vec<Value>) + Send + 'static) {
        self.shared.state().edit_listing = Some(Box::new(edit));
    }

    /// The next `times` requests whose path contains `path_part` get the fault. Earlier faults go first.
    pub fn inject(&self, path_part: &str, fault: Fault, times: usize) {
        self.shared.state().faults.push((path_part.to_owned(), fault, times));
    }

    pub fn clear_faults(&self) {
        self.shared.state().faults.clear();
    }

    /// Lets the bodies that are stalled now go on.
    pub fn release_stalls(&self) {
        self.shared.release.send_replace(());
    }

    /// The requests so far whose path contains `path_part`, in order.
    pub fn requests(&self, path_part: &str) -> Vec<Request> {
        self.shared.state().requests.iter().filter(|request| request.path.contains(path_part)).cloned().collect()
    }

    pub fn clear_requests(&self) {
        self.shared.state().requests.clear();
    }
}

impl Drop for TestHub {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}

fn read_tree(folder: &Path, prefix: &str) -> Vec<(String, Vec<u8>)> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder).expect("a readable folder") {
        let entry = entry.unwrap();
        let name = format!("{prefix}{}", entry.file_name().to_string_lossy());
        if entry.path().is_dir() {
            files.extend(read_tree(&entry.path(), &format!("{name}/")));
        } else {
            files.push((name, fs::read(entry.path()).unwrap()));
        }
    }
    files
}
