//! Files of each format, which every later version must read. Never write them anew: a new format gets
//! a folder beside `tests/format-2`.
//!
//! Each archive has a run directory of each kind, made over the stand-ins in `/tmp/format-N`, and the JSON that was
//! printed for those and for the policies.

use serde_json::Value;

use crate::support::{REPOSITORY, Sandbox};

struct Frozen {
    format: u32,
    sandbox: Sandbox,
}

impl Frozen {
    fn unpack(format: u32) -> Frozen {
        let (sandbox, folder) = (Sandbox::new(), format!("{REPOSITORY}/tests/format-{format}"));
        let script = "tar -xzf \"$0\"/runs.tar.gz && cp \"$0\"/*.policy .";
        sandbox.finish(sandbox.command("sh").args(["-c", script, &folder])).succeeded();
        Frozen { format, sandbox }
    }

    /// Checks what `command` prints for each of `names` against the file `NAME.EXTENSION`.
    fn assert_prints(&self, command: impl Fn(&str) -> String, names: &str, extension: &str) {
        let (here, there) = (self.sandbox.path(""), format!("/tmp/format-{}", self.format));
        for name in names.split(' ') {
            let now = self.sandbox.rangeshim(&format!("{} --format json", command(name))).succeeded().out;
            let now = now.replace(here.to_str().unwrap().trim_end_matches('/'), &there);
            let file = format!("{name}.{extension}");
            let then = std::fs::read_to_string(self.sandbox.path(&file)).unwrap();
            assert_keeps(&now.parse().unwrap(), &then.parse().unwrap(), &file);
        }
    }
}

/// Keys may be added and sentences reworded. Nothing else may change.
fn assert_keeps(now: &Value, then: &Value, at: &str) {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            for (key, then) in then {
                let now = now.get(key).unwrap_or_else(|| panic!("{at} has lost `{key}`"));
                if key != "notes" && key != "text" {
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

#[test]
fn run_directories_open_whole() {
    for (format, reports, statuses) in
        [(1, "run time counters ncu", "run"), (2, "run time explain counters each ncu", "run hung")]
    {
        let frozen = Frozen::unpack(format);
        frozen.assert_prints(|run| format!("report {run}"), reports, "report.json");
        frozen.assert_prints(|run| format!("status {run}"), statuses, "status.json");
    }
}

#[test]
fn policies_read_the_same() {
    for (format, names) in [(1, "markers counters time clear"), (2, "markers each explain")] {
        Frozen::unpack(format).assert_prints(|name| format!("policy show {name}.policy"), names, "policy.json");
    }
}

#[test]
fn the_library_obeys_a_policy_of_the_first_format() {
    let sandbox = Frozen::unpack(1).sandbox;
    sandbox.job("policy=markers.policy", "allreduce*6 kernel:gemm_slow kernel:gemm").said_nothing();
    let timeline = sandbox.labelled_timeline(1).replace("AllReduce", "a");
    assert_eq!(timeline, "a [ a a ] a [ a a ] gemm_slow [ gemm ]");
}
