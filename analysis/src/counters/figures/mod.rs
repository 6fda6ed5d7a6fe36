//! Derives numbers ("figures") from raw metrics: bytes for each byte of payload, rates, stalls and SMs. Also draws the
//! conclusions ("findings") that those numbers support. `docs/reference/derived-metrics.md` gives each rule with its
//! source.

pub mod counts;
mod figure;
pub mod findings;
pub mod misleading;
mod routes;
mod rule;
mod stalls;
#[cfg(test)]
mod tests;

use rangeshim_protocol::journal::GpuLimits;

use self::counts::{Count, CountedWork};
pub use self::figure::{DataPath, Figure, FigureSource, FigureSubject, Unit, value};

const SECTOR_BYTES: f64 = 32.0;
/// Appended to a metric's name, this gives the name of the metric for its peak rate.
const PEAK_SUFFIX: &str = ".peak_sustained_elapsed.per_second";

/// Each data path, with alternative lists of metrics that add up to its bytes. The first list whose metrics were all
/// collected is used.
const PATHS: [(DataPath, &[&[&str]]); 10] = [
    (DataPath::Dram, &[&["dram__bytes_read.sum", "dram__bytes_write.sum"], &["dram__bytes.sum"]]),
    (DataPath::L2, &[&["lts__t_bytes.sum"], &["lts__t_sectors.sum"]]),
    (DataPath::L1, &[&["l1tex__t_bytes.sum"]]),
    (DataPath::PcieIn, &[&["pcie__read_bytes.sum"]]),
    (DataPath::PcieOut, &[&["pcie__write_bytes.sum"]]),
    // NVLink's totals would not do: a GPU that only receives data also sends, to answer each packet.
    (DataPath::NvlinkIn, &[&["nvlrx__bytes_data_user.sum"]]),
    (DataPath::NvlinkOut, &[&["nvltx__bytes_data_user.sum"]]),
    (DataPath::PeerMemory, &[&["lts__t_sectors_aperture_peer.sum"]]),
    (DataPath::HostMemory, &[&["lts__t_sectors_aperture_sysmem.sum"]]),
    (DataPath::HostWrites, &[&["lts__t_sectors_aperture_sysmem_op_write.sum"]]),
];

/// What is known of a profiled range besides its counter values.
#[derive(Clone, Default)]
pub struct Setting {
    pub gpu: GpuLimits,
    /// How many ranks have a kernel in the range, if it holds one of NCCL's kernels for each and nothing else.
    pub ranks: Option<u64>,
    pub blocks: Option<Blocks>,
    /// Whether the links' `peak_sustained` metrics can be trusted. Under ncu, PCIe's can be forty times too low.
    pub has_link_peaks: bool,
}

/// The thread blocks of one rank's kernel, and how their number is known.
#[derive(Clone)]
pub struct Blocks {
    pub count: u64,
    pub source: FigureSource,
}

/// All the numbers that can be derived from the counter values in `counted`, each rounded to four significant digits.
pub fn of(counted: &[CountedWork], setting: &Setting) -> Vec<Figure> {
    let of_paths = PATHS.iter().flat_map(|(path, metrics)| of_path(*path, metrics, counted, setting));
    let mut figures = Vec::from_iter(of_paths);
    figures.extend(nvlink_overhead(counted));
    figures.extend(instructions(counted));
    figures.extend(sms(counted, setting));
    figures.extend(stalls::shares(counted));
    figures.retain(|figure| figure.value.is_some_and(f64::is_finite));
    for figure in &mut figures {
        figure.value = figure.value.map(to_four_digits);
    }
    figures
}

/// Rounds `value` to four significant digits.
fn to_four_digits(value: f64) -> f64 {
    if !value.is_normal() {
        return value;
    }
    // A float holds 1000 exactly but not 0.001. So a large value is divided by `scale`, not multiplied by its inverse.
    let decimals = 3 - value.abs().log10().floor() as i32;
    let scale = 10f64.powi(decimals.abs());
    if decimals >= 0 { (value * scale).round_ties_even() / scale } else { (value / scale).round_ties_even() * scale }
}

/// The bytes on `path` for each byte of payload, their rate, and that rate's share of the peak, as far as each is
/// known. `metrics` holds alternative lists of metrics that add up to the path's bytes, and the first list that was
/// counted in full is used.
fn of_path(path: DataPath, metrics: &[&[&str]], counted: &[CountedWork], setting: &Setting) -> Vec<Figure> {
    let find_all = |names: &&[&str]| names.iter().map(|name| counts::find(counted, name)).collect::<Option<Vec<_>>>();
    let Some(parts) = metrics.iter().find_map(find_all) else { return Vec::new() };
    let bytes_per_count = if parts[0].name.contains("_sectors") { SECTOR_BYTES } else { 1.0 };
    let per_byte = parts.iter().map(Count::per_payload_byte).sum::<Option<f64>>().map(|sum| bytes_per_count * sum);
    let bytes_per_ns = parts.iter().map(Count::per_ns).sum::<Option<f64>>().map(|sum| bytes_per_count * sum);

    let figure = |unit, value| Figure {
        subject: FigureSubject::Path(path),
        unit,
        value: Some(value),
        from: parts.iter().map(|part| (*part).into()).collect(),
    };
    let mut figures = Vec::from_iter(per_byte.map(|value| figure(Unit::BytesPerPayloadByte, value)));
    figures.extend(bytes_per_ns.map(|value| figure(Unit::GigabytesPerSecond, value)));
    let share = match path {
        DataPath::Dram => bytes_per_ns.zip(setting.gpu.dram_bytes_a_second).map(|(rate, peak)| {
            let mut share = figure(Unit::PercentOfPeak, 100.0 * rate * 1e9 / peak as f64);
            share.from.push(FigureSource::DriversDramPeak);
            share
        }),
        // The caches' peak metrics are based on the cycles of the profiler's whole range, and can be twenty times too
        // low. So they are not used.
        DataPath::L2 | DataPath::L1 => None,
        _ if setting.has_link_peaks => share_of_a_links_peak(path, parts[0].name, counted),
        _ => None,
    };
    figures.extend(share);
    figures
}

/// How full the link `path` is, whose data the `metric` counts. Headers and answers take up NVLink as its user data
/// does, so its share is of all its bytes in that direction.
fn share_of_a_links_peak(path: DataPath, metric: &str, counted: &[CountedWork]) -> Option<Figure> {
    let total_name = metric.replace("_data_user", "");
    let total = counts::find(counted, &total_name)?;
    let peak = counts::find(counted, &(total_name + PEAK_SUFFIX))?;
    Some(Figure {
        subject: FigureSubject::Path(path),
        unit: Unit::PercentOfPeak,
        value: Some(100.0 * total.per_ns()? * 1e9 / peak.value),
        from: vec![total.into(), peak.into()],
    })
}

/// The bytes that NVLink's protocol adds, as a percentage of the user data.
///
/// The answers to a packet travel the other way, so both directions are added up. Otherwise a GPU that mostly receives
/// would seem to add several times as much as it sends.
fn nvlink_overhead(counted: &[CountedWork]) -> Option<Figure> {
    let names = ["nvltx__bytes.sum", "nvlrx__bytes.sum", "nvltx__bytes_data_user.sum", "nvlrx__bytes_data_user.sum"];
    let inputs = counts::together(counted, names)?;
    let [all_out, all_in, data_out, data_in] = inputs.map(|count| count.value);
    let value = 100.0 * ((all_out + all_in) / (data_out + data_in) - 1.0);
    Some(Figure {
        subject: FigureSubject::NvlinkOverhead,
        unit: Unit::PercentOfData,
        value: Some(value),
        from: inputs.map(FigureSource::from).into(),
    })
}

/// The instructions executed for each KiB of payload.
fn instructions(counted: &[CountedWork]) -> Option<Figure> {
    let count = counts::find(counted, "smsp__inst_executed.sum")?;
    let value = 1024.0 * count.per_payload_byte()?;
    Some(Figure {
        subject: FigureSubject::Instructions,
        unit: Unit::InstructionsPerKib,
        value: Some(value),
        from: vec![count.into()],
    })
}

/// The SMs that one rank's kernel holds. NCCL runs a block for each channel, and each block has an SM to itself.
fn sms(counted: &[CountedWork], setting: &Setting) -> Vec<Figure> {
    // A fallback for the number of thread blocks, if neither the kernel's grid size nor NCCL's channel count is known.
    // The metric counts the blocks of all ranks in the profiled range, so it must be divided by their number.
    let launched = counts::find(counted, "sm__ctas_launched.sum").zip(setting.ranks);
    let (blocks, source) = match (&setting.blocks, launched) {
        (Some(blocks), _) => (blocks.count as f64, blocks.source.clone()),
        (None, Some((count, ranks))) => (count.value / ranks as f64, count.into()),
        (None, None) => return Vec::new(),
    };
    let held = setting.gpu.sms.map_or(blocks, |sms| blocks.min(sms as f64));
    let figure =
        |unit, value| Figure { subject: FigureSubject::Sms, unit, value: Some(value), from: vec![source.clone()] };
    let share = setting.gpu.sms.map(|sms| figure(Unit::PercentOfGpu, 100.0 * held / sms as f64));
    [figure(Unit::Sms, held)].into_iter().chain(share).collect()
}
