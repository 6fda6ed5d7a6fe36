//! A plan: a policy (the selectors, ranks and mode that the user asks for), with one rank's count of matches for each
//! selector.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use rangeshim_protocol::fast_path::rarely;
use rangeshim_protocol::request::Request;
use rangeshim_protocol::{Call, Op, Policy, Selector, Target};

use crate::base::thread::ThreadId;
use crate::cuda::driver::DeviceStream;
use crate::state::agreed_start::{AgreedStart, CommStart};
use crate::state::cursor::Cursor;
use crate::state::event::Event;

/// A policy (the selectors, ranks and mode that the user asks for), and one rank's progress through its selectors.
pub struct Plan {
    pub policy: &'static Policy,
    /// For each of the policy's selectors, the rank's count of matches and where its next profiler range starts or
    /// ends.
    pub cursors: Vec<Cursor>,
    /// The back end that measures the policy's profiler ranges, or `None` if the policy makes no ranges.
    pub range_backend: Option<RangeBackendKind>,
    /// The back end that must be told of each NCCL call, if any must.
    pub observer: Option<ObserverKind>,
    pub needs: Needs,
    /// A number that grows each time a `Plan` is put into force, and so tells which of two is newer.
    generation: AtomicU64,
    /// Identifies the user's request for measurements that this rank is serving. Results are labelled with it, so that
    /// those of different requests stay apart.
    pub request: Request,
    /// Identifies the set of selectors in force: the value of `Registry::selection_serial` when this `Plan` was put
    /// into force.
    selection_serial: AtomicU64,
    pub recording: CallRecording,
    /// Set once the rank has stopped reading each NCCL call's stack to find where the training step repeats
    /// ([`CallRecording::SitesForStep`]). It stops when the stacks are no longer needed.
    has_stopped_reading_sites: AtomicBool,
    prefilter: Prefilter,
    /// A bit for each op whose calls must be journalled in full, and not only counted.
    detailed_ops: u32,

    /// Whether every NCCL call must take the hooks' slow path, even if no selector matches it.
    follows_all: bool,
    pub follows_exchanges: bool,
    pub agreed_start: AgreedStart,
}

/// Names one of a rank's back ends that measure ranges.
#[derive(Clone, Copy)]
pub enum RangeBackendKind {
    Markers,
    Counters,
}

/// Names one of a rank's back ends that follow NCCL's calls.
#[derive(Clone, Copy)]
pub enum ObserverKind {
    BatchLabels,
    Counters,
    Timing,
}

/// Which measuring back ends a policy uses. The default is none, for a policy that selects nothing.
#[derive(Clone, Copy, Default)]
pub struct PlanBackends {
    /// The back end that measures profiler ranges, or `None` if the policy makes no ranges.
    pub ranges: Option<RangeBackendKind>,
    pub observer: Option<ObserverKind>,
    pub needs: Needs,
}

/// What the measuring code (the back ends) needs from the rest of the library, for the measurements that the user has
/// asked for.
#[derive(Clone, Copy, Default)]
pub struct Needs {
    /// Set if GPU counters are collected. Each profiler range then collects only some of the counters, so one result
    /// takes several ranges. A selector therefore makes ranges until the back end stops it, and its `count=` does not
    /// limit their number.
    pub passes: bool,
    /// Opening and closing a range waits for the whole GPU, so no NCCL work may be running then (rule 8).
    pub idle_gpu: bool,
    /// Set if ranks that share a CUDA context must start their kernels of a collective together, as when GPU counters
    /// are collected. Otherwise the counters would include the first kernel's spinning while it waits for the others.
    pub common_start: bool,
    /// The back end that observes NCCL calls must be told of all-to-alls that are written as grouped sends and
    /// receives, whether or not a selector asks for them.
    pub exchanges: bool,
    /// The back end that observes NCCL calls must be told of every call, so none may take the hooks' fast path.
    pub every_call: bool,
    /// The back end that times kernels must also see those that a non-blocking communicator launches after its NCCL
    /// call has returned.
    pub deferred_kernels: bool,
    /// The library's background thread must run, to call `GpuMeter::tick` periodically.
    pub ticks: bool,
}

/// One NCCL call, kernel launch or profiler start by the job that a selector has matched.
#[derive(Clone, Copy)]
pub struct Match {
    pub plan: &'static Plan,
    pub cursor: &'static Cursor,
    /// How many matches the selector had before this one.
    pub occurrence: u64,
    pub event: Event,
    /// The CUDA stream and device on which the matched call or kernel will run.
    pub stream: DeviceStream,
    pub thread: ThreadId,
}

/// A test of an NCCL call's op and size that takes a few instructions. A call that fails it can match none of the
/// selectors.
#[derive(Clone, Copy)]
struct Prefilter {
    /// A bit for each NCCL op that some selector may match.
    ops: u32,
    least_size: u64,
    greatest_size: u64,
}

impl Prefilter {
    const ANY_CALL: Prefilter = Prefilter { ops: u32::MAX, least_size: 0, greatest_size: u64::MAX };

    /// Returns the narrowest filter that lets through every call that any of `selectors` may match.
    fn of(selectors: &[Selector]) -> Prefilter {
        let mut filter = Prefilter { ops: 0, least_size: u64::MAX, greatest_size: 0 };
        for selector in selectors {
            filter.ops |= selector.ops();
            let (least, greatest) = if selector.names(Op::AllToAllV) {
                // This selector can match an all-to-all that the job writes as grouped sends and receives. Their sizes
                // say nothing of the all-to-all's size, so the filter must pass sends and receives of any size.
                filter.ops |= 1 << Op::Send as u32 | 1 << Op::Recv as u32;
                (0, u64::MAX)
            } else {
                selector.sizes()
            };
            filter.least_size = filter.least_size.min(least);
            filter.greatest_size = filter.greatest_size.max(greatest);
        }
        filter
    }

    #[inline(always)]
    fn passes(self, call: &Call) -> bool {
        self.ops & (1 << call.op as u32) != 0
            && call.size.is_none_or(|size| self.least_size <= size && size <= self.greatest_size)
    }
}

/// What a rank's journal records of the NCCL calls that no selector matches.
#[derive(Clone, Copy, PartialEq)]
pub enum CallRecording {
    /// Only the number of calls of each op is kept.
    Ops,
    Calls,
    /// Each call is kept with its site, which is the line that made it, and with the algorithm that NCCL chose.
    Sites,
    /// Each call is recorded. The profiled ranks also record the source line that made it, for as long as we are
    /// looking for the training step that repeats in the sequence of calls. Without the lines, equal calls from
    /// different places would look alike, and one layer of the model would be taken for a whole step.
    SitesForStep,
}

/// A bit for each op whose calls must be journalled in full: a copy of the newest `Plan::detailed_ops`, which hooks can
/// read before they know the call's rank.
static DETAILED_OPS: AtomicU32 = AtomicU32::new(0);

/// Guesses [`Plan::needs_full_record`] before the call's rank is known, so that a hook can try the right fast path
/// first.
#[inline(always)]
pub fn likely_needs_full_record(op: Op) -> bool {
    DETAILED_OPS.load(Relaxed) & (1 << op as u32) != 0
}

impl Plan {
    /// Makes one rank's state for `policy`, the selectors, ranks and mode that the user asks for. [`Plan::start`] must
    /// be called before it is used. A `Plan` is never freed, because a hook may still be using one that has been
    /// replaced.
    ///
    /// - `request` identifies the user's request under which results are filed.
    /// - `backends` names the code that measures, and what that code `needs` from our hooks.
    /// - `starts` has each communicator's agreed first sequence number for the policy, and is empty to begin at once.
    /// - `recording` says how much of each NCCL call goes in the rank's journal.
    pub fn new(
        policy: &'static Policy,
        request: Request,
        backends: PlanBackends,
        starts: Vec<CommStart>,
        recording: CallRecording,
    ) -> &'static Plan {
        let needs = backends.needs;
        let selectors = policy.select.selectors();
        let cursors = selectors.iter().enumerate().map(|(index, selector)| Cursor::new(index, selector));
        // Decide whether to look for all-to-alls that the job writes as an NCCL group of sends and receives, which we
        // call exchanges. That is needed if a measuring back end or a selector asks for them.
        let follows_exchanges = needs.exchanges || selectors.iter().any(|selector| selector.names(Op::AllToAllV));
        // Every NCCL call must take the hooks' slow path if a back end needs to see them all, or if their call sites
        // are recorded. The same holds if a selector matches something other than NCCL calls: kernels, or the job's own
        // `cudaProfilerStart`.
        let follows_all = needs.every_call
            || matches!(recording, CallRecording::Sites | CallRecording::SitesForStep)
            || selectors.iter().any(|selector| selector.target != Target::Calls);
        // The prefilter is a quick test of a call's op and size, and calls that fail it take the hooks' fast path.
        // Every call must pass it if all must take the slow path (`follows_all`). So too if the ranks have agreed to
        // apply these selectors only from certain collectives on (`starts`), since any collective may be one of them.
        let prefilter = if follows_all || !starts.is_empty() { Prefilter::ANY_CALL } else { Prefilter::of(selectors) };
        // Work out which ops have their calls recorded in full in the rank's journal, with one bit for each op.
        // Normally all do. Under `CallRecording::Ops`, only the ops that a selector may match do, and the calls of
        // other ops are only counted.
        let detailed_ops = if recording != CallRecording::Ops { u32::MAX } else { prefilter.ops };
        Box::leak(Box::new(Plan {
            policy,
            cursors: cursors.collect(),
            range_backend: backends.ranges,
            observer: backends.observer,
            needs,
            generation: 0.into(),
            request,
            selection_serial: 0.into(),
            recording,
            has_stopped_reading_sites: false.into(),
            prefilter,
            detailed_ops,
            follows_all,
            follows_exchanges,
            agreed_start: AgreedStart::new(starts),
        }))
    }

    /// Resets this rank's counts of selector matches, so that a new or a reused `Plan` can be put into force.
    /// `selection_serial` is the number by which the rank's journal tells this set of selectors from earlier ones.
    pub fn start(&'static self, selection_serial: u64) -> &'static Plan {
        static GENERATIONS: AtomicU64 = AtomicU64::new(0);
        // Give this `Plan` a higher generation number than any before it. Other code compares generations to tell which
        // of two `Plan`s is newer, and whether something that it has cached for a `Plan` is stale.
        self.generation.store(GENERATIONS.fetch_add(1, Relaxed), Relaxed);
        self.selection_serial.store(selection_serial, Relaxed);
        self.has_stopped_reading_sites.store(false, Relaxed);
        self.cursors.iter().for_each(|cursor| cursor.rewind(self.needs.passes));
        // Publish which ops must have their calls recorded in full in the journal. Hooks read this global copy to pick
        // a fast path before they have looked up a call's rank.
        DETAILED_OPS.store(self.detailed_ops, Relaxed);
        self
    }

    /// Whether this `Plan` can be reused in place of a new one that has these arguments and takes effect at once,
    /// without waiting for sequence numbers agreed among the ranks.
    pub fn can_serve_again_for(&self, policy: &Policy, request: Request, recording: CallRecording) -> bool {
        std::ptr::eq(self.policy, policy)
            && self.request == request
            && self.recording == recording
            && self.agreed_start.is_immediate()
    }

    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.load(Relaxed)
    }

    pub fn selection_serial(&self) -> u64 {
        self.selection_serial.load(Relaxed)
    }

    /// Whether a profiled rank must still journal the call site of every NCCL call, which helps to find the training
    /// step in the sequence of calls.
    #[inline]
    pub fn reads_sites_for_step(&self) -> bool {
        self.recording == CallRecording::SitesForStep && !self.has_stopped_reading_sites.load(Relaxed)
    }

    pub fn stop_reading_sites(&self) {
        self.has_stopped_reading_sites.store(true, Relaxed);
    }

    #[cfg(test)]
    pub fn for_test(select: &str) -> &'static Plan {
        let policy = Box::leak(Box::new(Policy { select: select.parse().unwrap(), ..Policy::default() }));
        Plan::new(policy, Request::default(), PlanBackends::default(), Vec::new(), CallRecording::Ops).start(0)
    }

    /// Whether the journal or a selector needs to know more of a call than its `op`.
    #[inline(always)]
    pub fn needs_full_record(&self, op: Op) -> bool {
        self.detailed_ops & (1 << op as u32) != 0
    }

    /// Whether a selector may match `call`, or the call must be examined for another reason. If not, it takes the
    /// hooks' fast path.
    #[inline(always)]
    pub fn may_match(&self, call: &Call) -> bool {
        // The prefilter is a quick test of the op and the size, which rules out most calls.
        if !self.prefilter.passes(call) {
            return false;
        }
        rarely();
        // Even if no selector matches it, a call must take the slow path in three cases: all calls must
        // (`follows_all`); it is a send or receive, and we are looking for all-to-alls made of those; or the ranks have
        // agreed to apply new selectors from a certain collective on, and this call may be that collective.
        if self.follows_all || (self.follows_exchanges && call.op.is_point_to_point()) || !self.agreed_start.has_begun()
        {
            return true;
        }
        // The closure gets a copy of `call`, so that the compiler can keep the original in registers on the usual path,
        // which returns earlier.
        let call = Call { ..*call };
        self.cursors.iter().any(move |cursor| cursor.selector.matches(&call))
    }

    /// Makes the selectors pick no more calls or kernels. The rank also stops reading each call's stack to find where
    /// the training step repeats.
    pub fn finish(&self) {
        self.cursors.iter().for_each(Cursor::finish);
        self.stop_reading_sites();
    }

    pub fn is_finished(&self) -> bool {
        self.cursors.iter().all(Cursor::is_finished)
    }
}
