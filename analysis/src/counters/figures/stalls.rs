//! Why a kernel's warps could not issue, as shares of all warps that were resident.

use rangeshim_protocol::metrics::{ACTIVE_WARPS, STALL_PREFIX};

use super::counts::{self, CountedWork};
use super::figure::{Figure, FigureSubject, Unit};
use crate::thresholds::MOST_STALL_PERCENT;

/// ncu's sections give a warp stall as a ratio metric, whose name is the stall reason between this prefix and the
/// suffix below.
const RATIO_PREFIX: &str = "smsp__average_warps_issue_stalled_";
const RATIO_SUFFIX: &str = "_per_issue_active.ratio";
/// The metric that equals the sum of ncu's stall ratios over all stall reasons.
const RATIO_OF_ALL: &str = "smsp__average_warp_latency_per_inst_issued.ratio";

/// The percentage of warps stalled for each reason that was counted, the greatest first.
///
/// If the measured calls' sizes vary, `counted` has an entry for each pass of counter collection. Otherwise it has one
/// entry, and the result is empty if the percentages add up to far more than 100, since they must then be wrong.
pub fn shares(counted: &[CountedWork]) -> Vec<Figure> {
    let names = counted.iter().flat_map(|work| &work.values).map(|(name, _)| name);
    let mut shares = Vec::from_iter(names.filter_map(|name| share(counted, name)));
    // A stall reason may have been counted under several metric names, or several times. Sorting by name lets
    // `dedup_by` keep one percentage for each reason.
    shares.sort_by_key(Figure::name);
    shares.dedup_by(|one, other| one.subject == other.subject);
    let percent = |share: &Figure| share.value.unwrap_or(0.0);
    shares.sort_by(|one, other| percent(other).total_cmp(&percent(one)));
    // The percentages of all stall reasons should add up to about 100, so a far greater sum means that they are wrong.
    // The check is skipped if `counted` has several entries, since those were measured on calls of different sizes.
    let is_sound = counted.len() > 1 || shares.iter().map(percent).sum::<f64>() <= MOST_STALL_PERCENT;
    if is_sound { shares } else { Vec::new() }
}

/// The percentage of warps that the metric `name` counts as stalled. `None` unless it is a stall metric, and the total
/// over all warps was counted too.
fn share(counted: &[CountedWork], name: &str) -> Option<Figure> {
    // A warp stall metric is named either as a sum of warps (this line) or as one of ncu's ratios (the next). For a
    // `name` of its form, each closure returns the stall reason, and the name of the matching metric over all warps.
    let as_total = || Some((name.strip_prefix(STALL_PREFIX)?.strip_suffix(".sum")?, ACTIVE_WARPS));
    let as_ratio = || Some((name.strip_prefix(RATIO_PREFIX)?.strip_suffix(RATIO_SUFFIX)?, RATIO_OF_ALL));
    let (reason, name_of_all) = as_total().or_else(as_ratio)?;
    let [stalled, all] = counts::together(counted, [name, name_of_all])?;
    Some(Figure {
        subject: FigureSubject::Stall(reason.into()),
        unit: Unit::PercentOfWarps,
        value: Some(100.0 * stalled.value / all.value),
        from: vec![stalled.into(), all.into()],
    })
}
