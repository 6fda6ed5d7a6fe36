//! Gathers what must be known of a profiled range, besides its raw counters, to derive numbers and conclusions from
//! them.

use rangeshim_protocol::reading::Pass;
use rangeshim_protocol::{Choice, Op};
use rangeshim_timeline::median;

use super::doubts::RangeNote;
use super::figures::counts::{self, CountedWork};
use super::figures::findings::{Evidence, MedianPass};
use super::figures::misleading::Circumstances;
use super::figures::{Blocks, FigureSource, Setting};
use super::range::MeasuredRange;
use crate::series::SizeRange;
use crate::thresholds::{MOST_POLLED_BYTES_A_NS, MOST_RECEIVED_RATIO};

/// How many ranks have a kernel in `range`, if it holds one communicating kernel for each and nothing else.
fn ranks_with_one_kernel(range: &MeasuredRange) -> Option<u64> {
    if range.only_communicates() { range.ranks_with_one_launch() } else { None }
}

fn passes(range: &MeasuredRange) -> &[Pass] {
    range.reading().map_or(&[], |reading| &reading.passes)
}

/// All that NCCL chose for the call in `range`, in any pass. It is empty if that is not known, or if the range holds
/// several calls, since only the choice for the first is recorded.
pub fn choices(range: &MeasuredRange) -> Vec<&Choice> {
    if range.recorded.calls == 1 { range.facts.choices.iter().collect() } else { Vec::new() }
}

/// What is needed to derive numbers from the counters of `range`: the GPU's limits, and the ranks and thread blocks
/// that ran in the range.
pub fn setting_of(range: &MeasuredRange) -> Setting {
    let ranks = ranks_with_one_kernel(range);
    let blocks = ranks.and_then(|ranks| {
        // Each pass of counter collection records the thread blocks of all ranks' kernels in the range together.
        if let Some(launched) = median(passes(range).iter().filter_map(|pass| pass.blocks)) {
            return Some(Blocks { count: launched / ranks, source: FigureSource::LaunchGrid });
        }
        // Without a recorded grid size, NCCL's channels give the count, since it runs one thread block for each. But
        // the channels are known only for the range's first call.
        let channels = range.facts.usual_choice.as_ref()?.channels()?;
        (range.recorded.calls == 1).then_some(Blocks { count: channels.into(), source: FigureSource::NcclChannels })
    });
    // The metrics for the peak rates of links such as PCIe are used only if the job collected the counters itself
    // (`reading`). Under ncu they can be far too low.
    Setting { gpu: range.gpu.limits, ranks, blocks, has_link_peaks: range.reading().is_some() }
}

/// The most bytes that the call in `range` can receive for each byte of payload. What is not known of NCCL's choice is
/// taken to be what receives most.
fn most_received_per_byte(range: &MeasuredRange) -> Option<f64> {
    let call = range.lone_operation().filter(|call| range.is_all_nccl() && call.op != Op::AllToAllV)?;
    let under = |choice: Option<&Choice>| {
        let copies = match (call.op, choice.map(Choice::algorithm)) {
            (Op::AllReduce, Some("RING")) => call.op.bus_factor(call.nranks),
            // A rank in a tree hears from two children and a parent.
            (Op::AllReduce, Some("TREE" | "NVLS" | "NVLS_TREE")) => 3.0,
            // A symmetric kernel may fetch every peer's whole input.
            (Op::AllReduce, _) => f64::from(call.nranks.max(3)),
            _ => 1.0,
        };
        if choice.is_none_or(Choice::has_ll_flags) { 2.0 * copies } else { copies }
    };
    let most_of_choices = choices(range).into_iter().map(|choice| under(Some(choice))).reduce(f64::max);
    Some(MOST_RECEIVED_RATIO * most_of_choices.unwrap_or(under(None)))
}

/// The most bytes that the kernel in `range` can have read by polling host memory, in its longest pass. There is no
/// such bound under ncu, which gives a time for only one of its passes. Nor is there one under LL and LL128, in which
/// every thread polls.
fn most_polled_bytes(range: &MeasuredRange) -> Option<f64> {
    let choices = choices(range);
    if choices.iter().any(|choice| choice.protocol() != Some("SIMPLE")) {
        return None;
    }
    let times = passes(range).iter().map(|pass| pass.time_ns).collect::<Option<Vec<_>>>()?;
    let longest_ns = times.into_iter().max()?;
    let channels = choices.iter().filter_map(|choice| choice.channels()).max()?;
    Some(MOST_POLLED_BYTES_A_NS * longest_ns as f64 * f64::from(channels))
}

/// What has gone into the counts of `range`, which are `counted`, besides the moving of its payload. `has_spun` says
/// whether its flags tell of spinning for a peer.
pub fn circumstances_of(range: &MeasuredRange, counted: &[CountedWork], has_spun: bool) -> Circumstances {
    // These algorithms poll flags in their own GPU's memory or in the host's. NVLS polls its peers' flags through the
    // switch (`NCCL_NVLS_MIN_POLL` in NCCL's `prims_simple.h`), and any other kernel may do the like.
    let polls_no_peer = |choice: &&Choice| matches!(choice.algorithm(), "RING" | "TREE" | "PAT");
    let choices = choices(range);
    let received = counts::find(counted, "nvlrx__bytes_data_user.sum").zip(most_received_per_byte(range));
    Circumstances {
        has_spun,
        waits_off_nvlink: !choices.is_empty() && choices.iter().all(polls_no_peer),
        // Under `counters`, an all-gather on a GPU with three other processes had 78 bytes on PCIe for each of its own.
        // Under ncu, such counts fit the payload.
        shares_links: range.gpu.other_processes != 0 && range.reading().is_some(),
        has_received_more: range.notes.iter().any(|note| matches!(note, RangeNote::ReceivedMore { .. })),
        holds_other_calls_data: received.is_some_and(|(count, most)| count.exceeds(most)),
    }
}

/// Gathers the facts about the profiled `range` from which conclusions such as "too small to be bound by bandwidth" are
/// drawn. `has_waited` says whether the range is flagged as having waited for a peer.
///
/// `passes(range)` are the occurrences of the range's recurring call in which the job collected counters, a few metrics
/// each time. There are none if ncu collected them.
pub fn evidence_of(range: &MeasuredRange, has_waited: bool) -> Evidence<'_> {
    // The profiled range's only NCCL operation, if the bytes that this rank sends follow from its size. That is so for
    // a send, and for a collective with no root (`waits_for_all`). With a root, the bytes depend on the rank's position
    // in the ring. Kernels that are not NCCL's seldom use a ring: a one-shot all-reduce reads all its peers' data.
    let sender =
        range.lone_operation().filter(|call| range.is_all_nccl() && (call.op.waits_for_all() || call.op == Op::Send));
    // An uneven all-to-all can receive far more than it sends. An unknown amount counts as the greatest possible, so
    // that the call is never judged to be too small.
    let most_received = || passes(range).iter().filter_map(|pass| pass.received).max().unwrap_or(u64::MAX);
    // If the call's size varies, `range.sizes` also covers occurrences whose counters were not collected. So the
    // measured sizes are then taken from the passes of counter collection.
    let measured_sizes = match range.sizes.varies() {
        true => SizeRange::of(passes(range).iter().filter_map(|pass| pass.bytes)),
        false => range.sizes,
    };
    // For each pass of counter collection, how long its kernel waited for peers and how long it ran in all. Pairs sort
    // by their first field, so their median is the pass with the median wait.
    let waits_and_times = passes(range).iter().filter_map(|pass| Some((pass.wait_ns.unwrap_or(0), pass.time_ns?)));
    let median_pass =
        median(waits_and_times.clone()).map(|(wait, time_ns)| MedianPass { time_ns, wait_ns: wait.min(time_ns) });
    // The longest that the largest measured call could take if it waited for no peer.
    let longest_ns = range.longest_without_waiting_ns(measured_sizes.greatest.unwrap_or(u64::MAX));
    // Whether the median pass of counter collection took over twice as long as its size explains. It is also true if no
    // pass has a time.
    let is_twice_too_long =
        median(waits_and_times.map(|(_, time)| time)).is_none_or(|time| time as f64 > 2.0 * longest_ns);
    let ranks = ranks_with_one_kernel(range);
    Evidence {
        // The lower bound is the smallest payload whose counters were collected. The upper bound is the largest that
        // this recurring call is known to have had, measured or not.
        payloads: measured_sizes.least.zip(range.sizes.greatest),
        sent_per_byte: sender.map(|call| call.op.bus_factor(call.nranks)),
        received: sender.is_some_and(|call| call.op == Op::AllToAllV).then(most_received),
        most_received_per_byte: most_received_per_byte(range),
        most_polled_bytes: most_polled_bytes(range),
        choices: choices(range),
        holds_all_ranks: ranks.is_some() && ranks == range.call().map(|call| call.nranks.into()),
        waiting_pass: if has_waited { median_pass } else { None },
        // On a time-sliced GPU, a call that has waited, and took over twice as long as its size explains, is taken to
        // have waited for the other processes' time slices.
        waited_for_turns: has_waited && range.gpu.other_processes != 0 && is_twice_too_long,
        late_peer: range.late_peer(),
    }
}
