//! Every route to a hooked function is seen, and every lookup means what it does without us.

use std::collections::{BTreeMap, BTreeSet};

use crate::support::{CUDA, Done, JOB, LIBRARY, NCCL, Sandbox};

/// Runs `host.c` without the library and then with it, and expects the same output.
fn host(sandbox: &Sandbox, settings: &str, steps: &str) -> Done {
    let host = sandbox.compile("host.c", "host", &[]);
    let [alone, preloaded] = ["LD_PRELOAD=", settings]
        .map(|settings| sandbox.finish(sandbox.preloaded(&host, settings).args(steps.split_whitespace())).succeeded());
    assert_eq!(preloaded.out, alone.out);
    preloaded
}

#[test]
fn every_route_to_every_launch_function_is_seen_once_and_keeps_its_form() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("launch_routes.c", "routes", &[NCCL, CUDA]);
    sandbox.finish(&mut sandbox.command(&program)).succeeded();
    let launches = || sandbox.trace(0).into_iter().filter(|line| line.starts_with("launch")).collect::<Vec<_>>();
    let alone = launches();
    sandbox.finish(&mut sandbox.preloaded(&program, "select=send,span=2 dir=run")).succeeded().said_nothing();
    assert_eq!(launches(), alone);
    let journals = sandbox.journals("run");
    let seen: BTreeMap<_, _> =
        journals[0].ranges[0].kernels.iter().map(|kernel| (kernel.name.as_str(), kernel.launches)).collect();
    let expected =
        [("linked", 6), ("handle", 6), ("default", 6), ("resolver", 18), ("ncclDevKernel_SendRecv_standin", 2)];
    assert_eq!(seen, expected.into());
}

#[test]
fn nccl_in_local_scope_is_reached() {
    let sandbox = Sandbox::new();
    sandbox.compile("plugin.c", "torch.so", &[NCCL, CUDA]);
    host(&sandbox, "select=send,skip=1", "open:torch.so call:torch.so:begin call:torch.so:step call:torch.so:step")
        .said_nothing();
    assert_eq!(sandbox.timeline(0), "SendRecv [ SendRecv ]");
}

#[test]
fn nccl_that_is_reached_through_a_handle_is_seen_under_any_file_name() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("by_handle.c", "by_handle", &[CUDA]);
    for library in [NCCL.into(), second_nccl(&sandbox)] {
        sandbox.finish(sandbox.preloaded(&program, "select=send,skip=1").arg(library)).succeeded().said_nothing();
        assert_eq!(sandbox.timeline(0).replace("_second", ""), "SendRecv [ SendRecv ]");
    }
}

/// A copy that wheel tools have renamed. Like the first, it dies of a communicator that is not its own.
fn second_nccl(sandbox: &Sandbox) -> std::path::PathBuf {
    sandbox.compile(
        "../../ctl/standin/nccl.c",
        "libnccl-1a2b3c.so.2",
        &["-DCOPY=\"second\"", "-Wl,--hash-style=sysv", "-lrt"],
    )
}

#[test]
fn two_copies_of_nccl_each_get_their_own_calls() {
    let sandbox = Sandbox::new();
    sandbox.compile("plugin.c", "one.so", &[NCCL, CUDA]);
    sandbox.compile("plugin.c", "two.so", &[second_nccl(&sandbox).to_str().unwrap(), CUDA]);
    let steps = "open:one.so call:one.so:begin call:one.so:step open:two.so call:two.so:begin \
                 call:two.so:step call:one.so:step call:two.so:step call:one.so:end call:two.so:end";
    for (settings, expected) in [("", "SendRecv"), ("select=send,skip=2", "[ SendRecv ]")] {
        host(&sandbox, settings, steps).said_nothing();
        assert_eq!(sandbox.timeline(0), format!("SendRecv SendRecv_second {expected} SendRecv_second"));
    }
}

#[test]
fn nccl_may_be_unloaded_and_loaded_again_elsewhere() {
    let sandbox = Sandbox::new();
    sandbox.compile("plugin.c", "torch.so", &[NCCL, CUDA]);
    let once = "open:torch.so call:torch.so:begin call:torch.so:step call:torch.so:end close:torch.so";
    host(&sandbox, "select=send,count=all", &format!("open:{CUDA} {once} {once}")).said_nothing();
    assert_eq!(sandbox.timeline(0), "[ SendRecv ] [ SendRecv ]");
}

/// Hooking `dlopen` would lose the caller's search path.
#[test]
fn a_library_still_finds_its_neighbours_through_its_own_search_path() {
    let sandbox = Sandbox::new();
    std::fs::create_dir(sandbox.path("private")).unwrap();
    sandbox.compile("prober.c", "private/cudnn.so", &["-DLEVEL=2"]);
    sandbox.compile("prober.c", "outer.so", &["-DLEVEL=1", "-Wl,-rpath,$ORIGIN/private"]);
    assert_eq!(host(&sandbox, "", "open:outer.so ask:outer.so:opens:cudnn.so").out, "1 ");
}

#[test]
fn a_deeply_bound_plugin_bypasses_the_hooks_and_works() {
    let sandbox = Sandbox::new();
    sandbox.compile("plugin.c", "deep.so", &[NCCL, CUDA]);
    host(&sandbox, "select=send", "deep:deep.so call:deep.so:begin call:deep.so:step call:deep.so:end");
    assert_eq!(sandbox.timeline(0), "SendRecv");
}

#[test]
fn both_versions_of_dlsym_are_hooked_also_after_a_fork_and_dlvsym_is_not() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("old_dlsym.c", "old_dlsym", &[CUDA]);
    assert_eq!(
        sandbox.finish(&mut sandbox.preloaded(program, "")).succeeded().out,
        "librangeshim.so librangeshim.so libc "
    );
}

#[test]
fn nothing_is_exported_but_the_hooks_and_the_header() {
    let sandbox = Sandbox::new();
    let symbols = sandbox.finish(sandbox.command("nm").args(["-D", "--defined-only", LIBRARY])).succeeded().out;
    let names: Vec<_> = symbols.lines().filter_map(|line| line.rsplit(' ').next()).collect();
    let (of_pytorch, strays): (Vec<&str>, Vec<&str>) = names
        .iter()
        .filter(|name| !["nccl", "cu", "rangeshim_v1_"].iter().any(|prefix| name.starts_with(prefix)))
        .partition(|name| name.starts_with("_ZN"));
    assert_eq!(BTreeSet::from_iter(strays), ["__sysv_signal", "dlsym", "sigaction", "signal"].into());
    let count = |function: &str| of_pytorch.iter().filter(|name| name.contains(function)).count();
    assert_eq!(["record_function_enter_new", "RecordFunction3end", "run_comm_hook", ""].map(count), [2, 1, 1, 4]);
}

#[test]
fn a_lookup_that_would_fail_without_us_still_fails_and_one_that_would_work_still_works() {
    let sandbox = Sandbox::new();
    let probes = ["default", "next", "self"]
        .map(|scope| format!("find:{scope}:ncclAllReduce find:{scope}:cuLaunchKernel"))
        .join(" ");
    let on_handle = "find:libnccl.so.2:ncclAllReduce find:libnccl.so.2:cuLaunchKernel find:libnccl.so.2:cudnnCreate";
    let steps = format!("{probes} open:{NCCL} {probes} {on_handle} global:{NCCL} {probes}");
    let expected = ["missing ".repeat(12), "found missing missing ".into(), "found missing ".repeat(3)].concat();
    assert_eq!(host(&sandbox, "", &steps).said_nothing().out, expected);
}

#[test]
fn rtld_default_and_rtld_next_mean_what_they_do_to_the_caller() {
    let sandbox = Sandbox::new();
    sandbox.compile("prober.c", "inner.so", &["-DLEVEL=2"]);
    sandbox.compile("prober.c", "outer.so", &["-DLEVEL=1", "inner.so", NCCL]);
    sandbox.compile("prober.c", "stranger.so", &["-DLEVEL=3"]);
    let sees = ["outer", "inner", "stranger"]
        .map(|name| format!("ask:{name}.so:sees:ncclGetUniqueId ask:{name}.so:sees:ncclSend"));
    let steps =
        format!("open:outer.so open:stranger.so {} ask:outer.so:next_level ask:outer.so:next_level", sees.join(" "));
    assert_eq!(host(&sandbox, "", &steps).out, "1 1 1 1 0 0 2 2 ");
}

#[test]
fn an_export_with_nothing_behind_it_returns_an_error_code() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("weak.c", "weak", &["-fPIC", "-pie"]);
    let done = sandbox.finish(&mut sandbox.preloaded(program, "select=allreduce")).succeeded();
    assert_eq!(done.said_once("which no loaded library has").out, "5 5 500\n");
}

#[test]
fn behind_a_dlsym_that_goes_straight_to_glibc_the_job_is_unharmed_and_linked_calls_are_seen() {
    let sandbox = Sandbox::new();
    let tool = sandbox.compile("other_tool.c", "tool.so", &["-DHOOKS_DLSYM"]);
    sandbox.job(&format!("select=gather LD_PRELOAD={}:{LIBRARY}", tool.display()), "kernel:gemm gather");
    assert_eq!(sandbox.timeline(0), "gemm [ Gather ]");
}

#[test]
fn another_preloaded_tool_is_called_once_and_makes_no_cycle() {
    for flags in [&[][..], &["-DHOOKS_DLSYM"]] {
        let sandbox = Sandbox::new();
        let tool = sandbox.compile("other_tool.c", "tool.so", flags);
        let mut job =
            sandbox.preloaded(JOB, &format!("select=reduce,span=2 dir=run LD_PRELOAD={LIBRARY}:{}", tool.display()));
        let done = sandbox.finish(job.args(["reduce", "kernel:gemm", "reduce"])).succeeded();
        assert_eq!(done.out, "reduce launch reduce ".repeat(2));
        assert_eq!(done.err.contains("lookup seen"), !flags.is_empty());
        let range = &sandbox.journals("run")[0].ranges[0];
        assert_eq!((range.calls, range.launches), (2, 3));
    }
}

#[test]
fn ncus_library_gets_our_markers_and_is_never_asked_about_a_handle_of_the_wrong_kind() {
    let sandbox = Sandbox::new();
    let tool = sandbox.compile("as_the_driver.c", "tool.so", &[CUDA]);
    let under_ncu = format!("NV_NSIGHT_INJECTION_PORT_BASE=1 LD_PRELOAD={LIBRARY}:{}", tool.display());
    let done = sandbox.job(&format!("select=reduce,span=2 dir=run {under_ncu}"), "reduce kernel:gemm reduce");
    let kernels = sandbox.journals("run").remove(0).ranges.remove(0).kernels;
    assert_eq!(done.out, "start\n");
    assert!(kernels.iter().map(|kernel| &kernel.name).eq(["ncclDevKernel_Reduce_standin", "gemm"]));
}
