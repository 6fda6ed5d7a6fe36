//! What is done with the NCCL calls or kernels that a policy selects, and how command-line flags and environment
//! variables change that.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use super::metrics::Metrics;
use crate::text::duration;
use crate::text::spelling::{self, InputError};

/// What is done with the NCCL calls, kernel launches or profiler starts that a policy selects.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// The selected calls or kernels get profiler ranges, marked in the way that the policy's [`Marker`](super::Marker)
    /// says.
    #[default]
    Markers,
    /// The job collects the GPU counters `metrics`, a list that is never empty. A [result](crate::run::reading) may
    /// need several collection passes, and each selected occurrence of a call or kernel serves as one. With `each`,
    /// there is a separate result for every distinct recurring call of the training step, and for every distinct kernel
    /// that a selector matches.
    Counters { metrics: Metrics, each: bool, cupti: Option<PathBuf> },
    /// The selected NCCL calls are timed on the GPU, and get no profiler ranges.
    Time,
    /// All ranks time their calls and sample their hosts for as long as `watch` says, and [trace](crate::run::trace)
    /// their kernels for about that number of `steps`. The user selects no calls.
    Explain { steps: u32, watch: WatchTime, cupti: Option<PathBuf> },
}

/// What command-line flags or environment variables say about the [`Mode`]. Each field is `None` where they say
/// nothing.
#[derive(Clone, Default)]
pub struct ModeOverrides {
    pub explain: Option<StepCount>,
    pub watch: Option<WatchTime>,
    pub time: Option<Switch>,
    pub metrics: Option<Metrics>,
    pub each: Option<Switch>,
    pub cupti: Option<PathBuf>,
}

/// A [`Mode`], spelt as the values of the environment variables that ask for it. A variable that is not needed has an
/// empty value.
#[derive(Default)]
pub struct ModeVariables {
    pub explain: String,
    pub watch: String,
    pub time: String,
    pub metrics: String,
    pub each: String,
}

impl Mode {
    /// Returns this mode as command-line flags and environment variables override it. The first row that applies
    /// decides:
    ///
    /// | The overrides have | The mode is |
    /// |---|---|
    /// | steps to explain | `Explain` |
    /// | timing switched on | `Time` |
    /// | some metrics | `Counters` |
    /// | this mode switched off, by 0 steps, by timing off or by no metrics | `Markers` |
    /// | none of these | this mode |
    ///
    /// Three settings choose no mode: `each`, which asks for separate GPU counters for every distinct call; `watch`,
    /// how long `explain` watches; and `cupti`, the path to load CUPTI from. They keep their present values unless the
    /// overrides have them.
    pub fn overridden(self, given: ModeOverrides) -> Mode {
        let each = given.each.map_or(self.reads_each(), |Switch(on)| on);
        let cupti = given.cupti.or_else(|| self.cupti().map(Path::to_owned));
        let own_watch = if let Mode::Explain { watch, .. } = self { watch } else { WatchTime::Usual };
        let watch = given.watch.unwrap_or(own_watch);
        if let Some(StepCount(steps @ 1..)) = given.explain {
            return Mode::Explain { steps, watch, cupti };
        }
        if let Some(Switch(true)) = given.time {
            return Mode::Time;
        }
        if let Some(metrics) = given.metrics.clone().filter(|metrics| !metrics.is_empty()) {
            return Mode::Counters { metrics, each, cupti };
        }
        // No command-line flag or environment variable has switched a profiling mode on. So the present mode stays,
        // unless its own setting is given as off: 0 steps to trace, no timing, or no metrics. In that case the default
        // mode, `Markers`, replaces it.
        match self {
            Mode::Explain { steps, .. } if given.explain.is_none() => Mode::Explain { steps, watch, cupti },
            Mode::Time if given.time.is_none() => Mode::Time,
            Mode::Counters { metrics, .. } if given.metrics.is_none() => Mode::Counters { metrics, each, cupti },
            _ => Mode::Markers,
        }
    }

    /// Returns the values that the environment variables must have to ask for this mode.
    pub fn as_variables(&self) -> ModeVariables {
        let unset = ModeVariables::default();
        match self {
            Mode::Markers => unset,
            Mode::Counters { metrics, each, .. } => {
                ModeVariables { metrics: metrics.to_string(), each: if *each { "1" } else { "" }.into(), ..unset }
            }
            Mode::Time => ModeVariables { time: "1".into(), ..unset },
            Mode::Explain { steps, watch, .. } => {
                ModeVariables { explain: steps.to_string(), watch: watch.to_string(), ..unset }
            }
        }
    }

    /// The metrics to collect, which are empty unless the mode is [`Mode::Counters`].
    pub fn metrics(&self) -> Metrics {
        if let Mode::Counters { metrics, .. } = self { metrics.clone() } else { Metrics::default() }
    }

    /// Whether the mode is that of `--each`, which collects GPU counters separately for each distinct call or kernel.
    pub fn reads_each(&self) -> bool {
        matches!(self, Mode::Counters { each: true, .. })
    }

    /// The CUPTI library that the user has named, if the mode uses one.
    pub fn cupti(&self) -> Option<&Path> {
        if let Mode::Counters { cupti, .. } | Mode::Explain { cupti, .. } = self { cupti.as_deref() } else { None }
    }

    pub fn explains(&self) -> bool {
        matches!(self, Mode::Explain { .. })
    }
}

/// How many training steps `rangeshim explain` is to trace.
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

/// How long `explain` watches a job, once its start-up is over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WatchTime {
    #[default]
    Usual,
    For(Duration),
    /// The library has no schedule of its own, and obeys the [file of windows](crate::run::trace) that a command
    /// writes.
    AsOrdered,
}

impl WatchTime {
    pub const USUAL: Duration = Duration::from_secs(20);
    const SHORTEST: Duration = Duration::from_millis(100);
    const LONGEST: Duration = Duration::from_secs(3600);

    /// Parses a length of time that a user has typed.
    pub fn parse_length(text: &str) -> Result<Duration, InputError> {
        let time = duration::parse(text)?;
        if !(WatchTime::SHORTEST..=WatchTime::LONGEST).contains(&time) {
            return Err(InputError(format!(
                "the time to measure for must be from 100ms to 1h, and `{}` is not",
                spelling::trim(text)
            )));
        }
        Ok(time)
    }
}

impl FromStr for WatchTime {
    type Err = InputError;

    fn from_str(text: &str) -> Result<Self, InputError> {
        match text {
            "" => Ok(WatchTime::Usual),
            "ordered" => Ok(WatchTime::AsOrdered),
            _ => WatchTime::parse_length(text).map(WatchTime::For),
        }
    }
}

impl std::fmt::Display for WatchTime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            WatchTime::Usual => Ok(()),
            WatchTime::For(time) => write!(f, "{}s", time.as_secs_f64()),
            WatchTime::AsOrdered => f.write_str("ordered"),
        }
    }
}

/// The value of a variable that switches something on or off.
#[derive(Clone, Copy)]
pub struct Switch(pub bool);

impl FromStr for Switch {
    type Err = InputError;

    /// Parses the usual words for on and off.
    fn from_str(text: &str) -> Result<Self, InputError> {
        match spelling::squash(text).as_str() {
            "1" | "on" | "yes" | "true" => Ok(Switch(true)),
            "0" | "off" | "no" | "false" => Ok(Switch(false)),
            _ => Err(InputError(format!("`{text}` is neither 1 nor 0"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counters(metrics: &str, each: bool) -> Mode {
        Mode::Counters { metrics: metrics.parse().unwrap(), each, cupti: None }
    }

    const EXPLAIN: Mode = Mode::Explain { steps: 3, watch: WatchTime::Usual, cupti: None };

    /// `words` are like `time=1 metrics=dram`.
    fn overridden(mode: Mode, words: &str) -> Mode {
        let value = |name: &str| words.split(' ').find_map(|word| word.strip_prefix(name));
        mode.overridden(ModeOverrides {
            explain: value("explain=").map(|text| text.parse().unwrap()),
            time: value("time=").map(|text| text.parse().unwrap()),
            metrics: value("metrics=").map(|text| text.parse().unwrap_or_default()),
            each: value("each=").map(|text| text.parse().unwrap()),
            ..ModeOverrides::default()
        })
    }

    #[test]
    fn a_mode_that_an_override_names_replaces_any_other() {
        for mode in [Mode::Markers, counters("pcie", false), Mode::Time, EXPLAIN] {
            assert_eq!(overridden(mode.clone(), "metrics=dram"), counters("dram", false));
            assert_eq!(overridden(mode.clone(), "metrics=dram time=1"), Mode::Time);
            assert_eq!(overridden(mode.clone(), "metrics=dram time=1 explain=3"), EXPLAIN);
            assert_eq!(overridden(mode, "metrics= time=0 explain=0"), Mode::Markers);
        }
    }

    #[test]
    fn what_no_override_names_is_kept() {
        assert_eq!(overridden(counters("dram", true), "time=0 explain=0"), counters("dram", true));
        assert_eq!(overridden(counters("dram", true), "metrics=pcie"), counters("pcie", true));
        assert_eq!(overridden(counters("dram", true), "each=0"), counters("dram", false));
        assert_eq!(overridden(EXPLAIN, "time=0 each=1"), EXPLAIN);
        assert_eq!(overridden(Mode::Time, "explain=0"), Mode::Time);
        let cupti = Some(PathBuf::from("/cupti"));
        let with_cupti = Mode::Explain { steps: 3, watch: WatchTime::Usual, cupti: cupti.clone() };
        assert_eq!(overridden(with_cupti, "metrics=dram").cupti(), cupti.as_deref());
    }
}
