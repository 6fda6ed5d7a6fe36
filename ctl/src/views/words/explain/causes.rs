//! The words for the answer of `explain`: each cause of the watched time, what to do about it, and what was watched.

use rangeshim_analysis::job::RankId;
use rangeshim_analysis::report::Report;
use rangeshim_analysis::times::{
    BlamedLine, Cause, CauseKind, DataLoaderUse, HostLine, PhaseKind, PhaseTimes, SlowCause, Straggler, Timing,
    Unexplained, Watch,
};
use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::{KernelName, size};

use super::phases::idle_sentence;
pub use super::phases::phase_name;
use crate::base::output::time;
use crate::views::words::names::{Names, capitalised};
use crate::views::words::numbers::{share, shortened};

/// A sentence lists at most this many ranks. If there are more, it only says how many.
const MOST_LISTED: usize = 8;
/// A line that holds less of its cause than this is not named in the cause's sentence.
const LEAST_NAMED_LINE_SHARE: f64 = 0.2;

/// The name of a kind of cause in JSON and CSV.
pub fn kind_name(kind: &CauseKind) -> &'static str {
    match kind {
        CauseKind::Straggler => "straggler",
        CauseKind::Imbalance { .. } => "imbalance",
        CauseKind::Pause { .. } => "pause",
        CauseKind::Host { .. } => "host",
        CauseKind::Transfer { .. } => "transfer",
        CauseKind::Compute => "compute",
        CauseKind::Unknown(_) => "unknown",
    }
}

/// The name of a kind of cause for people, with which a line can begin.
pub fn title(kind: &CauseKind) -> &'static str {
    match kind {
        CauseKind::Straggler => "Waiting for stragglers",
        CauseKind::Imbalance { .. } => "Load imbalance",
        CauseKind::Pause { .. } => "Waiting for pauses",
        CauseKind::Host { .. } => "Idle GPUs",
        CauseKind::Transfer { .. } => "Communication",
        CauseKind::Compute => "Compute",
        CauseKind::Unknown(_) => "Unexplained",
    }
}

/// `ranks` as in `rank 1` or `ranks 3-7`. Many that do not lie together are only counted.
pub fn some_ranks(ranks: &[RankId], names: Names) -> String {
    let listed = names.ranks(ranks.iter().copied());
    if listed.split(',').count() > MOST_LISTED { counted(ranks.len() as u64, "rank", "ranks") } else { listed }
}

/// What takes the share of the watched time that `cause` has, in one or two sentences.
pub fn sentence(cause: &Cause, report: &Report) -> String {
    let names = Names::of(&report.job);
    let part = share(cause.share);
    let who = capitalised(&some_ranks(&cause.ranks, names));
    let is_one = cause.ranks.len() == 1;
    let place = places(&cause.lines);
    let kernel = cause.kernel.as_ref().map(|(name, _)| shortened(name.short()));
    match &cause.kind {
        CauseKind::Straggler => {
            let verbs = if is_one { "is a straggler, and holds" } else { "are stragglers, and hold" };
            format!("{who} {verbs} up the others for {part} of the time{}", why_slow(report, names))
        }
        CauseKind::Imbalance { is_on_hosts } => {
            let why = match (place, kernel) {
                (Some(place), _) if *is_on_hosts => format!(". The late rank's CPU is {place}"),
                (_, Some(kernel)) => format!(". Their GPUs get uneven work, mainly in {kernel}"),
                _ => String::new(),
            };
            format!("Load imbalance takes {part} of the time: ranks wait for a different rank from step to step{why}.")
        }
        CauseKind::Pause { times, usual_ns, every_steps } => {
            let verbs = if is_one { "pauses" } else { "pause" };
            let how_often = match (times, every_steps) {
                (1, _) => format!("once, for {}", time(*usual_ns)),
                (_, Some(steps @ 2..)) => format!("every {steps} steps or so, for about {}", time(*usual_ns)),
                _ => format!("{times} times, for about {}", time(*usual_ns)),
            };
            let why = place.map_or(String::new(), |place| format!(". During a pause, the CPU is {place}"));
            format!("{who} {verbs} {how_often}, which holds up the others for {part} of the time{why}.")
        }
        CauseKind::Host { is_beside_a_stall } => {
            let another = if *is_beside_a_stall { "another " } else { "" };
            let why = place.map_or(String::new(), |place| format!(". Meanwhile the CPU is {place}"));
            // One rank's kernel can fill the GPU, and the kernels of another rank in its process then wait to start.
            if report.job.current_ranks().any(|rank| rank.gpu.is_shared && rank.gpu.other_processes == 0) {
                return format!(
                    "A rank has no kernel running for {another}{part} of the time. It waits for the CPU to launch work, \
                     or for another rank that shares its GPU{why}."
                );
            }
            format!("The GPUs are idle for {another}{part} of the time, waiting for the CPU to launch work{why}.")
        }
        CauseKind::Transfer { waiting_share } if *waiting_share >= 0.01 => format!(
            "Communication that is not overlapped with compute takes {part} of the time. That includes short waits for \
             other ranks ({} of the time).",
            share(*waiting_share)
        ),
        CauseKind::Transfer { .. } => {
            format!("Transfers that are not overlapped with compute take {part} of the time.")
        }
        CauseKind::Compute => {
            let most = kernel.map_or(String::new(), |kernel| format!(", mainly in {kernel}"));
            format!("The GPUs compute for {part} of the time{most}.")
        }
        CauseKind::Unknown(Unexplained::InAWaitingKernel) => format!(
            "{part} of the time is unexplained: the GPUs were in {}, which seems to wait for other ranks.",
            kernel.unwrap_or_else(|| "a kernel".into())
        ),
        CauseKind::Unknown(why) => {
            let host = place.map_or(String::new(), |place| format!(". Meanwhile the CPU is {place}"));
            format!("{part} of the time is unexplained: {}{host}.", unexplained(*why).0)
        }
    }
}

/// Why most of the unknown time is unknown, and what would tell.
pub fn unexplained(why: Unexplained) -> (&'static str, &'static str) {
    match why {
        Unexplained::UntracedCommunication => (
            "communication kernels ran, but there is no kernel trace to show whether compute overlapped them",
            "A kernel trace is needed to explain that time. The warnings say why this run has none.",
        ),
        Unexplained::UnseenOwnTime => (
            "no communication kernel ran, and rangeshim could not see whether the GPUs were computing or idle",
            "To explain that time, measure for longer, as with `rangeshim explain --for 60s`.",
        ),
        Unexplained::IdleWhileTraced => (
            "the GPUs were idle in traced steps, which may be the overhead of tracing itself",
            "To explain that time, run the job for more steps, so that some are measured without tracing.",
        ),
        Unexplained::UnmatchedCalls => (
            "some calls could not be matched across ranks, so their time cannot be split into waiting and transfer",
            "`rangeshim report --format perfetto` shows those calls on all ranks.",
        ),
        Unexplained::WaitsInFewSteps => (
            "ranks waited for each other, but the measurements do not show which rank is at fault",
            "To find that rank, measure more steps, as with `rangeshim explain --for 60s`.",
        ),
        Unexplained::WaitsForStages => (
            "ranks wait in sends and receives with no slow rank to blame, as in a pipeline bubble",
            "To check for a pipeline bubble, run with more micro-batches. If this share shrinks, it is the bubble.",
        ),
        Unexplained::InsideGraphs => (
            "CUDA graphs ran, and no trace shows how much of their time is compute, transfer or waiting",
            "To explain that time, rangeshim must trace at least three replays. Keep the job busy while it is \
             measured, and read any warnings.",
        ),
        Unexplained::InAWaitingKernel => (
            "a kernel ran that waits for other ranks",
            "To find the late rank, name that kernel: `rangeshim explain --comm-kernel NAME`.",
        ),
        Unexplained::BesideAnIdleRank => (
            "in some long steps, GPUs were busy for just as long as another rank's GPU was idle",
            "If one of the job's own kernels waits for other ranks, name it: `rangeshim explain --comm-kernel NAME`.",
        ),
    }
}

/// The end of the sentence on stragglers, which says why the worst two are slow.
fn why_slow(report: &Report, names: Names) -> String {
    let phases = report.times.watch.as_ref().map_or(&[][..], |watch| &watch.phases);
    let why = |straggler: &Straggler| {
        let kernel = straggler.kernel.as_ref().map(|name| shortened(name.short()));
        let most = kernel.map_or(String::new(), |kernel| format!(", mainly {kernel}"));
        let reason = match (straggler.cause, places(&straggler.lines)) {
            (SlowCause::Host, Some(place)) => format!("its GPU sits idle while its CPU is {place}"),
            (SlowCause::Host, None) => "its GPU sits idle, waiting for the CPU to launch work".into(),
            (SlowCause::SlowKernels, _) => format!("the same kernels take longer on it{most}"),
            (SlowCause::MoreWork, _) => format!("it has more work on its GPU{most}"),
            (SlowCause::Unknown, _) if straggler.kernel.is_some() => format!("its GPU is busy for longer{most}"),
            (SlowCause::Unknown, _) => "of something that the measurements do not show".into(),
        };
        let when = match phases.iter().find(|phase| Some(phase.index) == straggler.phase) {
            // A server's ranks are compared over all its graphs together.
            Some(phase) if phases.len() > 1 && phase.kind != PhaseKind::Graph => {
                format!(" in each step of {}", phase_name(phase))
            }
            Some(_) => " per step".into(),
            None if phases.is_empty() => return format!("because {reason}"),
            None => " between steps".into(),
        };
        format!("by {}{when}, because {reason}", time(straggler.cost_ns))
    };
    match &report.times.stragglers[..] {
        [] => ".".into(),
        [only] => format!(". It is late {}.", why(only)),
        [worst, next, ..] => {
            format!(
                ". Rank {} is late {}. Rank {} is late {}.",
                names.number(worst.rank),
                why(worst),
                names.number(next.rank),
                why(next)
            )
        }
    }
}

/// Where a host is, by the first one or two of `lines`, as in `at train.py:4 in step (70% of that time)`.
fn places(lines: &[BlamedLine]) -> Option<String> {
    let (first, others) = lines.split_first()?;
    let first_with_share = format!("{} ({} of that time)", place(&first.line), share(first.share));
    Some(match others.first().filter(|second| second.share >= LEAST_NAMED_LINE_SHARE) {
        Some(second) => format!("{first_with_share} and {} ({})", place(&second.line), share(second.share)),
        None if first.share < 1.0 - LEAST_NAMED_LINE_SHARE => first_with_share,
        None => place(&first.line),
    })
}

/// Where a host is at `line`, as in `at train.py:4 in step, waiting for a DataLoader`.
pub fn place(HostLine { site, inside, data_loader }: &HostLine) -> String {
    let at = shortened(&site.short_text());
    match (data_loader, inside) {
        // A native thread's stack is known only at its launches.
        _ if site.line.is_none() => format!("in native code, before the launch in {at}"),
        (Some(DataLoaderUse::WaitingForWorkers), _) => format!("at {at}, waiting for a DataLoader's workers"),
        (Some(DataLoaderUse::Loading), _) => format!("at {at}, loading data in a DataLoader that has no workers"),
        (None, Some(inside)) => format!("at {at}, inside {}", shortened(&inside.short_text())),
        (None, None) => format!("at {at}"),
    }
}

/// The sentences that say which stretch the answer covers, and what a step is in it. A server's steps get a table.
pub fn coverage(watch: &Watch, report: &Report) -> Vec<String> {
    let idle_ns = watch.idle.as_ref().map_or(0, |idle| idle.time_ns);
    let traced = match watch.whole_ns.saturating_sub(watch.watched_ns).saturating_sub(idle_ns) {
        _ if watch.includes_traced_steps => ", including the traced steps".into(),
        0 => String::new(),
        left_out_ns if watch.is_in_bursts => {
            format!(
                " and {} of kernel tracing and of gaps in timing (the job makes so many calls that they are timed in \
                 bursts)",
                time(left_out_ns)
            )
        }
        left_out_ns => format!(" and {} of kernel tracing", time(left_out_ns)),
    };
    let start_up = time(watch.start_up_ns);
    let mut all = vec![match watch.includes_traced_steps {
        true => format!("Measured over {}{traced}, after {start_up} of start-up.", time(watch.watched_ns)),
        false => format!("Measured over {}, leaving out {start_up} of start-up{traced}.", time(watch.watched_ns)),
    }];
    if let Some(idle) = &watch.idle {
        all.push(idle_sentence(idle, places(&idle.lines), watch));
        return all;
    }
    let Some((main, others)) = watch.phases.split_first() else {
        all.push("No repeating step was found in that time.".into());
        return all;
    };
    let of_kind = if main.kind == PhaseKind::Other { String::new() } else { format!(" of {}", phase_name(main)) };
    let whose =
        if report.times.timings.iter().all(|timing| timing.key.call.is_nccl()) { "NCCL" } else { "communication" };
    let differs = |traced_ns: &u64| traced_ns.abs_diff(main.median_ns) > main.median_ns / 20;
    let traced_ns = report.times.step.as_ref().filter(|step| step.time_ns == main.median_ns).map(|step| step.traced_ns);
    let all_steps = match main.count {
        1 => "The only step makes up".into(),
        count => format!("All {count} steps, slower ones included, make up"),
    };
    all.push(format!(
        "A step{of_kind} has {}, ending with {}. The median step takes {}{}. {all_steps} {} of the time.",
        counted(main.launches as u64, &format!("{whose} launch"), &format!("{whose} launches")),
        last_launch(main, &report.times.timings),
        time(main.median_ns),
        traced_ns.filter(differs).map_or(String::new(), |traced_ns| format!(" ({} while traced)", time(traced_ns))),
        share(main.share),
    ));
    let other = |it: &PhaseTimes| {
        let launches = counted(it.launches as u64, "launch", "launches");
        format!(
            "{}, {} of the time ({} steps, each with {launches}, median {})",
            phase_name(it),
            share(it.share),
            it.count,
            time(it.median_ns)
        )
    };
    if !others.is_empty() {
        all.push(format!("Other phases: {}.", Vec::from_iter(others.iter().map(other)).join("; ")));
    }
    all
}

/// A selector that picks the kernel `name`. Instances of one template share their base name, so there the mangled name
/// is used, or as much of it as a selector has room for.
pub fn kernel_selector(name: &KernelName) -> String {
    let whole = if name.demangled.contains('<') || !is_plain(&name.base) { &name.mangled } else { &name.base };
    format!("kernel={},skip=2", glob_of(whole))
}

/// A glob that matches the kernel `name` in all instances of its template, unless only those tell it from others.
pub fn kernel_glob(name: &KernelName) -> String {
    glob_of(if is_plain(name.short()) { name.short() } else { &name.mangled })
}

fn is_plain(text: &str) -> bool {
    text.chars().all(|it| it.is_ascii_alphanumeric() || it == '_')
}

/// A glob that matches `name`, and has no character that means something else in a selector.
fn glob_of(name: &str) -> String {
    const LONGEST_GLOB: usize = 200;
    let plain = |it: char| if it.is_ascii_alphanumeric() || it == '_' { it } else { '?' };
    let glob = String::from_iter(name.chars().take(LONGEST_GLOB).map(plain));
    if name.chars().count() > LONGEST_GLOB { glob + "*" } else { glob }
}

/// Names the launch that ends each step of `phase`. A graph's replay is timed under the op of its first call, with the
/// size of all its calls, and so must not pass for one call.
fn last_launch(phase: &PhaseTimes, timings: &[Timing]) -> String {
    let (op, bytes) = phase.marker;
    let is_its_replay = |timing: &Timing| {
        timing.key.launch.is_graph() && (timing.key.call.op, timing.sizes.median) == (op, Some(bytes))
    };
    let what = if timings.iter().any(is_its_replay) { "graph" } else { op.name() };
    if bytes == 0 { format!("the {what}") } else { format!("the {what} of {}", size::format(bytes)) }
}
