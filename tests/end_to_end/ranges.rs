//! Which calls get a range, and that the range holds their GPU work (rules 3, 4, 5 and 9).

use rangeshim_protocol::Op;
use rangeshim_protocol::journal::{Flags, RangeState};

use crate::support::{Sandbox, timeline};

/// The stand-in's kernels end only after NCCL's launch has returned, so this also shows that no
/// launch hook waits (rule 4).
#[test]
fn the_chosen_call_is_labelled_and_bracketed_on_the_chosen_rank_alone() {
    let sandbox = Sandbox::new();
    sandbox.job("select=op=reduce_scatter,skip=1", "reducescatter:256 allgather reducescatter:256*2").said_nothing();
    assert_eq!(sandbox.labelled_timeline(0), "ReduceScatter AllGather < < [ ReduceScatter ] > > ReduceScatter");
    assert_eq!(sandbox.labelled_timeline(1), "ReduceScatter AllGather ReduceScatter ReduceScatter");
    let pushes: Vec<_> = sandbox.trace(0).into_iter().filter(|line| line.starts_with("push")).collect();
    assert_eq!(pushes, ["push rangeshim", "push reducescatter 2KiB float32 comm=0 #1 rank=0"]);
}

#[test]
fn each_marker_does_only_its_part() {
    for (marker, expected) in [("profiler", "[ AllReduce ]"), ("nvtx", "< < AllReduce > >"), ("none", "AllReduce")] {
        let sandbox = Sandbox::new();
        sandbox.job(&format!("select=allreduce marker={marker} dir=run"), "allreduce");
        assert_eq!(sandbox.labelled_timeline(0), expected);
        assert_eq!(sandbox.journals("run")[0].ranges[0].launches, 1);
    }
}

#[test]
fn every_entry_point_of_the_table_is_hooked_counted_once_and_forwarded_unchanged() {
    let entry_points = Op::ALL.iter().flat_map(|op| op.entry_points().iter().map(move |name| (*op, name)));
    let calls: Vec<_> = entry_points.map(|(op, name)| (op, format!("{}:8:1", name[4..].to_lowercase()))).collect();
    let script = calls.iter().map(|(op, step)| match op {
        Op::Send => format!("0/{step} 1/recv:8:0"),
        Op::Recv => format!("0/{step} 1/send:8:0"),
        _ => step.clone(),
    });
    let (sandbox, script) = (Sandbox::new(), script.collect::<Vec<_>>().join(" "));
    let received = || sandbox.trace(0).into_iter().filter(|line| line.starts_with("call ")).collect::<Vec<_>>();
    sandbox.job("LD_PRELOAD=", &script);
    let plain = received();
    sandbox.job("select=count=all dir=run", &script).said_once("no kernel was launched");
    assert_eq!(received(), plain);
    assert_eq!(plain.len(), calls.len());

    let ranges = &sandbox.journals("run")[0].ranges;
    assert!(ranges.iter().map(|range| range.call().unwrap().op).eq(calls.iter().map(|(op, _)| *op)));
    for range in ranges {
        let (size, peer) = match range.call().unwrap().op {
            Op::AllReduce => (32, None),
            Op::AllGather | Op::ReduceScatter | Op::AllToAll => (64, None),
            Op::Gather | Op::Scatter => (64, Some(1)),
            Op::Broadcast | Op::Reduce | Op::Send | Op::Recv | Op::PutSignal => (32, Some(1)),
            Op::Signal => (0, Some(1)),
            Op::WaitSignal => (0, None),
            Op::AllToAllV | Op::Barrier | Op::Collective => unreachable!("it has no entry point"),
        };
        assert_eq!(
            (range.call().unwrap().size, range.call().unwrap().peer, range.calls),
            (Some(size), peer, 1),
            "{range:?}"
        );
    }
}

#[test]
fn a_grouped_call_is_bracketed_at_the_outermost_group_end() {
    let sandbox = Sandbox::new();
    sandbox.job("select=allgather dir=run", "( ) ( allreduce ( allgather ) kernel:early broadcast ) reduce");
    assert_eq!(sandbox.timeline(0), "early [ AllReduce ] Reduce");
    let range = &sandbox.journals("run")[0].ranges[0];
    assert_eq!(
        (range.flags, range.calls, range.call().unwrap().op),
        (Flags::GROUPED.with(Flags::FIRST_USE), 3, Op::AllGather)
    );
}

#[test]
fn matches_in_one_group_share_a_range_and_the_count_is_still_met() {
    let timeline = timeline("allreduce,count=2", "( allreduce*3 ) allreduce*2");
    assert_eq!(timeline, "[ AllReduce ] [ AllReduce ] AllReduce");
}

#[test]
fn a_simulated_group_launches_nothing_so_the_next_match_gets_the_range() {
    assert_eq!(timeline("allreduce", "( allreduce simulate reduce allreduce"), "Reduce [ AllReduce ]");
}

#[test]
fn filters_pick_by_size_peer_and_communicator() {
    assert_eq!(timeline("size=1K..", "reduce:255 gather:128"), "Reduce [ Gather ]");
    assert_eq!(timeline("peer=1", "reduce:1:0 allreduce gather:1:1"), "Reduce AllReduce [ Gather ]");
    assert_eq!(timeline("comm=1", "init reduce use:1 gather"), "Reduce [ Gather ]");
    assert_eq!(timeline("nranks=2", "-n 4 split:2 reduce use:1 gather"), "Reduce [ Gather ]");
}

#[test]
fn a_span_holds_everything_between_its_matches_and_ranges_never_overlap() {
    let script = "reduce kernel:gemm gather reduce reduce gather reduce gather";
    assert_eq!(
        timeline("reduce,span=2,count=2", script),
        "[ Reduce gemm Gather Reduce ] [ Reduce Gather Reduce ] Gather"
    );
    assert_eq!(
        timeline("reduce,span=2;gather", script),
        "[ Reduce gemm Gather Reduce ] Reduce [ Gather ] Reduce Gather"
    );
}

#[test]
fn a_span_may_end_on_another_thread_unless_nvtx_alone_marks_it() {
    let sandbox = Sandbox::new();
    sandbox.job("select=reduce,span=2", "reduce ~reduce gather");
    assert_eq!(sandbox.labelled_timeline(0), "< < [ Reduce > > Reduce ] Gather");
    sandbox.job("select=reduce,span=2 marker=nvtx dir=run", "reduce ~reduce gather scatter");
    assert_eq!(sandbox.labelled_timeline(0), "< < Reduce Reduce > > Gather Scatter");
    assert!(sandbox.journals("run")[0].ranges[0].flags.has(Flags::EXTENDED));
}

#[test]
fn a_span_that_cannot_finish_says_so() {
    let sandbox = Sandbox::new();
    sandbox
        .job("select=reduce,span=9 dir=destroyed", "reduce*2 destroy kernel:late")
        .said_once("ends before its last selected call");
    assert_eq!(sandbox.timeline(0), "[ Reduce Reduce ] late");
    assert!(sandbox.journals("destroyed")[0].ranges[0].flags.has(Flags::CUT_SHORT));
    sandbox.job("select=reduce,span=9 dir=exited", "reduce*2").said_once("the job ended inside the range");
    assert_eq!(sandbox.journals("exited")[0].ranges[0].state, RangeState::Open);
}

#[test]
fn the_range_is_on_the_context_of_the_call_and_the_callers_own_comes_back() {
    for script in
        ["~reduce", "device:5 reduce expectdevice:5", "stream:3 ~reduce", "stream:3 device:5 reduce expectdevice:5"]
    {
        let sandbox = Sandbox::new();
        sandbox.job("select=reduce ranks=1 dir=run", script).said_nothing();
        assert_eq!(sandbox.markers(1), ["start gpu=1", "stop gpu=1"], "{script}");
        assert_eq!(sandbox.journals("run")[1].ranges[0].launches, 1);
    }
}

#[test]
fn a_call_that_nccl_refuses_keeps_its_error_and_its_range_is_closed_and_flagged() {
    let sandbox = Sandbox::new();
    sandbox.job("select=reduce dir=run", "refused gather");
    assert_eq!(sandbox.timeline(0), "[ ] Gather");
    assert!(sandbox.journals("run")[0].ranges[0].flags.has(Flags::FAILED));
}

/// The stand-in driver fails a capture during which the profiler was started or stopped.
#[test]
fn nothing_is_marked_while_any_stream_captures() {
    assert_eq!(timeline("reduce", "capture reduce endcapture gather reduce"), "Gather [ Reduce ]");
    assert_eq!(timeline("reduce", "capture stream:1 reduce stream:0 endcapture reduce"), "Reduce [ Reduce ]");
    let closing = "reduce capture stream:1 reduce kernel:more stream:0 endcapture gather";
    assert_eq!(timeline("reduce,span=2", closing), "[ Reduce Reduce more ] Gather");
}

/// The stand-in launches 20 ms after the call, and dies if two polls overlap; the job's watchdog
/// polls all the time.
#[test]
fn on_a_non_blocking_communicator_the_range_closes_only_after_the_launch() {
    let sandbox = Sandbox::new();
    sandbox.job("select=reduce,count=20", &format!("-b {} gather", "( reduce ) ".repeat(20))).said_nothing();
    assert_eq!(sandbox.timeline(0), "[ Reduce ] ".repeat(20) + "Gather");
    sandbox.job("select=comm=1 marker=nvtx dir=run", "-b split:1 gather use:1 ( reduce ) scatter").said_nothing();
    assert_eq!(sandbox.labelled_timeline(0), "Gather < < Reduce > > Scatter");
    assert_eq!(sandbox.journals("run")[0].ranges[0].launches, 1);
}

#[test]
fn a_watchdog_that_polls_all_the_time_does_not_keep_a_range_from_opening_or_closing() {
    assert_eq!(timeline("reduce,count=all", "-b gather ( reduce ) ( reduce )"), "Gather [ Reduce ] [ Reduce ]");
}

#[test]
fn our_polls_do_not_overlap_those_that_nccl_makes_on_another_thread() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("polling_threads.c", "polling", &[crate::support::NCCL, crate::support::CUDA]);
    sandbox.finish(&mut sandbox.preloaded(program, "select=send,count=all")).succeeded();
    assert_eq!(sandbox.timeline(0).matches("[ SendRecv ]").count(), 30);
}

#[test]
fn silence_is_explained() {
    let sandbox = Sandbox::new();
    for (settings, script, reason) in [
        (
            "select=send",
            "allreduce:256*3 ( allreduce )",
            "matched nothing on rank 0: it ran allreduce comm=0 (4 calls)",
        ),
        ("select=send dir=kept", "allreduce:256*3", "on rank 0: it ran allreduce 1KiB float32 comm=0 (3 calls)"),
        ("select=allreduce,size=1", "allreduce:256*3", "on rank 0: it ran allreduce 1KiB float32 comm=0 (3 calls)"),
        ("select=send", "reduce destroy 0/kill 1/await:never", "matched nothing on rank 0"),
        ("select=reduce,skip=5", "reduce*3", "matched only 3 calls on rank 0, and skips them all; use skip=2"),
        ("select=reduce,count=5", "reduce*3", "made only 3 of 5 ranges"),
        ("select=reduce", "-n 1", "Every communicator had one rank"),
        ("select=reduce", "capture reduce endcapture", "1 call was captured into CUDA graphs"),
        ("select=kernel=gemm", "kernel:sgemm_nt", "a glob must match a whole name; did you mean `sgemm_nt`?"),
        ("select=kernel=softmax", "kernel:relu reduce", "its kernels include ncclDevKernel_Reduce_standin, relu"),
        ("select=reduce", "alone use:1 reduce", "no kernel was launched in a range of `op=reduce`"),
        ("select=app", "reduce", "the job never called cudaProfilerStart"),
        ("select=reduce ranks=2-3", "reduce", "the chosen ranks are 2-3, but the job's world size is 2"),
    ] {
        sandbox.finish(sandbox.preloaded(crate::support::JOB, settings).args(script.split(' '))).said_once(reason);
    }
    sandbox.job("select=send log=off", "reduce").said_nothing();
}

#[test]
fn a_lower_skip_is_advised_only_once_the_job_is_over() {
    let sandbox = Sandbox::new();
    let line = "run --select reduce,skip=5 --out run -- JOB reduce*3 meet say:paused await:end";
    let running = sandbox.start(&mut sandbox.rangeshim_command(line));
    running.wait_for("paused");
    sandbox.rangeshim("report run").said_once("has matched 3 calls on rank 0 so far, and is still skipping");
    std::fs::write(sandbox.path("end"), "").unwrap();
    running.wait();
    sandbox.rangeshim("report run").said_once("use skip=2 or less");
}
