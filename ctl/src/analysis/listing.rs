//! From what the ranks did to a row for each distinct collective. The field names are the keys of
//! `--format json`.

use std::collections::{BTreeMap, BTreeSet};

use rangeshim_protocol::journal::Tally;
use rangeshim_protocol::{Call, Selector};
use serde::Serialize;

use super::history::History;
use super::steps::{self, Pattern};

/// Calls at the end of a job that need not belong to its step.
const SHUTDOWN: usize = 32;

#[derive(Serialize)]
pub struct Listing {
    /// The collectives of the step come first, in the order of their bytes in it.
    pub collectives: Vec<Row>,
    pub steps: Vec<Step>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernels: Option<Vec<Kernel>>,
}

#[derive(Serialize)]
pub struct Row {
    #[serde(skip)]
    pub call: Call,
    op: &'static str,
    size: Option<u64>,
    dtype: Option<&'static str>,
    nranks: u32,
    comm: u32,
    peer: Option<u32>,
    /// On the first of `ranks`, while the job was watched.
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
    pub calls: usize,
    pub repeats: usize,
    pub ranks: Vec<u32>,
    pub selector: String,
}

#[derive(Serialize)]
pub struct Kernel {
    pub name: String,
    pub selector: String,
}

impl Listing {
    pub fn new(histories: &[History], with_kernels: bool) -> Listing {
        let (mut rows, mut steps) = (BTreeMap::<_, Row>::new(), BTreeMap::<_, Step>::new());
        // Where calls came faster than they were read, each rank's pattern seems to start somewhere else.
        let exact = histories.iter().all(|history| history.earlier == 0);
        for history in histories {
            let (rank, pattern) = (history.journal.identity.rank, steps::find(&history.calls, SHUTDOWN));
            for row in rows_of(history, pattern) {
                let key = (row.call, row.per_step, exact.then(|| row.selector.clone()));
                rows.entry(key).or_insert(row).ranks.push(rank);
            }
            if let Some(pattern) = pattern {
                let selector = format!("skip={},span={}", history.earlier + pattern.warm() as u64, pattern.period);
                let step = Step { calls: pattern.period, repeats: pattern.repeats(), ranks: Vec::new(), selector };
                steps.entry((step.calls, exact.then(|| step.selector.clone()))).or_insert(step).ranks.push(rank);
            }
        }
        let mut collectives: Vec<_> = rows.into_values().collect();
        collectives.sort_by_key(|row| (row.per_step == Some(0), std::cmp::Reverse(row.bytes()), row.call));
        let names: BTreeSet<_> = histories.iter().flat_map(|history| &history.journal.kernel_names).collect();
        let kernels = names.into_iter().map(|name| Kernel { name: name.clone(), selector: format!("kernel={name}") });
        Listing { collectives, steps: steps.into_values().collect(), kernels: with_kernels.then(|| kernels.collect()) }
    }
}

impl Row {
    /// In a step, or in one call where there is no step to count by.
    fn bytes(&self) -> u64 {
        self.call.size.unwrap_or(0).saturating_mul(self.per_step.unwrap_or(1).max(1))
    }
}

fn rows_of(history: &History, pattern: Option<Pattern>) -> Vec<Row> {
    let count = |calls: &[Call]| {
        let mut counts = BTreeMap::<Call, u64>::new();
        for call in calls {
            *counts.entry(*call).or_default() += 1;
        }
        counts
    };
    let warm = pattern.map(|pattern| {
        (count(&history.calls[pattern.warm()..][..pattern.period]), count(&history.calls[pattern.warm()..]))
    });
    let per_step = |call: &Call| warm.as_ref().map(|(step, _)| step.get(call).copied().unwrap_or(0));
    let weight =
        |tally: &Tally| tally.call.size.unwrap_or(0) as f64 * per_step(&tally.call).unwrap_or(tally.calls) as f64;
    let total: f64 = history.journal.tallies.iter().map(weight).sum();
    let row = |tally: &Tally| {
        let Tally { call, calls } = *tally;
        let skip = match &warm {
            Some((step, since)) if step.contains_key(&call) => calls.saturating_sub(since[&call]),
            _ => u64::from(calls > 1),
        };
        Row {
            call,
            op: call.op.name(),
            size: call.size,
            dtype: call.dtype.map(|dtype| dtype.name()),
            nranks: call.nranks,
            comm: call.comm,
            peer: call.peer,
            calls,
            per_step: per_step(&call),
            share: if total > 0.0 { weight(tally) / total } else { 0.0 },
            ranks: Vec::new(),
            selector: Selector::for_calls_like(&call, skip).to_string(),
        }
    };
    history.journal.tallies.iter().map(row).collect()
}
