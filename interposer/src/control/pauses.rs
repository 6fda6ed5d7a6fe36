//! While a rank makes no NCCL call, the background thread finds out whether the rank is waiting inside NCCL or for its
//! CUDA streams, so that a hang can be told from a job that is idle.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rangeshim_protocol::journal::{Pause, Streams};

use crate::base::thread::MAX_RANKS;
use crate::base::{profilers, switches};
use crate::state::process::Process;
use crate::state::rank::Rank;
use crate::sync::milestones::{self, QueueWatch};
use crate::sync::{gate, nonblocking, stream_queries};

pub const LOOK_EVERY: Duration = Duration::from_millis(200);

/// CUDA streams that were found idle are queried again only after this long. A rank also counts as still launching
/// kernels for this long after a launch was seen.
const AGAIN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
struct WatchedRank {
    activity: u64,
    since: Instant,
    /// When the rank's streams were last found idle.
    idle: Option<Instant>,
    was_held_long: bool,
    other_gpu_work: OtherGpuWork,
}

/// What was last found out, in one pause of a rank, about the work on all other streams of its GPU.
#[derive(Clone, Copy)]
enum OtherGpuWork {
    NotAsked,
    /// The GPU was idle when [`Pause::launches_found`] had this value, and stays so until that changes.
    Ended(u16),
    /// The GPU had work when the pause had this length.
    Unfinished(Duration),
}

impl OtherGpuWork {
    /// Asks the driver anew, if `rank` has come to rest in `pause` and the answer may have changed. Each question
    /// leaves an event pending behind unfinished work, so beside a kernel that never ends they are asked ever more
    /// seldom.
    fn look(&mut self, rank: &Rank, pause: &Pause) {
        let is_due = match *self {
            OtherGpuWork::NotAsked => pause.length >= AGAIN,
            OtherGpuWork::Ended(launches_found) => launches_found != pause.launches_found,
            OtherGpuWork::Unfinished(length) => pause.length >= 2 * length,
        };
        if is_due && pause.streams == Streams::Idle && !pause.launches_kernels {
            match stream_queries::is_context_idle(rank.process, &rank.streams) {
                Some(true) => *self = OtherGpuWork::Ended(pause.launches_found),
                Some(false) => *self = OtherGpuWork::Unfinished(pause.length),
                None => {}
            }
        }
    }
}

pub struct Pauses {
    ranks: [Option<WatchedRank>; MAX_RANKS],
    is_awaiting_a_launch: bool,
    launched: Option<Instant>,
    launches_found: u16,
    queue: QueueWatch,
    round_began: Instant,
    /// When the job was last told by NCCL that a non-blocking communicator's work is still in progress.
    polled_in_vain: Option<Instant>,
    looked: Instant,
}

impl Pauses {
    /// Starts to watch for ranks that stop making NCCL calls, with no rank seen yet.
    pub fn new() -> Pauses {
        Pauses {
            ranks: [None; MAX_RANKS],
            is_awaiting_a_launch: false,
            launched: None,
            launches_found: 0,
            queue: QueueWatch::default(),
            round_began: Instant::now(),
            polled_in_vain: None,
            looked: Instant::now(),
        }
    }

    /// Looks for ranks that make no NCCL calls, if the last check was long enough ago and the process is not exiting.
    pub fn look_if_due(&mut self, process: &Process) {
        if self.looked.elapsed() >= LOOK_EVERY && !process.is_exiting.load(SeqCst) {
            self.look_for_pauses(process);
            self.looked = Instant::now();
        }
    }

    /// Finds the ranks that have made no NCCL call since the last check. Writes in each such rank's journal how long it
    /// has made none, whether a thread is inside NCCL, and whether the rank's CUDA streams are busy.
    fn look_for_pauses(&mut self, process: &Process) {
        // Find out whether the job has launched a kernel since the previous check. That check may have set a flag which
        // any launch clears, and `stop_awaiting_a_launch` returns false if it has been cleared.
        if self.is_awaiting_a_launch && !switches::stop_awaiting_a_launch() {
            self.launched = Some(Instant::now());
            self.launches_found = self.launches_found.wrapping_add(1);
        }
        let has_lately_launched = self.launched.is_some_and(|when| when.elapsed() < AGAIN);
        // `is_awaiting_a_launch` still says whether some rank was pausing at the previous check.
        if self.is_awaiting_a_launch && !has_lately_launched && may_ask_the_driver(process) && self.queue.look(process)
        {
            self.launches_found = self.launches_found.wrapping_add(1);
        }
        self.is_awaiting_a_launch = false;
        if nonblocking::take_polled_in_vain() {
            self.polled_in_vain = Some(Instant::now());
        }
        if self.round_began.elapsed() >= milestones::ROUND_EVERY && process.ranks().any(|rank| rank.store.shared) {
            milestones::begin_round(process);
            self.round_began = Instant::now();
        }
        for rank in process.ranks().filter(|rank| rank.store.shared) {
            let journal = rank.journal();
            let activity = rank.journal().activity();
            // A rank's `activity` count grows with each NCCL call. If it has changed since the previous check, the rank
            // is not pausing, so the clock that measures its time without calls is restarted.
            let Some(watched) = self.ranks[rank.slot].as_mut().filter(|it| it.activity == activity) else {
                self.ranks[rank.slot] = Some(WatchedRank {
                    activity,
                    since: Instant::now(),
                    idle: None,
                    was_held_long: false,
                    other_gpu_work: OtherGpuWork::NotAsked,
                });
                continue;
            };
            let mut pause = Pause {
                length: watched.since.elapsed(),
                // `gate` keeps a count of the process's threads that are inside a call which launches NCCL work.
                is_inside_nccl: !gate::is_empty(),
                streams: Streams::Idle,
                is_polling: self.polled_in_vain.is_some_and(|when| when > watched.since && when.elapsed() < AGAIN),
                launches_kernels: has_lately_launched || self.queue.is_working(),
                launches_found: self.launches_found,
                ..Pause::default()
            };
            // The rank's CUDA streams are not queried if they were found idle less than `AGAIN` ago. But a thread that
            // is inside NCCL may be giving them work, so their state is then `Unknown`.
            if pause.is_inside_nccl || watched.idle.is_none_or(|when| when.elapsed() >= AGAIN) {
                pause.streams = ask_about_streams(rank, pause.is_inside_nccl).unwrap_or(Streams::Unknown);
                watched.idle = (pause.streams == Streams::Idle).then(Instant::now);
                watched.other_gpu_work.look(rank, &pause);
            }
            // Remember if the rank has gone long without a new NCCL call while a thread was inside NCCL or a stream was
            // busy. That sign of a hang is kept until the rank's next call, since an abort makes the streams idle and
            // would hide it.
            watched.was_held_long |=
                pause.length >= Pause::LONG && (pause.is_inside_nccl || pause.streams == Streams::Busy);
            pause.was_held_long = watched.was_held_long;
            pause.has_other_gpu_work =
                !pause.launches_kernels && matches!(watched.other_gpu_work, OtherGpuWork::Unfinished(_));
            journal.set_pause(activity, pause);
            self.is_awaiting_a_launch = true;
        }
        // Some rank is making no NCCL calls. If it still launches kernels, it is computing and not hung, even with busy
        // streams. So our launch hooks are asked to note the next kernel launch, for the next check to see.
        if self.is_awaiting_a_launch {
            switches::await_a_launch();
        }
    }
}

/// Whether the process is free of calls into NCCL and of profiler ranges, which a question to the driver could disturb.
fn may_ask_the_driver(process: &Process) -> bool {
    gate::is_empty() && !process.ranks().any(|rank| rank.range.is_engaged())
}

/// Asks the driver whether the streams of `rank` have work left. Returns `None` if asking could harm the job or a
/// profile, or if the answer would be incomplete.
fn ask_about_streams(rank: &Rank, is_inside_nccl: bool) -> Option<Streams> {
    if is_inside_nccl || profilers::under_ncu() || rank.range.is_engaged() {
        return None;
    }
    // Idle streams prove nothing while a non-blocking communicator has work left to launch. A busy stream is an answer
    // in any case.
    let has_launched_all = nonblocking::all_launched(rank.process);
    match stream_queries::are_idle(rank.process, &rank.streams)? {
        true => has_launched_all.then_some(Streams::Idle),
        false => Some(Streams::Busy),
    }
}
