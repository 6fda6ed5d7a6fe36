//! The JSON of `rangeshim status`. The watchdog for stalls saves the same JSON before it ends a job, so these types are
//! also read back.

use std::collections::BTreeSet;

use rangeshim_analysis::hangs::{Verdict, VerdictKind};
use rangeshim_analysis::job::RankId;
use rangeshim_protocol::Ranks;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::unseen::UnseenRanksJson;
use crate::base::python_frames;
use crate::views::words::{Names, verdicts};

#[derive(Default, Serialize, Deserialize)]
pub struct StatusJson {
    pub verdicts: Vec<VerdictJson>,
    pub stacks: Vec<StackJson>,
    /// The job's worlds (sets of ranks that are numbered together, as in one launch), earliest first. Each `world` key
    /// in this JSON is an index into this list.
    pub worlds: Vec<WorldJson>,
    /// The state of the job's ranks, without those that a restart of the job has replaced.
    pub ranks: Vec<RanksJson>,
    /// The sentence on each cause of a hang or a crash, and then those that name the ranks inside a profiler range. It
    /// is empty for a job that is only idle.
    pub findings: Vec<String>,
    /// Sentences that name the ranks which are inside a profiler range, one for each separately numbered set of ranks.
    #[serde(default)]
    pub inside_ranges: Vec<String>,
    /// Descriptions of the job's processes on this node. They are listed only while some rank may have yet to reach
    /// NCCL.
    pub processes: Vec<String>,
    pub unreadable: Vec<String>,
    /// The ranks that have left no journal, although other ranks' communicators show that they exist.
    #[serde(default)]
    pub unseen_ranks: Vec<UnseenRanksJson>,
    /// A sentence for each entry of `unseen_ranks`, which also says how to reach them.
    #[serde(default)]
    pub warnings: Vec<String>,
    /// Whether this status was saved by the watchdog for stalls before it ended the job, and is not the present one.
    pub saved: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct VerdictJson {
    pub kind: String,
    pub culprits: Vec<u32>,
    pub waiting: Vec<u32>,
    /// The world (set of ranks that are numbered together) to which the rank numbers in `culprits` and `waiting`
    /// belong.
    pub world: usize,
    #[serde(default)]
    pub other_worlds: Vec<OtherWorldJson>,
    pub text: String,
}

/// Some of the ranks that a diagnosis of a hang blames or finds waiting: those of one world (a separately numbered set
/// of ranks) other than the diagnosis's main world.
#[derive(Debug, Serialize, Deserialize)]
pub struct OtherWorldJson {
    pub world: usize,
    pub culprits: Vec<u32>,
    pub waiting: Vec<u32>,
}

/// A Python stack that a thread of each of these ranks has.
#[derive(Serialize, Deserialize)]
pub struct StackJson {
    pub world: usize,
    pub ranks: Vec<u32>,
    pub thread: String,
    /// The innermost frame comes first.
    pub frames: Vec<String>,
    /// Set if the stack could not be read. Holds the reason.
    pub error: Option<String>,
}

impl StackJson {
    /// Whether this is the stack of a DataLoader's worker process, and not of a thread of the rank.
    pub fn is_of_a_worker(&self) -> bool {
        python_frames::of_a_busy_worker(&self.frames).is_some()
    }
}

#[derive(Serialize, Deserialize)]
pub struct WorldJson {
    pub ranks: RankList,
    pub replaced: bool,
}

/// Ranks that are in the same state, and have made the same latest calls.
#[derive(Serialize, Deserialize)]
pub struct RanksJson {
    pub ranks: RankList,
    pub state: String,
    pub latest: Vec<String>,
    pub world: usize,
}

/// Ranks that JSON holds as text, such as `0-3`.
pub struct RankList(pub Ranks);

impl RankList {
    pub fn is_one_rank(&self) -> bool {
        matches!(&self.0, Ranks::Global(runs) if matches!(runs.as_slice(), [run] if run.start() == run.end()))
    }
}

impl Serialize for RankList {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

impl<'de> Deserialize<'de> for RankList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<RankList, D::Error> {
        String::deserialize(deserializer)?.parse().map(RankList).map_err(serde::de::Error::custom)
    }
}

impl VerdictJson {
    /// The world and the number of each rank that the verdict blames.
    pub fn all_culprits(&self) -> impl Iterator<Item = (usize, u32)> {
        let elsewhere = self.other_worlds.iter().map(|other| (other.world, &other.culprits));
        let by_world = std::iter::once((self.world, &self.culprits)).chain(elsewhere);
        by_world.flat_map(|(world, ranks)| ranks.iter().map(move |rank| (world, *rank)))
    }

    /// The JSON of one `verdict`, which is a cause of a hang. Its ranks are split by world (a set of ranks that are
    /// numbered together), since a rank number is unique only within a world.
    pub fn of(verdict: &Verdict, names: Names) -> VerdictJson {
        // A job can have several separately numbered sets of ranks (worlds). A diagnosis of a hang is filed under the
        // world of the first rank that it blames, or else of the first that waits. Its ranks of any other world go in
        // `other_worlds`.
        let world = verdicts::world_of(verdict);
        let numbers_in = |ranks: &[RankId], world: usize| {
            ranks.iter().filter(|rank| rank.world == world).map(|rank| rank.number).collect()
        };
        let mut other_worlds =
            BTreeSet::from_iter(verdict.culprits.iter().chain(&verdict.waiting).map(|rank| rank.world));
        other_worlds.remove(&world);
        let other_world = |world: usize| OtherWorldJson {
            world,
            culprits: numbers_in(&verdict.culprits, world),
            waiting: numbers_in(&verdict.waiting, world),
        };
        let kind = match verdict.kind {
            VerdictKind::Missing => "missing",
            VerdictKind::Mismatch => "mismatch",
            VerdictKind::Cycle => "cycle",
            VerdictKind::Joining => "joining",
            VerdictKind::Stuck => "stuck",
        };
        VerdictJson {
            kind: kind.into(),
            culprits: numbers_in(&verdict.culprits, world),
            waiting: numbers_in(&verdict.waiting, world),
            world,
            other_worlds: other_worlds.into_iter().map(other_world).collect(),
            text: verdicts::sentence(verdict, names),
        }
    }
}
