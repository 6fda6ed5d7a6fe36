//! Collects GPU hardware counters through CUPTI, without a profiler. A GPU counts only some metrics at once, so one
//! measurement (a "reading") takes several passes. Nothing is replayed: each pass covers a later occurrence of the same
//! collective.

mod arrivals;
mod batches;
mod catalog;
mod collection;
mod each;
mod gpu;
mod peers;
mod reading;
mod readings;
mod recorder;
mod work;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use rangeshim_protocol::journal::Flags;
use rangeshim_protocol::note::{Failure, FailureKind};
use rangeshim_protocol::{KernelName, vars};

use self::arrivals::Arrivals;
use self::collection::Collection;
use self::recorder::PassRecorder;
use crate::base::thread::Thread;
use crate::cuda::driver::{CudaEvent, Driver};
use crate::state::backend::{
    BatchStage, CallObserver, Closing, GpuMeter, KernelLaunch, Opening, RangeBackend, Release, SeenCall,
};
use crate::state::plan::{Needs, Plan};
use crate::state::rank::Rank;
use crate::state::refusal::{Delay, Refusal};
use crate::sync::{capture, gate};

const POLICY_REPLACED: &str = "the policy was replaced";
const CONTEXT_ENDED: &str = "the job ended its CUDA context";
const NO_STEP: &str = "--each found no step: the calls that it matches must come in a pattern that repeats at least three \
    times. `rangeshim list` shows what the job calls";

/// How long we wait for NCCL work to end before releasing the GPU's counters. After that, the release is left for
/// later.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(200);

pub fn needs() -> Needs {
    Needs { passes: true, idle_gpu: true, common_start: true, exchanges: true, every_call: true, ..Needs::default() }
}

#[derive(Default)]
pub struct Counters {
    /// The rank's counter measurements under the present policy. The lock is held across calls to CUPTI, so a thread
    /// waits for it only to begin or end a CUPTI pass, or when a CUDA context ends.
    collection: Mutex<Option<Collection>>,
    /// Whether `collection` has a CUPTI session. Other threads read this flag to avoid the lock.
    has_session: AtomicBool,
    recorder: PassRecorder,
    arrivals: Arrivals,
}

impl Counters {
    /// Runs `work` on `collection`. Then publishes whether it has a CUPTI session, for other threads, and whether it
    /// has finished, for other ranks.
    fn with<T>(&self, rank: &Rank, collection: &mut Collection, work: impl FnOnce(&mut Collection) -> T) -> T {
        let result = work(collection);
        self.has_session.store(collection.has_session(), Relaxed);
        collection.announce_if_finished(rank);
        result
    }

    /// Runs `work`, which releases the GPU's counters, and returns whether `work` was run. Ending a CUPTI session may
    /// wait for the whole GPU, as `cuProfilerStop` does, so `work` is skipped unless the GPU soon falls idle.
    fn at_a_safe_moment(&self, rank: &Rank, collection: &mut Collection, work: impl FnOnce(&mut Collection)) -> bool {
        // Ending a CUPTI session may wait for the whole GPU. So we first wait for NCCL's work to end, and take guards
        // that keep stream captures and NCCL launches from beginning. Without a session, no guard is needed.
        let take_guards = || Some((capture::exclude()?, gate::close_when_idle(rank.process, RELEASE_TIMEOUT)?));
        let guards = if collection.has_session() { take_guards() } else { None };
        if collection.has_session() && guards.is_none() {
            return false;
        }
        self.with(rank, collection, work);
        true
    }

    /// Marks the unfinished measurements as failed, and releases the GPU's counters. Returns false, with nothing done,
    /// if the GPU stayed busy or a stream was being captured.
    fn abandon_readings(&self, rank: &Rank, collection: &mut Collection, because: &Failure) -> bool {
        self.at_a_safe_moment(rank, collection, |collection| collection.abandon(rank, because))
    }

    /// Releases the GPU's counters for other ranks, if no measurement needs them and the GPU soon falls idle.
    fn release_if_idle(&self, rank: &Rank, collection: &mut Collection) {
        if collection.is_idle() {
            self.at_a_safe_moment(rank, collection, Collection::release_gpu);
        }
    }

    /// Whether this back end must still record the rank's NCCL calls, because this rank or another on the node may yet
    /// collect counters.
    fn follows_calls(&self, rank: &Rank, plan: &Plan) -> bool {
        (rank.is_chosen() && !plan.is_finished()) || self.arrivals.is_needed(plan)
    }

    /// Tells the other ranks on this node that this rank is about to launch its latest NCCL call or group, if one of
    /// them may be collecting counters for that collective.
    fn arrive(&self, rank: &Rank, thread: &Thread) {
        if let Some((meeting, place)) = self.recorder.take_arrival() {
            self.arrivals.mark(rank, rank.plan(), thread, meeting, place);
        }
    }

    /// Drops the counter measurements in `slot` if they were begun under another policy than that of `plan`. Returns
    /// false if they must stay for now, because the GPU's counters could not be released.
    fn drop_stale(&self, rank: &Rank, slot: &mut Option<Collection>, plan: &Plan) -> bool {
        let Some(stale) = slot.as_mut().filter(|collection| !collection.is_for(plan)) else { return true };
        let is_released = self.abandon_readings(rank, stale, &Failure::other(POLICY_REPLACED));
        if is_released {
            *slot = None;
        }
        is_released
    }

    /// Runs `work` on the rank's counter measurements, unless a CUPTI pass is pending or running, or another thread has
    /// them locked.
    fn between_passes(&self, rank: &Rank, work: impl FnOnce(&mut Option<Collection>)) {
        // `is_engaged` is true from when a selector matches a call or kernel that is to be measured, until the CUPTI
        // pass over it has ended.
        if let Some(mut slot) = self.collection.try_lock()
            && !rank.range.is_engaged()
        {
            work(&mut slot);
        }
    }
}

impl RangeBackend for Counters {
    /// Decides whether the selected call or kernel in `opening` gets a pass of counter collection. The first one under
    /// a new policy also sets up that policy's `Collection`, once the previous policy's has been released.
    fn admit(&self, rank: &Rank, opening: &Opening) -> Result<(), Refusal> {
        let mut slot = self.collection.try_lock().ok_or(Refusal::Declined)?;
        if !self.drop_stale(rank, &mut slot, opening.start.plan) {
            return Err(Refusal::Declined);
        }
        let Some(directory) = &rank.process.settings.directory else {
            rank.warn(format!(
                "counters cannot be collected without {}, which names the folder for their results",
                vars::DIR
            ));
            // Counters cannot be saved without a run directory, so `finish` stops this rank from selecting any more
            // calls or kernels to measure.
            opening.start.plan.finish();
            return Err(Refusal::Declined);
        };
        let collection = slot.get_or_insert_with(|| Collection::new(opening.start.plan, directory));
        // A CUPTI pass covers a whole launch. So if the selected call is in an NCCL group, `candidate` describes all of
        // that group's calls.
        let candidate = self.recorder.candidate(opening.start.event, opening.record.flags);
        let admitted = self.with(rank, collection, |collection| collection.admit(rank, opening, candidate));
        // The selected call or kernel may have been declined because all measurements are done. If so, the GPU's
        // counters are released for other ranks to use.
        if admitted.is_err() {
            self.release_if_idle(rank, collection);
        }
        admitted
    }

    /// Starts CUPTI's counters for the work that `admit` has accepted, and then writes in the rank's journal that the
    /// measured range is open.
    fn open(&self, rank: &Rank, opening: &Opening, write_journal: &mut dyn FnMut()) -> Result<Flags, Refusal> {
        let mut slot = self.collection.lock();
        let collection = slot.as_mut().ok_or(Refusal::Declined)?;
        self.with(rank, collection, |collection| collection.begin_pass(rank, opening, &self.recorder))?;
        drop(slot);
        write_journal();
        Ok(Flags::NONE)
    }

    fn kernel_in_range(&self, name: &KernelName) {
        self.recorder.add_kernel(&name.mangled);
    }

    /// Does nothing: CUPTI goes on counting across launches until the measured range closes.
    fn range_continues(&self, _: &Plan, _: &Thread) {}

    /// Always lets the measured range close, because any thread can stop CUPTI's counters.
    fn may_close(&self, _: &Plan, _: &Thread) -> Result<(), Delay> {
        Ok(())
    }

    /// Stops CUPTI's counters, adds the counts to their measurement, and then writes in the rank's journal that the
    /// measured range is closed.
    fn close(&self, rank: &Rank, closing: &Closing, write_journal: &dyn Fn()) {
        if let Some(recording) = self.recorder.stop()
            && let Some(collection) = self.collection.lock().as_mut()
        {
            self.with(rank, collection, |collection| collection.end_pass(rank, closing, &recording));
        }
        write_journal();
    }
}

impl CallObserver for Counters {
    /// Records an NCCL call, in case counters are collected for the launch that it is part of. An ungrouped call is
    /// about to launch, so the other ranks on this node are told now that this rank has reached it.
    fn call(&self, thread: &Thread, seen: &SeenCall) {
        let rank = seen.comm.rank;
        if self.follows_calls(rank, seen.plan) {
            self.recorder.add_call(seen);
            if seen.origin.group == 0 {
                self.arrive(rank, thread);
            }
        }
    }

    /// Records an all-to-all that a group's sends and receives have turned out to be. At the group's end, tells the
    /// other ranks on this node that this rank has reached the group's collective.
    fn batch(&self, rank: &Rank, thread: &Thread, stage: BatchStage) {
        match stage {
            BatchStage::Exchange { comm, exchange, counted, .. } => {
                if self.follows_calls(rank, rank.plan()) {
                    self.recorder.add_exchange(comm, exchange, counted);
                }
            }
            BatchStage::GroupEnded => self.arrive(rank, thread),
            BatchStage::Launching(_) | BatchStage::Choice { .. } | BatchStage::Launched => {}
        }
    }
}

impl GpuMeter for Counters {
    fn before_kernel(&self, rank: &Rank, _: &Thread, launch: &KernelLaunch) -> Option<CudaEvent> {
        self.recorder.before_kernel(rank.journal(), launch)
    }

    /// Does nothing, because the CUDA events that time a pass of counter collection are read only when the pass ends.
    fn after_kernel(&self, _: &Driver, _: CudaEvent, _: u64) {}

    /// Does the periodic work of the counters back end. It drops the unfinished measurements of a replaced policy, or
    /// of a rank that the policy no longer selects. It ends `--each` if calls have stopped matching, and releases the
    /// GPU's counters if no measurement needs them.
    fn tick(&self, rank: &Rank) {
        self.release(rank, Release::PolicyReplaced);
        self.between_passes(rank, |slot| {
            if let Some(collection) = slot {
                // A rank's number can change when it joins a larger communicator, so a rank may cease to be one of
                // those that the user selected, under the same policy. Its unfinished counter measurements are then
                // deleted.
                if !rank.is_chosen() && collection.is_for(rank.plan()) {
                    collection.readings.withdraw_unfinished();
                }
                self.with(rank, collection, |collection| collection.readings.end_if_matches_have_stopped(rank));
                self.release_if_idle(rank, collection);
            }
        });
        self.arrivals.tick(rank);
    }

    /// Marks the unfinished measurements as failed and releases the GPU's counters, if `why` means that they can never
    /// finish. As the job ends, this also warns if `--each` never found a training step.
    fn release(&self, rank: &Rank, why: Release) {
        let is_job_ending = matches!(why, Release::LastCommunicatorEnded | Release::Exit);
        let lacks_a_step = |slot: &Option<Collection>| slot.as_ref().is_some_and(|it| it.readings.lacks_a_step());
        if is_job_ending && self.collection.try_lock().is_some_and(|slot| lacks_a_step(&slot)) {
            rank.warn(NO_STEP.into());
        }
        // Counter measurements cannot finish once their policy is replaced, the last communicator has ended, or their
        // CUDA context is about to end. They are then marked as failed, and the GPU's counters are released. That is
        // skipped while a CUPTI pass is pending or running, or if the GPU stays busy.
        match why {
            Release::PolicyReplaced => self.between_passes(rank, |slot| _ = self.drop_stale(rank, slot, rank.plan())),
            Release::LastCommunicatorEnded => self.between_passes(rank, |slot| {
                if let Some(collection) = slot {
                    self.abandon_readings(
                        rank,
                        collection,
                        &Failure::new(FailureKind::JobEnded, "the job ended its last communicator"),
                    );
                }
            }),
            Release::ContextWillEnd(context) => self.between_passes(rank, |slot| {
                if let Some(collection) = slot.as_mut().filter(|collection| collection.uses(context)) {
                    self.abandon_readings(rank, collection, &Failure::new(FailureKind::JobEnded, CONTEXT_ENDED));
                }
            }),
            // The rank may still hold the GPU's counters in a CUDA context that has been destroyed. Either they could
            // not be released just before (`ContextWillEnd`), or there was no such warning, because the job destroyed a
            // primary context by releasing its last reference.
            Release::ContextEnded(context) => {
                self.recorder.forget_context(context);
                if let Some(collection) = self.collection.lock().as_mut().filter(|collection| collection.uses(context))
                {
                    self.with(rank, collection, |collection| {
                        collection.abandon_without_context(rank, &Failure::new(FailureKind::JobEnded, CONTEXT_ENDED))
                    });
                }
            }
            // The GPU's counters are not released here, because that waits for the GPU. `ContextMayEnd` forbids such a
            // wait, and at exit it could hang, since an NCCL kernel may be waiting for ranks that are gone.
            Release::ContextMayEnd(_) | Release::Exit => {}
        }
    }

    fn holds_plan(&self, plan: &Plan) -> bool {
        self.collection.try_lock().is_none_or(|slot| slot.as_ref().is_some_and(|collection| collection.is_for(plan)))
    }

    fn holds_gpu(&self) -> bool {
        self.has_session.load(Relaxed)
    }
}
