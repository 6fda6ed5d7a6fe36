//! What is known of some calls besides their arguments: their group, their sites, and how NCCL ran them.

use std::collections::BTreeSet;

use rangeshim_protocol::{Choice, Site};
use rangeshim_timeline::median;
use serde::Serialize;

use super::model::groups::Group;

pub const NAME_DOES_NOT_TELL: &str = "not known, and the kernel's name does not tell";

const SITES_SHOWN: usize = 4;

/// The field names are keys of `--format json`.
#[derive(Clone, Default, Serialize)]
pub struct CallFacts {
    /// The communicator's name.
    pub group: Option<String>,
    /// Null where the run has only one.
    pub world: Option<usize>,
    pub sites: BTreeSet<Site>,
    /// For the call of median size.
    pub algorithm: Option<String>,
    pub protocol: Option<String>,
    pub channels: Option<u32>,
    /// For any of the calls.
    pub choices: BTreeSet<Choice>,
    /// The group's name and members, in words.
    #[serde(skip)]
    pub group_text: Option<String>,
}

impl CallFacts {
    pub fn set_group(&mut self, group: Option<&Group>) {
        (self.group, self.group_text) = (group.and_then(|group| group.name.clone()), group.map(Group::to_string));
        self.world = group.and_then(|group| group.world);
    }

    /// Takes the choices for some calls, each with its size.
    pub fn set_choices<'a>(&mut self, calls: impl Iterator<Item = (Option<u64>, &'a Choice)> + Clone) {
        if let Some((_, usual)) = median(calls.clone()) {
            (self.algorithm, self.protocol) = (Some(usual.algorithm.clone()), Some(usual.protocol.clone()));
            self.channels = Some(usual.channels);
        }
        self.choices = calls.map(|(_, choice)| choice).collect::<BTreeSet<_>>().into_iter().cloned().collect();
    }

    /// Adds the sites and choices of the same series on another rank.
    pub fn merge(&mut self, other: CallFacts) {
        self.sites.extend(other.sites);
        self.choices.extend(other.choices);
    }

    /// As `RING LL`, or `RING LL or RING SIMPLE` where sizes decide.
    pub fn protocols(&self) -> Option<String> {
        let ways: BTreeSet<_> = self.choices.iter().map(|it| format!("{} {}", it.algorithm, it.protocol)).collect();
        (!ways.is_empty()).then(|| Vec::from_iter(ways).join(" or "))
    }

    /// The same with the channels, or a warning where one of `kernels` has a name that would be taken for the answer.
    fn choice_text<'a>(&self, mut kernels: impl Iterator<Item = &'a String>) -> Option<String> {
        let channels = self.choices.iter().map(|choice| choice.channels);
        match (channels.clone().min().zip(channels.max()), self.protocols()) {
            _ if self.choices.len() == 1 => self.choices.first().map(Choice::to_string),
            (Some((least, most)), Some(ways)) if least == most => Some(format!("{ways}, channels: {most}")),
            (Some((least, most)), Some(ways)) => Some(format!("{ways}, {least} to {most} channels")),
            _ => kernels
                .any(|name| name.starts_with("nccl") && !name.contains("SendRecv"))
                .then(|| NAME_DOES_NOT_TELL.into()),
        }
    }

    /// What is known, as headings with their text. `kernels` are those that the calls have launched.
    pub fn lines<'a>(&self, kernels: impl Iterator<Item = &'a String>) -> Vec<(&'static str, String)> {
        let known = [("protocol", self.choice_text(kernels)), ("group", self.group_text.clone())];
        let sites: BTreeSet<_> = self.sites.iter().map(Site::to_string).collect();
        let more =
            sites.len().checked_sub(SITES_SHOWN).filter(|more| *more != 0).map(|more| format!("and {more} more"));
        let sites = sites.into_iter().take(SITES_SHOWN).chain(more).map(|site| ("site", site));
        known.into_iter().filter_map(|(name, text)| Some((name, text?))).chain(sites).collect()
    }

    /// For CSV: the group's name, the sites, the algorithm, the protocol and the channels.
    pub fn cells(&self) -> [String; 5] {
        let sites = self.sites.iter().map(|site| match site.line {
            Some(line) => format!("{}:{line}", site.file),
            None => site.function.clone(),
        });
        let sites = sites.collect::<BTreeSet<_>>().into_iter().collect::<Vec<_>>().join("; ");
        let channels = self.channels.map(|channels| channels.to_string());
        [self.group.clone(), Some(sites), self.algorithm.clone(), self.protocol.clone(), channels]
            .map(Option::unwrap_or_default)
    }

    pub const COLUMNS: [&str; 5] = ["group", "sites", "algorithm", "protocol", "channels"];
}

/// The sizes of a series. The field names are keys of `--format json`.
#[derive(Clone, Copy, Default, Serialize)]
pub struct SizeRange {
    /// The median.
    pub size: Option<u64>,
    pub size_min: Option<u64>,
    pub size_max: Option<u64>,
}

impl SizeRange {
    pub fn of(sizes: impl Iterator<Item = u64> + Clone) -> SizeRange {
        SizeRange { size: median(sizes.clone()), size_min: sizes.clone().min(), size_max: sizes.max() }
    }

    /// Takes in the least and the greatest of `other`, and keeps the median.
    pub fn widen(&mut self, other: SizeRange) {
        self.size_min = self.size_min.into_iter().chain(other.size_min).min();
        self.size_max = self.size_max.max(other.size_max);
    }

    pub fn varies(&self) -> bool {
        self.size_min != self.size_max
    }

    /// One size exactly, or the least and the greatest rounded.
    pub fn text(&self) -> Option<String> {
        let rounded = |bytes| indicatif::HumanBytes(bytes).to_string().replace(' ', "");
        match self.varies() {
            true => Some(format!("{}..{}", rounded(self.size_min?), rounded(self.size_max?))),
            false => self.size.map(rangeshim_protocol::size::format),
        }
    }
}
