//! A journal's content as ordinary values.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::details::{Details, TextId};
use super::pulse::{Joining, Pulse};
use crate::call::{Call, Choice, Exchange, KernelName, Site};
use crate::run::note::Note;
use crate::run::process::ProcessId;
use crate::run::request::Request;

/// A copy that is older than this says nothing of its rank's present state.
pub const STALE_SECONDS: u64 = 90;

/// Everything that one journal held at one moment.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Snapshot {
    pub origin: Origin,
    pub identity: Identity,
    /// The UUID of the rank's GPU.
    pub gpu: Option<u128>,
    pub gpu_limits: GpuLimits,
    pub liveness: Liveness,
    /// Whether the policy's rank list includes this rank.
    pub chosen: bool,
    /// Whether it will take no more passes of counters for its policy.
    pub has_collected: bool,
    pub joining: Option<Joining>,
    /// The [`Machine::id`](crate::run::process::Machine::id) of the process's machine, if the journal has recorded it.
    pub machine: Option<u64>,
    pub pulse: Pulse,
    /// NCCL's kernels that were seen outside its calls, as those of a static NCCL are.
    pub nccl_launches: u64,
    pub selectors: Vec<Progress>,
    /// The latest policy that asked anything of the rank. Clearing the policy leaves this as it is.
    pub request: Request,
    /// Names the selectors in force: by their policy's serial number, or by the time of the `rangeshim_arm` that set them.
    pub selection_serial: u64,
    /// Whether the selectors are waiting for the start that the ranks have agreed on.
    pub waiting: bool,
    /// In their order of creation. Those that have ended may have given way to later ones.
    pub comms: Vec<Communicator>,
    pub comms_made: u64,
    /// Distinct calls, those that moved most bytes first. Last come those whose sizes found no room, without a size.
    pub tallies: Vec<Tally>,
    /// The latest calls, oldest first. Empty unless the journal is a file.
    pub recent: Vec<Recent>,
    /// The number of the latest call.
    pub logged_calls: u64,
    pub sites: BTreeMap<TextId, Site>,
    pub choices: BTreeMap<TextId, Choice>,
    /// Sites and choices that found no room.
    pub lost_texts: u64,
    pub ranges: Vec<Range>,
    /// All ranges, with those past the journal's capacity.
    pub ranges_made: u64,
    /// Calls that found no room among the tallies.
    pub untallied: u64,
    /// Launches that were chosen to be timed, and could not be.
    pub untimed: u64,
    /// Calls that were recorded into a CUDA graph rather than run.
    pub captured: u64,
    /// Names of kernels: those in ranges, and under a `kernel=` selector the first ones launched.
    pub kernel_names: Vec<String>,
    /// The library's latest warnings, oldest first.
    pub notes: Vec<Note>,
    /// How many of `notes` were made before `request` began. Formats 1 and 2 do not tell, and have 0 here.
    pub earlier_notes: usize,
}

impl Snapshot {
    /// The warnings that the library has given since the rank's latest request began.
    pub fn notes_of_request(&self) -> &[Note] {
        self.notes.get(self.earlier_notes..).unwrap_or_default()
    }

    /// The process that wrote the journal.
    pub fn process(&self) -> ProcessId {
        let existed_at_ns = self.machine.map(|_| self.pulse.first_ns);
        ProcessId { host: self.origin.host.clone(), machine: self.machine, pid: self.origin.pid, existed_at_ns }
    }

    /// The communicator that calls know by `index`.
    pub fn comm(&self, index: u32) -> Option<&Communicator> {
        self.comms.binary_search_by_key(&index, |comm| comm.index).ok().map(|at| &self.comms[at])
    }

    /// The exchange that the calls of one NCCL `group` make on the communicator `comm`, if they make one.
    pub fn exchange_in(&self, group: &[Recent], comm: u32) -> Option<Exchange> {
        let own = group.iter().filter(|recent| recent.call.comm == comm && recent.call.op.is_point_to_point());
        let transfers = Vec::from_iter(own.map(|recent| (recent.call, recent.sequence)));
        Exchange::of(&transfers, self.comm(comm).map(|comm| comm.rank))
    }

    /// How far it can be behind a rank that is alive, which is zero unless it is a copy.
    pub fn longest_lag(&self) -> Duration {
        let largest = || self.comms.iter().map(|comm| comm.nranks).max();
        match self.liveness {
            Liveness::Copied(_) => {
                crate::run::pace::copy_interval(self.identity.world_size.or_else(largest).unwrap_or(1))
            }
            Liveness::Current | Liveness::Exited => Duration::ZERO,
        }
    }

    /// Whether `kernel_names` has run out of room for kernels outside ranges.
    pub fn may_lack_kernel_names(&self) -> bool {
        self.kernel_names.iter().map(|name| name.len() + 1).sum::<usize>() >= super::layout::SUGGESTED_NAME_BYTES
    }

    /// Whether it is a copy too old to say anything of its rank at the time `now`.
    pub fn is_stale(&self, now: u64) -> bool {
        matches!(self.liveness, Liveness::Copied(time) if now.saturating_sub(time) / 1_000_000_000 > STALE_SECONDS)
    }
}

/// What the driver says of a GPU. Format 1 has none of it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuLimits {
    pub sms: Option<u64>,
    pub dram_bytes_a_second: Option<u64>,
}

/// The process that wrote a journal.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    pub host: String,
    pub pid: u32,
    pub program: String,
    /// When the journal was started, in the unit of [`now`](super::now).
    pub started: u64,
    /// For a journal on a network file system, the node-local file that it is copied from.
    pub original: Option<PathBuf>,
}

/// Which rank a journal belongs to, and how that was known.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Identity {
    pub rank: u32,
    pub local_rank: u32,
    pub world_size: Option<u32>,
    /// A variable's name, `communicator` or `default`.
    pub source: String,
}

/// How far a snapshot can be taken for the rank's present state.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Liveness {
    /// The process left through `exit`, and this is its last word.
    Exited,
    /// Read from the memory that the hooks write: complete, even if the process was killed.
    #[default]
    Current,
    /// A copy taken at this time. What happened later is unknown.
    Copied(u64),
}

impl Liveness {
    /// From a journal's header, in which `copied` is 0 unless it is a copy.
    pub(super) fn of(has_exited: bool, copied: u64) -> Liveness {
        match (has_exited, copied) {
            (true, _) => Liveness::Exited,
            (false, 0) => Liveness::Current,
            (false, time) => Liveness::Copied(time),
        }
    }
}

/// How one selector has fared.
#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    /// The canonical form.
    pub selector: String,
    pub matches: u64,
    /// Or, where calls are timed, those that it has chosen.
    pub ranges: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Communicator {
    /// Its place in the rank's order of creation.
    pub index: u32,
    /// The name that the job gave NCCL for it.
    pub name: Option<String>,
    /// Equal on all members within one launch, and different in every launch.
    pub id: u64,
    /// 0 for a communicator from a split that was never used.
    pub nranks: u32,
    pub rank: u32,
    pub ended: bool,
    /// Collective calls made on it, and its latest call of any kind. Only a file has them.
    pub collectives: u64,
    pub latest: Option<Recent>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tally {
    pub call: Call,
    pub calls: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recent {
    /// The call's number on this rank, from 1.
    pub number: u64,
    pub call: Call,
    /// Its number on its communicator, from 0; per peer and direction for a send or receive.
    pub sequence: u64,
    pub details: Details,
    pub choice: Option<TextId>,
}

impl Recent {
    /// Whether `next` was made in the same NCCL group.
    pub fn is_grouped_with(&self, next: &Recent) -> bool {
        self.details.group != 0 && self.details.group == next.details.group
    }
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum RangeState {
    Open = 1,
    /// All its work was enqueued. This is recorded before the profiler stops, as ncu may end the
    /// process there.
    Closed = 2,
}

/// What else is known of a range.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Flags(pub(super) u64);

impl Flags {
    pub const NONE: Flags = Flags(0);
    /// It brackets the outermost `ncclGroupEnd`, and so the whole group.
    pub const GROUPED: Flags = Flags(1);
    /// It ended before its span did.
    pub const CUT_SHORT: Flags = Flags(2);
    /// It could not end when it should have, and may hold later work.
    pub const EXTENDED: Flags = Flags(4);
    /// NCCL returned an error inside it.
    pub const FAILED: Flags = Flags(8);
    /// It brackets the replay of a CUDA graph, and so the whole graph.
    pub const GRAPH: Flags = Flags(16);
    /// It is one pass of a [reading](crate::run::reading).
    pub const PASS: Flags = Flags(32);
    /// Its call is the rank's first of that op, size, type and communicator.
    pub const FIRST_USE: Flags = Flags(64);
    /// It also holds NCCL kernels of another rank of its process, which has the same CUDA context.
    pub const SIBLINGS: Flags = Flags(128);

    pub fn with(self, flag: Flags) -> Flags {
        Flags(self.0 | flag.0)
    }

    pub fn without(self, flag: Flags) -> Flags {
        Flags(self.0 & !flag.0)
    }

    pub fn has(self, flag: Flags) -> bool {
        self.0 & flag.0 != 0
    }
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct RangeKernel {
    /// As the driver gives it, which is mangled.
    pub name: String,
    pub launches: u64,
}

/// What opened a range.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Subject {
    Call(Call),
    /// A launch of the kernel with this mangled name.
    Kernel(String),
    /// The job's own call to start the profiler.
    App,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Range {
    pub state: RangeState,
    pub flags: Flags,
    /// With [`Flags::SIBLINGS`], the host's time from its first launch to its last; 0 if they were held, to start together.
    #[serde(default)]
    pub skew_ns: u32,
    pub subject: Subject,
    /// For a call, its number on its communicator.
    pub sequence: u64,
    /// The selector's place in the policy.
    pub selector: usize,
    /// The selector's matches before this one, which is the `skip=` that picks it.
    pub occurrence: u64,
    /// NCCL calls inside the range.
    pub calls: u64,
    /// Kernel launches inside the range, with any that `kernels` had no room for.
    pub launches: u64,
    pub kernels: Vec<RangeKernel>,
    /// Of the call that opened it.
    #[serde(default)]
    pub site: Option<Site>,
    #[serde(default)]
    pub choice: Option<Choice>,
}

impl Range {
    /// A range that is about to open.
    pub fn new(subject: Subject, sequence: u64, selector: usize, occurrence: u64) -> Range {
        let state = RangeState::Open;
        let flags = Flags::NONE;
        Range {
            state,
            flags,
            skew_ns: 0,
            subject,
            sequence,
            selector,
            occurrence,
            calls: 0,
            launches: 0,
            kernels: Vec::new(),
            site: None,
            choice: None,
        }
    }

    pub fn call(&self) -> Option<Call> {
        if let Subject::Call(call) = self.subject { Some(call) } else { None }
    }

    /// A further NVTX label, for a line of Python. ncu puts quotes around it.
    pub fn site_label(&self) -> Option<String> {
        let site = self.site.as_ref().filter(|site| site.line.is_some())?;
        Some(format!("at {site}").replace('"', "?"))
    }

    /// The inner NVTX label. It avoids the characters that mean something in ncu's NVTX filters.
    pub fn label(&self, rank: u32) -> String {
        let subject = match &self.subject {
            Subject::Call(call) => call.to_string(),
            Subject::App => "app".into(),
            Subject::Kernel(name) => {
                let base = KernelName::new(name).base;
                let plain = base.chars().take(100).map(|c| if c.is_ascii_alphanumeric() { c } else { '_' });
                "kernel ".chars().chain(plain).collect()
            }
        };
        let graph = if self.flags.has(Flags::GRAPH) { "whole graph with " } else { "" };
        format!("{graph}{subject} #{} rank={rank}", self.occurrence)
    }
}
