//! Finds which request a report is about: the one that the job has adopted last. A request is a profiling policy (what
//! to measure, and on which ranks) that a process has taken up.
//!
//! A policy's serial number is the time on whichever machine wrote it, so serial numbers have no order. Each process
//! counts the requests that it adopts, and that count, the ordinal, decides:
//!
//! ```text
//!          ordinal 1    ordinal 2
//! rank 0   serial 900   serial 400    has noticed the new policy
//! rank 1   serial 900                 has not yet
//! ```
//!
//! Here 400 is the latest, and what rank 1 still records for 900 is left out.

use std::collections::{BTreeMap, HashSet};

use rangeshim_protocol::request::Request;

use crate::job::{Job, RankId};

pub struct LatestRequest {
    pub request: Request,
    /// The last profiling request that each rank is known to have adopted.
    of_ranks: BTreeMap<RankId, Request>,
}

impl LatestRequest {
    /// Finds the profiling request that the job has adopted last. `of_results` are the requests named in result files
    /// (times, traced windows and counters), each with the rank that wrote the file. Those can be newer than the
    /// journals of `job`, which are copied to a network file system only now and then.
    pub fn find(job: &Job, of_results: impl Iterator<Item = (RankId, Request)>) -> LatestRequest {
        let ranks = job.ranks();
        let known = Vec::from_iter(ranks.iter().map(|rank| (rank.id, rank.journal.request)).chain(of_results));
        // Find the last profiling request that each rank has adopted. That is the one with the highest `ordinal`, a
        // count that each process keeps of its requests.
        let mut of_ranks = BTreeMap::<RankId, Request>::new();
        for &(rank, request) in &known {
            let last = of_ranks.entry(rank).or_insert(request);
            if request.ordinal > last.ordinal {
                *last = request;
            }
        }
        // Collect the profiling requests that some rank has since replaced with another. Those are old, since no rank
        // goes back to an earlier request. Comparing `ordinal` between ranks would not show that: a process that
        // started late has counted fewer requests.
        let left_behind = known.iter().filter(|(rank, request)| request.serial != of_ranks[rank].serial);
        let left_behind: HashSet<_> = left_behind.map(|(_, request)| request.serial).collect();
        let running: HashSet<_> = ranks.iter().filter(|rank| rank.life.is_running()).map(|rank| rank.id).collect();
        // A sort key for the ranks' last profiling requests, which is greatest for the one that counts as the job's
        // latest. Earlier fields of the tuple take priority.
        let recency = |(rank, request): &(&RankId, &Request)| {
            let was_made = request.ordinal != 0;
            // A restarted process counts its profiling requests from 1 again. So a rank of the job's latest attempt
            // wins over a rank that a restart has replaced, even if that one has the higher `ordinal`.
            let is_of_the_latest_attempt = !job.is_replaced(**rank);
            (
                was_made,
                is_of_the_latest_attempt,
                running.contains(rank),
                !left_behind.contains(&request.serial),
                request.ordinal,
            )
        };
        let request = of_ranks.iter().max_by_key(recency).map(|(_, request)| *request).unwrap_or_default();
        LatestRequest { request, of_ranks }
    }

    /// Makes `request` the latest, when it lies in the policy file of a running job and no rank has adopted it yet.
    pub fn unnoticed(request: Request) -> LatestRequest {
        LatestRequest { request, of_ranks: BTreeMap::new() }
    }

    /// Whether a result that `rank` has recorded for `request` belongs to the latest profiling request. Ordinals are
    /// compared too, since a policy file that is copied into place twice has one serial number but makes two requests.
    pub fn is_answered_by(&self, rank: RankId, request: Request) -> bool {
        let is_its_last = self.of_ranks.get(&rank).is_some_and(|last| last.ordinal == request.ordinal);
        is_its_last && request.serial == self.request.serial
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::job::tests::{job, one_of_a_pair, record};

    #[test]
    fn the_latest_request_is_the_one_adopted_last_whatever_the_serial_numbers_say() {
        let request = |serial, ordinal| Request { serial, ordinal, kind: None };
        let mut records = [0, 1].map(|number| one_of_a_pair(number, 2, 7, 5));
        records.iter_mut().for_each(|record| record.journal.request = request(900, 1));
        let job = job(records, &[]);
        let [first, second] = [0, 1].map(|number| RankId { world: 0, number });

        let latest = LatestRequest::find(&job, [(first, request(400, 2))].into_iter());
        let results = [(first, request(400, 2)), (first, request(900, 1)), (second, request(900, 1))];
        assert_eq!(results.map(|(rank, request)| latest.is_answered_by(rank, request)), [true, false, false]);

        let latest = LatestRequest::find(&job, [(first, request(900, 3))].into_iter());
        assert_eq!([1, 3].map(|ordinal| latest.is_answered_by(first, request(900, ordinal))), [false, true]);
    }

    #[test]
    fn the_request_of_a_restart_is_the_latest_although_the_attempt_before_had_counted_further() {
        let mut records = [record(0, Some(1), &[], 5), record(0, Some(1), &[], 50)];
        records[0].journal.request = Request { serial: 900, ordinal: 2, kind: None };
        records[1].journal.request = Request { serial: 400, ordinal: 1, kind: None };
        assert_eq!(LatestRequest::find(&job(records, &[0, 1]), [].into_iter()).request.serial, 400);
    }
}
