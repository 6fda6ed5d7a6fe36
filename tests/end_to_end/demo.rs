//! `rangeshim demo` without a GPU: `explain` finds the planted slow rank, and then a range is made.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::support::{RANGESHIM, Sandbox};

/// Runs the demo with these `variables`, checks that `explain` has found rank 1, and returns what was printed.
fn demo_that_finds_rank_1(sandbox: &Sandbox, variables: &[(&str, &str)]) -> String {
    let mut demo = sandbox.rangeshim_command("demo --stand-ins --out run");
    let done = sandbox.finish(demo.envs(variables.iter().copied())).succeeded();
    assert!(!done.err.contains("warning"), "{}", done.err);
    assert!(done.out.contains("\nRank 1 ") && done.out.contains("nothing below is measured on a GPU"), "{}", done.out);

    let mut report = sandbox.rangeshim_command("report --format json");
    let explained = sandbox.finish(report.current_dir(sandbox.path("run"))).succeeded().json();
    let first = &explained["causes"][0];
    assert_eq!(json!([first["kind"], first["ranks"], explained["stand_ins"]]), json!(["straggler", [1], true]));
    let ranged = sandbox.rangeshim("report run --format json").succeeded().json();
    assert_eq!(ranged["ranges"][0]["label"], "reducescatter 32KiB float32 comm=0 #2 rank=0");
    done.out
}

#[test]
fn it_finds_the_planted_line_whatever_the_users_variables_say() {
    let sandbox = Sandbox::new();
    let task_of_srun = [("SLURM_JOB_ID", "7"), ("SLURM_STEP_ID", "0"), ("SLURM_STEP_NUM_TASKS", "2")];
    let others =
        [("SLURM_PROCID", "1"), ("RANGESHIM_RANK", "5"), ("RANGESHIM_SITES", "0"), ("LD_LIBRARY_PATH", "/lib")];
    let shown = demo_that_finds_rank_1(&sandbox, &[&task_of_srun[..], &others].concat());
    let script = fs::read_to_string(sandbox.path("run/train.py")).unwrap();
    let planted = 1 + script.lines().position(|line| line.contains("# The planted fault.")).unwrap();
    assert!(shown.contains(&format!("train.py:{planted} in load_batch")), "{shown}");
    assert!(shown.contains("is:\n    time.sleep(0.1)  # The planted fault.\n"), "{shown}");
}

#[test]
fn without_python_it_finds_the_rank_and_says_why_there_is_no_line() {
    let shown = demo_that_finds_rank_1(&Sandbox::new(), &[("PATH", "/nowhere")]);
    assert!(shown.contains("There is no python3") && !shown.contains("train.py"), "{shown}");
}

#[test]
fn the_commands_that_it_shows_can_be_typed_again() {
    let sandbox = Sandbox::new();
    let shown = demo_that_finds_rank_1(&sandbox, &[]);
    let lines = Vec::from_iter(shown.lines().filter_map(|line| line.strip_prefix("$ ")));
    assert_eq!(lines.len(), 4, "{shown}");
    let script = format!("PATH={}:$PATH\n{}", Path::new(RANGESHIM).parent().unwrap().display(), lines.join("\n"));
    let again = sandbox.finish(sandbox.command("sh").args(["-ec", &script])).succeeded().out;
    assert!(again.starts_with("Rank 1 ") && again.contains("reducescatter 32KiB float32 comm=0 #2 rank=0"), "{again}");
    assert_eq!(again.matches("No GPU was used").count(), 2, "{again}");
}

#[test]
fn its_json_is_one_report() {
    let report = Sandbox::new().rangeshim("demo --stand-ins --format json").succeeded().json();
    assert_eq!(json!([report["command"], report["stand_ins"], report["ranges"][0]["rank"]]), json!(["demo", true, 0]));
}

#[test]
fn with_a_selector_that_matches_nothing_it_says_so_and_not_that_the_job_runs_on() {
    let done = Sandbox::new().rangeshim("demo --stand-ins --select op=send").succeeded();
    assert!(done.out.contains("Nothing was measured: ") && done.err.contains("`op=send` matched nothing"), "{done:?}");
}

#[test]
fn its_layers_can_be_selected_with_python_and_without() {
    let sandbox = Sandbox::new();
    for path in [std::env::var("PATH").unwrap(), "/nowhere".into()] {
        let mut demo = sandbox.rangeshim_command("demo --stand-ins --format json --select layer=layers.1,skip=1");
        let report = sandbox.finish(demo.env("PATH", path).env_remove("NVTX_INJECTION64_PATH")).succeeded().json();
        let range = &report["ranges"][0];
        assert_eq!(json!([range["op"], range["layers"], range["sequence"]]), json!(["allgather", ["layers.1"], 7]));
    }
}
