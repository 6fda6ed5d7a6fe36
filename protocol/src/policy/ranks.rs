//! Which ranks are profiled.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::text::spelling::{self, InputError};

/// The ranks to profile. Each list of intervals of rank numbers is sorted, free of overlaps and not empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ranks {
    All,
    Global(Vec<RangeInclusive<u32>>),
    /// The ranks with these local ranks, on every node.
    Local(Vec<RangeInclusive<u32>>),
}

impl Default for Ranks {
    fn default() -> Self {
        Ranks::only(0)
    }
}

impl Ranks {
    pub fn only(rank: u32) -> Ranks {
        Ranks::Global(vec![rank..=rank])
    }

    /// Whether the rank with this global and this local number is among those to profile.
    pub fn contains(&self, rank: u32, local_rank: u32) -> bool {
        match self {
            Ranks::All => true,
            Ranks::Global(list) => list.iter().any(|run| run.contains(&rank)),
            Ranks::Local(list) => list.iter().any(|run| run.contains(&local_rank)),
        }
    }

    /// Returns the choice of exactly these global `ranks`.
    pub fn of(ranks: impl IntoIterator<Item = u32>) -> Ranks {
        Ranks::Global(merge(ranks.into_iter().map(|rank| rank..=rank).collect()))
    }
}

/// Sorts `runs`, which are intervals of rank numbers, and joins those that overlap or touch.
fn merge(mut runs: Vec<RangeInclusive<u32>>) -> Vec<RangeInclusive<u32>> {
    runs.sort_by_key(|run| *run.start());
    let mut merged: Vec<RangeInclusive<u32>> = Vec::new();
    for run in runs {
        match merged.last_mut() {
            Some(last) if *run.start() <= last.end().saturating_add(1) => {
                *last = *last.start()..=*last.end().max(run.end());
            }
            _ => merged.push(run),
        }
    }
    merged
}

/// Parses a list such as `1,4-6` or `4..6` into sorted intervals of rank numbers.
fn parse_list(list: &str) -> Result<Vec<RangeInclusive<u32>>, String> {
    let mut runs = Vec::new();
    for item in list.split(',').map(spelling::trim).filter(|item| !item.is_empty()) {
        let ends = item.split_once("..").or_else(|| item.split_once('-'));
        // A single number is both ends of its interval. An item with an end missing, such as `-1`, is also treated as a
        // single number, so that the error quotes all of it.
        let (first, last) = ends.filter(|(first, last)| !first.is_empty() && !last.is_empty()).unwrap_or((item, item));
        let first: u32 = spelling::whole(first)?;
        let last: u32 = spelling::whole(last)?;
        if first > last {
            return Err(format!("`{item}` runs backwards"));
        }
        runs.push(first..=last);
    }
    if runs.is_empty() { Err("it names no rank".into()) } else { Ok(merge(runs)) }
}

impl FromStr for Ranks {
    type Err = InputError;

    /// Parses a choice of ranks: `all`, a list such as `1,4-6`, or a list of local ranks such as `local:0`.
    fn from_str(text: &str) -> Result<Self, InputError> {
        let text = spelling::trim(text);
        let lower = text.to_lowercase();
        let parsed = match lower.split_once(':') {
            _ if lower.trim_end_matches(',') == "all" => Ok(Ranks::All),
            Some((scope, list)) if scope.trim() == "local" => parse_list(list).map(Ranks::Local),
            _ => parse_list(&lower).map(Ranks::Global),
        };
        parsed
            .map_err(|why| InputError(format!("bad rank list `{text}`: {why}; write it like 0, 1,4-6, all or local:0")))
    }
}

impl fmt::Display for Ranks {
    /// Prints the choice of ranks in the form that `from_str` parses.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (prefix, list) = match self {
            Ranks::All => return f.write_str("all"),
            Ranks::Global(list) => ("", list),
            Ranks::Local(list) => ("local:", list),
        };
        let runs = list.iter().map(|run| match (run.start(), run.end()) {
            (first, last) if first == last => first.to_string(),
            (first, last) => format!("{first}-{last}"),
        });
        write!(f, "{prefix}{}", runs.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_sorted_and_merged() {
        for (typed, canonical) in
            [("0", "0"), ("4-6, 1,\r", "1,4-6"), ("3,1..2,2", "1-3"), ("ALL", "all"), ("Local: 0", "local:0")]
        {
            assert_eq!(typed.parse::<Ranks>().unwrap().to_string(), canonical);
        }
    }

    #[test]
    fn local_lists_look_at_the_local_rank() {
        let contains = |text: &str| text.parse::<Ranks>().unwrap().contains(8, 0);
        assert!(contains("local:0") && contains("7-9") && contains("all"));
        assert!(!contains("0") && !contains("local:8"));
    }

    #[test]
    fn a_bad_list_names_the_item() {
        for (typed, why) in
            [("0,x", "`x` is not"), ("-1", "`-1` is not"), ("5-2", "backwards"), ("", "no rank"), ("0 1", "`0 1`")]
        {
            let message = typed.parse::<Ranks>().unwrap_err().0;
            assert!(message.contains(why), "{message}");
        }
    }
}
