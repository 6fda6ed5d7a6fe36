//! Words for a *series*, which is an NCCL call that the job makes repeatedly: its label, its sites, its layers,
//! and the algorithm and protocol that NCCL chose for it.

use std::collections::BTreeSet;

use rangeshim_analysis::series::listing::ListedStep;
use rangeshim_analysis::series::{CallFacts, LaunchShape, SeriesKey, SizeRange};
use rangeshim_protocol::spelling::counted;
use rangeshim_protocol::{Call, Choice, KernelName, LayerNames, Site};

use super::names::{Names, numbers_of};
use super::numbers;

/// What the report says when a collective's protocol is unknown. NCCL's kernel names all say `RING_LL`, whichever
/// protocol it has chosen.
pub const NAME_DOES_NOT_TELL: &str = "not known (NCCL's kernel names do not show the real protocol)";

const SITES_SHOWN: usize = 4;
/// A list of layers is cut short after this many runs of equal layers.
const LAYER_RUNS_SHOWN: usize = 4;

/// The label of a recurring NCCL call with these `sizes`, as `allreduce 4KiB float32 comm=0`.
pub fn label(key: &SeriesKey, sizes: SizeRange) -> String {
    label_of_launch(&key.call, key.launch, numbers::sizes(sizes))
}

/// Like [`label`], but sizes that vary are given as `varying`. Another run may have other extremes, and this text must
/// be equal in both runs for them to be compared.
pub fn subject(key: &SeriesKey, sizes: SizeRange) -> String {
    let size = if sizes.varies() { Some("varying".into()) } else { numbers::sizes(sizes) };
    label_of_launch(&key.call, key.launch, size)
}

/// The label of what is handed to the GPU at once (`launch`): a single NCCL call, an NCCL group, or a CUDA graph
/// (`graph_kernels` is set). `first_call` is the first of its calls, and `size` the text for their total size.
///
/// ```text
/// allreduce 4KiB float32 comm=0
/// group of 2 calls: allreduce 8KiB (total) float32 comm=0
/// whole graph of 9 kernels with 3 different calls: 1MiB (total)
/// ```
pub fn label_of_launch(first_call: &Call, launch: LaunchShape, size: Option<String>) -> String {
    let count = launch.operations;
    let total = size.as_ref().map(|size| format!("{size} (total)"));
    let content = match count {
        // A mixed launch has calls that differ in op or communicator, so its first call cannot stand for them all.
        _ if launch.is_mixed => match total {
            Some(total) => format!("{count} different calls: {total}"),
            None => format!("{count} different calls"),
        },
        1 => first_call.with_size_as(size),
        _ => format!("{count} calls: {}", first_call.with_size_as(total)),
    };
    match launch.graph_kernels {
        Some(kernels) => format!("whole graph of {} with {content}", counted(kernels.into(), "kernel", "kernels")),
        None if count == 1 => content,
        None => format!("group of {content}"),
    }
}

/// The name of a recurring call's op, such as `allreduce`. An NCCL group or a CUDA graph of different calls has none.
pub fn op_name(key: &SeriesKey) -> Option<&'static str> {
    (!key.launch.is_mixed).then(|| key.call.op.name())
}

/// The ranks of the calls' process group, as `0-3`. `None` unless all have left a journal and are of one world (a set
/// of ranks that are numbered together).
pub fn members(facts: &CallFacts) -> Option<String> {
    let members = facts.group.as_ref()?.members()?;
    (members.first()?.world == members.last()?.world).then(|| numbers_of(members.iter().copied()).to_string())
}

/// The selector that puts one profiler range around all NCCL calls of the training `step`.
pub fn selector_of_step(step: &ListedStep) -> String {
    let providers = if step.reaches_beyond_nccl { "provider=*," } else { "" };
    format!("{providers}skip={},span={}", step.calls_before, step.calls)
}

pub fn selector_of_kernel(name: &str) -> String {
    format!("kernel={name}")
}

/// NCCL's algorithms and protocols for the calls, as `RING LL`, or `RING LL or RING SIMPLE` if its choice has varied,
/// as it does with the size.
pub fn protocols(facts: &CallFacts) -> Option<String> {
    let ways: BTreeSet<_> = facts.choices.iter().map(Choice::way).collect();
    (!ways.is_empty()).then(|| Vec::from_iter(ways).join(" or "))
}

/// The text for the algorithms, protocols and numbers of channels that NCCL has chosen for some calls. That can vary
/// from call to call, and `facts.choices` has each distinct combination.
///
/// If none is known, it is a warning not to take them from the names of the calls' `kernels`, or `None` if no name
/// could mislead.
fn protocols_with_channels<'a>(facts: &CallFacts, mut kernels: impl Iterator<Item = &'a KernelName>) -> Option<String> {
    let Some(ways) = protocols(facts) else {
        // The names of NCCL's collective kernels say `RING_LL` whatever it has chosen. `SendRecv` names no protocol.
        let could_mislead = kernels.any(|name| name.is_nccl() && !name.base.contains("SendRecv"));
        return could_mislead.then(|| NAME_DOES_NOT_TELL.into());
    };
    // `choices` are the combinations of algorithm, protocol and number of channels that NCCL has chosen for the calls.
    // If they differ in their channels, the text gives the least and the greatest number, provided that all are known.
    let Some(channels) = facts.choices.iter().map(Choice::channels).collect::<Option<BTreeSet<_>>>() else {
        return Some(ways);
    };
    match (channels.first()?, channels.last()?) {
        _ if facts.choices.len() == 1 => facts.choices.first().map(Choice::to_string),
        (least, most) if least == most => Some(format!("{ways}, channels: {most}")),
        (least, most) => Some(format!("{ways}, {least} to {most} channels")),
    }
}

/// The names of some `layers`, as `layers.0-31, output`, or `None` if none is known. A long list is cut short.
pub fn layers(layers: &LayerNames) -> Option<String> {
    let runs = Vec::from_iter(layers.runs().iter().map(|run| numbers::shortened(run)));
    (!runs.is_empty()).then(|| first_few(&runs, LAYER_RUNS_SHOWN, ", "))
}

/// The first `most` of `texts`, and how many more there are.
pub fn first_few(texts: &[String], most: usize, separator: &str) -> String {
    let shown = texts[..texts.len().min(most)].join(separator);
    match texts.len().saturating_sub(most) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// A heading, such as `site`, and a text that tells one thing about some NCCL calls.
pub type Fact = (&'static str, String);

/// Lines of text, each with a heading, that give the protocol, the process group, the layers and the sites of some NCCL
/// calls. `kernels` are the kernels that those calls have launched.
pub fn facts<'a>(facts: &CallFacts, kernels: impl Iterator<Item = &'a KernelName>, names: Names) -> Vec<Fact> {
    let mut all = Vec::from_iter(protocols_with_channels(facts, kernels).map(|text| ("protocol", text)));
    all.extend(facts.group.as_ref().map(|group| ("group", names.group_with_world(group))));
    all.extend(layers(&facts.layers).map(|text| ("layers", text)));
    let sites: BTreeSet<_> = facts.sites.iter().map(Site::to_string).collect();
    all.extend(sites.iter().take(SITES_SHOWN).map(|site| ("site", site.clone())));
    if sites.len() > SITES_SHOWN {
        all.push(("site", format!("and {} more", sites.len() - SITES_SHOWN)));
    }
    all
}
