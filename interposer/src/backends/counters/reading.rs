//! One reading: a measurement of the hardware counters of one call or kernel, collected in several CUPTI passes over
//! its repeats. This decides which passes count towards the reading, and evaluates the metrics that they give.

use std::io;
use std::path::{Path, PathBuf};

use rangeshim_cupti::{Chip, Error, Partial, Plan};
use rangeshim_protocol::files;
use rangeshim_protocol::journal::{Flags, Range, RangeState};
use rangeshim_protocol::note::{Failure, FailureKind};
use rangeshim_protocol::reading::{self, Pass, Reading, SeriesFacts, State, Value};

use super::recorder::PassRecording;
use super::work::{CallSums, WorkPattern};
use crate::files::{origin, size_limit};
use crate::state::backend::Closing;
use crate::state::cursor::Cursor;
use crate::state::event::Event;
use crate::state::plan::Match;
use crate::state::rank::Rank;

/// A counter measurement is given up once more than this many of its CUPTI passes have failed, or have covered other
/// calls or kernels than its first pass did.
const MOST_MISFITS: u32 = 8;
/// A counter measurement repeats at most this many CUPTI passes whose kernel waited for a late rank. Further such
/// passes are kept, and reported as having waited.
const MOST_RETAKES: u32 = 3;

pub struct OwnReading {
    /// The counter measurement's state and results, as they are saved in its file.
    pub reading: Reading,
    file: PathBuf,
    pub cursor: &'static Cursor,
    pub pattern: WorkPattern,
    /// How many selector matches since the latest CUPTI pass have differed from the work being measured in nothing but
    /// message sizes.
    pub misses: u64,
    /// How many times in a row a selected call or kernel was accepted for this measurement, and its CUPTI pass then did
    /// not begin.
    pub unopened: u32,
    /// The index of the set of metrics that is being collected, in the list of CUPTI configurations. Each set takes one
    /// CUPTI pass or more.
    pub configuration: usize,
    /// What the CUPTI passes for the present set of metrics have counted so far.
    pub partial: Option<Partial>,
    /// How many CUPTI passes the sets of metrics that are already complete have taken.
    earlier_passes: usize,
    /// The calls and kernels of the first CUPTI pass that neither failed nor ended early or late. Every later pass of
    /// this measurement must cover the same work.
    contents: Option<PassContents>,
    misfits: u32,
}

/// Hashes of the NCCL calls and of the kernels that one CUPTI pass covered.
#[derive(Clone, Copy)]
struct PassContents {
    calls: u64,
    kernels: u64,
}

/// A pass of counter collection that has just ended, with all that is known of it.
pub struct TakenPass<'a> {
    pub pass: Pass,
    /// Whether the measured kernel was launched before some other rank had reached the collective.
    pub was_too_early: bool,
    /// The journal's record of the range of work that this CUPTI pass covered, as it was when the range opened.
    pub range: Range,
    pub calls: CallSums,
    pub partial: Partial,
    pub recording: &'a PassRecording,
    pub closing: &'a Closing<'a>,
}

impl OwnReading {
    /// Begins a counter measurement at the selector match `first`. Its file in `folder` is not written until
    /// [`OwnReading::save`].
    pub fn new(rank: &Rank, folder: &Path, first: &Match, range: Range, pattern: WorkPattern) -> OwnReading {
        let origin = origin::now();
        let file = folder.join(origin::file_name(&origin, rank.slot, "json"));
        let reading = Reading {
            format: reading::FORMAT,
            host: origin.host,
            pid: origin.pid,
            rank: rank.identity().rank,
            started: origin.started,
            journal: Some(rank.journal().started()),
            request: first.plan.request,
            selection_serial: first.plan.selection_serial(),
            selector: first.cursor.selector.to_string(),
            range,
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
            series: SeriesFacts {
                is_one_of_each: first.plan.policy.mode.reads_each(),
                varies: pattern.varies,
                sizes: pattern.sizes(),
                ..SeriesFacts::default()
            },
        };
        let cursor = first.cursor;
        OwnReading {
            reading,
            file,
            cursor,
            pattern,
            misses: 0,
            unopened: 0,
            configuration: 0,
            partial: None,
            earlier_passes: 0,
            contents: None,
            misfits: 0,
        }
    }

    pub fn is_under_way(&self) -> bool {
        matches!(self.reading.state, State::Waiting | State::Collecting)
    }

    pub fn save(&self) -> io::Result<()> {
        files::write_json(&self.file, &self.reading, size_limit::largest_file())
    }

    /// Deletes this counter measurement's file, so that reports do not show the measurement.
    pub fn withdraw(&self) {
        _ = std::fs::remove_file(&self.file);
    }

    /// Notes the metrics that this measurement will collect and how many CUPTI passes they need, before the first pass.
    pub fn begin(&mut self, chip: &Chip, plan: &Plan) {
        let reading = &mut self.reading;
        reading.state = State::Collecting;
        reading.passes_needed = plan.passes();
        reading.cupti = Some(chip.library().into());
        reading.pending = plan.metrics.iter().map(|(name, _)| name.clone()).collect();
        reading.dropped = plan.dropped.clone();
        reading.series.left_out = plan.left_out.clone();
    }

    /// Adds a finished CUPTI pass to this measurement, unless the pass must be taken again. Marks the measurement as
    /// complete if it has all its metrics, or as failed if it cannot succeed.
    pub fn add(&mut self, chip: &Chip, plan: &Plan, taken: TakenPass) -> Result<(), Error> {
        // An NCCL kernel that is launched before another rank has reached the collective spins until that rank arrives.
        // `has_waited` checks that this wait was a notable part of the kernel's time.
        let has_spun = taken.was_too_early && taken.pass.has_waited();
        match self.fits(&taken) {
            // If a kernel spun while it waited for a late rank, its counts include the spinning. So such a pass is
            // discarded and taken again, up to a few times.
            Ok(true) if has_spun && self.reading.series.retakes < MOST_RETAKES => self.reading.series.retakes += 1,
            Ok(true) => self.keep(chip, plan, taken)?,
            Ok(false) => {}
            Err(why) => self.reading.state = State::Failed(why),
        }
        Ok(())
    }

    /// Stores a usable CUPTI pass. If the pass completes a set of metrics, this evaluates them and moves on to the next
    /// set.
    fn keep(&mut self, chip: &Chip, plan: &Plan, TakenPass { pass, partial, .. }: TakenPass) -> Result<(), Error> {
        let reading = &mut self.reading;
        let configuration = &plan.configurations[self.configuration];
        reading.passes.push(pass);
        // CUPTI may need several passes (runs of the measured work) to count one set of metrics. Until it has had them
        // all, its counts so far are kept for the next pass. It gets at most twice the planned number.
        if !partial.is_whole {
            self.partial = Some(partial);
            let is_endless = reading.passes.len() > self.earlier_passes + 2 * configuration.passes as usize;
            return if is_endless { Err(Error::Other("CUPTI keeps asking for more passes".into())) } else { Ok(()) };
        }
        // If message sizes vary, metrics that were counted in different CUPTI passes describe different amounts of
        // work. So each metric then records the index of its pass.
        let pass = reading.series.varies.then_some(reading.passes.len() - 1);
        for (name, value) in configuration.metrics.iter().zip(partial.values(chip, configuration)?) {
            let unit = plan.metrics.iter().find(|(known, _)| known == name).map(|(_, unit)| unit.clone());
            let value = Some(value).filter(|value| value.is_finite());
            reading.metrics.push(Value { name: name.clone(), value, unit: unit.unwrap_or_default(), pass });
        }
        reading.metrics.sort_by_key(|metric| plan.metrics.iter().position(|(name, _)| *name == metric.name));
        reading.pending.retain(|name| !configuration.metrics.contains(name));
        self.configuration += 1;
        self.partial = None;
        self.earlier_passes = reading.passes.len();
        if self.configuration == plan.configurations.len() {
            reading.state = State::Complete;
        }
        Ok(())
    }

    /// Whether the CUPTI pass `taken` can be used: it must be sound, and cover the same work as this measurement's
    /// first pass, since counts of different work must not be combined. `Ok(false)` discards just this pass. An error
    /// gives up the measurement: its first pass launched no kernel, or more than `MOST_MISFITS` passes were unusable.
    fn fits(&mut self, taken: &TakenPass) -> Result<bool, Failure> {
        let TakenPass { calls, recording, closing, .. } = taken;
        // The counts of a CUPTI pass cannot be trusted if a launch in it failed, or if counting stopped before or after
        // the end of the selected work.
        let is_sound = ![Flags::FAILED, Flags::CUT_SHORT, Flags::EXTENDED].iter().any(|flag| closing.flags.has(*flag));
        let covered = PassContents {
            // A counter measurement that accepts varying message sizes compares its passes by a hash of the NCCL calls
            // that leaves their sizes out (`shape`).
            calls: if self.pattern.varies { calls.shape } else { calls.sized },
            kernels: recording.fingerprint,
        };
        // A CUPTI pass that neither failed nor ended early or late becomes the reference, if no pass has been kept yet.
        // Later passes must cover the same NCCL calls or kernels as the reference.
        if self.reading.passes.is_empty() && is_sound {
            self.describe(taken);
            if recording.launches == 0 {
                return Err(Failure::new(FailureKind::NoGpuWork, "its range holds no GPU work"));
            }
            self.contents = Some(covered);
        }
        // If the selector matched a kernel, each CUPTI pass must have the same kernels as the `first` pass. Otherwise
        // it must have the same NCCL calls and at least one kernel. Which kernel does not matter then, since NCCL may
        // choose another for equal calls.
        let is_same = |first: &PassContents| match self.pattern.first.lead {
            Event::Kernel(..) => first.kernels == covered.kernels,
            _ => first.calls == covered.calls && recording.launches != 0,
        };
        if let Some(first) = self.contents.filter(|first| is_sound && is_same(first)) {
            // `mixed_kernels` tells the user that the CUPTI passes had different kernels, although the calls' sizes
            // were fixed.
            self.reading.mixed_kernels |= first.kernels != covered.kernels && !self.pattern.varies;
            return Ok(true);
        }
        // A few CUPTI passes that failed or covered other work are just discarded. After that, the measurement fails.
        if self.misfits < MOST_MISFITS {
            self.misfits += 1;
            return Ok(false);
        }
        Err(Failure::other(if is_sound {
            "its passes kept measuring different work; set every= to the number of matching calls in one step, or in \
             several"
        } else {
            "its ranges kept failing, or could not end on time"
        }))
    }

    /// Fills in what this measurement covers (its calls, kernels and bytes) from its first CUPTI pass.
    fn describe(&mut self, TakenPass { range, calls, recording, closing, .. }: &TakenPass) {
        // The `SIBLINGS` flag tells the user that the counts include kernels of other ranks of this process. That is
        // known only when the CUPTI pass ends, so the flag is copied from `closing` into the saved record.
        let siblings = if closing.flags.has(Flags::SIBLINGS) { Flags::SIBLINGS } else { Flags::NONE };
        self.reading.bytes = calls.payload();
        self.reading.range = Range {
            state: RangeState::Closed,
            flags: range.flags.with(siblings),
            kernels: recording.kernels.clone(),
            calls: closing.calls,
            launches: recording.launches,
            choice: closing.choice.cloned(),
            ..range.clone()
        };
    }
}
