//! The stall guard: notices that no rank is making progress, and says where each rank is stuck.
//!
//! Each `rangeshim` process of a job has a guard, and the guard that holds the [`Lease`] reads the ranks' journal files
//! for all. If it decides to end the job, it writes an [`Alarm`] to a shared file. Each other guard then adds the call
//! stacks of its own ranks to the diagnosis, and ends those ranks.
//!
//! ```text
//! with --stall-timeout 100s, and a hung rank on node B
//!
//! second   guard A, which holds the lease                    guard B
//! 0        sees the last progress                            polls the lease and the alarm
//! 100      reads all journals, prints the diagnosis,
//!          and writes the alarm
//! by 105                                                     sees the alarm, adds its rank's stacks, ends its ranks
//! 109      ends its ranks, having left B time for that
//! ```

mod lease;
mod progress;
mod worlds;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use rangeshim_protocol::journal;
use rangeshim_protocol::process::Machine;
use serde::{Deserialize, Serialize};

use self::lease::Lease;
use self::progress::Progress;
use self::worlds::WorldWatch;
use super::watcher::{StopReason, Watcher};
use crate::base::awake::AwakeInstant;
use crate::base::output;
use crate::base::process_tree::ProcessTree;
use crate::rundir;
use crate::rundir::lives::{Lives, SilentProcess};
use crate::status::{self, Findings, Inspection, ReadStacks, Suspect};
use crate::views::json::status::StatusJson;
use crate::views::text;

/// Our exit code after we have ended a stalled job. It is the code that the `timeout` program uses.
pub const EXIT_CODE: u8 = 124;

/// How long a job may make no progress before it counts as stalled, unless the user says otherwise. This is long enough
/// for a slow start, a compilation, and the times for which ncu holds the job up.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// A process that writes more than this many bytes a second is taken to be saving a checkpoint, which is no stall.
const CHECKPOINT_RATE: f64 = 1e6;

/// A `rangeshim` process that may end a stalled job checks at least this often whether another node has decided to end
/// it.
const LONGEST_BETWEEN_LOOKS: Duration = Duration::from_secs(5);
/// How long another node is given to learn that we will end a stalled job, and to read the call stacks of its own
/// ranks.
const TIME_FOR_STACKS: Duration = Duration::from_secs(9);

/// When another node reports a stall, a node with a rank that is suspected of causing it reads all ranks' journal files
/// to make its own diagnosis. With more suspected processes than this it does not, because too many nodes would read at
/// once.
const MOST_SUSPECTS_TO_JUDGE_AGAIN: usize = 16;

/// The folder of the files through which a job's nodes tell each other of stalls. It lies inside the folder of the
/// ranks' journal files.
const GUARDS_FOLDER: &str = "guards";
const ALARM_FILE: &str = "alarm.json";
/// A node keeps changing this file while its processes are saving a checkpoint. That tells the node that watches the
/// ranks' progress that the job has not stalled.
const CHECKPOINT_FILE: &str = "checkpoint.json";

/// How long a profiling command waits for its job to make progress: the `given` value of `--stall-timeout`, or else the
/// default. Zero means no limit.
pub fn timeout(given: Option<Duration>) -> Duration {
    given.unwrap_or(DEFAULT_TIMEOUT)
}

/// One node's decision to end a stalled job, as it is written to a file for the job's other nodes.
#[derive(Serialize, Deserialize)]
struct Alarm {
    /// The unique name of the stall guard that has decided to end the job. It includes that guard's host and pid.
    raised_by: String,
    /// The [`Machine::id`] of that guard's machine.
    machine: u64,
    timeout: Duration,
    /// The diagnosis of the stall, which each node prints.
    status: StatusJson,
    /// The processes that may have caused the stall, and whose call stacks their own nodes should add to the diagnosis.
    suspects: Vec<Suspect>,
    /// The ranks' processes in which the node that decided to end the job could find no sign of life.
    silent: Vec<SilentProcess>,
}

/// Why the user runs a job, which decides what counts as a stall of that job.
#[derive(Clone, Copy, PartialEq)]
enum JobPurpose {
    /// The job runs only to be profiled. Any long time without NCCL work is a stall, even if no rank waits for another.
    Profiling,
    /// The job does the user's real work, such as training. Kernel launches between NCCL calls count as progress, and a
    /// time without progress is a stall only if the diagnosis shows a hang.
    RealWork,
}

/// Watches a job for a stall, prints a diagnosis of one, and may have the job ended.
pub struct StallGuard {
    /// The folder of the journal files, in which the job's ranks record what they do.
    folder: PathBuf,
    /// This stall guard's name in the files that it shares with other nodes. It differs between `rangeshim` processes,
    /// and between the times that one process starts the job.
    name: String,
    timeout: Duration,
    /// Whether a stalled job is ended. Otherwise the stall is only reported.
    ends_the_job: bool,
    purpose: JobPurpose,
    lease: Lease,
    progress: Progress,
    worlds: WorldWatch,
    /// How many bytes each process of the job on this node had written at the last check, by pid.
    bytes_written: HashMap<i32, u64>,
    /// The time stamp that was last read in [`CHECKPOINT_FILE`]. A change means that some node is saving a checkpoint.
    checkpoint_stamp: Option<u64>,
    last_look: AwakeInstant,
    last_lease_renewal: Option<AwakeInstant>,
    /// When the journal files of all ranks were last read to check for progress.
    last_full_read: AwakeInstant,
    last_progress: AwakeInstant,
    /// What the last printed diagnosis of the current stall found wrong, so that the same diagnosis is not printed
    /// again.
    reported: Option<Findings>,
    /// When we last worked out why the job makes no progress. That is done repeatedly, because a harmless time without
    /// NCCL calls can become a hang with no further call, as when a rank dies.
    last_diagnosis: Option<AwakeInstant>,
    /// If an earlier start of the job has left a file with a decision to end the job, this is the name of its writer.
    /// That old decision is ignored.
    earlier_alarm: Option<String>,
    /// When to end the job, once that is decided.
    end_at: Option<AwakeInstant>,
}

impl StallGuard {
    /// Returns a stall guard for a job that runs only to be profiled, and so is of no use if it never reaches the calls
    /// to profile. A stall ends the job, after the `given` timeout or the default one. With a timeout of zero, a stall
    /// is only reported.
    pub fn for_profiler(folder: &Path, given: Option<Duration>) -> StallGuard {
        StallGuard::new(folder, Some(timeout(given)), JobPurpose::Profiling)
    }

    /// Returns a stall guard for a job that does the user's real work, such as training. A hang is reported, and ends
    /// the job only if the user has `given` a timeout other than zero.
    pub fn for_job(folder: &Path, given: Option<Duration>) -> StallGuard {
        StallGuard::new(folder, given, JobPurpose::RealWork)
    }

    /// Returns a stall guard for the job whose ranks write their journal files in `folder`. The guard ends a job that
    /// has stalled for `end_after`. If that is `None` or zero, it reports a stall after the default timeout, and leaves
    /// the job running.
    fn new(folder: &Path, end_after: Option<Duration>, purpose: JobPurpose) -> StallGuard {
        let end_after = end_after.filter(|timeout| !timeout.is_zero());
        let ends_the_job = end_after.is_some();
        let timeout = end_after.unwrap_or(DEFAULT_TIMEOUT);
        let now = AwakeInstant::now();
        // This name identifies the stall watchdog in files that it shares with other nodes. Host and pid are not
        // enough, because one process may start the job several times, with a new watchdog each time.
        let name = format!("{}-{}-{}", rundir::host(), std::process::id(), journal::now());
        // Of the stall watchdogs on a job's nodes, only one reads the ranks' progress: the one that holds a lease file.
        // It can act for the others only if they have the same timeout and settings, so those are in the file's name.
        let is_profiling = purpose == JobPurpose::Profiling;
        let settings = format!("{}ms-{}{}", timeout.as_millis(), u8::from(ends_the_job), u8::from(is_profiling));
        let lease_file = shared_file(folder, &format!("lease-{settings}.json"));
        // For a job that does real work, kernel launches between NCCL calls count as progress. For one that runs only
        // to be profiled they do not, since it is of no use unless it gets on with its NCCL calls.
        let counts_kernels = purpose == JobPurpose::RealWork;
        StallGuard {
            folder: folder.to_owned(),
            lease: Lease::new(lease_file, name.clone(), lease_patience(timeout)),
            name,
            timeout,
            ends_the_job,
            purpose,
            progress: Progress::new(folder, counts_kernels),
            worlds: WorldWatch::new(timeout),
            bytes_written: HashMap::new(),
            checkpoint_stamp: None,
            last_look: now,
            last_lease_renewal: None,
            last_full_read: now,
            last_progress: now,
            reported: None,
            last_diagnosis: None,
            // A node that ends a stalled job tells the other nodes through an alarm file. An alarm that exists already
            // is left from an earlier start of the job, so we remember its writer in order to ignore it.
            earlier_alarm: read_alarm(folder).map(|alarm| alarm.raised_by),
            end_at: None,
        }
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// How often this process checks for a stall, and for another node's decision to end the job.
    fn time_between_looks(&self) -> Duration {
        let usual = time_between_renewals(self.timeout);
        if self.ends_the_job { usual.min(LONGEST_BETWEEN_LOOKS) } else { usual }
    }

    /// Checks the job for a stall if enough time has passed since the last check. Returns whether the job must be ended
    /// now.
    fn must_end(&mut self, tree: &ProcessTree) -> bool {
        // Check for a stall at intervals, until we have decided to end the job, which sets `end_at`. That time can be
        // some seconds ahead, so that other nodes can first read their ranks' call stacks.
        if self.end_at.is_none() && self.last_look.elapsed() >= self.time_between_looks() {
            self.look_for_stall(tree);
            self.last_look = AwakeInstant::now();
        }
        self.end_at.is_some_and(|when| AwakeInstant::now() >= when)
    }

    /// Checks once for a stall. If this guard may end the job and another node has decided to, this node does the same.
    /// Otherwise one `rangeshim` process, the holder of the lease, checks the progress of all ranks, and diagnoses a
    /// stall if there has been none for too long. Saving a checkpoint counts as progress, so the other processes tell
    /// the holder when their ranks are saving one.
    fn look_for_stall(&mut self, tree: &ProcessTree) {
        // If another node has written an alarm file, to say that it is ending the stalled job, we end our ranks too. A
        // file that is left from an earlier start of the job (`earlier_alarm`) is ignored.
        if self.ends_the_job
            && let Some(alarm) = read_alarm(&self.folder)
            && self.earlier_alarm.as_ref() != Some(&alarm.raised_by)
        {
            return self.follow_alarm(alarm);
        }
        let now = AwakeInstant::now();
        let is_saving_checkpoint = self.is_saving_checkpoint(tree);
        if self.last_lease_renewal.is_none_or(|when| now - when >= time_between_renewals(self.timeout)) {
            self.last_lease_renewal = Some(now);
            // Only one of the job's `rangeshim` processes watches all ranks for a stall: the holder of a lease file.
            // Renew that lease if we hold it, or take it if it is free or its holder has stopped renewing it.
            self.lease.renew(now);
        }
        if !self.lease.is_held() {
            // Another `rangeshim` process is watching the ranks for a stall, so we do not see their progress. Keep
            // resetting our stall timer, so that it starts from zero if we take over the watching.
            self.last_progress = now;
            if is_saving_checkpoint {
                // Our ranks are saving a checkpoint, which the `rangeshim` process that watches the job for a stall may
                // not be able to see. Tell it by writing a new time stamp in a shared file, which it treats as
                // progress.
                _ = rundir::write_json(&shared_file(&self.folder, CHECKPOINT_FILE), &journal::now());
            }
            return;
        }
        let is_diagnosis_due = self.is_diagnosis_due(now);
        if is_saving_checkpoint || self.has_job_progressed(now, is_diagnosis_due) {
            self.last_progress = AwakeInstant::now();
            // Forget the last diagnosis, so that a later stall is reported even if it looks the same.
            self.reported = None;
            self.worlds.look_if_due(&self.folder, &self.progress.lives);
        } else if is_diagnosis_due {
            self.diagnose_stall();
        }
    }

    /// Whether the job has shown no progress for the stall timeout, and the last diagnosis, if any, is at least half a
    /// timeout old.
    fn is_diagnosis_due(&self, now: AwakeInstant) -> bool {
        let has_timed_out = now - self.last_progress >= self.timeout.saturating_add(self.progress.longest_lag);
        let was_diagnosed_lately = self.last_diagnosis.is_some_and(|when| now - when < self.timeout / 2);
        has_timed_out && !was_diagnosed_lately
    }

    /// Whether any rank has made progress, or another node is saving a checkpoint, as far as this check looks. Usually
    /// it reads only one rank's journal file, and returns `false` if that is unchanged. It makes a full read, of all
    /// ranks' files, if `is_diagnosis_due` (the stall timeout has run out), or if neither progress nor a full read has
    /// happened for a tenth of that timeout.
    fn has_job_progressed(&mut self, now: AwakeInstant, is_diagnosis_due: bool) -> bool {
        // One advancing rank proves that the job has not stalled. So first check just the witness, a rank that made
        // progress lately, which saves reading the journal files of all ranks.
        if self.progress.has_witness_moved() {
            return true;
        }
        let time_without_news = now - self.last_progress.max(self.last_full_read);
        // Reading all ranks' journal files is costly. So until the stall timeout has run out, we do that only after a
        // tenth of the timeout (a minute at most) has passed with neither progress nor such a read.
        if !is_diagnosis_due && time_without_news < time_between_renewals(self.timeout) {
            return false;
        }
        // A node whose ranks are saving a checkpoint keeps writing the time in `CHECKPOINT_FILE`. So a changed time
        // stamp means that the job has not stalled, even if it makes no NCCL calls.
        let stamp = rundir::read_json_afresh(&shared_file(&self.folder, CHECKPOINT_FILE)).ok().flatten();
        let is_another_node_saving = stamp != self.checkpoint_stamp;
        self.checkpoint_stamp = stamp;
        let has_any_rank_moved = self.progress.has_any_moved();
        self.last_full_read = AwakeInstant::now();
        has_any_rank_moved || is_another_node_saving
    }

    /// Whether a process of the job on this node has written faster than [`CHECKPOINT_RATE`] since the last check.
    fn is_saving_checkpoint(&mut self, tree: &ProcessTree) -> bool {
        let checkpoint_bytes = (CHECKPOINT_RATE * self.last_look.elapsed().as_secs_f64()) as u64;
        let totals = tree.members().iter().filter_map(|it| Some((it.pid(), it.bytes_written()?))).collect();
        let earlier_totals = std::mem::replace(&mut self.bytes_written, totals);
        self.bytes_written.iter().any(|(pid, total)| {
            let earlier_total = earlier_totals.get(pid).copied().unwrap_or(0);
            total.saturating_sub(earlier_total) > checkpoint_bytes
        })
    }

    /// Works out from the ranks' journal files why the job makes no progress. If that counts as a stall and has not
    /// been reported, prints the diagnosis. If a stall is to end the job, this also tells the other nodes, and
    /// schedules the end.
    fn diagnose_stall(&mut self) {
        self.last_diagnosis = Some(AwakeInstant::now());
        // Diagnose the job from its ranks' journal files. Our pid lets the diagnosis list the job's processes on this
        // node, which are our descendants. `lives` tells it which ranks' heartbeats we have seen advance.
        let Ok(inspection) =
            Inspection::of(&self.folder, &[std::process::id()], &self.progress.lives, ReadStacks::AtAHang)
        else {
            return;
        };
        let Inspection { status, findings, shows_a_hang, suspects, silent } = inspection;
        // A job that does real work may go long without NCCL calls, as while it loads data, so it has stalled only if
        // the diagnosis shows a hang. For a job that runs only to be profiled, the lack of progress is enough.
        let is_stall = shows_a_hang || self.purpose == JobPurpose::Profiling;
        if !is_stall || self.reported.as_ref() == Some(&findings) {
            return;
        }
        self.reported = Some(findings);
        self.print_diagnosis(self.timeout, &status);
        if !self.ends_the_job {
            return;
        }
        // Tell the other nodes, through an alarm file, that we are ending the stalled job. They get our diagnosis, the
        // processes that may have caused the stall (`suspects`), and those that show no sign of life (`silent`).
        let alarm = Alarm {
            raised_by: self.name.clone(),
            machine: Machine::this().id,
            timeout: self.timeout,
            status,
            suspects,
            silent,
        };
        // We end the stalled job even if the alarm file for the other nodes cannot be written. Once this process has
        // exited, they detect the stall by themselves.
        _ = rundir::write_json(&shared_file(&self.folder, ALARM_FILE), &alarm);
        self.schedule_end(&alarm.suspects, Some(alarm.status));
    }

    /// Acts on `alarm`, another node's decision to end a stalled job: prints a diagnosis, and schedules the end of this
    /// node's ranks. The alarm has that node's diagnosis (`status`), and the ranks that may have caused the stall
    /// (`suspects`). Whether a suspect is running, frozen or killed can be told only on its own node. So if one is
    /// here, we make the diagnosis again, and prefer ours (`first_hand`) if it too shows a hang.
    ///
    /// A diagnosis reads all ranks' journal files, so ours is skipped if there are many suspects: too many nodes would
    /// read at once. We have not followed the heartbeats of other nodes' ranks, so we trust the alarm's list of
    /// `silent` ones, and assume that the rest are alive.
    fn follow_alarm(&mut self, alarm: Alarm) {
        let Alarm { machine, timeout, mut status, suspects, silent, .. } = alarm;
        let has_suspect_here = Suspect::count_here(&suspects) != 0;
        // Only a rank's own node can tell whether its process is running, frozen or killed. So if a rank that may have
        // caused the stall is on this node, we redo the diagnosis that another node has sent us. A guard on this node
        // has seen as much as we can, and may already have ended its ranks.
        if has_suspect_here
            && machine != Machine::this().id
            && suspects.len() <= MOST_SUSPECTS_TO_JUDGE_AGAIN
            && let Ok(first_hand) =
                Inspection::of(&self.folder, &[std::process::id()], &Lives::as_told(silent), ReadStacks::AtAHang)
            && first_hand.shows_a_hang
        {
            status = first_hand.status;
        } else {
            // We keep the diagnosis from the node that detected the stall, and add what only we can read: the Python
            // stacks of this node's ranks that may have caused it.
            status::add_view_from_here(&mut status, &suspects);
        }
        self.print_diagnosis(timeout, &status);
        // The node that detected the stall has saved its diagnosis to a file. We save ours too if a rank that may have
        // caused the stall is on this node, because only our diagnosis has that rank's call stacks.
        self.schedule_end(&suspects, has_suspect_here.then_some(status));
    }

    /// Tells the user that no rank has made progress for `timeout`, whether the job will be ended, and the diagnosis
    /// `status`.
    fn print_diagnosis(&self, timeout: Duration, status: &StatusJson) {
        let outcome = if self.ends_the_job { "ending the job" } else { "the job is left running" };
        output::say(format_args!("no rank has progressed for {timeout:?}; {outcome}\n{}", text::status(status)));
    }

    /// Sets the time at which the stalled job is ended. First saves the diagnosis `to_save` beside the ranks' journal
    /// files, unless no rank has used NCCL yet. `suspects` are the processes that may have caused the stall.
    fn schedule_end(&mut self, suspects: &[Suspect], to_save: Option<StatusJson>) {
        if let Some(status) = to_save
            && !status.ranks.is_empty()
            && let Err(error) = status::save(status, suspects, &self.folder)
        {
            output::warn(format_args!("{error:#}"));
        }
        // Ranks on other nodes fail once this node's ranks have ended. So if a rank there may have caused the stall,
        // its node first gets time to read its call stacks.
        let grace = if Suspect::count_here(suspects) == suspects.len() { Duration::ZERO } else { TIME_FOR_STACKS };
        self.end_at = Some(AwakeInstant::now() + grace);
    }
}

impl Watcher for StallGuard {
    fn check(&mut self, processes: &ProcessTree) -> Result<Option<StopReason>> {
        Ok(self.must_end(processes).then_some(StopReason::Stalled))
    }
}

/// How often a process renews, or tries to take, the lease that makes it the one to watch all ranks for a stall. That
/// is ten times in one stall `timeout`, within bounds.
fn time_between_renewals(timeout: Duration) -> Duration {
    const SHORTEST: Duration = Duration::from_millis(50);
    const LONGEST: Duration = Duration::from_secs(60);
    (timeout / 10).clamp(SHORTEST, LONGEST)
}

/// How long the process that watches all ranks for a stall may fail to renew its lease before another takes over: three
/// missed renewals, and a second to spare.
fn lease_patience(timeout: Duration) -> Duration {
    3 * time_between_renewals(timeout) + Duration::from_secs(1)
}

/// The path of one of the files through which a job's nodes tell each other of stalls. `folder` holds the ranks'
/// journals.
fn shared_file(folder: &Path, name: &str) -> PathBuf {
    folder.join(GUARDS_FOLDER).join(name)
}

/// Reads the file in which a node has announced that it is ending the stalled job, if there is such a file.
fn read_alarm(folder: &Path) -> Option<Alarm> {
    rundir::read_json_afresh(&shared_file(folder, ALARM_FILE)).ok().flatten()
}
