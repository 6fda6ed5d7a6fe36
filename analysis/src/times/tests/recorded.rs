//! Hands a played job to [`study`] as the command hands it a run directory.

use std::collections::BTreeMap;

use rangeshim_protocol::journal::{Communicator, Identity, Snapshot};
use rangeshim_protocol::life::Life;
use rangeshim_protocol::trace::Window;

use super::job::PlayedJob;
use crate::job::{Job, Rank, RankId, RankRecord};
use crate::times::{Recordings, Timed, TimedRanks, TimesResult, Untraced, study};

/// What a played job has left: its ranks' journals and times, and one window over all its steps.
pub struct RecordedJob {
    pub journals: Vec<Snapshot>,
    times: Vec<Timed>,
    window: Window,
}

impl RecordedJob {
    /// The ranks are one world, until the caller gives their journals other identities.
    pub fn of(played: &PlayedJob) -> RecordedJob {
        let journal = |(place, timed): (usize, &Timed)| {
            let identity = Identity { rank: place as u32, ..Identity::default() };
            let mut journal = Snapshot { identity, untallied: timed.samples.len() as u64, ..Snapshot::default() };
            journal.origin.host = timed.header.host.clone();
            journal.origin.pid = timed.header.pid;
            for (members, &(id, _)) in &played.sequences {
                let Some(rank) = members.iter().position(|member| *member == place) else { continue };
                journal.comms.push(Communicator {
                    index: id as u32,
                    name: None,
                    id,
                    nranks: members.len() as u32,
                    rank: rank as u32,
                    ended: false,
                    queue_family: None,
                    latest_comm_call: None,
                    latest_split: None,
                    collectives: 0,
                    latest: None,
                });
            }
            journal
        };
        let leader = &played.ranks[0].header;
        let window = Window {
            host: leader.host.clone(),
            pid: leader.pid,
            number: 1,
            wanted: 3,
            steps: played.steps(),
            is_settled: true,
            ..Window::default()
        };
        RecordedJob {
            journals: played.ranks.iter().enumerate().map(journal).collect(),
            times: played.ranks.clone(),
            window,
        }
    }

    pub fn without_traces(mut self) -> RecordedJob {
        self.times.iter_mut().for_each(|timed| timed.activity = None);
        self
    }

    pub fn study(mut self) -> (Job, TimesResult) {
        let ended = |journal| RankRecord { journal, life: Life::Exited, file: Default::default() };
        let job = Job::new(self.journals.into_iter().map(ended).collect());
        for rank in job.ranks() {
            self.times[rank.journal.origin.pid as usize].rank = rank.id;
        }
        let (result, _) =
            study(&job, &InMemory { times: self.times, untraced: BTreeMap::new() }, vec![self.window], true);
        (job, result)
    }
}

#[derive(Clone)]
struct InMemory {
    times: Vec<Timed>,
    untraced: BTreeMap<Untraced, Vec<RankId>>,
}

impl Recordings for InMemory {
    type Times = InMemory;

    fn times(&self, _: Option<&Window>) -> InMemory {
        self.clone()
    }

    fn calls_of(&self, _: &Rank) -> Option<Snapshot> {
        None
    }
}

impl TimedRanks for InMemory {
    fn first_look(&mut self, take: impl FnMut(&Timed)) {
        self.times.iter().for_each(take);
    }

    fn second_look<T: Send>(&mut self, digest: impl Fn(Timed) -> T + Sync, take: impl FnMut(T)) {
        self.times.drain(..).map(digest).for_each(take);
    }

    fn has_timed_calls(&self) -> bool {
        true
    }

    fn untraced(&self) -> &BTreeMap<Untraced, Vec<RankId>> {
        &self.untraced
    }
}
