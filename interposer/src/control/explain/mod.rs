//! Carries out `explain` on the background thread. The process times every NCCL call and samples its host until the
//! watch ends, and traces its kernels while a window is open. It only records and obeys: the command says when, through
//! a file that all processes poll, or else a fixed schedule does.

mod part;
mod sampler;
mod schedule;

use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use once_cell::race::OnceBox;
use parking_lot::Mutex;
use rangeshim_cupti::ActivityApi;
use rangeshim_protocol::request::Request;
use rangeshim_protocol::trace::{self, State, Window};
use rangeshim_protocol::{Mode, Selection, WatchTime, pace};

use self::part::WindowPart;
use self::sampler::Sampler;
use self::schedule::{Progress, Schedule};
use crate::backends::tracing::{self, Untraced};
use crate::base::log::warn_once;
use crate::base::{forks, guard};
use crate::control::policy;
use crate::files::origin;
use crate::files::peers::WindowNotice;
use crate::state::process::Process;
use crate::state::rank::Rank;

const LOOK_EVERY: Duration = Duration::from_millis(25);
const SAVE_EARLY_TIMES_EVERY: Duration = Duration::from_millis(100);
/// A watch ends after this long even if nobody says so, as when the command has been killed.
const LONGEST_WATCH: Duration = Duration::from_secs(2 * 3600);
/// Under the fixed schedule, the other processes get this long to attach CUPTI once they have seen a window.
const TIME_TO_ATTACH: Duration = Duration::from_millis(500);

/// The state of `explain`, with the id of the process that it belongs to, so that a forked child leaves it alone. The
/// lock is held across calls to CUPTI and file writes.
static EXPLAINER: OnceBox<(u32, Mutex<Option<Explainer>>)> = OnceBox::new();

/// Does whatever `explain` has to do now, and starts or ends explaining if the policy has changed. Returns how soon to
/// call again, or `None` if nothing is under way.
pub fn look(process: &'static Process, is_from_start: bool) -> Option<Duration> {
    let policy = process.policy();
    if EXPLAINER.get().is_none() && !policy.mode.explains() {
        return None;
    }
    let (pid, explainer) = EXPLAINER.get_or_init(|| Box::new((std::process::id(), Mutex::default())));
    // A forked child inherits `EXPLAINER`, perhaps with its lock held, and so must leave it alone.
    let mut explainer = (*pid == std::process::id()).then(|| explainer.lock())?;
    // Nothing is done once the process is exiting, since the CUDA driver's exit handlers may already have freed what we
    // would use.
    if process.is_exiting.load(SeqCst) {
        return None;
    }
    // CUPTI stays attached after a trace if the GPU has not been idle since. Each call then tries again to detach it.
    let is_attached = tracing::detach_if_unwanted(process);
    // If a new policy has replaced the user's request to explain the job, the old request's tracing is ended. Its
    // `Explainer` is dropped only once its trace (`part`) is saved, which may take several calls of this function, and
    // a new one cannot begin before that.
    if let Some(old) = explainer.as_mut().filter(|it| it.request != process.request() || !policy.mode.explains()) {
        old.end();
        old.look();
        explainer.take_if(|old| old.part.is_none());
    }
    if explainer.is_none()
        && let Mode::Explain { steps, watch, cupti } = &policy.mode
    {
        let cupti = tracing::prepare(process, cupti.as_deref());
        *explainer = Explainer::new(process, *steps, *watch, cupti, is_from_start);
    }
    explainer.as_mut().and_then(Explainer::look).or(is_attached.then_some(LOOK_EVERY))
}

/// Registers [`at_exit`] as an exit handler. This is called twice: before CUPTI is attached, so that an exit during the
/// attaching waits for it, and again afterwards. Handlers run in reverse order of registration, so the second call
/// makes ours run before CUPTI's own.
fn register_at_exit() {
    forks::register_exit_handler(at_exit);
}

/// Saves the trace of a job that exits while `explain` is tracing it.
extern "C" fn at_exit() {
    let Some((_, explainer)) = EXPLAINER.get().filter(|(pid, _)| *pid == std::process::id()) else { return };
    // Setting `is_exiting` makes the background thread stop waiting for the GPU, and so release the lock on
    // `explainer`.
    if let Some(process) = Process::existing() {
        process.is_exiting.store(true, SeqCst);
    }
    guard::contain(|| {
        let Some(mut explainer) = explainer.try_lock_for(Duration::from_secs(10)) else { return };
        let Some(explainer) = explainer.as_mut() else { return };
        explainer.end();
        // If this process has an unsaved trace, `finish` detaches CUPTI and writes the trace's file.
        if let Some(part) = explainer.part.take() {
            part.finish(explainer.process);
        }
    });
}

/// How many calls the ranks of `process` have made.
fn calls_of(process: &Process) -> u64 {
    process.ranks().map(|rank| rank.journal().logged_calls()).sum()
}

/// One process's progress with one request to explain the job.
struct Explainer {
    process: &'static Process,
    request: Request,
    /// How many training steps the user has asked to have traced.
    wanted: u32,
    folder: PathBuf,
    cupti: Result<ActivityApi, Untraced>,
    began: Instant,
    next_poll: Instant,
    saved_at: Instant,
    notice: WindowNotice,
    /// The latest window of this request that the process has heard of.
    current: Option<Window>,
    /// A window that an earlier start of the job has left in the run directory, and that is to be ignored.
    stale: Option<Window>,
    /// This process's share of the window that is open, or whose trace has yet to be saved.
    part: Option<WindowPart>,
    /// The number of the latest window in which this process has taken part.
    last_joined: u32,
    /// Set unless a command gives the orders.
    schedule: Option<Schedule>,
    /// When the schedule last heard of the process, and how many NCCL calls the process had made by then.
    last_progress: (Instant, u64),
    /// Set until the watch has ended.
    sampler: Option<Sampler>,
}

impl Explainer {
    /// Begins to watch the job for the user's present request. Returns `None` if there is no run directory for the
    /// results.
    fn new(
        process: &'static Process,
        wanted: u32,
        watch: WatchTime,
        cupti: Result<ActivityApi, Untraced>,
        is_from_start: bool,
    ) -> Option<Explainer> {
        let folder = process.settings.directory.as_ref()?.join(trace::FOLDER);
        let now = Instant::now();
        let request = process.request();
        let notice = WindowNotice::in_folder(&folder);
        let schedule = match watch {
            WatchTime::Usual => Some(Schedule::new(WatchTime::USUAL, wanted, is_from_start)),
            WatchTime::For(time) => Some(Schedule::new(time, wanted, is_from_start)),
            WatchTime::AsOrdered => None,
        };
        policy::select_for_explain(process, request, Selection::every_call());
        Some(Explainer {
            process,
            request,
            wanted,
            stale: if is_from_start && schedule.is_some() { notice.read() } else { None },
            notice,
            current: None,
            folder,
            cupti,
            began: now,
            next_poll: now,
            saved_at: now,
            part: None,
            last_joined: 0,
            schedule,
            last_progress: (now, calls_of(process)),
            sampler: Some(Sampler::start(process, request)),
        })
    }

    /// Starts and stops tracing as the latest window says, and saves each trace that has ended. Returns how soon to
    /// call again, or `None` once `explain` has nothing more to do.
    fn look(&mut self) -> Option<Duration> {
        self.catch_up();
        // The interval between polls grows with the job's size, to spare a file server.
        if self.sampler.is_some() && Instant::now() >= self.next_poll {
            let interval = pace::poll_interval(self.process.world_size()).max(LOOK_EVERY);
            self.next_poll = Instant::now() + interval;
            self.save_early_times();
            self.read_notice();
            self.follow_schedule(interval);
            self.obey();
        }
        // A job that has destroyed all its communicators, and whose GPU has finished all timed NCCL calls, may be about
        // to end. If it ends without running exit handlers, an unsaved trace is lost.
        let may_exit_soon = |part: &WindowPart| part.has_no_backlog() && !self.process.ranks().any(Rank::has_comms);
        if let Some(part) = self.part.as_mut().filter(|part| part.is_overdue() || may_exit_soon(part)) {
            part.close(self.process);
        }
        // This process saves its trace once the window has closed, its GPU has finished the traced NCCL calls or is
        // stuck (`has_drained`), and CUPTI has been detached or that has been given up (`try_to_end`).
        if let Some(part) = self.part.take_if(|part| part.has_drained(self.process) && part.try_to_end(self.process)) {
            part.finish(self.process);
        }
        if self.began.elapsed() > LONGEST_WATCH {
            self.end();
        }
        (self.sampler.is_some() || self.part.is_some()).then_some(LOOK_EVERY)
    }

    /// While this process is to be traced, tries to attach CUPTI if that has yet to be done, and reads how far the GPU
    /// has got.
    fn catch_up(&mut self) {
        let Some(part) = &mut self.part else { return };
        let had_begun = part.has_begun();
        part.catch_up(self.process);
        // Exit handlers run in reverse order of registration. So ours, which saves the trace, is registered again now
        // that CUPTI is attached, to run before CUPTI's own.
        if part.has_begun() && !had_begun {
            register_at_exit();
        }
    }

    /// Saves the times of calls sooner than usual until the first order has come, so that the command finds the steps
    /// of a short job in time to trace some.
    fn save_early_times(&mut self) {
        if self.schedule.is_none() && self.current.is_none() && self.saved_at.elapsed() >= SAVE_EARLY_TIMES_EVERY {
            self.saved_at = Instant::now();
            self.process.tick_backends();
        }
    }

    /// Takes in the window that the file holds, if that is of this request and no older than the one that we have. Two
    /// processes can write the file at once, and so put an older window in place of a newer.
    fn read_notice(&mut self) {
        let Some(Ok(window)) = self.notice.read_if_changed() else { return };
        let is_older = self.current.as_ref().is_some_and(|own| (window.number, window.state) < (own.number, own.state));
        if window.request == self.request.serial && self.stale.as_ref() != Some(&window) && !is_older {
            self.current = Some(window);
        }
    }

    /// Tells all processes of the next stage of the fixed schedule, if that is due. They poll once in each `interval`.
    fn follow_schedule(&mut self, interval: Duration) {
        let Some(schedule) = &mut self.schedule else { return };
        let calls = calls_of(self.process);
        let (then, calls_then) = std::mem::replace(&mut self.last_progress, (Instant::now(), calls));
        let is_tracing = self.part.as_ref().is_none_or(WindowPart::has_begun);
        let progress = Progress {
            elapsed: then.elapsed(),
            has_made_calls: calls != calls_then,
            kernels_traced: is_tracing.then(tracing::kernels_launched),
        };
        let state = self.current.as_ref().map(|window| window.state);
        let Some(state) = schedule.advance(state, progress, 3 * interval + TIME_TO_ATTACH) else { return };
        let origin = origin::now();
        let window = Window {
            format: trace::FORMAT,
            request: self.request.serial,
            ordinal: self.request.ordinal,
            id: self.request.serial,
            number: 1,
            host: origin.host,
            pid: origin.pid,
            state,
            wanted: self.wanted,
            ..Window::default()
        };
        match self.notice.post(&window) {
            Ok(()) => self.current = Some(window),
            Err(error) => {
                warn_once!("explain has stopped, since {} cannot be written: {error}", self.folder.display());
                self.end();
            }
        }
    }

    /// Joins the latest window if it is open, leaves any other, and ends the watch if the window is the last.
    fn obey(&mut self) {
        let Some(window) = self.current.clone() else { return };
        let is_open = window.state == State::Open;
        match &mut self.part {
            Some(part) if is_open && part.window.number == window.number => {}
            Some(part) => part.close(self.process),
            None if is_open && window.number > self.last_joined && self.sampler.is_some() => {
                self.last_joined = window.number;
                // CUPTI is about to be attached. If the job exits meanwhile, our exit handler makes it wait until that
                // is done.
                register_at_exit();
                self.part = Some(WindowPart::new(self.process, window.clone(), &self.folder, self.cupti.clone()));
                self.catch_up();
            }
            None => {}
        }
        if window.state == State::Last {
            self.end();
        }
    }

    /// Ends the watch, after which the job's calls take their fast path again. A trace is still saved.
    fn end(&mut self) {
        if let Some(part) = &mut self.part {
            part.close(self.process);
        }
        if self.sampler.take().is_some() {
            policy::select_for_explain(self.process, self.request, Selection::default());
            self.process.wake_background_thread();
        }
    }
}
