//! The JSON of `status`. A stall guard saves the same, so these types are also read back.

use std::collections::BTreeSet;

use rangeshim_analysis::hangs::{Verdict, VerdictKind};
use rangeshim_analysis::job::RankId;
use rangeshim_protocol::Ranks;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::views::words::{Names, verdicts};

#[derive(Default, Serialize, Deserialize)]
pub struct StatusJson {
    pub verdicts: Vec<VerdictJson>,
    pub stacks: Vec<StackJson>,
    /// Earliest first. A verdict's or a rank's `world` is a place in here.
    pub worlds: Vec<WorldJson>,
    /// The ranks of the worlds that no later attempt has replaced.
    pub ranks: Vec<RanksJson>,
    /// The verdicts' texts, and then `inside_ranges`. It is empty for a job that is only idle.
    pub findings: Vec<String>,
    /// A sentence for each world that has ranks inside a range.
    #[serde(default)]
    pub inside_ranges: Vec<String>,
    /// The job's processes on this node, while some rank has yet to reach NCCL.
    pub processes: Vec<String>,
    pub unreadable: Vec<String>,
    /// Whether this is what the stall guard saw before it ended the job.
    pub saved: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct VerdictJson {
    pub kind: String,
    pub culprits: Vec<u32>,
    pub waiting: Vec<u32>,
    /// The world of `culprits` and `waiting`.
    pub world: usize,
    #[serde(default)]
    pub other_worlds: Vec<OtherWorldJson>,
    pub text: String,
}

/// The ranks of a further world that a verdict is about.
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
    pub fn of(verdict: &Verdict, names: Names) -> VerdictJson {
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
