//! Why a rank made fewer ranges than it was asked for (rule 9). The library says this as the job
//! ends, and the commands say it from the journal.

use crate::Selection;
use crate::journal::Snapshot;
use crate::spelling::counted;

/// Distinct calls that an explanation lists.
const SHOWN: usize = 6;

/// A sentence for each selector that fell short on this rank.
pub fn explain(journal: &Snapshot) -> Vec<String> {
    let rank = journal.identity.rank;
    let mut reasons = Vec::new();
    for progress in &journal.selectors {
        let Ok(selection) = progress.selector.parse::<Selection>() else { continue };
        let (text, selector) = (&progress.selector, &selection.selectors()[0]);
        if progress.ranges >= selector.count.unwrap_or(1) {
            continue;
        }
        let matches = counted(progress.matches, "call", "calls");
        reasons.push(if progress.matches == 0 {
            format!("`{text}` matched nothing on rank {rank}: {}", seen_instead(journal))
        } else if progress.matches <= selector.skip {
            let most = progress.matches - 1;
            format!("`{text}` matched only {matches} on rank {rank}, and skips them all; use skip={most} or less")
        } else if progress.ranges == 0 {
            format!("`{text}` matched {matches} on rank {rank}, but none of them could be given a range")
        } else {
            let (made, wanted) = (progress.ranges, selector.count.unwrap_or(1));
            format!("`{text}` made only {made} of {wanted} ranges on rank {rank}, where it matched {matches}")
        });
    }
    reasons
}

fn seen_instead(journal: &Snapshot) -> String {
    let shown = journal.tallies.iter().take(SHOWN);
    let calls: Vec<_> =
        shown.map(|tally| format!("{} ({})", tally.call, counted(tally.calls, "call", "calls"))).collect();
    let mut text = match journal.tallies.len() {
        0 => "it ran no NCCL operation".to_owned(),
        1..=SHOWN => format!("it ran {}", calls.join(", ")),
        all => format!("it ran {} and {} more kinds", calls.join(", "), all - SHOWN),
    };
    if !journal.comms.is_empty() && journal.comms.iter().all(|comm| comm.nranks <= 1) {
        text += ". Every communicator had one rank, where frameworks skip their collectives: run 2 ranks or more";
    }
    if journal.captured != 0 {
        let captured = counted(journal.captured, "call was", "calls were");
        text += &format!(". {captured} captured into CUDA graphs, whose replays get no range: turn graphs off");
    }
    text
}
