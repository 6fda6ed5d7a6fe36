//! The language of selectors such as `op=allreduce,skip=2`: which NCCL calls or kernels a selector matches, and which
//! of those get a profiler range.

mod parse;
#[cfg(test)]
mod tests;

use std::fmt;

use wildmatch::WildMatch;

use crate::call::{Call, Dtype, Frame, KernelName, Layer, LayerGlob, Op, Provider, spellings_of_group};
use crate::text::size;

/// The kind of thing that a selector matches: NCCL calls, kernel launches, or the job's own profiler starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// The selector matches NCCL calls.
    Calls,
    /// Launches of kernels whose name matches one of the globs `any`, and none of `except`.
    Kernels { any: Vec<String>, except: Vec<String> },
    /// The job's own calls to start the profiler.
    App,
}

/// One selector, such as `op=allreduce,skip=2`, which picks what to profile. A call matches only if it passes every
/// filter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selector {
    pub target: Target,
    /// A bit for each [`Provider`] whose calls the selector accepts. Without a `provider=` term, that is NCCL alone.
    providers: u32,
    /// The globs of a `kernel=` term that stands beside `provider=`. If there are any, one must match the kernel.
    pub provider_kernels: Vec<String>,
    /// A bit for each [`Op`] that the `op=` term accepts, or `None` without that term.
    ops: Option<u32>,
    /// The least and the greatest size that the selector accepts, in bytes. Both are included.
    size: Option<(u64, u64)>,
    /// A bit for each [`Dtype`] that the `dtype=` term accepts, or `None` without that term.
    dtypes: Option<u32>,
    nranks: Option<u32>,
    peer: Option<u32>,
    comm: Option<u32>,
    /// The globs of `group=`. If there are any, one of them must match the communicator's name or purpose.
    pub groups: Vec<String>,
    /// The globs of `at=`. If there are any, one of them must match a frame of the call's stack.
    pub places: Vec<String>,
    /// The globs of `layer=`. If there are any, one of them must match the call's layer, or a label that is open.
    pub layers: Vec<LayerGlob>,
    /// How many matching calls or kernels to pass over before the first profiler range.
    pub skip: u64,
    /// How many profiler ranges the selector is to make, or `None` for `count=all`.
    pub count: Option<u64>,
    /// How many matching calls or kernels lie from the start of one profiler range to the start of the next.
    pub every: u64,
    /// How many matching calls or kernels one profiler range holds.
    pub span: u64,
    /// Whether a range at a match inside a CUDA graph is to hold the graph's whole replay, and not the match alone.
    pub whole_graph: bool,
    /// Whether a `kernel=` selector leaves out the kernels that communicate.
    pub is_compute_only: bool,
}

const NCCL_ALONE: u32 = 1 << Provider::Nccl as u32;
const ALL_PROVIDERS: u32 = (1 << Provider::ALL.len()) - 1;

impl Selector {
    /// The selector without terms, which picks the first call of any kind.
    const FIRST_CALL: Selector = Selector {
        target: Target::Calls,
        providers: NCCL_ALONE,
        provider_kernels: Vec::new(),
        ops: None,
        size: None,
        dtypes: None,
        nranks: None,
        peer: None,
        comm: None,
        groups: Vec::new(),
        places: Vec::new(),
        layers: Vec::new(),
        skip: 0,
        count: Some(1),
        every: 1,
        span: 1,
        whole_graph: false,
        is_compute_only: false,
    };

    /// Returns a selector that passes over `skip` NCCL calls like `call`, and picks the next one. "Like" means the same
    /// op, communicator and communicator size, and the same size, element type and peer where `call` has those. For
    /// a kernel that is not NCCL's, the provider takes the communicator's place.
    pub fn for_calls_like(call: &Call, skip: u64) -> Selector {
        Selector {
            // `ops` is a bit set of the NCCL operations that the selector accepts. Here it has only the operation of
            // `call`.
            ops: Some(1 << call.op as u32),
            size: call.size.map(|size| (size, size)),
            dtypes: call.dtype.map(|dtype| 1 << dtype.code()),
            providers: 1 << call.provider() as u32,
            nranks: call.is_nccl().then_some(call.nranks),
            peer: call.peer,
            comm: call.is_nccl().then_some(call.comm),
            skip,
            // The selector's other settings keep their defaults, so it picks just one NCCL call (`count=1`).
            ..Selector::FIRST_CALL
        }
    }

    /// Returns this selector with `size` as the least and the greatest bytes that it accepts. `None` accepts any size.
    pub fn with_sizes(self, size: Option<(u64, u64)>) -> Selector {
        Selector { size, ..self }
    }

    /// Returns this selector with `op=send+recv` in place of its own `op=` term.
    pub fn on_transfers(self) -> Selector {
        Selector { ops: Some(1 << Op::Send as u32 | 1 << Op::Recv as u32), ..self }
    }

    /// Returns this selector without its `comm=` term.
    pub fn on_any_comm(self) -> Selector {
        Selector { comm: None, ..self }
    }

    /// Returns a bit for each [`Op`] that the selector can match. An `alltoallv`, which is a group of sends and
    /// receives, matches only if `op=` names it. Otherwise it would be counted twice: as a whole, and as those calls.
    #[inline(always)]
    pub fn ops(&self) -> u32 {
        self.ops.unwrap_or(!(1 << Op::AllToAllV as u32))
    }

    /// Whether the selector picks every NCCL call from its first pick to its last. That is so if it has no terms other
    /// than `skip=`, `count=` and `provider=*`.
    pub fn picks_every_call(&self) -> bool {
        let providers = if self.providers == ALL_PROVIDERS { ALL_PROVIDERS } else { NCCL_ALONE };
        *self == Selector { skip: self.skip, count: self.count, providers, ..Selector::FIRST_CALL }
    }

    /// Whether the selector can match the launches of kernels that communicate and are not NCCL's.
    pub fn reaches_beyond_nccl(&self) -> bool {
        self.providers != NCCL_ALONE
    }

    /// Whether the selector has an `op=` term that names `op`.
    pub fn names(&self, op: Op) -> bool {
        self.ops.is_some_and(|ops| ops & (1 << op as u32) != 0)
    }

    /// Returns the least and the greatest size that the selector can match.
    pub fn sizes(&self) -> (u64, u64) {
        self.size.unwrap_or((0, u64::MAX))
    }

    /// Whether `call` passes all the selector's filters but `group=`, `at=` and `layer=`, which are tested separately.
    #[inline(always)]
    pub fn matches(&self, call: &Call) -> bool {
        matches!(self.target, Target::Calls)
            // `ops` and `dtypes` are sets, with a bit for each operation or element type that the selector accepts.
            && self.ops() & (1 << call.op as u32) != 0
            && self.providers & (1 << call.provider() as u32) != 0
            && self.size.is_none_or(|(low, high)| call.size.is_some_and(|size| low <= size && size <= high))
            && self.dtypes.is_none_or(|set| call.dtype.is_some_and(|dtype| set & (1 << dtype.code()) != 0))
            && self.nranks.is_none_or(|nranks| nranks == call.nranks)
            && self.peer.is_none_or(|peer| Some(peer) == call.peer)
            && self.comm.is_none_or(|comm| comm == call.comm)
    }

    /// Whether the communicator with this `index` and `name` passes the selector's `group=` term, and a `kernel=` term
    /// beside `provider=`. The name of an implied communicator is its kernel's, with namespaces.
    pub fn matches_comm(&self, index: u32, name: Option<&str>) -> bool {
        let (group, kernel) = if Provider::of_comm(index) == Provider::Nccl { (name, None) } else { (None, name) };
        let passes = |globs: &[String], name: Option<&str>| {
            let fits = |glob: &String| name.is_some_and(|name| WildMatch::new_case_insensitive(glob).matches(name));
            globs.is_empty() || globs.iter().any(fits)
        };
        let base = kernel.and_then(|kernel| kernel.rsplit("::").next());
        let mut spellings = group.into_iter().flat_map(spellings_of_group);
        let has_the_group = self.groups.is_empty() || spellings.any(|name| passes(&self.groups, Some(&name)));
        has_the_group && [kernel, base].into_iter().any(|name| passes(&self.provider_kernels, name))
    }

    pub fn matches_stack(&self, frames: &[Frame]) -> bool {
        self.places.is_empty() || self.places.iter().any(|glob| frames.iter().any(|frame| frame.matches(glob)))
    }

    /// Whether a call of `layer`, with these `labels` open around it, passes the selector's `layer=` term.
    pub fn matches_layer<'a>(&self, layer: Option<&Layer>, labels: impl Iterator<Item = &'a str> + Clone) -> bool {
        let fits = |glob: &LayerGlob| {
            layer.is_some_and(|layer| glob.matches_layer(layer))
                || labels.clone().any(|label| glob.matches_label(label))
        };
        self.layers.is_empty() || self.layers.iter().any(fits)
    }

    pub fn matches_kernel(&self, name: &KernelName) -> bool {
        let among = |globs: &[String]| globs.iter().any(|glob| name.matches(glob));
        matches!(&self.target, Target::Kernels { any, except } if among(any) && !among(except))
            && !(self.is_compute_only && name.communicates())
    }
}

/// A selector prints in its canonical form, which parses back to the same selector. That text needs no quoting in a
/// shell, except for any globs in it.
impl fmt::Display for Selector {
    /// Prints the terms that differ from their defaults, joined by commas, as in `op=allreduce,skip=2`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut terms = Vec::new();
        match &self.target {
            Target::Calls => {}
            Target::App => terms.push("app".into()),
            Target::Kernels { any, except } => {
                terms.push(format!("kernel={}", any.join("+")));
                if !except.is_empty() {
                    terms.push(format!("except={}", except.join("+")));
                }
                terms.extend(self.is_compute_only.then(|| "compute".into()));
            }
        }
        match self.providers {
            NCCL_ALONE => {}
            ALL_PROVIDERS => terms.push("provider=*".into()),
            set => {
                let names = Provider::ALL.iter().filter(|it| set & (1 << **it as u32) != 0).map(|it| it.name());
                terms.push(format!("provider={}", names.collect::<Vec<_>>().join("+")));
            }
        }
        if let Some(set) = self.ops {
            let names = Op::ALL.iter().filter(|op| set & (1 << **op as u32) != 0).map(|op| op.name());
            terms.push(format!("op={}", names.collect::<Vec<_>>().join("+")));
        }
        terms.extend(self.size.map(|bounds| match bounds {
            (low, high) if low == high => format!("size={}", size::format(low)),
            (low, u64::MAX) => format!("size={}..", size::format(low)),
            (0, high) => format!("size=..{}", size::format(high)),
            (low, high) => format!("size={}..{}", size::format(low), size::format(high)),
        }));
        if let Some(set) = self.dtypes {
            let names = Dtype::all().filter(|dtype| set & (1 << dtype.code()) != 0).map(Dtype::name);
            terms.push(format!("dtype={}", names.collect::<Vec<_>>().join("+")));
        }
        for (key, value) in [("nranks", self.nranks), ("peer", self.peer), ("comm", self.comm)] {
            terms.extend(value.map(|value| format!("{key}={value}")));
        }
        let layers = Vec::from_iter(self.layers.iter().map(LayerGlob::to_string));
        for (key, globs) in
            [("kernel", &self.provider_kernels), ("group", &self.groups), ("layer", &layers), ("at", &self.places)]
        {
            if !globs.is_empty() {
                terms.push(format!("{key}={}", globs.join("+")));
            }
        }
        if self.skip != 0 {
            terms.push(format!("skip={}", self.skip));
        }
        match self.count {
            None => terms.push("count=all".into()),
            Some(1) => {}
            Some(count) => terms.push(format!("count={count}")),
        }
        for (key, value) in [("every", self.every), ("span", self.span)] {
            if value != 1 {
                terms.push(format!("{key}={value}"));
            }
        }
        if self.whole_graph {
            terms.push("whole_graph".into());
        }
        // Empty text would not parse back to a selector, so one term is printed with its default value.
        if terms.is_empty() {
            terms.push("count=1".into());
        }
        f.write_str(&terms.join(","))
    }
}

/// The selectors of one policy. The default is empty, and selects nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Selection(Vec<Selector>);

impl Selection {
    /// A policy has at most this many selectors, because a rank's journal file has room to count the matches of no
    /// more.
    pub const MAX_SELECTORS: usize = 16;
    /// The selectors' text, as they print, is at most this many bytes, because a rank's journal file has room for no
    /// more.
    pub const MAX_TEXT: usize = 2048;

    /// Selects every call of every provider.
    pub fn every_call() -> Selection {
        Selection(vec![Selector { count: None, providers: ALL_PROVIDERS, ..Selector::FIRST_CALL }])
    }

    pub fn selectors(&self) -> &[Selector] {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_kernels(&self) -> bool {
        self.0.iter().any(|selector| matches!(selector.target, Target::Kernels { .. }))
    }

    pub fn has_layers(&self) -> bool {
        self.0.iter().any(|selector| !selector.layers.is_empty())
    }

    /// Whether a selector can match the launches of kernels that communicate and are not NCCL's, as calls.
    pub fn reaches_beyond_nccl(&self) -> bool {
        self.0.iter().any(Selector::reaches_beyond_nccl)
    }

    /// Returns the selection with the term `compute` added to each `kernel=` selector.
    pub fn compute_only(mut self) -> Selection {
        for selector in &mut self.0 {
            selector.is_compute_only = matches!(selector.target, Target::Kernels { .. });
        }
        self
    }

    /// Returns how many profiler ranges the selectors ask of one rank in all, or `None` if one has `count=all`.
    pub fn total_ranges(&self) -> Option<u64> {
        self.0.iter().try_fold(0u64, |total, selector| total.checked_add(selector.count?))
    }
}

impl fmt::Display for Selection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(Selector::to_string).collect::<Vec<_>>().join(";"))
    }
}
