//! The selector that picks one launch of a step's series, in another run of the job.

use std::collections::HashMap;

use rangeshim_protocol::journal::Recent;
use rangeshim_protocol::{Call, Op, Selector};
use rangeshim_timeline::series::SizeClass;

use super::timings::Timing;
use crate::analysis::facts::SizeRange;

/// A selector passes over so many steps, in which NCCL and the framework set themselves up.
const WARM_UP_STEPS: u64 = 2;
/// Of so many ranks the calls are read, which bounds the memory.
const MOST_RANKS: usize = 16;

pub struct Selectors<'a> {
    timings: &'a [Timing],
    read_calls: &'a dyn Fn(u32) -> Option<Vec<Recent>>,
    calls: HashMap<u32, Vec<Recent>>,
}

impl<'a> Selectors<'a> {
    /// `read_calls` gives those that a rank's journal has kept.
    pub fn new(timings: &'a [Timing], read_calls: &'a dyn Fn(u32) -> Option<Vec<Recent>>) -> Selectors<'a> {
        Selectors { timings, read_calls, calls: HashMap::new() }
    }

    /// For the first rank of `timing`, which has so many launches in a step.
    pub fn of(&mut self, timing: &Timing, per_step: u64) -> Selector {
        let (kind, warm_up) = (&timing.id.0, WARM_UP_STEPS * per_step);
        // A group's size is that of all its calls, so it is selected by its first. If they are all alike, each is a match.
        let is_one_call = kind.calls == 1 || kind.call.op == Op::AllToAllV;
        let SizeRange { size, size_min, size_max } = if is_one_call { timing.sizes } else { timing.first_sizes };
        let are_alike = size.is_none_or(|first| first.checked_mul(kind.calls.into()) == timing.sizes.size);
        let matches = if !is_one_call && !kind.mixed && are_alike { kind.calls.into() } else { 1 };
        let like = Selector::for_calls_like(&Call { comm: timing.comm, ..kind.call }, warm_up * matches);
        let plain = like.with_sizes(size_min.zip(size_max));
        self.past_other_series(&plain, timing, warm_up).unwrap_or(plain)
    }

    /// If `plain` matches other series too, one that counts their calls as well. That needs a journal which reaches back to
    /// the rank's first call.
    fn past_other_series(&mut self, plain: &Selector, timing: &Timing, warm_up: u64) -> Option<Selector> {
        let (rank, (kind, sizes)) = (timing.ranks[0].rank, &timing.id);
        if kind.graph
            || kind.call.op == Op::AllToAllV
            || (self.calls.len() == MOST_RANKS && !self.calls.contains_key(&rank))
        {
            return None;
        }
        let calls = self.calls.entry(rank).or_insert_with(|| (self.read_calls)(rank).unwrap_or_default());
        calls.first().filter(|first| first.number == 1)?;
        let varies = !matches!(sizes, SizeClass::Fixed(_));
        let is_sibling = |other: &&Timing| {
            let other = &other.id.0;
            (other.comm_id, other.call.op, other.calls) == (kind.comm_id, kind.call.op, kind.calls)
        };
        let siblings = self.timings.iter().filter(is_sibling);
        let fixed =
            Vec::from_iter(siblings.filter(|it| matches!(it.id.1, SizeClass::Fixed(_))).map(|it| it.sizes.size));
        let is_own = |launch: &[Recent]| {
            let size = launch.iter().try_fold(0u64, |sum, it| sum.checked_add(it.call.size?));
            let has_its_size = if varies { !fixed.contains(&size) } else { size == timing.sizes.size };
            launch.len() == kind.calls as usize && plain.matches(&launch[0].call) && has_its_size
        };
        let launches = || calls.chunk_by(Recent::is_grouped_with);
        launches().find(|launch| !is_own(launch) && launch.iter().any(|it| plain.matches(&it.call)))?;
        let picked = launches().filter(|launch| is_own(launch)).take(warm_up as usize + 1).last()?;
        // Another run may draw other sizes, and then only a call's place tells its series.
        let mut selector = if varies { plain.clone().with_sizes(None) } else { plain.clone() };
        let before = calls.iter().take_while(|it| it.number < picked[0].number);
        selector.skip = before.filter(|it| selector.matches(&it.call)).count() as u64;
        Some(selector)
    }
}
