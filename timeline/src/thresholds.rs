//! The tuned numbers by which a rank's training step and its recurring calls are found, each with what it decides and
//! why.
//!
//! They are judgements about how jobs behave, and not measurements. The made-up jobs in `tests.rs` exercise them, and
//! `docs/reference/list.md` states several to users. The analysis crate's tuned numbers are in
//! `analysis/src/thresholds.rs`.

use std::time::Duration;

// Telling reductions of scalars from reductions of tensors

/// A reduction of at most this many bytes carries a loss, a norm or a flag, or is a barrier. It carries no gradients.
pub const SCALAR_BYTES: u64 = 64;

// Searching for repeating patterns of NCCL calls

/// The search for the training step looks at this many calls or operations at most. That bounds the search's time and
/// memory when it runs inside the job.
pub const MOST_SEARCHED_CALLS: usize = 1 << 18;
/// A training step of up to this many calls is sure to be found, since [`MOST_SEARCHED_CALLS`] holds over six such
/// steps.
pub const LONGEST_STEP: usize = 40_000;
/// A sequence of calls must come this many times in a row to count as a repeating pattern. Two repeats may be chance.
pub const FEWEST_REPEATS: usize = 3;
/// This many operations at the end need not belong to any pattern, because a job's shutdown has calls of its own.
pub const SHUTDOWN_OPERATIONS: usize = 32;
/// The search for a repeating pattern of calls works backwards from the end. It is tried with each of these numbers of
/// operations cut off, to get past the calls of a job's shutdown.
pub const CUTS_NEAR_THE_END: [usize; 7] = [0, 1, 2, 4, 8, 16, SHUTDOWN_OPERATIONS];
/// A rank's operations are divided into this many equal parts, and a repeating pattern is also sought backwards from
/// the end of each. That finds training steps that a long evaluation or checkpoint has followed.
pub const SEARCHED_PARTS: usize = 12;

// Choosing the training step among the repeating patterns of calls

/// When patterns of calls are scored to choose the training step, one that has stopped repeating has its score
/// multiplied by this. A job's start-up repeats too, but is soon over.
pub const ENDED_WEIGHT: f64 = 0.25;
/// This replaces [`ENDED_WEIGHT`] in the score of a pattern of calls that has stopped repeating, if the pattern is a
/// single operation or has no fixed size. A warm-up of NCCL looks like that, and can make over a thousand calls before
/// a job of five short steps.
pub const ENDED_PLAIN_WEIGHT: f64 = 0.002;
/// When patterns of calls are scored to choose the training step, one that neither reduces tensors nor sends or
/// receives has its score multiplied by this. Loading a model and saving a checkpoint look like that, and can take more
/// calls than a short job's steps.
pub const NOT_TRAINING_WEIGHT: f64 = 0.05;
/// A pattern of calls that contains the best-scoring one is taken for the training step instead, if it covers at least
/// this percentage as many operations. It may cover fewer, because an evaluation of the model adds to a layer's repeats
/// and not to the step's.
pub const ENCLOSING_COVERAGE_PERCENT: usize = 50;
/// A training step's back-to-back repeats must cover this percentage of the operations from its first repeat to its
/// last. A sparser pattern is not what the job mostly does.
pub const LEAST_DENSITY_PERCENT: usize = 50;
/// A single operation of varying size counts as a training step only if it repeats this often. Fewer repeats may be
/// unrelated calls.
pub const FEWEST_LONE_REPEATS: usize = 16;
/// A pattern of calls that has come in this many separate bursts of repeats, and is part of no longer pattern, is a
/// training step with irregular interruptions. One in each step would have formed a longer pattern by then.
pub const IRREGULAR_RUNS: usize = 6;
/// A rank's latest calls hint at a longer training step if they repeat earlier ones for this percentage of its calls. A
/// shorter repetition also arises by chance, when other calls interrupt the steps at random.
pub const LEAST_RECURRING_PERCENT: usize = 25;
/// The interruptions of a repeating pattern of calls count as irregular once its latest unbroken burst of repeats is
/// this many times as long as every earlier one. A regular interruption would have come again by then.
pub const OVERDUE_RUN_RATIO: usize = 2;
/// This many training steps are warm-up: the first use of each size sets NCCL up, and DDP rebuilds its buckets after
/// one step. It is less than [`FEWEST_REPEATS`], so that any step that is found has a repeat past warm-up.
pub const WARM_UP_STEPS: usize = FEWEST_REPEATS - 1;

// Finding a longer pattern of calls by comparing their sizes too

/// A longer pattern that shows when calls' sizes are compared replaces the one found with sizes ignored, if it covers
/// at least this percentage as many operations. One that covers fewer may be just the layers of one training step,
/// which share that step's sequence length.
pub const SIZED_COVERAGE_PERCENT: usize = 60;
/// At most this many sizes are tried as the one fixed size by which each training step can be recognised, because each
/// try is a search of all operations.
pub const MOST_MARKS: usize = 3;
/// A job's start-up counts as a sweep through many sizes if the number of its distinct calls is at least this
/// percentage of all its calls.
pub const SWEEP_DISTINCT_PERCENT: usize = 90;
/// A repeating pattern of calls counts as different from the job's start-up if start-up made the same calls, with the
/// same sizes, at most this percentage as often as the pattern has.
pub const SEEN_IN_START_UP_PERCENT: usize = 25;

// Telling training steps followed by an evaluation from micro-batches followed by the optimizer

/// Evaluations and checkpoints are taken to be at least this many steps apart.
pub const FEWEST_STEPS_BETWEEN_EVALUATIONS: usize = 4;
/// Evaluations and checkpoints are taken to make up at most this share of a job's operations.
pub const LARGEST_EVALUATION_SHARE: f64 = 0.25;
/// Evaluations may make up this share of a job's operations, instead of [`LARGEST_EVALUATION_SHARE`], if the supposed
/// training step repeats many times, and reduces both gradients and a loss. No model's layers reduce both, so a layer
/// cannot be mistaken for such a step.
pub const LARGEST_EVALUATION_SHARE_BESIDE_A_LOSS: f64 = 0.6;
/// A pattern of calls that repeats this often inside a longer one, and reduces a loss or a norm, counts as a training
/// step. Without that reduction, the report says that it may be either a step or a micro-batch.
pub const MANY_INNER_REPEATS: usize = 8;
/// A pattern of calls that repeats this often before each long wait, such as a checkpoint's, counts as a training step.
/// Few jobs accumulate gradients over this many micro-batches and then wait.
pub const STEPS_BEFORE_A_PAUSE: usize = 100;
/// The time between two bursts of training steps counts as a pause, such as a checkpoint's, if it is longer than this
/// many steps take.
pub const STEPS_IN_A_PAUSE: u64 = 10;
/// A pattern of calls is a model's layer, and not a training step, if one repeat takes less than this and it repeats at
/// least [`MANY_LAYERS`] times.
pub const LAYER_NS: u64 = 1_000_000;
/// A pattern of calls is a model's layer, and not a training step, if it repeats at least this often and one repeat
/// takes less than [`LAYER_NS`].
pub const MANY_LAYERS: usize = 200;

// Recognising benchmarks that sweep through message sizes, as nccl-tests does

/// A benchmark changes its message size at most this many times. More changes are taken for training data of varying
/// length.
pub const MOST_SIZE_CHANGES: usize = 128;
/// A benchmark usually makes at least this many calls in a row at each size, while sizes that follow random sequence
/// lengths change with every call.
pub const FEWEST_CALLS_AT_A_SIZE: usize = 3;
/// A benchmark goes through at least this many sizes. Fewer may rise or fall in order by chance.
pub const FEWEST_BENCHMARK_SIZES: usize = 7;
/// A benchmark's sizes mostly rise, or mostly fall. They may go the other way once, and once more for every this many
/// changes of size, as when the benchmark starts over.
pub const CHANGES_PER_REVERSAL: usize = 8;
/// A benchmark makes at most this many times its usual number of calls at its last size. A job that stays there longer
/// has finished a warm-up, and is now making steps.
pub const LONGEST_LAST_STAY_RATIO: usize = 2;
/// A job whose call has one fixed size may still show this many sizes in turn: a warm-up's, the usual size, and that of
/// a last, short batch of data.
pub const STAYS_OF_A_FIXED_SIZE: usize = 3;

// Sorting operations into series, each of which does the same work in every training step

/// Calls whose sizes are more than this factor apart, with no size between them, do not count as the same recurring
/// work.
pub const FAR_APART_RATIO: u64 = 4;
/// When a recurring call's size varies, another call counts as one of its occurrences if its size is within this factor
/// of the sizes seen so far. The margin is there because a few training steps do not show the extremes. Two intervals
/// of sizes that are [`FAR_APART_RATIO`] apart just meet when both are widened by this factor.
pub const BAND_REACH_RATIO: u64 = 2;
/// Among a recurring call's varying sizes, the commonest is listed on its own if the others are far from it, and make
/// up at most this percentage of the calls. An LLM server's decoded tokens outnumber its prompts in that way.
pub const MOST_UNUSUAL_PERCENT: usize = 25;
/// Outside the training step, a kind of operation is listed once for each size if it has at most this many sizes. With
/// more, close sizes are merged, so that a start-up of a thousand sizes does not make a thousand rows.
pub const FEW_SIZES: usize = 8;
/// The sizes of sends or receives outside the training step may be put down to random sequence lengths, and merged,
/// once there are more than this many. The bar is lower than [`FEW_SIZES`], because a short pipeline-parallel job makes
/// few transfers.
pub const FEW_TRANSFER_SIZES: usize = FEW_SIZES / 2;
/// The many sizes of some sends or receives are put down to random sequence lengths if, on average, each size is used
/// fewer times than this.
pub const USES_OF_A_FIXED_SIZE: usize = 2;

// Deciding when a running job's training step is known

/// A gap of up to this many in the numbers of a journal's calls does not count as lost calls, since a rank that is
/// killed can leave its last few unwritten.
pub const MOST_UNWRITTEN_CALLS: u64 = 4;
/// A pattern of calls must usually go on repeating for this long before it is taken for the training step, since a
/// job's start-up repeats too.
pub const USUAL_PATIENCE: Duration = Duration::from_secs(5);
/// A pattern of calls that may be a micro-batch, or the loading of a model, must go on repeating for this long before
/// it is taken for the training step.
pub const PATIENCE_IN_DOUBT: Duration = Duration::from_secs(30);
/// A pattern of calls may be a micro-batch until it has repeated more often than this. Few jobs accumulate gradients
/// over more micro-batches.
pub const MOST_MICRO_BATCHES: usize = 64;
/// When checking whether a job has just paused, the time since its second last training step began is expected to be at
/// most this many times that of a slow step. Only the excess counts as a pause. In a job that has not paused, that time
/// holds up to three steps.
pub const REPEATS_BEFORE_A_PAUSE: u64 = 4;
