//! Synchronises the nodes of a job: they start the job together, end it together, and notice when a node is lost.
//!
//! A *task* is one `rangeshim` process, and the other tasks of its job are its *peers*. A *launch* is one start of the
//! job on all nodes. Tasks talk only through the run directory, where each rewrites its own [`Task`] file and polls the
//! others'.
//!
//! A task arrives at a barrier by appending a value to its file. While it waits there, it still starts its ranks again
//! for a peer that needs another launch, as ncu does for each pass of counter collection:
//!
//! ```text
//! node A, under ncu                      node B
//! launch = 1, runs the job               launch = 1, runs the job
//!                                        values = [b], waits at barrier 0
//! launch = 2, for a second pass          sees A's launch 2: launch = 2, runs the job again
//! values = [a]                           waits at barrier 0
//! both have a value: returns [a, b]      returns [a, b]
//! ```

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rangeshim_protocol::pace;
use rangeshim_protocol::process::Machine;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::role::Role;
use super::supervise::Supervisor;
use super::{Run, stall};
use crate::base::awake::AwakeInstant;
use crate::base::{output, secrets};
use crate::rundir::task::{LaunchEnd, OwnTask, Task};
use crate::rundir::{self, refusals};

/// How long the heartbeat counter in another `rangeshim` process's file may stay unchanged before that process counts
/// as lost. NFS can hide a change for some seconds.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
/// How long we wait, after the job has failed on another node, before we end it here. When ncu has profiled its range
/// it kills its own ranks, and so the job fails on the other nodes. That harmless failure can be seen before ncu's node
/// is seen to have reached the range.
const FAILURE_GRACE: Duration = Duration::from_secs(10);
/// While this process waits for the job's other `rangeshim` processes, it checks this often for a signal such as
/// Ctrl-C.
const TICK: Duration = Duration::from_millis(25);
/// The least time between two polls of the state files of the job's other `rangeshim` processes.
const SHORTEST_BETWEEN_READS: Duration = Duration::from_millis(100);
/// Polling the state files of the job's other `rangeshim` processes takes at most 1/N of the time, where N is this
/// number.
const READING_TIME_PARTS: u32 = 10;

/// This process's link to the other `rangeshim` processes of its job, through their state files in the run directory.
pub struct Peers<'a> {
    pub supervisor: &'a Supervisor,
    pub role: Role,
    run_dir: PathBuf,
    own: OwnTask,
    /// Where `srun` or `mpirun` starts a `rangeshim` process for each rank, the number of the one that coordinates
    /// them. That leader reads the state files of all the others, which read only the leader's.
    leader: u32,
    /// How long the job's other `rangeshim` processes may take to appear in the run directory. Zero means no limit.
    join_timeout: Duration,
    view: RefCell<PeerView>,
}

/// What this process last read in the state files of the job's other `rangeshim` processes.
struct PeerView {
    tasks: Vec<Task>,
    /// When this process began to wait for the job's other `rangeshim` processes to appear in the run directory.
    began: AwakeInstant,
    next_read: AwakeInstant,
    heartbeats: HashMap<TaskId, Heartbeat>,
    failure: Option<RemoteFailure>,
}

/// Identifies one `rangeshim` process among those on all nodes of a job.
#[derive(PartialEq, Eq, Hash)]
struct TaskId {
    host: String,
    pid: u32,
}

impl TaskId {
    fn of(task: &Task) -> TaskId {
        TaskId { host: task.host.clone(), pid: task.pid }
    }
}

/// The latest value of another `rangeshim` process's heartbeat counter, and when this process first saw that value.
struct Heartbeat {
    count: u64,
    first_seen: AwakeInstant,
}

/// Which of the job's successive starts has failed on another node, and when this process first saw the failure.
struct RemoteFailure {
    launch: u32,
    first_seen: AwakeInstant,
}

/// Why a `rangeshim` process that waits at a barrier for the job's other nodes stops waiting.
enum BarrierEvent {
    AllArrived,
    /// A node that has not come to the barrier is starting the job again, and needs this node to start its ranks again
    /// too.
    PeerRelaunches,
}

impl PeerView {
    /// Fails if another `rangeshim` process of the job has reported an error, has finished, is among the `dead`, or has
    /// not changed its heartbeat counter for [`LONGEST_SILENCE`]. If we wait at a `barrier`, a process that has left
    /// after it is no failure.
    fn check_all_alive(&mut self, dead: &[TaskId], barrier: Option<usize>, now: AwakeInstant) -> Result<()> {
        for task in self.tasks.iter().filter(|task| !barrier.is_some_and(|barrier| has_left_after(task, barrier))) {
            let just_seen = || Heartbeat { count: task.beat, first_seen: now };
            // Each process keeps raising the counter `beat` in its state file. Its silence is timed on our own clock,
            // from when we first saw the present count, so that the nodes' clocks need not agree.
            let heartbeat = self.heartbeats.entry(TaskId::of(task)).or_insert_with(just_seen);
            if heartbeat.count != task.beat {
                *heartbeat = just_seen();
            }
            if let Some(error) = &task.error {
                bail!("{task} has stopped: {error}");
            }
            ensure!(!task.finished, "{task} has stopped");
            ensure!(!dead.contains(&TaskId::of(task)), "{task} has died");
            let silence = now - heartbeat.first_seen;
            ensure!(silence < LONGEST_SILENCE, "{task} has shown no sign of life for {LONGEST_SILENCE:?}");
        }
        Ok(())
    }
}

impl<'a> Peers<'a> {
    /// Runs `work` once all of the job's `rangeshim` processes have appeared in the run directory. If `work` fails, the
    /// other processes are told why. Where `srun` or `mpirun` has started one process for each rank, the one numbered
    /// `leader` coordinates them, and only it waits for the others to appear.
    pub fn with<T>(run: &Run<'a>, leader: u32, work: impl FnOnce(&Peers) -> Result<T>) -> Result<T> {
        let now = AwakeInstant::now();
        let view =
            PeerView { tasks: Vec::new(), began: now, next_read: now, heartbeats: HashMap::new(), failure: None };
        let peers = Peers {
            supervisor: run.supervisor,
            role: run.role,
            run_dir: run.dir.path.clone(),
            own: run.dir.task.clone(),
            leader,
            join_timeout: stall::timeout(run.stall_timeout),
            view: RefCell::new(view),
        };
        if peers.role != Role::Alone {
            // A thread keeps raising a counter in our own state file, by which the other processes tell that we are
            // alive.
            peers.own.start_heartbeat();
        }
        let outcome = peers.await_all_joined().and_then(|()| work(&peers));
        if let Err(error) = &outcome {
            // The other processes poll our state file, and fail with this message when they find it there.
            _ = peers.own.update(|task| task.error = Some(secrets::mask_own_in(&format!("{error:#}"))));
        }
        outcome
    }

    /// Waits until all of the job's `rangeshim` processes have appeared in the run directory. Returns at once if this
    /// is the only one. Where `srun` or `mpirun` has started one for each rank, only the one that `leads` waits.
    fn await_all_joined(&self) -> Result<()> {
        let run = self.run_dir.display();
        match self.role {
            Role::Node { of } => output::say(format_args!("waiting until all {of} nodes have joined {run}")),
            Role::Rank { of, .. } if self.leads() => output::say(format_args!(
                "waiting until all {of} tasks have joined {run}. If this is the only rangeshim, give it --nodes 1"
            )),
            _ => return Ok(()),
        }
        // `wait_until` tests its condition only once all the job's `rangeshim` processes have appeared. So with a
        // condition that is always true, it waits for just that.
        self.wait_until(|_| true)
    }

    /// Whether this is the job's leading `rangeshim` process, which does the work that is needed only once for all
    /// nodes.
    pub fn leads(&self) -> bool {
        match self.role {
            Role::Rank { number, .. } => number == self.leader,
            // Where each node has one `rangeshim` process, the one that sorts first by task number, host and pid
            // coordinates the others. Every node compares the same processes, so all choose the same leader.
            _ => self.view.borrow().tasks.iter().all(|other| self.own.get().order() < other.order()),
        }
    }

    /// This process's host and pid, for file names that must differ between nodes.
    pub fn name(&self) -> String {
        let own = self.own.get();
        format!("{}-{}", own.host, own.pid)
    }

    /// How many other `rangeshim` processes' state files this process reads, once all of them have started.
    fn expected_peers(&self) -> usize {
        match self.role {
            // If `srun` or `mpirun` has started a `rangeshim` process for each rank, one of them coordinates the rest
            // and reads all their state files. Each of the rest reads only that leader's file.
            Role::Rank { .. } if !self.leads() => 1,
            role => role.task_count() as usize - 1,
        }
    }

    /// Calls `ask` on the latest known state of the job's other `rangeshim` processes, without waiting, and returns its
    /// answer. Returns `None` if `ask` does, or if some of them have not appeared in the run directory yet. If a fresh
    /// read of their state files brings no answer, this also fails if the answer may never come: one of them has died
    /// or given up, or a missing one can no longer be expected to appear. `barrier` is the barrier at which we
    /// wait, if any.
    fn poll_peers<T>(&self, barrier: Option<usize>, ask: impl FnOnce(&[Task]) -> Option<T>) -> Result<Option<T>> {
        if self.role == Role::Alone {
            // The job has no other `rangeshim` processes.
            return Ok(ask(&[]));
        }
        let view = &mut *self.view.borrow_mut();
        let expected = self.expected_peers();
        let ask_if_all_joined = |others: &[Task]| if others.len() >= expected { ask(others) } else { None };
        let now = AwakeInstant::now();
        // To spare the file server, the state files of the job's other `rangeshim` processes are not read on every
        // call. Until the next read is due, the caller's question is answered from our cached copy of them.
        if now < view.next_read {
            return Ok(ask_if_all_joined(&view.tasks));
        }
        // We check which `rangeshim` processes are dead before we read their state files. Otherwise one that wrote what
        // we wait for and then exited could be taken for one that died without writing it.
        let here = Machine::this();
        let dead = Vec::from_iter(view.tasks.iter().filter(|task| task.is_known_dead(&here)).map(TaskId::of));
        self.refresh_view(view, now);
        if let Some(answer) = ask_if_all_joined(&view.tasks) {
            return Ok(Some(answer));
        }
        view.check_all_alive(&dead, barrier, now)?;
        if view.tasks.len() < expected {
            self.check_others_may_still_join(view, expected)?;
        }
        Ok(None)
    }

    /// Reads the state files of the job's other `rangeshim` processes into `view`, and sets when they are next read.
    fn refresh_view(&self, view: &mut PeerView, read_began_at: AwakeInstant) {
        let tasks = self.read_task_files();
        let own_id = TaskId::of(&self.own.get());
        // A `rangeshim` process's state file can fail to open while that process is replacing it. So if we have read
        // fewer files than last time, we keep our cached states (`view.tasks`). The test is `>` because `tasks`
        // includes our own state, and the cache does not.
        if tasks.len() > view.tasks.len() {
            view.tasks = tasks.into_iter().filter(|task| TaskId::of(task) != own_id).collect();
        }
        // To spare the file server, the more `rangeshim` processes the job has, the less often their state files are
        // read. A slow read also delays the next, so that reading takes at most 1/`READING_TIME_PARTS` of the time.
        let shortest_interval = SHORTEST_BETWEEN_READS.max(pace::poll_interval(self.role.task_count()));
        view.next_read = read_began_at + (read_began_at.elapsed() * READING_TIME_PARTS).max(shortest_interval);
    }

    /// Fails if a `rangeshim` process that we still wait for has written that it will not run its part of the job, or
    /// if the time limit for all of them to appear has passed.
    fn check_others_may_still_join(&self, view: &PeerView, expected: usize) -> Result<()> {
        if let Some(refusal) = refusals::find(&self.run_dir) {
            bail!(refusal);
        }
        ensure!(
            self.join_timeout.is_zero() || view.began.elapsed() < self.join_timeout,
            "{} of the {expected} other nodes or tasks had still not joined after {:?}. Each needs the same line, \
             and {} on a file system that they all see",
            expected - view.tasks.len(),
            self.join_timeout,
            self.run_dir.display()
        );
        Ok(())
    }

    /// Reads the state of the job's `rangeshim` processes, this one included. Where `srun` or `mpirun` has started one
    /// for each rank, only the leading process reads them all. Each of the others gets just the leader's state and its
    /// own.
    fn read_task_files(&self) -> Vec<Task> {
        match self.role {
            Role::Rank { number, .. } if number != self.leader => {
                Task::numbered(&self.run_dir, self.leader).into_iter().chain([self.own.get().clone()]).collect()
            }
            _ => Task::all_in(&self.run_dir),
        }
    }

    /// Polls the state of the job's other `rangeshim` processes until `ask` returns `Some` for it. Fails if a signal
    /// interrupts us, or if one of those processes has died or given up. `barrier` is the barrier at which we wait, if
    /// any.
    fn wait_for<T>(&self, barrier: Option<usize>, ask: impl Fn(&[Task]) -> Option<T>) -> Result<T> {
        loop {
            self.supervisor.check()?;
            if let Some(answer) = self.poll_peers(barrier, &ask)? {
                return Ok(answer);
            }
            std::thread::sleep(TICK);
        }
    }

    fn wait_until(&self, holds: impl Fn(&[Task]) -> bool) -> Result<()> {
        self.wait_for(None, |others| holds(others).then_some(()))
    }

    /// Whether the state of the job's other `rangeshim` processes meets the condition `holds` now. Fails if it does not
    /// and one of them has died or given up.
    fn holds_now(&self, holds: impl FnOnce(&[Task]) -> bool) -> Result<bool> {
        Ok(self.poll_peers(None, |others| holds(others).then_some(()))?.is_some())
    }

    /// The job may be started several times. This is the number, from 1, of the start that this process is running or
    /// ready for.
    fn current_launch(&self) -> u32 {
        self.own.get().launch
    }

    /// Tells the other nodes that no process of the job is left on this node, so that the job may be started again.
    pub fn next_launch(&self) -> Result<()> {
        self.own.update(|task| task.launch += 1)
    }

    /// Whether every node is ready to start the job again with us. If we started before that, a new rank could connect
    /// to a rank that is left from the job's previous start.
    pub fn all_are_ready(&self) -> Result<bool> {
        let launch = self.current_launch();
        self.holds_now(|others| others.iter().all(|other| other.launch >= launch))
    }

    /// Tells the other nodes that this node's ncu has reached a range to profile since the job was last started.
    pub fn note_range(&self) {
        _ = self.own.update(|task| task.ranged = task.launch);
    }

    /// Whether another node's ncu has reached a range to profile since the job was last started.
    pub fn ranged_elsewhere(&self) -> bool {
        self.view.borrow().tasks.iter().any(|other| other.ranged == self.current_launch())
    }

    /// Tells the other nodes how the job that was last started has ended on this node. First, the journal files that
    /// killed ranks have left on this node are moved to the run directory, so that the other nodes can read them.
    pub fn end_launch(&self, ending: LaunchEnd) -> Result<()> {
        rundir::collect_journals(&self.run_dir);
        self.own.update(|task| task.ended = Some((task.launch, ending)))
    }

    /// Whether this node should end its ranks of the running job. A job can be started several times, and each start is
    /// a numbered launch. The present one is over if another node:
    ///
    /// - has asked all nodes to end it (`LaunchEnd::ForAll`);
    /// - is ready for the next launch, unless the job `runs_to_its_end`; or
    /// - has seen the job fail, and ncu does not explain the failure.
    pub fn is_over(&self, runs_to_its_end: bool) -> Result<bool> {
        let me = self.own.get().clone();
        // The job may be started several times, and the nodes number those starts (launches) alike. Another node has no
        // more use for our running ranks if it has asked all nodes to end this launch, or if it is ready for a later
        // one and we need not let the job finish.
        let has_left_the_launch = |other: &Task| {
            let has_moved_on = other.launch > me.launch;
            (has_moved_on && !runs_to_its_end) || other.ended == Some((me.launch, LaunchEnd::ForAll))
        };
        if self.holds_now(|others| others.iter().any(has_left_the_launch))? {
            return Ok(true);
        }
        // ncu kills its own node's ranks once it has profiled a range, which makes the job fail on the other nodes. So
        // a failure is harmless if any node's ncu has reached a range since the job was last started.
        // `ranged == launch` says that of this node.
        let is_failure_expected = me.ranged == me.launch || self.ranged_elsewhere();
        Ok(!is_failure_expected && self.has_failed_elsewhere(me.launch))
    }

    /// Whether we have known for longer than [`FAILURE_GRACE`] that the job has failed on another node. If so, the user
    /// is told. `launch` says which of the job's successive starts is meant.
    fn has_failed_elsewhere(&self, launch: u32) -> bool {
        let view = &mut *self.view.borrow_mut();
        let Some(failed) = view.tasks.iter().find(|other| other.ended == Some((launch, LaunchEnd::Failed))) else {
            return false;
        };
        // Forget a failure that dates from an earlier start of the job.
        view.failure.take_if(|failure| failure.launch != launch);
        let failure = view.failure.get_or_insert(RemoteFailure { launch, first_seen: AwakeInstant::now() });
        // We do not act at once on the job's failure on another node, since it may only mean that some node's ncu has
        // profiled its range and killed its ranks. The news that ncu reached a range can arrive later than the failure.
        let is_confirmed = failure.first_seen.elapsed() > FAILURE_GRACE;
        if is_confirmed {
            output::say(format_args!("the job has failed under {failed}; ending it here too"));
        }
        is_confirmed
    }

    /// Waits until the job's other `rangeshim` processes reach this barrier, and returns the `value` that each has
    /// passed, ours included, in the same order on every node. Meanwhile, a node that has not yet reached the barrier
    /// may start the job again, as ncu does to collect more counters. Each time, `relaunch` is called to run this
    /// node's ranks.
    ///
    /// With one process for each rank of `srun` or `mpirun`, only the leading one waits for all. Each of the others
    /// waits for the leader alone, and gets just the leader's value and its own.
    pub fn barrier_while<T: Serialize + DeserializeOwned>(
        &self,
        value: T,
        mut relaunch: impl FnMut() -> Result<()>,
    ) -> Result<Vec<T>> {
        let value = serde_json::to_value(value)?;
        // A `rangeshim` process announces its arrival at a barrier by appending a value to `barrier_values` in its
        // state file, which the other nodes poll. So the length of our list is the index of the barrier that we now
        // enter.
        let barrier = self.own.get().barrier_values.len();
        self.own.update(|task| task.barrier_values.push(value))?;
        loop {
            // Each node counts how often the job has been started. A count above ours shows that another node is
            // starting the job again while we wait at this barrier, and needs us to restart our ranks too.
            let launch = self.current_launch();
            match self.wait_for(Some(barrier), |others| barrier_event(others, barrier, launch))? {
                BarrierEvent::AllArrived => return self.values_at_barrier(barrier),
                BarrierEvent::PeerRelaunches => {
                    self.next_launch()?;
                    // Every node must have ended its old ranks before any new rank starts, or the two could connect.
                    self.wait_until(|others| others.iter().all(|other| other.launch > launch))?;
                    relaunch()?;
                }
            }
        }
    }

    /// The values that this and the job's other `rangeshim` processes have passed to the barrier with this number, in
    /// the same order on every node. All of those processes must have reached that barrier.
    fn values_at_barrier<T: DeserializeOwned>(&self, barrier: usize) -> Result<Vec<T>> {
        let mut tasks = self.view.borrow().tasks.clone();
        tasks.push(self.own.get().clone());
        tasks.sort_by_key(Task::order);
        let values = tasks.into_iter().map(|mut task| task.barrier_values.swap_remove(barrier));
        values.map(|value| Ok(serde_json::from_value(value)?)).collect()
    }

    /// Waits at a barrier for the job's other `rangeshim` processes. Returns the same on every node: the first `value`
    /// that is not `None`, with the processes taken in a fixed order.
    pub fn agree<T: Serialize + DeserializeOwned>(&self, value: Option<T>) -> Result<Option<T>> {
        Ok(self.barrier_while(value, || Ok(()))?.into_iter().flatten().next())
    }

    /// Waits until the job's other `rangeshim` processes have come to the same barrier.
    pub fn barrier(&self) -> Result<()> {
        self.agree(None::<()>).map(drop)
    }
}

/// Whether the process `task` has come to barrier number `barrier`. It appends one value to `barrier_values` at each.
fn has_reached(task: &Task, barrier: usize) -> bool {
    task.barrier_values.len() > barrier
}

/// Whether the process `task` has come to barrier number `barrier`, and has then finished with no error. Under `srun`
/// or `mpirun` it waits only for the leading process, so it may leave while the leader still waits for a slower one.
fn has_left_after(task: &Task, barrier: usize) -> bool {
    has_reached(task, barrier) && task.finished && task.error.is_none()
}

/// Decides what a `rangeshim` process that waits at barrier number `barrier` does next, from the state of the job's
/// `others`. `own_launch` counts the starts of the job that the waiting process has taken part in. `None` means that it
/// goes on waiting.
fn barrier_event(others: &[Task], barrier: usize, own_launch: u32) -> Option<BarrierEvent> {
    let has_arrived = |task: &Task| has_reached(task, barrier);
    if others.iter().all(has_arrived) {
        Some(BarrierEvent::AllArrived)
    } else if others.iter().any(|other| !has_arrived(other) && other.launch > own_launch) {
        // A node that has not reached the barrier is starting the job again, as ncu does to collect more counters. Its
        // ranks cannot run without ours, so we must start ours again too.
        Some(BarrierEvent::PeerRelaunches)
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_may_finish_only_after_the_barrier_at_which_we_wait() {
        let is_in_order = |barrier, error: Option<&str>| {
            let barrier_values = vec![serde_json::Value::Null; 2];
            let task = Task { finished: true, barrier_values, error: error.map(Into::into), ..Task::default() };
            let (dead, now) = ([TaskId::of(&task)], AwakeInstant::now());
            let mut view = PeerView {
                tasks: vec![task],
                heartbeats: Default::default(),
                next_read: now,
                began: now,
                failure: None,
            };
            view.check_all_alive(&dead, barrier, now).is_ok()
        };
        assert!(is_in_order(Some(1), None));
        assert!(!is_in_order(Some(1), Some("the disk is full")));
        assert!(!is_in_order(Some(2), None));
        assert!(!is_in_order(None, None));
    }
}
