//! A [`Trace`], and how its file holds it. A trace has tens of thousands of records of GPU work, of a few dozen kinds.
//! So each kind is described once, and a record's numbers count from those of the record before it.

use std::collections::HashMap;

use serde::{Deserialize, Serialize, Serializer};

use super::records::{HostCall, Work};

/// One process's GPU work and its host's launch calls, over the few training steps that `rangeshim explain` traced.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(try_from = "TraceFile")]
pub struct Trace {
    pub format: u32,
    /// When recording began, in nanoseconds since the Unix epoch. The times in `work` and `calls` count from here.
    pub from: u64,
    /// When recording ended, in nanoseconds since the Unix epoch.
    pub to: u64,
    /// If CUPTI gave no activity records, the reason to show to the user.
    pub unavailable: Option<String>,
    /// How many records of GPU work or of launch calls are missing, because the trace was full or CUPTI lost them.
    pub dropped: u64,
    /// The mangled names of kernels.
    pub names: Vec<String>,
    /// The indices in `names` of the kernels that were counted as communication without being NCCL's.
    pub of_providers: Vec<u32>,
    pub work: Vec<Work>,
    pub calls: Vec<HostCall>,
}

impl Serialize for Trace {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        TraceFile::of(self).serialize(serializer)
    }
}

#[derive(Serialize, Deserialize)]
struct TraceFile {
    format: u32,
    from: u64,
    to: u64,
    unavailable: Option<String>,
    dropped: u64,
    names: Vec<String>,
    #[serde(default)]
    of_providers: Vec<u32>,
    /// In file format 2, the records are arrays of all their fields.
    #[serde(default, skip_serializing)]
    work: Vec<Work>,
    #[serde(default)]
    work_kinds: Vec<WorkKind>,
    #[serde(default)]
    work_records: Vec<WorkRecord>,
    calls: Vec<HostCall>,
}

/// The `name`, `device`, `stream`, `blocks` and `node` of some [`Work`].
type WorkKind = (Option<u32>, u32, u32, u64, u64);

/// The index of a [`WorkKind`], the time since the previous record's end, the duration, and how much the correlation
/// id has grown.
type WorkRecord = (usize, i64, i64, i32);

impl TraceFile {
    fn of(trace: &Trace) -> TraceFile {
        let mut work_kinds = Vec::new();
        let mut indices = HashMap::new();
        let mut work_records = Vec::new();
        let mut previous = &Work::default();
        for work in &trace.work {
            let kind = (work.name, work.device, work.stream, work.blocks, work.node);
            let index = *indices.entry(kind).or_insert(work_kinds.len());
            if index == work_kinds.len() {
                work_kinds.push(kind);
            }
            let growth = work.correlation.wrapping_sub(previous.correlation) as i32;
            work_records.push((
                index,
                work.start.wrapping_sub(previous.end),
                work.end.wrapping_sub(work.start),
                growth,
            ));
            previous = work;
        }
        TraceFile {
            format: trace.format,
            from: trace.from,
            to: trace.to,
            unavailable: trace.unavailable.clone(),
            dropped: trace.dropped,
            names: trace.names.clone(),
            of_providers: trace.of_providers.clone(),
            work: Vec::new(),
            work_kinds,
            work_records,
            calls: trace.calls.clone(),
        }
    }
}

impl TryFrom<TraceFile> for Trace {
    type Error = &'static str;

    fn try_from(file: TraceFile) -> Result<Trace, Self::Error> {
        let TraceFile {
            format,
            from,
            to,
            unavailable,
            dropped,
            names,
            of_providers,
            mut work,
            work_kinds,
            work_records,
            calls,
        } = file;
        work.reserve(work_records.len());
        let mut previous = Work::default();
        for (index, pause_ns, time_ns, growth) in work_records {
            let kind = work_kinds.get(index).ok_or("a record is of a kind that the file has not described")?;
            let &(name, device, stream, blocks, node) = kind;
            let start = previous.end.wrapping_add(pause_ns);
            let correlation = previous.correlation.wrapping_add_signed(growth);
            previous =
                Work { name, start, end: start.wrapping_add(time_ns), device, stream, correlation, blocks, node };
            work.push(previous);
        }
        Ok(Trace { format, from, to, unavailable, dropped, names, of_providers, work, calls })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run::trace::records::Launched;

    #[test]
    fn a_trace_is_read_as_it_was_written_in_under_twenty_bytes_a_kernel() {
        let kernel = |number: u32| {
            let start = 900_000_000 + i64::from(number ^ 1) * 20_000;
            let name = (!number.is_multiple_of(5)).then_some(number % 7);
            Work { name, start, end: start + 3000, stream: 7, correlation: number ^ 1, blocks: 128, ..Work::default() }
        };
        let extreme = Work { start: i64::MAX, end: i64::MIN, correlation: u32::MAX, ..Work::default() };
        let trace = Trace { work: (0..10_000).map(kernel).chain([extreme]).collect(), ..Trace::default() };
        let text = serde_json::to_string(&trace).unwrap();
        assert_eq!(serde_json::from_str::<Trace>(&text).unwrap(), trace);
        assert!(text.len() < 20 * trace.work.len(), "{}", text.len());
        assert!(serde_json::from_str::<Trace>(&text.replace("[[0,900", "[[99,900")).is_err());
    }

    #[test]
    fn launches_in_quick_succession_make_one_entry_unless_they_are_of_nccl_or_of_two_threads() {
        let launch = |start: i64, thread, launched| HostCall {
            thread,
            start,
            end: start + 10,
            launched,
            place: None,
            followers: 0,
        };
        let mut first = launch(0, 1, Launched::Other);
        assert!(
            first.absorb(&launch(400_000, 1, Launched::Other)) && first.absorb(&launch(800_000, 1, Launched::Other))
        );
        assert_eq!((first.followers, first.busy()), (2, 0..1_300_010));
        let apart =
            [(1_400_000, 1, Launched::Other), (900_000, 2, Launched::Other), (900_000, 1, Launched::NcclKernel)];
        assert!(apart.into_iter().all(|(start, thread, launched)| !first.absorb(&launch(start, thread, launched))));
        assert!(!launch(0, 1, Launched::NcclKernel).absorb(&launch(20, 1, Launched::NcclKernel)));
    }
}
