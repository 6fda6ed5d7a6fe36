//! How a step's first task tells the others that the result is in. Unlike [`Peers`](super::peers::Peers),
//! they never end a job because one of them is lost.

use std::time::Duration;

use super::supervise::Supervisor;
use crate::base::awake::AwakeInstant;
use crate::base::throttle::Throttle;
use crate::base::{launcher, output};
use crate::rundir::RunDir;
use crate::rundir::task::{LaunchEnd, Task};
use rangeshim_protocol::process::Machine;

/// The signal is the end of a launch in the first task's file. No real launch has this number, so it cannot be taken for the end of the one that chose a selector.
const DONE: Option<(u32, LaunchEnd)> = Some((u32::MAX, LaunchEnd::ForAll));

pub struct DoneSignal<'a> {
    run: &'a RunDir,
    throttle: Throttle,
    is_raised: bool,
}

impl DoneSignal<'_> {
    pub fn new(run: &RunDir) -> DoneSignal<'_> {
        let tasks = launcher::task().map_or(1, |(_, tasks)| tasks);
        DoneSignal { run, throttle: Throttle::shared_by(tasks), is_raised: false }
    }

    pub fn raise(&mut self) {
        self.is_raised = true;
        _ = self.run.task.update(|task| task.ended = DONE);
    }

    /// Waits until every other task has ended, and says whether they have. `timeout` is zero for no limit.
    pub fn await_the_rest(&mut self, supervisor: &Supervisor, timeout: Duration) -> bool {
        let (me, began, mut said) = (self.run.task.get().clone(), AwakeInstant::now(), false);
        let here = Machine::this();
        let awaited = |task: &Task| task.number != me.number && !task.finished && !task.is_known_dead(&here);
        while !self.throttle.look(|| !Task::all_in(&self.run.path).iter().any(awaited)) {
            if supervisor.check().is_err() || (!timeout.is_zero() && began.elapsed() > timeout) {
                return false;
            }
            if began.elapsed() > Duration::from_secs(3) && !said {
                said = true;
                output::say("this task's part of the job has ended; waiting for the others");
            }
            std::thread::sleep(Duration::from_millis(25));
        }
        true
    }

    pub fn is_raised(&mut self) -> bool {
        let look = || Task::numbered(&self.run.path, 0).is_some_and(|first| first.ended == DONE);
        self.is_raised || (!self.run.is_first_task() && self.throttle.look(look))
    }
}
