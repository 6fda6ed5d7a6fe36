//! The routes that are named, and NVLink's figures. The counts are worked out, and not measured.

use super::traffic::Hop;
use super::*;

const PAYLOAD: u64 = 64 * MIB;
const PROTOCOLS: [&str; 3] = ["SIMPLE", "LL128", "LL"];

fn routes_of(range: MeasuredRange) -> Vec<Rule> {
    use Rule::*;
    let is_a_route =
        |rule: &Rule| matches!(rule, ThroughHostMemory | OverPcie | GpuToGpu | DirectOverPcie | StayedOnGpu);
    rules(&judge(range)).into_iter().filter(is_a_route).collect()
}

/// The findings about routes. `paths` and `full` must give the same ones, under `counters` and under ncu.
#[track_caller]
fn routes(collective: Collective) -> Vec<Rule> {
    let ranges = [collective.under_counters("full"), collective.under_counters("paths"), collective.under_ncu("paths")];
    let [full, others @ ..] = ranges.map(routes_of);
    assert!(others.iter().all(|other| *other == full), "{full:?}, but {others:?} for {collective:?}");
    full
}

fn each_op_and_protocol() -> impl Iterator<Item = (Op, &'static str)> {
    OPS.into_iter().flat_map(|op| PROTOCOLS.map(|protocol| (op, protocol)))
}

#[test]
fn rings_of_8_gpus_use_nvlink_alone_and_their_figures_are_of_user_data() {
    for (op, protocol) in each_op_and_protocol() {
        let ring = Collective::ring(op, PAYLOAD, 8, protocol, &[(Hop::Nvlink, 1.0)]);
        assert_eq!(routes(ring), [Rule::GpuToGpu]);

        let judged = judge(ring.under_counters("paths"));
        let data = if op == Op::AllReduce { 1.75 } else { 0.875 };
        let (with_flags, of_the_protocol) = match protocol {
            "LL" => (2.0, Some(Rule::LlFlags)),
            "LL128" => (1.067, Some(Rule::Ll128Flags)),
            _ => (1.0, None),
        };
        assert_near(figure(&judged, "nvlink_out_bytes_per_byte"), data * with_flags);
        assert_near(figure(&judged, "nvlink_in_bytes_per_byte"), data * with_flags);
        let expected = [Some(Rule::GpuToGpu), of_the_protocol, Some(Rule::NvlinkOverhead)];
        assert_eq!(rules(&judged), Vec::from_iter(expected.into_iter().flatten()));
    }
}

#[test]
fn nvls_is_seen_in_both_directions_and_its_overhead_is_that_of_a_ring() {
    for (op, sent, received) in [(OPS[0], 1.125, 1.125), (OPS[1], 0.125, 1.0), (OPS[2], 1.0, 0.125)] {
        let nvls = Collective::nvls(op, PAYLOAD);
        let judged = judge(nvls.under_counters("full"));
        assert_near(figure(&judged, "nvlink_out_bytes_per_byte"), sent);
        assert_near(figure(&judged, "nvlink_in_bytes_per_byte"), received);
        // The counts have 14% of headers and 80% of answers, however the data is divided between the directions.
        assert_near(figure(&judged, "nvlink_overhead"), 94.0);
        assert_eq!(routes(nvls), [Rule::GpuToGpu]);
    }
}

#[test]
fn an_nvls_all_gather_is_near_the_peak_of_receiving() {
    let at_rate = |bytes_a_ns: u64| {
        let gather = Collective { time_ns: PAYLOAD / bytes_a_ns, ..Collective::nvls(Op::AllGather, PAYLOAD) };
        judge(gather.under_counters("full"))
    };
    // For each byte of payload, 1.24 come in and 0.94 go out, with headers and answers.
    let fast = at_rate(290);
    assert_near(figure(&fast, "nvlink_in_share_of_peak"), 80.0);
    assert_near(figure(&fast, "nvlink_out_share_of_peak"), 60.7);
    assert!(rules(&fast).contains(&Rule::NearPeak) && !rules(&at_rate(230)).contains(&Rule::NearPeak));
}

#[test]
fn a_ring_that_fills_nvlink_with_data_headers_and_answers_is_near_its_peak() {
    let ring = Collective::ring(Op::AllGather, PAYLOAD, 8, "SIMPLE", &[(Hop::Nvlink, 1.0)]);
    let time_ns = (0.875 * 1.94 * PAYLOAD as f64 / (0.95 * 450.0)) as u64;
    let judged = judge(Collective { time_ns, ..ring }.under_counters("full"));
    assert_near(figure(&judged, "nvlink_out_share_of_peak"), 95.0);
    assert!(rules(&judged).contains(&Rule::NearPeak));
}

#[test]
fn what_peers_deliver_for_another_call_is_no_route_and_no_peak() {
    let over_the_network = Collective::ring(Op::AllReduce, 4 * MIB, 2, "SIMPLE", &[(Hop::Rdma, 1.0)]);
    for nvlink_in in [1.0, 8.0] {
        let traffic = Traffic { nvlink_in, ..over_the_network.traffic };
        assert_eq!(routes(Collective { traffic, ..over_the_network }), [Rule::DirectOverPcie]);
    }
    let traffic = Traffic { nvlink_in: 1.0, ..over_the_network.traffic };
    let judged = judge(Collective { traffic, time_ns: 4 * MIB / 330, ..over_the_network }.under_counters("full"));
    assert_near(figure(&judged, "nvlink_in_share_of_peak"), 83.6);
    assert!(!rules(&judged).contains(&Rule::NearPeak));
}

#[test]
fn a_small_nvls_all_gather_is_seen_by_what_it_receives() {
    assert_eq!(routes(Collective::nvls(Op::AllGather, MIB)), [Rule::GpuToGpu]);
}

#[test]
fn only_a_ring_without_flags_that_keeps_to_nvlink_is_compared_with_a_ring() {
    let is_compared = |it: Collective| judge(it.under_counters("paths")).nvlink.unwrap().is_plain_ring;
    let ring = |protocol, hop| Collective::ring(Op::AllGather, PAYLOAD, 8, protocol, &[(hop, 1.0)]);
    assert!(is_compared(ring("SIMPLE", Hop::Nvlink)));
    let on_two_nodes = Collective::ring_on_two_nodes(Op::AllGather, PAYLOAD, "SIMPLE", Hop::Host);
    let others = [ring("LL", Hop::Nvlink), ring("SIMPLE", Hop::Rdma), Collective::nvls(OPS[1], PAYLOAD), on_two_nodes];
    assert_eq!(others.map(is_compared), [false; 4]);
}

#[test]
fn answers_on_nvlink_do_not_pass_for_data() {
    let ring = Collective::ring(Op::AllGather, PAYLOAD, 8, "SIMPLE", &[(Hop::Nvlink, 1.0)]);
    let only_receives = Collective { traffic: Traffic { nvlink_out: 0.0, ..ring.traffic }, ..ring };
    assert_eq!(figure(&judge(only_receives.under_counters("full")), "nvlink_out_bytes_per_byte"), Some(0.0));
}

#[test]
fn two_nodes_without_gpudirect_rdma_are_told_of_host_memory() {
    let rings = each_op_and_protocol().map(|(op, it)| Collective::ring_on_two_nodes(op, PAYLOAD, it, Hop::Host));
    for collective in rings.chain([Collective::nvls_tree(PAYLOAD, Hop::Host)]) {
        assert_eq!(routes(collective), [Rule::ThroughHostMemory, Rule::GpuToGpu], "{collective:?}");
    }
}

#[test]
fn two_nodes_with_gpudirect_rdma_use_host_memory_only_under_ll() {
    for (op, protocol) in each_op_and_protocol() {
        // The longer a kernel runs, the more it polls the host. This one moves its payload at 100 GB/s.
        let ring = Collective::ring_on_two_nodes(op, PAYLOAD, protocol, Hop::Rdma);
        let expected = match protocol {
            "LL" => [Rule::ThroughHostMemory, Rule::GpuToGpu],
            _ => [Rule::GpuToGpu, Rule::DirectOverPcie],
        };
        assert_eq!(routes(Collective { time_ns: PAYLOAD / 100, ..ring }), expected, "{ring:?}");
    }
    let tree = Collective { time_ns: PAYLOAD / 100, ..Collective::nvls_tree(PAYLOAD, Hop::Rdma) };
    assert_eq!(routes(tree), [Rule::GpuToGpu, Rule::DirectOverPcie]);
}

#[test]
fn one_rank_on_each_node_is_sent_to_paths_and_paths_names_the_route() {
    for (op, protocol) in each_op_and_protocol() {
        for hop in [Hop::Host, Hop::Rdma] {
            let ring = Collective::ring(op, PAYLOAD, 2, protocol, &[(hop, 1.0)]);
            assert_eq!(rules(&judge(ring.under_ncu("default")))[0], Rule::OverPcie);
            let is_direct = matches!(hop, Hop::Rdma) && protocol != "LL";
            assert_eq!(routes(ring), [if is_direct { Rule::DirectOverPcie } else { Rule::ThroughHostMemory }]);
        }
    }
}

#[test]
fn peers_on_pcie_are_direct_whether_or_not_l2_counts_their_memory() {
    let ring = Collective::ring(Op::AllGather, PAYLOAD, 8, "SIMPLE", &[(Hop::PciePeer, 1.0)]);
    assert_eq!(routes(ring), [Rule::DirectOverPcie]);

    let mut range = ring.under_ncu("paths");
    let peer_sectors = range.metrics.iter_mut().find(|metric| metric.name.contains("aperture_peer")).unwrap();
    peer_sectors.value = (PAYLOAD / 32).into();
    assert_eq!(rules(&judge(range)), [Rule::GpuToGpu, Rule::DirectOverPcie]);
}

#[test]
fn requests_to_read_host_memory_do_not_pass_for_gpudirect_rdma() {
    // In a node with one network card and no GPUDirect RDMA, this is the GPU by which every ring enters.
    let traffic = Traffic { host_reads: 0.9375, nvlink_out: 0.9375, polls_the_host: true, ..Traffic::default() };
    let entrance = Collective { traffic, ..Collective::ring_on_two_nodes(OPS[1], PAYLOAD, "SIMPLE", Hop::Host) };
    assert_eq!(routes_of(entrance.under_counters("paths")), [Rule::ThroughHostMemory, Rule::GpuToGpu]);
    assert_eq!(routes_of(entrance.under_ncu("paths")), [Rule::GpuToGpu]);

    // ncu counts PCIe in another launch of the job than L2, and in that launch the kernel may poll for far longer.
    let mut range = entrance.under_ncu("paths");
    range.metrics.iter_mut().find(|it| it.name == "pcie__write_bytes.sum").unwrap().value = (20 * PAYLOAD).into();
    assert!(!rules(&judge(range)).contains(&Rule::DirectOverPcie));
}

#[test]
fn a_gpu_that_receives_through_host_memory_and_sends_to_a_peer_on_pcie_has_both_routes() {
    let traffic = Traffic { host_reads: 0.75, device_out: 0.75, polls_the_host: true, ..Traffic::default() };
    let mixed = Collective { traffic, ..Collective::ring(Op::AllGather, PAYLOAD, 4, "SIMPLE", &[]) };
    assert_eq!(routes_of(mixed.under_counters("paths")), [Rule::ThroughHostMemory, Rule::DirectOverPcie]);
}

#[test]
fn a_small_part_through_host_memory_does_not_hide_the_rest() {
    let ring = Collective::ring(Op::AllGather, PAYLOAD, 4, "SIMPLE", &[(Hop::Host, 0.05), (Hop::Rdma, 0.95)]);
    assert_eq!(routes(ring), [Rule::ThroughHostMemory, Rule::DirectOverPcie]);
}

#[test]
fn polling_for_a_slow_network_or_a_large_copy_does_not_pass_for_host_memory() {
    let ring = Collective::ring(Op::AllGather, PAYLOAD, 2, "SIMPLE", &[(Hop::Rdma, 1.0)]);
    let slow = (20..30).map(|power| Collective { time_ns: 1 << power, ..ring });
    let beside_a_copy = Collective { traffic: Traffic { host_reads: 10.0, ..ring.traffic }, ..ring };
    let under_ll128 = Collective { protocol: "LL128", traffic: Traffic { host_reads: 0.5, ..ring.traffic }, ..ring };
    for collective in slow.chain([beside_a_copy, under_ll128]) {
        assert!(!routes_of(collective.under_counters("paths")).contains(&Rule::ThroughHostMemory), "{collective:?}");
    }
}

#[test]
fn flags_and_the_launch_do_not_pass_for_a_route_at_any_size() {
    for payload in (10..30).map(|power| 1 << power) {
        let found = routes(Collective::ring(Op::AllReduce, payload, 8, "SIMPLE", &[(Hop::Nvlink, 1.0)]));
        assert_eq!(found, Vec::from_iter((payload >= 64 << 10).then_some(Rule::GpuToGpu)), "{payload}");
    }
}

#[test]
fn a_symmetric_kernel_has_the_flags_of_ll_only_if_its_name_says_so() {
    let has_flags = |algorithm| {
        let symmetric = Collective { algorithm, protocol: "", ..Collective::nvls(Op::AllReduce, MIB) };
        rules(&judge(symmetric.under_ncu("default"))).contains(&Rule::LlFlags)
    };
    assert_eq!(["AGxLL_R", "AGxLLMC_R", "LL", "LLMC"].map(has_flags), [true; 4]);
    assert_eq!(["RSxLDMC_AGxSTMC", "RailA2A_LsaLD", "ST"].map(has_flags), [false; 3]);
}
