//! Sorts a rank's operations into series: those that are "the same" from step to step.
//!
//! Operations of one kind and one fixed size are a series. So are those of one kind at the places of the step where the
//! size varies, unless their sizes lie far apart.

use rustc_hash::{FxHashMap, FxHashSet};

use super::measures;
use super::median;
use super::operations::{Operation, OperationKind};
use super::steps::Step;
use super::sweeps::{has_many_stays, is_swept};

/// Varying sizes are of two series if the least of one is more than so many times the greatest of the other.
const APART: u64 = 4;
/// Outside the step, a kind has a series for each of its sizes if it has no more than these.
const FEW_SIZES: usize = 8;

/// What tells a series from the others of its kind. It is the same on all ranks that do the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SizeClass {
    Fixed(Option<u64>),
    /// Its place among the step's varying series of the kind, from the smallest sizes up.
    Varying(usize),
    /// The same among those outside the step.
    Assorted(usize),
}

#[derive(Debug)]
pub struct Series {
    pub sizes: SizeClass,
    /// Its operations' places among the rank's, in order.
    pub members: Vec<usize>,
    /// Those in the first step past warm-up.
    pub in_step: Vec<usize>,
}

/// For each kind, the least and the greatest size of each of its varying series, in order.
type Bands = FxHashMap<OperationKind, Vec<(u64, u64)>>;

pub fn of(operations: &[Operation], step: Option<&Step>) -> Vec<Series> {
    let mut classes = vec![None; operations.len()];
    if let Some(step) = step {
        classify_by_step(operations, step, &mut classes);
    }
    classify_the_rest(operations, &mut classes);
    let warm = step.map_or(0..0, |step| step.warm()..step.warm() + step.length());
    let mut all = FxHashMap::<(OperationKind, SizeClass), Series>::default();
    for (at, (operation, sizes)) in operations.iter().zip(classes.into_iter().flatten()).enumerate() {
        let series = all.entry((operation.kind, sizes)).or_insert_with(|| Series {
            sizes,
            members: Vec::new(),
            in_step: Vec::new(),
        });
        series.members.push(at);
        series.in_step.extend(warm.contains(&at).then_some(at));
    }
    let mut all = Vec::from_iter(all);
    all.sort_unstable_by_key(|(key, _)| *key);
    all.into_iter().map(|(_, series)| series).collect()
}

/// Joins ranges of sizes that lie close together.
fn merge(mut bands: Bands) -> Bands {
    for ranges in bands.values_mut() {
        ranges.sort_unstable();
        ranges.dedup_by(|next, band| {
            let is_close = next.0 <= band.1.max(1).saturating_mul(APART);
            band.1 = if is_close { band.1.max(next.1) } else { band.1 };
            is_close
        });
    }
    bands
}

/// The band that `operation` lies in or next to.
fn band_of(bands: &Bands, operation: &Operation) -> Option<usize> {
    let size = operation.call.size.unwrap_or(0);
    bands.get(&operation.kind)?.iter().position(|(least, greatest)| least / 2 <= size && size / 2 <= *greatest)
}

/// The size that most have, if all others are far from it. A model that decodes token by token has one, beside its prompts.
fn usual_and_apart(sizes: impl Iterator<Item = Option<u64>> + Clone) -> Option<u64> {
    let usual = median(sizes.clone())??;
    let mut others = sizes.clone().flatten().filter(|size| *size != usual);
    let is_most = 4 * others.clone().count() <= sizes.count();
    (is_most && others.all(|size| size.max(usual) / APART > size.min(usual))).then_some(usual)
}

fn classify_by_step(operations: &[Operation], step: &Step, classes: &mut [Option<SizeClass>]) {
    let (pattern, mut bands, mut fixed, mut varying) =
        (&step.pattern, Bands::default(), FxHashSet::default(), Vec::new());
    let has_fixed_work = (0..step.length()).any(|place| {
        let warm = &operations[step.warm() + place];
        !warm.moves_scalars() && measures::sizes_at(pattern, place, operations).all(|size| size == warm.call.size)
    });
    for place in 0..step.length() {
        let (sizes, warm) = (measures::sizes_at(pattern, place, operations), &operations[step.warm() + place]);
        if !warm.is_uneven && is_swept(sizes.clone()) && !(has_fixed_work && has_many_stays(sizes.clone())) {
            fixed.extend(sizes.map(|size| (warm.kind, size)));
        } else {
            let usual = usual_and_apart(sizes.clone()).filter(|_| !warm.is_uneven);
            fixed.extend(usual.map(|size| (warm.kind, Some(size))));
            let sizes = sizes.map(|size| size.unwrap_or(0)).filter(|size| Some(*size) != usual);
            bands.entry(warm.kind).or_default().extend(sizes.clone().min().zip(sizes.max()));
            varying.push((place, usual));
        }
    }
    let bands = merge(bands);
    for (at, usual) in pattern.starts.iter().flat_map(|start| varying.iter().map(move |it| (start + it.0, it.1))) {
        let is_usual = usual.is_some() && operations[at].call.size == usual;
        classes[at] = band_of(&bands, &operations[at]).filter(|_| !is_usual).map(SizeClass::Varying);
    }
    // These are the step's fixed places, and operations between steps or past the last one that was followed.
    for (at, operation) in operations.iter().enumerate() {
        let size = operation.call.size;
        classes[at] = classes[at].or_else(|| match fixed.contains(&(operation.kind, size)) {
            true => Some(SizeClass::Fixed(size)),
            false => band_of(&bands, operation).filter(|_| at >= pattern.starts[0]).map(SizeClass::Varying),
        });
    }
}

fn classify_the_rest(operations: &[Operation], classes: &mut [Option<SizeClass>]) {
    let mut by_kind = FxHashMap::<OperationKind, Vec<usize>>::default();
    for at in (0..operations.len()).filter(|at| classes[*at].is_none()) {
        by_kind.entry(operations[at].kind).or_default().push(at);
    }
    for (kind, members) in by_kind {
        let distinct: FxHashSet<_> = members.iter().map(|at| operations[*at].call.size).collect();
        let is_even = !members.iter().any(|at| operations[*at].is_uneven);
        let without_barriers = members.iter().map(|at| &operations[*at]).filter(|it| !it.reduces_scalars());
        // In a short run of a pipeline, each transfer may have a length of its own.
        let is_drawn =
            kind.op.is_point_to_point() && distinct.len() > FEW_SIZES / 2 && members.len() < 2 * distinct.len();
        let keeps_sizes = is_even
            && ((distinct.len() <= FEW_SIZES && !is_drawn) || is_swept(without_barriers.map(|it| it.call.size)));
        let bands = merge(Bands::from_iter([(
            kind,
            distinct.iter().map(|size| (size.unwrap_or(0), size.unwrap_or(0))).collect(),
        )]));
        for &at in &members {
            let assorted = band_of(&bands, &operations[at]).filter(|_| !keeps_sizes);
            classes[at] = Some(assorted.map_or(SizeClass::Fixed(operations[at].call.size), SizeClass::Assorted));
        }
    }
}
