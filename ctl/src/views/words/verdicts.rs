//! The sentence for each *verdict*, which is one root cause of a hang or a crash.

use std::sync::Arc;

use rangeshim_analysis::hangs::{
    Absence, CallMade, Hop, Party, PossibleSlip, Reason, StuckAdvice, Verdict, VerdictKind, WaitedIn, Whereabouts,
};
use rangeshim_analysis::job::{Group, RankId};

use super::names::{Names, capitalised};

const LOOK_FOR_A_FAULT: &str =
    "Look for a fault in the network or a GPU, unless the job has queued very long GPU work.";
const DESTROY_THE_GRAPH: &str = "NCCL waits there until every CUDA graph that has captured this communicator's calls is \
    destroyed, and one still exists. Delete the graph, or call its reset(), before destroy_process_group().";

/// The world (set of ranks that are numbered together) under whose heading `verdict` is printed: that of the first rank
/// that it blames, or else of the first rank that waits.
pub fn world_of(verdict: &Verdict) -> usize {
    verdict.ranks().next().map_or(0, |rank| rank.world)
}

/// The sentence that explains `verdict`, which is one cause of a hang. It begins with the kind of hang: `Missing:` (a
/// rank has not come to a call), `Joining:` (the making of a communicator is held up), `Mismatch:`, `Cycle:` or
/// `Stuck:`.
pub fn sentence(verdict: &Verdict, names: Names) -> String {
    // A job can have several separately numbered sets of ranks (worlds). The sentence is printed under the heading of
    // one world, so `within` makes `speaker` name that world's ranks without an `of world N`.
    let speaker = Speaker { names: names.within(world_of(verdict)), verdict };
    let culprits = speaker.ranks(&verdict.culprits);
    let heading = match verdict.kind {
        VerdictKind::Missing => "Missing",
        VerdictKind::Mismatch => "Mismatch",
        VerdictKind::Cycle => "Cycle",
        VerdictKind::Joining => "Joining",
        VerdictKind::Stuck => "Stuck",
    };
    match &verdict.reason {
        Reason::EndedFirst { were_killed } => {
            let ended = if *were_killed { "died" } else { "exited" };
            format!("Missing: {culprits} {ended} first, and the other ranks ended afterwards.")
        }
        // This makes sentences like "Missing: rank 3 is running outside NCCL, and never came to allreduce #7. Rank 0
        // waits there." There `absence` is "running outside NCCL", `waiter` is rank 0, and `waited_in` is the
        // all-reduce. `waited_in` is `None` if we only know that the waiter's GPU is busy.
        Reason::Absent { absence, waiter, waited_in, awaited, absent_since, may_be_one_call_ahead } => {
            let state = speaker.absence(*absence);
            // The sentence begins with all ranks that are blamed for the hang (`culprits`). If the blocked call that it
            // gives as an example waits for only some of them (`awaited`), it goes on to name those.
            let awaited_subset =
                if *awaited == verdict.culprits { String::new() } else { format!(" {}", speaker.ranks(awaited)) };
            let place = waited_in.as_ref().map_or("its latest calls".into(), |place| speaker.call(place));
            let line = waited_in.as_ref().map(line_of).unwrap_or_default();
            let waiter = speaker.names.rank(*waiter);
            // If the blamed ranks have also missed earlier collectives on this communicator, the sentence adds the
            // sequence number of the first that they missed.
            let since = absent_since.map(|first| format!(", or to any since #{first}")).unwrap_or_default();
            let mut text = format!(
                "{heading}: {culprits} {state}, and{awaited_subset} never came to {place}{since}. {} waits in that call{line}.",
                capitalised(&waiter)
            );
            // One rank that waits alone for several may itself be the one at fault.
            if *may_be_one_call_ahead {
                text += &format!(" Or else {waiter} has made one call more than the rest.");
            }
            text
        }
        Reason::NeverReachedNccl(place) => {
            format!("Joining: {culprits} never reached NCCL, and never came to {}.", speaker.place(place))
        }
        Reason::RendezvousNeverEnds(place) => {
            format!("{heading}: {} does not end, although all have come to it.", speaker.place(place))
        }
        Reason::RendezvousLacksRanks { waited_in, present } => format!(
            "{heading}: only {} came to {}, and nothing tells who else should.",
            speaker.ranks(present),
            speaker.place(waited_in)
        ),
        Reason::StuckInCommCall { ranks, waited_in, is_held_by_a_graph } => {
            let why = if *is_held_by_a_graph {
                DESTROY_THE_GRAPH
            } else {
                "The call has not returned, and no rank is known to be missing from it."
            };
            format!("Stuck: {} inside {}. {why}", speaker.ranks_are(ranks), speaker.place(waited_in))
        }
        Reason::PartedWays { in_nccl, waited_in, elsewhere, whereabouts, odd_ones_out } => {
            let place = waited_in.as_ref().map_or("NCCL".into(), |place| speaker.place(place));
            let others = speaker.whereabouts(elsewhere, whereabouts);
            let mut text = format!("{heading}: {} waiting in {place}, while {others}. ", speaker.ranks_are(in_nccl));
            text += &match (odd_ones_out, whereabouts) {
                (Some(odd_ones_out), _) => format!("The odd one out is {}.", speaker.ranks(odd_ones_out)),
                (None, Whereabouts::AtOneLine { place: Some(_) }) => format!(
                    "If that line waits for other ranks, then {} skipped it. Otherwise the cause is at that line.",
                    speaker.ranks(in_nccl)
                ),
                (None, _) => "Nothing tells which side is right.".into(),
            };
            if let Whereabouts::WaitingOnHost { out_of_sight, .. } = whereabouts
                && !out_of_sight.is_empty()
            {
                let unread = speaker.ranks(out_of_sight);
                text += &format!(" But the cause may also lie with {unread}, whose stacks could not be read here.");
            }
            text
        }
        Reason::AwaitedOnHost { on_host, place } => {
            let whereabouts = Whereabouts::WaitingOnHost { place: place.clone(), out_of_sight: Vec::new() };
            let waiting = speaker.whereabouts(on_host, &whereabouts);
            format!("Missing: {waiting}, and {} not there.", speaker.ranks_are(&verdict.culprits))
        }
        // Ranks of one process `group` have made different NCCL calls at the same `sequence` number. `parties` has an
        // entry for each of those calls, with the ranks that made it.
        Reason::Mismatch { sequence, group, parties, do_reductions_differ, possible_slip } => {
            let what = if parties.iter().all(|it| it.made.call.op.is_collective()) { "collective" } else { "transfer" };
            let told = Vec::from_iter(parties.iter().map(|party| speaker.party(party, *do_reductions_differ)));
            let mut text =
                format!("Mismatch at {what} #{sequence}{}: {}.", speaker.in_brackets(group), told.join(", and "));
            if parties.iter().flat_map(|party| &party.ranks).any(|rank| !verdict.culprits.contains(rank)) {
                text += &format!(" The odd one out is {culprits}.");
            }
            text.extend(possible_slip.as_deref().map(|slip| speaker.slip(slip)));
            text
        }
        // Each hop is one edge of the cycle: the call in which a rank waits, and the rank that it waits for.
        Reason::Cycle { start, hops, is_cut_short, has_odd_ones_out, may_be_separate_launches } => {
            let told = Vec::from_iter(hops.iter().map(|hop| speaker.hop(hop))).join(", which ");
            let rest = if *is_cut_short { ", and so on" } else { "" };
            let mut text = format!("Cycle: {} {told}{rest}.", speaker.names.rank(*start));
            // In a cycle of ranks that wait for each other, the sentence blames particular ranks only if some stand
            // out, as a minority or by having left their usual order of calls.
            if *has_odd_ones_out {
                text += &format!(" The odd one out is {culprits}.");
            }
            // If none of the ranks that wait for each other has a communicator yet, nothing proves that they are of one
            // job. They may be of separately started jobs, each of which lacks some ranks.
            if *may_be_separate_launches {
                text += " Or else they are of different launches, each of which lacks ranks.";
            }
            text
        }
        Reason::Stuck { inside_nccl, on_the_gpu, advice } => speaker.stuck(inside_nccl, on_the_gpu, advice),
    }
}

/// Makes the phrases of the sentence that explains one cause of a hang.
struct Speaker<'a> {
    names: Names,
    verdict: &'a Verdict,
}

impl Speaker<'_> {
    fn ranks(&self, ranks: &[RankId]) -> String {
        self.names.ranks(ranks.iter().copied())
    }

    /// Names `ranks` with their verb, as `rank 2 is` or `ranks 0-1 are`.
    fn ranks_are(&self, ranks: &[RankId]) -> String {
        format!("{} {}", self.ranks(ranks), if ranks.len() == 1 { "is" } else { "are" })
    }

    /// A clause that says where `ranks` are, which others wait for in NCCL.
    fn whereabouts(&self, ranks: &[RankId], whereabouts: &Whereabouts) -> String {
        let have = if ranks.len() == 1 { "has" } else { "have" };
        match whereabouts {
            Whereabouts::Finished => format!("{} {have} finished without making that call", self.ranks(ranks)),
            Whereabouts::LeftNccl => format!("{} {have} shut NCCL down without making that call", self.ranks(ranks)),
            Whereabouts::WaitingOnHost { place, .. } => {
                let at = place.as_ref().map(|place| format!(", at {place}")).unwrap_or_default();
                format!("{} waiting for other ranks on the CPU{at}", self.ranks_are(ranks))
            }
            Whereabouts::AtOneLine { place: Some(place) } => {
                format!("{} outside NCCL, at {place}", self.ranks_are(ranks))
            }
            Whereabouts::AtOneLine { place: None } => {
                format!("{} blocked outside NCCL, perhaps waiting for other ranks", self.ranks_are(ranks))
            }
        }
    }

    /// What has become of the ranks that the verdict blames, as words to follow their names, such as
    /// `is stopped or frozen`.
    fn absence(&self, absence: Absence) -> String {
        let are = if self.verdict.culprits.len() == 1 { "is" } else { "are" };
        match absence {
            Absence::RunningOutsideNccl => format!("{are} running outside NCCL"),
            Absence::Frozen => format!("{are} stopped or frozen"),
            Absence::NoLongerHeardFrom => format!("{are} no longer heard from"),
            Absence::OutsideNcclUntilTheEnd => "stayed outside NCCL until the job ended".into(),
            Absence::Died => "died first".into(),
            Absence::Exited => "exited first".into(),
        }
    }

    /// Names a process group in brackets, after a space, as ` (tp: ranks 0-7)`. It is empty if the group is not known.
    fn in_brackets(&self, group: &Option<Arc<Group>>) -> String {
        group.as_ref().map(|group| format!(" ({})", self.names.group(group))).unwrap_or_default()
    }

    /// Names what a rank waits in: an NCCL call, or a call that makes or manages a communicator.
    fn call(&self, place: &WaitedIn) -> String {
        match place {
            WaitedIn::Operation { made, sequence, group } => {
                format!("{} #{sequence}{}", made.call, self.in_brackets(group))
            }
            WaitedIn::Split(parent) => format!("a split{}", self.in_brackets(parent)),
            WaitedIn::Making { nranks: 0 } => "the making of a communicator".into(),
            WaitedIn::Making { nranks } => format!("the making of a communicator of {nranks} ranks"),
            WaitedIn::CommCall { call, group } => format!("{}{}", call.function(), self.in_brackets(group)),
        }
    }

    /// Names what a rank waits in, with the line at which it has made that call.
    fn place(&self, place: &WaitedIn) -> String {
        self.call(place) + &line_of(place)
    }

    /// Says which call some ranks have made, as one side of a mismatch between calls. The reduction op is named only if
    /// the sides differ in it.
    fn party(&self, Party { ranks, made }: &Party, do_reductions_differ: bool) -> String {
        let reduction = match made.reduction {
            Some(reduction) if do_reductions_differ => format!(" with {reduction:?}").to_lowercase(),
            _ => String::new(),
        };
        format!("{} called {}{reduction}{}", self.ranks(ranks), made.call, at_site(made))
    }

    /// A sentence, after a space, on the calls before a mismatch that may have caused it.
    fn slip(&self, slip: &PossibleSlip) -> String {
        match &slip.parting {
            Some((sequence, [one, other])) => format!(
                " The cause may be earlier, since already at #{sequence} {}, and {}.",
                self.party(one, false),
                self.party(other, false)
            ),
            None => format!(
                " The cause may be earlier: a call too many or too few, among the equal calls from #{} on, would show \
                 only here.",
                slip.since
            ),
        }
    }

    fn hop(&self, hop: &Hop) -> String {
        format!("waits in {} for {}", self.place(&hop.waited_in), self.names.rank(hop.waits_for))
    }

    /// The sentence for a hang that no missing or mismatched call explains: where ranks are stuck, and what to check.
    fn stuck(&self, inside_nccl: &[RankId], on_the_gpu: &[RankId], advice: &StuckAdvice) -> String {
        let places = [(inside_nccl, "inside an NCCL call"), (on_the_gpu, "waiting for work on the GPU")];
        let occupied = places.iter().filter(|(ranks, _)| !ranks.is_empty());
        let who =
            Vec::from_iter(occupied.map(|(ranks, place)| format!("{} {place}", self.ranks_are(ranks)))).join(", and ");
        match advice {
            StuckAdvice::HardwareWithAllPresent => {
                format!("Stuck: {who}, although no rank is missing from any call. {LOOK_FOR_A_FAULT}")
            }
            StuckAdvice::UnknownKernel { free } => format!(
                "Stuck: {who}. A kernel there may be waiting for {}, which nothing holds up; if rangeshim does not know \
                 that kernel, name it with --comm-kernel. Or else a GPU has a fault, or a kernel never ends.",
                self.ranks(free)
            ),
            StuckAdvice::Hardware => format!("Stuck: {who}. {LOOK_FOR_A_FAULT}"),
            StuckAdvice::MayBeConnecting => format!(
                "Stuck: {who}. This may be no hang: NCCL can need a minute to connect to peers, and has had less."
            ),
            StuckAdvice::UnseenPeer => {
                format!("Stuck: {who}. A peer has no journal, so it may simply not have made its call yet.")
            }
            StuckAdvice::UnseenCommunicator => {
                format!("Stuck: {who}. No rank is known to be missing; NCCL may be connecting to a peer.")
            }
        }
    }
}

fn line_of(place: &WaitedIn) -> String {
    if let WaitedIn::Operation { made, .. } = place { at_site(made) } else { String::new() }
}

/// Where in the model and in the source code the call was made, as ` in layers.3 at train.py:42`, as far as that is
/// known.
fn at_site(made: &CallMade) -> String {
    let layer = made.layer.as_ref().map(|layer| format!(" in {layer}")).unwrap_or_default();
    match (&made.site, &made.site_of_first) {
        (Some(site), _) => format!("{layer} at {}", site.text_with_inside()),
        (None, Some(first)) => format!("{layer} (the first such call was at {})", first.text_with_inside()),
        (None, None) => layer,
    }
}

#[cfg(test)]
mod tests {
    use rangeshim_analysis::hangs::diagnose;
    use rangeshim_analysis::job::{Job, RankRecord};
    use rangeshim_made_up::{MadeUpJob, NEVER};
    use rangeshim_protocol::journal::TextId;
    use rangeshim_protocol::journal::{Joining, Snapshot};
    use rangeshim_protocol::life::Life;
    use rangeshim_protocol::{Op, Reduction, Site};

    use super::*;

    fn first_sentence(journals: Vec<Snapshot>) -> String {
        let alive = |journal| RankRecord { journal, life: Life::Alive, file: Default::default() };
        let job = Job::new(journals.into_iter().map(alive).collect());
        sentence(&diagnose(&job)[0], Names::of(&job))
    }

    #[test]
    fn a_sentence_says_of_each_culprit_only_what_holds_for_it() {
        let mut job = MadeUpJob::new(4);
        job.groups.extend([vec![0, 2], vec![1, 3]]);
        (1..3).for_each(|group| job.collective(0, Op::AllReduce, group, 64));
        let text = first_sentence(job.run(&[0, 0, NEVER, NEVER]).journals);
        assert!(text.starts_with("Missing: ranks 0-1 are running outside NCCL, and rank 0 never came to"), "{text}");
        let text = first_sentence(job.run(&[0, NEVER, NEVER, NEVER]).journals);
        assert!(text.starts_with("Missing: rank 0 is running outside NCCL, and never came to"), "{text}");
        let text = first_sentence(MadeUpJob::of_all_reduces(4, 2).run(&[1, 1, NEVER, 1]).journals);
        assert!(text.ends_with("Or else rank 2 has made one call more than the rest."), "{text}");
    }

    /// Three steps of an all-reduce, two all-gathers and a reduce-scatter. Rank 0 repeats its call `repeated`.
    fn journals_with_an_extra_call(repeated: usize) -> Vec<Snapshot> {
        let mut job = MadeUpJob::new(3);
        for step in 0..3 {
            for op in [Op::AllReduce, Op::AllGather, Op::AllGather, Op::ReduceScatter] {
                job.collective(step, op, 0, 96);
            }
        }
        let extra = job.programs[0][repeated].clone();
        job.programs[0].insert(repeated, extra);
        job.run(&[NEVER; 3]).journals
    }

    #[test]
    fn a_mismatch_after_equal_calls_says_that_its_cause_may_be_among_them() {
        let text = first_sentence(journals_with_an_extra_call(9));
        assert!(text.starts_with("Mismatch at collective #11 "), "{text}");
        assert!(text.contains(". The odd one out is rank 0. The cause may be earlier: "), "{text}");
        assert!(text.ends_with("among the equal calls from #9 on, would show only here."), "{text}");

        let mut job = MadeUpJob::of_all_reduces(3, 2);
        job.collective(2, Op::AllGather, 0, 96);
        job.programs[0][2].calls[0].op = Op::ReduceScatter;
        let text = first_sentence(job.run(&[NEVER; 3]).journals);
        assert!(text.ends_with("The odd one out is rank 0."), "{text}");
    }

    #[test]
    fn a_mismatch_after_equal_calls_names_the_first_of_them_that_came_from_another_line() {
        let mut journals = journals_with_an_extra_call(9);
        for (rank, journal) in journals.iter_mut().enumerate() {
            for recent in &mut journal.recent {
                let line = if (rank, recent.sequence) == (0, 10) { 32 } else { 20 };
                let id = TextId::new(line).unwrap();
                let function = "train".into();
                let site = Site { file: "train.py".into(), line: Some(line.into()), function, via: None, inside: None };
                journal.sites.insert(id, site);
                recent.details.site = Some(id);
            }
        }
        let text = first_sentence(journals);
        let expected = "since already at #10 rank 0 called allgather 96B float32 comm=0 at train.py:32 in train, and \
            rank 1 called allgather 96B float32 comm=0 at train.py:20 in train.";
        assert!(text.ends_with(expected), "{text}");
    }

    #[test]
    fn a_mismatch_names_the_reductions_that_differ() {
        let mut journals = MadeUpJob::of_all_reduces(3, 2).run(&[NEVER; 3]).journals;
        for (journal, reduction) in journals.iter_mut().zip([Reduction::Sum, Reduction::Max, Reduction::Sum]) {
            journal.recent[0].details.reduction = Some(reduction);
        }
        let text = first_sentence(journals);
        assert!(text.contains("rank 1 called allreduce 64B float32 comm=0 with max"), "{text}");
    }

    #[test]
    fn a_rank_far_behind_is_told_with_the_first_call_that_it_lacks() {
        let mut job = MadeUpJob::new(2);
        (0..50).for_each(|_| job.collective(0, Op::AllReduce, 0, 64));
        let mut journals = job.run(&[NEVER, 5]).journals;
        journals[0].recent.drain(..40);
        journals[1].recent.clear();
        let text = first_sentence(journals);
        assert!(text.ends_with("#40 (ranks 0-1), or to any since #5. Rank 0 waits in that call."), "{text}");
    }

    #[test]
    fn ranks_that_make_different_first_communicators_are_said_to_be_perhaps_of_two_launches() {
        let first_making = |(mut journal, id): (Snapshot, u64)| {
            journal.joining = Some(Joining { id, nranks: 2, is_split: false });
            journal.comms.clear();
            journal
        };
        let journals = MadeUpJob::new(2).run(&[NEVER; 2]).journals;
        let text = first_sentence(journals.into_iter().zip([7, 8]).map(first_making).collect());
        assert!(text.contains("of different launches"), "{text}");
    }
}
