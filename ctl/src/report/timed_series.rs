//! Reads a rank's timed launches, and sorts them into the model's series.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use rangeshim_protocol::times::{self, Header, Kind, Sample};
use rangeshim_protocol::{Call, Op};

use crate::analysis::model::Timeline;
use crate::analysis::model::operations::Operation;
use crate::analysis::model::series::Sizes;

/// The content of one rank's file of times.
#[derive(Default)]
pub struct Timed {
    pub header: Option<Header>,
    pub kinds: Vec<Kind>,
    pub samples: Vec<Sample>,
}

/// Names a series alike on all members of its communicator.
pub type SeriesId = (Kind, Sizes);

/// `kind`, less what may differ between the launches or the ranks of one series.
fn common_part(kind: &Kind) -> Kind {
    let call = Call { comm: 0, size: None, ..kind.call };
    Kind { call, kernel: String::new(), uneven: false, site: None, choice: None, ..*kind }
}

impl Timed {
    /// As much as can be read, and why that is not all.
    pub fn read(file: &Path) -> (Timed, io::Result<()>) {
        let mut timed = Timed::default();
        let outcome = times::read(file, |header, kinds, sample| {
            timed.header.get_or_insert_with(|| header.clone());
            timed.kinds.extend_from_slice(&kinds[timed.kinds.len()..]);
            timed.samples.push(sample);
        });
        (timed, outcome)
    }

    pub fn kind_of(&self, sample: &Sample) -> &Kind {
        &self.kinds[sample.0 as usize]
    }

    /// The GPU runs the work of different streams in no fixed order. So series are sought among the calls that have one
    /// sequence of numbers, which all members see alike.
    pub fn series(&self) -> Vec<(SeriesId, Vec<Sample>)> {
        let (common, mut classes): (Vec<_>, BTreeMap<&Kind, u32>) =
            (self.kinds.iter().map(common_part).collect(), BTreeMap::new());
        let class_of: Vec<_> = (0..).zip(&common).map(|(at, kind)| *classes.entry(kind).or_insert(at)).collect();
        let mut sequences = BTreeMap::<_, Vec<Sample>>::new();
        for sample in &self.samples {
            let Kind { call, comm_id, .. } = self.kind_of(sample);
            let has_own_numbers = !call.op.is_collective() || call.op == Op::AllToAllV;
            sequences.entry((comm_id, has_own_numbers.then_some((call.op, call.peer)))).or_default().push(*sample);
        }
        let mut all = Vec::new();
        for mut samples in sequences.into_values() {
            samples.sort_by_key(|Sample(_, sequence, ..)| *sequence);
            let operation = |sample: &Sample| {
                let (kind, &Sample(number, sequence, start, _, size)) = (self.kind_of(sample), sample);
                let plain = Operation::new(
                    Call { size, ..kind.call },
                    class_of[number as usize],
                    sequence,
                    start.max(0) as u64,
                );
                Operation { is_uneven: kind.uneven, ..plain }
            };
            for series in Timeline::new(samples.iter().map(operation).collect()).series {
                let own: Vec<_> = series.members.iter().map(|at| samples[*at]).collect();
                all.push(((common[own[0].0 as usize].clone(), series.sizes), own));
            }
        }
        all
    }
}
