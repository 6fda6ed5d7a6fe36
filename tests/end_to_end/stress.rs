//! Random jobs against a plain model of the selector language, and forks and exits at bad moments.
//!
//! `STRESS_SEED` and `STRESS_CASES` choose other jobs, and more of them.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use proptest::{collection, option, sample};
use rangeshim_protocol::journal::RangeState;

use crate::explain;
use crate::support::Sandbox;

const OPS: [&str; 3] = ["AllReduce", "Broadcast", "Reduce"];

#[derive(Clone, Debug)]
struct Call {
    op: &'static str,
    elements: u64,
    comm: u32,
}

#[derive(Clone, Debug)]
enum Step {
    Call { call: Call, on_new_thread: bool },
    Group { calls: Vec<Call>, depth: usize },
    Capture(Vec<Call>),
    Replay,
}

#[derive(Clone, Debug)]
struct Selector {
    ops: Vec<&'static str>,
    least_bytes: u64,
    comm: Option<u32>,
    skip: u64,
    count: u64,
    every: u64,
    span: u64,
}

fn calls() -> impl Strategy<Value = Call> {
    (sample::select(&OPS[..]), sample::select(&[1, 256][..]), 0..2u32).prop_map(|(op, elements, comm)| Call {
        op,
        elements,
        comm,
    })
}

fn scripts(captures: bool, new_threads: bool) -> impl Strategy<Value = Vec<Step>> {
    let several = || collection::vec(calls(), 1..4);
    let call =
        (calls(), any::<bool>()).prop_map(move |(call, new)| Step::Call { call, on_new_thread: new && new_threads });
    let group = (several(), 1..3usize).prop_map(|(calls, depth)| Step::Group { calls, depth });
    let step = prop_oneof![6 => call, 3 => group, 1 => several().prop_map(Step::Capture), 2 => Just(Step::Replay)];
    collection::vec(step, 4..24).prop_map(move |mut steps| {
        let mut has_graph = false;
        steps.retain(|step| {
            has_graph |= captures && matches!(step, Step::Capture(_));
            has_graph || matches!(step, Step::Call { .. } | Step::Group { .. })
        });
        steps
    })
}

fn selectors() -> impl Strategy<Value = Selector> {
    let filters =
        (sample::subsequence(&OPS[..], 1..=3), sample::select(&[0, 1024][..]), option::weighted(0.3, 0..2u32));
    (filters, 0..4u64, 1..5u64, 1..4u64, 1..4u64).prop_map(|((ops, least_bytes, comm), skip, count, every, span)| {
        Selector { ops, least_bytes, comm, skip, count, every, span }
    })
}

impl Selector {
    fn text(&self) -> String {
        let Selector { ops, least_bytes, comm, skip, count, every, span } = self;
        let comm = comm.map(|comm| format!(",comm={comm}")).unwrap_or_default();
        format!("op={},size={least_bytes}..{comm},skip={skip},count={count},every={every},span={span}", ops.join("+"))
    }

    fn matches(&self, call: &Call) -> bool {
        self.ops.contains(&call.op)
            && 4 * call.elements >= self.least_bytes
            && self.comm.is_none_or(|comm| comm == call.comm)
    }
}

/// The steps in the stand-in job's words.
fn words(steps: &[Step]) -> String {
    let one = |call: &Call, mark| format!("use:{} {mark}{}:{} ", call.comm, call.op.to_lowercase(), call.elements);
    let all = |calls: &[Call]| calls.iter().map(|call| one(call, "")).collect::<String>();
    let words = steps.iter().map(|step| match step {
        Step::Call { call, on_new_thread } => one(call, if *on_new_thread { "~" } else { "" }),
        Step::Group { calls, depth } => "( ".repeat(*depth) + &all(calls) + &") ".repeat(*depth),
        Step::Capture(calls) => format!("capture {}endcapture ", all(calls)),
        Step::Replay => "replay ".into(),
    });
    format!("init {}", words.collect::<String>())
}

/// The calls that go to the GPU together.
fn launches(steps: &[Step]) -> Vec<&[Call]> {
    let mut graph = &[][..];
    let launches = steps.iter().flat_map(|step| match step {
        Step::Call { call, .. } => vec![std::slice::from_ref(call)],
        Step::Group { calls, .. } => vec![&calls[..]],
        Step::Capture(calls) => {
            graph = calls;
            Vec::new()
        }
        // A graph is cut wherever a range starts or ends, so its calls behave as if they were made one by one.
        Step::Replay => graph.chunks(1).collect(),
    });
    launches.collect()
}

#[derive(Debug, PartialEq)]
struct Range {
    occurrence: u64,
    calls: u64,
    closed: bool,
}

/// The matches and the ranges that docs/reference/selectors.md promises.
fn model(selector: &Selector, steps: &[Step]) -> (u64, Vec<Range>) {
    let (mut matches, mut ranges) = (0u64, Vec::<Range>::new());
    for launch in launches(steps) {
        for _ in launch.iter().filter(|call| selector.matches(call)) {
            let in_step = matches.checked_sub(selector.skip).is_some_and(|past| past % selector.every == 0);
            if in_step && (ranges.len() as u64) < selector.count && ranges.iter().all(|range| range.closed) {
                ranges.push(Range { occurrence: matches, calls: 0, closed: false });
            }
            matches += 1;
        }
        if let Some(range) = ranges.last_mut().filter(|range| !range.closed) {
            range.calls += launch.len() as u64;
            range.closed = matches >= range.occurrence + selector.span;
        }
    }
    (matches, ranges)
}

/// Runs random scripts in a job of the shape `options`, in which rank 1 is chosen.
fn agree_with_the_model(options: &str, scripts: impl Strategy<Value = Vec<Step>>) {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let rng_seed = RngSeed::Fixed(setting("STRESS_SEED", 1));
    let config = Config {
        max_shrink_time: 20_000,
        cases: setting("STRESS_CASES", 100) as u32,
        rng_seed,
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&(selectors(), scripts), |(selector, steps)| {
        let (sandbox, settings) = (Sandbox::new(), format!("select={} ranks=1", selector.text()));
        let (script, (matches, ranges)) = (format!("{options} {}", words(&steps)), model(&selector, &steps));
        sandbox.job(&format!("{settings} dir=run"), &script);
        let journals = sandbox.journals("run");
        let made = journals[1].ranges.iter().map(|range| Range {
            occurrence: range.occurrence,
            calls: range.calls,
            closed: range.state == RangeState::Closed,
        });
        prop_assert_eq!(&made.collect::<Vec<_>>(), &ranges, "{} {}", settings, script);
        prop_assert!(
            journals.iter().all(|journal| journal.selectors[0].matches == matches) && journals[0].ranges.is_empty()
        );

        // Without a journal, most calls take a shorter way.
        let labels = || {
            [0, 1].map(|process| sandbox.trace(process)).concat().into_iter().filter(|line| line.starts_with("push"))
        };
        let with_journal: Vec<_> = labels().collect();
        sandbox.job(&settings, &script);
        prop_assert_eq!((labels().collect::<Vec<_>>(), 2 * ranges.len()), (with_journal.clone(), with_journal.len()));
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

#[test]
fn selection_follows_the_model_through_groups_graphs_and_short_lived_threads() {
    agree_with_the_model("-n 2", scripts(true, true));
}

#[test]
fn selection_follows_the_model_with_two_gpus_on_one_thread() {
    agree_with_the_model("-n 1 -g 2", scripts(false, false));
}

/// Without captures: a sibling's would pass a match over or not, as the threads happen to run.
#[test]
fn selection_follows_the_model_with_a_thread_for_each_gpu() {
    agree_with_the_model("-n 1 -g 2 -t", scripts(false, true));
}

#[test]
fn selection_follows_the_model_on_non_blocking_communicators() {
    agree_with_the_model("-n 2 -b", scripts(false, true));
}

#[test]
fn a_job_can_fork_and_exit_while_its_other_threads_are_in_hooks() {
    let sandbox = Sandbox::new();
    let program = sandbox.compile_over_nothing("busy_threads.c");
    for settings in [
        "",
        "dir=run",
        "select=count=all,every=40 dir=run",
        "select=kernel=gemm,count=all,every=40,span=3",
        "select=allgather REARM=allreduce,skip=9,span=5;kernel=gemm",
    ] {
        for _ in 0..3 {
            let done = sandbox.finish(&mut sandbox.preloaded(&program, settings));
            assert!(done.code == 7 && !done.err.contains("fault"), "`{settings}` gave {}: {}", done.code, done.err);
        }
    }
}

#[test]
fn a_fork_waits_while_the_library_registers_an_exit_handler_or_opens_a_library() {
    let sandbox = explain::with_cupti();
    let forker = sandbox.compile("forks_inside_libc.c", "forker.so", &[]);
    let said = |line: &str| sandbox.finish(explain::command(&sandbox, line).env("LD_PRELOAD", &forker)).succeeded().err;
    let steps = explain::short_script(|_| explain::STEP.into());
    let errors = said("run --select reduce -- JOB reduce")
        + &said(&format!("explain {} -- JOB {steps} kernel:last sync", explain::BRIEFLY));
    assert!(!errors.contains("forked inside"), "{errors}");
    for call in ["atexit", "getpwuid_r", "dlopen of libcuda", "dlopen of librangeshim", "dlopen of libcupti"] {
        assert!(errors.contains(&format!("a fork waited for {call}")), "{call}: {errors}");
    }
}
