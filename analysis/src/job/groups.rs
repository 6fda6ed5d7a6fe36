//! Communicators as users know them: by their members, and by their name if NCCL was given one.

use std::collections::{BTreeSet, HashMap};
use std::fmt;

use rangeshim_protocol::Ranks;
use rangeshim_protocol::journal::Snapshot;

/// A list of ranks is cut short after so many characters.
const LONGEST_LIST: usize = 32;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Group {
    pub name: Option<String>,
    /// `None` where there is only one.
    pub world: Option<usize>,
    nranks: u32,
    /// The members that have left a journal.
    seen: BTreeSet<u32>,
}

/// By the id that a communicator has on all its members.
#[derive(Default)]
pub struct Groups(HashMap<u64, Group>);

impl Groups {
    pub fn add(&mut self, journal: &Snapshot, world: Option<usize>) {
        for comm in &journal.comms {
            let group = self.0.entry(comm.id).or_default();
            group.seen.insert(journal.identity.rank);
            group.world = world;
            group.nranks = group.nranks.max(comm.nranks);
            group.name = group.name.take().or_else(|| comm.name.clone());
        }
    }

    pub fn by_id(&self, id: u64) -> Option<&Group> {
        self.0.get(&id)
    }

    /// The group that the calls in `journal` know by `index`.
    pub fn of(&self, journal: &Snapshot, index: u32) -> Option<&Group> {
        self.by_id(journal.comm(index)?.id)
    }
}

impl Group {
    /// `None` unless every member has left a journal.
    pub fn members(&self) -> Option<Ranks> {
        (self.seen.len() == self.nranks as usize).then(|| Ranks::of(self.seen.iter().copied()))
    }
}

/// As `tp: ranks 0-7` or `every 8th from 3`.
impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(world) = self.world {
            write!(f, "[world {world}] ")?;
        }
        if let Some(name) = &self.name {
            write!(f, "{}: ", name.escape_debug())?;
        }
        let Some(list) = self.members().map(|members| members.to_string()) else {
            return write!(f, "{} ranks", self.nranks);
        };
        let ranks = Vec::from_iter(&self.seen);
        let strides: BTreeSet<_> = ranks.windows(2).map(|pair| pair[1] - pair[0]).collect();
        match (Vec::from_iter(strides).as_slice(), ranks.len()) {
            ([], _) => write!(f, "rank {list}"),
            (&[stride], 3..) if stride > 1 => write!(f, "every {stride}{} from {}", ordinal_ending(stride), ranks[0]),
            (_, count) if list.len() > LONGEST_LIST => write!(f, "{count} ranks from {}", ranks[0]),
            _ => write!(f, "ranks {list}"),
        }
    }
}

fn ordinal_ending(number: u32) -> &'static str {
    match (number % 100, number % 10) {
        (11..=13, _) => "th",
        (_, 1) => "st",
        (_, 2) => "nd",
        (_, 3) => "rd",
        _ => "th",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(name: Option<&str>, nranks: u32, seen: impl IntoIterator<Item = u32>) -> String {
        Group { name: name.map(String::from), world: None, nranks, seen: seen.into_iter().collect() }.to_string()
    }

    #[test]
    fn a_group_is_told_by_its_name_and_the_shortest_account_of_its_members() {
        assert_eq!(text(Some("tp"), 8, 0..8), "tp: ranks 0-7");
        assert_eq!(text(None, 4, (3..32).step_by(8)), "every 8th from 3");
        assert_eq!(
            [text(None, 2, [1, 3]), text(None, 3, [0, 2, 4]), text(None, 1, [5])],
            ["ranks 1,3", "every 2nd from 0", "rank 5"]
        );
        assert_eq!(text(None, 30, (0..30).map(|rank| rank * rank)), "30 ranks from 0");
    }

    #[test]
    fn members_are_not_guessed_where_some_left_no_journal() {
        assert_eq!(text(None, 16, 0..8), "16 ranks");
    }
}
