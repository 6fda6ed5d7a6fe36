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
    // Each operation gets a size class, which is an exact size or an interval of sizes. No entry is left as `None`,
    // since `classify_the_rest` fills all that `classify_by_step` has not.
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
    // In every training step, an operation at a position whose size varies is assigned to an interval of sizes. This
    // comes first, so that it stays there even if its size happens to equal another position's fixed size. But if it
    // has by far the commonest size of its position (`dominant_size`), the next loop treats it as fixed.
    for start in &step.pattern.starts {
        for varying in &step_sizes.varying_places {
            let at = start + varying.place;
            let has_dominant_size = varying.dominant_size.is_some_and(|size| operations[at].call.size == Some(size));
            if !has_dominant_size {
                classes[at] = step_sizes.varying_class(&operations[at]);
            }
        }
    }
    // Classify the remaining operations. Each has one of the training step's fixed sizes, or lies before, between or
    // after the steps.
    for (at, operation) in operations.iter().enumerate() {
        if classes[at].is_some() {
            continue;
        }
        // An operation before the first step may join a fixed size, but never an interval of varying sizes.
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
        // This is true if some operation of the training step moves more than a few scalars, and always has one size.
        let has_fixed_work = has_fixed_work(step, operations);
        let mut found = StepSizes::default();
        // Go through the positions of the training step. The first step past warm-up shows which operation is at each.
        for (place, operation) in step.warm_operations(operations).iter().enumerate() {
            let sizes = measures::sizes_at(&step.pattern, place, operations);
            // This holds if the operation's size never changes, or rises or falls in stages as in a benchmark's sweep.
            // It never holds for an all-to-all whose transfers differ in size (`is_uneven`).
            let is_fixed_or_swept = !operation.is_uneven && sweeps::is_swept(sizes.clone());
            // If this operation's size goes through many stages while another operation keeps one size, the job is
            // taken to be training with a schedule that lengthens its sequences or batches, and not to be a benchmark.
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
        // An uneven all-to-all differs in size between ranks, so none of its sizes is treated as fixed.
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
    // For each position in the training step, compare its size in the first step past warm-up with its other sizes.
    step.warm_operations(operations).iter().enumerate().any(|(place, operation)| {
        let mut sizes = measures::sizes_at(&step.pattern, place, operations);
        !operation.moves_scalars() && sizes.all(|size| size == operation.call.size)
    })
}

/// Returns the size that most of `sizes` have, if all the others are far from it. An LLM server has such a size for
/// decoding one token, beside the varying sizes of its prompts.
fn dominant_size(sizes: impl Iterator<Item = Option<u64>> + Clone) -> Option<u64> {
    // A size that most calls have is also the median.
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
    // `dedup_by` removes `next` if the closure returns true, so `kept` is first widened to cover it.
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
        // `bands` are intervals of close sizes, whose operations share a class. There are none if this kind of
        // operation should get a class for each exact size.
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
    // Sends or receives that seldom use a size twice are taken to carry sequences of randomly drawn length, as in a
    // short pipeline-parallel job. For them the limit on "few" sizes is the lower `FEW_TRANSFER_SIZES`.
    let has_drawn_lengths = kind.op.is_point_to_point()
        && distinct_sizes.len() > FEW_TRANSFER_SIZES
        && operations.clone().count() < USES_OF_A_FIXED_SIZE * distinct_sizes.len();
    let has_few_sizes = distinct_sizes.len() <= FEW_SIZES && !has_drawn_lengths;
    let has_uneven_exchange = operations.clone().any(|it| it.is_uneven);
    // Reductions of a few bytes are taken for a benchmark's barriers. They are left out, since they would interrupt its
    // runs of calls of one size.
    let sizes_without_barriers = operations.filter(|it| !it.reduces_scalars()).map(|it| it.call.size);
    if !has_uneven_exchange && (has_few_sizes || sweeps::is_swept(sizes_without_barriers)) {
        return Vec::new();
    }

    // Each size starts as an interval of its own, before close ones are merged. An unknown size counts as 0.
    let sizes = distinct_sizes.into_iter().map(|size| size.unwrap_or(0));
    let mut bands = sizes.map(|size| SizeBand { least: size, greatest: size }).collect();
    merge_close_bands(&mut bands);
    bands
}
