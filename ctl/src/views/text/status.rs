//! The result of `rangeshim status` as text. It is made from the JSON form, which is also what the watchdog for stalls
//! saves before it ends a job.

use crate::base::output;
use crate::views::json::status::{RanksJson, StackJson, StatusJson, VerdictJson};
use crate::views::words::numbered;

/// A printed Python stack shows this many of its innermost frames, and up to as many outer ones that are not of an
/// installed package. JSON has all frames.
const FRAMES_SHOWN: usize = 12;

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
    let verdicts = status.verdicts.iter().map(|it| heading(it.world) + &verdict(it));
    paragraphs.push(verdicts.chain(status.inside_ranges.iter().cloned()).collect());
    // Helper threads that only wait for work are left out.
    let busy_threads = status.stacks.iter().filter(|stack| !is_asleep(stack));
    paragraphs.push(busy_threads.map(|it| heading(it.world) + &stack(it)).collect());
    if status.ranks.is_empty() {
        paragraphs.push(vec!["No process has reached NCCL.".into()]);
    }
    let replaced = status.worlds.iter().enumerate().filter(|(_, world)| world.replaced);
    let replaced =
        replaced.map(|(at, world)| format!("{}an earlier attempt, with ranks {}", heading(at), world.ranks.0));
    paragraphs.push(replaced.chain(status.ranks.iter().map(|it| heading(it.world) + &ranks(it))).collect());
    paragraphs.push(status.processes.clone());
    paragraphs.push(status.unreadable.clone());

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

/// Whether `stack` is that of a helper thread which only waits for work.
fn is_asleep(stack: &StackJson) -> bool {
    stack.thread != "MainThread" && stack.frames.first().is_some_and(|frame| frame.contains("/threading.py:"))
}

/// The text of one Python stack, innermost frame first, or of why the stack could not be read. It has the innermost
/// [`FRAMES_SHOWN`] frames, and then only the user's own, up to twice that number in all. A last line counts the rest.
pub fn stack(stack: &StackJson) -> String {
    let ranks = numbered(stack.ranks.iter().copied());
    if let Some(error) = &stack.error {
        return format!("No stack of {ranks}: {error}.");
    }
    // A frame in `site-packages/` or `dist-packages/` is a framework's. The user's own code may lie behind many such.
    let is_shown = |(depth, frame): &(usize, &String)| *depth < FRAMES_SHOWN || !frame.contains("-packages/");
    let shown = Vec::from_iter(stack.frames.iter().enumerate().filter(is_shown).take(2 * FRAMES_SHOWN));
    let mut text = format!("Stack of {ranks}, in {}:", stack.thread);
    text.extend(shown.iter().map(|(_, frame)| format!("\n  {frame}")));
    if shown.len() < stack.frames.len() {
        text += &format!("\n  ({} more frames are in --format json)", stack.frames.len() - shown.len());
    }
    text
}
