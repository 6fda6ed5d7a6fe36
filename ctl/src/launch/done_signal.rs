//! How the first task of an `srun` or `mpirun` tells the other tasks that the command's result is complete. Unlike
//! [`Peers`](super::peers::Peers), these tasks never end a job because one of them is lost.

use std::time::Duration;

use rangeshim_protocol::process::Machine;

use super::supervise::Supervisor;
use crate::base::awake::AwakeInstant;
use crate::base::throttle::Throttle;
use crate::base::{launcher, output};
use crate::rundir::RunDir;
use crate::rundir::task::Task;

/// How long a task waits for the others before it tells the user that it is waiting.
const SILENT_WAIT: Duration = Duration::from_secs(3);
/// How long a task that waits for the others sleeps between two checks for signals.
const TICK: Duration = Duration::from_millis(25);

/// A flag in the first task's file that says that the command's result is complete.
pub struct DoneSignal<'a> {
    run: &'a RunDir,
    throttle: Throttle,
    is_raised_here: bool,
}

impl DoneSignal<'_> {
    pub fn new(run: &RunDir) -> DoneSignal<'_> {
        let tasks = launcher::task().map_or(1, |task| task.count);
        DoneSignal { run, throttle: Throttle::shared_by(tasks), is_raised_here: false }
    }

    /// Tells the job's other tasks that the result is complete.
    pub fn raise(&mut self) {
        self.is_raised_here = true;
        _ = self.run.task.update(|task| task.has_the_result = true);
    }

    /// Whether the first task has said that the result is complete. The other tasks read its file only now and then, and
    /// answer `false` in between.
    pub fn is_raised(&mut self) -> bool {
        let is_in_first_tasks_file = || Task::numbered(&self.run.path, 0).is_some_and(|first| first.has_the_result);
        self.is_raised_here || (!self.run.is_first_task() && self.throttle.look(is_in_first_tasks_file))
    }

    /// Waits until every other task of the job has finished or died. Returns `false` if we are interrupted first, or if
    /// `timeout` passes. A `timeout` of zero means no limit.
    pub fn await_other_tasks(&mut self, supervisor: &Supervisor, timeout: Duration) -> bool {
        let own_number = self.run.task.get().number;
        let began = AwakeInstant::now();
        let here = Machine::this();
        let is_awaited = |task: &Task| task.number != own_number && !task.finished && !task.is_known_dead(&here);
        let have_all_ended = || !Task::all_in(&self.run.path).iter().any(is_awaited);
        let mut has_told_the_user = false;
        while !self.throttle.look(have_all_ended) {
            if supervisor.check().is_err() || (!timeout.is_zero() && began.elapsed() > timeout) {
                return false;
            }
            if began.elapsed() > SILENT_WAIT && !has_told_the_user {
                has_told_the_user = true;
                output::say("this task's part of the job has ended; waiting for the others");
            }
            std::thread::sleep(TICK);
        }
        true
    }
}
