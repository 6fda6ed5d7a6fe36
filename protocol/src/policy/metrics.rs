//! The names of GPU metrics, as ncu and CUPTI both spell them, and our *presets*, which are named lists of metrics.

use std::fmt;
use std::str::FromStr;

use crate::text::spelling::{self, InputError};

/// Every preset list of metrics includes these: the profiled range's duration, and how long its busiest SM worked.
pub const COMMON: [&str; 2] = ["gpu__time_duration.sum", "sm__cycles_active.max"];

/// A named list of metrics. Every preset also has the [`COMMON`] ones.
#[derive(Clone, Copy)]
pub struct Preset {
    pub name: &'static str,
    pub metrics: &'static [&'static str],
    pub passes_under_ncu: NcuPasses,
}

/// How many collection passes Nsight Compute needs for a preset's metrics. Each pass runs the whole job again, so the
/// `default` preset must fit in one.
#[derive(Clone, Copy, PartialEq)]
pub enum NcuPasses {
    One,
    DependsOnGpu,
    Several,
}

pub const PRESETS: [Preset; 7] = [
    Preset {
        name: "default",
        metrics: &["smsp__inst_executed.sum", "pcie__read_bytes.sum", "pcie__write_bytes.sum"],
        passes_under_ncu: NcuPasses::One,
    },
    Preset {
        name: "dram",
        metrics: &["dram__bytes_read.sum", "dram__bytes_write.sum"],
        passes_under_ncu: NcuPasses::One,
    },
    Preset {
        name: "pcie",
        metrics: &["pcie__read_bytes.sum", "pcie__write_bytes.sum"],
        passes_under_ncu: NcuPasses::One,
    },
    Preset {
        name: "nvlink",
        metrics: &["nvltx__bytes.sum", "nvltx__bytes_data_user.sum", "nvlrx__bytes.sum", "nvlrx__bytes_data_user.sum"],
        passes_under_ncu: NcuPasses::DependsOnGpu,
    },
    Preset {
        name: "paths",
        metrics: &[
            "sm__ctas_launched.sum",
            "smsp__inst_executed.sum",
            "dram__bytes_read.sum",
            "dram__bytes_write.sum",
            "lts__t_bytes.sum",
            "lts__t_sectors_aperture_peer.sum",
            "lts__t_sectors_aperture_sysmem.sum",
            "lts__t_sectors_aperture_sysmem_op_write.sum",
            "pcie__read_bytes.sum",
            "pcie__write_bytes.sum",
            // Stores over NVLink bypass the sender's L2, so only these show them. CUPTI counts them in PCIe's pass.
            "nvltx__bytes.sum",
            "nvltx__bytes_data_user.sum",
            "nvlrx__bytes.sum",
            "nvlrx__bytes_data_user.sum",
        ],
        passes_under_ncu: NcuPasses::DependsOnGpu,
    },
    Preset {
        name: "cache",
        metrics: &[
            "l1tex__t_bytes.sum",
            "l1tex__t_sector_hit_rate.pct",
            "lts__t_bytes.sum",
            "lts__t_sector_hit_rate.pct",
        ],
        passes_under_ncu: NcuPasses::Several,
    },
    Preset {
        name: "stalls",
        metrics: &[
            "smsp__warps_active.sum",
            "smsp__warps_issue_stalled_barrier.sum",
            "smsp__warps_issue_stalled_branch_resolving.sum",
            "smsp__warps_issue_stalled_lg_throttle.sum",
            "smsp__warps_issue_stalled_long_scoreboard.sum",
            "smsp__warps_issue_stalled_membar.sum",
            "smsp__warps_issue_stalled_no_instruction.sum",
            "smsp__warps_issue_stalled_short_scoreboard.sum",
            "smsp__warps_issue_stalled_wait.sum",
        ],
        passes_under_ncu: NcuPasses::Several,
    },
];

/// In a list of metrics, the word `full` stands for those of every preset and of [`ALSO_IN_FULL`]. Under ncu, it means
/// ncu's own set of that name.
const FULL: &str = "full";
const ALSO_IN_FULL: [&str; 24] = [
    "sm__throughput.avg.pct_of_peak_sustained_elapsed",
    "gpu__compute_memory_throughput.avg.pct_of_peak_sustained_elapsed",
    "gpu__dram_throughput.avg.pct_of_peak_sustained_elapsed",
    "l1tex__t_bytes_pipe_lsu_mem_global_op_ld.sum",
    "l1tex__t_bytes_pipe_lsu_mem_global_op_st.sum",
    "l1tex__t_bytes_pipe_lsu_mem_local_op_ld.sum",
    "l1tex__t_bytes_pipe_lsu_mem_local_op_st.sum",
    "lts__t_sectors_op_read.sum",
    "lts__t_sectors_op_write.sum",
    "lts__t_sectors_aperture_device.sum",
    "pcie__read_bytes.sum.peak_sustained_elapsed.per_second",
    "pcie__write_bytes.sum.peak_sustained_elapsed.per_second",
    "nvltx__bytes.sum.peak_sustained_elapsed.per_second",
    "nvlrx__bytes.sum.peak_sustained_elapsed.per_second",
    "sm__warps_launched.sum",
    "sm__warps_active.avg.pct_of_peak_sustained_active",
    "smsp__issue_active.avg.pct_of_peak_sustained_active",
    "smsp__warps_issue_stalled_dispatch_stall.sum",
    "smsp__warps_issue_stalled_drain.sum",
    "smsp__warps_issue_stalled_imc_miss.sum",
    "smsp__warps_issue_stalled_math_pipe_throttle.sum",
    "smsp__warps_issue_stalled_mio_throttle.sum",
    "smsp__warps_issue_stalled_not_selected.sum",
    "smsp__warps_issue_stalled_sleeping.sum",
];

/// The prefixes of metrics that many GPUs lack: NVLink's, and two that are gone from Blackwell on.
const ONLY_ON_SOME_GPUS: [&str; 3] = ["nvl", "lts__t_sectors_aperture_device", "smsp__warps_issue_stalled_imc_miss"];

/// Some chips spell some metrics differently. Each pair is a prefix as the presets have it, and the prefix on those
/// chips.
const OTHER_SPELLINGS: [(&str, &str); 3] = [
    ("dram__bytes_read", "dram__bytes_op_read"),
    ("dram__bytes_write", "dram__bytes_op_write"),
    ("lts__t_sectors_aperture_", "syslts__t_sectors_aperture_"),
];

pub const STALL_PREFIX: &str = "smsp__warps_issue_stalled_";
/// The metric that counts active warps. Reports show each count of stalled warps as a share of it.
pub const ACTIVE_WARPS: &str = "smsp__warps_active.sum";

/// Prefixes of metric expressions, which ncu itself expands into metrics.
pub const EXPRESSIONS: [&str; 5] = ["regex:", "group:", "breakdown:", "pmsampling:", "warpsampling:"];
/// Names with these prefixes are ncu's attributes and derived values, and are no hardware counters.
pub const UNLISTED: [&str; 9] =
    ["launch__", "device__", "profiler__", "derived__", "numa__", "nvlink__", "c2clink__", "sass__", "smsp__pcsamp"];

/// Returns a metric's name without its suffixes: `dram__bytes_read` for `dram__bytes_read.sum.per_second`.
pub fn base(name: &str) -> &str {
    let unit = name.find("__").unwrap_or(0);
    name[unit..].find('.').map_or(name, |dot| &name[..unit + dot])
}

/// Returns `name`, and then any other name that some chips have for the same metric.
pub fn spellings(name: &str) -> impl Iterator<Item = String> {
    let others =
        OTHER_SPELLINGS.iter().filter_map(move |(usual, other)| Some([other, name.strip_prefix(usual)?].concat()));
    std::iter::once(name.to_owned()).chain(others)
}

/// Returns the metric that reports combine with the metric `name`, or `None` if `name` stands alone. If the measured
/// NCCL call's size varies between passes of counter collection, the two must be counted in the same pass.
pub fn companion(name: &str) -> Option<&'static str> {
    match name {
        // NVLink's overhead is all its bytes over its user data. That figure needs both directions in one pass, so it
        // is left out on a GPU that cannot count these two pairs together.
        "nvltx__bytes_data_user.sum" => Some("nvltx__bytes.sum"),
        "nvlrx__bytes_data_user.sum" => Some("nvlrx__bytes.sum"),
        // Reports divide each count of warps stalled for one reason by the count of all active warps, so they need both
        // metrics.
        _ => (name.starts_with(STALL_PREFIX) && name.ends_with(".sum")).then_some(ACTIVE_WARPS),
    }
}

/// Splits a list at commas, spaces and line ends.
pub fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', ' ', '\n']).map(spelling::trim).filter(|word| !word.is_empty())
}

#[derive(Clone, Debug, PartialEq)]
pub struct Wanted {
    pub name: String,
    pub need: Need,
}

/// How much a metric is needed, which decides what happens on a GPU that lacks it. The least need comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    /// A preset asks for the metric in case the GPU has it. It is dropped without a word.
    Optional,
    /// A preset asks for the metric, and is the poorer without it. It is dropped with a warning.
    Expected,
    /// The user has asked for the metric by name. Its lack is an error.
    Named,
}

/// Adds a metric to `list` unless it is there. A metric that is asked for twice keeps the greater need.
pub fn add(list: &mut Vec<Wanted>, name: &str, need: Need) {
    match list.iter_mut().find(|metric| metric.name == name) {
        Some(metric) => metric.need = metric.need.max(need),
        None => list.push(Wanted { name: name.into(), need }),
    }
}

/// Adds the metrics of a preset, `names`, and the [`COMMON`] ones to `list`.
///
/// A metric that only some GPUs have is optional, unless the preset has no others. So `paths` says nothing on a GPU
/// without NVLink, and `nvlink` warns.
pub fn add_preset(list: &mut Vec<Wanted>, names: &[&str]) {
    let is_on_every_gpu = |name: &&str| !ONLY_ON_SOME_GPUS.iter().any(|prefix| name.starts_with(prefix));
    let serves_every_gpu = names.iter().any(is_on_every_gpu);
    for name in COMMON.iter().chain(names) {
        let is_optional = serves_every_gpu && !is_on_every_gpu(name);
        add(list, name, if is_optional { Need::Optional } else { Need::Expected });
    }
}

pub fn dropped_message(names: &[String]) -> String {
    format!("this GPU does not give {}; the rest of the preset is collected", names.join(", "))
}

/// The GPU counters that the job is to collect by itself through CUPTI, as names of counters and of preset lists. The
/// default asks for none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Metrics(Vec<String>);

impl Metrics {
    const MAX_TEXT: usize = 16 << 10;

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the metrics to collect, with each preset replaced by its metrics, and with no repeats.
    pub fn wanted(&self) -> Vec<Wanted> {
        let mut list = Vec::new();
        for word in &self.0 {
            match PRESETS.iter().find(|preset| preset.name == word) {
                Some(preset) => add_preset(&mut list, preset.metrics),
                None if word == FULL => {
                    let of_all_presets = PRESETS.iter().flat_map(|preset| preset.metrics);
                    add_preset(&mut list, &Vec::from_iter(of_all_presets.chain(&ALSO_IN_FULL).copied()));
                }
                None => add(&mut list, word, Need::Named),
            }
        }
        list
    }
}

impl FromStr for Metrics {
    type Err = InputError;

    /// Parses a list of presets and counters, such as `dram,sm__cycles_active.max`.
    fn from_str(text: &str) -> Result<Self, InputError> {
        let names = words(text).map(parse_preset_or_counter).collect::<Result<Vec<_>, _>>().map_err(InputError)?;
        if text.len() > Metrics::MAX_TEXT {
            return Err(InputError("the list of metrics is longer than 16 KiB".into()));
        }
        if names.is_empty() {
            return Err(InputError("no metric is named; try a preset such as dram".into()));
        }
        Ok(Metrics(names))
    }
}

/// Checks that `word` is a preset, or a hardware counter that the job can collect without Nsight Compute. Returns its
/// canonical spelling.
fn parse_preset_or_counter(word: &str) -> Result<String, String> {
    let mut prefixes_of_ncu = EXPRESSIONS.iter().chain(&UNLISTED).chain(&["set:", "section:"]);
    // Without Nsight Compute (ncu), we read GPU counters through CUPTI inside the job. That gives neither ncu's metric
    // expressions nor its derived values. Nor does it give metrics with `sass` in their name, which ncu counts by
    // rewriting the job's kernels.
    if prefixes_of_ncu.any(|prefix| word.starts_with(prefix)) || word.contains("sass") {
        return Err(format!("only `rangeshim ncu` can collect `{word}`"));
    }
    let is_counter = word.contains("__") && word.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
    if is_counter {
        return Ok(word.to_owned());
    }
    let presets: Vec<_> = PRESETS.iter().map(|preset| preset.name).chain([FULL]).collect();
    let preset = presets.iter().find(|preset| preset.eq_ignore_ascii_case(word));
    preset.map(|preset| preset.to_string()).ok_or_else(|| {
        let hint = spelling::suggest(word, &presets);
        format!("`{word}` is not a preset or a counter, and only `rangeshim ncu` has sets and sections; {hint}")
    })
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_named_metric_stays_named_when_a_preset_has_it_too() {
        let metrics: Metrics = "DRAM, dram__bytes_read.sum\r".parse().unwrap();
        assert_eq!(metrics.to_string(), "dram,dram__bytes_read.sum");
        assert!(metrics.wanted().iter().map(|metric| metric.need == Need::Named).eq([false, false, true, false]));
    }

    #[test]
    fn nvlink_is_optional_unless_it_is_asked_for_by_itself() {
        let need = |list: &str| {
            let wanted = list.parse::<Metrics>().unwrap().wanted();
            wanted.iter().find(|metric| metric.name == "nvlrx__bytes_data_user.sum").unwrap().need
        };
        assert_eq!(["paths", "full"].map(need), [Need::Optional; 2]);
        assert_eq!(["nvlink", "paths,nvlink", "nvlink,full"].map(need), [Need::Expected; 3]);
    }

    #[test]
    fn what_only_ncu_has_is_named_as_such() {
        for word in ["launch__grid_size", "smsp__sass_inst_executed.sum", "regex:.*", "SpeedOfLight", "set:basic"] {
            assert!(word.parse::<Metrics>().unwrap_err().0.contains("only `rangeshim ncu`"), "{word}");
        }
        assert!("drma".parse::<Metrics>().unwrap_err().0.contains("did you mean `dram`?"));
    }
}
