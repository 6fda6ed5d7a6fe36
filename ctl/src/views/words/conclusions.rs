//! What a report says first, in sentences, and which ranks it shows if it cannot show all.

use rangeshim_protocol::Ranks;
use rangeshim_protocol::spelling::counted;

use super::model::Report;
use super::step::{RankStep, Step};
use crate::analysis::times::stragglers::{Cause, Pause, Straggler};
use crate::base::output::time;

/// Of more stragglers or pauses, the rest are only listed.
const NAMED: usize = 2;

pub fn percent(part_ns: u64, whole_ns: u64) -> String {
    let percent = 100.0 * part_ns as f64 / whole_ns.max(1) as f64;
    format!("{percent:.*}%", usize::from(0.0 < percent && percent < 1.0))
}

impl Report {
    /// The most important comes first.
    pub fn conclusions(&self) -> Vec<String> {
        let mut all: Vec<_> = self.stragglers.iter().take(NAMED).map(|it| self.straggler_sentence(it)).collect();
        if let Some(rest) = self.stragglers.get(NAMED..).filter(|rest| !rest.is_empty()) {
            all.push(format!("Nearly as slow: {}.", some_ranks(rest.iter().map(|it| it.rank))));
        }
        all.extend(self.step.as_ref().map(step_sentence));
        match &self.stragglers_unknown {
            Some(why) => all.push(format!("Whether a rank is slow cannot be told: {why}.")),
            None if self.stragglers.is_empty() && !self.timings.is_empty() => {
                all.push("No rank is steadily slower than the others.".into())
            }
            None => {}
        }
        all.extend(self.pauses.first().map(|longest| pause_sentence(longest, &self.pauses[1..])));
        all
    }

    fn straggler_sentence(&self, &Straggler { rank, cause, cost_ns }: &Straggler) -> String {
        let why = match cause {
            Cause::Host => "its host is late, and leaves its GPU idle",
            Cause::SlowKernels => "the same kernels take longer on it",
            Cause::MoreWork => "it has more work on its GPU",
            Cause::Unknown if self.step.is_some() => "no one cause stands out",
            Cause::Unknown => "only a trace, as `rangeshim explain` takes, can tell why",
        };
        let cost = match &self.step {
            Some(step) => format!("{} of the {} step", time(cost_ns), time(step.time_ns)),
            None => format!("up to {} a step", time(cost_ns)),
        };
        format!("Rank {rank} is a straggler, and costs {cost}: {why}.")
    }
}

fn step_sentence(step: &Step) -> String {
    let mean = step.mean();
    let (share, exposed, hidden) =
        (percent(mean.exposed_ns, step.time_ns), time(mean.exposed_ns), time(mean.hidden_ns));
    let at_least = if mean.unsplit_ns > mean.exposed_ns / 20 { "at least " } else { "" };
    format!(
        "Communication costs {share} of the {} step: {exposed} is exposed, {at_least}{} of it waiting for peers; {hidden} is hidden.",
        time(step.time_ns),
        time(mean.exposed_wait_ns)
    )
}

fn pause_sentence(&Pause { rank, times, longest_ns }: &Pause, others: &[Pause]) -> String {
    let own = match times {
        1 => format!("Rank {rank} paused once, for {}", time(longest_ns)),
        _ => format!("Rank {rank} paused {times} times, for up to {}", time(longest_ns)),
    };
    match others {
        [] => format!("{own}."),
        _ => format!("{own}; so did {}, for less.", some_ranks(others.iter().map(|it| it.rank))),
    }
}

fn some_ranks(ranks: impl ExactSizeIterator<Item = u32>) -> String {
    match ranks.len() {
        1 => format!("rank {}", Ranks::of(ranks)),
        2..=8 => format!("ranks {}", Ranks::of(ranks)),
        many => counted(many as u64, "rank", "ranks"),
    }
}

/// Up to `most` ranks, in order: the worst stragglers, and others from the least exposed to the most.
pub fn telling_ranks<'a>(step: &'a Step, stragglers: &[Straggler], most: usize) -> Vec<&'a RankStep> {
    let named = &stragglers[..stragglers.len().min(most / 2)];
    let (mut shown, mut rest): (Vec<_>, Vec<_>) =
        step.ranks.iter().partition(|it| named.iter().any(|slow| slow.rank == it.rank));
    rest.sort_by_key(|it| it.parts.exposed_ns);
    let room = (most - shown.len()).min(rest.len());
    shown.extend((0..room).map(|at| rest[at * (rest.len() - 1) / (room - 1).max(1)]));
    shown.sort_by_key(|it| it.rank);
    shown
}
