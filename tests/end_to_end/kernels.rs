//! `kernel=` and `app` selectors, and an NCCL whose calls cannot be seen.

use rangeshim_protocol::journal::Flags;

use crate::support::{CUDA, REPOSITORY, Sandbox, timeline};

#[test]
fn a_compute_kernel_is_chosen_by_its_mangled_or_its_demangled_name() {
    for glob in ["gemm", "GEMM*", "_Z4gemm*", "gemm<float>", "*mm+other"] {
        let sandbox = Sandbox::new();
        sandbox
            .job(&format!("select=kernel={glob},skip=1 ranks=1 dir=run"), "kernel:_Z4gemmIfEvPT_*2 reduce kernel:relu")
            .said_nothing();
        assert_eq!(sandbox.timeline(1).replace("_Z4gemmIfEvPT_", "gemm"), "gemm [ gemm ] Reduce relu");
        let range = &sandbox.journals("run")[1].ranges[0];
        assert_eq!((range.label(1).as_str(), range.launches, range.calls), ("kernel gemm #1 rank=1", 1, 0));
    }
}

#[test]
fn kernels_need_no_communicator() {
    let sandbox = Sandbox::new();
    sandbox.job("select=kernel=b,span=2 ranks=1", "bare kernel:a kernel:b kernel:c kernel:b kernel:b").said_nothing();
    assert_eq!([sandbox.timeline(0), sandbox.timeline(1)], ["a b c b b", "a [ b c b ] b"]);
}

#[test]
fn except_leaves_kernels_out() {
    assert_eq!(timeline("kernel=*,except=nccl*+a,count=all", "reduce kernel:a kernel:b"), "Reduce a [ b ]");
}

#[test]
fn a_kernel_that_was_passed_by_is_looked_at_again_when_its_handle_or_the_selector_changes() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile_over_nothing("reused_handles.c");
    let done = sandbox.finish(&mut sandbox.preloaded(program, "select=kernel=wanted,count=all")).succeeded();
    assert_eq!(done.out, "3 3 3 3 ");
}

#[test]
fn a_launch_while_another_thread_starts_the_library_counts() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile_over_nothing("launches_during_start.c");
    assert_eq!(sandbox.finish(&mut sandbox.preloaded(program, "select=kernel=wanted,count=all")).succeeded().out, "4");
}

#[test]
fn a_near_name_is_offered_on_any_gpu_of_a_process() {
    for script in ["-e -n 1 -g 2 kernel:gemm", "-e -n 1 bare kernel:gemm device:1 stream:3 kernel:gemm"] {
        Sandbox::new().job("select=kernel=gem ranks=local:1", script).said_once("did you mean `gemm`?");
    }
}

#[test]
fn a_kernel_inside_an_open_group_leaves_the_groups_range_for_its_end() {
    assert_eq!(timeline("reduce;kernel=a", "( reduce kernel:a ) kernel:a"), "a [ Reduce ] [ a ]");
}

/// Rule 4. The stand-in's kernels end only once the whole call has launched, so a stop inside the
/// launch hook would hang, and so would a start at a second launch.
#[test]
fn a_range_at_an_nccl_kernel_opens_only_at_the_calls_first_launch_and_closes_when_it_returns() {
    let both = "init ( reduce use:1 stream:1 gather ) gather";
    assert_eq!(timeline("kernel=*_reduce_*", both), "[ Reduce Gather ] Gather");
    let sandbox = Sandbox::new();
    sandbox.job("select=kernel=*_gather_*", both).said_once("not the first launch of its NCCL call");
    assert_eq!(sandbox.timeline(0), "Reduce Gather [ Gather ]");
    sandbox.job("select=kernel=nccl*", "-b reduce*2").said_once("on a non-blocking communicator do not match");
    assert_eq!(sandbox.timeline(0), "Reduce Reduce");
}

#[test]
fn the_jobs_own_markers_are_held_back_while_a_selection_is_active() {
    let (sandbox, script) = (Sandbox::new(), "start gather reduce stop start gather stop");
    sandbox.job("select=reduce", script).said_once("are held back");
    assert_eq!([sandbox.timeline(0), sandbox.timeline(1)], ["Gather [ Reduce ] Gather", "Gather Reduce Gather"]);
    sandbox.job("select=gather,span=2", script);
    assert_eq!(sandbox.timeline(0), "[ Gather Reduce Gather ]");
    sandbox.job("dir=run", script).said_nothing();
    assert_eq!(sandbox.timeline(1), "[ Gather Reduce ] [ Gather ]");
}

#[test]
fn app_lets_them_through_on_the_chosen_rank_alone() {
    let (sandbox, script) = (Sandbox::new(), "start gather reduce stop stop start start kernel:gemm stop reduce");
    sandbox.job("select=app,count=all ranks=1 dir=run", script).said_nothing();
    assert_eq!(
        [sandbox.timeline(0), sandbox.timeline(1)],
        ["Gather Reduce gemm Reduce", "[ Gather Reduce ] [ gemm ] Reduce"]
    );
    let range = &sandbox.journals("run")[1].ranges[0];
    assert_eq!((range.label(1).as_str(), range.calls, range.launches), ("app #0 rank=1", 2, 2));
    sandbox.job("select=app,skip=1", script);
    assert_eq!(sandbox.labelled_timeline(0), "Gather Reduce < < [ gemm ] > > Reduce");
}

#[test]
fn a_static_nccl_is_recognised_and_other_kernels_can_still_be_profiled() {
    let sandbox = Sandbox::new();
    let nccl = format!("{REPOSITORY}/ctl/standin/nccl.c");
    sandbox.compile("../../ctl/standin/job.c", "static", &[&nccl, CUDA, "-lrt"]);
    let done = sandbox.rangeshim("ncu --ncu FAKE --select reduce -- ./static reduce*2").failed_with("matched nothing");
    assert!(done.err.contains("it is linked statically") && done.err.contains("kernel= still works"), "{}", done.err);

    // The receive is still running at the first gemm, and only its kernel shows that.
    let script = "0/stream:1 0/recv:1:1 0/stream:0 kernel:gemm reduce 1/sync 1/send:1:0 sync kernel:gemm";
    let mut job = sandbox.preloaded(sandbox.path("static"), "select=kernel=gemm+nccl* wait=1s");
    sandbox.finish(job.args(script.split(' '))).succeeded().said_once("linked statically");
    assert_eq!(sandbox.timeline(0), "SendRecv gemm Reduce [ gemm ]");
}

#[test]
fn a_cuda_error_is_not_read_as_a_result_of_nccl() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("launch_fails.c", "program", &["-rdynamic", CUDA]);
    sandbox.finish(&mut sandbox.preloaded(program, "select=kernel=gemm dir=run")).succeeded();
    assert!(sandbox.journals("run")[0].ranges[0].flags.has(Flags::FAILED));
}
