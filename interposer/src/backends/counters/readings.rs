//! One rank's readings for one policy, and which of them each match belongs to.
//!
//! All passes of a reading must hold the same work. So a reading keeps the pattern of its first match, and takes only the
//! matches that fit. Under `--select allreduce`, with metrics that need two passes:
//!
//! ```text
//! match              fit         what happens
//! allreduce 1 MiB                begins a reading, and is its first pass
//! allreduce 4 B      OtherSize   passed over
//! allreduce 1 MiB    Same        its second pass; the reading is complete
//! ```
//!
//! If that size does not come again, and the catalog shows that the series' sizes vary, the reading is withdrawn. A new one
//! takes its place, which accepts any size of the series, and collects only metrics that fit one pass.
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

/// A reading fails once this many matches in a row have differed from its first call. That is more calls than a
/// training step is likely to have.
const MOST_UNLIKE: u64 = 1 << 14;
/// A reading asks whether its sizes vary only after this many matches in a row have differed from it in nothing but
/// sizes.
const FEWEST_MISSES: u64 = 4;
/// Once this many of a reading's matches in a row have been refused a range, `--each` no longer waits for that reading.
const MOST_UNOPENED: u32 = 16;

pub struct Readings {
    plan: &'static Plan,
    folder: PathBuf,
    /// Under `--each`, every reading that was begun. Otherwise, the latest reading of each selector.
    pub all: Vec<OwnReading>,
    /// How many readings each selector has completed.
    complete: Vec<u64>,
    catalog: Catalog,
    each: Option<EachProgress>,
}

impl Readings {
    pub fn new(plan: &'static Plan, folder: PathBuf) -> Readings {
        let complete = vec![0; plan.cursors.len()];
        let each = plan.policy.mode.reads_each().then(EachProgress::new);
        Readings { plan, folder, all: Vec::new(), complete, catalog: Catalog::default(), each }
    }

    pub fn any_under_way(&self) -> bool {
        self.all.iter().any(OwnReading::is_under_way)
    }

    /// Whether `--each` has seen calls, and has found no repeating step in them.
    pub fn lacks_a_step(&self) -> bool {
        self.each.is_some()
            && self.all.iter().all(|own| own.reading.is_outside_step() && own.reading.state != State::Complete)
            && !self.plan.policy.select.has_kernels()
    }

    /// Returns the place in `all` of the reading that wants a pass at this match, if any does.
    pub fn assign(&mut self, rank: &Rank, opening: &Opening, work: &MatchedWork) -> Option<usize> {
        let at = if self.each.is_some() {
            self.assign_under_each(rank, opening, work)
        } else {
            self.assign_by_selector(rank, opening, work)
        }?;
        let own = &mut self.all[at];
        own.misses = 0;
        own.reading.unlike = 0;
        // A call with no elements launches nothing.
        let is_empty = own.pattern.varies && work.batch.payload() == 0;
        (!is_empty).then_some(at)
    }

    /// Without `--each`, a selector has one reading at a time. Returns that reading's place if `work` fits it, and
    /// begins the reading if the selector has none under way.
    fn assign_by_selector(&mut self, rank: &Rank, opening: &Opening, work: &MatchedWork) -> Option<usize> {
        let cursor = opening.start.cursor;
        self.all.retain(|own| own.cursor.index != cursor.index || own.is_under_way());
        let Some(at) = self.all.iter().position(|own| own.cursor.index == cursor.index) else {
            return Some(self.begin(rank, opening, WorkPattern::new(*work, None)));
        };
        let fit = self.all[at].pattern.fit(work);
        if fit == Fit::Same {
            return Some(at);
        }
        if let Some(pattern) = self.as_varying(rank, at, fit).filter(|pattern| pattern.fit(work) == Fit::Same) {
            self.all.remove(at).withdraw();
            return Some(self.begin(rank, opening, pattern));
        }
        let reading = &mut self.all[at].reading;
        reading.unlike += 1;
        if reading.unlike >= MOST_UNLIKE {
            reading.state = State::Failed(Failure::other("the same call never came again"));
        }
        // The reading's file shows the user why it is stuck. It is saved at 8, 16, 32... misses, to keep the cost low.
        if reading.unlike >= 8 && reading.unlike.is_power_of_two() {
            self.record(rank, at);
        }
        None
    }

    /// Returns the index of the reading that wants a pass at this match, under `--each`. If no reading wants the match,
    /// this also checks whether `--each` is done.
    fn assign_under_each(&mut self, rank: &Rank, opening: &Opening, work: &MatchedWork) -> Option<usize> {
        self.each.as_mut()?.note_match();
        self.follow_step(rank);
        let wanted = self.find_or_begin(rank, opening, work);
        // The reading's previous match was refused a range, which the user is to be told.
        if let Some(at) = wanted.filter(|at| self.all[*at].unopened == 1) {
            self.all[at].reading.series.is_passed_over = true;
            self.save(rank, at);
        }
        if wanted.is_some_and(|at| self.all[at].unopened < MOST_UNOPENED) {
            self.each.as_mut()?.note_wanted(rank.journal().logged_calls());
        } else {
            self.end_if_over(rank);
        }
        wanted.filter(|at| self.all[*at].is_under_way())
    }

    /// Under `--each`, returns the place of the reading that `work` belongs to, which may be a new one. Returns `None` if
    /// that reading has ended, or if `work` is to have none yet.
    fn find_or_begin(&mut self, rank: &Rank, opening: &Opening, work: &MatchedWork) -> Option<usize> {
        let with_fit = |fit: Fit| self.all.iter().position(|own| own.pattern.fit(work) == fit);
        if let Some(at) = with_fit(Fit::Same) {
            return self.all[at].is_under_way().then_some(at);
        }
        let Some(similar) = with_fit(Fit::OtherSizesInBatch) else {
            return self.begin_one_more(rank, opening, work, None);
        };
        // A reading's batch begins as this one does, and differs in the sizes of later calls. If either batch has fixed sizes,
        // the two are different batches of the step. Otherwise they are one batch, whose sizes vary.
        let own_sizes = self.sizes_of(work);
        let its_sizes = self.sizes_of(&self.all[similar].pattern.first);
        if own_sizes == Some(BatchSizes::Fixed) || (own_sizes.is_some() && its_sizes == Some(BatchSizes::Fixed)) {
            return self.begin_one_more(rank, opening, work, own_sizes);
        }
        let pattern = self.as_varying(rank, similar, Fit::OtherSizesInBatch)?;
        self.all.remove(similar).withdraw();
        Some(self.begin(rank, opening, pattern))
    }

    /// Notes that a pass for the reading at the index `at` is opening, so that the reading no longer counts as being
    /// refused its ranges.
    pub fn note_pass(&mut self, rank: &Rank, at: usize) {
        self.all[at].unopened = 0;
        self.all[at].reading.series.is_passed_over = false;
        if let Some(each) = &mut self.each {
            each.note_wanted(rank.journal().logged_calls());
        }
    }

    /// Ends `--each` if the job goes on without any match. The background thread calls this, since the end is otherwise
    /// decided only at a match.
    pub fn end_if_matches_have_stopped(&mut self, rank: &Rank) {
        let calls = rank.journal().logged_calls();
        let all_complete = !self.all.is_empty() && !self.any_under_way();
        let have_stopped = self.each.as_mut().is_some_and(|each| each.have_matches_stopped(calls, all_complete));
        if have_stopped && !self.plan.is_finished() {
            self.follow_step(rank);
            self.end_if_over(rank);
        }
    }

    /// Brings the catalog of the step's series up to date, and saves the readings that change with it.
    fn follow_step(&mut self, rank: &Rank) {
        if self.catalog.catch_up(rank) {
            for at in each::reconcile(&mut self.all, &self.catalog) {
                self.save(rank, at);
            }
        }
    }

    /// Finishes the plan if `--each` has nothing more to wait for. Readings that are still under way then fail.
    fn end_if_over(&mut self, rank: &Rank) {
        let is_over =
            |each: &EachProgress| each.is_over(&self.catalog, rank.journal().logged_calls(), !self.all.is_empty());
        if self.each.as_ref().is_some_and(is_over) {
            self.plan.finish();
            self.fail_all(rank, &Failure::new(FailureKind::TooRare, "it did not come often enough"));
        }
    }

    /// Tells whether the sizes in the batch of `work` vary, if the step has such a batch.
    fn sizes_of(&self, work: &MatchedWork) -> Option<BatchSizes> {
        if work.is_graph { Some(BatchSizes::Fixed) } else { self.catalog.batches.sizes_of(work.batch) }
    }

    /// Under `--each`, begins a reading for `work` if that deserves one, and returns its place. If `batch_sizes` says that
    /// they vary, the reading takes batches of any sizes, even if the match's own size is fixed.
    fn begin_one_more(
        &mut self,
        rank: &Rank,
        opening: &Opening,
        work: &MatchedWork,
        batch_sizes: Option<BatchSizes>,
    ) -> Option<usize> {
        let mut pattern = self.each.as_mut()?.pattern_for(work, &self.catalog)?;
        if work.call().is_some() && work.batch.payload() == 0 {
            return None;
        }
        if self.all.len() >= MOST_READINGS {
            rank.warn(format!(
                "--each reads only the first {MOST_READINGS} series and kernels; narrow it with --select"
            ));
            return None;
        }
        pattern.varies |= batch_sizes == Some(BatchSizes::Varying);
        Some(self.begin(rank, opening, pattern))
    }

    /// Counts a match that the reading at the index `at` could not use; `fit` says how the match differed. Once enough
    /// matches in a row have differed only in size, returns the pattern for a new reading that accepts varying sizes.
    fn as_varying(&mut self, rank: &Rank, at: usize, fit: Fit) -> Option<WorkPattern> {
        let own = &mut self.all[at];
        own.misses += u64::from(fit != Fit::Other);
        if own.misses < FEWEST_MISSES || !own.is_under_way() {
            return None;
        }
        let band = match fit {
            Fit::OtherSizesInBatch => own.pattern.band.clone(),
            Fit::OtherSize if own.pattern.band.is_none() => {
                self.catalog.catch_up(rank);
                let entry = self.catalog.series_of(&own.pattern.first.call()?);
                Some(entry.filter(|entry| own.misses >= entry.misses_needed)?.band.clone()?)
            }
            _ => return None,
        };
        Some(WorkPattern { first: own.pattern.first, band, varies: true })
    }

    /// Begins a reading for `pattern`, and returns its place in `all`.
    fn begin(&mut self, rank: &Rank, opening: &Opening, pattern: WorkPattern) -> usize {
        let range = self.range_of(opening, &pattern.first, pattern.varies);
        let mut own = OwnReading::new(rank, &self.folder, &opening.start, range, pattern);
        own.reading.series.per_step = self.each.as_ref().and_then(|_| self.catalog.per_step(&own.pattern));
        self.all.push(own);
        self.all.len() - 1
    }

    /// Returns the range that a reading records for a pass at this match. Under `--each`, a group of sends and receives
    /// that makes an all-to-all is named as one, as in `list`.
    pub fn range_of(&self, opening: &Opening, work: &MatchedWork, varies: bool) -> Range {
        let mut range = opening.record.clone();
        if self.each.is_some() {
            (range.subject, range.sequence) = work.lead.subject();
        }
        if varies {
            range.flags = range.flags.without(Flags::FIRST_USE);
        }
        range
    }

    /// Saves the reading at the index `at`, which has changed. Without `--each`, its selector is finished if the
    /// reading has failed, or was the last that `count=` asks for.
    pub fn record(&mut self, rank: &Rank, at: usize) {
        let OwnReading { cursor, reading, .. } = &self.all[at];
        self.complete[cursor.index] += u64::from(reading.state == State::Complete);
        let has_all = Some(self.complete[cursor.index]) == cursor.selector.count;
        if self.each.is_none() && (has_all || matches!(reading.state, State::Failed(_))) {
            cursor.finish();
        }
        self.save(rank, at);
    }

    /// Fails the readings that are under way. Unless the plan has finished, later matches begin new ones.
    pub fn fail_all(&mut self, rank: &Rank, because: &Failure) {
        let mut failed = Vec::from_iter((0..self.all.len()).filter(|at| self.all[*at].is_under_way()));
        for &at in &failed {
            self.all[at].reading.state = State::Failed(because.clone());
        }
        // Some reading must be saved as the last, so that the command stops waiting.
        if failed.is_empty() && self.plan.is_finished() {
            failed.extend(self.all.len().checked_sub(1));
        }
        for at in failed {
            self.save(rank, at);
        }
    }

    /// Takes the readings that are under way out of the run.
    pub fn withdraw_unfinished(&mut self) {
        self.all.extract_if(.., |own| own.is_under_way()).for_each(|own| own.withdraw());
    }

    /// Writes the file of the reading at the place `at`. If that fails, nothing more is collected, since further passes
    /// would slow the job and be lost.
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
