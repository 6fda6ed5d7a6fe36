//! Cuts the timed launches of one rank, the leader, into training steps. The other ranks' launches are cut at the same
//! moments.
//!
//! A step ends when one particular launch of the leader's ends. It is the same launch in every step.

use std::ops::Range;

use rangeshim_protocol::Call;
use rangeshim_protocol::times::Sample;
use rangeshim_timeline::history::Stretch;

use super::timed::Timed;

/// In a long run, steps are looked for only among this many of the latest launches of the rank that defines the steps.
const LATEST_LAUNCHES: usize = 100_000;
/// The first step sets NCCL and the framework up. It is left out if a run has more step boundaries than this.
const FEWEST_WITH_WARM_UP: usize = 6;

pub enum StepBoundaries {
    /// For each step that `explain` has traced, the call numbers that it spans on the rank that defines the steps.
    Listed(Vec<Range<u64>>),
    /// A call that comes once a step. It has the sequence number `sequence` in one step, and `stride` more in the next.
    Every { call: Call, sequence: u64, stride: u64 },
}

impl StepBoundaries {
    /// Picks a call that comes once in each training step, so that its ends can mark the steps' boundaries. It is the
    /// step's first operation that launches a kernel of its own. The argument holds the recorded `calls` of the rank
    /// that defines the steps. `None` if they show no step, no two steps in a row, or no such operation.
    ///
    /// If that call has the sequence numbers 40 and 46 in two steps in a row, `sequence` is 40 and `stride` is 6.
    pub fn of(Stretch { calls, timeline }: &Stretch) -> Option<StepBoundaries> {
        let step = timeline.step.as_ref()?;
        // Find the last two training steps that follow each other with no other calls between. `one_start` and
        // `next_start` are the indices of their first operations.
        let &[one_start, next_start] = step.pattern.runs().flat_map(|run| run.windows(2)).last()? else { return None };
        // Whether the operation at the offset `place` in the step launches a kernel of its own. The later calls of an
        // NCCL group share the first one's kernel, and NCCL launches none for a single rank or for no bytes.
        let launches_a_kernel = |place: &usize| {
            let operation = &timeline.operations[one_start + place];
            !operation.joins_group && operation.call.nranks > 1 && operation.call.size != Some(0)
        };
        let place = (0..step.length()).find(launches_a_kernel)?;
        let sequence_in = |step_start: usize| {
            let number = timeline.operations.get(step_start + place)?.number;
            Some(calls[calls.binary_search_by_key(&number, |recent| recent.number).ok()?].sequence)
        };
        let sequence = sequence_in(one_start)?;
        // The call that marks step boundaries has a sequence number on its communicator, which grows by `stride` from
        // one training step to the next. That is enough to find the call in every other step.
        let stride = sequence_in(next_start)?.checked_sub(sequence).filter(|stride| *stride != 0)?;
        Some(StepBoundaries::Every { call: timeline.operations[one_start + place].call, sequence, stride })
    }

    /// When each step began and ended, by the clock of `leader`, the rank whose launches define the steps.
    pub fn steps_of(&self, leader: &Timed) -> Vec<Range<i64>> {
        match self {
            StepBoundaries::Listed(steps) => listed_steps(leader, steps),
            StepBoundaries::Every { call, sequence, stride } => steps_between(leader, call, *sequence, *stride),
        }
    }
}

/// The times of `steps`, which are given as ranges of call numbers. Each runs from the end of the last launch before
/// its calls to the end of its own last launch.
fn listed_steps(leader: &Timed, steps: &[Range<u64>]) -> Vec<Range<i64>> {
    let mut ends = Vec::from_iter(leader.samples.iter().filter_map(|it| Some((it.launch()?.number, it.end()))));
    ends.sort_unstable();
    // The end time of the last timed launch before the call `number`. `None` unless launches were timed both before
    // that call and from it on, since the step boundary there is otherwise not known.
    let end_before = |number: u64| {
        let earlier = ends.partition_point(|(own, _)| *own < number);
        (0 < earlier && earlier < ends.len()).then(|| ends[earlier - 1].1)
    };
    steps.iter().filter_map(|step| Some(end_before(step.start)?..end_before(step.end)?)).collect()
}

/// When each training step began and ended on the rank `leader`. A step ends with each launch of `call` whose sequence
/// number differs from `sequence` by a multiple of `stride`.
fn steps_between(leader: &Timed, call: &Call, sequence: u64, stride: u64) -> Vec<Range<i64>> {
    let ends_a_step = |sample: &&Sample| {
        let own = leader.kind_of(sample).call;
        // A timed launch has no `peer` if its call has neither a peer nor a root, or if it is an NCCL group whose calls
        // have different peers. Such a launch is matched by its op and communicator alone.
        let is_that_call = own.op == call.op && own.comm == call.comm && (own.peer.is_none() || own.peer == call.peer);
        is_that_call && sample.sequence % stride == sequence % stride
    };
    let latest = &leader.samples[leader.samples.len().saturating_sub(LATEST_LAUNCHES)..];
    let mut boundaries = Vec::from_iter(latest.iter().filter(ends_a_step));
    boundaries.sort_unstable_by_key(|sample| sample.sequence);
    // The first step sets NCCL and the framework up, so its boundary is dropped if there are enough others.
    let past_warm_up = &boundaries[usize::from(boundaries.len() > FEWEST_WITH_WARM_UP)..];
    // Two boundaries enclose one training step only if their sequence numbers are exactly `stride` apart. A greater
    // difference means that a boundary between them was not timed.
    let in_a_row = past_warm_up.windows(2).filter(|pair| pair[1].sequence - pair[0].sequence == stride);
    in_a_row.map(|pair| pair[0].end()..pair[1].end()).collect()
}
