//! Builds a report from a run directory, and judges whether it is a result.

use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use rangeshim_protocol::journal::{self, Flags, Liveness, Snapshot};
use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::{Ranks, silence, times};

use super::model::{Range, Rank, Report};
use super::readings;
use crate::analysis::model::worlds;
use crate::rundir::ncu::Profile;
use crate::rundir::{self, Manifest, journals};

pub const NO_NCCL: &str = "no process of the job made an NCCL communicator. It may have ended before that, have one rank, \
                       or have been started in a way that drops LD_PRELOAD";

const NOTHING_MEASURED: &str = "this run had a selection, and measured nothing";

impl Report {
    pub fn load(run: &Path) -> Result<Report> {
        let mut report = Report::without_timings(run)?;
        report.add_times(run);
        Ok(report)
    }

    /// [`Report::load`] less the timings: a long job's times can take minutes to read.
    pub fn without_timings(run: &Path) -> Result<Report> {
        let ((manifest, fault), (profiles, faults)) = (Manifest::read_if_whole(run)?, Profile::all_in(run)?);
        let mut report = Report { run: run.to_owned(), ..Report::default() };
        let journals = report.read_journals(run)?;
        let (has_unreadable, worlds) = (!report.errors.is_empty(), report.add_worlds(&journals));
        report.is_under_way =
            journals.iter().any(|it| readings::is_running(it) || matches!(it.liveness, Liveness::Copied(_)))
                || !rundir::live_tasks(run).is_empty();
        rundir::check_is_a_run(run, !journals.is_empty() || !report.errors.is_empty())?;
        report.errors.extend(fault.into_iter().chain(faults));
        let marker = manifest.as_ref().and_then(|manifest| manifest.marker.parse().ok()).unwrap_or_default();
        for (profile, summary) in &profiles {
            if let Err(error) = report.add_profile(profile, summary, marker) {
                report.errors.push(format!("{error:#}"));
            }
        }
        for (journal, world) in journals.iter().zip(worlds) {
            report.add_journal(journal, world);
            let own = journal.ranges.iter().filter(|range| !range.flags.has(Flags::PASS));
            report.ranges.extend(own.map(|range| Range::new(journal, range, &report.groups)).map(note_if_empty));
        }
        report.note_sharing(&journals);
        let failed = report.add_readings(run, &journals);
        report.ranges.sort_by_key(|range| range.rank);
        let kernel_replay = profiles.iter().any(|(_, summary)| summary.kernel_replay);
        for range in &mut report.ranges {
            let (sharing, limits) = (report.sharing.get(&range.rank).copied(), report.gpu_limits.get(&range.rank));
            range.judge(kernel_replay, sharing);
            range.interpret(limits.copied().unwrap_or_default(), sharing > Some(1));
        }
        report.summaries = readings::summaries(&report.ranges);
        let is_live = |journal: &Snapshot| journal.selection_serial != 0 && !journal.selectors.is_empty();
        if journals.iter().any(is_live) && !journals.iter().any(|journal| journal.chosen) {
            let seen = Ranks::of(journals.iter().map(|journal| journal.identity.rank));
            report.warn(format!("the latest policy has chosen none of the job's ranks, which are {seen}"));
        }
        if manifest.as_ref().is_none_or(|manifest| manifest.command == "run") {
            report.fail_if_nothing_was_measured(manifest.as_ref(), &journals);
        }
        if let Some(manifest) = manifest {
            let nobody = !journals.iter().any(|journal| journal.chosen);
            if manifest.owed().nsys_reports {
                report.add_nsys_reports(&journals);
            }
            if manifest.owed().ranges {
                // Journals that cannot be read have been named, and may be the chosen ranks'.
                if nobody && !has_unreadable {
                    report.errors.push(nobody_chosen(&manifest.ranks, &journals));
                }
                // A rank that has failed says why, and gives no other selector its turn.
                for journal in journals.iter().filter(|it| it.chosen && !failed.contains(&it.identity.rank)) {
                    report.fail_for_selectors_without_a_range(journal);
                }
            } else if profiles.is_empty() && !manifest.select.is_empty() && nobody {
                report.warn(nobody_chosen(&manifest.ranks, &journals));
            }
            report.note_missing_ranks(&manifest);
            (report.kernel_replay, report.owes_a_step) = (kernel_replay, manifest.owed().step);
            report.job = manifest.job();
            (report.command, report.stand_ins) = (Some(manifest.command), manifest.stand_ins);
        }
        Ok(report)
    }

    /// For a run that owes nothing, since its job had to run in any case.
    fn fail_if_nothing_was_measured(&mut self, manifest: Option<&Manifest>, journals: &[Snapshot]) {
        let was_asked =
            manifest.is_some_and(|it| !it.select.is_empty()) || journals.iter().any(|it| !it.selectors.is_empty());
        if was_asked
            && !self.is_under_way
            && self.errors.is_empty()
            && self.ranges.is_empty()
            && rundir::time_files(&self.run).is_empty()
        {
            self.errors.push(NOTHING_MEASURED.into());
        }
    }

    /// The warnings and errors that nobody has seen yet.
    pub fn unprinted(&self) -> impl Iterator<Item = &String> {
        self.warnings
            .iter()
            .chain(&self.errors)
            .filter(|message| !self.printed.contains(message) && *message != NOTHING_MEASURED)
    }

    pub(super) fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub(super) fn read_journals(&mut self, folder: &Path) -> Result<Vec<Snapshot>> {
        let journals = journals::load(folder)?;
        self.errors.extend(journals.faults);
        Ok(journals.snapshots)
    }

    /// Takes the groups of `journals`, and returns each one's world, if there are several.
    fn add_worlds(&mut self, journals: &[Snapshot]) -> Vec<Option<usize>> {
        let (worlds, mut numbers) = (worlds::of(&Vec::from_iter(journals), |_| false), vec![None; journals.len()]);
        for (number, world) in worlds.iter().enumerate() {
            for &member in &world.members {
                numbers[member] = (worlds.len() > 1).then_some(number);
                self.groups.add(&journals[member], numbers[member]);
            }
        }
        numbers
    }

    pub(super) fn add_journal(&mut self, journal: &Snapshot, world: Option<usize>) {
        let rank = journal.identity.rank;
        self.ranks.push(Rank { world, ..Rank::new(journal) });
        // A journal keeps only the start of a long note. Those of a selector's silence can be made again whole.
        let reasons = if journal.chosen { silence::explain(journal) } else { Vec::new() };
        let whole = |note: &String| {
            let start = note.trim_end_matches(char::REPLACEMENT_CHARACTER);
            reasons.iter().find(|reason| reason.starts_with(start)).unwrap_or(note).clone()
        };
        let mut warnings: Vec<_> = journal.notes.iter().map(|note| whole(&note.text)).collect();
        self.printed.extend_from_slice(&warnings);
        match journal.liveness {
            _ if journal.is_stale(journal::now()) => {
                warnings.push(format!("rank {rank}'s journal is a stale copy, so what it did after that is unknown"));
            }
            Liveness::Copied(_) => {}
            _ => warnings.extend(reasons),
        }
        if journal.ranges_made > journal.ranges.len() as u64 {
            let (made, kept) = (journal.ranges_made, journal.ranges.len());
            warnings.push(format!("rank {rank} made {made} ranges, and its journal describes the first {kept}"));
        }
        if journal.untimed != 0 {
            warnings.push(format!(
                "{} of rank {rank} could not be timed: NCCL launched no kernel that could be told to be the call's, \
                 or more than {} were waiting to be read, or the GPU had not finished it at the end, or it was a send or \
                 a receive under CUDA_DEVICE_MAX_CONNECTIONS=1, where timing one can hang the job",
                counted(journal.untimed, "call", "calls"),
                indicatif::HumanCount(times::MOST_PENDING as u64)
            ));
        }
        if journal.untallied != 0 {
            let (dropped, calls) = (journal.untallied, Rank::new(journal).calls);
            warnings.push(format!(
                "a journal's room for distinct calls ran out: {dropped} of rank {rank}'s {calls} calls are only counted"
            ));
        }
        if journal.lost_texts != 0 {
            warnings.push(format!(
                "rank {rank} called NCCL from more lines than its journal has room for, so some sites are missing"
            ));
        }
        warnings.into_iter().for_each(|warning| self.warn(warning));
    }

    pub(super) fn fail_for_selectors_without_a_range(&mut self, journal: &Snapshot) {
        let rangeless = journal.selectors.iter().filter(|selector| selector.ranges == 0).cloned().collect();
        let reasons = silence::explain(&Snapshot { selectors: rangeless, ..journal.clone() });
        self.warnings.retain(|warning| !reasons.contains(warning));
        self.errors.extend(reasons);
    }

    /// Names the listed ranks that have left no journal. `rangeshim ncu` launches nothing for one that its
    /// first launch did not show.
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
            if manifest.owed().listed_ranks { self.errors.push(message) } else { self.warn(message) }
        }
    }
}

/// The parts of `run` that are left when the sorted numbers `taken` are cut out.
fn without(run: RangeInclusive<u32>, taken: &[u32]) -> Vec<RangeInclusive<u32>> {
    let (mut parts, mut next) = (Vec::new(), u64::from(*run.start()));
    let cuts = taken.iter().filter(|number| run.contains(number)).map(|number| u64::from(*number));
    for cut in cuts.chain([u64::from(*run.end()) + 1]) {
        if next < cut {
            parts.push(next as u32..=(cut - 1) as u32);
        }
        next = cut + 1;
    }
    parts
}

fn note_if_empty(mut range: Range) -> Range {
    if range.launches == 0 && range.closed {
        range.notes.push(format!("it holds no GPU work: {}", range.why_empty()));
    }
    range
}

pub(super) fn nobody_chosen(ranks: &str, journals: &[Snapshot]) -> String {
    if journals.is_empty() {
        return NO_NCCL.into();
    }
    let seen = Ranks::of(journals.iter().map(|journal| journal.identity.rank));
    format!("no process was rank {ranks}: the ranks seen were {seen}, by {}", journals[0].identity.source)
}
