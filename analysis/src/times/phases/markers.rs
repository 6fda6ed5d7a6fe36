//! Finds *markers*: launches that may come once in each step, so that their ends can cut a rank's time into steps.
//!
//! Launches are counted, and their order is not compared. Streams overtake each other, experts omit transfers, and
//! logging adds a few calls now and then, so no two steps need be equal. A gap between two launches of one kind is
//! *regular* if it holds about as many other launches as most of its gaps do. Take steps of three layers (`g r`) and a
//! reduce-scatter of the embedding (`R`), of which every tenth also logs its loss (`l`):
//!
//! ```text
//! launches   g r g r g r R   g r g r g r R l   g r g r g r R   …
//!
//! kind   its regular gaps                     cover
//! r      from one layer to the next           the backward passes
//! R      all, since `l` moves next to nothing  all the time: the marker
//! l      all                                  all the time, but it reduces no gradients
//! ```
//!
//! A step may have no launch that comes only once, such as a pipeline's three sends and then three receives. So a
//! marker may also be the last of each run of one kind: here the third receive.

use std::collections::BTreeMap;
use std::iter::successors;
use std::ops::Range;

use rangeshim_protocol::Op;
use rangeshim_protocol::hosts::HostSample;
use rangeshim_protocol::times::Sample;
use rangeshim_timeline::median;
use rangeshim_timeline::steps::tokens;
use rustc_hash::FxHashMap;

use crate::thresholds::*;
use crate::times::host_samples::samples_within;
use crate::times::timed::Timed;

/// One timed launch, with what tells it from launches of other kinds.
#[derive(Clone, Copy)]
pub struct Launch {
    pub start: i64,
    pub end: i64,
    pub op: Op,
    pub size: u64,
    pub is_nccl: bool,
    /// Stands for the op, the communicator and the peer.
    pub call: u32,
    pub thread: u32,
    /// Stands for the call's site. It is equal for all launches unless nearly all have a site.
    pub site: u32,
    /// A running total of the rank's own work up to this launch: its time outside NCCL's kernels, less the time in
    /// which its host was stalled.
    pub worked_ns: u64,
    /// Set once the launch is part of a step of some phase.
    pub is_taken: bool,
}

impl Launch {
    /// Whether `other` is the same call, and neither is small beside the other.
    pub fn is_like(&self, other: &Launch) -> bool {
        self.call == other.call && !is_small(self.size, other.size) && !is_small(other.size, self.size)
    }
}

/// The launches `samples` of the rank `timed`, in the order of their starts.
pub fn launches(timed: &Timed, samples: &[&Sample]) -> Vec<Launch> {
    let calls = tokens(timed.kinds.iter().map(|it| (it.call.op, it.comm_id, it.call.peer, it.graph_kernels)));
    let sites = tokens(timed.kinds.iter().map(|kind| &kind.site));
    let with_a_site = samples.iter().filter(|sample| timed.kind_of(sample).site.is_some()).count();
    let has_sites = with_a_site as f64 >= LEAST_SHARE_WITH_SITES * samples.len() as f64;
    let launch = |sample: &&Sample| Launch {
        start: sample.start,
        end: sample.end(),
        op: timed.kind_of(sample).call.op,
        size: sample.size.unwrap_or(0),
        is_nccl: timed.kind_of(sample).call.is_nccl(),
        call: calls[sample.kind as usize],
        thread: timed.kind_of(sample).thread,
        site: if has_sites { sites[sample.kind as usize] } else { 0 },
        worked_ns: 0,
        is_taken: false,
    };
    let mut launches = Vec::from_iter(samples.iter().map(launch));
    launches.sort_by_key(|launch| launch.start);
    let mut worked_ns = 0u64;
    let mut free_since = launches.first().map_or(0, |launch| launch.start);
    for launch in &mut launches {
        worked_ns = worked_ns.saturating_add(work_ns(&timed.host.samples, free_since..launch.start));
        launch.worked_ns = worked_ns;
        free_since = free_since.max(launch.end);
    }
    launches
}

/// The length of `during`, less the share in which the host's `samples` show an idle GPU and no launches.
fn work_ns(samples: &[HostSample], during: Range<i64>) -> u64 {
    let within = samples_within(samples, &during);
    let stalled = within.iter().filter(|it| it.state.is_gpu_idle == Some(true) && !it.state.is_launching).count();
    (during.end.saturating_sub(during.start) as f64 * (1.0 - stalled as f64 / within.len().max(1) as f64)) as u64
}

#[derive(Clone)]
pub struct Marker {
    /// The marker's regular gaps. Each runs from the index of one of its launches to that of the next.
    pub gaps: Vec<Range<usize>>,
    /// Whether the marker reduces about as much data as the job's largest reductions, as one of gradients does.
    pub reduces_gradients: bool,
    /// The median time of a regular gap.
    pub step_ns: u64,
    /// The median number of launches in a regular gap, the marker's own included.
    pub launches: usize,
    /// The indices of all the marker's launches, whether or not their gaps are regular.
    pub places: Vec<usize>,
    /// Whether its launches are only the last of each run of their kind.
    pub ends_runs: bool,
    /// The time that the regular gaps cover, leaving out whatever has made a few of them longer.
    pub covered_ns: f64,
}

impl Marker {
    /// The gaps that have the usual number of launches, from the middle one on and then from the first. There is one or
    /// more.
    pub fn usual_gaps(&self) -> impl Iterator<Item = Range<usize>> {
        let (earlier, later) = self.gaps.split_at(self.gaps.len() / 2);
        later.iter().chain(earlier).filter(|gap| gap.len() == self.launches).cloned()
    }

    /// Whether two thirds of the marker's gaps are regular, which is more than gaps of random lengths tend to be.
    pub fn is_steady(&self) -> bool {
        3 * self.gaps.len() >= 2 * (self.places.len() - 1)
    }

    /// Whether the marker's size may be one of many random ones, as the lengths of texts are, that has happened to come
    /// at a few equal gaps. That is so if it has few regular gaps, and the launches like it have other sizes in each.
    fn may_recur_by_chance(&self, launches: &[Launch]) -> bool {
        let regular_share = self.gaps.len() as f64 / (self.places.len() - 1) as f64;
        if self.gaps.len() >= FEWEST_GAPS_AMONG_RANDOM_SIZES && regular_share >= LEAST_REGULAR_AMONG_RANDOM_SIZES {
            return false;
        }
        let example = &launches[self.places[0]];
        let sizes_in =
            |gap: &Range<usize>| launches[gap.clone()].iter().filter(|it| it.is_like(example)).map(|it| it.size);
        let repeated = self.gaps.windows(2).filter(|pair| sizes_in(&pair[0]).eq(sizes_in(&pair[1]))).count();
        2 * repeated < self.gaps.len() - 1
    }

    /// The indices of the launches in a step that stands for all.
    pub fn usual_step(&self) -> Range<usize> {
        self.usual_gaps().next().unwrap_or_else(|| self.gaps[0].clone())
    }

    /// The mean time for which the rank works by itself in a usual gap.
    pub fn work_ns(&self, launches: &[Launch]) -> f64 {
        let work_ns = |gap: Range<usize>| (launches[gap.end].worked_ns - launches[gap.start].worked_ns) as f64;
        self.usual_gaps().map(work_ns).sum::<f64>() / self.usual_gaps().count() as f64
    }

    /// The marker without the first of its two or more regular gaps. Its times are still those of all.
    pub fn after_its_first_gap(&self) -> Marker {
        let gaps = self.gaps[1..].to_vec();
        Marker { launches: median(gaps.iter().map(Range::len)).unwrap_or(self.launches), gaps, ..self.clone() }
    }
}

/// The time from the end of the launch that begins `gap` to the end of the one that ends it.
pub fn time_of(launches: &[Launch], gap: &Range<usize>) -> u64 {
    launches[gap.end].end.saturating_sub(launches[gap.start].end).max(0) as u64
}

pub fn is_small(size: u64, beside: u64) -> bool {
    size < beside / SMALL_LAUNCH_RATIO
}

/// Each kind of launch that has regular gaps. Launches are sorted into kinds in several ways, since sizes, threads and
/// sites each tell the launches of a step apart in some jobs, and vary by chance in others.
pub fn candidates(launches: &[Launch]) -> Vec<Marker> {
    let mut kinds = FxHashMap::<_, Vec<usize>>::default();
    for (at, launch) in launches.iter().enumerate().filter(|(_, launch)| !launch.is_taken) {
        for size in [None, Some(launch.size)] {
            for origin in [(None, None), (Some(launch.thread), None), (None, Some(launch.site))] {
                kinds.entry((launch.call, size, origin)).or_default().push(at);
            }
        }
    }
    let sorting = |size: Option<u64>| Sorting { ends_runs: false, by_size: size.is_some() };
    let mut kinds = Vec::from_iter(kinds.into_iter().map(|((_, size, _), places)| (places, sorting(size))));
    // Where two ways of sorting give the same launches, the plainer one stays.
    let tidy = |kinds: &mut Vec<(Vec<usize>, Sorting)>| {
        kinds.retain(|(places, _)| places.len() > FEWEST_REGULAR_GAPS);
        kinds.sort_unstable();
        kinds.dedup_by(|one, other| one.0 == other.0);
    };
    tidy(&mut kinds);
    // Runs can come in runs themselves, as layers do in micro-batches.
    let runs = kinds.iter().flat_map(|(places, sorting)| {
        let all_ends = successors(ends_of_runs(places), |ends| ends_of_runs(ends));
        all_ends.map(|ends| (ends, Sorting { ends_runs: true, ..*sorting }))
    });
    kinds.extend(Vec::from_iter(runs));
    tidy(&mut kinds);
    let mut counts = LaunchCounts::of(launches);
    kinds.into_iter().filter_map(|(places, sorting)| counts.marker(&places, sorting)).collect()
}

/// How the launches of one kind were picked, beyond their call and its origin. The plainer of two ways is the lesser.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Sorting {
    ends_runs: bool,
    by_size: bool,
}

/// Finds the last launch of each run of one kind, such as the third of three sends in a row. `places` are the indices
/// of all launches of that kind. A run ends where the gap to the next is longer than the shortest third of the gaps.
/// Returns `None` if there are too few runs to make a marker.
fn ends_of_runs(places: &[usize]) -> Option<Vec<usize>> {
    let mut gaps = Vec::from_iter(places.windows(2).map(|pair| pair[1] - pair[0]));
    let third = gaps.len() / 3;
    let short = *gaps.select_nth_unstable(third).1;
    let ends = Vec::from_iter(places.windows(2).filter(|pair| pair[1] - pair[0] > short).map(|pair| pair[0]));
    // Gaps that only vary by chance, as the lengths of generated texts do, also have a shortest third, but make no
    // runs.
    let has_equal_gaps = gaps.iter().filter(|gap| **gap == short).count() >= third.max(FEWEST_REGULAR_GAPS + 1);
    (has_equal_gaps && ends.len() > FEWEST_REGULAR_GAPS).then_some(ends)
}

/// Counts the launches in any gap quickly.
struct LaunchCounts<'a> {
    launches: &'a [Launch],
    /// Half of all reduced bytes are in reductions of this size or more.
    large_reduction: u64,
    /// A running count of the launches that are already part of some phase's steps, indexed like `launches`.
    taken_before: Vec<u32>,
    /// Running counts of the launches that are not small beside a size, keyed by that size, which is a power of two.
    /// Each list says, for each index into `launches`, how many such launches come before it.
    large_before: BTreeMap<u64, Vec<u32>>,
}

/// Returns a list whose entry `n` says how many of the first `n` `launches` are `counted`.
fn running_count(launches: &[Launch], counted: impl Fn(&Launch) -> bool) -> Vec<u32> {
    let mut counts = vec![0];
    launches.iter().for_each(|launch| counts.push(counts[counts.len() - 1] + u32::from(counted(launch))));
    counts
}

impl LaunchCounts<'_> {
    fn of(launches: &[Launch]) -> LaunchCounts<'_> {
        let mut sizes = Vec::from_iter(launches.iter().filter(|it| it.op.reduces()).map(|it| u128::from(it.size)));
        sizes.sort_unstable();
        let half = sizes.iter().sum::<u128>() / 2;
        let mut smaller = 0;
        let large_reduction = sizes.into_iter().find(|size| {
            smaller += size;
            smaller >= half
        });
        LaunchCounts {
            launches,
            large_reduction: large_reduction.unwrap_or(0) as u64,
            taken_before: running_count(launches, |launch| launch.is_taken),
            large_before: BTreeMap::new(),
        }
    }

    /// The marker that the launches at the indices `places` make, if enough of their gaps are regular. Among many
    /// random sizes some recur at nearly equal gaps by chance, and so do ends of runs. So the gaps of any `sorting` but
    /// the plain one must be more exact.
    fn marker(&mut self, places: &[usize], sorting: Sorting) -> Option<Marker> {
        let launches = self.launches;
        let size = median(places.iter().map(|at| launches[*at].size))?;
        let scale = 1 << size.max(1).ilog2();
        let large_before =
            self.large_before.entry(scale).or_insert_with(|| running_count(launches, |it| !is_small(it.size, scale)));
        let large_in = |gap: &Range<usize>| (large_before[gap.end] - large_before[gap.start]) as usize;
        let time_of = |gap: &Range<usize>| time_of(launches, gap);

        let mut gaps = Vec::from_iter(places.windows(2).map(|pair| pair[0]..pair[1]));
        gaps.retain(|gap| self.taken_before[gap.start] == self.taken_before[gap.end]);
        let usual_large = median(gaps.iter().map(large_in))?;
        let usual_all = median(gaps.iter().map(Range::len))?;
        let most_slack = if sorting.by_size || sorting.ends_runs { GAP_SLACK_BY_SIZE } else { usize::MAX };
        let slack = (usual_large / GAP_SLACK_PART).min(most_slack);
        let slack_of_all = (usual_all / GAP_SLACK_PART).max(MOST_LOGGING_LAUNCHES);
        gaps.retain(|gap| {
            large_in(gap).abs_diff(usual_large) <= slack && gap.len().abs_diff(usual_all) <= slack_of_all
        });
        let step_ns = median(gaps.iter().map(time_of))?;
        let marker = Marker {
            reduces_gradients: launches[places[0]].op.reduces() && !is_small(size, self.large_reduction),
            step_ns,
            covered_ns: gaps.iter().map(|gap| time_of(gap).min(step_ns)).fold(0, u64::saturating_add) as f64,
            launches: median(gaps.iter().map(Range::len))?,
            places: places.to_vec(),
            ends_runs: sorting.ends_runs,
            gaps,
        };
        // Two runs with a long break after them have one regular gap in two, and are no step.
        let is_mostly_regular = 2 * marker.gaps.len() >= places.len() && (!marker.ends_runs || marker.is_steady());
        let is_regular = marker.gaps.len() >= FEWEST_REGULAR_GAPS && is_mostly_regular;
        (is_regular && !(sorting.by_size && marker.may_recur_by_chance(launches))).then_some(marker)
    }
}
