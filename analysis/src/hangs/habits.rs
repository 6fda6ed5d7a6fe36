//! Tells a rank that has left its usual order of calls from one that has kept to it. Where two ranks disagree and no
//! majority decides, that shows which of them went wrong.
//!
//! ```text
//! rank 0   a a b c  a a b c  a a b c  a a b     its latest calls have all come before, in this order
//! rank 1   a a b c  a a b c  a a b c  a a a b   it repeated itself for long, and has just stopped: it is to blame
//! ```

use rangeshim_protocol::journal::Recent;
use rangeshim_timeline::steps::tokens;
use rangeshim_timeline::{operations, periods};

/// A rank counts as having a usual order of calls only if at least this many calls in a row repeat earlier ones.
const SHORTEST_HABIT: usize = 2;

/// One of the ranks whose calls disagree, and so a candidate for the blame.
pub struct Suspect<'a> {
    pub member: usize,
    /// The rank's calls, up to and including the one that disagrees.
    pub calls: &'a [Recent],
    /// Whether the rank began to make a communicator after `calls`.
    pub is_joining: bool,
}

/// The `suspects` that have just departed from their usual sequence of calls, if there are some and they are at most
/// half. The kinds of the calls are looked at first, and then their sizes.
pub fn broken_by(suspects: &[Suspect]) -> Option<Vec<usize>> {
    // Both functions turn a rank's calls into integers that are equal for calls of equal kind, or of equal size.
    [tokens_by_kind, tokens_by_size].into_iter().find_map(|tokens_of| {
        let breakers = suspects.iter().filter(|suspect| ends_after_a_break(&tokens_of(suspect)));
        let members = Vec::from_iter(breakers.map(|suspect| suspect.member));
        (!members.is_empty() && 2 * members.len() <= suspects.len()).then_some(members)
    })
}

/// Whether the last of `calls` continues a sequence that the rank has made before, as a call in a training loop does.
pub fn is_habitual(calls: &[Recent]) -> bool {
    let calls = tokens(calls.iter().map(|recent| (kind_of(recent), recent.call.size)));
    periods::repeated_ending(&calls) >= SHORTEST_HABIT
}

/// Everything but the size that tells one call from another, when a rank's calls are searched for repetition.
fn kind_of(recent: &Recent) -> impl Copy + Eq + std::hash::Hash + use<> {
    let Recent { call, details, .. } = recent;
    (call.op, call.dtype, details.lane, call.peer, details.reduction, operations::reduces_scalars(call))
}

/// The rank's calls as integers that are equal for calls of the same kind. If the rank is making a communicator, a
/// distinct integer for that comes last.
fn tokens_by_kind(suspect: &Suspect) -> Vec<u32> {
    let calls = suspect.calls.iter().map(|recent| Some(kind_of(recent)));
    tokens(calls.chain(suspect.is_joining.then_some(None)))
}

/// The sizes of the rank's calls as integers that are equal for equal sizes. Only calls of the same kind as its last
/// call are taken, since other kinds may have sizes that never repeat.
fn tokens_by_size(suspect: &Suspect) -> Vec<u32> {
    let last_kind = suspect.calls.last().map(kind_of);
    tokens(suspect.calls.iter().filter(|recent| Some(kind_of(recent)) == last_kind).map(|recent| recent.call.size))
}

/// Whether `tokens`, a rank's calls as integers, followed a repeating pattern and have lately departed from it.
///
/// In `abcabcabcabcXab` the pattern breaks at `X`. The 9 tokens before `X` repeat earlier ones, and 2 tokens follow it.
/// The repetition must not be too short, must be longer than what follows the break, and must cover at least a quarter
/// of the tokens before the break.
fn ends_after_a_break(tokens: &[u32]) -> bool {
    // Count the tokens since the pattern last broke. They are the longest suffix that also occurs earlier in `tokens`,
    // and the break is the token just before that suffix.
    let since_the_break = periods::repeated_ending(tokens);
    let before = &tokens[..tokens.len().saturating_sub(since_the_break + 1)];
    let habit = periods::repeated_ending(before);
    habit >= SHORTEST_HABIT && habit > since_the_break && 4 * habit >= before.len()
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_extra_or_a_missing_token_is_a_break_and_a_start_up_is_none() {
        let breaks = |text: &str| super::ends_after_a_break(&Vec::from_iter(text.bytes().map(u32::from)));
        assert_eq!(["xyaabcaabcaabcaaab", "xyaabcaabcaabcab", "xyaabcaabcaabcz"].map(breaks), [true; 3]);
        assert_eq!(["xyaabcaabcaabcaab", "xyaabcaa", "xyz", ""].map(breaks), [false; 4]);
    }
}
