//! How a step's first task tells the others that the result is in. Unlike a [`Crew`](super::Crew),
//! they never end a job because one of them is lost.

use std::time::{Duration, Instant};

use crate::base::output;
use crate::base::throttle::Pace;
use crate::launch::peers::Ending;
use crate::launch::supervise::Supervisor;
use crate::rundir::RunDir;
use crate::rundir::task::Task;

/// No launch has this number, so it cannot be taken for the end of the one that chose a selector.
const SIGN: Option<(u32, Ending)> = Some((u32::MAX, Ending::ForAll));

pub struct Signpost<'a> {
    run: &'a RunDir,
    pace: Pace,
    up: bool,
}

impl Signpost<'_> {
    pub fn new(run: &RunDir) -> Signpost<'_> {
        Signpost { run, pace: Pace::default(), up: false }
    }

    pub fn put_up(&mut self) {
        self.up = true;
        _ = self.run.task.update(|task| task.ended = SIGN);
    }

    /// Waits until every other task has ended, and says whether they have. `patience` is zero for no limit.
    pub fn await_the_rest(&mut self, supervisor: &Supervisor, patience: Duration) -> bool {
        let (me, began, mut said) = (self.run.task.get().clone(), Instant::now(), false);
        let awaited = |task: &Task| task.number != me.number && !task.finished && !task.is_known_dead();
        while !self.pace.look(|| !Task::all_in(&self.run.path).iter().any(awaited)) {
            if supervisor.check().is_err() || (!patience.is_zero() && began.elapsed() > patience) {
                return false;
            }
            if began.elapsed() > Duration::from_secs(3) && !std::mem::replace(&mut said, true) {
                output::say("this task's part of the job has ended; waiting for the others");
            }
            std::thread::sleep(Duration::from_millis(25));
        }
        true
    }

    pub fn is_up(&mut self) -> bool {
        let look = || Task::numbered(&self.run.path, 0).is_some_and(|first| first.ended == SIGN);
        self.up || (!self.run.is_first_task() && self.pace.look(look))
    }
}
