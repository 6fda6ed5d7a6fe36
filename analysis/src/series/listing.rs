//! From what the ranks did to a row for each series. The field names are the keys of `--format json`.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashSet};

use rangeshim_protocol::journal::Snapshot;
use rangeshim_protocol::{Call, Selector};
use rangeshim_timeline::history::{History, Stretch};
use rangeshim_timeline::series::{Series, SizeClass};
use serde::Serialize;

use super::facts::{CallFacts, SizeRange};
use super::model::agreement;
use super::model::groups::Groups;
use super::selectors;

#[derive(Serialize)]
pub struct Listing {
    /// The collectives of the step come first, in the order of their bytes in it.
    pub collectives: Vec<Row>,
    pub steps: Vec<Step>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernels: Option<Vec<Kernel>>,
    /// Whether every rank's selectors were counted from its first call.
    #[serde(skip)]
    pub is_exact: bool,
}

#[derive(Serialize)]
pub struct Row {
    /// The call that its selector picks.
    #[serde(skip)]
    pub call: Call,
    #[serde(skip)]
    series: SizeClass,
    /// In a step, or in one call where there is no step to count by.
    #[serde(skip)]
    bytes: u64,
    op: &'static str,
    #[serde(flatten)]
    pub sizes: SizeRange,
    dtype: Option<&'static str>,
    nranks: u32,
    comm: u32,
    peer: Option<u32>,
    /// Of the group of the first of `ranks`.
    pub members: Option<String>,
    #[serde(flatten)]
    pub facts: CallFacts,
    /// On the first of `ranks`, among the calls that were read.
    pub calls: u64,
    /// 0 for a call outside the step; null if nothing repeated.
    pub per_step: Option<u64>,
    /// Of the bytes of a step, or of all bytes if nothing repeated.
    pub share: f64,
    pub ranks: Vec<u32>,
    pub selector: String,
}

/// One whole step, for the ranks that have the same.
#[derive(Serialize)]
pub struct Step {
    pub calls: u64,
    pub repeats: usize,
    /// The median from one step's first call to the next's, on the first of `ranks`.
    pub time_ns: Option<u64>,
    pub ranks: Vec<u32>,
    /// Null where the job has only one.
    pub world: Option<usize>,
    pub selector: String,
    #[serde(skip)]
    pub may_be_part: bool,
    #[serde(skip)]
    pub doubtful_parts: Option<usize>,
    /// Of the bytes from the first step to the last, the part that calls of other series moved.
    #[serde(skip)]
    pub share_outside: f64,
}

#[derive(Serialize)]
pub struct Kernel {
    pub name: String,
    pub selector: String,
}

impl Listing {
    pub fn new(histories: &[History], with_kernels: bool) -> Listing {
        let (mut rows, mut steps, mut groups) =
            (BTreeMap::<_, Row>::new(), BTreeMap::<_, Step>::new(), Groups::default());
        histories.iter().for_each(|history| groups.add(&history.journal, history.world));
        let mut is_exact = true;
        let stretches: Vec<_> = histories.iter().map(|history| (&history.journal, history.stretch())).collect();
        let traffic: Vec<_> = stretches.iter().map(|(journal, it)| agreement::traffic(&it.timeline, journal)).collect();
        let worlds = histories.iter().map(|history| history.world);
        for (((journal, mut stretch), times), world) in
            stretches.into_iter().zip(agreement::multiples(&traffic)).zip(worlds)
        {
            stretch.timeline.lengthen_step(times);
            // Without the first calls, each rank's step seems to start somewhere else.
            let exact = |selector: &String| stretch.is_from_start().then(|| selector.clone());
            is_exact &= stretch.is_from_start();
            for row in rows_of(journal, &stretch, &groups) {
                match rows.entry((
                    world,
                    Call { size: None, ..row.call },
                    row.series,
                    row.per_step,
                    exact(&row.selector),
                )) {
                    Entry::Vacant(entry) => _ = entry.insert(row),
                    Entry::Occupied(known) => known.into_mut().merge(row),
                }
            }
            if let Some(step) = step_of(&stretch) {
                steps
                    .entry((world, step.calls, exact(&step.selector)))
                    .or_insert(Step { world, ..step })
                    .ranks
                    .push(journal.identity.rank);
            }
        }
        let (mut collectives, mut steps) = (Vec::from_iter(rows.into_values()), Vec::from_iter(steps.into_values()));
        collectives.sort_by_key(|row| (row.per_step == Some(0), std::cmp::Reverse(row.bytes), row.call));
        steps.sort_by_key(|step| (step.world, step.ranks[0]));
        let names: BTreeSet<_> = histories.iter().flat_map(|history| &history.journal.kernel_names).collect();
        let kernels = names.into_iter().map(|name| Kernel { name: name.clone(), selector: format!("kernel={name}") });
        Listing { collectives, steps, kernels: with_kernels.then(|| kernels.collect()), is_exact }
    }
}

fn step_of(Stretch { calls, timeline }: &Stretch) -> Option<Step> {
    let (step, operations) = (timeline.step.as_ref()?, &timeline.operations);
    let first = operations[step.warm()].number;
    let next = operations.get(step.warm() + step.length()).map_or(calls.last()?.number + 1, |next| next.number);
    let bytes = |in_step: bool| -> f64 {
        let members = timeline.series.iter().filter(|it| it.in_step.is_empty() != in_step).flat_map(|it| &it.members);
        let amid_steps = members.filter(|at| (step.warm()..step.pattern.end()).contains(at));
        amid_steps.map(|at| operations[*at].call.size.unwrap_or(0) as f64).sum()
    };
    Some(Step {
        calls: next - first,
        repeats: step.repeats(),
        time_ns: step.time_ns(operations),
        ranks: Vec::new(),
        world: None,
        selector: format!("skip={},span={}", first - 1, next - first),
        may_be_part: step.may_be_part,
        doubtful_parts: step.doubtful_parts,
        share_outside: bytes(false) / (bytes(false) + bytes(true)).max(1.0),
    })
}

fn rows_of(journal: &Snapshot, stretch: &Stretch, groups: &Groups) -> Vec<Row> {
    let (operations, has_step) = (&stretch.timeline.operations, stretch.timeline.step.is_some());
    let row = |(series, selector): (&Series, Selector)| {
        let own = || series.members.iter().map(|at| &operations[*at]);
        let mut row = Row::new(
            journal,
            groups,
            operations[selectors::example(series)].call,
            series.members.len() as u64,
            selector,
        );
        (row.series, row.sizes) = (series.sizes, SizeRange::of(own().filter_map(|it| it.call.size)));
        row.per_step = has_step.then_some(series.in_step.len() as u64);
        let mean = own().map(|it| u128::from(it.call.size.unwrap_or(0))).sum::<u128>() / u128::from(row.calls);
        row.bytes = (mean as u64).saturating_mul(row.per_step.unwrap_or(1).max(1));
        row.share = mean as f64 * row.per_step.unwrap_or(row.calls) as f64;
        // An evaluation may make the same call from another line.
        let typical = if series.in_step.is_empty() { &series.members } else { &series.in_step };
        let sites: BTreeSet<_> = typical.iter().filter_map(|at| operations[*at].site).collect();
        row.facts.sites = sites.iter().filter_map(|site| journal.sites.get(site)).cloned().collect();
        row.facts.set_choices(own().filter_map(|it| Some((it.call.size, journal.choices.get(&it.choice?)?))));
        row
    };
    let mut rows: Vec<_> = stretch.timeline.series.iter().zip(selectors::for_each_series(stretch)).map(row).collect();
    let total: f64 = rows.iter().map(|row| row.share).sum();
    for row in &mut rows {
        row.share = if total > 0.0 { row.share / total } else { 0.0 };
    }

    // Calls of a kind that the stretch lacks are known from their tallies.
    let kind = |call: &Call| (call.op, call.dtype, call.nranks, call.peer);
    if journal.logged_calls > stretch.calls.len() as u64 {
        let seen: HashSet<_> = stretch.calls.iter().map(|recent| kind(&recent.call)).collect();
        for tally in journal.tallies.iter().filter(|tally| !seen.contains(&kind(&tally.call))) {
            let selector = Selector::for_calls_like(&tally.call, u64::from(tally.calls > 1));
            rows.push(Row {
                per_step: has_step.then_some(0),
                ..Row::new(journal, groups, tally.call, tally.calls, selector)
            });
        }
    }
    rows
}

impl Row {
    /// For calls of one size, outside any step.
    fn new(journal: &Snapshot, groups: &Groups, call: Call, calls: u64, selector: Selector) -> Row {
        let (group, mut facts) = (groups.of(journal, call.comm), CallFacts::default());
        facts.set_group(group);
        Row {
            call,
            series: SizeClass::Fixed(call.size),
            bytes: call.size.unwrap_or(0),
            op: call.op.name(),
            sizes: SizeRange::of(call.size.into_iter()),
            dtype: call.dtype.map(|dtype| dtype.name()),
            nranks: call.nranks,
            comm: call.comm,
            peer: call.peer,
            members: group.and_then(|group| group.members()).map(|members| members.to_string()),
            facts,
            calls,
            per_step: None,
            share: 0.0,
            ranks: vec![journal.identity.rank],
            selector: selector.to_string(),
        }
    }

    /// Adds the same series on another rank.
    fn merge(&mut self, other: Row) {
        self.ranks.extend(other.ranks);
        self.sizes.widen(other.sizes);
        self.facts.merge(other.facts);
    }
}
