//! The HTML report's chart of bus bandwidth against message size, with a point for each distinct NCCL call that was
//! timed.

use std::collections::{BTreeMap, BTreeSet};

use rangeshim_analysis::times::Timing;
use rangeshim_protocol::size;
use serde_json::{Value, json};

use crate::base::output::significant;
use crate::views::words::calls;

/// Colours that stay apart for readers who are colour-blind.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];
/// The edges of the plotting area, in the chart's SVG coordinates.
const LEFT: f64 = 60.0;
const RIGHT: f64 = 500.0;
const TOP: f64 = 14.0;
const BOTTOM: f64 = 210.0;

struct Point<'a> {
    timing: &'a Timing,
    size: u64,
    gb_s: f64,
}

/// The axis of message sizes, which is logarithmic. Its ends are the powers of two with these exponents.
struct SizeAxis {
    low: u32,
    high: u32,
}

impl SizeAxis {
    fn x(&self, size: u64) -> f64 {
        LEFT + (RIGHT - LEFT) * ((size as f64).log2() - f64::from(self.low)) / f64::from(self.high - self.low)
    }

    /// The positions and texts of up to eight labels on the axis of sizes, at powers of two.
    fn ticks(&self) -> Vec<Value> {
        let exponents = (self.low..=self.high).step_by(((self.high - self.low) as usize).div_ceil(7));
        exponents.map(|exponent| json!({"at": self.x(1 << exponent), "text": size::format(1 << exponent)})).collect()
    }
}

/// The axis of bandwidths. It starts at 0, and has `intervals` divisions of `step` GB/s each.
struct RateAxis {
    step: f64,
    intervals: f64,
}

impl RateAxis {
    /// An axis that reaches `fastest` GB/s in at most four `intervals`, each `step` long. `step` is the least number
    /// that is 1, 2 or 5 times a power of ten and is long enough: 130 GB/s gives 3 intervals of 50. `None` if `fastest`
    /// is NaN.
    fn up_to(fastest: f64) -> Option<RateAxis> {
        // The labels on the bandwidth axis are 1, 2, 5 or 10 times a power of ten apart, and four such intervals must
        // reach `fastest`. So that power is the greatest one that does not exceed a quarter of `fastest`.
        let power_of_ten = 10f64.powf((fastest / 4.0).log10().floor());
        let step =
            [1.0, 2.0, 5.0, 10.0].map(|digit| digit * power_of_ten).into_iter().find(|step| fastest <= 4.0 * step)?;
        Some(RateAxis { step, intervals: (fastest / step).ceil() })
    }

    fn y(&self, gb_s: f64) -> f64 {
        BOTTOM - (BOTTOM - TOP) * gb_s / (self.intervals * self.step)
    }

    fn ticks(&self) -> Vec<Value> {
        let rates = (0..=self.intervals as u32).map(|at| f64::from(at) * self.step);
        rates.map(|rate| json!({"at": self.y(rate), "text": significant(rate)})).collect()
    }
}

/// What the HTML template needs to draw bus bandwidth (y) against message size (x), with a point for each timed NCCL
/// call that has a bandwidth and a size above 0. `None` if there is no such call. A `flagged` point has caveats.
pub fn context(timings: &[Timing]) -> Option<Value> {
    let points = Vec::from_iter(timings.iter().filter_map(|timing| {
        Some(Point { timing, size: timing.sizes.median.filter(|size| *size != 0)?, gb_s: timing.bandwidth.bus_gb_s? })
    }));
    let sizes = || points.iter().map(|point| point.size);
    // The axis of message sizes runs from 2^`low` to 2^`high` bytes, with a margin beyond the smallest and the largest
    // message. `high` is at most 63, so that the size at each label fits a `u64`.
    let size_axis =
        SizeAxis { low: sizes().min()?.ilog2().saturating_sub(1), high: (sizes().max()?.ilog2() + 2).min(63) };
    // Scale the bandwidth axis to the greatest bus bandwidth. That maximum is kept above 0, because `up_to` takes its
    // logarithm.
    let rate_axis = RateAxis::up_to(points.iter().map(|point| point.gb_s).fold(f64::MIN_POSITIVE, f64::max))?;
    let op_of = |point: &Point| point.timing.key.call.op.name();
    // Each NCCL op gets a colour, in alphabetical order. The colours repeat if there are too few.
    let colours =
        BTreeMap::from_iter(BTreeSet::from_iter(points.iter().map(op_of)).into_iter().zip(COLOURS.into_iter().cycle()));
    let drawn = |point: &Point| {
        json!({
            "x": size_axis.x(point.size),
            "y": rate_axis.y(point.gb_s),
            "colour": colours[op_of(point)],
            "flagged": !point.timing.flags.is_empty(),
            "title": format!("{}: {} GB/s", calls::label(&point.timing.key, point.timing.sizes), significant(point.gb_s)),
        })
    };
    Some(json!({
        "area": [LEFT, RIGHT, TOP, BOTTOM],
        "points": Vec::from_iter(points.iter().map(drawn)),
        "sizes": size_axis.ticks(),
        "rates": rate_axis.ticks(),
        "legend": colours,
    }))
}
