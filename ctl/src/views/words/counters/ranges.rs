//! Words for a profiled range: its label, its caveats, and the table rows of its raw metrics and derived values.

use std::collections::HashSet;

use rangeshim_analysis::counters::figures::misleading::Distortion;
use rangeshim_analysis::counters::figures::{Figure, Unit};
use rangeshim_analysis::counters::{
    JudgedRange, MeasuredRange, Metric, NoGpuWork, NoResult, NvlinkBytes, RangeNote, Summary,
};
use rangeshim_analysis::report::Report;
use rangeshim_protocol::size;
use rangeshim_protocol::spelling::counted;

use super::figures;
use crate::base::output::{cell, significant, time};
use crate::views::words::{flags, numbers};

/// A warp stall reason is shown only if it accounts for at least this percentage of warps. JSON and CSV have them all.
const LEAST_STALL_SHOWN: f64 = 1.0;

const SPINNING: &str = "its counts include the busy-waiting";

pub const EACH_FOOTNOTE: &str = "Memory and link columns show bytes moved per byte of payload, unless they say GB/s. \
    Times are medians over the passes.\nCaches are not flushed. For all derived and raw metrics, run `rangeshim report \
    --format html`, json or csv.";

const FIGURES_FOOTNOTE: &str =
    "B/B is bytes moved per byte of payload. GB/s and % of peak are computed from the kernel's own time.";

const NCU_FOOTNOTE: &str = "Read raw durations, per-second and percent-of-elapsed metrics with care: they cover ncu's \
    whole profiler range,\nwhich can be 100 times longer than the collective in it. Counts include any busy-waiting \
    for a peer.";

const COUNTERS_FOOTNOTE: &str = "A GPU counts only some metrics at once, so each pass measures another repeat of the \
    call. Caches are not flushed.\nRead raw durations, per-second and percent-of-elapsed metrics with care: they cover \
    CUPTI's whole profiler range,\nwhich can be 100 times longer than the kernel time.";

/// The footnotes on how to read the GPU counters in `report`. Each is given if it applies to some profiled range that
/// has metrics and is not in the table of `--each`:
///
/// - `FIGURES_FOOTNOTE` if a value is given for each byte of a call's payload.
/// - `NCU_FOOTNOTE` if ncu has measured the range (it has no `reading`), except by kernel replay.
/// - `COUNTERS_FOOTNOTE` if our library has measured it through CUPTI (it has a `reading`).
pub fn footnotes(report: &Report) -> Vec<&'static str> {
    let measured = || report.ranges.iter().filter(|it| !it.range.metrics.is_empty() && !it.range.is_one_of_each());
    let mut shown_figures = measured().flat_map(|it| &it.figures).filter(|figure| figure.value.is_some());
    let all = [
        (shown_figures.any(|figure| figure.unit == Unit::BytesPerPayloadByte), FIGURES_FOOTNOTE),
        (!report.is_kernel_replay && measured().any(|it| it.range.reading().is_none()), NCU_FOOTNOTE),
        (measured().any(|it| it.range.reading().is_some()), COUNTERS_FOOTNOTE),
    ];
    all.into_iter().filter(|(applies, _)| *applies).map(|(_, text)| text).collect()
}

/// The profiled range's NVTX label. If the size of its call varies between occurrences, the label has the least and the
/// greatest size.
pub fn label(range: &MeasuredRange) -> String {
    format!("{} #{} rank={}", subject(range), range.recorded.occurrence, range.rank.number)
}

/// The profiled range's label without the occurrence number and the rank.
pub fn subject(range: &MeasuredRange) -> String {
    range.recorded.subject_with_size_as(numbers::sizes(range.sizes))
}

/// The words for one caveat about a profiled range, as a clause in which "it" is the range.
pub fn note(note: &RangeNote) -> String {
    match note {
        RangeNote::NotEnded => "it has not ended: the job stopped inside it, or is still there".into(),
        RangeNote::OpenWhenCopied => "it was open when its journal was last copied".into(),
        RangeNote::WholeGraph => "it holds a whole CUDA graph, so its numbers are not those of one call".into(),
        RangeNote::CutShort => "it ended early, before the last call that span= asks for".into(),
        RangeNote::Extended => "it could not end on time, so it may hold later work".into(),
        RangeNote::ErrorInside => "NCCL or the profiler returned an error inside it".into(),
        RangeNote::SiblingsKernels => {
            "it also holds the NCCL kernels of another rank on its GPU, and its counts are of them all".into()
        }
        RangeNote::NoResult(why) => format!("it {}", no_result(*why)),
        RangeNote::OfAnEarlierRequest(serial) => {
            format!("it was measured for an earlier policy, from {}", date_of_policy(*serial))
        }
        RangeNote::OfAnEarlierProcess => "it comes from an earlier process of this rank".into(),
        RangeNote::OutsideTheStep => {
            "it belongs to another phase of the job, and is not part of the step that was found".into()
        }
        RangeNote::OnlySmallPasses(sizes) => format!(
            "its passes all measured calls of {}, so its time and derived metrics do not hold for its larger calls",
            cell(numbers::sizes(*sizes))
        ),
        RangeNote::MetricsLeftOut(names) => {
            format!(
                "its sizes vary, so these metrics, which need the same work in several passes, are left out: {}",
                names.join(", ")
            )
        }
        RangeNote::ReceivedMore { sent, received } => format!(
            "it received {} in a pass that sent {}, and only the bytes sent count as its payload",
            size::format(*received),
            size::format(*sent)
        ),
        RangeNote::PassesDisagree { shortest_ns, longest_ns } => format!(
            "its passes disagree: they took {} to {}. If a slow one waited for a peer, {SPINNING}",
            time(*shortest_ns),
            time(*longest_ns)
        ),
        RangeNote::PeerCameLate { wait_ns } => {
            format!("a peer arrived up to {} after its launch, and {SPINNING}", time(*wait_ns))
        }
        RangeNote::TooLongForItsSize { time_ns } => format!(
            "it took up to {}, too long for its size: it waited for a peer or a slow link, and {SPINNING}",
            time(*time_ns)
        ),
        RangeNote::SeveralLaunches => {
            "it holds several launches, so its time does not show whether one waited for a peer".into()
        }
        RangeNote::WaitingUnseen => {
            "it is not known whether it waited for a peer, so a short wait may be in its counts".into()
        }
        RangeNote::MixedKernels => "its passes did not all launch the same kernels".into(),
        RangeNote::MetricsPending(count) => {
            format!("{} left out, because passes are missing", counted(*count as u64, "metric is", "metrics are"))
        }
        RangeNote::OnePassJudged { passes } => {
            format!(
                "only one of its {passes} passes was checked for waiting; the others' counts may include busy-waiting \
                 for a peer"
            )
        }
        RangeNote::NotJudgedForWaiting => {
            "it was not checked for waiting, so its counts may include busy-waiting for a peer".into()
        }
        RangeNote::InstructionsMaySpin => {
            "its instruction count may include busy-waiting: ncu cannot detect a short wait for a peer, but `rangeshim \
             counters` can"
                .into()
        }
        RangeNote::FiguresWithheld(why) => figures_withheld(*why).into(),
    }
}

/// Which of a profiled range's figures are left out and `why`, as a clause in which "it" is the range.
fn figures_withheld(why: Distortion) -> &'static str {
    match why {
        Distortion::Spinning => "derived metrics that busy-waiting would inflate are left out",
        Distortion::OtherProcesses => {
            "derived metrics for its links are left out, since their counters include other processes' traffic too"
        }
        Distortion::TinyPayload => {
            "per-byte metrics are left out, since the payload is too small to show in the counters"
        }
        Distortion::ReceivedMore => "per-byte metrics are left out, except those for sending",
        Distortion::OtherCalls => {
            "more data came in over NVLink than this call can receive, as when peers run ahead, so derived metrics \
             that this would inflate are left out"
        }
        Distortion::OverPeak => {
            "a rate above the hardware's peak is left out, since some of those bytes moved outside the kernel's time"
        }
    }
}

/// The text for when a policy (the settings of what to measure) was set. Its `serial` number is the time at which it
/// was written, or 0 if it is from the environment variables that the job was started with.
fn date_of_policy(serial: u64) -> String {
    match jiff::Timestamp::from_nanosecond(serial.into()) {
        Ok(time) if serial != 0 => time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string(),
        _ => "the job's start".into(),
    }
}

/// Why a profiled range has no metrics, worded to follow a subject such as "the range".
pub fn no_result(why: NoResult) -> String {
    match why {
        NoResult::NoGpuWork(why) => format!("holds no GPU work: {}", no_gpu_work(why)),
        NoResult::NoWorkCounted => "holds no GPU work by ncu's counters, although a kernel was launched in it".into(),
        NoResult::MissingFromNcu => "has no result from ncu".into(),
        NoResult::InsideAGraph => {
            "holds a whole CUDA graph, whose kernels cannot be told apart under --replay kernel".into()
        }
    }
}

/// The words for `why` a profiled range holds no GPU work, with advice where there is any.
pub fn no_gpu_work(why: NoGpuWork) -> &'static str {
    match why {
        NoGpuWork::NothingLaunched => "no kernel was launched in it",
        NoGpuWork::OneRank => {
            "its communicator has one rank, for which NCCL launches no kernel; add nranks= to the selector"
        }
        NoGpuWork::OneSided => "one-sided calls run without a kernel",
        NoGpuWork::NoElements => "the call has no elements; add size=1.. to the selector",
        NoGpuWork::CopyEngines => "NCCL launched no kernel, as when it uses the copy engines",
    }
}

/// All caveats about a profiled range's numbers, as clauses: one for each of its `RangeNote`s, and one for each
/// `RangeFlag` that those do not already explain.
pub fn caveats(judged: &JudgedRange) -> Vec<String> {
    judged.range.notes.iter().map(note).chain(flag_meanings(judged).map(String::from)).collect()
}

/// A clause for each caveat flag of a profiled range, except the flags that one of the range's `notes` already explains
/// in more detail. A range without metrics gets none.
pub fn flag_meanings(JudgedRange { range, flags, .. }: &JudgedRange) -> impl Iterator<Item = &'static str> {
    let needs_words =
        |flag: &&_| !range.metrics.is_empty() && !range.notes.iter().any(|note| note.flag() == Some(**flag));
    flags.iter().filter(needs_words).filter_map(|flag| flags::range_flag_meaning(*flag))
}

/// The line on how many bytes a profiled range sent and received over NVLink.
pub fn nvlink(bytes: &NvlinkBytes) -> String {
    let [user_data, overhead] = [bytes.sent_user_data, bytes.sent_overhead].map(size::format);
    let mut text = format!("sent {user_data} of user data and {overhead} of packet headers and responses");
    if let Some(ring) = bytes.sent_by_a_ring
        && bytes.is_plain_ring
    {
        text += &format!("; its ring sends {} over all routes together", size::format(ring));
    }
    if let Some(received) = bytes.received_user_data {
        text += &format!("; received {} of user data, which may be incomplete", size::format(received));
    }
    text
}

/// A table of the values derived from a profiled range's counters, with a row for each thing measured:
///
/// ```text
/// DRAM   1.50 B/B   629 GB/s   62.9% of peak   from dram__bytes_read.sum, dram__bytes_write.sum, ...
/// ```
pub fn figure_rows(judged: &JudgedRange) -> Vec<[String; 5]> {
    // Warp stall reasons, the only values in `PercentOfWarps`, are left out of the table if their share of warps is
    // tiny. So is any figure that is withheld.
    let is_shown = |figure: &&Figure| {
        figure.value.is_some_and(|value| figure.unit != Unit::PercentOfWarps || value >= LEAST_STALL_SHOWN)
    };
    let shown = Vec::from_iter(judged.figures.iter().filter(is_shown));
    let row = |of_one_subject: &[&Figure]| {
        let value = |at: usize| cell(of_one_subject.get(at).and_then(|figure| figures::with_unit(figure)));
        // A row has several values for one subject, such as DRAM's bytes, GB/s and share of its peak. It lists each raw
        // metric behind them once.
        let mut listed = HashSet::new();
        let all_sources = of_one_subject.iter().flat_map(|figure| figures::sources(figure));
        let sources = Vec::from_iter(all_sources.filter(|source| listed.insert(*source))).join(", ");
        [figures::label(&of_one_subject[0].subject), value(0), value(1), value(2), format!("from {sources}")]
    };
    shown.chunk_by(|one, next| one.subject == next.subject).map(row).collect()
}

/// A table row for each raw metric of a profiled range: its name, value and unit.
///
/// Metrics are collected in several passes, each on another occurrence of the call. If the call's size varies, the unit
/// is followed by the call's size in that metric's pass. A `.sum` that is not a time is then also divided by that size,
/// so that passes can be compared: `byte, in a pass of 4MiB: 1.50 per byte`.
pub fn metric_rows(judged: &JudgedRange) -> Vec<Vec<String>> {
    let row = |Metric { name, value, unit }: &Metric| {
        let mut unit_and_pass = unit.clone();
        if let Some(payload) = judged.range.payload_of_the_pass_of(name) {
            unit_and_pass += &format!(", in a pass of {}", size::format(payload));
            let is_a_count = name.ends_with(".sum") && unit != "ns";
            if is_a_count && let Some(per_byte) = judged.per_payload_byte(name) {
                unit_and_pass += &format!(": {} per byte", significant(per_byte));
            }
        }
        vec![name.clone(), numbers::readable(value), unit_and_pass]
    };
    judged.range.metrics.iter().map(row).collect()
}

/// The label that the profiled ranges of `summary` have in common. Its `members` are indices into `all_ranges`.
pub fn label_of_summary(summary: &Summary, all_ranges: &[JudgedRange]) -> String {
    let first = &all_ranges[summary.members[0]].range;
    format!("{} rank={}", subject(first), first.rank.number)
}
