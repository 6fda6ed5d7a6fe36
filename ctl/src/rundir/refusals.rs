//! Why a node or task did not join its run. Without that, the others would wait for it until their timeout.

use std::ffi::OsString;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::task::Task;
use super::{json, paths};
use crate::base::{launcher, secrets};

const FOLDER: &str = "refusals";
/// Outside a launcher's step, a refusal from longer before a task has joined is taken to be of an earlier try.
const RECENT: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
struct Refusal {
    who: String,
    why: String,
    /// What tells one try from the next.
    step: Option<String>,
    line: Vec<String>,
}

/// Without the digits of the job's words, since each node may have a number of its own there.
fn own_line() -> Vec<String> {
    let masked = secrets::mask(&Vec::from_iter(std::env::args_os().skip(1).map(OsString::into_encoded_bytes)));
    let mut words = Vec::from_iter(masked.iter().map(|word| String::from_utf8_lossy(word).into_owned()));
    words.iter_mut().skip_while(|word| *word != "--").for_each(|word| word.retain(|c| !c.is_ascii_digit()));
    words
}

pub fn write(run: &Path, why: &str) -> Result<()> {
    let (me, folder) = (Task::this(), run.join(FOLDER));
    std::fs::create_dir_all(&folder)?;
    let refusal = Refusal { who: me.to_string(), why: why.into(), step: launcher::step(), line: own_line() };
    json::write_json(&folder.join(format!("{}-{}.json", me.host, me.pid)), &refusal)
}

/// Who has been refused in this try, and why. Only times of files are compared, since those are by one clock.
pub fn find(run: &Path) -> Option<String> {
    let written = |file: &Path| -> Option<SystemTime> { file.metadata().ok()?.modified().ok() };
    paths::files_in(&run.join(FOLDER), "json").iter().find_map(|file| {
        let Refusal { who, why, step, line } = json::read_json(file).ok()??;
        let is_of_this_try = match written(&run.join(super::manifest::FILE))?.duration_since(written(file)?) {
            Ok(earlier_by) => line == own_line() && step == launcher::step() && (step.is_some() || earlier_by < RECENT),
            Err(_) => true,
        };
        is_of_this_try.then(|| format!("{who} has stopped: {why}"))
    })
}
