//! Tells the user how far a running job has come with its GPU counters, and finds out when it has collected them all.
//!
//! A GPU counts only some metrics at once, so one result takes several passes, each at another occurrence of the same
//! call. Those passes together are a *reading*. The rank that takes a reading keeps a file for it in the run directory.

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

/// Progress is printed for at most this many ranks, the first that begin to collect counters, so that a large job does
/// not flood the terminal.
const MOST_RANKS_SHOWN: usize = 8;

/// When a rank has finished collecting counters and no other finishes for this long, we tell the user which ranks have
/// a selector that has matched nothing.
const REMINDER_DELAY: Duration = Duration::from_secs(3);

/// The ranks' journals are read at least this often, to find ranks that have finished collecting counters and could not
/// say so in one of their result files.
const JOURNAL_INTERVAL: Duration = Duration::from_secs(3);

/// Each pass of counter collection needs the same call to come again. After the selector has matched this many other
/// calls in a row, the user is told that the awaited call may occur only at the job's start-up.
const MANY_UNLIKE_MATCHES: u64 = 64;

/// Follows the files of GPU counter results (readings) that a running job writes in its run directory, and prints their
/// progress.
pub struct ReadingProgress {
    run: PathBuf,
    /// The files of counter results that are complete or have failed. They will not change, and are not read again.
    final_files: HashSet<PathBuf>,
    /// The progress line that was last printed for each rank.
    last_lines: HashMap<u32, String>,
    /// The ranks that have said in a file of counter results that they have nothing more to collect.
    finished_ranks: HashSet<u32>,
    /// When to tell the user which ranks have a selector that has matched nothing. It is set anew each time that a rank
    /// finishes collecting counters.
    remind_at: Option<Instant>,
    journals_read_at: Instant,
}

impl ReadingProgress {
    /// Begins to follow the files of counter results in the run directory `run`.
    pub fn new(run: &Path) -> ReadingProgress {
        ReadingProgress {
            run: run.into(),
            final_files: HashSet::new(),
            last_lines: HashMap::new(),
            finished_ranks: HashSet::new(),
            remind_at: None,
            journals_read_at: Instant::now(),
        }
    }

    /// The counter results that may have changed since the last poll, each with its file, oldest first.
    fn changing_readings(&self) -> Vec<(Reading, PathBuf)> {
        let files = rundir::reading_files(&self.run).into_iter().filter(|file| !self.final_files.contains(file));
        let mut readings = Vec::from_iter(files.filter_map(|file| Some((Reading::read(&file).ok()?, file))));
        readings.sort_by_key(|(reading, _)| reading.started);
        readings
    }

    /// Reads the files in which ranks save their GPU counter results (a `reading` is one result), prints the progress
    /// that is new, and adds the ranks that have no more to collect to `finished_ranks`.
    ///
    /// An ordinary reading gets a progress line of its own, unless it has failed. `--each` makes a reading for every
    /// distinct call or kernel (`is_one_of_each`), which is too many, so those get one line of counts for each rank.
    fn print_new_progress(&mut self) {
        let mut readings_of_each = Vec::new();
        for (reading, file) in self.changing_readings() {
            // A rank sets `last` in a counter result to say that it has no more counters to collect.
            if reading.last {
                self.finished_ranks.insert(reading.rank);
            }
            if reading.series.is_one_of_each {
                // `--each` measures each distinct call of the training step. A call that has since proved to be no part
                // of the step is left out of the progress that is shown.
                if !reading.is_outside_step() {
                    readings_of_each.push(reading);
                }
                continue;
            }
            if !matches!(reading.state, State::Failed(_)) {
                self.print_if_new(reading.rank, progress_line(&reading));
            }
            // A counter result that is complete or has failed no longer changes, so later polls skip its file. Results
            // of `--each` are never skipped (see the `continue` above), because each poll counts them all for its
            // progress line.
            if matches!(reading.state, State::Complete | State::Failed(_)) {
                self.final_files.insert(file);
            }
        }
        self.print_counts_by_rank(readings_of_each);
    }

    /// Prints a progress `line` of `rank`, unless it repeats that rank's last line, or too many other ranks are shown.
    fn print_if_new(&mut self, rank: u32, line: String) {
        let is_rank_shown = self.last_lines.contains_key(&rank) || self.last_lines.len() < MOST_RANKS_SHOWN;
        if is_rank_shown && self.last_lines.get(&rank) != Some(&line) {
            output::say(&line);
            self.last_lines.insert(rank, line);
        }
    }

    /// Prints for each rank how many of its counter results in `readings` are complete. These are results of `--each`,
    /// whose report has a row for each distinct call or kernel.
    fn print_counts_by_rank(&mut self, mut readings: Vec<Reading>) {
        readings.sort_by_key(|reading| reading.rank);
        for of_one_rank in readings.chunk_by(|one, next| one.rank == next.rank) {
            let rank = of_one_rank[0].rank;
            let total = of_one_rank.len();
            let complete = of_one_rank.iter().filter(|reading| reading.state == State::Complete).count();
            // `--each` collects counters for each distinct call of the training step. Even with all its results
            // complete, a rank may not yet be sure which calls make up that step, and so may find more calls to
            // measure.
            let may_find_more = complete == total && !self.finished_ranks.contains(&rank);
            let remark = if may_find_more { "; waiting up to 30 s more, in case the step has other calls" } else { "" };
            self.print_if_new(rank, format!("rank {rank}: {complete} of {total} rows are complete{remark}"));
        }
    }

    /// The journals of the ranks that are chosen for profiling and still have counters to collect, or `None` if no
    /// journal shows a chosen rank yet.
    fn journals_of_unfinished_ranks(&self) -> Option<Vec<Snapshot>> {
        let mut journals = Vec::from_iter(rundir::readable_journals(&self.run).filter(|journal| journal.chosen));
        if journals.is_empty() {
            return None;
        }
        // Keep the ranks that are still collecting counters. A rank says that it has finished either in its journal
        // (its status file), or in a file of counter results, which puts it in `finished_ranks`.
        journals.retain(|journal| !journal.has_collected && !self.finished_ranks.contains(&journal.identity.rank));
        Some(journals)
    }
}

/// Tells the user which of the `unfinished` ranks hold up the report because one of their selectors has matched no call
/// or kernel yet.
fn name_ranks_without_a_match(unfinished: &[Snapshot]) {
    let lacks_a_match = |journal: &&Snapshot| journal.selectors.iter().any(|selector| selector.matches == 0);
    let ranks = Vec::from_iter(unfinished.iter().filter(lacks_a_match).map(|journal| journal.identity.rank));
    if !ranks.is_empty() {
        output::say(format_args!(
            "a selector has matched nothing yet on ranks {}, so the result is still waiting for them; `rangeshim \
             report` shows what the other ranks have",
            Ranks::of(ranks)
        ));
    }
}

/// The line that tells how many passes of counter collection the result `reading` has taken, or that it waits for
/// another rank to release the GPU's counters.
fn progress_line(reading: &Reading) -> String {
    let passes = format!("{} of {} passes", reading.passes.len(), reading.passes_needed);
    let state = if reading.state == State::Waiting {
        "waiting for another rank, which is using this GPU's counters".into()
    } else if reading.unlike >= MANY_UNLIKE_MATCHES {
        // Collecting these counters takes several passes, each at a repeat of the same NCCL call. The user's selector
        // has matched many other calls in a row instead, so we say that this call may occur only at start-up.
        format!("{passes}; {}", problems::may_be_of_start_up(reading))
    } else {
        passes
    };
    format!("{}: {state}", reading.range.label(reading.rank))
}

impl ResultProbe for ReadingProgress {
    /// Prints any new progress, and returns whether all ranks that are chosen for profiling have collected their
    /// counters. This is polled while the job runs.
    ///
    /// Only the ranks' journals (their status files) tell which ranks are chosen, and reading them all is costly. So a
    /// poll answers false without reading them, unless another rank has just finished, a reminder is due, or
    /// `JOURNAL_INTERVAL` has passed. It is also false while no journal shows a chosen rank.
    fn is_complete(&mut self) -> bool {
        let finished_before = self.finished_ranks.len();
        self.print_new_progress();
        let has_another_finished = self.finished_ranks.len() != finished_before;
        // Each time that a rank finishes collecting counters, a timer is restarted. If it runs out, the user is told on
        // which ranks a selector has matched no call yet, because the report is waiting for those.
        if has_another_finished {
            self.remind_at = Some(Instant::now() + REMINDER_DELAY);
        }
        let is_reminder_due = self.remind_at.take_if(|when| *when < Instant::now()).is_some();

        let are_journals_due = self.journals_read_at.elapsed() > JOURNAL_INTERVAL;
        if !(has_another_finished || is_reminder_due || are_journals_due) {
            return false;
        }
        self.journals_read_at = Instant::now();
        let Some(unfinished) = self.journals_of_unfinished_ranks() else { return false };
        if is_reminder_due {
            name_ranks_without_a_match(&unfinished);
        }
        unfinished.is_empty()
    }
}
