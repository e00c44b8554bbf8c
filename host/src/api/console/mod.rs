//! The console's files. They hold no data, so they need no token.

use axum::{Router, http::header, routing::get};

/// With Trusted Types and no policy, the browser itself refuses to turn any text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 12] = [
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/console/style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("/console/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/console/main.js", SCRIPT, include_str!("main.js")),
    ("/console/api.js", SCRIPT, include_str!("api.js")),
    ("/console/page.js", SCRIPT, include_str!("page.js")),
    ("/console/inbox.js", SCRIPT, include_str!("inbox.js")),
    ("/console/cards.js", SCRIPT, include_str!("cards.js")),
    ("/console/runs.js", SCRIPT, include_str!("runs.js")),
    ("/console/thread.js", SCRIPT, include_str!("thread.js")),
    ("/console/turn.js", SCRIPT, include_str!("turn.js")),
    ("/console/timeline.js", SCRIPT, include_str!("timeline.js")),
];

pub fn files<S: Clone + Send + Sync + 'static>() -> Router<S> {
    FILES.into_iter().fold(Router::new(), |router, (path, media_type, text)| {
        let headers = [(header::CONTENT_TYPE, media_type), (header::CONTENT_SECURITY_POLICY, POLICY)];
        router.route(path, get((headers, text)))
    })
}
