//! Files of format 1, which every later version must read. Never write them anew: a new format gets
//! a folder beside `tests/format-1`.
//!
//! The archive has a run directory of each kind, made over the stand-ins, and the JSON that was printed
//! for those and for the policies.

use serde_json::Value;

use crate::support::{REPOSITORY, Sandbox};

/// Where the files were made.
const FOLDER: &str = "/tmp/format-1";

fn unpacked() -> Sandbox {
    let sandbox = Sandbox::new();
    let script = "tar -xzf \"$0\"/runs.tar.gz && cp \"$0\"/*.policy .";
    sandbox.finish(sandbox.command("sh").args(["-c", script, &format!("{REPOSITORY}/tests/format-1")])).succeeded();
    sandbox
}

/// Keys may be added and sentences reworded. Nothing else may change.
fn assert_keeps(now: &Value, then: &Value, at: &str) {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            for (key, then) in then {
                let now = now.get(key).unwrap_or_else(|| panic!("{at} has lost `{key}`"));
                if key != "notes" {
                    assert_keeps(now, then, &format!("{at}.{key}"));
                }
            }
        }
        (Value::Array(now), Value::Array(then)) => {
            assert_eq!(now.len(), then.len(), "{at}: {now:?}");
            now.iter().zip(then).for_each(|(now, then)| assert_keeps(now, then, at));
        }
        _ => assert_eq!(now, then, "{at}"),
    }
}

fn assert_prints(sandbox: &Sandbox, command: &str, file: &str) {
    let now = sandbox.rangeshim(&format!("{command} --format json")).succeeded().out;
    let now = now.replace(sandbox.path("").to_str().unwrap().trim_end_matches('/'), FOLDER);
    let then = std::fs::read_to_string(sandbox.path(file)).unwrap();
    assert_keeps(&now.parse().unwrap(), &then.parse().unwrap(), file);
}

#[test]
fn run_directories_open_whole() {
    let sandbox = unpacked();
    for run in ["run", "time", "counters", "ncu"] {
        assert_prints(&sandbox, &format!("report {run}"), &format!("{run}.report.json"));
    }
    assert_prints(&sandbox, "status run", "run.status.json");
}

#[test]
fn policies_read_the_same_and_the_library_obeys_one() {
    let sandbox = unpacked();
    for name in ["markers", "counters", "time", "clear"] {
        assert_prints(&sandbox, &format!("policy show {name}.policy"), &format!("{name}.policy.json"));
    }
    sandbox.job("policy=markers.policy", "allreduce*6 kernel:gemm_slow kernel:gemm").said_nothing();
    let timeline = sandbox.labelled_timeline(1).replace("AllReduce", "a");
    assert_eq!(timeline, "a [ a a ] a [ a a ] gemm_slow [ gemm ]");
}
