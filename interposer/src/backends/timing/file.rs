//! Turns finished launches into the lines of a rank's file of times.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};

use rangeshim_protocol::Call;
use rangeshim_protocol::times::{self, Header, Kind, Sample};

use super::{Launch, Work};
use crate::cuda::driver::{Context, Driver, Timer};
use crate::files::store;
use crate::state::rank::Rank;

/// What one rank writes at most: about two million launches.
const MOST_BYTES: u64 = 64 << 20;
/// Kinds that are remembered. A later one is described again each time.
const MOST_KINDS: usize = 4096;

#[derive(Default)]
pub struct Writer {
    file: Option<File>,
    lines: Vec<u8>,
    written: u64,
    stopped: bool,
    kinds: HashMap<Kind, u32>,
    described: u32,
    /// When the first sample was enqueued.
    began: Option<u64>,
    /// The latest sample's start. CUDA gives only the time between two events, and too coarsely over a long one.
    latest: Option<(Context, Timer, i64)>,
}

impl Writer {
    /// Says whether the GPU is done with this launch. If so, events that are free again go to `spare`.
    pub(super) fn take(
        &mut self,
        rank: &Rank,
        driver: &Driver,
        launch: &Launch,
        spare: &mut Vec<(Context, Timer)>,
    ) -> bool {
        let Some((context, [start, end])) = launch.timers else { return true };
        driver.within(context, || {
            let passed = driver.has_passed(start) && driver.has_passed(end);
            if passed && self.describe(driver, launch, context, [start, end], spare).is_none() {
                rank.journal().count_untimed();
            }
            passed
        })
    }

    fn describe(
        &mut self,
        driver: &Driver,
        launch: &Launch,
        context: Context,
        [start, end]: [Timer; 2],
        spare: &mut Vec<(Context, Timer)>,
    ) -> Option<()> {
        let began = *self.began.get_or_insert(launch.enqueued);
        let chained = self
            .latest
            .filter(|(of, ..)| *of == context)
            .and_then(|(_, timer, at)| Some(at + driver.elapsed(timer, start)?));
        let at = chained.unwrap_or(launch.enqueued.saturating_sub(began) as i64);
        spare.extend(self.latest.replace((context, start, at)).map(|(of, timer, _)| (of, timer)));
        spare.push((context, end));
        let time = driver.elapsed(start, end)?.try_into().ok()?;
        let (kernel, graph) = match launch.work {
            Work::Kernel(name) => (name.mangled.clone(), None),
            Work::Graph(kernels) => (String::new(), Some(kernels)),
        };
        let kind = Kind {
            call: Call { size: launch.size, ..launch.call },
            comm_id: launch.comm_id,
            calls: launch.calls,
            mixed: launch.mixed,
            graph: graph.is_some(),
            graph_kernels: graph.unwrap_or(0),
            kernel,
        };
        let number = self.kinds.get(&kind).copied().unwrap_or_else(|| {
            times::append(&kind, &mut self.lines);
            self.kinds.extend((self.kinds.len() < MOST_KINDS).then_some((kind, self.described)));
            self.described += 1;
            self.described - 1
        });
        times::append(&Sample(number, launch.sequence, at, time), &mut self.lines);
        Some(())
    }

    pub fn take_latest(&mut self) -> Option<Timer> {
        self.latest.take().map(|(_, timer, _)| timer)
    }

    pub fn save(&mut self, rank: &Rank) {
        let lines = std::mem::take(&mut self.lines);
        if let Some(Err(error)) = (!self.stopped && !lines.is_empty()).then(|| self.write(rank, &lines)) {
            self.stopped = true;
            rank.plan().finish();
            rank.warn(format!("timing has stopped, and the job runs on: {error}"));
        }
    }

    fn write(&mut self, rank: &Rank, lines: &[u8]) -> io::Result<()> {
        self.written += lines.len() as u64;
        // The first line takes far less than is kept back for it here.
        if self.written + 4096 > MOST_BYTES.min(store::largest_file()) {
            return Err(io::Error::other("its file is full; use every= to time fewer calls"));
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                let folder = rank
                    .process
                    .settings
                    .directory
                    .as_ref()
                    .ok_or(io::Error::other("RANGESHIM_DIR is not set"))?
                    .join(times::FOLDER);
                let (origin, mut first) = (store::origin(), Vec::new());
                let name =
                    format!("{}-{}-{}-{:x}.{}", origin.host, origin.pid, rank.slot, origin.started, times::EXTENSION);
                let (rank, began) = (rank.identity().rank, self.began.unwrap_or(0));
                times::append(
                    &Header { format: times::FORMAT, host: origin.host, pid: origin.pid, rank, began },
                    &mut first,
                );
                fs::create_dir_all(&folder)?;
                let file = none.insert(File::create_new(folder.join(name))?);
                file.write_all(&first)?;
                file
            }
        };
        file.write_all(lines)
    }
}
