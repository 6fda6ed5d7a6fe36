//! Waits for the reports, which nsys writes as soon as the window has closed.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rangeshim_protocol::journal::RangeState;

use crate::base::output;
use crate::launch::attend::ResultProbe;
use crate::launch::supervise::Supervisor;
use crate::launch::watcher::Unwatched;
use crate::nvidia::nsys::Nsys;
use crate::rundir;
use crate::rundir::nsys::{REPORT, ReportOwner, STREAM, files};
use crate::rundir::task::Task;

const SETTLED: Duration = Duration::from_secs(2);

pub struct Window<'a> {
    nsys: &'a Nsys,
    run: &'a Path,
    /// The sizes of nsys's files, and since when they have been so.
    seen: Option<(Vec<u64>, Instant)>,
}

impl<'a> Window<'a> {
    pub fn new(nsys: &'a Nsys, run: &'a Path) -> Self {
        Window { nsys, run, seen: None }
    }

    fn streams_without_a_report(&self) -> impl Iterator<Item = PathBuf> {
        files(self.run, STREAM).into_iter().filter(|stream| !stream.with_extension(REPORT).exists())
    }

    /// Makes a report of a stream. Where the importer cannot run, nsys says only "an unknown error occurred"; run from
    /// here, it says why.
    fn import(&self, stream: &Path, supervisor: &Supervisor) -> Result<()> {
        supervisor.check()?;
        let lacking = || format!("{} has no QdstrmImporter beside it", self.nsys.path.display());
        let mut command = self.nsys.import_command(stream).with_context(lacking)?;
        command.stdout(std::io::stderr());
        let outcome = supervisor.run(command, &mut Unwatched)?;
        let report = stream.with_extension(REPORT);
        let is_whole = outcome.status.success() && outcome.interrupted.is_none() && report.exists();
        // Half a report would pass for a whole one.
        _ = fs::remove_file(if is_whole { stream } else { &report });
        ensure!(is_whole, "nsys's importer made no report, and ended with status {}", outcome.code());
        Ok(())
    }
}

fn every_chosen_rank_has_its_file(run: &Path, written: &[PathBuf]) -> bool {
    let tasks = Task::all_in(run);
    rundir::holds_for_all_chosen_ranks(run, |journal| {
        let has_closed_range = journal.ranges.iter().any(|range| range.state == RangeState::Closed);
        let owner = ReportOwner::of(journal, &tasks);
        has_closed_range && written.iter().any(|path| owner.has(path))
    })
}

impl ResultProbe for Window<'_> {
    /// nsys puts a stream into the run directory only when it has given up making a report of it.
    fn is_complete(&mut self) -> bool {
        let (run, seen) = (self.run, &mut self.seen);
        let written = [files(run, REPORT), files(run, STREAM)].concat();
        let sizes: Vec<_> = written.iter().map(|path| path.metadata().map_or(0, |facts| facts.len())).collect();
        seen.take_if(|(known, _)| *known != sizes);
        let has_settled = !sizes.is_empty() && seen.get_or_insert((sizes, Instant::now())).1.elapsed() > SETTLED;
        has_settled && every_chosen_rank_has_its_file(run, &written)
    }

    fn left_to_finish(&self) -> Option<&'static str> {
        self.streams_without_a_report().next().map(|_| "nsys has left a .qdstrm, to be imported at the end")
    }

    fn finish(&mut self, supervisor: &Supervisor) {
        if let Err(error) = self.streams_without_a_report().try_for_each(|stream| self.import(&stream, supervisor)) {
            output::warn(format_args!("{error:#}"));
        }
    }
}
