//! What raw metrics come to: bytes for each byte of payload, rates, stalls and SMs, and the findings that those carry.
//! It is pure code, for `counters` and `ncu` alike. `docs/figures.md` gives each rule with its source.

pub mod counts;
pub mod findings;
mod stalls;
#[cfg(test)]
mod tests;

use rangeshim_protocol::journal::GpuLimits;
use serde::Serialize;

use self::counts::{Count, Sample};

pub const PER_BYTE: &str = "B/B";
pub const RATE: &str = "GB/s";
pub const OF_PEAK: &str = "% of peak";
pub const OF_WARPS: &str = "% of warps";
pub const SMS: &str = "sms";
const SECTOR_BYTES: f64 = 32.0;
const PEAK_SUFFIX: &str = ".peak_sustained_elapsed.per_second";

/// The field names are keys of `--format json`.
#[derive(Clone, Debug, Serialize)]
pub struct Figure {
    pub name: String,
    /// What it is of, in words. Figures of one thing have the same.
    pub label: String,
    pub value: f64,
    pub unit: &'static str,
    /// The metrics that it is made from, or else where it comes from.
    pub from: Vec<String>,
}

/// A way that data takes, with the metrics that add up to its bytes.
struct Path {
    name: &'static str,
    label: &'static str,
    /// The first list that was counted whole is taken.
    metrics: &'static [&'static [&'static str]],
}

const PATHS: [Path; 10] = [
    Path {
        name: "dram",
        label: "DRAM",
        metrics: &[&["dram__bytes_read.sum", "dram__bytes_write.sum"], &["dram__bytes.sum"]],
    },
    Path { name: "l2", label: "L2", metrics: &[&["lts__t_bytes.sum"], &["lts__t_sectors.sum"]] },
    Path { name: "l1", label: "L1", metrics: &[&["l1tex__t_bytes.sum"]] },
    Path { name: "pcie_in", label: "PCIe in", metrics: &[&["pcie__read_bytes.sum"]] },
    Path { name: "pcie_out", label: "PCIe out", metrics: &[&["pcie__write_bytes.sum"]] },
    Path { name: "nvlink_in", label: "NVLink in", metrics: &[&["nvlrx__bytes.sum"]] },
    Path { name: "nvlink_out", label: "NVLink out", metrics: &[&["nvltx__bytes.sum"]] },
    Path { name: "peer_memory", label: "peer memory", metrics: &[&["lts__t_sectors_aperture_peer.sum"]] },
    Path { name: "host_memory", label: "host memory", metrics: &[&["lts__t_sectors_aperture_sysmem.sum"]] },
    Path {
        name: "host_writes",
        label: "host memory, writes",
        metrics: &[&["lts__t_sectors_aperture_sysmem_op_write.sum"]],
    },
];

/// What is known of a range besides its counts.
#[derive(Clone, Copy, Default)]
pub struct Setting {
    pub gpu: GpuLimits,
    /// For a range with one NCCL kernel of each rank: how many ranks, and one kernel's blocks with how they are known.
    pub ranks: Option<u64>,
    pub blocks: Option<(u64, &'static str)>,
    /// Whether the links' `peak_sustained` metrics hold. Under ncu, PCIe's can be forty times too low.
    pub has_link_peaks: bool,
}

pub fn of(samples: &[Sample], setting: Setting) -> Vec<Figure> {
    let mut figures: Vec<_> = PATHS.iter().flat_map(|path| path.figures(samples, setting)).collect();
    if let Some((user, all)) = counts::pair(samples, "nvltx__bytes_data_user.sum", "nvltx__bytes.sum") {
        let overhead = 100.0 * (all.value - user.value) / user.value;
        figures.push(figure("nvlink_overhead", "NVLink's own overhead", overhead, "% of its data", [all, user]));
    }
    if let Some(count) = counts::find(samples, "smsp__inst_executed.sum") {
        let per_kib = count.per_payload_byte().map(|per_byte| 1024.0 * per_byte);
        figures.extend(per_kib.map(|value| figure("instructions_per_kib", "instructions", value, "inst/KiB", [count])));
    }
    figures.extend(sms(samples, setting));
    figures.extend(stalls::shares(samples));
    figures.retain(|figure| figure.value.is_finite());
    for figure in &mut figures {
        figure.value = format!("{:.3e}", figure.value).parse().unwrap_or(figure.value);
    }
    figures
}

pub fn value(figures: &[Figure], name: &str) -> Option<f64> {
    figures.iter().find(|figure| figure.name == name).map(|figure| figure.value)
}

fn figure<'a>(
    name: &str,
    label: &str,
    value: f64,
    unit: &'static str,
    from: impl IntoIterator<Item = Count<'a>>,
) -> Figure {
    Figure {
        name: name.into(),
        label: label.into(),
        value,
        unit,
        from: from.into_iter().map(|count| count.name.into()).collect(),
    }
}

impl Path {
    fn figures(&self, samples: &[Sample], Setting { gpu, has_link_peaks, .. }: Setting) -> Vec<Figure> {
        let all_of = |names: &&[&str]| names.iter().map(|name| counts::find(samples, name)).collect::<Option<Vec<_>>>();
        let Some(parts) = self.metrics.iter().find_map(all_of) else { return Vec::new() };
        let scale = if parts[0].name.contains("_sectors") { SECTOR_BYTES } else { 1.0 };
        let per_byte = parts.iter().map(Count::per_payload_byte).sum::<Option<f64>>().map(|sum| scale * sum);
        let rate = parts.iter().map(Count::per_ns).sum::<Option<f64>>().map(|sum| scale * sum);
        let made = |suffix: &str, value, unit| {
            figure(&format!("{}_{suffix}", self.name), self.label, value, unit, parts.clone())
        };
        let peak = match self.name {
            "dram" => gpu.dram_bytes_a_second.map(|peak| (peak as f64, "the driver's memory clock and bus width")),
            // The peaks of caches follow the cycles of the profiler's range, and can be twenty times too low.
            "l2" | "l1" => None,
            _ => counts::find(samples, &format!("{}{PEAK_SUFFIX}", parts[0].name))
                .filter(|_| has_link_peaks)
                .map(|peak| (scale * peak.value, peak.name)),
        };
        let share = rate.zip(peak).map(|(rate, (peak, source))| {
            let mut share = made("share_of_peak", 100.0 * rate * 1e9 / peak, OF_PEAK);
            share.from.push(source.into());
            share
        });
        let plain = [
            per_byte.map(|value| made("bytes_per_byte", value, PER_BYTE)),
            rate.map(|value| made("rate", value, RATE)),
        ];
        plain.into_iter().chain([share]).flatten().collect()
    }
}

/// NCCL runs a block for each channel, and each block has an SM to itself.
fn sms(samples: &[Sample], Setting { gpu, ranks, blocks, .. }: Setting) -> Vec<Figure> {
    let counted = counts::find(samples, "sm__ctas_launched.sum")
        .zip(ranks)
        .map(|(count, ranks)| (count.value / ranks as f64, count.name));
    let Some((blocks, source)) = blocks.map(|(blocks, source)| (blocks as f64, source)).or(counted) else {
        return Vec::new();
    };
    let held = gpu.sms.map_or(blocks, |sms| blocks.min(sms as f64));
    let made = |name: &str, value, unit| Figure {
        name: name.into(),
        label: "SMs held".into(),
        value,
        unit,
        from: vec![source.into()],
    };
    let share = gpu.sms.map(|sms| made("sms_share", 100.0 * held / sms as f64, "% of the GPU"));
    [made(SMS, held, "SM")].into_iter().chain(share).collect()
}
