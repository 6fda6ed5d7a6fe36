//! How far the watch of a running job has got, by the times of one of its ranks. The command decides from this when to
//! trace, and when it has seen enough.

use std::ops::Range;

use rangeshim_protocol::Op;
use rangeshim_protocol::times::BURST;
use rangeshim_timeline::median;

use super::cover::Cover;
use super::phases::Rhythm;
use super::phases::serving::Serving;
use super::timed::Timed;
use crate::thresholds::{FEWEST_SERVED_STEPS, LONGEST_COUNTED_IDLE_NS};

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
    /// The time from the end of the rank's latest launch to the latest sample of its host.
    pub silent_ns: u64,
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
    /// Whether the job is a server. These are then all its steps.
    pub serves: bool,
}

impl WatchProgress {
    /// `mark` is an earlier value of [`WatchProgress::now`].
    pub fn of(timed: &Timed, mark: i64) -> WatchProgress {
        let Rhythm { mut during, phases, serving } = Rhythm::of(timed);
        let last_launch = timed.extent(|_| true).map_or(0, |extent| extent.end);
        let silent_ns = timed.host.samples.last().map_or(0, |it| it.time.saturating_sub(last_launch).max(0) as u64);
        if let Some(serving) = serving {
            return WatchProgress::of_a_server(timed, &serving, mark, silent_ns);
        }
        // After so many calls the rank may be resting between bursts, and then only its host's samples show that time
        // passes.
        if let Some(latest) = timed.host.samples.last().filter(|_| timed.samples.len() as u64 >= BURST / 4) {
            during.end = during.end.max(latest.time);
        }
        let disturbed = Cover::of(timed.disturbed.iter().cloned());
        let all_steps = phases.iter().flat_map(|phase| &phase.steps);
        let in_steps = Cover::of(all_steps.chain(&timed.rests).chain(&timed.disturbed).cloned());
        let steps = phases.first().map(|phase| SeenSteps {
            share: in_steps.within(&during) as f64 / length(&during).max(1) as f64,
            may_be_loading: matches!(phase.marker.0, Op::Broadcast | Op::Scatter),
            trains: phases.iter().any(|phase| phase.trains),
            ..SeenSteps::counted(&phase.steps, &disturbed, mark)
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
            silent_ns,
        }
    }

    /// A server that has had next to no requests is waited for, so its idle time hardly counts as watched until then.
    fn of_a_server(timed: &Timed, serving: &Serving, mark: i64, silent_ns: u64) -> WatchProgress {
        let steps = Vec::from_iter(serving.steps.iter().map(|step| step.during()));
        let now = serving.during().end;
        let counted_part = |(earlier, step): (usize, &Range<i64>)| {
            let previous_end = serving.steps[earlier].since_previous.start;
            let earliest = if earlier < FEWEST_SERVED_STEPS {
                step.start.saturating_sub(LONGEST_COUNTED_IDLE_NS)
            } else {
                i64::MIN
            };
            previous_end.max(earliest)..step.end
        };
        let mut counted = Vec::from_iter(steps.iter().enumerate().map(counted_part));
        if steps.len() >= FEWEST_SERVED_STEPS {
            counted.push(now..now.saturating_add_unsigned(silent_ns));
        }
        // A window that no launch has followed yet reaches no further than the last launch in it.
        let disturbed = Cover::of(timed.disturbed.iter().map(|during| during.start..during.end.min(now)));
        let since_start_up_ns = counted.iter().map(length).fold(0, u64::saturating_add);
        let disturbed_ns = counted.iter().map(|part| disturbed.within(part)).fold(0, u64::saturating_add);
        WatchProgress {
            since_start_up_ns,
            untraced_ns: since_start_up_ns - disturbed_ns,
            steps: Some(SeenSteps { share: 1.0, serves: true, ..SeenSteps::counted(&steps, &disturbed, mark) }),
            now,
            active_seconds: since_start_up_ns / 1_000_000_000,
            silent_ns,
        }
    }
}

impl SeenSteps {
    fn counted(steps: &[Range<i64>], disturbed: &Cover, mark: i64) -> SeenSteps {
        let count = |holds: &dyn Fn(&Range<i64>) -> bool| steps.iter().filter(|step| holds(step)).count();
        SeenSteps {
            step_ns: median(steps.iter().map(length)).unwrap_or(0),
            untraced: count(&|step| disturbed.within(step) == 0),
            traced: count(&|step| disturbed.within(step) == length(step)),
            since_mark: count(&|step| step.start >= mark),
            ..SeenSteps::default()
        }
    }
}

fn length(range: &Range<i64>) -> u64 {
    range.end.abs_diff(range.start)
}
