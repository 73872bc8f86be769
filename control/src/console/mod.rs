//! The web console: static files in the binary, which call the JSON form of the control API.

use axum::{
    Router,
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS},
    routing::get,
};

/// Nothing loads from another origin, no page may frame the console, and the browser never turns a string into markup.
const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! assets {
    ($kind:literal: $($name:literal),+) => {
        [$((concat!("/console/", $name), $kind, include_str!(concat!("assets/", $name)))),+]
    };
}

/// The static files hold no data, so they need no token.
pub fn routes() -> Router {
    let scripts = assets!("text/javascript":
        "api.js", "chart.js", "deliveries.js", "dom.js", "explain.js", "format.js", "history.js", "json.js",
        "letters.js", "main.js", "notices.js", "overview.js", "pipeline.js", "route.js", "statistics.js", "table.js",
        "tail.js", "view.js"
    );
    let files = [("/", "text/html", include_str!("assets/index.html"))].into_iter().chain(scripts);
    let files = files.chain(assets!("text/css": "base.css", "pages.css")).chain(assets!("image/svg+xml": "icon.svg"));
    files.fold(Router::new(), |router, (path, kind, text)| {
        let kind = [(CONTENT_TYPE, format!("{kind}; charset=utf-8"))];
        let rules = [
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "same-origin"),
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get((kind, rules, text)))
    })
}
