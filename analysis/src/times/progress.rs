//! How far the watch of a running job has got, by the times of one of its ranks. The command decides from this when to
//! trace, and when it has seen enough.

use std::ops::Range;

use rangeshim_protocol::Op;
use rangeshim_timeline::median;

use super::cover::Cover;
use super::phases::Rhythm;
use super::timed::Timed;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct WatchProgress {
    /// The time from the end of start-up to the rank's latest launch.
    pub since_start_up_ns: u64,
    /// The part of `since_start_up_ns` that tracing has not disturbed.
    pub untraced_ns: u64,
    /// The steps of the phase that takes most time, if any phase shows.
    pub steps: Option<SeenSteps>,
    /// The end of the rank's latest launch, by its own clock.
    pub now: i64,
    /// In how many different seconds since start-up the rank has made a launch.
    pub active_seconds: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SeenSteps {
    pub step_ns: u64,
    pub untraced: usize,
    pub traced: usize,
    /// How many have begun since the moment that the caller has asked about.
    pub since_mark: usize,
    /// Whether the job trains, in this phase or another.
    pub trains: bool,
    /// Whether the steps only hand data out, as loading a model does.
    pub may_be_loading: bool,
}

impl WatchProgress {
    /// `mark` is an earlier value of [`WatchProgress::now`].
    pub fn of(timed: &Timed, mark: i64) -> WatchProgress {
        let Rhythm { during, phases } = Rhythm::of(timed);
        let disturbed = Cover::of(timed.disturbed.iter().cloned());
        let length = |range: &Range<i64>| range.end.abs_diff(range.start);
        let steps = phases.first().map(|phase| {
            let count = |holds: &dyn Fn(&Range<i64>) -> bool| phase.steps.iter().filter(|step| holds(step)).count();
            SeenSteps {
                step_ns: median(phase.steps.iter().map(length)).unwrap_or(0),
                untraced: count(&|step| disturbed.within(step) == 0),
                traced: count(&|step| disturbed.within(step) == length(step)),
                since_mark: count(&|step| step.start >= mark),
                may_be_loading: matches!(phase.marker.0, Op::Broadcast | Op::Scatter),
                trains: phases.iter().any(|phase| phase.trains),
            }
        });
        let since_start_up = timed.samples.iter().filter(|sample| sample.start >= during.start);
        let mut seconds = Vec::from_iter(since_start_up.map(|sample| sample.start / 1_000_000_000));
        seconds.sort_unstable();
        seconds.dedup();
        WatchProgress {
            since_start_up_ns: length(&during),
            untraced_ns: length(&during) - disturbed.within(&during),
            steps,
            now: during.end,
            active_seconds: seconds.len() as u64,
        }
    }
}
