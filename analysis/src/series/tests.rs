//! The rows of `rangeshim list` for made-up jobs.

use rangeshim_protocol::journal::{Details, Recent, Snapshot};
use rangeshim_protocol::{Call, Op};
use rangeshim_timeline::history::History;

use super::listing::Listing;
use crate::job::tests::{job, record};

const RANKS: u32 = 4;

/// The calls of one rank, on one communicator of all ranks.
#[derive(Default)]
struct Calls(Vec<Recent>);

impl Calls {
    fn add(&mut self, op: Op, size: u64, peer: Option<u32>, group: u16) {
        let number = self.0.len() as u64 + 1;
        let call = Call { op, size: Some(size), dtype: None, comm: 0, nranks: RANKS, peer };
        let details = Details { time: number * 1_000_000, group, ..Details::default() };
        self.0.push(Recent { number, call, sequence: 0, details, choice: None });
    }

    fn collective(&mut self, op: Op, size: u64) -> &mut Calls {
        self.add(op, size, None, 0);
        self
    }

    /// Makes `count` steps that each move 4,000 bytes.
    fn steps(&mut self, count: usize) -> &mut Calls {
        for _ in 0..count {
            self.collective(Op::AllGather, 3000).collective(Op::ReduceScatter, 1000);
        }
        self
    }
}

/// Lists a job whose first ranks have made these calls.
fn list(ranks: &[Calls]) -> Listing {
    let job = job((0..ranks.len() as u32).map(|rank| record(rank, Some(RANKS), &[(7, RANKS, rank)], 5)), &[]);
    let mut histories = Vec::new();
    for (rank, calls) in job.ranks().iter().zip(ranks) {
        let mut history = History::default();
        history.extend(Snapshot { recent: calls.0.clone(), ..rank.journal.clone() });
        histories.push(history);
    }
    Listing::new(&job, &Vec::from_iter(job.ranks().iter().zip(&histories)))
}

fn shares(listing: &Listing) -> Vec<(Op, f64)> {
    listing.series.iter().map(|series| (series.call.op, series.share)).collect()
}

#[test]
fn a_checkpoint_between_steps_has_its_share_of_the_bytes_and_start_up_and_shutdown_have_none() {
    let mut calls = Calls::default();
    calls.collective(Op::Broadcast, 900_000).steps(9).collective(Op::Gather, 40_000);
    calls.steps(5).collective(Op::Gather, 40_000).steps(8).collective(Op::Reduce, 500_000);
    // Two of the 22 steps are warm-up. The other 20 move 80,000 bytes, and so do the two checkpoints.
    let listing = list(&[calls]);
    assert_eq!(
        shares(&listing),
        [
            (Op::AllGather, 0.375),
            (Op::ReduceScatter, 0.125),
            (Op::Gather, 0.5),
            (Op::Broadcast, 0.0),
            (Op::Reduce, 0.0)
        ]
    );
    assert_eq!(listing.steps[0].share_outside, 0.5);
}

#[test]
fn an_evaluation_that_makes_a_call_of_the_step_adds_to_that_calls_share() {
    let mut calls = Calls::default();
    calls.steps(9);
    for _ in 0..4 {
        calls.collective(Op::AllGather, 3000);
    }
    calls.steps(15);
    // Past warm-up there are 22 steps, and the evaluation's 12,000 bytes.
    assert_eq!(shares(&list(&[calls])), [(Op::AllGather, 0.78), (Op::ReduceScatter, 0.22)]);
}

#[test]
fn with_no_step_a_share_is_of_all_bytes() {
    let mut calls = Calls::default();
    calls.collective(Op::Broadcast, 2000).steps(2);
    assert_eq!(shares(&list(&[calls])), [(Op::AllGather, 0.6), (Op::Broadcast, 0.2), (Op::ReduceScatter, 0.2)]);
}
