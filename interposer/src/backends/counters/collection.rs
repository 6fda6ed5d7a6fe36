//! One rank's readings for one policy, pass by pass.

use std::path::PathBuf;
use std::time::Duration;

use rangeshim_cupti::{Chip, Error, Session};
use rangeshim_protocol::journal::{Range, RangeState};
use rangeshim_protocol::reading::{self, Pass, Reading, State, Value};
use rangeshim_protocol::vars;

use super::recorder::Recording;
use super::{Pick, library};
use crate::base::log::{self, warn_once};
use crate::cuda::driver::Driver;
use crate::files::claim::Claim;
use crate::files::store;
use crate::ranges::Event;
use crate::state::rank::Rank;
use crate::state::schedule::{Cursor, Plan};

/// A rank that arrives first counts its own spinning, so the measured one lets its peers go ahead.
const HEAD_START: Duration = Duration::from_millis(10);

/// Passes of one reading that may hold other work than its first did, before it is given up.
const MOST_MISFITS: u32 = 8;

/// More matches than a step is likely to have.
const MOST_UNLIKE: u64 = 1 << 14;

pub struct Collection {
    plan: &'static Plan,
    /// For each selector, its complete readings.
    complete: Vec<u64>,
    /// Made at the first pass.
    tools: Option<(Chip, rangeshim_cupti::Plan)>,
    work: Option<Work>,
}

/// The reading that is under way.
struct Work {
    reading: Reading,
    file: PathBuf,
    first: Pick,
    /// Only one process at a time can have a GPU's counters.
    turn: Option<Claim>,
    session: Option<Session>,
    /// The configuration being collected, and the passes that came before it.
    configuration: usize,
    earlier_passes: usize,
    /// The occurrence of the pass that is open, and the plan's sums over all calls before it.
    open: (u64, [u64; 2]),
    /// Fingerprints of the first pass's calls and of its kernels.
    pattern: Option<[u64; 2]>,
    misfits: u32,
}

impl Collection {
    pub fn new(plan: &'static Plan) -> Collection {
        Collection { plan, complete: vec![0; plan.cursors.len()], tools: None, work: None }
    }

    pub fn is_for(&self, plan: &Plan) -> bool {
        std::ptr::eq(self.plan, plan)
    }

    pub fn holds_counters(&self) -> bool {
        self.work.as_ref().is_some_and(|work| work.session.is_some())
    }

    /// The selector whose first match seems never to come again, as at a job's start.
    pub fn never_recurring(&self) -> Option<&'static Cursor> {
        self.work.as_ref().filter(|work| work.reading.unlike >= MOST_UNLIKE).map(|work| work.first.cursor)
    }

    pub fn admits(&mut self, rank: &Rank, pick: &Pick, range: &Range) -> bool {
        let Some(directory) = &rank.process.settings.directory else {
            rank.warn(format!("counters need {}, for their results", vars::DIR));
            self.plan.finish();
            return false;
        };
        let work = self.work.get_or_insert_with(|| Work::new(rank, directory.join(reading::FOLDER), pick, range));
        if !std::ptr::eq(work.first.cursor, pick.cursor) {
            return false;
        }
        if !work.first.event.is_like(&pick.event) {
            work.reading.unlike += 1;
            (work.reading.unlike >= 8 && work.reading.unlike.is_power_of_two()).then(|| work.save());
            return false;
        }
        work.reading.unlike = 0;
        if work.turn.is_none() {
            work.turn = Claim::of_gpu(directory, Driver::get().and_then(|driver| driver.uuid(pick.place.device)));
        }
        if work.turn.is_none() && !std::mem::replace(&mut work.reading.took_turns, true) {
            work.save();
        }
        if work.pattern.is_none() {
            work.reading.range = range.clone();
        }
        work.open = (range.occurrence, self.plan.calls_before(matches!(pick.event, Event::Call { .. })));
        work.turn.is_some()
    }

    pub fn begin_pass(&mut self, rank: &Rank, pick: &Pick) -> bool {
        let Some(driver) = Driver::get() else { return false };
        driver
            .within(pick.context, || {
                self.prepare(pick)?;
                rank.collector.recorder.start(driver, pick.context);
                std::thread::sleep(HEAD_START);
                let session = self.work.as_mut().and_then(|work| work.session.as_mut());
                session.map_or(Ok(()), Session::begin_pass).inspect_err(|_| _ = rank.collector.recorder.stop())
            })
            .map_err(|error| self.fail(&error))
            .is_ok()
    }

    /// Makes sure that there is a session.
    fn prepare(&mut self, pick: &Pick) -> Result<(), Error> {
        let Some(work) = self.work.as_mut().filter(|work| work.session.is_none()) else { return Ok(()) };
        let (chip, plan) = match &mut self.tools {
            Some(tools) => tools,
            none => {
                let chip = Chip::of(library::load(self.plan.policy.cupti.as_deref())?, pick.place.device)?;
                let plan = chip.plan(&self.plan.policy.metrics.wanted())?;
                none.insert((chip, plan))
            }
        };
        if work.reading.state == State::Waiting {
            let reading = &mut work.reading;
            (reading.state, reading.passes_needed, reading.cupti) =
                (State::Collecting, plan.passes(), Some(chip.library().into()));
            reading.pending = plan.metrics.iter().map(|(name, _)| name.clone()).collect();
            reading.dropped = plan.dropped.clone();
            work.save();
        }
        let none = || Error::Other("this GPU gives none of these metrics".into());
        let configuration = plan.configurations.get(work.configuration).ok_or_else(none)?;
        // SAFETY: the caller has made the pick's context current.
        work.session = Some(unsafe { Session::open(chip, pick.context.address(), configuration) }?);
        work.first.context = pick.context;
        Ok(())
    }

    pub fn end_pass(&mut self, rank: &Rank) {
        let (Some(driver), Some(work), Some(tools)) = (Driver::get(), &mut self.work, &self.tools) else { return };
        let Some(recording) = rank.collector.recorder.stop() else { return };
        if let Err(error) = driver.within(work.first.context, || work.end_pass(driver, tools, &recording)) {
            return self.fail(&error);
        }
        if work.configuration < tools.1.configurations.len() {
            return work.save();
        }
        let cursor = work.first.cursor;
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

    pub fn abandon(&mut self, because: &str) {
        self.close(State::Failed(because.into()));
    }

    fn close(&mut self, state: State) {
        let Some(mut work) = self.work.take() else { return };
        if let (Some(driver), Some(session)) = (Driver::get(), work.session.take()) {
            driver.within(work.first.context, || drop(session));
        }
        (work.reading.state, work.reading.last, work.turn) = (state, self.plan.is_finished(), None);
        work.save();
    }
}

impl Work {
    fn new(rank: &Rank, folder: PathBuf, pick: &Pick, range: &Range) -> Work {
        let origin = store::origin();
        let file = folder.join(format!("{}-{}-{}-{:x}.json", origin.host, origin.pid, rank.slot, origin.started));
        let reading = Reading {
            format: reading::FORMAT,
            host: origin.host,
            pid: origin.pid,
            rank: rank.identity().rank,
            started: origin.started,
            request: pick.plan.policy.serial,
            selector: pick.cursor.selector.to_string(),
            range: range.clone(),
            bytes: 0,
            unlike: 0,
            state: State::Waiting,
            last: false,
            passes_needed: 0,
            passes: Vec::new(),
            metrics: Vec::new(),
            pending: Vec::new(),
            dropped: Vec::new(),
            mixed_kernels: false,
            took_turns: false,
            cupti: None,
        };
        let (turn, session, pattern) = (None, None, None);
        Work {
            reading,
            file,
            first: *pick,
            turn,
            session,
            configuration: 0,
            earlier_passes: 0,
            open: (0, [0; 2]),
            pattern,
            misfits: 0,
        }
    }

    fn save(&self) {
        if let Err(error) = self.reading.write(&self.file) {
            warn_once!("counters cannot be saved in {}: {error}", self.file.display());
        }
    }

    fn end_pass(
        &mut self,
        driver: &Driver,
        (chip, plan): &(Chip, rangeshim_cupti::Plan),
        recording: &Recording,
    ) -> Result<(), Error> {
        let Some(mut session) = self.session.take() else { return Ok(()) };
        let (was_last, configuration) = (session.end_pass()?, &plan.configurations[self.configuration]);
        if !self.fits(recording)? {
            // CUPTI cannot forget one pass, so this configuration starts again.
            self.reading.passes.truncate(self.earlier_passes);
            return Ok(());
        }
        self.reading.passes.push(Pass { occurrence: self.open.0, time_ns: recording.time_ns(driver) });
        if !was_last {
            self.session = Some(session);
            let endless = self.reading.passes.len() > self.earlier_passes + 2 * configuration.passes as usize;
            return if endless { Err(Error::Other("CUPTI keeps asking for more passes".into())) } else { Ok(()) };
        }
        for (name, value) in configuration.metrics.iter().zip(session.finish(chip, configuration)?) {
            let unit = plan.metrics.iter().find(|(known, _)| known == name).map(|(_, unit)| unit.clone());
            let value = Some(value).filter(|value| value.is_finite());
            self.reading.metrics.push(Value { name: name.clone(), value, unit: unit.unwrap_or_default() });
        }
        self.reading.metrics.sort_by_key(|metric| plan.metrics.iter().position(|(name, _)| *name == metric.name));
        self.reading.pending.retain(|name| !configuration.metrics.contains(name));
        (self.configuration, self.earlier_passes) = (self.configuration + 1, self.reading.passes.len());
        Ok(())
    }

    /// Whether a pass held the same work as the first. Counters of different work must not be combined.
    fn fits(&mut self, recording: &Recording) -> Result<bool, Error> {
        let [calls, bytes] = [0, 1].map(|at| self.first.plan.calls_before(false)[at].wrapping_sub(self.open.1[at]));
        let held = [calls, recording.fingerprint];
        if self.pattern.is_none() && !recording.is_unsound {
            let (kernels, calls, launches) = (recording.kernels.clone(), recording.calls, recording.launches);
            self.reading.range =
                Range { state: RangeState::Closed, kernels, calls, launches, ..self.reading.range.clone() };
            if launches == 0 {
                return Err(Error::Other("its range holds no GPU work".into()));
            }
            (self.pattern, self.reading.bytes) = (Some(held), bytes);
        }
        let deciding = usize::from(matches!(self.first.event, Event::Kernel(..)));
        match self.pattern.filter(|pattern| !recording.is_unsound && pattern[deciding] == held[deciding]) {
            Some(pattern) => self.reading.mixed_kernels |= pattern[1] != held[1],
            None if self.misfits < MOST_MISFITS => {
                self.misfits += 1;
                return Ok(false);
            }
            None if recording.is_unsound => {
                return Err(Error::Other("its ranges kept failing, or could not end on time".into()));
            }
            None => {
                let why =
                    "its ranges kept holding different work; set every= to its matches in one step, or in several";
                return Err(Error::Other(why.into()));
            }
        }
        Ok(true)
    }
}
