//! Keeps the nodes of a job in step: they launch together, end together, and notice when one is lost.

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

/// How long a node may show no sign of life. NFS can hide a change for some seconds.
const SILENCE: Duration = Duration::from_secs(30);
/// A profiler that ends a pass makes the job fail on other nodes, maybe before it has told of its range.
const FAILURE_GRACE: Duration = Duration::from_secs(10);
const TICK: Duration = Duration::from_millis(25);

pub struct Peers<'a> {
    pub supervisor: &'a Supervisor,
    pub role: Role,
    run: PathBuf,
    own: OwnTask,
    /// Among ranks of `srun` or `mpirun`, the one that the others look at, and that alone looks at all.
    leader: u32,
    /// How long another may take to join; zero for no limit.
    timeout: Duration,
    view: RefCell<View>,
}

/// The other tasks, as last read.
struct View {
    tasks: Vec<Task>,
    began: AwakeInstant,
    next_look: AwakeInstant,
    /// Each one's latest beat, and when we first saw that.
    beats: HashMap<(String, u32), (u64, AwakeInstant)>,
    /// A launch that has failed elsewhere, and since when we know.
    failure: Option<(u32, AwakeInstant)>,
}

impl<'a> Peers<'a> {
    /// Runs `work` once all peers have joined. If it fails, they are told why. Where the peers are ranks of `srun` or
    /// `mpirun`, the one numbered `leader` acts for all.
    pub fn with<T>(run: &Run<'a>, leader: u32, work: impl FnOnce(&Peers) -> Result<T>) -> Result<T> {
        let (supervisor, role, timeout) = (run.supervisor, run.role, stall::timeout(run.stall_timeout));
        let now = AwakeInstant::now();
        let view = View { tasks: Vec::new(), began: now, next_look: now, beats: HashMap::new(), failure: None };
        let (own, view) = (run.dir.task.clone(), view.into());
        let peers = Peers { supervisor, role, run: run.dir.path.clone(), own, leader, timeout, view };
        if role != Role::Alone {
            peers.own.start_heartbeat();
        }
        let outcome = peers.await_all().and_then(|()| work(&peers));
        if let Err(error) = &outcome {
            _ = peers.own.update(|task| task.error = Some(secrets::mask_own_in(&format!("{error:#}"))));
        }
        outcome
    }

    fn await_all(&self) -> Result<()> {
        let run = self.run.display();
        match self.role {
            Role::Node { of } => output::say(format_args!("waiting until all {of} nodes have joined {run}")),
            Role::Rank { of, .. } if self.leads() => output::say(format_args!(
                "waiting until all {of} tasks have joined {run}. If this is the only rangeshim, give it --nodes 1"
            )),
            _ => return Ok(()),
        }
        self.wait(|_| true)
    }

    /// Whether this is the one that acts for all.
    pub fn leads(&self) -> bool {
        let key = |task: &Task| (task.number, task.host.clone(), task.pid);
        match self.role {
            Role::Rank { number, .. } => number == self.leader,
            _ => self.view.borrow().tasks.iter().all(|other| key(&self.own.get()) < key(other)),
        }
    }

    /// Tells nodes apart in file names.
    pub fn name(&self) -> String {
        let own = self.own.get();
        format!("{}-{}", own.host, own.pid)
    }

    /// Gives `ask` the others once all have joined, and fails if its answer is `None` and one of them is lost.
    fn look<T>(&self, ask: impl FnOnce(&[Task]) -> Option<T>) -> Result<Option<T>> {
        let view = &mut *self.view.borrow_mut();
        let watchers = if let Role::Node { of } | Role::Rank { of, .. } = self.role { of } else { 1 };
        let expected = match self.role {
            Role::Alone => return Ok(ask(&[])),
            Role::Rank { .. } if !self.leads() => 1,
            Role::Node { of } | Role::Rank { of, .. } => of as usize - 1,
        };
        let (now, ask) =
            (AwakeInstant::now(), |others: &[Task]| if others.len() >= expected { ask(others) } else { None });
        if now < view.next_look {
            return Ok(ask(&view.tasks));
        }
        // Deaths are noted before the files are read, so that a task which wrote its answer and then exited is not
        // taken for one that died without answering.
        let here = Machine::this();
        let dead = view.tasks.iter().filter(|task| task.is_known_dead(&here));
        let dead: Vec<_> = dead.map(|task| (task.host.clone(), task.pid)).collect();
        let (tasks, me) = (self.read(), self.own.get().clone());
        // A file that is being replaced on another node can fail to open.
        if tasks.len() > view.tasks.len() {
            view.tasks = tasks.into_iter().filter(|task| (&task.host, task.pid) != (&me.host, me.pid)).collect();
        }
        view.next_look = now + (now.elapsed() * 10).max(4 * TICK).max(pace::poll_interval(watchers));
        if let Some(answer) = ask(&view.tasks) {
            return Ok(Some(answer));
        }
        for task in &view.tasks {
            let seen = view.beats.entry((task.host.clone(), task.pid)).or_insert((task.beat, now));
            *seen = if seen.0 == task.beat { *seen } else { (task.beat, now) };
            if let Some(error) = &task.error {
                bail!("{task} has stopped: {error}");
            }
            ensure!(!task.finished, "{task} has stopped");
            ensure!(!dead.contains(&(task.host.clone(), task.pid)), "{task} has died");
            ensure!(now - seen.1 < SILENCE, "{task} has shown no sign of life for {SILENCE:?}");
        }
        if let Some(refusal) = (view.tasks.len() < expected).then(|| refusals::find(&self.run)).flatten() {
            bail!(refusal);
        }
        ensure!(
            view.tasks.len() >= expected || self.timeout.is_zero() || view.began.elapsed() < self.timeout,
            "{} of the {expected} other nodes or tasks had still not joined after {:?}. Each needs the same line, \
             and {} on a file system that they all see",
            expected - view.tasks.len(),
            self.timeout,
            self.run.display()
        );
        Ok(None)
    }

    /// The tasks that concern this one, and itself.
    fn read(&self) -> Vec<Task> {
        match self.role {
            Role::Rank { number, .. } if number != self.leader => {
                Task::numbered(&self.run, self.leader).into_iter().chain([self.own.get().clone()]).collect()
            }
            _ => Task::all_in(&self.run),
        }
    }

    fn wait_for<T>(&self, ask: impl Fn(&[Task]) -> Option<T>) -> Result<T> {
        loop {
            self.supervisor.check()?;
            if let Some(answer) = self.look(&ask)? {
                return Ok(answer);
            }
            std::thread::sleep(TICK);
        }
    }

    fn wait(&self, holds: impl Fn(&[Task]) -> bool) -> Result<()> {
        self.wait_for(|others| holds(others).then_some(()))
    }

    fn launch(&self) -> u32 {
        self.own.get().launch
    }

    /// Says that no process of the job is left here, and that the next launch may begin.
    pub fn next_launch(&self) -> Result<()> {
        self.own.update(|task| task.launch += 1)
    }

    /// Whether every node is ready for this launch. If not, a new rank could meet an old one.
    pub fn all_are_ready(&self) -> Result<bool> {
        let launch = self.launch();
        Ok(self.look(|others| others.iter().all(|other| other.launch >= launch).then_some(()))?.is_some())
    }

    pub fn note_range(&self) {
        _ = self.own.update(|task| task.ranged = task.launch);
    }

    /// Whether another node has got to a range in this launch.
    pub fn ranged_elsewhere(&self) -> bool {
        self.view.borrow().tasks.iter().any(|other| other.ranged == self.launch())
    }

    /// Says how this launch has ended here, once the journals of its killed ranks are in place.
    pub fn end_launch(&self, ending: LaunchEnd) -> Result<()> {
        rundir::collect_journals(&self.run);
        self.own.update(|task| task.ended = Some((task.launch, ending)))
    }

    /// Whether to end this launch here. With `to_end`, it is not ended just because another node is ready for the next.
    pub fn is_over(&self, to_end: bool) -> Result<bool> {
        let me = self.own.get().clone();
        let ended = |task: &&Task, how| task.ended == Some((me.launch, how));
        let over = |other: &Task| (other.launch > me.launch && !to_end) || ended(&other, LaunchEnd::ForAll);
        if self.look(|others| others.iter().any(over).then_some(()))?.is_some() {
            return Ok(true);
        }
        let expected = me.ranged == me.launch || self.ranged_elsewhere();
        let view = &mut *self.view.borrow_mut();
        let Some(failed) = view.tasks.iter().find(|other| !expected && ended(other, LaunchEnd::Failed)) else {
            return Ok(false);
        };
        view.failure.take_if(|(launch, _)| *launch != me.launch);
        let sure = view.failure.get_or_insert((me.launch, AwakeInstant::now())).1.elapsed() > FAILURE_GRACE;
        if sure {
            output::say(format_args!("the job has failed under {failed}; ending it here too"));
        }
        Ok(sure)
    }

    /// Brings `value` to the next barrier. Until all have come, `relaunch` runs the job for each
    /// launch that another node begins. Returns the values in the same order on every node.
    pub fn barrier_while<T: Serialize + DeserializeOwned>(
        &self,
        value: T,
        mut relaunch: impl FnMut() -> Result<()>,
    ) -> Result<Vec<T>> {
        let value = serde_json::to_value(value)?;
        let barrier = self.own.get().barrier_values.len();
        self.own.update(|task| task.barrier_values.push(value))?;
        loop {
            let launch = self.launch();
            let all_came =
                self.wait_for(|others| match others.iter().all(|other| other.barrier_values.len() > barrier) {
                    true => Some(true),
                    false => others
                        .iter()
                        .any(|other| other.barrier_values.len() <= barrier && other.launch > launch)
                        .then_some(false),
                })?;
            if all_came {
                break;
            }
            self.next_launch()?;
            self.wait(|others| others.iter().all(|other| other.launch > launch))?;
            relaunch()?;
        }
        let mut tasks: Vec<_> = self.view.borrow().tasks.iter().cloned().chain([self.own.get().clone()]).collect();
        tasks.sort_by_key(|task| (task.number, task.host.clone(), task.pid));
        tasks
            .into_iter()
            .map(|mut task| Ok(serde_json::from_value(task.barrier_values.swap_remove(barrier))?))
            .collect()
    }

    /// Waits for all, and returns what the first of them to have a value has brought.
    pub fn agree<T: Serialize + DeserializeOwned>(&self, value: Option<T>) -> Result<Option<T>> {
        Ok(self.barrier_while(value, || Ok(()))?.into_iter().flatten().next())
    }

    pub fn barrier(&self) -> Result<()> {
        self.agree(None::<()>).map(drop)
    }
}
