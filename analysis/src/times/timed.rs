//! Reads a rank's timed launches, and sorts them into the model's series.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::Path;

use rangeshim_protocol::times::{self, Header, LaunchKind, Sample};
use rangeshim_protocol::{Call, Op};
use rangeshim_timeline::Timeline;
use rangeshim_timeline::operations::Operation;
use rangeshim_timeline::series::SizeClass;

use super::traced::Activity;

/// The content of one rank's file of times. All its times count from the header's `began`.
#[derive(Default)]
pub struct Timed {
    pub header: Header,
    pub kinds: Vec<LaunchKind>,
    pub samples: Vec<Sample>,
    /// The rank's other work, if it was traced.
    pub activity: Option<Activity>,
}

/// Names a series alike on all members of its communicator.
pub type SeriesId = (LaunchKind, SizeClass);

/// `kind`, less what may differ between the launches or the ranks of one series.
fn common_part(kind: &LaunchKind) -> LaunchKind {
    let call = Call { comm: 0, size: None, ..kind.call };
    LaunchKind { call, kernel: String::new(), uneven: false, site: None, choice: None, ..*kind }
}

impl Timed {
    /// As much as can be read, and why that is not all.
    pub fn read(file: &Path) -> (Timed, io::Result<()>) {
        let mut timed = Timed::default();
        let outcome = times::read(file, &mut |header, kinds, sample| {
            if timed.samples.is_empty() {
                timed.header = header.clone();
            }
            timed.kinds.extend_from_slice(&kinds[timed.kinds.len()..]);
            timed.samples.push(sample);
        });
        (timed, outcome)
    }

    /// The memory that it takes, roughly, in plain samples.
    pub fn weight(&self) -> usize {
        let extras = self.samples.iter().filter(|sample| sample.extra.is_some()).count();
        let traced = self.activity.as_ref().map_or(0, |activity| activity.kernels.len() + activity.copies.len());
        self.samples.len() + 3 * extras + 8 * self.kinds.len() + traced
    }

    pub fn kind_of(&self, sample: &Sample) -> &LaunchKind {
        &self.kinds[sample.kind as usize]
    }

    /// From the first of its launches to the end of the last. If some are of a trace's window, only those count.
    pub fn extent(&self) -> Option<Range<i64>> {
        let has_window = self.samples.iter().any(|sample| sample.launch().is_some());
        let counted = self.samples.iter().filter(|sample| sample.launch().is_some() == has_window);
        Some(counted.clone().map(|it| it.start).min()?..counted.map(Sample::end).max()?)
    }

    /// The GPU runs the work of different streams in no fixed order. So series are sought among the calls that have one
    /// sequence of numbers, which all members see alike.
    pub fn series(&self) -> Vec<(SeriesId, Vec<&Sample>)> {
        let common: Vec<_> = self.kinds.iter().map(common_part).collect();
        let class_of = first_equals(common.iter());
        let sequence_of = first_equals(self.kinds.iter().map(|LaunchKind { call, comm_id, .. }| {
            let has_own_numbers = !call.op.is_collective() || call.op == Op::AllToAllV;
            (comm_id, has_own_numbers.then_some((call.op, call.peer)))
        }));
        let mut sequences = vec![Vec::new(); self.kinds.len()];
        self.samples.iter().for_each(|sample| sequences[sequence_of[sample.kind as usize]].push(sample));
        let mut all = Vec::new();
        for mut samples in sequences.into_iter().filter(|samples| !samples.is_empty()) {
            samples.sort_by_key(|sample| sample.sequence);
            let operation = |sample: &&Sample| {
                let (kind, class) = (self.kind_of(sample), class_of[sample.kind as usize] as u32);
                let call = Call { size: sample.size, ..kind.call };
                let plain = Operation::new(call, class, sample.sequence, sample.start.max(0) as u64);
                Operation { is_uneven: kind.uneven, ..plain }
            };
            for series in Timeline::new(samples.iter().map(operation).collect()).series {
                let own: Vec<_> = series.members.iter().map(|at| samples[*at]).collect();
                all.push(((common[own[0].kind as usize].clone(), series.sizes), own));
            }
        }
        all
    }
}

/// For each key, the place of the first that is equal to it.
fn first_equals<Key: Ord>(keys: impl Iterator<Item = Key>) -> Vec<usize> {
    let mut firsts = BTreeMap::new();
    keys.enumerate().map(|(at, key)| *firsts.entry(key).or_insert(at)).collect()
}
