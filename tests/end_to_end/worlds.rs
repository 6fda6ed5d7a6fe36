//! Run directories with several worlds, whose ranks have equal numbers: launches that work together, restarts, and jobs
//! that have nothing to do with each other.

use std::fs;

use serde_json::{Value, json};

use crate::support::{CUDA, JOB, NCCL, Sandbox, eventually};
use crate::timing::{millis, on_virtual_clock};

#[test]
fn a_wait_is_followed_from_one_world_into_another_that_has_the_same_numbers() {
    let sandbox = Sandbox::new();
    sandbox.compile("two_worlds.c", "two_worlds", &[NCCL, CUDA]);
    let done = sandbox.rangeshim("run --out run --stall-timeout 2s -- ./two_worlds");
    assert_eq!(done.code, 124, "{done:?}");
    let report = sandbox.rangeshim("report run --format json").json();
    let culprit = report["ranks"].as_array().unwrap().iter().find(|rank| rank["pid"] == done.json()).unwrap();
    let world = culprit["world"].as_u64().unwrap();

    let status = sandbox.rangeshim("status run --format json").json();
    assert_eq!(status["worlds"], json!([{"ranks": "0-1", "replaced": false}, {"ranks": "0-1", "replaced": false}]));
    let [verdict] = &status["verdicts"].as_array().unwrap()[..] else { panic!("{status}") };
    let found = ["kind", "world", "culprits", "waiting", "other_worlds"].map(|key| &verdict[key]);
    let others = json!([{"world": 1 - world, "culprits": [], "waiting": [0, 1]}]);
    assert_eq!(json!(found), json!(["missing", world, [1], [0], others]));
}

/// Twelve steps in each of which the host of `rank` is late by `late_ms`.
fn steps_with_a_late_rank(rank: u32, late_ms: u32) -> String {
    format!("allgather:100 sync {rank}/sleep:{late_ms} allreduce:1000 sync ").repeat(12)
}

/// Each straggler's world, its number, and the milliseconds that it costs.
fn stragglers(report: &Value) -> Value {
    report["stragglers"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["world"], it["rank"], millis(&it["cost_ns"])]))
        .collect()
}

#[test]
fn a_restart_that_swaps_the_gpus_hides_no_straggler() {
    let sandbox = Sandbox::new();
    // A rank is late by less than two turns on a shared GPU would take.
    let steps = steps_with_a_late_rank(1, 3);
    let script = format!("{JOB} {steps}; {JOB} bare 0/device:1 1/device:0 stream:4 init {steps}");
    let mut run = on_virtual_clock(&sandbox, sandbox.rangeshim_command("run --time --out run -- sh -c"));
    sandbox.finish(run.arg(script)).succeeded();
    let mut gpus = Vec::from_iter(sandbox.journals("run").iter().map(|it| (it.identity.rank, it.gpu.unwrap())));
    gpus.sort();
    assert_eq!([gpus[0].1, gpus[1].1], [gpus[2].1, gpus[3].1], "each rank has had both GPUs");

    let report = sandbox.rangeshim("report run --format json").succeeded().json();
    assert_eq!(stragglers(&report), json!([[1, 1, 3.0]]));
    assert!(!report.to_string().contains("shared_gpu"), "{report}");
}

#[test]
fn two_live_jobs_with_one_out_are_each_judged_by_themselves() {
    let sandbox = Sandbox::new();
    let start = |rank: u32, late_ms: u32| {
        let steps = steps_with_a_late_rank(rank, late_ms);
        let run = sandbox.rangeshim_command(&format!("run --time --out run -- JOB -n 3 say:ready await:go {steps}"));
        let running = sandbox.start(&mut on_virtual_clock(&sandbox, run));
        eventually(|| running.printed().matches("ready").count() == 3, || running.printed());
        running
    };
    let jobs = [start(1, 30), start(2, 20)];
    fs::write(sandbox.path("go"), "").unwrap();
    for job in jobs {
        job.wait().succeeded();
    }
    let done = sandbox.rangeshim("report run --format json").succeeded().said_once("give each job an --out of its own");
    assert_eq!(stragglers(&done.json()), json!([[0, 1, 30.0], [1, 2, 20.0]]));
}

#[test]
fn a_restart_that_makes_no_call_leaves_the_straggler_of_the_attempt_before_and_the_runs_comparable() {
    let sandbox = Sandbox::new();
    let attempt = format!("{JOB} {}", steps_with_a_late_rank(1, 30));
    for (out, script) in [("once", attempt.clone()), ("restarted", format!("{attempt}; {JOB} sync"))] {
        let run = sandbox.rangeshim_command(&format!("run --time --out {out} -- sh -c"));
        sandbox.finish(on_virtual_clock(&sandbox, run).arg(script)).succeeded();
    }
    assert_eq!(stragglers(&sandbox.rangeshim("report restarted --format json").json()), json!([[0, 1, 30.0]]));
    let compared = sandbox.rangeshim("report restarted --compare once --format json").succeeded().json();
    let rows = compared["rows"].as_array().unwrap();
    assert!(
        !rows.is_empty() && rows.iter().all(|row| row["value"].is_number() && row["other_value"].is_number()),
        "{compared}"
    );
}
