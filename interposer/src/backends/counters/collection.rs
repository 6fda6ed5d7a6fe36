//! Collects one rank's hardware counters under one policy, in CUPTI passes that each cover a selected call or kernel.

use std::path::Path;
use std::time::{Duration, Instant};

use rangeshim_cupti::Error;
use rangeshim_protocol::journal::{Flags, PassLaunch, Range};
use rangeshim_protocol::note::Failure;
use rangeshim_protocol::reading::{FOLDER, Pass, State};

use super::gpu::{GpuCounters, PassPlans};
use super::peers::{MemberTable, PeerWait, Peers};
use super::reading::TakenPass;
use super::readings::Readings;
use super::recorder::{PassCandidate, PassRecorder, PassRecording};
use crate::base::log;
use crate::cuda::cupti::CountingLease;
use crate::cuda::driver::Context;
use crate::files::claim::GpuClaim;
use crate::state::backend::{Closing, Opening};
use crate::state::event::Event;
use crate::state::plan::Plan;
use crate::state::rank::Rank;
use crate::state::refusal::Refusal;

const ONLY_SEVERAL_PASSES: &str = "its sizes vary, and each of these metrics needs equal work in several passes";

pub struct Collection {
    plan: &'static Plan,
    directory: &'static Path,
    pub readings: Readings,
    plans: Option<PassPlans>,
    /// This rank's hold on the GPU's hardware counters. Only one rank at a time can have them, so they are held only
    /// while some measurement still needs passes.
    gpu: Option<GpuCounters>,
    members: MemberTable,
    next: Option<NextPass>,
}

/// The pass of counter collection that is about to begin, or is running.
struct NextPass {
    /// The index in `Readings::all` of the reading (the measurement of one call or kernel) that this CUPTI pass adds
    /// to.
    reading: usize,
    candidate: PassCandidate,
    range: Range,
    peers: Option<Peers>,
    opening_took: Duration,
}

impl Collection {
    pub fn new(plan: &'static Plan, directory: &'static Path) -> Collection {
        let readings = Readings::new(plan, directory.join(FOLDER));
        Collection { plan, directory, readings, plans: None, gpu: None, members: MemberTable::default(), next: None }
    }

    pub fn is_for(&self, plan: &Plan) -> bool {
        std::ptr::eq(self.plan, plan)
    }

    pub fn has_session(&self) -> bool {
        self.gpu.as_ref().is_some_and(GpuCounters::has_session)
    }

    /// Whether this rank holds the GPU's hardware counters in the CUDA `context`.
    pub fn uses(&self, context: Context) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.context == context)
    }

    /// Whether this rank holds the GPU's hardware counters, and has no more use for them.
    pub fn is_idle(&self) -> bool {
        self.gpu.is_some() && (self.plan.is_finished() || !self.readings.any_under_way())
    }

    pub fn release_gpu(&mut self) {
        self.gpu = None;
    }

    /// Decides whether the selected call or kernel `candidate` gets a pass of counter collection, and if so describes
    /// that pass in `self.next`, for `begin_pass`. Some reading (a measurement made of such passes) must need it, and
    /// this rank must hold the GPU's counters or be able to take them.
    pub fn admit(&mut self, rank: &Rank, opening: &Opening, candidate: PassCandidate) -> Result<(), Refusal> {
        // If this rank already holds the GPU's counters (`self.gpu`), it can measure only work in the CUDA context for
        // which it took them.
        if self.gpu.is_some() && !self.uses(opening.context) {
            return Err(Refusal::Declined);
        }
        // CUPTI cannot collect counters while it traces kernels for `rangeshim explain`. This lease is refused during
        // such a trace, and no trace begins while the lease is held.
        let lease = CountingLease::take().ok_or(Refusal::Declined)?;
        // Find the counter measurement that needs a CUPTI pass over the selected call or kernel, or begin a new one.
        let at = self.readings.assign(rank, opening, &candidate.work).ok_or(Refusal::Declined)?;
        if self.gpu.is_none() {
            // Only one rank at a time can use a GPU's hardware counters. `GpuClaim` is the file lock that ensures this,
            // and `take` gives `None` if another rank holds it.
            let claim = GpuClaim::take(self.directory, opening.driver.uuid(opening.start.stream.device));
            self.gpu = claim.map(|claim| GpuCounters::new(opening.context, claim, lease));
        }
        if self.gpu.is_none() {
            // Another rank is using this GPU's counters, so the selected call or kernel is not measured this time.
            // `took_turns` records that in the measurement's file, so that the report can explain missing counters.
            if !self.readings.all[at].reading.took_turns {
                self.readings.all[at].reading.took_turns = true;
                self.readings.save(rank, at);
            }
            return Err(Refusal::Declined);
        }
        // `unopened` counts a measurement's CUPTI passes in a row that were accepted and never began, as when the GPU
        // stayed busy. This pass is counted in advance, and `begin_pass` resets the count if it is reached.
        self.readings.all[at].unopened += 1;
        let range = self.readings.range_of(opening, &candidate.work, self.readings.all[at].pattern.varies);
        self.next = Some(NextPass { reading: at, candidate, range, peers: None, opening_took: Duration::ZERO });
        Ok(())
    }

    /// Starts the pass of counter collection that `admit` has accepted, in step with the collective's other ranks on
    /// this node. Meanwhile this rank's journal shows them that it is holding its launch back.
    pub fn begin_pass(&mut self, rank: &Rank, opening: &Opening, recorder: &PassRecorder) -> Result<(), Refusal> {
        let began = Instant::now();
        let mut next = self.next.take().ok_or(Refusal::Declined)?;
        // A CUPTI pass is beginning, so the measurement at the index `next.reading` resets its count of passes that
        // failed to begin.
        self.readings.note_pass(rank, next.reading);
        // Before it starts its counters, this rank waits for the other ranks to reach the measured collective
        // (`meeting`). It does not if the selector's `span=` makes one CUPTI pass cover several selected calls.
        let meeting = if opening.start.cursor.selector.span == 1 { next.candidate.meeting } else { None };
        let mut peers = self.members.peers(rank, meeting);
        if opening.record.flags.has(Flags::IN_GRAPH) {
            peers.meet_inside_a_graph();
        }
        peers.set_launch(PassLaunch::Held);
        let begun = opening.driver.within(opening.context, || {
            recorder.start(opening.driver, opening.context, meeting);
            self.start_counting(rank, opening, next.reading, &peers)
        });
        // Other ranks that collect counters delay their launches while our journal says that we are still starting
        // ours. `start_together` clears that state, so it must run even if our counters failed to start.
        peers.start_together();
        if let Err(error) = &begun {
            self.fail(rank, error);
        }
        // No CUPTI pass is running after an error, or after `Ok(false)`, which means that there was no metric to count.
        // So the recording of the pass's calls and kernels is stopped again.
        if !matches!(begun, Ok(true)) {
            recorder.stop();
            // The GPU's counters are freed for other ranks, unless another measurement still needs them.
            if self.is_idle() {
                self.release_gpu();
            }
            return Err(Refusal::Declined);
        }
        next.peers = Some(peers);
        next.opening_took = began.elapsed();
        self.next = Some(next);
        Ok(())
    }

    /// Begins one CUPTI pass for the reading (the measurement) at the index `at`. For NCCL's work, it first waits for
    /// the other ranks (`peers`) to reach the collective. Returns false if the reading has no metrics left to count, or
    /// this rank does not hold the GPU's counters. The measured work's CUDA context must be current.
    fn start_counting(&mut self, rank: &Rank, opening: &Opening, at: usize, peers: &Peers) -> Result<bool, Error> {
        // The division of the requested metrics into CUPTI passes depends on the GPU, so it is worked out at the first
        // pass and then kept.
        let plans = match &mut self.plans {
            Some(known) => known,
            none => {
                let search = &rank.process.settings.cupti_search;
                none.insert(PassPlans::new(&self.plan.policy.mode, search, opening.start.stream.device)?)
            }
        };
        let (chip, plan) = plans.get(self.readings.all[at].pattern.varies)?;
        // This is the counter measurement's first CUPTI pass if its state is still `Waiting`.
        if self.readings.all[at].reading.state == State::Waiting {
            self.readings.all[at].begin(chip, plan);
            // A configuration is a set of metrics that CUPTI collects together. Work that varies in size gets only
            // metrics that fit in one pass, so there may be none to collect.
            if plan.configurations.is_empty() {
                self.readings.all[at].reading.state = State::Failed(Failure::other(ONLY_SEVERAL_PASSES));
            }
            self.readings.record(rank, at);
        }
        // A counter measurement collects one set of metrics (a CUPTI configuration) after another. It keeps the index
        // of the present set in `configuration`, and what earlier CUPTI passes have counted for that set in `partial`.
        let measurement = &self.readings.all[at];
        let Some((gpu, configuration)) = self.gpu.as_mut().zip(plan.configurations.get(measurement.configuration))
        else {
            return Ok(false);
        };
        let session = gpu.session_for(chip, configuration, measurement.partial.as_ref())?;
        // A selected kernel that is not NCCL's does not depend on other ranks, so it need not wait for them.
        let is_compute = matches!(opening.start.event, Event::Kernel(name, _) if !name.communicates());
        if !is_compute {
            peers.await_arrival();
        }
        session.begin_pass()?;
        Ok(true)
    }

    /// Ends the running pass of counter collection, adds its counts to the measurement that it was taken for, and saves
    /// that measurement's file.
    pub fn end_pass(&mut self, rank: &Rank, closing: &Closing, recording: &PassRecording) {
        // `self.next` describes the running CUPTI pass, and `self.gpu` is this rank's exclusive use of the GPU's
        // counters. Both are `None` if the measurement was abandoned during the pass, which leaves nothing to end.
        let Some((next, context)) = self.next.take().zip(self.gpu.as_ref().map(|gpu| gpu.context)) else { return };
        let at = next.reading;
        let outcome = closing.driver.within(context, || self.stop_counting(rank, next, closing, recording));
        // The GPU's counters are released before the result is saved, so that any process which sees the result finds
        // the counters free.
        if outcome.is_err() || !self.readings.any_under_way() {
            self.release_gpu();
        }
        match outcome {
            Ok(()) => self.readings.record(rank, at),
            Err(error) => self.fail(rank, &error),
        }
    }

    /// Stops CUPTI's counters, and adds the counts and times of the pass `next` to the measurement that it was taken
    /// for. The measured work's CUDA context must be current.
    fn stop_counting(
        &mut self,
        rank: &Rank,
        next: NextPass,
        closing: &Closing,
        recording: &PassRecording,
    ) -> Result<(), Error> {
        let began = Instant::now();
        let Some((counts_so_far, plans)) = self.gpu.as_mut().and_then(GpuCounters::end_pass).zip(self.plans.as_mut())
        else {
            return Ok(());
        };
        // `SIBLINGS` means that the CUPTI pass also covered NCCL kernels of other ranks in this process. Only then is
        // there a `skew_ns`, the time between the first and the last of those ranks' kernel starts.
        let skew_ns = closing.flags.has(Flags::SIBLINGS).then_some(closing.skew_ns);
        // From the times in the other ranks' journals, `judge` works out how long the measured kernel waited for them,
        // which rank came last, and whether the kernel was launched before some rank had reached the collective.
        let judged = next.peers.map(|peers| self.members.judge(rank, peers, recording.launched, skew_ns));
        let PeerWait { wait_ns, late_peer, was_too_early } = judged.unwrap_or_default();
        // `sums` are running totals of the hashes and bytes of all the rank's NCCL calls. Subtracting their value from
        // before this CUPTI pass leaves those of the calls that it measured.
        let calls = recording.sums.since(next.candidate.sums_before);
        let pass = Pass {
            occurrence: next.range.occurrence,
            time_ns: recording.time_ns(closing.driver),
            bytes: Some(calls.payload()).filter(|bytes| *bytes != 0),
            received: calls.received(),
            blocks: Some(recording.blocks).filter(|blocks| *blocks != 0),
            choice: closing.choice.cloned(),
            wait_ns,
            late_peer,
            // This is how long the job's thread was held up by starting the GPU's counters (`opening_took`) and by
            // stopping them.
            pause_ns: Some((next.opening_took + began.elapsed()).as_nanos() as u64),
        };
        let own = &mut self.readings.all[next.reading];
        let (chip, plan) = plans.get(own.pattern.varies)?;
        own.add(
            chip,
            plan,
            TakenPass { pass, was_too_early, range: next.range, calls, partial: counts_so_far?, recording, closing },
        )
    }

    /// Gives up on counters for this policy after `error`. Trying again would only repeat the error, and slow the job.
    fn fail(&mut self, rank: &Rank, error: &Error) {
        log::warn(format_args!("no more counters are collected, and the job runs on: {error}"));
        self.plan.finish();
        self.abandon(rank, &Failure::other(error.to_string()));
    }

    /// Releases the GPU's counters, and marks each unfinished measurement as failed.
    pub fn abandon(&mut self, rank: &Rank, because: &Failure) {
        self.gpu = None;
        self.next = None;
        self.readings.fail_all(rank, because);
    }

    /// Marks each unfinished counter measurement as failed, after the CUDA context in which it was counting has ended.
    /// The CUPTI session is leaked, because ending the session would use that context.
    pub fn abandon_without_context(&mut self, rank: &Rank, because: &Failure) {
        if let Some(gpu) = &mut self.gpu {
            gpu.forget_session();
        }
        self.abandon(rank, because);
    }

    /// Once the rank will collect no more counters, writes that in its journal, where other ranks and the `rangeshim`
    /// command read it.
    pub fn announce_if_finished(&self, rank: &Rank) {
        if self.plan.is_finished() && self.is_for(rank.plan()) {
            rank.journal().set_collected();
        }
    }
}
