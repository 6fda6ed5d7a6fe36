//! Why a job hangs: replays its ranks' calls against each other, and follows the waits to their roots.
//!
//! ```text
//! rank 0   allreduce on {0,1}   waits for rank 1
//! rank 1   allgather on {1,2}   waits for rank 2, and so has not come to the all-reduce
//! rank 2   no call for 9 s      waits for nobody: it is the root, and is `Missing`
//! ```
//!
//! Waits are followed through every communicator, also between sets of ranks that were launched separately. The ranks
//! that communicators connect are a *component*, and inside this module a *member* is a rank's index in its component.

mod causes;
mod component;
mod disagreements;
mod endings;
mod habits;
mod hosts;
mod rendezvous;
mod replay;
mod sides;
mod slips;
mod stuck;
#[cfg(test)]
mod tests;
mod verdict;
mod waits;

use std::collections::BTreeSet;

use rangeshim_protocol::{Call, Op};

use self::causes::Causes;
use self::component::{CallPlace, Component};
pub use self::hosts::{HostActivity, HostView, HostViews};
pub use self::verdict::{
    Absence, CallMade, Hop, Party, PossibleSlip, Reason, StuckAdvice, Verdict, VerdictKind, WaitedIn, Whereabouts,
};
use self::waits::{Obstacle, Root, Waits};
use crate::job::Job;
use crate::thresholds::{BUFFERED_SEND_BYTES, LATER_SENDS};

/// A verdict for each root cause of a hang or a crash. Ranks that a restart of the job has replaced are left out.
pub fn diagnose(job: &Job) -> Vec<Verdict> {
    let without_withdrawn_calls = job.without_withdrawn_calls();
    let job = without_withdrawn_calls.as_ref().unwrap_or(job);
    reconsider(job, diagnose_with_least_guess(job), &HostViews::new())
}

/// Corrects the `verdicts` that [`diagnose`] has given, by what a look at some ranks' processes has shown.
pub fn reconsider(job: &Job, mut verdicts: Vec<Verdict>, views: &HostViews) -> Vec<Verdict> {
    let mut corrected = Vec::new();
    for ranks in job.current_components() {
        let worlds = BTreeSet::from_iter(ranks.iter().map(|rank| rank.id.world));
        let is_of_this_component = |verdict: &mut Verdict| verdict.ranks().any(|rank| worlds.contains(&rank.world));
        let own = verdicts.extract_if(.., is_of_this_component).collect();
        corrected.extend(hosts::reconsider(&Component { job, ranks }, own, views));
    }
    corrected
}

/// Where a kernel's peers are only assumed, a wrong guess must not put the blame on a rank. So the least that explains
/// the hang is assumed: nothing, or else the narrowest sets of peers. A guess explains it if no rank is left stuck for
/// no reason. One that leads to a cycle of waits is not believed, since sets that are too wide make false cycles.
fn diagnose_with_least_guess(job: &Job) -> Vec<Verdict> {
    let sizes = job.sizes_to_assume();
    if sizes.is_empty() || !job.current_ranks().any(|rank| rank.may_be_waiting() || rank.life.has_ended()) {
        return diagnose_as_grouped(job);
    }
    let has = |verdicts: &[Verdict], kind: VerdictKind| verdicts.iter().any(|verdict| verdict.kind == kind);
    let with_no_guess = diagnose_as_grouped(&job.assuming_at_most(0));
    if !has(&with_no_guess, VerdictKind::Stuck) {
        return with_no_guess;
    }
    let mut with_a_guess = sizes.into_iter().map(|most| diagnose_as_grouped(&job.assuming_at_most(most)));
    let explains = |verdicts: &Vec<Verdict>| !has(verdicts, VerdictKind::Stuck) && !has(verdicts, VerdictKind::Cycle);
    with_a_guess.find(explains).unwrap_or(with_no_guess)
}

fn diagnose_as_grouped(job: &Job) -> Vec<Verdict> {
    job.current_components().into_iter().flat_map(|ranks| diagnose_component(&Component { job, ranks })).collect()
}

/// The outcome of simulating the recorded calls of connected ranks against each other.
struct Replayed {
    waits: Waits,
    /// The mismatched operations that have ended all the same. Each is a list of its ranks' calls.
    differing: Vec<Vec<CallPlace>>,
}

/// Whether a small send ends by itself, into NCCL's buffers, or only once its receive has begun. NCCL may do either.
#[derive(Clone, Copy, PartialEq)]
enum SmallSends {
    Wait,
    AreBuffered,
}

/// Finds the causes of a hang among one set of connected ranks, by simulating their recorded calls against each other.
///
/// NCCL may buffer a small send, so that it ends before its receive is posted. The first simulation assumes that it
/// does not. If that shows a cycle of waits through sends, the cycle may be false, and buffering is tried too.
fn diagnose_component(component: &Component) -> Vec<Verdict> {
    let mut replayed = replay_with(component, SmallSends::Wait);
    // If a rank went on to repeat a send in which it seems to wait, NCCL may have buffered that send. So count the
    // later repeats of each send that is part of a cycle of waits, and take the least. It is 0 if there is no such
    // send.
    let sends = sends_in_cycles(component, &replayed.waits).into_iter();
    let fewest_repeats = sends.map(|send| later_repeats(component, send)).min().unwrap_or(0);
    if fewest_repeats > 0 {
        let buffered = replay_with(component, SmallSends::AreBuffered);
        // Prefer the simulation in which NCCL buffers small sends, if every send in a cycle of waits was repeated many
        // times afterwards. Also prefer it if it traces the hang to a rank that is blocked neither in NCCL nor on its
        // GPU.
        if fewest_repeats >= LATER_SENDS || has_a_free_rank_at_a_root(component, &buffered.waits) {
            replayed = buffered;
        }
    }
    Causes { component, waits: &replayed.waits }.verdicts(&replayed.differing)
}

/// Simulates the ranks' recorded calls against each other, and works out who is left waiting for whom.
fn replay_with(component: &Component, small_sends: SmallSends) -> Replayed {
    // Whether the simulation should let a call complete without waiting for its peers. It does if the real rank is
    // known to have got past the call, or if the call is a small send and NCCL is assumed to buffer those.
    let has_ended = |place: CallPlace| {
        let recent = component.call(place);
        let is_small_send =
            recent.call.op == Op::Send && recent.call.size.is_some_and(|size| size <= BUFFERED_SEND_BYTES);
        component.ranks[place.member].is_past(recent) || (is_small_send && small_sends == SmallSends::AreBuffered)
    };
    let outcome = replay::run(component, has_ended);
    Replayed { waits: Waits::new(component, outcome.blocked), differing: outcome.differing }
}

/// The sends in which ranks wait, as part of a cycle of waits.
fn sends_in_cycles(component: &Component, waits: &Waits) -> Vec<CallPlace> {
    let mut sends = Vec::new();
    for root in waits.roots() {
        let Root::Cycle { obstacles, .. } = root else { continue };
        // An obstacle is where ranks wait: a blocked operation, or a rendezvous such as a split.
        for at in obstacles {
            if let Obstacle::Operation(blocked) = &waits.obstacles[at] {
                sends.extend(blocked.waiting.iter().filter(|place| component.call(**place).call.op == Op::Send));
            }
        }
    }
    sends
}

/// How often the rank has gone on to repeat `send`, with any size. Many repeats suggest a job that relies on NCCL's
/// send buffers in every step.
fn later_repeats(component: &Component, send: CallPlace) -> usize {
    let first = component.call(send).call;
    let later = &component.ranks[send.member].journal.recent[send.at + 1..];
    later.iter().filter(|later| Call { size: first.size, ..later.call } == first).count()
}

/// Whether some chain of waits ends at a rank that neither NCCL nor its GPU holds up.
fn has_a_free_rank_at_a_root(component: &Component, waits: &Waits) -> bool {
    waits.roots().iter().any(|root| matches!(root, Root::Rank(member) if !component.ranks[*member].is_held()))
}
