//! Reads the profiled GPU's clock rate while a profiler range is open, so that a kernel's cycles can be turned into
//! time. ncu does not say how long the cycles took: where processes share a GPU, even its count of elapsed cycles
//! leaves out the other processes' time slices.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use rangeshim_analysis::counters::ClockRange;
use rangeshim_protocol::journal::{self, Calls, RangeState, Snapshot};
use rangeshim_protocol::process::Machine;

use crate::base::throttle::Throttle;
use crate::nvidia::nvml::Nvml;

/// Samples the SM clock of the profiled GPU through NVML, whenever the journal of a rank on this node shows an open
/// profiler range.
pub struct ClockWatch<'a> {
    /// The folder with the journals of the job's ranks.
    folder: &'a Path,
    nvml: LazyCell<Option<Nvml>>,
    throttle: Throttle,
    /// Journals that are not read again, because their rank is on another node, is not being profiled, or has ended.
    irrelevant_journals: HashSet<PathBuf>,
    /// The lowest and highest clock sampled so far.
    pub seen: Option<ClockRange>,
}

impl ClockWatch<'_> {
    /// Makes a watch over the ranks whose journals are in `folder`. NVML is not loaded until a profiler range is open.
    pub fn new(folder: &Path) -> ClockWatch<'_> {
        ClockWatch {
            folder,
            nvml: LazyCell::new(Nvml::open),
            throttle: Throttle::default(),
            irrelevant_journals: HashSet::new(),
            seen: None,
        }
    }

    /// Samples the SM clock of each GPU of this machine on which a rank has a profiler range open, and widens `seen`
    /// (the lowest and highest clock so far) to include it. `throttle` skips all this if it has run too recently.
    ///
    /// Each rank's journal (its status file) names its GPU and its ranges. A few samples a second are enough: a journal
    /// shows the range as open even while ncu is starting it, which takes about a second.
    pub fn sample_if_due(&mut self) {
        let sample_clocks = || {
            let here = Machine::this();
            for file in journal::files_in(self.folder).unwrap_or_default() {
                if self.irrelevant_journals.contains(&file) {
                    continue;
                }
                let Ok(journal) = journal::read_with(&file, Calls::None) else { continue };
                // Only the GPU of a rank that runs on this node and may be profiled needs its clock sampled. The
                // journal (the status file) of any other rank is skipped from now on.
                if !may_open_a_range(&journal, &here) {
                    self.irrelevant_journals.insert(file);
                    continue;
                }
                let has_open_range = journal.ranges.last().is_some_and(|range| range.state == RangeState::Open);
                if has_open_range && let Some(mhz) = journal.gpu.and_then(|gpu| self.nvml.as_ref()?.sm_clock_mhz(gpu)) {
                    self.seen = Some(ClockRange::with(self.seen, mhz));
                }
            }
        };
        self.throttle.run(sample_clocks);
    }
}

/// Whether the rank of `journal` is running on this machine, and is or may yet become a rank that is chosen for
/// profiling.
fn may_open_a_range(journal: &Snapshot, here: &Machine) -> bool {
    // A rank may not know its global rank number, and so whether `--ranks` chooses it for profiling, until it has made
    // an NCCL call on a communicator of several ranks.
    let has_made_a_call = journal.all_comms().any(|comm| comm.nranks != 1 && comm.latest.is_some());
    let may_be_chosen = journal.chosen || !has_made_a_call;
    may_be_chosen && here.is_running(&journal.process()) == Some(true)
}
