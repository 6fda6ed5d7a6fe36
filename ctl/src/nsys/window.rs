//! Waits for the reports, which nsys writes as soon as the window has closed.

use std::path::Path;
use std::time::{Duration, Instant};

use rangeshim_protocol::journal::{RangeState, Snapshot};

use super::tool::Nsys;
use super::{Owner, REPORT, STREAM, files};
use crate::attend::Errand;
use crate::nodes::task::Task;
use crate::output;
use crate::pace::Pace;
use crate::report::journals;

const SETTLED: Duration = Duration::from_secs(2);

pub struct Window<'a> {
    nsys: &'a Nsys,
    run: &'a Path,
    pace: Pace,
    /// The sizes of nsys's files, and since when they have been so.
    seen: Option<(Vec<u64>, Instant)>,
    /// Then a stream is all that nsys will ever write, and nobody should wait for more.
    import_failed: bool,
}

impl<'a> Window<'a> {
    pub fn new(nsys: &'a Nsys, run: &'a Path) -> Self {
        Window { nsys, run, pace: Pace::default(), seen: None, import_failed: false }
    }

    fn has_settled(&mut self) -> bool {
        let written = [REPORT, STREAM].into_iter().flat_map(|extension| files(self.run, extension));
        let sizes: Vec<_> = written.map(|path| path.metadata().map_or(0, |facts| facts.len())).collect();
        self.seen.take_if(|(known, _)| *known != sizes);
        !sizes.is_empty() && self.seen.get_or_insert((sizes, Instant::now())).1.elapsed() > SETTLED
    }

    fn import(&mut self) {
        let [report, stream] = [REPORT, STREAM].map(|extension| super::output(self.run).with_extension(extension));
        if !self.import_failed
            && stream.exists()
            && !report.exists()
            && let Err(error) = self.nsys.import(&stream)
        {
            output::warn(format_args!("{error:#}"));
            self.import_failed = true;
        }
    }

    fn every_chosen_rank_has_its_file(&self) -> bool {
        let (tasks, mut written, mut all) = (Task::all_in(self.run), files(self.run, REPORT), true);
        if self.import_failed {
            written.extend(files(self.run, STREAM));
        }
        let has_file = |owner: Owner| written.iter().any(|path| owner.has(path));
        let mut check = |journal: Snapshot| {
            let closed = journal.ranges.iter().any(|range| range.state == RangeState::Closed);
            all &= !journal.chosen || (closed && has_file(Owner::of(&journal, &tasks)));
        };
        journals::each(self.run, &mut check).is_ok() && all && !written.is_empty()
    }
}

impl Errand for Window<'_> {
    fn is_complete(&mut self) -> bool {
        let mut pace = self.pace;
        let complete = pace.look(|| {
            self.has_settled() && {
                self.import();
                self.every_chosen_rank_has_its_file()
            }
        });
        self.pace = pace;
        complete
    }

    fn finish(&mut self) {
        self.import();
    }
}
