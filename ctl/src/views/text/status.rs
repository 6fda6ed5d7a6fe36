//! The result of `rangeshim status` as text. It is made from the JSON form, which is also what the watchdog for stalls
//! saves before it ends a job.

use std::collections::{BTreeMap, BTreeSet};

use crate::base::{output, python_frames};
use crate::views::json::status::{RanksJson, StackJson, StatusJson, VerdictJson};
use crate::views::words::numbered;

/// How much of a Python stack is printed. JSON has all frames.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Depth {
    /// The stack is a culprit's, or nobody is blamed.
    Whole,
    /// The stack is of ranks that only wait.
    Brief,
}

/// The text of a job's status: the verdicts on a hang, the suspected ranks' Python stacks, and then each rank's state.
pub fn status(status: &StatusJson) -> String {
    // A world is a set of ranks that are numbered together. A job has several after a restart, for example.
    let heading = |world: usize| if status.worlds.len() > 1 { format!("[world {world}] ") } else { String::new() };
    let mut paragraphs = Vec::<Vec<String>>::new();
    // A `saved` status is not the present one. Our watchdog for hangs (the stall guard) recorded it just before it
    // ended the job.
    if status.saved {
        paragraphs.push(vec!["The stall guard ended this job. This is what it saw before that.".into()]);
    }
    if status.verdicts.is_empty() && status.inside_ranges.is_empty() && !status.ranks.is_empty() {
        paragraphs.push(vec!["No rank is known to be waiting for another.".into()]);
    }
    let verdicts = status.verdicts.iter().map(|it| heading(it.world) + &verdict(it));
    paragraphs.push(verdicts.chain(status.inside_ranges.iter().cloned()).collect());
    let (idle, mut at_work): (Vec<_>, Vec<_>) = status.stacks.iter().partition(|stack| is_idle_helper(stack));
    let culprits = BTreeSet::from_iter(status.verdicts.iter().flat_map(VerdictJson::all_culprits));
    at_work.sort_by_key(|stack| depth_for(stack, &culprits));
    let shown = at_work.iter().map(|it| heading(it.world) + &stack(it, depth_for(it, &culprits)));
    paragraphs.push(shown.chain(idle_threads(&idle)).collect());
    if status.ranks.is_empty() {
        paragraphs.push(vec!["No process has reached NCCL.".into()]);
    }
    let replaced = status.worlds.iter().enumerate().filter(|(_, world)| world.replaced);
    let replaced =
        replaced.map(|(at, world)| format!("{}an earlier attempt, with ranks {}", heading(at), world.ranks.0));
    let caption =
        status.ranks.first().map(|_| "The latest call that each rank has enqueued, on each communicator:".into());
    let current = status.ranks.iter().map(|it| heading(it.world) + &ranks(it));
    paragraphs.push(replaced.chain(caption).chain(current).collect());
    paragraphs.push(status.processes.clone());
    paragraphs.push(status.unreadable.clone());
    paragraphs.push(status.warnings.iter().map(|warning| format!("Warning: {warning}.")).collect());

    let texts = paragraphs.iter().filter(|lines| !lines.is_empty()).map(|lines| lines.join("\n"));
    output::plain(&(Vec::from_iter(texts).join("\n\n") + "\n"))
}

/// The sentence that names one cause of a hang, and a line with the ranks that wait because of it.
fn verdict(verdict: &VerdictJson) -> String {
    // The waiting ranks may be of several separately numbered sets of ranks (worlds). Those outside the world under
    // whose heading this diagnosis is printed come last, each list with an `of world N`.
    let elsewhere = verdict.other_worlds.iter().filter(|other| !other.waiting.is_empty());
    let mut waiting =
        Vec::from_iter(elsewhere.map(|it| format!("{} of world {}", numbered(it.waiting.clone()), it.world)));
    if !verdict.waiting.is_empty() {
        waiting.insert(0, numbered(verdict.waiting.clone()));
    }
    if waiting.is_empty() {
        verdict.text.clone()
    } else {
        format!("{}\n  Waiting: {}.", verdict.text, waiting.join(", and "))
    }
}

/// The state and the latest calls of some ranks.
fn ranks(RanksJson { ranks, state, latest, .. }: &RanksJson) -> String {
    let latest = if latest.is_empty() { "no call yet".into() } else { latest.join("; ") };
    format!("{} {} ({state}): {latest}", if ranks.is_one_rank() { "rank" } else { "ranks" }, ranks.0)
}

fn is_idle_helper(stack: &StackJson) -> bool {
    stack.error.is_none()
        && stack.thread != "MainThread"
        && !stack.is_of_a_worker()
        && python_frames::is_idle_helper(&stack.frames)
}

/// One line that counts the `idle` threads of all ranks, by name.
fn idle_threads(idle: &[&StackJson]) -> Option<String> {
    const MOST_NAMES: usize = 6;
    let mut counts = BTreeMap::<&str, usize>::new();
    for stack in idle {
        // Python numbers threads, as in `Thread-3 (_pin_memory_loop)` and `ThreadPoolExecutor-0_1`.
        let target = stack.thread.split_once(" (").and_then(|(_, rest)| rest.strip_suffix(')'));
        let name = target
            .unwrap_or(stack.thread.trim_end_matches(|letter: char| letter.is_ascii_digit() || "-_".contains(letter)));
        *counts.entry(name).or_default() += stack.ranks.len();
    }
    let mut names = Vec::from_iter(counts.iter().take(MOST_NAMES).map(|(name, count)| format!("{name} ({count})")));
    if counts.len() > MOST_NAMES {
        names.push("and others".into());
    }
    (!names.is_empty()).then(|| format!("Idle threads, whose stacks are in --format json: {}.", names.join(", ")))
}

/// How much of `stack` is printed. Each of `culprits` is a world's index and a rank's number.
fn depth_for(stack: &StackJson, culprits: &BTreeSet<(usize, u32)>) -> Depth {
    let is_a_culprits = stack.ranks.iter().any(|rank| culprits.contains(&(stack.world, *rank)));
    if is_a_culprits || culprits.is_empty() { Depth::Whole } else { Depth::Brief }
}

/// The text of one Python stack, innermost frame first, or of why the stack could not be read. It has some innermost
/// frames, and then only the user's own, which may lie behind many of a framework. A last line counts the rest.
pub fn stack(stack: &StackJson, depth: Depth) -> String {
    let ranks = numbered(stack.ranks.iter().copied());
    if let Some(error) = &stack.error {
        return format!("No stack of {ranks}: {error}.");
    }
    let (innermost, most) = match depth {
        Depth::Whole => (12, 24),
        Depth::Brief => (1, 4),
    };
    let is_shown = |(at, frame): &(usize, &String)| *at < innermost || python_frames::is_users(frame);
    let shown = Vec::from_iter(stack.frames.iter().enumerate().filter(is_shown).take(most));
    let mut text = format!("Stack of {ranks}, in {}:", stack.thread);
    text.extend(shown.iter().map(|(_, frame)| format!("\n  {frame}")));
    match stack.frames.len() - shown.len() {
        0 => {}
        1 => text += "\n  (1 more frame is in --format json)",
        rest => text += &format!("\n  ({rest} more frames are in --format json)"),
    }
    text
}
