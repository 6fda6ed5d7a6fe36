//! Turns a reading (all the passes of in-job counter collection that make one result) into a [`MeasuredRange`], with
//! the caveats that its passes call for.

use std::collections::HashSet;

use rangeshim_protocol::Op;
use rangeshim_protocol::journal::Liveness;
use rangeshim_protocol::reading::{Pass, Reading};
use rangeshim_timeline::median;

use super::doubts::RangeNote;
use super::metric::{self, Metric};
use super::range::{CounterPasses, LatePeer, MeasuredRange, MetricSource};
use crate::job::{Job, RankId};
use crate::lateness::{self, Noise};
use crate::series::SizeRange;
use crate::thresholds::{DISAGREEING_PASSES_RATIO, JITTER_NS};

/// One range that stands for all the passes of counter collection in `reading`, which the rank `writer` has taken.
pub fn range_of_reading(job: &Job, writer: RankId, reading: &Reading) -> MeasuredRange {
    let Reading { passes, series, .. } = reading;
    // `new` uses the liveness only to add a caveat if the range was read from a possibly stale copy of the rank's
    // journal. This range was read from the file of counter values, so `Exited` is passed, whether or not the rank has
    // exited.
    let mut range = MeasuredRange::new(writer, Liveness::Exited, &reading.range);
    if let Some(rank) = job.rank(writer) {
        range.gpu = rank.gpu;
        range.facts.group = range.call().and_then(|call| job.group_of(rank, call.comm)).cloned();
    }
    // Record the algorithm, protocol and channels that NCCL chose for the measured calls, if any are known.
    if passes.iter().any(|pass| pass.choice.is_some()) {
        range.facts.set_choices(passes.iter().filter_map(|pass| Some((pass.bytes, pass.choice.as_ref()?))));
    }
    // A pass of counter collection records only the summed size of its calls. That is the size of one operation only if
    // the profiled range holds a single call, or an all-to-all made of sends and receives.
    let is_one_operation = range.call().is_some_and(|call| range.recorded.calls == 1 || call.op == Op::AllToAllV);
    if series.varies && is_one_operation {
        range.sizes = SizeRange::of(passes.iter().filter_map(|pass| pass.bytes));
        let note = widen_to_series(&mut range.sizes, series.sizes);
        range.notes.extend(note);
    }
    range.notes.extend(notes(reading, &range));

    // `range.metrics` gets each metric once. If the calls' sizes vary, a metric by which others are divided has a value
    // from several passes of counter collection, and only the first is kept.
    let mut known = HashSet::new();
    for value in reading.metrics.iter().filter(|value| known.insert(&value.name)) {
        range.metrics.push(Metric {
            name: value.name.clone(),
            value: metric::as_value(value.value),
            unit: value.unit.clone(),
        });
    }
    range.source =
        MetricSource::Counters(Box::new(CounterPasses { reading: reading.clone(), late_peer: late_peer(passes) }));
    range
}

/// Widens `sizes`, the call sizes that counter collection has measured, to cover `of_series`, the least and the
/// greatest size of this recurring call. Returns a caveat if every measured call was under half of the greatest size,
/// as can happen when all are of one micro-batch.
fn widen_to_series(sizes: &mut SizeRange, of_series: Option<(u64, u64)>) -> Option<RangeNote> {
    let (least, greatest) = of_series?;
    let of_passes = *sizes;
    sizes.widen(SizeRange::of([least, greatest].into_iter()));
    (of_passes.greatest? < greatest / 2).then_some(RangeNote::OnlySmallPasses(of_passes))
}

/// The peer rank that was late in most `passes` of counter collection, with its median delay over those passes. `None`
/// if no one rank was late so steadily. A delay below `floor_ns` is jitter, and does not count.
fn late_peer(passes: &[Pass]) -> Option<LatePeer> {
    let floor_ns = Noise::default().floor_ns();
    let late = passes.iter().filter_map(|pass| pass.late_peer).filter(|(_, late_ns)| *late_ns as f64 >= floor_ns);
    // Find the only peer rank that can have been late in most passes of counter collection: a value that fills over
    // half of a sorted list is also its median. Of the late ranks 1, 3, 3, 3, 7 this picks 3. Whether it was late often
    // enough is checked below.
    let (rank, _) = median(late.clone())?;
    let delays = Vec::from_iter(late.filter(|(its, _)| *its == rank).map(|(_, late_ns)| late_ns));
    let is_steady = lateness::is_steady(delays.len() as f64, passes.len() as f64);
    is_steady.then_some(LatePeer { rank, late_ns: median(delays.into_iter())? })
}

/// The caveats on the passes of counter collection in `reading`. `range` is the range that is being made of them.
fn notes(reading: &Reading, range: &MeasuredRange) -> Vec<RangeNote> {
    let left_out = &reading.series.left_out;
    let all = [
        reading.is_outside_step().then_some(RangeNote::OutsideTheStep),
        disagreement(reading),
        waiting(reading, range),
        doubt_of_waiting(reading, range),
        reading.mixed_kernels.then_some(RangeNote::MixedKernels),
        (!reading.pending.is_empty()).then_some(RangeNote::MetricsPending(reading.pending.len())),
        (!left_out.is_empty()).then(|| RangeNote::MetricsLeftOut(left_out.clone())),
        lopsided_exchange(&reading.passes),
    ];
    all.into_iter().flatten().collect()
}

/// A caveat if passes of counter collection over equal work took very different times.
fn disagreement(reading: &Reading) -> Option<RangeNote> {
    let times = reading.passes.iter().filter_map(|pass| pass.time_ns);
    let shortest_ns = times.clone().min()?;
    let longest_ns = times.max()?;
    let are_far_apart = longest_ns > shortest_ns.saturating_mul(DISAGREEING_PASSES_RATIO)
        && (longest_ns - shortest_ns) as f64 > JITTER_NS;
    (are_far_apart && !reading.series.varies).then_some(RangeNote::PassesDisagree { shortest_ns, longest_ns })
}

/// Whether `range` holds NCCL calls and just one kernel launch for each rank. Only then does a long time show waiting
/// for a peer: between several launches the GPU may also compute, or wait for its own host.
fn is_one_launch_of_calls(range: &MeasuredRange) -> bool {
    range.recorded.calls != 0 && range.ranks_with_one_launch().is_some()
}

/// A caveat if a pass of counter collection is known to have waited for a peer, or took so long that it must have.
fn waiting(reading: &Reading, range: &MeasuredRange) -> Option<RangeNote> {
    let known_waits = reading.passes.iter().filter(|pass| pass.has_waited()).filter_map(|pass| pass.wait_ns);
    if let Some(wait_ns) = known_waits.max() {
        return Some(RangeNote::PeerCameLate { wait_ns });
    }
    // A long time is a sign of waiting for a peer only in a range of NCCL calls with one kernel launch for each rank.
    // Between several launches the GPU may also compute or idle.
    if !is_one_launch_of_calls(range) {
        return None;
    }
    let time_if_too_long = |pass: &Pass| {
        let longest_ns = range.longest_without_waiting_ns(pass.bytes.unwrap_or(reading.bytes));
        pass.time_ns.filter(|time_ns| *time_ns as f64 > longest_ns)
    };
    // A long kernel time is taken as a sign of waiting only in those passes of counter collection where the wait for
    // peers (`wait_ns`) was not measured.
    let with_unseen_peers = reading.passes.iter().filter(|pass| pass.wait_ns.is_none());
    with_unseen_peers.filter_map(time_if_too_long).max().map(|time_ns| RangeNote::TooLongForItsSize { time_ns })
}

/// A caveat if it cannot be told whether the passes of counter collection in `reading` waited for a peer. `None` if
/// `range` holds no NCCL call, and so has no peer.
fn doubt_of_waiting(reading: &Reading, range: &MeasuredRange) -> Option<RangeNote> {
    if range.recorded.calls == 0 {
        return None;
    }
    // Unless each rank launched just one kernel, the range's time cannot show whether it waited for a peer: between
    // launches the GPU may also compute or idle.
    if !is_one_launch_of_calls(range) {
        return Some(RangeNote::SeveralLaunches);
    }
    // Whether, in some pass of counter collection, it is not known when the peers reached the call (`wait_ns` is
    // `None`). Files of the oldest format (`were_peers_unwatched`) never recorded that, and get no caveat for it.
    let has_unseen_peers = !reading.series.were_peers_unwatched && reading.passes.iter().any(|it| it.wait_ns.is_none());
    (has_unseen_peers && waiting(reading, range).is_none()).then_some(RangeNote::WaitingUnseen)
}

/// A caveat if, in some pass of counter collection, a group of sends and receives has received over twice what it sent.
fn lopsided_exchange(passes: &[Pass]) -> Option<RangeNote> {
    let sent_and_received = passes.iter().filter_map(|pass| pass.bytes.zip(pass.received));
    let lopsided = sent_and_received.filter(|(sent, received)| received / 2 > *sent);
    lopsided.max_by_key(|(_, received)| *received).map(|(sent, received)| RangeNote::ReceivedMore { sent, received })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_late_only_if_it_is_in_most_passes_and_by_more_than_jitter() {
        let late = |all: &[Option<(u32, u64)>]| {
            let passes: Vec<_> = all.iter().map(|&late_peer| Pass { late_peer, ..Pass::default() }).collect();
            late_peer(&passes).map(|late| (late.rank, late.late_ns))
        };
        assert_eq!(late(&[Some((1, 190_000)), None, Some((1, 210_000)), Some((1, 200_000))]), Some((1, 200_000)));
        assert_eq!([late(&[Some((1, 9_000_000)), None, None]), late(&[Some((1, 30_000)); 3])], [None, None]);
        assert_eq!(late(&[Some((1, 90_000)), Some((2, 90_000)), Some((3, 90_000))]), None);
    }
}
