//! Waits for the reports that nsys writes as soon as the traced range has closed.
//!
//! nsys first records raw events in a `.qdstrm` file, and then imports that into a `.nsys-rep` report. It leaves the
//! raw file in the run directory only when it has given up on the import.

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

/// nsys is taken to have finished writing once its files have kept their sizes for this long.
const SETTLING_TIME: Duration = Duration::from_secs(2);

/// Watches a run directory for nsys's reports of the traced range, and converts to a report any raw trace that nsys
/// could not convert.
pub struct WindowReports<'a> {
    nsys: &'a Nsys,
    run: &'a Path,
    /// The sizes of nsys's files at the latest poll. `None` until nsys has written a file.
    last_sizes: Option<FileSizes>,
}

/// The sizes of nsys's files, and when they were first seen to have these sizes.
struct FileSizes {
    bytes: Vec<u64>,
    unchanged_since: Instant,
}

impl<'a> WindowReports<'a> {
    pub fn new(nsys: &'a Nsys, run: &'a Path) -> Self {
        WindowReports { nsys, run, last_sizes: None }
    }

    /// The raw `.qdstrm` files of nsys that have no report beside them.
    fn unimported_files(&self) -> impl Iterator<Item = PathBuf> {
        files(self.run, STREAM).into_iter().filter(|raw_file| !raw_file.with_extension(REPORT).exists())
    }

    /// Runs nsys's importer to make a report of a `.qdstrm` file, and removes that file if it succeeds.
    ///
    /// Where the importer cannot run, nsys says only "an unknown error occurred". Run directly, the importer says why.
    fn import(&self, raw_file: &Path, supervisor: &Supervisor) -> Result<()> {
        // Do not start nsys's importer if we have already received a signal such as Ctrl-C.
        supervisor.check()?;
        let no_importer = || format!("{} has no QdstrmImporter beside it", self.nsys.path.display());
        let mut command = self.nsys.import_command(raw_file).with_context(no_importer)?;
        command.stdout(std::io::stderr());
        let outcome = supervisor.run(command, &mut Unwatched)?;
        let report = raw_file.with_extension(REPORT);
        let has_succeeded = outcome.status.success() && outcome.interrupted.is_none() && report.exists();
        // After a failure the report is removed, because half a report would pass for a whole one.
        _ = fs::remove_file(if has_succeeded { raw_file } else { &report });
        ensure!(has_succeeded, "nsys's importer made no report, and ended with status {}", outcome.code());
        Ok(())
    }

    /// Whether there are `nsys_files`, and none has appeared or changed its size for [`SETTLING_TIME`].
    fn have_settled(&mut self, nsys_files: &[PathBuf]) -> bool {
        let bytes = Vec::from_iter(nsys_files.iter().map(|path| path.metadata().map_or(0, |metadata| metadata.len())));
        // If the sizes of nsys's files have changed, the old sizes are forgotten, so that the wait for the files to
        // stop growing starts again.
        self.last_sizes.take_if(|last| last.bytes != bytes);
        if bytes.is_empty() {
            return false;
        }
        let sizes = self.last_sizes.get_or_insert(FileSizes { bytes, unchanged_since: Instant::now() });
        sizes.unchanged_since.elapsed() > SETTLING_TIME
    }
}

/// Whether each rank that is chosen for tracing has closed its capture range, and the nsys that traces that rank has
/// written one of `nsys_files`.
fn every_chosen_rank_has_its_file(run: &Path, nsys_files: &[PathBuf]) -> bool {
    let tasks = Task::all_in(run);
    rundir::holds_for_all_chosen_ranks(run, |journal| {
        let has_closed_range = journal.ranges.iter().any(|range| range.state == RangeState::Closed);
        // Each node, or each task of srun or mpirun, runs its own nsys. `owner` identifies the nsys that traces this
        // rank, whose report files can be recognised by their names.
        let owner = ReportOwner::of(journal, &tasks);
        has_closed_range && nsys_files.iter().any(|path| owner.has_written(path))
    })
}

impl ResultProbe for WindowReports<'_> {
    /// Whether nsys has finished writing a file for every traced rank. A raw `.qdstrm` counts like a report, because
    /// nsys puts one in the run directory only when it has given up making a report of it.
    fn is_complete(&mut self) -> bool {
        let nsys_files = [files(self.run, REPORT), files(self.run, STREAM)].concat();
        self.have_settled(&nsys_files) && every_chosen_rank_has_its_file(self.run, &nsys_files)
    }

    fn left_to_finish(&self) -> Option<&'static str> {
        let has_unimported_file = self.unimported_files().next().is_some();
        has_unimported_file.then_some("nsys has left a .qdstrm, to be imported at the end")
    }

    /// Imports the raw traces of which nsys has made no report. It stops, with a warning, at the first that fails.
    fn finish(&mut self, supervisor: &Supervisor) {
        if let Err(error) = self.unimported_files().try_for_each(|raw_file| self.import(&raw_file, supervisor)) {
            output::warn(format_args!("{error:#}"));
        }
    }
}
