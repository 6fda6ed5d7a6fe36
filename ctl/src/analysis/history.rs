//! A rank's calls in order, put together from repeated looks at its journal, whose ring holds only the latest.

use std::time::{Duration, Instant};

use rangeshim_protocol::Call;
use rangeshim_protocol::journal::Snapshot;

use super::steps;

/// Calls kept for each rank.
const KEPT: usize = 1 << 17;

/// What one rank has done.
pub struct History {
    pub journal: Snapshot,
    /// Its latest calls with no gap, and how many it made before those.
    pub calls: Vec<Call>,
    pub earlier: u64,
    /// The period that it is repeating, and since when.
    repeating: Option<(usize, Instant)>,
    /// Whether that has lasted long enough to be taken for the step.
    pub settled: bool,
}

impl History {
    /// `known` with the calls of a newer copy of its journal. A pattern settles once it has lasted for `settle`.
    pub fn extended(known: Option<History>, mut journal: Snapshot, settle: Duration) -> History {
        let recent = std::mem::take(&mut journal.recent);
        let mut history = match known {
            Some(known) => History { journal, ..known },
            None => History { journal, calls: Vec::new(), earlier: 0, repeating: None, settled: false },
        };
        let seen = history.earlier + history.calls.len() as u64;
        for entry in recent.iter().filter(|entry| entry.number > seen) {
            // The ring has gone round since the last look.
            if entry.number != history.earlier + history.calls.len() as u64 + 1 {
                history.calls.clear();
                history.earlier = entry.number - 1;
            }
            history.calls.push(entry.call);
        }
        let excess = history.calls.len().saturating_sub(KEPT);
        history.calls.drain(..excess);
        history.earlier += excess as u64;
        // Only new calls settle it: a pause after a run of equal start-up calls is no step.
        if history.earlier + history.calls.len() as u64 != seen {
            let period = steps::find(&history.calls, 0).map(|pattern| pattern.period);
            let since = history
                .repeating
                .filter(|(known, _)| Some(*known) == period)
                .map_or_else(Instant::now, |(_, since)| since);
            history.repeating = period.map(|period| (period, since));
            history.settled = period.is_some() && since.elapsed() >= settle;
        }
        history
    }
}
