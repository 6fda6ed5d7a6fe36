//! Finds which of the user's selectors match an NCCL call. The caller's stack is slow to read, so it is read only if
//! needed.

use std::sync::atomic::Ordering::Relaxed;

use rangeshim_protocol::{Call, Op, Selection, Selector};

use crate::sites;
use crate::state::comm::Comm;
use crate::state::cursor::Cursor;
use crate::state::event::{CallOrigin, CallPlace};
use crate::state::plan::Plan;
use crate::state::rank::Rank;

const NO_STACK: &str = "at= cannot match some calls, because their stacks could not be read: that needs CPython 3.10 to 3.15 \
    with the GIL, and fewer than 8,192 different stacks";

/// A subset of the selectors in force on a rank, such as those that match one call, stored as one bit for each
/// selector.
#[derive(Clone, Copy)]
pub struct Matches {
    plan: &'static Plan,
    bits: u16,
}

const _: () = assert!(Selection::MAX_SELECTORS <= u16::BITS as usize);

impl Matches {
    pub fn cursors(self) -> impl Iterator<Item = &'static Cursor> {
        self.plan.cursors.iter().filter(move |cursor| self.bits & 1 << cursor.index != 0)
    }

    pub fn is_empty(self) -> bool {
        self.bits == 0
    }

    pub fn plan(self) -> &'static Plan {
        self.plan
    }

    /// Returns those of the selectors for which `keep` holds.
    pub fn filter(self, keep: impl Fn(&Cursor) -> bool) -> Matches {
        Matches {
            bits: self.cursors().filter(|cursor| keep(cursor)).fold(0, |bits, cursor| bits | 1 << cursor.index),
            ..self
        }
    }

    /// Whether the next match of any of these selectors starts or ends a profiler range on the rank that owns `comm`.
    pub fn is_range_due(self, comm: &Comm) -> bool {
        self.plan.range_backend.is_some() && comm.rank.is_chosen() && self.cursors().any(Cursor::is_due_next)
    }
}

impl Plan {
    /// The selectors for which `is_match` holds.
    pub fn selectors_where(&'static self, is_match: impl Fn(&Selector) -> bool) -> Matches {
        Matches { plan: self, bits: u16::MAX }.filter(|cursor| is_match(cursor.selector))
    }

    /// Returns the selectors that match `call`, and what was looked up of the call's place. A selector must first match
    /// the communicator's name and the call's arguments. One with an `at=` or a `layer=` term must then match the place
    /// too. Reading a stack is slow, so it is read only if something needs it.
    pub fn matches(&'static self, comm: &Comm, call: &Call, origin: &CallOrigin) -> (Matches, CallPlace) {
        let asks_where = |cursor: &Cursor| !cursor.selector.places.is_empty();
        let asks_for_layer = |cursor: &Cursor| !cursor.selector.layers.is_empty();
        // Leave out a selector with such a term once it has had its last profiler range. Looking up the place of each
        // call for it would otherwise slow the job for good.
        let is_spent = |it: &Cursor| (asks_where(it) || asks_for_layer(it)) && self.is_exhausted(it, comm.rank);
        let candidates = self.for_group(comm).filter(|it| it.selector.matches(call) && !is_spent(it));
        let process = comm.rank.process;
        // An exchange (`Op::AllToAllV`) is an all-to-all written as a group of sends and receives. It is recognised
        // only when the group ends, but takes the call site of its first send or receive, which this call may be.
        let may_begin_exchange = self.follows_exchanges && origin.group != 0 && call.op.is_point_to_point();
        let asks_for_exchanges =
            |it: &Cursor| asks_where(it) && it.selector.names(Op::AllToAllV) && !self.is_exhausted(it, comm.rank);
        // The call's stack is needed in four cases: the user wants every call's site recorded; a selector that matches
        // so far has an `at=` term; a profiler range starts or ends here, and must record its site; or the call may
        // begin an all-to-all that a selector with `at=` asks for.
        let is_needed = process.settings.sites
            || candidates.cursors().any(asks_where)
            || candidates.is_range_due(comm)
            || (may_begin_exchange && self.for_group(comm).cursors().any(asks_for_exchanges));
        // Get the NCCL call's stack. One that was read earlier, as when the call was captured into a CUDA graph, is
        // reused, and none is read during a graph's replay. Otherwise it is read now, if `is_needed`, or if this is a
        // profiled rank that records every call's source line to find where the training step repeats.
        let stack = match origin.place.stack {
            None if origin.is_replayed => None,
            None if self.reads_sites_for_step() && comm.rank.is_chosen() => process.stacks.current(),
            None if is_needed => process.stacks.current(),
            known => known,
        };
        if stack.is_none() && candidates.cursors().any(asks_where) {
            comm.rank.warn(NO_STACK.into());
        }
        let frames = stack.map_or(&[][..], |stack| &stack.frames);
        let needs_layer = is_needed || candidates.cursors().any(asks_for_layer);
        let labels = if needs_layer { sites::open_labels() } else { Vec::new() };
        let layer = match origin.place.layer {
            None if needs_layer && !origin.is_replayed => process.layer_of(call, &labels),
            known => known,
        };
        let all_labels = origin.captured_labels.iter().chain(&labels).map(|label| &**label);
        let is_at_the_place = |Cursor { selector, .. }: &Cursor| {
            selector.matches_stack(frames) && selector.matches_layer(layer, all_labels.clone())
        };
        let matches = candidates.filter(is_at_the_place);
        if matches.is_empty() && candidates.cursors().any(asks_for_layer) {
            // If the selector never matches, the user is told what it could have named. The call's own layer is in the
            // journal anyway, and here the labels around it are added.
            let others = origin.captured_labels.chunks(1).chain(labels.chunks(1));
            others.filter_map(|label| process.layers.of_any_label(label)).for_each(|it| _ = comm.rank.layer_id(it));
        }
        (matches, CallPlace { stack, layer })
    }

    /// Whether `rank` may stop counting matches of one selector, because no later match can matter. `cursor` holds the
    /// rank's count for that selector.
    ///
    /// If this process has ranks that make profiler ranges, that is so once all of them have made their last range.
    /// Until then, every rank needs its count to know when to wait for them. Otherwise it is so once this rank has had
    /// all the matches that the selector's `skip=` and `count=` ask for.
    fn is_exhausted(&self, cursor: &Cursor, rank: &Rank) -> bool {
        // Look at how far each rank that the user chose to profile has got with this same selector.
        let chosen = rank.process.ranks().filter(|rank| rank.is_chosen());
        let mut of_chosen = chosen.filter_map(|rank| rank.plan().cursors.get(cursor.index)).peekable();
        if self.range_backend.is_some() && of_chosen.peek().is_some() {
            of_chosen.all(Cursor::has_no_more_ranges)
        } else {
            cursor.is_past_its_count()
        }
    }

    /// Returns the selectors that apply to `comm`: those with no `group=` term, and those whose term matches the
    /// communicator's name. The answer is cached in `comm` until the selectors (this `Plan`) are replaced.
    fn for_group(&'static self, comm: &Comm) -> Matches {
        // The communicator caches which selectors apply to it in one word. The low bits have one bit for each selector,
        // and the high bits tell for which `Plan` those were computed.
        let cached = comm.group_matches.load(Relaxed);
        // Identify the selectors in force by their `Plan`'s generation, which is a new number each time a `Plan` is put
        // into force. Adding 1 keeps this from being 0, which marks an empty cache.
        let plan_stamp = self.generation() + 1;
        if cached >> u16::BITS == plan_stamp {
            return Matches { plan: self, bits: cached as u16 };
        }
        let matches = self.selectors_where(|selector| selector.matches_comm(comm.index, comm.name()));
        comm.group_matches.store(plan_stamp << u16::BITS | u64::from(matches.bits), Relaxed);
        matches
    }
}
