//! What the HTML template needs to draw the whole stretch that `explain` has watched, and the causes of its time.

use std::collections::BTreeMap;

use rangeshim_analysis::job::RankId;
use rangeshim_analysis::times::{Cause, CauseKind, SLICES, Slice, Watch};
use serde_json::{Value, json};

use crate::base::output::time;
use crate::rundir::RunResults;
use crate::views::words::numbers::share;
use crate::views::words::{Names, causes, next_steps, phases};

/// In a job with more ranks than this, only this many get a timeline, and a map covers all. Both fit on one screen.
const RANKS_SHOWN: usize = 8;
/// The map of all ranks has at most this many rows, and this many slices of a timeline in each of its cells.
const MAP_ROWS: usize = 100;
const SLICES_IN_A_CELL: usize = 2;
/// The height of a timeline, in the units of its parts.
const FULL: u32 = u8::MAX as u32;

pub fn context(watch: &Watch, results: &RunResults) -> Value {
    let names = Names::of(&results.report.job);
    let blames_ranks = |cause: &&Cause| matches!(cause.kind, CauseKind::Straggler | CauseKind::Pause { .. });
    let blamed = Vec::from_iter(watch.causes.iter().filter(blames_ranks).flat_map(|cause| cause.ranks.iter().copied()));
    let timeline = |(rank, picture): &&(RankId, Vec<Slice>)| {
        let is_slow = blamed.contains(rank);
        json!({"rank": names.number(*rank), "slow": is_slow, "areas": areas(picture)})
    };
    let x = |time_ns: u64| SLICES as f64 * time_ns as f64 / watch.whole_ns.max(1) as f64;
    let left_out = watch.left_out.iter().map(|it| json!({"x": x(it.start), "width": x(it.end) - x(it.start)}));
    json!({
        "causes": Vec::from_iter(watch.causes.iter().map(|cause| cause_row(cause, results))),
        "coverage": causes::coverage(watch, &results.report),
        "phases": watch.idle.as_ref().map(|_| Vec::from_iter(watch.phases.iter().map(phases::phase_cells))),
        "slices": SLICES,
        "full": FULL,
        "count": watch.pictures.len(),
        "ranks": Vec::from_iter(shown(watch, &blamed).iter().map(timeline)),
        "left_out": Vec::from_iter(left_out),
        "ticks": Vec::from_iter((0..=4).map(|quarter| time(watch.whole_ns / 4 * quarter))),
        "map": (watch.pictures.len() > RANKS_SHOWN).then(|| map(watch, &blamed, names)),
    })
}

fn cause_row(cause: &Cause, results: &RunResults) -> Value {
    json!({
        "title": causes::title(&cause.kind),
        "share": share(cause.share),
        "percent": (1000.0 * cause.share).round() / 10.0,
        "lines": Vec::from_iter(cause.lines.iter().map(|it| [share(it.share), causes::place(&it.line)])),
        "next": next_steps::for_cause(cause, results).text,
    })
}

/// The ranks that get a timeline: up to half are `blamed` ones, and the rest are spread evenly over the others,
/// from the first to the last.
fn shown<'a>(watch: &'a Watch, blamed: &[RankId]) -> Vec<&'a (RankId, Vec<Slice>)> {
    let first_blamed = &blamed[..blamed.len().min(RANKS_SHOWN / 2)];
    let (mut shown, others): (Vec<_>, Vec<_>) =
        watch.pictures.iter().partition(|(rank, _)| first_blamed.contains(rank));
    let room = (RANKS_SHOWN - shown.len()).min(others.len());
    shown.extend((0..room).map(|at| others[at * (others.len() - 1) / (room - 1).max(1)]));
    shown.sort_by_key(|(rank, _)| *rank);
    shown
}

/// The parts of a slice with their CSS classes, from the bottom up. What they leave is idle time.
fn parts(slice: &Slice) -> [(&'static str, u32); 4] {
    let parts = [
        ("compute", slice.compute),
        ("transfer", slice.transfer),
        ("waiting", slice.waiting),
        ("unknown", slice.unknown),
    ];
    parts.map(|(class, part)| (class, part.into()))
}

/// The stacked areas of a timeline as SVG paths. Each reaches down to the bottom, so the highest comes first.
fn areas(picture: &[Slice]) -> Vec<Value> {
    let area = |level: usize| {
        let tops = picture.iter().map(|slice| parts(slice)[..=level].iter().map(|(_, part)| part).sum::<u32>());
        let tops = Vec::from_iter(tops.map(|top| FULL.saturating_sub(top)));
        let steps = String::from_iter(tops.chunk_by(PartialEq::eq).map(|run| format!("V{}h{}", run[0], run.len())));
        json!({"class": parts(&Slice::default())[level].0, "path": format!("M0 {FULL}{steps}V{FULL}z")})
    };
    (0..parts(&Slice::default()).len()).rev().map(area).collect()
}

/// The map of all ranks. It has a row for every few ranks, which shows a `blamed` rank if it has one, and otherwise its
/// first. Each cell has the colour of what took most of its time.
fn map(watch: &Watch, blamed: &[RankId], names: Names) -> Value {
    let ranks_in_a_row = watch.pictures.len().div_ceil(MAP_ROWS);
    let rows = watch.pictures.chunks(ranks_in_a_row);
    let rows =
        Vec::from_iter(rows.map(|ranks| ranks.iter().find(|(rank, _)| blamed.contains(rank)).unwrap_or(&ranks[0])));
    // All cells of one colour are one SVG path, which is far shorter than a rectangle for each.
    let mut paths = BTreeMap::<_, String>::new();
    for (y, (_, picture)) in rows.iter().enumerate() {
        let cells = Vec::from_iter(picture.chunks(SLICES_IN_A_CELL).map(largest_part));
        let mut x = 0;
        for equal in cells.chunk_by(PartialEq::eq) {
            let width = equal.len() * SLICES_IN_A_CELL;
            if let Some(class) = equal[0] {
                paths.entry(class).or_default().push_str(&format!("M{x} {y}h{width}v1h-{width}z"));
            }
            x += width;
        }
    }
    let row = |(rank, _): &&(RankId, Vec<Slice>)| json!({"rank": names.number(*rank), "slow": blamed.contains(rank)});
    let tick = |quarter: usize| names.number(watch.pictures[quarter * (watch.pictures.len() - 1) / 4].0);
    json!({
        "folded": ranks_in_a_row,
        "rows": Vec::from_iter(rows.iter().map(row)),
        "areas": Vec::from_iter(paths.iter().map(|(class, path)| json!({"class": class, "path": path}))),
        "ticks": Vec::from_iter((0..=4).map(tick)),
    })
}

/// The CSS class of what took most of the time of `slices`, or `None` if that is idle time.
fn largest_part(slices: &[Slice]) -> Option<&'static str> {
    let mut totals = BTreeMap::<_, u32>::new();
    for (class, part) in slices.iter().flat_map(parts) {
        *totals.entry(class).or_default() += part;
    }
    let idle = (FULL * slices.len() as u32).saturating_sub(totals.values().sum());
    totals.into_iter().max_by_key(|(_, total)| *total).filter(|(_, most)| *most > idle).map(|(class, _)| class)
}
