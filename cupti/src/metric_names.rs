//! Expands the metric names that users type into CUPTI's full names, and spells CUPTI's units as ncu does.
//!
//! A full name is a *base*, and suffixes that say how to combine the counts of the hardware's many units. As in ncu, a
//! name that stops early stands for all its usual endings:
//!
//! ```text
//! typed                             full names
//! dram__bytes_read                  dram__bytes_read.avg, .max, .min and .sum
//! dram__bytes_read.sum              dram__bytes_read.sum
//! dram__bytes_read.sum.per_second   the same name, if CUPTI knows it
//! ```

use rangeshim_protocol::{metrics, spelling};

use crate::Error;
use crate::host::{BaseMetric, HostObject, MetricKind};

/// The suffixes that combine the counts of all instances of a hardware unit, such as all SMs.
const ROLLUPS: [&str; 4] = ["avg", "max", "min", "sum"];
const PERCENT_OF_PEAK_WHILE_ACTIVE: &str = ".pct_of_peak_sustained_active";
const PERCENT_OF_PEAK_OVERALL: &str = ".pct_of_peak_sustained_elapsed";

/// Expands a metric's `name` into full names, as ncu does: `dram__bytes` gives `dram__bytes.sum`, `dram__bytes.avg` and
/// so on, while `dram__bytes.sum` gives only itself. `bases` lists the chip's metrics, without suffixes. An unknown
/// name gives an error that suggests the nearest known name.
pub(crate) fn full_names(host: &HostObject, bases: &[BaseMetric], name: &str) -> Result<Vec<String>, Error> {
    let Some(base) = bases.iter().find(|known| known.name == metrics::base(name)) else {
        return Err(unknown_base(bases, name));
    };
    let usual = usual_names(base);
    let begins_with_name =
        |full: &&String| full.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
    let matching: Vec<_> = usual.iter().filter(begins_with_name).cloned().collect();
    if !matching.is_empty() {
        return Ok(matching);
    }
    // The name may still have a rarer suffix, such as `.sum.per_second`. CUPTI gives a unit only for a name that it
    // knows, so asking for the unit tests the name.
    let is_known_as_typed = host.unit(name).is_ok() && !name.ends_with('.');
    if is_known_as_typed {
        return Ok(vec![name.into()]);
    }
    let rarer = rarer_names(base);
    let near = spelling::nearest(name, usual.iter().chain(&rarer).map(String::as_str)).unwrap_or(&base.name);
    Err(Error::Metric(format!("`{name}` has a suffix that CUPTI does not know; did you mean `{near}`?")))
}

/// Makes the error for a metric `name` that is none of the chip's `bases` (its metrics without suffixes), with the
/// nearest of them as a suggestion. Metrics with `sass` in their names are never suggested, since only ncu can collect
/// those.
fn unknown_base(bases: &[BaseMetric], name: &str) -> Error {
    let (base, suffix) = name.split_at(metrics::base(name).len());
    let candidates = bases.iter().map(|known| known.name.as_str()).filter(|known| !known.contains("sass"));
    let hint = match spelling::nearest(base, candidates) {
        Some(near) => format!("did you mean `{near}{suffix}`?"),
        None => "`ncu --query-metrics` lists those it has".into(),
    };
    Error::Metric(format!("CUPTI knows no metric `{name}` for this GPU; {hint}"))
}

/// Returns the full names that a metric stands for when it is typed without any suffix. For the counter `dram__bytes`,
/// they are `dram__bytes.avg`, `.max`, `.min` and `.sum`.
fn usual_names(base: &BaseMetric) -> Vec<String> {
    match base.kind {
        MetricKind::Counter => with_each_rollup(&base.name, &[""]),
        MetricKind::Ratio => ["max_rate", "pct", "ratio"].map(|ending| format!("{}.{ending}", base.name)).into(),
        MetricKind::Throughput => {
            with_each_rollup(&base.name, &[PERCENT_OF_PEAK_WHILE_ACTIVE, PERCENT_OF_PEAK_OVERALL])
        }
    }
}

/// Returns the less common full names of a metric, such as `.sum.per_second`, which its bare name does not stand for.
/// They serve as suggestions for a misspelt suffix.
fn rarer_names(base: &BaseMetric) -> Vec<String> {
    let endings = [".per_second", ".per_cycle_active", PERCENT_OF_PEAK_WHILE_ACTIVE, PERCENT_OF_PEAK_OVERALL];
    match base.kind {
        // This gives `.avg`, `.max`, `.min` and `.sum` with each of the endings, as in `.sum.per_second`.
        MetricKind::Counter => with_each_rollup(&base.name, &endings),
        MetricKind::Ratio | MetricKind::Throughput => Vec::new(),
    }
}

/// Returns every name made of `base`, one of `ROLLUPS` and one of `endings`, such as `dram__bytes_read.sum.per_second`.
fn with_each_rollup(base: &str, endings: &[&str]) -> Vec<String> {
    let names_with = |rollup| endings.iter().map(move |ending| format!("{base}.{rollup}{ending}"));
    ROLLUPS.into_iter().flat_map(names_with).collect()
}

/// Spells one of CUPTI's units as ncu does, so that results from both can be compared: `byte/second` becomes `byte/s`.
pub(crate) fn unit_as_in_ncu(unit: &str) -> String {
    let respell = |word| match word {
        "nanosecond" => "ns",
        "second" => "s",
        "percent" => "%",
        "instruction" => "inst",
        "unitless" => "",
        _ if word.ends_with("_sector") => "sector",
        _ if word.ends_with("_cycle") => "cycle",
        // CUPTI's other units are kept as they are, except that one with `_cycle` in the middle of its name is cut to
        // the text after that.
        _ => word.rsplit("_cycle").next().unwrap_or(word),
    };
    unit.split('/').map(respell).collect::<Vec<_>>().join("/")
}
