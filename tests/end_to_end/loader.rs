//! Every route to a hooked function is seen, and every lookup means what it does without us.

use std::collections::BTreeMap;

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
