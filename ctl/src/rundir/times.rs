//! Reads a run's files of times for the analysis, with only a few ranks in memory at once.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rangeshim_analysis::job::{Job, LatestRequest, Rank, RankId, Writer};
use rangeshim_analysis::times::{self as analysis, Recordings, Timed, TimedRanks, Untraced};
use rangeshim_protocol::journal::{Calls, Snapshot};
use rangeshim_protocol::process::Machine;
use rangeshim_protocol::request::Request;
use rangeshim_protocol::times::{self, Header};
use rangeshim_protocol::trace::{self, Trace, Window};
use rayon::prelude::*;

use super::{job, paths, traces};
use crate::base::output;

/// This many processes are read at once at most. One rank can take 300 MiB.
const MOST_AT_ONCE: usize = 8;
/// This many samples stay in memory between the two looks, at 48 bytes each. The rest are read again.
const MOST_KEPT: usize = 1 << 23;
const PROGRESS_EVERY: Duration = Duration::from_secs(2);

/// One rank's file of times, of which only the header has been read.
#[derive(Clone)]
struct TimesFile {
    path: PathBuf,
    rank: RankId,
    header: Header,
}

/// A run's files of times.
#[derive(Default)]
pub struct TimesFiles {
    run: PathBuf,
    /// Those of one process lie together.
    files: Vec<TimesFile>,
}

impl TimesFiles {
    /// The files in `run`, each with the rank of `job` that has written it. Messages about bad ones go to `unreadable`.
    pub fn in_run(run: &Path, job: &Job, unreadable: &mut Vec<String>) -> TimesFiles {
        let mut files = Vec::new();
        for path in paths::time_files(run) {
            match times::read_header(&path) {
                Ok(Some(header)) => {
                    let Header { host, pid, journal, rank, .. } = &header;
                    let rank = job.id_of_writer(Writer { host, pid: *pid, journal_started: *journal, number: *rank });
                    files.push(TimesFile { path, rank, header });
                }
                Ok(None) => {}
                Err(error) => unreadable.push(cut_short(&path, error)),
            }
        }
        TimesFiles { run: run.into(), files }
    }

    /// The request that each file answers, with the file's rank.
    pub fn requests(&self) -> impl Iterator<Item = (RankId, Request)> {
        self.files.iter().filter_map(|file| Some((file.rank, file.header.request?)))
    }

    /// Leaves out the files of earlier requests. A file that names no request may hold the times of any.
    pub fn keep_answers_to(&mut self, latest: &LatestRequest) {
        self.files.retain(|file| file.header.request.is_none_or(|request| latest.is_answered_by(file.rank, request)));
    }
}

fn cut_short(file: &Path, error: io::Error) -> String {
    format!("{} cannot be read to its end: {error}", file.display())
}

impl Recordings for TimesFiles {
    type Times = TimesReader;

    fn times(&self, window: Option<&Window>) -> TimesReader {
        // A process has one trace for all its ranks. Without a trace, each rank can be read by itself.
        let are_read_together = |one: &TimesFile, next: &TimesFile| {
            window.is_some() && one.header.host == next.header.host && one.header.pid == next.header.pid
        };
        let process = |files: &[TimesFile]| {
            let Header { host, pid, .. } = &files[0].header;
            ProcessFiles {
                times: files.to_vec(),
                trace: window.map(|it| it.trace_in(&traces::folder(&self.run), host, *pid)),
            }
        };
        let processes = Vec::from_iter(self.files.chunk_by(are_read_together).map(process));
        TimesReader {
            progress: ReadingProgress { done: 0, all: 2 * processes.len(), shown_at: Instant::now() },
            processes,
            kept: Vec::new(),
            has_timed_calls: false,
            unreadable: Vec::new(),
            untraced: BTreeMap::new(),
        }
    }

    fn calls_of(&self, rank: &Rank) -> Option<Snapshot> {
        job::read_freshest(&rank.file, Calls::After(0), &Machine::this()).ok()
    }
}

/// Goes through the times of one window, or through all.
pub struct TimesReader {
    processes: Vec<ProcessFiles>,
    /// What has been read of the first processes, between the two looks.
    kept: Vec<ProcessTimes>,
    progress: ReadingProgress,
    has_timed_calls: bool,
    /// A message for each file that the first look could not read.
    pub unreadable: Vec<String>,
    untraced: BTreeMap<Untraced, Vec<RankId>>,
}

/// The files of one process that are read together.
struct ProcessFiles {
    times: Vec<TimesFile>,
    trace: Option<PathBuf>,
}

/// What was read of one process.
#[derive(Default)]
struct ProcessTimes {
    /// Those of its ranks that have timed a call. Some may have no launch in the window.
    ranks: Vec<Timed>,
    unreadable: Vec<String>,
    untraced: Option<Untraced>,
}

fn processes_at_once() -> usize {
    MOST_AT_ONCE.min(rayon::current_num_threads())
}

impl TimedRanks for TimesReader {
    fn first_look(&mut self, mut take: impl FnMut(&Timed)) {
        let mut weight = 0;
        for some in self.processes.chunks(processes_at_once()) {
            for mut process in some.par_iter().map(ProcessFiles::read).collect::<Vec<_>>() {
                self.has_timed_calls |= !process.ranks.is_empty();
                self.unreadable.append(&mut process.unreadable);
                if let Some(why) = process.untraced.take() {
                    self.untraced.entry(why).or_default().extend(process.ranks.iter().map(|timed| timed.rank));
                }
                for timed in process.ranks.iter().filter(|timed| !timed.samples.is_empty()) {
                    take(timed);
                    weight += timed.weight();
                }
                if weight <= MOST_KEPT {
                    self.kept.push(process);
                }
            }
            self.progress.advance(some.len());
        }
    }

    fn second_look<T: Send>(&mut self, digest: impl Fn(Timed) -> T + Sync, mut take: impl FnMut(T)) {
        let mut kept = std::mem::take(&mut self.kept).into_iter();
        for some in self.processes.chunks(processes_at_once()) {
            let digest_process = |(kept, files): (Option<ProcessTimes>, &ProcessFiles)| {
                let ranks = kept.unwrap_or_else(|| files.read()).ranks.into_iter();
                Vec::from_iter(ranks.filter(|timed| !timed.samples.is_empty()).map(&digest))
            };
            let with_kept = Vec::from_iter(some.iter().map(|files| (kept.next(), files)));
            let digests: Vec<_> = with_kept.into_par_iter().map(digest_process).collect();
            digests.into_iter().flatten().for_each(&mut take);
            self.progress.advance(some.len());
        }
    }

    fn has_timed_calls(&self) -> bool {
        self.has_timed_calls
    }

    fn untraced(&self) -> &BTreeMap<Untraced, Vec<RankId>> {
        &self.untraced
    }
}

impl ProcessFiles {
    /// Reads as much of each file as can be read.
    fn read(&self) -> ProcessTimes {
        let mut process = ProcessTimes::default();
        for file in &self.times {
            let mut timed = Timed { rank: file.rank, header: file.header.clone(), ..Timed::default() };
            let outcome = times::read(&file.path, &mut |_, kinds, sample| {
                timed.kinds.extend_from_slice(&kinds[timed.kinds.len()..]);
                timed.samples.push(sample);
            });
            process.unreadable.extend(outcome.err().map(|error| cut_short(&file.path, error)));
            if !timed.samples.is_empty() {
                process.ranks.push(timed);
            }
        }
        match &self.trace {
            Some(file) if !process.ranks.is_empty() => {
                let trace = trace::read::<Trace>(file);
                if let Some(error) = trace.as_ref().err().filter(|error| error.kind() != ErrorKind::NotFound) {
                    process.unreadable.push(format!("{} cannot be read: {error}", file.display()));
                }
                process.untraced = analysis::attach_trace(&mut process.ranks, trace.as_ref().ok()).err();
            }
            _ => process.ranks.iter_mut().for_each(Timed::drop_launches_without_times),
        }
        process
    }
}

/// Tells the user how far the reading of a large run has come. Each process counts once for each look.
struct ReadingProgress {
    done: usize,
    all: usize,
    shown_at: Instant,
}

impl ReadingProgress {
    fn advance(&mut self, processes: usize) {
        self.done += processes;
        if self.shown_at.elapsed() >= PROGRESS_EVERY && self.done < self.all {
            self.shown_at = Instant::now();
            output::say(format_args!("reading the times: {}%", 100 * self.done / self.all));
        }
    }
}
