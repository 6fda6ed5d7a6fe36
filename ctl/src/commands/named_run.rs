//! The run directory that `report` or `status` is asked about.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::base::output;
use crate::rundir;

/// The run directory that the user has `named`, or else the newest under `./rangeshim-runs`.
pub fn or_latest(named: Option<&Path>) -> Result<PathBuf> {
    named.map_or_else(rundir::latest, |named| Ok(named.to_owned()))
}

/// Warns if `rangeshim run` was started again with the `named` folder as its `--out`, as in a requeued job. The latest
/// results are then in a folder beside it, such as `NAME-2`.
pub fn warn_of_a_later_attempt(named: Option<&Path>) {
    if let Some(later) = named.and_then(rundir::later_attempt) {
        output::warn(format_args!(
            "the job was started again with the same --out, and that later attempt is in {}",
            later.display()
        ));
    }
}
