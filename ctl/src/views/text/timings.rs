//! The times of one recurring NCCL call as text: what was launched, which rank was late, and a row for each rank.

use rangeshim_analysis::times::{Bandwidth, RankTiming, Timing};

use super::tables;
use crate::base::output::{cell, significant, time};
use crate::views::words::{Names, calls, flags, steps};

/// A timed call's table lists at most this many ranks: those with the shortest and the longest times.
const RANKS_SHOWN: usize = 8;

/// The paragraph for one timed NCCL call: a heading, its kernels, late ranks and caveats, and a table of each rank's
/// times.
pub fn timing(timing: &Timing, names: Names) -> String {
    let mut lines = Vec::from_iter(timing.kernels.iter().map(|name| ("kernel", name.demangled.replace('\n', " "))));
    lines.extend(calls::facts(&timing.facts, timing.kernels.iter(), names));
    // Name the rank that the others have waited for most in this call. `share` is the fraction of all their waiting
    // during which that rank had not arrived.
    if let Some(most_awaited) = timing.latest_rank() {
        let mut late =
            format!("{}, for {:.0}% of the waiting", names.rank(most_awaited.rank), 100.0 * most_awaited.share);
        if timing.late_ranks.len() > 1 {
            late += &format!("; the late ranks are {}", cell(steps::late_ranks(timing, names)));
        }
        lines.push(("late", late));
    }
    lines.extend(timing.flags.iter().map(|flag| ("note", flags::timing_flag_meaning(*flag).into())));
    let mut shown = Vec::from_iter(&timing.ranks);
    // If there are too many ranks to list, keep those with the shortest and the longest median times.
    if shown.len() > RANKS_SHOWN {
        shown.sort_by_key(|rank| rank.median_ns);
        shown.drain(RANKS_SHOWN / 2..shown.len() - RANKS_SHOWN / 2);
        lines.push(("note", "only the ranks with the shortest and longest times are listed".into()));
    }

    let mut rows =
        vec![["", "samples", "time", "min", "max", "mean wait", "algbw", "busbw", ""].map(String::from).to_vec()];
    rows.extend(shown.into_iter().map(|rank| rank_row(rank, names)));
    // The last row has the time without waiting for peers, which is that of the rank that came last.
    if let Some(transfer_ns) = timing.transfer_ns {
        rows.push(with_bandwidth(["transfer", "", &time(transfer_ns), "", "", ""].map(String::from), timing.bandwidth));
    }
    let heading =
        format!("{}, on ranks {}\n", calls::label(&timing.key, timing.sizes), steps::timed_ranks(timing, names));
    heading + &tables::headed_lines(lines) + &tables::named_numbers(rows)
}

/// One rank's row in the table of a timed NCCL call: its number of samples, its median, least and greatest time, its
/// mean wait for peers, and its bandwidths.
fn rank_row(own: &RankTiming, names: Names) -> Vec<String> {
    let cells = [
        names.rank(own.rank),
        own.samples.to_string(),
        time(own.median_ns),
        time(own.min_ns),
        time(own.max_ns),
        cell(own.wait_ns.map(time)),
    ];
    with_bandwidth(cells, own.bandwidth)
}

/// A row of a timed call's table: `cells`, then the algorithm and bus bandwidths, and an empty cell in the column for
/// units.
fn with_bandwidth(cells: [String; 6], bandwidth: Bandwidth) -> Vec<String> {
    let rates = [bandwidth.algorithm_gb_s, bandwidth.bus_gb_s].map(|rate| cell(rate.map(significant)));
    cells.into_iter().chain(rates).chain([String::new()]).collect()
}
