//! The one place where selector matches are counted, for NCCL calls, kernels and the job's own profiler starts alike,
//! and in every mode.

use rangeshim_protocol::Op;

use crate::base::thread::Thread;
use crate::cuda::driver::DeviceStream;
use crate::state::cursor::Cursor;
use crate::state::event::{Counted, Event};
use crate::state::matching::Matches;
use crate::state::plan::{Match, Plan};
use crate::state::rank::Rank;

/// Counts `event` (an NCCL call, a kernel or the job's profiler start) for each selector that `matches` it, provided
/// that the policy has begun to apply. The result says whether the call is to be timed, and whether one of those
/// selectors is done with its `skip=`, so that some rank may be measuring the call.
///
/// If the policy makes profiler ranges (it has a `range_backend`) and a selector's count says that one starts or ends
/// here, that is noted. The profiler is not told until the work is launched. Otherwise the policy times calls, and only
/// NCCL calls are counted.
#[inline]
pub fn count_matches(rank: &Rank, thread: &Thread, matches: Matches, event: Event, stream: DeviceStream) -> Counted {
    let plan = matches.plan();
    // Ranks notice a changed policy at different moments. So that all pick the same collectives, its selectors apply
    // only from a collective sequence number on which the ranks have agreed (`agreed_start`).
    let has_begun = match &event {
        Event::Call { call, sequence, .. } if call.op != Op::AllToAllV => {
            plan.agreed_start.admits(call, *sequence, !matches.is_empty())
        }
        // Kernels, the job's profiler starts and `AllToAllV` (an all-to-all made of sends and receives) have no
        // collective sequence number. They count as matches once the policy has taken effect on this rank.
        _ => plan.agreed_start.has_begun(),
    };
    let mut counted = Counted::default();
    if !has_begun {
        return counted;
    }
    // There is one cursor for each selector that matches the event. It holds this rank's count of that selector's
    // matches.
    for cursor in matches.cursors() {
        counted.is_past_a_skip |= cursor.is_past_its_skip();
        if plan.range_backend.is_some() {
            rank.journal().count_match(cursor.index);
            // Count the match. `count` returns its number only if a profiler range should start or end at it. Only
            // ranks that the user has chosen for profiling make ranges. The others count too, to know at which calls a
            // chosen rank is measuring.
            if let Some(occurrence) = cursor.count()
                && rank.is_chosen()
            {
                on_due_match(rank, Match { plan, cursor, occurrence, event, stream, thread: thread.id() });
            }
        } else if matches!(event, Event::Call { .. }) {
            counted.is_to_be_timed |= count_for_timing(rank, plan, cursor);
        }
    }
    counted
}

/// Counts a selector match in a mode that times calls and opens no profiler range. Returns whether the matched call is
/// to be timed.
fn count_for_timing(rank: &Rank, plan: &Plan, cursor: &Cursor) -> bool {
    // `may_time` is false once this rank has failed to write the file of call times for the user's present request for
    // measurements. No more calls are then timed for that request.
    let may_time = rank.may_time_for(plan.request);
    // `rangeshim explain` times calls through a built-in selector. Its matches are not counted, because the counts in
    // the rank's journal must remain those of the user's own selectors.
    if plan.policy.mode.explains() {
        return may_time;
    }
    rank.journal().count_match(cursor.index);
    // `count_and_pick` counts the match, and says whether the selector's `skip=`, `every=` and `count=` pick it. It
    // must come first in the `&&` chain, so that matches are counted even on a rank that times nothing.
    let is_to_be_timed = cursor.count_and_pick() && may_time && rank.is_chosen();
    if is_to_be_timed {
        rank.journal().count_timed(cursor.index);
    }
    is_to_be_timed
}

/// Notes that a profiler range starts or ends at the selector match `due`, and warns if another selector's range is in
/// the way.
#[cold]
fn on_due_match(rank: &Rank, due: Match) {
    if let Some(other) = rank.range.with(|slot| slot.on_due_match(due)) {
        let selector = due.cursor.selector;
        rank.warn(format!(
            "a call selected by `{selector}` was skipped: a range of `{other}` was still open, and profiler ranges \
             cannot overlap"
        ));
    }
}
