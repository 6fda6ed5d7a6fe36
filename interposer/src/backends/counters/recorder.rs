//! Records the NCCL calls and kernels that one pass of counter collection covers, and the GPU time that the kernels
//! take.

use parking_lot::Mutex;
use rangeshim_protocol::journal::{Flags, Journal, PassLaunch, RangeKernel};
use rangeshim_protocol::{Call, Exchange};

use super::arrivals::Meeting;
use super::work::{CallSums, MatchedWork};
use crate::base::clock;
use crate::base::hash::fingerprint;
use crate::cuda::driver::{Context, CudaEvent, DeviceStream, Driver};
use crate::state::backend::{KernelLaunch, SeenCall};
use crate::state::comm::Comm;
use crate::state::event::{Counted, Event};

/// The result of a counter measurement keeps the names of at most this many different kernels.
const MOST_NAMES: usize = 32;

#[derive(Default)]
pub struct PassRecorder {
    recording: Mutex<Option<PassRecording>>,
    /// The start and end CUDA events that time a pass of counter collection, one pair for each CUDA context. They are
    /// never destroyed, because another thread may be about to record one of them.
    timers: Mutex<Vec<(Context, [CudaEvent; 2])>>,
    calls: Mutex<CountedCalls>,
}

#[derive(Default)]
struct CountedCalls {
    /// The hashes and the sizes of all the rank's NCCL calls so far, added up.
    sums: CallSums,
    batch: LatestBatch,
}

/// The NCCL calls that the rank made last and that are launched together: one call, a group, or a graph's replay.
#[derive(Default)]
struct LatestBatch {
    sums_before: CallSums,
    /// The communicator of the first of the NCCL calls that are launched together.
    comm: u32,
    /// Whether the NCCL calls that are launched together are on more than one communicator.
    has_several_comms: bool,
    /// The CUDA stream of the latest of the NCCL calls that are launched together.
    place: Option<DeviceStream>,
    is_replayed: bool,
    /// Whether any of the NCCL calls that are launched together has matched a selector that is past its `skip=`.
    has_match: bool,
    /// The first all-to-all that this NCCL group's sends and receives make, with that all-to-all's sequence number.
    exchange: Option<(Call, Option<u64>)>,
    meeting: Option<Meeting>,
    /// The CUDA stream on which this rank launches the collective `meeting`. It is cleared once the other ranks on the
    /// node have been told of the launch.
    arrival: Option<DeviceStream>,
}

impl LatestBatch {
    /// Remembers the collective `meeting`, so that the other ranks can be told when this rank's stream reaches it. Only
    /// the first such collective of an NCCL group is remembered.
    fn meet(&mut self, meeting: Meeting) {
        if self.meeting.is_none() {
            self.meeting = Some(meeting);
            // The collective is the rank's latest NCCL call, so it runs on that call's CUDA stream (`place`). The
            // stream is kept so that the other ranks can be told when the GPU reaches the collective. In a
            // CUDA graph, the stream reaches it only after an unknown part of the replay.
            self.arrival = if self.is_replayed { None } else { self.place };
        }
    }
}

/// What is known of a selected call or kernel that may get a pass of counter collection.
pub struct PassCandidate {
    pub work: MatchedWork,
    /// The hashes and the sizes of all the rank's NCCL calls before the work to be measured, added up.
    pub sums_before: CallSums,
    /// The collective at which to wait for the other ranks before counters start. It is `None` if the work to be
    /// measured has no selected collective, or has calls on several communicators.
    pub meeting: Option<Meeting>,
}

pub struct PassRecording {
    context: Context,
    meeting: Option<Meeting>,
    timers: Option<[CudaEvent; 2]>,
    /// When the first kernel of this pass of counter collection was launched.
    pub launched: Option<u64>,
    pub kernels: Vec<RangeKernel>,
    pub launches: u64,
    pub blocks: u64,
    /// A hash of the kernels' names and grids, which does not depend on the order in which threads launched them.
    pub fingerprint: u64,
    /// The hashes and the sizes of all the rank's NCCL calls up to the end of this CUPTI pass, added up.
    pub sums: CallSums,
}

impl PassRecorder {
    /// Adds an NCCL call to the rank's totals of hashes and sizes, and to the record of the calls that are launched
    /// together with it. The first call of a launch begins that record anew.
    pub fn add_call(&self, seen: &SeenCall) {
        let mut calls = self.calls.lock();
        let call = &seen.call;
        // Some rank may be collecting counters for this call if it matches a selector that has already left out the
        // first matches, as many as its `skip=` asks for.
        let may_be_measured = seen.counted.is_past_a_skip;
        if seen.is_first_of_batch {
            calls.batch = LatestBatch { sums_before: calls.sums, comm: call.comm, ..LatestBatch::default() };
        }
        calls.sums.add_call(call);
        let batch = &mut calls.batch;
        batch.place = Some(DeviceStream { stream: seen.stream, device: seen.comm.device });
        batch.is_replayed = seen.origin.is_replayed;
        batch.has_several_comms |= call.comm != batch.comm;
        batch.has_match |= may_be_measured;
        // A rank that collects counters for a collective (a `Meeting`) first waits for the other ranks to reach it, so
        // as not to count its kernel's spinning. `meet` remembers the collective, so that this rank announces its
        // arrival.
        if may_be_measured && let Some(meeting) = Meeting::of(seen.comm, call, seen.sequence) {
            batch.meet(meeting);
        }
    }

    /// Notes that sends and receives of the rank's latest NCCL group have turned out to be an all-to-all.
    pub fn add_exchange(&self, comm: &Comm, exchange: &Exchange, counted: Counted) {
        let &Exchange { call, sequence, .. } = exchange;
        let mut calls = self.calls.lock();
        calls.sums.add_exchange(&call);
        let batch = &mut calls.batch;
        batch.exchange.get_or_insert((call, sequence));
        // A rank that collects counters for this all-to-all waits for the others to reach it, so this rank must
        // announce its arrival. Some rank may be collecting them if a selector, past the matches that its `skip=`
        // leaves out, has matched the all-to-all or any call of its NCCL group.
        if let Some(meeting) = sequence.and_then(|sequence| Meeting::of(comm, &call, sequence))
            && (counted.is_past_a_skip || batch.has_match)
        {
            batch.meet(meeting);
        }
    }

    /// Returns the selected collective in the rank's latest NCCL call or group, and its CUDA stream. Each is returned
    /// only once, so that other ranks are told of it only once.
    pub fn take_arrival(&self) -> Option<(Meeting, DeviceStream)> {
        let batch = &mut self.calls.lock().batch;
        batch.meeting.zip(batch.arrival.take())
    }

    /// Describes the work that a pass of counter collection would cover if it began at the selected call or kernel
    /// `event`. A pass at an NCCL call covers the rank's latest `batch`: all the calls that are launched with it, which
    /// `add_call` has seen by now. A pass at anything else covers no calls, and waits for no other rank. `flags`
    /// are those of the pass's range.
    pub fn candidate(&self, event: Event, flags: Flags) -> PassCandidate {
        let CountedCalls { sums, batch } = &*self.calls.lock();
        // `meeting` is the collective at which to wait for the other ranks before counters start. A group with calls on
        // several communicators has no single set of ranks to wait for, and a whole graph no single moment.
        let is_whole_graph = flags.has(Flags::GRAPH);
        let meeting = if batch.has_several_comms || is_whole_graph { None } else { batch.meeting };
        let Event::Call { call, sequence, place, .. } = event else {
            return PassCandidate {
                work: MatchedWork { lead: event, batch: CallSums::default(), is_whole_graph },
                sums_before: *sums,
                meeting: None,
            };
        };
        // If the selected call is a send or a receive, and its NCCL group makes an all-to-all on the same communicator,
        // `exchange` is that all-to-all.
        let exchange = batch.exchange.filter(|(exchange, _)| call.op.is_point_to_point() && exchange.comm == call.comm);
        // Results are named after the selected call, or after the all-to-all (`exchange`) that it is part of. An
        // all-to-all that has no sequence number takes the selected call's.
        let lead = exchange.map_or(event, |(call, exchange_sequence)| Event::Call {
            call,
            sequence: exchange_sequence.unwrap_or(sequence),
            first_use: false,
            place,
        });
        let work = MatchedWork { lead, batch: sums.since(batch.sums_before), is_whole_graph };
        PassCandidate { work, sums_before: batch.sums_before, meeting }
    }

    /// Begins to record the kernels of one pass of counter collection. `context` must be current.
    pub fn start(&self, driver: &Driver, context: Context, meeting: Option<Meeting>) {
        // `timers` are the two CUDA events that time the pass. They are made at a context's first pass, and then
        // reused.
        let mut timers = self.timers.lock().iter().find(|(of, _)| *of == context).map(|(_, timers)| *timers);
        if timers.is_none()
            && let (Some(start), Some(end)) = (driver.new_timing_event(), driver.new_timing_event())
        {
            self.timers.lock().push((context, [start, end]));
            timers = Some([start, end]);
        }
        let kernels = Vec::new();
        let sums = CallSums::default();
        *self.recording.lock() = Some(PassRecording {
            context,
            meeting,
            timers,
            launched: None,
            kernels,
            launches: 0,
            blocks: 0,
            fingerprint: 0,
            sums,
        });
    }

    pub fn stop(&self) -> Option<PassRecording> {
        let recording = self.recording.lock().take()?;
        Some(PassRecording { sums: self.calls.lock().sums, ..recording })
    }

    /// Forgets the CUDA events of `context`, which were destroyed with it, and any CUPTI pass that was being recorded
    /// there.
    pub fn forget_context(&self, context: Context) {
        self.timers.lock().retain(|(of, _)| *of != context);
        self.recording.lock().take_if(|recording| recording.context == context);
    }

    /// Notes a kernel that is about to be launched during a pass of counter collection, and records the start event
    /// before the pass's first kernel. Returns the CUDA event to record after the launch.
    pub fn before_kernel(&self, journal: &Journal, launch: &KernelLaunch) -> Option<CudaEvent> {
        let mut slot = self.recording.lock();
        let recording = slot.as_mut().filter(|recording| recording.context == launch.context)?;
        // `fingerprint` is a sum of hashes of the pass's kernels, by which two passes are later checked to have covered
        // the same work.
        recording.fingerprint = recording.fingerprint.wrapping_add(fingerprint(launch.grid));
        recording.blocks =
            recording.blocks.saturating_add(launch.grid.into_iter().map(u64::from).fold(1, u64::saturating_mul));
        let had_started = recording.launched.is_some();
        let launched = *recording.launched.get_or_insert_with(clock::now);
        // If a collective is being measured, this rank publishes its launch time in its journal (a file that other
        // ranks map). From that, the other ranks work out how long their own kernels waited for it.
        if let Some(meeting) = recording.meeting {
            journal.set_launch(meeting.operation, PassLaunch::At(launched));
        }
        let [start, end] = recording.timers?;
        drop(slot);
        if !had_started {
            launch.driver.record(start, launch.stream);
        }
        Some(end)
    }

    /// Counts a launch of the kernel with this mangled `name` into the running pass of counter collection.
    pub fn add_kernel(&self, name: &str) {
        let mut slot = self.recording.lock();
        let Some(recording) = slot.as_mut() else { return };
        recording.launches += 1;
        recording.fingerprint = recording.fingerprint.wrapping_add(fingerprint(name));
        match recording.kernels.iter().position(|kernel| kernel.name == name) {
            Some(at) => recording.kernels[at].launches += 1,
            None if recording.kernels.len() < MOST_NAMES => {
                recording.kernels.push(RangeKernel { name: name.into(), launches: 1 })
            }
            None => {}
        }
    }
}

impl PassRecording {
    /// Returns the GPU time from the start of the first kernel in this CUPTI pass to the end of the last. This waits
    /// for the last kernel to end.
    pub fn time_ns(&self, driver: &Driver) -> Option<u64> {
        self.launched.and(self.timers).and_then(|[start, end]| driver.time_between(start, end))
    }
}
