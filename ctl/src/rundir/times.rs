//! Reads a run's files of timed NCCL calls for the analysis, with only a few ranks' times in memory at once. The
//! analysis goes through all ranks twice, in a first and a second *look*.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rangeshim_analysis::job::{Job, Rank, RankId, Writer};
use rangeshim_analysis::requests::LatestRequest;
use rangeshim_analysis::times::{self as analysis, Recordings, Timed, TimedRanks, Untraced};
use rangeshim_protocol::KernelName;
use rangeshim_protocol::journal::{Calls, Communicator, Snapshot};
use rangeshim_protocol::process::Machine;
use rangeshim_protocol::request::Request;
use rangeshim_protocol::times::{self, Header};
use rangeshim_protocol::trace::{self, Trace, Window};
use rayon::prelude::*;

use super::{job, paths, traces};
use crate::base::output;

/// The files of at most this many processes are read at once, because one rank's times can take 300 MiB of memory.
const MOST_AT_ONCE: usize = 8;
/// The analysis goes through all timed launches twice. This many, of 48 bytes each, stay in memory in between. The rest
/// are read again from their files.
const MOST_KEPT: usize = 1 << 23;
const PROGRESS_EVERY: Duration = Duration::from_secs(2);

/// One rank's file of timed NCCL calls, of which only the header has been read.
#[derive(Clone)]
struct TimesFile {
    path: PathBuf,
    rank: RankId,
    header: Header,
    /// The rank's implied communicators, with the members that the job has found for them.
    implied_comms: Vec<Communicator>,
}

/// A run's files of timed NCCL calls.
#[derive(Default)]
pub struct TimesFiles {
    run: PathBuf,
    /// The files of one process are next to each other in this list.
    files: Vec<TimesFile>,
}

impl TimesFiles {
    /// Finds the files of timed NCCL calls in `run`, each with the rank of `job` that has written it. Messages about
    /// bad files go to `unreadable`.
    pub fn in_run(run: &Path, job: &Job, unreadable: &mut Vec<String>) -> TimesFiles {
        let mut files = Vec::new();
        for path in paths::time_files(run) {
            match times::read_header(&path) {
                Ok(Some(header)) => {
                    let Header { host, pid, journal, rank, .. } = &header;
                    let rank = job.id_of_writer(Writer { host, pid: *pid, journal_started: *journal, number: *rank });
                    let implied_comms = job.rank(rank).map(|it| it.journal.implied_comms.clone()).unwrap_or_default();
                    files.push(TimesFile { path, rank, header, implied_comms });
                }
                Ok(None) => {}
                Err(error) => unreadable.push(cut_short(&path, error)),
            }
        }
        TimesFiles { run: run.into(), files }
    }

    /// For each file, its rank and the request to measure (one adoption of a policy) under which it was written.
    pub fn requests(&self) -> impl Iterator<Item = (RankId, Request)> {
        self.files.iter().filter_map(|file| Some((file.rank, file.header.request?)))
    }

    /// Keeps only the files that were written under the job's `latest` request to measure. A file that names no request
    /// is kept too, since it may hold the times of any.
    pub fn keep_answers_to(&mut self, latest: &LatestRequest) {
        self.files.retain(|file| file.header.request.is_none_or(|request| latest.is_answered_by(file.rank, request)));
    }
}

fn cut_short(file: &Path, error: io::Error) -> String {
    format!("{} cannot be read to its end: {error}", file.display())
}

impl Recordings for TimesFiles {
    type Times = TimesReader;

    /// Makes a reader of these files. With a `window` of traced steps, it also reads each process's kernel trace of
    /// those steps.
    fn times(&self, window: Option<&Window>) -> TimesReader {
        // A process saves one CUPTI kernel trace for all its ranks. So when traced training steps (`window`) are
        // analysed, the timing files of one process's ranks must be read together with it. Otherwise each is read
        // alone.
        let are_read_together = |one: &TimesFile, next: &TimesFile| {
            window.is_some() && one.header.host == next.header.host && one.header.pid == next.header.pid
        };
        let process = |files: &[TimesFile]| {
            let Header { host, pid, .. } = &files[0].header;
            ProcessFiles {
                times: files.to_vec(),
                trace: window.filter(|it| it.number != 0).map(|it| it.trace_in(&traces::folder(&self.run), host, *pid)),
            }
        };
        let processes = Vec::from_iter(self.files.chunk_by(are_read_together).map(process));
        TimesReader {
            // The analysis makes two passes over the timing files, so the total for the progress message is twice the
            // number of processes.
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

/// Goes through the ranks' timed NCCL launches: those in one window of traced training steps, or else all.
pub struct TimesReader {
    processes: Vec<ProcessFiles>,
    /// The times of the first few processes, kept in memory so that the second sweep over all ranks need not read them
    /// again.
    kept: Vec<ProcessTimes>,
    progress: ReadingProgress,
    has_timed_calls: bool,
    /// A message for each file that could not be read in the first sweep over all ranks.
    pub unreadable: Vec<String>,
    untraced: BTreeMap<Untraced, Vec<RankId>>,
}

/// One process's files of timed NCCL calls and its kernel trace, which are read together.
struct ProcessFiles {
    times: Vec<TimesFile>,
    trace: Option<PathBuf>,
}

/// What was read from one process's files of timed NCCL calls and its kernel trace.
#[derive(Default)]
struct ProcessTimes {
    /// The process's ranks that have timed a call. Some may have no launch within the traced training steps.
    ranks: Vec<Timed>,
    unreadable: Vec<String>,
    untraced: Option<Untraced>,
}

fn processes_at_once() -> usize {
    MOST_AT_ONCE.min(rayon::current_num_threads())
}

impl TimedRanks for TimesReader {
    /// The first of the analysis's two passes over the timed NCCL launches. It reads the files of all processes, a few
    /// in parallel, and calls `take` with the times of each rank that has a timed launch.
    ///
    /// The first processes' times stay in memory, up to [`MOST_KEPT`], so that the second pass need not read them
    /// again.
    fn first_look(&mut self, mut take: impl FnMut(&Timed)) {
        // This adds up the memory of all NCCL timings that we read, whether or not we cache them. So once the sum has
        // passed the cache's limit, no later process's timings are cached. `second_look` relies on that to tell which
        // process each cache entry belongs to.
        let mut memory_so_far = 0;
        for some in self.processes.chunks(processes_at_once()) {
            for mut process in some.par_iter().map(ProcessFiles::read).collect::<Vec<_>>() {
                // `process.ranks` has each rank that recorded an NCCL call, even if all its launches were later
                // filtered out, such as for lying outside the traced training steps. So it is empty only if no call was
                // recorded.
                self.has_timed_calls |= !process.ranks.is_empty();
                self.unreadable.append(&mut process.unreadable);
                // If this process's CUPTI kernel trace is unusable, list its ranks under the reason, so that the report
                // can warn about them.
                if let Some(why) = process.untraced.take() {
                    self.untraced.entry(why).or_default().extend(process.ranks.iter().map(|timed| timed.rank));
                }
                for timed in process.ranks.iter().filter(|timed| !timed.samples.is_empty()) {
                    take(timed);
                    memory_so_far += timed.weight();
                }
                if memory_so_far <= MOST_KEPT {
                    self.kept.push(process);
                }
            }
            self.progress.advance(some.len());
        }
    }

    /// The second of the analysis's two passes over the timed NCCL launches. It reads again the files that the first
    /// pass did not keep in memory. `digest` runs on the ranks in parallel, and `take` gets its results in order.
    fn second_look<T: Send>(&mut self, digest: impl Fn(Timed) -> T + Sync, mut take: impl FnMut(T)) {
        let mut kept = std::mem::take(&mut self.kept).into_iter();
        for some in self.processes.chunks(processes_at_once()) {
            let digest_process = |(kept, files): (Option<ProcessTimes>, &ProcessFiles)| {
                let ranks = kept.unwrap_or_else(|| files.read()).ranks.into_iter();
                Vec::from_iter(ranks.filter(|timed| !timed.samples.is_empty()).map(&digest))
            };
            // The first pass has cached the NCCL timings of the first few processes, in this same order. Pair each
            // process's files with its cached timings, or with `None` if the files must be read again.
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

/// Fills `timed`, which has only its rank and header, from the file at `path`. A damaged file gives what comes before
/// the damage, and an error.
pub(super) fn read_timed(path: &Path, mut timed: Timed) -> (Timed, io::Result<()>) {
    let outcome = times::read(path, &mut timed.host, &mut timed.layers, &mut |_, kinds, sample| {
        // A sample holds an index into `kinds`, the file's table of distinct launches, which grows as the file is read.
        timed.kinds.extend_from_slice(&kinds[timed.kinds.len()..]);
        timed.samples.push(sample);
    });
    timed.settle();
    (timed, outcome)
}

impl ProcessFiles {
    /// Reads the timed NCCL launches of this process, from one file in `times` for each of its ranks. A damaged file
    /// gives what comes before the damage, and a message in `unreadable`. A rank whose file has no launch is left out.
    ///
    /// `trace` is set under `rangeshim explain`, and names the process's CUPTI trace of its kernels in a few training
    /// steps. That is attached to the ranks' launches, and if it is of no use, `untraced` says why.
    fn read(&self) -> ProcessTimes {
        let mut process = ProcessTimes::default();
        for file in &self.times {
            let (mut timed, outcome) =
                read_timed(&file.path, Timed { rank: file.rank, header: file.header.clone(), ..Timed::default() });
            timed.place_on(&file.implied_comms);
            process.unreadable.extend(outcome.err().map(|error| cut_short(&file.path, error)));
            if !timed.samples.is_empty() {
                process.ranks.push(timed);
            }
        }
        let was_traced = process.ranks.iter().any(|timed| !timed.disturbed.is_empty());
        match &self.trace {
            Some(file) if !process.ranks.is_empty() => {
                // A trace file that is missing is no error, because a process may have saved none.
                let trace = trace::read::<Trace>(file);
                if let Some(error) = trace.as_ref().err().filter(|error| error.kind() != ErrorKind::NotFound) {
                    process.unreadable.push(format!("{} cannot be read: {error}", file.display()));
                }
                // Take the times of the ranks' NCCL kernels from the process's CUPTI trace, and drop the launches that
                // were traced in other training steps. If the trace is unusable, `untraced` gets the reason.
                process.untraced = analysis::attach_trace(&mut process.ranks, trace.as_ref().ok(), demangled).err();
                if trace.is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                    process.untraced = was_traced.then_some(Untraced::NotSaved);
                }
            }
            // No CUPTI trace is read here, so drop the NCCL kernel launches that were not timed by CUDA events. Only a
            // trace could have given their durations.
            _ => {
                process.ranks.iter_mut().for_each(Timed::drop_launches_without_times);
                let reason = "they were traced, but their files in traces/ are missing";
                process.untraced = was_traced.then(|| Untraced::Unavailable(reason.into()));
            }
        }
        process
    }
}

/// The kernel with the name `mangled`. Demangling takes longer than reading a trace, and all ranks run the same
/// kernels, so each is demangled once.
fn demangled(mangled: &str) -> Arc<KernelName> {
    static KNOWN: Mutex<BTreeMap<String, Arc<KernelName>>> = Mutex::new(BTreeMap::new());
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    known.entry(mangled.into()).or_insert_with(|| Arc::new(KernelName::new(mangled))).clone()
}

/// Tells the user how much of a large run's files of timed calls has been read. The analysis goes through them twice,
/// so each process counts twice.
struct ReadingProgress {
    done: usize,
    all: usize,
    shown_at: Instant,
}

impl ReadingProgress {
    /// Counts the files of this many more `processes` as read, and now and then prints the percentage that is done.
    fn advance(&mut self, processes: usize) {
        self.done += processes;
        if self.shown_at.elapsed() >= PROGRESS_EVERY && self.done < self.all {
            self.shown_at = Instant::now();
            output::say(format_args!("reading the times: {}%", 100 * self.done / self.all));
        }
    }
}
