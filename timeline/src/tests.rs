//! Steps and series of made-up jobs, whose steps are known.

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::series::SizeClass;
use super::*;
use rangeshim_protocol::{Call, Op};

/// A made-up job, whose calls come a millisecond apart.
struct Job {
    operations: Vec<Operation>,
    random: TestRng,
    /// The sequence length that was drawn last. A script's calls have this size where it writes `?` for theirs.
    length: u64,
}

impl Job {
    fn new(seed: u8) -> Job {
        Job { operations: Vec::new(), random: TestRng::from_seed(RngAlgorithm::ChaCha, &[seed; 32]), length: 0 }
    }

    /// Draws a random number below `limit`.
    fn below(&mut self, limit: u64) -> u64 {
        self.random.next_u64() % limit
    }

    fn call(&mut self, op: Op, comm: u32, size: u64) {
        let number = self.operations.len() as u64 + 1;
        let call = Call { op, size: Some(size), dtype: None, comm, nranks: 4, peer: None };
        self.operations.push(Operation::new(call, comm, number, number * 1_000_000));
    }

    /// Makes the calls of `script`, `times` times over. Each word is an op's letter and a size, as in `g800` for an
    /// allgather of 800 bytes. The size `?` is a length that is drawn anew at each `!`. `t` is an allreduce on a second
    /// communicator.
    fn run(&mut self, script: &str, times: u64) -> &mut Job {
        for word in std::iter::repeat_n(script, times as usize).flat_map(str::split_whitespace) {
            let (op, comm) = match &word[..1] {
                "!" => {
                    self.length = 1000 * (16 + self.below(240));
                    continue;
                }
                "a" => (Op::AllReduce, 0),
                "t" => (Op::AllReduce, 1),
                "g" => (Op::AllGather, 0),
                "r" => (Op::ReduceScatter, 0),
                "b" => (Op::Broadcast, 0),
                "s" => (Op::Send, 0),
                _ => (Op::Recv, 0),
            };
            self.call(op, comm, word[1..].parse().unwrap_or(self.length));
        }
        self
    }

    /// Makes a warm-up of `sizes` allreduces, each larger than the one before.
    fn sweep(&mut self, sizes: u64) -> &mut Job {
        (1..=sizes).for_each(|size| self.call(Op::AllReduce, 0, 100 * size));
        self
    }

    fn timeline(&self) -> Timeline {
        Timeline::new(self.operations.clone())
    }

    /// Returns the index at which the job's first step starts, the step's length, and the number of steps.
    fn step(&self) -> Option<(usize, usize, usize)> {
        self.timeline().step.map(|step| (step.pattern.starts[0], step.length(), step.repeats()))
    }

    fn length(&self) -> Option<usize> {
        self.step().map(|(_, length, _)| length)
    }

    /// Returns the size class of each of the job's series, and how many operations it has in one step.
    fn series(&self) -> Vec<(SizeClass, usize)> {
        self.timeline().series.iter().map(|series| (series.sizes, series.in_step.len())).collect()
    }
}

const FSDP: &str = "g900 g800 g800 g800 g800 g800 r800 g800 r800 g800 r800 r800 r900 a4";
const EVALUATION: &str = "g900 g800 g800 g800 g800 g900 g800 g800 g800 g800 g900 g800 g800 g800 g800 a8";

#[test]
fn the_step_is_found_behind_start_up_among_equal_layers_and_before_shutdown() {
    assert_eq!(Job::new(0).run("b500", 40).run(FSDP, 3).run("a4 b8", 1).step(), Some((40, 14, 3)));
    assert_eq!(Job::new(0).run("b8 a400 a400 a400 a400 a400 a400 g8", 1).step(), Some((1, 1, 6)));
}

#[test]
fn two_repeats_are_no_step() {
    assert_eq!(
        [Job::new(0).run("a400 g8 b8", 2).step(), Job::new(0).step(), Job::new(0).run("a4", 2).step()],
        [None; 3]
    );
}

#[test]
fn sizes_that_vary_are_one_series_beside_the_fixed_ones() {
    let mut job = Job::new(0);
    job.run("! g800 t? t? g800 t? t? r800 t50000000 a4", 20);
    let fixed = |size| SizeClass::Fixed(Some(size));
    assert_eq!(job.step(), Some((0, 9, 20)));
    assert_eq!(
        job.series(),
        [(fixed(4), 1), (fixed(50_000_000), 1), (SizeClass::Varying(0), 4), (fixed(800), 2), (fixed(800), 1)]
    );
}

#[test]
fn lengths_that_go_round_make_no_longer_step() {
    assert_eq!(Job::new(0).run("g800 t100 r800 g800 t200 r800 g800 t300 r800", 9).length(), Some(3));
}

#[test]
fn buckets_that_differ_in_size_alone_are_one_step() {
    assert_eq!(Job::new(0).run("a9000", 1).run("a100 a2500 a2500 a1300", 5).step(), Some((1, 4, 5)));
    assert_eq!(Job::new(0).run("! a? a? a? ! a? a? a? a777", 12).length(), Some(7));
}

#[test]
fn the_step_holds_all_its_micro_batches() {
    let endings = ["! g800 t? r800 a4", "a4", "a4 g900", "a90000"];
    for (micro_batches, ending) in [2, 4, 32].into_iter().flat_map(|count| endings.map(|ending| (count, ending))) {
        let step = "! g800 t? g800 t? ".repeat(micro_batches) + ending;
        let calls = step.split(' ').filter(|word| *word != "!").count();
        assert_eq!(Job::new(0).run(&step, 4).length(), Some(calls), "{micro_batches} and {ending}");
    }
}

#[test]
fn a_pipelines_step_holds_its_filling_and_draining() {
    let step = format!(
        "v100 t900 t4 s100 v100 t900 t4 s100 {} v200 s200 v200 s200",
        "v100 t900 t4 s100 v200 s200 ".repeat(40)
    );
    assert_eq!(Job::new(0).run(&step, 5).length(), Some(252));
}

#[test]
fn an_evaluation_or_a_checkpoint_is_no_part_of_the_step_however_regular() {
    for (between, every) in [
        (EVALUATION, 5),
        (&format!("{} a8", "g900 g800 g800 g800 g800 ".repeat(20)), 10),
        (EVALUATION, 25),
        ("a4", 10),
        ("a4 b900 b900 g7000", 50),
    ] {
        let mut job = Job::new(0);
        for _ in 0..5 {
            job.run(FSDP, every).run(between, 1);
        }
        assert_eq!(job.step(), Some((0, 14, 5 * every as usize)), "{between} after {every}");
    }
}

#[test]
fn a_long_start_up_or_a_last_checkpoint_does_not_hide_a_few_steps() {
    assert_eq!(Job::new(0).sweep(1100).run(FSDP, 5).length(), Some(14));
    assert_eq!(Job::new(0).sweep(1100).run("a700001 a700002 a700003", 5).step(), Some((1100, 3, 5)));
    assert_eq!(Job::new(0).sweep(1100).run("a700001", 9).step(), Some((1100, 1, 9)));
    assert_eq!(Job::new(0).run(FSDP, 10).run("g800 g700", 150).length(), Some(14));
    assert_eq!(Job::new(0).sweep(1100).run("g8 r800", 5).series()[0], (SizeClass::Assorted(0), 0));
}

#[test]
fn a_benchmarks_sizes_keep_a_series_each() {
    for barrier in ["", "a4"] {
        let mut job = Job::new(0);
        for power in (7..30).flat_map(|power| [power; 2]) {
            job.run(barrier, 1).run(&format!("a{}", 1 << power), 25);
        }
        let sizes =
            job.series().into_iter().map(|(sizes, _)| sizes).filter(|sizes| *sizes != SizeClass::Fixed(Some(4)));
        assert!(sizes.eq((7..30).map(|power| SizeClass::Fixed(Some(1 << power)))));
        assert_eq!(job.step(), None);
    }
}

#[test]
fn a_length_that_rises_in_stairs_beside_fixed_sizes_is_one_series() {
    let series = |stairs: u64| {
        let mut job = Job::new(0);
        (1..=stairs).for_each(|stair| _ = job.run(&format!("g5120 t{} r2560", 4000 * stair), 8));
        job.series()
            .into_iter()
            .filter(|(sizes, _)| !matches!(sizes, SizeClass::Fixed(Some(5120 | 2560))))
            .collect::<Vec<_>>()
    };
    assert_eq!(series(15), [(SizeClass::Varying(0), 1)]);
    let mut benchmark = Job::new(0);
    (10..20).for_each(|power| _ = benchmark.run(&format!("a{} g16", 1 << power), 10));
    assert!(benchmark.series().iter().all(|(sizes, _)| matches!(sizes, SizeClass::Fixed(_))));
    assert!(series(2).iter().all(|(sizes, _)| matches!(sizes, SizeClass::Fixed(_))));
}

#[test]
fn the_layers_of_the_last_step_are_not_taken_for_it() {
    let few_lengths = |job: &mut Job| 1000 << job.below(3);
    let any_length = |job: &mut Job| 1000 + job.below(9000);
    for (draw, steps) in [few_lengths, any_length].into_iter().flat_map(|draw| [6, 30, 100].map(|steps| (draw, steps)))
    {
        let mut job = Job::new(1);
        for _ in 0..steps {
            let length = draw(&mut job);
            job.run(&format!("a{} a{length}", 1000 * length), 4).run("a26214400", 3);
        }
        assert_eq!(job.length(), Some(11), "{steps} steps");
    }
}

#[test]
fn a_few_transfers_of_as_many_lengths_are_one_series() {
    assert_eq!(Job::new(0).run("s500 s300 s700 s400 s900 s600", 1).series(), [(SizeClass::Assorted(0), 0)]);
}

#[test]
fn decoding_and_prompts_are_two_series() {
    let mut job = Job::new(0);
    for _ in 0..30 {
        let tokens = 5 + job.below(30);
        job.run("! t? t? t? g800", 1).run("t100 t100 t100 g800", tokens);
    }
    let sizes: Vec<_> = job.series().into_iter().map(|(sizes, _)| sizes).collect();
    assert_eq!(sizes, [SizeClass::Fixed(Some(100)), SizeClass::Varying(0), SizeClass::Fixed(Some(800))]);
}

#[test]
fn logging_after_every_tenth_step_is_left_in_doubt_and_loading_says_little() {
    let step = |script: &str| Job::new(0).run(script, 5).timeline().step.unwrap();
    assert_eq!(step(&format!("{} a4", "g800 r800 ".repeat(10))).doubtful_parts, Some(10));
    assert_eq!(step(&format!("{} a4", "a100 a2500 a2500 ".repeat(10))).doubtful_parts, Some(10));
    assert_eq!(step(&format!("{} a9000", "g800 r800 ".repeat(10))).doubtful_parts, None);
    assert_eq!([step("b100 b200 g300").is_weak, step(FSDP).is_weak], [true, false]);
}

#[test]
fn a_pattern_that_was_interrupted_once_may_be_part_of_a_longer_one() {
    let may_be_part = |after| {
        Job::new(0).run("g8 t900", 10).run("r800", 1).run("g8 t900", after).timeline().step.unwrap().may_be_part
    };
    assert_eq!([may_be_part(10), may_be_part(25)], [true, false]);
}

#[test]
fn seeded_random_jobs_get_the_step_that_they_were_made_from() {
    for seed in 0..=255 {
        let mut job = Job::new(seed);
        let words = |job: &mut Job, letters: &str, most: u64| -> String {
            let word = |_| match (job.below(letters.len() as u64) as usize, job.below(3)) {
                (_, 0) => "t? ".to_owned(),
                (letter, _) => format!("{}{} ", &letters[letter..=letter], 100 + job.below(900)),
            };
            (0..2 + seed as u64 % most).map(word).collect()
        };
        let (forward, backward, start_up) =
            (words(&mut job, "gt", 4), words(&mut job, "gtsv", 5), words(&mut job, "bag", 50));
        let (layers, micro_batches) = (1 + job.below(12) as usize, 1 + job.below(6) as usize);
        let step =
            format!("! {}{}", forward.repeat(layers), backward.repeat(layers)).repeat(micro_batches) + "r5000 a4";
        job.run(&start_up, 1);
        for stretch in 0..1 + job.below(4) {
            let (steps, batches) = (6 + 3 * stretch + job.below(3), 1 + job.below(3));
            job.run(&step, steps).run(&format!("! {}", forward.repeat(layers)), batches).run("a8 b99", 1);
        }
        let calls = step.split_whitespace().filter(|word| *word != "!").count();
        assert_eq!(job.length(), Some(calls), "seed {seed}");
    }
}

/// The calls are those of a Llama with two layers, under tensor parallelism and FSDP2, with three micro-batches.
#[test]
fn a_call_that_many_others_interrupt_in_each_step_is_in_doubt_until_the_step_is_found() {
    let forward = "! g500 g300 t? t? g300 t? t? g500 g300";
    let backward = "t? t? t? t? t?";
    let micro_batch = format!("{forward} {backward} {backward}");
    let step = format!("{micro_batch} {micro_batch} {forward} {backward} r300 {backward} r300 r500 a4");
    let mut job = Job::new(0);
    job.run("s64", 14).run(&step, 3);
    assert_eq!(job.length(), Some(61));
    // From the middle of the second step on, the calls show that they repeat on a larger scale.
    for seen in 14 + 61 + 30..job.operations.len() {
        let found = steps::find(&job.operations[..seen]);
        assert!(found.as_ref().is_none_or(|step| step.may_be_part), "after {seen} calls: {found:?}");
    }
}

#[test]
fn a_step_of_one_call_is_certain_although_logging_interrupts_it_at_random() {
    for seed in 0..20 {
        let mut job = Job::new(seed);
        for _ in 0..80 {
            let steps = 20 + job.below(60);
            job.run("a900", steps).run("b8", 1);
        }
        let step = job.run("a900", 10).timeline().step.unwrap();
        assert_eq!((step.length(), step.may_be_part), (1, false), "seed {seed}");
    }
}
