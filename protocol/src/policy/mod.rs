//! What the hooks are asked to do.

pub mod file;
pub mod metrics;
mod ranks;
mod selector;

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

pub use self::metrics::Metrics;
pub use self::ranks::Ranks;
pub use self::selector::{Selection, Selector, Target};
use crate::text::spelling::{self, InputError};
use crate::vars;

/// What brackets a range.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Marker {
    /// `cuProfilerStart` and `cuProfilerStop`.
    Profiler,
    Nvtx,
    #[default]
    Both,
    /// Nothing: ranges appear in the journal alone.
    None,
}

impl Marker {
    const ALL: [Marker; 4] = [Marker::Profiler, Marker::Nvtx, Marker::Both, Marker::None];

    pub fn name(self) -> &'static str {
        match self {
            Marker::Profiler => "profiler",
            Marker::Nvtx => "nvtx",
            Marker::Both => "both",
            Marker::None => "none",
        }
    }

    pub fn uses_profiler(self) -> bool {
        matches!(self, Marker::Profiler | Marker::Both)
    }

    pub fn uses_nvtx(self) -> bool {
        matches!(self, Marker::Nvtx | Marker::Both)
    }
}

impl FromStr for Marker {
    type Err = InputError;

    fn from_str(text: &str) -> Result<Self, InputError> {
        let word = spelling::squash(text);
        Marker::ALL.into_iter().find(|marker| marker.name() == word).ok_or_else(|| {
            let hint = spelling::suggest(&word, &Marker::ALL.map(Marker::name));
            InputError(format!("`{}` is not a marker; {hint}", text.trim()))
        })
    }
}

impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// What is done with the events that a policy selects. The library has one back end for each mode.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// They get ranges, which the policy's [`Marker`] shows to a profiler.
    #[default]
    Markers,
    /// Each range is one pass of a [reading](crate::run::reading) of `metrics`, which is never empty. With `each`, every
    /// series of the step and every kernel among the matches gets a reading.
    Counters { metrics: Metrics, each: bool, cupti: Option<PathBuf> },
    /// They are timed on the GPU, and get no ranges.
    Time,
    /// The library finds the job's step, and [traces](crate::run::trace) so many steps on all ranks. It selects by itself.
    Explain { steps: u32, cupti: Option<PathBuf> },
}

impl Mode {
    /// Variables, flags and policy files have no word for the mode: steps to explain come first, then timing, and then any
    /// metrics. Overrides and the policy file rebuild the mode with this, so a new mode needs a setting here and in both.
    pub fn from_settings(
        StepCount(steps): StepCount,
        time: bool,
        metrics: Metrics,
        each: bool,
        cupti: Option<PathBuf>,
    ) -> Mode {
        match (steps, time, metrics.is_empty()) {
            (1.., ..) => Mode::Explain { steps, cupti },
            (0, true, _) => Mode::Time,
            (0, false, false) => Mode::Counters { metrics, each, cupti },
            (0, false, true) => Mode::Markers,
        }
    }

    /// Empty unless the mode is [`Mode::Counters`].
    pub fn metrics(&self) -> Metrics {
        if let Mode::Counters { metrics, .. } = self { metrics.clone() } else { Metrics::default() }
    }

    pub fn reads_each(&self) -> bool {
        matches!(self, Mode::Counters { each: true, .. })
    }

    pub fn cupti(&self) -> Option<&Path> {
        if let Mode::Counters { cupti, .. } | Mode::Explain { cupti, .. } = self { cupti.as_deref() } else { None }
    }

    /// 0 unless the mode is [`Mode::Explain`].
    pub fn steps(&self) -> StepCount {
        if let Mode::Explain { steps, .. } = self { StepCount(*steps) } else { StepCount::NONE }
    }

    pub fn explains(&self) -> bool {
        self.steps() != StepCount::NONE
    }
}

/// How many steps to explain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepCount(pub u32);

impl StepCount {
    pub const NONE: StepCount = StepCount(0);
    pub const USUAL: StepCount = StepCount(3);
    pub const MOST: u32 = 100;
}

impl FromStr for StepCount {
    type Err = InputError;

    fn from_str(text: &str) -> Result<Self, InputError> {
        let steps = spelling::trim(text).parse().ok().filter(|steps| *steps <= StepCount::MOST).map(StepCount);
        steps.ok_or_else(|| InputError(format!("`{text}` is not a number of steps, up to {}", StepCount::MOST)))
    }
}

/// Which events are selected, on which ranks, and what is done with them. The default selects nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub select: Selection,
    pub ranks: Ranks,
    pub mode: Mode,
    /// It has an effect in [`Mode::Markers`] alone, but a policy file keeps it in every mode.
    pub marker: Marker,
    /// When it was written to its file, which makes the same request twice two requests.
    pub serial: u64,
}

/// The parts of a policy that flags or variables have given.
#[derive(Clone, Default)]
pub struct Overrides {
    pub select: Option<Selection>,
    pub ranks: Option<Ranks>,
    pub marker: Option<Marker>,
    pub metrics: Option<Metrics>,
    pub each: Option<Switch>,
    pub time: Option<Switch>,
    pub explain: Option<StepCount>,
    pub cupti: Option<PathBuf>,
}

#[derive(Clone, Copy)]
pub struct Switch(pub bool);

impl FromStr for Switch {
    type Err = InputError;

    fn from_str(text: &str) -> Result<Self, InputError> {
        match spelling::squash(text).as_str() {
            "1" | "on" | "yes" | "true" => Ok(Switch(true)),
            "0" | "off" | "no" | "false" => Ok(Switch(false)),
            _ => Err(InputError(format!("`{text}` is neither 1 nor 0"))),
        }
    }
}

impl Overrides {
    /// These, and for each that is missing, its variable.
    pub fn or_variables(self) -> Result<Overrides, InputError> {
        Ok(Overrides {
            select: or_variable(self.select, vars::SELECT)?,
            ranks: or_variable(self.ranks, vars::RANKS)?,
            marker: or_variable(self.marker, vars::MARKER)?,
            metrics: or_variable(self.metrics, vars::METRICS)?,
            each: or_variable(self.each, vars::EACH)?,
            time: or_variable(self.time, vars::TIME)?,
            explain: or_variable(self.explain, vars::EXPLAIN)?,
            cupti: self.cupti.or_else(|| vars::path(vars::CUPTI)),
        })
    }
}

impl Policy {
    /// The policy file that the environment names, if any, overridden by the variables.
    pub fn from_environment() -> Result<Policy, InputError> {
        let file = vars::path(vars::POLICY).map(|path| file::read(&path)).transpose();
        let base = file.map_err(|error| InputError(error.to_string()))?.unwrap_or_default();
        Ok(base.overridden(Overrides::default().or_variables()?))
    }

    pub fn overridden(self, given: Overrides) -> Policy {
        let has_other_mode = given.time.is_some_and(|Switch(on)| on) || given.metrics.is_some();
        let mode = Mode::from_settings(
            given.explain.unwrap_or(if has_other_mode { StepCount::NONE } else { self.mode.steps() }),
            given.time.map_or(self.mode == Mode::Time, |Switch(on)| on),
            given.metrics.unwrap_or_else(|| self.mode.metrics()),
            given.each.map_or(self.mode.reads_each(), |Switch(on)| on),
            given.cupti.or_else(|| self.mode.cupti().map(Path::to_owned)),
        );
        let (select, ranks) = match mode.explains() {
            true => (Selection::default(), Ranks::All),
            false => (given.select.unwrap_or(self.select), given.ranks.unwrap_or(self.ranks)),
        };
        let select = if mode.reads_each() && select.is_empty() { Selection::every_call() } else { select };
        Policy { select, ranks, mode, marker: given.marker.unwrap_or(self.marker), serial: self.serial }
    }

    /// Whether the policy's result depends on finding the job's step in the journals' calls.
    pub fn seeks_the_step(&self) -> bool {
        let picks_all = |selector: &Selector| selector.picks_every_call() && selector.count.is_none();
        match self.mode {
            Mode::Markers => false,
            Mode::Counters { each, .. } => each && !self.select.is_empty(),
            Mode::Time => self.select.selectors().iter().any(picks_all),
            Mode::Explain { .. } => true,
        }
    }

    /// Whether it has anything done, now or once the step is known.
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
    fn overrides_change_the_mode_and_keep_what_they_do_not_name() {
        let counters = |metrics: &str| Mode::Counters {
            metrics: metrics.parse().unwrap(),
            each: true,
            cupti: Some("/cupti".into()),
        };
        let mode = |mode: Mode, time: Option<bool>, metrics: Option<&str>| {
            let metrics = metrics.map(|text| text.parse().unwrap());
            let given = Overrides { time: time.map(Switch), metrics, ..Overrides::default() };
            Policy { mode, ..Policy::default() }.overridden(given).mode
        };
        assert_eq!(mode(counters("dram"), None, Some("pcie")), counters("pcie"));
        assert_eq!(mode(counters("dram"), Some(false), None), counters("dram"));
        assert_eq!(mode(counters("dram"), Some(true), None), Mode::Time);
        assert_eq!(mode(Mode::Time, None, Some("dram")), Mode::Time);
        assert_eq!(mode(Mode::Time, Some(false), None), Mode::Markers);
        let explain = || Mode::Explain { steps: 3, cupti: None };
        assert_eq!([mode(explain(), Some(false), None), mode(explain(), Some(true), None)], [explain(), Mode::Time]);
    }

    #[test]
    fn explaining_takes_every_rank_and_no_selector() {
        let given = Overrides { explain: Some(StepCount(5)), select: "send".parse().ok(), ..Overrides::default() };
        let expected = Policy { ranks: Ranks::All, mode: Mode::Explain { steps: 5, cupti: None }, ..Policy::default() };
        assert_eq!(Policy::default().overridden(given), expected);
    }
}
