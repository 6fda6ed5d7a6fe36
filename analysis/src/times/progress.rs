//! How far the watch of a running job has got, by the times of one of its ranks. The command decides from this when to
//! trace, and when it has seen enough.

use std::ops::Range;

use rangeshim_protocol::Op;
use rangeshim_protocol::times::BURST;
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
    /// The number of seconds since start-up in which the rank has made at least one launch.
    pub active_seconds: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SeenSteps {
    pub step_ns: u64,
    /// The share of the time since start-up that the steps of all phases take, with rests and tracing.
    pub share: f64,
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
        let Rhythm { mut during, phases } = Rhythm::of(timed);
        // After so many calls the rank may be resting between bursts, and then only its host's samples show that time passes.
        if let Some(latest) = timed.host.samples.last().filter(|_| timed.samples.len() as u64 >= BURST / 4) {
            during.end = during.end.max(latest.time);
        }
        let disturbed = Cover::of(timed.disturbed.iter().cloned());
        let length = |range: &Range<i64>| range.end.abs_diff(range.start);
        let all_steps = phases.iter().flat_map(|phase| &phase.steps);
        let in_steps = Cover::of(all_steps.chain(&timed.rests).chain(&timed.disturbed).cloned());
        let steps = phases.first().map(|phase| {
            let count = |holds: &dyn Fn(&Range<i64>) -> bool| phase.steps.iter().filter(|step| holds(step)).count();
            SeenSteps {
                step_ns: median(phase.steps.iter().map(length)).unwrap_or(0),
                share: in_steps.within(&during) as f64 / length(&during).max(1) as f64,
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
