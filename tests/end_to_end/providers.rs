//! Kernels that communicate and are not NCCL's are operations like any other. The stand-in job's step `custom` launches
//! vLLM's all-reduce, which waits for its peers.

use serde_json::{Value, json};

use crate::counters::{self, TWO};
use crate::explain::{BRIEFLY, command, explained_script, short_script, with_cupti};
use crate::stalls::{ended_for, ended_with};
use crate::support::Sandbox;
use crate::timing::{millis_by_rank, on_virtual_clock, timed_exactly};

fn rows(list: &Value, keys: &[&str]) -> Value {
    list.as_array().unwrap().iter().map(|row| Value::from_iter(keys.iter().map(|key| row[key].clone()))).collect()
}

/// Rank 0's launches and markers, with the stand-in's all-reduce as `custom`.
fn timeline(sandbox: &Sandbox) -> String {
    let short = |word| if str::contains(word, "cross_device_reduce") { "custom" } else { word };
    Vec::from_iter(sandbox.timeline(0).split(' ').map(short)).join(" ")
}

#[test]
fn only_a_selector_with_a_provider_counts_them() {
    let sandbox = Sandbox::new();
    for (select, expected) in [
        ("allreduce,skip=1", "AllReduce custom custom [ AllReduce ]"),
        ("provider=*,allreduce,skip=1", "AllReduce [ custom ] custom AllReduce"),
        ("provider=vllm,size=4KiB,dtype=float32,nranks=2", "AllReduce custom [ custom ] AllReduce"),
        ("kernel=cross*,skip=1", "AllReduce custom [ custom ] AllReduce"),
    ] {
        sandbox.job(&format!("select={select}"), "allreduce custom custom:1024 allreduce").said_nothing();
        assert_eq!(timeline(&sandbox), expected, "{select}");
    }
    sandbox.job("select=kernel=cross*,compute dir=run", "custom").said_once("would hang under kernel replay");
    sandbox.job("select=gather dir=run", "custom").said_once("Only a selector with provider= matches");
    sandbox.job("select=provider=torch", "allreduce").said_once("--comm-kernel names one");
}

#[test]
fn list_gives_each_its_members_and_a_selector_that_picks_it() {
    let sandbox = Sandbox::new();
    let job = format!("JOB -n 4 cut:1:2 cut:2:2 {}", "custom:256:2 custom:512:2 allgather:8 sync ".repeat(12));
    let listing = sandbox.rangeshim(&format!("list --format json -- {job}")).succeeded().json();
    assert_eq!(
        rows(&listing["collectives"], &["provider", "size", "nranks", "members", "members_are_known", "comm"]),
        json!([
            ["vllm", 2048, 2, "0-1", true, null],
            ["vllm", 1024, 2, "0-1", true, null],
            ["nccl", 128, 4, "0-3", true, 0]
        ])
    );
    let step = listing["steps"][0]["selector"].as_str().unwrap();
    let select = listing["collectives"][0]["selector"].as_str().unwrap();
    for (select, size, calls) in [(select, 2048, 1), (step, 1024, 3)] {
        sandbox.rangeshim(&format!("run --select {select} -- {job}")).succeeded();
        let report = sandbox.rangeshim("report --format json").succeeded().json();
        assert_eq!(rows(&report["ranges"], &["provider", "size", "calls"]), json!([["vllm", size, calls]]), "{select}");
    }
}

#[test]
fn their_times_are_split_into_waiting_and_transfer_within_each_set_of_peers() {
    let script = format!("-n 4 cut:1:2 cut:2:2 {}", "1/sleep:5 custom:256:2 sync ".repeat(8));
    let report = timed_exactly(&Sandbox::new(), "", &script);
    assert_eq!(
        rows(&report["timings"], &["provider", "members", "late_rank"]),
        json!([["vllm", "0-1", 1], ["vllm", "2-3", null]])
    );
    assert_eq!(millis_by_rank(&report["timings"][0], "wait_ns"), [5.0, 0.0]);
    assert_eq!(report["warnings"], json!([]));
}

#[test]
fn it_is_said_if_their_peers_are_only_assumed_or_cannot_be_found() {
    let timed =
        |script: &str| timed_exactly(&Sandbox::new(), "--comm-kernel spin", &format!("-n 4 customname:spin {script}"));
    let assumed = timed("cut:1:2 custom*3");
    assert!(assumed["warnings"][0].as_str().unwrap().contains("`spin` does not tell which ranks"), "{assumed}");
    let unequal = timed("custom:4:2 0/custom:4:2 1/custom:4:2");
    assert!(unequal["warnings"][0].as_str().unwrap().contains("cannot be matched across ranks"), "{unequal}");
    assert!(unequal["timings"].as_array().unwrap().iter().all(|timing| timing["transfer_ns"].is_null()));
}

#[test]
fn among_assumed_peers_a_rank_is_called_late_only_if_all_others_wait() {
    let timed = |step: &str| {
        timed_exactly(&Sandbox::new(), "--comm-kernel spin", &format!("-n 4 customname:spin {}", step.repeat(24)))
    };
    let all_wait = timed("1/sleep:5 custom sync ");
    assert_eq!(all_wait["timings"][0]["late_rank"], 1);
    // Ranks 2 and 3 are a pair of their own, in which nobody waits.
    let one_waits = timed("1/sleep:5 custom:4:2 sync ");
    assert_eq!((&one_waits["timings"][0]["late_rank"], &one_waits["stragglers"]), (&Value::Null, &json!([])));
    assert!(one_waits["stragglers_unknown"].as_str().unwrap().contains("not known which ranks that kernel waits for"));
}

#[test]
fn explain_names_the_rank_that_they_wait_for_in_a_graph_too_and_with_no_nccl_call() {
    let layers = "busy:2 custom:256 busy:2 custom:512";
    for (start, forward) in [("bare custom".into(), layers), (format!("capture {layers} endcapture"), "replay")] {
        let steps = short_script(|_| format!("1/sleep:60 {forward} sync"));
        let report = explained_script(&with_cupti(), &format!("{start} {steps}"), &[]);
        assert_eq!(rows(&report["stragglers"], &["rank"]), json!([[1]]), "{forward}");
        assert_eq!(report["step"]["series"][0]["provider"], "vllm");
    }
}

#[test]
fn a_kernel_that_the_user_names_is_explained_too() {
    let sandbox = with_cupti();
    let steps = short_script(|_| "0/sleep:60 busy:2 custom allgather sync".into());
    let arguments =
        format!("explain {BRIEFLY} --comm-kernel my_* --format json -- JOB customname:my_all_reduce {steps}");
    let report = sandbox.finish(&mut on_virtual_clock(&sandbox, command(&sandbox, &arguments))).succeeded().json();
    assert_eq!(rows(&report["stragglers"], &["rank"]), json!([[0]]));
    assert_eq!(rows(&report["step"]["series"], &["provider", "op"])[0], json!(["user", "allreduce"]));
    sandbox.rangeshim("run --comm-kernel * -- JOB").failed_with("matches compute kernels too");
}

#[test]
fn a_collective_on_copy_engines_is_timed_and_its_straggler_is_named() {
    let steps = short_script(|_| "1/sleep:60 busy:2 allgather:100 busy:2 allreduce:1000 sync".into());
    let report = explained_script(&with_cupti(), &steps, &[("STANDIN_COPY_ENGINES", "1")]);
    assert_eq!(rows(&report["stragglers"], &["rank"]), json!([[1]]));
    let gathers = report["timings"].as_array().unwrap().iter().find(|timing| timing["op"] == "allgather").unwrap();
    assert_eq!(gathers["kernels"], json!(["(copy engines)"]));
    assert_eq!(millis_by_rank(gathers, "wait_ns"), [60.0, 0.0]);
}

#[test]
fn counters_take_their_passes_at_one_of_them() {
    let sandbox = counters::with_cupti();
    let arguments = format!("--select provider=vllm,skip=1 {TWO} -- JOB custom*3 allreduce");
    let report = counters::counters(&sandbox, &[], &arguments).succeeded().json();
    assert_eq!(timeline(&sandbox), "custom [ custom ] [ custom ] AllReduce");
    assert_eq!(rows(&report["ranges"], &["provider", "op"]), json!([["vllm", "allreduce"]]));
    assert!(!report["ranges"][0]["flags"].as_array().unwrap().contains(&json!("other_kernels")));
}

#[test]
fn the_rank_that_they_wait_for_is_blamed_for_a_hang() {
    assert_eq!(ended_for("-n 4 custom*3 sync 2/await:never custom"), json!([["missing", [2], [0, 1, 3]]]));
    // The culprit has never launched the kernel, and the other pair has finished its work.
    assert_eq!(ended_for("-n 4 cut:1:2 3/await:never custom:4:2"), json!([["missing", [3], [2]]]));
    // With no launcher and no communicator, only the kernel can number the ranks.
    assert_eq!(ended_for("-e -n 4 bare custom sync 2/await:never custom"), json!([["missing", [2], [0, 1, 3]]]));
    assert_eq!(ended_for("0/custom 0/allreduce 1/allreduce 1/custom"), json!([["cycle", [0, 1], []]]));
}

#[test]
fn ranks_that_may_wait_in_an_unknown_kernel_are_not_blamed() {
    let script = "-n 4 customname:spin allreduce sync 0/await:never 1/await:never custom";
    assert_eq!(ended_for(script), json!([["stuck", [], [2, 3]]]));
    assert_eq!(ended_for("customname:spin allreduce sync 0/exit:0 custom"), json!([["stuck", [], [1]]]));
}

#[test]
fn a_guess_at_a_kernels_peers_blames_no_rank_outside_them() {
    let blamed = |script: &str| ended_with("--comm-kernel spin", &format!("-n 4 customname:spin cut:1:2 {script}"));
    // Ranks 0 and 1 have launched the kernel less often than rank 2, but they are not its peers.
    assert_eq!(blamed("custom:4:2 2/custom:4:2"), json!([["missing", [3], [2]]]));
    let then_all_meet = "custom:4:2 3/await:never 2/custom:4:2 allreduce";
    assert_eq!(blamed(then_all_meet), json!([["missing", [3], [0, 1, 2]]]));
    assert_eq!(blamed("custom 2/await:never custom"), json!([["missing", [2], [0, 1, 3]]]));
}

#[test]
fn a_rank_that_waits_in_an_unknown_kernel_on_another_stream_is_not_blamed() {
    let script = "-n 4 customname:spin allreduce sync 2/await:never 3/stream:1 3/custom:4:2 3/sync allreduce";
    assert_eq!(ended_for(script), json!([["missing", [2], [0, 1]], ["stuck", [], [0, 1, 3]]]));
}

#[test]
fn a_kernel_that_waits_for_a_rank_of_its_pair_does_not_pass_for_slow_work_because_another_pair_has_launched_it() {
    let script =
        "-n 4 stream:1 0/custom:4:2 2/custom:4:2 3/custom:4:2 sleep:100 stream:0 allreduce 1/sync 1/custom:4:2";
    let done = Sandbox::new().job("select=allreduce wait=200ms dir=run", &format!("{script} sync allreduce"));
    done.said_once("was skipped");
}

#[test]
fn a_range_beside_a_kernel_that_waits_for_a_later_launch_does_not_hang_the_job() {
    // Rank 1 comes to the kernel only after the all-reduce, which rank 0 launches after its own kernel.
    let script = "stream:1 0/custom stream:0 allreduce 1/sync 1/custom sync allreduce";
    for (settings, name) in [("dir=run", ""), ("", ""), ("dir=run2", "customname:spin")] {
        let sandbox = Sandbox::new();
        sandbox
            .job(&format!("select=allreduce wait=200ms {settings}"), &format!("{name} {script}"))
            .said_once("was skipped");
        assert!(timeline(&sandbox).ends_with("AllReduce [ AllReduce ]"), "{settings} {name}");
    }
}
