//! A C++ exception or a thread's cancellation can unwind through a hook. The hook then undoes what it had begun.

use rangeshim_protocol::journal::Flags;

use crate::support::{CUDA, Done, NCCL, Sandbox};

fn unwind_from(sandbox: &Sandbox, function: &str, settings: &str) -> Done {
    let program = sandbox.compile("unwinds_from.c", "program", &["-rdynamic", NCCL, CUDA]);
    sandbox.finish(sandbox.preloaded(program, settings).arg(function)).succeeded()
}

#[test]
fn a_range_closes_as_failed() {
    let sandbox = Sandbox::new();
    unwind_from(&sandbox, "cuLaunchKernelEx", "select=send dir=run NSYS_PROFILING_SESSION_ID=1");
    assert_eq!(sandbox.labelled_timeline(0), "< < [ < > ] > > SendRecv gemm gemm");
    assert!(sandbox.journals("run")[0].ranges[0].flags.has(Flags::FAILED));
}

#[test]
fn a_capture_that_never_began_keeps_no_range_from_opening() {
    let sandbox = Sandbox::new();
    let names_read = unwind_from(&sandbox, "cuStreamBeginCapture_v2", "select=send").out;
    assert_eq!((sandbox.timeline(0).as_str(), names_read.as_str()), ("[ SendRecv ] gemm gemm", "0\n"));
}

#[test]
fn a_timed_call_leaves_later_launches_as_cheap_as_before() {
    let names_read = unwind_from(&Sandbox::new(), "cuLaunchKernelEx", "select=count=all time=1 dir=run").out;
    assert_eq!(names_read, "0\n");
}

#[test]
fn a_rank_is_no_longer_shown_as_making_a_communicator() {
    let sandbox = Sandbox::new();
    unwind_from(&sandbox, "ncclCommInitRank", "dir=run");
    assert_eq!(sandbox.journals("run")[0].joining, None);
}
