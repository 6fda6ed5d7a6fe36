//! Made-up jobs, and a plain imitation of their hosts and GPUs that leaves journals.

use std::collections::HashMap;
use std::time::Duration;

use rangeshim_protocol::journal::{Communicator, Details, Pause, Pulse, Recent, Snapshot, Streams};
use rangeshim_protocol::{Call, Dtype, Op};

use crate::analysis::hangs::member::{Life, Member};

/// One call. `group` is a place in `Job::groups`, and `peer` a rank of the world.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Act {
    pub op: Op,
    pub group: usize,
    pub size: u64,
    pub peer: Option<usize>,
}

/// The calls of one NCCL group, and the step that they are in. A host waits for its GPU between steps.
pub type Launch = (usize, Vec<Act>);

#[derive(Clone, Default)]
pub struct Job {
    pub groups: Vec<Vec<usize>>,
    /// For each way in which the world is cut into groups, how far apart their ranks are, and how many each has.
    pub cuts: Vec<(usize, usize)>,
    pub programs: Vec<Vec<Launch>>,
}

/// A group, a transfer's two ends, and the operation's number among those.
type Key = ((usize, Option<(usize, usize)>), u64);

impl Job {
    /// Its first group is the world.
    pub fn new(ranks: usize) -> Job {
        Job { groups: vec![(0..ranks).collect()], cuts: Vec::new(), programs: vec![Vec::new(); ranks] }
    }

    pub fn collective(&mut self, step: usize, op: Op, group: usize, size: u64) {
        for rank in &self.groups[group] {
            self.programs[*rank].push((step, vec![Act { op, group, size, peer: None }]));
        }
    }

    pub fn transfer(&mut self, step: usize, group: usize, (from, to): (usize, usize), size: u64) {
        self.programs[from].push((step, vec![Act { op: Op::Send, group, size, peer: Some(to) }]));
        self.programs[to].push((step, vec![Act { op: Op::Recv, group, size, peer: Some(from) }]));
    }

    pub fn exchange(&mut self, step: usize, group: usize, size: impl Fn(usize, usize) -> u64) {
        for &rank in &self.groups[group] {
            let both = |&peer: &usize| {
                [(Op::Send, size(rank, peer)), (Op::Recv, size(peer, rank))].map(|(op, size)| Act {
                    op,
                    group,
                    size,
                    peer: Some(peer),
                })
            };
            self.programs[rank].push((step, self.groups[group].iter().flat_map(both).collect()));
        }
    }

    fn keys(&self, rank: usize) -> Vec<Vec<Key>> {
        let mut counts = HashMap::new();
        let mut key = |act: &Act| {
            let link = (act.group, act.peer.map(|peer| if act.op == Op::Send { (rank, peer) } else { (peer, rank) }));
            let count = counts.entry((link, act.op == Op::Recv)).or_insert(0);
            *count += 1;
            (link, *count - 1)
        };
        self.programs[rank].iter().map(|(_, acts)| acts.iter().map(&mut key).collect()).collect()
    }

    /// Runs each host up to its launch in `stops` at most, until nothing moves. Returns the journals, and whether any
    /// GPU is still busy.
    pub fn run(&self, stops: &[usize]) -> (Vec<Member>, bool) {
        let ranks = 0..self.programs.len();
        let keys: Vec<_> = ranks.clone().map(|rank| self.keys(rank)).collect();
        let (mut started, mut ended) = (vec![0; ranks.len()], vec![0; ranks.len()]);
        let mut arrivals = HashMap::<Key, Vec<(Option<Op>, u64)>>::new();
        let mut has_moved = true;
        while std::mem::take(&mut has_moved) {
            for rank in ranks.clone() {
                let at = ended[rank];
                let Some((_, acts)) = self.programs[rank].get(at).filter(|_| at < stops[rank]) else { continue };
                for (act, key) in acts.iter().zip(&keys[rank][at]).filter(|_| started[rank] == at) {
                    arrivals.entry(*key).or_default().push((act.peer.is_none().then_some(act.op), act.size));
                    has_moved = true;
                }
                started[rank] = at + 1;
                let has_ended = |key @ ((group, ends), _): &Key| {
                    let (all, needed) = (&arrivals[key], ends.map_or(self.groups[*group].len(), |_| 2));
                    all.len() == needed && all.iter().all(|it| *it == all[0])
                };
                if keys[rank][at].iter().all(has_ended) {
                    (ended[rank], has_moved) = (at + 1, true);
                }
            }
        }
        let made = |rank: usize| {
            let program = &self.programs[rank];
            let step = program.get(ended[rank]).map_or(usize::MAX, |(step, _)| *step);
            program.iter().take(stops[rank]).take_while(|(its, _)| *its <= step).count()
        };
        let member = |rank| self.member(rank, &keys[rank][..made(rank)], made(rank) > ended[rank]);
        (ranks.clone().map(member).collect(), ranks.into_iter().any(|rank| made(rank) > ended[rank]))
    }

    fn member(&self, rank: usize, keys: &[Vec<Key>], is_busy: bool) -> Member {
        let mut journal = Snapshot::default();
        (journal.identity.rank, journal.identity.world_size) = (rank as u32, Some(self.programs.len() as u32));
        let place =
            |group: usize, rank: usize| self.groups[group].iter().position(|it| *it == rank).map(|it| it as u32);
        for (group, own) in (0..self.groups.len()).filter_map(|group| Some((group, place(group, rank)?))) {
            let (index, id, nranks) = (group as u32, 100 + group as u64, self.groups[group].len() as u32);
            journal.comms.push(Communicator {
                index,
                name: None,
                id,
                nranks,
                rank: own,
                ended: false,
                collectives: 0,
                latest: None,
            });
        }
        for (at, ((_, acts), keys)) in self.programs[rank].iter().zip(keys).enumerate() {
            for (act, (_, sequence)) in acts.iter().zip(keys) {
                let comm = journal.comms.iter_mut().find(|comm| comm.index == act.group as u32).unwrap();
                comm.collectives += u64::from(act.peer.is_none());
                let (size, peer) = (Some(act.size), act.peer.and_then(|peer| place(act.group, peer)));
                let call =
                    Call { op: act.op, size, dtype: Dtype::from_nccl(7), comm: comm.index, nranks: comm.nranks, peer };
                let group = if acts.len() > 1 { 1 + at as u16 } else { 0 };
                let details = Details { time: 1, stream: 5, group, lane: act.group as u16, ..Details::default() };
                journal.logged_calls += 1;
                journal.recent.push(Recent {
                    number: journal.logged_calls,
                    call,
                    sequence: *sequence,
                    details,
                    choice: None,
                });
            }
        }
        let streams = if is_busy { Streams::Busy } else { Streams::Idle };
        let pause = Some(Pause { length: Duration::from_secs(9), streams, ..Pause::default() });
        journal.pulse = Pulse { clock: 1, pause, ..Pulse::default() };
        Member { journal, life: Life::Alive }
    }
}
