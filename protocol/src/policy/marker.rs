//! How a profiler is told where a range to profile begins and ends: by NVTX, by `cuProfilerStart`, both or neither.

use std::fmt;
use std::str::FromStr;

use crate::text::spelling::{self, InputError};

/// How a profiler is told where a range begins and ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Marker {
    /// The range is bracketed by `cuProfilerStart` and `cuProfilerStop`.
    Profiler,
    Nvtx,
    #[default]
    Both,
    /// No profiler is told of the range, which is only recorded in the rank's journal file.
    None,
}

impl Marker {
    const ALL: [Marker; 4] = [Marker::Profiler, Marker::Nvtx, Marker::Both, Marker::None];

    /// Returns the word by which the user asks for this marker.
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

    /// Parses a marker's name. The error suggests the nearest valid name.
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
