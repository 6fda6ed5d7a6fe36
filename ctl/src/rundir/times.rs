//! Goes through a run's times rank by rank, with only a few in memory at once.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rangeshim_protocol::trace::{self, Trace, Window};
use rayon::prelude::*;

use crate::analysis::times::timed::Timed;
use crate::analysis::times::traced;
use crate::base::output;
use crate::rundir::{self, traces};

/// Processes that are read at once. One rank can take 300 MiB.
const AT_ONCE: usize = 8;
const PROGRESS_EVERY: Duration = Duration::from_secs(2);
/// Each process is looked at once for the overview, and once more for its own figures.
const LOOKS: usize = 2;
/// Samples that stay in memory between the two looks, at 48 bytes each. The rest are read again.
const MOST_KEPT: usize = 1 << 23;

pub struct TimedFiles {
    run: PathBuf,
    pub window: Option<Window>,
    /// The files of each process.
    processes: Vec<Vec<PathBuf>>,
    /// The first of those, between the two looks.
    kept: Vec<Process>,
    looked_at: usize,
    progress_shown: Instant,
    /// Whether the first look has met a rank that timed a call, in this window or outside it.
    pub has_timed_calls: bool,
    /// What could not be read.
    pub faults: Vec<String>,
    /// Why ranks have no trace of the window, with those ranks.
    pub untraced: BTreeMap<String, Vec<u32>>,
}

/// What was read of one process.
#[derive(Default)]
struct Process {
    ranks: Vec<Timed>,
    faults: Vec<String>,
    untraced: Option<String>,
}

impl TimedFiles {
    pub fn of(run: &Path, window: Option<Window>) -> TimedFiles {
        let files = rundir::time_files(run);
        let is_same = |one: &PathBuf, next: &PathBuf| {
            window.is_some() && traces::process_of(one).is_some_and(|it| Some(it) == traces::process_of(next))
        };
        let processes = files.chunk_by(is_same).map(<[_]>::to_vec).collect();
        let (run, progress_shown, (kept, faults, untraced)) = (run.into(), Instant::now(), Default::default());
        TimedFiles {
            run,
            window,
            processes,
            kept,
            looked_at: 0,
            progress_shown,
            has_timed_calls: false,
            faults,
            untraced,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.processes.is_empty()
    }

    /// Gives each rank to `take`, in order.
    pub fn first_look(&mut self, mut take: impl FnMut(&Timed)) {
        let mut samples = 0;
        for some in self.rounds() {
            for mut process in self.processes[some.clone()].par_iter().map(|files| self.read(files)).collect::<Vec<_>>()
            {
                process.timed().for_each(&mut take);
                self.has_timed_calls |= !process.ranks.is_empty();
                self.faults.append(&mut process.faults);
                if let Some(why) = process.untraced.take() {
                    self.untraced.entry(why).or_default().extend(process.ranks.iter().map(|timed| timed.header.rank));
                }
                samples += process.timed().map(Timed::weight).sum::<usize>();
                self.kept.extend((samples <= MOST_KEPT).then_some(process));
            }
            self.show_progress(some.len());
        }
    }

    /// Gives each rank to `digest`, on any thread, and what that makes of it to `take`, in order.
    pub fn second_look<T: Send>(&mut self, digest: impl Fn(Timed) -> T + Sync, mut take: impl FnMut(T)) {
        let mut kept = std::mem::take(&mut self.kept).into_iter();
        for some in self.rounds() {
            let known = Vec::from_iter(self.processes[some.clone()].iter().map(|files| (kept.next(), files)));
            let processes = known.into_par_iter().map(|(kept, files)| kept.unwrap_or_else(|| self.read(files)));
            let timed = processes.map(|process| process.ranks.into_iter().filter(|timed| !timed.samples.is_empty()));
            let digested: Vec<Vec<T>> = timed.map(|ranks| ranks.map(&digest).collect()).collect();
            digested.into_iter().flatten().for_each(&mut take);
            self.show_progress(some.len());
        }
    }

    /// The places of the processes that are worked on together.
    fn rounds(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (all, at_once) = (self.processes.len(), AT_ONCE.min(rayon::current_num_threads()));
        (0..all).step_by(at_once).map(move |first| first..all.min(first + at_once))
    }

    fn show_progress(&mut self, more: usize) {
        self.looked_at += more;
        let percent = 100 * self.looked_at / (LOOKS * self.processes.len());
        if self.progress_shown.elapsed() >= PROGRESS_EVERY && percent < 100 {
            self.progress_shown = Instant::now();
            output::say(format_args!("reading the times: {percent}%"));
        }
    }

    fn read(&self, files: &[PathBuf]) -> Process {
        let mut process = Process::default();
        for file in files {
            let (timed, outcome) = Timed::read(file);
            process.ranks.extend((!timed.samples.is_empty()).then_some(timed));
            process
                .faults
                .extend(outcome.err().map(|error| format!("{} cannot be read to its end: {error}", file.display())));
        }
        if let Some((window, first)) = self.window.as_ref().zip(process.ranks.first()) {
            let file = window.trace_in(&traces::folder(&self.run), &first.header.host, first.header.pid);
            process.add_trace(&file);
        }
        for untraced in process.ranks.iter_mut().filter(|timed| timed.activity.is_none()) {
            untraced.samples.retain(|sample| !sample.extra.as_ref().is_some_and(|extra| extra.lacks_time));
        }
        process
    }
}

impl Process {
    fn timed(&self) -> impl Iterator<Item = &Timed> {
        self.ranks.iter().filter(|timed| !timed.samples.is_empty())
    }

    /// Also leaves out the samples of other windows.
    fn add_trace(&mut self, file: &Path) {
        let trace = trace::read::<Trace>(file).map_err(|error| match error.kind() {
            ErrorKind::NotFound => {}
            _ => self.faults.push(format!("{} cannot be read: {error}", file.display())),
        });
        let during = trace.as_ref().map_or(0..0, |trace| trace.from..trace.to);
        for timed in &mut self.ranks {
            timed.samples.retain(|sample| sample.launch().is_none_or(|launch| during.contains(&launch.from)));
        }
        match trace {
            Err(()) => {}
            Ok(Trace { unavailable: Some(why), .. }) => self.untraced = Some(why),
            Ok(Trace { dropped: 1.., .. }) => {
                let most = indicatif::HumanCount(trace::MOST_RECORDS as u64);
                self.untraced =
                    Some(format!("records were dropped, since a process keeps {most} at most; ask for fewer --steps"));
            }
            Ok(trace) if traced::apply(&mut self.ranks, &trace) => {}
            Ok(_) => {
                self.untraced = Some("the kernels that CUPTI recorded do not fit the launches that were seen".into())
            }
        }
    }
}
