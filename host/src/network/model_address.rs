//! The address, on the proxy's listener, at which an agent program reaches the run's model.

use futures_util::future::BoxFuture;
use hyper::{Request, Response, body::Incoming};

use super::Chunks;

/// Its place in a path, where a credential's name would be. No such name has a dot.
pub(super) const SEGMENT: &str = ".model";
/// Clients refuse to start without a key. What they send is ignored.
const PLACEHOLDER_KEY: &str = "turnhost-placeholder";

/// Answers a request for this path beneath the address.
pub(crate) type ModelAddress =
    Box<dyn Fn(String, Request<Incoming>) -> BoxFuture<'static, Response<Chunks>> + Send + Sync>;

/// The variables that point the vendors' clients at `root`.
pub(super) fn variables(root: &str) -> [(String, String); 4] {
    [
        ("OPENAI_BASE_URL", format!("{root}/v1")),
        ("ANTHROPIC_BASE_URL", root.to_owned()),
        ("OPENAI_API_KEY", PLACEHOLDER_KEY.to_owned()),
        ("ANTHROPIC_API_KEY", PLACEHOLDER_KEY.to_owned()),
    ]
    .map(|(name, value)| (name.to_owned(), value))
}
