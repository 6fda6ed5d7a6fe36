//! Tells a rank that has left its usual order of calls from one that has kept to it. Where two ranks disagree and no
//! majority decides, that is what shows which of them went wrong.

use rangeshim_protocol::journal::Recent;
use rangeshim_timeline::steps::tokens;
use rangeshim_timeline::{operations, periods};

/// Those of the `suspects` that have broken their habits, if they are at most half. Each is given as its calls up to
/// the one in question, and whether it then began to make a communicator.
pub fn broken_by(suspects: &[(usize, &[Recent], bool)]) -> Option<Vec<usize>> {
    let kind = |it: &Recent| {
        (
            it.call.op,
            it.call.dtype,
            it.details.lane,
            it.call.peer,
            it.details.reduction,
            operations::reduces_scalars(&it.call),
        )
    };
    let by_kinds =
        |calls: &[Recent], joins: bool| tokens(calls.iter().map(|it| Some(kind(it))).chain(joins.then_some(None)));
    // Other kinds of call may have sizes that never repeat.
    let by_sizes = |calls: &[Recent], _: bool| {
        tokens(calls.iter().filter(|it| calls.last().map(kind) == Some(kind(it))).map(|it| it.call.size))
    };
    let few_breakers = |tokens: &dyn Fn(&[Recent], bool) -> Vec<u32>| {
        let breakers = suspects.iter().filter(|(_, calls, joins)| ends_after_a_break(&tokens(calls, *joins)));
        let found: Vec<_> = breakers.map(|(member, ..)| *member).collect();
        Some(found).filter(|found| !found.is_empty() && 2 * found.len() <= suspects.len())
    };
    few_breakers(&by_kinds).or_else(|| few_breakers(&by_sizes))
}

/// Whether the tokens repeated themselves for long, and have lately stopped doing so.
fn ends_after_a_break(tokens: &[u32]) -> bool {
    const SHORTEST_HABIT: usize = 2;
    let since = periods::repeated_ending(tokens);
    let before = &tokens[..tokens.len().saturating_sub(since + 1)];
    let habit = periods::repeated_ending(before);
    habit >= SHORTEST_HABIT && habit > since && 4 * habit >= before.len()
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
