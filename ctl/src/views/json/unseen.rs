//! The JSON of ranks that have left no journal, which `report`, `list` and `status` share.

use rangeshim_analysis::job::{RankId, UnseenRanks};
use serde::{Deserialize, Serialize};

use crate::views::words::Names;

#[derive(Serialize, Deserialize)]
pub struct UnseenRanksJson {
    /// This is empty if the ranks' numbers are not known.
    ranks: Vec<u32>,
    world: Option<usize>,
    count: u32,
}

impl UnseenRanksJson {
    pub fn of(unseen: &UnseenRanks, names: Names) -> UnseenRanksJson {
        let world = names.world(RankId { world: unseen.world, number: 0 });
        UnseenRanksJson { ranks: unseen.numbers.clone(), world, count: unseen.count }
    }
}
