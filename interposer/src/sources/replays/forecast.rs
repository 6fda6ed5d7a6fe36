//! Decides whether a graph's replay is made in pieces. That must be known before its first call is counted, because a
//! whole graph is one batch. So this looks ahead at which of the graph's calls and kernels a range will start.

use std::collections::HashMap;

use rangeshim_protocol::{Call, Exchange, KernelName};

use super::targets::Targets;
use crate::cuda::driver::{Driver, Stream};
use crate::pieces::obstacle::Obstacle;
use crate::pieces::units::Unit;
use crate::sources::executables;
use crate::state::comm::{self, Comm};
use crate::state::cursor::Cursor;
use crate::state::event::CallOrigin;
use crate::state::graphs::{self, Followed, GraphNode};
use crate::state::plan::Plan;
use crate::state::process::Process;
use crate::state::rank::Rank;

pub enum Manner {
    /// No range starts or ends in this replay.
    Whole,
    /// The graph cannot be cut, so a range that starts or ends in this replay holds all of it.
    Prevented(Obstacle),
    /// The graph is cut wherever a range of this rank starts or ends, between these units.
    InPieces(&'static Rank, Vec<Unit>),
}

/// Decides how to replay the graph with these `nodes` on `stream`. `followed` is what we hold for that graph.
pub fn choose(followed: Option<&mut Followed>, nodes: &[GraphNode], stream: Stream) -> Manner {
    let Some((process, driver)) = Process::existing().zip(Driver::get()) else { return Manner::Whole };
    if let Some(obstacle) = executables::obstacle_for_all(process) {
        return Manner::Prevented(obstacle);
    }
    let Some((followed, rank)) = followed.zip(process.rank(0)) else { return Manner::Prevented(Obstacle::NotCopied) };
    try_pieces(driver, followed, rank, nodes, stream).unwrap_or_else(Manner::Prevented)
}

fn try_pieces(
    driver: &Driver,
    followed: &mut Followed,
    rank: &'static Rank,
    nodes: &[GraphNode],
    stream: Stream,
) -> Result<Manner, Obstacle> {
    let copy = followed.copy.as_mut().map_err(|obstacle| *obstacle)?;
    let plan = rank.plan();
    let makes_ranges = rank.is_chosen() && plan.range_backend.is_some();
    let soonest = plan.cursors.iter().filter_map(Cursor::matches_before_due).min();
    let Some(soonest) = soonest.filter(|_| makes_ranges) else {
        if !copy.pieces().is_empty() {
            executables::as_our_own(driver, || copy.drop_pieces());
        }
        return Ok(Manner::Whole);
    };
    // Each node is at most one match of a selector. So is an all-to-all, but that has several nodes.
    if soonest >= 2 * nodes.len() as u64 {
        return Ok(Manner::Whole);
    }
    let units = graphs::units_of(nodes);
    let matches = matches_of(plan, nodes, &units);
    let is_due = |(cursor, matches): &(&Cursor, &Vec<usize>)| {
        cursor.matches_before_due().is_some_and(|before| before < matches.len() as u64)
    };
    let due = Vec::from_iter(plan.cursors.iter().zip(&matches).filter(is_due));
    if due.is_empty() {
        return Ok(Manner::Whole);
    }
    if due.iter().any(|(cursor, _)| cursor.selector.whole_graph) {
        return Err(Obstacle::AskedByAnother);
    }
    if driver.context_of(stream) != Some(followed.context) {
        return Err(Obstacle::OtherContext);
    }
    let is_in_nccl = |address| comm::alive().any(|(comm, _)| comm.copy.contains(&address));
    executables::as_our_own(driver, || copy.make_study(nodes.iter().filter_map(GraphNode::kernel), &is_in_nccl));
    let nothing = copy.study()?.shape.no_nodes();
    let targets = Targets { copy, nodes, units: &units };
    let starts = due.into_iter().flat_map(|(cursor, matches)| starts_of(rank, plan, cursor, matches));
    let mut outcomes = starts.map(|at| targets.around(at, &nothing).map(drop));
    if plan.policy.mode.reads_each() {
        // `--each` gives rows to the calls that can be cut out, and passes over the others.
        let first = outcomes.next().unwrap_or(Ok(()));
        first.or_else(|obstacle| outcomes.find(Result::is_ok).unwrap_or(Err(obstacle)))?;
    } else {
        outcomes.collect::<Result<(), _>>()?;
    }
    Ok(Manner::InPieces(rank, units))
}

/// Returns the units in which a range of the selector of `cursor` may start in this replay. `matches` has the unit of
/// each of the selector's matches.
fn starts_of(rank: &Rank, plan: &Plan, cursor: &Cursor, matches: &[usize]) -> Vec<usize> {
    // The passes of counter collection may take any match, in this replay or a later one. They must all hold the same
    // work, so the graph is cut for all of them or for none.
    if plan.needs.passes && cursor.selector.every < matches.len() as u64 {
        return matches.into();
    }
    let is_in_range = rank.range.active().is_some_and(|range| range.awaits_a_match_of(cursor));
    cursor.coming_starts(is_in_range).map_while(|ahead| matches.get(usize::try_from(ahead).ok()?).copied()).collect()
}

/// Returns, for each selector, the index in `units` of each of its matches in one replay. Nothing is counted.
fn matches_of(plan: &'static Plan, nodes: &[GraphNode], units: &[Unit]) -> Vec<Vec<usize>> {
    let mut found = vec![Vec::new(); plan.cursors.len()];
    // A graph has thousands of kernels under a few names, and trying a glob is slow.
    let mut by_name = HashMap::new();
    let mut matches_of_kernel = |name: &KernelName| {
        let try_all = || plan.selectors_where(|selector| selector.matches_kernel(name));
        *by_name.entry(std::ptr::from_ref(name)).or_insert_with(try_all)
    };
    for (at, unit) in units.iter().enumerate() {
        let as_call = |at: &usize| match nodes[*at] {
            GraphNode::Call(comm, call, origin) => Some((comm, call, origin)),
            GraphNode::Kernel(_) => None,
        };
        let mut calls = Vec::from_iter(unit.calls.iter().filter_map(as_call));
        if unit.is_group && plan.follows_exchanges {
            calls.extend(exchanges_among(&calls));
        }
        let of_calls = calls.iter().map(|(comm, call, origin)| plan.matches(comm, call, origin).0);
        let names = unit.kernels.iter().filter_map(|at| nodes[*at].kernel()).map(|kernel| kernel.name);
        let of_kernels = names.map(&mut matches_of_kernel);
        for cursor in of_calls.chain(of_kernels).flat_map(|matches| matches.cursors()) {
            found[cursor.index].push(at);
        }
    }
    found
}

type CapturedCall = (&'static Comm, Call, CallOrigin);

/// Returns the all-to-alls that the sends and receives among the `calls` of one group make.
fn exchanges_among(calls: &[CapturedCall]) -> Vec<CapturedCall> {
    let mut transfers = Vec::from_iter(calls.iter().filter(|(_, call, _)| call.op.is_point_to_point()));
    transfers.sort_by_key(|(comm, ..)| comm.index);
    let exchange = |on_one_comm: &[&CapturedCall]| {
        let (comm, _, origin) = *on_one_comm[0];
        let unnumbered = Vec::from_iter(on_one_comm.iter().map(|(_, call, _)| (*call, 0)));
        Some((comm, Exchange::of(&unnumbered, comm.known_shape().map(|shape| shape.rank))?.call, origin))
    };
    transfers.chunk_by(|one, next| one.0.index == next.0.index).filter_map(exchange).collect()
}
