//! The library never harms a job, and is inert until it is used (rules 1 and 2).

use std::fs;

use crate::support::{CUDA, JOB, NCCL, Sandbox};

#[test]
fn with_nothing_asked_the_job_does_exactly_what_it_does_alone() {
    let (sandbox, script) =
        (Sandbox::new(), "allreduce kernel:gemm ( 0/send:1:1 1/recv:1:0 ) split:1 use:1 gather destroy");
    sandbox.job("LD_PRELOAD=", script);
    let alone = sandbox.trace(0);
    sandbox.job("", script).said_nothing();
    assert_eq!(sandbox.trace(0), alone);
}

#[test]
fn loading_starts_no_thread_writes_nothing_and_loads_no_library() {
    let sandbox = Sandbox::new();
    let folder = std::path::Path::new(NCCL).parent().unwrap().display();
    let settings = format!("select=nonsense dir=run log=debug policy=missing LD_LIBRARY_PATH={folder}");
    let done = sandbox.finish(sandbox.preloaded("cat", &settings).args(["/proc/self/status", "/proc/self/maps"]));
    let seen = done.succeeded().said_nothing().out;
    assert!(seen.contains("librangeshim.so") && seen.contains("Threads:\t1\n"));
    assert!(!seen.contains("libnccl") && !seen.contains("libcuda") && !sandbox.path("run").exists());
}

#[test]
fn the_shell_and_the_compiler_behave_as_without_the_library() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("hello.c"), "#include <stdio.h>\nint main(void) { puts(\"hello\"); return 3; }\n").unwrap();
    let script = format!(
        "{} -O2 hello.c -o hello && cksum hello; (./hello | tr a-z A-Z); ./hello; nosuchcommand",
        env!("STANDIN_CC")
    );
    let [alone, preloaded] = ["LD_PRELOAD=", "select=allreduce dir=run"]
        .map(|settings| sandbox.finish(sandbox.preloaded("bash", settings).args(["-c", &script])));
    assert!(alone.out.ends_with("HELLO\nhello\n") && alone.code == 127, "{alone:?}");
    assert_eq!(preloaded, alone);
}

#[test]
fn errno_and_a_pending_dlerror_pass_through_every_kind_of_hook() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("keeps_errors.c", "keeps_errors", &[NCCL, CUDA]);
    for settings in ["LD_PRELOAD=", "", "select=count=all dir=run", "select=count=all dir=/dev/null/run"] {
        sandbox.finish(&mut sandbox.preloaded(&program, settings)).succeeded();
    }
    assert_eq!(sandbox.timeline(0), "[ ] [ ] gemm");
}

#[test]
fn a_thread_can_unwind_through_the_hooks() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile_over_nothing("unwinds.c");
    for settings in ["", "dir=run", "select=allgather", "select=count=all", "select=kernel=gemm,count=all"] {
        let done = sandbox.finish(&mut sandbox.preloaded(&program, settings));
        assert_eq!(done.code, 0, "`{settings}`: {}", done.err);
    }
}

#[test]
fn bad_settings_warn_once_and_the_job_runs_on() {
    let sandbox = Sandbox::new();
    fs::write(sandbox.path("text"), "op=allreduce").unwrap();
    for (settings, cause) in [
        ("select=op=allreduse", "did you mean `allreduce`?"),
        ("select=reduce ranks=first", "RANGESHIM_RANKS: bad rank list"),
        ("select=reduce marker=nvxt", "did you mean `nvtx`?"),
        ("select=reduce policy=text", "not a rangeshim policy file"),
        ("policy=missing", "No such file"),
        ("time=1 dir=run", "RANGESHIM_TIME does nothing without RANGESHIM_SELECT"),
        ("metrics=dram dir=run", "RANGESHIM_METRICS does nothing without RANGESHIM_SELECT"),
        ("log=loud", "`loud` is not a level"),
        ("rank=first", "`first` is not a rank"),
    ] {
        sandbox.job(settings, "-n 1 reduce*2 init kernel:ran").said_once(cause);
        assert_eq!(sandbox.timeline(0), "ran");
    }
}

#[test]
fn a_journal_that_cannot_be_kept_costs_neither_the_job_nor_the_range() {
    let sandbox = Sandbox::new();
    let unusable = sandbox.job("select=reduce dir=/dev/null/run", "reduce");
    assert_eq!(sandbox.timeline(0), "[ Reduce ]");
    let mut limited = sandbox.preloaded("bash", "select=reduce dir=run");
    let limited = sandbox.finish(limited.args(["-c", "ulimit -f 320; exec $0 reduce", JOB])).succeeded();
    assert_eq!(sandbox.timeline(0), "[ Reduce ]");
    for done in [unusable, limited] {
        assert_eq!(done.err.matches("no journal can be kept").count(), 2, "{}", done.err);
    }
}

#[test]
fn a_warning_to_a_pipe_that_nobody_reads_does_not_kill_the_job() {
    let sandbox = Sandbox::new();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(sandbox.preloaded(JOB, "select=nonsense").arg("reduce").stderr(writer).status().unwrap().success());
}

#[test]
fn a_forked_worker_neither_marks_nor_writes_in_its_parents_journal() {
    let sandbox = Sandbox::new();
    sandbox.job("select=allreduce,span=2 dir=run", "allreduce fork allreduce fork").said_nothing();
    assert_eq!(sandbox.timeline(0), "[ AllReduce AllReduce ]");
    let journals = sandbox.journals("run");
    assert_eq!((journals.len(), journals[0].recent.len()), (2, 2));
}

#[test]
fn a_child_that_is_forked_while_we_read_the_loaded_objects_can_load_libraries() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("forks_and_loads.c", "forks", &[NCCL, CUDA]);
    sandbox.finish(&mut sandbox.preloaded(program, "")).succeeded();
}

#[test]
fn the_header_works_with_the_library_and_does_nothing_without_it() {
    let sandbox = Sandbox::new();
    sandbox.compile("header_alone.c", "strict", &["-std=c99", "-pedantic", "-Wextra"]);
    assert_eq!(sandbox.finish(&mut sandbox.command(sandbox.path("strict"))).succeeded().out, "absent 1 1 1\n");
    let version = env!("CARGO_PKG_VERSION");
    let present = sandbox.finish(&mut sandbox.preloaded(sandbox.path("strict"), "")).said_once("did you mean");
    assert_eq!(present.out, format!("{version} 0 2 0\n"));

    for flags in [&[NCCL, CUDA][..], &[NCCL, CUDA, "-no-pie"]] {
        let program = sandbox.compile("header_arms.c", "arms", flags);
        sandbox.finish(&mut sandbox.preloaded(&program, "")).succeeded();
        assert_eq!(sandbox.timeline(0), "SendRecv SendRecv [ SendRecv ] SendRecv [ SendRecv ] SendRecv");
    }
}

#[test]
fn arming_for_each_request_keeps_no_memory_and_counts_from_each_arming() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile("arms_often.c", "program", &[NCCL, CUDA]);
    let kept: i64 = sandbox.finish(&mut sandbox.preloaded(program, "dir=run")).succeeded().out.trim().parse().unwrap();
    assert!(kept < 20_000, "{kept} bytes were kept");
    assert_eq!(sandbox.timeline(0), ["SendRecv [ SendRecv ] SendRecv"; 2].join(" "));
}
