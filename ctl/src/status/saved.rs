//! What stall guards have seen before they ended a job. Afterwards its journals show only how it was ended.

use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::stacks::{self, Suspect};
use crate::base::output;
use crate::rundir;
use crate::views::json::status::StatusJson;

/// The file of one stall guard.
#[derive(Serialize, Deserialize)]
struct Diagnosis {
    #[serde(flatten)]
    status: StatusJson,
    /// Whether a suspect was on that guard's node, which alone can tell what has become of it.
    #[serde(default)]
    is_first_hand: bool,
}

/// Saves `status`, in which `suspects` may be what holds the job up, in the `folder` of its journals.
pub fn save(status: StatusJson, suspects: &[Suspect], folder: &Path) -> Result<()> {
    let is_first_hand = suspects.iter().any(Suspect::is_here);
    let diagnosis = Diagnosis { status: StatusJson { saved: true, ..status }, is_first_hand };
    rundir::write_json(&rundir::diagnosis_file(folder), &diagnosis)
}

/// What the stall guards have saved in `folder`: a first-hand status if there is one, with the stacks of all nodes.
pub fn saved_in(folder: &Path) -> Option<StatusJson> {
    let mut all = Vec::from_iter(rundir::diagnosis_files(folder).iter().filter_map(|file| read(file)));
    all.sort_by_key(|diagnosis| !diagnosis.is_first_hand);
    all.into_iter().map(|diagnosis| diagnosis.status).reduce(|mut first, other| {
        stacks::merge(&mut first.stacks, other.stacks);
        first
    })
}

/// Reads one guard's file, and warns if it is damaged.
fn read(file: &Path) -> Option<Diagnosis> {
    let read = rundir::read_json::<Diagnosis>(file).inspect_err(|error| output::warn(format_args!("{error:#}")));
    let mut diagnosis = read.ok().flatten()?;
    // Format 2 has no key for the ranks that are inside a range. They are those of its findings that are no verdicts.
    let StatusJson { findings, verdicts, inside_ranges, .. } = &mut diagnosis.status;
    if inside_ranges.is_empty() {
        inside_ranges
            .extend(findings.iter().filter(|text| !verdicts.iter().any(|verdict| verdict.text == **text)).cloned());
    }
    Some(diagnosis)
}
