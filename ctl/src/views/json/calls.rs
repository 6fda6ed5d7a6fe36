//! The JSON keys that all objects about NCCL calls have in common: rows of `list`, timed calls, the calls of a training
//! step, and profiled ranges.

use std::collections::BTreeSet;

use rangeshim_analysis::job::{Membership, RankId};
use rangeshim_analysis::series::{CallFacts, SizeRange};
use rangeshim_protocol::{Call, Choice, LayerNames, Site, purpose_of_group};
use serde::Serialize;

use crate::views::words::Names;

#[derive(Serialize)]
pub struct SizesJson {
    size: Option<u64>,
    size_min: Option<u64>,
    size_max: Option<u64>,
}

impl From<SizeRange> for SizesJson {
    fn from(sizes: SizeRange) -> SizesJson {
        SizesJson { size: sizes.median, size_min: sizes.least, size_max: sizes.greatest }
    }
}

#[derive(Serialize)]
pub struct FactsJson<'a> {
    group: Option<&'a str>,
    group_purpose: Option<&'static str>,
    provider: Option<&'static str>,
    provider_kernel: Option<&'a str>,
    members_are_known: bool,
    world: Option<usize>,
    sites: &'a BTreeSet<Site>,
    layers: &'a LayerNames,
    algorithm: Option<&'a str>,
    protocol: Option<&'a str>,
    channels: Option<u32>,
    choices: Vec<ChoiceJson<'a>>,
}

#[derive(Serialize)]
struct ChoiceJson<'a> {
    algorithm: &'a str,
    protocol: Option<&'a str>,
    channels: Option<u32>,
}

impl ChoiceJson<'_> {
    fn of(choice: &Choice) -> ChoiceJson<'_> {
        ChoiceJson { algorithm: choice.algorithm(), protocol: choice.protocol(), channels: choice.channels() }
    }
}

impl FactsJson<'_> {
    /// The JSON for the `facts` of some NCCL calls by `rank`: their process group, sites, layers, and NCCL's algorithm
    /// and protocol. `call` is one of them, if they are calls at all.
    pub fn of(call: Option<Call>, facts: &CallFacts, rank: RankId, names: Names) -> FactsJson<'_> {
        let usual = facts.usual_choice.as_ref();
        let group = facts.group.as_deref().and_then(|group| group.name.as_deref());
        FactsJson {
            group,
            group_purpose: group.and_then(purpose_of_group),
            provider: call.map(|call| call.provider().name()),
            provider_kernel: facts.group.as_deref().and_then(|group| group.kernel.as_deref()),
            members_are_known: facts.group.as_ref().is_none_or(|group| group.membership == Membership::Known),
            world: names.world(rank),
            sites: &facts.sites,
            layers: &facts.layers,
            algorithm: usual.map(Choice::algorithm),
            protocol: usual.and_then(Choice::protocol),
            channels: usual.and_then(Choice::channels),
            choices: facts.choices.iter().map(ChoiceJson::of).collect(),
        }
    }
}
