//! From `--metrics` to ncu's flags, checked against what ncu knows before anything is launched.

use std::cell::LazyCell;

use anyhow::{Result, bail, ensure};
use rangeshim_protocol::metrics::{
    self, COMMON, EXPRESSIONS, NcuPasses, PRESETS, UNLISTED, Wanted, base, dropped_message,
};
use rangeshim_protocol::spelling;

use crate::base::output;
use crate::nvidia::ncu::Ncu;

const CHIPS: [&str; 4] = ["gh100", "gb100", "gb202", "ga100"];

#[derive(Default)]
pub struct Request {
    metrics: Vec<Wanted>,
    /// `--set` and `--section`, with their names.
    groups: Vec<[String; 2]>,
    /// Metrics of presets that this GPU lacks.
    pub dropped: Vec<String>,
}

impl Request {
    pub fn new(lists: &[String], ncu: &Ncu) -> Result<Request> {
        let words: Vec<_> = lists.iter().flat_map(|list| metrics::words(list)).collect();
        ensure!(lists.is_empty() || !words.is_empty(), "--metrics is empty; name a preset such as dram, or metrics");
        let sets = LazyCell::new(|| ncu.names(&["--list-sets"]));
        let sections = LazyCell::new(|| ncu.names(&["--list-sections"]));
        let mut request = Request::default();
        for word in if words.is_empty() { vec!["default"] } else { words } {
            let named =
                |names: &[String], name: &str| names.iter().find(|known| known.eq_ignore_ascii_case(name)).cloned();
            if let Some(preset) = PRESETS.iter().find(|preset| preset.name.eq_ignore_ascii_case(word)) {
                COMMON.iter().chain(preset.metrics).for_each(|name| request.add(name, true));
            } else if word.contains("__") || EXPRESSIONS.iter().any(|prefix| word.starts_with(prefix)) {
                request.add(word, false);
            } else if let Some(set) = named(&sets, word.strip_prefix("set:").unwrap_or(word)) {
                request.groups.push(["--set".into(), set]);
            } else if let Some(section) = named(&sections, word.strip_prefix("section:").unwrap_or(word)) {
                request.groups.push(["--section".into(), section]);
            } else if may_be_source_metric(word, ncu) {
                request.add(word, false);
            } else {
                let (presets, counters) = (PRESETS.map(|preset| preset.name), ncu.names(&["--query-metrics"]));
                let known =
                    presets.into_iter().chain(sets.iter().chain(&*sections).chain(&counters).map(String::as_str));
                let hint = match spelling::nearest(
                    word.split('.').next().unwrap_or(word).rsplit(':').next().unwrap_or(word),
                    known,
                ) {
                    Some(name) => format!("did you mean `{name}`?"),
                    None => format!("the presets are {}", presets.join(", ")),
                };
                bail!("bad --metrics: `{word}` is no preset, and no metric, set or section of ncu; {hint}");
            }
        }
        request.check(ncu)?;
        Ok(request)
    }

    fn add(&mut self, name: &str, from_preset: bool) {
        metrics::add(&mut self.metrics, name, from_preset);
    }

    /// One unknown metric would fail the whole run, and only once the job has reached its range.
    fn check(&mut self, ncu: &Ncu) -> Result<()> {
        let mut known = ncu.names(&["--query-metrics"]);
        // Without a GPU or without permission, what it prints is advice.
        known.retain(|name| name.contains("__"));
        let on_this_gpu = !known.is_empty();
        let listed = |name: &&str| {
            name.contains("__") && !EXPRESSIONS.iter().chain(&UNLISTED).any(|prefix| name.starts_with(prefix))
        };
        let named: Vec<_> = self
            .metrics
            .iter()
            .filter(|metric| !metric.from_preset)
            .map(|metric| &*metric.name)
            .filter(listed)
            .collect();
        // With no GPU to ask, as for a dry run on a login node, a recent one stands in.
        let chip: &[&str] = if on_this_gpu { &[] } else { &["--chips", CHIPS[0]] };
        if !on_this_gpu && !named.is_empty() {
            known = ncu.names(&[&["--query-metrics"], chip].concat());
        }
        let is_known = |name: &str| known.iter().any(|known| known == base(name));
        // The job's GPU may be another than the one that stands in.
        let is_on_another_chip = |name: &str| {
            !on_this_gpu
                && CHIPS[1..]
                    .iter()
                    .any(|chip| ncu.names(&["--query-metrics", "--chips", chip]).iter().any(|it| it == base(name)))
        };
        if let Some(name) = named.iter().find(|name| !known.is_empty() && !is_known(name) && !is_on_another_chip(name))
            && !source_metrics(ncu).iter().any(|known| known == name)
        {
            let hint = match spelling::nearest(base(name), known.iter().map(String::as_str)) {
                Some(near) => format!("did you mean `{near}{}`?", &name[base(name).len()..]),
                None => "`ncu --query-metrics` lists those it has".into(),
            };
            bail!("bad --metrics: ncu knows no metric `{name}` for this GPU; {hint}");
        }
        let suffixed: Vec<_> = named.iter().copied().filter(|name| base(name) != *name && is_known(name)).collect();
        if !suffixed.is_empty() {
            let bases = suffixed.iter().map(|name| base(name)).collect::<Vec<_>>().join(",");
            let full = ncu.names(&[&["--query-metrics-mode", "suffix", "--metrics", &bases], chip].concat());
            // ncu completes `sm__throughput.avg` by itself.
            let fits = |name: &str| {
                full.iter()
                    .any(|known| known.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.')))
            };
            if let Some(name) = suffixed.iter().find(|name| !full.is_empty() && !fits(name)) {
                let near = spelling::nearest(name, full.iter().map(String::as_str)).unwrap_or(base(name));
                bail!("bad --metrics: `{name}` has a suffix that ncu does not know; did you mean `{near}`?");
            }
        }
        if on_this_gpu {
            for metric in self.metrics.iter_mut().filter(|metric| metric.from_preset) {
                let own = metrics::spellings(&metric.name).find(|name| is_known(name));
                metric.name = own.unwrap_or_else(|| metric.name.clone());
            }
            self.drop_where(|name| !is_known(name));
        }
        Ok(())
    }

    /// Drops what ncu has refused at the range, and says whether a retry can succeed.
    pub fn drop_refused(&mut self, refused: &[String]) -> bool {
        // A GPU that hides one direction of its links hides the other too.
        let family = |name: &str| if name.starts_with("nvl") { "nvl".to_owned() } else { base(name).to_owned() };
        let is_refused = |name: &str| refused.iter().any(|other| family(other) == family(name));
        !self.metrics.iter().any(|metric| !metric.from_preset && is_refused(&metric.name))
            && self.drop_where(is_refused)
            && !self.flags().is_empty()
    }

    fn drop_where(&mut self, lacking: impl Fn(&str) -> bool) -> bool {
        let gone = self.metrics.extract_if(.., |metric| metric.from_preset && lacking(&metric.name));
        let gone: Vec<_> = gone.map(|metric| metric.name).collect();
        if !gone.is_empty() {
            output::warn(dropped_message(&gone));
        }
        self.dropped.extend_from_slice(&gone);
        !gone.is_empty()
    }

    /// Whether it is known to fit one pass.
    pub fn takes_one_pass(&self) -> bool {
        let within = |names: &[&str]| {
            let spelt = || COMMON.iter().chain(names).flat_map(|name| metrics::spellings(name));
            self.metrics.iter().all(|metric| spelt().any(|name| name == metric.name))
        };
        let mut fitting = PRESETS.iter().filter(|preset| preset.passes_under_ncu == NcuPasses::One);
        self.groups.is_empty() && fitting.any(|preset| within(preset.metrics))
    }

    /// Whether it is known not to fit. Of other requests, only ncu can tell.
    pub fn takes_several_passes(&self) -> bool {
        let has_all = |names: &[&str]| names.iter().all(|name| self.metrics.iter().any(|metric| metric.name == *name));
        let mut too_large = PRESETS.iter().filter(|preset| preset.passes_under_ncu == NcuPasses::Several);
        !self.groups.is_empty() || too_large.any(|preset| has_all(preset.metrics))
    }

    /// Whether ncu's source view could have anything to show.
    pub fn wants_source(&self) -> bool {
        !self.groups.is_empty() || self.metrics.iter().any(|metric| !metric.from_preset)
    }

    pub fn flags(&self) -> Vec<String> {
        let names: Vec<_> = self.metrics.iter().map(|metric| metric.name.as_str()).collect();
        let metrics = (!names.is_empty()).then(|| ["--metrics".to_owned(), names.join(",")]);
        self.groups.iter().cloned().chain(metrics).flatten().collect()
    }
}

/// Empty where ncu cannot list them, as without a driver.
fn source_metrics(ncu: &Ncu) -> Vec<String> {
    let mut names = ncu.names(&["--query-metrics-collection", "source"]);
    names.retain(|name| name.contains('_'));
    names
}

/// Source metrics have no `__` in their names. If they cannot be listed, a word that looks like one is left to ncu.
fn may_be_source_metric(word: &str, ncu: &Ncu) -> bool {
    let known = source_metrics(ncu);
    let looks_like_one =
        word.contains('_') && word.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_');
    known.iter().any(|known| known.eq_ignore_ascii_case(word)) || (known.is_empty() && looks_like_one)
}
