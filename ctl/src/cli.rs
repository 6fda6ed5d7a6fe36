//! The command line. The names of its commands and flags are a public interface.
//!
//! clap makes `--help` of the doc comments on these types, so notes for developers are plain comments here.

mod examples;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use clap_complete::Shell;
use rangeshim_protocol::{CommKernels, InputError, Marker, Metrics, Ranks, Selection, StepCount, WatchTime, duration};

/// Find out why a multi-GPU job is slow or hung, and profile its NCCL collectives, without changing its code.
#[derive(Parser)]
#[command(version, after_help = examples::OVERVIEW)]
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

#[derive(Subcommand)]
pub enum Command {
    /// Find out why a job is slow: shows where its time goes, and what to read or profile next
    #[command(after_help = examples::EXPLAIN)]
    Explain(Explain),
    /// Profile a collective or a kernel with Nsight Compute
    #[command(after_help = examples::NCU)]
    Ncu(Ncu),
    /// Collect GPU hardware counters for a collective or a kernel, in one run of the job and without ncu
    #[command(after_help = examples::COUNTERS)]
    Counters(Counters),
    /// Trace a short part of a job with Nsight Systems, and let the job run on
    #[command(after_help = examples::NSYS)]
    Nsys(Nsys),
    /// Run a job with rangeshim's library preloaded: to time its collectives, or to use your own profiler
    #[command(after_help = examples::RUN)]
    Run(Run),
    /// List a job's collectives, each with the --select value that picks it
    #[command(after_help = examples::LIST)]
    List(List),
    /// Print the results of an earlier run, or compare two runs
    #[command(after_help = examples::REPORT)]
    Report(Report),
    /// Diagnose a hang: shows where each rank of a running, hung or killed job is
    #[command(after_help = examples::STATUS)]
    Status(Status),
    /// Tell a running job what to measure, through a policy file
    #[command(subcommand, after_help = examples::POLICY)]
    Policy(PolicyAction),
    /// Check that this machine is ready for profiling, and show how to fix what is not
    #[command(after_help = examples::DOCTOR)]
    Doctor(Doctor),
    /// Try rangeshim on a built-in job, with or without a GPU
    #[command(after_help = examples::DEMO)]
    Demo(Demo),
    /// Run the built-in two-rank GPU job by itself, to have a job to try other commands on
    #[command(after_help = examples::DEMO_JOB)]
    DemoJob(DemoJob),
    /// Print the path of rangeshim's library, for LD_PRELOAD
    #[command(after_help = examples::LIB_PATH)]
    LibPath {
        /// Unpack the library under this folder, so that other nodes or a container can see it [default:
        /// $RANGESHIM_LIB_DIR, or a private cache]
        #[arg(long)]
        dir: Option<PathBuf>,
    },
    /// Print a tab-completion script for a shell
    #[command(after_help = examples::COMPLETIONS)]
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
    /// The number of nodes on which you run this same command. Give it if JOB is a script that starts the launcher
    /// [default: from torchrun's --nnodes, or from srun]
    #[arg(long = "nodes", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub count: Option<u32>,
}

/// What gets a range. A flag takes the place of its variable, and both override a policy file.
#[derive(Args)]
pub struct Choice {
    /// Which calls to profile, as in op=allreduce,size=1MiB..,skip=10. May be repeated
    ///
    /// `rangeshim list` prints a selector for each of a job's collectives.
    /// To write your own, join terms with commas. A call must match them all.
    ///
    /// What to match:
    ///   op=allreduce+allgather  any of these NCCL operations
    ///   size=1MiB..8MiB         the message size; either bound may be left out
    ///   dtype=bf16              the element type
    ///   nranks=8                the communicator's size
    ///   peer=3                  the peer or root rank
    ///   comm=2                  the rank's third communicator, in order of creation
    ///   group=tp                the process group's purpose or name
    ///   layer=layers.12         the model layer that makes the call
    ///   at=train.py:42          a file, line or function in the call's stack
    ///   provider=vllm           another library's communication kernels
    ///   kernel=gemm*            kernels by name, instead of NCCL calls
    ///   except=nccl*            with kernel=, the names to leave out
    ///   compute                 with kernel=, leave out communication kernels
    ///   app                     the job's own cudaProfilerStart, instead of NCCL calls
    ///
    /// Which of the matching calls to profile (by default, only the first):
    ///   skip=10                 skip the first 10; first calls include NCCL's set-up
    ///   count=3                 make 3 profiler ranges; count=all has no limit
    ///   every=100               start a range at every 100th matching call
    ///   span=4                  make each range cover 4 matching calls
    ///   whole_graph             in a CUDA graph, profile the whole replay
    #[arg(long, value_name = "SELECTOR", verbatim_doc_comment)]
    pub select: Vec<Selection>,
    /// Which ranks to profile: a list such as 1,4-6, or all, or local:0 for the first rank of each node [default: 0;
    /// all for nsys and --time]
    #[arg(long, value_name = "LIST", allow_negative_numbers = true)]
    pub ranks: Option<Ranks>,
    /// How to mark the selected calls for a profiler: profiler (cuProfilerStart and cuProfilerStop), nvtx (an NVTX
    /// range), both or none [default: both]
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
    /// Read what to measure from this file, which `rangeshim policy set` writes. Flags override it
    /// [default: $RANGESHIM_POLICY]
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
    #[command(flatten)]
    pub start: Start,
}

/// What every command that launches a job takes.
#[derive(Args)]
pub struct Start {
    /// The folder for the results, which is called the run directory [default: a new one under ./rangeshim-runs]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Print the exact command and environment, and launch nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Treat the job as hung, and end it, when no rank has made progress for this long: 90s, 5m, or 0 for never
    /// [default: 10m for ncu and list, otherwise never]
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    pub stall_timeout: Option<Duration>,
    /// Count kernels with this name as communication, as for a custom all-reduce that waits for other ranks. May be
    /// repeated [default: $RANGESHIM_COMM_KERNELS]
    #[arg(long = "comm-kernel", value_name = "GLOB")]
    pub comm_kernels: Vec<CommKernels>,
    /// The command that starts your job, as in `torchrun train.py`. It is run directly, without a shell
    #[arg(value_name = "JOB", required = true, last = true)]
    pub job: Vec<OsString>,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub launch: PolicyAndJob,
    /// Time NCCL calls on the GPU, instead of marking them for a profiler. This times every call on all ranks, unless
    /// you give --select or --ranks
    #[arg(long)]
    pub time: bool,
    /// End the job once the last selected call has been profiled
    #[arg(long)]
    pub stop_after: bool,
    #[command(flatten)]
    pub nodes: Nodes,
}

/// The counters that a job is to collect by itself.
#[derive(Args)]
pub struct Collect {
    /// What to count: presets (default, dram, pcie, nvlink, paths, cache, stalls, full) or metric names, separated by
    /// commas
    ///
    /// A GPU counts only some metrics at once, so a long list needs several passes. Each pass measures another repeat
    /// of the selected call, so the job must run for enough steps.
    #[arg(long, value_name = "LIST")]
    metrics: Vec<Metrics>,
    /// Measure every distinct collective of a training step, with one row for each. --select narrows them, and with
    /// kernel= each matching kernel gets a row. --metrics then defaults to paths
    #[arg(long)]
    pub each: bool,
    /// The libcupti.so (NVIDIA's profiling library) to use, or its folder [default: the job's own, or a CUDA toolkit's]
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
    /// How long to measure the job after its start-up, as in 90s or 5m [default: 20s, or more for long steps]
    #[arg(long = "for", value_name = "TIME", value_parser = WatchTime::parse_length)]
    pub length: Option<Duration>,
    /// How many steps to trace kernel by kernel. The per-step tables average over them [default: 3]
    #[arg(long, value_name = "N", value_parser = step_count_parser())]
    pub steps: Option<u32>,
    /// The libcupti.so (NVIDIA's profiling library) to use, or its folder [default: the job's own, or a CUDA toolkit's]
    #[arg(long, value_name = "PATH")]
    pub cupti: Option<PathBuf>,
    /// End the job once the result is complete
    #[arg(long)]
    pub stop_after: bool,
    #[command(flatten)]
    pub nodes: Nodes,
    /// The output format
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
    /// The output format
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
    /// Measure nsys's overhead: run the job without nsys, and then once with each costly feature of nsys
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
    /// The output format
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
    /// End the job once the same sequence of NCCL calls has been repeating for this long [default: 5s, or 30s if that
    /// sequence may be only a micro-batch]
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    pub settle: Option<Duration>,
    /// End the job after this long, even if its calls never repeat; 0 for never [default: 15m]
    #[arg(long, value_name = "TIME", value_parser = duration::parse)]
    pub limit: Option<Duration>,
    /// The output format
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
    /// What to count: presets (default, dram, pcie, nvlink, paths, cache, stalls), or ncu's metrics, sets and sections
    ///
    /// Separate them with commas. Write set:NAME or section:NAME where a name could be either. ncu
    /// launches the job again for each pass that the metrics need. The default preset needs one pass.
    #[arg(long, value_name = "LIST")]
    pub metrics: Vec<String>,
    /// ncu's replay mode. app-range works for collectives. kernel profiles compute kernels one by one, in a single
    /// launch of the job
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub replay: Replay,
    /// Let the job finish in each pass, instead of ending it after the last selected call
    #[arg(long)]
    pub to_end: bool,
    /// End the job after the last selected call, which is the default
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
    /// The output format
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
    /// A single web page with charts, which works offline
    Html,
    /// A trace of the timed calls and the traced kernels, for ui.perfetto.dev
    Perfetto,
}

#[derive(Args)]
pub struct Report {
    /// The run directory: the folder that --out or RANGESHIM_DIR named [default: the latest under ./rangeshim-runs]
    pub run: Option<PathBuf>,
    /// Compare with this other run, and say what has changed since it
    #[arg(long, value_name = "RUN")]
    pub compare: Option<PathBuf>,
    /// The output format
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub format: ReportFormat,
}

#[derive(Args)]
pub struct Status {
    /// The run directory: the folder that --out or RANGESHIM_DIR named [default: the latest under ./rangeshim-runs]
    pub run: Option<PathBuf>,
    /// The output format
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub format: Format,
}

#[derive(Subcommand)]
pub enum PolicyAction {
    /// Write a policy file. A running job that follows the file starts the new measurement
    #[command(after_help = examples::POLICY_SET)]
    #[command(mut_arg("select", |select| select.required_unless_present_any(["explain", "each", "steps"])))]
    Set {
        /// The policy file, which the job was given with --policy or RANGESHIM_POLICY
        file: PathBuf,
        #[command(flatten)]
        choice: Choice,
        #[command(flatten)]
        collect: Collect,
        /// Time the selected calls on the GPU, instead of marking them for a profiler. --ranks then defaults to all
        #[arg(long, conflicts_with_all = ["metrics", "each"])]
        time: bool,
        /// Measure the job as `rangeshim explain` does. `rangeshim report` then prints the result
        #[arg(long, conflicts_with_all = ["select", "ranks", "marker", "metrics", "each", "time"])]
        explain: bool,
        /// With --explain, how long to measure the job, as in 90s or 5m [default: 20s]
        #[arg(long = "for", value_name = "TIME", value_parser = WatchTime::parse_length, requires = "explain", conflicts_with = "select")]
        length: Option<Duration>,
        /// With --explain, how many steps to trace kernel by kernel [default: 3]
        #[arg(long, value_name = "N", value_parser = step_count_parser(), requires = "explain", conflicts_with = "select")]
        steps: Option<u32>,
    },
    /// Print what a policy file asks for
    #[command(after_help = examples::POLICY_SHOW)]
    Show {
        /// The policy file, which the job was given with --policy or RANGESHIM_POLICY
        file: PathBuf,
        /// The output format
        #[arg(long, value_enum, default_value_t, ignore_case = true)]
        format: Format,
    },
    /// Stop measuring: make a policy file select nothing
    #[command(after_help = examples::POLICY_CLEAR)]
    Clear {
        /// The policy file, which the job was given with --policy or RANGESHIM_POLICY
        file: PathBuf,
    },
}

#[derive(Args)]
pub struct Doctor {
    /// Check the NCCL that this Python interpreter uses [default: python3]
    #[arg(long, value_name = "PATH")]
    pub python: Option<PathBuf>,
    /// Check the NCCL that this program or library is linked with, instead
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
    /// The output format
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    pub format: Format,
}

#[derive(Args)]
pub struct Demo {
    #[command(flatten)]
    pub choice: Choice,
    /// The folder for the results, which is called the run directory [default: a new one under ./rangeshim-runs]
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
