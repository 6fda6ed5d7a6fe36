//! The first look at a run's times: which window and which world are studied, and the steps that all its ranks cover.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use rangeshim_protocol::journal::{self, Snapshot};
use rangeshim_protocol::times::Header;
use rangeshim_protocol::trace::Window;

use super::model::Rank;
use super::timed_files::TimedFiles;
use crate::analysis::times::overview::{Beat, Overview, Steps};
use crate::analysis::times::stragglers::FEWEST_STEPS;
use crate::analysis::times::timed::Timed;
use crate::rundir::{self, traces};

/// A rank's host, process id and number, which tell it from the same rank of another world.
type RankKey = (String, u32, u32);

pub struct FirstLook {
    pub files: TimedFiles,
    pub overview: Overview,
    pub studied: Option<Studied>,
    pub steps: Option<Steps>,
    /// The ranks that have times and no journal.
    pub unknown: BTreeSet<u32>,
}

impl FirstLook {
    /// At the first of `windows` that has enough steps of all `ranks`, or else at the first. The job may have ended in
    /// the best one.
    pub fn at_best(run: &Path, ranks: &[Rank], windows: Vec<Window>) -> FirstLook {
        let mut windows = windows.into_iter();
        let first = FirstLook::at(run, ranks, windows.next());
        if first.has_enough_steps() {
            return first;
        }
        windows.map(|window| FirstLook::at(run, ranks, Some(window))).find(FirstLook::has_enough_steps).unwrap_or(first)
    }

    fn at(run: &Path, ranks: &[Rank], window: Option<Window>) -> FirstLook {
        let (mut files, mut overview, mut unknown) =
            (TimedFiles::of(run, window), Overview::default(), BTreeSet::new());
        let studied = (!files.is_empty()).then(|| Studied::of(ranks, files.window.as_ref(), run)).flatten();
        let known: HashSet<_> = ranks.iter().map(key_of_rank).collect();
        files.first_look(|timed| {
            overview.add(timed);
            unknown.extend((!known.contains(&key(&timed.header))).then_some(timed.header.rank));
            if let Some(Studied { leader, beat, .. }) = studied.as_ref().filter(|studied| studied.has(timed)) {
                overview.study(timed, beat.as_ref().filter(|_| *leader == key(&timed.header)));
            }
        });
        let steps = overview.finish(files.window.as_ref().map_or(usize::MAX, |window| window.wanted as usize));
        FirstLook { files, overview, studied, steps, unknown }
    }

    fn has_enough_steps(&self) -> bool {
        self.steps.as_ref().is_some_and(|steps| steps.spans.len() >= FEWEST_STEPS)
    }
}

fn key_of_rank(rank: &Rank) -> RankKey {
    (rank.host.clone(), rank.pid, rank.rank)
}

/// The world whose steps are studied: that of the rank which has led `explain`, or else the latest that was timed.
pub struct Studied {
    pub world: Option<usize>,
    members: HashSet<RankKey>,
    /// Those of them that have made calls.
    pub callers: Vec<u32>,
    leader: RankKey,
    pub beat: Option<Beat>,
    pub is_timed_whole: bool,
}

fn key(Header { host, pid, rank, .. }: &Header) -> RankKey {
    (host.clone(), *pid, *rank)
}

impl Studied {
    pub fn has(&self, timed: &Timed) -> bool {
        self.members.contains(&key(&timed.header))
    }

    fn of(ranks: &[Rank], window: Option<&Window>, run: &Path) -> Option<Studied> {
        let leader = match window {
            Some(window) => ranks.iter().find(|it| (&it.host, it.pid, it.rank) == (&window.host, window.pid, 0))?,
            None => ranks
                .iter()
                .filter(|it| it.chosen && it.calls != 0)
                .min_by_key(|it| (std::cmp::Reverse(it.world), it.rank))?,
        };
        let members = || ranks.iter().filter(|rank| rank.world == leader.world);
        let is_timed_whole = window.is_some() || members().all(|rank| rank.selects_every_call);
        let beat = match window {
            Some(window) => Some(Beat::Listed(window.steps.clone())),
            None => is_timed_whole.then(|| Beat::of(&journal_of(leader, run)?)).flatten(),
        };
        Some(Studied {
            world: leader.world,
            members: members().map(key_of_rank).collect(),
            callers: members().filter(|rank| rank.calls != 0).map(|rank| rank.rank).collect(),
            leader: key_of_rank(leader),
            beat,
            is_timed_whole,
        })
    }
}

/// With all the calls that it has kept.
pub fn journal_of(rank: &Rank, run: &Path) -> Option<Snapshot> {
    let files = rundir::journal_files(run).ok()?;
    let own = files.iter().filter(|file| traces::process_of(file) == Some((&rank.host, rank.pid)));
    own.filter_map(|file| journal::read(file).ok()).find(|journal| journal.identity.rank == rank.rank)
}
