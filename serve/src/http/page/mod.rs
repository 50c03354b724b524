//! The chat page, which is built into the binary, and the route that renders its Markdown.

mod markdown;
mod render;

use axum::Router;
use axum::http::header;
use axum::routing::{get, post};
use render::Renderer;

/// The browser itself keeps the page from running, loading or sending anything that is not the server's.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const INDEX: &str = include_str!("../../../page/index.html");

/// The path and the text of each file.
macro_rules! files {
    ($($name:literal),*) => {
        &[$((concat!("/page/", $name), include_str!(concat!("../../../page/", $name)))),*]
    };
}

const STYLES: &[(&str, &str)] = files!["style.css", "messages.css"];
const SCRIPTS: &[(&str, &str)] = files![
    "api.js",
    "chat.js",
    "clipboard.js",
    "composer.js",
    "conversations.js",
    "details.js",
    "dom.js",
    "export.js",
    "follow.js",
    "history.js",
    "images.js",
    "key.js",
    "markdown.js",
    "message.js",
    "models.js",
    "morph.js",
    "notices.js",
    "problems.js",
    "replies.js",
    "settings.js",
    "sidebar.js",
    "status.js",
    "store.js",
    "transcript.js"
];

/// The files, which need no key.
pub(super) fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let kinds = [
        ("text/html; charset=utf-8", &[("/", INDEX)][..]),
        ("text/css; charset=utf-8", STYLES),
        ("text/javascript; charset=utf-8", SCRIPTS),
    ];
    let mut router = Router::new();
    for (kind, files) in kinds {
        let headers = [
            (header::CONTENT_TYPE, kind),
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        for &(path, text) in files {
            router = router.route(path, get((headers.clone(), text)));
        }
    }
    router
}

/// What makes the server work, and so needs the key.
pub(super) fn guarded_router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new().route("/page/markdown", post(render::answer)).with_state(Renderer::start())
}
