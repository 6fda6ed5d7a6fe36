//! Formats a file of measured times. Each timed launch of NCCL calls becomes one line, a "sample".

use std::collections::HashMap;

use rangeshim_protocol::request::Request;
use rangeshim_protocol::times::{self, Extra, LaunchKind, Sample, WindowLaunch};

use super::batch::{BatchCalls, PendingBatch};
use crate::state::backend::NcclWork;

/// This many kinds of launch are remembered; kinds differ in such things as the call, the kernel and the call site. The
/// line that describes any further kind is written again before each of its measured times.
const MOST_KINDS: usize = 4096;

pub struct RequestLines {
    request: Request,
    /// The time of day at which the file's first timed launch was enqueued. The start times in the file count from
    /// here.
    pub began: u64,
    /// The lines that have yet to be written to the file.
    unwritten: Vec<u8>,
    /// Each kind of launch that a line of the file already describes, and the number by which later lines refer to it.
    kinds: HashMap<LaunchKind, u32>,
    kinds_described: u32,
}

/// Lines of measured times that have yet to be written to the file for the user's `request`.
pub struct UnwrittenLines {
    pub request: Request,
    /// The value of [`RequestLines::began`], for the file's header.
    pub began: u64,
    pub bytes: Vec<u8>,
}

impl RequestLines {
    pub fn new(request: Request, began: u64) -> RequestLines {
        RequestLines { request, began, unwritten: Vec::new(), kinds: HashMap::new(), kinds_described: 0 }
    }

    pub fn take_unwritten(&mut self) -> Option<UnwrittenLines> {
        let bytes = std::mem::take(&mut self.unwritten);
        (!bytes.is_empty()).then_some(UnwrittenLines { request: self.request, began: self.began, bytes })
    }

    /// Adds the line for the launched NCCL calls in `batch`, which started `start` nanoseconds after the file's first
    /// timed launch. `time` is how long they ran, or `None` if no CUDA events timed them.
    pub fn add(&mut self, batch: &PendingBatch, start: i64, time: Option<u64>) {
        let PendingBatch { calls, traced, launched, .. } = batch;
        let mut sample = Sample { start, time: time.unwrap_or(0), ..self.sample_of(calls, Some(launched.work)) };
        // While `explain` traces the job, a timed launch is saved with its thread and its host times, by which it is
        // later matched to a kernel in the CUPTI trace. A CUDA graph's replay also lists its NCCL calls (`parts`).
        if let Some(traced) = traced {
            let extra = sample.extra.get_or_insert_default();
            extra.launch = Some(WindowLaunch {
                number: traced.number,
                thread: launched.thread,
                from: launched.enqueued,
                to: launched.returned,
            });
            // A selector picks an NCCL group by the size of one call, so that size is saved besides the whole group's.
            extra.first_size = if calls.count > 1 { calls.call.size } else { None };
            extra.parts = traced.parts.iter().map(|(_, calls)| self.sample_of(calls, None)).collect();
        }
        if time.is_none() {
            sample.extra.get_or_insert_default().lacks_time = true;
        }
        times::append(&sample, &mut self.unwritten);
    }

    /// Returns the file's record for one launch of `calls`, with its start and duration still unset.
    fn sample_of(&mut self, calls: &BatchCalls, work: Option<NcclWork>) -> Sample {
        // `transfers` has the sender, receiver and sequence number of each send and receive.
        let transfers: Vec<_> = calls.transfers.into_iter().flatten().collect();
        let extra = (!transfers.is_empty()).then(|| Box::new(Extra { transfers, ..Extra::default() }));
        // What many launches have in common, such as the op and the kernel, is written to the file once as a "kind".
        // Each launch's record names its kind by number.
        let kind = self.number_of(kind_of(calls, work));
        Sample { kind, sequence: calls.sequence, size: calls.size, extra, ..Sample::default() }
    }

    /// Returns the number by which the file's measured times refer to this `kind` of launch. For a new kind, a line
    /// that describes it is written first.
    fn number_of(&mut self, kind: LaunchKind) -> u32 {
        if let Some(number) = self.kinds.get(&kind) {
            return *number;
        }
        times::append(&kind, &mut self.unwritten);
        let number = self.kinds_described;
        self.kinds_described += 1;
        if self.kinds.len() < MOST_KINDS {
            self.kinds.insert(kind, number);
        }
        number
    }
}

/// Describes a launch of `calls`. `work` is `None` for an NCCL call or group inside a CUDA graph, which has no launch
/// of its own.
fn kind_of(calls: &BatchCalls, work: Option<NcclWork>) -> LaunchKind {
    let (kernel, graph_kernels) = match work {
        Some(NcclWork::Kernel(name)) => (name.mangled.clone(), None),
        Some(NcclWork::Graph { kernels }) => (String::new(), Some(kernels)),
        None => (String::new(), None),
    };
    LaunchKind {
        call: calls.call.without_size(),
        comm_id: calls.comm_id,
        calls: calls.count,
        mixed: calls.is_mixed,
        uneven: calls.is_uneven,
        graph: graph_kernels.is_some(),
        graph_kernels: graph_kernels.unwrap_or(0),
        kernel,
        site: calls.site.cloned(),
        choice: calls.choice.cloned(),
    }
}
