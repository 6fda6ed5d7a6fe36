//! A run's results. The field names are the keys of `--format json`, and so a public interface.

use std::path::PathBuf;

use rangeshim_protocol::journal::{self, Flags, Liveness, RangeState, Snapshot};
use serde::Serialize;

use crate::ncu::results::Metric;

#[derive(Default, Serialize)]
pub struct Report {
    #[serde(serialize_with = "as_text")]
    pub run: PathBuf,
    /// The rangeshim command that made the run; null if the library alone did.
    pub command: Option<String>,
    pub job: Vec<String>,
    /// Whether the job ran over the CPU stand-ins, and so says nothing about a GPU.
    pub stand_ins: bool,
    pub ranges: Vec<Range>,
    pub ranks: Vec<Rank>,
    pub warnings: Vec<String>,
    /// Why the run is not the result that was asked for.
    pub errors: Vec<String>,
    /// The warnings that the library has printed by itself.
    #[serde(skip)]
    pub said: Vec<String>,
}

fn as_text<S: serde::Serializer>(path: &std::path::Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

#[derive(Serialize)]
pub struct Rank {
    pub rank: u32,
    pub rank_source: String,
    pub host: String,
    pub pid: u32,
    pub chosen: bool,
    pub calls: u64,
    pub ranges: u64,
}

#[derive(Serialize)]
pub struct Range {
    pub label: String,
    pub rank: u32,
    pub op: &'static str,
    pub size: Option<u64>,
    pub dtype: Option<&'static str>,
    pub nranks: u32,
    pub comm: u32,
    pub peer: Option<u32>,
    pub sequence: u64,
    pub occurrence: u64,
    pub calls: u64,
    pub grouped: bool,
    pub closed: bool,
    pub launches: u64,
    pub kernels: Vec<Kernel>,
    pub metrics: Vec<Metric>,
    pub passes: Option<u32>,
    pub ncu_report: Option<String>,
    /// What a reader of its numbers must know.
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Kernel {
    pub name: String,
    pub launches: u64,
}

impl Rank {
    pub fn new(journal: &Snapshot) -> Rank {
        Rank {
            rank: journal.identity.rank,
            rank_source: journal.identity.source.clone(),
            host: journal.origin.host.clone(),
            pid: journal.origin.pid,
            chosen: journal.chosen,
            calls: journal.tallies.iter().map(|tally| tally.calls).fold(journal.untallied, u64::saturating_add),
            ranges: journal.ranges_made,
        }
    }
}

impl Range {
    pub fn new(journal: &Snapshot, range: &journal::Range) -> Range {
        let (call, rank, closed) = (range.call, journal.identity.rank, range.state == RangeState::Closed);
        let notes = [
            (
                !closed && !matches!(journal.liveness, Liveness::Copied(_)),
                "it has not ended: the job stopped inside it, or is still there",
            ),
            (
                !closed && matches!(journal.liveness, Liveness::Copied(_)),
                "it was open when its journal was last copied",
            ),
            (range.flags.has(Flags::CUT_SHORT), "it ended before its span's last match"),
            (range.flags.has(Flags::EXTENDED), "it could not end on time, so it may hold later work"),
            (range.flags.has(Flags::FAILED), "NCCL or the profiler returned an error inside it"),
        ];
        let kernels =
            range.kernels.iter().map(|kernel| Kernel { name: demangle(&kernel.name), launches: kernel.launches });
        Range {
            label: range.label(rank),
            rank,
            op: call.op.name(),
            size: call.size,
            dtype: call.dtype.map(|dtype| dtype.name()),
            nranks: call.nranks,
            comm: call.comm,
            peer: call.peer,
            sequence: range.sequence,
            occurrence: range.occurrence,
            calls: range.calls,
            grouped: range.flags.has(Flags::GROUPED),
            closed,
            launches: range.launches,
            kernels: kernels.collect(),
            metrics: Vec::new(),
            passes: None,
            ncu_report: None,
            notes: notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.into()).collect(),
        }
    }

    /// The likeliest reason why it holds no kernel.
    pub fn why_empty(&self) -> &'static str {
        match (self.nranks, self.size, self.op) {
            (1, ..) => "its communicator has one rank, for which NCCL launches no kernel; add nranks= to the selector",
            (.., "putsignal" | "signal" | "waitsignal") => "one-sided calls run without a kernel",
            (_, Some(0), _) => "the call has no elements; add size=1.. to the selector",
            _ => {
                "NCCL launched no kernel before the call returned, as with the copy engines or a non-blocking communicator"
            }
        }
    }
}

/// Without the parameter list, which says little and is long.
fn demangle(name: &str) -> String {
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let symbol = name.starts_with("_Z").then(|| cpp_demangle::Symbol::new(name).ok()).flatten();
    symbol.and_then(|symbol| symbol.demangle_with_options(&options).ok()).unwrap_or_else(|| name.into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_mangled_names_are_demangled() {
        let mangled = "_Z43ncclDevKernel_ReduceScatter_Sum_f32_RING_LL24ncclDevKernelArgsStorageILm4096EE";
        assert_eq!(super::demangle(mangled), "ncclDevKernel_ReduceScatter_Sum_f32_RING_LL");
        assert_eq!(super::demangle("f"), "f");
    }
}
