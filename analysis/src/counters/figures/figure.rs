//! A figure: a number that is worked out from raw metrics, such as the bytes in DRAM for each byte of payload.

use super::counts::Count;

#[derive(Clone, Debug)]
pub struct Figure {
    pub subject: FigureSubject,
    pub unit: Unit,
    /// `None` if the figure is withheld, because it could only mislead.
    pub value: Option<f64>,
    pub from: Vec<FigureSource>,
}

/// The quantity that a derived number describes.
#[derive(Clone, Debug, PartialEq)]
pub enum FigureSubject {
    Path(DataPath),
    NvlinkOverhead,
    Instructions,
    Sms,
    /// The warps that were stalled for this reason, in NVIDIA's spelling.
    Stall(String),
}

/// A link or a level of memory through which a kernel's data moves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DataPath {
    Dram,
    L2,
    L1,
    PcieIn,
    PcieOut,
    NvlinkIn,
    NvlinkOut,
    PeerMemory,
    HostMemory,
    HostWrites,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    BytesPerPayloadByte,
    GigabytesPerSecond,
    PercentOfPeak,
    PercentOfData,
    InstructionsPerKib,
    Sms,
    PercentOfGpu,
    PercentOfWarps,
}

/// An input from which a derived number is worked out.
#[derive(Clone, Debug, PartialEq)]
pub enum FigureSource {
    Metric(String),
    /// The peak bandwidth of the GPU's DRAM, as the driver gives it.
    DriversDramPeak,
    LaunchGrid,
    NcclChannels,
}

impl From<Count<'_>> for FigureSource {
    fn from(count: Count) -> FigureSource {
        FigureSource::Metric(count.name.into())
    }
}

impl Figure {
    /// The figure's name in JSON and CSV, which `docs/reference/derived-metrics.md` lists.
    pub fn name(&self) -> String {
        let parts = match (&self.subject, self.unit) {
            (FigureSubject::Path(path), Unit::BytesPerPayloadByte) => [path.name(), "_bytes_per_byte"],
            (FigureSubject::Path(path), Unit::GigabytesPerSecond) => [path.name(), "_rate"],
            (FigureSubject::Path(path), _) => [path.name(), "_share_of_peak"],
            (FigureSubject::NvlinkOverhead, _) => ["nvlink", "_overhead"],
            (FigureSubject::Instructions, _) => ["instructions", "_per_kib"],
            (FigureSubject::Sms, Unit::Sms) => ["sms", ""],
            (FigureSubject::Sms, _) => ["sms", "_share"],
            (FigureSubject::Stall(reason), _) => ["stall_", reason],
        };
        parts.concat()
    }
}

impl DataPath {
    /// The path's name, as it appears in the names of derived numbers in JSON and CSV.
    fn name(self) -> &'static str {
        match self {
            DataPath::Dram => "dram",
            DataPath::L2 => "l2",
            DataPath::L1 => "l1",
            DataPath::PcieIn => "pcie_in",
            DataPath::PcieOut => "pcie_out",
            DataPath::NvlinkIn => "nvlink_in",
            DataPath::NvlinkOut => "nvlink_out",
            DataPath::PeerMemory => "peer_memory",
            DataPath::HostMemory => "host_memory",
            DataPath::HostWrites => "host_writes",
        }
    }
}

/// The value of the derived number for `subject` in `unit`, if it is among `figures` and is not withheld.
pub fn value(figures: &[Figure], subject: &FigureSubject, unit: Unit) -> Option<f64> {
    figures.iter().find(|figure| figure.subject == *subject && figure.unit == unit)?.value
}
