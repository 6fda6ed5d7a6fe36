//! `list` on made-up training jobs, whose steps are known. `analysis/model/tests.rs` has the cases that need no
//! process.

use serde_json::{Value, json};

use crate::support::{CUDA, Done, NCCL, Sandbox};

fn with_training() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.compile("training.c", "training", &[NCCL, CUDA]);
    sandbox.compile("pretend_nfs.c", "nfs.so", &[]);
    sandbox
}

/// A folder named `nfs` is taken to be on a network file system.
fn list(sandbox: &Sandbox, flags: &str, job: &str) -> Done {
    let mut command = sandbox.rangeshim_command(&format!("list --format json {flags} -- ./training {job}"));
    sandbox.finish(command.env_remove("STANDIN_TRACE").env("LD_PRELOAD", sandbox.path("nfs.so"))).succeeded()
}

/// Checks the step against what the job has printed, and returns its calls.
#[track_caller]
fn assert_right_step(done: &Done) -> u64 {
    let printed: u64 = done.err.lines().next().unwrap().parse().unwrap();
    let steps = done.json()["steps"].as_array().unwrap().clone();
    assert!(
        !steps.is_empty() && steps.iter().all(|step| step["calls"] == printed),
        "{printed}: {steps:?} {}",
        done.err
    );
    printed
}

fn rows_in_step(listing: &Value) -> Vec<Value> {
    listing["collectives"].as_array().unwrap().iter().filter(|row| row["per_step"] != 0).cloned().collect()
}

#[test]
fn seeded_jobs_with_varying_sizes_exchanges_accumulation_and_evaluations_get_their_step() {
    let sandbox = with_training();
    for seed in 0..8 {
        assert_right_step(&list(&sandbox, "--settle 1h", &format!("{seed} 4 {} 24 sizes=50", 1 + seed % 3)));
    }
}

#[test]
fn each_selector_picks_its_row_although_sizes_vary() {
    let (sandbox, job) = (with_training(), "1 4 2 6 sizes=30");
    let rows = rows_in_step(&list(&sandbox, "--settle 1h", job).json());
    assert!(
        ["allreduce", "alltoallv"]
            .iter()
            .all(|op| rows.iter().any(|it| it["op"] == *op && it["size_min"] != it["size_max"]))
    );
    for row in rows {
        sandbox
            .rangeshim(&format!("run --select {} -- ./training {job}", row["selector"].as_str().unwrap()))
            .succeeded();
        let range = sandbox.rangeshim("report --format json").json()["ranges"][0].clone();
        let sizes = row["size_min"].as_u64()..=row["size_max"].as_u64();
        let is_same = ["op", "dtype", "comm", "members"].iter().all(|key| range[key] == row[key]);
        assert!(is_same && sizes.contains(&range["size"].as_u64()), "{row} {range}");
        assert!(row["sites"].as_array().unwrap().contains(&range["sites"][0]), "{row} {range}");
    }
}

#[test]
fn a_step_of_20_000_calls_at_100_000_a_second_is_found_also_on_a_network_file_system() {
    let sandbox = with_training();
    for out in ["local", "nfs"] {
        let done = list(&sandbox, &format!("--settle 1h --out {out}"), "4 1 3400 8 pace=100000");
        assert!(assert_right_step(&done) >= 20_000);
    }
}

#[test]
fn a_million_sizes_and_thousands_of_communicators_at_start_up_leave_the_step_its_rows() {
    let sandbox = with_training();
    let plain = rows_in_step(&list(&sandbox, "--settle 1h", "2 1 3 7").json());
    let done = list(&sandbox, "--settle 1h", "2 1 3 7 sizes=1000000 comms=3000");
    assert_right_step(&done);
    let summary = |rows: Vec<Value>| Vec::from_iter(rows.iter().map(|row| json!([row["op"], row["per_step"]])));
    assert_eq!(summary(rows_in_step(&done.json())), summary(plain));
}

#[test]
fn a_communicator_that_is_made_anew_for_each_step_is_one_group() {
    let done = list(&with_training(), "--settle 1h", "0 1 1 1500 anew");
    assert_right_step(&done);
    let loss = rows_in_step(&done.json()).into_iter().find(|row| row["size"] == 4).unwrap();
    assert_eq!(
        (&loss["calls"], &loss["selector"]),
        (&json!(1500), &json!("op=allreduce,size=4B,dtype=float32,nranks=1,skip=2"))
    );
}

#[test]
fn calls_that_were_lost_are_counted() {
    let sandbox = with_training();
    let mut command = sandbox.rangeshim_command("list --out nfs -- ./training 0 1 3 2000");
    command.env_remove("STANDIN_TRACE").env("LD_PRELOAD", sandbox.path("nfs.so")).env("RANGESHIM_CALLS", "1024");
    sandbox.finish(&mut command).succeeded().said_once("calls of rank 0 came faster than they could be read");
}

#[test]
fn timings_have_a_row_for_each_series_and_a_bandwidth_for_an_exchange() {
    let sandbox = with_training();
    let listed = rows_in_step(&list(&sandbox, "--settle 1h", "1 2 2 6").json()).len();
    sandbox.rangeshim("run --time -- ./training 1 4 2 6").succeeded();
    let report = sandbox.rangeshim("report --format json").succeeded().json();
    let timings: Vec<_> =
        report["timings"].as_array().unwrap().iter().filter(|it| it["ranks"][0]["rank"] == 0).collect();
    let exchange = timings.iter().find(|timing| timing["op"] == "alltoallv").unwrap();
    assert_eq!((timings.len(), &exchange["members"], &exchange["flags"]), (listed, &json!("0-3"), &json!([])));
    assert!(exchange["busbw_gb_s"].as_f64() > Some(0.0) && exchange["size_min"] != exchange["size_max"]);
    assert_eq!(exchange["sites"][0]["function"], "exchange");
}
