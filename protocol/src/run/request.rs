//! A *request*: one policy that asks for profiling, timing or tracing, from when a rank adopts it until another takes
//! its place.
//!
//! Every result names its request, so that a report never mixes the results of two requests.

use serde::{Deserialize, Serialize};

use crate::policy::Mode;

/// Identifies the profiling request that a journal or a result belongs to. A request is one adoption of a policy that
/// asks for profiling, timing or tracing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    /// The serial number of the policy that made this request: the time at which it was written to its file. It is the
    /// same on all ranks, and is 0 where there is no policy file.
    pub serial: u64,
    /// The position of this profiling request among those that the process has adopted, from 1. Unlike `serial`, it
    /// depends on no clock.
    pub ordinal: u64,
    /// Whether the request is for profiler ranges, counters, timing or tracing. It is `None` while nothing has been
    /// asked of a rank, and in file formats 1 and 2, which did not record the kind.
    pub kind: Option<RequestKind>,
}

impl Request {
    /// Identifies a profiling request as file formats 1 and 2 did: by its policy's serial number alone, which is the
    /// time at which the policy was written.
    pub(super) fn from_serial(serial: u64) -> Request {
        Request { serial, ordinal: serial, kind: None }
    }
}

/// What a profiling request asks for: its policy's [`Mode`], without that mode's settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RequestKind {
    Markers = 1,
    Counters = 2,
    Time = 3,
    Explain = 4,
}

impl RequestKind {
    /// Returns the kind of request that a policy in this `mode` makes.
    pub fn of(mode: &Mode) -> RequestKind {
        match mode {
            Mode::Markers => RequestKind::Markers,
            Mode::Counters { .. } => RequestKind::Counters,
            Mode::Time => RequestKind::Time,
            Mode::Explain { .. } => RequestKind::Explain,
        }
    }

    /// The kind that a journal stores as `code`.
    pub(super) fn from_code(code: u64) -> Option<RequestKind> {
        let all = [RequestKind::Markers, RequestKind::Counters, RequestKind::Time, RequestKind::Explain];
        all.into_iter().find(|kind| *kind as u64 == code)
    }
}
