//! How ranks and process groups are named in a report. A job may have several *worlds*, which are separately numbered
//! sets of ranks, as after a restart. So a rank's number is not always enough.

use std::collections::{BTreeMap, BTreeSet};

use rangeshim_analysis::job::{Group, Job, Membership, RankId};
use rangeshim_protocol::Ranks;
use rangeshim_protocol::group_with_purpose;

/// A list of ranks in a sentence is cut short after this many characters.
const LONGEST_LIST: usize = 60;
/// If the list of a process group's ranks has more characters than this, the group is described by its size and its
/// first rank instead.
const LONGEST_LIST_OF_A_GROUP: usize = 32;

#[derive(Clone, Copy, Default)]
pub struct Names {
    has_several_worlds: bool,
    /// The world (set of ranks that are numbered together) whose ranks are named by number alone, with no `of world N`.
    home: Option<usize>,
}

/// The rank numbers of `ranks`, without regard to which separately numbered set of ranks (world) each is in.
pub fn numbers_of(ranks: impl IntoIterator<Item = RankId>) -> Ranks {
    Ranks::of(ranks.into_iter().map(|rank| rank.number))
}

/// Names the ranks with these `numbers`, as `rank 3` or `ranks 0-2`. A long list is cut short, and then says how many
/// ranks it has.
pub fn numbered(numbers: impl IntoIterator<Item = u32>) -> String {
    let numbers = BTreeSet::from_iter(numbers);
    let list = Ranks::of(numbers.iter().copied()).to_string();
    // `get` gives `None` for a list that is short enough. A longer one is cut at the last comma before the limit.
    match list.get(..LONGEST_LIST).and_then(|start| start.rsplit_once(',')) {
        Some((start, _)) => format!("{} ranks ({start},…)", numbers.len()),
        None if numbers.len() == 1 => format!("rank {list}"),
        None => format!("ranks {list}"),
    }
}

impl Names {
    /// How to name the ranks of `job`. If restarts have replaced all but one of its worlds (separately numbered sets of
    /// ranks), a plain number means a rank of that one.
    pub fn of(job: &Job) -> Names {
        let mut current = (0..job.worlds().len()).filter(|world| !job.worlds()[*world].is_replaced);
        let first = current.next();
        Names { has_several_worlds: job.worlds().len() > 1, home: if current.next().is_none() { first } else { None } }
    }

    /// Returns a way of naming ranks for a text that stands under the heading of one `world` (a set of ranks that are
    /// numbered together). The ranks of that world are then named by number alone.
    pub fn within(self, world: usize) -> Names {
        Names { home: Some(world), ..self }
    }

    pub fn has_several_worlds(self) -> bool {
        self.has_several_worlds
    }

    /// The value of the JSON key `world` for `rank`: which separately numbered set of ranks it is in. It is `None` if
    /// the job has only one such set.
    pub fn world(self, rank: RankId) -> Option<usize> {
        self.has_several_worlds.then_some(rank.world)
    }

    /// The ` of world 1` that follows rank numbers to say which separately numbered set of ranks they are in. It is
    /// empty where the numbers are clear without it.
    fn suffix(self, world: usize) -> String {
        if !self.has_several_worlds || self.home == Some(world) { String::new() } else { format!(" of world {world}") }
    }

    /// The number of `rank`, as `3`, or as `3 of world 1` if the job has several sets of ranks and that could be
    /// ambiguous.
    pub fn number(self, rank: RankId) -> String {
        format!("{}{}", rank.number, self.suffix(rank.world))
    }

    /// The name of `rank`, as `rank 3`, or as `rank 3 of world 1` if the job has several sets of ranks and that could
    /// be ambiguous.
    pub fn rank(self, rank: RankId) -> String {
        format!("rank {}", self.number(rank))
    }

    /// The numbers of `ranks`, as `0-3`, or as `0 of world 0 and 1-2 of world 1` if they are of separately numbered
    /// sets.
    pub fn list(self, ranks: impl IntoIterator<Item = RankId>) -> String {
        self.world_by_world(ranks, |numbers| Ranks::of(numbers).to_string())
    }

    /// Names `ranks`, as `ranks 0-3`, or as `rank 0 of world 0 and ranks 1-2 of world 1` if they are of separately
    /// numbered sets.
    pub fn ranks(self, ranks: impl IntoIterator<Item = RankId>) -> String {
        self.world_by_world(ranks, numbered)
    }

    /// Names `ranks` that may be of several worlds (separately numbered sets of ranks). `tell` formats the rank numbers
    /// of one world. The world follows where it is needed, as in `0 of world 0 and 1 of world 1`.
    fn world_by_world(self, ranks: impl IntoIterator<Item = RankId>, tell: impl Fn(Vec<u32>) -> String) -> String {
        let mut by_world = BTreeMap::<usize, Vec<u32>>::new();
        for rank in ranks {
            by_world.entry(rank.world).or_default().push(rank.number);
        }
        // A job can have several separately numbered sets of ranks (worlds), and ranks of its `home` world normally get
        // no `of world N`. A list that mixes worlds names each, or `0 and 1 of world 1` would read as if both ranks
        // were of world 1.
        let names = if by_world.len() > 1 { Names { home: None, ..self } } else { self };
        Vec::from_iter(by_world.into_iter().map(|(world, numbers)| tell(numbers) + &names.suffix(world))).join(" and ")
    }

    /// Names a process group for a table, as `tp: ranks 0-7`. If the job has several worlds (separately numbered sets
    /// of ranks), the text begins with the group's, as `[world 1]`.
    pub fn group_with_world(self, group: &Group) -> String {
        match only_world(group) {
            Some(world) if self.has_several_worlds => format!("[world {world}] {}", self.within(world).group(group)),
            _ => self.group(group),
        }
    }

    /// Names a process group by its purpose and its name, if it has one, and by its ranks, as `tp (mesh_tp): ranks
    /// 0-7`.
    pub fn group(self, group: &Group) -> String {
        // If we have not seen every member of the process group, only its size is given. Members of several worlds
        // (separately numbered sets of ranks) are listed world by world. Members of one world get a short form, such as
        // `every 8th from 3`.
        let members = match (group.members(), only_world(group)) {
            (None, _) => format!("{} ranks", group.nranks),
            (Some(members), None) => self.ranks(members.iter().copied()),
            (Some(members), Some(world)) => {
                members_in_short(&Vec::from_iter(members.iter().map(|rank| rank.number))) + &self.suffix(world)
            }
        };
        let members = match group.membership {
            Membership::Known => members,
            Membership::Assumed => format!("presumably {members}"),
            Membership::Unknown => "unknown ranks".into(),
        };
        match group.name.as_deref().map(group_with_purpose).or(group.kernel.clone()) {
            Some(name) => format!("{}: {members}", name.escape_debug()),
            None => members,
        }
    }
}

/// The world (set of ranks that are numbered together) that the known ranks of `group` are in, unless they are in
/// several.
fn only_world(group: &Group) -> Option<usize> {
    let world = group.seen.first()?.world;
    (group.seen.last()?.world == world).then_some(world)
}

/// A short description of a process group's rank `numbers`, as `ranks 0-7` or `every 8th from 3`. The numbers must be
/// sorted, and there must be at least one.
fn members_in_short(numbers: &[u32]) -> String {
    // These are the distinct gaps between neighbouring ranks: none for one rank, and one for evenly spaced ranks.
    let strides = Vec::from_iter(BTreeSet::from_iter(numbers.windows(2).map(|pair| pair[1] - pair[0])));
    let list = Ranks::of(numbers.iter().copied()).to_string();
    match *strides.as_slice() {
        [] => format!("rank {list}"),
        [stride] if stride > 1 && numbers.len() > 2 => {
            format!("every {stride}{} from {}", ordinal_ending(stride), numbers[0])
        }
        _ if list.len() > LONGEST_LIST_OF_A_GROUP => format!("{} ranks from {}", numbers.len(), numbers[0]),
        _ => format!("ranks {list}"),
    }
}

/// The ending of `number` as an English ordinal, as `nd` for 22 and `th` for 12.
fn ordinal_ending(number: u32) -> &'static str {
    match (number % 100, number % 10) {
        (11..=13, _) => "th",
        (_, 1) => "st",
        (_, 2) => "nd",
        (_, 3) => "rd",
        _ => "th",
    }
}

/// Makes a name such as `rank 2` fit to begin a sentence.
pub fn capitalised(text: &str) -> String {
    let mut characters = text.chars();
    characters.next().into_iter().flat_map(char::to_uppercase).chain(characters).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text(name: Option<&str>, nranks: u32, seen: impl IntoIterator<Item = u32>) -> String {
        let seen = seen.into_iter().map(|number| RankId { world: 0, number }).collect();
        Names::default().group(&Group { name: name.map(String::from), nranks, seen, ..Group::default() })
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

    #[test]
    fn a_rank_is_named_with_its_world_wherever_its_number_could_mean_another() {
        let names = Names { has_several_worlds: true, home: Some(1) };
        let [trainer, first, second] = [(0, 0), (1, 0), (1, 1)].map(|(world, number)| RankId { world, number });
        assert_eq!([names.ranks([first, second]), names.rank(trainer)], ["ranks 0-1", "rank 0 of world 0"]);
        assert_eq!(names.ranks([trainer, first, second]), "rank 0 of world 0 and ranks 0-1 of world 1");
    }
}
