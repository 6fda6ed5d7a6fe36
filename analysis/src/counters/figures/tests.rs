use rangeshim_protocol::Choice;

use super::findings::{self, Evidence, MedianPass, Rule};
use super::*;
use crate::counters::LatePeer;

const MIB: f64 = 1048576.0;

fn sample(payload_mib: f64, time_ns: Option<u64>, values: &[(&str, f64)]) -> CountedWork {
    let values = values.iter().map(|(name, value)| ((*name).into(), *value)).collect();
    CountedWork { values, payload: Some((payload_mib * MIB) as u64), time_ns }
}

fn values(samples: &[CountedWork], setting: Setting) -> Vec<(String, f64)> {
    of(samples, &setting).into_iter().map(|figure| (figure.name(), figure.value.unwrap())).collect()
}

fn named(expected: &[(&str, f64)]) -> Vec<(String, f64)> {
    sample(0.0, None, expected).values
}

#[test]
fn bytes_are_given_for_each_byte_of_payload_and_over_the_kernels_time_in_any_chips_spelling() {
    let gpu = GpuLimits { sms: Some(100), dram_bytes_a_second: Some(1_000_000_000_000) };
    let counts = [
        ("dram__bytes_op_read.sum", 4.0 * MIB),
        ("dram__bytes_op_write.sum", 2.0 * MIB),
        ("syslts__t_sectors_aperture_peer.sum", MIB / 32.0),
        ("sm__ctas_launched.sum", 32.0),
    ];
    let figures = of(&[sample(4.0, Some(10_000), &counts)], &Setting { gpu, ranks: Some(2), ..Setting::default() });
    let expected = [
        ("dram_bytes_per_byte", 1.5),
        ("dram_rate", 629.1),
        ("dram_share_of_peak", 62.91),
        ("peer_memory_bytes_per_byte", 0.25),
        ("peer_memory_rate", 104.9),
        ("sms", 16.0),
        ("sms_share", 16.0),
    ];
    assert_eq!(Vec::from_iter(figures.iter().map(|it| (it.name(), it.value.unwrap()))), named(&expected));
    assert_eq!(
        figures[0].from,
        ["dram__bytes_op_read.sum", "dram__bytes_op_write.sum"].map(|it| FigureSource::Metric(it.into()))
    );
}

#[test]
fn a_link_has_a_share_of_its_peak_only_where_the_peak_holds() {
    let counts = [("pcie__read_bytes.sum", 160e3), ("pcie__read_bytes.sum.peak_sustained_elapsed.per_second", 64e9)];
    let share = |has_link_peaks| {
        let figures = of(&[sample(1.0, Some(10_000), &counts)], &Setting { has_link_peaks, ..Setting::default() });
        value(&figures, &FigureSubject::Path(DataPath::PcieIn), Unit::PercentOfPeak)
    };
    assert_eq!([true, false].map(share), [Some(25.0), None]);
}

#[test]
fn where_sizes_vary_each_count_is_divided_by_those_of_its_own_pass() {
    let samples = [
        sample(1.0, None, &[("dram__bytes_read.sum", MIB), ("smsp__warps_active.sum", 100.0)]),
        sample(8.0, None, &[("dram__bytes_write.sum", 4.0 * MIB), ("smsp__warps_issue_stalled_membar.sum", 9.0)]),
        sample(4.0, None, &[("smsp__warps_issue_stalled_barrier.sum", 100.0), ("smsp__warps_active.sum", 400.0)]),
    ];
    assert_eq!(values(&samples, Setting::default()), named(&[("dram_bytes_per_byte", 1.5), ("stall_barrier", 25.0)]));
}

#[test]
fn stalls_are_shares_in_either_of_ncus_forms_unless_they_add_up_to_too_much() {
    let shares = |barrier: f64| {
        let counts = [
            ("smsp__average_warps_issue_stalled_wait_per_issue_active.ratio", 2.0),
            ("smsp__average_warps_issue_stalled_barrier_per_issue_active.ratio", barrier),
            ("smsp__average_warp_latency_per_inst_issued.ratio", 20.0),
        ];
        values(&[sample(1.0, None, &counts)], Setting::default())
    };
    assert_eq!([shares(15.0), shares(90.0)], [named(&[("stall_barrier", 75.0), ("stall_wait", 10.0)]), Vec::new()]);
}

/// For an all-gather of two ranks, which sends half its payload.
fn rules(payload_mib: f64, counts: &[(&str, f64)], evidence: Evidence) -> Vec<Rule> {
    let bytes = (payload_mib * MIB) as u64;
    let evidence = Evidence { payloads: Some((bytes, bytes)), sent_per_byte: Some(0.5), ..evidence };
    let figures = of(&[sample(payload_mib, None, counts)], &Setting::default());
    findings::of(&figures, &evidence).iter().map(|finding| finding.rule).collect()
}

const HOST_WRITES: &str = "lts__t_sectors_aperture_sysmem_op_write.sum";

#[test]
fn the_route_is_told_from_what_was_written() {
    let route = |counts: &[(&str, f64)], holds_all_ranks| {
        rules(8.0, counts, Evidence { holds_all_ranks, ..Evidence::default() })
    };
    assert_eq!(
        route(&[(HOST_WRITES, 4.0 * MIB / 32.0), ("pcie__write_bytes.sum", 5.0 * MIB)], false),
        [Rule::ThroughHostMemory]
    );
    assert_eq!(route(&[("pcie__write_bytes.sum", 5.0 * MIB)], false), [Rule::OverPcie]);
    let nvlink = |total_mib: f64| {
        [
            (HOST_WRITES, 9.0),
            ("nvltx__bytes.sum", total_mib * MIB),
            ("nvltx__bytes_data_user.sum", 4.0 * MIB),
            ("nvlrx__bytes.sum", total_mib * MIB),
            ("nvlrx__bytes_data_user.sum", 4.0 * MIB),
        ]
    };
    assert_eq!(route(&nvlink(5.0), false), [Rule::GpuToGpu]);
    assert_eq!(route(&nvlink(7.0), false), [Rule::GpuToGpu, Rule::NvlinkOverhead]);
    assert_eq!(route(&[(HOST_WRITES, 9.0)], true), [Rule::StayedOnGpu]);
}

#[test]
fn nothing_is_said_that_the_numbers_do_not_carry() {
    let polling = [("lts__t_sectors_aperture_sysmem.sum", 1e7), ("pcie__read_bytes.sum", 1e9), (HOST_WRITES, 9.0)];
    assert_eq!(rules(8.0, &polling, Evidence::default()), []);
    // Its flags alone outweigh so small a payload.
    assert_eq!(
        rules(0.001, &[(HOST_WRITES, 64.0), ("pcie__write_bytes.sum", 9e4)], Evidence::default()),
        [Rule::TooSmall]
    );
    assert_eq!(rules(0.001, &[], Evidence { received: Some(1 << 28), ..Evidence::default() }), []);
    assert_eq!(
        rules(
            8.0,
            &[],
            Evidence {
                choices: vec![&Choice::new("RING", "SIMPLE", 2), &Choice::new("RING", "LL", 2)],
                waiting_pass: Some(MedianPass { time_ns: 100, wait_ns: 50 }),
                ..Evidence::default()
            }
        ),
        []
    );
}

#[test]
fn waiting_comes_first_and_a_rule_that_never_met_hardware_says_so() {
    let choice = Choice::new("RING", "LL", 2);
    let evidence = Evidence {
        choices: vec![&choice],
        waiting_pass: Some(MedianPass { time_ns: 100, wait_ns: 51 }),
        late_peer: Some(LatePeer { rank: 1, late_ns: 200_000 }),
        ..Evidence::default()
    };
    assert_eq!(rules(8.0, &[], evidence), [Rule::MostlyWaited, Rule::LatePeer, Rule::LlFlags]);
    assert!(!Rule::GpuToGpu.has_met_real_hardware() && Rule::LlFlags.has_met_real_hardware());
}
