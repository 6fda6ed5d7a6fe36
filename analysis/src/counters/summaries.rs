//! Gives each metric's median, minimum and maximum for a call that was measured several times, on one rank and with the
//! same counters.

use std::collections::BTreeMap;

use rangeshim_protocol::journal::Subject;
use serde_json::Value;

use super::judge::JudgedRange;
use super::metric::{self, Metric};

pub struct Summary {
    /// The indices of the summarised results among the report's ranges. There are at least two.
    pub members: Vec<usize>,
    pub metrics: Vec<Spread>,
}

/// The median, minimum and maximum of one metric over several measurements of a call.
pub struct Spread {
    pub name: String,
    pub median: Value,
    pub min: Value,
    pub max: Value,
    pub unit: String,
}

/// A summary for each call or kernel that `ranges` has several complete measurements of, all with the same size.
pub fn summaries(ranges: &[JudgedRange]) -> Vec<Summary> {
    let mut alike = BTreeMap::<_, Vec<usize>>::new();
    for (at, JudgedRange { range, .. }) in ranges.iter().enumerate() {
        // Skip ranges whose counters did not come from the job's own collection, such as ncu's.
        let Some(reading) = range.reading() else { continue };
        // Only complete results for calls of one size are summarised, and not the rows of `--each`.
        if reading.pending.is_empty() && !range.varies() && !range.is_one_of_each() {
            let kernel = if let Subject::Kernel(name) = &range.recorded.subject { Some(name) } else { None };
            let subject = (range.call(), kernel, range.is_graph());
            // Group the results that are repeats of one measurement: the same call or kernel on the same rank, picked
            // by the same selector, with no change of selectors in between (`selection_serial`).
            alike.entry((range.rank, reading.selection_serial, &reading.selector, subject)).or_default().push(at);
        }
    }
    let summary = |members: Vec<usize>| {
        let all_metrics = || members.iter().flat_map(|at| &ranges[*at].range.metrics);
        let of_the_first = ranges[members[0]].range.metrics.iter();
        Summary { metrics: of_the_first.map(|metric| spread(metric, all_metrics())).collect(), members }
    };
    alike.into_values().filter(|members| members.len() > 1).map(summary).collect()
}

/// The median, minimum and maximum of the metrics in `all` that have the same name as `metric`.
fn spread<'a>(metric: &Metric, all: impl Iterator<Item = &'a Metric>) -> Spread {
    let mut values = Vec::from_iter(all.filter(|other| other.name == metric.name).filter_map(|it| it.value.as_f64()));
    values.sort_by(f64::total_cmp);
    let median = (!values.is_empty()).then(|| (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0);
    Spread {
        name: metric.name.clone(),
        median: metric::as_value(median),
        min: metric::as_value(values.first().copied()),
        max: metric::as_value(values.last().copied()),
        unit: metric.unit.clone(),
    }
}
