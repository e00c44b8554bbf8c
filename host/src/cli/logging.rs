//! The log on stderr.

use tracing::{Metadata, level_filters::LevelFilter};
use tracing_subscriber::{filter::filter_fn, fmt::format::FmtSpan, layer::SubscriberExt};
use turnhost::Host;

use crate::setting::setting;

/// Starts logging at the level of the setting `log`.
pub fn start(host: &Host) {
    let level = setting(host, "log").and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::WARN);
    // Libraries' logs could quote headers, so they are left out. Spans are on at every level, so that a warning
    // names its run too.
    let is_wanted = move |metadata: &Metadata<'_>| {
        metadata.target().starts_with("turnhost") && (metadata.is_span() || *metadata.level() <= level)
    };
    let logger = tracing_subscriber::fmt()
        .with_max_level(LevelFilter::TRACE)
        .with_span_events(if level >= LevelFilter::DEBUG { FmtSpan::CLOSE } else { FmtSpan::NONE })
        .log_internal_errors(false)
        .with_writer(std::io::stderr)
        .finish();
    let _ = tracing::subscriber::set_global_default(logger.with(filter_fn(is_wanted)));
}
