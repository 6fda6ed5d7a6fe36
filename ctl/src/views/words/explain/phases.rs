//! The words for a job's phases, and for a server's time without requests.

use rangeshim_analysis::times::{GraphPhase, Idle, PhaseKind, PhaseTimes, Watch};
use rangeshim_protocol::size;
use rangeshim_protocol::spelling::counted;

use crate::base::output::time;
use crate::views::words::numbers::share;

pub const PHASES_HEADER: [&str; 5] = ["share", "steps", "median", "p99", "phase"];

/// The name of `phase` in every format.
pub fn phase_name(phase: &PhaseTimes) -> String {
    let (op, bytes) = phase.marker;
    let op = op.name();
    match phase.kind {
        PhaseKind::Training => "training".into(),
        PhaseKind::Evaluation => "evaluation".into(),
        PhaseKind::Generation => "generation".into(),
        PhaseKind::Graph => phase.graph.as_ref().map_or("graph".into(), graph_name),
        PhaseKind::Prompts => "prompts".into(),
        PhaseKind::Capture => "capturing graphs".into(),
        PhaseKind::Other => format!("{op} {}", size::format(bytes)),
    }
}

/// The name of a phase whose steps replay `graph`, as in `graph of 384KiB`. Further graphs of that size are numbered.
fn graph_name(graph: &GraphPhase) -> String {
    match (graph.size, graph.number) {
        (None, number) => format!("graph {number}"),
        (Some(bytes), 1) => format!("graph of {}", size::format(bytes)),
        (Some(bytes), number) => format!("graph {number} of {}", size::format(bytes)),
    }
}

/// The cells of the row of `phase`, under [`PHASES_HEADER`].
pub fn phase_cells(phase: &PhaseTimes) -> [String; 5] {
    let calls = phase.calls.map_or(String::new(), |calls| format!(", {}", counted(calls as u64, "call", "calls")));
    let name = phase_name(phase) + &calls;
    [share(phase.share), phase.count.to_string(), time(phase.median_ns), time(phase.p99_ns), name]
}

/// The share of the whole stretch that `idle` takes.
pub fn idle_share(idle: &Idle, watch: &Watch) -> f64 {
    idle.time_ns as f64 / watch.whole_ns.max(1) as f64
}

/// `place` says where the host was meanwhile.
pub fn idle_sentence(idle: &Idle, place: Option<String>, watch: &Watch) -> String {
    if idle.times == 0 {
        return "The job runs as a server, and had requests all the time.".into();
    }
    let place = place.map_or(String::new(), |place| {
        format!(
            "\nMeanwhile its CPU was {place}. If that line does not wait for requests, the server was stalling there."
        )
    });
    format!(
        "The job runs as a server. It had no requests for {} ({} of the run, in {}), and that time is left out \
         too.{place}",
        time(idle.time_ns),
        share(idle_share(idle, watch)),
        counted(idle.times as u64, "gap", "gaps"),
    )
}
