//! Plays a job's work on imagined GPUs, and gives what its ranks would have recorded.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use rangeshim_protocol::times::{Extra, Header, LaunchKind, Sample, TransferEnds, WindowLaunch};
use rangeshim_protocol::{Call, KernelName, Op};

use crate::job::RankId;
use crate::times::{Activity, Timed, TracedKernel};

/// Each rank has a stream for compute, and one for the collectives that run beside it. Its place is also its pid.
pub struct PlayedJob {
    pub ranks: Vec<Timed>,
    /// How far each rank's stream for compute has got.
    pub now: Vec<i64>,
    /// How far each rank's stream for collectives has got.
    beside: Vec<i64>,
    /// For the members of each communicator, its id and the sequence number of its latest operation.
    pub sequences: BTreeMap<Vec<usize>, (u64, u64)>,
    /// The size of the calls that follow.
    pub size: u64,
    names: BTreeMap<&'static str, Arc<KernelName>>,
    /// How many launches the first rank had made when each step began.
    step_starts: Vec<u64>,
}

impl PlayedJob {
    /// Each rank is on a host of its own, whose clock is ahead by `skew_ns` times its place.
    pub fn new(ranks: usize, skew_ns: u64) -> PlayedJob {
        let timed = |place| Timed {
            rank: RankId { world: 0, number: place },
            header: Header {
                pid: place,
                host: format!("node{place}"),
                began: skew_ns * u64::from(place),
                ..Header::default()
            },
            activity: Some(Activity::default()),
            ..Timed::default()
        };
        PlayedJob {
            ranks: (0..ranks as u32).map(timed).collect(),
            now: vec![0; ranks],
            beside: vec![0; ranks],
            sequences: BTreeMap::new(),
            size: 8,
            names: BTreeMap::new(),
            step_starts: Vec::new(),
        }
    }

    pub fn activity(&mut self, rank: usize) -> &mut Activity {
        self.ranks[rank].activity.as_mut().unwrap()
    }

    pub fn idle(&mut self, rank: usize, time: i64) -> Range<i64> {
        self.now[rank] += time;
        self.now[rank] - time..self.now[rank]
    }

    pub fn compute(&mut self, rank: usize, name: &'static str, blocks: u64, time: i64) {
        let name = self.names.entry(name).or_insert_with(|| Arc::new(KernelName::new(name))).clone();
        let during = self.idle(rank, time);
        self.activity(rank).kernels.push(TracedKernel { name, blocks, is_replayed: false, during });
    }

    pub fn copy(&mut self, rank: usize, time: i64) {
        let during = self.idle(rank, time);
        self.activity(rank).copies.push(during);
    }

    fn record(&mut self, rank: usize, op: Op, members: &[usize], during: Range<i64>) {
        let ((comm_id, sequence), timed) = (self.sequences[members], &mut self.ranks[rank]);
        let call = Call { op, size: None, dtype: None, comm: comm_id as u32, nranks: members.len() as u32, peer: None };
        let kind = timed.kinds.iter().position(|kind| kind.call == call).unwrap_or_else(|| {
            let (kernel, site, choice) = Default::default();
            timed.kinds.push(LaunchKind {
                call,
                comm_id,
                calls: 1,
                mixed: false,
                uneven: false,
                graph: false,
                graph_kernels: 0,
                kernel,
                site,
                choice,
                polled: false,
                thread: 0,
            });
            timed.kinds.len() - 1
        });
        let launch = Some(WindowLaunch { number: timed.samples.len() as u64, thread: 0, from: 0, to: 0 });
        let transfers = Vec::from_iter(op.is_point_to_point().then_some(TransferEnds(0, 1, sequence)));
        let (start, time, extra) =
            (during.start, (during.end - during.start) as u64, Extra { launch, transfers, ..Extra::default() });
        timed.samples.push(Sample {
            layer: None,
            kind: kind as u32,
            sequence,
            start,
            time,
            size: Some(self.size),
            extra: Some(Box::new(extra)),
        });
    }

    fn number(&mut self, members: &[usize]) {
        let comms = self.sequences.len() as u64;
        self.sequences.entry(members.into()).or_insert((comms, 0)).1 += 1;
    }

    /// A collective that compute does not wait for until [`PlayedJob::join`].
    pub fn beside(&mut self, op: Op, members: &[usize], transfer: i64) {
        self.number(members);
        let starts: Vec<_> = members.iter().map(|rank| self.now[*rank].max(self.beside[*rank])).collect();
        let end = starts.iter().max().unwrap() + transfer;
        for (&rank, start) in members.iter().zip(starts) {
            self.record(rank, op, members, start..end);
            self.beside[rank] = end;
        }
    }

    pub fn join(&mut self, members: &[usize]) {
        members.iter().for_each(|rank| self.now[*rank] = self.now[*rank].max(self.beside[*rank]));
    }

    pub fn collective(&mut self, op: Op, members: &[usize], transfer: i64) {
        if members.len() > 1 {
            self.beside(op, members, transfer);
            self.join(members);
        }
    }

    /// A send that `is_buffered` ends whether or not its receive has begun.
    pub fn send(&mut self, from: usize, to: usize, transfer: i64, is_buffered: bool) {
        self.number(&[from, to]);
        let end = self.now[from].max(self.now[to]) + transfer;
        for (rank, op, end) in
            [(from, Op::Send, if is_buffered { self.now[from] + transfer } else { end }), (to, Op::Recv, end)]
        {
            self.record(rank, op, &[from, to], self.now[rank]..end);
            self.now[rank] = end;
        }
    }

    /// A send whose receive was posted at the time `posted`, on a stream of its own.
    pub fn send_to_posted(&mut self, from: usize, to: usize, transfer: i64, posted: i64) {
        let needed = std::mem::replace(&mut self.now[to], posted);
        self.send(from, to, transfer, false);
        self.now[to] = self.now[to].max(needed);
    }

    /// All ranks send to all others, each in one launch that ends after its own time of `transfers`.
    pub fn send_to_all(&mut self, transfers: &[i64]) {
        let (all, last) = (Vec::from_iter(0..self.ranks.len()), *self.now.iter().max().unwrap());
        self.number(&all);
        for (rank, transfer) in (0..).zip(transfers) {
            self.record(rank as usize, Op::Send, &all, self.now[rank as usize]..last + transfer);
            self.now[rank as usize] = last + transfer;
            let Sample { sequence, extra, .. } = self.ranks[rank as usize].samples.last_mut().unwrap();
            let peers = (0..all.len() as u32).filter(|peer| *peer != rank);
            extra.as_mut().unwrap().transfers = peers
                .flat_map(|peer| [TransferEnds(rank, peer, *sequence), TransferEnds(peer, rank, *sequence)])
                .collect();
        }
    }

    pub fn begin_step(&mut self) {
        self.step_starts.push(self.ranks[0].samples.len() as u64);
    }

    /// The numbers of the first rank's launches in each step.
    pub fn steps(&self) -> Vec<Range<u64>> {
        self.step_starts.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }
}
