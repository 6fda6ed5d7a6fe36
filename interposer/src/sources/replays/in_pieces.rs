//! Replays a CUDA graph in pieces, so that a profiler range holds just its selected calls or kernels.
//!
//! The graph's units are counted one by one, as if the job were launching them. Nothing is launched until a range
//! starts or ends, and the graph is cut only there:
//!
//! ```text
//! counted    gemm  allreduce  gemm  allreduce (due)                          gemm
//! launched                          {gemm allreduce gemm} [ {allreduce} ]          {gemm}
//! ```
//!
//! All pieces go on the stream that the job has named. They exist before the first is launched, so whatever fails
//! later, the job gets its whole replay.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rangeshim_protocol::journal::Flags;
use rangeshim_protocol::trace::Launched;

use super::counting::Counter;
use super::targets::Targets;
use super::whole::WholeGraph;
use crate::backends::tracing;
use crate::base::thread::BatchRanks;
use crate::base::{guard, profilers, wait};
use crate::cuda::driver::{Context, CudaEvent, CudaResult, DeviceStream, Driver, Grid};
use crate::cuda::graph_driver::{Executable, GraphDriver};
use crate::pieces::copy::{GraphCopy, Piece};
use crate::pieces::cuts::{Cuts, NodeSet};
use crate::pieces::units::Unit;
use crate::ranges;
use crate::sources::{executables, streams};
use crate::state::backend::NcclWork;
use crate::state::graphs::Followed;
use crate::state::range_slot::ActiveRange;
use crate::state::rank::Rank;
use crate::state::refusal::Refusal;
use crate::sync::gate;

/// Counts and launches the `units` of the graph `whole`. `forward` is the job's own launch of `executable`, which is
/// used if no cut turns out to be needed.
pub fn replay(
    whole: WholeGraph,
    executable: Executable,
    followed: &mut Followed,
    rank: &'static Rank,
    units: &[Unit],
    forward: impl FnOnce() -> CudaResult,
) -> CudaResult {
    let (Some(driver), Some(graph_driver), Ok(copy)) = (Driver::get(), GraphDriver::get(), &mut followed.copy) else {
        return whole.launch(None, forward);
    };
    let mut replay = Replay {
        whole,
        executable,
        rank,
        units,
        driver,
        graph_driver,
        context: followed.context,
        launched: vec![false; copy.node_count()],
        copy,
        pieces_launched: 0,
        unlaunched_calls: 0,
        end: None,
        refusal: None,
        result: CudaResult::SUCCESS,
    };
    guard::contain(|| {
        ranges::close_if_due(rank, whole.thread, Duration::ZERO);
        let counter = Counter::new(whole.thread, whole.stream);
        (0..units.len()).for_each(|at| replay.take_unit(&counter, at));
    });
    let result = if replay.pieces_launched == 0 {
        whole.launch(Some(replay.take_batch()), forward)
    } else {
        replay.launch_as_batch(None)
    };
    let Replay { end, refusal, .. } = replay;
    guard::contain(|| {
        executables::as_our_own(driver, || {
            followed.end_of_pieces = end.inspect(|end| _ = driver.record(*end, whole.stream));
            // If the driver has refused to make a piece, later ranges in this graph hold its whole replay.
            if let Some(Refusal::NotCut(obstacle)) = refusal {
                followed.replace_copy(Err(obstacle));
            }
        })
    });
    result
}

struct Replay<'a> {
    whole: WholeGraph<'a>,
    executable: Executable,
    rank: &'static Rank,
    units: &'a [Unit],
    driver: &'static Driver,
    graph_driver: &'static GraphDriver,
    context: Context,
    copy: &'a mut GraphCopy,
    launched: NodeSet,
    pieces_launched: usize,
    /// How many calls have been counted since the latest launch.
    unlaunched_calls: usize,
    /// The CUDA event to record after the last piece. It is made before the first.
    end: Option<CudaEvent>,
    /// Set once a cut has failed. No more are tried in this replay.
    refusal: Option<Refusal>,
    /// The first error from launching a piece, which the job gets as that of its own launch.
    result: CudaResult,
}

impl Replay<'_> {
    fn targets(&self) -> Targets<'_> {
        Targets { copy: self.copy, nodes: self.whole.nodes, units: self.units }
    }

    /// Counts the unit with the index `at`, and launches the graph up to it if a range starts or ends there.
    fn take_unit(&mut self, counter: &Counter, at: usize) {
        let WholeGraph { thread, nodes, .. } = self.whole;
        let unit = &self.units[at];
        counter.count(unit.calls.iter().chain(&unit.kernels).map(|at| &nodes[*at]));
        self.unlaunched_calls += unit.calls.len();
        if !self.rank.range.is_engaged() {
            return;
        }
        match self.rank.range.active() {
            Some(range) if range.is_picked_by(thread.as_caller()) => self.start_range(at),
            Some(range) if range.has_last_match_from(thread.as_caller()) => self.end_range(at, &range),
            _ => {}
        }
    }

    /// Launches what comes before the unit with the index `at`, opens its range, and launches the unit.
    fn start_range(&mut self, at: usize) {
        let thread = self.whole.thread;
        let unit = &self.units[at];
        let flags = if unit.is_group { Flags::IN_GRAPH.with(Flags::GROUPED) } else { Flags::IN_GRAPH };
        let mut cut_after_unit = None;
        // The graph is cut only once the back end has accepted the range. Under `--each` it declines most.
        let is_open = ranges::open_after(self.rank, thread, flags, unit.calls.len() as u64, &mut || {
            let Cuts { opening, closing } = self.targets().around(at, &self.launched).map_err(Refusal::NotCut)?;
            self.cut(&[&opening, &closing])?;
            gate::pass(thread, || self.launch(Some(&opening)));
            self.unlaunched_calls = unit.calls.len();
            self.upload(&closing);
            cut_after_unit = Some(closing);
            Ok(())
        });
        if is_open {
            self.launch_as_batch(cut_after_unit.as_ref());
        }
    }

    /// Launches the graph up to the unit with the index `at`, which has the last match of the open `range`, and closes
    /// that range. If the graph cannot be cut there, the range closes after the graph's end.
    fn end_range(&mut self, at: usize, range: &ActiveRange) {
        let closing = self.targets().after(at, &self.launched).ok().filter(|closing| self.cut(&[closing]).is_ok());
        if closing.as_ref().is_none_or(|closing| self.targets().has_later_calls(at, closing)) {
            self.rank.update_range(|slot| slot.flag(range.id, Flags::EXTENDED));
        }
        if closing.is_some() {
            self.launch_as_batch(closing.as_ref());
        }
    }

    /// Makes the pieces that these `cuts` call for.
    fn cut(&mut self, cuts: &[&NodeSet]) -> Result<(), Refusal> {
        if self.refusal.is_none() {
            let driver = self.driver;
            let outcome = executables::as_our_own(driver, || {
                driver.within(self.context, || {
                    self.begin()?;
                    self.copy.cut(cuts).map_err(|code| Refusal::NotCut(code.into()))
                })
            });
            self.refusal = outcome.err();
        }
        self.refusal.map_or(Ok(()), Err)
    }

    /// Before the first piece, gives the pieces the place in the order of the job's work that its own launch would
    /// have.
    fn begin(&mut self) -> Result<(), Refusal> {
        if self.end.is_some() {
            return Ok(());
        }
        let stream = self.whole.stream;
        self.await_events()?;
        // CUDA orders the launches of one executable graph whatever their streams. An upload runs nothing, but is
        // ordered in the same way, and so puts our pieces behind the graph's earlier launches.
        self.graph_driver.upload(self.executable, stream).map_err(|code| Refusal::NotCut(code.into()))?;
        // A profiler's start waits for the pieces before its range, so our own bounded wait must cover their stream.
        streams::note(
            self.rank,
            DeviceStream { stream, device: self.driver.current_device().ok_or(Refusal::NoContext)? },
        );
        self.end = Some(self.driver.new_untimed_event().ok_or(Refusal::NoContext)?);
        Ok(())
    }

    /// Waits until the events for which the graph's nodes wait have come. In a piece, such a node could hold up nodes
    /// that do not depend on it, or take an earlier piece's record of its event for the one that it is meant to await.
    fn await_events(&self) -> Result<(), Refusal> {
        let awaited = &self.copy.study().map_err(Refusal::NotCut)?.awaited;
        let have_come = || awaited.iter().all(|event| self.driver.has_passed(*event));
        if have_come() {
            return Ok(());
        }
        let rank = self.rank;
        let limit = ranges::wait_limit(rank);
        let is_busy = Refusal::GpuIsBusy(rank.process.settings.timeout);
        // These are mostly NCCL's events. If the profiler needs an idle GPU anyway, that wait goes first, since it
        // outlasts `limit` for work that is only slow.
        drop(ranges::await_idle_gpu(rank, rank.plan(), limit, self.unlaunched_calls as u64).map_err(|_| is_busy)?);
        if wait::until(limit, have_come) {
            return Ok(());
        }
        rank.vain_waits.fetch_add(1, Relaxed);
        Err(is_busy)
    }

    /// Returns the pieces that have yet to be launched and come before `cut`, or before the graph's end if that is
    /// `None`.
    fn pieces_up_to(&self, cut: Option<&NodeSet>) -> &[Piece] {
        let rest = &self.copy.pieces()[self.pieces_launched..];
        &rest[..rest.iter().take_while(|piece| cut.is_none_or(|cut| cut[piece.nodes[0]])).count()]
    }

    /// Copies the pieces up to `cut` to the GPU, so that a range's time does not include that. Nsight Compute does not
    /// accept a graph in a range if it was uploaded outside.
    fn upload(&self, cut: &NodeSet) {
        if !profilers::under_ncu() {
            for piece in self.pieces_up_to(Some(cut)) {
                _ = self.graph_driver.upload(piece.executable, self.whole.stream);
            }
        }
    }

    /// Returns the batch of the calls that have been counted since the latest launch.
    fn take_batch(&mut self) -> BatchRanks {
        self.whole.thread.add_calls(self.rank.slot, std::mem::take(&mut self.unlaunched_calls) as u32);
        self.whole.thread.take_batch()
    }

    /// Launches the pieces up to `cut` as the job's own batch would be: an open range counts them, and closes after
    /// them if they hold its last match.
    fn launch_as_batch(&mut self, cut: Option<&NodeSet>) -> CudaResult {
        ranges::around_batch(self.whole.thread, self.take_batch(), Flags::IN_GRAPH, || self.launch(cut))
    }

    /// Launches the pieces up to `cut`, or all that are left.
    fn launch(&mut self, cut: Option<&NodeSet>) -> CudaResult {
        let WholeGraph { thread, stream, .. } = self.whole;
        let pieces = self.pieces_up_to(cut).to_vec();
        let nodes = || pieces.iter().flat_map(|piece| &piece.nodes);
        self.pieces_launched += pieces.len();
        nodes().for_each(|node| self.launched[*node] = true);
        if pieces.is_empty() || !self.result.is_success() {
            return self.result;
        }
        let known = self.copy.study().map_or(&[][..], |study| &study.kernels);
        let kernels = Vec::from_iter(nodes().filter_map(|node| *known.get(*node)?));
        let launch_all = || {
            let launch = |piece: &Piece| self.graph_driver.launch(piece.executable, stream);
            let outcome = thread.in_driver.during(|| pieces.iter().try_for_each(launch));
            outcome.map_or_else(CudaResult, |()| CudaResult::SUCCESS)
        };
        let traced = || tracing::around_launch(stream, Launched::Other, kernels.len(), launch_all);
        let work = NcclWork::Graph { kernels: kernels.len() as u32, handle: self.whole.handle };
        let grid = joint_grid(&Vec::from_iter(kernels.iter().map(|(_, grid)| *grid)));
        self.result = ranges::around_kernel(thread, stream, grid, Some(work), traced);
        if self.result.is_success() {
            guard::contain(|| ranges::record_kernels(kernels.iter().map(|(name, _)| *name), stream));
        }
        self.result
    }
}

/// Returns a grid with as many blocks as `grids` have together. One kernel keeps its own.
fn joint_grid(grids: &[Grid]) -> Grid {
    if let [only] = grids {
        return *only;
    }
    let blocks = grids.iter().map(|grid| grid.iter().copied().fold(1, u32::saturating_mul));
    [blocks.fold(0, u32::saturating_add), 1, 1]
}
