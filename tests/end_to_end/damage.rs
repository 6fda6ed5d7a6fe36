//! What users and their tools do to a run directory, while the job runs and afterwards.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use rangeshim_protocol::journal;

use crate::support::{JOB, RANGESHIM, Sandbox};

#[test]
fn a_job_runs_to_its_end_whatever_is_done_to_its_live_journals() {
    for damage in ["truncate -s 0", "truncate -s 5000", "shred -n 1", "rm"] {
        let sandbox = Sandbox::new();
        let script = "allreduce 0/say:ready await:go sleep:100 init allreduce*3000 kernel:gemm sync 0/say:ended";
        let running = sandbox.start(sandbox.preloaded(JOB, "dir=run select=allreduce,skip=9").args(script.split(' ')));
        running.wait_for("ready");
        sandbox.finish(sandbox.command("sh").args(["-c", &format!("{damage} run/*.journal; touch go")])).succeeded();
        assert!(running.wait().succeeded().out.contains("ended"), "{damage}");
    }
}

#[test]
fn a_sigbus_that_is_not_a_journals_still_ends_the_job() {
    let sandbox = Sandbox::new();
    let running =
        sandbox.start(sandbox.preloaded(JOB, "dir=run").args(["-n", "1", "allreduce", "say:ready", "await:never"]));
    running.wait_for("ready");
    let pid = rustix::process::Pid::from_raw(sandbox.journals("run")[0].origin.pid as i32).unwrap();
    rustix::process::kill_process(pid, rustix::process::Signal::BUS).unwrap();
    assert_ne!(running.wait().code, 0);
}

#[test]
fn a_sigbus_handler_that_passes_signals_on_to_ours_is_called_once() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("chains_sigbus.c", "program", &[crate::support::NCCL, crate::support::CUDA]);
    sandbox.finish(&mut sandbox.preloaded(&program, "dir=run")).succeeded();
}

#[test]
fn a_sigbus_handler_that_the_job_installs_later_gets_its_own_faults_and_no_journals() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("handles_sigbus.c", "program", &[crate::support::NCCL, crate::support::CUDA]);
    for function in ["sigaction", "signal", "__sysv_signal"] {
        let done = sandbox.finish(sandbox.preloaded(&program, "dir=run").arg(function));
        assert_eq!(done.code, 0, "{function}: {}", done.err);
    }
}

#[test]
fn what_is_whole_is_read_and_what_is_not_is_named() {
    let sandbox = Sandbox::new();
    sandbox.rangeshim("run --time --out run -- JOB allreduce*9 sync").succeeded();
    let whole = sandbox.rangeshim("report run --format json").succeeded().json();
    for file in ["._a.journal", "times/._a.jsonl", "tasks/._0.json"] {
        fs::write(sandbox.path(&format!("run/{file}")), b"\0\x05\x16\x07").unwrap();
    }
    let manifest = fs::read_to_string(sandbox.path("run/run.json")).unwrap();
    fs::write(sandbox.path("run/run.json"), format!("\u{feff}{}", manifest.replace('\n', "\r\n"))).unwrap();
    assert_eq!(sandbox.rangeshim("report run --format json").succeeded().json(), whole);

    fs::write(sandbox.path("run/run.json"), "").unwrap();
    fs::write(sandbox.path("run/a.diagnosis"), "{").unwrap();
    fs::create_dir(sandbox.path("run/counters")).unwrap();
    for file in ["run/times/zeros.jsonl", "run/counters/zeros.json"] {
        fs::File::create(sandbox.path(file)).unwrap().set_len(4 << 30).unwrap();
    }
    assert!(
        sandbox.rangeshim("status run").succeeded().said_once("run.json").said_once("a.diagnosis").out.contains("0-1")
    );
    let capped = format!("ulimit -v 2000000; exec {RANGESHIM} report run --format json");
    let done = sandbox.finish(sandbox.command("sh").args(["-c", &capped])).failed_with("a line of over 16MiB");
    assert!(done.err.contains("larger than 256MiB") && done.err.contains("run.json"), "{done:?}");
    assert_eq!(done.json()["timings"], whole["timings"]);
}

#[test]
fn without_a_ranks_journal_or_times_nobody_is_cleared_of_being_slow() {
    for files in ["run/*.journal", "run/times/*"] {
        for which in ["head", "tail"] {
            let sandbox = Sandbox::new();
            sandbox
                .rangeshim(&format!("run --time --out run -- JOB -n 3 {}", "allgather allreduce:100 sync ".repeat(12)))
                .succeeded();
            sandbox.finish(sandbox.command("sh").args(["-c", &format!("rm $(ls {files} | {which} -1)")])).succeeded();
            let text = sandbox.rangeshim("report run").out;
            assert!(text.starts_with("Cannot check for stragglers: a rank"), "{files}: {text}");
        }
    }
}

#[test]
fn report_fails_for_a_run_that_was_to_measure_and_did_not() {
    let sandbox = Sandbox::new();
    for (flags, code) in [("--select send", 1), ("--time --select send", 1), ("--select reduce", 0), ("", 0)] {
        sandbox.rangeshim(&format!("run {flags} -- JOB reduce")).succeeded();
        assert_eq!(sandbox.rangeshim("report").code, code, "{flags}");
    }
}

#[test]
fn ncu_keeps_its_result_in_a_folder_whose_name_is_not_utf_8() {
    let (sandbox, folder) = (Sandbox::new(), OsStr::from_bytes(b"r\xe9sultats"));
    let mut command = sandbox.rangeshim_command("ncu --ncu FAKE --format json --select reduce --out");
    let done = sandbox.finish(command.arg(folder).args(["--", JOB, "reduce"]));
    assert_eq!(done.succeeded().json()["ranges"][0]["metrics"][0]["value"], 100);
}

#[test]
fn a_long_warning_is_printed_once_and_without_a_kernels_escapes() {
    let sandbox = Sandbox::new();
    let kernels: String = (0..12).map(|at| format!(" kernel:\x1b[31m{}{at}", "long".repeat(12))).collect();
    let done = sandbox
        .rangeshim(&format!("run --select kernel=none -- JOB {kernels}"))
        .succeeded()
        .said_once("matched nothing");
    assert!(!done.err.contains('\x1b'));
    sandbox.rangeshim("report").said_once("matched nothing");
}

#[test]
fn list_says_when_it_has_no_room_for_more_kernels() {
    let sandbox = Sandbox::new();
    let kernels: String = (0..300).map(|at| format!(" kernel:{}{at}", "long".repeat(25))).collect();
    sandbox.rangeshim(&format!("list --kernels --out run -- JOB {kernels}")).succeeded().said_once("are not listed");
    assert!(sandbox.journals("run").iter().any(journal::Snapshot::may_lack_kernel_names));
}
