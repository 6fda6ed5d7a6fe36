//! Keeps one rank's readings under one policy, and assigns each selector match to one of them. A reading is a
//! measurement of the hardware counters of one call or kernel, collected in several CUPTI passes over its repeats.
//!
//! All passes of a reading must hold the same work. So a reading keeps the pattern of its first match, and takes only
//! the matches that fit. Under `--select allreduce`, with metrics that need two passes:
//!
//! ```text
//! match              fit         what happens
//! allreduce 1 MiB                begins a reading, and is its first pass
//! allreduce 4 B      OtherSize   passed over
//! allreduce 1 MiB    Same        its second pass; the reading is complete
//! ```
//!
//! If that size does not come again, and the rank's past calls show that this call's size varies, the reading is
//! deleted. A new one takes its place, which accepts any of those sizes, and collects only metrics that fit one pass.
//!
//! Under `--each`, a match that fits no reading begins one more.

use std::path::PathBuf;

use rangeshim_protocol::journal::{Flags, Range};
use rangeshim_protocol::note::{Failure, FailureKind, NoteKind};
use rangeshim_protocol::reading::State;

use super::batches::BatchSizes;
use super::catalog::Catalog;
use super::each::{self, EachProgress, MOST_READINGS};
use super::reading::OwnReading;
use super::work::{Fit, MatchedWork, WorkPattern};
use crate::state::backend::Opening;
use crate::state::plan::Plan;
use crate::state::rank::Rank;

/// A counter measurement fails once this many selector matches in a row have differed from the call that it began with.
/// That is more calls than a training step is likely to have.
const MOST_UNLIKE: u64 = 1 << 14;
/// We check whether a measured call varies in size only after this many selector matches in a row have differed from it
/// in nothing but message sizes.
const FEWEST_MISSES: u64 = 4;
/// Once a measurement's CUPTI pass has failed to begin this many times in a row, `--each` may end without waiting for
/// that measurement.
const MOST_UNOPENED: u32 = 16;

pub struct Readings {
    plan: &'static Plan,
    folder: PathBuf,
    /// Under `--each`, every counter measurement that was begun. Otherwise, the latest measurement of each selector.
    pub all: Vec<OwnReading>,
    /// How many counter measurements each selector has completed.
    complete: Vec<u64>,
    catalog: Catalog,
    each: Option<EachProgress>,
}

impl Readings {
    /// Makes a rank's empty list of counter measurements for the policy of `plan`. Their files will go in `folder`.
    pub fn new(plan: &'static Plan, folder: PathBuf) -> Readings {
        let complete = vec![0; plan.cursors.len()];
        let each = plan.policy.mode.reads_each().then(EachProgress::new);
        Readings { plan, folder, all: Vec::new(), complete, catalog: Catalog::default(), each }
    }

    pub fn any_under_way(&self) -> bool {
        self.all.iter().any(OwnReading::is_under_way)
    }

    /// Whether `--each` is in use with selectors of NCCL calls only, and has found no repeating training step in those
    /// calls.
    pub fn lacks_a_step(&self) -> bool {
        self.each.is_some()
            && self.all.iter().all(|own| own.reading.is_outside_step() && own.reading.state != State::Complete)
            && !self.plan.policy.select.has_kernels()
    }

    /// Returns the index in `all` of the counter measurement that needs a CUPTI pass over the selected `work`, if any
    /// does.
    pub fn assign(&mut self, rank: &Rank, opening: &Opening, work: &MatchedWork) -> Option<usize> {
        let at = if self.each.is_some() {
            self.assign_under_each(rank, opening, work)
        } else {
            self.assign_by_selector(rank, opening, work)
        }?;
        let own = &mut self.all[at];
        // This counter measurement accepts the selected work, so its two counts of consecutive selector matches that it
        // had to reject start again from 0.
        own.misses = 0;
        own.reading.unlike = 0;
        // A call with no elements launches no kernel, so there is nothing to count. It gets no CUPTI pass, even from a
        // counter measurement that accepts varying message sizes.
        let is_empty = own.pattern.varies && work.batch.is_empty();
        (!is_empty).then_some(at)
    }

    /// Without `--each`, a selector has one counter measurement at a time. Returns the index of the one that gets a
    /// CUPTI pass over the selected `work`: the one under way if `work` is what it measures, or a new one if there is
    /// none or the call has turned out to vary in size. Any other work gets `None`, and is counted in `unlike`; after
    /// `MOST_UNLIKE` such matches in a row the measurement fails.
    fn assign_by_selector(&mut self, rank: &Rank, opening: &Opening, work: &MatchedWork) -> Option<usize> {
        let cursor = opening.start.cursor;
        // A selector (identified by `cursor.index`) has one counter measurement at a time. If its last one has ended,
        // that is dropped from memory to make way for the next, and its result file stays.
        self.all.retain(|own| own.cursor.index != cursor.index || own.is_under_way());
        let Some(at) = self.all.iter().position(|own| own.cursor.index == cursor.index) else {
            return Some(self.begin(rank, opening, WorkPattern::new(*work, None)));
        };
        let fit = self.all[at].pattern.fit(work);
        if fit == Fit::Same {
            return Some(at);
        }
        // If the measured NCCL call turns out to vary in size, its counter measurement might never see the first size
        // again. So the measurement and its file are replaced by one that accepts varying sizes.
        if let Some(pattern) = self.as_varying(rank, at, fit).filter(|pattern| pattern.fit(work) == Fit::Same) {
            self.all.remove(at).withdraw();
            return Some(self.begin(rank, opening, pattern));
        }
        let reading = &mut self.all[at].reading;
        reading.unlike += 1;
        if reading.unlike >= MOST_UNLIKE {
            reading.state = State::Failed(Failure::other("the same call never came again"));
        }
        // A counter measurement that keeps rejecting the selected calls is saved, so that the user can see why it is
        // stuck. To keep the cost low, that is done only after 8, 16, 32... rejections in a row.
        if reading.unlike >= 8 && reading.unlike.is_power_of_two() {
            self.record(rank, at);
        }
        None
    }

    /// Under `--each`, returns the index of the counter measurement that needs a CUPTI pass over the selected `work`.
    /// If none does, or that one's passes keep failing to begin, this also checks whether `--each` is done.
    fn assign_under_each(&mut self, rank: &Rank, opening: &Opening, work: &MatchedWork) -> Option<usize> {
        self.each.as_mut()?.note_match();
        // `--each` measures only those NCCL calls that recur in the training step, so the list of those is updated
        // first.
        self.follow_step(rank);
        let wanted = self.find_or_begin(rank, opening, work);
        // Counters can fail to start at a selected call or kernel, as when the GPU stays busy. After the first such
        // failure in a row (`unopened`), the result file is marked, so that the report can say so.
        if let Some(at) = wanted.filter(|at| self.all[*at].unopened == 1) {
            self.all[at].reading.series.is_passed_over = true;
            self.save(rank, at);
        }
        // `--each` ends once no selected call or kernel has needed counters for a while, so work that needs them
        // postpones the end. Work at which counters keep failing to start (`unopened`) does not, or `--each` would
        // never end.
        if wanted.is_some_and(|at| self.all[at].unopened < MOST_UNOPENED) {
            self.each.as_mut()?.note_wanted(rank.journal().logged_calls());
        } else {
            self.end_if_over(rank);
        }
        // Ending `--each` marks all unfinished counter measurements as failed. That may have just happened to the one
        // that `work` belongs to, which then gets no CUPTI pass.
        wanted.filter(|at| self.all[*at].is_under_way())
    }

    /// Under `--each`, returns the index of the counter measurement that `work` belongs to, which may be a new one.
    /// Returns `None` if that measurement has ended, or if `work` is not to be measured yet.
    fn find_or_begin(&mut self, rank: &Rank, opening: &Opening, work: &MatchedWork) -> Option<usize> {
        let with_fit = |fit: Fit| self.all.iter().position(|own| own.pattern.fit(work) == fit);
        if let Some(at) = with_fit(Fit::Same) {
            return self.all[at].is_under_way().then_some(at);
        }
        let Some(similar) = with_fit(Fit::OtherSizesInBatch) else {
            return self.begin_one_more(rank, opening, work, None);
        };
        // The selected NCCL group differs from one that already has a counter measurement (`similar`) only in the sizes
        // of calls other than the selected call. Either the training step has two such groups, and each needs its own
        // measurement, or it has one group whose sizes vary.
        let new_group_sizes = self.sizes_of(work);
        let measured_group_sizes = self.sizes_of(&self.all[similar].pattern.first);
        // The training step has two distinct NCCL groups if the new one has the same sizes in every step, or if it is
        // part of the step (`is_some`) and the already measured one has fixed sizes. The new group then gets a counter
        // measurement of its own.
        if new_group_sizes == Some(BatchSizes::Fixed)
            || (new_group_sizes.is_some() && measured_group_sizes == Some(BatchSizes::Fixed))
        {
            return self.begin_one_more(rank, opening, work, new_group_sizes);
        }
        // The selected NCCL group is taken to be the already measured one (`similar`), with sizes that vary. After
        // several such mismatches in a row, that counter measurement is replaced by one that accepts varying sizes.
        let pattern = self.as_varying(rank, similar, Fit::OtherSizesInBatch)?;
        self.all.remove(similar).withdraw();
        Some(self.begin(rank, opening, pattern))
    }

    /// Notes that a CUPTI pass is beginning for the measurement at the index `at`, and so clears that measurement's
    /// count of passes that failed to begin.
    pub fn note_pass(&mut self, rank: &Rank, at: usize) {
        self.all[at].unopened = 0;
        self.all[at].reading.series.is_passed_over = false;
        if let Some(each) = &mut self.each {
            // `--each` ends once no call or kernel has needed counters for a while. This one needs them, so that wait
            // restarts.
            each.note_wanted(rank.journal().logged_calls());
        }
    }

    /// Ends `--each` if the job goes on making calls of which none matches a selector. The background thread calls
    /// this, since the end is otherwise decided only when a call matches.
    pub fn end_if_matches_have_stopped(&mut self, rank: &Rank) {
        let calls = rank.journal().logged_calls();
        let all_complete = !self.all.is_empty() && !self.any_under_way();
        let have_stopped = self.each.as_mut().is_some_and(|each| each.have_matches_stopped(calls, all_complete));
        // If the training step is known, `--each` ends after two steps in which nothing needed counters. So the step's
        // length is first updated from the rank's latest NCCL calls.
        if have_stopped && !self.plan.is_finished() {
            self.follow_step(rank);
            self.end_if_over(rank);
        }
    }

    /// Brings the list of the training step's recurring calls up to date, and saves the counter measurements that
    /// change as a result.
    fn follow_step(&mut self, rank: &Rank) {
        if self.catalog.catch_up(rank) {
            for at in each::reconcile(&mut self.all, &self.catalog) {
                self.save(rank, at);
            }
        }
    }

    /// Ends this policy's collection of counters if `--each` has nothing more to wait for. Unfinished measurements then
    /// fail.
    fn end_if_over(&mut self, rank: &Rank) {
        let is_over =
            |each: &EachProgress| each.is_over(&self.catalog, rank.journal().logged_calls(), !self.all.is_empty());
        if self.each.as_ref().is_some_and(is_over) {
            self.plan.finish();
            self.fail_all(rank, &Failure::new(FailureKind::TooRare, "it did not come often enough"));
        }
    }

    /// Tells whether the NCCL calls that are launched together in `work` have the same sizes in every training step.
    /// Returns `None` if the step has no such launch.
    fn sizes_of(&self, work: &MatchedWork) -> Option<BatchSizes> {
        if work.is_whole_graph { Some(BatchSizes::Fixed) } else { self.catalog.batches.sizes_of(work.batch) }
    }

    /// Under `--each`, begins a counter measurement of `work` and returns its index, unless the work is empty, may
    /// never recur, or is one too many. If `batch_sizes` is `Varying`, the measurement accepts any sizes of the group's
    /// other calls, even if the matched call's own size is fixed.
    fn begin_one_more(
        &mut self,
        rank: &Rank,
        opening: &Opening,
        work: &MatchedWork,
        batch_sizes: Option<BatchSizes>,
    ) -> Option<usize> {
        let mut pattern = self.each.as_mut()?.pattern_for(work, &self.catalog)?;
        if work.call().is_some() && work.batch.is_empty() {
            return None;
        }
        if self.all.len() >= MOST_READINGS {
            rank.warn(format!(
                "--each reads only the first {MOST_READINGS} distinct calls and kernels; narrow it with --select"
            ));
            return None;
        }
        pattern.varies |= batch_sizes == Some(BatchSizes::Varying);
        Some(self.begin(rank, opening, pattern))
    }

    /// Decides whether the measurement at the index `at` must be replaced by one that accepts varying sizes, after a
    /// selector match that it could not use; `fit` says how the match differed. Returns the replacement's pattern, or
    /// `None` if the measurement stays.
    fn as_varying(&mut self, rank: &Rank, at: usize, fit: Fit) -> Option<WorkPattern> {
        let own = &mut self.all[at];
        // Count the selected calls that this counter measurement has rejected only for their message sizes, as evidence
        // that the sizes vary. `Fit::Other` is a different call or kernel, and so is no such evidence.
        own.misses += u64::from(fit != Fit::Other);
        if own.misses < FEWEST_MISSES || !own.is_under_way() {
            return None;
        }
        // The replacing counter measurement accepts a range of sizes (`band`) for the selected call, or just one size
        // if that is `None`. If only other calls of its NCCL group have varied, the range stays as it was.
        let band = match fit {
            Fit::OtherSizesInBatch => own.pattern.band.clone(),
            // The selected call has another size than the one being measured. Its size is believed to vary only if the
            // rank's past calls (`catalog`) show a range of sizes for it, and enough mismatches have come in a row.
            Fit::OtherSize if own.pattern.band.is_none() => {
                self.catalog.catch_up(rank);
                let entry = self.catalog.series_of(&own.pattern.first.call()?);
                Some(entry.filter(|entry| own.misses >= entry.misses_needed)?.band.clone()?)
            }
            // The counter measurement is not replaced if the selected work is another call or kernel altogether, or if
            // the measurement already accepts a range of sizes and this size is outside it.
            _ => return None,
        };
        Some(WorkPattern { first: own.pattern.first, band, varies: true })
    }

    /// Begins a counter measurement of the work that `pattern` describes, and returns its index in `all`.
    fn begin(&mut self, rank: &Rank, opening: &Opening, pattern: WorkPattern) -> usize {
        let range = self.range_of(opening, &pattern.first, pattern.varies);
        let mut own = OwnReading::new(rank, &self.folder, &opening.start, range, pattern);
        // Under `--each`, the result also says how many times the measured call occurs in one training step.
        own.reading.series.per_step = self.each.as_ref().and_then(|_| self.catalog.per_step(&own.pattern));
        self.all.push(own);
        self.all.len() - 1
    }

    /// Returns the description of the measured range that is saved with the counters, for a CUPTI pass over `work`.
    /// Under `--each`, a group of sends and receives that makes an all-to-all is named as an all-to-all, as
    /// `rangeshim list` names it.
    pub fn range_of(&self, opening: &Opening, work: &MatchedWork, varies: bool) -> Range {
        let mut range = opening.record.clone();
        if self.each.is_some() {
            // The result is named after `work.lead`. For a send or a receive that is part of an all-to-all, that is the
            // all-to-all; otherwise it is the selected call or kernel itself.
            (range.subject, range.sequence) = work.lead.subject();
        }
        if varies {
            // `FIRST_USE` warns that a call is the first of its size, and so may include NCCL's set-up. Where sizes
            // vary, a new size is nothing unusual.
            range.flags = range.flags.without(Flags::FIRST_USE);
        }
        range
    }

    /// Saves the counter measurement at the index `at`, which has changed. Without `--each`, its selector picks nothing
    /// more if the measurement has failed, or was the last that the selector's `count=` asks for.
    pub fn record(&mut self, rank: &Rank, at: usize) {
        let OwnReading { cursor, reading, .. } = &self.all[at];
        self.complete[cursor.index] += u64::from(reading.state == State::Complete);
        let has_all = Some(self.complete[cursor.index]) == cursor.selector.count;
        if self.each.is_none() && (has_all || matches!(reading.state, State::Failed(_))) {
            cursor.finish();
        }
        self.save(rank, at);
    }

    /// Marks each unfinished counter measurement as failed. Unless the rank is done with this policy, later selector
    /// matches begin new ones.
    pub fn fail_all(&mut self, rank: &Rank, because: &Failure) {
        let mut to_save = Vec::from_iter((0..self.all.len()).filter(|at| self.all[*at].is_under_way()));
        for &at in &to_save {
            self.all[at].reading.state = State::Failed(because.clone());
        }
        // The `rangeshim` command waits for a result file that is marked as the rank's last, and `save` sets that mark
        // once the rank has nothing more to collect. So if no measurement has just failed, the latest one is saved
        // again, only to get the mark.
        if to_save.is_empty() && self.plan.is_finished() {
            to_save.extend(self.all.len().checked_sub(1));
        }
        for at in to_save {
            self.save(rank, at);
        }
    }

    /// Drops the unfinished counter measurements and deletes their files, so that no report shows them.
    pub fn withdraw_unfinished(&mut self) {
        self.all.extract_if(.., |own| own.is_under_way()).for_each(|own| own.withdraw());
    }

    /// Writes the file of the counter measurement at the index `at`. If that fails, nothing more is collected, since
    /// further CUPTI passes would slow the job and their results would be lost.
    pub fn save(&mut self, rank: &Rank, at: usize) {
        let is_last = self.plan.is_finished() && !self.any_under_way();
        self.all[at].reading.last = is_last;
        self.all[at].reading.rank = rank.identity().rank;
        if let Err(error) = self.all[at].save() {
            let folder = self.folder.display();
            rank.note(
                NoteKind::CountersUnsaved,
                format!("counters cannot be saved in {folder}, so no more are collected: {error}"),
            );
            self.plan.finish();
        }
    }
}
