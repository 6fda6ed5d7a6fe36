//! What a call that is not selected must never do. `scripts/hook_cost.py` counts what it does.

use crate::support::Sandbox;

const CALLS: [&str; 5] = ["allreduce", "grouped", "linked", "resolved", "resolved_ex"];
const SETTINGS: [&str; 6] = [
    "",
    "select=allgather",
    "select=allreduce,size=1GiB..",
    "select=allreduce,size=1GiB.. dir=run",
    "select=allreduce,skip=1000000000 dir=run",
    "select=kernel=gemm* dir=run",
];

fn with_every_call_and_setting(mode: &str, amount: &str) {
    let sandbox = Sandbox::new();
    let program = sandbox.compile_over_nothing("hot_loop.c");
    for (call, settings) in CALLS.iter().flat_map(|call| SETTINGS.map(|settings| (call, settings))) {
        let done = sandbox.finish(sandbox.preloaded(&program, settings).args([call, mode, amount]));
        assert_eq!(done.code, 0, "{call} with `{settings}`: {}", done.err);
    }
}

#[test]
fn it_makes_no_allocation_and_no_system_call() {
    with_every_call_and_setting("sealed", "20000");
}

#[test]
fn it_takes_no_lock_so_a_thread_that_is_stopped_anywhere_holds_up_no_other() {
    with_every_call_and_setting("frozen", "30");
}

#[test]
fn the_seal_does_catch_a_call_that_gets_a_range() {
    let sandbox = Sandbox::new();
    let mut program = sandbox.preloaded(sandbox.compile_over_nothing("hot_loop.c"), "select=allreduce,skip=5000");
    assert!(sandbox.finish(program.args(["allreduce", "sealed", "20000"])).code < 0);
}
