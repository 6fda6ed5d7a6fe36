//! The one place where matches are counted, whichever source they come from and whatever the mode does with them.

use rangeshim_protocol::Op;

use crate::base::thread::Thread;
use crate::cuda::driver::DeviceStream;
use crate::state::cursor::Cursor;
use crate::state::event::{Counted, Event};
use crate::state::matching::Matches;
use crate::state::plan::{Match, Plan};
use crate::state::rank::Rank;

/// Counts `event` against each selector that `matches` it, provided that the policy has begun.
///
/// If the policy makes ranges, this picks a range or its end where one is due. Nothing is marked until the work is launched.
#[inline]
pub fn count_matches(rank: &Rank, thread: &Thread, matches: Matches, event: Event, stream: DeviceStream) -> Counted {
    let plan = matches.plan();
    let has_begun = match &event {
        Event::Call { call, sequence, .. } if call.op != Op::AllToAllV => {
            plan.agreed_start.admits(call, *sequence, !matches.is_empty())
        }
        // An exchange is numbered apart from its communicator's collectives, so their start says nothing of it.
        _ => plan.agreed_start.has_begun(),
    };
    let mut counted = Counted::default();
    if !has_begun {
        return counted;
    }
    for cursor in matches.cursors() {
        counted.is_past_a_skip |= cursor.is_past_its_skip();
        if plan.range_backend.is_some() {
            rank.journal().count_match(cursor.index);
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

/// Counts a match that needs no range, and returns whether it is to be timed.
fn count_for_timing(rank: &Rank, plan: &Plan, cursor: &Cursor) -> bool {
    let may_time = rank.may_time_for(plan.request);
    // `explain` selects by itself, and the journal goes on showing how the user's own selection has fared.
    if plan.policy.mode.explains() {
        return may_time;
    }
    rank.journal().count_match(cursor.index);
    let is_to_be_timed = cursor.count_and_pick() && may_time && rank.is_chosen();
    if is_to_be_timed {
        rank.journal().count_timed(cursor.index);
    }
    is_to_be_timed
}

/// Starts or ends a range at the match `due`, and warns if another selector's range is in the way.
#[cold]
fn on_due_match(rank: &Rank, due: Match) {
    if let Some(other) = rank.range.with(|slot| slot.on_due_match(due)) {
        let selector = due.cursor.selector;
        rank.warn(format!("a match of `{selector}` lay inside a range of `{other}`, and was passed over"));
    }
}
