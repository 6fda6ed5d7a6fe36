//! From each rank's timed launches to a row for each series. The field names are keys of `--format json`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::times::{Kind, Sample};
use rangeshim_protocol::{Call, KernelName, Op, Ranks};
use serde::Serialize;

use super::flags::TimingFlag;
use super::joins::{Joined, Joins};
use super::model::Report;
use super::timed_series::{SeriesId, Timed};
use crate::analysis::facts::{CallFacts, SizeRange};
use crate::analysis::model::median;
use crate::rundir;

/// Nobody is named as late on fewer occurrences than this, or where the mean wait is shorter than
/// this time or this part of the transfer.
const FEWEST: usize = 4;
const JITTER_NS: u128 = 20_000;
const JITTER_PART: u128 = 10;
/// On a shared GPU, a rank that is on time still waits for each other rank's turn, which was 2.1 ms on an H100.
const TURN_NS: u128 = 5_000_000;
/// A late rank was still missing for this part of all the waiting. By chance, each would be for half.
const LATE_SHARE: f64 = 0.75;

#[derive(Serialize)]
pub struct Timing {
    pub label: String,
    /// Its label, less the sizes that another run may draw differently.
    #[serde(skip)]
    pub subject: String,
    /// Null for a group or a graph of different calls.
    pub op: Option<&'static str>,
    #[serde(flatten)]
    pub sizes: SizeRange,
    pub dtype: Option<&'static str>,
    pub nranks: u32,
    /// On the first of its ranks.
    pub comm: u32,
    pub peer: Option<u32>,
    pub calls: u32,
    pub kernels: BTreeSet<String>,
    /// The ranks that were timed.
    pub members: String,
    #[serde(flatten)]
    pub facts: CallFacts,
    /// The median over occurrences of the shortest time among all members; null unless those can be joined.
    pub transfer_ns: Option<u64>,
    /// The median over occurrences.
    #[serde(flatten)]
    pub bandwidth: Bandwidth,
    /// The latest of the `late_ranks`, and the part of all the waiting for which it was still missing.
    pub late_rank: Option<u32>,
    pub late_share: Option<f64>,
    pub late_ranks: Option<String>,
    pub flags: Vec<TimingFlag>,
    pub ranks: Vec<RankTiming>,
}

#[derive(Serialize)]
pub struct RankTiming {
    pub rank: u32,
    pub samples: usize,
    /// The median, waiting included.
    pub time_ns: u64,
    pub min_ns: u64,
    pub max_ns: u64,
    pub total_ns: u64,
    /// The mean, because one long wait among many short ones is what a slow step looks like.
    pub wait_ns: Option<u64>,
    /// By how much it came after the first rank, over all occurrences.
    #[serde(skip)]
    behind_ns: u128,
    /// The median over its samples.
    #[serde(flatten)]
    pub bandwidth: Bandwidth,
}

/// Algorithm and bus bandwidth, by the formulas of nccl-tests.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Bandwidth {
    pub algbw_gb_s: Option<f64>,
    pub busbw_gb_s: Option<f64>,
}

impl Bandwidth {
    /// The median for launches like `kind`, each given as its size and its nanoseconds.
    fn of(kind: &Kind, launches: impl Iterator<Item = (Option<u64>, u64)>) -> Bandwidth {
        let known = launches.filter(|(_, time)| *time != 0 && !kind.mixed && !kind.graph);
        // Floats that are not negative are in the order of their bits. Reversed, the median is that of the times.
        let rates = known.filter_map(|(size, time)| Some(Reverse((size? as f64 / time as f64).to_bits())));
        let rate = median(rates).map(|Reverse(bits)| f64::from_bits(bits));
        Bandwidth { algbw_gb_s: rate, busbw_gb_s: rate.map(|rate| rate * kind.call.op.bus_factor(kind.call.nranks)) }
    }
}

/// What the members of one communicator have timed of one series.
#[derive(Default)]
struct Gathered {
    kernels: BTreeSet<String>,
    /// The median size, and NCCL's choice for it, are those of the first rank that was read.
    sizes: SizeRange,
    facts: CallFacts,
    ranks: Vec<RankTiming>,
    /// Each rank's number for the communicator.
    comms: BTreeMap<u32, u32>,
    /// Each occurrence is entered once, by its last rank.
    joined: Vec<Joined>,
    only_first_use: bool,
}

fn sum(values: impl Iterator<Item = u64>) -> u128 {
    values.map(u128::from).sum()
}

impl Report {
    pub(super) fn add_timings(&mut self, run: &Path) {
        let files = rundir::time_files(run);
        let (joins, mut all) = (Joins::of(&files), BTreeMap::<SeriesId, Gathered>::new());
        for file in &files {
            let (timed, outcome) = Timed::read(file);
            if let Err(error) = outcome {
                self.errors.push(format!("{} cannot be read to its end: {error}", file.display()));
            }
            for (id, samples) in timed.series() {
                all.entry(id).or_default().add(&timed, &samples, &joins);
            }
        }
        let finish = |((kind, _), mut gathered): (SeriesId, Gathered)| {
            gathered.facts.set_group(self.groups.by_id(kind.comm_id));
            gathered.finish(&kind, &self.sharing)
        };
        self.timings = all.into_iter().map(finish).collect();
        let spent = |timing: &Timing| timing.ranks.iter().map(|rank| rank.total_ns).max();
        self.timings.sort_by_cached_key(|timing| (Reverse(spent(timing)), timing.ranks[0].rank));
    }
}

impl Gathered {
    fn add(&mut self, timed: &Timed, samples: &[Sample], joins: &Joins) {
        let (rank, kind) = (timed.header.as_ref().map_or(0, |header| header.rank), timed.kind_of(&samples[0]));
        self.describe(timed, samples);
        // NCCL sets itself up at the first use of each size, which keeps the other ranks waiting.
        self.only_first_use |= samples.len() == 1;
        let samples = &samples[usize::from(samples.len() > 1)..];
        let times = || samples.iter().map(|Sample(.., time, _)| *time);
        let joined =
            || samples.iter().filter_map(|Sample(_, sequence, _, time, _)| Some((*time, joins.get(kind, *sequence)?)));
        self.joined.extend(joined().map(|(_, joined)| joined).filter(|joined| joined.shortest.1 == rank));
        self.comms.insert(rank, kind.call.comm);
        self.ranks.push(RankTiming {
            rank,
            samples: samples.len(),
            time_ns: median(times()).unwrap_or(0),
            min_ns: times().min().unwrap_or(0),
            max_ns: times().max().unwrap_or(0),
            total_ns: times().fold(0, u64::saturating_add),
            wait_ns: sum(joined().map(|(time, joined)| time.saturating_sub(joined.shortest.0)))
                .checked_div(joined().count() as u128)
                .map(|mean| mean as u64),
            behind_ns: sum(joined().map(|(time, joined)| joined.longest.saturating_sub(time))),
            bandwidth: Bandwidth::of(kind, samples.iter().map(|Sample(.., time, size)| (*size, *time))),
        });
    }

    fn describe(&mut self, timed: &Timed, samples: &[Sample]) {
        let kinds: BTreeMap<_, _> = samples.iter().map(|sample| (sample.0, timed.kind_of(sample))).collect();
        self.kernels.extend(kinds.values().filter(|kind| !kind.graph).map(|kind| kind.kernel.clone()));
        let mut facts =
            CallFacts { sites: kinds.values().filter_map(|kind| kind.site.clone()).collect(), ..CallFacts::default() };
        facts.set_choices(samples.iter().filter_map(|sample| Some((sample.4, timed.kind_of(sample).choice.as_ref()?))));
        let sizes = SizeRange::of(samples.iter().filter_map(|sample| sample.4));
        if self.ranks.is_empty() {
            (self.sizes, self.facts) = (sizes, facts);
        } else {
            self.sizes.widen(sizes);
            self.facts.merge(facts);
        }
    }

    fn finish(mut self, kind: &Kind, sharing: &BTreeMap<u32, usize>) -> Timing {
        self.ranks.sort_by_key(|timing| timing.rank);
        let call = Call { comm: self.comms.values().next().copied().unwrap_or(0), ..kind.call };
        let transfer = median(self.joined.iter().map(|joined| joined.shortest.0));
        let waited = sum(self.joined.iter().map(|joined| joined.longest - joined.shortest.0));
        let most_on_a_gpu = self.comms.keys().filter_map(|rank| sharing.get(rank)).max();
        let turns = most_on_a_gpu.map_or(0, |processes| *processes as u128 - 1);
        let jitter = (JITTER_NS.max(TURN_NS * turns) * self.joined.len() as u128)
            .max(sum(self.joined.iter().map(|joined| joined.shortest.0)) / JITTER_PART);
        let shares = self.ranks.iter().map(|timing| (timing.rank, timing.behind_ns as f64 / waited as f64));
        let late: Vec<_> = shares
            .filter(|(_, share)| self.joined.len() >= FEWEST && waited > jitter && *share >= LATE_SHARE)
            .collect();
        let latest = late.iter().max_by(|one, other| one.1.total_cmp(&other.1));
        let flags = [
            (TimingFlag::Graph, kind.graph),
            (TimingFlag::MixedGroup, kind.mixed && !kind.graph),
            (TimingFlag::IncludesWaiting, transfer.is_none()),
            (TimingFlag::FirstUse, self.only_first_use),
            (TimingFlag::SharedGpu, most_on_a_gpu.is_some()),
        ];
        Timing {
            label: label(&Kind { call, ..kind.clone() }, self.sizes.text()),
            subject: label(
                &Kind { call, ..kind.clone() },
                if self.sizes.varies() { Some("varying".into()) } else { self.sizes.text() },
            ),
            op: (!kind.mixed).then(|| call.op.name()),
            sizes: self.sizes,
            dtype: call.dtype.map(|dtype| dtype.name()),
            nranks: call.nranks,
            comm: call.comm,
            peer: call.peer,
            calls: kind.calls,
            kernels: self.kernels.iter().map(|name| KernelName::new(name).demangled).collect(),
            facts: self.facts,
            members: Ranks::of(self.comms.into_keys()).to_string(),
            transfer_ns: transfer,
            bandwidth: Bandwidth::of(kind, self.joined.iter().map(|joined| (joined.size(), joined.shortest.0))),
            late_rank: latest.map(|(rank, _)| *rank),
            late_share: latest.map(|(_, share)| *share),
            late_ranks: latest.map(|_| Ranks::of(late.iter().map(|(rank, _)| *rank)).to_string()),
            flags: flags.into_iter().filter(|(_, holds)| *holds).map(|(flag, _)| flag).collect(),
            ranks: self.ranks,
        }
    }
}

/// `size` is in words.
pub fn label(&Kind { call, calls, mixed, graph, graph_kernels, .. }: &Kind, size: Option<String>) -> String {
    let calls = if call.op == Op::AllToAllV { 1 } else { calls };
    let held = match (mixed, calls) {
        (true, _) => format!("{calls} different calls of {} in all", size.unwrap_or_default()),
        (false, 1) => call.with_size_as(size),
        (false, _) => format!("{calls} calls of {} in all", call.with_size_as(size)),
    };
    match (graph, calls) {
        (true, _) => format!("whole graph of {} with {held}", counted(graph_kernels.into(), "kernel", "kernels")),
        (false, 1) => held,
        (false, _) => format!("group with {held}"),
    }
}

#[cfg(test)]
mod tests {
    use rangeshim_protocol::times::Header;

    use super::*;

    /// The late rank where rank 0 takes `waiting_ns` for each all-reduce, and rank 1 takes 2.4 ms.
    fn late(waiting_ns: u64, ranks_on_the_gpu: Option<usize>) -> Option<u32> {
        let kind = serde_json::json!({
            "call": {"op": "AllReduce", "size": 4096, "nranks": 2, "comm": 0},
            "comm_id": 0, "calls": 1, "mixed": false, "graph": false, "kernel": "",
        });
        let kind: Kind = serde_json::from_value(kind).unwrap();
        let samples = |time| (0..8).map(|at| Sample(0, at, 0, time, Some(4096))).collect();
        let ranks = [(0, waiting_ns), (1, 2_400_000)].map(|(rank, time)| Timed {
            header: Some(Header { format: 2, host: String::new(), pid: 0, rank, began: 0 }),
            kinds: vec![kind.clone()],
            samples: samples(time),
        });
        let (mut joins, mut gathered) = (Joins::default(), Gathered::default());
        for (rank, timed) in (0..).zip(&ranks) {
            timed.samples.iter().for_each(|sample| joins.add(rank, &kind, *sample));
        }
        ranks.iter().for_each(|timed| gathered.add(timed, &timed.samples, &joins));
        let sharing = ranks_on_the_gpu.into_iter().flat_map(|ranks| [(0, ranks), (1, ranks)]).collect();
        gathered.finish(&kind, &sharing).late_rank
    }

    #[test]
    fn waiting_for_a_turn_on_a_shared_gpu_makes_nobody_late() {
        assert_eq!([late(4_500_000, None), late(4_500_000, Some(2))], [Some(1), None]);
        assert_eq!([late(9_000_000, Some(2)), late(9_000_000, Some(4))], [Some(1), None]);
        assert_eq!(late(52_800_000, Some(4)), Some(1));
    }
}
