//! `rangeshim explain`: where all of a job's time goes, largest cause first, and what to do about it.
//!
//! The preloaded library records and obeys. This command starts the job, follows the times of one rank, orders the
//! trace and the end of the watch as its `conductor` says, and prints the report.

mod conductor;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use rangeshim_analysis::times::WatchProgress;
use rangeshim_protocol::trace::{State, Window};
use rangeshim_protocol::{Mode, Policy, Ranks, StepCount, WatchTime, pace, vars};

use self::conductor::{Conductor, Seen};
use crate::base::awake::AwakeInstant;
use crate::base::output;
use crate::cli;
use crate::launch::attend::{ResultProbe, attend};
use crate::launch::supervise::Supervisor;
use crate::launch::{Launch, Scope};
use crate::nvidia::cupti;
use crate::rundir::followed_rank::FollowedRank;
use crate::rundir::{CommandName, Manifest, traces};

/// After the watch has ended, the ranks get this long, plus the time of [`STEPS_TO_SAVE`] steps, to save their traces.
/// Then the report is made of the traces that are there.
const TIME_TO_SAVE: Duration = Duration::from_secs(20);
const STEPS_TO_SAVE: u32 = 3;
/// A process notices an order within this time, and a few of its intervals between polls.
const TIME_TO_NOTICE: Duration = Duration::from_millis(100);
/// The user hears this often how long is left, and less often that the job is still starting up.
const PROGRESS_EVERY: Duration = Duration::from_secs(5);
const START_UP_NOTICE_EVERY: Duration = Duration::from_secs(30);

/// Runs `rangeshim explain`: starts the job, and prints the report once the job has been watched for long enough.
pub fn command(arguments: &cli::Explain) -> Result<ExitCode> {
    let start = &arguments.start;
    let cupti_path = arguments.cupti.clone().or_else(|| vars::path(vars::CUPTI));
    let length = match arguments.length {
        None => vars::get(vars::FOR).map(|text| WatchTime::parse_length(&text)).transpose().context(vars::FOR)?,
        given => given,
    };
    let policy = explain_policy(arguments.steps, WatchTime::AsOrdered, cupti_path)?;
    let manifest = Manifest::new(CommandName::Explain, &start.job, &policy);
    let launch = Launch::prepare(start, Scope::Peers(&arguments.nodes), manifest)?;
    if launch.is_dry_run() {
        // Whoever runs the printed line has no command to give the orders, so the job follows its fixed schedule.
        let policy = explain_policy(
            arguments.steps,
            length.map_or(WatchTime::Usual, WatchTime::For),
            policy.mode.cupti().map(Into::into),
        )?;
        return launch.dry_run(|run_path| [launch.job.with_policy(&policy, run_path)]);
    }
    let job = launch.job.clone();
    let supervisor = Supervisor::new()?;
    let run = launch.open(&supervisor)?;
    let conducting =
        Conducting::new(&run.dir.path, Conductor::new(arguments.steps.unwrap_or(StepCount::USUAL.0), length));
    let command = job.with_policy(&policy, &run.dir.path).command();
    attend(run, command, conducting, arguments.stop_after, arguments.format)
}

/// The library's settings under which all ranks are watched, and trace `steps` steps. Fails if `cupti_path` is given
/// and leads to no CUPTI.
pub fn explain_policy(steps: Option<u32>, watch: WatchTime, cupti_path: Option<PathBuf>) -> Result<Policy> {
    let cupti_path = cupti_path.map(std::path::absolute).transpose()?;
    if let Some(path) = &cupti_path {
        cupti::find(Some(path)).context("bad --cupti")?;
    }
    let mode = Mode::Explain { steps: steps.unwrap_or(StepCount::USUAL.0), watch, cupti: cupti_path };
    Ok(Policy { ranks: Ranks::All, mode, ..Policy::default() })
}

/// Gives a running job its orders, through the run directory.
struct Conducting {
    run: PathBuf,
    rank: FollowedRank,
    conductor: Conductor,
    /// Whether this command gives the orders, once that is settled. Commands that were started by hand on several nodes
    /// share a run directory, and all but one only follow.
    gives_orders: Option<bool>,
    /// When the job was first seen to have timed a call.
    first_call: Option<AwakeInstant>,
    ended_at: Option<AwakeInstant>,
    /// When the user last heard how far the watch has got, and whether that was after start-up.
    told: Option<(AwakeInstant, bool)>,
}

impl ResultProbe for Conducting {
    /// Gives the next order if one is due. Returns whether the watch has ended, and every process has saved its trace
    /// or has had time to.
    fn is_complete(&mut self) -> bool {
        let Some(ended_at) = self.ended_at else {
            if *self.gives_orders.get_or_insert_with(|| traces::claim_orders(&self.run)) {
                self.conduct();
            } else {
                self.follow();
            }
            return false;
        };
        let window = &self.conductor.window;
        let waited = ended_at.elapsed();
        let has_all_traces = || window.number == 0 || traces::has_all_traces(&self.run, window);
        // A process saves its last times once it has seen the order to end.
        waited > self.time_to_notice()
            && (has_all_traces() || waited > TIME_TO_SAVE + STEPS_TO_SAVE * Duration::from_nanos(window.step_ns))
    }
}

impl Conducting {
    fn new(run: &Path, conductor: Conductor) -> Conducting {
        Conducting {
            run: run.into(),
            rank: FollowedRank::new(run),
            conductor,
            gives_orders: None,
            first_call: None,
            ended_at: None,
            told: None,
        }
    }

    fn time_to_notice(&self) -> Duration {
        TIME_TO_NOTICE + 3 * pace::poll_interval(self.rank.count_of_ranks())
    }

    /// Takes note once another command has ended the watch.
    fn follow(&mut self) {
        if let Some(last) = traces::current(&self.run).filter(|window| window.state == State::Last) {
            self.conductor.window = last;
            self.ended_at = Some(AwakeInstant::now());
        }
    }

    /// Whether a window is open, all processes have had time to see it, and none says that it is not tracing yet.
    fn are_all_ready(&self) -> bool {
        let window = &self.conductor.window;
        window.state == State::Open
            && self.first_call.is_some_and(|first| self.conductor.open_for(first.elapsed()) > self.time_to_notice())
            && !traces::is_any_behind(&self.run, window)
    }

    fn conduct(&mut self) {
        // A process saves the times of all the steps that it has waited out just before it is ready. So this is asked
        // first, or those steps could be missing from the times now, and pass for traced ones at the next reading.
        let are_all_ready = self.are_all_ready();
        let Some(timed) = self.rank.read() else { return };
        let progress = WatchProgress::of(&timed, self.conductor.mark());
        let now = self.first_call.get_or_insert_with(AwakeInstant::now).elapsed();
        self.tell_progress(&progress);
        if !self.conductor.decide(&Seen { now, progress, are_all_ready }) {
            return;
        }
        let posted = self.conductor.window.post(&traces::folder(&self.run), u64::MAX);
        if let Err(error) = &posted {
            output::warn(format_args!(
                "the measurement ends early, since its control file in {} cannot be written: {error}",
                self.run.display()
            ));
        }
        if posted.is_err() || self.conductor.window.state == State::Last {
            self.ended_at = Some(AwakeInstant::now());
            self.discard_early_traces(&progress);
        }
    }

    /// Deletes the traces of all windows but the last, if that is the best. The others were repeated for holding too
    /// few steps.
    fn discard_early_traces(&self, progress: &WatchProgress) {
        let last = &self.conductor.window;
        if self.conductor.is_latest_window_best(progress) {
            (1..last.number).for_each(|number| traces::discard(&self.run, &Window { number, ..last.clone() }));
        }
    }

    fn tell_progress(&mut self, progress: &WatchProgress) {
        let left = self.conductor.time_left(progress);
        let (told_at, was_watching) = *self.told.get_or_insert_with(|| (AwakeInstant::now(), false));
        let is_idle = Duration::from_nanos(progress.silent_ns) >= PROGRESS_EVERY;
        match left {
            Some(_) if is_idle && progress.steps.is_some_and(|steps| steps.serves) => {
                if told_at.elapsed() < PROGRESS_EVERY {
                    return;
                }
                output::say("the server has no requests; send it some, so that there is work to measure");
            }
            Some(left) if !left.is_zero() && (!was_watching || told_at.elapsed() >= PROGRESS_EVERY) => {
                let beginning = if was_watching { "measuring" } else { "start-up is over; measuring the job" };
                output::say(format_args!("{beginning}, about {:.0} s left", left.as_secs_f64().ceil()));
            }
            None if told_at.elapsed() >= START_UP_NOTICE_EVERY => {
                let or_idle = if is_idle { ", or is a server that has no requests yet" } else { "" };
                output::say(format_args!("the job is still starting up{or_idle}"));
            }
            _ => return,
        }
        self.told = Some((AwakeInstant::now(), was_watching || left.is_some()));
    }
}
