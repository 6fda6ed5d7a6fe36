//! What a CUDA graph holds counts when it is replayed (rule 5), and a range holds its own node where that is safe.

use rangeshim_protocol::journal::{Flags, Range};

use serde_json::{Value, json};

use crate::counters::{TWO, counted_exactly, counters, occurrences, with_cupti};
use crate::support::{CUDA, JOB, Sandbox, eventually, timeline};

const LAYERS: &str = "capture kernel:a reduce kernel:b reduce kernel:c reduce kernel:d endcapture";

const VLLM: &str = "_ZN4vllm26cross_device_reduce_1stageIfLi2EEEvPNS_8RankDataENS_11RankSignalsEPNS_6SignalEPT_ii";

/// A kernel that is known not to wait for peers.
const COMPUTE: &str = "triton_poi_0";

/// Captures `left` and `right` as parallel branches, between the kernels `a` and `z`.
fn branches(left: &str, right: &str) -> String {
    format!("capture kernel:a stream:1 follow:0 {left} stream:0 {right} follow:1 kernel:z endcapture")
}

fn instantiations(sandbox: &Sandbox, process: u32) -> usize {
    sandbox.trace(process).iter().filter(|line| line.starts_with("instantiate")).count()
}

#[test]
fn a_call_in_a_graph_gets_the_range_that_it_would_without_the_graph() {
    let range_of = |script: &str| {
        let sandbox = Sandbox::new();
        sandbox.job("select=reduce,skip=1 dir=run", script).said_nothing();
        (sandbox.timeline(0), sandbox.journals("run").remove(0).ranges.remove(0))
    };
    for calls in ["reduce", "( gather kernel:inside reduce )"] {
        let work = format!("kernel:a reduce kernel:b {calls} kernel:c");
        let (eager_timeline, eager) = range_of(&work);
        let (timeline, mut range) = range_of(&format!("capture {work} endcapture replay dropgraph"));
        assert!(range.flags.has(Flags::IN_GRAPH));
        range.flags = range.flags.without(Flags::IN_GRAPH);
        // NCCL tells its algorithm only of a call that enters it.
        assert_eq!((timeline, range), (eager_timeline, Range { choice: None, ..eager }));
    }
}

#[test]
fn one_replay_can_have_several_ranges_and_a_span_can_begin_or_end_in_any() {
    let twice = format!("{LAYERS} replay*2 dropgraph");
    let whole = "a Reduce b Reduce c Reduce d";
    for (select, expected) in [
        ("reduce,skip=1,count=3", "a Reduce b [ Reduce ] c [ Reduce ] d a [ Reduce ] b Reduce c Reduce d".into()),
        ("reduce,count=all,every=2", "a [ Reduce ] b Reduce c [ Reduce ] d a Reduce b [ Reduce ] c Reduce d".into()),
        ("reduce,span=2", format!("a [ Reduce b Reduce ] c Reduce d {whole}")),
        ("reduce,skip=2,span=2", "a Reduce b Reduce c [ Reduce d a Reduce ] b Reduce c Reduce d".into()),
        ("kernel=d;reduce;kernel=b", format!("a [ Reduce ] [ b ] Reduce c Reduce [ d ] {whole}")),
        ("reduce,skip=4,whole_graph", format!("{whole} [ {whole} ]")),
    ] {
        assert_eq!(timeline(select, &twice), expected, "{select}");
    }
    let sandbox = Sandbox::new();
    sandbox.job("select=gather+reduce,span=3 dir=run", &format!("{LAYERS} gather replay")).said_nothing();
    assert_eq!(sandbox.timeline(0), "[ Gather a Reduce b Reduce ] c Reduce d");
    let range = sandbox.journals("run").remove(0).ranges.remove(0);
    assert_eq!((range.calls, range.launches), (3, 5));
}

#[test]
fn exchanges_other_providers_early_launches_and_empty_calls_are_cut_out_too() {
    let exchange = "( send:1:0 recv:1:0 send:1:1 recv:1:1 )";
    for (select, work, expected) in [
        ("alltoallv", exchange, "a [ SendRecv ] z"),
        ("provider=vllm", "custom:4", &format!("a [ {VLLM} ] z")),
        ("kernel=b", "early:b early:c", "a [ b ] c z"),
        ("reduce", "alone use:1 reduce", "a [ ] z"),
    ] {
        let sandbox = Sandbox::new();
        sandbox.job(&format!("select={select}"), &format!("capture kernel:a {work} kernel:z endcapture replay"));
        assert_eq!(sandbox.timeline(0), expected, "{select}");
    }
}

#[test]
fn compute_on_a_parallel_branch_runs_outside_the_range() {
    let script = branches("reduce", &format!("kernel:{COMPUTE}")) + " replay";
    assert_eq!(timeline("reduce", &script), format!("a {COMPUTE} [ Reduce ] z"));
    assert_eq!(timeline("kernel=triton*", &script), format!("a [ {COMPUTE} ] Reduce z"));
    assert_eq!(timeline("kernel=z", &(branches("reduce", "gather") + " replay")), "a Reduce Gather [ z ]");
}

#[test]
fn a_graph_that_cannot_be_cut_safely_is_held_whole_and_the_user_is_told_why() {
    let in_a_row = |work: &str| format!("capture {work} reduce endcapture");
    let fed_gemm = branches("reduce", &format!("kernel:{COMPUTE}")).replace("kernel:a", "kernel:kuserbuffers_push");
    for (graph, why) in [
        (branches("reduce", "gather"), "a parallel branch"),
        (branches("reduce", "custom:4"), "a parallel branch"),
        (branches("reduce", "kernel:in_no_table"), "a parallel branch"),
        (fed_gemm, "a parallel branch"),
        (in_a_row("allocate"), "the graph allocates or frees memory"),
        (in_a_row("updatable:a"), "kernels may change the graph's nodes"),
        ("capture reduce endnested".into(), "the graph holds other graphs"),
        (format!("-n 1 -g 2 -t {} meet", in_a_row("")), "the process has several ranks"),
    ] {
        let sandbox = Sandbox::new();
        let done = sandbox.job("select=reduce dir=run", &format!("{graph} replay"));
        done.said_once(&format!("a range of `op=reduce` holds a whole CUDA graph, because {why}"));
        assert!(sandbox.journals("run")[0].ranges[0].flags.has(Flags::GRAPH), "{graph}");
    }
}

#[test]
fn pieces_are_made_once_and_only_on_a_rank_that_needs_them() {
    let sandbox = Sandbox::new();
    sandbox.job("select=reduce,skip=1,every=3,count=all", &format!("{LAYERS} replay*20 dropgraph"));
    assert_eq!([instantiations(&sandbox, 0), instantiations(&sandbox, 1)], [1 + 3, 1]);
}

#[test]
fn a_graph_is_copied_only_if_a_range_can_be_asked_for() {
    // The job's last step fails with the number of graphs that are left, after it has lost its hold on the first.
    let graphs_left = |settings: &str| {
        let script = "-n 1 capture kernel:a reduce endcapture capture endcapture dropgraph";
        let sandbox = Sandbox::new();
        sandbox.finish(sandbox.preloaded(JOB, settings).args(script.split(' '))).err
    };
    for settings in
        ["", "dir=run", "select=reduce time=1 dir=run", "select=reduce,whole_graph", "select=reduce ranks=1"]
    {
        assert!(graphs_left(settings).contains("dropgraph gave 1"), "{settings}");
    }
    for settings in ["select=reduce", "policy=later dir=run"] {
        assert!(graphs_left(settings).contains("dropgraph gave 2"), "{settings}");
    }
    let sandbox = Sandbox::new();
    sandbox.job("dir=run", &format!("{LAYERS} arm:reduce replay")).said_once("was made before this rank was asked");
}

#[test]
fn a_policy_that_comes_after_the_capture_still_gets_one_node() {
    let sandbox = Sandbox::new();
    let script =
        format!("{LAYERS} replay sync 0/say:captured {} dropgraph", "replay sync sleep:5 finish:done ".repeat(2000));
    let job = sandbox.start(sandbox.preloaded(JOB, "policy=later dir=run").args(script.split_whitespace()));
    job.wait_for("captured");
    sandbox.rangeshim("policy set later --select reduce").succeeded();
    eventually(|| sandbox.timeline(0).contains(']'), || "a range".into());
    std::fs::write(sandbox.path("done"), "").unwrap();
    job.wait().succeeded();
    assert!(sandbox.timeline(0).contains("[ Reduce ]"));
}

#[test]
fn changes_of_a_graph_are_repeated_on_its_pieces_or_it_is_held_whole() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("graph_edits.c", "program", &[CUDA, "-rdynamic"]);
    let cut = "before [ chosen ] after";
    let whole = "[ before chosen after ]";
    // Each row has the change, what the kernels print in all replays, the last replay, and a part of the warning.
    for (change, printed, last_replay, warning) in [
        ("cloned", "a b c a b c", cut, ""),
        ("edited", "new c added new c added", "[ chosen ] after after", ""),
        ("edited_later", "a b c a b c", cut, ""),
        ("set", "a b c a b new", cut, ""),
        ("updated", "a b c a new c", cut, ""),
        ("disabled", "a b c b c", "after [ chosen ] after", ""),
        ("toggled", "a b c a c a b c", &format!("] after before after {cut}"), ""),
        ("event", "a b a b", "before [ chosen ]", ""),
        ("reset", "a b c a b c", cut, ""),
        ("removed", "a c a c", "before after before after", "matched nothing"),
        ("replaced", "a new c a new c", "[ before after after ]", "given its node another kernel"),
        ("updated_and_set", "a b c a new newer", whole, "could not be followed"),
        ("disabled_and_updated", "a b c new c", "[ chosen after ]", "could not be followed"),
        ("unordered_event", "a b a b", "[ before chosen ]", "waits for an event that another records"),
        ("busy_event", "a b a b a b", "before [ chosen ]", "was skipped: earlier GPU work had not ended"),
        ("unhooked", "a b c a b c", whole, "can update graphs in ways that are newer"),
        ("from_device", "a b c a b c", whole, "kernels may launch graphs"),
        ("new_flag", "a b c a b c", whole, "a feature of CUDA that is newer"),
        ("no_memory", "a b c a b c", &format!("before chosen after {whole}"), "CUDA gave error 2"),
        ("priorities", "a b c a b c", cut, ""),
    ] {
        let done = sandbox.finish(sandbox.preloaded(&program, "select=kernel=chosen,count=all wait=200ms").arg(change));
        let done = done.succeeded();
        assert_eq!(done.out.trim(), printed, "{change}");
        assert!(sandbox.timeline(0).ends_with(last_replay), "{change}: {}", sandbox.timeline(0));
        assert!(done.err.contains(warning) && done.err.is_empty() == warning.is_empty(), "{change}: {}", done.err);
    }
    let with_priorities = sandbox.trace(0).into_iter().filter(|line| line == "instantiate flags=9");
    assert_eq!(with_priorities.count(), 1 + 3);
}

#[test]
fn a_replay_in_pieces_keeps_its_place_among_launches_on_other_streams() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("graph_edits.c", "program", &[CUDA]);
    // NVTX labels alone make nothing wait for the GPU.
    let done = sandbox.finish(sandbox.preloaded(&program, "select=kernel=chosen,skip=1 marker=nvtx").arg("streams"));
    assert_eq!(done.succeeded().out.trim(), "a b c a b c a b c");
    assert_eq!(sandbox.labelled_timeline(0), "slow chosen slow slow < < chosen > > slow slow chosen slow");
}

#[test]
fn counters_take_their_passes_at_the_nodes_of_one_replay_and_judge_them_as_calls() {
    let read = |script: &str| {
        let sandbox = with_cupti();
        let script = script.replace("reduce", "reduce:256");
        let report = counted_exactly(&sandbox, &format!("--select reduce,skip=1 {TWO} -- JOB {script}"));
        assert_eq!(occurrences(&report), json!([[1, 2]]));
        assert_eq!(sandbox.timeline(0), "a Reduce b [ Reduce ] c [ Reduce ] d");
        report["ranges"][0].clone()
    };
    let range = read(&format!("{LAYERS} replay dropgraph"));
    let eager = read(LAYERS.trim_start_matches("capture").trim_end_matches("endcapture"));
    for key in ["label", "calls", "launches", "kernels", "graph", "size"] {
        assert_eq!(range[key], eager[key], "{key}");
    }
    assert_eq!([&range["in_graph"], &eager["in_graph"]], [true, false]);
    assert_eq!(range["figures"][0], eager["figures"][0]);
    assert!(range["figures"][0]["value"].is_f64(), "{range}");
    assert!(range["figures"][0]["unit"] == "B/B" && range["counters"]["pass_times_ns"][1].is_u64(), "{range}");
}

#[test]
fn a_pass_in_a_graph_awaits_no_peer_and_all_ranks_can_take_one_at_the_same_node() {
    for (ranks, expected) in [("0", json!([[1, 2]])), ("all", json!([[1, 2], [1, 2]]))] {
        let flags = format!("--select reduce,skip=1 --ranks {ranks} {TWO}");
        let report = counters(&with_cupti(), &[], &format!("{flags} -- JOB {LAYERS} replay")).succeeded().json();
        assert_eq!(occurrences(&report), expected);
        // A peer that replays its graph whole never says that it has arrived, and a wait for that lasts a second.
        let pauses = report["ranges"][0]["counters"]["pass_pauses_ns"].as_array().unwrap();
        assert!(pauses.iter().any(|pause| pause.as_u64().unwrap() < 1_000_000_000), "{pauses:?}");
    }
}

#[test]
fn each_passes_over_only_the_calls_that_cannot_be_cut_out() {
    let graph = branches("reduce", "gather").replace("kernel:z", "allreduce");
    let done = counters(&with_cupti(), &[], &format!("--each {TWO} -- JOB {graph} replay*60"));
    assert!(done.err.contains("cannot be cut out of its CUDA graph, because a parallel branch"), "{}", done.err);
    let report = done.json();
    let measured = report["ranges"].as_array().unwrap().iter().filter(|range| range["passes"] == 2);
    assert_eq!(Vec::from_iter(measured.map(|range| &range["op"])), ["allreduce"]);
}

#[test]
fn each_gives_the_calls_of_a_graph_their_own_rows() {
    let graph = "capture allreduce:100 kernel:a allgather:64 kernel:b allreduce:100 ( reduce gather ) endcapture";
    let sandbox = with_cupti();
    let report =
        counters(&sandbox, &[], &format!("--each {TWO} -- JOB {graph} replay*40 dropgraph")).succeeded().json();
    let row = |it: &Value| json!([it["op"], it["calls"], it["launches"], it["counters"]["per_step"], it["in_graph"]]);
    let mut rows = Vec::from_iter(report["ranges"].as_array().unwrap().iter().map(row));
    rows.sort_by_key(Value::to_string);
    let expected = json!([["allgather", 1, 1, 1, true], ["allreduce", 1, 1, 2, true], ["reduce", 2, 1, 1, true]]);
    assert_eq!(Value::from(rows), expected);
}

#[test]
fn whole_graph_brackets_the_chosen_replay() {
    let sandbox = Sandbox::new();
    sandbox
        .job("select=reduce,skip=3,whole_graph dir=run", "reduce capture kernel:gemm reduce:8*2 endcapture replay*3")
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
