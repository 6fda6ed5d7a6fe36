//! A policy, which says what to profile and how, and the parts of one that command-line flags or environment variables
//! can override.

use std::path::PathBuf;
use std::str::FromStr;

use super::marker::Marker;
use super::metrics::Metrics;
use super::mode::{Mode, ModeOverrides, StepCount, Switch, WatchTime};
use super::ranks::Ranks;
use super::selector::Selection;
use crate::text::spelling::InputError;
use crate::vars;

/// Which NCCL calls or kernels are selected for profiling, on which ranks, and what is done with them. The default
/// selects nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub select: Selection,
    pub ranks: Ranks,
    pub mode: Mode,
    /// How ranges are shown to a profiler. It has an effect only in [`Mode::Markers`], but a policy file keeps it in
    /// every mode.
    pub marker: Marker,
    /// The time at which the policy was written to its file, or 0. It makes a policy that is set a second time differ
    /// from the first, so that ranks carry it out again.
    pub serial: u64,
}

/// The settings of a policy that command-line flags or environment variables have given.
#[derive(Clone, Default)]
pub struct Overrides {
    pub select: Option<Selection>,
    pub ranks: Option<Ranks>,
    pub marker: Option<Marker>,
    pub metrics: Option<Metrics>,
    pub each: Option<Switch>,
    pub time: Option<Switch>,
    pub explain: Option<StepCount>,
    pub watch: Option<WatchTime>,
    pub cupti: Option<PathBuf>,
}

impl Overrides {
    /// Gives each setting that is still `None` the value of its environment variable, if that is set.
    pub fn or_variables(self) -> Result<Overrides, InputError> {
        Ok(Overrides {
            select: or_variable(self.select, vars::SELECT)?,
            ranks: or_variable(self.ranks, vars::RANKS)?,
            marker: or_variable(self.marker, vars::MARKER)?,
            metrics: or_variable(self.metrics, vars::METRICS)?,
            each: or_variable(self.each, vars::EACH)?,
            time: or_variable(self.time, vars::TIME)?,
            explain: or_variable(self.explain, vars::EXPLAIN)?,
            watch: or_variable(self.watch, vars::FOR)?,
            cupti: self.cupti.or_else(|| vars::path(vars::CUPTI)),
        })
    }
}

impl Policy {
    /// Returns this policy with the parts that `given` has in place of its own. [`Mode::overridden`] chooses the mode.
    pub fn overridden(self, given: Overrides) -> Policy {
        let Overrides { select, ranks, marker, metrics, each, time, explain, watch, cupti } = given;
        let mut policy = Policy {
            select: select.unwrap_or(self.select),
            ranks: ranks.unwrap_or(self.ranks),
            mode: self.mode.overridden(ModeOverrides { explain, watch, time, metrics, each, cupti }),
            marker: marker.unwrap_or(self.marker),
            serial: self.serial,
        };
        if policy.mode.explains() {
            // `--explain` traces whole training steps on all ranks, so any choice of calls or ranks is dropped.
            policy.select = Selection::default();
            policy.ranks = Ranks::All;
        } else if policy.mode.reads_each() && policy.select.is_empty() {
            // `--each` collects GPU counters for each distinct call. With no selector given, it covers all calls.
            policy.select = Selection::every_call();
        }
        policy
    }

    /// Whether the policy puts a profiler range around any call or kernel. Calls that are only timed get none.
    pub fn makes_ranges(&self) -> bool {
        !self.select.is_empty() && matches!(self.mode, Mode::Markers | Mode::Counters { .. })
    }

    /// Whether the policy's result depends on finding the job's training step among the NCCL calls that ranks record.
    pub fn seeks_the_step(&self) -> bool {
        // `--each` collects GPU counters once for each distinct NCCL call in a training step, so it has to find that
        // step.
        matches!(self.mode, Mode::Counters { each: true, .. }) && !self.select.is_empty()
    }

    /// Whether the policy asks for any work: it selects calls or kernels, or it asks for the tracing of
    /// `rangeshim explain`.
    pub fn asks_anything(&self) -> bool {
        !self.select.is_empty() || self.mode.explains()
    }
}

fn or_variable<T: FromStr<Err = InputError>>(given: Option<T>, variable: &str) -> Result<Option<T>, InputError> {
    let parse = |text: String| text.parse().map_err(|error| InputError(format!("{variable}: {error}")));
    given.map(Ok).or_else(|| vars::get(variable).map(parse)).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn explaining_takes_every_rank_and_no_selector() {
        let given = Overrides { explain: Some(StepCount(5)), select: "send".parse().ok(), ..Overrides::default() };
        let expected = Policy {
            ranks: Ranks::All,
            mode: Mode::Explain { steps: 5, watch: WatchTime::Usual, cupti: None },
            ..Policy::default()
        };
        assert_eq!(Policy::default().overridden(given), expected);
    }
}
