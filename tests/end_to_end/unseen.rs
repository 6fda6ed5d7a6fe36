//! Ranks that run without the library, or write their journals elsewhere. Every command must name them.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::support::{JOB, Sandbox};

const WARNING: &str = "ranks 2-3 left no journal";

/// Writes a launcher with this `name`, whose arguments are the script of the stand-in job. It starts four ranks, of
/// which the last two lose `LD_PRELOAD`, as on another host.
fn add_launcher(sandbox: &Sandbox, name: &str) {
    let script = format!(
        "#!/bin/bash\nfor rank in 0 1 2 3; do\n  [ $rank = 2 ] && unset LD_PRELOAD\n  \
         RANK=$rank WORLD_SIZE=4 {JOB} -n 4 -m unseen-$$ \"$@\" &\ndone\nwait\n"
    );
    fs::write(sandbox.path(name), script).unwrap();
    fs::set_permissions(sandbox.path(name), fs::Permissions::from_mode(0o755)).unwrap();
}

/// Runs `command` on such a job, and checks that it, a later report and `status` name the two ranks.
fn assert_names_them(sandbox: &Sandbox, command: &str, has_json: bool) {
    add_launcher(sandbox, "launch");
    let format = if has_json { "--format json" } else { "" };
    let line = format!("{command} {format} --out run -- ./launch {}", "reduce:64 allgather sync ".repeat(8));
    let done = sandbox.finish(&mut crate::explain::command(sandbox, &line)).said_once(WARNING);
    let expected = json!([{"ranks": [2, 3], "world": null, "count": 2}]);
    if has_json {
        assert_eq!(done.json()["unseen_ranks"], expected, "{command}");
    }
    let report = sandbox.rangeshim("report run --format json").said_once(WARNING).json();
    assert_eq!(report["unseen_ranks"], expected, "{command}");
    assert!(report["warnings"].to_string().contains(WARNING), "{command}");
    assert_eq!(sandbox.rangeshim("status run --format json").json()["unseen_ranks"], expected, "{command}");
    assert_eq!(sandbox.rangeshim("status run").out.matches(WARNING).count(), 1, "{command}");
}

#[test]
fn list_and_run_name_them() {
    assert_names_them(&Sandbox::new(), "list", true);
    for command in ["run", "run --select reduce", "run --time"] {
        assert_names_them(&Sandbox::new(), command, false);
    }
}

#[test]
fn explain_and_counters_name_them() {
    assert_names_them(&crate::explain::with_cupti(), "explain", true);
    assert_names_them(&crate::counters::with_cupti(), "counters --cupti lib64 --select reduce", true);
}

#[test]
fn ncu_names_them_once_for_all_its_launches() {
    assert_names_them(&Sandbox::new(), "ncu --ncu FAKE --to-end --ranks 0-1 --select reduce", true);
}

#[test]
fn nsys_names_them() {
    let sandbox = Sandbox::new();
    crate::nsys::imitation(&sandbox, "nsys-rep");
    assert_names_them(&sandbox, "nsys --nsys ./nsys --select reduce", true);
    let overhead = "nsys --nsys ./nsys --overhead --select reduce -- ./launch paced:60";
    sandbox.rangeshim(overhead).said_once(WARNING);
}

#[test]
fn the_advice_fits_the_launcher() {
    let sandbox = Sandbox::new();
    for (launcher, advice) in [
        ("mpirun", "Add `-x NAME` to mpirun"),
        ("ray", "Ray's runtime environment"),
        ("deepspeed", ".deepspeed_env"),
        ("apptainer", "inside each container"),
        ("srun", "`srun rangeshim"),
        ("launch", "with --nodes N and the same --out"),
    ] {
        add_launcher(&sandbox, launcher);
        sandbox.rangeshim(&format!("run -- ./{launcher} reduce")).succeeded().said_once(WARNING).said_once(advice);
    }
    sandbox.finish(sandbox.preloaded("./launch", "dir=by-hand").arg("reduce")).succeeded();
    sandbox.rangeshim("report by-hand").said_once(WARNING).said_once("Set LD_PRELOAD and RANGESHIM_DIR");
}

#[test]
fn nodes_whose_out_is_not_shared_name_each_others_ranks() {
    let sandbox = Sandbox::new();
    let nodes = ["0", "1"].map(|node| {
        let line = format!("run --out on-node-{node} -- RANK JOB 2 reduce sync exit:0 --nnodes 2 --node-rank {node}");
        // The stand-in job ends before the options, which are not steps of its script.
        sandbox.start(sandbox.rangeshim_command(&line).env("RANK", node))
    });
    for (node, other) in nodes.into_iter().zip([1, 0]) {
        let warning = format!("rank {other} left no journal");
        node.wait().succeeded().said_once(&warning).said_once("a file system that all nodes share");
    }
}

#[test]
fn ranks_that_are_still_starting_or_are_not_chosen_are_not_named() {
    let sandbox = Sandbox::new();
    let script = "-n 3 bare 2/await:go 0/say:joining init reduce";
    let job = sandbox.start(&mut sandbox.rangeshim_command(&format!("run --select reduce --out run -- JOB {script}")));
    job.wait_for("joining");
    assert_eq!(sandbox.rangeshim("report run --format json").json()["unseen_ranks"], json!([]));
    fs::write(sandbox.path("go"), "").unwrap();
    assert!(!job.wait().succeeded().err.contains("no journal"));
}

#[test]
fn a_damaged_journal_is_not_blamed_on_the_launcher() {
    let sandbox = Sandbox::new();
    sandbox.rangeshim("run --out run -- JOB reduce").succeeded();
    fs::write(&rangeshim_protocol::journal::files_in(&sandbox.path("run")).unwrap()[0], "damaged").unwrap();
    assert_eq!(sandbox.rangeshim("report run --format json").json()["unseen_ranks"], json!([]));
}

#[test]
fn list_names_a_journal_that_it_cannot_read_and_does_not_blame_the_launcher() {
    let sandbox = Sandbox::new();
    add_launcher(&sandbox, "launch");
    fs::write(sandbox.path("job.sh"), "echo damaged >$RANGESHIM_DIR/other.journal; ./launch reduce*8").unwrap();
    let done = sandbox.rangeshim("list --format json -- sh job.sh").said_once("other.journal cannot be read");
    assert!(!done.err.contains(WARNING), "{}", done.err);
    assert_eq!(done.json()["unseen_ranks"], json!([]));
}
