//! Where each rank of a live, hung or killed job is, and what holds it up. Both `rangeshim status` and the stall guard,
//! our watchdog that ends a hung job, ask this.

mod hosts;
mod saved;
mod stacks;
mod suspects;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Result;
use rangeshim_analysis::hangs::VerdictKind;
use rangeshim_analysis::hangs::{self, Verdict};
use rangeshim_analysis::job::{Rank, RankId};
use rangeshim_protocol::Ranks;
use rangeshim_protocol::journal::{self, CommCall, Liveness, Pause, RangeState};
use rangeshim_protocol::life::Life;

pub use self::saved::{save, saved_in};
pub use self::suspects::Suspect;
use crate::base::process_tree;
use crate::rundir::lives::{Lives, SilentProcess};
use crate::rundir::{self, KeptCalls, LoadedJob, Manifest};
use crate::views::json::status::{RankList, RanksJson, StatusJson, VerdictJson, WorldJson};
use crate::views::json::unseen::UnseenRanksJson;
use crate::views::words::{Names, numbered, numbers_of, unseen};

/// What the ranks' journals say of a job at one moment.
pub struct Inspection {
    /// What the user is shown.
    pub status: StatusJson,
    pub findings: Findings,
    /// Whether a process that is alive is known to be held up.
    pub shows_a_hang: bool,
    /// The processes, on any node, that may be holding the job up, and whose Python stacks are therefore worth reading.
    pub suspects: Vec<Suspect>,
    pub silent: Vec<SilentProcess>,
}

/// When the ranks' processes are looked into, which takes a second or two.
#[derive(Clone, Copy, PartialEq)]
pub enum ReadStacks {
    AtAHang,
    /// Also if the journals show no hang, but no rank has made an NCCL call for a while.
    AlsoWhenIdle,
}

/// What looks wrong in a job. The watchdog for stalls prints a new diagnosis only when this has changed.
#[derive(Clone, PartialEq)]
pub struct Findings {
    verdicts: Vec<Verdict>,
    inside_a_range: Vec<RankId>,
}

impl Findings {
    /// Whether a verdict says that a rank of one of these `worlds` is alive and held up.
    pub fn shows_a_hang_in(&self, worlds: &[usize]) -> bool {
        let hangs = self.verdicts.iter().filter(|verdict| verdict.holds_a_live_rank);
        hangs.flat_map(Verdict::ranks).any(|rank| worlds.contains(&rank.world))
    }
}

impl Inspection {
    /// Diagnoses the job from the ranks' journals (status files) in `folder`: why it hangs, if it does, and where each
    /// rank is. `lives` judges which ranks are alive. `launchers` are the pids of the `rangeshim` processes on this
    /// node that the job runs under.
    ///
    /// A *world* is a set of ranks that are numbered together. A restart of the job adds one and replaces the old. All
    /// worlds are listed, but only the ranks of those not replaced (`current_ranks`) have their states shown.
    pub fn of(folder: &Path, launchers: &[u32], lives: &Lives, read_stacks: ReadStacks) -> Result<Inspection> {
        let LoadedJob { job, unreadable } = rundir::load_job(folder, KeptCalls::ForADiagnosis, lives)?;
        // Find what makes the job hang or has made it crash. Each verdict describes one cause.
        let by_journals = hangs::diagnose(&job);
        let is_idle = job.current_ranks().all(|rank| rank.life.has_ended() || rank.has_been_still_for(Pause::LONG));
        let without_a_journal = Suspect::without_a_journal(&job, &by_journals, launchers);
        let mut processes = Vec::new();
        if !by_journals.is_empty() || (is_idle && read_stacks == ReadStacks::AlsoWhenIdle) {
            processes =
                hosts::look_into(&[without_a_journal.clone(), Suspect::and_all_others(&job, &by_journals)].concat());
        }
        let verdicts = hangs::reconsider(&job, by_journals.clone(), &hosts::views(&processes));
        // Ranks that the journals blame stay suspects, since the nodes on which they run may see more of them.
        let suspects = [without_a_journal, Suspect::all_in(&job, by_journals.iter().chain(&verdicts))].concat();
        // These ranks have a profiler range open. They are sorted by world (a set of ranks that are numbered together).
        let in_a_range = Vec::from_iter(job.current_ranks().filter(|rank| open_ranges(rank).next().is_some()));

        let mut status = StatusJson { unreadable, stacks: stacks::of(&processes, &suspects), ..StatusJson::default() };
        let (unseen, names) = (job.unseen_ranks(), Names::of(&job));
        status.unseen_ranks = unseen.iter().map(|ranks| UnseenRanksJson::of(ranks, names)).collect();
        status.warnings = unseen::sentences(&unseen, names, manifest_around(folder).as_ref());
        status.verdicts = verdicts.iter().map(|verdict| VerdictJson::of(verdict, names)).collect();
        for of_one_world in in_a_range.chunk_by(|one, next| one.id.world == next.id.world) {
            let ranks = numbered(of_one_world.iter().map(|rank| rank.id.number));
            status.inside_ranges.push(format!("Inside a range: {ranks}."));
        }
        // The `findings` that the user is shown are sentences: first one on each cause of the hang, and then those that
        // say which ranks are inside a profiler range.
        status.findings = status.verdicts.iter().map(|it| &it.text).chain(&status.inside_ranges).cloned().collect();
        for (number, world) in job.worlds().iter().enumerate() {
            let ranks = job.ranks_of_world(number);
            let list = RankList(numbers_of(ranks.iter().map(|rank| rank.id)));
            status.worlds.push(WorldJson { ranks: list, replaced: world.is_replaced });
            if !world.is_replaced {
                status.ranks.extend(in_equal_states(ranks, number, lives));
            }
        }
        // A process writes no journal file until it first uses NCCL, so one that is stuck earlier is invisible to us.
        // That is likely if no rank is alive, or if ranks are waiting for others to create a communicator. We then list
        // the job's processes too, to show what each is waiting for.
        let may_lack_journals = !job.current_ranks().any(|rank| rank.life == Life::Alive)
            || verdicts.iter().any(|verdict| verdict.kind == VerdictKind::Joining);
        if may_lack_journals {
            status.processes = launchers.iter().flat_map(|pid| process_tree::describe(*pid)).collect();
        }

        // A live rank that is blocked in NCCL or on the GPU while it has a profiler range open is evidence of a hang,
        // even if the diagnosis has found no cause.
        let is_held_in_a_range = in_a_range.iter().any(|rank| rank.life == Life::Alive && rank.is_held());
        Ok(Inspection {
            status,
            shows_a_hang: is_held_in_a_range || verdicts.iter().any(|verdict| verdict.holds_a_live_rank),
            suspects,
            // These processes are not known to be alive, although their journals do not say that they have exited.
            silent: job.ranks().iter().filter_map(SilentProcess::of).collect(),
            // The stall watchdog compares these causes and ranks with those of its previous diagnosis, so that it does
            // not print the same diagnosis twice.
            findings: Findings { verdicts, inside_a_range: in_a_range.iter().map(|rank| rank.id).collect() },
        })
    }
}

/// Takes a `status` that another of the job's `rangeshim` processes has made, and adds what this process can see. It
/// adds the Python stacks of the `suspects` on this machine, and lists this process's descendants in place of the
/// other's.
pub fn add_view_from_here(status: &mut StatusJson, suspects: &[Suspect]) {
    // If the other node's diagnosis lists the job's processes on that node, replace them with those on ours. An empty
    // list means that the diagnosis needs none, since no process is suspected of being stuck before its first use of
    // NCCL.
    if !status.processes.is_empty() {
        status.processes = process_tree::describe(std::process::id());
    }
    stacks::merge(&mut status.stacks, stacks::of(&hosts::look_into(suspects), suspects));
}

/// The manifest of the run whose journals are in `folder`, which is the run directory or a folder inside it.
fn manifest_around(folder: &Path) -> Option<Manifest> {
    folder.ancestors().take(2).find_map(|run| Manifest::read_if_whole(run).ok()?.0)
}

fn open_ranges(rank: &Rank) -> impl Iterator<Item = &journal::Range> {
    rank.journal.ranges.iter().filter(|range| range.state == RangeState::Open)
}

/// Groups the `ranks` that are in the same state and have made the same latest calls. All are of one `world` (a set of
/// ranks that are numbered together).
fn in_equal_states(ranks: &[Rank], world: usize, lives: &Lives) -> Vec<RanksJson> {
    let mut equal = BTreeMap::<_, Vec<u32>>::new();
    for rank in ranks {
        equal.entry((state_of(rank, lives), latest_of(rank))).or_default().push(rank.id.number);
    }
    let mut equal = Vec::from_iter(equal);
    equal.sort_by_key(|(_, numbers)| numbers[0]);
    let sets = equal.into_iter();
    sets.map(|((state, latest), numbers)| RanksJson {
        ranks: RankList(Ranks::of(numbers)),
        state: state.into(),
        latest,
        world,
    })
    .collect()
}

/// Words for whether the process of `rank` is running, or how it has ended.
fn state_of(rank: &Rank, lives: &Lives) -> &'static str {
    match rank.life {
        Life::Exited => "exited",
        Life::Frozen => "stopped or frozen",
        Life::Killed => "killed, or left without `exit`",
        Life::Unknown => "unknown: its journal is a stale copy",
        // The rank's journal file is up to date and shows it alive, but its process cannot be seen from this machine.
        Life::Alive if rank.journal.liveness == Liveness::Current && !lives.is_here(&rank.journal) => "on another node",
        Life::Alive => "running",
    }
}

/// Texts for the latest call of `rank` on each communicator, for each profiler range that it has open, and for its
/// being in the middle of a call that manages a communicator.
fn latest_of(rank: &Rank) -> Vec<String> {
    let mut latest = Vec::new();
    for comm in rank.journal.all_comms() {
        let ended = if comm.ended { ", ended" } else { "" };
        // The number after `#` is the call's sequence number on its communicator.
        latest.extend(comm.latest.map(|recent| format!("{} #{}{ended}", recent.call, recent.sequence)));
    }
    latest.extend(open_ranges(rank).map(|range| format!("in the range `{}`", range.label(rank.id.number))));
    let calls = BTreeSet::from_iter(rank.awaited_comm_calls().map(|(_, latest)| latest.call));
    let (makings, others): (Vec<CommCall>, Vec<CommCall>) = calls.iter().partition(|call| call.makes_a_communicator());
    if rank.journal.joining.is_some() || !makings.is_empty() {
        latest.push("making a communicator".into());
    }
    latest.extend(others.iter().map(|call| format!("inside {}", call.function())));
    latest
}
