//! One rank's readings for one policy, pass by pass.

use std::time::Duration;

use rangeshim_cupti::{Chip, Error, Session};
use rangeshim_protocol::reading::{FOLDER, State};
use rangeshim_protocol::vars;

use super::library;
use super::reading::ActiveReading;
use super::recorder::{CallSums, PassRecorder, Recording};
use crate::base::log;
use crate::cuda::driver::{Context, Driver};
use crate::files::claim::GpuClaim;
use crate::state::backend::{Closing, Opening};
use crate::state::rank::Rank;
use crate::state::refusal::Refusal;
use crate::state::schedule::{Cursor, Plan};

/// A rank that arrives first counts its own spinning, so the measured one lets its peers go ahead.
const HEAD_START: Duration = Duration::from_millis(10);

/// Matches in a row that may differ from a reading's first call, before that call is taken never to come again. It is
/// more than a training step is likely to have.
const MOST_UNLIKE: u64 = 1 << 14;

pub struct Collection {
    plan: &'static Plan,
    /// For each selector, its complete readings.
    complete: Vec<u64>,
    /// The GPU's chip, and the passes that the metrics need on it. Made at the first pass.
    chip_plan: Option<(Chip, rangeshim_cupti::Plan)>,
    active: Option<ActiveReading>,
}

impl Collection {
    pub fn new(plan: &'static Plan) -> Collection {
        Collection { plan, complete: vec![0; plan.cursors.len()], chip_plan: None, active: None }
    }

    pub fn is_for(&self, plan: &Plan) -> bool {
        std::ptr::eq(self.plan, plan)
    }

    pub fn has_session(&self) -> bool {
        self.active.as_ref().is_some_and(|active| active.session.is_some())
    }

    /// Whether the reading that is under way has its passes in `context`.
    pub fn uses(&self, context: Context) -> bool {
        self.active.as_ref().is_some_and(|active| active.context == context)
    }

    /// The selector whose first match seems never to come again, as at a job's start.
    pub fn never_recurring(&self) -> Option<&'static Cursor> {
        self.active.as_ref().filter(|active| active.reading.unlike >= MOST_UNLIKE).map(|active| active.first.cursor)
    }

    /// Whether this match can be the next pass: it is like the reading's first, and the GPU's counters are free.
    pub fn admit(&mut self, rank: &Rank, opening: &Opening, sums_before: CallSums) -> Result<(), Refusal> {
        let Some(directory) = &rank.process.settings.directory else {
            rank.warn(format!("counters need {}, for their results", vars::DIR));
            self.plan.finish();
            return Err(Refusal::Declined);
        };
        let active = self.active.get_or_insert_with(|| ActiveReading::new(rank, &directory.join(FOLDER), opening));
        if !std::ptr::eq(active.first.cursor, opening.start.cursor) {
            return Err(Refusal::Declined);
        }
        if !active.first.event.is_like(&opening.start.event) {
            active.reading.unlike += 1;
            if active.reading.unlike >= 8 && active.reading.unlike.is_power_of_two() {
                active.save();
            }
            return Err(Refusal::Declined);
        }
        active.reading.unlike = 0;
        if active.gpu_claim.is_none() {
            active.gpu_claim = GpuClaim::take(directory, opening.driver.uuid(opening.start.stream.device));
        }
        if active.gpu_claim.is_none() && !active.reading.took_turns {
            active.reading.took_turns = true;
            active.save();
        }
        active.expect_pass(opening.record, sums_before);
        if active.gpu_claim.is_some() { Ok(()) } else { Err(Refusal::Declined) }
    }

    pub fn begin_pass(&mut self, opening: &Opening, recorder: &PassRecorder) -> Result<(), Refusal> {
        let begun = opening.driver.within(opening.context, || {
            self.open_session(opening)?;
            recorder.start(opening.driver, opening.context);
            std::thread::sleep(HEAD_START);
            self.active.as_mut().and_then(|active| active.session.as_mut()).map_or(Ok(()), Session::begin_pass)
        });
        if let Err(error) = begun {
            recorder.stop();
            self.fail(&error);
            return Err(Refusal::Declined);
        }
        Ok(())
    }

    /// Opens a session for the reading's next configuration, unless it has one. The range's context must be current.
    fn open_session(&mut self, opening: &Opening) -> Result<(), Error> {
        let Some(active) = self.active.as_mut().filter(|active| active.session.is_none()) else { return Ok(()) };
        let mode = &self.plan.policy.mode;
        let (chip, plan) = match &mut self.chip_plan {
            Some(known) => known,
            none => {
                let chip = Chip::of(library::load(mode.cupti())?, opening.start.stream.device)?;
                let plan = chip.plan(&mode.metrics().wanted())?;
                none.insert((chip, plan))
            }
        };
        if active.reading.state == State::Waiting {
            let reading = &mut active.reading;
            (reading.state, reading.passes_needed, reading.cupti) =
                (State::Collecting, plan.passes(), Some(chip.library().into()));
            reading.pending = plan.metrics.iter().map(|(name, _)| name.clone()).collect();
            reading.dropped = plan.dropped.clone();
            active.save();
        }
        let none = || Error::Other("this GPU gives none of these metrics".into());
        let configuration = plan.configurations.get(active.configuration).ok_or_else(none)?;
        // SAFETY: the caller has made this context current.
        active.session = Some(unsafe { Session::open(chip, opening.context.address(), configuration) }?);
        active.context = opening.context;
        Ok(())
    }

    pub fn end_pass(&mut self, closing: &Closing, recording: &Recording) {
        let (Some(active), Some(chip_plan)) = (&mut self.active, &self.chip_plan) else { return };
        if let Err(error) = closing.driver.within(active.context, || active.end_pass(chip_plan, closing, recording)) {
            return self.fail(&error);
        }
        if active.configuration < chip_plan.1.configurations.len() {
            return active.save();
        }
        let cursor = active.first.cursor;
        self.complete[cursor.index] += 1;
        if Some(self.complete[cursor.index]) == cursor.selector.count {
            cursor.finish();
        }
        self.close(State::Complete);
    }

    /// Nothing more is tried for this policy: the cause would only repeat, and slow the job.
    fn fail(&mut self, error: &Error) {
        log::warn(format_args!("no more counters are collected, and the job runs on: {error}"));
        self.plan.finish();
        self.close(State::Failed(error.to_string()));
    }

    /// Fails the reading that is under way. A later match starts a new one.
    pub fn abandon(&mut self, because: &str) {
        self.close(State::Failed(because.into()));
    }

    /// [`Collection::abandon`] after the reading's context has ended. Dropping its session would make CUPTI use that
    /// context, so the session is leaked.
    pub fn abandon_without_context(&mut self, because: &str) {
        std::mem::forget(self.active.as_mut().and_then(|active| active.session.take()));
        self.abandon(because);
    }

    fn close(&mut self, state: State) {
        let Some(mut active) = self.active.take() else { return };
        if let (Some(driver), Some(session)) = (Driver::get(), active.session.take()) {
            driver.within(active.context, || drop(session));
        }
        (active.reading.state, active.reading.last, active.gpu_claim) = (state, self.plan.is_finished(), None);
        active.save();
    }
}
