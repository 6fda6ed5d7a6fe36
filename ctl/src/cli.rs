//! The command line. The names of its commands and flags are a public interface.
//!
//! clap makes `--help` of the doc comments on these types, so notes for developers are plain comments here.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;
use rangeshim_protocol::{CommKernels, InputError, Marker, Metrics, Ranks, Selection, StepCount, WatchTime, duration};

/// Profile one NCCL collective of an unchanged multi-GPU job, without a hang.
#[derive(Parser)]
#[command(version, after_help = EXAMPLE)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

/// The script that completes rangeshim's commands and flags in `shell`. It is generated from a copy of the command line
/// without the hidden commands, which clap's generator would offer too.
pub fn completions(shell: Shell) -> Vec<u8> {
    let whole_cli = Cli::command();
    let shown = whole_cli.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command = clap::Command::new("rangeshim").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "rangeshim", &mut script);
    script
}

const EXAMPLE: &str =
    "Example:\n  rangeshim ncu --select op=reduce_scatter,skip=2 -- torchrun --nproc-per-node 2 train.py";

#[derive(Subcommand)]
pub enum Command {
    /// Show where all of a job's time goes, largest cause first, and what to read or profile next
    Explain(Explain),
    /// Profile the selection under Nsight Compute
    #[command(after_help = EXAMPLE)]
    Ncu(Ncu),
    /// Collect hardware counters for the selection in one launch, without ncu
    Counters(Counters),
    /// Trace a short window with Nsight Systems, and let the job run on
    Nsys(Nsys),
    /// Only preload the library: for a profiler line of your own, or to time collectives
    Run(Run),
    /// Show the job's collectives, each with a selector to paste
    List(List),
    /// Print what a run measured
    Report(Report),
    /// Show where each rank of a live, hung or killed job is
    Status(Status),
    /// Write and read the policy file that RANGESHIM_POLICY names
    #[command(subcommand)]
    Policy(PolicyAction),
    /// Check this machine, and give the fix for each failure
    Doctor(Doctor),
    /// Profile a built-in two-rank job, or show the library at work if there is no GPU
    Demo(Demo),
    /// Run the built-in two-rank GPU job by itself, to try a profiler line on it
    DemoJob(DemoJob),
    /// Print the library's path, for LD_PRELOAD
    LibPath {
        /// Put it under this folder, which other nodes or a container can see [default: $RANGESHIM_LIB_DIR, or a
        /// private cache]
        #[arg(long)]
        dir: Option<PathBuf>,
    },
    /// Print the script that completes commands and flags in a shell
    Completions { shell: Shell },
    #[command(hide = true)]
    PassGate(PassGate),
    #[command(hide = true)]
    GatherJob(GatherJob),
}

// The arguments of a hidden command, the job that `rangeshim doctor` measures. It has a rank on each of the `gpus`,
// which contributes `bytes` to each all-gather. With `one_by_one`, no rank makes a call before all have finished the
// last.
#[derive(Args)]
pub struct GatherJob {
    #[arg(long, required = true, value_delimiter = ',')]
    pub gpus: Vec<usize>,
    #[arg(long)]
    pub bytes: usize,
    #[arg(long)]
    pub calls: u32,
    #[arg(long)]
    pub one_by_one: bool,
    #[arg(long)]
    pub as_separate_hosts: bool,
}

// The arguments of a hidden command that `rangeshim ncu` has ncu launch in place of the job, to delay that launch. The
// command creates `file`, and executes `job` once the process with the pid `keeper` has removed the file.
#[derive(Args)]
pub struct PassGate {
    pub file: PathBuf,
    pub keeper: u32,
    #[arg(required = true, last = true)]
    pub job: Vec<OsString>,
}

#[derive(Args)]
pub struct Nodes {
    /// On how many nodes this line runs, where the job is a script that starts a launcher [default: from
    /// torchrun's --nnodes, or from srun]
    #[arg(long = "nodes", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub count: Option<u32>,
}

/// What gets a range. A flag takes the place of its variable, and both override a policy file.
#[derive(Args)]
pub struct Choice {
    /// Which calls get a range, as in op=allreduce,size=1MiB..,skip=10. May be repeated
    ///
    /// Terms: op, size, dtype, nranks, peer, comm, group, layer and at match NCCL calls; provider matches
    /// other libraries' communication too; kernel and except match kernels by name; app matches the
    /// job's own cudaProfilerStart. skip, count, every and span say which matches get a range, and
    /// whole_graph makes it hold a CUDA graph's whole replay.
    #[arg(long, value_name = "SELECTOR")]
    pub select: Vec<Selection>,
    /// Which ranks: 0, 1,4-6, all or local:0 [default: 0; all for nsys and --time]
    #[arg(long, value_name = "LIST", allow_negative_numbers = true)]
    pub ranks: Option<Ranks>,
    /// What marks a range: profiler, nvtx, both or none [default: both]
    #[arg(long)]
    pub marker: Option<Marker>,
}

impl Choice {
    /// The selectors of all `--select` flags as one selection, or `None` if the flag is not given.
    pub fn selection(&self) -> Result<Option<Selection>, InputError> {
        let texts: Vec<_> = self.select.iter().map(Selection::to_string).collect();
        (!texts.is_empty()).then(|| texts.join(";").parse()).transpose()
    }
}

#[derive(Args)]
pub struct PolicyAndJob {
    #[command(flatten)]
    pub choice: Choice,
    /// A policy file to start from [default: $RANGESHIM_POLICY]
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    #[command(flatten)]
    pub start: Start,
}

/// What every command that launches a job takes.
#[derive(Args)]
pub struct Start {
    /// The run directory [default: a new one under ./rangeshim-runs]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Print the exact command and environment, and launch nothing
    #[arg(long)]
    pub dry_run: bool,
    /// End the job when no rank has progressed for this long: 90, 2s, 5m, or 0 for never [default:
    /// 10m for ncu and list, otherwise never]
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    pub stall_timeout: Option<Duration>,
    /// A further kernel that waits for peers, and so is to count as communication. May be repeated [default:
    /// $RANGESHIM_COMM_KERNELS]
    #[arg(long = "comm-kernel", value_name = "GLOB")]
    pub comm_kernels: Vec<CommKernels>,
    /// The job's program and arguments. No shell reads them
    #[arg(value_name = "JOB", required = true, last = true)]
    pub job: Vec<OsString>,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub launch: PolicyAndJob,
    /// Time the chosen calls on the GPU, in place of marking them [default with this: every call, on all ranks]
    #[arg(long)]
    pub time: bool,
    /// End the job once the chosen ranks have made their last range
    #[arg(long)]
    pub stop_after: bool,
}

/// The counters that a job is to collect by itself.
#[derive(Args)]
pub struct Collect {
    /// Presets (default, dram, pcie, nvlink, paths, cache, stalls, full) or metric names, separated by commas
    ///
    /// Each pass that they need takes another occurrence of the chosen collective.
    #[arg(long, value_name = "LIST")]
    metrics: Vec<Metrics>,
    /// Read every series of the step, or those that --select leaves, and with kernel= every matching kernel [default
    /// metrics with this: paths]
    #[arg(long)]
    pub each: bool,
    /// Which CUPTI to use, as a file or its folder [default: the job's own, or a CUDA toolkit's]
    #[arg(long, value_name = "PATH")]
    cupti: Option<PathBuf>,
}

impl Collect {
    /// The metrics of all `--metrics` flags as one list, or `None` if the flag is not given.
    pub fn metrics(&self) -> Result<Option<Metrics>, InputError> {
        let texts: Vec<_> = self.metrics.iter().map(Metrics::to_string).collect();
        (!texts.is_empty()).then(|| texts.join(",").parse()).transpose()
    }

    /// The preset of metrics that is collected if `--metrics` is not given.
    pub fn usual_metrics(&self) -> Result<Metrics, InputError> {
        if self.each { "paths" } else { "default" }.parse()
    }

    /// The path of `--cupti`, made absolute.
    pub fn cupti(&self) -> std::io::Result<Option<PathBuf>> {
        self.cupti.as_ref().map(std::path::absolute).transpose()
    }
}

#[derive(Args)]
pub struct Explain {
    #[command(flatten)]
    pub start: Start,
    /// How long to watch the job once its start-up is over, as in 90s or 5m [default: 20s, or more for long steps]
    #[arg(long = "for", value_name = "TIME", value_parser = WatchTime::parse_length)]
    pub length: Option<Duration>,
    /// How many traced steps the parts of a step are means of [default: 3]
    #[arg(long, value_name = "N", value_parser = step_count_parser())]
    pub steps: Option<u32>,
    /// Which CUPTI to use, as a file or its folder [default: the job's own, or a CUDA toolkit's]
    #[arg(long, value_name = "PATH")]
    pub cupti: Option<PathBuf>,
    /// End the job once the result is complete
    #[arg(long)]
    pub stop_after: bool,
    #[command(flatten)]
    pub nodes: Nodes,
    /// The form of the result
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub format: Format,
}

/// The parser of `--steps`, which accepts from 1 up to the most steps that the library traces.
fn step_count_parser() -> clap::builder::RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=i64::from(StepCount::MOST))
}

#[derive(Args)]
pub struct Counters {
    #[command(flatten)]
    pub launch: PolicyAndJob,
    #[command(flatten)]
    pub collect: Collect,
    /// End the job once the result is complete
    #[arg(long)]
    pub stop_after: bool,
    #[command(flatten)]
    pub nodes: Nodes,
    /// The form of the result
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub format: Format,
}

#[derive(Args)]
pub struct Nsys {
    #[command(flatten)]
    pub launch: PolicyAndJob,
    /// Also sample the GPUs' metrics, which needs permission to read counters
    #[arg(long)]
    pub gpu_metrics: bool,
    /// Run the job plain and under each costly feature of nsys in turn, and print what each costs
    #[arg(long, conflicts_with = "stop_after")]
    pub overhead: bool,
    /// End the job once the report is saved
    #[arg(long)]
    pub stop_after: bool,
    /// Which nsys to use [default: from PATH, CUDA_HOME or the usual folders]
    #[arg(long, value_name = "PATH")]
    pub nsys: Option<PathBuf>,
    /// One more argument for nsys, as in --nsys-arg=--trace=cuda,nvtx,osrt. May be repeated
    #[arg(long, value_name = "ARGUMENT", allow_hyphen_values = true)]
    pub nsys_arg: Vec<String>,
    #[command(flatten)]
    pub nodes: Nodes,
    /// The form of the result
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub format: Format,
}

#[derive(Args)]
pub struct List {
    #[command(flatten)]
    pub start: Start,
    #[command(flatten)]
    pub nodes: Nodes,
    /// Also list the names of the job's kernels
    #[arg(long)]
    pub kernels: bool,
    /// Stop the job once one pattern of calls has been repeating for this long [default: 5s, or 30s while it
    /// could still be a micro-batch]
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    pub settle: Option<Duration>,
    /// Stop the job after this long in any case; 0 for never [default: 15m]
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    pub limit: Option<Duration>,
    /// The form of the result
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub format: Format,
}

#[derive(Args)]
pub struct Ncu {
    #[command(flatten)]
    pub launch: PolicyAndJob,
    #[command(flatten)]
    pub nodes: Nodes,
    #[command(flatten)]
    pub profiler: Profiler,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Nsight Compute")]
pub struct Profiler {
    /// Presets (default, dram, pcie, nvlink, paths, cache, stalls), or ncu's metrics, sets and sections
    ///
    /// Separate them with commas. Write set:NAME or section:NAME where a name could be either. ncu
    /// launches the job once for each pass that they need; the default preset needs one.
    #[arg(long, value_name = "LIST")]
    pub metrics: Vec<String>,
    /// Profile whole ranges, or compute kernels one by one in a single launch of the job
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub replay: Replay,
    /// Let the job finish in each pass, instead of ending it after the last range
    #[arg(long)]
    pub to_end: bool,
    /// End the job after the last range, which is the default
    #[arg(long, conflicts_with = "to_end")]
    pub stop_after: bool,
    /// Let ncu lock the GPU's clocks. If ncu is killed, they may stay locked
    #[arg(long)]
    pub lock_clocks: bool,
    /// Which ncu to use [default: from PATH, CUDA_HOME or the usual folders]
    #[arg(long, value_name = "PATH")]
    pub ncu: Option<PathBuf>,
    /// One more argument for ncu. May be repeated
    #[arg(long, value_name = "ARGUMENT", allow_hyphen_values = true)]
    pub ncu_arg: Vec<String>,
    /// The form of the result
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub format: Format,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
    Csv,
}

/// ncu's replay mode.
#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
pub enum Replay {
    #[default]
    AppRange,
    Kernel,
}

#[derive(Clone, Copy, Default, ValueEnum)]
pub enum ReportFormat {
    #[default]
    Table,
    Json,
    Csv,
    /// One page that works offline
    Html,
    /// A trace of the timed calls and the traced kernels, for ui.perfetto.dev
    Perfetto,
}

#[derive(Args)]
pub struct Report {
    /// A run directory, or a RANGESHIM_DIR [default: the latest under ./rangeshim-runs]
    pub run: Option<PathBuf>,
    /// Show its figures beside those of this run
    #[arg(long, value_name = "RUN")]
    pub compare: Option<PathBuf>,
    /// The form of the result
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub format: ReportFormat,
}

#[derive(Args)]
pub struct Status {
    /// A run directory, or a RANGESHIM_DIR [default: the latest under ./rangeshim-runs]
    pub run: Option<PathBuf>,
    /// The form of the result
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub format: Format,
}

#[derive(Subcommand)]
pub enum PolicyAction {
    /// Write a policy file, or replace one atomically, also under a running job
    #[command(mut_arg("select", |select| select.required_unless_present_any(["explain", "each", "steps"])))]
    Set {
        file: PathBuf,
        #[command(flatten)]
        choice: Choice,
        #[command(flatten)]
        collect: Collect,
        /// Time the chosen calls on the GPU, in place of marking them [default with this: all ranks]
        #[arg(long, conflicts_with_all = ["metrics", "each"])]
        time: bool,
        /// Have the job watched and traced, as by `rangeshim explain`; `rangeshim report` then has the answer
        #[arg(long, conflicts_with_all = ["select", "ranks", "marker", "metrics", "each", "time"])]
        explain: bool,
        /// With --explain, how long to watch the job, as in 90s or 5m [default: 20s]
        #[arg(long = "for", value_name = "TIME", value_parser = WatchTime::parse_length, requires = "explain", conflicts_with = "select")]
        length: Option<Duration>,
        /// With --explain, how many traced steps the parts of a step are means of [default: 3]
        #[arg(long, value_name = "N", value_parser = step_count_parser(), requires = "explain", conflicts_with = "select")]
        steps: Option<u32>,
    },
    /// Print a policy file
    Show {
        file: PathBuf,
        /// The form of the result
        #[arg(long, value_enum, default_value_t, ignore_case = true)]
        format: Format,
    },
    /// Make a policy file select nothing
    Clear { file: PathBuf },
}

#[derive(Args)]
pub struct Doctor {
    /// Check the NCCL of this Python [default: python3]
    #[arg(long, value_name = "PATH")]
    pub python: Option<PathBuf>,
    /// Check the NCCL of this program or library instead
    #[arg(long, value_name = "PATH", conflicts_with = "python")]
    pub binary: Option<PathBuf>,
    /// Which ncu to check [default: from PATH, CUDA_HOME or the usual folders]
    #[arg(long, value_name = "PATH")]
    pub ncu: Option<PathBuf>,
    /// Which CUPTI to check [default: a CUDA toolkit's, or python3's]
    #[arg(long, value_name = "PATH")]
    pub cupti: Option<PathBuf>,
    /// Which nsys to check [default: as for ncu]
    #[arg(long, value_name = "PATH")]
    pub nsys: Option<PathBuf>,
    /// Also run the built-in job on GPUs that other processes use, which can slow those or take their memory
    #[arg(long)]
    pub use_busy_gpus: bool,
    /// End each run of the built-in job after this long; 0 for never
    #[arg(long, value_name = "TIME", value_parser = duration::parse, default_value = "90s")]
    pub limit: Duration,
    /// The form of the result
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub format: Format,
}

#[derive(Args)]
pub struct Demo {
    #[command(flatten)]
    pub choice: Choice,
    /// The run directory [default: a new one under ./rangeshim-runs]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Print the exact command and environment, and launch nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Use the CPU stand-ins even if there is a GPU
    #[arg(long)]
    pub stand_ins: bool,
    #[command(flatten)]
    pub profiler: Profiler,
}

/// How many steps the built-in job runs by default.
pub const DEMO_STEPS: u32 = 4;
/// How many elements each rank of the built-in job contributes by default. A rank can send this few without waiting for
/// its peer, which keeps a profiled collective short where two ranks share a GPU.
pub const DEMO_ELEMENTS: u32 = 4096;

#[derive(Args)]
pub struct DemoJob {
    /// Steps to run. Each is an all-gather, a reduce-scatter, a group of two broadcasts and an all-reduce
    #[arg(long, default_value_t = DEMO_STEPS)]
    pub steps: u32,
    /// The float32 elements that each rank contributes
    #[arg(long, default_value_t = DEMO_ELEMENTS, value_parser = clap::value_parser!(u32).range(1..=1 << 28))]
    pub elements: u32,
    /// Run both ranks as threads on one GPU, so that their kernels overlap. It needs NCCL 2.30 or later
    #[arg(long)]
    pub overlap: bool,
    /// Run a plain ring, whatever NCCL_ALGO, NCCL_PROTO and NCCL_TUNER_PLUGIN say
    #[arg(long)]
    pub plain: bool,
}
