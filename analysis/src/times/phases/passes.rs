//! Cuts the launches of a job that replays CUDA graphs into *passes* through its model.
//!
//! A server's launches follow no pattern, since its requests decide them. But each pass makes about the same calls,
//! however they are launched. With `a` for an all-reduce, `g` for the gathering of the logits, and brackets for a
//! graph:
//!
//! ```text
//! a a a a a a g   [a a a a a a] g   [a a a a a a] g   [a a] [a a] [a a] g   [a a a a a a] g
//! eager           a whole graph     a whole graph     pieces of graph       a whole graph
//! ```
//!
//! A whole graph is known by being replayed again at once, which a piece never is. It gives the number of calls in a
//! pass, by which the launches between whole graphs are cut. If there are only pieces, the eager call that ends each
//! pass does.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;
use std::ops::Range;

use rangeshim_protocol::Op;
use rangeshim_protocol::times::{LaunchKind, Sample};
use rangeshim_timeline::median;
use rangeshim_timeline::steps::tokens;

use crate::thresholds::{FEWEST_REGULAR_GAPS, GAP_SLACK_PART, LEAST_REPEATED_SHARE, STEADY_SHARE, WHOLE_GRAPH_PART};
use crate::times::timed::Timed;

#[derive(Clone, Copy)]
pub struct Launch<'a> {
    pub sample: &'a Sample,
    pub kind: &'a LaunchKind,
    /// Stands for the op, the communicator, and a graph's number of kernels.
    call: u32,
}

pub struct Pass {
    /// The indices of its launches.
    pub launches: Range<usize>,
    /// The index of the launch of the graph by which it is known: its whole graph, or the first piece in a job that has
    /// only pieces.
    pub graph: Option<usize>,
    /// The sizes of its calls added up, if all are known.
    pub size: Option<u64>,
}

impl Pass {
    fn new(own: Range<usize>, graph: Option<usize>, launches: &[Launch]) -> Pass {
        Pass { size: size_of(&launches[own.clone()]), launches: own, graph }
    }

    /// How the size of this pass's graph compares with that of the `previous` pass, if both replay one. The eager calls
    /// after a graph are left out, since the logits have no padding.
    pub fn compare_graph_with(&self, previous: &Pass, launches: &[Launch]) -> Option<Ordering> {
        Some(launches[self.graph?].sample.size.cmp(&launches[previous.graph?].sample.size))
    }
}

/// The launches of `timed` that end at the time `from` or later, in order. Those that hand work out are left out, since
/// a rank may wait in one for its next request.
pub fn launches(timed: &Timed, from: i64) -> Vec<Launch<'_>> {
    let calls = tokens(timed.kinds.iter().map(|kind| (kind.call.op, kind.comm_id, kind.graph_kernels)));
    let launch = |sample| Launch { sample, kind: timed.kind_of(sample), call: calls[sample.kind as usize] };
    let all = timed.launches_by_events().into_iter().map(launch);
    all.filter(|it| it.sample.end() >= from && !hands_work_out(it.kind)).collect()
}

fn hands_work_out(kind: &LaunchKind) -> bool {
    !kind.graph && matches!(kind.call.op, Op::Broadcast | Op::Scatter | Op::Recv)
}

pub fn calls_in(launches: &[Launch]) -> usize {
    launches.iter().map(|launch| launch.kind.calls as usize).sum()
}

pub fn size_of(launches: &[Launch]) -> Option<u64> {
    launches.iter().try_fold(0u64, |sum, launch| sum.checked_add(launch.sample.size?))
}

/// The passes among `launches`, in order. Launches that make up no pass are in none.
pub fn cut(launches: &[Launch]) -> Vec<Pass> {
    let wholes = whole_graphs(launches);
    let Some(&first) = wholes.first() else { return in_pieces(launches) };
    let graph_calls = median(wholes.iter().map(|at| launches[*at].kind.calls as usize)).unwrap_or(0);
    let tail = usual_tail(launches, &wholes, graph_calls);
    let last_of_prompts = wholes.windows(2).filter(|pair| pair[1] - pair[0] > 1 + tail.len()).map(|pair| pair[1] - 1);
    let last_call = median(last_of_prompts.chain(tail.clone().last()).map(|at| launches[at].call));
    let usual = UsualPass {
        calls: graph_calls + calls_in(&launches[tail.clone()]),
        last_call,
        thread: launches[first].kind.thread,
    };

    let mut passes = usual.cut(launches, 0..first);
    for (number, &at) in wholes.iter().enumerate() {
        let next = wholes.get(number + 1).copied().unwrap_or(launches.len());
        let end = next.min(at + 1 + tail.len());
        passes.push(Pass::new(at..end, Some(at), launches));
        passes.extend(usual.cut(launches, end..next));
    }
    passes
}

/// The indices of the replays of graphs that each hold most of a pass. There are none if the largest graphs are pieces.
fn whole_graphs(launches: &[Launch]) -> Vec<usize> {
    let replays = || (0..launches.len()).filter(|at| launches[*at].sample.graph().is_some());
    let most_calls = replays().map(|at| launches[at].kind.calls).max().unwrap_or(0);
    // A large batch may take two kernels for each all-reduce, so a whole graph can have far fewer calls than the
    // largest.
    let at_once = replays()
        .zip(replays().skip(1))
        .filter(|(one, next)| launches[*one].sample.graph() == launches[*next].sample.graph());
    let repeated_calls =
        at_once.map(|(at, _)| launches[at].kind.calls).filter(|calls| *calls > most_calls / WHOLE_GRAPH_PART);
    let whole_calls = repeated_calls.min().unwrap_or(most_calls);
    let largest = Vec::from_iter(replays().filter(|at| launches[*at].kind.calls > whole_calls / 2));
    // A server that prepares one batch while another runs has two graphs for each size, and uses them in turn.
    let is_repeated = |three: &&[usize]| {
        three[..2].iter().any(|at| launches[*at].sample.graph() == launches[three[2]].sample.graph())
    };
    let repeats = largest.windows(3).filter(is_repeated).count();
    if repeats as f64 >= LEAST_REPEATED_SHARE * largest.len() as f64 { largest } else { Vec::new() }
}

/// An example of the few launches that usually come between two of the whole graphs at the indices `wholes`, such as
/// the gathering of the logits, or the graphs of a draft model.
fn usual_tail(launches: &[Launch], wholes: &[usize], graph_calls: usize) -> Range<usize> {
    let mut by_length = BTreeMap::new();
    for between in wholes.windows(2).map(|pair| pair[0] + 1..pair[1]) {
        if calls_in(&launches[between.clone()]) < graph_calls.max(2) {
            by_length.entry(between.len()).or_insert((0, between)).0 += 1;
        }
    }
    let usual = by_length.into_values().max_by_key(|(count, between)| (*count, Reverse(between.len())));
    usual.map_or(0..0, |(_, between)| between)
}

/// What a pass is like, by the whole graphs of its job.
struct UsualPass {
    calls: usize,
    /// The [`Launch::call`] with which it ends, unless that is inside the graph and no prompt has shown it.
    last_call: Option<u32>,
    /// The thread that launches it. A backward pass has another.
    thread: u32,
}

impl UsualPass {
    /// Finds such passes among the launches at the indices `among`, which hold no whole graph. They are cut after the
    /// call that ends a pass, or else by counting calls, or not at all: whichever puts most launches into passes.
    fn cut(&self, launches: &[Launch], among: Range<usize>) -> Vec<Pass> {
        let Some(last) = launches[among.clone()].last() else { return Vec::new() };
        let after_call = |call: u32| cut_after(among.clone(), |at| launches[at].call == call);
        let mut calls = 0;
        let mut by_count = cut_after(among.clone(), |at| {
            calls += launches[at].kind.calls as usize;
            calls.is_multiple_of(self.calls)
        });
        // Any launches can be counted off, so that shows passes only if none is left over.
        if !calls.is_multiple_of(self.calls) {
            by_count.clear();
        }
        let is_a_pass = |pass: &Range<usize>| {
            let own = &launches[pass.clone()];
            (self.calls / 2 + 1..2 * self.calls).contains(&calls_in(own))
                && own.iter().all(|it| it.kind.thread == self.thread)
        };
        let mut cuts = [
            after_call(self.last_call.unwrap_or(last.call)),
            after_call(last.call),
            by_count,
            Vec::from_iter([among.clone()]),
        ];
        cuts.iter_mut().for_each(|passes| passes.retain(is_a_pass));
        let best = cuts.into_iter().min_by_key(|passes| Reverse(passes.iter().map(Range::len).sum::<usize>()));
        best.into_iter().flatten().map(|own| Pass::new(own, None, launches)).collect()
    }
}

/// The passes of a job whose graphs are all pieces. Each ends with the rarest eager call that comes at regular gaps.
fn in_pieces(launches: &[Launch]) -> Vec<Pass> {
    let Some(piece) = launches.iter().find(|launch| launch.sample.graph().is_some()) else { return Vec::new() };
    let mut counts = BTreeMap::<u32, usize>::new();
    launches.iter().filter(|it| !it.kind.graph).for_each(|launch| *counts.entry(launch.call).or_default() += 1);
    let mut rarest_first = Vec::from_iter(counts.into_iter().filter(|(_, count)| *count > FEWEST_REGULAR_GAPS));
    rarest_first.sort_by_key(|(_, count)| *count);
    let regular_passes = |(call, _): (u32, usize)| {
        let mut passes = cut_after(0..launches.len(), |at| launches[at].call == call);
        let usual_calls = median(passes.iter().map(|pass| calls_in(&launches[pass.clone()])))?;
        passes.retain(|pass| {
            let own = &launches[pass.clone()];
            calls_in(own).abs_diff(usual_calls) <= usual_calls / GAP_SLACK_PART
                && own.iter().all(|launch| launch.kind.thread == piece.kind.thread)
        });
        let covered: usize = passes.iter().map(Range::len).sum();
        (covered as f64 >= STEADY_SHARE * launches.len() as f64).then_some(passes)
    };
    let pass = |own: Range<usize>| Pass::new(own.clone(), own.clone().find(|at| launches[*at].kind.graph), launches);
    rarest_first.into_iter().find_map(regular_passes).into_iter().flatten().map(pass).collect()
}

/// Cuts the indices `among` after each one that `is_last`. Those after the last such index are left out.
fn cut_after(among: Range<usize>, mut is_last: impl FnMut(usize) -> bool) -> Vec<Range<usize>> {
    let mut start = among.start;
    among.filter(|at| is_last(*at)).map(|at| std::mem::replace(&mut start, at + 1)..at + 1).collect()
}
