//! Makes a range of a reading, and says what its passes cast doubt on.

use std::collections::HashSet;

use rangeshim_protocol::journal::Liveness;
use rangeshim_protocol::reading::{self, Pass, Reading};
use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::{Op, size};
use rangeshim_timeline::median;
use serde_json::Value;

use super::figures::counts::Sample;
use super::flags::RangeFlag;
use super::judge;
use super::model::{Counters, LatePeer, Range};
use crate::analysis::facts::SizeRange;
use crate::base::output::time;
use crate::nvidia::ncu_csv::Metric;

/// Launches, and the marks of ranks that arrive together, are up to this far apart.
const JITTER_NS: u64 = 50_000;

/// How the notes end that tell of waiting.
pub const SPINNING: &str = "its counts include the spinning";

pub fn range_of(reading: &Reading) -> Range {
    let (Reading { passes, series, .. }, mut known) = (reading, HashSet::new());
    let mut range = Range::of_rank(reading.rank, Liveness::Exited, &reading.range);
    let is_one_call = range.calls == 1 || range.call.is_some_and(|call| call.op == Op::AllToAllV);
    if let Some(call) = range.call.filter(|_| series.varies && is_one_call && !passes.is_empty()) {
        range.sizes = SizeRange::of(passes.iter().filter_map(|pass| pass.bytes));
        range.notes.extend(widen_to_series(&mut range.sizes, series.sizes));
        range.label = range.label.replacen(&call.to_string(), &call.with_size_as(range.sizes.text()), 1);
    }
    if reading.is_outside_step() {
        range.notes.push("it is of another phase of the job than the step that was found".into());
    }
    if passes.iter().any(|pass| pass.choice.is_some()) {
        range.facts.set_choices(passes.iter().filter_map(|pass| Some((pass.bytes, pass.choice.as_ref()?))));
    }
    let (flags, notes): (_, Vec<_>) =
        doubts(reading, &range).into_iter().filter_map(|(flag, note)| Some((flag, note?))).unzip();
    range.notes.extend(notes);
    if !series.left_out.is_empty() {
        let names = series.left_out.join(", ");
        range.notes.push(format!("its sizes vary, so it leaves out what needs equal work in several passes: {names}"));
    }
    let sent_and_received = passes.iter().filter_map(|pass| pass.bytes.zip(pass.received));
    if let Some((sent, received)) =
        sent_and_received.filter(|(sent, received)| received / 2 > *sent).max_by_key(|it| it.1)
    {
        let [sent, received] = [sent, received].map(size::format);
        range
            .notes
            .push(format!("it received {received} in a pass that sent {sent}, and its payload is only what it sends"));
    }
    let values: Vec<_> = reading.metrics.iter().filter(|found| known.insert(&found.name)).collect();
    let metric =
        |it: &&reading::Value| Metric { name: it.name.clone(), value: number(it.value), unit: it.unit.clone() };
    (range.metrics, range.passes) = (values.iter().map(metric).collect(), Some(passes.len() as u32));
    range.samples = samples(reading);
    let each = |field: fn(&Pass) -> Option<u64>| passes.iter().map(field).collect();
    range.counters = Some(Counters {
        request: reading.selection_serial.to_string(),
        selector: reading.selector.clone(),
        passes_needed: reading.passes_needed,
        occurrences: passes.iter().map(|pass| pass.occurrence).collect(),
        pass_times_ns: each(|pass| pass.time_ns),
        pass_bytes: each(|pass| pass.bytes),
        pass_waits_ns: each(|pass| pass.wait_ns),
        pass_pauses_ns: each(|pass| pass.pause_ns),
        retakes: series.retakes,
        late_peer: late_peer(passes),
        each: series.is_one_of_each,
        per_step: series.per_step,
        varies: series.varies,
        payloads: values.iter().filter_map(|it| Some((it.name.clone(), passes.get(it.pass?)?.bytes?))).collect(),
        missing: reading.pending.clone(),
        left_out: series.left_out.clone(),
        flags,
        cupti: reading.cupti.as_ref().map(|path| path.display().to_string()),
        blocks: median(passes.iter().filter_map(|pass| pass.blocks)),
        received: passes.iter().filter_map(|pass| pass.received).max(),
    });
    range
}

/// Widens the sizes of some passes to those of their series. It returns a note if they all missed its larger calls, as
/// those of one micro-batch can.
fn widen_to_series(sizes: &mut SizeRange, series: Option<(u64, u64)>) -> Option<String> {
    let ((least, greatest), own) = (series?, *sizes);
    sizes.widen(SizeRange::of([least, greatest].into_iter()));
    let text = own.text().filter(|_| own.size_max < Some(greatest / 2))?;
    Some(format!("its passes were all of {text}, so its time and figures are not those of its larger calls"))
}

fn samples(reading: &Reading) -> Vec<Sample> {
    let values = |pass: Option<usize>| {
        let own = reading.metrics.iter().filter(|metric| metric.pass == pass);
        own.filter_map(|metric| Some((metric.name.clone(), metric.value?))).collect()
    };
    let sample =
        |(at, pass): (usize, &Pass)| Sample { values: values(Some(at)), payload: pass.bytes, time_ns: pass.time_ns };
    match reading.series.varies {
        true => reading.passes.iter().enumerate().map(sample).collect(),
        false => {
            let time_ns = median(reading.passes.iter().filter_map(|pass| pass.time_ns));
            vec![Sample { values: values(None), payload: Some(reading.bytes), time_ns }]
        }
    }
}

/// The peer that was late in most of the passes, and by how much in the median of those.
fn late_peer(passes: &[Pass]) -> Option<LatePeer> {
    let late = passes.iter().filter_map(|pass| pass.late_peer).filter(|(_, late_ns)| *late_ns >= JITTER_NS);
    let (rank, _) = median(late.clone())?;
    let own = late.filter(|(its, _)| *its == rank).map(|(_, late_ns)| late_ns);
    (2 * own.clone().count() > passes.len()).then_some(LatePeer { rank, late_ns: median(own)? })
}

/// Each flag, with its note if it holds.
fn doubts(reading: &Reading, range: &Range) -> [(RangeFlag, Option<String>); 5] {
    let passes = &reading.passes;
    let times = passes.iter().filter_map(|pass| pass.time_ns);
    let (shortest, longest) = (times.clone().min().unwrap_or(0), times.max().unwrap_or(0));
    let disagree = !reading.series.varies && longest > 2 * shortest && longest - shortest > JITTER_NS;
    let (first, last) = (time(shortest), time(longest));

    // Between several launches, the GPU may also compute, or wait for its own host.
    let is_one_launch = range.calls != 0 && range.ranks_with_one_launch().is_some();
    let unseen = || passes.iter().filter(|pass| pass.wait_ns.is_none());
    let is_slow = |pass: &&Pass| {
        pass.time_ns.unwrap_or(0) as f64 > judge::longest_ns(range.call, pass.bytes.unwrap_or(reading.bytes))
    };
    let known = passes.iter().filter(|pass| pass.has_waited()).filter_map(|pass| pass.wait_ns).max();
    let guessed = unseen().filter(|_| is_one_launch).filter(is_slow).filter_map(|pass| pass.time_ns).max();
    let waited = match (known.map(time), guessed.map(time)) {
        (Some(wait), _) => Some(format!("a peer came up to {wait} after its launch, and {SPINNING}")),
        (None, Some(took)) => Some(format!(
            "it took up to {took}, too long for its size: it waited for a peer or a slow link, and {SPINNING}"
        )),
        (None, None) => None,
    };
    let unknown = match () {
        () if range.calls == 0 => None,
        () if !is_one_launch => {
            Some("it holds several launches, so its time cannot tell whether one waited for a peer")
        }
        () if reading.format >= 2 && waited.is_none() && unseen().next().is_some() => {
            Some("it is not known whether it waited for a peer, so a short wait may be in its counts")
        }
        () => None,
    };
    let missing = counted(reading.pending.len() as u64, "metric is", "metrics are");
    [
        (
            RangeFlag::PassesDisagree,
            disagree.then(|| {
                format!("its passes disagree: they took {first} to {last}. If a slow one waited for a peer, {SPINNING}")
            }),
        ),
        (RangeFlag::Waited, waited),
        (RangeFlag::WaitingUnknown, unknown.map(String::from)),
        (
            RangeFlag::MixedKernels,
            reading.mixed_kernels.then(|| "its passes did not all launch the same kernels".into()),
        ),
        (
            RangeFlag::Incomplete,
            (!reading.pending.is_empty()).then(|| format!("{missing} left out, because passes are missing")),
        ),
    ]
}

/// Whole numbers stay whole, as in ncu's results.
pub fn number(value: Option<f64>) -> Value {
    match value {
        Some(value) if value.fract() == 0.0 && value.abs() < 1e15 => (value as i64).into(),
        other => other.into(),
    }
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
