//! What `report` says of runs of `explain` that a real GPU has recorded. `tests/gpu/test_causes.py` made most, with a
//! planted fault or none, and measured by the job's own clock what mending the fault gains. Those named `stock-` are of
//! other projects' own scripts, unchanged.

use serde_json::{Value, json};

use crate::support::{REPOSITORY, Sandbox};

/// The largest size of a run's files, for each rank.
const MOST_BYTES: u64 = 2_000_000;

/// Unpacks the run `name`, and returns its report, which must have no warning.
fn report(name: &str) -> Value {
    let report = report_with_any_warnings(name);
    assert_eq!(report["warnings"], json!([]), "{name}");
    report
}

fn report_with_any_warnings(name: &str) -> Value {
    let report = report_of_any_job(name);
    assert_eq!(report["phases"][0]["name"], "training", "{name}");
    report
}

fn unpacked(name: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    let archive = format!("{REPOSITORY}/tests/real-runs/{name}.tar.gz");
    sandbox.finish(sandbox.command("tar").args(["-xzf", &archive])).succeeded();
    sandbox
}

fn report_of_any_job(name: &str) -> Value {
    let sandbox = unpacked(name);
    let report = sandbox.rangeshim(&format!("report {name} --format json")).succeeded().json();
    let listed = sandbox.finish(sandbox.command("du").args(["-sb", name])).succeeded().out;
    let bytes: u64 = listed.split_whitespace().next().unwrap().parse().unwrap();
    assert!(bytes < MOST_BYTES * report["ranks"].as_array().unwrap().len() as u64, "{name} has {bytes} bytes");
    report
}

#[test]
fn the_first_cause_is_the_planted_fault_with_its_ranks_its_next_step_and_its_gain() {
    let all: [(&str, &str, &[u32], &str, f64); 8] = [
        ("hf_trainer-loader", "straggler", &[1], "planted/hf_trainer.py:52", 0.794),
        ("hf_trainer-lengths", "imbalance", &[0, 1, 2, 3], "counters --select kernel=fmha_cutlassB_", 0.505),
        ("trl_grpo-pause", "pause", &[1], "planted/trl_grpo.py:16", 0.536),
        ("lightning_ddp-item", "host", &[0, 1], "planted/lightning_ddp.py:23", 0.896),
        ("titan-loader", "host", &[0, 1], "planted/titan.py:27", 0.769),
        ("megatron_core-pause", "pause", &[1], "planted/megatron_core.py:63", 0.652),
        ("megatron_core-kernel", "straggler", &[1], "counters --select kernel=spin_kernel,skip=2 --ranks 1 ", 0.629),
        ("jax_sharded-loader", "straggler", &[1], "planted/jax_sharded.py:17", 0.884),
    ];
    for (name, kind, ranks, next, gain) in all {
        let report = report(name);
        let first = &report["causes"][0];
        assert_eq!(json!([first["kind"], first["ranks"]]), json!([kind, ranks]), "{name}");
        assert!(report["next"].as_str().unwrap().contains(next), "{name}: {}", report["next"]);
        assert!((first["share"].as_f64().unwrap() - gain).abs() < 0.1, "{name}: {}", first["share"]);
    }
}

/// This run was traced twice, and one size of its gathers of texts recurs at every third step by chance. By the job's
/// own clock, rank 1 sleeps for 2 s in every eight steps of 0.25 s.
#[test]
fn texts_of_random_lengths_hide_neither_the_step_nor_a_pause() {
    let report = report("trl_grpo-retraced");
    let first = &report["causes"][0];
    assert_eq!(json!([first["kind"], first["ranks"]]), json!(["pause", [1]]));
    assert!((first["share"].as_f64().unwrap() - 0.5).abs() < 0.05, "{first}");
    assert!((report["phases"][0]["time_ns"].as_f64().unwrap() / 250e6 - 1.0).abs() < 0.1);
}

#[test]
fn nobody_is_blamed_without_a_fault() {
    for job in ["hf_trainer", "trl_grpo", "lightning_ddp", "titan", "megatron_core", "jax_sharded"] {
        let report = report(&format!("{job}-none"));
        let kinds = Vec::from_iter(report["causes"].as_array().unwrap().iter().map(|it| it["kind"].as_str().unwrap()));
        assert!(kinds.iter().all(|kind| !["straggler", "imbalance", "pause"].contains(kind)), "{job}: {kinds:?}");
        assert_eq!(json!([report["stragglers"], report["pauses"]]), json!([[], []]), "{job}");
    }
}

#[test]
fn stock_scripts_that_log_and_evaluate_get_their_own_steps_and_blame_nobody() {
    // The step's time in milliseconds, from the times in torchtitan's log, and from the count of steps in TRL's.
    for (job, step_ms) in [("trl_sft", 90.0), ("trl_dpo", 230.0), ("titan_fsdp", 68.0), ("titan_tp", 364.0)] {
        let report = report(&format!("stock-{job}"));
        let phases = Vec::from_iter(report["phases"].as_array().unwrap().iter().map(|phase| &phase["name"]));
        assert_eq!(phases, ["training", "evaluation"], "{job}");
        assert!((report["phases"][0]["time_ns"].as_f64().unwrap() / 1e6 / step_ms - 1.0).abs() < 0.1, "{job}");
        assert_eq!(json!([report["stragglers"], report["pauses"]]), json!([[], []]), "{job}");
    }
}

#[test]
fn a_rank_that_evaluates_alone_pauses_at_the_line_that_calls_the_evaluation() {
    let report = report("stock-nanogpt");
    let pause = report["causes"].as_array().unwrap().iter().find(|cause| cause["kind"] == "pause").unwrap();
    assert_eq!(json!([pause["ranks"], pause["next"]]), json!([[0], "Read /srv/ml/scripts/nanoGPT/train.py:264"]));
    assert_eq!(report["stragglers"], json!([]));
}

/// These runs are of `tests/gpu/jobs/hidden.py`, whose step is four equal layers and a loss.
#[test]
fn equal_layers_are_not_taken_for_steps() {
    for (name, step_ms, late) in [("layers-hidden", 48.0, json!(null)), ("layers-late", 67.0, json!(1))] {
        let report = report_with_any_warnings(name);
        // The job has left through `_exit`, with the exit code 0.
        assert!(report["warnings"][0].as_str().unwrap().starts_with("the job ended before the measurement"), "{name}");
        assert!((report["step"]["time_ns"].as_f64().unwrap() / 1e6 / step_ms - 1.0).abs() < 0.1, "{name}");
        assert_eq!(json!([report["stragglers"][0]["rank"], report["pauses"]]), json!([late, []]), "{name}");
    }
}

/// These runs are of `tests/gpu/test_servers.py`. The counts and the medians, in milliseconds, are by the server's own
/// clock.
#[test]
fn a_server_gets_the_phases_of_its_own_clock() {
    type Phase = (&'static str, f64, f64);
    let all: [(&str, &[Phase]); 2] = [
        (
            "none",
            &[
                ("graph of 128KiB", 187.0, 24.2),
                ("graph of 384KiB", 17.0, 25.5),
                ("graph of 256KiB", 9.0, 25.7),
                ("graph of 512KiB", 11.0, 27.1),
            ],
        ),
        ("host", &[("graph of 128KiB", 117.0, 53.7), ("prompts", 23.0, 57.4)]),
    ];
    for (fault, phases) in all {
        let report = report_of_any_job(&format!("hf_server-{fault}"));
        for (name, count, median_ms) in phases {
            let phase = report["phases"].as_array().unwrap().iter().find(|phase| phase["name"] == *name).unwrap();
            assert!((phase["count"].as_f64().unwrap() / count - 1.0).abs() < 0.02, "{fault}: {phase}");
            assert!((phase["time_ns"].as_f64().unwrap() / 1e6 / median_ms - 1.0).abs() < 0.1, "{fault}: {phase}");
        }
    }
}

#[test]
fn a_servers_late_rank_is_named_wherever_it_loses_its_30_ms_and_nobody_is_without_one() {
    let faults = [
        ("host", "host", "planted/hf_server.py:60"),
        ("output", "host", "planted/hf_server.py:71"),
        ("kernel", "more_work", "counters --select kernel=spin_kernel,skip=2 --ranks 1 "),
    ];
    for (fault, cause, next) in faults {
        let report = report_of_any_job(&format!("hf_server-{fault}"));
        let [straggler] = &report["stragglers"].as_array().unwrap()[..] else { panic!("{}", report["stragglers"]) };
        assert_eq!(json!([straggler["rank"], straggler["cause"], report["pauses"]]), json!([1, cause, []]), "{fault}");
        assert!((straggler["cost_ns"].as_f64().unwrap() / 30e6 - 1.0).abs() < 0.15, "{fault}: {straggler}");
        assert!(report["next"].as_str().unwrap().contains(next), "{fault}: {}", report["next"]);
    }
    let report = report_of_any_job("hf_server-none");
    assert_eq!(json!([report["stragglers"], report["pauses"], report["stragglers_unknown"]]), json!([[], [], null]));
    assert_eq!(report["idle"]["count"], 12);
}

/// In this run rank 1 is 30 ms late for PyTorch's symmetric all-reduce. The library that recorded it did not know that
/// kernel, and its name in the trace has been changed to one that is in no table.
#[test]
fn a_spinning_kernel_that_is_in_no_table_is_named_and_no_rank_is() {
    let report = report_of_any_job("unknown_kernel-late");
    assert_eq!(json!([report["stragglers"], report["causes"][0]["kind"]]), json!([[], "unknown"]));
    assert!(report["stragglers_unknown"].as_str().unwrap().starts_with("rank 0 waits for others in the kernel my_"));
    assert!(
        report["next"].as_str().unwrap().starts_with("rangeshim explain --comm-kernel my_private_spinning_kernel -- ")
    );
}

/// These runs communicate through PyTorch's symmetric memory, or on NCCL's copy engines. Where a rank is late, it
/// sleeps for the given milliseconds in each step.
#[test]
fn a_rank_that_is_late_for_communication_without_nccls_kernels_is_named() {
    for (name, late_ms) in [("symmetric_graph-late", 30.0), ("async_tp-late", 60.0), ("copy_engines-late", 30.0)] {
        let report = report_of_any_job(name);
        let [straggler] = &report["stragglers"].as_array().unwrap()[..] else { panic!("{}", report["stragglers"]) };
        assert_eq!(json!([straggler["rank"], straggler["cause"]]), json!([1, "host"]), "{name}");
        assert!((straggler["cost_ns"].as_f64().unwrap() / 1e6 / late_ms - 1.0).abs() < 0.1, "{name}: {straggler}");
    }
    let report = report_of_any_job("symmetric_graph-none");
    assert_eq!(json!([report["stragglers"], report["pauses"], report["stragglers_unknown"]]), json!([[], [], null]));
    assert_eq!(report["causes"][0]["kind"], "transfer");
}

#[test]
fn a_step_that_ends_with_a_barrier_or_a_graph_says_so() {
    for (name, end) in
        [("async_tp-late", "ending with the barrier."), ("symmetric_graph-late", "ending with the graph of 64KiB.")]
    {
        let text = unpacked(name).rangeshim(&format!("report {name}")).succeeded().out;
        assert!(text.contains(end), "{text}");
    }
}

#[test]
fn each_series_of_torchtitan_has_its_layers_and_their_exposed_times_add_up_to_its_own() {
    let report = report("stock-titan_layers");
    let series = report["step"]["series"].as_array().unwrap();
    let blocks = Vec::from_iter((0..6).map(|number| format!("layers.{number}")));
    let most_exposed = series[..3].iter().map(|it| json!([it["op"], it["group"], it["layers"]]));
    let expected = json!([
        ["allgather", "default_pg", blocks],
        ["reducescatter", "default_pg", blocks],
        ["allgather", "default_pg", ["tok_embeddings"]]
    ]);
    assert_eq!(json!(Vec::from_iter(most_exposed)), expected);
    for series in &series[..3] {
        let of_layers =
            series["exposed_by_layer"].as_array().unwrap().iter().map(|it| it["exposed_ns"].as_u64().unwrap());
        // Each layer's mean is rounded down to a nanosecond.
        assert!(of_layers.sum::<u64>().abs_diff(series["exposed_ns"].as_u64().unwrap()) < 20, "{series}");
    }
}
