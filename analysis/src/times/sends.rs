//! When a rank began the sends that its peers were waiting for. One that begins while a receive is under way shows that the
//! receive had not held the rank up until then: it was posted ahead, on a stream of its own.
//!
//! Other kernels do not show that, since a rank that is held up can still run some on a side stream.

use std::ops::Range;

use rangeshim_protocol::Op;
use rangeshim_protocol::times::Sample;

use super::joins::Joins;
use super::timed::Timed;

/// A kernel that follows another on one stream may seem to begin before that has ended: by so long, and by one part in
/// so many of its time.
const ERROR_NS: i64 = 100_000;
const ERROR_PART: i64 = 50;

/// In order.
pub struct AwaitedSends(Vec<i64>);

impl AwaitedSends {
    /// Those that begin at the time `from` or later.
    pub fn of(timed: &Timed, joins: &Joins, from: i64) -> AwaitedSends {
        let is_one = |sample: &&Sample| {
            let kind = timed.kind_of(sample);
            let may_send = kind.call.op == Op::Send || (kind.call.op == Op::Recv && kind.mixed);
            may_send && joins.waiting(kind, sample).is_some_and(|waiting| waiting.caused_ns > ERROR_NS as u64)
        };
        let mut starts =
            Vec::from_iter(timed.samples.iter().filter(|it| it.start >= from).filter(is_one).map(|it| it.start));
        starts.sort_unstable();
        AwaitedSends(starts)
    }

    /// The last that begins clearly within `wait`.
    pub fn last_within(&self, wait: Range<i64>) -> Option<i64> {
        let until = wait.end.saturating_sub(ERROR_NS + wait.end.saturating_sub(wait.start) / ERROR_PART);
        self.0[..self.0.partition_point(|start| *start < until)].last().copied().filter(|start| *start > wait.start)
    }
}
