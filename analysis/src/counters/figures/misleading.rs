//! Withholds the figures that could only mislead, because their counts are mostly of something other than the payload.
//!
//! A kernel that waits is counted too: a 1 MiB all-gather executed 52,000 instructions when its peer came first, and
//! 128 million when it spun for that peer. The second count tells how late the peer was, and nothing else.

use std::collections::BTreeSet;

use super::counts::{self, Count, CountedWork};
use super::figure::{DataPath, Figure, FigureSource, FigureSubject, Unit};

/// Why some of a range's figures are withheld.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distortion {
    Spinning,
    OtherProcesses,
    TinyPayload,
    ReceivedMore,
    /// Peers that ran ahead have delivered data of their next call.
    OtherCalls,
    /// A path has moved more than it can in the kernel's time, so some of its bytes moved before or after the kernel.
    OverPeak,
}

/// What has gone into a range's counts besides the moving of its payload.
#[derive(Clone, Copy, Default)]
pub struct Circumstances {
    pub has_spun: bool,
    /// Whether the kernel is known to wait without reading over NVLink.
    pub waits_off_nvlink: bool,
    /// Whether other processes ran on the GPU while its links were counted.
    pub shares_links: bool,
    /// Whether the call received far more than its payload, which is only what it sends.
    pub has_received_more: bool,
    /// Whether more came in over NVLink than the call can receive.
    pub holds_other_calls_data: bool,
}

/// Takes the value from each of `figures` that could only mislead, and returns the reasons for which any was taken.
pub fn withhold(figures: &mut [Figure], counted: &[CountedWork], circumstances: Circumstances) -> BTreeSet<Distortion> {
    let is_over_peak = |it: &&Figure| it.unit == Unit::PercentOfPeak && it.value.is_some_and(|share| share > 100.0);
    let over_peak = Vec::from_iter(figures.iter().filter(is_over_peak).map(|figure| figure.subject.clone()));
    let mut reasons = BTreeSet::new();
    for figure in figures {
        let is_over_time = matches!(figure.unit, Unit::PercentOfPeak | Unit::GigabytesPerSecond);
        let impossible = (is_over_time && over_peak.contains(&figure.subject)).then_some(Distortion::OverPeak);
        if let Some(reason) = circumstances.distortion_of(figure, counted).or(impossible) {
            figure.value = None;
            reasons.insert(reason);
        }
    }
    reasons
}

impl Circumstances {
    /// The raw `count` of any metric for each byte of payload. What such a metric counts is not known, so there is no
    /// answer in any circumstance that distorts some figure.
    pub fn per_payload_byte(self, count: Count) -> Option<f64> {
        let is_in_doubt = self.has_spun || self.has_received_more || count.has_tiny_payload();
        let is_of_a_link = count.name.starts_with("pcie") || count.name.starts_with("nvl");
        let is_of_others = self.holds_other_calls_data || (self.shares_links && is_of_a_link);
        if is_in_doubt || is_of_others { None } else { count.per_payload_byte() }
    }

    /// Whether NVLink's counts hold polling, or the traffic of other processes.
    pub fn distorts_nvlink(self) -> bool {
        self.shares_links || (self.has_spun && !self.waits_off_nvlink)
    }

    fn distortion_of(self, figure: &Figure, counted: &[CountedWork]) -> Option<Distortion> {
        let subject = &figure.subject;
        let is_over_payload = matches!(figure.unit, Unit::BytesPerPayloadByte | Unit::InstructionsPerKib);
        // If sizes vary, each of a figure's metrics has the payload of its own pass.
        let has_tiny_payload = |source: &FigureSource| match source {
            FigureSource::Metric(name) => counts::find(counted, name).is_some_and(|count| count.has_tiny_payload()),
            _ => false,
        };
        let is_of_sending = matches!(subject, FigureSubject::Path(DataPath::NvlinkOut | DataPath::HostWrites));
        let all = [
            (Distortion::Spinning, self.has_spun && self.does_spinning_add_to(subject)),
            (Distortion::OtherProcesses, self.shares_links && (is_of_pcie(subject) || is_of_nvlink(subject))),
            (Distortion::TinyPayload, is_over_payload && figure.from.iter().any(has_tiny_payload)),
            (Distortion::ReceivedMore, is_over_payload && self.has_received_more && !is_of_sending),
            (Distortion::OtherCalls, self.holds_other_calls_data && does_receiving_add_to(figure)),
        ];
        all.into_iter().find(|(_, applies)| *applies).map(|(reason, _)| reason)
    }

    /// A kernel that waits reads flags again and again, and writes nothing. Its requests to read are in PCIe's outgoing
    /// bytes too.
    fn does_spinning_add_to(self, subject: &FigureSubject) -> bool {
        match subject {
            FigureSubject::Sms | FigureSubject::Path(DataPath::HostWrites) => false,
            _ if is_of_nvlink(subject) => !self.waits_off_nvlink,
            _ => true,
        }
    }
}

/// What a peer delivers passes through L2 into DRAM. The answers to it are in NVLink's outgoing total, of which the
/// share of the peak is taken, and not in its user data.
fn does_receiving_add_to(figure: &Figure) -> bool {
    match figure.subject {
        FigureSubject::Path(DataPath::NvlinkIn | DataPath::L2 | DataPath::Dram) | FigureSubject::NvlinkOverhead => true,
        FigureSubject::Path(DataPath::NvlinkOut) => figure.unit == Unit::PercentOfPeak,
        _ => false,
    }
}

fn is_of_pcie(subject: &FigureSubject) -> bool {
    matches!(subject, FigureSubject::Path(DataPath::PcieIn | DataPath::PcieOut))
}

fn is_of_nvlink(subject: &FigureSubject) -> bool {
    matches!(subject, FigureSubject::NvlinkOverhead | FigureSubject::Path(DataPath::NvlinkIn | DataPath::NvlinkOut))
}
