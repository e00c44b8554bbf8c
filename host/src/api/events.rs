//! A run's events as server-sent events. They are read only as fast as the client takes them, from the
//! store if need be, so a slow reader neither holds a run up nor piles anything up here.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::{Path, Query},
    http::HeaderMap,
    response::{
        IntoResponse,
        sse::{self, KeepAlive, Sse},
    },
};
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use turnhost::{Error, Event, Events, RunId, RunStatus};
use utoipa::IntoParams;

use super::{Api, ApiState, control::is_answered, problem::Problem};
use crate::set_if::SetIf;

/// The first and the longest interval between polls of a run that waits for a host.
const POLL_MIN: Duration = Duration::from_millis(10);
const POLL_MAX: Duration = Duration::from_secs(1);

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Cursor {
    /// Only events whose `seq` is above this.
    #[param(format = "uint32")]
    after: Option<u32>,
    /// With `false`, the stream ends at the last event that is stored now.
    #[param(default = true)]
    follow: Option<bool>,
}

/// Stream a run's events
///
/// Each `data` is a JSON object with a `type`, as `turnhost events --json` prints it, and each stored event
/// has its `seq` as its `id`. The stream ends once the run is parked or over. If it ends on anything but
/// `run.stopped`, the run has not stopped: connect again.
#[utoipa::path(
    get, path = "/v1/runs/{run}/events", tag = "runs",
    params(Cursor, ("Last-Event-ID" = Option<u32>, Header, nullable = false, format = "uint32",
        description = "Beats `after`")),
    responses((status = 200, description = "The events", content(("text/event-stream")))),
)]
pub async fn stream_events(
    api: ApiState,
    Path(run): Path<String>,
    Query(query): Query<Cursor>,
    headers: HeaderMap,
) -> Result<impl IntoResponse, Problem> {
    let bad_id =
        || Problem::invalid("Last-Event-ID is not the `id` of an event; give that number, or leave it out");
    let last_seen = headers.get("last-event-id");
    let last_seen = last_seen.map(|id| id.to_str().ok().and_then(|id| id.parse().ok()).ok_or_else(bad_id));
    let cursor = u64::from(last_seen.transpose()?.or(query.after).unwrap_or(0));
    let run = api.host.find_run(&run).await?;

    let follows = query.follow.unwrap_or(true);
    let events = if follows { api.host.follow(run, cursor) } else { api.host.events(run, cursor) };
    let reader = RunFollower { events, follows, api: api.0.clone(), run, cursor };
    let events = stream::try_unfold(reader, |mut reader| async {
        let event =
            reader.next().await.inspect_err(|error| tracing::warn!("a stream of events broke: {error}"))?;
        Ok::<_, axum::BoxError>(event.map(frame).transpose()?.map(|frame| (frame, reader)))
    });
    let events = events.take_until(api.closing.clone().cancelled_owned());
    // Without this header, nginx holds events back until it has a buffer full.
    Ok(([("x-accel-buffering", "no")], Sse::new(events).keep_alive(KeepAlive::new())))
}

fn frame(event: Event) -> Result<sse::Event, axum::Error> {
    sse::Event::default().set_if(event.seq.map(|seq| seq.to_string()), sse::Event::id).json_data(&event)
}

/// Follows a run through the queue, and from one host to the next, until it stops.
struct RunFollower {
    api: Arc<Api>,
    run: RunId,
    cursor: u64,
    events: Events,
    /// Whether it waits for events that are yet to happen.
    follows: bool,
}

impl RunFollower {
    async fn next(&mut self) -> Result<Option<Event>, Error> {
        let mut has_stopped = false;
        let mut pause = POLL_MIN;
        loop {
            if let Some(event) = self.events.next().await.transpose()? {
                self.cursor = event.seq.unwrap_or(self.cursor);
                return Ok(Some(event));
            } else if has_stopped || !self.follows {
                return Ok(None);
            }
            // Even a run that has stopped is read once more, for what it wrote since the last poll.
            let run = self.api.host.show(self.run).await?;
            has_stopped =
                !matches!(run.outcome.status, RunStatus::Queued | RunStatus::Running) && !is_answered(&run);
            if !has_stopped {
                tokio::time::sleep(pause).await;
                pause = POLL_MAX.min(pause * 2);
            }
            self.events = self.api.host.follow(self.run, self.cursor);
        }
    }
}
