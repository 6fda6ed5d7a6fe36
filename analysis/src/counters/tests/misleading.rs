//! The figures that are withheld, and the doubt about ncu's instructions. The counts are worked out, and not measured.

use super::traffic::Hop;
use super::*;
use crate::counters::figures::misleading::Distortion;
use crate::job::GpuUse;

/// The names of the figures that have a value, without the rates.
fn shown(judged: &JudgedRange) -> Vec<String> {
    let names = judged.figures.iter().map(|figure| figure.name());
    names.filter(|name| figure(judged, name).is_some() && !name.ends_with("_rate")).collect()
}

fn without_gpudirect_rdma(payload: u64) -> Collective {
    Collective::ring_on_two_nodes(Op::AllReduce, payload, "SIMPLE", Hop::Host)
}

fn with_note(mut range: MeasuredRange, note: RangeNote) -> JudgedRange {
    range.notes.push(note);
    judge(range)
}

const LATE_PEER: RangeNote = RangeNote::PeerCameLate { wait_ns: 1_000_000 };

#[test]
fn a_ring_that_spun_keeps_only_what_polling_cannot_add_to_and_still_has_its_routes() {
    let judged = with_note(without_gpudirect_rdma(64 * MIB).under_counters("full"), LATE_PEER);
    let on_nvlink = ["nvlink_in_bytes_per_byte", "nvlink_out_bytes_per_byte"];
    assert_eq!(shown(&judged), [&on_nvlink[..], &["host_writes_bytes_per_byte", "nvlink_overhead", "sms"]].concat());
    assert_eq!([figure(&judged, "instructions_per_kib"), figure(&judged, "stall_barrier")], [None, None]);
    assert_eq!(rules(&judged)[..2], [Rule::ThroughHostMemory, Rule::GpuToGpu]);
}

#[test]
fn nvls_polls_over_nvlink_so_its_spinning_is_in_that_link_too() {
    let judged = with_note(Collective::nvls(Op::AllGather, 64 * MIB).under_counters("full"), LATE_PEER);
    assert_eq!(shown(&judged), ["host_writes_bytes_per_byte", "sms"]);
    assert_eq!(judged.nvlink, None);
}

#[test]
fn a_small_call_before_a_large_one_loses_the_figures_that_hold_the_large_ones_data() {
    let ring = Collective::ring(Op::AllReduce, MIB, 8, "SIMPLE", &[(Hop::Nvlink, 1.0)]);
    let traffic = Traffic { nvlink_in: ring.traffic.nvlink_in + 32.0, ..ring.traffic };
    let judged = judge(Collective { traffic, time_ns: 100_000, ..ring }.under_counters("full"));
    for name in ["nvlink_in_bytes_per_byte", "nvlink_in_share_of_peak", "nvlink_out_share_of_peak", "dram_rate"] {
        assert_eq!(figure(&judged, name), None, "{name}");
    }
    assert_near(figure(&judged, "nvlink_out_bytes_per_byte"), 1.75);
    assert_eq!(rules(&judged), [Rule::GpuToGpu]);
    assert_eq!(judged.range.notes, [RangeNote::FiguresWithheld(Distortion::OtherCalls)]);
    assert_eq!(judged.nvlink.unwrap().received_user_data, None);
}

#[test]
fn no_path_is_shown_to_run_above_its_peak() {
    let ring = Collective::ring(Op::AllGather, 64 * MIB, 8, "SIMPLE", &[(Hop::Nvlink, 1.0)]);
    let judged = judge(Collective { time_ns: 100_000, ..ring }.under_counters("full"));
    assert_eq!([figure(&judged, "nvlink_out_share_of_peak"), figure(&judged, "nvlink_out_rate")], [None, None]);
    assert_near(figure(&judged, "nvlink_out_bytes_per_byte"), 0.875);
    assert!(!rules(&judged).contains(&Rule::NearPeak));
    assert_eq!(judged.range.notes, [RangeNote::FiguresWithheld(Distortion::OverPeak)]);
}

#[test]
fn polling_over_pcie_is_no_route() {
    let spun = Collective { time_ns: 1_000_000_000, ..without_gpudirect_rdma(4 * MIB) };
    let judged = judge(spun.under_ncu("default"));
    assert_eq!((rules(&judged), judged.flags), (vec![], vec![RangeFlag::Waited]));
}

#[test]
fn a_tiny_payload_has_no_figures_for_each_byte() {
    let has_any = |payload| {
        let judged = judge(without_gpudirect_rdma(payload).under_counters("full"));
        assert_eq!(figure(&judged, "stall_barrier"), Some(40.0));
        shown(&judged).iter().any(|name| name.contains("_per_"))
    };
    assert_eq!([4, 1023, 1024].map(has_any), [false, false, true]);
}

#[test]
fn an_exchange_that_receives_far_more_than_its_payload_keeps_the_figures_of_sending() {
    let note = RangeNote::ReceivedMore { sent: MIB, received: 100 * MIB };
    let mut names = shown(&with_note(without_gpudirect_rdma(MIB).under_counters("full"), note));
    names.retain(|name| name.contains("_per_"));
    assert_eq!(names, ["nvlink_out_bytes_per_byte", "host_writes_bytes_per_byte"]);
}

#[test]
fn counters_gives_no_figures_of_links_that_other_processes_use_meanwhile() {
    let has_links = |range: MeasuredRange, other_processes| {
        let gpu = GpuUse { is_shared: true, other_processes, ..range.gpu };
        let judged = judge(MeasuredRange { gpu, ..range });
        assert_eq!(rules(&judged)[0], Rule::ThroughHostMemory);
        shown(&judged).iter().any(|name| name.starts_with("pcie") || name.starts_with("nvlink"))
    };
    let ring = without_gpudirect_rdma(64 * MIB);
    assert!(!has_links(ring.under_counters("paths"), 3));
    assert!(has_links(ring.under_counters("paths"), 0) && has_links(ring.under_ncu("paths"), 3));
}

#[test]
fn instructions_under_ncu_are_flagged_because_a_short_wait_is_not_seen() {
    let ring = without_gpudirect_rdma(MIB);
    let judged = judge(ring.under_ncu("default"));
    assert_eq!(judged.flags, [RangeFlag::WaitingUnknown]);
    assert_near(figure(&judged, "instructions_per_kib"), 40.96);
    assert_eq!([judge(ring.under_ncu("dram")).flags, judge(ring.under_counters("default")).flags], [[], []]);
}
