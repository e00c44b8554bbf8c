//! The rule for when a run is due, which means that a scheduler should take it if nobody holds it.
//!
//! Each function says what one event does to a run's schedule. The stores only write that down.

use turnhost_contracts::RunStatus;

use crate::Transition;

/// How long a run that was claimed as due is not due again. It doubles with each claim until the run stops.
const PAUSE_FIRST_MS: i64 = 1000;
const PAUSE_DOUBLINGS_MAX: u32 = 8;
/// A dead host's run is due at once, unless it has been claimed more often than this: it may be the cause.
const CRASHES_FORGIVEN: u32 = 3;

/// When a run is due, in terms that mean the same on any clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Due {
    #[default]
    Unchanged,
    Never,
    /// At once, and ahead of every run that was created later.
    Now,
    AfterMs(i64),
}

impl Due {
    /// The time to wait, as a store's statement takes it: 0 for [`Due::Now`], and none if there is no time.
    pub(crate) fn delay_ms(self) -> Option<i64> {
        match self {
            Self::Unchanged | Self::Never => None,
            Self::Now => Some(0),
            Self::AfterMs(delay) => Some(delay),
        }
    }
}

/// A change to the columns of these names. The default changes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reschedule {
    pub(crate) due: Due,
    /// How often a scheduler has claimed the run since it last stopped.
    pub(crate) tries: Option<u32>,
    /// How many more decisions and results the run is parked for.
    pub(crate) awaits: Option<u32>,
}

/// The run is new, or someone has asked for it to go on.
pub(crate) fn on_enqueue() -> Reschedule {
    Reschedule { due: Due::Now, tries: Some(0), awaits: None }
}

/// A scheduler has claimed the run. The pause keeps a run that cannot be resumed from spinning.
pub(crate) fn on_claim(earlier_tries: u32) -> Reschedule {
    let due = Due::AfterMs(PAUSE_FIRST_MS << earlier_tries.min(PAUSE_DOUBLINGS_MAX));
    Reschedule { due, tries: Some(earlier_tries.saturating_add(1)), awaits: None }
}

/// The run's driver has changed its status. A run that is held is due in case its driver goes away.
pub(crate) fn on_transition(change: &Transition, tries: u32) -> Reschedule {
    let due = match (change.status, change.wake_at) {
        // The pause of a scheduler's claim still applies.
        (RunStatus::Running, _) if tries > 0 => Due::Unchanged,
        (RunStatus::Running | RunStatus::Queued, _) => Due::Now,
        (RunStatus::Parked, Some(wake_at)) => Due::AfterMs(wake_at.saturating_sub(change.at) as i64),
        _ => Due::Never,
    };
    let has_stopped = change.status != RunStatus::Running;
    Reschedule { due, tries: has_stopped.then_some(0), awaits: Some(change.awaits) }
}

/// A decision or a result has come for a run that is parked for `awaits` of them.
pub(crate) fn on_answer(awaits: u32) -> Reschedule {
    let due = if awaits == 1 { Due::Now } else { Due::Unchanged };
    Reschedule { due, tries: None, awaits: Some(awaits.saturating_sub(1)) }
}

/// The host that held the run has died.
pub(crate) fn on_host_death(tries: u32) -> Reschedule {
    let due = if (1..=CRASHES_FORGIVEN).contains(&tries) { Due::Now } else { Due::Unchanged };
    Reschedule { due, ..Reschedule::default() }
}

/// The run is due in `left_ms`. If that is more than its whole wait, the clock has been set back, and the wait
/// begins again. `parked_ms` is how long a parked run was to wait.
pub(crate) fn on_clock_set_back(left_ms: i64, tries: u32, parked_ms: Option<i64>) -> Option<Reschedule> {
    let due = match (tries.checked_sub(1), parked_ms) {
        (Some(earlier_tries), _) => on_claim(earlier_tries).due,
        (None, Some(wait @ 1..)) => Due::AfterMs(wait),
        (None, _) => Due::Now,
    };
    (Some(left_ms) > due.delay_ms()).then_some(Reschedule { due, ..Reschedule::default() })
}
