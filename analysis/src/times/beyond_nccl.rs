//! What the times of a rank need where its communication is not a plain kernel of NCCL's.

use std::collections::HashMap;
use std::ops::Range;

use rangeshim_protocol::journal::Communicator;
use rangeshim_protocol::times::Sample;
use rangeshim_protocol::trace::Work;
use rangeshim_protocol::{Computing, KernelName};

use super::cover::Cover;
use super::joins::Joins;
use super::timed::Timed;

impl Timed {
    /// Gives the launches of kernels that are not NCCL's the ids and sizes that the job has found for their
    /// `implied_comms`, so that they are joined with those of the right ranks.
    pub fn place_on(&mut self, implied_comms: &[Communicator]) {
        for kind in &mut self.kinds {
            if let Some(comm) = implied_comms.iter().find(|comm| comm.index == kind.call.comm) {
                kind.comm_id = comm.id;
                kind.call.nranks = comm.nranks;
            }
        }
    }
}

/// The indices of `work` on each stream, in order. The work of a CUDA graph is on the streams that the driver chose for
/// it.
fn by_stream(work: &[Work]) -> impl Iterator<Item = Vec<usize>> {
    let mut streams = HashMap::<_, Vec<usize>>::new();
    for (at, record) in work.iter().enumerate() {
        streams.entry((record.device, record.stream)).or_default().push(at);
    }
    streams.into_values().map(|mut places| {
        places.sort_by_key(|at| (work[*at].start, work[*at].end));
        places
    })
}

/// Returns `work` with each kernel starting no sooner than the one before it on its stream has ended. A kernel that
/// programmatic dependent launch has started early only waits until then, so it neither hides the one before it nor has
/// arrived at a collective.
///
/// ```text
/// recorded   |===gemm===|                 clipped   |===gemm===|
///                   |...allreduce===|                          |===|
/// ```
pub fn without_early_starts(work: &[Work]) -> Vec<Work> {
    let mut clipped = work.to_vec();
    for places in by_stream(work) {
        let mut previous_end = i64::MIN;
        for at in places.into_iter().filter(|at| work[*at].name.is_some()) {
            let kernel = &mut clipped[at];
            kernel.start = kernel.start.max(previous_end).min(kernel.end);
            previous_end = previous_end.max(kernel.end);
        }
    }
    clipped
}

/// Finds the copies that carry a collective's data, and returns a flag for each record of `work`. A copy does so if it
/// is in a run of copies that comes just before or after a barrier kernel on its stream.
pub fn copies_at_barriers(work: &[Work], is_barrier: impl Fn(&Work) -> bool) -> Vec<bool> {
    let mut are_carriers = vec![false; work.len()];
    if !work.iter().any(&is_barrier) {
        return are_carriers;
    }
    for places in by_stream(work) {
        let runs = Vec::from_iter(places.chunk_by(|one, next| work[*one].name.is_none() && work[*next].name.is_none()));
        for (nth, run) in runs.iter().enumerate().filter(|(_, run)| work[run[0]].name.is_none()) {
            let neighbours = [nth.checked_sub(1), Some(nth + 1)].into_iter().filter_map(|other| runs.get(other?));
            if neighbours.map(|other| &work[other[0]]).any(&is_barrier) {
                run.iter().for_each(|at| are_carriers[*at] = true);
            }
        }
    }
    are_carriers
}

/// When a rank's copies at barriers ran. `traced` are those in the trace. Outside it, each of the rank's `barriers` is
/// taken to be followed by as much copying that `compute` does not hide as a traced one is on average.
pub fn transfers_at_barriers(traced: &[Range<i64>], barriers: &[&Sample], compute: &Cover) -> Vec<Range<i64>> {
    let (in_the_trace, others): (Vec<&Sample>, _) = barriers.iter().partition(|sample| sample.launch().is_some());
    let exposed_ns =
        traced.iter().map(|copy| copy.end.abs_diff(copy.start) - compute.within(copy)).fold(0, u64::saturating_add);
    let each_ns = exposed_ns / in_the_trace.len().max(1) as u64;
    let estimated = others.iter().map(|sample| sample.end()..sample.end().saturating_add_unsigned(each_ns));
    traced.iter().cloned().chain(estimated).collect()
}

/// When those of a series' `launches` computed that are of a kernel which mostly computes, such as a GEMM that also
/// gathers its input. That is all their time after the last peer has come.
pub fn fused_compute(timed: &Timed, launches: &[&Sample], joins: &Joins) -> Vec<Range<i64>> {
    let first = launches.first().map(|sample| timed.kind_of(sample)).filter(|kind| !kind.call.is_nccl());
    let family = first.and_then(|kind| KernelName::new(&kind.kernel).family);
    if family.is_none_or(|family| family.computing != Computing::Mostly) {
        return Vec::new();
    }
    let waiting_ns = |sample: &Sample| joins.waiting(timed.kind_of(sample), sample).map_or(0, |it| it.own_ns);
    launches.iter().map(|sample| sample.start.saturating_add_unsigned(waiting_ns(sample))..sample.end()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const COPY: Option<u32> = None;
    const GEMM: Option<u32> = Some(0);
    const BARRIER: Option<u32> = Some(1);

    fn work<const N: usize>(records: [(Option<u32>, u32, i64, i64); N]) -> [Work; N] {
        records.map(|(name, stream, start, end)| Work { name, stream, start, end, ..Work::default() })
    }

    #[test]
    fn a_kernel_that_starts_early_is_clipped_and_one_on_another_stream_is_not() {
        let recorded = work([(GEMM, 1, 0, 10), (BARRIER, 1, 6, 15), (GEMM, 1, 7, 30), (GEMM, 2, 3, 9)]);
        let starts = Vec::from_iter(without_early_starts(&recorded).iter().map(|it| it.start));
        assert_eq!(starts, [0, 10, 15, 3]);
    }

    #[test]
    fn only_copies_next_to_a_barrier_on_their_stream_carry_a_collective() {
        let recorded = work([
            (COPY, 1, 0, 1),
            (GEMM, 1, 1, 2),
            (BARRIER, 1, 2, 3),
            (COPY, 1, 3, 4),
            (COPY, 2, 3, 4),
            (COPY, 1, 4, 5),
            (GEMM, 1, 5, 6),
        ]);
        let found = copies_at_barriers(&recorded, |it| it.name == BARRIER);
        assert_eq!(found, [false, false, false, true, false, true, false]);
    }
}
