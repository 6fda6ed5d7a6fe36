//! What the hooks see during one pass: its calls, its kernels, and how long those take.

use parking_lot::Mutex;
use rangeshim_protocol::journal::{Journal, PassLaunch, RangeKernel};
use rangeshim_protocol::{Call, Exchange};

use super::arrivals::Meeting;
use super::work::{CallSums, MatchedWork};
use crate::base::clock;
use crate::base::hash::fingerprint;
use crate::cuda::driver::{Context, CudaEvent, DeviceStream, Driver};
use crate::state::backend::{KernelLaunch, SeenCall};
use crate::state::comm::Comm;
use crate::state::event::{Counted, Event};

/// A reading keeps the names of at most this many different kernels.
const MOST_NAMES: usize = 32;

#[derive(Default)]
pub struct PassRecorder {
    recording: Mutex<Option<PassRecording>>,
    /// The start and end events for timing a pass, one pair for each CUDA context. They are never destroyed, because
    /// another thread may be about to record one of them.
    timers: Mutex<Vec<(Context, [CudaEvent; 2])>>,
    calls: Mutex<CountedCalls>,
}

#[derive(Default)]
struct CountedCalls {
    /// The running sums over all of the rank's calls so far.
    sums: CallSums,
    batch: LatestBatch,
}

#[derive(Default)]
struct LatestBatch {
    sums_before: CallSums,
    /// The communicator of the batch's first call.
    comm: u32,
    /// Whether the batch also has calls on another communicator.
    has_several_comms: bool,
    /// The stream of the batch's latest call.
    place: Option<DeviceStream>,
    is_replayed: bool,
    /// Whether a selector has matched any of the batch's calls.
    has_match: bool,
    /// The first all-to-all that the batch's sends and receives make, with that all-to-all's sequence number.
    exchange: Option<(Call, Option<u64>)>,
    meeting: Option<Meeting>,
    /// The stream on which the batch reaches `meeting`. It is cleared once the peers have been told.
    arrival: Option<DeviceStream>,
}

impl LatestBatch {
    /// Makes `meeting` the operation at which peers wait for this batch, unless the batch has one already or is a
    /// graph's replay.
    fn meet(&mut self, meeting: Meeting) {
        if !self.is_replayed && self.meeting.is_none() {
            self.meeting = Some(meeting);
            self.arrival = self.place;
        }
    }
}

/// What is known of a match that may become a pass of counters.
pub struct PassCandidate {
    pub work: MatchedWork,
    /// The running sums over the rank's calls before the pass.
    pub sums_before: CallSums,
    /// The collective in which all the rank's peers take part, if the pass holds just one communicator's.
    pub meeting: Option<Meeting>,
}

pub struct PassRecording {
    context: Context,
    meeting: Option<Meeting>,
    timers: Option<[CudaEvent; 2]>,
    /// When the pass's first kernel was launched.
    pub launched: Option<u64>,
    pub kernels: Vec<RangeKernel>,
    pub launches: u64,
    pub blocks: u64,
    /// A hash of the kernels' names and grids, which does not depend on the order in which threads launched them.
    pub fingerprint: u64,
    /// The running sums over the rank's calls up to the end of the pass.
    pub sums: CallSums,
}

impl PassRecorder {
    /// Adds a call to the running sums and to the latest batch. A batch's first call begins a new batch.
    pub fn add_call(&self, seen: &SeenCall) {
        let mut calls = self.calls.lock();
        let call = &seen.call;
        let matches = seen.counted.is_past_a_skip;
        if seen.is_first_of_batch {
            calls.batch = LatestBatch { sums_before: calls.sums, comm: call.comm, ..LatestBatch::default() };
        }
        calls.sums.add_call(call);
        let batch = &mut calls.batch;
        batch.place = Some(DeviceStream { stream: seen.stream, device: seen.comm.device });
        batch.is_replayed = seen.origin.is_replayed;
        batch.has_several_comms |= call.comm != batch.comm;
        batch.has_match |= matches;
        if matches && let Some(meeting) = Meeting::of(seen.comm, call, seen.sequence) {
            batch.meet(meeting);
        }
    }

    /// Notes that sends and receives of the latest batch have turned out to be an all-to-all.
    pub fn add_exchange(&self, comm: &Comm, exchange: &Exchange, counted: Counted) {
        let &Exchange { call, sequence, .. } = exchange;
        let mut calls = self.calls.lock();
        calls.sums.add_exchange(&call);
        let batch = &mut calls.batch;
        batch.exchange.get_or_insert((call, sequence));
        if let Some(meeting) = sequence.and_then(|sequence| Meeting::of(comm, &call, sequence))
            && (counted.is_past_a_skip || batch.has_match)
        {
            batch.meet(meeting);
        }
    }

    /// Returns the collective that the latest batch goes to, and its stream. Each batch's is returned only once.
    pub fn take_arrival(&self) -> Option<(Meeting, DeviceStream)> {
        let batch = &mut self.calls.lock().batch;
        batch.meeting.zip(batch.arrival.take())
    }

    /// Describes the work that a pass of counters would hold if it opened at `event`. A pass at an NCCL call holds all
    /// the calls that are launched with it, and those have all been added by now.
    pub fn candidate(&self, event: Event) -> PassCandidate {
        let CountedCalls { sums, batch } = &*self.calls.lock();
        let meeting = if batch.has_several_comms { None } else { batch.meeting };
        let Event::Call { call, sequence, stack, .. } = event else {
            return PassCandidate {
                work: MatchedWork { lead: event, batch: CallSums::default(), is_graph: false },
                sums_before: *sums,
                meeting: None,
            };
        };
        let exchange = batch.exchange.filter(|(exchange, _)| call.op.is_point_to_point() && exchange.comm == call.comm);
        let lead = exchange.map_or(event, |(call, own)| Event::Call {
            call,
            sequence: own.unwrap_or(sequence),
            first_use: false,
            stack,
        });
        let work = MatchedWork { lead, batch: sums.since(batch.sums_before), is_graph: batch.is_replayed };
        PassCandidate { work, sums_before: batch.sums_before, meeting }
    }

    /// Begins to record the kernels of a pass. `context` must be current.
    pub fn start(&self, driver: &Driver, context: Context, meeting: Option<Meeting>) {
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

    /// Forgets the events of `context`, which have ended with it, and any pass that was being recorded there.
    pub fn forget_context(&self, context: Context) {
        self.timers.lock().retain(|(of, _)| *of != context);
        self.recording.lock().take_if(|recording| recording.context == context);
    }

    /// Notes a kernel of the pass, and starts the pass's clock at the first kernel. Returns the event to record after
    /// the launch.
    pub fn before_kernel(&self, journal: &Journal, launch: &KernelLaunch) -> Option<CudaEvent> {
        let mut slot = self.recording.lock();
        let recording = slot.as_mut().filter(|recording| recording.context == launch.context)?;
        recording.fingerprint = recording.fingerprint.wrapping_add(fingerprint(launch.grid));
        recording.blocks =
            recording.blocks.saturating_add(launch.grid.into_iter().map(u64::from).fold(1, u64::saturating_mul));
        let had_started = recording.launched.is_some();
        let launched = *recording.launched.get_or_insert_with(clock::now);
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

    /// Counts a launch of the kernel with this mangled `name` into the open pass.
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
    /// Returns the GPU time from the start of the pass's first kernel to the end of its last. This waits for the last
    /// to end.
    pub fn time_ns(&self, driver: &Driver) -> Option<u64> {
        self.launched.and(self.timers).and_then(|[start, end]| driver.time_between(start, end))
    }
}
