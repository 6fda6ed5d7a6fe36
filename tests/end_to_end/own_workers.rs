//! The advice for Ray and DeepSpeed, followed under the real ones, on loopback. `ci/own-workers` runs these.

use std::fs;

use crate::support::{JOB, Sandbox};

/// Runs a script with `folders` from `ci/own-workers` in front of `PATH`.
fn shell(sandbox: &Sandbox, script: &str) -> std::process::Command {
    let mut command = sandbox.command("bash");
    let folders = std::env::var("LAUNCHERS").expect("ci/own-workers sets LAUNCHERS");
    command.args(["-ec", &format!("PATH=$PWD:{folders}:$PATH; {script}")]);
    command
}

fn refusal(sandbox: &Sandbox, job: &str) -> String {
    let line = format!("{} counters --cupti lib64 --select reduce --out run -- {job}", crate::support::RANGESHIM);
    sandbox.finish(&mut shell(sandbox, &line)).failed_with("do not inherit the library").err
}

fn assert_has_counters(sandbox: &Sandbox) {
    assert_eq!(
        sandbox.rangeshim("report run --format json").succeeded().json()["ranges"][0]["metrics"][0]["value"],
        100
    );
}

#[test]
#[ignore = "needs Ray"]
fn rays_workers_get_the_library_through_the_line_that_is_given() {
    let sandbox = crate::counters::with_cupti();
    let address = std::env::var("RAY_DASHBOARD").expect("ci/own-workers sets RAY_DASHBOARD");
    let worker = format!(
        "import os, ray, subprocess\nray.get(ray.remote(lambda: subprocess.check_call([{JOB:?}, 'reduce*6'], cwd={:?})).remote())",
        sandbox.path("")
    );
    fs::write(sandbox.path("job.py"), worker).unwrap();
    let advice = refusal(
        &sandbox,
        &format!("ray job submit --address {address} -- python {}", sandbox.path("job.py").display()),
    );
    sandbox.finish(&mut shell(&sandbox, advice.lines().nth(1).unwrap())).succeeded();
    assert_has_counters(&sandbox);
}

#[test]
#[ignore = "needs DeepSpeed"]
fn deepspeeds_workers_get_the_library_through_the_file_that_is_given() {
    let sandbox = crate::counters::with_cupti();
    // As ssh would, this `pdsh` runs its command with none of the caller's variables. Its one host is this machine.
    let pdsh = "#!/bin/bash\nuntil [ $1 = -w ]; do shift; done; shift 2; command=\"$*\"; exec env -i PATH=\"$PATH\" bash -c \"${command//%n/0}\"";
    sandbox.finish(sandbox.command("sh").args(["-c", "printf %s \"$0\" > pdsh; chmod +x pdsh", pdsh])).succeeded();
    fs::write(sandbox.path("hostfile"), "localhost slots=2\n").unwrap();
    let job = format!(
        "deepspeed -H hostfile --force_multi --no_ssh_check --master_addr 127.0.0.1 --no_python --no_local_rank {} {JOB} 2 reduce*6",
        crate::support::fixture("rank").display()
    );
    let advice = refusal(&sandbox, &job);
    let lines: Vec<_> = advice.lines().filter_map(|line| line.strip_prefix("  ")).collect();
    fs::write(sandbox.path(".deepspeed_env"), lines.join("\n")).unwrap();
    sandbox.finish(&mut shell(&sandbox, &job)).succeeded();
    assert_has_counters(&sandbox);
}
