//! The reports that nsys has written, and those that it owes.

use std::collections::BTreeSet;

use rangeshim_protocol::journal::Snapshot;

use super::model::Report;
use crate::rundir::nsys::{self, Owner};
use crate::rundir::task::Task;

impl Report {
    pub(super) fn add_nsys_reports(&mut self, journals: &[Snapshot]) {
        let [reports, streams] = [nsys::REPORT, nsys::STREAM].map(|extension| nsys::files(&self.run, extension));
        self.nsys_reports = reports.iter().map(|path| path.display().to_string()).collect();
        let tasks = Task::all_in(&self.run);
        let owed: BTreeSet<_> =
            journals.iter().filter(|it| it.ranges_made != 0).map(|it| Owner::of(it, &tasks)).collect();
        for owner in owed.into_iter().filter(|owner| !reports.iter().any(|path| owner.has(path))) {
            self.errors.push(match streams.iter().find(|path| owner.has(path)) {
                Some(stream) => format!(
                    "nsys {owner} could not make a report of {}. QdstrmImporter, from a whole Nsight Systems of the same \
                     version, can",
                    stream.display()
                ),
                None => format!(
                    "nsys has written no report {owner}, although the window opened. Its messages may say why; it does not \
                     follow a process that was forked with no exec"
                ),
            });
        }
    }
}
