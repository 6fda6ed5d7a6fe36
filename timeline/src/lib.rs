//! What one rank's calls show by themselves: its operations, its step and its series. It is pure code, which both the
//! command and the library read.

pub mod band;
mod evaluation;
pub mod history;
mod lengthening;
mod measures;
pub mod operations;
pub mod periods;
pub mod series;
pub mod steps;
mod sweeps;
#[cfg(test)]
mod tests;
mod tokens;

use self::operations::Operation;
use self::series::Series;
use self::steps::Step;

/// What one rank did over a stretch with no gap.
pub struct Timeline {
    pub operations: Vec<Operation>,
    pub step: Option<Step>,
    /// Each operation is in one of them.
    pub series: Vec<Series>,
}

impl Timeline {
    pub fn new(operations: Vec<Operation>) -> Timeline {
        // Past this length, the first steps stand for the rest.
        let step = steps::find(&operations[..operations.len().min(steps::WINDOW)]);
        Timeline::with_step(operations, step)
    }

    /// Takes so many of its steps for one. There is none if it has not made that many in a row.
    pub fn lengthen_step(&mut self, times: usize) {
        if times > 1 {
            self.step = self.step.take().and_then(|step| step.times(times));
            self.series = series::of(&self.operations, self.step.as_ref());
        }
    }

    pub fn with_step(operations: Vec<Operation>, step: Option<Step>) -> Timeline {
        Timeline { series: series::of(&operations, step.as_ref()), operations, step }
    }
}

pub fn median<T: Ord + Copy>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut values: Vec<_> = values.collect();
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable(middle).1)
}
