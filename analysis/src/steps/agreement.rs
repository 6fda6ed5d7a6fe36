//! Makes the steps of ranks agree. A pipeline's last stage may do the same for each micro-batch and nothing else, so
//! that its own calls show no more than a micro-batch:
//!
//! ```text
//!           its own pattern                  transfers in it   multiple
//! stage 0   send send send allreduce         3                 1
//! stage 1   recv                             1                 3
//! ```
//!
//! Both ends make the same transfers in a real step, so three of stage 1's patterns are one step.

use std::collections::HashMap;

use rangeshim_protocol::Numbering;
use rangeshim_protocol::journal::Snapshot;
use rangeshim_timeline::Timeline;

/// The most rounds in which ranks lengthen their steps to agree with their peers'. A longer step spreads by one hop in
/// each round. Without a limit, steps whose counts of operations cannot agree would grow for ever.
const MOST_ROUNDS: usize = 64;

/// How many operations a rank makes in one repeat of its pattern of calls, for each sequence that it shares with peers,
/// such as a communicator's collectives or the sends from one rank to another.
pub type Traffic = HashMap<Numbering, usize>;

/// Counts the operations in one repeat of a rank's pattern of calls. Empty if its calls show no pattern. There is a
/// count for each sequence that the rank shares with peers, such as a communicator's collectives or the sends from one
/// rank to another.
pub fn traffic(timeline: &Timeline, journal: &Snapshot) -> Traffic {
    let mut traffic = Traffic::new();
    let Some(step) = &timeline.step else { return traffic };
    // Go through one repeat of the rank's pattern of calls: the first past warm-up.
    for operation in &timeline.operations[step.warm()..][..step.length()] {
        let comm = journal.comm(operation.call.comm);
        if let Some(numbering) = comm.and_then(|comm| Numbering::of(&operation.call, comm.id, comm.rank)) {
            *traffic.entry(numbering).or_default() += 1;
        }
    }
    traffic
}

/// For each rank, how many repeats of its own pattern of calls make one step of the job. Each entry of `ranks` counts
/// the operations in one repeat, for each sequence that the rank shares with peers (`numbering`), such as the sends
/// from one rank to another. In a whole step, those counts must be equal on all ranks that share the sequence.
///
/// If rank 0's pattern has 1 send to rank 1, and rank 1's has 4 receives from rank 0, the result is `[4, 1]`. All are 1
/// if the multiples are still growing after [`MOST_ROUNDS`].
pub fn multiples(ranks: &[Traffic]) -> Vec<usize> {
    let mut multiples = vec![1usize; ranks.len()];
    for _ in 0..MOST_ROUNDS {
        // For each communicator's collectives and each sender and receiver pair, find the most operations that any rank
        // now has in its step. A rank with fewer then lengthens its step to match, if a whole number of repeats does
        // that. Its peers may have to follow in the next round.
        let mut greatest = Traffic::new();
        for (traffic, multiple) in ranks.iter().zip(&multiples) {
            for (numbering, count) in traffic {
                let known = greatest.entry(*numbering).or_default();
                *known = count.saturating_mul(*multiple).max(*known);
            }
        }
        let raised = |(traffic, multiple): (&Traffic, &usize)| {
            let dividing = traffic.iter().filter(|(numbering, count)| greatest[numbering].is_multiple_of(**count));
            dividing.map(|(numbering, count)| greatest[numbering] / count).fold(*multiple, usize::max)
        };
        let next = Vec::from_iter(ranks.iter().zip(&multiples).map(raised));
        if next == multiples {
            return multiples;
        }
        multiples = next;
    }
    vec![1; ranks.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranks<const N: usize>(counts: [&[(u64, usize)]; N]) -> [Traffic; N] {
        counts.map(|own| own.iter().map(|&(comm, count)| (Numbering::Collectives { comm }, count)).collect())
    }

    #[test]
    fn the_longest_step_spreads_from_neighbour_to_neighbour() {
        assert_eq!(multiples(&ranks([&[(0, 6)], &[(0, 1), (1, 2)], &[(1, 2)], &[(9, 5)], &[]])), [1, 6, 6, 1, 1]);
    }

    #[test]
    fn counts_that_cannot_agree_change_nothing() {
        assert_eq!(multiples(&ranks([&[(0, 2), (1, 1)], &[(0, 1), (1, 2)]])), [1, 1]);
        assert_eq!(multiples(&ranks([&[(0, 3)], &[(0, 2)]])), [1, 1]);
    }
}
