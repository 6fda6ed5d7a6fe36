//! From each rank's timed launches to a row for each collective. The field names are keys of `--format json`.
//!
//! A collective's kernel starts when its rank arrives, and ends on all ranks at about the same moment.
//! So the shortest time is the last rank's, and is the transfer alone; the rest of the others' is waiting.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::times::{self, Header, Kind, Sample};
use rangeshim_protocol::{Call, KernelName, Ranks, size};
use serde::Serialize;

use super::flags::TimingFlag;
use super::model::Report;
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
    /// Null for a group or a graph of different calls.
    pub op: Option<&'static str>,
    pub size: Option<u64>,
    pub dtype: Option<&'static str>,
    pub nranks: u32,
    /// On the first of its ranks.
    pub comm: u32,
    pub peer: Option<u32>,
    pub calls: u32,
    pub kernels: BTreeSet<String>,
    /// The ranks that were timed.
    pub members: String,
    /// The median over occurrences of the shortest time among all members; null unless those can be joined.
    pub transfer_ns: Option<u64>,
    /// Over `transfer_ns`.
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
    /// Over `time_ns`.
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
    pub fn of(call: &Call, nanoseconds: Option<u64>) -> Bandwidth {
        let rate =
            call.size.zip(nanoseconds).filter(|(_, time)| *time != 0).map(|(size, time)| size as f64 / time as f64);
        Bandwidth { algbw_gb_s: rate, busbw_gb_s: rate.map(|rate| rate * call.op.bus_factor(call.nranks)) }
    }
}

/// Whether the times of a launch on different ranks tell who came last. In a rooted operation or a
/// send, a rank may finish before another has begun.
pub fn is_joinable(kind: &Kind) -> bool {
    kind.call.op.waits_for_all() && !kind.mixed && !kind.graph
}

/// One occurrence of a collective, over the ranks that timed it.
#[derive(Clone, Copy)]
pub struct Joined {
    ranks: u32,
    /// The shortest time, and whose it is.
    shortest: (u64, u32),
    longest: u64,
}

/// The occurrences of collectives, by communicator and sequence number.
#[derive(Default)]
pub struct Joins(HashMap<(u64, u64), Joined>);

impl Joins {
    pub fn of(files: &[PathBuf]) -> Joins {
        let mut joins = Joins::default();
        for file in files {
            _ = times::read(file, |header, kinds, Sample(kind, sequence, _, time)| {
                let (kind, own) = (&kinds[kind as usize], (time, header.rank));
                if is_joinable(kind) {
                    let known = joins.0.entry((kind.comm_id, sequence)).or_insert(Joined {
                        ranks: 0,
                        shortest: own,
                        longest: 0,
                    });
                    *known = Joined {
                        ranks: known.ranks + 1,
                        shortest: known.shortest.min(own),
                        longest: known.longest.max(time),
                    };
                }
            });
        }
        joins
    }

    /// `None` unless every member has timed it: the one that is missing may be the late one.
    fn get(&self, kind: &Kind, sequence: u64) -> Option<Joined> {
        self.0
            .get(&(kind.comm_id, sequence))
            .copied()
            .filter(|joined| is_joinable(kind) && joined.ranks == kind.call.nranks)
    }

    pub fn transfer_ns(&self, kind: &Kind, sequence: u64) -> Option<u64> {
        self.get(kind, sequence).map(|joined| joined.shortest.0)
    }
}

/// What the members of one communicator have timed of one kind of launch.
#[derive(Default)]
struct Gathered {
    kernels: BTreeSet<String>,
    ranks: Vec<RankTiming>,
    /// Each rank's number for the communicator.
    comms: BTreeMap<u32, u32>,
    /// Each occurrence is entered once, by its last rank.
    joined: Vec<Joined>,
    only_first_use: bool,
}

pub fn median<T: Ord + Copy>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut values: Vec<_> = values.collect();
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable(middle).1)
}

fn sum(values: impl Iterator<Item = u64>) -> u128 {
    values.map(u128::from).sum()
}

impl Report {
    pub(super) fn add_timings(&mut self, run: &Path) {
        let files = rundir::time_files(run);
        let (joins, mut all) = (Joins::of(&files), BTreeMap::<Kind, Gathered>::new());
        for file in &files {
            let (mut whose, mut series) = (None::<Header>, BTreeMap::<Kind, Vec<(u64, u64)>>::new());
            let read = times::read(file, |header, kinds, Sample(kind, sequence, _, time)| {
                whose.get_or_insert_with(|| header.clone());
                match series.get_mut(&kinds[kind as usize]) {
                    Some(samples) => samples.push((sequence, time)),
                    None => _ = series.insert(kinds[kind as usize].clone(), vec![(sequence, time)]),
                }
            });
            if let Err(error) = read {
                self.errors.push(format!("{} cannot be read to its end: {error}", file.display()));
            }
            for (kind, samples) in series {
                let shared = Kind { call: Call { comm: 0, ..kind.call }, kernel: String::new(), ..kind.clone() };
                all.entry(shared).or_default().add(
                    whose.as_ref().map_or(0, |header| header.rank),
                    &kind,
                    &samples,
                    &joins,
                );
            }
        }
        self.timings = all.into_iter().map(|(kind, gathered)| gathered.finish(&kind, &self.sharing)).collect();
        let spent = |timing: &Timing| timing.ranks.iter().map(|rank| rank.total_ns).max();
        self.timings.sort_by_cached_key(|timing| (std::cmp::Reverse(spent(timing)), timing.ranks[0].rank));
    }
}

impl Gathered {
    fn add(&mut self, rank: u32, kind: &Kind, samples: &[(u64, u64)], joins: &Joins) {
        // NCCL sets itself up at the first use of each size, which keeps the other ranks waiting.
        self.only_first_use |= samples.len() == 1;
        let samples = &samples[usize::from(samples.len() > 1)..];
        let times = || samples.iter().map(|(_, time)| *time);
        let joined = || samples.iter().filter_map(|(sequence, time)| Some((*time, joins.get(kind, *sequence)?)));
        self.joined.extend(joined().map(|(_, joined)| joined).filter(|joined| joined.shortest.1 == rank));
        if !kind.graph {
            self.kernels.insert(KernelName::new(&kind.kernel).demangled);
        }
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
            bandwidth: Bandwidth::of(&kind.call, median(times()).filter(|_| !kind.mixed && !kind.graph)),
        });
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
            label: label(&Kind { call, ..kind.clone() }),
            op: (!kind.mixed).then(|| call.op.name()),
            size: call.size,
            dtype: call.dtype.map(|dtype| dtype.name()),
            nranks: call.nranks,
            comm: call.comm,
            peer: call.peer,
            calls: kind.calls,
            kernels: self.kernels,
            members: Ranks::of(self.comms.into_keys()).to_string(),
            transfer_ns: transfer,
            bandwidth: Bandwidth::of(&call, transfer),
            late_rank: latest.map(|(rank, _)| *rank),
            late_share: latest.map(|(_, share)| *share),
            late_ranks: latest.map(|_| Ranks::of(late.iter().map(|(rank, _)| *rank)).to_string()),
            flags: flags.into_iter().filter(|(_, holds)| *holds).map(|(flag, _)| flag).collect(),
            ranks: self.ranks,
        }
    }
}

pub fn label(&Kind { call, calls, mixed, graph, graph_kernels, .. }: &Kind) -> String {
    let held = match (mixed, calls) {
        (true, _) => {
            format!("{calls} different calls of {} in all", crate::base::output::cell(call.size.map(size::format)))
        }
        (false, 1) => call.to_string(),
        (false, _) => format!("{calls} calls of {call} in all"),
    };
    match (graph, calls) {
        (true, _) => format!("whole graph of {} with {held}", counted(graph_kernels.into(), "kernel", "kernels")),
        (false, 1) => held,
        (false, _) => format!("group with {held}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The late rank where rank 0 takes `waiting_ns` for each all-reduce, and rank 1 takes 2.4 ms.
    fn late(waiting_ns: u64, ranks_on_the_gpu: Option<usize>) -> Option<u32> {
        let kind = serde_json::json!({
            "call": {"op": "AllReduce", "size": 4096, "nranks": 2, "comm": 0},
            "comm_id": 0, "calls": 1, "mixed": false, "graph": false, "kernel": "",
        });
        let kind: Kind = serde_json::from_value(kind).unwrap();
        let joined = Joined { ranks: 2, shortest: (2_400_000, 1), longest: waiting_ns };
        let (joins, mut gathered) = (Joins((0..8).map(|at| ((0, at), joined)).collect()), Gathered::default());
        for (rank, time) in [(0, joined.longest), (1, joined.shortest.0)] {
            gathered.add(rank, &kind, &(0..8).map(|at| (at, time)).collect::<Vec<_>>(), &joins);
        }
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
