//! Builds a report from a run directory, and judges whether it is a result.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use rangeshim_protocol::journal::{self, Flags, Liveness, RangeState, Snapshot, Subject};
use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::{Marker, Ranks, metrics, silence};

use super::model::{Range, Rank, Report};
use super::{journals, readings};
use crate::ncu::advice;
use crate::ncu::profile::{Profile, Summary};
use crate::ncu::results::Measured;
use crate::nsys;
use crate::rundir::{self, Manifest};

pub const NO_NCCL: &str = "no process of the job made an NCCL communicator. It may have ended before that, have one rank, \
                       or have been started in a way that drops LD_PRELOAD";

/// Metrics that are zero only if no kernel ran.
const SIGNS_OF_WORK: [&str; 3] = ["smsp__inst_executed.sum", "sm__cycles_active.max", "sm__cycles_active.avg"];

impl Report {
    pub fn load(run: &Path) -> Result<Report> {
        let (manifest, profiles) = (Manifest::read(run)?, Profile::all_in(run)?);
        let mut report = Report { run: run.to_owned(), ..Report::default() };
        let journals = report.read_journals(run)?;
        rundir::check_is_a_run(run, !journals.is_empty() || !report.errors.is_empty())?;
        let marker = manifest.as_ref().and_then(|manifest| manifest.marker.parse().ok()).unwrap_or_default();
        for (profile, summary) in &profiles {
            report.add_profile(profile, summary, marker)?;
        }
        for journal in &journals {
            report.add_journal(journal);
            let own = journal.ranges.iter().filter(|range| !range.flags.has(Flags::PASS));
            report.ranges.extend(own.map(|range| Range::new(journal, range)).map(note_if_empty));
        }
        report.note_sharing(&journals);
        report.add_timings(run);
        let failed = report.add_readings(run, &journals);
        report.ranges.sort_by_key(|range| range.rank);
        let (kernel_replay, sharing) = (profiles.iter().any(|(_, summary)| summary.kernel_replay), &report.sharing);
        report.ranges.iter_mut().for_each(|range| range.judge(kernel_replay, sharing.contains(&range.rank)));
        report.summaries = readings::summaries(&report.ranges);
        let is_live = |journal: &Snapshot| journal.request != 0 && !journal.selectors.is_empty();
        if journals.iter().any(is_live) && !journals.iter().any(|journal| journal.chosen) {
            let seen = Ranks::of(journals.iter().map(|journal| journal.identity.rank));
            report.warn(format!("the latest policy has chosen none of the job's ranks, which are {seen}"));
        }
        if let Some(manifest) = manifest {
            let nobody = !journals.iter().any(|journal| journal.chosen);
            if manifest.command == "nsys" {
                report.add_nsys_reports(&journals);
            }
            if ["counters", "nsys"].contains(&manifest.command.as_str()) {
                nobody.then(|| report.errors.push(nobody_chosen(&manifest.ranks, &journals)));
                // A rank that has failed says why, and gives no other selector its turn.
                let unread = |journal: &&Snapshot| journal.chosen && !failed.contains(&journal.identity.rank);
                journals.iter().filter(unread).for_each(|journal| report.fail_for_selectors_without_a_range(journal));
            } else if profiles.is_empty() && !manifest.select.is_empty() && nobody {
                report.warn(nobody_chosen(&manifest.ranks, &journals));
            }
            report.note_missing_ranks(&manifest);
            report.kernel_replay = kernel_replay;
            (report.command, report.job, report.stand_ins) = (Some(manifest.command), manifest.job, manifest.stand_ins);
        }
        Ok(report)
    }

    /// The warnings and errors that nobody has seen yet.
    pub fn unsaid(&self) -> impl Iterator<Item = &String> {
        self.warnings.iter().chain(&self.errors).filter(|message| !self.said.contains(message))
    }

    pub(super) fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    fn read_journals(&mut self, folder: &Path) -> Result<Vec<Snapshot>> {
        let journals = journals::load(folder)?;
        self.errors.extend(journals.faults);
        Ok(journals.snapshots)
    }

    fn add_journal(&mut self, journal: &Snapshot) {
        let rank = journal.identity.rank;
        self.ranks.push(Rank::new(journal));
        self.said.extend_from_slice(&journal.notes);
        let mut warnings = journal.notes.clone();
        match journal.liveness {
            _ if journal.is_stale(journal::now()) => {
                warnings.push(format!("rank {rank}'s journal is a stale copy, so what it did after that is unknown"));
            }
            Liveness::Copied(_) => {}
            _ if journal.chosen => warnings.extend(silence::explain(journal)),
            _ => {}
        }
        if journal.ranges_made > journal.ranges.len() as u64 {
            let (made, kept) = (journal.ranges_made, journal.ranges.len());
            warnings.push(format!("rank {rank} made {made} ranges, and its journal describes the first {kept}"));
        }
        if journal.untimed != 0 {
            warnings.push(format!(
                "{} of rank {rank} could not be timed: NCCL launched no kernel in the call, as on a non-blocking communicator, \
                 or the GPU had not finished it in time",
                counted(journal.untimed, "call", "calls")
            ));
        }
        if journal.untallied != 0 {
            let (dropped, calls) = (journal.untallied, Rank::new(journal).calls);
            warnings.push(format!(
                "a journal's room for distinct calls ran out: {dropped} of rank {rank}'s {calls} calls are only counted"
            ));
        }
        warnings.into_iter().for_each(|warning| self.warn(warning));
    }

    /// Pairs what ncu measured with the ranges in the journal of the same process.
    fn add_profile(&mut self, profile: &Profile, summary: &Summary, marker: Marker) -> Result<()> {
        let (journals, mut results) = (self.read_journals(&profile.folder)?, profile.results()?);
        self.note_sharing(&journals);
        let measured = |journal: &&Snapshot| results.iter().any(|result| result.pid == journal.origin.pid);
        let chosen = || journals.iter().filter(|journal| journal.chosen);
        if let Some(timeout) = &summary.stalled_after {
            let ranks = &summary.ranks;
            self.errors.push(format!(
                "the job stalled for {timeout} in the turn of rank {ranks}, and was ended; see `rangeshim status`"
            ));
            if results.is_empty() {
                return Ok(());
            }
        }
        if !summary.finished && results.is_empty() {
            self.errors.push(format!(
                "the profile of rank {} is unfinished: it is still running, or was interrupted",
                summary.ranks
            ));
            return Ok(());
        }
        let ncu_said = summary.errors.iter().map(|error| advice::explain(error));
        let Some(journal) = chosen().find(measured).or_else(|| chosen().next()) else {
            // If ncu or the job failed before NCCL started, that is the whole reason.
            let nobody =
                (summary.errors.is_empty() || !journals.is_empty()).then(|| nobody_chosen(&summary.ranks, &journals));
            self.errors.extend(ncu_said.chain(nobody));
            return Ok(());
        };
        self.add_journal(journal);
        journals
            .iter()
            .filter(|other| !other.chosen)
            .flat_map(|other| &other.notes)
            .for_each(|note| self.warn(note.clone()));
        if !summary.dropped_metrics.is_empty() {
            self.said.push(metrics::dropped_message(&summary.dropped_metrics));
            self.warn(metrics::dropped_message(&summary.dropped_metrics));
        }
        if results.is_empty() {
            self.errors.extend(ncu_said);
        } else {
            ncu_said.for_each(|error| self.warn(error));
        }
        self.fail_for_selectors_without_a_range(journal);

        // Counters of different passes are added up as if they were of one collective.
        if let Some(difference) = chosen().find_map(|pass| first_difference(journal, pass)) {
            self.errors.push(format!("the passes did not choose the same work, so no metric is shown: {difference}"));
            self.ranges.extend(journal.ranges.iter().map(|range| Range::new(journal, range)));
            return Ok(());
        }
        results.retain(|result| result.pid == journal.origin.pid);
        // With NVTX alone, ncu starts at the outer range, before there is a label. Without labels only
        // the order tells results apart, and then none may be missing or extra.
        let in_order = marker != Marker::Both && results.len() as u64 == journal.ranges_made;
        for recorded in &journal.ranges {
            let label = recorded.label(journal.identity.rank);
            let result =
                results.iter().position(|result| in_order || result.has_label(&label)).map(|at| results.remove(at));
            let mut range = match summary.kernel_replay && result.is_some() {
                true => Range::new(journal, &as_replayed(recorded)),
                false => Range::new(journal, recorded),
            };
            let mixed = summary.kernel_replay && range.graph;
            let why_mixed =
                "cannot be told apart from its graph's other kernels under --replay kernel; turn graphs off";
            match if mixed { Err(why_mixed.into()) } else { judge(&range, result) } {
                Ok(result) => {
                    (range.metrics, range.passes) = (result.metrics, Some(summary.passes).filter(|_| summary.finished));
                    range.ncu_report = Some(profile.report().display().to_string());
                }
                Err(why) => {
                    self.errors.push(format!(
                        "the range `{}` {why}. ncu's log is {}",
                        range.label,
                        profile.log().display()
                    ));
                    range.notes.push(format!("it {why}"));
                }
            }
            self.ranges.push(range);
        }
        Ok(())
    }

    fn add_nsys_reports(&mut self, journals: &[Snapshot]) {
        let [reports, streams] = [nsys::REPORT, nsys::STREAM].map(|extension| nsys::files(&self.run, extension));
        self.nsys_reports = reports.iter().map(|path| path.display().to_string()).collect();
        let hosts: BTreeSet<_> = journals.iter().filter(|it| it.ranges_made != 0).map(|it| &it.origin.host).collect();
        for host in hosts.into_iter().filter(|host| !reports.iter().any(|path| nsys::is_of(path, host))) {
            self.errors.push(match streams.iter().find(|path| nsys::is_of(path, host)) {
                Some(stream) => format!(
                    "nsys on {host} could not make a report of {}. QdstrmImporter, from a whole Nsight Systems of the same \
                     version, can",
                    stream.display()
                ),
                None => format!(
                    "nsys has written no report on {host}, although the window opened. Its messages may say why; it does not \
                     follow a process that was forked with no exec"
                ),
            });
        }
    }

    fn fail_for_selectors_without_a_range(&mut self, journal: &Snapshot) {
        let rangeless = journal.selectors.iter().filter(|selector| selector.ranges == 0).cloned().collect();
        let reasons = silence::explain(&Snapshot { selectors: rangeless, ..journal.clone() });
        self.warnings.retain(|warning| !reasons.contains(warning));
        self.errors.extend(reasons);
    }

    /// `rangeshim ncu` launches nothing for a listed rank that its first launch did not show.
    fn note_missing_ranks(&mut self, manifest: &Manifest) {
        let (runs, prefix) = match manifest.ranks.parse() {
            Ok(Ranks::Global(runs)) => (runs, ""),
            Ok(Ranks::Local(runs)) => (runs, "local:"),
            _ => return,
        };
        let number = |rank: &Rank| if prefix.is_empty() { rank.rank } else { rank.local_rank };
        let mut present: Vec<_> = self.ranks.iter().map(number).collect();
        present.sort_unstable();
        let missing: Vec<_> = runs.into_iter().flat_map(|run| without(run, &present)).collect();
        if !missing.is_empty() && self.ranks.iter().any(|rank| rank.chosen) {
            let message = format!("this run has nothing from the chosen ranks {prefix}{}", Ranks::Global(missing));
            if manifest.command != "run" { self.errors.push(message) } else { self.warn(message) }
        }
    }
}

/// Under kernel replay, ncu ends the job inside the last kernel's launch, before the journal has it.
fn as_replayed(range: &journal::Range) -> journal::Range {
    let (Subject::Kernel(name), 0) = (&range.subject, range.launches) else { return range.clone() };
    let kernels = vec![journal::Kernel { name: name.clone(), launches: 1 }];
    journal::Range { state: RangeState::Closed, launches: 1, kernels, ..range.clone() }
}

/// Where two launches of one rank differ in what their ranges held.
fn first_difference(one: &Snapshot, other: &Snapshot) -> Option<String> {
    let describe = |range: &journal::Range| {
        let launches = counted(range.launches, "launch", "launches");
        format!("`{}` at sequence {} with {launches}", range.label(one.identity.rank), range.sequence)
    };
    let closed =
        |(one, other): &(&journal::Range, &journal::Range)| [one.state, other.state] == [RangeState::Closed; 2];
    let mut pairs =
        one.ranges.iter().zip(&other.ranges).filter(closed).map(|(one, other)| (describe(one), describe(other)));
    pairs.find(|(one, other)| one != other).map(|(one, other)| format!("one had {one}, and another had {other}"))
}

/// The parts of `run` that are left when the sorted numbers `taken` are cut out.
fn without(run: RangeInclusive<u32>, taken: &[u32]) -> Vec<RangeInclusive<u32>> {
    let (mut parts, mut next) = (Vec::new(), u64::from(*run.start()));
    let cuts = taken.iter().filter(|number| run.contains(number)).map(|number| u64::from(*number));
    for cut in cuts.chain([u64::from(*run.end()) + 1]) {
        parts.extend((next < cut).then(|| next as u32..=(cut - 1) as u32));
        next = cut + 1;
    }
    parts
}

/// The result, if it is of GPU work. An empty range has counters too, and they look like a result.
fn judge(range: &Range, result: Option<Measured>) -> Result<Measured, String> {
    let signs =
        result.iter().flat_map(|result| &result.metrics).filter(|metric| SIGNS_OF_WORK.contains(&metric.name.as_str()));
    let counted_work = signs.filter_map(|metric| metric.value.as_f64()).map(|value| value > 0.0).max();
    match (counted_work, range.launches, result) {
        (Some(false) | None, 0, _) => Err(format!("holds no GPU work: {}", range.why_empty())),
        (Some(false), ..) => Err("holds no GPU work by ncu's counters, although a kernel was launched in it".into()),
        (.., None) => Err("has no result from ncu".into()),
        (.., Some(result)) => Ok(result),
    }
}

fn note_if_empty(mut range: Range) -> Range {
    if range.launches == 0 && range.closed {
        range.notes.push(format!("it holds no GPU work: {}", range.why_empty()));
    }
    range
}

fn nobody_chosen(ranks: &str, journals: &[Snapshot]) -> String {
    if journals.is_empty() {
        return NO_NCCL.into();
    }
    let seen = Ranks::of(journals.iter().map(|journal| journal.identity.rank));
    format!("no process was rank {ranks}: the ranks seen were {seen}, by {}", journals[0].identity.source)
}
