//! The part of a report's JSON that says where the time went that `explain` has watched.

use rangeshim_analysis::times::{BlamedLine, Cause, DataLoaderUse, PhaseTimes, Watch};
use rangeshim_protocol::Site;
use serde::Serialize;

use crate::rundir::RunResults;
use crate::views::words::{Names, causes, next_steps, phases};

#[derive(Serialize)]
pub struct CauseJson<'a> {
    kind: &'static str,
    ranks: Vec<u32>,
    /// The world of each of `ranks`, if the run has several.
    worlds: Option<Vec<usize>>,
    share: f64,
    sites: Vec<SiteJson<'a>>,
    kernel: Option<&'a str>,
    text: String,
    next: String,
}

#[derive(Serialize)]
struct SiteJson<'a> {
    #[serde(flatten)]
    site: Site,
    share: f64,
    inside: Option<&'a Site>,
    data_loader: Option<&'static str>,
}

#[derive(Serialize)]
pub struct PhaseJson<'a> {
    name: String,
    share: f64,
    count: u64,
    time_ns: u64,
    p99_ns: u64,
    calls: Option<usize>,
    size: Option<u64>,
    site: Option<&'a Site>,
}

/// The time in which a server had no requests.
#[derive(Serialize)]
pub struct IdleJson<'a> {
    time_ns: u64,
    share: f64,
    count: usize,
    sites: Vec<SiteJson<'a>>,
}

impl<'a> CauseJson<'a> {
    pub fn of(cause: &'a Cause, results: &RunResults) -> CauseJson<'a> {
        let names = Names::of(&results.report.job);
        CauseJson {
            kind: causes::kind_name(&cause.kind),
            ranks: cause.ranks.iter().map(|rank| rank.number).collect(),
            worlds: names.has_several_worlds().then(|| cause.ranks.iter().map(|rank| rank.world).collect()),
            share: cause.share,
            sites: cause.lines.iter().map(site).collect(),
            kernel: cause.kernel.as_ref().map(|(name, _)| name.demangled.as_str()),
            text: causes::sentence(cause, &results.report),
            next: next_steps::for_cause(cause, results).text,
        }
    }
}

fn site(BlamedLine { line, share, .. }: &BlamedLine) -> SiteJson<'_> {
    SiteJson {
        site: Site { via: line.inside.as_ref().map(|inside| inside.function.clone()), ..line.site.clone() },
        share: *share,
        inside: line.inside.as_ref(),
        data_loader: line.data_loader.map(|how| match how {
            DataLoaderUse::Loading => "loading",
            DataLoaderUse::WaitingForWorkers => "waiting",
        }),
    }
}

impl PhaseJson<'_> {
    pub fn of(phase: &PhaseTimes) -> PhaseJson<'_> {
        let &PhaseTimes { share, count, median_ns, p99_ns, calls, .. } = phase;
        let size = phase.graph.as_ref().and_then(|graph| graph.size);
        let site = phase.graph.as_ref().and_then(|graph| graph.site.as_ref());
        PhaseJson { name: causes::phase_name(phase), share, count, time_ns: median_ns, p99_ns, calls, size, site }
    }
}

impl IdleJson<'_> {
    pub fn of(watch: &Watch) -> Option<IdleJson<'_>> {
        let idle = watch.idle.as_ref()?;
        let sites = idle.lines.iter().map(site).collect();
        Some(IdleJson { time_ns: idle.time_ns, share: phases::idle_share(idle, watch), count: idle.times, sites })
    }
}
