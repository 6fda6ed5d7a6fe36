//! The reading that is under way: which passes count towards it, and the metrics that they give.

use std::path::{Path, PathBuf};

use rangeshim_cupti::{Chip, Error, Session};
use rangeshim_protocol::journal::{Flags, Range, RangeState};
use rangeshim_protocol::reading::{self, Pass, Reading, State, Value};

use super::recorder::{CallSums, Recording};
use crate::base::log::warn_once;
use crate::cuda::driver::Context;
use crate::files::claim::GpuClaim;
use crate::files::store;
use crate::state::backend::{Closing, Opening};
use crate::state::event::{Event, Match};
use crate::state::rank::Rank;

/// Passes of one reading that may hold other work than its first did, before it is given up.
const MOST_MISFITS: u32 = 8;

pub struct ActiveReading {
    /// As it is saved.
    pub reading: Reading,
    file: PathBuf,
    pub first: Match,
    pub context: Context,
    /// Only one rank at a time can have a GPU's counters.
    pub gpu_claim: Option<GpuClaim>,
    pub session: Option<Session>,
    /// The configuration being collected, and the passes that came before it.
    pub configuration: usize,
    earlier_passes: usize,
    /// The occurrence of the pass that is open, and the sums over all calls before it.
    occurrence: u64,
    sums_before: CallSums,
    /// What the first sound pass held.
    pattern: Option<Contents>,
    misfits: u32,
}

/// Fingerprints of what a pass held.
#[derive(Clone, Copy)]
struct Contents {
    calls: u64,
    kernels: u64,
}

impl ActiveReading {
    pub fn new(rank: &Rank, folder: &Path, opening: &Opening) -> ActiveReading {
        let (origin, first) = (store::origin(), opening.start);
        let file = folder.join(store::file_name(&origin, rank.slot, "json"));
        let reading = Reading {
            format: reading::FORMAT,
            host: origin.host,
            pid: origin.pid,
            rank: rank.identity().rank,
            started: origin.started,
            request: first.plan.policy.serial,
            selector: first.cursor.selector.to_string(),
            range: opening.record.clone(),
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
        ActiveReading {
            reading,
            file,
            first,
            context: opening.context,
            gpu_claim: None,
            session: None,
            configuration: 0,
            earlier_passes: 0,
            occurrence: 0,
            sums_before: CallSums::default(),
            pattern: None,
            misfits: 0,
        }
    }

    pub fn save(&self) {
        if let Err(error) = self.reading.write(&self.file) {
            warn_once!("counters cannot be saved in {}: {error}", self.file.display());
        }
    }

    /// Notes where the next pass starts. The reading describes its first sound pass.
    pub fn expect_pass(&mut self, range: &Range, sums_before: CallSums) {
        if self.pattern.is_none() {
            self.reading.range = range.clone();
        }
        (self.occurrence, self.sums_before) = (range.occurrence, sums_before);
    }

    /// Ends the open pass, and takes the metrics of a configuration that it completes. The context must be current.
    pub fn end_pass(
        &mut self,
        (chip, plan): &(Chip, rangeshim_cupti::Plan),
        closing: &Closing,
        recording: &Recording,
    ) -> Result<(), Error> {
        let Some(mut session) = self.session.take() else { return Ok(()) };
        let (was_last, configuration) = (session.end_pass()?, &plan.configurations[self.configuration]);
        if !self.fits(closing, recording)? {
            // CUPTI cannot forget one pass, so this configuration starts again.
            self.reading.passes.truncate(self.earlier_passes);
            return Ok(());
        }
        self.reading.passes.push(Pass { occurrence: self.occurrence, time_ns: recording.time_ns(closing.driver) });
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
    fn fits(&mut self, closing: &Closing, recording: &Recording) -> Result<bool, Error> {
        let is_sound = ![Flags::FAILED, Flags::CUT_SHORT, Flags::EXTENDED].iter().any(|flag| closing.flags.has(*flag));
        let sums = recording.sums.since(self.sums_before);
        let held = Contents { calls: sums.fingerprint, kernels: recording.fingerprint };
        if self.pattern.is_none() && is_sound {
            let (kernels, calls, launches) = (recording.kernels.clone(), closing.calls, recording.launches);
            self.reading.range =
                Range { state: RangeState::Closed, kernels, calls, launches, ..self.reading.range.clone() };
            self.reading.range.choice = closing.choice.cloned();
            if closing.flags.has(Flags::SIBLINGS) {
                self.reading.range.flags = self.reading.range.flags.with(Flags::SIBLINGS);
            }
            if launches == 0 {
                return Err(Error::Other("its range holds no GPU work".into()));
            }
            (self.pattern, self.reading.bytes) = (Some(held), sums.bytes);
        }
        // NCCL may choose another kernel for equal calls, so only a `kernel=` reading is decided by its kernels.
        let is_same = |pattern: &Contents| match self.first.event {
            Event::Kernel(..) => pattern.kernels == held.kernels,
            _ => pattern.calls == held.calls,
        };
        match self.pattern.filter(|pattern| is_sound && is_same(pattern)) {
            Some(pattern) => self.reading.mixed_kernels |= pattern.kernels != held.kernels,
            None if self.misfits < MOST_MISFITS => {
                self.misfits += 1;
                return Ok(false);
            }
            None if !is_sound => {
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
