//! Where each rank of a live, hung or killed job is, and what holds it up.

pub mod lives;
mod stacks;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use anyhow::Result;
use rangeshim_protocol::Ranks;
use rangeshim_protocol::journal::{Calls, RangeState, Snapshot, Tally};
use rangeshim_protocol::process::Machine;
use serde::{Deserialize, Serialize};

use self::lives::{Lives, Silent};
use self::stacks::Stack;
use super::hangs::member::{Life, Member};
use super::hangs::{self, Verdict, VerdictKind, named};
use super::model::worlds;
use crate::base::{output, process_tree};
use crate::rundir::{self, journals};

/// The calls of all ranks together that are kept in memory, and the fewest of each.
const CALLS: usize = 2_000_000;
const FEWEST_CALLS: usize = 64;

/// The processes whose stacks are read. Each takes a tenth of a second or so.
const STACKS: usize = 16;

/// The field names are the keys of `--format json`.
#[derive(Default, Serialize, Deserialize)]
pub struct Status {
    pub verdicts: Vec<Verdict>,
    pub stacks: Vec<Stack>,
    /// Earliest first. A verdict's or a rank's `world` is a place in here.
    pub worlds: Vec<World>,
    /// Those of the worlds that no later attempt has replaced.
    pub ranks: Vec<Group>,
    /// The verdicts' texts, and the ranks that are inside a range. None for a job that is only idle.
    pub findings: Vec<String>,
    /// The job's processes on this node, while some rank has yet to reach NCCL.
    processes: Vec<String>,
    pub unreadable: Vec<String>,
    /// Whether this is what the stall guard saw before it ended the job.
    pub saved: bool,
    /// Whether a live rank has been inside a range, with no call, for some time.
    #[serde(skip)]
    is_held_in_a_range: bool,
    /// The processes whose stacks are wanted, on all nodes.
    #[serde(skip)]
    pub suspects: Vec<Suspect>,
    /// The processes that are not known to be alive, and have not left through `exit`.
    #[serde(skip)]
    pub silent: Vec<Silent>,
}

/// What one stall guard saves.
#[derive(Serialize, Deserialize)]
struct Diagnosis {
    #[serde(flatten)]
    status: Status,
    /// Whether a suspect was on that guard's node, which alone can tell what has become of it.
    #[serde(default)]
    is_first_hand: bool,
}

/// A rank's process that may be what holds the job up.
#[derive(Serialize, Deserialize)]
pub struct Suspect {
    world: usize,
    rank: u32,
    pid: u32,
    /// See [`Machine::id`].
    machine: u64,
}

impl Suspect {
    pub fn is_here(&self) -> bool {
        self.machine == Machine::this().id
    }
}

/// The stacks of those `suspects` that are on this machine, which come in the order of their worlds.
fn stacks_here(suspects: &[Suspect]) -> Vec<Stack> {
    let machine = Machine::this().id;
    let of_world = |world: &[Suspect]| {
        let here = world.iter().filter(|suspect| suspect.machine == machine).take(STACKS);
        stacks::read(world[0].world, here.map(|suspect| (suspect.rank, suspect.pid)))
    };
    suspects.chunk_by(|one, next| one.world == next.world).flat_map(of_world).collect()
}

#[derive(Serialize, Deserialize)]
pub struct World {
    pub ranks: String,
    pub replaced: bool,
}

/// Ranks of which the same is to be said.
#[derive(Serialize, Deserialize)]
pub struct Group {
    pub ranks: String,
    pub state: String,
    pub latest: Vec<String>,
    pub world: usize,
}

impl Status {
    /// `launchers` are the `rangeshim` processes on this node that the job runs under.
    pub fn load(folder: &Path, launchers: &[u32], lives: &Lives) -> Result<Status> {
        let depth = (CALLS / rundir::journal_files(folder)?.len().max(1)).max(FEWEST_CALLS);
        let mut all = Vec::new();
        let unreadable = journals::each(folder, Calls::Latest, |mut journal| {
            trim(&mut journal, depth);
            all.push(Member { life: lives.of(&journal), journal });
        })?;
        let worlds = worlds::of(&Vec::from_iter(all.iter().map(|it| &it.journal)), |at| all[at].has_ended());
        let silent = all.iter().filter_map(Silent::of).collect();
        let (mut status, mut all) =
            (Status { unreadable, silent, ..Status::default() }, Vec::from_iter(all.into_iter().map(Some)));
        let mut is_running = false;
        for (number, world) in worlds.into_iter().enumerate() {
            let members: Vec<_> = world.members.iter().filter_map(|at| all[*at].take()).collect();
            let ranks = Ranks::of(members.iter().map(Member::rank)).to_string();
            status.worlds.push(World { ranks, replaced: world.is_replaced });
            if !world.is_replaced {
                is_running |= members.iter().any(|member| member.life == Life::Alive);
                status.add_world(&members, number, lives);
            }
        }
        status.stacks = stacks_here(&status.suspects);
        if !is_running || status.verdicts.iter().any(|verdict| verdict.kind == VerdictKind::Joining) {
            status.processes = launchers.iter().flat_map(|pid| process_tree::describe(*pid)).collect();
        }
        Ok(status)
    }

    fn add_world(&mut self, members: &[Member], world: usize, lives: &Lives) {
        let mut equal = BTreeMap::<_, Vec<u32>>::new();
        for Member { journal, life } in members {
            equal.entry((lives.state(journal, *life), latest(journal))).or_default().push(journal.identity.rank);
        }
        let mut equal = Vec::from_iter(equal);
        equal.sort_by_key(|(_, ranks)| ranks[0]);
        self.ranks.extend(equal.into_iter().map(|((state, latest), ranks)| Group {
            ranks: Ranks::of(ranks).to_string(),
            state: state.into(),
            latest,
            world,
        }));

        let verdicts = hangs::diagnose(members, world);
        let is_suspect = |member: &&Member| {
            let suspects =
                |it: &Verdict| if it.culprits.is_empty() { &it.waiting } else { &it.culprits }.contains(&member.rank());
            !member.has_ended() && member.is_at_rest() && verdicts.iter().any(suspects)
        };
        self.suspects.extend(members.iter().filter(is_suspect).map(|Member { journal, .. }| Suspect {
            world,
            rank: journal.identity.rank,
            pid: journal.origin.pid,
            machine: lives.machine_of(journal),
        }));
        self.findings.extend(verdicts.iter().map(|verdict| verdict.text.clone()));
        self.verdicts.extend(verdicts);

        let in_a_range =
            || members.iter().filter(|it| it.journal.ranges.iter().any(|range| range.state == RangeState::Open));
        self.findings
            .extend(in_a_range().next().map(|_| format!("Inside a range: {}.", named(in_a_range().map(Member::rank)))));
        self.is_held_in_a_range |= in_a_range().any(|member| member.life == Life::Alive && member.is_held());
    }

    /// Makes another task's status this one's: adds the stacks that can be read here, and lists this task's processes in
    /// place of the other's.
    pub fn add_view_from_here(&mut self, suspects: &[Suspect]) {
        if !self.processes.is_empty() {
            self.processes = process_tree::describe(std::process::id());
        }
        stacks::merge(&mut self.stacks, stacks_here(suspects));
    }

    /// Whether nothing has reached NCCL yet.
    pub fn is_blank(&self) -> bool {
        self.ranks.is_empty()
    }

    /// Whether a process that is alive is known to be held up.
    pub fn shows_a_hang(&self) -> bool {
        self.is_held_in_a_range || self.verdicts.iter().any(|verdict| verdict.holds_a_live_rank)
    }

    /// Keeps this for later, when the journals will show only how the job was ended.
    pub fn save(self, folder: &Path, is_first_hand: bool) -> Result<()> {
        let status = Status { saved: true, ..self };
        rundir::write_json(&rundir::diagnosis_file(folder), &Diagnosis { status, is_first_hand })
    }

    /// What the stall guards have saved, with the stacks that each took on its node.
    pub fn saved_in(folder: &Path) -> Option<Status> {
        let mut all = Vec::<Diagnosis>::new();
        for file in rundir::diagnosis_files(folder) {
            all.extend(
                rundir::read_json(&file).inspect_err(|error| output::warn(format_args!("{error:#}"))).ok().flatten(),
            );
        }
        all.sort_by_key(|diagnosis| !diagnosis.is_first_hand);
        all.into_iter().map(|diagnosis| diagnosis.status).reduce(|mut first, other| {
            stacks::merge(&mut first.stacks, other.stacks);
            first
        })
    }

    fn heading(&self, world: usize) -> String {
        if self.worlds.len() > 1 { format!("[world {world}] ") } else { String::new() }
    }
}

/// Keeps no more than a diagnosis needs: at most `depth` of the latest calls, with no gap and no part of a group.
fn trim(journal: &mut Snapshot, depth: usize) {
    let recent = &mut journal.recent;
    let unbroken = recent.windows(2).rposition(|pair| pair[0].number + 1 != pair[1].number).map_or(0, |at| at + 1);
    let mut first = unbroken.max(recent.len().saturating_sub(depth));
    if recent.get(first).is_some_and(|oldest| oldest.number != 1 && oldest.details.group != 0) {
        first += recent[first..].chunk_by(|one, next| one.is_grouped_with(next)).next().map_or(0, <[_]>::len);
    }
    *recent = recent[first..].to_vec();
    let mut transfers = BTreeMap::new();
    for tally in journal.tallies.iter().filter(|tally| tally.call.op.is_point_to_point()) {
        let known =
            transfers.entry((tally.call.op, tally.call.comm, tally.call.peer)).or_insert(Tally { calls: 0, ..*tally });
        known.calls = known.calls.saturating_add(tally.calls);
    }
    journal.tallies = transfers.into_values().collect();
}

fn latest(journal: &Snapshot) -> Vec<String> {
    let calls = journal.comms.iter().filter_map(|comm| {
        let latest = comm.latest?;
        Some(format!("{} #{}{}", latest.call, latest.sequence, if comm.ended { ", ended" } else { "" }))
    });
    let open = journal.ranges.iter().filter(|range| range.state == RangeState::Open);
    let ranges = open.map(|range| format!("in the range `{}`", range.label(journal.identity.rank)));
    calls.chain(ranges).chain(journal.joining.map(|_| "making a communicator".into())).collect()
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = |it: &Verdict| match it.waiting.is_empty() {
            true => format!("{}{}", self.heading(it.world), it.text),
            false => {
                format!("{}{}\n  Waiting: {}.", self.heading(it.world), it.text, named(it.waiting.iter().copied()))
            }
        };
        let stack = |it: &Stack| format!("{}{it}", self.heading(it.world));
        let group = |it: &Group| {
            let latest = if it.latest.is_empty() { "no call yet".into() } else { it.latest.join("; ") };
            let ranks = if it.ranks.contains([',', '-']) { "ranks" } else { "rank" };
            format!("{}{ranks} {} ({}): {latest}", self.heading(it.world), it.ranks, it.state)
        };
        let earlier = self.worlds.iter().enumerate().filter(|(_, world)| world.replaced);
        let earlier =
            earlier.map(|(at, world)| format!("{}an earlier attempt, with ranks {}", self.heading(at), world.ranks));
        let other_findings =
            self.findings.iter().filter(|it| !self.verdicts.iter().any(|verdict| verdict.text == **it));
        let paragraphs: [Vec<String>; 7] = [
            self.saved
                .then(|| "The stall guard ended this job. This is what it saw before that.".into())
                .into_iter()
                .collect(),
            self.verdicts.iter().map(verdict).chain(other_findings.cloned()).collect(),
            self.stacks.iter().filter(|it| !it.is_asleep()).map(stack).collect(),
            self.is_blank().then(|| "No process has reached NCCL.".into()).into_iter().collect(),
            earlier.chain(self.ranks.iter().map(group)).collect(),
            self.processes.clone(),
            self.unreadable.clone(),
        ];
        let paragraphs = paragraphs.iter().filter(|lines| !lines.is_empty()).map(|lines| lines.join("\n"));
        writeln!(f, "{}", Vec::from_iter(paragraphs).join("\n\n"))
    }
}
