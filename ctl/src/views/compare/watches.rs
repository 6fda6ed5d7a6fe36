//! Says what changed between two runs of `explain`.
//!
//! Both watch about equally long, so a cause's total time says little, and so does its share: mending one cause raises
//! the shares of all others. So each run's watched time is divided by its number of steps:
//!
//! ```text
//!             watched   steps   a step   host            compute
//! other run   20 s      200     100 ms   80%, or 80 ms   20%, or 20 ms
//! this run    20 s      800     25 ms    20%, or 5 ms    80%, or 20 ms    only the host's time has changed
//! ```
//!
//! That mean includes pauses and the time between steps, which a median would hide. Shares are compared only if the
//! runs have no kind of step in common.

use std::collections::{BTreeMap, BTreeSet};

use rangeshim_analysis::report::Report;
use rangeshim_analysis::times::{Cause, CauseKind, PhaseKind, Watch};

use crate::base::output::time;
use crate::views::words::numbers::share;
use crate::views::words::{Names, causes};

/// A difference under this share of the larger value is not called a change, since two runs of one job differ too.
pub const LEAST_CHANGE: f64 = 0.05;
/// The summary names at most this many causes or figures.
pub const MOST_CHANGES_TOLD: usize = 3;

/// What is compared of one run's watch.
#[derive(Clone, Default)]
pub struct WatchedRun {
    watched_ns: u64,
    ranks: usize,
    includes_traced_steps: bool,
    /// The phase that takes most time comes first.
    phases: Vec<Phase>,
    /// The causes, by the names of their kinds.
    causes: BTreeMap<&'static str, WatchedCause>,
}

#[derive(Clone, Default)]
struct Phase {
    name: String,
    is_training: bool,
    /// How many NCCL launches one step has.
    launches: usize,
    steps: u64,
    median_ns: u64,
}

#[derive(Clone, Default)]
struct WatchedCause {
    title: &'static str,
    share: f64,
    /// The ranks and the line behind the cause, as in `rank 1, at train.py:4`. It is empty if there are none.
    culprit: String,
}

impl WatchedRun {
    /// `None` unless `report` is of a run of `explain`.
    pub fn of(report: &Report) -> Option<WatchedRun> {
        let watch = report.times.watch.as_ref()?;
        let Watch { watched_ns, includes_traced_steps, phases, .. } = watch;
        let causes = watch.causes_by_kind();
        let names = Names::of(&report.job);
        let phases = phases.iter().filter(|phase| phase.watched_count > 0).map(|phase| Phase {
            name: causes::phase_name(phase),
            is_training: phase.kind == PhaseKind::Training,
            launches: phase.launches,
            steps: phase.watched_count,
            median_ns: phase.median_ns,
        });
        Some(WatchedRun {
            watched_ns: *watched_ns,
            ranks: report.job.current_ranks().count(),
            includes_traced_steps: *includes_traced_steps,
            phases: phases.collect(),
            causes: causes.iter().map(|it| (causes::kind_name(&it.kind), WatchedCause::of(it, names))).collect(),
        })
    }

    fn share_of(&self, kind: &str) -> f64 {
        self.causes.get(kind).map_or(0.0, |cause| cause.share)
    }
}

impl WatchedCause {
    fn of(cause: &Cause, names: Names) -> WatchedCause {
        let blames_ranks = matches!(cause.kind, CauseKind::Straggler | CauseKind::Pause { .. });
        let ranks = blames_ranks.then(|| causes::some_ranks(&cause.ranks, names));
        let line = cause.lines.first().map(|first| causes::place(&first.line));
        let culprit = Vec::from_iter(ranks.into_iter().chain(line)).join(", ");
        WatchedCause { title: causes::title(&cause.kind), share: cause.share, culprit }
    }
}

/// The watches of two runs. In each pair here, the first is this run's and the second is the other run's.
pub struct Watches {
    runs: [WatchedRun; 2],
    /// The phase by whose steps each run's time is divided. `None` if the runs have none in common.
    phases: Option<[Phase; 2]>,
}

impl Watches {
    pub fn new(run: WatchedRun, other: WatchedRun) -> Watches {
        let pairs = run.phases.iter().flat_map(|own| other.phases.iter().map(move |others| [own, others]));
        // Prefer training, then steps that look alike, and then the phase that takes most time.
        let best = pairs
            .filter(|[own, others]| own.name == others.name)
            .min_by_key(|[own, others]| (!own.is_training, own.launches != others.launches));
        Watches { phases: best.map(|pair| pair.map(Phase::clone)), runs: [run, other] }
    }

    /// Each run's watched time, divided by its number of steps.
    pub fn mean_step_ns(&self) -> Option<[f64; 2]> {
        let phases = self.phases.as_ref()?;
        Some([0, 1].map(|at| self.runs[at].watched_ns as f64 / phases[at].steps as f64))
    }

    /// For each kind of cause, its nanoseconds a step in each run, or its shares if there is no [`Self::mean_step_ns`].
    pub fn causes(&self) -> BTreeMap<&'static str, [f64; 2]> {
        let wholes = self.wholes();
        let kinds = self.runs.iter().flat_map(|run| run.causes.keys().copied());
        kinds.map(|kind| (kind, [0, 1].map(|at| wholes[at] * self.runs[at].share_of(kind)))).collect()
    }

    /// What each run's [`Self::causes`] add up to.
    fn wholes(&self) -> [f64; 2] {
        self.mean_step_ns().unwrap_or([1.0; 2])
    }

    /// The sentences that say what changed: the step's time, the causes that changed most, and any doubts.
    pub fn sentences(&self) -> Vec<String> {
        let [whole, other_whole] = self.wholes();
        let least_told = LEAST_CHANGE * whole.max(other_whole);
        let size_of = |[own, other]: &[f64; 2]| (own - other).abs();
        let mut changed = Vec::from_iter(self.causes().into_iter().filter(|(_, pair)| size_of(pair) >= least_told));
        changed.sort_by(|(_, one), (_, other)| size_of(other).total_cmp(&size_of(one)));

        let mut all = vec![self.step_sentence(changed.is_empty())];
        all.extend(changed.iter().take(MOST_CHANGES_TOLD).map(|(kind, pair)| self.cause_sentence(kind, *pair)));
        all.extend(self.how_it_was_measured());
        all
    }

    fn step_sentence(&self, are_causes_alike: bool) -> String {
        let Some([now, before]) = self.mean_step_ns() else {
            let alike = if are_causes_alike { " Their shares hardly differ." } else { "" };
            return format!("Cannot tell which run is faster: they have no kind of step in common.{alike}");
        };
        let times = format!("{} in the other run, and takes {} in this one", time(before as u64), time(now as u64));
        let is_alike = (now - before).abs() < LEAST_CHANGE * now.max(before);
        match now / before {
            _ if is_alike && are_causes_alike => format!("The runs hardly differ. A step took {times}."),
            _ if is_alike => format!("A step took {times}: about as long, but the time is spent differently."),
            ratio @ 2.0.. => format!("A step took {times}: {ratio:.1} times as long."),
            ratio @ 1.0.. => format!("A step took {times}: {} more time.", share(ratio - 1.0)),
            ratio @ 0.5.. => format!("A step took {times}: {} less time.", share(1.0 - ratio)),
            ratio => format!("A step took {times}: {:.1} times as fast.", 1.0 / ratio),
        }
    }

    fn cause_sentence(&self, kind: &str, [now, before]: [f64; 2]) -> String {
        // The culprit is named from the run in which the cause is larger.
        let (run, direction, whose) =
            if now > before { (&self.runs[0], "more", "This run") } else { (&self.runs[1], "less", "The other run") };
        let WatchedCause { title, culprit, .. } = &run.causes[kind];
        let culprit = if culprit.is_empty() { String::new() } else { format!(" {whose}: {culprit}.") };
        if self.phases.is_none() {
            return format!("{title}: from {} of the time to {}.{culprit}", share(before), share(now));
        }
        let shown = |time_ns: f64| if time_ns == 0.0 { "none".into() } else { time(time_ns as u64) };
        let difference = shown((now - before).abs());
        format!("{title}: {difference} {direction} per step, from {} to {}.{culprit}", shown(before), shown(now))
    }

    /// What the times are means of, and each way in which the two runs' steps may not be the same work.
    fn how_it_was_measured(&self) -> Vec<String> {
        let Some([phase, other_phase]) = &self.phases else { return Vec::new() };
        let [run, other] = &self.runs;
        let mut all = vec![format!(
            "These are means over {} and {} steps of {}, including pauses and the time between steps. The medians are \
             {} and {}.",
            other_phase.steps,
            phase.steps,
            phase.name,
            time(other_phase.median_ns),
            time(phase.median_ns),
        )];
        let mut doubt_if_unequal = |what: &str, before: usize, now: usize| {
            if before != now {
                all.push(format!("The {what} went from {before} to {now}, so check that a step does the same work."));
            }
        };
        doubt_if_unequal("number of ranks", other.ranks, run.ranks);
        doubt_if_unequal("NCCL launches in a step", other_phase.launches, phase.launches);
        for (one, another, which) in [(run, other, "this run"), (other, run, "the other run")] {
            let names = one.phases.iter().map(|phase| phase.name.as_str());
            let only_here = BTreeSet::from_iter(names.filter(|name| another.phases.iter().all(|it| it.name != *name)));
            if !only_here.is_empty() {
                all.push(format!("Only the mean of {which} includes {}.", Vec::from_iter(only_here).join(" and ")));
            }
            if one.includes_traced_steps && !another.includes_traced_steps {
                all.push(format!("Only the mean of {which} includes traced steps, which tracing slows."));
            }
        }
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A watch of 20 s with so many steps of training, whose median is 20 ms, and with causes of these shares.
    fn run(steps: u64, shares: &[(&'static str, f64)]) -> WatchedRun {
        let training = Phase { name: "training".into(), is_training: true, launches: 2, steps, median_ns: 20_000_000 };
        let cause = |&(title, share): &(&'static str, f64)| {
            let culprit = if title == "pause" { "rank 1, at train.py:4" } else { "" };
            (title, WatchedCause { title, share, culprit: culprit.into() })
        };
        WatchedRun {
            watched_ns: 20_000_000_000,
            phases: vec![training],
            causes: shares.iter().map(cause).collect(),
            ..WatchedRun::default()
        }
    }

    #[test]
    fn a_cause_whose_share_changes_only_because_another_has_gone_is_not_named() {
        let watches = Watches::new(run(1000, &[("compute", 1.0)]), run(250, &[("pause", 0.75), ("compute", 0.25)]));
        assert_eq!(watches.causes(), BTreeMap::from([("compute", [20e6, 20e6]), ("pause", [0.0, 60e6])]));
        assert_eq!(
            watches.sentences(),
            [
                "A step took 80.0ms in the other run, and takes 20.0ms in this one: 4.0 times as fast.",
                "pause: 60.0ms less per step, from 60.0ms to none. The other run: rank 1, at train.py:4.",
                "These are means over 250 and 1000 steps of training, including pauses and the time between steps. The \
                 medians are 20.0ms and 20.0ms.",
            ]
        );
    }

    #[test]
    fn the_largest_change_comes_first() {
        let now = run(500, &[("compute", 0.375), ("host", 0.625)]);
        assert_eq!(
            Watches::new(now, run(800, &[("compute", 0.75), ("host", 0.25)])).sentences()[..3],
            [
                "A step took 25.0ms in the other run, and takes 40.0ms in this one: 60% more time.",
                "host: 18.8ms more per step, from 6.2ms to 25.0ms.",
                "compute: 3.8ms less per step, from 18.8ms to 15.0ms.",
            ]
        );
    }

    #[test]
    fn runs_hardly_differ_only_if_their_causes_are_alike_too() {
        let first = |shares| Watches::new(run(1000, shares), run(990, &[("compute", 1.0)])).sentences().remove(0);
        let times = "A step took 20.2ms in the other run, and takes 20.0ms in this one";
        assert_eq!(first(&[("compute", 0.98), ("host", 0.02)]), format!("The runs hardly differ. {times}."));
        assert_eq!(
            first(&[("compute", 0.5), ("host", 0.5)]),
            format!("{times}: about as long, but the time is spent differently.")
        );
    }

    #[test]
    fn with_no_step_in_common_only_shares_are_compared() {
        let stepless = WatchedRun { phases: Vec::new(), ..run(1, &[("compute", 0.25), ("host", 0.75)]) };
        assert_eq!(
            Watches::new(stepless, run(1000, &[("compute", 1.0)])).sentences(),
            [
                "Cannot tell which run is faster: they have no kind of step in common.",
                "compute: from 100% of the time to 25%.",
                "host: from 0% of the time to 75%.",
            ]
        );
    }

    #[test]
    fn steps_of_training_are_compared_and_what_differs_around_them_is_told() {
        let mut now = run(500, &[("compute", 1.0)]);
        now.phases[0].launches = 8;
        now.phases.insert(0, Phase { name: "evaluation".into(), steps: 3000, ..Phase::default() });
        let watches = Watches::new(now, run(1000, &[("compute", 1.0)]));
        assert_eq!(watches.mean_step_ns(), Some([40e6, 20e6]));
        assert_eq!(
            watches.sentences()[3..],
            [
                "The NCCL launches in a step went from 2 to 8, so check that a step does the same work.",
                "Only the mean of this run includes evaluation.",
            ]
        );
    }
}
