//! Finds the training step and the recurring calls of one rank, from that rank's NCCL calls alone. This code does no
//! I/O, and both the `rangeshim` command and the preloaded library run it.
//!
//! ```text
//! calls        broadcast  allgather  send recv send recv  allreduce  allgather  send recv send recv  allreduce  ...
//! operations   broadcast  allgather  alltoallv            allreduce  allgather  alltoallv            allreduce  ...
//! step                    |--------------- first ----------------|   |--------------- second ---------------|
//! series       A          B          C                    D          B          C                    D
//! ```
//!
//! - An *operation* is a call, or a group of sends and receives that makes an all-to-all. See [`operations`].
//! - The *step* is the longest pattern of operations that repeats. See [`steps`].
//! - A *series* is the operations that do the same work in every step. See [`series`].
//!
//! [`history`] gathers the calls of a running rank, and decides when its step is known. Every tuned number is in
//! `thresholds.rs`.

pub mod band;
mod evaluation;
pub mod history;
mod lengthening;
mod measures;
pub mod operations;
pub mod periods;
mod routing;
pub mod series;
pub mod steps;
mod sweeps;
#[cfg(test)]
mod tests;
mod thresholds;
mod tokens;

use self::operations::Operation;
use self::series::Series;
use self::steps::Step;
use self::thresholds::MOST_SEARCHED_CALLS;

/// One rank's consecutive NCCL operations, with the training step and the series of recurring operations found in them.
pub struct Timeline {
    pub operations: Vec<Operation>,
    pub step: Option<Step>,
    /// The operations, sorted into series that each do the same work from step to step. Each operation is in exactly
    /// one.
    pub series: Vec<Series>,
}

impl Timeline {
    /// Finds the training step in `operations`, and sorts them into series that each do the same work. If there are
    /// very many, only the first are searched for the step.
    pub fn new(operations: Vec<Operation>) -> Timeline {
        let searched = &operations[..operations.len().min(MOST_SEARCHED_CALLS)];
        let step = steps::find(searched);
        Timeline::with_step(operations, step)
    }

    /// Treats `times` steps in a row as one step, as when they have turned out to be micro-batches. The timeline is
    /// left without a step unless the rank has made two of the longer steps.
    pub fn lengthen_step(&mut self, times: usize) {
        if times > 1 {
            self.step = self.step.take().and_then(|step| step.lengthened(times));
            // The rank's operations are grouped into series that each do the same work in every training step. That
            // grouping depends on the step, so it must be redone.
            self.series = series::of(&self.operations, self.step.as_ref());
        }
    }

    /// Sorts `operations` into series that each do the same work, given the result of the search for their training
    /// `step`.
    pub fn with_step(operations: Vec<Operation>, step: Option<Step>) -> Timeline {
        let series = series::of(&operations, step.as_ref());
        Timeline { operations, step, series }
    }
}

/// Returns the median of `values`, or `None` if there are none. Of an even number of values, it returns the lower of
/// the middle two.
pub fn median<T: Ord + Copy>(values: impl Iterator<Item = T>) -> Option<T> {
    let mut values: Vec<_> = values.collect();
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable(middle).1)
}
