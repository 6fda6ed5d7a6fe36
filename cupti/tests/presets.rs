//! Checks the presets of metrics against the real CUPTI's lists for each chip. These tests need no GPU, and
//! `ci/outside` runs them.

use rangeshim_cupti::{Chip, Cupti, Plan};
use rangeshim_protocol::Metrics;
use rangeshim_protocol::metrics::{self, PRESETS};

/// Plans the metrics of `preset` for the chip with this name, using the CUPTI that `ci/outside` has installed.
fn plan(chip: &str, preset: &str) -> (Chip, Plan) {
    let folder = std::env::var_os("CUPTI_13_0").expect("ci/outside sets CUPTI_13_0");
    let chip = Chip::named(Cupti::find(Some(folder.as_ref()), std::iter::empty()).unwrap(), chip);
    let plan = chip.plan(&preset.parse::<Metrics>().unwrap().wanted()).unwrap();
    (chip, plan)
}

#[test]
#[ignore = "needs CUPTI from PyPI"]
fn every_preset_is_whole_on_every_chip_but_for_what_that_does_not_have() {
    let gone_in_blackwell = ["lts__t_sectors_aperture_device.sum", "smsp__warps_issue_stalled_imc_miss.sum"];
    for chip in ["GA100", "GH100", "GB100", "GB110", "GB202"] {
        for preset in PRESETS.iter().map(|preset| preset.name).chain(["full"]) {
            let plan = plan(chip, preset).1;
            for metric in preset.parse::<Metrics>().unwrap().wanted() {
                let lacks_it = (chip == "GB202" && metric.name.starts_with("nvl"))
                    || (chip.starts_with("GB") && gone_in_blackwell.contains(&metric.name.as_str()));
                let is_planned = metrics::spellings(&metric.name).any(|it| plan.metrics.iter().any(|own| own.0 == it));
                assert_eq!(is_planned, !lacks_it, "{} of {preset} on {chip}", metric.name);
            }
            let is_warned_of = (chip, preset) == ("GB202", "nvlink");
            assert_eq!(!plan.dropped.is_empty(), is_warned_of, "{preset} on {chip}: {:?}", plan.dropped);
        }
    }
}

#[test]
#[ignore = "needs CUPTI from PyPI"]
fn paths_takes_two_passes_and_one_of_them_has_all_of_nvlink() {
    for chip_name in ["GA100", "GH100", "GB100"] {
        let (chip, whole) = plan(chip_name, "paths");
        let single = chip.plan_single_passes(&whole).unwrap();
        let of_nvlink = |metrics: &[String]| metrics.iter().filter(|name| name.starts_with("nvl")).count();
        assert_eq!([whole.passes(), single.passes()], [2, 2], "{chip_name}");
        assert!(single.configurations.iter().any(|it| of_nvlink(&it.metrics) == 4), "{chip_name}");
    }
}

#[test]
#[ignore = "needs CUPTI from PyPI"]
fn for_varying_sizes_each_metric_shares_one_pass_with_what_it_is_divided_by() {
    let (chip, whole) = plan("GH100", "full");
    let single = chip.plan_single_passes(&whole).unwrap();
    for configuration in &single.configurations {
        let mut companions = configuration.metrics.iter().filter_map(|name| metrics::companion(name));
        assert!(configuration.passes == 1 && companions.all(|name| configuration.metrics.iter().any(|it| it == name)));
    }
    let left_out: Vec<_> = single.left_out.iter().map(|name| metrics::base(name)).collect();
    assert_eq!(left_out, ["lts__t_sector_hit_rate", "sm__throughput", "gpu__compute_memory_throughput"]);
    assert!(single.passes() <= whole.passes(), "{} against {}", single.passes(), whole.passes());
}
