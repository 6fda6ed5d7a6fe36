//! Random servers that capture graphs at start-up, and then get requests in bursts, with one planted fault or none.

use std::collections::BTreeMap;
use std::ops::Range;

use rangeshim_made_up::Random;
use rangeshim_protocol::hosts::{HostState, HostWriter};
use rangeshim_protocol::times::{Extra, LaunchKind, Sample};
use rangeshim_protocol::{Frame, Op};

use super::MS;
use super::job::PlayedJob;
use super::recorded::RecordedJob;
use crate::times::cover::Cover;
use crate::times::{CannotTell, CauseKind, PhaseKind, SlowCause, TimesResult, Unexplained, WatchProgress};

const JOBS: u32 = 12;
const LAYERS: usize = 4;
const TOKEN_BYTES: u64 = 8192;
const GRAPH_SIZES: [u64; 4] = [1, 2, 4, 8];
const USUAL_LINE: u32 = 10;
const FAULTY_LINE: u32 = 20;
const IDLE_LINE: u32 = 30;
const CAPTURE_LINE: u32 = 40;
/// A line number that stands for the host being inside a collective of `torch.distributed`, and not in the job's code.
const IN_GLOO: u32 = 50;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Engine {
    /// Decodes with a whole graph and an eager all-gather, and runs short prompts in pieces, as vLLM does.
    WholeAndPieces,
    /// The graph has the all-gather too, and prompts are eager, as in SGLang.
    WholeWithLogits,
    OnlyPieces,
    /// Has two graphs for each size, and uses them in turn.
    InTurn,
}

const ENGINES: [Engine; 4] = [Engine::WholeAndPieces, Engine::WholeWithLogits, Engine::OnlyPieces, Engine::InTurn];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    LateHost,
    /// The other hosts wait for the late one in Gloo, so all launch together.
    LateBeforeGloo,
    SlowGpu,
    Pause,
    PauseBeforeGloo,
    StallOfAllHosts,
}

struct Server {
    random: Random,
    job: PlayedJob,
    ranks: Vec<usize>,
    engine: Engine,
    fault: Option<Fault>,
    culprit: usize,
    /// When each rank's host was at another line than the usual one.
    lines: Vec<Vec<(Range<i64>, u32)>>,
    /// The steps that are traced, counted from the end of start-up.
    traced: Range<usize>,
    /// Each rank's traced launches, as their events have timed them.
    in_windows: Vec<Vec<Sample>>,
    /// By the server's own clock: the times of the steps of each number of tokens, where 0 stands for prompts.
    clock: BTreeMap<u64, Vec<i64>>,
    steps: usize,
    idle_ns: i64,
    lost_ns: i64,
}

impl Server {
    fn start(seed: u32, engine: Engine, fault: Option<Fault>) -> Server {
        let mut random = Random::new(seed);
        let count = 2 + random.below(3);
        let mut server = Server {
            job: PlayedJob::new(count, 70 * MS as u64),
            ranks: Vec::from_iter(0..count),
            culprit: random.below(count),
            lines: vec![Vec::new(); count],
            traced: 30..70,
            in_windows: vec![Vec::new(); count],
            clock: BTreeMap::new(),
            steps: 0,
            idle_ns: 0,
            lost_ns: 0,
            random,
            engine,
            fault,
        };
        for tokens in GRAPH_SIZES.repeat(3) {
            (0..LAYERS).for_each(|_| server.eagerly(|server| server.layer(tokens)));
            server.eagerly(Server::logits);
            server.all_wait(200 * MS, CAPTURE_LINE);
        }
        server.all_wait(5000 * MS, IDLE_LINE);
        server
    }

    fn play(seed: u32, engine: Engine, fault: Option<Fault>) -> Server {
        let mut server = Server::start(seed, engine, fault);
        for burst in 0..8 {
            if burst != 0 {
                let time = (100 + server.random.below(900) as i64) * MS;
                server.all_wait(time, IDLE_LINE);
                server.idle_ns += time;
            }
            server.burst();
        }
        server
    }

    /// Requests come one after the other, and then end.
    fn burst(&mut self) {
        let most = 1 + self.random.below(GRAPH_SIZES.len());
        for (at, tokens) in GRAPH_SIZES[..most].iter().chain(GRAPH_SIZES[..most].iter().rev()).enumerate() {
            if at < most {
                let length = 20 + self.random.below(200) as u64;
                self.step(length, false);
            }
            for number in 0..4 + self.random.below(10) {
                self.step(*tokens, at == 0 && number == 3);
            }
        }
    }

    fn wait(&mut self, rank: usize, time: i64, line: u32) {
        self.lines[rank].push((self.job.idle(rank, time), line));
    }

    fn all_wait(&mut self, time: i64, line: u32) {
        self.ranks.clone().into_iter().for_each(|rank| self.wait(rank, time, line));
    }

    fn step(&mut self, tokens: u64, may_pause: bool) {
        let began = self.job.now[0];
        let delay_ns = match self.fault {
            Some(Fault::LateHost | Fault::LateBeforeGloo) => 8 * MS,
            Some(Fault::Pause | Fault::PauseBeforeGloo | Fault::StallOfAllHosts) if may_pause => 400 * MS,
            _ => 0,
        };
        self.lost_ns += delay_ns;
        for rank in self.ranks.clone() {
            match self.fault {
                _ if rank == self.culprit => self.wait(rank, delay_ns, FAULTY_LINE),
                Some(Fault::StallOfAllHosts) => self.wait(rank, delay_ns, FAULTY_LINE),
                Some(Fault::LateBeforeGloo | Fault::PauseBeforeGloo) => self.wait(rank, delay_ns, IN_GLOO),
                _ => {}
            }
            self.job.idle(rank, self.random.about(MS / 2, 30));
        }
        let decodes = GRAPH_SIZES.contains(&tokens);
        let layers = |server: &mut Server| (0..LAYERS).for_each(|_| server.layer(tokens));
        let graph = tokens as u32 * 100;
        match self.engine {
            Engine::WholeAndPieces if decodes => self.replay(graph, layers),
            Engine::InTurn if decodes => self.replay(graph + self.steps as u32 % 2, layers),
            Engine::WholeWithLogits if decodes => self.replay(graph, |server| {
                layers(server);
                server.logits();
            }),
            Engine::OnlyPieces if decodes => {
                (0..LAYERS as u32).for_each(|at| self.replay(graph + at, |it| it.layer(tokens)))
            }
            Engine::WholeAndPieces if tokens <= 128 => {
                (0..LAYERS as u32).for_each(|at| self.replay(at, |it| it.layer(128)))
            }
            _ => self.eagerly(layers),
        }
        if !(decodes && self.engine == Engine::WholeWithLogits) {
            self.eagerly(Server::logits);
        }
        self.clock.entry(if decodes { tokens } else { 0 }).or_default().push(self.job.now[0] - began);
        self.steps += 1;
    }

    fn layer(&mut self, tokens: u64) {
        for _ in 0..2 {
            let time = MS + tokens as i64 * MS / 20;
            for rank in self.ranks.clone() {
                let is_slow = self.fault == Some(Fault::SlowGpu) && rank == self.culprit;
                self.lost_ns += if is_slow && self.job.now[0] > 7000 * MS { time } else { 0 };
                self.job.compute(rank, "gemm", tokens, self.random.about(if is_slow { 2 * time } else { time }, 2));
            }
            self.job.size = tokens * TOKEN_BYTES;
            self.job.collective(Op::AllReduce, &self.ranks, MS / 10);
        }
    }

    fn logits(&mut self) {
        self.job.size = 1000;
        self.job.collective(Op::AllGather, &self.ranks, MS / 10);
    }

    fn is_traced(&self) -> bool {
        self.traced.contains(&self.steps)
    }

    fn eagerly(&mut self, work: impl FnOnce(&mut Server)) {
        let first = self.job.ranks[0].samples.len();
        work(self);
        let is_traced = self.is_traced();
        for (timed, in_windows) in self.job.ranks.iter_mut().zip(&mut self.in_windows) {
            for sample in &mut timed.samples[first..] {
                if is_traced {
                    in_windows.push(Sample { extra: None, ..*sample });
                } else {
                    sample.extra = None;
                }
            }
        }
    }

    /// Does `work` as a replay of the graph with this `number`, whose calls only a trace tells apart.
    fn replay(&mut self, number: u32, work: impl FnOnce(&mut Server)) {
        let starts = self.job.now.clone();
        let first = self.job.ranks[0].samples.len();
        let first_kernel = self.job.activity(0).kernels.len();
        work(self);
        for rank in self.ranks.clone() {
            self.job.activity(rank).kernels[first_kernel..].iter_mut().for_each(|kernel| kernel.is_replayed = true);
            let is_traced = self.is_traced();
            let timed = &mut self.job.ranks[rank];
            let mut calls = timed.samples.split_off(first);
            let kind = LaunchKind { graph: true, calls: calls.len() as u32, ..timed.kind_of(&calls[0]).clone() };
            if !timed.kinds.contains(&kind) {
                timed.kinds.push(kind.clone());
            }
            let replay = Sample {
                layer: None,
                kind: timed.kinds.iter().position(|known| *known == kind).unwrap() as u32,
                sequence: calls[0].sequence,
                start: starts[rank],
                time: (self.job.now[rank] - starts[rank]) as u64,
                size: calls.iter().map(|call| call.size).sum(),
                extra: Some(Box::new(Extra { graph: Some(number), ..Extra::default() })),
            };
            if is_traced {
                let traced = calls[0].extra.clone();
                calls.iter_mut().for_each(|call| call.extra = traced.clone());
                timed.samples.extend(calls);
                timed.split_replays.push(Sample { extra: traced, ..replay });
                self.in_windows[rank].push(replay);
            } else {
                timed.samples.push(replay);
            }
        }
    }

    /// Completes the ranks' records with the samples of their hosts, and drops the kernels outside the trace.
    fn record(&mut self) -> &PlayedJob {
        for rank in self.ranks.clone() {
            let busy = Cover::of(self.job.activity(rank).kernels.iter().map(|kernel| kernel.during.clone()));
            let mut writer = HostWriter::default();
            let mut time = 0;
            while time < self.job.now[rank] {
                let lines = &self.lines[rank];
                let at = lines.get(lines.partition_point(|(during, _)| during.end <= time));
                let line = at.filter(|(during, _)| during.contains(&time)).map_or(USUAL_LINE, |(_, line)| *line);
                let file = if line == IN_GLOO { "distributed_c10d.py" } else { "serve.py" };
                let frame = Frame { file: file.into(), line: Some(line), function: "main".into() };
                let is_replaying = |it: &Sample| self.job.ranks[rank].kind_of(it).graph && it.start <= time;
                let launches = &self.job.ranks[rank].samples;
                let is_in_a_replay =
                    launches.get(launches.partition_point(|it| it.end() <= time)).is_some_and(is_replaying);
                let is_gpu_idle = Some(!busy.contains(time) && !is_in_a_replay);
                writer.add(
                    time,
                    &[&frame],
                    HostState { is_gpu_idle, has_captured: line == CAPTURE_LINE, ..HostState::default() },
                );
                time += self.random.about(10 * MS, 50);
            }
            let in_windows = std::mem::take(&mut self.in_windows[rank]);
            let window = in_windows
                .first()
                .zip(in_windows.last())
                .map_or(0..0, |(first, last)| first.start - 10 * MS..last.end());
            self.job.activity(rank).kernels.retain(|kernel| window.contains(&kernel.during.start));
            let timed = &mut self.job.ranks[rank];
            timed.host = writer.take_line().unwrap();
            timed.settle();
            timed.in_windows = in_windows;
        }
        &self.job
    }

    fn study(&mut self) -> TimesResult {
        RecordedJob::of(self.record()).study().1
    }

    fn busy_ns(&self) -> f64 {
        self.clock.values().flatten().sum::<i64>() as f64
    }
}

fn each_server(fault: Option<Fault>, check: impl Fn(&Server, &TimesResult, &str)) {
    for seed in 0..JOBS {
        let engine = ENGINES[seed as usize % ENGINES.len()];
        let mut server = Server::play(seed, engine, fault);
        let found = server.study();
        let causes = Vec::from_iter(found.watch.iter().flat_map(|it| &it.causes).map(|it| (&it.kind, it.share)));
        check(&server, &found, &format!("{fault:?} in {engine:?} with seed {seed}: {causes:.2?}"));
    }
}

#[track_caller]
fn assert_near(found: f64, expected: f64, context: &str) {
    assert!((found - expected).abs() <= 0.05 * expected, "{found} is not {expected}, for {context}");
}

#[test]
fn each_graph_and_the_prompts_are_phases_with_the_counts_and_times_of_the_servers_own_clock() {
    each_server(None, |server, found, context| {
        let phases = &found.watch.as_ref().unwrap().phases;
        let graphs_of_a_size = if server.engine == Engine::InTurn { 2 } else { 1 };
        assert_eq!(phases.len(), 1 + graphs_of_a_size * (server.clock.len() - 1), "{context}");
        for (tokens, times) in &server.clock {
            let tokens_of = |size: u64| size / (2 * LAYERS as u64 * TOKEN_BYTES);
            let own =
                phases.iter().filter(|it| it.graph.as_ref().map_or(0, |it| tokens_of(it.size.unwrap())) == *tokens);
            assert_eq!(own.clone().map(|phase| phase.count).sum::<u64>(), times.len() as u64, "{context}");
            for phase in own {
                assert_eq!(phase.kind, if *tokens == 0 { PhaseKind::Prompts } else { PhaseKind::Graph });
                let (least, most) = (*times.iter().min().unwrap() as f64, *times.iter().max().unwrap() as f64);
                assert!((0.99 * least..1.01 * most).contains(&(phase.p99_ns as f64)), "{context}");
                if *tokens != 0 {
                    assert_near(
                        phase.median_ns as f64,
                        rangeshim_timeline::median(times.iter().copied()).unwrap() as f64,
                        context,
                    );
                }
            }
        }
    });
}

#[test]
fn time_without_requests_is_apart_with_its_line_and_nobody_is_blamed_for_it() {
    each_server(None, |server, found, context| {
        let watch = found.watch.as_ref().unwrap();
        let idle = watch.idle.as_ref().unwrap();
        assert_eq!((idle.times, idle.lines[0].line.site.line), (7, Some(IDLE_LINE)), "{context}");
        assert_near(idle.time_ns as f64, server.idle_ns as f64, context);
        assert_near(watch.whole_ns as f64, server.idle_ns as f64 + server.busy_ns(), context);
        assert!(watch.causes[0].kind == CauseKind::Compute && watch.causes[0].share > 0.8, "{context}");
        assert!(found.stragglers.is_empty() && found.pauses.is_empty() && found.cannot_tell.is_none(), "{context}");
    });
}

#[test]
fn a_late_rank_is_named_with_its_reason_and_its_share_although_its_calls_are_inside_graphs() {
    let reasons = [
        (Fault::LateHost, SlowCause::Host),
        (Fault::LateBeforeGloo, SlowCause::Host),
        (Fault::SlowGpu, SlowCause::SlowKernels),
    ];
    for (fault, reason) in reasons {
        each_server(Some(fault), |server, found, context| {
            let named = Vec::from_iter(found.stragglers.iter().map(|it| (it.rank.number as usize, it.cause)));
            assert_eq!((named, found.pauses.len()), (vec![(server.culprit, reason)], 0), "{context}");
            let cause = found.watch.as_ref().unwrap().causes.iter().find(|it| it.kind == CauseKind::Straggler).unwrap();
            assert!((cause.share - server.lost_ns as f64 / server.busy_ns()).abs() < 0.1, "{context}");
            if reason == SlowCause::Host {
                assert_eq!(cause.lines[0].line.site.line, Some(FAULTY_LINE), "{context}");
            }
        });
    }
}

#[test]
fn a_stop_amid_decoding_is_a_pause_or_a_stall_and_no_time_without_requests() {
    for fault in [Fault::Pause, Fault::PauseBeforeGloo, Fault::StallOfAllHosts] {
        each_server(Some(fault), |server, found, context| {
            let watch = found.watch.as_ref().unwrap();
            assert_near(watch.idle.as_ref().unwrap().time_ns as f64, server.idle_ns as f64, context);
            let pausing = Vec::from_iter(found.pauses.iter().map(|it| it.rank.number as usize));
            let expected = Vec::from_iter((fault != Fault::StallOfAllHosts).then_some(server.culprit));
            assert_eq!((pausing, found.stragglers.len()), (expected, 0), "{context}");
            let cause = watch.causes.iter().find(|it| it.kind != CauseKind::Compute).unwrap();
            assert_eq!(cause.lines[0].line.site.line, Some(FAULTY_LINE), "{context}");
        });
    }
}

#[test]
fn a_stall_after_each_finished_request_is_the_hosts_also_where_a_prompt_follows_it() {
    for engine in ENGINES {
        let mut server = Server::start(0, engine, None);
        for _ in 0..12 {
            server.step(100, false);
            for tokens in [8, 4, 2] {
                (0..5).for_each(|_| server.step(tokens, false));
                server.all_wait(100 * MS, FAULTY_LINE);
            }
        }
        let watch = server.study().watch.unwrap();
        assert_eq!(watch.idle.unwrap().time_ns, 0, "{engine:?}");
        let host = watch.causes.iter().find(|it| matches!(it.kind, CauseKind::Host { .. })).unwrap();
        assert!(host.share > 0.4 && host.lines[0].line.site.line == Some(FAULTY_LINE), "{engine:?}: {host:?}");
    }
}

#[test]
fn without_a_trace_there_are_phases_but_the_time_inside_graphs_is_unknown() {
    let mut server = Server::start(0, Engine::WholeWithLogits, Some(Fault::SlowGpu));
    server.traced = 0..0;
    (0..4).for_each(|_| server.burst());
    let found = RecordedJob::of(server.record()).without_traces().study().1;
    assert_eq!((found.cannot_tell, found.stragglers.len()), (Some(CannotTell::GraphsTimedWhole), 0));
    let watch = found.watch.unwrap();
    assert_eq!(
        (&watch.causes[0].kind, watch.phases.len()),
        (&CauseKind::Unknown(Unexplained::InsideGraphs), server.clock.len())
    );
}

#[test]
fn the_watch_waits_through_the_warm_up_and_through_the_silence_after_a_test_request() {
    let progress = |requests: &dyn Fn(&mut Server)| {
        let mut server = Server::start(0, Engine::WholeWithLogits, None);
        server.traced = 0..0;
        requests(&mut server);
        server.all_wait(60_000 * MS, IDLE_LINE);
        let progress = WatchProgress::of(&server.record().ranks[0], 0);
        (progress.steps.map(|steps| steps.serves), progress.since_start_up_ns as i64 / (1000 * MS))
    };
    let request = |server: &mut Server, answer: usize| {
        server.step(100, false);
        (0..answer).for_each(|_| server.step(1, false));
    };
    assert_eq!(progress(&|_| {}), (None, 0));
    assert_eq!(progress(&|server| request(server, 8)), (Some(true), 0));
    assert_eq!(progress(&|server| request(server, 80)), (Some(true), 60));
}

#[test]
fn replays_right_after_their_captures_are_start_up_and_a_capture_amid_requests_is_a_phase() {
    let capture = |server: &mut Server, tokens: u64| {
        server.eagerly(|server| (0..LAYERS).for_each(|_| server.layer(tokens)));
        server.eagerly(Server::logits);
        server.all_wait(200 * MS, CAPTURE_LINE);
    };
    let mut server = Server::start(0, Engine::WholeAndPieces, None);
    for tokens in GRAPH_SIZES {
        capture(&mut server, tokens);
        (0..3).for_each(|_| server.step(tokens, false));
    }
    capture(&mut server, 16);
    server.clock.clear();
    server.burst();
    capture(&mut server, 32);
    server.burst();
    let watch = server.study().watch.unwrap();
    let steps_of = |kind| watch.phases.iter().filter(|it| it.kind == kind).map(|it| it.count as usize).sum::<usize>();
    let prompts = server.clock[&0].len();
    let expected = [server.clock.values().flatten().count() - prompts, prompts, 1];
    assert_eq!([PhaseKind::Graph, PhaseKind::Prompts, PhaseKind::Capture].map(steps_of), expected);
    assert_eq!(watch.idle.unwrap().time_ns, 0);
}

#[test]
fn a_long_run_of_prompts_is_cut_into_steps_although_the_record_ends_within_one() {
    for engine in ENGINES {
        let mut server = Server::start(0, engine, None);
        server.traced = 0..0;
        server.burst();
        (0..300).for_each(|at| server.step(20 + at, false));
        server.eagerly(|server| server.layer(100));
        let steps = WatchProgress::of(&server.record().ranks[0], 0).steps.unwrap();
        assert_eq!((steps.serves, steps.untraced), (true, server.steps), "{engine:?}");
    }
}

#[test]
fn training_with_graphs_is_no_server_and_its_stalls_are_its_hosts() {
    let one_graph = |job: &mut Server| job.replay(0, |it| (0..LAYERS).for_each(|_| it.layer(8)));
    let forward_and_backward = |job: &mut Server| {
        job.replay(0, |it| (0..LAYERS).for_each(|_| it.layer(8)));
        job.replay(1, |it| (0..LAYERS).for_each(|_| it.layer(16)));
    };
    let a_bucket_of_lengths = |job: &mut Server| {
        let bucket = job.random.below(3);
        job.replay(bucket as u32, |it| (0..LAYERS).for_each(|_| it.layer(8 << bucket)));
    };
    for step in [&one_graph as &dyn Fn(&mut Server), &forward_and_backward, &a_bucket_of_lengths] {
        let mut job = Server::start(0, Engine::WholeWithLogits, None);
        for number in 0..200 {
            job.all_wait(if number % 10 == 5 { 500 * MS } else { MS }, FAULTY_LINE);
            step(&mut job);
            job.steps += 1;
        }
        let watch = job.study().watch.unwrap();
        assert!(watch.idle.is_none() && watch.phases[0].kind == PhaseKind::Training);
        assert!(matches!(watch.causes[0].kind, CauseKind::Host { .. }), "{:?}", watch.causes[0]);
    }
}
