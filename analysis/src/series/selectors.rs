//! The selector that picks one operation of each series, when it is pasted.

use std::collections::{HashMap, HashSet};

use rangeshim_protocol::{Call, Op, Selector};
use rangeshim_timeline::history::Stretch;
use rangeshim_timeline::series::{Series, SizeClass};

/// Which terms a selector leaves out, because the series' operations differ in them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Omits {
    size: bool,
    comm: bool,
}

impl Omits {
    /// Equal for the calls that such a selector cannot tell apart.
    fn key(self, call: &Call) -> (Omits, Call) {
        (self, Call { size: call.size.filter(|_| !self.size), comm: if self.comm { 0 } else { call.comm }, ..*call })
    }
}

/// The first of a series in the step past warm-up. Outside the step it is the second, as the first sets NCCL up.
pub fn example(series: &Series) -> usize {
    series.in_step.first().or(series.members.get(1)).copied().unwrap_or(series.members[0])
}

/// One for each series. One whose sizes vary is picked by its place among the calls of its kind, which is the same in
/// every launch and on every member of its group, whatever sizes they draw.
pub fn for_each_series(stretch: &Stretch) -> Vec<Selector> {
    let (operations, all) = (&stretch.timeline.operations, &stretch.timeline.series);
    let omits = |series: &Series| Omits {
        size: !matches!(series.sizes, SizeClass::Fixed(_)),
        comm: series.members.iter().any(|at| operations[*at].call.comm != operations[example(series)].call.comm),
    };
    let omitted: Vec<_> = all.iter().map(omits).collect();
    let ways: HashSet<_> = omitted.iter().copied().collect();
    let examples: HashMap<_, _> = (all.iter().enumerate())
        .map(|(at, series)| ((operations[example(series)].number, operations[example(series)].call.op), at))
        .collect();

    // A selector counts the sends and receives of an exchange too.
    let exchanges = operations.iter().filter(|it| it.call.op == Op::AllToAllV).map(|it| (it.number, &it.call));
    let (mut counts, mut skips) = (HashMap::new(), vec![0; all.len()]);
    let last = examples.keys().map(|(number, _)| *number).max().unwrap_or(0);
    let calls = stretch.calls.iter().map(|it| (it.number, &it.call));
    for (number, call) in calls.chain(exchanges).filter(|(number, _)| *number <= last) {
        if let Some(&at) = examples.get(&(number, call.op)) {
            skips[at] = counts.get(&omitted[at].key(call)).copied().unwrap_or(0);
        }
        for way in &ways {
            *counts.entry(way.key(call)).or_insert(0) += 1;
        }
    }

    let selector = |(at, series): (usize, &Series)| {
        let sizes = || series.members.iter().filter_map(|at| operations[*at].call.size);
        let call = &operations[example(series)].call;
        let selector = match (omitted[at].size, stretch.is_from_start()) {
            (false, _) => Selector::for_calls_like(call, skips[at]),
            (true, true) => Selector::for_calls_like(call, skips[at]).with_sizes(None),
            // Its place is not known, so only its sizes tell it from the others of its kind.
            (true, false) => Selector::for_calls_like(call, skips[at]).with_sizes(sizes().min().zip(sizes().max())),
        };
        if omitted[at].comm { selector.on_any_comm() } else { selector }
    };
    all.iter().enumerate().map(selector).collect()
}
