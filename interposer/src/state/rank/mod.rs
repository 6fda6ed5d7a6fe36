//! The state of one NCCL rank in this process: its rank number, what it is asked to measure, and the journal in which
//! it records its calls.

mod numbering;
mod warnings;

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};

use parking_lot::Mutex;
use rangeshim_protocol::journal::{CommSlot, Identity, Journal, RangeState, TextId};
use rangeshim_protocol::note::Note;
use rangeshim_protocol::request::Request;
use rangeshim_protocol::{Call, KernelName, Layer, Mode, Policy};

use crate::base::thread::{Thread, ThreadId};
use crate::cuda::driver::Stream;
use crate::cuda::nccl::Shape;
use crate::files::claim::Claim;
use crate::files::store::Store;
use crate::state::backend::{Backends, Backlog, BatchStage, Release};
use crate::state::comm::Comm;
use crate::state::common_start::CommonStart;
use crate::state::event::CallOrigin;
use crate::state::identity::NumberSource;
use crate::state::implied_comms::ImpliedComms;
use crate::state::launchers::Launchers;
use crate::state::plan::{CallRecording, Plan};
use crate::state::process::Process;
use crate::state::range_slot::{RangeSlot, SharedSlot};
use crate::state::retired::Retired;
use crate::state::streams::StreamSet;

/// The three numbers that identify a communicator within its rank:
///
/// - `index` counts the rank's communicators in order of creation.
/// - `lane` is a small, reused number: the lowest that no other live communicator of the rank had.
/// - `slot` locates the communicator's record in the rank's journal.
#[derive(Clone, Copy)]
pub struct CommNumbers {
    pub index: u32,
    pub lane: u16,
    pub slot: CommSlot,
}

/// A send or receive in an NCCL group that has not ended yet.
#[derive(Clone, Copy)]
pub struct GroupedTransfer {
    pub thread: ThreadId,
    pub comm: &'static Comm,
    pub call: Call,
    pub sequence: u64,
    pub stream: Stream,
    pub origin: CallOrigin,
}

pub struct Rank {
    pub process: &'static Process,
    /// The rank's index among the ranks of this process, from 0. It is not its NCCL rank number.
    pub slot: usize,
    pub device: c_int,
    pub store: Store,
    /// The policy in force (what to measure), with this rank's count of matches for each selector.
    plan: AtomicPtr<Plan>,
    chosen: AtomicBool,
    comms_made: AtomicU32,
    comms_alive: AtomicU32,
    pub implied_comms: ImpliedComms<&'static Comm>,
    pub range: SharedSlot,
    pub common_start: Mutex<Option<CommonStart>>,
    /// How often, under the present policy, a profiler range's wait for earlier NCCL work to end has timed out.
    pub vain_waits: AtomicU32,
    /// The streams on which the rank has run NCCL's work, or another kernel that communicates.
    pub streams: StreamSet,
    pub launchers: Launchers,
    /// The sends and receives in the NCCL groups that the rank's threads have open. They are kept only if the policy
    /// needs to recognise all-to-alls among them.
    pub transfers: Mutex<Vec<GroupedTransfer>>,
    /// The id under which the rank's journal stores each call site, each layer and each of NCCL's choices of algorithm,
    /// keyed by the address of our permanent copy of that value.
    texts: Mutex<HashMap<usize, Option<TextId>>>,
    pub backends: Backends,
    /// Set once this rank has timed out waiting for another rank of its process to open or close a profiler range. It
    /// then does not wait for any rank again until the policy changes.
    pub out_of_step: AtomicBool,
    /// The user's requests for measurements are numbered in order, and no call is timed for a request with a lower
    /// number than this. It is raised when the file for a request's timings cannot be written.
    first_request_to_time: AtomicU64,
    /// The number, in the rank's journal, of its last NCCL call before it began to record the call site of every call.
    last_call_without_site: AtomicU64,
    state: Mutex<RankState>,
}

#[derive(Default)]
struct RankState {
    identity: Identity,
    number_source: NumberSource,
    /// The rank's previous number, from a change of identity until [`Rank::announce_identity`].
    former_rank: Option<u32>,
    memberships: Vec<(u64, Shape)>,
    /// For each value of `Comm::lane`, whether a live communicator of the rank has it. A new communicator gets the
    /// lowest free value.
    lanes: Vec<bool>,
    claim: Option<Claim>,
    warnings: Vec<Note>,
    retired_plans: Retired<Plan>,
}

impl Rank {
    /// Makes our record of a rank, with the policy of `plan` in force. A `Rank` is never freed. `slot` is the rank's
    /// index among the ranks of this process, and `store` holds its journal, the record of its calls.
    pub fn new(
        process: &'static Process,
        slot: usize,
        device: c_int,
        store: Store,
        backends: Backends,
        plan: &'static Plan,
    ) -> &'static Rank {
        let rank = Box::leak(Box::new(Rank {
            process,
            slot,
            device,
            plan: AtomicPtr::new(std::ptr::from_ref(plan).cast_mut()),
            store,
            chosen: AtomicBool::new(false),
            comms_made: AtomicU32::new(0),
            comms_alive: AtomicU32::new(0),
            implied_comms: ImpliedComms::new(),
            range: SharedSlot::default(),
            common_start: Mutex::default(),
            vain_waits: AtomicU32::new(0),
            streams: StreamSet::default(),
            launchers: Launchers::default(),
            transfers: Mutex::default(),
            texts: Mutex::default(),
            backends,
            out_of_step: AtomicBool::new(false),
            first_request_to_time: AtomicU64::new(0),
            last_call_without_site: AtomicU64::new(0),
            state: Mutex::default(),
        }));
        rank.choose_copied_calls(plan);
        // Write the user's selectors in the rank's journal.
        rank.journal().set_selection(&plan.policy.select);
        // `false` says that the selectors apply at once, and wait for no collective on which the ranks have agreed.
        rank.journal().set_selection_state(plan.selection_serial(), false);
        // Label the rank's results with the user's request for measurements that they answer.
        rank.journal().set_request(plan.request);
        rank
    }

    #[inline]
    pub fn journal(&self) -> &'static Journal {
        self.store.journal
    }

    #[inline]
    pub fn plan(&self) -> &'static Plan {
        // SAFETY: `self.plan` always points to a `Plan`, and a `Plan` is never freed.
        unsafe { &*self.plan.load(Acquire) }
    }

    #[inline]
    pub fn is_chosen(&self) -> bool {
        self.chosen.load(Relaxed)
    }

    pub fn identity(&self) -> Identity {
        self.state.lock().identity.clone()
    }

    /// Puts a new policy (the selectors, ranks and mode that the user asks for) into force on this rank, and writes the
    /// change in the rank's journal. `plan` holds the policy and this rank's progress through it. The rank is measured
    /// from now on only if the policy's ranks include it. `self.plan()` gives the old plan until the end of this
    /// function.
    pub fn set_plan(&self, plan: &'static Plan) {
        let policy = plan.policy;
        let mut state = self.state.lock();
        // Under a new policy, warnings that were given before may be given again.
        state.warnings.clear();
        self.choose_copied_calls(plan);
        // A rank whose waits have timed out stops waiting, whether for an idle GPU or for another rank of its process.
        // Under a new policy, let it wait again.
        self.vain_waits.store(0, Relaxed);
        self.out_of_step.store(false, Relaxed);
        let chosen = policy.ranks.contains(state.identity.rank, state.identity.local_rank);
        // While the policy (what the user asks to measure) is being replaced, the rank is profiled only if both the old
        // and the new policy list it. Otherwise one policy's selectors could open a profiler range on a rank that only
        // the other policy lists.
        self.chosen.fetch_and(chosen, Relaxed);
        // Write the new selectors in the rank's journal, which resets its counts of their matches. The journal keeps
        // the previous selectors and counts if there are no new ones, as after `rangeshim_disarm`, and under
        // `rangeshim explain`, whose selector is our own and not the user's.
        if !policy.select.is_empty() && !policy.mode.explains() {
            self.journal().set_selection(&policy.select);
            self.journal().set_identity(&state.identity, chosen);
            self.journal().set_selection_state(plan.selection_serial(), plan.agreed_start.is_waiting());
        }
        if plan.request != self.plan().request {
            self.journal().set_request(plan.request);
        }
        // A replaced `Plan` (a rank's selectors and counts of matches) is never freed, since another thread's hook may
        // still be reading it. Keep it for reuse, so that memory does not grow each time the same selectors return.
        state.retired_plans.add(self.plan());
        // The new policy may make the rank begin to record each NCCL call's source line. So note its latest call as the
        // last that has no line.
        self.note_where_sites_begin();
        self.plan.store(std::ptr::from_ref(plan).cast_mut(), Ordering::Release);
        self.chosen.store(chosen, Relaxed);
    }

    /// Notes the rank's latest NCCL call as the last that has no call site (source line) in its journal. Does nothing
    /// if call sites are being recorded already. This must be called before `plan` or `chosen` changes, since such a
    /// change may start that recording.
    fn note_where_sites_begin(&self) {
        // Call sites are being recorded if the user asked for them, or if this rank is profiled and uses them to find
        // where the job's training step repeats.
        let has_begun = self.process.settings.sites || (self.is_chosen() && self.plan().reads_sites_for_step());
        if !has_begun {
            self.last_call_without_site.store(self.journal().logged_calls(), Relaxed);
        }
    }

    /// Returns the number of the last NCCL call that the rank's journal has without its call site. Code that looks for
    /// the repeating training step among the calls must leave out those up to that number.
    pub fn last_call_without_site(&self) -> u64 {
        self.last_call_without_site.load(Relaxed)
    }

    /// Takes one of this rank's replaced `Plan`s for reuse, if one was made for these arguments and is no longer used
    /// by the rank's profiler range or by a back end.
    pub fn take_retired_plan(
        &self,
        policy: &Policy,
        request: Request,
        recording: CallRecording,
    ) -> Option<&'static Plan> {
        let of_range = self.range.active().map(|range| range.start.plan);
        let is_free = |plan: &Plan| {
            !of_range.is_some_and(|used| std::ptr::eq(used, plan))
                && !self.backends.meters.iter().any(|meter| meter.holds_plan(plan))
        };
        self.state
            .lock()
            .retired_plans
            .take(|plan| plan.can_serve_again_for(policy, request, recording) && is_free(plan))
    }

    /// Decides whether the copies of the rank's journal that are written to a network file system hold all its calls,
    /// or only the latest. Only `rangeshim list` reads more than the latest calls, and it runs its job in
    /// `Mode::Markers`. In other modes, copying a long journal would only load the file server.
    fn choose_copied_calls(&self, plan: &Plan) {
        self.store.set_copying_all_calls(plan.policy.mode == Mode::Markers);
    }

    /// Runs `step` on the state of the rank's profiler range, under its lock. The range's flags are copied to the
    /// journal under the same lock, before another range can replace this one.
    pub fn update_range<T>(&self, step: impl FnOnce(&mut RangeSlot) -> T) -> T {
        self.range.with(|slot| {
            let result = step(slot);
            if let Some(range) = slot.active()
                && let Some(placement) = range.placement()
            {
                self.journal().flag_range(placement.journal_index, range.flags);
            }
            result
        })
    }

    /// Keeps a kernel's name in the journal, to suggest to the user if a `kernel=` selector matches nothing.
    ///
    /// A kernel that `--comm-kernel` matches is kept under its mangled name, from which a report can tell which of the
    /// user's globs have matched.
    pub fn suggest_kernel(&self, name: &KernelName) {
        let kept = if self.process.settings.comm_kernels.matches(name) { &name.mangled } else { &name.base };
        self.range.with(|_| self.journal().see_kernel(kept));
    }

    /// Tells the back end that observes NCCL calls, if the policy has one, that a batch of GPU work (one NCCL call,
    /// group or graph replay) has reached `stage`.
    pub fn tell_observer(&self, thread: &Thread, stage: BatchStage) {
        if let Some(observer) = self.backends.observer_for(self.plan()) {
            observer.batch(self, thread, stage);
        }
    }

    /// Has each measuring back end free the resources, such as CUDA events, that it may not keep after what `why`
    /// describes.
    pub fn release_backends(&self, thread: &Thread, why: Release) {
        for meter in self.backends.meters {
            thread.in_driver.during(|| meter.release(self, why));
        }
    }

    /// Whether this rank may yet have to wait for the whole GPU: to open or close a profiler range of the present
    /// policy, to close a range of an earlier policy, or to release something that a back end holds.
    pub fn may_wait_for_gpu(&self) -> bool {
        self.plan().needs.idle_gpu
            || self.range.active().is_some_and(|range| range.start.plan.needs.idle_gpu)
            || self.backends.meters.iter().any(|meter| meter.holds_gpu())
    }

    /// Tells how far the rank's GPU is behind with the NCCL calls that are being timed. Returns `None` if it had
    /// finished them all when it was last checked.
    pub fn backlog(&self) -> Option<Backlog> {
        self.backends.gpu_progress.backlog()
    }

    /// Stops the timing of NCCL calls for the user's `request` for measurements, and for any earlier request.
    pub fn stop_timing(&self, request: Request) {
        self.first_request_to_time.fetch_max(request.ordinal + 1, Relaxed);
    }

    pub fn may_time_for(&self, request: Request) -> bool {
        request.ordinal >= self.first_request_to_time.load(Relaxed)
    }

    /// Assigns a new communicator the numbers that identify it within this rank, and adds it to the rank's journal.
    pub fn add_comm(&self, id: u64, name: &str) -> CommNumbers {
        let index = self.comms_made.fetch_add(1, Relaxed);
        self.comms_alive.fetch_add(1, Relaxed);
        self.register_comm(index, id, name)
    }

    /// Adds a communicator with this `index` to the rank's journal, and gives it its other numbers. That is all that an
    /// implied one needs, since it is not counted among the job's own.
    pub fn register_comm(&self, index: u32, id: u64, name: &str) -> CommNumbers {
        // Give the communicator a lane: the lowest number that no other live communicator of the rank has.
        let lanes = &mut self.state.lock().lanes;
        let lane = lanes.iter().position(|is_taken| !is_taken).unwrap_or(lanes.len());
        lanes.resize(lanes.len().max(lane + 1), false);
        lanes[lane] = true;
        CommNumbers { index, lane: lane as u16, slot: self.journal().add_comm(index, id, name) }
    }

    /// Records that one of the rank's communicators has ended, and frees its `lane` number for reuse.
    pub fn end_comm(&self, lane: u16, slot: CommSlot) {
        self.comms_alive.fetch_sub(1, Relaxed);
        self.state.lock().lanes[usize::from(lane)] = false;
        self.journal().end_comm(slot);
    }

    /// Stores `text`, a call site or NCCL's choice of algorithm, in the rank's journal unless it is there already, and
    /// returns its id there. Returns `None` if the journal has no room.
    pub fn text_id(&self, text: &'static impl serde::Serialize) -> Option<TextId> {
        *self.texts.lock().entry(std::ptr::from_ref(text) as usize).or_insert_with(|| self.journal().add_text(text))
    }

    /// Stores `layer` in the rank's journal as [`Rank::text_id`] stores other texts.
    pub fn layer_id(&self, layer: &'static Layer) -> Option<TextId> {
        *self.texts.lock().entry(std::ptr::from_ref(layer) as usize).or_insert_with(|| self.journal().add_layer(layer))
    }

    /// Whether the rank has a live communicator, or has so far communicated only through kernels that are not NCCL's.
    pub fn has_comms(&self) -> bool {
        self.comms_alive.load(Relaxed) != 0 || (self.comms_made.load(Relaxed) == 0 && !self.implied_comms.is_empty())
    }

    /// Closes the rank's journal at `exit`. An open profiler range is left open, since stopping a profiler waits for
    /// the GPU, where a collective may be waiting for ranks that have already exited.
    pub fn finish(&self) {
        let snapshot = self.journal().snapshot();
        for range in snapshot.ranges.iter().filter(|range| range.state == RangeState::Open) {
            self.warn(format!("the job ended inside the range `{}`", range.label(snapshot.identity.rank)));
        }
        // Warn of each selector that got fewer ranges than it asked for.
        self.explain_silence();
        self.store.finish();
    }
}
