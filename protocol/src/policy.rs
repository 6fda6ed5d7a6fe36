//! What the hooks are asked to do.

use std::fmt;
use std::str::FromStr;

use crate::spelling::{self, InputError};
use crate::{Ranks, Selection, policy_file, vars};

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

/// Which calls get a range, on which ranks, marked how. The default selects nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub select: Selection,
    pub ranks: Ranks,
    pub marker: Marker,
}

impl Policy {
    /// The policy file that the environment names, if any, overridden by the variables.
    pub fn from_environment() -> Result<Policy, InputError> {
        let file = vars::path(vars::POLICY).map(|path| policy_file::read(&path)).transpose();
        file.map_err(|error| InputError(error.to_string()))?.unwrap_or_default().overridden(None, None, None)
    }

    /// This policy, with each part replaced by the one given, or else by its variable.
    pub fn overridden(
        self,
        select: Option<Selection>,
        ranks: Option<Ranks>,
        marker: Option<Marker>,
    ) -> Result<Policy, InputError> {
        Ok(Policy {
            select: first_of(select, vars::SELECT, self.select)?,
            ranks: first_of(ranks, vars::RANKS, self.ranks)?,
            marker: first_of(marker, vars::MARKER, self.marker)?,
        })
    }
}

fn first_of<T: FromStr<Err = InputError>>(given: Option<T>, variable: &str, base: T) -> Result<T, InputError> {
    match (given, vars::get(variable)) {
        (Some(value), _) => Ok(value),
        (None, Some(text)) => text.parse().map_err(|error| InputError(format!("{variable}: {error}"))),
        (None, None) => Ok(base),
    }
}
