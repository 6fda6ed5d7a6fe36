//! From each rank's timed launches to a timing for each series (recurring call) on each communicator: its times, its
//! bandwidth and its late ranks.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rangeshim_protocol::Computing;
use rangeshim_protocol::KernelName;
use rangeshim_protocol::times::Sample;
use rangeshim_timeline::median;

use super::joins::Joins;
use super::parts::ShareOfStep;
use super::timed::{GroupSeries, Timed};
use crate::job::{Job, Membership, RankId};
use crate::lateness::{self, Noise};
use crate::series::{CallFacts, SeriesKey, SizeRange};
use crate::thresholds::{FEWEST_OCCURRENCES, LEAST_WAIT_SHARE, TURNS_IN_ONE_WAIT};

/// NCCL's usual algorithm, protocol and channels for a recurring call are taken from about this many of its launches,
/// since they are slow to compare.
const SAMPLES_FOR_THE_CHOICE: usize = 1000;
/// A site is left out of a timing if another has made over this many times as many of its launches.
const RARE_SITE_RATIO: usize = 50;

/// One recurring call, as the members of one communicator have timed it.
pub struct Timing {
    /// Identifies the call. The communicator's number in it is the one that the first of `ranks` uses.
    pub key: SeriesKey,
    pub comm_id: u64,
    /// The NCCL calls in one launch. In an all-to-all made of sends and receives, each of those counts.
    pub calls: u32,
    /// The sizes of whole launches, each added up over its calls.
    pub sizes: SizeRange,
    /// The kernels that NCCL launched for the call, in the order of their demangled names.
    pub kernels: Vec<KernelName>,
    pub facts: CallFacts,
    /// The time of the transfer without waiting: the median over the call's occurrences of the shortest time among all
    /// members. `None` unless the members' times can be matched up.
    pub transfer_ns: Option<u64>,
    /// The median over the call's occurrences of the size divided by the transfer time, which leaves out waiting.
    pub bandwidth: Bandwidth,
    /// The ranks that steadily arrive late for this call, in the order of their ids.
    pub late_ranks: Vec<LateRank>,
    pub flags: Vec<TimingFlag>,
    /// The ranks that have timed this call, in the order of their ids. There is at least one.
    pub ranks: Vec<RankTiming>,
    /// The sizes of the first call of each launch, where a launch has several and was traced.
    pub(super) first_sizes: SizeRange,
    /// This call's part in the time of a typical step, added up over its ranks.
    pub(super) share_of_step: ShareOfStep,
}

impl Timing {
    /// The late rank that was missing for most of the waiting.
    pub fn latest_rank(&self) -> Option<LateRank> {
        self.late_ranks.iter().copied().max_by(|one, other| one.share.total_cmp(&other.share))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LateRank {
    pub rank: RankId,
    /// The share of all the waiting in this recurring call during which this rank had not arrived yet.
    pub share: f64,
}

/// A doubt about a timing's numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimingFlag {
    Graph,
    MixedGroup,
    IncludesWaiting,
    FirstUse,
    SharedGpu,
    AlsoComputes,
}

/// One rank's times of one recurring call, with its waiting for peers included.
pub struct RankTiming {
    pub rank: RankId,
    pub samples: usize,
    pub median_ns: u64,
    pub min_ns: u64,
    pub max_ns: u64,
    pub total_ns: u64,
    /// The mean wait for peers. A median would hide the one long wait among many short ones that makes a step slow.
    pub wait_ns: Option<u64>,
    /// The median over the rank's launches of the size divided by the whole time, waiting included.
    pub bandwidth: Bandwidth,
    /// The rank's own number for the communicator.
    comm: u32,
    /// The rank's delay behind the earliest rank to arrive, added up over all occurrences of the call.
    behind_ns: u128,
    /// The most by which the rank arrived after the earliest rank in a single occurrence of the call.
    most_behind_ns: u128,
}

/// Algorithm and bus bandwidth, by the formulas of nccl-tests.
#[derive(Clone, Copy, Default)]
pub struct Bandwidth {
    pub algorithm_gb_s: Option<f64>,
    pub bus_gb_s: Option<f64>,
}

/// How many bytes one launch has moved, and in what time.
#[derive(Clone, Copy)]
struct Moved {
    size: Option<u64>,
    time_ns: u64,
}

impl Bandwidth {
    /// The median bandwidth of some launches of the recurring call `key`. A CUDA graph or an NCCL group of different
    /// calls has none.
    fn of(key: &SeriesKey, launches: impl Iterator<Item = Moved>) -> Bandwidth {
        if key.launch.is_mixed || key.launch.is_graph() {
            return Bandwidth::default();
        }
        let rates = launches.filter(|it| it.time_ns != 0).filter_map(|it| Some(it.size? as f64 / it.time_ns as f64));
        // `median` needs `Ord`, so it is given the bandwidths' bits, which sort like the non-negative floats
        // themselves. It returns the lower of two middle values, so `Reverse` makes that the higher bandwidth, to agree
        // with the median time, which is the shorter.
        let rate = median(rates.map(|rate| Reverse(rate.to_bits()))).map(|Reverse(bits)| f64::from_bits(bits));
        Bandwidth { algorithm_gb_s: rate, bus_gb_s: rate.map(|rate| rate * key.call.op.bus_factor(key.call.nranks)) }
    }
}

/// A [`Timing`] to which ranks are still being added.
#[derive(Default)]
pub struct PartialTiming {
    calls: u32,
    /// The mangled names of the kernels that NCCL launched.
    kernels: BTreeSet<String>,
    /// The call's sizes over all ranks. The median size, and NCCL's algorithm for that size in `facts`, are those of
    /// the first rank that was added.
    sizes: SizeRange,
    first_sizes: SizeRange,
    facts: CallFacts,
    ranks: Vec<RankTiming>,
    /// The size and the transfer time of each occurrence of the call. Only the rank that arrived last adds the entry,
    /// so that there is just one.
    transfers: Vec<Moved>,
    /// How long the first rank to arrive has waited, added up over all occurrences.
    waited_ns: u128,
    share_of_step: ShareOfStep,
    has_only_first_use: bool,
}

impl PartialTiming {
    /// What one rank adds to the timing of the recurring call `key`. `samples` are the rank's timed launches of that
    /// call, and `share_of_step` is how much of a training step's time they take.
    pub fn of(
        timed: &Timed,
        key: &SeriesKey,
        samples: &[&Sample],
        joins: &Joins,
        share_of_step: ShareOfStep,
    ) -> PartialTiming {
        let kind = timed.kind_of(samples[0]);
        let mut partial = PartialTiming::describe(timed, samples);
        partial.calls = kind.calls;
        partial.share_of_step = share_of_step;
        partial.has_only_first_use = samples.len() == 1;
        // NCCL does some set-up at the first call of each message size, which keeps the other ranks waiting. So the
        // first launch of a recurring call is left out of its times, unless it is the only one.
        let samples = if partial.has_only_first_use { samples } else { &samples[1..] };
        // Tracing changes how late ranks come, so traced launches count only where there are few others. Polled
        // times are too coarse for a bandwidth, so there the traced launches alone count.
        let untraced = Vec::from_iter(samples.iter().copied().filter(|sample| sample.launch().is_none()));
        let is_polled = timed.kind_of(samples[0]).polled && untraced.len() < samples.len();
        let traced = Vec::from_iter(samples.iter().copied().filter(|sample| sample.launch().is_some()));
        let samples = match untraced.len() {
            _ if is_polled => &traced,
            FEWEST_OCCURRENCES.. => &untraced,
            _ => samples,
        };

        let times = || samples.iter().map(|sample| sample.time);
        let mut own = RankTiming {
            rank: timed.rank,
            samples: samples.len(),
            median_ns: median(times()).unwrap_or(0),
            min_ns: times().min().unwrap_or(0),
            max_ns: times().max().unwrap_or(0),
            total_ns: times().fold(0, u64::saturating_add),
            wait_ns: None,
            bandwidth: Bandwidth::of(key, samples.iter().map(|it| Moved { size: it.size, time_ns: it.time })),
            comm: kind.call.comm,
            behind_ns: 0,
            most_behind_ns: 0,
        };
        let mut joined_count = 0;
        let mut own_waits_ns = 0;
        for sample in samples {
            // `joined` holds the shortest and the longest time that any rank spent in this collective. A collective
            // ends on all ranks together. So the shortest time is that of the last rank to arrive, and is pure
            // transfer, and the longest is that of the first.
            let Some(joined) = joins.exact(kind, sample.sequence) else { continue };
            joined_count += 1;
            own_waits_ns += u128::from(sample.time.saturating_sub(joined.shortest_ns));
            let behind_ns = u128::from(joined.longest_ns.saturating_sub(sample.time));
            own.behind_ns += behind_ns;
            own.most_behind_ns = own.most_behind_ns.max(behind_ns);
            // Every member of the communicator has timed this collective. Only the rank that arrived last records its
            // transfer time and its waiting, so that they count once when all ranks' results are merged.
            if joins.last_rank(&joined) == timed.rank {
                partial.transfers.push(Moved { size: joined.size(), time_ns: joined.shortest_ns });
                partial.waited_ns += u128::from(joined.longest_ns - joined.shortest_ns);
            }
        }
        own.wait_ns = own_waits_ns.checked_div(joined_count).map(|mean| mean as u64);
        partial.ranks.push(own);
        partial
    }

    /// Collects the kernels, sizes, call sites, layers and NCCL's choices of algorithm from one rank's timed launches.
    fn describe(timed: &Timed, samples: &[&Sample]) -> PartialTiming {
        // Collect the distinct entries of `timed.kinds` (each a kernel, a call site and so on) that these NCCL launches
        // refer to. Consecutive launches with the same entry are taken as one, which saves insertions into the set.
        let numbers: BTreeSet<_> = samples.chunk_by(|one, next| one.kind == next.kind).map(|run| run[0].kind).collect();
        let kinds = || numbers.iter().map(|number| &timed.kinds[*number as usize]);
        // A site that has made next to none of the launches, as one of the start-up has, is not the recurring call's.
        let with_a_site = samples.iter().filter(|sample| timed.kind_of(sample).site.is_some());
        let mut counts = BTreeMap::<u32, usize>::new();
        with_a_site.for_each(|sample| *counts.entry(sample.kind).or_default() += 1);
        let most = counts.values().copied().max().unwrap_or(0);
        counts.retain(|_, count| *count * RARE_SITE_RATIO >= most);
        let sites = counts.keys().filter_map(|kind| timed.kinds[*kind as usize].site.clone()).collect();
        let layers = BTreeSet::from_iter(samples.iter().filter_map(|sample| sample.layer));
        let layers = layers.into_iter().filter_map(|number| timed.layer(Some(number))).collect();
        let mut facts = CallFacts { sites, layers, ..CallFacts::default() };
        // The algorithm, protocol and channel count that NCCL usually chooses for this call are found from an evenly
        // spaced subset of its launches, because comparing them is slow. The list of all that it has ever chosen,
        // `facts.choices`, still covers every launch.
        let some = samples.iter().step_by(samples.len().div_ceil(SAMPLES_FOR_THE_CHOICE));
        facts.set_choices(some.filter_map(|sample| Some((sample.size, timed.kind_of(sample).choice.as_ref()?))));
        facts.choices.extend(kinds().filter_map(|kind| kind.choice.clone()));
        PartialTiming {
            kernels: kinds().filter(|kind| !kind.graph).map(|kind| kind.kernel.clone()).collect(),
            sizes: SizeRange::of(samples.iter().filter_map(|sample| sample.size)),
            first_sizes: SizeRange::of(samples.iter().filter_map(|sample| sample.extra.as_ref()?.first_size)),
            facts,
            ..PartialTiming::default()
        }
    }

    /// Adds what another rank has timed of the same recurring call.
    pub fn merge(&mut self, mut other: PartialTiming) {
        if self.ranks.is_empty() {
            *self = other;
            return;
        }
        self.kernels.append(&mut other.kernels);
        // Widen the call's range of message sizes to include the other rank's. The median size is left as it is.
        self.sizes.widen(other.sizes);
        self.first_sizes.widen(other.first_sizes);
        self.facts.merge(other.facts);
        self.ranks.append(&mut other.ranks);
        self.transfers.append(&mut other.transfers);
        self.waited_ns += other.waited_ns;
        self.share_of_step.merge(other.share_of_step);
        self.has_only_first_use |= other.has_only_first_use;
    }

    /// The ranks that steadily arrive late at this recurring collective, each with the `share` of all waiting during
    /// which it had not arrived. Empty if too few occurrences (`transfers`) were timed on all ranks. Each rank shares
    /// its time-sliced GPU with up to `other_processes`.
    fn late_ranks(&self, other_processes: usize) -> Vec<LateRank> {
        if self.transfers.len() < FEWEST_OCCURRENCES {
            return Vec::new();
        }
        let occurrences = self.transfers.len() as f64;
        let mean_transfer_ns = self.transfers.iter().map(|moved| moved.time_ns as f64).sum::<f64>() / occurrences;
        // No rank is called late for this collective if its peers' waiting is small compared with the transfer time, or
        // if the time slices of other processes on a shared GPU could explain that waiting.
        let noise = Noise {
            negligible_ns: LEAST_WAIT_SHARE * mean_transfer_ns,
            turns: TURNS_IN_ONE_WAIT * other_processes as f64,
        };
        // In each occurrence of this collective, ranks wait from the first rank's arrival to the last one's. A rank is
        // late if that waiting, summed over all occurrences, is more than noise, and for most of it this rank had not
        // arrived. Its single worst delay is subtracted from both sums, so that one hiccup does not make it late.
        let is_late = |rank: &&RankTiming| {
            let waited_ns = self.waited_ns.saturating_sub(rank.most_behind_ns) as f64;
            let missing_ns = (rank.behind_ns - rank.most_behind_ns) as f64;
            waited_ns > noise.floor_ns() * occurrences && lateness::is_steady(missing_ns, waited_ns)
        };
        let late =
            |rank: &RankTiming| LateRank { rank: rank.rank, share: rank.behind_ns as f64 / self.waited_ns as f64 };
        self.ranks.iter().filter(is_late).map(late).collect()
    }

    fn late_ranks_in(&self, job: &Job) -> Vec<LateRank> {
        let ranks = self.ranks.iter().filter_map(|timing| job.rank(timing.rank));
        self.late_ranks(ranks.map(|rank| rank.gpu.other_processes).max().unwrap_or(0))
    }

    /// Several ranks may seem late for a kernel whose peers are only assumed. Some of them may really belong to another
    /// set, in which nobody waits. If `series` is such a case, returns one of those ranks.
    pub fn doubtfully_late(&self, series: &GroupSeries, job: &Job) -> Option<RankId> {
        job.group_by_id(self.ranks.first()?.rank, series.comm_id).filter(|it| it.membership == Membership::Assumed)?;
        self.late_ranks_in(job).get(1).map(|late| late.rank)
    }

    /// Completes the timing of the recurring call `series`. A rank is called late only if it `may_be_late`: a rank that
    /// is late here because it has waited elsewhere is not to blame.
    pub fn finish(mut self, series: GroupSeries, job: &Job, may_be_late: impl Fn(RankId) -> bool) -> Timing {
        self.ranks.sort_by_key(|timing| timing.rank);
        // The key that identifies this recurring call includes a communicator's number, but each rank numbers its
        // communicators differently. We use the number that the lowest rank has for it.
        let key = series.key.on_comm(self.ranks[0].comm);
        let gpus = || self.ranks.iter().filter_map(|timing| job.rank(timing.rank)).map(|rank| rank.gpu);
        let mut late_ranks = self.late_ranks_in(job);
        late_ranks.retain(|late| may_be_late(late.rank));
        let transfer_ns = median(self.transfers.iter().map(|moved| moved.time_ns));
        let mut kernels = Vec::from_iter(self.kernels.iter().map(|name| KernelName::new(name)));
        kernels.sort_by(|one, other| one.demangled.cmp(&other.demangled));
        kernels.dedup_by(|one, other| one.demangled == other.demangled);
        let flags = [
            (TimingFlag::Graph, key.launch.is_graph()),
            (TimingFlag::MixedGroup, key.launch.is_mixed && !key.launch.is_graph()),
            (TimingFlag::IncludesWaiting, transfer_ns.is_none()),
            (TimingFlag::FirstUse, self.has_only_first_use),
            (TimingFlag::SharedGpu, gpus().any(|gpu| gpu.is_shared)),
            (
                TimingFlag::AlsoComputes,
                kernels.iter().filter_map(|it| it.family).any(|it| it.computing != Computing::Nothing),
            ),
        ];
        Timing {
            key,
            comm_id: series.comm_id,
            calls: self.calls,
            sizes: self.sizes,
            kernels,
            facts: CallFacts { group: job.group_by_id(self.ranks[0].rank, series.comm_id).cloned(), ..self.facts },
            transfer_ns,
            bandwidth: Bandwidth::of(&key, self.transfers.into_iter()),
            late_ranks,
            flags: flags.into_iter().filter(|(_, holds)| *holds).map(|(flag, _)| flag).collect(),
            ranks: self.ranks,
            first_sizes: self.first_sizes,
            share_of_step: self.share_of_step,
        }
    }
}

#[cfg(test)]
mod tests {
    use rangeshim_protocol::times::LaunchKind;

    use super::*;
    use crate::job::tests::record;

    /// The late rank, where rank 1 takes 2.4 ms for each all-reduce and rank 0 as long as `first_ranks_ns` says.
    fn late_among(first_ranks_ns: impl Fn(u64) -> u64, processes_on_the_gpu: u32, suspect: Option<u32>) -> Option<u32> {
        let kind = serde_json::json!({
            "call": {"op": "AllReduce", "size": 4096, "nranks": 2, "comm": 0},
            "comm_id": 0, "calls": 1, "mixed": false, "graph": false, "kernel": "",
        });
        let kind: LaunchKind = serde_json::from_value(kind).unwrap();
        let ranks = [0, 1].map(|number| {
            let time = |sequence| if number == 0 { first_ranks_ns(sequence) } else { 2_400_000 };
            let samples = (0..8).map(|sequence| Sample { sequence, time: time(sequence), ..Sample::default() });
            Timed {
                rank: RankId { world: 0, number },
                kinds: vec![kind.clone()],
                samples: samples.collect(),
                ..Timed::default()
            }
        });
        let mut joins = Joins::default();
        ranks.iter().for_each(|timed| joins.add(timed));
        let series = ranks[0].series()[0].0;
        let mut partial = PartialTiming::default();
        for timed in &ranks {
            partial.merge(PartialTiming::of(
                timed,
                &series.key,
                &Vec::from_iter(&timed.samples),
                &joins,
                ShareOfStep::default(),
            ));
        }
        let on_one_gpu = (0..processes_on_the_gpu).map(|number| {
            let mut record = record(number, Some(4), &[], 5);
            record.journal.gpu = Some(1);
            record.journal.origin.pid = number;
            record
        });
        let may_be_late = |rank: RankId| suspect.is_none_or(|suspect| suspect == rank.number);
        partial.finish(series, &Job::new(on_one_gpu.collect()), may_be_late).latest_rank().map(|late| late.rank.number)
    }

    fn late(first_ranks_ns: u64, processes_on_the_gpu: u32) -> Option<u32> {
        late_among(|_| first_ranks_ns, processes_on_the_gpu, None)
    }

    #[test]
    fn neither_one_slow_sample_nor_a_victim_is_late() {
        let slow_in = |slow: &'static [u64]| |sequence| if slow.contains(&sequence) { 900_000_000 } else { 2_400_000 };
        assert_eq!([late_among(slow_in(&[3]), 1, None), late_among(slow_in(&[3, 6]), 1, None)], [None, Some(1)]);
        assert_eq!([1, 7].map(|suspect| late_among(|_| 9_000_000, 1, Some(suspect))), [Some(1), None]);
    }

    #[test]
    fn waiting_for_a_turn_on_a_shared_gpu_makes_nobody_late() {
        assert_eq!([late(4_500_000, 1), late(4_500_000, 2)], [Some(1), None]);
        assert_eq!([late(9_000_000, 2), late(9_000_000, 4)], [Some(1), None]);
        assert_eq!(late(52_800_000, 4), Some(1));
    }
}
