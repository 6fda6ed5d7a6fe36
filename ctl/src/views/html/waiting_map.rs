//! The HTML report's heat map of how long ranks wait for each other, with a row for each collective and a column for
//! each rank.

use std::collections::BTreeSet;

use rangeshim_analysis::job::RankId;
use rangeshim_analysis::times::Timing;
use serde_json::{Value, json};

use crate::base::output::time;
use crate::views::words::{Names, calls};

const MOST_ROWS: usize = 24;
/// In a job with more ranks than this, a column of the heat map stands for several ranks.
const MOST_COLUMNS: usize = 64;

/// What the HTML template needs to draw the heat map of waiting, or `None` if no collective's times could be matched up
/// across its ranks.
pub fn context(timings: &[Timing], names: Names) -> Option<Value> {
    // The heat map needs each rank's wait for its peers. That is known only for a collective whose kernel launches
    // could be matched up across its ranks, and only such a collective has a `transfer_ns`.
    let collectives = Vec::from_iter(timings.iter().filter(|timing| timing.transfer_ns.is_some()).take(MOST_ROWS));
    let ranks =
        Vec::from_iter(BTreeSet::from_iter(collectives.iter().flat_map(|timing| &timing.ranks).map(|own| own.rank)));
    if ranks.is_empty() {
        return None;
    }
    // In a large job, several neighbouring ranks share a column of the heat map.
    let columns = Vec::from_iter(ranks.chunks(ranks.len().div_ceil(MOST_COLUMNS)));
    let row = |timing: &&Timing| {
        let cells = Vec::from_iter(columns.iter().map(|column| cell(timing, column, names)));
        json!({"label": calls::label(&timing.key, timing.sizes), "cells": cells})
    };
    Some(json!({
        "heads": Vec::from_iter(columns.iter().map(|column| names.number(column[0]))),
        "folded": columns.len() < ranks.len(),
        "rows": Vec::from_iter(collectives.iter().map(row)),
    }))
}

/// The heat map's cell for the collective of `timing` and the neighbouring ranks that share one `column`. It shows the
/// rank that waited least, since that is the one for which the others wait. `None` if none has a known wait.
///
/// `share` shades the cell, and is the percentage of that rank's time in the collective that was waiting. `late` says
/// that the rank steadily comes late to this collective.
fn cell(timing: &Timing, column: &[RankId], names: Names) -> Option<Value> {
    // A column of the heat map covers consecutive ranks in sorted order, so a rank belongs to it if it lies between the
    // column's first and last.
    let in_the_column = timing.ranks.iter().filter(|own| (column[0]..=column[column.len() - 1]).contains(&own.rank));
    let (wait_ns, own) =
        in_the_column.filter_map(|own| Some((own.wait_ns?, own))).min_by_key(|(wait_ns, _)| *wait_ns)?;
    // `wait_ns` is a mean over the rank's timed launches (`samples`), so it is compared with their mean time.
    let mean_ns = own.total_ns / own.samples.max(1) as u64;
    let share = (wait_ns as f64 / mean_ns.max(1) as f64).min(1.0);
    Some(json!({
        "share": (100.0 * share).round() as u32,
        "text": time(wait_ns),
        "title": format!("{} waited {} of {}", names.rank(own.rank), time(wait_ns), time(mean_ns)),
        "late": timing.late_ranks.iter().any(|late| late.rank == own.rank),
    }))
}
