//! A program's own `--nnodes`, and the flags that the command which `explain` suggests must keep.

use std::fs;

use crate::explain::{command, with_cupti};
use crate::nodes::ended;
use crate::support::{JOB, Sandbox, fixture};

/// Writes `server.sh`, which is one of two nodes with one rank each. Its last argument is its node's number. The ranks
/// do nothing but compute and reduce, so the next step is always to collect some counters.
fn add_server(sandbox: &Sandbox) {
    let script = format!(
        "RANK=${{@: -1}} exec {} {JOB} 2 $(yes busy:20 allreduce:1000 sync | head -3000)",
        fixture("rank").display()
    );
    fs::write(sandbox.path("server.sh"), script).unwrap();
}

/// Runs `explain` with these `flags` on both nodes, whose lines end in `options` and the node's number. Returns each
/// node's next step for the GPUs' computing.
fn next_commands(sandbox: &Sandbox, flags: &str, options: &str) -> Vec<String> {
    add_server(sandbox);
    let start = |node| {
        let line = format!("explain --for 1s --stop-after --format json --out run {flags} -- bash server.sh {options}");
        sandbox.start(&mut command(sandbox, &format!("{line} {node}")))
    };
    let next = |report: serde_json::Value| {
        assert_eq!(report["ranks"].as_array().unwrap().len(), 2);
        let compute = report["causes"].as_array().unwrap().iter().find(|cause| cause["kind"] == "compute");
        compute.unwrap()["next"].as_str().unwrap().to_owned()
    };
    ended((0..2).map(start).collect()).into_iter().map(|done| next(done.succeeded().json())).collect()
}

#[test]
fn a_servers_own_nnodes_joins_two_commands_and_each_suggests_its_own_nodes_line() {
    let sandbox = with_cupti();
    let out = sandbox.path("run-counters");
    for (node, next) in next_commands(&sandbox, "", "--nnodes 2 --node-rank").iter().enumerate() {
        let ending = format!(" --nodes 2 --out {} -- bash server.sh --nnodes 2 --node-rank {node}", out.display());
        assert!(next.starts_with("rangeshim counters --select ") && next.ends_with(&ending), "{next}");
    }
}

#[test]
fn the_next_command_keeps_the_flags_that_the_job_needs() {
    let sandbox = with_cupti();
    let [cupti, out] = ["lib64", "run-counters"].map(|name| sandbox.path(name).display().to_string());
    let kept = format!(" --comm-kernel 'spin*' --cupti {cupti} --nodes 2 --out {out} -- bash server.sh ");
    for next in next_commands(&sandbox, "--nodes 2 --cupti lib64 --comm-kernel spin*", "") {
        assert!(next.contains(&kept), "{next}");
    }
    assert!(sandbox.rangeshim("report run --format json").out.contains(&kept));
}

#[test]
fn a_server_on_two_nodes_needs_a_shared_out_unless_it_is_profiled_alone() {
    let sandbox = Sandbox::new();
    let job = "JOB reduce sync exit:0 --nnodes 2 --node-rank 0";
    sandbox.rangeshim(&format!("list -- {job}")).failed_with("give each the same --out DIR");
    sandbox.rangeshim(&format!("list --nodes 1 -- {job}")).succeeded();
}
