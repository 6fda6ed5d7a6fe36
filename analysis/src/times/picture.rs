//! One rank's time in slices of equal length, from which the HTML report draws its timelines.

use std::ops::Range;

use rangeshim_protocol::hosts::HostSample;

use super::cover::Cover;
use super::spans::Span;

/// How many slices a step is cut into.
pub const SLICES: usize = 480;

/// How much of one time slice of a step went to each activity, from 0 (none) to 255 (all).
#[derive(Clone, Copy, Default)]
pub struct Slice {
    pub compute: u8,
    pub copies: u8,
    pub waiting: u8,
    pub transfer: u8,
    /// Time of which it is not known whether the GPU computed or was idle.
    pub unknown: u8,
}

/// When a rank computed, copied, waited in NCCL and transferred.
pub struct Lanes<'a> {
    pub compute: &'a Cover,
    pub copies: Cover,
    pub waiting: Cover,
    pub transfer: Cover,
}

impl Lanes<'_> {
    /// Cuts the step that begins at `start` into [`SLICES`] slices of equal length, for drawing a timeline. Each slice
    /// says how much of it went to each activity, from 0 (none) to 255 (all). Times are in nanoseconds.
    pub fn slices(&self, start: i64, step_ns: u64) -> Vec<Slice> {
        let edge = |at: usize| start.saturating_add((u128::from(step_ns) * at as u128 / SLICES as u128) as i64);
        let slice = |at: usize| {
            let during = edge(at)..edge(at + 1);
            let length = during.end.abs_diff(during.start) as f64;
            let share = |cover: &Cover| (255.0 * cover.within(&during) as f64 / length).round() as u8;
            Slice {
                compute: share(self.compute),
                copies: share(&self.copies),
                waiting: share(&self.waiting),
                transfer: share(&self.transfer),
                unknown: 0,
            }
        };
        (0..SLICES).map(slice).collect()
    }

    /// Cuts the time `during` into slices, of which most were not traced. In each, the time without NCCL's kernels is
    /// divided between compute and idle time as the nearest `samples` are. The parts of a slice do not overlap.
    pub fn sampled_slices(&self, during: Range<i64>, samples: &[HostSample]) -> Vec<Slice> {
        /// A slice that is shorter than the time between samples takes those up to this far away.
        const REACH_NS: i64 = 15_000_000;
        let length_ns = during.end.abs_diff(during.start);
        let slice_ns = (length_ns / SLICES as u64) as i64;
        let is_outside_nccl = |time: i64| !self.waiting.contains(time) && !self.transfer.contains(time);
        let telling = samples.iter().filter_map(|it| Some((it.time, it.state.is_gpu_idle?)));
        let mut telling = Vec::from_iter(telling.filter(|(time, _)| is_outside_nccl(*time)));
        telling.sort_unstable();
        let mut slices = self.slices(during.start, length_ns);
        for (at, slice) in (0..).zip(&mut slices) {
            let middle = during.start.saturating_add(at * slice_ns + slice_ns / 2);
            let reach_ns = REACH_NS.max(slice_ns / 2);
            let from = telling.partition_point(|(time, _)| *time < middle.saturating_sub(reach_ns));
            let to = telling.partition_point(|(time, _)| *time < middle.saturating_add(reach_ns));
            let busy = telling[from..to].iter().filter(|(_, is_idle)| !is_idle).count();
            // Compute that is known here hides communication, and waiting that transfers overlap is no loss.
            let hidden = slice.compute.min(slice.waiting.saturating_add(slice.transfer));
            let transfer = slice.transfer.saturating_sub(hidden.saturating_sub(slice.waiting));
            let waiting = slice.waiting.saturating_sub(hidden).min(u8::MAX - transfer);
            let own = (u8::MAX - transfer - waiting).saturating_sub(hidden);
            let computing = (usize::from(own) * busy).checked_div(to - from).map(|share| share as u8);
            let compute = hidden.saturating_add(computing.unwrap_or(0));
            *slice =
                Slice { compute, copies: 0, waiting, transfer, unknown: if computing.is_none() { own } else { 0 } };
        }
        slices
    }
}

/// Communication in one step, of which only the amount is known, and not when it ran.
pub struct Communication {
    pub waiting_ns: u64,
    pub transfer_ns: u64,
    pub unknown_ns: u64,
}

impl Communication {
    /// Draws this evenly over each step of `span`. `slices` cover the time `whole`.
    pub fn draw(&self, slices: &mut [Slice], whole: &Range<i64>, span: &Span) {
        let slice_ns = whole.end.abs_diff(whole.start) as f64 / SLICES as f64;
        let place_of = |time: i64| (time.abs_diff(whole.start) as f64 / slice_ns).round() as usize;
        let height = |time_ns: u64| (255.0 * time_ns as f64 / span.step_ns().max(1) as f64) as u8;
        // A slice that holds several spans is drawn as the one in its middle.
        for slice in slices.iter_mut().take(place_of(span.during.end)).skip(place_of(span.during.start)) {
            let mut room = u8::MAX.saturating_sub(slice.waiting).saturating_sub(slice.transfer);
            let mut take = |time_ns: u64| {
                let taken = height(time_ns).min(room);
                room -= taken;
                taken
            };
            let waiting = take(self.waiting_ns);
            let unknown = take(self.unknown_ns);
            let transfer = take(self.transfer_ns);
            slice.waiting += waiting;
            slice.transfer += transfer;
            slice.compute = slice.compute.saturating_sub(waiting + unknown + transfer);
            slice.unknown = unknown + slice.unknown.min(room.saturating_sub(slice.compute));
        }
    }
}

/// Lowers the compute of all `slices` alike, until it is at most `share` of their time. Samples take a GPU for busy
/// from a kernel's launch to its end, so they would draw a job of short kernels as computing while it is idle.
pub fn limit_compute(slices: &mut [Slice], share: f64) {
    let drawn: f64 = slices.iter().map(|slice| f64::from(slice.compute)).sum();
    let allowed = share * f64::from(u8::MAX) * slices.len() as f64;
    if drawn > allowed {
        slices.iter_mut().for_each(|slice| slice.compute = (f64::from(slice.compute) * allowed / drawn).round() as u8);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compute_is_drawn_for_no_more_than_its_share() {
        let limited = |share: f64| {
            let mut slices = [200, 0, 100, 0].map(|compute| Slice { compute, ..Slice::default() });
            limit_compute(&mut slices, share);
            slices.map(|slice| slice.compute)
        };
        assert_eq!([limited(30.0 / 1020.0), limited(0.5)], [[20, 0, 10, 0], [200, 0, 100, 0]]);
    }
}
