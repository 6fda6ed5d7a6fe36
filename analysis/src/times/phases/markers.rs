//! Finds a *marker*: a launch that comes once in each step, so that its ends can cut a rank's time into steps.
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
//! A step may have no launch that comes only once, such as a pipeline's three sends and then three receives. So a marker
//! may also be a launch that another kind of launch follows: here the receive before a send.

use std::collections::BTreeMap;
use std::ops::Range;

use rangeshim_protocol::Op;
use rangeshim_protocol::times::Sample;
use rangeshim_timeline::median;
use rangeshim_timeline::steps::tokens;
use rustc_hash::FxHashMap;

use crate::thresholds::*;
use crate::times::timed::Timed;

/// One timed launch, with what tells it from launches of other kinds.
#[derive(Clone, Copy)]
pub struct Launch {
    pub start: i64,
    pub end: i64,
    pub op: Op,
    pub size: u64,
    /// Stands for the op, the communicator and the peer.
    call: u32,
    thread: u32,
    /// Stands for the call's site. It is equal for all launches unless nearly all have a site.
    site: u32,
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
        call: calls[sample.kind as usize],
        thread: timed.kind_of(sample).thread,
        site: if has_sites { sites[sample.kind as usize] } else { 0 },
        is_taken: false,
    };
    let mut launches = Vec::from_iter(samples.iter().map(launch));
    launches.sort_by_key(|launch| launch.start);
    launches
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
    occurrences: usize,
    /// Whether its launches are told from others of their kind by the launch that follows.
    needs_the_next: bool,
    /// The time that the regular gaps cover, leaving out whatever has made a few of them longer.
    pub covered_ns: f64,
}

impl Marker {
    /// The indices of the launches in the middle one of the marker's steps, which stands for all.
    fn middle_step(&self) -> Range<usize> {
        self.gaps[self.gaps.len() / 2].clone()
    }

    /// Whether the launch with the index `at` lies in one of the marker's regular gaps.
    fn covers(&self, at: usize) -> bool {
        self.gaps.get(self.gaps.partition_point(|gap| gap.end <= at)).is_some_and(|gap| gap.start <= at)
    }
}

/// The best marker among the `launches` that no phase has taken yet.
///
/// A training step reduces its gradients, so the rarest such reduction that covers most time is preferred. Otherwise it
/// is the most frequent launch that does, since a rarer one is as likely to be the logging of many steps.
pub fn best(launches: &[Launch]) -> Option<Marker> {
    let candidates = candidates(launches);
    let covering_most = |markers: &[&Marker]| markers.iter().map(|it| it.covered_ns).fold(0.0, f64::max);
    let all = Vec::from_iter(&candidates);
    let least_ns = NEARLY_AS_MUCH_COVERED * covering_most(&all);
    let most_frequent =
        all.iter().filter(|it| it.covered_ns >= least_ns).min_by_key(|it| (it.launches, it.needs_the_next))?;

    // A reduction that logging follows would make a step of many.
    let reductions = Vec::from_iter(candidates.iter().filter(|it| it.reduces_gradients && !it.needs_the_next));
    let least_ns = NEARLY_AS_MUCH_COVERED * covering_most(&reductions);
    // A marker misses up to a step at each end of the record, which counts for more the rarer it is.
    let covers_enough = |it: &&&Marker| it.covered_ns + it.step_ns as f64 >= least_ns;
    let rarest = reductions.iter().filter(covers_enough).max_by_key(|it| (it.launches, it.gaps.len()));
    Some(match rarest {
        Some(inner) if is_a_layer_of(inner, most_frequent, launches) => {
            Marker { reduces_gradients: true, ..(*most_frequent).clone() }
        }
        Some(rarest) => (*rarest).clone(),
        None => {
            let step = &launches[most_frequent.middle_step()];
            let largest = launches.iter().filter(|it| it.op.reduces()).map(|it| it.size).max().unwrap_or(0);
            let reduces_gradients = step.iter().any(|it| it.op.reduces() && !is_small(it.size, largest));
            Marker { reduces_gradients, ..(*most_frequent).clone() }
        }
    })
}

/// Whether the gaps of the marker `inner` are only the layers of the longer steps of `outer`. The other reading is that
/// they are steps themselves, which logging or an evaluation interrupts once in each step of `outer`.
fn is_a_layer_of(inner: &Marker, outer: &Marker, launches: &[Launch]) -> bool {
    let example = launches[inner.gaps[0].start];
    let step = &launches[outer.middle_step()];
    let alike = || step.iter().filter(|launch| launch.call == example.call && !is_small(launch.size, example.size));
    let least_ns = NEARLY_AS_MUCH_COVERED * outer.covered_ns;
    // Pauses that are frequent lengthen most of the steps of `outer`, but not the median one of `inner`.
    let with_pauses_ns: f64 = inner.gaps.iter().map(|gap| time_of(launches, gap) as f64).sum();
    let leaves_time_out = with_pauses_ns < least_ns;

    // Logging adds only small launches, and an evaluation comes neither within a second nor within a few steps.
    let has_other_work = outer.middle_step().any(|at| !inner.covers(at) && !is_small(launches[at].size, example.size));
    let is_interrupted_too_soon =
        has_other_work && outer.step_ns < SHORTEST_TIME_BETWEEN_EVALUATIONS_NS && outer.launches > inner.launches;
    let are_too_few_for_steps = alike().count() < FEWEST_STEPS_BETWEEN_EVALUATIONS && leaves_time_out;
    let is_too_brief_for_a_phase = with_pauses_ns < LEAST_PHASE_SHARE * outer.covered_ns;

    // Under tensor parallelism one all-reduce follows another, from both passes and with no evaluation between them.
    let is_lone = inner.launches == 1 && inner.covered_ns < least_ns;
    let has_two_origins = alike().any(|launch| (launch.thread, launch.site) != (example.thread, example.site));
    let has_an_evaluation = step.len() - alike().count() >= FEWEST_LAUNCHES_OF_AN_EVALUATION;
    let is_tensor_parallel = is_lone && (has_two_origins || (!has_an_evaluation && leaves_time_out));

    is_interrupted_too_soon || are_too_few_for_steps || is_too_brief_for_a_phase || is_tensor_parallel
}

/// The time from the end of the launch that begins `gap` to the end of the one that ends it.
fn time_of(launches: &[Launch], gap: &Range<usize>) -> u64 {
    launches[gap.end].end.saturating_sub(launches[gap.start].end).max(0) as u64
}

fn is_small(size: u64, beside: u64) -> bool {
    size < beside / SMALL_LAUNCH_RATIO
}

/// Each kind of launch that has regular gaps. Launches are sorted into kinds in several ways, since sizes, threads and
/// sites each tell the launches of a step apart in some jobs, and vary by chance in others.
fn candidates(launches: &[Launch]) -> Vec<Marker> {
    let mut kinds = FxHashMap::<_, Vec<usize>>::default();
    for (at, launch) in launches.iter().enumerate().filter(|(_, launch)| !launch.is_taken) {
        for size in [None, Some(launch.size)] {
            for origin in [(None, None), (Some(launch.thread), None), (None, Some(launch.site))] {
                kinds.entry((launch.call, size, origin, None)).or_default().push(at);
            }
        }
        if let Some(next) = launches.get(at + 1).filter(|next| next.call != launch.call) {
            kinds.entry((launch.call, None, (None, None), Some(next.call))).or_default().push(at);
        }
    }
    let kinds = kinds.into_iter().map(|((_, size, _, next), places)| (places, next.is_some(), size.is_some()));
    let mut kinds = Vec::from_iter(kinds.filter(|(places, ..)| places.len() > FEWEST_REGULAR_GAPS));
    // Where two ways of sorting give the same launches, the plainer one stays.
    kinds.sort_unstable();
    kinds.dedup_by(|one, other| one.0 == other.0);
    let mut counts = LaunchCounts::of(launches);
    let marker = |(places, needs_the_next, is_by_size): (Vec<usize>, bool, bool)| {
        Some(Marker { needs_the_next, ..counts.marker(&places, is_by_size || needs_the_next)? })
    };
    kinds.into_iter().filter_map(marker).collect()
}

/// Counts the launches in any gap quickly.
struct LaunchCounts<'a> {
    launches: &'a [Launch],
    /// Half of all reduced bytes are in reductions of this size or more.
    large_reduction: u64,
    /// For each index into `launches`, how many earlier launches are already part of some phase's steps.
    taken_before: Vec<u32>,
    /// Running counts of the launches that are not small beside a size, keyed by that size, which is a power of two.
    /// Each list says, for each index into `launches`, how many such launches come before it.
    large_before: BTreeMap<u64, Vec<u32>>,
}

/// For each index up to the number of `launches`, how many before it are `counted`.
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
    /// random sizes some recur at nearly equal gaps by chance, so a kind that `is_by_size` must be more exact.
    fn marker(&mut self, places: &[usize], is_by_size: bool) -> Option<Marker> {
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
        let slack = (usual_large / GAP_SLACK_PART).min(if is_by_size { GAP_SLACK_BY_SIZE } else { usize::MAX });
        let slack_of_all = (usual_all / GAP_SLACK_PART).max(MOST_LOGGING_LAUNCHES);
        gaps.retain(|gap| {
            large_in(gap).abs_diff(usual_large) <= slack && gap.len().abs_diff(usual_all) <= slack_of_all
        });
        // Logging takes little time. Small launches that come with a long delay are the end of something larger.
        let typical_ns =
            |is_longer: bool| median(gaps.iter().filter(|it| (it.len() > usual_all) == is_longer).map(time_of));
        if usual_large == 1 && typical_ns(true) > typical_ns(false).map(|time| time.saturating_mul(LOGGING_STEP_RATIO))
        {
            gaps.retain(|gap| gap.len() <= usual_all);
        }
        let step_ns = median(gaps.iter().map(time_of))?;
        let marker = Marker {
            reduces_gradients: launches[places[0]].op.reduces() && !is_small(size, self.large_reduction),
            step_ns,
            covered_ns: gaps.iter().map(|gap| time_of(gap).min(step_ns)).fold(0, u64::saturating_add) as f64,
            launches: median(gaps.iter().map(Range::len))?,
            occurrences: places.len(),
            needs_the_next: false,
            gaps,
        };
        let is_mostly_regular = 2 * marker.gaps.len() >= marker.occurrences;
        (marker.gaps.len() >= FEWEST_REGULAR_GAPS && is_mostly_regular).then_some(marker)
    }
}
