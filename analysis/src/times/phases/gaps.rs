//! Tells what a server did in the gaps between its passes: it prepared the next, captured a graph, stalled, or had no
//! requests.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::Range;

use rangeshim_protocol::hosts::HostSample;
use rangeshim_timeline::median;

use super::captures;
use super::passes::{Launch, Pass};
use crate::thresholds::*;
use crate::times::cover::Cover;
use crate::times::host_lines::LineFinder;
use crate::times::host_samples::samples_within;
use crate::times::timed::Timed;

/// The time from the end of one pass to the first launch of the next.
pub struct Gap {
    pub during: Range<i64>,
    /// How long the host usually takes to prepare a pass like the one after this gap, up to that pass's first launch.
    pub preparing_ns: i64,
    /// When the last capture of a graph in this gap ended, if there was one.
    pub captured_until: Option<i64>,
    /// Whether the gap holds launches that are part of no pass.
    pub has_other_launches: bool,
    pub state: GapState,
}

#[derive(Clone, Copy, PartialEq)]
pub enum GapState {
    Working,
    /// The rank did nothing for long, although it had requests.
    Stalled,
    WithoutRequests,
}

/// The gap before each of `passes`, which are among the `launches` of `timed`.
pub fn before(passes: &[Pass], launches: &[Launch], timed: &Timed) -> Vec<Gap> {
    let end_of = |pass: &Pass| launches[pass.launches.end - 1].sample.end();
    let start_of = |pass: &Pass| launches[pass.launches.start].sample.start;
    let lengths = || passes.windows(2).map(|it| (&it[1], start_of(&it[1]).saturating_sub(end_of(&it[0])).max(0)));
    let usual_ns = median(lengths().map(|(_, length)| length)).unwrap_or(0);
    let shortest_idle_ns = SHORTEST_IDLE_NS.max(usual_ns.saturating_mul(IDLE_GAP_RATIO));
    // An eager pass runs part of its first layer before it makes a call.
    let before_eager = lengths().filter(|(pass, length)| pass.graph.is_none() && *length < shortest_idle_ns);
    let usual_eager_ns = median(before_eager.map(|(_, length)| length)).unwrap_or(usual_ns);
    let captures = captures::moments(timed);
    let rests = Cover::of(timed.rests.iter().cloned());
    let mut lines = LineFinder::new(&timed.host);

    let gap_before = |(number, pass): (usize, &Pass)| {
        let previous = number.checked_sub(1).map(|at| &passes[at]);
        let preparing_ns = if pass.graph.is_some() { usual_ns } else { usual_eager_ns };
        let end = start_of(pass);
        let start = previous.map_or(launches[0].sample.start.min(end.saturating_sub(preparing_ns)), end_of);
        // A sample tells of a capture only afterwards, when the next pass may have begun.
        let told_by = end_of(pass).min(end.saturating_add(LATEST_SAMPLE_NS));
        let last_capture = captures[..captures.partition_point(|time| *time <= told_by)].last();
        let captured_until = last_capture.map(|time| end.min(*time)).filter(|time| previous.is_some() && *time > start);
        let silence = captured_until.unwrap_or(start)..end;
        let is_idle = end.saturating_sub(silence.start) >= shortest_idle_ns
            && rests.within(&silence) == 0
            && is_doing_nothing(samples_within(&timed.host.samples, &silence), &mut lines);
        Gap {
            during: start..end,
            preparing_ns,
            captured_until,
            has_other_launches: previous.map_or(0, |it| it.launches.end) != pass.launches.start,
            state: if is_idle { GapState::WithoutRequests } else { GapState::Working },
        }
    };
    let mut gaps = Vec::from_iter(passes.iter().enumerate().map(gap_before));
    // A batch that no request has joined keeps its size, or shrinks.
    let goes_on_decoding =
        |at: usize| at > 0 && passes[at].compare_graph_with(&passes[at - 1], launches).is_some_and(Ordering::is_le);
    find_stalls(&mut gaps, goes_on_decoding, &timed.host.samples, &mut lines);
    gaps
}

/// Whether most of these `samples` show neither a busy GPU, nor launches, nor a DataLoader.
fn is_doing_nothing(samples: &[HostSample], lines: &mut LineFinder) -> bool {
    let is_at_work = |sample: &&HostSample| {
        let loads_data = lines.line_of(sample.stack).is_some_and(|at| lines.lines[at as usize].data_loader.is_some());
        sample.state.is_launching || sample.state.is_gpu_idle == Some(false) || loads_data
    };
    2 * samples.iter().filter(is_at_work).count() <= samples.len()
}

/// A new request begins with its prompt. So a silence after which the server `goes_on_decoding` is a stall. But a short
/// prompt can be padded to the size of a decoding step, and a stall can happen to come before a prompt. So the lines at
/// which the host spends a silence decide. A line at which most silent time ends in a prompt is one of waiting for
/// requests, and so is one at which the host waits for another thread or rank.
fn find_stalls(
    gaps: &mut [Gap],
    goes_on_decoding: impl Fn(usize) -> bool,
    samples: &[HostSample],
    lines: &mut LineFinder,
) {
    let silences = Vec::from_iter((0..gaps.len()).filter(|at| gaps[*at].state == GapState::WithoutRequests));
    // For each line, its samples in the silences before prompts, and in those amid decoding.
    let mut counts = BTreeMap::<u32, [usize; 2]>::new();
    for &at in &silences {
        let own = samples_within(samples, &gaps[at].during).iter().filter_map(|sample| lines.line_of(sample.stack));
        own.for_each(|line| counts.entry(line).or_default()[usize::from(goes_on_decoding(at))] += 1);
    }
    let before_all_prompts: usize = counts.values().map(|[before_prompts, _]| before_prompts).sum();
    for at in silences {
        let own = samples_within(samples, &gaps[at].during);
        // Before a prompt a line is presumed to wait for requests, and amid decoding it must be well known for that.
        let fewest = if goes_on_decoding(at) { LEAST_IDLE_LINE_SHARE * before_all_prompts as f64 } else { 0.0 };
        let is_waiting = |sample: &&HostSample| match lines.line_of(sample.stack).map(|line| counts[&line]) {
            _ if lines.wait_of(sample.stack).is_some() => true,
            Some([before_prompts, amid_decoding]) => before_prompts >= amid_decoding && before_prompts as f64 >= fewest,
            None => !goes_on_decoding(at),
        };
        let is_unsampled_before_a_prompt = own.is_empty() && !goes_on_decoding(at);
        if 2 * own.iter().filter(is_waiting).count() <= own.len() && !is_unsampled_before_a_prompt {
            gaps[at].state = GapState::Stalled;
        }
    }
}
