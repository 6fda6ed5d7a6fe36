//! Secrets on the job's command line stay out of what is stored or passed on, and the rest of that line is kept.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;

use crate::explain::{self, with_cupti};
use crate::support::{JOB, Sandbox};

const SECRETS: [&str; 3] = ["HF_TOKEN=hf_SECRET1", "--api-key", "SECRET2"];

#[track_caller]
fn assert_no_file_has_a_secret(sandbox: &Sandbox) {
    let found = sandbox.finish(&mut sandbox.line("grep -rl SECRET run"));
    assert_eq!((found.code, found.out.as_str()), (1, ""));
}

#[test]
fn the_next_command_gives_the_job_every_byte_again_but_those_of_its_secrets() {
    let sandbox = with_cupti();
    // The largest cause is a kernel, so that the next step is a command.
    let step = "0/busy:2 1/busy:70 allgather:100 busy:2 allreduce:1000 sync ";
    fs::write(sandbox.path("job"), format!("printf '%s\\0' \"$@\" >arguments; exec {JOB} {}", step.repeat(30)))
        .unwrap();
    let odd = [&b"\t"[..], b"a\r\x1b[0m\n", b"caf\xe9", b"it's $HOME!"];
    let mut command = explain::command(&sandbox, "explain --out run -- sh job");
    let answer = sandbox.finish(command.args(odd.map(OsStr::from_bytes)).args(SECRETS)).succeeded().out;
    assert!(answer.contains("with your secrets in the place of ***"), "{answer}");
    assert_no_file_has_a_secret(&sandbox);
    for format in ["table", "json", "html", "csv", "perfetto"] {
        assert!(!sandbox.rangeshim(&format!("report run --format {format}")).succeeded().out.contains("SECRET"));
    }

    let (_, job) = answer.lines().last().unwrap().split_once(" -- ").unwrap();
    sandbox.finish(sandbox.command("bash").args(["-c", job])).succeeded();
    let expected = [odd.join(&0), b"\0HF_TOKEN=***\0--api-key\0***\0".to_vec()].concat();
    assert_eq!(fs::read(sandbox.path("arguments")).unwrap(), expected);
}

#[test]
fn a_run_that_an_earlier_release_stored_with_its_secrets_is_reported_without_them() {
    let sandbox = Sandbox::new();
    sandbox.rangeshim("run --time --out run -- env HF_TOKEN=other JOB allreduce*3 sync").succeeded();
    let manifest = fs::read_to_string(sandbox.path("run/run.json")).unwrap();
    fs::write(sandbox.path("run/run.json"), manifest.replace("***", "SECRET")).unwrap();
    let page = sandbox.rangeshim("report run --format html").succeeded().out;
    assert!(page.contains("HF_TOKEN=***") && !page.contains("SECRET"));
}

#[test]
fn logs_diagnoses_and_refusals_have_no_secret() {
    let echo = format!("trap 'echo \"$@\"; exit' INT; echo \"$@\"; {JOB} reduce await:never & wait");
    for (flags, script) in [
        ("run --select reduce --stop-after", &echo[..]),
        ("ncu --ncu FAKE --select reduce", &echo),
        ("list --stall-timeout 1s", "sleep 100; true"),
        ("ncu --ncu nowhere --nodes 2 --select reduce", "true"),
    ] {
        let sandbox = Sandbox::new();
        let mut command = sandbox.rangeshim_command(&format!("{flags} --out run -- sh -c"));
        sandbox.finish(command.args([script, "sh"]).args(SECRETS));
        assert_no_file_has_a_secret(&sandbox);
        let masked = sandbox.finish(&mut sandbox.line("grep -rlF --exclude=run.json HF_TOKEN=*** run"));
        assert_eq!(masked.code, 0, "{flags}");
    }
}

#[test]
fn a_secret_that_the_job_prints_in_two_parts_is_masked_in_the_log() {
    let sandbox = Sandbox::new();
    let in_two_parts = "printf 'a %.3s' $0; sleep 0.2; printf '%s b SEC' ${0#???}";
    let script = format!("leave() {{ {in_two_parts}; exit; }}; trap leave INT; {JOB} reduce await:never & wait");
    let mut command = sandbox.rangeshim_command("run --select reduce --stop-after --out run -- sh -c");
    sandbox.finish(command.args([&script, "SECRET2", "--api-key", "SECRET2"]));
    assert!(fs::read_to_string(sandbox.path("run/ending-0.log")).unwrap().ends_with("a *** b SEC"));
}

#[test]
fn only_their_owner_can_open_nsight_reports_that_hold_a_secret() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("run")).unwrap();
    fs::set_permissions(sandbox.path("run"), fs::Permissions::from_mode(0o775)).unwrap();
    let done = sandbox.rangeshim("ncu --ncu FAKE --select reduce --out run -- env HF_TOKEN=hf_SECRET1 JOB reduce");
    done.succeeded().said_once("only you can open");
    let mode = |folder| sandbox.path(folder).metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!(["run", "run/rank-0"].map(mode), [0o775, 0o700]);
}
