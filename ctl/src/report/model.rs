//! A run's results. The field names are the keys of `--format json`, and so a public interface.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rangeshim_protocol::journal::{self, Flags, GpuLimits, Liveness, RangeState, Snapshot, Subject};
use rangeshim_protocol::trace::Window;
use rangeshim_protocol::{Call, KernelName, Selection, Selector};
use serde::Serialize;
use serde_json::Value;

use super::figures::Figure;
use super::figures::counts::Sample;
use super::figures::findings::Finding;
use super::flags::RangeFlag;
use super::judge::{Link, Rate};
use super::step::Step;
use super::timings::Timing;
use crate::analysis::facts::{CallFacts, SizeRange};
use crate::analysis::model::groups::Groups;
use crate::analysis::times::stragglers::{Pause, Straggler};
use crate::nvidia::clock::ClockRange;
use crate::nvidia::ncu_csv::Metric;

#[derive(Default, Serialize)]
pub struct Report {
    #[serde(serialize_with = "as_text")]
    pub run: PathBuf,
    /// The rangeshim command that made the run; null if the library alone did.
    pub command: Option<String>,
    /// The job's words, with their secrets masked.
    #[serde(serialize_with = "as_texts")]
    pub job: Vec<Vec<u8>>,
    /// Whether the job ran over the CPU stand-ins, and so says nothing about a GPU.
    pub stand_ins: bool,
    /// Whether metrics are of single kernels, from `--replay kernel`, rather than of ranges.
    pub kernel_replay: bool,
    pub ranges: Vec<Range>,
    /// For a call with several readings of the same counters.
    pub summaries: Vec<Summary>,
    /// A row for each timed collective. Those that took most time come first.
    pub timings: Vec<Timing>,
    /// Null unless `explain` has traced all ranks.
    pub step: Option<Step>,
    /// Worst first.
    pub stragglers: Vec<Straggler>,
    /// Why it cannot be told whether there are any, if calls were timed and it cannot.
    pub stragglers_unknown: Option<String>,
    /// Longest first.
    pub pauses: Vec<Pause>,
    /// After `explain`, the shell line that profiles the most exposed series.
    pub next: Option<String>,
    /// The paths of Nsight Systems' reports: one for each node or task with a chosen rank.
    pub nsys_reports: Vec<String>,
    pub ranks: Vec<Rank>,
    pub warnings: Vec<String>,
    /// Why the run is not the result that was asked for.
    pub errors: Vec<String>,
    /// The warnings that the library has printed by itself.
    #[serde(skip)]
    pub printed: Vec<String>,
    /// The ranks that have the same GPU as another, each with the number of processes on it. Those take turns
    /// there, while the ranks of one process run together.
    #[serde(skip)]
    pub sharing: BTreeMap<u32, usize>,
    #[serde(skip)]
    pub groups: Groups,
    #[serde(skip)]
    pub gpu_limits: BTreeMap<u32, GpuLimits>,
    #[serde(skip)]
    pub owes_a_step: bool,
    /// The window of `explain` that the figures are of.
    #[serde(skip)]
    pub window: Option<Window>,
    /// Whether a rank or a command may still add to the run.
    #[serde(skip)]
    pub is_under_way: bool,
}

fn as_texts<S: serde::Serializer>(words: &[Vec<u8>], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(words.iter().map(|word| String::from_utf8_lossy(word)))
}

fn as_text<S: serde::Serializer>(path: &std::path::Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&path.display())
}

#[derive(Serialize)]
pub struct Rank {
    pub rank: u32,
    /// Null where the run has only one.
    pub world: Option<usize>,
    pub local_rank: u32,
    pub rank_source: String,
    pub host: String,
    pub pid: u32,
    pub chosen: bool,
    pub calls: u64,
    pub ranges: u64,
    /// Whether its latest policy does, from some call on.
    #[serde(skip)]
    pub selects_every_call: bool,
}

#[derive(Serialize)]
pub struct Range {
    pub label: String,
    pub rank: u32,
    /// What opened it: `call`, `kernel` or `app`. Only a call has the fields from here to `facts`.
    pub opened_by: &'static str,
    pub op: Option<&'static str>,
    #[serde(flatten)]
    pub sizes: SizeRange,
    pub dtype: Option<&'static str>,
    pub nranks: Option<u32>,
    pub comm: Option<u32>,
    pub peer: Option<u32>,
    pub sequence: Option<u64>,
    pub members: Option<String>,
    #[serde(flatten)]
    pub facts: CallFacts,
    pub occurrence: u64,
    pub calls: u64,
    pub grouped: bool,
    pub graph: bool,
    pub closed: bool,
    pub launches: u64,
    pub kernels: Vec<Kernel>,
    pub findings: Vec<Finding>,
    pub figures: Vec<Figure>,
    pub metrics: Vec<Metric>,
    pub passes: Option<u32>,
    pub ncu_report: Option<String>,
    /// What a reader of its numbers must know.
    pub notes: Vec<String>,
    pub flags: Vec<RangeFlag>,
    /// The length of the profiler's range, and the kernel's own time if that is sound.
    pub range_ns: Option<u64>,
    pub kernel_ns: Option<u64>,
    pub rates: Vec<Rate>,
    pub link: Option<Link>,
    #[serde(skip)]
    pub call: Option<Call>,
    /// Its metrics again, grouped by the pass that took them, with one rank's payload in that pass.
    #[serde(skip)]
    pub samples: Vec<Sample>,
    #[serde(skip)]
    pub sm_clock: Option<ClockRange>,
    /// Where it holds the kernels of several ranks, how long after the first the last was launched.
    #[serde(skip)]
    pub skew_ns: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub counters: Option<Counters>,
}

/// How the metrics of a range came about, where the job has collected them by itself.
#[derive(Serialize)]
pub struct Counters {
    /// Equal for the results of one `policy set`. It is text because JavaScript would round it.
    pub request: String,
    pub selector: String,
    pub passes_needed: u32,
    pub occurrences: Vec<u64>,
    pub pass_times_ns: Vec<Option<u64>>,
    pub pass_bytes: Vec<Option<u64>>,
    pub pass_waits_ns: Vec<Option<u64>>,
    pub pass_pauses_ns: Vec<Option<u64>>,
    pub retakes: u32,
    pub late_peer: Option<LatePeer>,
    pub each: bool,
    pub per_step: Option<u64>,
    pub varies: bool,
    /// Where sizes vary, the payload of the pass that counted each of the range's metrics.
    pub payloads: BTreeMap<String, u64>,
    pub missing: Vec<String>,
    pub left_out: Vec<String>,
    pub flags: Vec<RangeFlag>,
    pub cupti: Option<String>,
    /// Of the median pass.
    #[serde(skip)]
    pub blocks: Option<u64>,
    /// The most that the exchanges of one pass took in.
    #[serde(skip)]
    pub received: Option<u64>,
}

#[derive(Clone, Copy, Serialize)]
pub struct LatePeer {
    pub rank: u32,
    pub late_ns: u64,
}

#[derive(Serialize)]
pub struct Summary {
    pub label: String,
    pub rank: u32,
    /// The labels of its ranges.
    pub results: Vec<String>,
    pub metrics: Vec<Spread>,
    /// Their places in the report.
    #[serde(skip)]
    pub members: Vec<usize>,
}

#[derive(Serialize)]
pub struct Spread {
    pub name: String,
    pub median: Value,
    pub min: Value,
    pub max: Value,
    pub unit: String,
}

#[derive(Serialize)]
pub struct Kernel {
    pub name: String,
    pub launches: u64,
}

impl Rank {
    pub fn new(journal: &Snapshot) -> Rank {
        let mut selections = journal.selectors.iter().filter_map(|progress| progress.selector.parse().ok());
        Rank {
            rank: journal.identity.rank,
            world: None,
            local_rank: journal.identity.local_rank,
            rank_source: journal.identity.source.clone(),
            host: journal.origin.host.clone(),
            pid: journal.origin.pid,
            chosen: journal.chosen,
            calls: journal.tallies.iter().map(|tally| tally.calls).fold(journal.untallied, u64::saturating_add),
            ranges: journal.ranges_made,
            selects_every_call: journal.chosen
                && selections.any(|it: Selection| it.selectors().iter().any(Selector::picks_every_call)),
        }
    }
}

impl Range {
    pub fn new(journal: &Snapshot, range: &journal::Range, groups: &Groups) -> Range {
        let mut range = Range::of_rank(journal.identity.rank, journal.liveness, range);
        range.set_group(journal, groups);
        range
    }

    pub fn set_group(&mut self, journal: &Snapshot, groups: &Groups) {
        let group = self.comm.and_then(|comm| groups.of(journal, comm));
        self.members = group.and_then(|group| group.members()).map(|members| members.to_string());
        self.facts.set_group(group);
    }

    pub fn of_rank(rank: u32, liveness: Liveness, range: &journal::Range) -> Range {
        let (call, closed) = (range.call(), range.state == RangeState::Closed);
        let notes = [
            (
                !closed && !matches!(liveness, Liveness::Copied(_)),
                "it has not ended: the job stopped inside it, or is still there",
            ),
            (!closed && matches!(liveness, Liveness::Copied(_)), "it was open when its journal was last copied"),
            (range.flags.has(Flags::GRAPH), "it holds a whole CUDA graph, so its numbers are not those of one call"),
            (range.flags.has(Flags::CUT_SHORT), "it ended before its span's last match"),
            (range.flags.has(Flags::EXTENDED), "it could not end on time, so it may hold later work"),
            (range.flags.has(Flags::FAILED), "NCCL or the profiler returned an error inside it"),
            (
                range.flags.has(Flags::SIBLINGS),
                "it also holds the NCCL kernels of another rank on its GPU, and its counts are of them all",
            ),
        ];
        let flags = [(Flags::FIRST_USE, RangeFlag::FirstUse), (Flags::SIBLINGS, RangeFlag::OtherRanks)];
        let kernels = range
            .kernels
            .iter()
            .map(|kernel| Kernel { name: KernelName::new(&kernel.name).demangled, launches: kernel.launches });
        let mut facts = CallFacts { sites: range.site.iter().cloned().collect(), ..CallFacts::default() };
        facts.set_choices(range.choice.iter().map(|choice| (None, choice)));
        Range {
            label: range.label(rank),
            rank,
            opened_by: match range.subject {
                Subject::Call(_) => "call",
                Subject::Kernel(_) => "kernel",
                Subject::App => "app",
            },
            op: call.map(|call| call.op.name()),
            sizes: SizeRange::of(call.and_then(|call| call.size).into_iter()),
            dtype: call.and_then(|call| call.dtype).map(|dtype| dtype.name()),
            nranks: call.map(|call| call.nranks),
            comm: call.map(|call| call.comm),
            peer: call.and_then(|call| call.peer),
            sequence: call.map(|_| range.sequence),
            members: None,
            facts,
            occurrence: range.occurrence,
            calls: range.calls,
            grouped: range.flags.has(Flags::GROUPED),
            graph: range.flags.has(Flags::GRAPH),
            closed,
            launches: range.launches,
            kernels: kernels.collect(),
            findings: Vec::new(),
            figures: Vec::new(),
            metrics: Vec::new(),
            samples: Vec::new(),
            passes: None,
            ncu_report: None,
            notes: notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.into()).collect(),
            flags: flags.into_iter().filter(|(flag, _)| range.flags.has(*flag)).map(|(_, flag)| flag).collect(),
            range_ns: None,
            kernel_ns: None,
            rates: Vec::new(),
            link: None,
            call,
            sm_clock: None,
            skew_ns: range.skew_ns,
            counters: None,
        }
    }

    pub fn varies(&self) -> bool {
        self.counters.as_ref().is_some_and(|counters| counters.varies)
    }

    /// Whether it is a row in the table of `--each`.
    pub fn is_one_of_each(&self) -> bool {
        self.counters.as_ref().is_some_and(|counters| counters.each)
    }

    /// Whether its counts are likely to include spinning for a peer.
    pub fn has_spun(&self) -> bool {
        self.flags.iter().any(|flag| [RangeFlag::Waited, RangeFlag::PassesDisagree].contains(flag))
    }

    /// Its label, less what differs between occurrences and ranks.
    pub fn subject(&self) -> &str {
        self.label.rsplit_once(" #").map_or(&self.label, |(subject, _)| subject)
    }

    /// Its notes, and its flags in words. Flags that only counters have are among the notes already.
    pub fn caveats(&self) -> impl Iterator<Item = &str> {
        let has_note = |flag: &RangeFlag| self.counters.as_ref().is_some_and(|counters| counters.flags.contains(flag));
        let flags = self.flags.iter().filter(move |flag| !self.metrics.is_empty() && !has_note(flag));
        self.notes.iter().map(String::as_str).chain(flags.filter_map(|flag| -> Option<&str> { flag.explain() }))
    }

    /// The likeliest reason why it holds no kernel.
    pub fn why_empty(&self) -> &'static str {
        match (self.nranks, self.sizes.size, self.op) {
            (None, ..) => "no kernel was launched in it",
            (Some(1), ..) => {
                "its communicator has one rank, for which NCCL launches no kernel; add nranks= to the selector"
            }
            (.., Some("putsignal" | "signal" | "waitsignal")) => "one-sided calls run without a kernel",
            (_, Some(0), _) => "the call has no elements; add size=1.. to the selector",
            _ => "NCCL launched no kernel, as when it uses the copy engines",
        }
    }
}
