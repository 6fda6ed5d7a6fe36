//! Reads everything in a run directory, and has the analysis crate make a report of it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rangeshim_analysis::job::{Job, Writer};
use rangeshim_analysis::report::{Asked, NcuTurn, RankReading, Report, RunRecords};
use rangeshim_analysis::requests::LatestRequest;
use rangeshim_analysis::times;
use rangeshim_protocol::reading::Reading;
use rangeshim_protocol::request::{Request, RequestKind};
use rangeshim_protocol::trace::Window;
use rangeshim_protocol::{CommKernels, policy_file};

use super::job::{KeptCalls, LoadedJob, load_job};
use super::lives::Lives;
use super::manifest::{self, CommandName, Manifest};
use super::ncu::{Profile, Summary};
use super::task::Task;
use super::times::TimesFiles;
use super::{nsys, paths, traces};

/// A run, and what it has measured.
pub struct RunResults {
    pub path: PathBuf,
    /// The run's `run.json`. `None` if that is damaged, or if only the preloaded library has written to the directory.
    pub manifest: Option<Manifest>,
    pub report: Report,
    /// Nsight Systems' reports: one for each node, or task of `srun` or `mpirun`, that has a traced rank.
    pub nsys_reports: Vec<PathBuf>,
    /// The files of timed NCCL calls that the report's timings are from.
    pub times_files: TimesFiles,
    /// Whether a flag, a variable, a policy file or the job itself has asked for anything to be measured.
    pub has_a_request: bool,
}

/// Whether to read the files of timed NCCL calls. Reading those of a long job can take minutes.
#[derive(Clone, Copy, PartialEq)]
pub enum TimesWanted {
    Yes,
    No,
}

impl RunResults {
    /// Reads the run directory `run`, and makes its report. It gathers the ranks' journals (status files), ncu's
    /// results, our own counter results and nsys's reports, and with `TimesWanted::Yes` also the timed calls and traced
    /// steps.
    ///
    /// A file that cannot be read adds a message to `unreadable`, which becomes a problem in the report. Fails only if
    /// `run` cannot be listed, holds no run, or has too new a format.
    pub fn load(run: &Path, times_wanted: TimesWanted) -> Result<RunResults> {
        let (manifest, manifest_fault) = Manifest::read_if_whole(run)?;
        // `rangeshim ncu` profiles one rank at a time. Each rank's turn has a subfolder with its own journals and
        // results.
        let (ncu_turns, turn_faults) = Profile::all_in(run)?;
        // Read the state files of the job's `rangeshim` processes. If those have all ended, a rank on another node
        // whose heartbeat has stopped is known to have been killed.
        let tasks = Task::all_in(run);
        let lives = Lives::at_a_glance(&tasks);
        let LoadedJob { job, unreadable } = load_job(run, KeptCalls::None, &lives)?;
        manifest::check_is_a_run(run, !job.ranks().is_empty() || !unreadable.is_empty())?;

        let mut records = RunRecords {
            asked: manifest.as_ref().map(asked_by),
            unreadable: unreadable.into_iter().chain(manifest_fault).chain(turn_faults).collect(),
            command_count: tasks.len(),
            has_a_running_command: tasks.iter().any(|task| task.is_running(&lives.here)),
            has_hung: !paths::diagnosis_files(run).is_empty(),
            failed_with: tasks.iter().find_map(|task| task.job_failed_with),
            has_times: !paths::time_files(run).is_empty(),
            started_by: super::started_by(manifest.as_ref()),
            job,
            ..RunRecords::default()
        };
        for (profile, summary) in ncu_turns {
            match read_turn(&profile, summary, &lives, &mut records) {
                Ok(turn) => records.turns.push(turn),
                Err(error) => records.unreadable.push(format!("{error:#}")),
            }
        }
        // Readings are the GPU counter results that our library has collected by itself, without ncu.
        records.readings = read_readings(run, &records.job, &mut records.unreadable);
        let mut nsys_reports = Vec::new();
        // Look for Nsight Systems reports only if the run was meant to produce them, as that of `rangeshim nsys` is.
        if records.asked.as_ref().is_some_and(|asked| asked.owed.nsys_reports) {
            nsys_reports = nsys::files(run, nsys::REPORT);
            records.unreadable.extend(nsys::missing_reports(run, &records.job, &tasks));
        }

        let mut times_files = TimesFiles::default();
        let mut windows = Vec::new();
        if times_wanted == TimesWanted::Yes {
            times_files = TimesFiles::in_run(run, &records.job, &mut records.unreadable);
            windows = traces::windows(run, &mut records.unreadable);
        }
        // The user can change what a running job measures, so the directory may hold results of several such requests.
        // Find the latest, since the report covers only its timed NCCL calls and traced training steps.
        let latest = latest_request(&records, manifest.as_ref(), &times_files, &windows);
        let times = (times_wanted == TimesWanted::Yes).then(|| {
            times_files.keep_answers_to(&latest);
            // Each process numbers the requests itself, so a window's request goes by the rank that has written it. The
            // command writes windows only for a job that has no other request.
            windows.retain(|window| {
                records.job.writer_of(window).is_none_or(|rank| latest.is_answered_by(rank.id, window.answers()))
            });
            let is_explain = latest.request.kind == Some(RequestKind::Explain) || !windows.is_empty();
            let (times, mut reader) = times::study(&records.job, &times_files, windows, is_explain);
            records.unreadable.append(&mut reader.unreadable);
            times
        });
        let has_a_request = latest.request.kind.is_some()
            || records.job.ranks().iter().any(|rank| !rank.journal.selectors.is_empty())
            || manifest.as_ref().is_some_and(asks_anything);
        Ok(RunResults {
            has_a_request,
            path: run.into(),
            manifest,
            report: Report::new(records, &latest, times),
            nsys_reports,
            times_files,
        })
    }

    /// The job's program and arguments, with any secrets masked. Empty if they are not known.
    pub fn job_words(&self) -> Vec<Vec<u8>> {
        self.manifest.as_ref().map(Manifest::job).unwrap_or_default()
    }

    /// Whether the job ran over the demo's CPU imitations of CUDA and NCCL, and so says nothing about a GPU.
    pub fn ran_over_stand_ins(&self) -> bool {
        self.manifest.as_ref().is_some_and(|manifest| manifest.stand_ins)
    }
}

/// Whether the run's command or its policy file asks for a measurement, even if no rank has started yet.
fn asks_anything(manifest: &Manifest) -> bool {
    let in_the_file = manifest.policy_file.as_ref().and_then(|file| policy_file::read(file).ok());
    manifest.command != CommandName::Run
        || !manifest.select.is_empty()
        || in_the_file.is_some_and(|policy| policy.asks_anything())
}

/// What the run's `manifest` says that the user asked for. The analysis checks the results against that.
fn asked_by(manifest: &Manifest) -> Asked {
    Asked {
        owed: manifest.owed(),
        has_selection: !manifest.select.is_empty(),
        ranks: manifest.ranks.parse().unwrap_or_default(),
        marker: manifest.marker.parse().unwrap_or_default(),
        // The journals of `nsys --overhead` are in a folder for each launch, which a report does not read.
        comm_kernels: match manifest.command {
            CommandName::NsysOverhead => CommKernels::default(),
            _ => manifest.comm_kernels(),
        },
    }
}

/// Reads the journals and ncu's results in the folder of one profiled rank. Messages about bad journals go to
/// `records`.
fn read_turn(profile: &Profile, summary: Summary, lives: &Lives, records: &mut RunRecords) -> Result<NcuTurn> {
    let mut loaded = load_job(&profile.folder, KeptCalls::None, lives)?;
    records.unreadable.append(&mut loaded.unreadable);
    Ok(NcuTurn {
        job: loaded.job,
        ranks: summary.ranks.parse().unwrap_or_default(),
        results: profile.results()?,
        is_finished: summary.finished,
        stalled_after: summary.stalled_after,
        is_kernel_replay: summary.kernel_replay,
        passes: summary.passes,
        dropped_metrics: summary.dropped_metrics,
        ncu_errors: summary.errors,
        sm_clock: summary.sm_clock,
        report: profile.report(),
        log: profile.log(),
    })
}

/// Reads the GPU counter results that the ranks have saved, each with the rank of `job` that has written it. Messages
/// about bad files go to `unreadable`.
fn read_readings(run: &Path, job: &Job, unreadable: &mut Vec<String>) -> Vec<RankReading> {
    let mut readings = Vec::new();
    for file in paths::reading_files(run) {
        match Reading::read(&file) {
            Ok(reading) => {
                let Reading { host, pid, journal, rank, .. } = &reading;
                let rank = job.id_of_writer(Writer { host, pid: *pid, journal_started: *journal, number: *rank });
                readings.push(RankReading { rank, reading });
            }
            Err(error) => unreadable.push(format!("{} cannot be read: {error}", file.display())),
        }
    }
    readings
}

/// Finds the job's latest *request* (a policy that asks to measure something), which the report is about. A running job
/// can be given one policy after another through its policy file, and a `serial` number identifies each.
///
/// That is the latest request that a rank has `adopted`, unless the job is still running and its policy file holds
/// another request, which no rank has noticed yet.
fn latest_request(
    records: &RunRecords,
    manifest: Option<&Manifest>,
    times: &TimesFiles,
    windows: &[Window],
) -> LatestRequest {
    // To find the job's latest profiling request, we cannot rely on the ranks' journal files alone, since those may
    // lag. So also collect the rank and the request that each saved result of GPU counters names.
    let of_readings = records.readings.iter().map(|it| (it.rank, it.reading.request));
    // Likewise, each window that a rank has written names its request.
    let of_windows = windows.iter().filter_map(|window| Some((records.job.writer_of(window)?.id, window.answers())));
    let adopted = LatestRequest::find(&records.job, of_readings.chain(of_windows).chain(times.requests()));
    // The user can change what a running job measures by rewriting its policy file, but ranks take some seconds to
    // notice. So we read that file too, in order not to show the old settings' results as those of the new ones.
    let in_the_file = manifest.and_then(|manifest| policy_file::read(manifest.policy_file.as_ref()?).ok());
    match in_the_file {
        Some(policy)
            if records.job.is_running() && policy.asks_anything() && policy.serial != adopted.request.serial =>
        {
            LatestRequest::unnoticed(Request {
                serial: policy.serial,
                // `ordinal` is a profiling request's position, from 1, among those that a rank has acted on. No rank
                // has noticed this request yet, so it gets 0.
                ordinal: 0,
                kind: Some(RequestKind::of(&policy.mode)),
            })
        }
        _ => adopted,
    }
}
