//! Reads the ranks' journals in a folder into a [`Job`]. `report`, `status` and the watchdog for stalled jobs all start
//! here.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rangeshim_analysis::job::{Job, RankRecord};
use rangeshim_protocol::journal::{self, Calls, Liveness, ReadError, Recent, Snapshot, Tally};
use rangeshim_protocol::process::Machine;

use super::lives::Lives;

/// To diagnose a hang, we keep this many NCCL calls of all ranks together in memory, but no fewer for one rank than
/// [`FEWEST_CALLS_OF_A_RANK`].
const MOST_CALLS: usize = 2_000_000;
const FEWEST_CALLS_OF_A_RANK: usize = 64;

pub struct LoadedJob {
    pub job: Job,
    /// A message for each journal that could not be read. One bad file does not hide the rest.
    pub unreadable: Vec<String>,
}

/// Which of each rank's recorded NCCL calls are kept when its journal is loaded. All of them would take much memory in
/// a large job.
#[derive(Clone, Copy)]
pub enum KeptCalls {
    None,
    ForADiagnosis,
}

/// Reads all ranks' journals in `folder`, and asks `lives` whether each rank's process is still alive.
pub fn load_job(folder: &Path, kept: KeptCalls, lives: &Lives) -> Result<LoadedJob> {
    let files = journal_files(folder)?;
    // We load each rank's latest NCCL calls to diagnose a hang. To bound our memory, the more ranks the job has, the
    // fewer calls we keep of each.
    let calls_of_a_rank = (MOST_CALLS / files.len().max(1)).max(FEWEST_CALLS_OF_A_RANK);
    let read = |file: &Path| match kept {
        KeptCalls::None => {
            read_freshest(file, Calls::None, &lives.here).map(|it| Snapshot { recent: Vec::new(), ..it })
        }
        KeptCalls::ForADiagnosis => {
            read_freshest(file, Calls::Latest, &lives.here).map(|it| trimmed(it, calls_of_a_rank))
        }
    };
    let mut records = Vec::new();
    let mut unreadable = Vec::new();
    for file in files {
        match read(&file) {
            Ok(journal) => records.push(RankRecord { life: lives.of(&journal), journal, file }),
            Err(error) => unreadable.push(unreadable_journal(&file, &error)),
        }
    }
    // A rank in another container or on another node has no pid that we can check, so one that has only just died still
    // looks alive. Wait up to a second for a new heartbeat in each such rank's journal file, and stop counting the rank
    // as alive if none comes.
    lives.wait_for_a_beat_where_in_doubt(&mut records);
    let mut job = Job::new(records);
    job.has_unreadable_journals = !unreadable.is_empty();
    Ok(LoadedJob { job, unreadable })
}

/// The message for the journal `file`, which cannot be read because of `error`.
pub fn unreadable_journal(file: &Path, error: &ReadError) -> String {
    format!("the journal {} cannot be read: {error}", file.display())
}

pub fn journal_files(folder: &Path) -> Result<Vec<PathBuf>> {
    journal::files_in(folder).with_context(|| format!("cannot read {}", folder.display()))
}

/// Each journal in `folder` that can be read, without its list of NCCL calls. This is for watching a job's progress.
pub fn readable_journals(folder: &Path) -> impl Iterator<Item = Snapshot> {
    journal_files(folder).unwrap_or_default().into_iter().filter_map(|file| journal::read_with(&file, Calls::None).ok())
}

/// Whether `condition` holds for the journal of each rank in `folder` that is chosen for profiling. That is false while
/// no rank is chosen.
pub fn holds_for_all_chosen_ranks(folder: &Path, mut condition: impl FnMut(&Snapshot) -> bool) -> bool {
    let mut chosen = readable_journals(folder).filter(|journal| journal.chosen).peekable();
    chosen.peek().is_some() && chosen.all(|journal| condition(&journal))
}

/// Reads the journal `file`. If that is a periodic copy on a network file system, and the node-local original is on
/// this machine, it reads the original, which is complete even if its rank was killed.
pub fn read_freshest(file: &Path, calls: Calls, here: &Machine) -> Result<Snapshot, ReadError> {
    let journal = journal::read_with(file, calls)?;
    if matches!(journal.liveness, Liveness::Copied(_))
        && here.has(&journal.process())
        && let Some(original) = original_of(file, &journal)
        && let Ok(original) = journal::read_with(original, calls)
    {
        return Ok(original);
    }
    Ok(journal)
}

/// The node-local file that `journal` was copied from, as the journal itself records it. The recorded path is ignored
/// unless its file name is `rangeshim-` followed by that of `copy`.
pub(super) fn original_of<'a>(copy: &Path, journal: &'a Snapshot) -> Option<&'a Path> {
    let expected_name = format!("rangeshim-{}", copy.file_name()?.to_string_lossy());
    journal.origin.original.as_deref().filter(|path| path.ends_with(expected_name))
}

/// Cuts a rank's `journal` down to what the diagnosis of a hang needs, to save memory in a large job.
///
/// - `recent`, its log of NCCL calls, keeps at most `most_calls` of the latest, with none missing between them and no
///   partial `ncclGroupStart`/`ncclGroupEnd` group. Of the calls 3 4 8 9 10, it keeps 8 9 10 at most.
/// - `tallies`, its count of each distinct call, keeps those that tell the first site of a call in `recent`. Of the
///   rest it keeps only point-to-point calls, summed over all sizes for each op, communicator and peer rank.
fn trimmed(mut journal: Snapshot, most_calls: usize) -> Snapshot {
    let recent = &journal.recent;
    // A rank numbers its calls from 1, so a jump in the numbers means that the calls between are missing.
    let after_the_last_gap =
        recent.windows(2).rposition(|pair| pair[0].number + 1 != pair[1].number).map_or(0, |at| at + 1);
    let mut oldest_kept = after_the_last_gap.max(recent.len().saturating_sub(most_calls));
    // The NCCL calls that we keep must not begin halfway through an `ncclGroupStart`/`ncclGroupEnd` group. If the
    // oldest of them is grouped and is not the rank's very first call, its group may have begun earlier, and is dropped
    // whole.
    let may_be_inside_a_group =
        recent.get(oldest_kept).is_some_and(|oldest| oldest.number != 1 && oldest.details.group != 0);
    if may_be_inside_a_group {
        oldest_kept += recent[oldest_kept..].chunk_by(Recent::is_grouped_with).next().map_or(0, <[_]>::len);
    }
    journal.recent = recent[oldest_kept..].to_vec();

    let recent_calls = HashSet::<_>::from_iter(journal.recent.iter().map(|recent| recent.call));
    let tells_a_site = |tally: &&Tally| tally.first_site.is_some() && recent_calls.contains(&tally.call);
    let (with_sites, others): (Vec<Tally>, Vec<Tally>) = journal.tallies.iter().partition(tells_a_site);
    // A journal counts sends and receives separately for each size. This map sums those counts over all sizes.
    let mut transfers = BTreeMap::new();
    for tally in others.iter().filter(|tally| tally.call.op.is_point_to_point()) {
        let key = (tally.call.op, tally.call.comm, tally.call.peer);
        let of_all_sizes = transfers.entry(key).or_insert(Tally { calls: 0, first_site: None, ..*tally });
        of_all_sizes.calls = of_all_sizes.calls.saturating_add(tally.calls);
    }
    journal.tallies = with_sites.into_iter().chain(transfers.into_values()).collect();
    journal
}
