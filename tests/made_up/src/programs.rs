//! A job as a list of NCCL calls for each rank, and a plain imitation of the hosts and GPUs that run it.
//!
//! Ranks are known here by their places in the job. A rank's journal has its place for a pid.

use std::collections::HashMap;
use std::time::Duration;

use rangeshim_protocol::journal::{Communicator, Details, Identity, Pause, Pulse, Recent, Snapshot, Streams};
use rangeshim_protocol::{Call, Dtype, Op};

/// The stop of a rank that goes on for as long as it can.
pub const NEVER: usize = usize::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PlannedCall {
    pub op: Op,
    /// A place in [`MadeUpJob::groups`].
    pub group: usize,
    pub size: u64,
    /// The other end of a send or a receive, as its place in the job.
    pub peer: Option<usize>,
}

/// The calls of one NCCL group. A host waits for its GPU between steps.
#[derive(Clone)]
pub struct PlannedLaunch {
    pub step: usize,
    pub calls: Vec<PlannedCall>,
}

#[derive(Clone, Default)]
pub struct MadeUpJob {
    /// The members of each communicator. The first has all ranks.
    pub groups: Vec<Vec<usize>>,
    /// For each way in which all ranks are cut into groups, how far apart a group's ranks are, and how many it has.
    pub cuts: Vec<(usize, usize)>,
    pub programs: Vec<Vec<PlannedLaunch>>,
    /// The number and the size of world that each rank's launcher has given it.
    pub identities: Vec<Identity>,
}

/// Where a job has got to when nothing moves any more.
pub struct Outcome {
    pub journals: Vec<Snapshot>,
    pub is_a_gpu_busy: bool,
}

/// Equal for the calls that must meet.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Meeting {
    group: usize,
    /// The sender and the receiver of a transfer.
    ends: Option<(usize, usize)>,
    sequence: u64,
}

impl MadeUpJob {
    /// One world of ranks that have no calls yet.
    pub fn new(ranks: usize) -> MadeUpJob {
        let identity = |rank| Identity { rank, world_size: Some(ranks as u32), ..Identity::default() };
        MadeUpJob {
            groups: vec![(0..ranks).collect()],
            cuts: Vec::new(),
            programs: vec![Vec::new(); ranks],
            identities: (0..ranks as u32).map(identity).collect(),
        }
    }

    /// A job in which all ranks make one all-reduce in each of its steps.
    pub fn of_all_reduces(ranks: usize, steps: usize) -> MadeUpJob {
        let mut job = MadeUpJob::new(ranks);
        (0..steps).for_each(|step| job.collective(step, Op::AllReduce, 0, 64));
        job
    }

    pub fn collective(&mut self, step: usize, op: Op, group: usize, size: u64) {
        for rank in &self.groups[group] {
            self.programs[*rank].push(PlannedLaunch { step, calls: vec![PlannedCall { op, group, size, peer: None }] });
        }
    }

    pub fn transfer(&mut self, step: usize, group: usize, from: usize, to: usize, size: u64) {
        for (rank, op, peer) in [(from, Op::Send, to), (to, Op::Recv, from)] {
            let calls = vec![PlannedCall { op, group, size, peer: Some(peer) }];
            self.programs[rank].push(PlannedLaunch { step, calls });
        }
    }

    /// Each member of `group` sends `size(from, to)` bytes to each, in one NCCL group.
    pub fn exchange(&mut self, step: usize, group: usize, size: impl Fn(usize, usize) -> u64) {
        for &rank in &self.groups[group] {
            let mut calls = Vec::new();
            for &peer in &self.groups[group] {
                calls.push(PlannedCall { op: Op::Send, group, size: size(rank, peer), peer: Some(peer) });
                calls.push(PlannedCall { op: Op::Recv, group, size: size(peer, rank), peer: Some(peer) });
            }
            self.programs[rank].push(PlannedLaunch { step, calls });
        }
    }

    /// The meeting of each call in each launch of `rank`.
    fn meetings(&self, rank: usize) -> Vec<Vec<Meeting>> {
        let mut counts = HashMap::new();
        let mut meeting_of = |call: &PlannedCall| {
            let ends = call.peer.map(|peer| if call.op == Op::Send { (rank, peer) } else { (peer, rank) });
            let count = counts.entry((call.group, ends, call.op == Op::Recv)).or_insert(0);
            *count += 1;
            Meeting { group: call.group, ends, sequence: *count - 1 }
        };
        self.programs[rank].iter().map(|launch| launch.calls.iter().map(&mut meeting_of).collect()).collect()
    }

    /// Runs the job until nothing moves. Each host stops before its launch number `stops[rank]`.
    pub fn run(&self, stops: &[usize]) -> Outcome {
        let meetings = Vec::from_iter((0..self.programs.len()).map(|rank| self.meetings(rank)));
        let ended = self.launches_that_end(&meetings, stops);
        let mut outcome = Outcome { journals: Vec::new(), is_a_gpu_busy: false };
        for (rank, program) in self.programs.iter().enumerate() {
            // A host has made all the launches of the step that its GPU is in.
            let step = program.get(ended[rank]).map_or(usize::MAX, |launch| launch.step);
            let made = program.iter().take(stops[rank]).take_while(|launch| launch.step <= step).count();
            let is_busy = made > ended[rank];
            outcome.is_a_gpu_busy |= is_busy;
            outcome.journals.push(self.journal(rank, &meetings[rank][..made], is_busy));
        }
        outcome
    }

    /// How many launches each rank's GPU gets through. A launch ends once all its meetings are complete and agree.
    fn launches_that_end(&self, meetings: &[Vec<Vec<Meeting>>], stops: &[usize]) -> Vec<usize> {
        let mut started = vec![0; self.programs.len()];
        let mut ended = vec![0; self.programs.len()];
        let mut arrivals = HashMap::<Meeting, Vec<(Option<Op>, u64)>>::new();
        let mut has_moved = true;
        while std::mem::take(&mut has_moved) {
            for (rank, program) in self.programs.iter().enumerate() {
                let at = ended[rank];
                if at >= program.len().min(stops[rank]) {
                    continue;
                }
                if started[rank] == at {
                    for (call, meeting) in program[at].calls.iter().zip(&meetings[rank][at]) {
                        arrivals.entry(*meeting).or_default().push((call.peer.is_none().then_some(call.op), call.size));
                    }
                    started[rank] = at + 1;
                    has_moved = true;
                }
                let is_complete = |meeting: &Meeting| {
                    let arrived = &arrivals[meeting];
                    let needed = if meeting.ends.is_some() { 2 } else { self.groups[meeting.group].len() };
                    arrived.len() == needed && arrived.iter().all(|call| *call == arrived[0])
                };
                if meetings[rank][at].iter().all(is_complete) {
                    ended[rank] = at + 1;
                    has_moved = true;
                }
            }
        }
        ended
    }

    /// The journal of `rank`, which has made the launches of `meetings` and then no call for 9 seconds.
    fn journal(&self, rank: usize, meetings: &[Vec<Meeting>], is_busy: bool) -> Snapshot {
        let mut journal = Snapshot { identity: self.identities[rank].clone(), ..Snapshot::default() };
        journal.origin.pid = rank as u32;
        let place_in = |group: usize, rank: usize| Some(self.groups[group].iter().position(|it| *it == rank)? as u32);
        for (group, members) in self.groups.iter().enumerate() {
            journal.comms.extend(place_in(group, rank).map(|place| Communicator {
                index: group as u32,
                name: None,
                id: 100 + group as u64,
                nranks: members.len() as u32,
                rank: place,
                ended: false,
                queue_family: None,
                latest_comm_call: None,
                latest_split: None,
                collectives: 0,
                latest: None,
            }));
        }
        for (at, (launch, meetings)) in self.programs[rank].iter().zip(meetings).enumerate() {
            for (planned, meeting) in launch.calls.iter().zip(meetings) {
                let comm = journal.comms.iter_mut().find(|comm| comm.index == planned.group as u32).unwrap();
                comm.collectives += u64::from(planned.peer.is_none());
                let call = Call {
                    op: planned.op,
                    size: Some(planned.size),
                    dtype: Dtype::from_nccl(7),
                    comm: comm.index,
                    nranks: comm.nranks,
                    peer: planned.peer.and_then(|peer| place_in(planned.group, peer)),
                };
                let group = if launch.calls.len() > 1 { 1 + at as u16 } else { 0 };
                let details = Details { time: 1, stream: 5, group, lane: planned.group as u16, ..Details::default() };
                journal.logged_calls += 1;
                let number = journal.logged_calls;
                journal.recent.push(Recent { number, call, sequence: meeting.sequence, details, choice: None });
            }
        }
        let streams = if is_busy { Streams::Busy } else { Streams::Idle };
        let pause = Some(Pause { length: Duration::from_secs(9), streams, ..Pause::default() });
        journal.pulse = Pulse { clock: 1, pause, ..Pulse::default() };
        journal
    }
}
