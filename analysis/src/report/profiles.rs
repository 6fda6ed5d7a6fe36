//! What ncu has measured, paired with the ranges in the journals.

use anyhow::Result;
use rangeshim_protocol::journal::{self, RangeState, Snapshot, Subject};
use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::{Marker, metrics};

use super::gather::nobody_chosen;
use super::model::{Range, Report};
use crate::nvidia::ncu_advice;
use crate::nvidia::ncu_csv::Measured;
use crate::rundir::ncu::{Profile, Summary};

/// Metrics that are zero only if no kernel ran.
const SIGNS_OF_WORK: [&str; 3] = ["smsp__inst_executed.sum", "sm__cycles_active.max", "sm__cycles_active.avg"];

impl Report {
    /// Pairs what ncu measured with the ranges in the journal of the same process.
    pub(super) fn add_profile(&mut self, profile: &Profile, summary: &Summary, marker: Marker) -> Result<()> {
        let (journals, mut results) = (self.read_journals(&profile.folder)?, profile.results()?);
        // Each replay pass is a world of its own, and all stand for the same one.
        journals.iter().for_each(|journal| self.groups.add(journal, None));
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
        let ncu_said = summary.errors.iter().map(|error| ncu_advice::explain(error));
        let Some(journal) = chosen().find(measured).or_else(|| chosen().next()) else {
            // If ncu or the job failed before NCCL started, that is the whole reason.
            let nobody =
                (summary.errors.is_empty() || !journals.is_empty()).then(|| nobody_chosen(&summary.ranks, &journals));
            self.errors.extend(ncu_said.chain(nobody));
            return Ok(());
        };
        self.add_journal(journal, None);
        journals
            .iter()
            .filter(|other| !other.chosen)
            .flat_map(|other| &other.notes)
            .map(|note| &note.text)
            .for_each(|note| self.warn(note.clone()));
        if !summary.dropped_metrics.is_empty() {
            self.printed.push(metrics::dropped_message(&summary.dropped_metrics));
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
            self.ranges.extend(journal.ranges.iter().map(|range| Range::new(journal, range, &self.groups)));
            return Ok(());
        }
        results.retain(|result| result.pid == journal.origin.pid);
        // With NVTX alone, ncu starts at the outer range, before there is a label. Without labels only
        // the order tells results apart, and then none may be missing or extra.
        let in_order = marker != Marker::Both && results.len() as u64 == journal.ranges_made;
        for (at, recorded) in journal.ranges.iter().enumerate() {
            let label = recorded.label(journal.identity.rank);
            let result =
                results.iter().position(|result| in_order || result.has_label(&label)).map(|at| results.remove(at));
            let mut range = match summary.kernel_replay && result.is_some() {
                true => Range::new(journal, &as_replayed(recorded), &self.groups),
                false => Range::new(journal, recorded, &self.groups),
            };
            let mixed = summary.kernel_replay && range.graph;
            let why_mixed =
                "cannot be told apart from its graph's other kernels under --replay kernel; turn graphs off";
            match if mixed { Err(why_mixed.into()) } else { judge(&range, result) } {
                Ok(result) => {
                    (range.metrics, range.passes) = (result.metrics, Some(summary.passes).filter(|_| summary.finished));
                    range.sm_clock = summary.sm_clock;
                    // Any of the passes may be the one that counted the cycles.
                    let skews = chosen().filter_map(|pass| Some(pass.ranges.get(at)?.skew_ns));
                    range.skew_ns = skews.max().unwrap_or(0);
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
}

/// Under kernel replay, ncu ends the job inside the last kernel's launch, before the journal has it.
fn as_replayed(range: &journal::Range) -> journal::Range {
    let (Subject::Kernel(name), 0) = (&range.subject, range.launches) else { return range.clone() };
    let kernels = vec![journal::RangeKernel { name: name.clone(), launches: 1 }];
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
