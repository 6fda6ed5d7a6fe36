//! Sorts a rank's NCCL operations into *series*. A series is the operations that do the same work from one training
//! step to the next.
//!
//! A series for each size would split a job with varying sequence lengths into thousands. A series for each kind of
//! operation would mix a loss with gradients. So sizes are judged at each *place*, or position, of the step:
//!
//! ```text
//! place   kind        step 2    step 3    step 4    series
//! 0       allgather   800       800       800       Fixed(800)
//! 1       allreduce   3000      5000      4000      Varying(0), with the band 3000..9000
//! 2       allreduce   9000      6000      7000      Varying(0) too, since its sizes are close to those of place 1
//! 3       allreduce   700000    900000    800000    Varying(1), since its sizes are far from those
//! 4       allreduce   4         4         4         Fixed(4)
//! ```
//!
//! 1. A place whose size is fixed, or is swept as by a benchmark, gives a series for each size.
//! 2. Any other place gives a *band*, from its least size to its greatest. Close bands of one kind merge into one
//!    series.
//! 3. An operation outside the steps joins one of those series if its kind and size fit.
//! 4. The operations that remain get a series for each size if their kind has few sizes, and otherwise for each band.

use rustc_hash::{FxHashMap, FxHashSet};

use super::band::SizeBand;
use super::operations::{Operation, OperationKind};
use super::steps::Step;
use super::thresholds::*;
use super::{measures, median, sweeps};

/// The size, or interval of sizes, that a recurring NCCL operation has. Operations of one kind and one such class count
/// as the same work. Ranks that do the same work get the same classes, even where their sizes differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SizeClass {
    /// Every operation in this class has this size in bytes, which is `None` if the element type is unknown.
    Fixed(Option<u64>),
    /// The operations' sizes vary from one training step to the next. One kind of operation may have several such
    /// classes, which this number indexes from the smallest sizes up.
    Varying(usize),
    /// The operations are no part of the training step, and have many sizes. One kind of operation may have several
    /// such classes, which this number indexes from the smallest sizes up.
    Assorted(usize),
}

/// The NCCL operations of one rank that do the same work: they are of one kind, and have one size or sizes in one
/// interval.
#[derive(Debug)]
pub struct Series {
    pub sizes: SizeClass,
    /// The indices of this series' operations, in order, in the list of all the rank's NCCL operations.
    pub members: Vec<usize>,
    /// The indices of those of this series' operations that lie in the first training step past warm-up.
    pub in_step: Vec<usize>,
}

/// Sorts `operations` into series that each do the same work, and returns those in the order of their kinds and sizes.
/// `step` is the training step that was found in the same operations, if there is one.
pub fn of(operations: &[Operation], step: Option<&Step>) -> Vec<Series> {
    // NCCL operations of one kind count as the same recurring work if they have the same size class, which is an exact
    // size or an interval of sizes. The two calls below give every operation its class, so no entry stays `None`.
    let mut classes = vec![None; operations.len()];
    if let Some(step) = step {
        classify_by_step(operations, step, &mut classes);
    }
    classify_the_rest(operations, &mut classes);

    let first_step_past_warm_up = step.map_or(0..0, |step| step.warm()..step.warm() + step.length());
    let mut by_key = FxHashMap::<(OperationKind, SizeClass), Series>::default();
    for (at, (operation, sizes)) in operations.iter().zip(classes.into_iter().flatten()).enumerate() {
        let empty_series = || Series { sizes, members: Vec::new(), in_step: Vec::new() };
        let series = by_key.entry((operation.kind, sizes)).or_insert_with(empty_series);
        series.members.push(at);
        if first_step_past_warm_up.contains(&at) {
            series.in_step.push(at);
        }
    }
    let mut sorted = Vec::from_iter(by_key);
    sorted.sort_unstable_by_key(|(key, _)| *key);
    sorted.into_iter().map(|(_, series)| series).collect()
}

/// Fills in `classes`, which has an entry for each of the `operations`, for those whose kind and size fit an operation
/// of the training `step`. The others are left as `None`.
///
/// Operations of one kind and class count as the same recurring work. A class is an exact size (`Fixed`), or an
/// interval of sizes (from `varying_class`) for work whose size changes from step to step.
fn classify_by_step(operations: &[Operation], step: &Step, classes: &mut [Option<SizeClass>]) {
    let step_sizes = StepSizes::of(step, operations);
    // First classify the operations at those positions of the training step whose size varies from step to step. Each
    // gets an interval of sizes as its class, even if its size happens to equal another position's fixed size. The
    // exception is an operation that has by far the commonest size of its position (`dominant_size`), which the next
    // loop classifies by that exact size.
    for start in &step.pattern.starts {
        for varying in &step_sizes.varying_places {
            let at = start + varying.place;
            let has_dominant_size = varying.dominant_size.is_some_and(|size| operations[at].call.size == Some(size));
            if !has_dominant_size {
                classes[at] = step_sizes.varying_class(&operations[at]);
            }
        }
    }
    // Go through the operations that have no size class yet, whether inside or outside the training steps. Each gets a
    // class here only if its kind and size fit those of one of the step's operations.
    for (at, operation) in operations.iter().enumerate() {
        if classes[at].is_some() {
            continue;
        }
        // An operation before the first training step is part of the job's start-up. It is grouped with the step's
        // operations only if it has exactly one of their fixed sizes, and never because it falls within an interval of
        // their varying sizes.
        let is_start_up = at < step.pattern.starts[0];
        if step_sizes.fixed.contains(&(operation.kind, operation.call.size)) {
            classes[at] = Some(SizeClass::Fixed(operation.call.size));
        } else if !is_start_up {
            classes[at] = step_sizes.varying_class(operation);
        }
    }
}

/// The sizes that a training step's operations have had over all its repeats. They decide which operations count as the
/// same recurring work.
#[derive(Default)]
struct StepSizes {
    /// The pairs of operation kind and exact size that are each listed on their own, and not merged with nearby sizes.
    fixed: FxHashSet<(OperationKind, Option<u64>)>,
    /// For each kind of operation whose size varies between steps, the intervals that its sizes fall into, smallest
    /// first.
    bands: FxHashMap<OperationKind, Vec<SizeBand>>,
    varying_places: Vec<VaryingPlace>,
}

/// A position within the step at which the operation's size changes from step to step.
struct VaryingPlace {
    place: usize,
    /// The size that most operations at this position of the training step have, if all other sizes are far from it.
    /// Operations of that size are kept apart from the others.
    dominant_size: Option<u64>,
}

impl StepSizes {
    /// Sorts the sizes that each position (`place`) of the training `step` has had over its repeats into `fixed`, exact
    /// sizes that are each reported on their own, and `bands`, intervals of sizes that are each reported as one:
    ///
    /// ```text
    /// one size throughout                                         fixed
    /// rising or falling in stages, as in a benchmark ("swept")    fixed, one entry for each size
    /// many such stages, while another position keeps one size     band: a schedule that lengthens sequences or batches
    /// any other changes, or an uneven all-to-all                  band
    /// ```
    fn of(step: &Step, operations: &[Operation]) -> StepSizes {
        let has_fixed_work = has_fixed_work(step, operations);
        let mut found = StepSizes::default();
        // Each position (`place`) of the training step has the same kind of operation in every step, so the first step
        // past warm-up can stand for them all.
        for (place, operation) in step.warm_operations(operations).iter().enumerate() {
            let sizes = measures::sizes_at(&step.pattern, place, operations);
            // An operation's exact sizes are worth reporting separately only if its size never changes, or rises or
            // falls in stages as in a benchmark's sweep. That never goes for an all-to-all whose sends and receives
            // differ in size (`is_uneven`).
            let is_fixed_or_swept = !operation.is_uneven && sweeps::is_swept(sizes.clone());
            // If this operation's size rises or falls in many stages while another operation of the step keeps one
            // size, the job is taken not to be a benchmark, but to be training with a schedule that lengthens its
            // sequences or batches.
            let is_schedule = is_fixed_or_swept && has_fixed_work && sweeps::has_many_stays(sizes.clone());
            if is_fixed_or_swept && !is_schedule {
                found.fixed.extend(sizes.map(|size| (operation.kind, size)));
            } else {
                found.add_varying_place(place, operation, sizes);
            }
        }
        // Merge the intervals of sizes (`bands`) that lie close together, since operations of one kind with such sizes
        // count as the same recurring work.
        found.bands.values_mut().for_each(merge_close_bands);
        found
    }

    /// Records that the training step's `operation`, at the position `place`, has varying `sizes`. They are kept as one
    /// interval, except that a size which is by far the commonest, and far from the rest, is kept as a fixed size.
    fn add_varying_place(
        &mut self,
        place: usize,
        operation: &Operation,
        sizes: impl Iterator<Item = Option<u64>> + Clone,
    ) {
        // An all-to-all whose sends and receives differ in size (`is_uneven`) has a different total size on each rank.
        // So none of its sizes is singled out as a fixed one, however common it is.
        let dominant_size = if operation.is_uneven { None } else { dominant_size(sizes.clone()) };
        if dominant_size.is_some() {
            self.fixed.insert((operation.kind, dominant_size));
        }
        let other_sizes = sizes.map(|size| size.unwrap_or(0)).filter(|size| Some(*size) != dominant_size);
        if let Some((least, greatest)) = other_sizes.clone().min().zip(other_sizes.max()) {
            self.bands.entry(operation.kind).or_default().push(SizeBand { least, greatest });
        }
        self.varying_places.push(VaryingPlace { place, dominant_size });
    }

    /// Returns the size class of `operation`, if its kind and size fit those of a training step's operation whose size
    /// varies.
    fn varying_class(&self, operation: &Operation) -> Option<SizeClass> {
        band_index(self.bands.get(&operation.kind)?, operation).map(SizeClass::Varying)
    }
}

/// Whether some operation of `step` moves more than a few scalars, and has the same size in every step but the first.
fn has_fixed_work(step: &Step, operations: &[Operation]) -> bool {
    step.warm_operations(operations).iter().enumerate().any(|(place, operation)| {
        let mut sizes = measures::sizes_at(&step.pattern, place, operations);
        !operation.moves_scalars() && sizes.all(|size| size == operation.call.size)
    })
}

/// Returns the size that most of `sizes` have, if all the others are far from it. An LLM server has such a size for
/// decoding one token, beside the varying sizes of its prompts.
fn dominant_size(sizes: impl Iterator<Item = Option<u64>> + Clone) -> Option<u64> {
    // If most of the calls have one size, that size is their median. So the median is the only candidate.
    let usual = median(sizes.clone()).flatten()?;
    let mut others = sizes.clone().flatten().filter(|size| *size != usual);
    let others_are_few = 100 * others.clone().count() <= MOST_UNUSUAL_PERCENT * sizes.count();
    let is_far = |size: u64| size.max(usual) / FAR_APART_RATIO > size.min(usual);
    (others_are_few && others.all(is_far)).then_some(usual)
}

/// Sorts `bands` by size, and merges those that overlap or lie close together. So `10..20`, `50..60` and `900..950`
/// become `10..60` and `900..950`.
fn merge_close_bands(bands: &mut Vec<SizeBand>) {
    bands.sort_unstable();
    // `dedup_by` removes the interval `next` if the closure returns true. So to merge two close intervals, the closure
    // first widens `kept`, the one before `next`, to cover both.
    bands.dedup_by(|next, kept| {
        let is_close = next.least <= kept.greatest.max(1).saturating_mul(FAR_APART_RATIO);
        if is_close {
            kept.greatest = kept.greatest.max(next.greatest);
        }
        is_close
    });
}

/// Returns the index of the first of the size intervals `bands` that the size of `operation` lies in or near.
fn band_index(bands: &[SizeBand], operation: &Operation) -> Option<usize> {
    let size = operation.call.size.unwrap_or(0);
    bands.iter().position(|band| band.reaches(size))
}

/// Assigns a size class to each operation that still has none in `classes`. Those are the operations that fit none of
/// the training step's, such as a start-up's, or all operations if no step was found.
fn classify_the_rest(operations: &[Operation], classes: &mut [Option<SizeClass>]) {
    let mut unclassified = FxHashMap::<OperationKind, Vec<usize>>::default();
    for at in (0..operations.len()).filter(|at| classes[*at].is_none()) {
        unclassified.entry(operations[at].kind).or_default().push(at);
    }
    for (kind, indices) in unclassified {
        // Group the sizes of this kind of operation into intervals of close sizes ("bands"), each of which becomes one
        // size class. The list is empty if each exact size should be a class of its own.
        let bands = assorted_bands(kind, indices.iter().map(|at| &operations[*at]));
        for at in indices {
            classes[at] = Some(match band_index(&bands, &operations[at]) {
                Some(band) => SizeClass::Assorted(band),
                None => SizeClass::Fixed(operations[at].call.size),
            });
        }
    }
}

/// Groups the sizes of `operations`, which are all of one `kind` and outside the training step, into intervals of close
/// sizes ("bands"), so that a report does not need a row for each size.
///
/// Returns no bands if each size should get its own row: the sizes are few, or rise or fall in stages as a benchmark's
/// do (`is_swept`). An uneven all-to-all, whose size differs between ranks, gets bands regardless.
fn assorted_bands<'a>(kind: OperationKind, operations: impl Iterator<Item = &'a Operation> + Clone) -> Vec<SizeBand> {
    let distinct_sizes: FxHashSet<_> = operations.clone().map(|it| it.call.size).collect();
    // Sends or receives that seldom use a size twice are taken to carry sequences of random length, as in a short
    // pipeline-parallel job. Their sizes may be merged into intervals once there are more than `FEW_TRANSFER_SIZES`,
    // which is a lower limit than other operations have.
    let has_drawn_lengths = kind.op.is_point_to_point()
        && distinct_sizes.len() > FEW_TRANSFER_SIZES
        && operations.clone().count() < USES_OF_A_FIXED_SIZE * distinct_sizes.len();
    let has_few_sizes = distinct_sizes.len() <= FEW_SIZES && !has_drawn_lengths;
    let has_uneven_exchange = operations.clone().any(|it| it.is_uneven);
    // A benchmark is recognised by its runs of calls of one size. Reductions of a few bytes are taken for its barriers,
    // and are left out so that they do not break those runs up.
    let sizes_without_barriers = operations.filter(|it| !it.reduces_scalars()).map(|it| it.call.size);
    if !has_uneven_exchange && (has_few_sizes || sweeps::is_swept(sizes_without_barriers)) {
        return Vec::new();
    }

    // Start with one interval for each distinct size, and merge the close ones below. A call of unknown size counts as
    // 0 bytes.
    let sizes = distinct_sizes.into_iter().map(|size| size.unwrap_or(0));
    let mut bands = sizes.map(|size| SizeBand { least: size, greatest: size }).collect();
    merge_close_bands(&mut bands);
    bands
}
