//! Follows the readings of a job that is running.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rangeshim_protocol::Ranks;
use rangeshim_protocol::journal::Calls;
use rangeshim_protocol::reading::{Reading, State};

use crate::base::output;
use crate::base::throttle::Throttle;
use crate::launch::attend::ResultProbe;
use crate::report::readings;
use crate::rundir::{self, journals};

/// With more ranks than this, only the first to begin are spoken of.
const SHOWN: usize = 8;

/// How long after some ranks have finished the others are named.
const REMINDER: Duration = Duration::from_secs(3);

pub struct Progress {
    run: PathBuf,
    throttle: Throttle,
    /// Files that will not change again.
    ended: HashSet<PathBuf>,
    /// For each rank, what was last said of it.
    last_lines: HashMap<u32, String>,
    finished: HashSet<u32>,
    remind_at: Option<Instant>,
}

impl Progress {
    pub fn new(run: &Path) -> Progress {
        let (ended, last_lines, finished) = Default::default();
        Progress { run: run.into(), throttle: Throttle::default(), ended, last_lines, finished, remind_at: None }
    }

    /// Prints what is new in the readings, and says whether another rank has finished.
    fn read(&mut self) -> bool {
        let (files, finished) = (rundir::reading_files(&self.run).into_iter(), self.finished.len());
        let mut new: Vec<_> = files
            .filter(|file| !self.ended.contains(file))
            .filter_map(|file| Some((Reading::read(&file).ok()?, file)))
            .collect();
        new.sort_by_key(|(reading, _)| reading.started);
        for (reading, file) in new {
            let (done, needed) = (reading.passes.len(), reading.passes_needed);
            let state = match reading.state {
                State::Waiting => "waits for another rank, which has its GPU's counters".into(),
                _ if reading.unlike >= 64 => format!("{done} of {needed} passes; {}", readings::unlike(&reading)),
                _ => format!("{done} of {needed} passes"),
            };
            let line = format!("{}: {state}", reading.range.label(reading.rank));
            let is_shown = self.last_lines.contains_key(&reading.rank) || self.last_lines.len() < SHOWN;
            let is_new = self.last_lines.get(&reading.rank) != Some(&line);
            if is_shown && is_new && !matches!(reading.state, State::Failed(_)) {
                output::say(&line);
                self.last_lines.insert(reading.rank, line);
            }
            if reading.last {
                self.finished.insert(reading.rank);
            }
            if matches!(reading.state, State::Complete | State::Failed(_)) {
                self.ended.insert(file);
            }
        }
        self.finished.len() != finished
    }

    fn all_have_finished(&self, remind: bool) -> bool {
        let (mut awaited, mut idle) = (0, Vec::new());
        let read = journals::each(&self.run, Calls::None, |journal| {
            if journal.chosen && !self.finished.contains(&journal.identity.rank) {
                awaited += 1;
                if journal.selectors.iter().any(|it| it.matches == 0) {
                    idle.push(journal.identity.rank);
                }
            }
        });
        if remind && !idle.is_empty() {
            output::say(format_args!(
                "a selector has matched nothing yet on ranks {}, and the result waits for them; `rangeshim report` shows the rest",
                Ranks::of(idle)
            ));
        }
        read.is_ok() && awaited == 0
    }
}

impl ResultProbe for Progress {
    /// It prints what is new, and says when no chosen rank has more to collect.
    fn is_complete(&mut self) -> bool {
        let mut throttle = self.throttle;
        let complete = throttle.look(|| {
            let news = self.read();
            if news {
                self.remind_at = Some(Instant::now() + REMINDER);
            }
            let remind = self.remind_at.take_if(|when| *when < Instant::now()).is_some();
            (news || remind) && self.all_have_finished(remind)
        });
        self.throttle = throttle;
        complete
    }
}
