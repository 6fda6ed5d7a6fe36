//! Files of each format, which every later version must read. Never write them anew: a new format gets
//! a folder beside `tests/format-3`.
//!
//! Each archive has a run directory of each kind, made over the stand-ins in `/tmp/format-N`, and the JSON that was
//! printed for those and for the policies.

use serde_json::Value;

use crate::support::{REPOSITORY, Sandbox};

/// For each format, the runs that have a report, and those that have a status.
const FROZEN_RUNS: [(u32, &str, &str); 3] = [
    (1, "run time counters ncu", "run"),
    (2, "run time explain counters each ncu", "run hung"),
    (3, "run time explain counters each ncu", "run hung killed"),
];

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

    /// All that a command prints, with the paths that the run had when it was made.
    fn printed(&self, arguments: &str) -> String {
        let done = self.sandbox.rangeshim(arguments).succeeded();
        self.with_original_paths(&(done.out + &done.err))
    }

    fn with_original_paths(&self, text: &str) -> String {
        let here = self.sandbox.path("");
        let here = here.to_str().unwrap().trim_end_matches('/');
        let original = format!("/tmp/format-{}", self.format);
        let in_html = |path: &str| path.replace('/', "&#x2f;");
        text.replace(here, &original).replace(&in_html(here), &in_html(&original))
    }

    /// Checks what `command` prints for each of `names` against the file `NAME.EXTENSION`.
    fn assert_prints(&self, command: impl Fn(&str) -> String, names: &str, extension: &str) {
        for name in names.split(' ') {
            let now = self.sandbox.rangeshim(&format!("{} --format json", command(name))).succeeded().out;
            let now = self.with_original_paths(&now);
            let file = format!("{name}.{extension}");
            let then = std::fs::read_to_string(self.sandbox.path(&file)).unwrap();
            let (now, then) = (now.parse().unwrap(), then.parse().unwrap());
            let then = if self.format < 3 { as_upgraded(then, &now, &file) } else { then };
            assert_keeps(&now, &then, &file);
        }
    }
}

/// The output `then` that format 1 or 2 has frozen in `file`, with the values that `CHANGELOG.md` says are now others.
fn as_upgraded(mut then: Value, now: &Value, file: &str) -> Value {
    match file {
        // `next` is that of the largest cause. The command that profiles the all-reduce is that of the transfers.
        "explain.report.json" => {
            let causes = now["causes"].as_array().unwrap();
            assert_eq!(causes.iter().find(|cause| cause["kind"] == "transfer").unwrap()["next"], then["next"]);
            then["next"] = causes[0]["next"].clone();
        }
        // A step ends with its last launch and not its first, so the cost is a median of other steps.
        "time.report.json" if then["stragglers"].is_array() => then["stragglers"][0]["cost_ns"] = 20_352_612.into(),
        // Instructions that ncu has counted may be of spinning.
        "ncu.report.json" => {
            ranges_of(&mut then)
                .for_each(|range| range["flags"].as_array_mut().unwrap().push("waiting_unknown".into()));
        }
        _ => {}
    }
    // A call that may have spun, or is of under 1 KiB, has no figures for each byte.
    for range in ranges_of(&mut then) {
        let is_tiny = range["size_max"].as_u64().is_some_and(|bytes| bytes < 1024);
        let is_withheld = is_tiny || range["flags"].to_string().contains("passes_disagree");
        let figures = range.get_mut("figures").and_then(Value::as_array_mut).into_iter().flatten();
        figures
            .filter(|figure| is_withheld && figure["unit"] == "B/B")
            .for_each(|figure| figure["value"] = Value::Null);
    }
    then
}

fn ranges_of(printed: &mut Value) -> impl Iterator<Item = &mut Value> {
    printed.get_mut("ranges").and_then(Value::as_array_mut).into_iter().flatten()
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
    for (format, reports, statuses) in FROZEN_RUNS {
        let frozen = Frozen::unpack(format);
        frozen.assert_prints(|run| format!("report {run}"), reports, "report.json");
        frozen.assert_prints(|run| format!("status {run}"), statuses, "status.json");
    }
}

/// The snapshots change only when a view is changed on purpose. `INSTA_UPDATE=always cargo test` writes them anew.
#[test]
fn text_csv_and_html_of_the_frozen_runs_stay_as_they_are() {
    for (format, reports, statuses) in FROZEN_RUNS {
        let frozen = Frozen::unpack(format);
        for run in reports.split(' ') {
            for view in ["table", "csv", "html"] {
                let printed = frozen.printed(&format!("report {run} --format {view}"));
                insta::assert_snapshot!(format!("format-{format}-{run}-{view}"), printed);
            }
        }
        for run in statuses.split(' ') {
            insta::assert_snapshot!(format!("format-{format}-{run}-status"), frozen.printed(&format!("status {run}")));
        }
    }
}

#[test]
fn policies_read_the_same() {
    for (format, names) in [
        (1, "markers counters time clear"),
        (2, "markers each explain"),
        (3, "markers counters each time explain clear"),
    ] {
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
