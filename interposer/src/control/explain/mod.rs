//! Carries out `explain` on the background thread. Rank 0 leads: it finds the training step in its own journal of
//! calls, and announces in a file when each window (a few steps of tracing) opens and closes. Every process watches
//! that file, and traces itself while a window is open.

mod leader;
mod part;

use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use once_cell::race::OnceBox;
use parking_lot::Mutex;
use rangeshim_cupti::ActivityApi;
use rangeshim_protocol::request::Request;
use rangeshim_protocol::trace::{self, State, Window};
use rangeshim_protocol::{Mode, journal, pace};
use rangeshim_timeline::history::{History, Patience};

use self::leader::{AfterWindow, Leader};
use self::part::WindowPart;
use crate::backends::tracing::{self, Untraced};
use crate::base::log::warn_once;
use crate::base::{forks, guard};
use crate::control::policy;
use crate::files::origin;
use crate::files::peers::{self, WindowNotice};
use crate::state::process::Process;
use crate::state::rank::Rank;

const LOOK_EVERY: Duration = Duration::from_millis(25);
/// After each search for the training step in its calls, rank 0 waits this many times as long as the search took before
/// it searches again.
const JUDGING_PART: u32 = 10;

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
        && let Mode::Explain { steps, cupti } = &policy.mode
    {
        *explainer = Explainer::new(process, *steps, tracing::prepare(process, cupti.as_deref()), is_from_start);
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
        // End any tracing that is under way. If this process has rank 0, that also tells the other processes that no
        // more follows.
        explainer.end();
        // If this process has an unsaved trace, `finish` detaches CUPTI and writes the trace's file.
        if let Some(part) = explainer.part.take() {
            part.finish(explainer.process);
        }
    });
}

/// One process's progress with one request to explain the job.
struct Explainer {
    process: &'static Process,
    request: Request,
    /// How many training steps the user has asked to have explained.
    wanted: u32,
    is_from_start: bool,
    folder: PathBuf,
    cupti: Result<ActivityApi, Untraced>,
    began: Instant,
    next_look: Instant,
    /// The file in which rank 0 announces when tracing begins and ends.
    notice: WindowNotice,
    /// Rank 0's latest announcement of a period of tracing, as this process last read or wrote it.
    current: Option<Window>,
    /// An announcement of tracing that an earlier start of the job has left in the run directory, and that is to be
    /// ignored.
    stale: Option<Window>,
    /// The name of the latest period of tracing in which this process has taken part.
    taken: Option<String>,
    /// This process's share of the period of tracing that is under way, or whose trace has yet to be saved.
    part: Option<WindowPart>,
    /// Set while this process has rank 0, and decides for the whole job when to trace.
    lead: Option<Leadership>,
    /// Set if another process that also has a rank 0, as of a second model in the same job, was first to decide when
    /// the job is traced.
    is_second: bool,
    has_ended: bool,
}

struct Leadership {
    rank: &'static Rank,
    leader: Leader,
    history: History,
    next_judgement: Instant,
}

impl Leadership {
    /// Adds rank 0's new NCCL calls to `history`, and searches them for the training step unless the last search was
    /// too recent.
    fn catch_up(&mut self) {
        let journal = self.rank.journal();
        let now = Instant::now();
        // Calls are told apart by their site (the source line that made them), so those that the journal recorded
        // before it began to keep sites are skipped.
        let seen = self.history.seen().max(self.rank.last_call_without_site());
        if journal.logged_calls() != seen {
            self.history.extend(journal.snapshot_after(seen));
        }
        if now >= self.next_judgement {
            self.history.judge(Patience::USUAL, now);
            // The next search for the training step waits a multiple of the time that this one took, which bounds the
            // searches' share of the background thread's time.
            self.next_judgement = now + JUDGING_PART * now.elapsed();
        }
    }

    /// Adds rank 0's new NCCL calls to `history`, and searches them for the training step even if the last search has
    /// only just ended.
    fn catch_up_at_once(&mut self) {
        self.next_judgement = Instant::now();
        self.catch_up();
    }
}

impl Explainer {
    /// Begins to serve the user's present request to explain the job. Returns `None` if there is no run directory for
    /// the results.
    fn new(
        process: &'static Process,
        wanted: u32,
        cupti: Result<ActivityApi, Untraced>,
        is_from_start: bool,
    ) -> Option<Explainer> {
        let folder = process.settings.directory.as_ref()?.join(trace::FOLDER);
        let now = Instant::now();
        let notice = WindowNotice::in_folder(&folder);
        // `notice` is the file in which rank 0 announces tracing. If the job is explained from its start, whatever the
        // file holds already is taken to be from an earlier start of the job, and will be ignored.
        let stale = if is_from_start { notice.read() } else { None };
        Some(Explainer {
            process,
            request: process.request(),
            wanted,
            is_from_start,
            notice,
            current: None,
            folder,
            cupti,
            began: now,
            next_look: now,
            stale,
            taken: None,
            part: None,
            lead: None,
            is_second: false,
            has_ended: false,
        })
    }

    /// Starts and stops tracing as rank 0 announces, makes those announcements if this process has rank 0, and saves
    /// each trace that has ended. Returns how soon to call again, or `None` once `explain` has nothing more to do.
    fn look(&mut self) -> Option<Duration> {
        let interval = pace::poll_interval(self.process.world_size()).max(LOOK_EVERY);
        self.catch_up();
        if !self.has_ended {
            // Processes coordinate their tracing through files in the run directory. Those are polled only once in each
            // `interval`, which grows with the job's size to spare a file server.
            let may_poll = Instant::now() >= self.next_look;
            if may_poll {
                self.next_look = Instant::now() + interval;
                self.follow_file();
                self.resign_if_renumbered();
            }
            self.lead(interval, may_poll);
        }
        // A job that has destroyed all its communicators, and whose GPU has finished all timed NCCL calls, may be about
        // to end. If it ends without running exit handlers, an unsaved trace is lost.
        let may_exit_soon = |part: &WindowPart| part.has_no_backlog() && !self.process.ranks().any(Rank::has_comms);
        // Rank 0 normally announces when tracing ends. This process stops by itself if the job may be about to exit, or
        // if that announcement is long overdue.
        if self.part.as_ref().is_some_and(|part| part.is_overdue() || may_exit_soon(part)) {
            self.close_window(AfterWindow::MayGoOn);
        }
        // This process saves its trace once tracing has been ended, its GPU has finished the traced NCCL calls or is
        // stuck (`has_drained`), and CUPTI has been detached or that has been given up (`try_to_end`).
        if let Some(part) = self.part.take_if(|part| part.has_drained(self.process) && part.try_to_end(self.process)) {
            part.finish(self.process);
        }
        // Rank 0 announces that `explain` is over if it is not certain of the training step after `LIMIT`. In case that
        // announcement never comes, a process that is not tracing gives up by itself after twice that time.
        self.has_ended |= self.part.is_none() && self.began.elapsed() > 2 * leader::LIMIT;
        if self.has_ended && self.part.is_none() {
            policy::end_explaining(self.process, self.request);
            return None;
        }
        Some(LOOK_EVERY)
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

    /// Reads rank 0's latest announcement of tracing from its file (`notice`), and starts or stops tracing as that
    /// says. If another process wrote it and has not resigned, this process stops making such announcements itself.
    fn follow_file(&mut self) {
        if let Some(window) = self.notice.read_if_changed() {
            self.current = window.ok();
        }
        let Some(window) = self.current.clone() else { return };
        // Rank 0's announcement of tracing is ignored if it answers another `explain` request than the one that this
        // process is serving, or was left in the run directory by an earlier start of the job (`stale`).
        if window.request != self.request.serial || self.stale.as_ref() == Some(&window) {
            return;
        }
        // Several processes can have a rank 0, as with two models in one job, but only one may schedule tracing. A
        // process that reads another's announcement gives up scheduling (`lead`), and `is_second` keeps it from
        // starting again until the other resigns.
        if window.has_resigned {
            self.is_second = false;
        } else if self.lead.take_if(|lead| lead.leader.window.leader != window.leader).is_some() {
            self.is_second = true;
        }
        self.follow(&window);
    }

    /// Stops deciding when the job is traced, if a larger communicator has given our rank 0 another number. The process
    /// that is still rank 0 may have left that role to this one, so it is told that the role is free.
    fn resign_if_renumbered(&mut self) {
        let Some(lead) = self.lead.as_mut().filter(|lead| lead.rank.identity().rank != 0) else { return };
        // Another process with a rank 0 stops scheduling tracing only when it reads an announcement from this one. So
        // if this one has announced nothing (`number` is 0), it need not announce that it resigns.
        if lead.leader.window.number != 0 && !self.has_ended {
            lead.leader.resign();
            self.announce();
        }
        self.lead = None;
    }

    /// Starts tracing if the announcement `window` says that a new period of tracing has begun. Stops if the period
    /// that this process is tracing is no longer the open one.
    fn follow(&mut self, window: &Window) {
        let is_open = window.state == State::Open;
        // This process starts a trace (`part`) for each period of tracing that rank 0 opens, and stops it when that
        // period is no longer the open one. `taken` has the name (`stem`) of the last period that it traced, so that
        // none is traced twice.
        match &mut self.part {
            Some(part) if is_open && part.window.stem() == window.stem() => {}
            Some(part) => part.close(self.process),
            None if is_open && self.taken != Some(window.stem()) => {
                self.taken = Some(window.stem());
                // CUPTI is about to be attached. If the job exits meanwhile, our exit handler makes it wait until that
                // is done.
                register_at_exit();
                self.part = Some(WindowPart::new(self.process, window.clone(), &self.folder, self.cupti.clone()));
                self.catch_up();
            }
            None => {}
        }
        self.has_ended |= window.state == State::Last;
    }

    /// If this process has rank 0, begins and ends the job's periods of tracing as that rank's calls show the training
    /// step. `self.lead` is the state for that role, and `interval` is how often processes read the announcements.
    fn lead(&mut self, interval: Duration, may_poll: bool) {
        // A process that has a rank 0 schedules tracing for the whole job, unless another process with a rank 0 has
        // begun to do so first (`is_second`).
        if self.lead.is_none() && !self.is_second {
            self.lead = self.take_the_lead();
        }
        let Some(lead) = &mut self.lead else { return };
        // Get the number of the last NCCL call that rank 0's GPU has finished. `backlog` gives `None` if no timed call
        // is outstanding, and every call made so far then counts as finished.
        let finished = lead.rank.backlog().unwrap_or(lead.rank.journal().logged_calls());
        lead.catch_up();
        // A process whose GPU is still busy with work from before tracing began says so with a marker file. Listing
        // those files loads the file server, so it is done only when a poll is due. In between, some GPU is assumed to
        // be busy.
        let is_any_behind = |window: &Window| !may_poll || peers::is_any_behind(window, &self.folder);
        // End the period of tracing that is under way if it has covered enough training steps or run out of time.
        // Otherwise consider beginning one, but only once this process has saved its previous trace (`part`).
        if lead.leader.is_due(&lead.history, finished, is_any_behind, Instant::now()) {
            self.close_window(AfterWindow::MayGoOn);
        } else if self.part.is_none() && lead.rank.has_comms() && lead.leader.seek(&lead.history, Instant::now()) {
            // Rank 0 has decided to begin a period of tracing, or that none will follow. Announcing a beginning also
            // makes this process try to attach CUPTI. That is timed, as an estimate of how long the other processes
            // will need.
            let began = Instant::now();
            self.announce();
            // Estimate when all other processes will be tracing: they need a few polling intervals to read the
            // announcement, and then as long as this process took to attach CUPTI.
            let ready = Instant::now() + began.elapsed() + 3 * interval;
            if let Some(lead) = &mut self.lead {
                lead.leader.allow_until(ready);
            }
        }
    }

    /// Makes this process the one that decides when the job is traced, if it has rank 0. A rank that has made no NCCL
    /// call does not count yet, since its number may only be a guess.
    fn take_the_lead(&self) -> Option<Leadership> {
        let rank = self.process.ranks().find(|it| it.journal().logged_calls() != 0 && it.identity().rank == 0)?;
        let journal::Origin { host, pid, started, .. } = origin::now();
        let now = Instant::now();
        // Every announcement of tracing that this process makes is a copy of this. Its `leader` field is the present
        // time, which serves as an id to tell this process from any other that has a rank 0.
        let window = Window {
            format: trace::FORMAT,
            request: self.request.serial,
            ordinal: self.request.ordinal,
            leader: started,
            host,
            pid,
            wanted: self.wanted,
            ..Window::default()
        };
        let leader = Leader::new(window, self.is_from_start, now);
        Some(Leadership { rank, leader, history: History::default(), next_judgement: now })
    }

    /// Ends the present period of tracing for this process. The process that decides for the job also ends it for all
    /// others, and announces the training steps that it has covered.
    fn close_window(&mut self, after: AfterWindow) {
        if let Some(part) = &mut self.part {
            part.close(self.process);
        }
        if let Some(lead) = self.lead.as_mut().filter(|lead| lead.leader.window.state == State::Open) {
            lead.catch_up_at_once();
            lead.leader.close(&lead.history, after);
            self.announce();
        }
    }

    /// Writes the state of the latest period of tracing to the file that all processes watch, and acts on it in this
    /// process too.
    fn announce(&mut self) {
        let Some(window) = self.lead.as_ref().map(|lead| lead.leader.window.clone()) else { return };
        match self.notice.post(&window) {
            Ok(()) => {
                self.follow(&window);
                self.current = Some(window);
            }
            Err(error) => {
                warn_once!("no step is explained, since {} cannot be written: {error}", self.folder.display());
                self.has_ended = true;
            }
        }
    }

    fn end(&mut self) {
        self.close_window(AfterWindow::MustEnd);
        self.has_ended = true;
    }
}
