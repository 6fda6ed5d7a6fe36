//! Starting and stopping the profiler wait for the whole GPU (rule 8). The stand-in driver's do too,
//! so each of these jobs hangs if a range opens or closes at the wrong moment.

use rangeshim_protocol::journal::Flags;

use crate::support::Sandbox;

/// Rank 1 sends only after an all-reduce that rank 0 joins after posting its receive.
const POSTED_RECEIVE: &str = "0/stream:1 0/recv:1:1 0/stream:0 allreduce 1/sync 1/send:1:0 sync ";

#[test]
fn a_posted_receive_makes_the_range_go_to_a_later_match() {
    let sandbox = Sandbox::new();
    let done = sandbox.job("select=allreduce wait=1s", &format!("{POSTED_RECEIVE} allreduce"));
    assert_eq!(sandbox.timeline(0), "SendRecv AllReduce [ AllReduce ]");
    done.said_once("was skipped: earlier GPU work had not ended after 1s");
}

#[test]
fn a_posted_receive_is_remembered_however_many_streams_are_used_after_it() {
    let sandbox = Sandbox::new();
    let others: String = (4..128).map(|stream| format!("0/stream:{stream} reduce ")).collect();
    let script = POSTED_RECEIVE.replace("0/stream:0", &format!("{others} 0/stream:0")) + "allreduce";
    sandbox.job("select=allreduce wait=1s", &script).said_once("was skipped");
    assert!(sandbox.timeline(0).ends_with("Reduce AllReduce [ AllReduce ]"));
}

#[test]
fn a_rank_stops_waiting_after_three_waits_in_vain() {
    let sandbox = Sandbox::new();
    // Each further wait would take a second, and the test would run out of time.
    let done = sandbox.job("select=allreduce wait=1s", &POSTED_RECEIVE.repeat(120));
    done.said_once("but none of them could be given a range");
}

#[test]
fn a_range_does_not_end_on_a_lone_receive_that_needs_a_later_call() {
    let sandbox = Sandbox::new();
    sandbox
        .job("select=recv wait=1s dir=run", &format!("{POSTED_RECEIVE} gather"))
        .said_once("stays open past its last selected call");
    assert_eq!(sandbox.timeline(0), "[ SendRecv AllReduce ] Gather");
    assert!(sandbox.journals("run")[0].ranges[0].flags.has(Flags::EXTENDED));
}

#[test]
fn a_range_that_a_slow_peer_kept_open_closes_before_the_next_launch() {
    let sandbox = Sandbox::new();
    let mut job = sandbox.preloaded(crate::support::JOB, "select=reduce wait=10ms");
    let running = sandbox.start(job.args(["1/await:go", "reduce", "gather*4", "0/say:waited", "sync", "scatter"]));
    running.wait_for("waited");
    std::fs::write(sandbox.path("go"), "").unwrap();
    running.wait().succeeded();
    assert_eq!(sandbox.timeline(0), "[ Reduce Gather Gather Gather Gather ] Scatter");
}

#[test]
fn work_that_every_member_has_enqueued_is_waited_for_past_the_timeout() {
    for (select, expected) in [("reduce", "[ Reduce ] Gather"), ("gather", "Reduce [ Gather ]")] {
        let sandbox = Sandbox::new();
        let done = sandbox.job(&format!("select={select} wait=1s dir=run"), "1/busy:3000 reduce gather");
        done.said_once("that work is slow and not stuck");
        assert_eq!(sandbox.timeline(0), expected);
    }
}

#[test]
fn work_that_every_member_has_enqueued_behind_a_call_that_needs_us_is_not() {
    let sandbox = Sandbox::new();
    let crossed = "init 0/reduce use:1 0/stream:1 gather 1/use:0 1/reduce";
    sandbox.job("select=reduce wait=1s dir=run", crossed).said_once("not every rank is known to have enqueued it");
}

#[test]
fn work_that_needs_a_call_of_a_sibling_that_is_held_is_not_taken_for_slow() {
    let sandbox = Sandbox::new();
    let script = "-n 1 -g 2 -t 0/recv:1:1 0/stream:1 0/send:1:1 1/send:1:0 1/recv:1:0";
    let done = sandbox.job("select=send wait=1s dir=run", script).said_once("was skipped");
    assert!(!done.err.contains("slow and not stuck"), "{}", done.err);
}

#[test]
fn a_receive_that_was_posted_before_the_job_armed_is_waited_for() {
    let sandbox = Sandbox::new();
    let script = POSTED_RECEIVE.replace("allreduce", "arm:allreduce allreduce") + "allreduce";
    sandbox.job("wait=1s", &script).said_once("was skipped");
    assert_eq!(sandbox.timeline(0), "SendRecv AllReduce [ AllReduce ]");
}

#[test]
fn a_lone_send_that_ends_by_itself_ends_its_range() {
    let sandbox = Sandbox::new();
    sandbox.job("select=send", "1/sleep:100 0/send:1:1 1/recv:1:0 gather").said_nothing();
    assert_eq!(sandbox.timeline(0), "[ SendRecv ] Gather");
}

/// Rank 0 starts a reduce and then a gather, on two communicators; rank 1 finishes the gather first.
#[test]
fn overlapping_communicators_hang_neither_the_start_nor_the_stop() {
    let crossed = "init 0/reduce use:1 stream:1 gather 1/sync 1/use:0 1/reduce sync use:1 gather";
    for (select, expected) in [("gather", "Reduce Gather [ Gather ]"), ("reduce", "[ Reduce Gather ] Gather")] {
        let sandbox = Sandbox::new();
        sandbox.job(&format!("select={select} wait=1s"), crossed);
        assert_eq!(sandbox.timeline(0), expected);
    }
}

#[test]
fn a_range_that_is_still_open_is_forced_shut_when_the_last_communicator_ends() {
    let sandbox = Sandbox::new();
    sandbox.job("select=recv wait=100ms", "0/recv:1:1 0/abort 0/kernel:late");
    assert_eq!(sandbox.timeline(0), "[ SendRecv ] late");
}

#[test]
fn a_sibling_thread_is_held_before_the_chosen_collective_and_after_it() {
    for select in ["reduce,skip=1,count=2,every=2", "kernel=*_Reduce_*,skip=1,count=2,every=2"] {
        let sandbox = Sandbox::new();
        // The chosen thread dawdles, so its sibling would launch first, and would run on.
        let script = "-n 1 -g 2 -t reduce 1/sleep:100 reduce gather 1/sleep:100 reduce*2 gather";
        sandbox.job(&format!("select={select} ranks=1 dir=run"), script).said_nothing();
        assert_eq!(sandbox.markers(0), ["start gpu=1", "stop gpu=1"].repeat(2));
        let ranges = &sandbox.journals("run")[1].ranges;
        assert!(ranges.iter().map(|range| (range.occurrence, range.launches, range.flags)).eq([1, 3].map(|at| (
            at,
            1,
            Flags::NONE
        ))));
    }
}

#[test]
fn sibling_threads_that_are_all_chosen_open_and_close_together() {
    let sandbox = Sandbox::new();
    sandbox
        .job("select=reduce,skip=1,count=30 ranks=all dir=run", "-n 1 -g 3 -t reduce 1/sleep:50 reduce*40")
        .said_nothing();
    for journal in sandbox.journals("run") {
        assert!(journal.ranges.iter().map(|range| (range.occurrence, range.launches)).eq((1..31).map(|at| (at, 1))));
    }
}

#[test]
fn a_sibling_that_matches_out_of_step_is_let_go() {
    let sandbox = Sandbox::new();
    sandbox.job("select=send wait=100ms", "-n 1 -g 2 -t 1/send:1:0*200 0/recv:1:1*200").said_once("matched nothing");
}

#[test]
fn another_process_is_never_held_back() {
    let sandbox = Sandbox::new();
    let running = sandbox.start(sandbox.preloaded(crate::support::JOB, "select=reduce").args([
        "0/await:go",
        "reduce*3",
        "1/say:ahead",
    ]));
    running.wait_for("ahead");
    std::fs::write(sandbox.path("go"), "").unwrap();
    running.wait().succeeded();
    assert_eq!(sandbox.timeline(0), "[ Reduce ] Reduce Reduce");
}

/// The stand-in driver dies when it is asked about a destroyed stream.
#[test]
fn a_stream_that_was_destroyed_is_not_asked_about() {
    assert_eq!(crate::support::timeline("gather", "reduce sync renew gather"), "Reduce [ Gather ]");
}

#[test]
fn under_ncu_an_nvtx_range_waits_too() {
    let sandbox = Sandbox::new();
    let script = format!("{POSTED_RECEIVE} allreduce");
    sandbox.job("select=allreduce marker=nvtx wait=1s", &script).said_nothing();
    assert_eq!(sandbox.labelled_timeline(0), "SendRecv < < AllReduce > > AllReduce");
    sandbox.job("select=allreduce marker=nvtx wait=1s NV_COMPUTE_PROFILER_PERFWORKS_DIR=/opt", &script);
    assert_eq!(sandbox.labelled_timeline(0), "SendRecv AllReduce < < AllReduce > >");
}
