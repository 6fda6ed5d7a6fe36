//! Reads the profiled GPU's clock while a range is open. ncu gives a kernel's cycles, but not how long they took: where
//! processes share a GPU, even its own elapsed cycles leave out the others' turns.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use rangeshim_analysis::counters::ClockRange;
use rangeshim_protocol::journal::{self, Calls, RangeState};
use rangeshim_protocol::process::Machine;

use crate::base::throttle::Throttle;
use crate::nvidia::clock::Nvml;

pub struct ClockWatch<'a> {
    folder: &'a Path,
    nvml: LazyCell<Option<Nvml>>,
    throttle: Throttle,
    /// The journals of other nodes, of ranks that are not chosen, and of passes that have ended.
    irrelevant: HashSet<PathBuf>,
    pub seen: Option<ClockRange>,
}

impl ClockWatch<'_> {
    pub fn new(folder: &Path) -> ClockWatch<'_> {
        ClockWatch {
            folder,
            nvml: LazyCell::new(Nvml::open),
            throttle: Throttle::default(),
            irrelevant: HashSet::new(),
            seen: None,
        }
    }

    /// The journal shows a range as open while ncu starts it, which takes about a second, so looks need not be frequent.
    pub fn look(&mut self) {
        let read_clocks = || {
            let here = Machine::this();
            for file in journal::files_in(self.folder).unwrap_or_default() {
                if self.irrelevant.contains(&file) {
                    continue;
                }
                let Ok(journal) = journal::read_with(&file, Calls::None) else { continue };
                // A rank knows whether it is chosen by the time that it has made a call.
                let is_passed_over =
                    !journal.chosen && journal.comms.iter().any(|comm| comm.nranks > 1 && comm.latest.is_some());
                if is_passed_over || here.is_running(&journal.process()) != Some(true) {
                    self.irrelevant.insert(file);
                } else if journal.ranges.last().is_some_and(|range| range.state == RangeState::Open)
                    && let Some(mhz) = journal.gpu.and_then(|gpu| self.nvml.as_ref()?.sm_clock_mhz(gpu))
                {
                    self.seen = Some(ClockRange::with(self.seen, mhz));
                }
            }
        };
        self.throttle.run(read_clocks);
    }
}
