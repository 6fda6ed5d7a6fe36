//! Formats a file of measured times. Each timed launch of NCCL calls becomes one line, a "sample".

use std::collections::HashMap;

use rangeshim_protocol::Layer;
use rangeshim_protocol::hosts::HostWriter;
use rangeshim_protocol::request::{Request, RequestKind};
use rangeshim_protocol::times::{self, Extra, HostLine, LaunchKind, LayerNumber, Sample, WindowLaunch};

use super::batch::{BatchCalls, BatchLaunch, PendingBatch};
use crate::state::backend::{NcclWork, SeenHost};

/// This many kinds of launch are remembered; kinds differ in such things as the call, the kernel and the call site. The
/// line that describes any further kind is written again before each of its measured times.
const MOST_KINDS: usize = 4096;
/// This many CUDA graphs are told apart. A server may have a piece of graph for each of 100 layers and 50 sizes.
const MOST_GRAPHS: usize = 1 << 14;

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
    /// Each layer that a line of the file already names, and its number.
    layers: HashMap<&'static Layer, LayerNumber>,
    /// The [number](Extra::graph) of each executable CUDA graph that has been replayed, by its handle.
    graphs: HashMap<usize, u32>,
    host: HostWriter,
    /// The latest second in which a launch was enqueued, and the least [lead](Extra::lead) that was written in it.
    least_lead: Option<(i64, i64)>,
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
        RequestLines {
            request,
            began,
            unwritten: Vec::new(),
            kinds: HashMap::new(),
            kinds_described: 0,
            layers: HashMap::new(),
            graphs: HashMap::new(),
            host: HostWriter::default(),
            least_lead: None,
        }
    }

    pub fn take_unwritten(&mut self) -> Option<UnwrittenLines> {
        if let Some(host_samples) = self.host.take_line() {
            times::append(&HostLine { host_samples }, &mut self.unwritten);
        }
        let bytes = std::mem::take(&mut self.unwritten);
        (!bytes.is_empty()).then_some(UnwrittenLines { request: self.request, began: self.began, bytes })
    }

    pub fn add_host_sample(&mut self, seen: &SeenHost) {
        self.host.add(seen.time.wrapping_sub(self.began) as i64, seen.frames, seen.state);
    }

    /// Adds the line for the launched NCCL calls in `batch`, which started `start` nanoseconds after the file's first
    /// timed launch. `time` is how long they ran.
    pub fn add(&mut self, batch: &PendingBatch, start: i64, time: u64) {
        let PendingBatch { calls, traced, launched, .. } = batch;
        let mut sample = Sample { start, time, ..self.sample_of(calls, Some(launched)) };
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
        let is_of_explain = self.request.kind == Some(RequestKind::Explain);
        if is_of_explain && let NcclWork::Graph { handle, .. } = launched.work {
            sample.extra.get_or_insert_default().graph = self.number_of_graph(handle);
        }
        if is_of_explain
            && launched.keeps_time
            && let Some(lead) = self.lead_to_write(start, launched.enqueued)
        {
            sample.extra.get_or_insert_default().lead = Some(lead);
        }
        if launched.rested_ns.is_some() {
            sample.extra.get_or_insert_default().rested_ns = launched.rested_ns;
        }
        times::append(&sample, &mut self.unwritten);
    }

    fn number_of_graph(&mut self, handle: usize) -> Option<u32> {
        let known = self.graphs.len();
        if known < MOST_GRAPHS {
            self.graphs.entry(handle).or_insert(known as u32);
        }
        self.graphs.get(&handle).copied()
    }

    /// The [lead](Extra::lead) of a launch that began at `start`, if it is clearly the least so far in its second.
    fn lead_to_write(&mut self, start: i64, enqueued: u64) -> Option<i64> {
        const CLEARLY_LESS_NS: i64 = 20_000;
        let enqueued = enqueued.wrapping_sub(self.began) as i64;
        let second = enqueued / 1_000_000_000;
        let lead = start.saturating_sub(enqueued);
        if self.least_lead.is_some_and(|(known, least)| known == second && lead > least - CLEARLY_LESS_NS) {
            return None;
        }
        self.least_lead = Some((second, lead));
        Some(lead)
    }

    /// Returns the file's record for one launch of `calls`, with its start and duration still unset.
    fn sample_of(&mut self, calls: &BatchCalls, launched: Option<&BatchLaunch>) -> Sample {
        // `transfers` has the sender, receiver and sequence number of each send and receive.
        let transfers: Vec<_> = calls.transfers.into_iter().flatten().collect();
        let extra = (!transfers.is_empty()).then(|| Box::new(Extra { transfers, ..Extra::default() }));
        // What many launches have in common, such as the op and the kernel, is written to the file once as a "kind".
        // Each launch's record names its kind by number.
        let kind = self.number_of(kind_of(calls, launched));
        let layer = calls.layer.map(|layer| self.number_of_layer(layer));
        Sample { kind, sequence: calls.sequence, size: calls.size, extra, layer, ..Sample::default() }
    }

    /// Returns the number by which the file's measured times refer to `layer`. For a new layer, a line that names it is
    /// written first.
    fn number_of_layer(&mut self, layer: &'static Layer) -> LayerNumber {
        let next = LayerNumber::MIN.saturating_add(self.layers.len() as u32);
        *self.layers.entry(layer).or_insert_with(|| {
            times::append(layer, &mut self.unwritten);
            next
        })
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

/// Describes a launch of `calls`. `launched` is `None` for an NCCL call or group inside a CUDA graph, which has no
/// launch of its own.
fn kind_of(calls: &BatchCalls, launched: Option<&BatchLaunch>) -> LaunchKind {
    let (kernel, graph_kernels) = match launched.map(|it| it.work) {
        Some(NcclWork::Kernel(name)) => (name.mangled.clone(), None),
        Some(NcclWork::Graph { kernels, .. }) => (String::new(), Some(kernels)),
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
        polled: launched.is_some_and(|it| !it.keeps_time),
        thread: launched.map_or(0, |it| it.thread),
    }
}
