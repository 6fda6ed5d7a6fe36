//! Where calls come from. The tests that need Python are ignored, and `ci/outside` runs them.

use rangeshim_protocol::Layer;
use serde_json::{Value, json};

use crate::support::{CUDA, Done, LIBRARY, NCCL, Sandbox, eventually, fixture};

const ODD_FILE: &str = "=<b>\"ü\u{1b}[2J\n.py";

fn pythons(variable: &str) -> Vec<String> {
    std::env::var(variable).expect("ci/outside sets it").split(':').map(String::from).collect()
}

fn with_python(sandbox: &Sandbox, flags: &str, python: &str) -> Done {
    let mut command = sandbox.rangeshim_command(&format!("{flags} -- {python}"));
    sandbox.finish(command.arg(fixture("sites.py")).args([CUDA, NCCL, ODD_FILE])).succeeded()
}

/// The line of `sites.py` that ends with this comment.
fn line_of(comment: &str) -> usize {
    line_in("sites.py", comment)
}

fn line_in(script: &str, comment: &str) -> usize {
    let source = std::fs::read_to_string(fixture(script)).unwrap();
    1 + source.lines().position(|line| line.ends_with(&format!("# {comment}"))).unwrap()
}

#[test]
#[ignore = "needs Python"]
fn each_row_names_the_users_lines_or_the_hook_of_a_thread_that_has_none() {
    let site = |comment, function| json!({"file": fixture("sites.py"), "line": line_of(comment), "function": function, "via": "all_reduce"});
    let hook = "/venv/lib/python3/site-packages/torch/distributed/c10d.py";
    let expected = [
        json!([site("first", "<module>"), site("second", "<module>")]),
        json!([{"file": ODD_FILE, "line": 2, "function": "größeπ", "via": "all_reduce"}]),
        json!([{"file": hook, "line": 5, "function": "post_backward", "via": "all_reduce"}]),
        json!([site("generator", "batches")]),
        json!([site("constructor", "__init__")]),
    ];
    for python in pythons("KNOWN_PYTHONS") {
        let listing = with_python(&Sandbox::new(), "list --settle 1h --format json", &python).json();
        let sites: Vec<_> = listing["collectives"].as_array().unwrap().iter().map(|row| row["sites"].clone()).collect();
        assert_eq!((&sites[..], &listing["steps"][0]["calls"]), (&expected[..], &json!(6)), "{python}");
    }
}

#[test]
#[ignore = "needs Python"]
fn a_line_or_a_function_of_any_frame_selects_and_the_range_is_labelled_with_its_site() {
    for python in pythons("KNOWN_PYTHONS") {
        let sandbox = Sandbox::new();
        let select = format!("at=*sites.py:{},skip=1;at=post_backward", line_of("second"));
        with_python(&sandbox, &format!("run --select {select}"), &python);
        let label = format!("push at sites.py:{}, via all_reduce", line_of("second"));
        let trace = sandbox.trace(0);
        assert!(trace.contains(&label) && trace.iter().filter(|line| *line == "pop").count() == 6, "{trace:?}");
        let ranges = sandbox.rangeshim("report --format json").json()["ranges"].clone();
        assert_eq!([&ranges[0]["sequence"], &ranges[1]["sequence"]], [4, 9]);
        with_python(&sandbox, "run --select at=site.py:1", &python)
            .said_once(&format!("sites.py:{} in batches", line_of("generator")));
    }
}

#[test]
#[ignore = "needs Python"]
fn names_stay_text_in_every_format() {
    let (sandbox, python) = (Sandbox::new(), &pythons("KNOWN_PYTHONS")[0]);
    let [table, csv] = ["table", "csv"]
        .map(|format| with_python(&sandbox, &format!("list --settle 1h --format {format}"), python).out);
    assert!(
        table.contains("=<b>\"ü?[2J?.py:2 in größeπ") && csv.contains("\"'=<b>\"\"ü\u{fffd}[2J\n.py:2\""),
        "{table}{csv}"
    );
    with_python(&sandbox, "run --select size=5", python);
    assert!(sandbox.rangeshim("report --format html").out.contains("=&lt;b&gt;&quot;ü?[2J?.py:2"));
}

#[test]
#[ignore = "needs Python"]
fn a_free_threaded_interpreter_gives_no_site() {
    for python in pythons("UNKNOWN_PYTHONS") {
        let listing = with_python(&Sandbox::new(), "list --settle 1h --format json", &python).json();
        assert!(listing["collectives"].as_array().unwrap().iter().all(|row| row["sites"] == json!([])), "{listing}");
    }
}

#[test]
#[ignore = "needs Python"]
fn each_call_has_the_name_of_the_module_that_makes_it_or_none() {
    for python in pythons("KNOWN_PYTHONS") {
        let sandbox = Sandbox::new();
        let mut job = sandbox.preloaded(&python, "dir=run sites=1");
        let printed = sandbox.finish(job.arg(fixture("modules.py")).args([CUDA, NCCL])).succeeded().out;
        // Each entry has a scenario, the name of a call, and its size.
        let expected: Vec<(String, Option<String>, u64)> = serde_json::from_str(&printed["expected ".len()..]).unwrap();
        let journal = &sandbox.journals("run")[0];
        assert_eq!(journal.recent.len(), expected.len());
        for (call, (scenario, name, _)) in journal.recent.iter().zip(expected) {
            let layer = call.details.layer.map(|id| journal.layers[&id].clone());
            assert_eq!(layer, name.and_then(|name| Layer::of_module(&name)), "{scenario} in {python}");
        }
    }
}

#[test]
#[ignore = "needs Python"]
fn under_a_trainer_rows_have_its_lines_and_a_mismatch_names_both_with_nothing_asked() {
    let (sandbox, python) = (Sandbox::new(), &pythons("KNOWN_PYTHONS")[0]);
    let mut list = sandbox.rangeshim_command(&format!("list --settle 1h -- {python}"));
    let table = sandbox.finish(list.arg(fixture("trainer.py")).args([CUDA, NCCL])).succeeded().out;
    let inside = |place: &str| format!("trainer.py:{}, inside loop.py:{place}", line_in("trainer.py", "train"));
    let lines = ["3 in count_items", "5 in log_loss"].map(inside);
    assert!(lines.iter().all(|line| table.contains(line)), "{table}");

    let start = |rank: &str| {
        let mut job = sandbox.preloaded(python, &format!("dir=run RANK={rank} WORLD_SIZE=2"));
        sandbox.start(job.arg(fixture("trainer.py")).args([CUDA, NCCL]))
    };
    let _ranks = ["0", "1"].map(start);
    let status = || sandbox.rangeshim("status run").out;
    let sides =
        [format!("(the first such call was at {})", lines[0]), format!("comm=0 at {}", inside("7 in evaluate"))];
    eventually(|| sides.iter().all(|side| status().contains(side)), status);
}

fn sites_of(sandbox: &Sandbox, variables: &[(&str, &str)]) -> Value {
    let mut command = sandbox.rangeshim_command("list --format json -- JOB reduce*3");
    sandbox.finish(command.envs(variables.iter().copied())).succeeded().json()["collectives"][0]["sites"].clone()
}

#[test]
fn an_interpreter_that_is_not_what_it_claims_gives_no_site_and_no_crash() {
    let sandbox = Sandbox::new();
    sandbox.compile("odd_python.c", "python.so", &[]);
    for version in ["3.9.1", "3.10.1", "3.11.1", "3.12.1", "3.13.1", "3.14.1", "3.15.1", "3.16.0", "3.100.0"] {
        assert_eq!(sites_of(&sandbox, &[("LD_PRELOAD", "./python.so"), ("CLAIMED_VERSION", version)]), json!([]));
    }
    let settings = format!("select=at=main LD_PRELOAD={LIBRARY}:./python.so CLAIMED_VERSION=3.9.1");
    sandbox.job(&settings, "-n 1 reduce*2").said_once("their stacks could not be read");
}

#[test]
fn without_python_the_site_is_a_native_function_and_that_selects_too() {
    let sandbox = Sandbox::new();
    let site = &sites_of(&sandbox, &[])[0];
    assert_eq!(json!([site["function"], site["line"]]), json!(["operation", null]));
    sandbox.job("select=at=follow,count=all", "reduce ~gather scatter").said_nothing();
    assert_eq!(sandbox.timeline(0), "[ Reduce ] Gather [ Scatter ]");
    sandbox.job("select=at=operatoin", "reduce").said_once("came from operation");
}

#[test]
fn an_exchange_is_selected_by_the_site_of_its_transfers() {
    let sandbox = Sandbox::new();
    sandbox.job("select=op=alltoallv,at=operation", "reduce ( send:2:0 recv:2:0 send:2:1 recv:2:1 )").said_nothing();
    assert_eq!(sandbox.timeline(0), "Reduce [ SendRecv ]");
}
