//! Where `srun` or `mpirun` has started several `rangeshim` processes, this is how number 0 tells the others that the
//! profiling result is complete. Unlike [`Peers`](super::peers::Peers), this never ends a job because one of the
//! processes has died.

use std::time::Duration;

use rangeshim_protocol::process::Machine;

use super::supervise::Supervisor;
use crate::base::awake::AwakeInstant;
use crate::base::throttle::Throttle;
use crate::base::{launcher, output};
use crate::rundir::RunDir;
use crate::rundir::task::Task;

/// How long this process waits for the job's other `rangeshim` processes before it tells the user that it is waiting.
const SILENT_WAIT: Duration = Duration::from_secs(3);
/// While this process waits for the job's other `rangeshim` processes, it checks this often for a signal such as
/// Ctrl-C.
const TICK: Duration = Duration::from_millis(25);

/// A boolean that says that the profiling result is complete. A job's first `rangeshim` process sets it in its state
/// file in the run directory, and the job's other `rangeshim` processes poll that file.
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

    /// Tells the job's other `rangeshim` processes that the profiling result is complete.
    pub fn raise(&mut self) {
        self.is_raised_here = true;
        _ = self.run.task.update(|task| task.has_the_result = true);
    }

    /// Whether the job's first `rangeshim` process has said that the profiling result is complete. In the other
    /// processes this reads the first one's state file only now and then, and returns `false` in between.
    pub fn is_raised(&mut self) -> bool {
        let is_in_first_tasks_file = || Task::numbered(&self.run.path, 0).is_some_and(|first| first.has_the_result);
        self.is_raised_here || (!self.run.is_first_task() && self.throttle.look(is_in_first_tasks_file))
    }

    /// Waits until every other `rangeshim` process of the job has finished or died. Returns `false` if a signal
    /// interrupts us first, or if `timeout` passes. A `timeout` of zero means no limit.
    pub fn await_other_tasks(&mut self, supervisor: &Supervisor, timeout: Duration) -> bool {
        let own_number = self.run.task.get().number;
        let began = AwakeInstant::now();
        let here = Machine::this();
        let is_awaited = |task: &Task| task.number != own_number && !task.finished && !task.is_known_dead(&here);
        let have_all_ended = || !Task::all_in(&self.run.path).iter().any(is_awaited);
        let mut has_told_the_user = false;
        // `look` reads the processes' state files only now and then, and returns `false` in between.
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
