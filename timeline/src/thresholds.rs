//! The tuned numbers of the search for a rank's step and series, each with what it decides and why.
//!
//! They are judgements about how jobs behave, and not measurements. The made-up jobs in `tests.rs` exercise them, and
//! `docs/jobs.md` states several to users. Those of the analysis are in `analysis/src/thresholds.rs`.

use std::time::Duration;

// Operations

/// A reduction of at most this many bytes carries a loss, a norm or a flag, or is a barrier. It carries no gradients.
pub const SCALAR_BYTES: u64 = 64;

// Searching for patterns

/// The search for a step looks at this many calls or operations at most. That bounds its time and memory inside a job.
pub const MOST_SEARCHED_CALLS: usize = 1 << 18;
/// A step of up to this many calls is sure to be found. The searched calls hold over six such steps.
pub const LONGEST_STEP: usize = 40_000;
/// A pattern must repeat this many times in a row. Two repeats may be chance.
pub const FEWEST_REPEATS: usize = 3;
/// This many operations at the end need not belong to any pattern, because a job's shutdown has calls of its own.
pub const SHUTDOWN_OPERATIONS: usize = 32;
/// The search for a pattern is tried with each of these numbers of operations cut off the end, to get past a shutdown.
pub const CUTS_NEAR_THE_END: [usize; 7] = [0, 1, 2, 4, 8, 16, SHUTDOWN_OPERATIONS];
/// The operations are divided into this many equal parts, and a pattern is also sought at the end of each. That finds
/// steps that a long evaluation or checkpoint has followed.
pub const SEARCHED_PARTS: usize = 12;

// Choosing the step among the patterns

/// The score of a pattern that has stopped repeating is multiplied by this. Start-up repeats too, but is soon over.
pub const ENDED_WEIGHT: f64 = 0.25;
/// A pattern that has stopped, and is a single operation or has no fixed size, has its score multiplied by this
/// instead. A warm-up of NCCL looks so, and can make over a thousand calls before a job of five short steps.
pub const ENDED_PLAIN_WEIGHT: f64 = 0.002;
/// The score of a pattern that only moves data is also multiplied by this. Loading a model and saving a checkpoint can
/// take more calls than a short job's steps.
pub const NOT_TRAINING_WEIGHT: f64 = 0.05;
/// A pattern that contains the best-scoring one replaces it, if it covers this percentage as many operations. It may
/// cover fewer, because an evaluation adds to a layer's repeats and not to the step's.
pub const ENCLOSING_COVERAGE_PERCENT: usize = 50;
/// A step's runs must cover this percentage of the operations from its first repeat to its last. A sparser pattern is
/// not what the job mostly does.
pub const LEAST_DENSITY_PERCENT: usize = 50;
/// One operation of varying size is a step only if it repeats this often. Fewer are just a list of calls.
pub const FEWEST_LONE_REPEATS: usize = 16;
/// A pattern that has come in this many runs, and is part of nothing longer, is a step with irregular pauses. Regular
/// interruptions would have formed a longer pattern by then.
pub const IRREGULAR_RUNS: usize = 6;
/// A pattern's interruptions count as irregular once its latest run is this many times as long as every earlier run.
/// A regular interruption would have come again by then.
pub const OVERDUE_RUN_RATIO: usize = 2;
/// This many steps are warm-up: the first use of each size sets NCCL up, and DDP rebuilds its buckets after one step.
/// Even a pattern of the fewest repeats has one step after them.
pub const WARM_UP_STEPS: usize = FEWEST_REPEATS - 1;

// Lengthening a pattern by its sizes

/// A longer pattern of sizes replaces a pattern of shapes if it covers this percentage as many operations. One that
/// covers fewer may be just the layers of one step, which share that step's sequence length.
pub const SIZED_COVERAGE_PERCENT: usize = 60;
/// At most this many sizes are tried as the mark of a step, because each try is a search of all operations.
pub const MOST_MARKS: usize = 3;
/// A start-up counts as a sweep through sizes if its distinct calls are this percentage of all its calls.
pub const SWEEP_DISTINCT_PERCENT: usize = 90;
/// A pattern of sizes counts as new after start-up if start-up made its calls at most this percentage as often as the
/// pattern itself has.
pub const SEEN_IN_START_UP_PERCENT: usize = 25;

// Telling steps and an evaluation from micro-batches and an optimizer

/// Evaluations and checkpoints are taken to be at least this many steps apart.
pub const FEWEST_STEPS_BETWEEN_EVALUATIONS: usize = 4;
/// Evaluations and checkpoints are taken to make up at most this share of a job's operations.
pub const LARGEST_EVALUATION_SHARE: f64 = 0.25;
/// Evaluations may make up this larger share beside steps that reduce both gradients and a loss. No model's layers
/// reduce both, so such steps cannot be mistaken for layers.
pub const LARGEST_EVALUATION_SHARE_BESIDE_A_LOSS: f64 = 0.6;
/// A pattern that repeats this often inside a longer one, and reduces a loss or a norm, counts as a training step.
/// Without that reduction, it is reported as either a step or a micro-batch.
pub const MANY_INNER_REPEATS: usize = 8;
/// A pattern that repeats this often before each pause counts as a training step. Few jobs accumulate gradients over
/// this many micro-batches and then pause.
pub const STEPS_BEFORE_A_PAUSE: usize = 100;
/// The time between two runs of steps counts as a pause, such as a checkpoint's, if it is longer than this many steps.
pub const STEPS_IN_A_PAUSE: u64 = 10;
/// A pattern is a model's layer, and no step, if it takes less than this and repeats [`MANY_LAYERS`] times.
pub const LAYER_NS: u64 = 1_000_000;
/// A pattern is a model's layer, and no step, if it repeats this often and takes less than [`LAYER_NS`].
pub const MANY_LAYERS: usize = 200;

// Benchmarks

/// A benchmark changes its size at most this many times. More changes are taken for data of varying length.
pub const MOST_SIZE_CHANGES: usize = 128;
/// A benchmark usually makes at least this many calls in a row at each size, while drawn lengths change at once.
pub const FEWEST_CALLS_AT_A_SIZE: usize = 3;
/// A benchmark goes through at least this many sizes. Fewer may rise or fall in order by chance.
pub const FEWEST_BENCHMARK_SIZES: usize = 7;
/// A sweep of sizes may go against its direction once, and once more for each this many changes, as when it starts
/// over.
pub const CHANGES_PER_REVERSAL: usize = 8;
/// A benchmark makes at most this many times its usual number of calls at its last size. A job that stays there longer
/// has finished a warm-up, and is now making steps.
pub const LONGEST_LAST_STAY_RATIO: usize = 2;
/// A job of one fixed size may still show this many sizes in turn: a warm-up, the usual size, and a last, short batch.
pub const STAYS_OF_A_FIXED_SIZE: usize = 3;

// Series

/// Sizes that are more than this factor apart, with none between them, belong to different series.
pub const FAR_APART_RATIO: u64 = 4;
/// A size belongs to a varying series if it is within this factor of the sizes seen, since a few steps do not show a
/// series' extremes. Two bands that reach this far just meet across [`FAR_APART_RATIO`].
pub const BAND_REACH_RATIO: u64 = 2;
/// One size among varying ones gets its own series if the others are at most this percentage of the calls, and are far
/// from it. A server's decoded tokens outnumber its prompts in that way.
pub const MOST_UNUSUAL_PERCENT: usize = 25;
/// Outside the step, a kind of operation gets a series for each size if it has at most this many sizes. With more,
/// close sizes share a series, so that a start-up of a thousand sizes is not listed as a thousand series.
pub const FEW_SIZES: usize = 8;
/// Sends or receives outside the step may count as having drawn lengths once they have more than this many sizes. The
/// bar is lower than [`FEW_SIZES`], because a short run of a pipeline makes few transfers.
pub const FEW_TRANSFER_SIZES: usize = FEW_SIZES / 2;
/// Sends or receives of many sizes count as having drawn lengths if the average size is used fewer times than this.
pub const USES_OF_A_FIXED_SIZE: usize = 2;

// Following a running job

/// A gap of up to this many calls in a journal is no loss: a rank that is killed can leave its last few unwritten.
pub const MOST_UNWRITTEN_CALLS: u64 = 4;
/// A pattern must usually go on for this long before it is taken for the step, since start-up repeats too.
pub const USUAL_PATIENCE: Duration = Duration::from_secs(5);
/// A pattern that may be a micro-batch, or the loading of a model, must go on for this long instead.
pub const PATIENCE_IN_DOUBT: Duration = Duration::from_secs(30);
/// A pattern may be a micro-batch until it has repeated more often than this. Few jobs accumulate gradients over more.
pub const MOST_MICRO_BATCHES: usize = 64;
/// A pattern's last two repeats, and the calls since, may take this many times a slow repeat before any of their time
/// counts as a pause. They hold up to three repeats.
pub const REPEATS_BEFORE_A_PAUSE: u64 = 4;
