//! A root cause, and the words in which its sentence speaks of ranks, calls and groups.

use rangeshim_protocol::journal::Recent;

use super::member::Member;
use super::waits::Obstacle;
use super::{VerdictKind, named};
use crate::analysis::model::groups::Groups;
use crate::analysis::model::links::Link;
use crate::analysis::model::replay::{Blocked, Part};

/// The most verdicts of one kind, and the most parties of a mismatch or waits of a cycle that are spelled out.
pub const MOST: usize = 8;

/// A verdict before its victims are known. Ranks are given by their place among the members.
pub struct Cause {
    pub kind: VerdictKind,
    pub culprits: Vec<usize>,
    /// What its victims wait for.
    pub members: Vec<usize>,
    pub obstacles: Vec<usize>,
    pub text: String,
}

pub struct Words<'a> {
    pub members: &'a [Member],
    groups: Groups,
}

impl<'a> Words<'a> {
    pub fn new(members: &'a [Member]) -> Words<'a> {
        let mut groups = Groups::default();
        members.iter().for_each(|member| groups.add(&member.journal, None));
        Words { members, groups }
    }

    pub fn named(&self, members: &[usize]) -> String {
        named(members.iter().map(|member| self.members[*member].rank()))
    }

    pub fn call(&self, Part { member, at }: Part) -> &'a Recent {
        &self.members[member].journal.recent[at]
    }

    /// A call, with its reduction if that is asked for, and its site if that is known.
    pub fn call_text(&self, part: Part, with_reduction: bool) -> String {
        let (recent, sites) = (self.call(part), &self.members[part.member].journal.sites);
        let reduction =
            recent.details.reduction.filter(|_| with_reduction).map(|it| format!(" with {it:?}").to_lowercase());
        let site = recent.details.site.and_then(|id| sites.get(&id)).map(|site| format!(" at {}", site.short_text()));
        format!("{}{}{}", recent.call, reduction.unwrap_or_default(), site.unwrap_or_default())
    }

    pub fn group_text(&self, id: u64) -> String {
        self.groups.by_id(id).map_or_else(String::new, |group| format!(" ({group})"))
    }

    /// What `waiter` is doing in `obstacle`, and where the first of the `absent` is if that is further back.
    pub fn missed_text(&self, obstacle: &Obstacle, waiter: usize, absent: &[usize]) -> String {
        let text = format!("{} of {}", self.obstacle_text(obstacle, waiter), self.named(&[waiter]));
        let Obstacle::Operation(Blocked { id: (Link::Collectives(id), sequence), .. }) = obstacle else { return text };
        let comms = absent.iter().flat_map(|member| &self.members[*member].journal.comms);
        match comms.filter(|comm| comm.id == *id).map(|comm| comm.collectives).min() {
            Some(made) if made < *sequence => format!("{text}, or to any since #{made}"),
            _ => text,
        }
    }

    /// What `member` is doing in `obstacle`.
    pub fn obstacle_text(&self, obstacle: &Obstacle, member: usize) -> String {
        match obstacle {
            Obstacle::Operation(blocked) => {
                let own = blocked.waiting.iter().find(|part| part.member == member).unwrap_or(&blocked.waiting[0]);
                format!("{} #{}{}", self.call_text(*own, false), blocked.id.1, self.group_text(blocked.id.0.comm()))
            }
            Obstacle::Making { joining, .. } if joining.is_split => format!("a split{}", self.group_text(joining.id)),
            Obstacle::Making { joining, .. } if joining.nranks == 0 => "the making of a communicator".into(),
            Obstacle::Making { joining, .. } => format!("the making of a communicator of {} ranks", joining.nranks),
        }
    }
}
