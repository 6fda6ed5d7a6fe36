//! The rows of `rangeshim list` for made-up jobs.

use rangeshim_made_up::Random;
use rangeshim_protocol::journal::{Details, Recent, Snapshot};
use rangeshim_protocol::{Call, Op};
use rangeshim_timeline::history::History;

use super::listing::Listing;
use crate::job::tests::{job, record};

const RANKS: u32 = 4;

/// How many bytes each rank sends to each.
type Routes = [[u64; RANKS as usize]; RANKS as usize];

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

    /// Makes the all-to-all in which each rank sends `bytes[from][to]`, as `rank` does if it leaves out empty
    /// transfers.
    fn exchange(&mut self, rank: usize, bytes: &Routes) -> &mut Calls {
        let group = self.0.len() as u16 + 1;
        for (peer, of_peer) in bytes.iter().enumerate() {
            for (op, size) in [(Op::Send, bytes[rank][peer]), (Op::Recv, of_peer[rank])] {
                if size != 0 {
                    self.add(op, size, Some(peer as u32), group);
                }
            }
        }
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
        let mut history = History::with_routed_exchanges();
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

/// The calls of a job with 30 steps of two exchanges and an all-reduce. Half of the transfers between ranks are empty.
fn experts(seed: u32) -> Vec<Calls> {
    let mut random = Random::new(seed);
    let mut ranks = Vec::from_iter((0..RANKS).map(|_| Calls::default()));
    for _ in 0..30 {
        let mut bytes =
            |is_own: bool| if is_own || random.below(2) == 0 { 100 * (1 + random.below(20) as u64) } else { 0 };
        let there: Routes = std::array::from_fn(|from| std::array::from_fn(|to| bytes(from == to)));
        let back: Routes = std::array::from_fn(|from| std::array::from_fn(|to| there[to][from]));
        for (rank, calls) in ranks.iter_mut().enumerate() {
            calls.exchange(rank, &there).exchange(rank, &back).collective(Op::AllReduce, 500);
        }
    }
    ranks
}

#[test]
fn experts_that_leave_out_empty_transfers_have_one_row_and_one_step_for_all_ranks() {
    for seed in 0..20 {
        let ranks = experts(seed);
        let listing = list(&ranks);
        // A call of the first step may have a size like no later one's. It is then listed as start-up, with no share.
        let past_warm_up = listing.series.iter().filter(|it| it.share > 0.0);
        let rows = Vec::from_iter(past_warm_up.map(|it| (it.call.op, it.per_step, it.ranks.len())));
        assert_eq!(rows, [(Op::AllToAllV, Some(2), 4), (Op::AllReduce, Some(1), 4)], "seed {seed}");
        assert_eq!(Vec::from_iter(listing.steps.iter().map(|it| (it.repeats, it.ranks.len()))), [(30, 4)]);
        // The selector skips rank 0's transfers up to its second all-reduce, which ends the warm-up.
        let end_of_warm_up = ranks[0].0.iter().filter(|it| it.call.op == Op::AllReduce).nth(1).unwrap().number;
        let expected = format!("op=send+recv,nranks=4,comm=0,skip={}", end_of_warm_up - 2);
        assert_eq!(listing.series[0].selector.to_string(), expected);
    }
}
