//! Finds how much earlier than a mismatch its cause may lie.
//!
//! A rank that makes one collective too many, or too few, has *slipped*: each of its later calls meets the wrong call
//! of the other ranks. Nothing shows for as long as those calls are equal.
//!
//! ```text
//!          #83        #84         #85         #86
//! rank 0   allreduce  allgather*  allgather   allgather       * is the extra call
//! rank 1   allreduce  allgather   allgather   reducescatter   the mismatch is at #86, and the cause at #84
//! ```

use super::component::{CallPlace, Component};
use super::replay::Signature;
use super::verdict::{Party, PossibleSlip};

/// Where a slip could have led to the differing calls `sides`, which are one rank's of each side of a mismatch. It is
/// `None` if a slip before those calls would have shown earlier.
pub fn before(component: &Component, sides: [CallPlace; 2]) -> Option<PossibleSlip> {
    let signature = |place: CallPlace| Signature::of(component.call(place));
    let [one, other] = sides.map(|place| earlier_collectives(component, place));
    let mut pairs = one.zip(other).map(<[CallPlace; 2]>::from).peekable();
    // The rank that is behind in its program has now made the call that met the other's previous one.
    let repeated = pairs.peek().map(|pair| signature(pair[0])).filter(|it| sides.map(signature).contains(it))?;
    let equal_calls = Vec::from_iter(pairs.take_while(|pair| pair.map(signature) == [repeated; 2]));
    let sequence_of = |pair: &[CallPlace; 2]| component.call(pair[0]).sequence;
    let since = sequence_of(equal_calls.last()?);

    let party = |place: CallPlace| Party { ranks: component.ids(&[place.member]), made: component.call_made(place) };
    let parting = equal_calls.iter().rev().find_map(|pair| {
        let [one, other] = pair.map(party);
        let are_known = one.made.site.is_some() && other.made.site.is_some();
        let differ = (&one.made.site, &one.made.layer) != (&other.made.site, &other.made.layer);
        (are_known && differ).then(|| (sequence_of(pair), [one, other]))
    });
    Some(PossibleSlip { since, parting })
}

/// The collectives that a rank has made on the communicator of its call `place` before that call, latest first. There
/// are none if that call is no collective.
fn earlier_collectives<'a>(component: &Component<'a>, place: CallPlace) -> impl Iterator<Item = CallPlace> + use<'a> {
    let calls = &component.ranks[place.member].journal.recent;
    let latest = calls[place.at].call;
    let end = if latest.op.is_collective() { place.at } else { 0 };
    let is_wanted = move |at: &usize| calls[*at].call.comm == latest.comm && calls[*at].call.op.is_collective();
    (0..end).rev().filter(is_wanted).map(move |at| CallPlace { at, ..place })
}
