//! Keeps the nodes of a job in step: they launch together, end together, and notice when one is lost.
//!
//! A *task* is one `rangeshim` process, and the other tasks of its job are its *peers*. A *launch* is one start of the job
//! on all nodes. Tasks talk only through the run directory, where each rewrites its own [`Task`] file and polls the others'.
//!
//! A task comes to a barrier by appending a value to its file. While it waits there, it still runs its ranks for a peer
//! that needs more launches, as ncu does for each pass:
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

/// How long a task's heartbeat may stand still before the task counts as lost. NFS can hide a change for some seconds.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
/// How long a failure of the job on another node is tolerated. When ncu kills its ranks at the end of a pass, the job
/// fails on the other nodes, and that failure can show before the news that a range was profiled.
const FAILURE_GRACE: Duration = Duration::from_secs(10);
/// How long a task that waits for its peers sleeps between two checks for signals.
const TICK: Duration = Duration::from_millis(25);
/// The least time between two readings of the peers' files.
const SHORTEST_BETWEEN_READS: Duration = Duration::from_millis(100);
/// Reading the peers' files takes at most one part in this many of a task's time.
const READING_TIME_PARTS: u32 = 10;

/// This task's link to the other `rangeshim` processes of its job.
pub struct Peers<'a> {
    pub supervisor: &'a Supervisor,
    pub role: Role,
    run_dir: PathBuf,
    own: OwnTask,
    /// The number of the leading task, if each task is one rank of `srun` or `mpirun`. The leader reads every task's
    /// file, and the other tasks read only the leader's.
    leader: u32,
    /// How long the other tasks may take to join the run. Zero means no limit.
    join_timeout: Duration,
    view: RefCell<PeerView>,
}

/// What this task last read in the other tasks' files.
struct PeerView {
    tasks: Vec<Task>,
    /// When this task began to wait for the others to join.
    began: AwakeInstant,
    next_read: AwakeInstant,
    heartbeats: HashMap<TaskId, Heartbeat>,
    failure: Option<RemoteFailure>,
}

/// Identifies a task among all nodes.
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

/// The latest value of a peer's heartbeat counter, and when this task first saw that value.
struct Heartbeat {
    count: u64,
    first_seen: AwakeInstant,
}

/// A launch of the job that has failed on another node, and when this task first saw the failure.
struct RemoteFailure {
    launch: u32,
    first_seen: AwakeInstant,
}

/// Why a task that waits at a barrier stops waiting.
enum BarrierEvent {
    AllArrived,
    /// A peer that has not come to the barrier is starting the job again, and needs this node's ranks for that.
    PeerRelaunches,
}

/// A sort key that puts a job's tasks in the same order on every node.
fn task_order(task: &Task) -> impl Ord + use<> {
    (task.number, task.host.clone(), task.pid)
}

impl PeerView {
    /// Fails if a peer has reported an error, has finished, is among the `dead`, or has a heartbeat that stands still.
    fn check_all_alive(&mut self, dead: &[TaskId], now: AwakeInstant) -> Result<()> {
        for task in &self.tasks {
            let just_seen = || Heartbeat { count: task.beat, first_seen: now };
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
    /// Runs `work` once all of the job's tasks have joined the run. If `work` fails, the other tasks are told why. Where
    /// each task is one rank of `srun` or `mpirun`, the task numbered `leader` acts for all.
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
            peers.own.start_heartbeat();
        }
        let outcome = peers.await_all_joined().and_then(|()| work(&peers));
        if let Err(error) = &outcome {
            _ = peers.own.update(|task| task.error = Some(secrets::mask_own_in(&format!("{error:#}"))));
        }
        outcome
    }

    /// Waits until all of the job's tasks have joined the run. Among ranks of `srun` or `mpirun`, only the leader waits.
    fn await_all_joined(&self) -> Result<()> {
        let run = self.run_dir.display();
        match self.role {
            Role::Node { of } => output::say(format_args!("waiting until all {of} nodes have joined {run}")),
            Role::Rank { of, .. } if self.leads() => output::say(format_args!(
                "waiting until all {of} tasks have joined {run}. If this is the only rangeshim, give it --nodes 1"
            )),
            _ => return Ok(()),
        }
        // No condition is tested until every peer has joined, so one that always holds waits for just that.
        self.wait_until(|_| true)
    }

    /// Whether this task is the leader, which does the work that is needed only once for the whole job.
    pub fn leads(&self) -> bool {
        match self.role {
            Role::Rank { number, .. } => number == self.leader,
            _ => self.view.borrow().tasks.iter().all(|other| task_order(&self.own.get()) < task_order(other)),
        }
    }

    /// This task's host and pid, for file names that must differ between nodes.
    pub fn name(&self) -> String {
        let own = self.own.get();
        format!("{}-{}", own.host, own.pid)
    }

    /// How many other tasks' files this task reads, once all have joined.
    fn expected_peers(&self) -> usize {
        match self.role {
            Role::Rank { .. } if !self.leads() => 1,
            role => role.task_count() as usize - 1,
        }
    }

    /// Puts the question `ask` to the latest state of the other tasks, without waiting. Returns `None` if there is no
    /// answer yet, or not all tasks have joined. Fails if there is no answer and a task is lost, since none may ever come.
    fn poll_peers<T>(&self, ask: impl FnOnce(&[Task]) -> Option<T>) -> Result<Option<T>> {
        if self.role == Role::Alone {
            return Ok(ask(&[]));
        }
        let view = &mut *self.view.borrow_mut();
        let expected = self.expected_peers();
        let ask_if_all_joined = |others: &[Task]| if others.len() >= expected { ask(others) } else { None };
        let now = AwakeInstant::now();
        if now < view.next_read {
            return Ok(ask_if_all_joined(&view.tasks));
        }
        // Deaths are noted before the files are read, so that a task which wrote its answer and then exited is not
        // taken for one that died without answering.
        let here = Machine::this();
        let dead = Vec::from_iter(view.tasks.iter().filter(|task| task.is_known_dead(&here)).map(TaskId::of));
        self.refresh_view(view, now);
        if let Some(answer) = ask_if_all_joined(&view.tasks) {
            return Ok(Some(answer));
        }
        view.check_all_alive(&dead, now)?;
        if view.tasks.len() < expected {
            self.check_others_may_still_join(view, expected)?;
        }
        Ok(None)
    }

    /// Reads the other tasks' files into `view`, and sets the time of the next reading.
    fn refresh_view(&self, view: &mut PeerView, started: AwakeInstant) {
        let tasks = self.read_task_files();
        let own_id = TaskId::of(&self.own.get());
        // A file that is being replaced on another node can fail to open, so a reading that lacks a task is dropped.
        // `tasks` includes this task, and `view.tasks` does not.
        if tasks.len() > view.tasks.len() {
            view.tasks = tasks.into_iter().filter(|task| TaskId::of(task) != own_id).collect();
        }
        let shortest_interval = SHORTEST_BETWEEN_READS.max(pace::poll_interval(self.role.task_count()));
        view.next_read = started + (started.elapsed() * READING_TIME_PARTS).max(shortest_interval);
    }

    /// Fails if a task that has not joined the run has refused to, or if the time for joining has passed.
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

    /// Returns the state of this task and of the peers that it follows. A rank of `srun` or `mpirun` follows only the
    /// leader, unless it is the leader. Any other task follows all.
    fn read_task_files(&self) -> Vec<Task> {
        match self.role {
            Role::Rank { number, .. } if number != self.leader => {
                Task::numbered(&self.run_dir, self.leader).into_iter().chain([self.own.get().clone()]).collect()
            }
            _ => Task::all_in(&self.run_dir),
        }
    }

    /// Polls the other tasks until `ask` finds an answer in their state. Fails if we are interrupted, or a task is lost.
    fn wait_for<T>(&self, ask: impl Fn(&[Task]) -> Option<T>) -> Result<T> {
        loop {
            self.supervisor.check()?;
            if let Some(answer) = self.poll_peers(&ask)? {
                return Ok(answer);
            }
            std::thread::sleep(TICK);
        }
    }

    fn wait_until(&self, holds: impl Fn(&[Task]) -> bool) -> Result<()> {
        self.wait_for(|others| holds(others).then_some(()))
    }

    /// Whether the other tasks' state meets the condition `holds` now. Fails if it does not and a task is lost.
    fn holds_now(&self, holds: impl FnOnce(&[Task]) -> bool) -> Result<bool> {
        Ok(self.poll_peers(|others| holds(others).then_some(()))?.is_some())
    }

    /// The number of the launch of the job that this task is in, or is ready for.
    fn current_launch(&self) -> u32 {
        self.own.get().launch
    }

    /// Tells the other tasks that no process of the job is left on this node, so the job's next launch may begin.
    pub fn next_launch(&self) -> Result<()> {
        self.own.update(|task| task.launch += 1)
    }

    /// Whether every node is ready for this launch of the job. Until then, a new rank could connect to a rank that is
    /// left from the previous launch.
    pub fn all_are_ready(&self) -> Result<bool> {
        let launch = self.current_launch();
        self.holds_now(|others| others.iter().all(|other| other.launch >= launch))
    }

    /// Tells the other tasks that this node's ncu has reached a profiler range in this launch of the job.
    pub fn note_range(&self) {
        _ = self.own.update(|task| task.ranged = task.launch);
    }

    /// Whether another node's ncu has reached a profiler range in this launch of the job.
    pub fn ranged_elsewhere(&self) -> bool {
        self.view.borrow().tasks.iter().any(|other| other.ranged == self.current_launch())
    }

    /// Tells the other tasks how this launch of the job has ended on this node. The journals of this node's killed ranks
    /// are first moved to the run directory, where the other tasks may then read them.
    pub fn end_launch(&self, ending: LaunchEnd) -> Result<()> {
        rundir::collect_journals(&self.run_dir);
        self.own.update(|task| task.ended = Some((task.launch, ending)))
    }

    /// Whether this node should end its part of the running job, because another node has ended the launch for all, has
    /// moved on to the next launch, or has failed. With `runs_to_its_end`, a node that has moved on is no reason.
    pub fn is_over(&self, runs_to_its_end: bool) -> Result<bool> {
        let me = self.own.get().clone();
        let has_left_the_launch = |other: &Task| {
            let has_moved_on = other.launch > me.launch;
            (has_moved_on && !runs_to_its_end) || other.ended == Some((me.launch, LaunchEnd::ForAll))
        };
        if self.holds_now(|others| others.iter().any(has_left_the_launch))? {
            return Ok(true);
        }
        // ncu kills its ranks after the range, so a failure on the other nodes is then normal.
        let is_failure_expected = me.ranged == me.launch || self.ranged_elsewhere();
        Ok(!is_failure_expected && self.has_failed_elsewhere(me.launch))
    }

    /// Whether `launch` of the job has been known to have failed on another node for longer than [`FAILURE_GRACE`]. If so,
    /// the user is told.
    fn has_failed_elsewhere(&self, launch: u32) -> bool {
        let view = &mut *self.view.borrow_mut();
        let Some(failed) = view.tasks.iter().find(|other| other.ended == Some((launch, LaunchEnd::Failed))) else {
            return false;
        };
        // Forget the failure of an earlier launch.
        view.failure.take_if(|failure| failure.launch != launch);
        let failure = view.failure.get_or_insert(RemoteFailure { launch, first_seen: AwakeInstant::now() });
        let is_confirmed = failure.first_seen.elapsed() > FAILURE_GRACE;
        if is_confirmed {
            output::say(format_args!("the job has failed under {failed}; ending it here too"));
        }
        is_confirmed
    }

    /// Waits at the next barrier, and returns the `value` that each task has brought, in the same order on every node.
    /// Whenever a node that has not yet arrived starts the job again, `relaunch` is called to run this node's part of it.
    pub fn barrier_while<T: Serialize + DeserializeOwned>(
        &self,
        value: T,
        mut relaunch: impl FnMut() -> Result<()>,
    ) -> Result<Vec<T>> {
        let value = serde_json::to_value(value)?;
        let barrier = self.own.get().barrier_values.len();
        self.own.update(|task| task.barrier_values.push(value))?;
        loop {
            let launch = self.current_launch();
            match self.wait_for(|others| barrier_event(others, barrier, launch))? {
                BarrierEvent::AllArrived => return self.values_at_barrier(barrier),
                BarrierEvent::PeerRelaunches => {
                    self.next_launch()?;
                    self.wait_until(|others| others.iter().all(|other| other.launch > launch))?;
                    relaunch()?;
                }
            }
        }
    }

    /// The values that this task and its peers have brought to the barrier with this number, in the same order on every
    /// node. All must have arrived there.
    fn values_at_barrier<T: DeserializeOwned>(&self, barrier: usize) -> Result<Vec<T>> {
        let mut tasks = self.view.borrow().tasks.clone();
        tasks.push(self.own.get().clone());
        tasks.sort_by_key(task_order);
        let values = tasks.into_iter().map(|mut task| task.barrier_values.swap_remove(barrier));
        values.map(|value| Ok(serde_json::from_value(value)?)).collect()
    }

    /// Waits at a barrier, and returns the same value on every node: that of the first task whose `value` is not `None`.
    pub fn agree<T: Serialize + DeserializeOwned>(&self, value: Option<T>) -> Result<Option<T>> {
        Ok(self.barrier_while(value, || Ok(()))?.into_iter().flatten().next())
    }

    /// Waits until the other tasks have come to the same barrier.
    pub fn barrier(&self) -> Result<()> {
        self.agree(None::<()>).map(drop)
    }
}

/// Decides from the `others`' state what a task that waits at `barrier`, after the job's launch `own_launch`, does next.
/// `None` means that it goes on waiting.
fn barrier_event(others: &[Task], barrier: usize, own_launch: u32) -> Option<BarrierEvent> {
    let has_arrived = |task: &Task| task.barrier_values.len() > barrier;
    if others.iter().all(has_arrived) {
        Some(BarrierEvent::AllArrived)
    } else if others.iter().any(|other| !has_arrived(other) && other.launch > own_launch) {
        Some(BarrierEvent::PeerRelaunches)
    } else {
        None
    }
}
