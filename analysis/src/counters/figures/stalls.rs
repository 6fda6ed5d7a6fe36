//! Why a kernel's warps could not issue, as shares of all warps that were resident.

use rangeshim_protocol::metrics::{ACTIVE_WARPS, STALL_PREFIX};

use super::counts::{self, Sample};
use super::{Figure, OF_WARPS, figure};

/// How ncu's sections name a stall, and what that is a share of.
const RATIO_AFFIXES: (&str, &str) = ("smsp__average_warps_issue_stalled_", "_per_issue_active.ratio");
const RATIO_OF_ALL: &str = "smsp__average_warp_latency_per_inst_issued.ratio";

/// Shares that add up to more come from passes that did not do the same.
const MOST_PERCENT: f64 = 115.0;

const WORDS: [(&str, &str); 17] = [
    ("barrier", "waiting at a barrier"),
    ("branch_resolving", "waiting for a branch"),
    ("dispatch_stall", "held by the dispatcher"),
    ("drain", "ended, with writes under way"),
    ("imc_miss", "waiting for constants"),
    ("lg_throttle", "queued for global memory"),
    ("long_scoreboard", "waiting for memory"),
    ("math_pipe_throttle", "queued for arithmetic"),
    ("membar", "waiting at a memory fence"),
    ("mio_throttle", "queued for shared memory"),
    ("no_instruction", "waiting for instructions"),
    ("not_selected", "ready, and not picked"),
    ("selected", "issuing"),
    ("short_scoreboard", "waiting for shared memory"),
    ("sleeping", "asleep"),
    ("tex_throttle", "queued for textures"),
    ("wait", "in a fixed latency"),
];

/// The greatest comes first.
pub fn shares(samples: &[Sample]) -> Vec<Figure> {
    let share = |name: &String| {
        let as_total =
            name.strip_prefix(STALL_PREFIX).and_then(|rest| Some((rest.strip_suffix(".sum")?, ACTIVE_WARPS)));
        let as_ratio = || Some((name.strip_prefix(RATIO_AFFIXES.0)?.strip_suffix(RATIO_AFFIXES.1)?, RATIO_OF_ALL));
        let (reason, whole) = as_total.or_else(as_ratio)?;
        let (part, whole) = counts::pair(samples, name, whole)?;
        let words = WORDS
            .iter()
            .find(|(known, _)| *known == reason)
            .map_or(format!("stalled by {reason}"), |(_, words)| (*words).into());
        Some(figure(&format!("stall_{reason}"), &words, 100.0 * part.value / whole.value, OF_WARPS, [part, whole]))
    };
    let mut shares: Vec<_> =
        samples.iter().flat_map(|sample| &sample.values).filter_map(|(name, _)| share(name)).collect();
    shares.sort_by(|one, other| one.name.cmp(&other.name));
    shares.dedup_by(|one, other| one.name == other.name);
    shares.sort_by(|one, other| other.value.total_cmp(&one.value));
    // Where sizes vary, each share is of a pass of its own, so their sum says nothing.
    let is_sound = samples.len() > 1 || shares.iter().map(|share| share.value).sum::<f64>() <= MOST_PERCENT;
    if is_sound { shares } else { Vec::new() }
}
