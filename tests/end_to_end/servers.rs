//! `explain` on a job that serves requests with a CUDA graph, and on one whose ranks wait in a kernel that is in no
//! table.

use serde_json::{Value, json};

use crate::explain::{command, with_cupti};

/// The report on a job that runs `script` on the real clock, and is watched for `length`.
fn watched(length: &str, script: &str) -> Value {
    let sandbox = with_cupti();
    let arguments = format!("explain --for {length} --stop-after --format json -- JOB {script}");
    sandbox.finish(&mut command(&sandbox, &arguments)).succeeded().json()
}

#[test]
fn a_server_gets_phases_after_its_warm_up_with_idle_time_apart_and_its_late_rank_named() {
    let layers = |count: usize| format!("busy:2 allreduce:{count} ").repeat(4);
    let warm_up = format!("{} allgather:50 sync sleep:20 ", layers(100)).repeat(5);
    let capture = format!("capture {} endcapture sleep:1000", layers(100));
    let request = |at: usize| {
        let decoding = "1/sleep:20 replay allgather:50 sync ".repeat(12);
        format!("1/sleep:20 {} allgather:50 sync {decoding} sleep:300 ", layers(1000 + 100 * at))
    };
    let report = watched("4s", &format!("{warm_up} {capture} {}", String::from_iter((0..30).map(request))));
    let phases = Vec::from_iter(report["phases"].as_array().unwrap().iter().map(|it| json!([it["name"], it["calls"]])));
    assert_eq!(phases, [json!(["graph of 1600B", 5]), json!(["prompts", 5])]);
    let idle = &report["idle"];
    let gap_ms = idle["time_ns"].as_f64().unwrap() / idle["count"].as_f64().unwrap() / 1e6;
    assert!((280.0..360.0).contains(&gap_ms), "{idle}");
    assert_eq!(json!([report["causes"][0]["kind"], report["causes"][0]["ranks"]]), json!(["straggler", [1]]));
    assert_eq!(report["stragglers"][0]["cause"], "host");
}

#[test]
fn a_replicas_time_without_requests_is_no_stall_in_the_steps_of_another() {
    let layers = |on: &[u32], count: usize| {
        String::from_iter(on.iter().map(|rank| format!("{rank}/busy:3 {rank}/custom:{count}:2 ").repeat(4)))
    };
    let all = [0, 1, 2, 3];
    let capture = format!("{} sync capture {} endcapture sleep:1000", layers(&all, 100), layers(&all, 100));
    // Ranks 2 and 3 have no requests for far longer than ranks 0 and 1.
    let request = |at: usize| {
        let prompt = layers(&all, 1000 + 100 * at);
        format!("{prompt} sync {} sleep:200 2/sleep:500 3/sleep:500 ", "replay sync ".repeat(20))
    };
    let report = watched("3s", &format!("-n 4 cut:1:2 {capture} {}", String::from_iter((0..30).map(request))));
    assert!(report["warnings"].to_string().contains("the answer leaves out ranks 2-3"), "{}", report["warnings"]);
    assert_eq!(report["causes"][0]["kind"], "compute");
    assert_eq!(report["step"]["ranks"].as_array().unwrap().len(), 2);
}

#[test]
fn a_kernel_that_waits_and_is_in_no_table_is_named_and_nobody_is_blamed() {
    let step = format!("2/sleep:40 {} allgather:100 sync ", "busy:5 custom:64 ".repeat(4));
    let report = watched("1s", &format!("-n 4 customname:my_spin {}", step.repeat(300)));
    let why = report["stragglers_unknown"].as_str().unwrap();
    assert!(why.starts_with("ranks 0-1,3 wait for others in the kernel my_spin"), "{why}");
    assert_eq!(json!([report["stragglers"], report["pauses"], report["waiting_kernel"]]), json!([[], [], "my_spin"]));
    assert_eq!(json!([report["causes"][0]["kind"], report["causes"][0]["kernel"]]), json!(["unknown", "my_spin"]));
    assert!(report["next"].as_str().unwrap().starts_with("rangeshim explain --comm-kernel my_spin -- "));
}
