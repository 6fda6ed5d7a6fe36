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
use crate::views::words::names::Names;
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
        CauseKind::Imbalance { .. } => "Waiting for ranks in turn",
        CauseKind::Pause { .. } => "Waiting for pauses",
        CauseKind::Host { .. } => "Idle GPUs",
        CauseKind::Transfer { .. } => "Communication",
        CauseKind::Compute => "Compute",
        CauseKind::Unknown(_) => "Not accounted for",
    }
}

/// `ranks` as in `rank 1` or `ranks 3-7`. Many that do not lie together are only counted.
pub fn some_ranks(ranks: &[RankId], names: Names) -> String {
    let listed = names.ranks(ranks.iter().copied());
    if listed.split(',').count() > MOST_LISTED { counted(ranks.len() as u64, "rank", "ranks") } else { listed }
}

fn capitalised(text: &str) -> String {
    let mut characters = text.chars();
    characters.next().into_iter().flat_map(char::to_uppercase).chain(characters).collect()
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
                (Some(place), _) if *is_on_hosts => format!(": the late rank's host is {place}"),
                (_, Some(kernel)) => format!(": their GPUs have uneven work, most of all in {kernel}"),
                _ => String::new(),
            };
            format!(
                "Ranks hold each other up in turn, a different rank from step to step, for {part} of the time{why}."
            )
        }
        CauseKind::Pause { times, usual_ns, every_steps } => {
            let verbs = if is_one { "pauses" } else { "pause" };
            let how_often = match (times, every_steps) {
                (1, _) => format!("once, for {}", time(*usual_ns)),
                (_, Some(steps @ 2..)) => format!("every {steps} steps or so, for about {}", time(*usual_ns)),
                _ => format!("{times} times, for about {}", time(*usual_ns)),
            };
            let why = place.map_or(String::new(), |place| format!(": the host is {place}"));
            format!("{who} {verbs} {how_often}, which holds up the others for {part} of the time{why}.")
        }
        CauseKind::Host { is_beside_a_stall } => {
            let another = if *is_beside_a_stall { "another " } else { "" };
            let why = place.map_or(String::new(), |place| format!(": they are {place}"));
            format!("The GPUs are idle for {another}{part} of the time, waiting for their hosts{why}.")
        }
        CauseKind::Transfer { waiting_share } if *waiting_share >= 0.01 => format!(
            "Communication takes {part} of the time while nothing computes; {} of the time is in slight waits for peers.",
            share(*waiting_share)
        ),
        CauseKind::Transfer { .. } => format!("Transfers take {part} of the time while nothing computes."),
        CauseKind::Compute => {
            let most = kernel.map_or(String::new(), |kernel| format!(", most of all in {kernel}"));
            format!("The GPUs compute for {part} of the time{most}.")
        }
        CauseKind::Unknown(Unexplained::InAWaitingKernel) => format!(
            "The record cannot account for {part} of the time: the GPUs were in {}, which seems to wait for other ranks.",
            kernel.unwrap_or_else(|| "a kernel".into())
        ),
        CauseKind::Unknown(why) => {
            let host = place.map_or(String::new(), |place| format!(", with its host {place}"));
            format!("The record cannot account for {part} of the time: {}{host}.", unexplained(*why).0)
        }
    }
}

/// Why most of the unknown time is unknown, and what would tell.
pub fn unexplained(why: Unexplained) -> (&'static str, &'static str) {
    match why {
        Unexplained::UntracedCommunication => (
            "communicating kernels ran, and there is no trace to say whether compute hid them",
            "A trace would tell; the warnings say why there is none.",
        ),
        Unexplained::UnseenOwnTime => (
            "no communicating kernel ran, and nothing shows whether the GPUs computed or were idle",
            "A longer watch would tell, as with `rangeshim explain --for 60s`.",
        ),
        Unexplained::IdleWhileTraced => (
            "the GPUs were idle in traced steps, and tracing may be the cause",
            "Steps that are not traced would tell. Give the job more steps.",
        ),
        Unexplained::UnmatchedCalls => (
            "calls could not be matched with those of their peers, so waiting cannot be told from transfer",
            "`rangeshim report --format perfetto` shows those calls on all ranks.",
        ),
        Unexplained::WaitsInFewSteps => (
            "ranks waited for each other, and the record does not show whose fault that is",
            "More steps would tell, as with `rangeshim explain --for 60s`.",
        ),
        Unexplained::WaitsForStages => (
            "ranks wait in sends and receives with none slower than the others, as in a pipeline's bubble",
            "If more micro-batches shrink this share, it is the bubble.",
        ),
        Unexplained::InsideGraphs => (
            "CUDA graphs ran, and no trace shows how much of their time is compute, transfer or waiting",
            "A trace of three replays or more would tell. Keep the job busy while it is watched, and see any warnings.",
        ),
        Unexplained::InAWaitingKernel => {
            ("a kernel ran that waits for other ranks", "`rangeshim explain --comm-kernel` with its name would tell.")
        }
        Unexplained::BesideAnIdleRank => (
            "in some long steps, GPUs were busy for just as long as another rank's GPU was idle",
            "If one of the job's own kernels waits for peers, `rangeshim explain --comm-kernel` with its name would tell.",
        ),
    }
}

/// The end of the sentence on stragglers, which says why the worst two are slow.
fn why_slow(report: &Report, names: Names) -> String {
    let phases = report.times.watch.as_ref().map_or(&[][..], |watch| &watch.phases);
    let why = |straggler: &Straggler| {
        let kernel = straggler.kernel.as_ref().map(|name| shortened(name.short()));
        let most = kernel.map_or(String::new(), |kernel| format!(", most of all {kernel}"));
        let reason = match (straggler.cause, places(&straggler.lines)) {
            (SlowCause::Host, Some(place)) => format!("its host is {place}"),
            (SlowCause::Host, None) => "its host leaves its GPU idle".into(),
            (SlowCause::SlowKernels, _) => format!("the same kernels take longer on it{most}"),
            (SlowCause::MoreWork, _) => format!("it has more work on its GPU{most}"),
            (SlowCause::Unknown, _) if straggler.kernel.is_some() => format!("its GPU is busy for longer{most}"),
            (SlowCause::Unknown, _) => "the record does not show why".into(),
        };
        let when = match phases.iter().find(|phase| Some(phase.index) == straggler.phase) {
            // A server's ranks are compared over all its graphs together.
            Some(phase) if phases.len() > 1 && phase.kind != PhaseKind::Graph => {
                format!(" in each step of {}", phase_name(phase))
            }
            Some(_) => " a step".into(),
            None if phases.is_empty() => return format!("since {reason}"),
            None => " between steps".into(),
        };
        format!("by {}{when}, since {reason}", time(straggler.cost_ns))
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

/// Where a host is, by the first one or two of `lines`, as in `at train.py:4 in step (80%)`.
fn places(lines: &[BlamedLine]) -> Option<String> {
    let (first, others) = lines.split_first()?;
    let with_share = |it: &BlamedLine| format!("{} ({})", place(&it.line), share(it.share));
    Some(match others.first().filter(|second| second.share >= LEAST_NAMED_LINE_SHARE) {
        Some(second) => format!("{} and {}", with_share(first), with_share(second)),
        None if first.share < 1.0 - LEAST_NAMED_LINE_SHARE => with_share(first),
        None => place(&first.line),
    })
}

/// Where a host is at `line`, as in `at train.py:4 in step, waiting for a DataLoader`.
pub fn place(HostLine { site, inside, data_loader }: &HostLine) -> String {
    let at = shortened(&site.short_text());
    match (data_loader, inside) {
        // A native thread's stack is known only at its launches.
        _ if site.line.is_none() => format!("on the way to the launch in {at}"),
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
        _ if watch.includes_traced_steps => ", with its traced steps".into(),
        0 => String::new(),
        left_out_ns if watch.is_in_bursts => {
            format!(" and {} of tracing and of rests, since so many calls are timed only in bursts", time(left_out_ns))
        }
        left_out_ns => format!(" and {} of tracing", time(left_out_ns)),
    };
    let start_up = time(watch.start_up_ns);
    let mut all = vec![match watch.includes_traced_steps {
        true => format!("This covers {}{traced}, after {start_up} of start-up.", time(watch.watched_ns)),
        false => format!("This covers {}, and leaves out {start_up} of start-up{traced}.", time(watch.watched_ns)),
    }];
    if let Some(idle) = &watch.idle {
        all.push(idle_sentence(idle, places(&idle.lines), watch));
        return all;
    }
    let Some((main, others)) = watch.phases.split_first() else {
        all.push("No step repeats in it.".into());
        return all;
    };
    let of_kind = if main.kind == PhaseKind::Other { String::new() } else { format!(" of {}", phase_name(main)) };
    let whose =
        if report.times.timings.iter().all(|timing| timing.key.call.is_nccl()) { "NCCL" } else { "communicating" };
    let differs = |traced_ns: &u64| traced_ns.abs_diff(main.median_ns) > main.median_ns / 20;
    let traced_ns = report.times.step.as_ref().filter(|step| step.time_ns == main.median_ns).map(|step| step.traced_ns);
    all.push(format!(
        "A step{of_kind} is {}, up to {}. It usually takes {}{}; {} such steps take {} of the time.",
        counted(main.launches as u64, &format!("{whose} launch"), &format!("{whose} launches")),
        last_launch(main, &report.times.timings),
        time(main.median_ns),
        traced_ns.filter(differs).map_or(String::new(), |traced_ns| format!(" ({} while traced)", time(traced_ns))),
        main.count,
        share(main.share),
    ));
    let other = |it: &PhaseTimes| {
        let launches = counted(it.launches as u64, "launch", "launches");
        format!("{}, {} ({} steps of {launches} and {})", phase_name(it), share(it.share), it.count, time(it.median_ns))
    };
    if !others.is_empty() {
        all.push(format!("Other phases: {}.", Vec::from_iter(others.iter().map(other)).join("; ")));
    }
    all
}

/// A selector that picks the kernel `name`. Instances of one template share their base name, so there the mangled name is
/// used, or as much of it as a selector has room for.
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

/// Names the launch that ends each step of `phase`. A graph's replay is timed under the op of its first call, with the size of
/// all its calls, and so must not pass for one call.
fn last_launch(phase: &PhaseTimes, timings: &[Timing]) -> String {
    let (op, bytes) = phase.marker;
    let is_its_replay = |timing: &Timing| {
        timing.key.launch.is_graph() && (timing.key.call.op, timing.sizes.median) == (op, Some(bytes))
    };
    let what = if timings.iter().any(is_its_replay) { "graph" } else { op.name() };
    if bytes == 0 { format!("the {what}") } else { format!("the {what} of {}", size::format(bytes)) }
}
