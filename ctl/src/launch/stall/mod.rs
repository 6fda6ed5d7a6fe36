//! The stall guard: notices that no rank is getting anywhere, and says where each one is.
//!
//! Each task of a job has a guard, and the one that holds the [`Lease`] watches the journals for all. If it decides to end
//! the job, it writes an [`Alarm`]. The others then add the stacks of their own ranks, and end their parts.

mod lease;
mod progress;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use rangeshim_protocol::journal;
use serde::{Deserialize, Serialize};

use self::lease::Lease;
use self::progress::Progress;
use super::watcher::{StopReason, Watcher};
use crate::base::awake::AwakeInstant;
use crate::base::output;
use crate::base::process_tree::ProcessTree;
use crate::rundir;
use crate::rundir::lives::{Lives, SilentProcess};
use crate::status::{self, Findings, Inspection, Suspect};
use crate::views::json::status::StatusJson;
use crate::views::text;

/// The exit code after a stall, which is that of `timeout`.
pub const EXIT_CODE: u8 = 124;

/// Long enough for a slow start, a compilation, and ncu's own pauses.
const DEFAULT: Duration = Duration::from_secs(600);

/// A process that writes this many bytes a second is taken to be saving a checkpoint.
const CHECKPOINT_RATE: f64 = 1e6;

/// A guard that may end its job looks for an alarm at least this often.
const LONGEST_BETWEEN_LOOKS: Duration = Duration::from_secs(5);
/// How long another node's guard takes to see an alarm, and to read its own ranks' stacks.
const TIME_FOR_STACKS: Duration = Duration::from_secs(9);

/// With more suspects than this, their nodes do not each read all journals.
const MOST_SUSPECTS_TO_JUDGE_AGAIN: usize = 16;

/// The folder of the files through which guards talk, inside the one of journals.
const FOLDER: &str = "guards";
const ALARM_FILE: &str = "alarm.json";
/// A guard whose processes are saving a checkpoint keeps changing this file.
const CHECKPOINT_FILE: &str = "checkpoint.json";

/// How long a profiling command waits for its job to get anywhere; zero for no limit.
pub fn timeout(given: Option<Duration>) -> Duration {
    given.unwrap_or(DEFAULT)
}

/// One guard's decision to end the job.
#[derive(Serialize, Deserialize)]
struct Alarm {
    /// The name of that guard.
    raised_by: String,
    timeout: Duration,
    status: StatusJson,
    suspects: Vec<Suspect>,
    /// The processes that it could not find alive.
    silent: Vec<SilentProcess>,
}

pub struct StallGuard {
    folder: PathBuf,
    /// Differs between tasks, and between the launches of one task.
    name: String,
    timeout: Duration,
    ends_the_job: bool,
    /// Whether ranks that are level with each other, and inside nothing, count as stalled.
    even_if_idle: bool,
    lease: Lease,
    progress: Progress,
    /// The bytes that each of this task's processes had written at the last look.
    written: HashMap<i32, u64>,
    /// What the checkpoint file held when it was last read.
    checkpoint_sign: Option<u64>,
    looked: AwakeInstant,
    renewed: Option<AwakeInstant>,
    read_all: AwakeInstant,
    moved: AwakeInstant,
    /// What has been said of this stall.
    reported: Option<Findings>,
    /// When a pause was last found to be no hang. It may become one with no further call, as when a rank dies.
    judged: Option<AwakeInstant>,
    /// Who raised the alarm that an earlier launch has left.
    earlier_alarm: Option<String>,
    /// When to end the job, once that is decided.
    end_at: Option<AwakeInstant>,
}

impl StallGuard {
    /// For a job that runs only to be profiled, and is of no use if it never gets to its range.
    pub fn for_profiler(folder: &Path, given: Option<Duration>) -> StallGuard {
        StallGuard::new(folder, Some(timeout(given)), true)
    }

    /// For a job that is its owner's to end, unless they have given a timeout. 0 is none.
    pub fn for_job(folder: &Path, given: Option<Duration>) -> StallGuard {
        StallGuard::new(folder, given, false)
    }

    fn new(folder: &Path, given: Option<Duration>, even_if_idle: bool) -> StallGuard {
        let given = given.filter(|timeout| !timeout.is_zero());
        let (timeout, ends_the_job, now) = (given.unwrap_or(DEFAULT), given.is_some(), AwakeInstant::now());
        let name = format!("{}-{}-{}", rundir::host(), std::process::id(), journal::now());
        // A guard can watch only for those that go by the same rules.
        let rules = format!("{}ms-{}{}", timeout.as_millis(), u8::from(ends_the_job), u8::from(even_if_idle));
        let lease_file = folder.join(FOLDER).join(format!("lease-{rules}.json"));
        StallGuard {
            folder: folder.to_owned(),
            lease: Lease::new(lease_file, name.clone(), 3 * time_between_renewals(timeout) + Duration::from_secs(1)),
            name,
            timeout,
            ends_the_job,
            even_if_idle,
            progress: Progress::new(folder, !even_if_idle),
            written: HashMap::new(),
            checkpoint_sign: None,
            looked: now,
            renewed: None,
            read_all: now,
            moved: now,
            reported: None,
            judged: None,
            earlier_alarm: read_alarm(folder).map(|alarm| alarm.raised_by),
            end_at: None,
        }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    fn time_between_looks(&self) -> Duration {
        let usual = time_between_renewals(self.timeout);
        if self.ends_the_job { usual.min(LONGEST_BETWEEN_LOOKS) } else { usual }
    }

    fn must_end(&mut self, tree: &ProcessTree) -> bool {
        if self.end_at.is_none() && self.looked.elapsed() >= self.time_between_looks() {
            self.look(tree);
            self.looked = AwakeInstant::now();
        }
        self.end_at.is_some_and(|when| AwakeInstant::now() >= when)
    }

    fn look(&mut self, tree: &ProcessTree) {
        if self.ends_the_job
            && let Some(alarm) = read_alarm(&self.folder)
            && self.earlier_alarm.as_ref() != Some(&alarm.raised_by)
        {
            return self.follow(alarm);
        }
        let (now, is_writing) = (AwakeInstant::now(), self.is_writing(tree));
        if self.renewed.is_none_or(|when| now - when >= time_between_renewals(self.timeout)) {
            self.renewed = Some(now);
            self.lease.renew(now);
        }
        if !self.lease.is_held() {
            // Nothing is known of the job's progress meanwhile.
            self.moved = now;
            if is_writing {
                _ = rundir::write_json(&self.folder.join(FOLDER).join(CHECKPOINT_FILE), &journal::now());
            }
            return;
        }
        let is_judged = self.judged.is_some_and(|when| now - when < self.timeout / 2);
        let is_due = now - self.moved >= self.timeout.saturating_add(self.progress.longest_lag) && !is_judged;
        if is_writing || self.has_moved(now, is_due) {
            (self.moved, self.reported) = (AwakeInstant::now(), None);
        } else if is_due {
            self.judge();
        }
    }

    /// Reads all journals only if the witness has been still for a tenth of the timeout, or a judgement `is_due`.
    fn has_moved(&mut self, now: AwakeInstant, is_due: bool) -> bool {
        if self.progress.has_witness_moved() {
            return true;
        }
        if !is_due && now - self.moved.max(self.read_all) < time_between_renewals(self.timeout) {
            return false;
        }
        let sign = rundir::read_json_afresh(&self.folder.join(FOLDER).join(CHECKPOINT_FILE)).ok().flatten();
        let is_another_task_writing = std::mem::replace(&mut self.checkpoint_sign, sign) != sign;
        let has_any_moved = self.progress.has_any_moved();
        self.read_all = AwakeInstant::now();
        has_any_moved || is_another_task_writing
    }

    fn is_writing(&mut self, tree: &ProcessTree) -> bool {
        let enough = (CHECKPOINT_RATE * self.looked.elapsed().as_secs_f64()) as u64;
        let now = tree.members().iter().filter_map(|member| Some((member.pid(), member.bytes_written()?))).collect();
        let before = std::mem::replace(&mut self.written, now);
        self.written.iter().any(|(pid, written)| written.saturating_sub(*before.get(pid).unwrap_or(&0)) > enough)
    }

    /// Prints the diagnosis of a stall unless it has done so, and decides whether to end the job.
    fn judge(&mut self) {
        self.judged = Some(AwakeInstant::now());
        let Ok(inspection) = Inspection::of(&self.folder, &[std::process::id()], &self.progress.lives) else { return };
        let Inspection { status, findings, shows_a_hang, suspects, silent } = inspection;
        if !(self.even_if_idle || shows_a_hang) || self.reported.as_ref() == Some(&findings) {
            return;
        }
        self.reported = Some(findings);
        self.print(self.timeout, &status);
        if !self.ends_the_job {
            return;
        }
        let alarm = Alarm { raised_by: self.name.clone(), timeout: self.timeout, status, suspects, silent };
        // Without the alarm, the other guards find the stall by themselves once this one has left.
        _ = rundir::write_json(&self.folder.join(FOLDER).join(ALARM_FILE), &alarm);
        self.end(&alarm.suspects, Some(alarm.status));
    }

    /// Acts on another guard's alarm. Only a suspect's own node can tell whether it is running, frozen or killed, so the
    /// journals are judged again there.
    fn follow(&mut self, Alarm { timeout, mut status, suspects, silent, .. }: Alarm) {
        let has_suspects = suspects.iter().any(Suspect::is_here);
        if has_suspects
            && suspects.len() <= MOST_SUSPECTS_TO_JUDGE_AGAIN
            && let Ok(first_hand) = Inspection::of(&self.folder, &[std::process::id()], &Lives::as_told(silent))
            && first_hand.shows_a_hang
        {
            status = first_hand.status;
        } else {
            status::add_view_from_here(&mut status, &suspects);
        }
        self.print(timeout, &status);
        self.end(&suspects, has_suspects.then_some(status));
    }

    fn print(&self, timeout: Duration, status: &StatusJson) {
        let outcome = if self.ends_the_job { "ending the job" } else { "the job is left running" };
        output::say(format_args!("no rank has progressed for {timeout:?}; {outcome}\n{}", text::status(status)));
    }

    /// Sets the time at which the job is ended. It first saves the status `to_save`, unless no rank has reached NCCL.
    fn end(&mut self, suspects: &[Suspect], to_save: Option<StatusJson>) {
        if let Some(status) = to_save.filter(|status| !status.ranks.is_empty()) {
            status::save(status, suspects, &self.folder)
                .unwrap_or_else(|error| output::warn(format_args!("{error:#}")));
        }
        // Ranks on other nodes fail once these have ended, and their guards must read their stacks before that.
        let grace = if suspects.iter().all(Suspect::is_here) { Duration::ZERO } else { TIME_FOR_STACKS };
        self.end_at = Some(AwakeInstant::now() + grace);
    }
}

impl Watcher for StallGuard {
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>> {
        Ok(self.must_end(processes).then_some(StopReason::Stalled))
    }
}

fn time_between_renewals(timeout: Duration) -> Duration {
    (timeout / 10).clamp(Duration::from_millis(50), Duration::from_secs(60))
}

fn read_alarm(folder: &Path) -> Option<Alarm> {
    rundir::read_json_afresh(&folder.join(FOLDER).join(ALARM_FILE)).ok().flatten()
}
