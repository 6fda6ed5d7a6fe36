//! What a CUDA graph holds counts when it is replayed (rule 5).

use rangeshim_protocol::journal::Flags;

use crate::support::{Sandbox, timeline};

#[test]
fn the_chosen_replay_is_bracketed_as_a_whole_graph() {
    let sandbox = Sandbox::new();
    sandbox
        .job("select=reduce,skip=3 dir=run", "reduce capture kernel:gemm reduce:8*2 endcapture replay*3")
        .said_nothing();
    assert_eq!(sandbox.timeline(0), "Reduce gemm Reduce Reduce [ gemm Reduce Reduce ] gemm Reduce Reduce");
    let journals = sandbox.journals("run");
    let range = &journals[0].ranges[0];
    assert_eq!(range.label(0), "whole graph with reduce 32B float32 peer=0 comm=0 #3 rank=0");
    assert_eq!(
        (range.flags, range.calls, range.launches, range.kernels.len(), range.sequence),
        (Flags::GRAPH, 2, 3, 2, 3)
    );
    assert_eq!((journals[1].tallies[0].calls, journals[1].captured), (6, 2));
    assert!(sandbox.rangeshim("report run").out.contains("it holds a whole CUDA graph"));
}

#[test]
fn kernels_in_a_graph_count_at_each_replay() {
    assert_eq!(timeline("kernel=gemm,skip=1", "capture kernel:gemm endcapture replay*3"), "gemm [ gemm ] gemm");
    assert_eq!(timeline("kernel=nccl*", "capture ( reduce ) endcapture replay*2"), "[ Reduce ] Reduce");
}

#[test]
fn a_graph_is_followed_through_updates_children_clones_and_other_captures() {
    assert_eq!(
        timeline("gather", "capture reduce endcapture replay capture gather endupdate replay"),
        "Reduce [ Gather ]"
    );
    assert_eq!(timeline("gather", "capture gather endnested replay"), "[ Gather ]");
    assert_eq!(
        timeline("gather", "capture gather endcapture capture replay kernel:more endcapture replay"),
        "[ Gather more ]"
    );
    assert_eq!(
        timeline("gather", "capture gather endcapture capture reduce endcapture replay gather"),
        "Reduce [ Gather ]"
    );
}

#[test]
fn a_span_lists_the_kernels_of_a_graph_inside_it() {
    let sandbox = Sandbox::new();
    sandbox.job("select=reduce,span=2 dir=run", "capture kernel:gemm endcapture reduce replay*2 reduce");
    assert_eq!(sandbox.journals("run")[0].ranges[0].kernels[1].launches, 2);
}

#[test]
fn a_graph_that_is_captured_again_gets_no_range_meanwhile_and_holds_its_calls_once() {
    let sandbox = Sandbox::new();
    sandbox.job("select=reduce,count=all dir=run", "capture reduce recapture reduce endcapture replay*2");
    let journal = sandbox.journals("run").remove(0);
    assert_eq!((journal.logged_calls, journal.captured, journal.ranges.len()), (2, 2, 2));
}
