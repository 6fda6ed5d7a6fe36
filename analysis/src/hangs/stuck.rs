//! Assigns blame among ranks that NCCL or their GPUs hold up, although no peer's call is missing.

use std::collections::{BTreeMap, BTreeSet};

use rangeshim_protocol::journal::{Communicator, LatestCommCall, Streams};
use rangeshim_protocol::life::Life;

use super::component::Component;
use super::disagreements::Blame;
use super::verdict::{Reason, StuckAdvice, WaitedIn};
use super::waits::Waits;
use crate::job::Rank;
use crate::thresholds::LONGEST_SET_UP;

/// Whether the ranks `inside_nccl` may only be making a communicator or its connections, or may have been when the job
/// was ended. Time counts from the last one's arrival. If only some of them are frozen or dead, more time will not help.
pub fn may_be_setting_up(component: &Component, inside_nccl: &[usize]) -> bool {
    let ranks = || inside_nccl.iter().map(|member| component.ranks[*member]);
    let share_one_fate = ranks().all(|rank| rank.life == Life::Alive) || ranks().all(|rank| rank.life.has_ended());
    share_one_fate && ranks().any(|rank| rank.pause().is_none_or(|pause| pause.length < LONGEST_SET_UP))
}

/// The call that manages a communicator and holds `rank` up, unless that call only waits for the rank's GPU.
pub fn comm_call_holding(rank: &Rank) -> Option<(&Communicator, LatestCommCall)> {
    let is_gpu_busy = rank.pause().is_some_and(|pause| pause.streams == Streams::Busy);
    rank.overdue_comm_calls().find(|(_, latest)| latest.is_held_by_a_graph || !is_gpu_busy)
}

/// The blame for the ranks `stuck` in calls that manage communicators, once for each kind of call. Each comes with its
/// ranks.
pub fn in_comm_calls(component: &Component, stuck: &[usize]) -> Vec<(Vec<usize>, Blame)> {
    let mut alike = BTreeMap::<_, Vec<(usize, &Communicator)>>::new();
    for &member in stuck {
        if let Some((comm, latest)) = comm_call_holding(component.ranks[member]) {
            alike.entry((latest.call, latest.is_held_by_a_graph)).or_default().push((member, comm));
        }
    }
    let mut blames = Vec::new();
    for ((call, is_held_by_a_graph), seats) in alike {
        let members = Vec::from_iter(seats.iter().map(|(member, _)| *member));
        let (first, comm) = seats[0];
        let group = component.job.group_by_id(component.ranks[first].id, comm.id).cloned();
        // With no graph to explain the hang, its ranks stand out only if all their peers are in sight and most are
        // free.
        let sees_all_peers = group.as_ref().is_some_and(|group| group.seen.len() >= comm.nranks as usize);
        let stands_out = is_held_by_a_graph || (sees_all_peers && 2 * members.len() <= comm.nranks as usize);
        let culprits = if stands_out { members.clone() } else { Vec::new() };
        let waited_in = WaitedIn::CommCall { call, group };
        let reason = Reason::StuckInCommCall { ranks: component.ids(&members), waited_in, is_held_by_a_graph };
        blames.push((members, Blame { culprits, reason }));
    }
    blames
}

/// Whether a rank that is still making calls has made its latest on the same communicator as one of the `stuck` ranks.
/// It may have yet to launch that call, as when it has only just been frozen inside it.
pub fn may_await_a_launch(component: &Component, stuck: &[usize]) -> bool {
    let latest_comm = |rank: &Rank| Some(rank.journal.comm(rank.journal.recent.last()?.call.comm)?.id);
    let of_the_stuck = BTreeSet::from_iter(stuck.iter().filter_map(|member| latest_comm(component.ranks[*member])));
    let moving = component.ranks.iter().filter(|rank| !rank.is_at_rest());
    moving.filter_map(|rank| latest_comm(rank)).any(|id| of_the_stuck.contains(&id))
}

/// The blame for the ranks `stuck` in their work. Each is held either `inside_nccl`, in a host call that does not
/// return, or `on_the_gpu`, by a stream that does not finish. `culprits` stays empty unless something sets some ranks
/// apart, and `advice` tells the user what to suspect.
pub fn in_their_work(component: &Component, waits: &Waits, stuck: &[usize]) -> Blame {
    let (inside_nccl, on_the_gpu): (Vec<_>, Vec<_>) =
        stuck.iter().copied().partition(|member| component.ranks[*member].is_inside_nccl());
    // Another world that goes on working, such as a trainer's inference server, has no part in this hang.
    let worlds = BTreeSet::from_iter(stuck.iter().map(|member| component.ranks[*member].id.world));
    let has_a_part = |member: &usize| {
        let rank = component.ranks[*member];
        worlds.contains(&rank.id.world) || rank.is_at_rest()
    };
    let all = Vec::from_iter(component.members().filter(has_a_part));
    // Whether any rank waits for a call from one of the `stuck` ranks. If none does, the report can add that all ranks
    // have made their calls.
    let are_awaited = stuck.iter().any(|member| waits.is_awaited(*member));
    let mut advice = if are_awaited { StuckAdvice::Hardware } else { StuckAdvice::HardwareWithAllPresent };
    // If most ranks are held up on their GPUs and the remaining few wait for them, that majority is not blamed for the
    // hang. The few only seem to have got further: they may be held up at the same point, or have made one call too
    // many.
    let is_a_waited_for_majority = are_awaited && 2 * stuck.len() > all.len();
    let is_free = |member: &&usize| stuck.binary_search(member).is_err() && waits.holding(**member).next().is_none();
    let free = Vec::from_iter(all.iter().filter(is_free).copied());
    let mut culprits = Vec::new();
    if lack_a_peers_journal(component, stuck) {
        // The stuck ranks may be waiting for a peer that has no journal file, so nobody is blamed.
        advice = StuckAdvice::UnseenPeer;
    } else if !inside_nccl.is_empty() && !on_the_gpu.is_empty() {
        // A rank whose NCCL call has not returned has launched no kernel, so its peers' kernels wait for that rank.
        culprits.clone_from(&inside_nccl);
    } else if stuck.len() < all.len() && on_the_gpu.is_empty() {
        // Only some ranks are held up, and all of those inside NCCL calls that do not return. They may be creating a
        // communicator that their journals do not show, so nobody is blamed.
        advice = StuckAdvice::UnseenCommunicator;
    } else if !free.is_empty() {
        // A kernel that we do not know may wait for the ranks that nothing holds up, and the stuck ones would then be
        // their victims.
        advice = StuckAdvice::UnknownKernel { free: component.ids(&free) };
    } else if stuck.len() < all.len() && !is_a_waited_for_majority {
        // Only some ranks are held up, and all of those by GPU work that does not finish. Blame them, since their GPUs
        // or links are the likely fault.
        culprits = stuck.to_vec();
    }
    if may_be_setting_up(component, &inside_nccl) && !matches!(advice, StuckAdvice::UnseenPeer) {
        advice = StuckAdvice::MayBeConnecting;
    }
    let reason =
        Reason::Stuck { inside_nccl: component.ids(&inside_nccl), on_the_gpu: component.ids(&on_the_gpu), advice };
    Blame { culprits, reason }
}

/// Whether one of the ranks `members` still uses a communicator that has a rank whose journal file is missing. That
/// rank may only be at work on something else, so waiting for it need not be a hang.
pub fn lack_a_peers_journal(component: &Component, members: &[usize]) -> bool {
    members.iter().map(|member| component.ranks[*member]).any(|rank| {
        rank.journal.all_comms().any(|comm| {
            let seen = component.job.group_by_id(rank.id, comm.id).map_or(0, |group| group.seen.len());
            // A peer that is not seen in `comm` may still have a journal file, which had no room to record `comm`.
            // So also require proof that some file is missing: `comm` has more ranks than all connected ranks with
            // a journal, or the launcher of `rank` has started more ranks than have left a journal.
            let are_journals_missing =
                comm.nranks as usize > component.ranks.len() || component.lacks_ranks_of_the_world_of(rank);
            seen < comm.nranks as usize && are_journals_missing && !rank.has_left(comm)
        })
    })
}
