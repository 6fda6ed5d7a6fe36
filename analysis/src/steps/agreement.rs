//! Makes the steps of ranks agree. A pipeline's last stage may do the same for each micro-batch and nothing else, so
//! that its own calls show no step; but its neighbour sends it so many micro-batches in each of its own.

use std::collections::HashMap;

use rangeshim_protocol::journal::Snapshot;
use rangeshim_timeline::Timeline;

use super::links::Link;

/// A rank's operations in one of its steps.
pub type Traffic = HashMap<Link, usize>;

pub fn traffic(timeline: &Timeline, journal: &Snapshot) -> Traffic {
    let mut traffic = Traffic::new();
    let Some(step) = &timeline.step else { return traffic };
    for operation in &timeline.operations[step.warm()..][..step.length()] {
        let Some(link) = journal.comm(operation.call.comm).and_then(|comm| Link::of(&operation.call, comm)) else {
            continue;
        };
        *traffic.entry(link).or_default() += 1;
    }
    traffic
}

/// For each rank, how many of the steps that it shows by itself make one of the job's.
pub fn multiples(ranks: &[Traffic]) -> Vec<usize> {
    /// Links are followed no further than this, since counts that disagree could grow for ever.
    const FURTHEST: usize = 64;
    let mut multiples = vec![1usize; ranks.len()];
    for _ in 0..FURTHEST {
        let mut most = Traffic::new();
        for (link, count) in ranks
            .iter()
            .zip(&multiples)
            .flat_map(|(own, times)| own.iter().map(|(link, count)| (*link, count.saturating_mul(*times))))
        {
            most.entry(link).and_modify(|known| *known = count.max(*known)).or_insert(count);
        }
        let needed = |own: &Traffic| {
            own.iter()
                .filter(|(link, count)| most[link].is_multiple_of(**count))
                .map(|(link, count)| most[link] / count)
                .max()
        };
        let next: Vec<_> =
            ranks.iter().zip(&multiples).map(|(own, times)| needed(own).unwrap_or(1).max(*times)).collect();
        if std::mem::replace(&mut multiples, next) == multiples {
            return multiples;
        }
    }
    vec![1; ranks.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranks<const N: usize>(counts: [&[(u64, usize)]; N]) -> [Traffic; N] {
        counts.map(|own| own.iter().map(|(comm, count)| (Link::Collectives(*comm), *count)).collect())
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
