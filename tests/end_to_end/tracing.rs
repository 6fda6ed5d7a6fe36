//! CUPTI is attached and detached without harm to the job. The stand-in CUPTI aborts wherever the real one may crash or
//! hang.
//!
//! The jobs here have no schedule of their own, and the tests open and close the windows as the command would.

use std::ffi::OsStr;
use std::fs;
use std::process::Command;

use rangeshim_protocol::files;
use rangeshim_protocol::trace::{self, State, Trace, Window};

use crate::explain::with_cupti;
use crate::support::{CUDA, JOB, LIBRARY, NCCL, Sandbox, eventually};

fn explained_job(sandbox: &Sandbox, program: impl AsRef<OsStr>, settings: &str) -> Command {
    let mut command = sandbox.preloaded(program, &format!("explain=3 for=ordered dir=run {settings}"));
    command.env("CUDA_HOME", sandbox.path(""));
    command
}

fn post_window(sandbox: &Sandbox, number: u32, state: State) {
    let window = Window { format: trace::FORMAT, ordinal: 1, number, state, wanted: 3, ..Window::default() };
    window.post(&sandbox.path("run/traces"), u64::MAX).unwrap();
}

/// Opens a window, and waits until it `has_been_noticed`.
fn open_window(sandbox: &Sandbox, number: u32, has_been_noticed: impl Fn() -> bool) {
    // A process that has no communicator leaves a window at once.
    let has_communicators = || {
        let journals = sandbox.journals("run");
        !journals.is_empty() && journals.iter().all(|journal| !journal.comms.is_empty())
    };
    eventually(has_communicators, || "communicators".into());
    post_window(sandbox, number, State::Open);
    eventually(has_been_noticed, || format!("window {number} to be noticed"));
}

fn close_window(sandbox: &Sandbox, number: u32) {
    post_window(sandbox, number, State::Closed);
}

fn count(sandbox: &Sandbox, process: u32, event: &str) -> usize {
    sandbox.trace(process).iter().filter(|line| *line == event).count()
}

/// Waits until the run has this many traces.
fn traces(sandbox: &Sandbox, expected: usize) -> Vec<Trace> {
    let saved = || files::with_extension(&sandbox.path("run/traces"), trace::TRACE).unwrap();
    eventually(|| saved().len() == expected, || format!("{expected} traces"));
    saved().iter().map(|file| trace::read(file).unwrap()).collect()
}

/// Whether a process has noticed the window, and has neither begun to trace nor given that up.
fn is_any_trying(sandbox: &Sandbox) -> bool {
    !files::with_extension(&sandbox.path("run/traces"), trace::BEHIND).unwrap().is_empty()
}

fn touch(sandbox: &Sandbox, name: &str) {
    fs::write(sandbox.path(name), "").unwrap();
}

#[test]
fn cupti_is_detached_after_each_window_while_other_threads_make_memsets_and_replay_unknown_graphs() {
    const WINDOWS: usize = 12;
    let sandbox = with_cupti();
    let threads = sandbox.compile("submits_meanwhile.c", "threads.so", &[CUDA]);
    let mut command = explained_job(&sandbox, JOB, "CUPTI_SLOW_CALLS=2000");
    command.env("LD_PRELOAD", format!("{} {}", LIBRARY, threads.display()));
    let running = sandbox.start(command.arg("paced:100000"));
    for number in 1..=WINDOWS {
        open_window(&sandbox, number as u32, || {
            [0, 1].map(|process| count(&sandbox, process, "attach")) == [number; 2]
        });
        close_window(&sandbox, number as u32);
        assert!(traces(&sandbox, 2 * number).iter().all(|trace| trace.unavailable.is_none()));
        assert_eq!([0, 1].map(|process| count(&sandbox, process, "detach")), [number; 2]);
    }
    assert_eq!(running.printed(), "");
}

#[test]
fn a_job_with_a_receive_that_stays_posted_is_timed_and_never_traced() {
    let sandbox = with_cupti();
    let script = "stream:1 0/recv:4:1 stream:0 allreduce say:posted await:go 1/send:4:0";
    let running = sandbox.start(explained_job(&sandbox, JOB, "").args(script.split(' ')));
    running.wait_for("posted");
    open_window(&sandbox, 1, || count(&sandbox, 1, "attach") == 1 && is_any_trying(&sandbox));
    eventually(|| !is_any_trying(&sandbox), || "the last try".into());
    close_window(&sandbox, 1);
    let reasons = Vec::from_iter(traces(&sandbox, 2).into_iter().filter_map(|trace| trace.unavailable));
    assert!(matches!(&reasons[..], [only] if only.contains("A receive that stays posted")), "{reasons:?}");
    touch(&sandbox, "go");
    running.wait().succeeded();
    assert_eq!([0, 1].map(|process| count(&sandbox, process, "attach")), [0, 1]);
}

#[test]
fn a_gpu_that_is_busy_when_the_window_closes_keeps_cupti_only_until_it_is_idle() {
    let sandbox = with_cupti();
    let script = "allreduce await:post 0/recv:4:1 0/say:posted await:go 1/send:4:0 sync await:stop";
    let running = sandbox.start(explained_job(&sandbox, JOB, "").args(script.split(' ')));
    open_window(&sandbox, 1, || count(&sandbox, 0, "attach") == 1);
    touch(&sandbox, "post");
    running.wait_for("posted");
    close_window(&sandbox, 1);
    running.wait_for("CUPTI stays attached");
    assert_eq!(count(&sandbox, 0, "detach"), 0);
    touch(&sandbox, "go");
    eventually(|| count(&sandbox, 0, "detach") == 1, || "CUPTI to be detached".into());
    touch(&sandbox, "stop");
    running.wait().succeeded();
}

#[test]
fn a_capture_that_is_under_way_when_the_window_closes_is_left_to_end_first() {
    let sandbox = with_cupti();
    let script = "-n 1 await:begin capture kernel:a say:capturing await:go endcapture replay sync await:stop";
    let running = sandbox.start(explained_job(&sandbox, JOB, "").args(script.split(' ')));
    open_window(&sandbox, 1, || count(&sandbox, 0, "attach") == 1);
    touch(&sandbox, "begin");
    running.wait_for("capturing");
    close_window(&sandbox, 1);
    // The rank looks at the window 40 times a second.
    std::thread::sleep(std::time::Duration::from_millis(300));
    assert_eq!(count(&sandbox, 0, "detach"), 0);
    touch(&sandbox, "go");
    assert_eq!(traces(&sandbox, 1)[0].unavailable, None);
    touch(&sandbox, "stop");
    running.wait().succeeded().said_nothing();
}

/// Runs a job that subscribes to CUPTI around a window, and checks that it gets its records. Returns how often CUPTI
/// was attached and detached.
fn beside_a_subscriber(settings: &str) -> [usize; 2] {
    let sandbox = with_cupti();
    sandbox.compile("subscribes_on_load.c", "on_load.so", &[]);
    let program = sandbox.compile("subscribes.c", "subscribes", &["-fPIC", "-rdynamic", NCCL, CUDA, "libcupti.so.13"]);
    let running = sandbox.start(&mut explained_job(&sandbox, program, &format!("log=debug {settings}")));
    if settings.contains("BEFORE") {
        running.wait_for("subscribed");
    }
    open_window(&sandbox, 1, || running.printed().contains("subscribed") && running.printed().contains("window 1"));
    close_window(&sandbox, 1);
    assert!(traces(&sandbox, 1)[0].unavailable.as_ref().unwrap().contains("the job uses CUPTI itself"));
    touch(&sandbox, "stop");
    assert_eq!(running.wait().succeeded().out, "subscribed\nhas its records\n", "{settings}");
    ["attach", "detach"].map(|event| count(&sandbox, 0, event))
}

#[test]
fn cupti_is_detached_before_the_job_subscribes_by_any_function_and_never_attached_after_that() {
    for way in ["cuptiSubscribe", "cuptiSubscribe_v2", "cuptiSubscribe_v2 BY_DLSYM=1"] {
        assert_eq!(beside_a_subscriber(&format!("SUBSCRIBE_WITH={way}")), [2, 1], "{way}");
        assert_eq!(beside_a_subscriber(&format!("SUBSCRIBE_WITH={way} BEFORE=1")), [1, 0], "{way}");
    }
}

#[test]
fn a_job_that_subscribes_while_its_gpu_is_never_idle_takes_cupti_over() {
    assert_eq!(beside_a_subscriber("SUBSCRIBE_WITH=cuptiSubscribe BUSY=1"), [1, 0]);
}

#[test]
fn a_job_that_subscribes_with_the_loaders_lock_held_takes_cupti_over() {
    assert_eq!(beside_a_subscriber("SUBSCRIBE_WITH=cuptiSubscribe ON_LOAD=./on_load.so"), [1, 0]);
}

#[test]
fn the_background_thread_reads_no_variable_of_the_jobs() {
    let sandbox = with_cupti();
    let watcher = sandbox.compile("watches_getenv.c", "watcher.so", &[]);
    let mut command = explained_job(&sandbox, JOB, &format!("LD_PRELOAD={LIBRARY}:{}", watcher.display()));
    let running = sandbox.start(command.args(["-n", "1", "allreduce", "await:stop"]));
    open_window(&sandbox, 1, || count(&sandbox, 0, "attach") == 1);
    close_window(&sandbox, 1);
    assert_eq!(traces(&sandbox, 1)[0].unavailable, None);
    touch(&sandbox, "stop");
    running.wait().succeeded().said_nothing();
}

#[test]
fn a_fault_on_the_background_thread_reaches_the_jobs_handler() {
    let sandbox = Sandbox::new();
    let crash = sandbox.compile("crashes_in_background.c", "crash.so", &[]);
    let mut command = sandbox.preloaded(JOB, "dir=run");
    command.env("LD_PRELOAD", format!("{} {}", LIBRARY, crash.display()));
    let done = sandbox.finish(command.args(["-n", "1", "allreduce", "await:never"]));
    assert_eq!(done.succeeded().out, "the job's handler ran\n");
}
