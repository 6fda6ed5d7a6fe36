//! Explains why a rank made fewer profiler ranges than it was asked for, so that an empty result never comes without a
//! reason. The library prints the explanation as the job ends, and commands work it out from the rank's journal.

use std::collections::{BTreeMap, BTreeSet};

use crate::call::{Call, KernelName, LayerNames, Op, group_with_purpose};
use crate::policy::{CommKernels, Selection, Selector, Target};
use crate::run::journal::{Communicator, Recent, Snapshot, Tally, TextId};
use crate::text::spelling::{self, counted};

/// The message that explains why a selector matched nothing lists at most this many of the rank's distinct calls.
const SHOWN: usize = 6;

/// Returns an explanation for each selector that got fewer profiler ranges on this rank than it asks for.
pub fn explain(journal: &Snapshot) -> Vec<String> {
    let rank = journal.identity.rank;
    let mut reasons = Vec::new();
    for progress in &journal.selectors {
        let Ok(selection) = progress.selector.parse::<Selection>() else { continue };
        let text = &progress.selector;
        // The journal stores each selector as text, which parses to a list of just that one.
        let selector = &selection.selectors()[0];
        // A selector's `count=` is how many profiler ranges it asks for. If it got them all, there is nothing to
        // explain to the user. `count=all` is stored as `None`, and is satisfied by one range.
        if progress.ranges >= selector.count.unwrap_or(1) {
            continue;
        }
        let matches = counted(progress.matches, "call", "calls");
        // New selectors take effect on all ranks at one collective, on which the ranks agree. `journal.waiting` means
        // that this rank has yet to reach it.
        reasons.push(if journal.waiting && progress.matches == 0 {
            format!("`{text}` has not begun on rank {rank}, which has yet to reach the call that the ranks agreed on")
        } else if progress.matches == 0 {
            let seen = match &selector.target {
                Target::Calls => why_no_call_matched(journal, selector),
                Target::Kernels { any, .. } if selector.is_compute_only && names_communication(journal, any) => {
                    "the kernels that it names wait for peers, and would hang under kernel replay".into()
                }
                Target::Kernels { any, .. } => kernels_seen(journal, &any[0]),
                Target::App => "the job never called cudaProfilerStart or cuProfilerStart".into(),
            };
            format!("`{text}` matched nothing on rank {rank}: {seen}")
        } else if progress.matches <= selector.skip {
            let most = progress.matches - 1;
            format!("`{text}` matched only {matches} on rank {rank}, and skips them all; use skip={most} or less")
        } else if progress.ranges == 0 {
            format!("`{text}` matched {matches} on rank {rank}, but none of them could be given a range")
        } else {
            let made = progress.ranges;
            let wanted = selector.count.unwrap_or(1);
            format!("`{text}` made only {made} of {wanted} ranges on rank {rank}, where it matched {matches}")
        });
    }
    reasons
}

/// Returns the globs of `--comm-kernel` that match no kernel that the ranks with these `journals` have launched. A
/// journal keeps the mangled name of each kernel that a glob matches. If one has run out of room for names, nothing is
/// sure, and no glob is returned.
pub fn unmatched_globs<'a>(kernels: &CommKernels, journals: impl Iterator<Item = &'a Snapshot> + Clone) -> Vec<String> {
    if kernels.globs().is_empty() || journals.clone().any(Snapshot::may_lack_kernel_names) {
        return Vec::new();
    }
    let distinct = BTreeSet::from_iter(journals.flat_map(|journal| &journal.kernel_names));
    let names = Vec::from_iter(distinct.into_iter().map(|name| KernelName::new(name)));
    kernels.globs().iter().filter(|glob| !names.iter().any(|name| name.matches_as_pasted(glob))).cloned().collect()
}

/// Whether one of `globs` matches a kernel of another provider that the rank has launched.
fn names_communication(journal: &Snapshot, globs: &[String]) -> bool {
    let mut kernels = journal.implied_comms.iter().filter_map(|comm| comm.name.as_deref()).map(KernelName::new);
    kernels.any(|kernel| globs.iter().any(|glob| kernel.matches(glob)))
}

/// Explains a `kernel=` selector whose `glob` matched nothing. It suggests a kernel of the rank whose name contains the
/// glob's text, or else is spelt nearly like it: `gemm` may suggest `sgemm_nn`. Failing that, it lists the first few
/// kernels that ran, or says that none did.
fn kernels_seen(journal: &Snapshot, glob: &str) -> String {
    // `base` is the demangled name without namespaces and template arguments.
    let mut names: Vec<_> = journal.kernel_names.iter().map(|name| KernelName::new(name).base).collect();
    names.sort();
    names.dedup();
    let word = glob.replace('*', "").to_lowercase();
    let near = names.iter().map(String::as_str).find(|name| name.to_lowercase().contains(&word));
    match near.or_else(|| spelling::nearest(&word, names.iter().map(String::as_str))) {
        // Suggest the similar kernel name to the user, unless their glob already matches it, in which case it would be
        // no help.
        Some(name) if !KernelName::new(name).matches(glob) => {
            format!("a glob must match a whole name; did you mean `{name}`?")
        }
        _ if names.is_empty() => "it launched no kernel".into(),
        _ => format!("its kernels include {}", names[..names.len().min(2 * SHOWN)].join(", ")),
    }
}

/// Explains why a `selector` of NCCL calls matched nothing on the rank that wrote `journal`. The first that applies is
/// used:
///
/// 1. Its `group=` term fits no communicator's name: list the names.
/// 2. It has a `layer=` or an `at=` term, and calls pass its other terms: list their layers or their sites.
/// 3. Otherwise list the calls that the rank made, with a hint if the user may have named the wrong all-to-all.
fn why_no_call_matched(journal: &Snapshot, selector: &Selector) -> String {
    let has_the_group = |comm: &Communicator| selector.matches_comm(comm.index, comm.name.as_deref());
    if !selector.groups.is_empty() && !journal.comms.is_empty() && !journal.comms.iter().any(has_the_group) {
        return match journal
            .comms
            .iter()
            .filter_map(|comm| comm.name.as_deref())
            .map(group_with_purpose)
            .collect::<BTreeSet<_>>()
        {
            names if names.is_empty() => {
                "neither NCCL nor PyTorch has a name for any of its communicators; select by comm= or nranks=".into()
            }
            names => format!("its groups are named {}", some_of(names)),
        };
    }
    let places = Vec::from_iter([layers_seen(journal, selector), sites_seen(journal, selector)].into_iter().flatten());
    if !places.is_empty() {
        return format!("the calls that its other terms match {}", places.join(", and "));
    }
    // `tallies` has an entry for each distinct call that the rank has made.
    let ran = |op: Op| journal.tallies.iter().any(|tally| tally.call.op == op);
    // `alltoall` is NCCL's own function, while `alltoallv` is a group of sends and receives that covers a whole
    // communicator, also called an exchange.
    let advice = if selector.names(Op::AllToAll) && ran(Op::Send) && ran(Op::Recv) {
        if has_exchanges(journal) {
            ". Its sends and receives were exchanges, which is how PyTorch does an uneven all-to-all: use op=alltoallv"
        } else {
            ". PyTorch can do an all-to-all as a group of sends and receives, which op=alltoallv matches"
        }
    } else if selector.names(Op::AllToAllV) && ran(Op::AllToAll) {
        ". An even all-to-all is op=alltoall"
    } else if !selector.reaches_beyond_nccl() && !journal.implied_comms.is_empty() {
        ". Only a selector with provider= matches a kernel that is not NCCL's"
    } else if selector.reaches_beyond_nccl() && journal.implied_comms.is_empty() {
        ". It launched no other kernel that is known to communicate; --comm-kernel names one"
    } else {
        ""
    };
    calls_seen(journal) + advice
}

/// Whether `call` passes all terms of `selector` but `at=` and `layer=`. For `op=alltoallv` any op does, since the
/// journal records only the sends and receives that make up such an all-to-all.
fn passes_but_for_its_place(journal: &Snapshot, selector: &Selector, call: &Call) -> bool {
    let has_the_group = journal.comm(call.comm).is_none_or(|it| selector.matches_comm(it.index, it.name.as_deref()));
    (selector.matches(call) || selector.names(Op::AllToAllV)) && has_the_group
}

/// Returns the sites or the layers among `texts` that `selector` has been tried on. `id_of` gives a call's.
///
/// A journal stores such a text only because a call had it. So those of logged calls are left out if the selector
/// cannot match any of those calls, and the rest are kept: a journal that is only in memory logs no calls at all.
fn tried_by<'a, T>(
    journal: &Snapshot,
    selector: &Selector,
    texts: &'a BTreeMap<TextId, T>,
    id_of: fn(&Recent) -> Option<TextId>,
) -> Vec<&'a T> {
    let (tried, others): (Vec<_>, Vec<_>) =
        journal.recent.iter().partition(|recent| passes_but_for_its_place(journal, selector, &recent.call));
    let [tried, others] = [tried, others].map(|calls| BTreeSet::from_iter(calls.into_iter().filter_map(id_of)));
    let of_other_calls = |id: &TextId| {
        let is_first_site_of_another =
            |it: &Tally| it.first_site == Some(*id) && !passes_but_for_its_place(journal, selector, &it.call);
        others.contains(id) || journal.tallies.iter().any(is_first_site_of_another)
    };
    texts.iter().filter(|(id, _)| tried.contains(id) || !of_other_calls(id)).map(|(_, text)| text).collect()
}

/// If `selector` has an `at=` term, says where the calls came from that it has been tried on.
fn sites_seen(journal: &Snapshot, selector: &Selector) -> Option<String> {
    let sites = tried_by(journal, selector, &journal.sites, |recent| recent.details.site);
    let sites = BTreeSet::from_iter(sites.iter().map(|site| site.short_text()));
    (!selector.places.is_empty() && !sites.is_empty()).then(|| format!("came from {}", some_of(sites)))
}

/// If the `layer=` term of `selector` may be why it has matched nothing, says which layers and labels it has been tried
/// on.
fn layers_seen(journal: &Snapshot, selector: &Selector) -> Option<String> {
    let layers = tried_by(journal, selector, &journal.layers, |recent| recent.details.layer);
    let was_tried = journal.tallies.iter().any(|tally| passes_but_for_its_place(journal, selector, &tally.call));
    if selector.layers.is_empty()
        || !was_tried
        || layers.iter().any(|it| selector.matches_layer(Some(it), std::iter::empty()))
    {
        return None;
    }
    Some(match LayerNames::from_iter(layers).runs() {
        runs if runs.is_empty() => format!(
            "have no layer. Layers come from the modules and labels of PyTorch 2.4 to 2.16, and from NVTX ranges if {} \
             names a profiler or rangeshim's library",
            crate::vars::NVTX_INJECTION
        ),
        runs => format!("are in the layers {}", some_of(runs)),
    })
}

/// Whether the rank's latest calls include an NCCL group of sends and receives that makes an all-to-all.
fn has_exchanges(journal: &Snapshot) -> bool {
    let mut groups = journal.recent.chunk_by(Recent::is_grouped_with);
    groups.any(|group| journal.exchange_in(group, group[0].call.comm).is_some())
}

/// Joins the first few `names` with commas, and says how many more there are.
fn some_of(names: impl IntoIterator<Item = String>) -> String {
    let names = Vec::from_iter(names);
    let shown = names.iter().take(2 * SHOWN).cloned().collect::<Vec<_>>().join(", ");
    match names.len().saturating_sub(2 * SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

/// Describes the NCCL calls that the rank made. It adds any usual reason for missing calls that applies: no
/// communicator, only communicators of one rank, or capture into CUDA graphs.
fn calls_seen(journal: &Snapshot) -> String {
    // A tally is one distinct call with its count. Those that moved the most bytes come first.
    let shown = journal.tallies.iter().take(SHOWN);
    let calls: Vec<_> =
        shown.map(|tally| format!("{} ({})", tally.call, counted(tally.calls, "call", "calls"))).collect();
    let mut text = match journal.tallies.len() {
        0 => "it ran no NCCL operation".to_owned(),
        1..=SHOWN => format!("it ran {}", calls.join(", ")),
        all => format!("it ran {} and {} more kinds", calls.join(", "), all - SHOWN),
    };
    if journal.comms.is_empty() {
        text += ", and made no NCCL communicator that could be seen";
    } else if journal.comms.iter().all(|comm| comm.nranks <= 1) {
        text += ". Every communicator had one rank, where frameworks skip their collectives: run 2 ranks or more";
    }
    if journal.captured != 0 {
        let captured = counted(journal.captured, "call was", "calls were");
        text += &format!(". {captured} captured into CUDA graphs, where a call counts only when its graph is replayed");
    }
    text
}
