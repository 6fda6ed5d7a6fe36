//! The content of a rank's journal as plain Rust values, in place of the file's packed atomic words.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::comm_calls::LatestCommCall;
use super::details::{Details, TextId};
use super::pulse::{Joining, Pulse};
use super::range::Range;
use crate::call::{Call, Choice, Exchange, Layer, Site};
use crate::run::note::Note;
use crate::run::process::ProcessId;
use crate::run::request::Request;

/// A periodic copy of a rank's journal that is older than this says nothing of the rank's present state.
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
    /// Whether this rank is among those that the user has asked to profile.
    pub chosen: bool,
    /// Whether the rank has finished collecting GPU counters for its current policy.
    pub has_collected: bool,
    pub joining: Option<Joining>,
    /// The [`Machine::id`](crate::run::process::Machine::id) of the process's machine, if the journal has recorded it.
    pub machine: Option<u64>,
    pub pulse: Pulse,
    /// How many of NCCL's kernels were launched outside any NCCL call that the library saw. With a statically linked
    /// NCCL, that is all of them.
    pub nccl_launches: u64,
    pub selectors: Vec<Progress>,
    /// Identifies the latest policy that asked the rank to profile, time or trace anything. Clearing the policy leaves
    /// this as it is.
    pub request: Request,
    /// Identifies the set of selectors in force: by the serial number of the policy that holds them, or by the time at
    /// which the job set them through `rangeshim_arm`.
    pub selection_serial: u64,
    /// Whether new selectors are still inactive, because the rank has yet to reach the collective at which all ranks
    /// agreed to start using them.
    pub waiting: bool,
    /// The rank's communicators, in their order of creation. One that has ended may be missing, because its record was
    /// reused for a later one.
    pub comms: Vec<Communicator>,
    /// The rank's implied communicators: one for each kernel that communicates and is not NCCL's, in order of first
    /// launch. See [`Provider`](crate::Provider).
    pub implied_comms: Vec<Communicator>,
    /// How many communicators the rank has had, real and implied.
    pub comms_made: u64,
    /// A count for each distinct NCCL call, with the calls that moved the most bytes first. Calls that found no room in
    /// the journal's main table come last, and are counted without their sizes.
    pub tallies: Vec<Tally>,
    /// The rank's latest NCCL calls, oldest first. This is empty if the rank keeps its journal only in memory.
    pub recent: Vec<Recent>,
    /// How many calls the rank has logged, which is also the number of its latest call.
    pub logged_calls: u64,
    pub sites: BTreeMap<TextId, Site>,
    pub layers: BTreeMap<TextId, Layer>,
    pub choices: BTreeMap<TextId, Choice>,
    /// How many call sites and choices of algorithm found no room in the journal.
    pub lost_texts: u64,
    pub ranges: Vec<Range>,
    /// How many profiler ranges the rank has made, including those that the journal had no room to describe.
    /// Consecutive passes of GPU counter collection share one record, and count as one.
    pub ranges_made: u64,
    /// How many NCCL calls are missing from `tallies`, because the journal's tables of distinct calls were full.
    pub untallied: u64,
    /// How many launches of NCCL work were selected for timing, but could not be timed.
    pub untimed: u64,
    /// How many calls were captured into a CUDA graph rather than run.
    pub captured: u64,
    /// The names of the kernels in profiler ranges. Under a `kernel=` selector, the first kernels that the rank
    /// launched are here too, matched or not. So are the kernels that `--comm-kernel` matches.
    pub kernel_names: Vec<String>,
    /// The library's latest warnings, oldest first.
    pub notes: Vec<Note>,
    /// How many of the warnings in `notes` were given before the rank adopted `request`. File formats 1 and 2 do not
    /// tell, and have 0 here.
    pub earlier_notes: usize,
}

impl Snapshot {
    /// The warnings that the library has given since the rank adopted its latest profiling request.
    pub fn notes_of_request(&self) -> &[Note] {
        self.notes.get(self.earlier_notes..).unwrap_or_default()
    }

    /// The process that wrote the journal.
    pub fn process(&self) -> ProcessId {
        let existed_at_ns = self.machine.map(|_| self.pulse.first_ns);
        ProcessId { host: self.origin.host.clone(), machine: self.machine, pid: self.origin.pid, existed_at_ns }
    }

    /// Returns the communicator that has this `index` in the rank's order of creation. [`Call::comm`] is such an index.
    pub fn comm(&self, index: u32) -> Option<&Communicator> {
        match self.comms.binary_search_by_key(&index, |comm| comm.index) {
            Ok(at) => Some(&self.comms[at]),
            Err(_) => self.implied_comms.iter().find(|comm| comm.index == index),
        }
    }

    /// The rank's real communicators, and then its implied ones.
    pub fn all_comms(&self) -> impl Iterator<Item = &Communicator> + Clone {
        self.comms.iter().chain(&self.implied_comms)
    }

    /// Whether `other` is surely the journal of a member of this rank's communicator with the id `comm_id`.
    ///
    /// All ranks that launch one kernel give its implied communicator the same id, even if they do so in separate sets.
    /// So two of them count as peers only if the job has room for just one set, or if what the kernel has told of
    /// itself fits a real communicator of both, or a block of consecutive ranks that holds both.
    pub fn shares_comm(&self, comm_id: u64, other: &Snapshot) -> bool {
        let record_in_other = |id: u64| other.all_comms().find(|comm| comm.id == id);
        let Some(theirs) = record_in_other(comm_id) else { return false };
        let Some(own) = self.implied_comms.iter().find(|comm| comm.id == comm_id) else { return true };
        let job_size = self.identity.world_size.or_else(|| self.comms.iter().map(|comm| comm.nranks).max());
        if job_size.is_some_and(|size| size <= own.nranks.max(2)) {
            return true;
        }
        if own.nranks == 0 {
            return false;
        }
        let mut of_its_size = self.comms.iter().filter(|comm| comm.nranks == own.nranks).peekable();
        if own.rank == Communicator::UNKNOWN_RANK {
            return of_its_size.peek().is_some() && of_its_size.all(|comm| record_in_other(comm.id).is_some());
        }
        let numbers_both_alike = |comm: &Communicator| {
            comm.rank == own.rank && record_in_other(comm.id).is_some_and(|its| its.rank == theirs.rank)
        };
        let block_start = |journal: &Snapshot, member: u32| {
            (journal.identity.rank % own.nranks == member).then(|| journal.identity.rank - member)
        };
        of_its_size.any(numbers_both_alike)
            || block_start(self, own.rank).is_some_and(|start| Some(start) == block_start(other, theirs.rank))
    }

    /// Returns the all-to-all that the sends and receives of one NCCL `group` make on the communicator `comm`, if they
    /// make one.
    pub fn exchange_in(&self, group: &[Recent], comm: u32) -> Option<Exchange> {
        let own = group.iter().filter(|recent| recent.call.comm == comm && recent.call.op.is_point_to_point());
        let transfers = Vec::from_iter(own.map(|recent| (recent.call, recent.sequence)));
        Exchange::of(&transfers, self.comm(comm).map(|comm| comm.rank))
    }

    /// Returns how far this snapshot can lag behind a rank that is alive. That is zero unless it was read from a
    /// periodic copy of the journal, as on a network file system.
    pub fn longest_lag(&self) -> Duration {
        let largest = || self.comms.iter().map(|comm| comm.nranks).max();
        match self.liveness {
            Liveness::Copied(_) => {
                // A copy of a journal lags by up to the time between two copies. That time grows with the job's number
                // of ranks, to limit the load on the file server. If that number is unknown, the size of the rank's
                // largest communicator is used instead.
                crate::run::pace::copy_interval(self.identity.world_size.or_else(largest).unwrap_or(1))
            }
            Liveness::Current | Liveness::Exited => Duration::ZERO,
        }
    }

    /// Whether `kernel_names` may be incomplete, because the journal ran out of room for kernels outside profiler
    /// ranges.
    pub fn may_lack_kernel_names(&self) -> bool {
        self.kernel_names.iter().map(|name| name.len() + 1).sum::<usize>() >= super::layout::SUGGESTED_NAME_BYTES
    }

    /// Whether the journal is a periodic copy that is too old, at the time `now`, to say anything of its rank.
    pub fn is_stale(&self, now: u64) -> bool {
        matches!(self.liveness, Liveness::Copied(time) if now.saturating_sub(time) / 1_000_000_000 > STALE_SECONDS)
    }
}

/// A GPU's number of SMs and its peak DRAM bandwidth, as the driver reports them. Journals of format 1 have neither.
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
    /// The node-local file from which the journal is copied, if the run directory is on a network file system.
    pub original: Option<PathBuf>,
}

/// Which rank a journal belongs to, and how that was known.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Identity {
    pub rank: u32,
    pub local_rank: u32,
    pub world_size: Option<u32>,
    /// Where the rank number came from: the name of a launcher's environment variable, `communicator` or `default`.
    pub source: String,
}

/// How up to date a snapshot of a rank's journal is.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Liveness {
    /// The process left through `exit`, and the journal is final.
    Exited,
    /// The journal is the file that the hooks write. It is complete, even if the process was killed.
    #[default]
    Current,
    /// The journal is a copy that was taken at this time. What happened later is unknown.
    Copied(u64),
}

impl Liveness {
    /// Works the liveness out from a journal's header. `copied` is when the copy was taken, or 0 for the original.
    pub(super) fn of(has_exited: bool, copied: u64) -> Liveness {
        match (has_exited, copied) {
            (true, _) => Liveness::Exited,
            (false, 0) => Liveness::Current,
            (false, time) => Liveness::Copied(time),
        }
    }
}

/// How much one selector has matched on a rank, and how many profiler ranges it has made there.
#[derive(Clone, Debug, PartialEq)]
pub struct Progress {
    /// The selector, in its canonical form.
    pub selector: String,
    pub matches: u64,
    /// How many profiler ranges the selector has made. Under `--time`, how many calls it has picked for timing.
    pub ranges: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Communicator {
    /// The communicator's place in the rank's order of creation, from 0.
    pub index: u32,
    /// The name that the job gave the communicator in its `ncclConfig_t`, or else PyTorch's description of its process
    /// group. An implied communicator has its kernel's name.
    pub name: Option<String>,
    /// An id that is equal on all the communicator's ranks within one run of the job, and differs between runs.
    pub id: u64,
    /// The communicator's size. It is 0 if the communicator came from `ncclCommSplit` and was never used, or if it
    /// is implied and its kernel does not tell.
    pub nranks: u32,
    /// The rank's number in the communicator, or [`Communicator::UNKNOWN_RANK`].
    pub rank: u32,
    pub ended: bool,
    /// Set if NCCL runs the communicator's kernels in one queue with those of other communicators, as it does for a
    /// parent with `splitShare` and its children. Holds the index of the first of them.
    pub queue_family: Option<u32>,
    /// The latest call that has managed the communicator, such as `ncclCommDestroy`. A blocking call that makes a
    /// communicator is in [`Snapshot::joining`] instead.
    pub latest_comm_call: Option<LatestCommCall>,
    /// The number of the latest `ncclCommSplit` of the communicator that the rank has begun. The numbers go from 1 to
    /// 15 and then round again, which is enough to tell whether two ranks have come to the same split.
    pub latest_split: Option<u8>,
    /// How many collectives the rank has called on the communicator. A journal that is kept only in memory lacks this.
    pub collectives: u64,
    /// The rank's latest call of any kind on the communicator. A journal that is kept only in memory lacks this.
    pub latest: Option<Recent>,
}

impl Communicator {
    /// The rank's number in an implied communicator whose kernel does not tell it.
    pub const UNKNOWN_RANK: u32 = u32::MAX;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tally {
    pub call: Call,
    pub calls: u64,
    /// The line of Python that made the first of these calls. Later ones may come from other lines.
    pub first_site: Option<TextId>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recent {
    /// The call's number on this rank, from 1.
    pub number: u64,
    pub call: Call,
    /// The call's number on its communicator, from 0. Sends and receives are numbered apart, for each peer and
    /// direction.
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
