//! `counters --each`, and series whose sizes vary, over the stand-in for CUPTI.

use serde_json::{Value, json};

use crate::counters::{TWO, counted_exactly, counters, names, with_cupti};
use crate::support::JOB;

/// A size that differs in each step.
fn length(step: usize) -> usize {
    200 + step * step * 37 % 191
}

fn steps(count: usize, step: impl Fn(usize) -> String) -> String {
    (0..count).map(step).collect::<Vec<_>>().join(" ")
}

/// Each range's op, size if that is fixed, and calls a step.
fn rows(report: &Value) -> Vec<Value> {
    let row = |it: &Value| {
        json!([
            it["op"],
            if it["counters"]["varies"] == true { &Value::Null } else { &it["size"] },
            it["counters"]["per_step"]
        ])
    };
    let mut rows: Vec<_> = report["ranges"].as_array().unwrap().iter().map(row).collect();
    rows.sort_by_key(Value::to_string);
    rows
}

fn exchange(count: usize) -> String {
    format!(
        "( 0/send:{count}:0 0/recv:{count}:0 1/send:{count}:1 1/recv:{count}:1 0/send:7:1 0/recv:7:1 1/send:7:0 1/recv:7:0 )"
    )
}

#[test]
fn every_series_gets_a_row_within_the_passes_of_one_and_five_steps() {
    let sandbox = with_cupti();
    let step = |at| {
        format!(
            "allgather:64*2 allreduce:{} {} reducescatter:32 allreduce:1 sync",
            length(at),
            exchange(length(at + 5))
        )
    };
    let line = format!("--each --metrics dram -- JOB broadcast:5*20 {}", steps(4 + 5, step));
    let report = counters(&sandbox, &[], &line).succeeded().json();
    let expected = [
        json!(["allgather", 512, 2]),
        json!(["allreduce", 4, 1]),
        json!(["allreduce", null, 1]),
        json!(["alltoallv", null, 1]),
        json!(["reducescatter", 256, 1]),
    ];
    assert_eq!(rows(&report), expected);
    for range in report["ranges"].as_array().unwrap() {
        assert!(
            names(range).len() == 4 && range["metrics"].as_array().unwrap().iter().all(|it| it["value"] == 100),
            "{range}"
        );
    }
    let (text, page) = (sandbox.rangeshim("report").out, sandbox.rangeshim("report --format html").out);
    assert!(
        text.contains(" 5  ") && !text.contains("dram__bytes") && text.contains("Rows 1-5: The message is too small"),
        "{text}"
    );
    assert_eq!(page.matches("class=\"bar\"").count(), 10);
}

#[test]
fn batches_that_begin_alike_get_a_row_each_and_are_counted_as_launches() {
    let read = |first: &str, step: &dyn Fn(usize) -> String| {
        let script = steps(16, |at| format!("{} allgather:64 reducescatter:32 sync", step(at)));
        let report = counters(&with_cupti(), &[], &format!("--each --select allreduce {TWO} -- JOB {first} {script}"))
            .succeeded()
            .json();
        let row = |it: &Value| {
            json!([
                it["calls"],
                it["counters"]["per_step"],
                if it["counters"]["varies"] == true { &Value::Null } else { &it["counters"]["pass_bytes"][0] }
            ])
        };
        let mut rows: Vec<_> = report["ranges"].as_array().unwrap().iter().map(row).collect();
        rows.sort_by_key(Value::to_string);
        Value::from(rows)
    };
    let fixed = "( allreduce:100 allreduce:10 ) reduce ( allreduce:100 allreduce:5000 ) allreduce:100 ( allreduce:100*8 ) allreduce:100";
    assert_eq!(read("", &|_| fixed.into()), json!([[1, 2, 400], [2, 1, 20400], [2, 1, 440], [8, 1, 3200]]));
    for order in [[0, 1], [1, 0]] {
        let step =
            |at| order.map(|it| format!("( allreduce:100 allreduce:{} ) reduce", [10, length(at)][it])).join(" ");
        assert_eq!(read("", &step), json!([[2, 1, 440], [2, 1, null]]));
    }
    // A graph with a memory node is measured whole.
    assert_eq!(read("capture allocate allreduce:100*6 endcapture", &|_| "replay".into()), json!([[6, null, 2400]]));
}

#[test]
fn an_exchange_that_sends_little_and_receives_much_says_so_and_is_not_too_small() {
    let step =
        "( 0/send:7:0 0/recv:7:0 1/send:7:1 1/recv:7:1 0/send:7:1 0/recv:1000000:1 1/send:1000000:0 1/recv:7:0 ) ";
    let report =
        counters(&with_cupti(), &[], &format!("--select alltoallv {TWO} -- JOB {}", step.repeat(4))).succeeded().json();
    let range = &report["ranges"][0];
    assert!(
        range["notes"].to_string().contains("it received 4000028B in a pass that sent 56B")
            && !range["findings"].to_string().contains("too_small"),
        "{range}"
    );
}

#[test]
fn a_selector_narrows_it_and_kernels_are_told_apart_by_name_and_grid() {
    let script = format!(
        "kernel:gemm_once {}",
        "kernel:gemm wide:gemm kernel:sgemm kernel:relu allgather reduce sync ".repeat(7)
    );
    let narrowed =
        counters(&with_cupti(), &[], &format!("--each --select reduce {TWO} -- JOB {script}")).succeeded().json();
    assert_eq!(rows(&narrowed), [json!(["reduce", 4, 1])]);
    let kernels = counters(&with_cupti(), &[], &format!("--each --select kernel=*gemm* {TWO} -- JOB {script}"))
        .succeeded()
        .json();
    let names: Vec<_> =
        kernels["ranges"].as_array().unwrap().iter().map(|it| it["kernels"][0]["name"].clone()).collect();
    assert_eq!(names, ["gemm", "gemm", "sgemm"]);
}

#[test]
fn it_ends_by_itself_once_the_step_is_sure_and_serves_a_running_job() {
    let sandbox = with_cupti();
    let job = format!("JOB {} await:never", "allgather allreduce:100 sleep:10 ".repeat(1500));
    let report = counters(&sandbox, &[], &format!("--each --stop-after {TWO} -- {job}")).succeeded().json();
    assert_eq!(rows(&report).len(), 2);

    sandbox.rangeshim(&format!("policy set job.policy --each --cupti lib64 {TWO}")).succeeded();
    assert_eq!(sandbox.rangeshim("policy show job.policy --format json").json()["each"], "1");
    sandbox.rangeshim(&format!("run --policy job.policy -- JOB {}", "allgather allreduce:100 ".repeat(8))).succeeded();
    assert_eq!(rows(&sandbox.rangeshim("report --format json").succeeded().json()), rows(&report));
}

#[test]
fn a_job_with_no_step_or_too_few_and_a_selector_that_cannot_work_fail_with_the_cause() {
    let sandbox = with_cupti();
    counters(&sandbox, &[], "--each -- JOB allgather allreduce reduce").failed_with("--each found no step");
    let short = format!("--each --metrics dram,pcie -- JOB {}", "allgather allreduce reduce ".repeat(6));
    counters(&sandbox, &[], &short).failed_with("2 more rows are incomplete");
    counters(&sandbox, &[], "--each --select reduce,span=2 -- JOB reduce")
        .failed_with("so remove app, span= and count= from");
}

#[test]
fn a_series_whose_sizes_vary_has_each_total_over_the_payload_of_its_own_pass() {
    let metrics = "--metrics dram__bytes_read.sum,dram__bytes_write.sum,smsp__warps_active.sum,smsp__warps_issue_stalled_wait.sum";
    let calls = [
        ("allreduce", (|count| format!("allreduce:{count}")) as fn(usize) -> String),
        ("alltoallv", exchange),
        ("allreduce", |count| format!("( allreduce:5 allreduce:{count} )")),
    ];
    for (op, call) in calls {
        let script = steps(14, |at| format!("allgather:64 {} reducescatter:32", call(4 * length(at))));
        let report = counted_exactly(&with_cupti(), &format!("--select {op} {metrics} -- JOB {script}"));
        let ([range], counters) = (&report["ranges"].as_array().unwrap()[..], &report["ranges"][0]["counters"]) else {
            panic!("{report}")
        };
        assert_eq!(
            (&counters["varies"], &counters["left_out"]),
            (&json!(true), &json!(["smsp__warps_issue_stalled_wait.sum"]))
        );
        let payloads =
            ["read", "write"].map(|way| counters["payloads"][format!("dram__bytes_{way}.sum")].as_f64().unwrap());
        let (figure, expected) = (&range["figures"][0], 100.0 / payloads[0] + 100.0 / payloads[1]);
        assert!(
            payloads[0] != payloads[1] && (figure["value"].as_f64().unwrap() / expected - 1.0).abs() < 0.001,
            "{range}"
        );
    }
}

#[test]
fn buckets_of_many_fixed_sizes_are_not_taken_for_one_that_varies() {
    let script = steps(3 * 20, |at| format!("allreduce:{}", length(at % 20)));
    let report = counters(&with_cupti(), &[], &format!("--select allreduce {TWO} -- JOB {script}")).succeeded().json();
    assert_eq!(crate::counters::occurrences(&report), json!([[0, 20]]));
}

#[test]
fn a_row_whose_passes_fell_in_one_micro_batch_has_the_sizes_of_its_series() {
    let lengths = [90_000, 25_000, 60_000, 15_000, 200_000, 250_000, 130_000, 42_000, 200_000, 90_000, 240_000];
    let script = steps(lengths.len(), |at| format!("allgather:64 allreduce:{}*4 reducescatter:32 sync", lengths[at]));
    let report =
        counters(&with_cupti(), &[], &format!("--each --select allreduce {TWO} -- JOB {script}")).succeeded().json();
    let row = &report["ranges"][0];
    assert_eq!([&row["size_min"], &row["size_max"]], [60_000, 1_000_000]);
    assert!(row["label"].as_str().unwrap().contains("58.59KiB..976.56KiB"), "{row}");
    assert!(row["notes"].to_string().contains("do not hold for its larger calls"), "{row}");
    assert!(!row["findings"].to_string().contains("too_small"), "{row}");
}

#[test]
fn whole_rows_of_an_earlier_phase_stay() {
    let (training, evaluation) = ("allreduce:1000 broadcast:500 ".repeat(20), "allgather:10 reduce:20 ".repeat(200));
    let report = counters(&with_cupti(), &[], &format!("--each {TWO} -- JOB {training} {evaluation}"));
    let expected = json!([["allgather", 80, 1], ["allreduce", 4000, 0], ["broadcast", 2000, 0], ["reduce", 80, 1]]);
    assert_eq!(Value::from(rows(&report.succeeded().json())), expected);
}

#[test]
fn it_ends_when_its_matches_have_stopped_coming() {
    let job = format!("JOB kernel:gemm*8 {} await:never", "allgather allreduce:100 sleep:10 ".repeat(8000));
    let done = counters(&with_cupti(), &[], &format!("--each --stop-after --select kernel=gemm {TWO} -- {job}"));
    assert_eq!(done.succeeded().json()["ranges"][0]["kernels"][0]["name"], "gemm");
}

#[test]
fn a_pause_after_start_up_does_not_end_it() {
    let (start_up, training) = ("allreduce:700 allgather:300 ".repeat(100), "reduce:9000 gather:50 ".repeat(300));
    let report = counters(&with_cupti(), &[], &format!("--each {TWO} -- JOB {start_up} sync sleep:8000 {training}"));
    assert!(rows(&report.succeeded().json()).contains(&json!(["reduce", 36000, 1])));
}

#[test]
fn a_series_that_is_always_passed_over_is_named_and_holds_up_no_other() {
    // Rank 0 has posted a receive that ends only after its send.
    let posted =
        "use:1 stream:2 0/recv:1000:1 use:0 stream:1 0/send:1000:1 1/recv:1000:0 1/sync use:1 stream:2 1/send:1000:0";
    let step = format!("{posted} sync use:0 stream:0 allreduce:100 sync sleep:30 ");
    let line =
        format!("--each --stop-after --select send;allreduce {TWO} -- JOB init {} await:never", step.repeat(1500));
    let done = counters(&with_cupti(), &[("RANGESHIM_WAIT", "1")], &line).failed_with("its calls were skipped");
    assert!(rows(&done.json()).contains(&json!(["allreduce", 400, 1])), "{done:?}");
}

#[test]
fn rows_that_a_killed_attempt_left_incomplete_do_not_fail_the_next() {
    let (sandbox, step) = (with_cupti(), "allgather:1000 allreduce:5000 sync ");
    let script = format!("{JOB} {} kill\n{JOB} {}", step.repeat(5), step.repeat(30));
    std::fs::write(sandbox.path("attempts"), script).unwrap();
    let report = counters(&sandbox, &[], "--each --metrics dram -- sh attempts").succeeded().json();
    let state = |row: &Value| (row["passes"] == 4, row["notes"].to_string().contains("an earlier process"));
    let states: Vec<_> = report["ranges"].as_array().unwrap().iter().map(state).collect();
    assert_eq!(states, [(false, true), (false, true), (true, false), (true, false)]);
}

#[test]
fn a_length_that_rises_in_stairs_is_one_row() {
    let script = steps(60, |at| format!("allgather:64 allreduce:{} reducescatter:32", 1000 * (at / 4 + 1)));
    let report = counters(&with_cupti(), &[], &format!("--each --metrics dram -- JOB {script}")).succeeded().json();
    let expected = json!([["allgather", 512, 1], ["allreduce", null, 1], ["reducescatter", 256, 1]]);
    assert_eq!(Value::from(rows(&report)), expected);
}
