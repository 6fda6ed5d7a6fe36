//! What the hooks are asked to do.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::spelling::{self, InputError};
use crate::{Metrics, Ranks, Selection, policy_file, vars};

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
    /// Each range is one pass of a [reading](crate::reading) of `metrics`, which is never empty.
    Counters { metrics: Metrics, cupti: Option<PathBuf> },
    /// They are timed on the GPU, and get no ranges.
    Time,
}

impl Mode {
    /// Variables, flags and policy files have no word for the mode: timing comes first, and then any metrics.
    /// Overrides and the policy file rebuild the mode with this, so a new mode needs a setting here and in both.
    pub fn from_settings(time: bool, metrics: Metrics, cupti: Option<PathBuf>) -> Mode {
        match (time, metrics.is_empty()) {
            (true, _) => Mode::Time,
            (false, false) => Mode::Counters { metrics, cupti },
            (false, true) => Mode::Markers,
        }
    }

    /// Empty unless the mode is [`Mode::Counters`].
    pub fn metrics(&self) -> Metrics {
        match self {
            Mode::Counters { metrics, .. } => metrics.clone(),
            Mode::Markers | Mode::Time => Metrics::default(),
        }
    }

    pub fn cupti(&self) -> Option<&Path> {
        if let Mode::Counters { cupti, .. } = self { cupti.as_deref() } else { None }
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
    pub time: Option<Switch>,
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
            time: or_variable(self.time, vars::TIME)?,
            cupti: self.cupti.or_else(|| vars::path(vars::CUPTI)),
        })
    }
}

impl Policy {
    /// The policy file that the environment names, if any, overridden by the variables.
    pub fn from_environment() -> Result<Policy, InputError> {
        let file = vars::path(vars::POLICY).map(|path| policy_file::read(&path)).transpose();
        let base = file.map_err(|error| InputError(error.to_string()))?.unwrap_or_default();
        Ok(base.overridden(Overrides::default().or_variables()?))
    }

    pub fn overridden(self, given: Overrides) -> Policy {
        Policy {
            select: given.select.unwrap_or(self.select),
            ranks: given.ranks.unwrap_or(self.ranks),
            marker: given.marker.unwrap_or(self.marker),
            mode: Mode::from_settings(
                given.time.map_or(self.mode == Mode::Time, |Switch(on)| on),
                given.metrics.unwrap_or_else(|| self.mode.metrics()),
                given.cupti.or_else(|| self.mode.cupti().map(Path::to_owned)),
            ),
            serial: self.serial,
        }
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
        let counters =
            |metrics: &str| Mode::Counters { metrics: metrics.parse().unwrap(), cupti: Some("/cupti".into()) };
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
    }
}
