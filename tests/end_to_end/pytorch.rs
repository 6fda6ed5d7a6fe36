//! Layers, groups and hangs under the real PyTorch, on the CPU. `ci/pytorch` runs these tests once for each version,
//! and puts that in `PYTORCH_PATH`.

use std::cell::RefCell;
use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::support::{CUDA, Done, NCCL, Sandbox, eventually, fixture};

fn packages() -> String {
    std::env::var("PYTORCH_PATH").expect("ci/pytorch sets it")
}

/// Runs `rangeshim` with these `flags` on the function `job` of `pytorch_job.py`.
fn with_pytorch(sandbox: &Sandbox, flags: &str, job: &str) -> Done {
    let mut command = sandbox.rangeshim_command(&format!("{flags} -- python3"));
    command.arg(fixture("pytorch_job.py")).args([CUDA, NCCL, job]).env_remove("NVTX_INJECTION64_PATH");
    sandbox.finish(command.env("PYTHONPATH", packages()).env("GLOO_SOCKET_IFNAME", "lo")).succeeded()
}

/// The value of `key` in each row of `list`, by the size of the row's calls.
fn listed(sandbox: &Sandbox, job: &str, key: &str) -> Value {
    let listing = with_pytorch(sandbox, "list --settle 1h --format json", job).json();
    let rows = listing["collectives"].as_array().unwrap().iter();
    json!(BTreeMap::from_iter(rows.map(|row| (row["size"].to_string(), row[key].clone()))))
}

#[test]
#[ignore = "needs PyTorch"]
fn each_kind_of_label_is_followed_from_its_start_to_its_end() {
    let long = "a label that is too long to lie inside its string: é";
    let expected =
        json!({"1": [long], "2": ["outer"], "3": ["torch nvtx"], "4": ["started"], "5": ["annotated"], "9": []});
    assert_eq!(listed(&Sandbox::new(), "labels", "layers"), expected);
}

#[test]
#[ignore = "needs PyTorch"]
fn nvtxs_package_sees_a_profiler_only_if_layers_are_asked_for_and_its_domains_then_stay_apart() {
    with_pytorch(&Sandbox::new(), "run --time", "asks_for_a_profiler");
    assert_eq!(listed(&Sandbox::new(), "domains", "layers"), json!({"1": ["still open"]}));
}

#[test]
#[ignore = "needs a PyTorch whose FSDP2 runs without a GPU"]
fn fsdp2_has_the_layers_under_which_pytorchs_profiler_has_its_calls() {
    let sandbox = Sandbox::new();
    let out = with_pytorch(&sandbox, "run --select layer=layers.1,size=1,count=all", "fsdp2").out;
    let labels: Vec<String> = serde_json::from_str(out.lines().next().unwrap()).unwrap();
    let expected = Vec::from_iter((0..labels.len()).filter(|at| labels[*at] == "FSDP::all_gather (layers.1)"));
    let ranges = sandbox.rangeshim("report --format json").json()["ranges"].clone();
    let sequences = Vec::from_iter(ranges.as_array().unwrap().iter().map(|range| &range["sequence"]));
    // Each of the four steps gathers the layer in its forward pass, and again in its backward pass.
    assert_eq!((json!(sequences), expected.len()), (json!(expected), 8));
}

#[test]
#[ignore = "needs PyTorch"]
fn a_bucket_of_ddp_has_its_number() {
    let layers = listed(&Sandbox::new(), "ddp", "layers");
    assert_eq!(json!([layers["100"], layers["101"], layers["102"]]), json!([["bucket.0"], ["bucket.1"], ["bucket.2"]]));
}

#[test]
#[ignore = "needs PyTorch"]
fn a_call_that_pytorch_does_not_label_has_its_module() {
    let expected = json!({"1": ["layers.0.linear", "layers.1.linear", "layers.2.linear"]});
    assert_eq!(listed(&Sandbox::new(), "modules", "layers"), expected);
}

#[test]
#[ignore = "needs PyTorch"]
fn a_communicator_has_the_description_of_its_process_group() {
    let sandbox = Sandbox::new();
    let torch = format!("{}/torch", packages().split(':').next().unwrap());
    let mut ask = sandbox.command("python3");
    ask.args(["-c", "import torch; print(int(torch.compiled_with_cxx11_abi()))"]).env("PYTHONPATH", packages());
    let abi = format!("-D_GLIBCXX_USE_CXX11_ABI={}", sandbox.finish(&mut ask).succeeded().out.trim());
    let mut compile = sandbox.command("c++");
    compile.args(["-std=c++20", "-shared", "-fPIC", &abi, "-o", "in_process_group.so", &format!("-I{torch}/include")]);
    compile.arg(fixture("in_process_group.cpp")).args([&format!("-L{torch}/lib"), "-ltorch_cpu", "-lc10"]);
    sandbox.finish(&mut compile).succeeded();

    let expected = json!({"1": null, "2": "mesh_tp", "3": "DATA_PARALLEL_GROUP_WITH_CP", "4": null});
    assert_eq!(listed(&sandbox, "groups", "group"), expected);
    with_pytorch(&sandbox, "run --select group=dp", "groups");
    let range = &sandbox.rangeshim("report --format json").json()["ranges"][0];
    assert_eq!(json!([range["size"], range["sequence"], range["group_purpose"]]), json!([3, 0, "dp"]));
}

/// The status of `pytorch_hangs.py` with these many ranks and this fault of rank 1, once it contains `awaited`.
fn status_of_hang(ranks: u32, fault: &str, awaited: &str) -> String {
    let sandbox = Sandbox::new();
    let meeting = sandbox.path("").file_name().unwrap().to_owned();
    let rank = format!("python3 {} {CUDA} {NCCL} {} {fault}", fixture("pytorch_hangs.py").display(), meeting.display());
    let script = format!("for r in $(seq 0 {}); do RANK=$r WORLD_SIZE={ranks} {rank} & done; wait", ranks - 1);
    let mut command = sandbox.rangeshim_command("run -- sh -c");
    command.arg(script).env("PYTHONPATH", packages()).env("GLOO_SOCKET_IFNAME", "lo");
    let _running = sandbox.start(command.env_remove("NVTX_INJECTION64_PATH"));
    let status = || sandbox.rangeshim("status").out;
    let latest = RefCell::new(String::new());
    let has_the_verdict = || {
        latest.replace(status());
        latest.borrow().contains(awaited)
    };
    eventually(has_the_verdict, || latest.borrow().clone());
    latest.into_inner()
}

/// The file and the number of the line of `pytorch_hangs.py` that ends with this comment.
fn line_of_hang(comment: &str) -> String {
    let script = fixture("pytorch_hangs.py");
    let source = std::fs::read_to_string(&script).unwrap();
    format!("{}:{}", script.display(), 1 + source.lines().position(|line| line.ends_with(comment)).unwrap())
}

#[test]
#[ignore = "needs PyTorch"]
fn a_rank_that_skips_a_gloo_barrier_is_named_with_both_sides_lines_and_no_idle_thread() {
    let status = status_of_hang(3, "skips", "The odd one out is rank 1.");
    let on_host =
        format!("ranks 0,2 are waiting for other ranks on the CPU, at {}.", line_of_hang("waits on the host"));
    let in_nccl = format!("Stack of rank 1, in MainThread:\n  <module> ({})", line_of_hang("waits in NCCL"));
    assert!(status.contains(&on_host) && status.contains(&in_nccl), "{status}");
    assert_eq!(status.matches("Stack of").count(), 2, "{status}");
    assert!(
        status.contains("Idle threads, whose stacks are in --format json: QueueFeederThread (3), write_logs (3)."),
        "{status}"
    );
    status_of_hang(2, "skips", "Nothing tells which side is right.");
}

#[test]
#[ignore = "needs PyTorch"]
fn a_rank_that_keeps_the_others_in_a_gloo_barrier_is_named_although_nobody_waits_in_nccl() {
    let status = status_of_hang(3, "sleeps", "and rank 1 is not there.");
    assert!(
        status.contains(&format!("Stack of rank 1, in MainThread:\n  <module> ({})", line_of_hang("sleeps"))),
        "{status}"
    );
}

#[test]
#[ignore = "needs PyTorch"]
fn the_worker_that_a_culprit_waits_for_is_shown_and_not_its_idle_fellow() {
    let status = status_of_hang(2, "loader", &line_of_hang("reads a sample"));
    let (_, worker) = status.split_once("Stack of rank 1, in its DataLoader's worker (pid ").expect(&status);
    let innermost = format!("__getitem__ ({})", line_of_hang("reads a sample"));
    assert!(worker.lines().nth(1).unwrap().ends_with(&innermost), "{status}");
    assert!(status.starts_with("Missing: rank 1") && !worker.contains("DataLoader's worker"), "{status}");
}

#[test]
#[ignore = "needs PyTorch"]
fn ranks_that_have_yet_to_reach_nccl_have_their_stacks_read_and_are_not_blamed_for_waiting_in_gloo() {
    let late = format!("Stack of rank 1, in MainThread:\n  <module> ({})", line_of_hang("never joins"));
    let status = status_of_hang(3, "late", &late);
    assert!(status.starts_with("Joining: rank"), "{status}");
    let status = status_of_hang(3, "early", "The odd one out is rank 1.");
    assert!(status.starts_with("Cycle: rank 1 is waiting in the making of a communicator"), "{status}");
}

#[test]
#[ignore = "needs a PyTorch whose FSDP2 runs without a GPU"]
fn fsdp2s_hooks_tell_a_layers_backward_all_gather_from_its_forward_one() {
    let sequences = |term: &str| {
        let sandbox = Sandbox::new();
        with_pytorch(&sandbox, &format!("run --select layer=layers.1,size=1,count=all{term}"), "fsdp2");
        let report = sandbox.rangeshim("report --format json").json();
        Vec::from_iter(report["ranges"].as_array().unwrap().iter().map(|range| range["sequence"].as_u64().unwrap()))
    };
    let [all, forward, backward] = ["", ",at=_pre_forward", ",at=_pre_backward"].map(sequences);
    let by_turns = Vec::from_iter(forward.iter().zip(&backward).flat_map(|(first, second)| [*first, *second]));
    assert_eq!((forward.len(), backward.len(), by_turns), (4, 4, all));
}
