//! From each rank's timed launches to a row for each series. The field names are keys of `--format json`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::times::{LaunchKind, Sample};
use rangeshim_protocol::{Call, KernelName, Op, Ranks};
use rangeshim_timeline::median;
use serde::Serialize;

use super::flags::TimingFlag;
use super::model::Report;
use crate::analysis::facts::{CallFacts, SizeRange};
use crate::analysis::times::joins::Joins;
use crate::analysis::times::parts::Parts;
use crate::analysis::times::timed::{SeriesId, Timed};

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
    #[serde(skip)]
    pub id: SeriesId,
    /// Of the first call of each launch, where that has several and was traced.
    #[serde(skip)]
    pub first_sizes: SizeRange,
    /// Its part in a typical step, added up over its ranks.
    #[serde(skip)]
    pub share: Parts,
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
    /// By how much it came after the first rank, over all occurrences, and in the worst one.
    #[serde(skip)]
    behind_ns: (u128, u128),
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
    fn of(kind: &LaunchKind, launches: impl Iterator<Item = (Option<u64>, u64)>) -> Bandwidth {
        let known = launches.filter(|(_, time)| *time != 0 && !kind.mixed && !kind.graph);
        // Floats that are not negative are in the order of their bits. Reversed, the median is that of the times.
        let rates = known.filter_map(|(size, time)| Some(Reverse((size? as f64 / time as f64).to_bits())));
        let rate = median(rates).map(|Reverse(bits)| f64::from_bits(bits));
        Bandwidth { algbw_gb_s: rate, busbw_gb_s: rate.map(|rate| rate * kind.call.op.bus_factor(kind.call.nranks)) }
    }
}

/// What the members of one communicator have timed of one series.
#[derive(Default)]
pub struct Gathered {
    kernels: BTreeSet<String>,
    /// The median size, and NCCL's choice for it, are those of the first rank that was read.
    sizes: SizeRange,
    first_sizes: SizeRange,
    facts: CallFacts,
    ranks: Vec<RankTiming>,
    /// Each rank's number for the communicator.
    comms: BTreeMap<u32, u32>,
    /// The size and the transfer of each occurrence. It is entered once, by its last rank.
    transfers: Vec<(Option<u64>, u64)>,
    /// How long the first rank of each has waited, in all.
    waited_ns: u128,
    share: Parts,
    only_first_use: bool,
}

fn sum(values: impl Iterator<Item = u64>) -> u128 {
    values.map(u128::from).sum()
}

impl Report {
    /// `suspects` are the only ranks of their world that may be called late.
    pub(super) fn add_timings(
        &mut self,
        all: BTreeMap<SeriesId, Gathered>,
        suspects: Option<(Option<usize>, &BTreeSet<u32>)>,
    ) {
        let finish = |(id, mut gathered): (SeriesId, Gathered)| {
            gathered.facts.set_group(self.groups.by_id(id.0.comm_id));
            let suspects = suspects.filter(|(world, _)| *world == gathered.facts.world).map(|(_, ranks)| ranks);
            gathered.finish(id, &self.sharing, suspects)
        };
        self.timings = all.into_iter().map(finish).collect();
        let spent = |timing: &Timing| timing.ranks.iter().map(|rank| rank.total_ns).max();
        self.timings.sort_by_cached_key(|timing| (Reverse(spent(timing)), timing.ranks[0].rank));
    }
}

impl Gathered {
    /// One rank's `samples` of a series, and their `share` of its step.
    pub fn of(timed: &Timed, samples: &[&Sample], joins: &Joins, share: Parts) -> Gathered {
        let (rank, kind) = (timed.header.rank, timed.kind_of(samples[0]));
        // NCCL sets itself up at the first use of each size, which keeps the other ranks waiting.
        let mut gathered = Gathered { share, only_first_use: samples.len() == 1, ..Gathered::describe(timed, samples) };
        let samples = &samples[usize::from(samples.len() > 1)..];
        let (mut count, mut waited, mut behind_ns) = (0, 0, (0, 0));
        for (time, joined) in samples.iter().filter_map(|it| Some((it.time, joins.exact(kind, it.sequence)?))) {
            let behind = u128::from(joined.longest.saturating_sub(time));
            (count, waited) = (count + 1, waited + u128::from(time.saturating_sub(joined.shortest)));
            behind_ns = (behind_ns.0 + behind, behind.max(behind_ns.1));
            if joined.last_rank == rank {
                gathered.transfers.push((joined.size(), joined.shortest));
                gathered.waited_ns += u128::from(joined.longest - joined.shortest);
            }
        }
        let times: Vec<_> = samples.iter().map(|sample| sample.time).collect();
        gathered.comms.insert(rank, kind.call.comm);
        gathered.ranks.push(RankTiming {
            rank,
            samples: samples.len(),
            min_ns: times.iter().copied().min().unwrap_or(0),
            max_ns: times.iter().copied().max().unwrap_or(0),
            total_ns: times.iter().copied().fold(0, u64::saturating_add),
            time_ns: median(times.into_iter()).unwrap_or(0),
            wait_ns: waited.checked_div(count).map(|mean| mean as u64),
            behind_ns,
            bandwidth: Bandwidth::of(kind, samples.iter().map(|sample| (sample.size, sample.time))),
        });
        gathered
    }

    fn describe(timed: &Timed, samples: &[&Sample]) -> Gathered {
        let numbers: BTreeSet<_> = samples.chunk_by(|one, next| one.kind == next.kind).map(|run| run[0].kind).collect();
        let kinds = || numbers.iter().map(|number| &timed.kinds[*number as usize]);
        let mut facts =
            CallFacts { sites: kinds().filter_map(|kind| kind.site.clone()).collect(), ..CallFacts::default() };
        // A thousand stand for all, since choices are slow to compare.
        let some = samples.iter().step_by(samples.len().div_ceil(1000));
        facts.set_choices(some.filter_map(|sample| Some((sample.size, timed.kind_of(sample).choice.as_ref()?))));
        facts.choices.extend(kinds().filter_map(|kind| kind.choice.clone()));
        Gathered {
            kernels: kinds().filter(|kind| !kind.graph).map(|kind| kind.kernel.clone()).collect(),
            sizes: SizeRange::of(samples.iter().filter_map(|sample| sample.size)),
            first_sizes: SizeRange::of(samples.iter().filter_map(|sample| sample.extra.as_ref()?.first_size)),
            facts,
            ..Gathered::default()
        }
    }

    pub fn merge(&mut self, mut other: Gathered) {
        if self.ranks.is_empty() {
            *self = other;
            return;
        }
        self.kernels.append(&mut other.kernels);
        self.sizes.widen(other.sizes);
        self.first_sizes.widen(other.first_sizes);
        self.facts.merge(other.facts);
        self.ranks.append(&mut other.ranks);
        self.comms.extend(other.comms);
        self.transfers.append(&mut other.transfers);
        self.waited_ns += other.waited_ns;
        self.share += other.share;
        self.only_first_use |= other.only_first_use;
    }

    /// The ranks that were missing for most of the waiting, even without their worst occurrence, with their parts of it.
    fn late(&self, others_on_the_gpu: u128) -> Vec<(u32, f64)> {
        let jitter = (JITTER_NS.max(TURN_NS * others_on_the_gpu) * self.transfers.len() as u128)
            .max(sum(self.transfers.iter().map(|(_, time)| *time)) / JITTER_PART);
        let share = |timing: &RankTiming| {
            let (all, worst) = timing.behind_ns;
            let rest = self.waited_ns.saturating_sub(worst);
            let is_late =
                self.transfers.len() >= FEWEST && rest > jitter && (all - worst) as f64 >= LATE_SHARE * rest as f64;
            is_late.then(|| (timing.rank, all as f64 / self.waited_ns as f64))
        };
        self.ranks.iter().filter_map(share).collect()
    }

    fn finish(mut self, id: SeriesId, sharing: &BTreeMap<u32, usize>, suspects: Option<&BTreeSet<u32>>) -> Timing {
        self.ranks.sort_by_key(|timing| timing.rank);
        let call = Call { comm: self.comms.values().next().copied().unwrap_or(0), ..id.0.call };
        let kind = &LaunchKind { call, ..id.0.clone() };
        let transfer = median(self.transfers.iter().map(|(_, time)| *time));
        let most_on_a_gpu = self.comms.keys().filter_map(|rank| sharing.get(rank)).max();
        let mut late = self.late(most_on_a_gpu.map_or(0, |processes| *processes as u128 - 1));
        // A rank that is late here because it has waited elsewhere is a victim.
        late.retain(|(rank, _)| suspects.is_none_or(|suspects| suspects.contains(rank)));
        let latest = late.iter().max_by(|one, other| one.1.total_cmp(&other.1));
        let flags = [
            (TimingFlag::Graph, kind.graph),
            (TimingFlag::MixedGroup, kind.mixed && !kind.graph),
            (TimingFlag::IncludesWaiting, transfer.is_none()),
            (TimingFlag::FirstUse, self.only_first_use),
            (TimingFlag::SharedGpu, most_on_a_gpu.is_some()),
        ];
        Timing {
            label: label(kind, self.sizes.text()),
            subject: subject(kind, self.sizes),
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
            bandwidth: Bandwidth::of(kind, self.transfers.into_iter()),
            late_rank: latest.map(|(rank, _)| *rank),
            late_share: latest.map(|(_, share)| *share),
            late_ranks: latest.map(|_| Ranks::of(late.iter().map(|(rank, _)| *rank)).to_string()),
            flags: flags.into_iter().filter(|(_, holds)| *holds).map(|(flag, _)| flag).collect(),
            ranks: self.ranks,
            id,
            first_sizes: self.first_sizes,
            share: self.share,
        }
    }
}

/// A label, less the sizes that another run may draw differently.
pub fn subject(kind: &LaunchKind, sizes: SizeRange) -> String {
    label(kind, if sizes.varies() { Some("varying".into()) } else { sizes.text() })
}

/// `size` is in words.
pub fn label(
    &LaunchKind { call, calls, mixed, graph, graph_kernels, .. }: &LaunchKind,
    size: Option<String>,
) -> String {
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
    use rangeshim_timeline::series::SizeClass;

    use super::*;

    /// The late rank where rank 1 takes 2.4 ms for each all-reduce, and rank 0 as long as `waiting_ns` says.
    fn late_among(
        waiting_ns: impl Fn(u64) -> u64,
        ranks_on_the_gpu: Option<usize>,
        suspects: Option<u32>,
    ) -> Option<u32> {
        let kind = serde_json::json!({
            "call": {"op": "AllReduce", "size": 4096, "nranks": 2, "comm": 0},
            "comm_id": 0, "calls": 1, "mixed": false, "graph": false, "kernel": "",
        });
        let kind: LaunchKind = serde_json::from_value(kind).unwrap();
        let ranks = [0, 1].map(|rank| {
            let time = |sequence| if rank == 0 { waiting_ns(sequence) } else { 2_400_000 };
            let samples =
                (0..8).map(|sequence| Sample { sequence, time: time(sequence), ..Sample::default() }).collect();
            Timed { header: Header { rank, ..Header::default() }, kinds: vec![kind.clone()], samples, activity: None }
        });
        let (mut joins, mut gathered) = (Joins::default(), Gathered::default());
        ranks.iter().for_each(|timed| joins.add(timed));
        for timed in &ranks {
            gathered.merge(Gathered::of(timed, &Vec::from_iter(&timed.samples), &joins, Parts::default()));
        }
        let sharing = ranks_on_the_gpu.into_iter().flat_map(|ranks| [(0, ranks), (1, ranks)]).collect();
        gathered.finish((kind, SizeClass::Fixed(None)), &sharing, suspects.map(|rank| [rank].into()).as_ref()).late_rank
    }

    fn late(waiting_ns: u64, ranks_on_the_gpu: Option<usize>) -> Option<u32> {
        late_among(|_| waiting_ns, ranks_on_the_gpu, None)
    }

    #[test]
    fn neither_one_slow_sample_nor_a_victim_is_late() {
        let slow_in = |slow: &'static [u64]| |sequence| if slow.contains(&sequence) { 900_000_000 } else { 2_400_000 };
        assert_eq!([late_among(slow_in(&[3]), None, None), late_among(slow_in(&[3, 6]), None, None)], [None, Some(1)]);
        assert_eq!([1, 7].map(|suspect| late_among(|_| 9_000_000, None, Some(suspect))), [Some(1), None]);
    }

    #[test]
    fn waiting_for_a_turn_on_a_shared_gpu_makes_nobody_late() {
        assert_eq!([late(4_500_000, None), late(4_500_000, Some(2))], [Some(1), None]);
        assert_eq!([late(9_000_000, Some(2)), late(9_000_000, Some(4))], [Some(1), None]);
        assert_eq!(late(52_800_000, Some(4)), Some(1));
    }
}
