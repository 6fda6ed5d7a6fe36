//! `list`, `explain` and `counters --each` find the same step and the same series in one job.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::{counters, explain};

/// A step with two fixed sizes of one op, a size that varies, a second communicator, and a scalar.
fn step(number: usize) -> String {
    let length = 2000 + number * number * 37 % 191;
    format!(
        "allgather:64*2 allgather:4096 allreduce:{length} use:1 reducescatter:32*3 use:0 allreduce:1 sync sleep:60 "
    )
}

/// What names each series that comes in every step, whichever command has found it.
fn series(rows: &Value, per_step: impl Fn(&Value) -> &Value) -> BTreeSet<String> {
    let in_the_step = rows.as_array().unwrap().iter().filter(|row| per_step(row) != 0);
    let varies = |row: &Value| row["size_min"] != row["size_max"] || row["counters"]["varies"] == true;
    let name = |row: &Value| json!([row["op"], if varies(row) { &Value::Null } else { &row["size"] }, per_step(row)]);
    in_the_step.map(|row| name(row).to_string()).collect()
}

#[test]
fn list_explain_and_each_agree_on_a_jobs_series() {
    let setup = "split:1 broadcast:5*20";
    let job = format!("{setup} {}", String::from_iter((0..30).map(step)));
    let expected = [
        json!(["allgather", 512, 2]),
        json!(["allgather", 32768, 1]),
        json!(["allreduce", null, 1]),
        json!(["allreduce", 4, 1]),
        json!(["reducescatter", 256, 3]),
    ];
    let expected = BTreeSet::from(expected.map(|series| series.to_string()));

    let sandbox = counters::with_cupti();
    let listed = sandbox.rangeshim(&format!("list --format json -- JOB {job}")).succeeded().json();
    assert_eq!(series(&listed["collectives"], |row| &row["per_step"]), expected);
    let each = counters::counters(&sandbox, &[], &format!("--each --metrics dram -- JOB {job}")).succeeded().json();
    assert_eq!(series(&each["ranges"], |row| &row["counters"]["per_step"]), expected);
    let script = format!("{setup} {}", explain::short_script(step));
    let explained = explain::explained_script(&explain::with_cupti(), &script, &[]);
    assert_eq!(series(&explained["step"]["series"], |row| &row["per_step"]), expected);

    // A series of one size has one selector, too, but for how many calls are skipped.
    let selectors = |rows: &Value| {
        let fixed =
            rows.as_array().unwrap().iter().filter(|row| row["per_step"] != 0 && row["size_min"] == row["size_max"]);
        BTreeSet::from_iter(
            fixed.map(|row| row["selector"].as_str().unwrap().split(",skip=").next().unwrap().to_owned()),
        )
    };
    assert_eq!(selectors(&explained["step"]["series"]), selectors(&listed["collectives"]));
}
