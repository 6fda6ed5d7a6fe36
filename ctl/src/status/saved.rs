//! The job's status that each stall guard (a node's watchdog for hangs) saves before it ends the job. Afterwards the
//! ranks' journals show only how the job was ended.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::stacks;
use super::suspects::Suspect;
use crate::base::output;
use crate::rundir;
use crate::views::json::status::StatusJson;

/// The file in which one node's watchdog for stalls saves the job's status.
#[derive(Serialize, Deserialize)]
struct Diagnosis {
    #[serde(flatten)]
    status: StatusJson,
    /// Whether a rank that may hold the job up was on the node that saved this. Only that node can tell what has become
    /// of the rank's process.
    #[serde(default)]
    is_first_hand: bool,
}

/// Saves the `status` of a stalled job in the `folder` of its journals. `suspects` are the ranks that may hold the job
/// up.
pub fn save(status: StatusJson, suspects: &[Suspect], folder: &Path) -> Result<()> {
    let is_first_hand = Suspect::count_here(suspects) != 0;
    let diagnosis = Diagnosis { status: StatusJson { saved: true, ..status }, is_first_hand };
    rundir::write_json(&rundir::diagnosis_file(folder), &diagnosis)
}

/// The status that was saved in `folder` when the job stalled, with the Python stacks from all nodes. Each node may
/// have saved one, and that of a node with a suspected rank is preferred.
pub fn saved_in(folder: &Path) -> Option<StatusJson> {
    let mut all = Vec::from_iter(rundir::diagnosis_files(folder).iter().filter_map(|file| read(file)));
    // Several nodes may have saved a diagnosis. Put first one from a node with a rank that may have caused the stall,
    // since only that node could inspect the rank's process. The others contribute only their call stacks.
    all.sort_by_key(|diagnosis| !diagnosis.is_first_hand);
    all.into_iter().map(|diagnosis| diagnosis.status).reduce(|mut first, other| {
        stacks::merge(&mut first.stacks, other.stacks);
        first
    })
}

/// Reads the status that one node has saved at a stall, and warns if the file is damaged.
fn read(file: &Path) -> Option<Diagnosis> {
    let read = rundir::read_json::<Diagnosis>(file).inspect_err(|error| output::warn(format_args!("{error:#}")));
    let mut diagnosis = read.ok().flatten()?;
    // A diagnosis that was saved in the older format 2 has no `inside_ranges`, the sentences on which ranks are inside
    // a profiler range. Recover them from `findings`, which has them along with the text of each verdict.
    let StatusJson { findings, verdicts, inside_ranges, .. } = &mut diagnosis.status;
    if inside_ranges.is_empty() {
        inside_ranges
            .extend(findings.iter().filter(|text| !verdicts.iter().any(|verdict| verdict.text == **text)).cloned());
    }
    Some(diagnosis)
}
