//! How a step's first task tells the others that the result is in. Unlike a [`Crew`](super::Crew),
//! they never end a job because one of them is lost.

use super::Ending;
use super::task::Task;
use crate::pace::Pace;
use crate::rundir::RunDir;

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

    pub fn is_up(&mut self) -> bool {
        let look = || Task::numbered(&self.run.path, 0).is_some_and(|first| first.ended == SIGN);
        self.up || (!self.run.is_first_task() && self.pace.look(look))
    }
}
