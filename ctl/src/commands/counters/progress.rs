//! Follows the readings of a job that is running.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rangeshim_protocol::Ranks;
use rangeshim_protocol::journal::Snapshot;
use rangeshim_protocol::reading::{Reading, State};

use crate::base::output;
use crate::launch::attend::ResultProbe;
use crate::rundir;
use crate::views::words::problems;

/// With more ranks than this, only the first to begin are spoken of.
const SHOWN: usize = 8;

/// How long after some ranks have finished the others are named. Journals are looked at as often for ranks that have
/// finished and could not write that down.
const REMINDER: Duration = Duration::from_secs(3);

pub struct Progress {
    run: PathBuf,
    /// Files that will not change again.
    ended: HashSet<PathBuf>,
    /// For each rank, what was last said of it.
    last_lines: HashMap<u32, String>,
    finished: HashSet<u32>,
    remind_at: Option<Instant>,
    journals_read: Instant,
}

impl Progress {
    pub fn new(run: &Path) -> Progress {
        let (ended, last_lines, finished) = Default::default();
        Progress { run: run.into(), ended, last_lines, finished, remind_at: None, journals_read: Instant::now() }
    }

    /// Prints what is new in the readings, and says whether another rank has finished.
    fn read(&mut self) -> bool {
        let (files, finished) = (rundir::reading_files(&self.run).into_iter(), self.finished.len());
        let mut new: Vec<_> = files
            .filter(|file| !self.ended.contains(file))
            .filter_map(|file| Some((Reading::read(&file).ok()?, file)))
            .collect();
        new.sort_by_key(|(reading, _)| reading.started);
        let mut rows = Vec::new();
        for (reading, file) in new {
            if reading.last {
                self.finished.insert(reading.rank);
            }
            if reading.series.is_one_of_each {
                rows.extend((!reading.is_outside_step()).then_some(reading));
                continue;
            }
            if !matches!(reading.state, State::Failed(_)) {
                self.say(reading.rank, line_of(&reading));
            }
            if matches!(reading.state, State::Complete | State::Failed(_)) {
                self.ended.insert(file);
            }
        }
        rows.sort_by_key(|reading| reading.rank);
        self.sum_up(&rows);
        self.finished.len() != finished
    }

    fn say(&mut self, rank: u32, line: String) {
        let is_shown = self.last_lines.contains_key(&rank) || self.last_lines.len() < SHOWN;
        if is_shown && self.last_lines.get(&rank) != Some(&line) {
            output::say(&line);
            self.last_lines.insert(rank, line);
        }
    }

    /// A line for each rank of `--each`, which has too many readings for a line each.
    fn sum_up(&mut self, rows: &[Reading]) {
        for own in rows.chunk_by(|one, next| one.rank == next.rank) {
            let (rank, done) = (own[0].rank, own.iter().filter(|it| it.state == State::Complete).count());
            let watching = if done == own.len() && !self.finished.contains(&rank) {
                "; it takes up to 30 s more to be sure that those are all"
            } else {
                ""
            };
            self.say(rank, format!("rank {rank}: {done} of {} rows are complete{watching}", own.len()));
        }
    }

    /// Whether some rank is chosen, and none has more to collect. With `remind`, it names the ranks that match nothing.
    fn all_have_finished(&self, remind: bool) -> bool {
        let chosen = Vec::from_iter(rundir::readable_journals(&self.run).filter(|journal| journal.chosen));
        let is_awaited =
            |journal: &&Snapshot| !journal.has_collected && !self.finished.contains(&journal.identity.rank);
        let awaited = Vec::from_iter(chosen.iter().filter(is_awaited));
        let without_a_match = awaited.iter().filter(|journal| journal.selectors.iter().any(|it| it.matches == 0));
        let idle = Vec::from_iter(without_a_match.map(|journal| journal.identity.rank));
        if remind && !idle.is_empty() {
            output::say(format_args!(
                "a selector has matched nothing yet on ranks {}, and the result waits for them; `rangeshim report` shows the rest",
                Ranks::of(idle)
            ));
        }
        !chosen.is_empty() && awaited.is_empty()
    }
}

fn line_of(reading: &Reading) -> String {
    let (done, needed) = (reading.passes.len(), reading.passes_needed);
    let state = match reading.state {
        State::Waiting => "waits for another rank, which has its GPU's counters".into(),
        _ if reading.unlike >= 64 => format!("{done} of {needed} passes; {}", problems::may_be_of_start_up(reading)),
        _ => format!("{done} of {needed} passes"),
    };
    format!("{}: {state}", reading.range.label(reading.rank))
}

impl ResultProbe for Progress {
    /// It prints what is new, and says when no chosen rank has more to collect.
    fn is_complete(&mut self) -> bool {
        let news = self.read();
        if news {
            self.remind_at = Some(Instant::now() + REMINDER);
        }
        let remind = self.remind_at.take_if(|when| *when < Instant::now()).is_some();
        let is_due = news || remind || self.journals_read.elapsed() > REMINDER;
        if is_due {
            self.journals_read = Instant::now();
        }
        is_due && self.all_have_finished(remind)
    }
}
