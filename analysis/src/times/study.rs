//! Takes a run's times through the analysis, and fills in the report's timings, step and stragglers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use petgraph::unionfind::UnionFind;
use rangeshim_protocol::Ranks;
use rangeshim_protocol::trace::Window;

use super::first_look::{FirstLook, Studied, journal_of};
use super::model::Report;
use super::step::{self, Step};
use super::step_selectors::Selectors;
use super::timed_files::TimedFiles;
use super::timings::{Gathered, Timing};
use crate::analysis::times::overview::{Overview, Steps};
use crate::analysis::times::parts::{self, Parts, RankSteps};
use crate::analysis::times::stragglers::{self, FEWEST_STEPS, Findings};
use crate::analysis::times::timed::{SeriesId, Timed};
use crate::rundir::traces;

/// Nobody is named if so large a part of the exposed communication cannot be split into waiting and transfer.
const MOST_UNSPLIT: f64 = 0.1;
const NOT_ALL_TIMED: &str = "not every call of every rank was timed";

impl Report {
    pub(super) fn add_times(&mut self, run: &Path) {
        let (windows, faults) = traces::windows(run);
        self.errors.extend(faults);
        let FirstLook { mut files, overview, studied, steps, unknown } = FirstLook::at_best(run, &self.ranks, windows);
        self.window.clone_from(&files.window);

        let (mut series, mut ranks) = (BTreeMap::<SeriesId, Gathered>::new(), Vec::new());
        files.second_look(
            |timed| {
                digest(&timed, &overview, steps.as_ref().filter(|_| studied.as_ref().is_some_and(|it| it.has(&timed))))
            },
            |(gathered, own)| {
                gathered.into_iter().for_each(|(id, more)| series.entry(id).or_default().merge(more));
                ranks.extend(own);
            },
        );
        ranks.sort_by_key(|own| own.rank);
        self.errors.append(&mut files.faults);

        let world = studied.as_ref().and_then(|studied| studied.world);
        let findings = match studied.as_ref().filter(|_| unknown.is_empty()) {
            Some(studied) => self.judge(studied, &overview, steps.as_ref(), &ranks),
            None if unknown.is_empty() => Err(NOT_ALL_TIMED),
            None => Err("a rank's journal is missing"),
        };
        let lacks_journals = !unknown.is_empty() || (self.ranks.is_empty() && !self.errors.is_empty());
        if !unknown.is_empty() {
            self.errors.push(format!("ranks {} have left times, and no journal that can be read", Ranks::of(unknown)));
        }
        let suspects = findings.as_ref().ok().map(|it| &it.suspects);
        self.add_timings(series, suspects.map(|suspects| (world, suspects)));
        match findings {
            _ if self.timings.is_empty() => {}
            Ok(found) => {
                self.stragglers_unknown =
                    found.is_unsure.then(|| "the steps differ too much; more of them would tell".into());
                (self.stragglers, self.pauses) = (found.stragglers, found.pauses);
            }
            Err(why) => self.stragglers_unknown = Some(why.into()),
        }
        match files.window.as_ref().zip(steps) {
            Some((window, steps)) => {
                self.warn_of_gaps(window, &files.untraced, &overview, world);
                let read_calls = |number: u32| {
                    let rank = self.ranks.iter().find(|rank| (rank.rank, rank.world) == (number, world))?;
                    Some(journal_of(rank, run)?.recent)
                };
                let series = step::series(&self.timings, ranks.len(), &mut Selectors::new(&self.timings, &read_calls));
                self.next = series.first().map(|worst| worst.command(&self.job));
                self.step = (!overview.lacks_a_trace).then(|| Step::new(window, world, &steps, ranks, series));
            }
            None if self.owes_a_step || files.window.is_some() => {
                self.note_that_no_step_was_covered(&files, lacks_journals)
            }
            None => {}
        }
    }

    /// Who is slow, or why that cannot be told.
    fn judge(
        &self,
        studied: &Studied,
        overview: &Overview,
        steps: Option<&Steps>,
        ranks: &[RankSteps],
    ) -> Result<Findings, &'static str> {
        let (is_traced, mean) = (!overview.lacks_a_trace, Parts::mean(ranks.iter().map(|rank| rank.typical)));
        let steps = match steps {
            _ if !studied.is_timed_whole => Err(NOT_ALL_TIMED),
            _ if studied.callers.iter().any(|rank| !overview.ranks.contains(rank)) => Err("a rank has no times"),
            _ if studied.beat.is_none() => Err("no step shows in the first rank's latest calls"),
            _ if overview.has_whole_graphs && !is_traced => Err("CUDA graphs were timed whole"),
            Some(steps) if steps.spans.len() >= FEWEST_STEPS => Ok(steps),
            _ => Err("too few steps were timed on all ranks"),
        }?;
        if mean.unsplit_ns as f64 > MOST_UNSPLIT * mean.exposed_ns as f64 {
            return Err("too many calls could not be matched with those of their peers");
        }
        let processes_on_a_gpu = ranks.iter().filter_map(|own| self.sharing.get(&own.rank)).max().copied();
        Ok(stragglers::find(ranks, steps, is_traced, processes_on_a_gpu.unwrap_or(1)))
    }

    fn warn_of_gaps(
        &mut self,
        window: &Window,
        untraced: &BTreeMap<String, Vec<u32>>,
        overview: &Overview,
        world: Option<usize>,
    ) {
        for (why, ranks) in untraced {
            let ranks = Ranks::of(ranks.iter().copied());
            self.warn(format!(
                "ranks {ranks} have no trace, so only NCCL's calls were timed, as by `run --time`: {why}"
            ));
        }
        let members = self.ranks.iter().filter(|rank| rank.world == world).map(|rank| rank.rank);
        let missing: BTreeSet<_> = members.filter(|rank| !overview.ranks.contains(rank)).collect();
        if !missing.is_empty() {
            self.warn(format!(
                "ranks {} are left out: they timed no call in the traced steps, or saved no trace",
                Ranks::of(missing)
            ));
        }
        let apart = apart_from_rank_0(&self.timings);
        if !apart.is_empty() {
            self.warn(format!(
                "no call of these steps links ranks {} to rank 0. If they keep a pace of their own, their parts are not \
                 those of their own steps, and a straggler among them is missed",
                Ranks::of(apart)
            ));
        }
        if !window.is_settled {
            self.warn(
                "the step had not yet repeated for long, so it may be a micro-batch or part of the start-up".into(),
            );
        }
        if let Some(world) = world {
            self.warn(format!("this run has several worlds, and the step is that of world {world}"));
        }
    }

    fn note_that_no_step_was_covered(&mut self, files: &TimedFiles, lacks_journals: bool) {
        let why = match &files.window {
            _ if lacks_journals => "journals are missing or damaged",
            _ if self.ranks.is_empty() => super::NO_NCCL,
            None if !self.timings.is_empty() => "the run has times, and its windows in traces/ are missing",
            Some(Window { number: 1.., steps, .. }) if steps.len() > 3 && !files.has_timed_calls => {
                "no call of NCCL's launched a kernel, as none does on a communicator of one rank, or times/ has been lost"
            }
            Some(Window { number: 1.., .. }) => {
                "the job ended, or stopped making its steps, before all ranks had traced one. Give it more steps"
            }
            _ => {
                "no step showed in the calls of rank 0. One must come a few times; `rangeshim list` shows what the job calls"
            }
        };
        let message = format!("no step was explained: {why}");
        if self.owes_a_step { self.errors.push(message) } else { self.warn(message) }
    }
}

/// The ranks that no chain of the step's communicators joins to the one whose steps were counted.
fn apart_from_rank_0(timings: &[Timing]) -> BTreeSet<u32> {
    let in_step = || timings.iter().filter(|timing| timing.share != Parts::default());
    let places = || in_step().flat_map(|timing| timing.ranks.iter().map(|own| (own.rank, timing.id.0.comm_id)));
    let ranks = Vec::from_iter(BTreeSet::from_iter(places().map(|(rank, _)| rank).chain([0])));
    let (mut joined, mut firsts) = (UnionFind::new(ranks.len()), BTreeMap::new());
    for (rank, comm) in places() {
        let at = ranks.partition_point(|other| *other < rank);
        joined.union(at, *firsts.entry(comm).or_insert(at));
    }
    (0..ranks.len()).filter(|at| !joined.equiv(0, *at)).map(|at| ranks[at]).collect()
}

/// One rank's part in each of its series, and in the `steps`.
fn digest(timed: &Timed, overview: &Overview, steps: Option<&Steps>) -> (Vec<(SeriesId, Gathered)>, Option<RankSteps>) {
    let series = timed.series();
    // All ranks are measured alike, so one without a trace leaves the others' unused.
    let activity = timed.activity.as_ref().filter(|_| !overview.lacks_a_trace);
    let samples: Vec<_> = series.iter().map(|(_, samples)| &samples[..]).collect();
    let measured = steps
        .map(|steps| parts::measure((timed, activity), &samples, &overview.joins, (steps, overview.zero_of(timed))));
    let (own, shares) = measured.unzip();
    let shares = shares.into_iter().flatten().chain(std::iter::repeat(Parts::default()));
    let gather = |((id, samples), share): (&(SeriesId, Vec<_>), Parts)| {
        (id.clone(), Gathered::of(timed, samples, &overview.joins, share))
    };
    (series.iter().zip(shares).map(gather).collect(), own)
}
