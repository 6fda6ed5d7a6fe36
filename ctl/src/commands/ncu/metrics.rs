//! Turns `--metrics` into ncu's flags. The names are checked against what ncu knows before anything is launched.

use std::cell::LazyCell;

use anyhow::{Result, bail, ensure};
use rangeshim_protocol::metrics::{
    self, COMMON, EXPRESSIONS, NcuPasses, Need, PRESETS, UNLISTED, Wanted, base, dropped_message,
};
use rangeshim_protocol::spelling;

use crate::base::output;
use crate::nvidia::ncu::Ncu;

/// When this machine has no GPU, as in a dry run on a login node, metric names are checked against ncu's list for this
/// chip.
const ASSUMED_CHIP: &str = "gh100";
/// Without a GPU to ask, `--metrics` also accepts a metric of any of these recent chips, because the job may run on
/// one.
const OTHER_CHIPS: [&str; 3] = ["gb100", "gb202", "ga100"];
/// A dry run on a machine without ncu takes these words for ncu's sets.
const USUAL_SETS: [&str; 5] = ["basic", "detailed", "full", "pmsampling", "roofline"];

/// The metrics, sets and sections that ncu is to collect.
#[derive(Default)]
pub struct MetricRequest {
    metrics: Vec<Wanted>,
    /// ncu's own groups of metrics, each as a flag and its value: `["--set", "full"]` or `["--section", "Occupancy"]`.
    groups: Vec<[String; 2]>,
    /// Metrics that one of our presets (named lists of metrics) has asked for, and that are left out because this GPU
    /// lacks them. Optional ones are not listed.
    pub dropped: Vec<String>,
}

impl MetricRequest {
    /// Parses the values of `--metrics`. Each word is one of our presets, or else a metric, set or section of ncu.
    /// Fails with a hint if ncu does not know a word.
    pub fn new(lists: &[String], ncu: &Ncu) -> Result<MetricRequest> {
        let mut words: Vec<_> = lists.iter().flat_map(|list| metrics::words(list)).collect();
        ensure!(lists.is_empty() || !words.is_empty(), "--metrics is empty; name a preset such as dram, or metrics");
        if words.is_empty() {
            words.push("default");
        }
        // Listing ncu's sets or its sections costs a run of ncu, so each is listed only if a word of `--metrics` needs
        // it.
        let sets = LazyCell::new(|| ncu.names(&["--list-sets"]));
        let sections = LazyCell::new(|| ncu.names(&["--list-sections"]));
        let mut request = MetricRequest::default();
        for word in words {
            if let Some(preset) = PRESETS.iter().find(|preset| preset.name.eq_ignore_ascii_case(word)) {
                metrics::add_preset(&mut request.metrics, preset.metrics);
            } else if word.contains("__") || EXPRESSIONS.iter().any(|prefix| word.starts_with(prefix)) {
                // This word names a metric of ncu, which has the form `unit__counter`, or is an expression such as
                // `regex:…` that ncu expands into metrics.
                request.add_named_metric(word);
            } else if let Some(set) = find_ignoring_case(&sets, word.strip_prefix("set:").unwrap_or(word)) {
                request.groups.push(["--set".into(), set]);
            } else if let Some(section) = find_ignoring_case(&sections, word.strip_prefix("section:").unwrap_or(word)) {
                request.groups.push(["--section".into(), section]);
            } else if !ncu.is_installed
                && let Some(group) = presumed_group(word)
            {
                request.groups.push(group);
            } else if may_be_source_metric(word, ncu) {
                request.add_named_metric(word);
            } else {
                let hint = hint_for_unknown_word(word, &sets, &sections, ncu);
                bail!("bad --metrics: `{word}` is not a preset, nor one of ncu's metrics, sets or sections; {hint}");
            }
        }
        request.check_against_ncu(ncu)?;
        Ok(request)
    }

    /// Adds a metric that the user has named. It is never dropped, so it is an error if the GPU lacks it.
    fn add_named_metric(&mut self, name: &str) {
        metrics::add(&mut self.metrics, name, Need::Named);
    }

    /// Fails if ncu does not know a metric that the user has named, and drops the metrics of presets that this GPU
    /// lacks. Without this check, one unknown metric would fail the whole run, and only once the job has reached the
    /// call to profile.
    fn check_against_ncu(&mut self, ncu: &Ncu) -> Result<()> {
        let named_by_user = self.metrics.iter().filter(|metric| metric.need == Need::Named).map(|metric| &*metric.name);
        // Leave out the names that ncu accepts but `ncu --query-metrics` does not list, such as `regex:…` expressions
        // and `launch__…` attributes, because there is nothing to check them against.
        let to_check: Vec<_> = named_by_user.filter(|name| is_listed_by_ncu(name)).collect();
        let mut catalogue = MetricCatalogue::of_this_gpu(ncu);
        // If ncu has found no GPU to list metrics for, as on a login node, the metric names that the user has given are
        // checked against ncu's list for a common chip instead.
        if !catalogue.is_of_this_gpu && !to_check.is_empty() {
            catalogue.base_names = ncu.names(&["--query-metrics", "--chips", ASSUMED_CHIP]);
        }
        catalogue.check_base_names(&to_check)?;
        catalogue.check_suffixes(&to_check)?;

        if catalogue.is_of_this_gpu {
            // Some metrics in our presets (named lists for `--metrics`) have different names on different GPU
            // architectures. Give each the name that ncu lists for this GPU.
            for metric in self.metrics.iter_mut().filter(|metric| metric.need != Need::Named) {
                let name_on_this_gpu = metrics::spellings(&metric.name).find(|name| catalogue.has(name));
                metric.name = name_on_this_gpu.unwrap_or_else(|| metric.name.clone());
            }
            self.drop_preset_metrics(|name| !catalogue.has(name));
        }
        Ok(())
    }

    /// Drops the metrics that ncu has `refused` to collect, and returns whether ncu is worth running again without
    /// them.
    ///
    /// Only metrics that come from our presets can be dropped. If the user has asked for a refused metric by name, this
    /// drops nothing and returns false. It also returns false if it finds nothing to drop, or leaves nothing to
    /// collect.
    pub fn drop_refused(&mut self, refused: &[String]) -> bool {
        // A refusal covers a metric's whole `family`: all suffixes of its `base` name, such as `dram__bytes.sum` and
        // `dram__bytes.avg`. All NVLink metrics (`nvl…`) are one family, because a GPU that hides one direction of its
        // links hides the other too.
        let family = |name: &str| if name.starts_with("nvl") { "nvl".to_owned() } else { base(name).to_owned() };
        let is_refused = |name: &str| refused.iter().any(|other| family(other) == family(name));
        if self.metrics.iter().any(|metric| metric.need == Need::Named && is_refused(&metric.name)) {
            return false;
        }
        let has_dropped_any = self.drop_preset_metrics(is_refused);
        let should_retry = has_dropped_any && !self.ncu_flags().is_empty();
        if should_retry {
            output::say("launching the job again, without the metrics that ncu has refused");
        }
        should_retry
    }

    /// Drops each metric that comes from a preset and `is_lacking`, with a warning unless it is optional. Returns
    /// whether it has dropped any.
    fn drop_preset_metrics(&mut self, is_lacking: impl Fn(&str) -> bool) -> bool {
        let can_go = |metric: &mut Wanted| metric.need != Need::Named && is_lacking(&metric.name);
        let lacking: Vec<_> = self.metrics.extract_if(.., can_go).collect();
        let worth_a_warning = lacking.iter().filter(|metric| metric.need != Need::Optional);
        let names: Vec<_> = worth_a_warning.map(|metric| metric.name.clone()).collect();
        if !names.is_empty() {
            output::warn(dropped_message(&names));
            self.dropped.extend(names);
        }
        !lacking.is_empty()
    }

    /// Whether ncu is known to collect this request in one replay pass: it has no ncu set or section (`groups`), and
    /// all its metrics belong to one single-pass preset. False means several passes, or not known.
    pub fn takes_one_pass(&self) -> bool {
        // This tells whether one of our presets (named lists of metrics) includes every requested metric. Each preset
        // also includes the `COMMON` metrics, and the other names that its metrics have on some chips.
        let is_covered_by = |preset_metrics: &[&str]| {
            let spellings = || COMMON.iter().chain(preset_metrics).flat_map(|name| metrics::spellings(name));
            self.metrics.iter().all(|metric| spellings().any(|name| name == metric.name))
        };
        let mut single_pass_presets = PRESETS.iter().filter(|preset| preset.passes_under_ncu == NcuPasses::One);
        self.groups.is_empty() && single_pass_presets.any(|preset| is_covered_by(preset.metrics))
    }

    /// Whether ncu is known to need several replay passes, because it is asked for a set, a section or a whole
    /// multi-pass preset. If both this and [`Self::takes_one_pass`] are false, only ncu can tell.
    pub fn takes_several_passes(&self) -> bool {
        let has_all = |names: &[&str]| names.iter().all(|name| self.metrics.iter().any(|metric| metric.name == *name));
        let mut multi_pass_presets = PRESETS.iter().filter(|preset| preset.passes_under_ncu == NcuPasses::Several);
        !self.groups.is_empty() || multi_pass_presets.any(|preset| has_all(preset.metrics))
    }

    /// Whether ncu's source view could have anything to show. It has nothing for the metrics of our presets.
    pub fn wants_source(&self) -> bool {
        !self.groups.is_empty() || self.metrics.iter().any(|metric| metric.need == Need::Named)
    }

    /// The flags that ask ncu for these metrics, sets and sections, as `--set full --metrics a,b`.
    pub fn ncu_flags(&self) -> Vec<String> {
        let mut flags = self.groups.concat();
        let names: Vec<_> = self.metrics.iter().map(|metric| metric.name.as_str()).collect();
        if !names.is_empty() {
            flags.extend(["--metrics".to_owned(), names.join(",")]);
        }
        flags
    }
}

/// The set or section that `word` seems to name, as a flag and its value, when there is no ncu to ask. The names of
/// sections begin with a capital letter, as `Occupancy` does.
fn presumed_group(word: &str) -> Option<[String; 2]> {
    let usual_set = USUAL_SETS.into_iter().find(|set| set.eq_ignore_ascii_case(word));
    if let Some(set) = word.strip_prefix("set:").or(usual_set) {
        return Some(["--set".into(), set.into()]);
    }
    let section = word.strip_prefix("section:").or(word.starts_with(char::is_uppercase).then_some(word))?;
    Some(["--section".into(), section.into()])
}

/// The metrics that ncu lists for this machine's GPU, or else for an assumed chip.
struct MetricCatalogue<'a> {
    ncu: &'a Ncu,
    /// Metric names without their suffixes, as `dram__bytes` for `dram__bytes.sum`. It is empty if ncu lists none.
    base_names: Vec<String>,
    is_of_this_gpu: bool,
}

impl MetricCatalogue<'_> {
    /// Asks ncu for the metrics of this machine's GPU. The catalogue is empty if there is no GPU, or no permission.
    fn of_this_gpu(ncu: &Ncu) -> MetricCatalogue<'_> {
        let mut base_names = ncu.names(&["--query-metrics"]);
        // Keep only real metric names, which all contain `__`. Without a GPU or without permission, ncu prints advice
        // in place of its list.
        base_names.retain(|name| name.contains("__"));
        MetricCatalogue { ncu, is_of_this_gpu: !base_names.is_empty(), base_names }
    }

    /// Whether the catalogue has the base name of `metric`. The suffix is not checked.
    fn has(&self, metric: &str) -> bool {
        self.base_names.iter().any(|known| known == base(metric))
    }

    /// Whether the job's GPU is unknown, and one of [`OTHER_CHIPS`] has `metric`.
    fn may_be_on_another_chip(&self, metric: &str) -> bool {
        let chip_has_it = |chip: &&str| {
            let base_names = self.ncu.names(&["--query-metrics", "--chips", chip]);
            base_names.iter().any(|known| known == base(metric))
        };
        !self.is_of_this_gpu && OTHER_CHIPS.iter().any(chip_has_it)
    }

    /// Fails with a spelling hint if ncu does not know the base name (`dram__bytes` of `dram__bytes.sum`) of a metric
    /// in `names`. If the job's GPU is unknown, a name that another chip has is accepted.
    fn check_base_names(&self, names: &[&str]) -> Result<()> {
        // ncu has listed no metrics, so there is nothing to check the names against.
        if self.base_names.is_empty() {
            return Ok(());
        }
        // The per-instruction metrics of ncu's source view are valid too. Listing those takes another run of ncu.
        let of_the_source_view = std::cell::LazyCell::new(|| source_metrics(self.ncu));
        let is_known = |name: &str| {
            self.has(name) || self.may_be_on_another_chip(name) || of_the_source_view.iter().any(|known| known == name)
        };
        let Some(name) = names.iter().find(|name| !is_known(name)) else { return Ok(()) };
        let suffix = &name[base(name).len()..];
        let hint = match spelling::nearest(base(name), self.base_names.iter().map(String::as_str)) {
            Some(nearest) => format!("did you mean `{nearest}{suffix}`?"),
            None => "`ncu --query-metrics` lists those it has".into(),
        };
        bail!("bad --metrics: ncu knows no metric `{name}` for this GPU; {hint}")
    }

    /// Fails with a spelling hint if one of the metrics in `names` has a known base name and an unknown suffix, as
    /// `dram__bytes.total` has.
    fn check_suffixes(&self, names: &[&str]) -> Result<()> {
        let suffixed: Vec<_> = names.iter().copied().filter(|name| base(name) != *name && self.has(name)).collect();
        if suffixed.is_empty() {
            return Ok(());
        }
        let base_names = Vec::from_iter(suffixed.iter().map(|name| base(name))).join(",");
        let mut query = vec!["--query-metrics-mode", "suffix", "--metrics", &base_names];
        if !self.is_of_this_gpu {
            query.extend(["--chips", ASSUMED_CHIP]);
        }
        // Ask ncu for all valid full names, like `dram__bytes.sum`, of the metrics that the user has given with a
        // suffix. If it lists none, the user's suffixes cannot be checked, and are accepted.
        let full_names = self.ncu.names(&query);
        if full_names.is_empty() {
            return Ok(());
        }
        for name in suffixed {
            // A metric name is valid if it is a full name that ncu lists, or the start of one up to a dot. ncu accepts
            // `sm__throughput.avg`, for example, and adds the further suffixes itself.
            let completes_name =
                |full: &String| full.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
            if !full_names.iter().any(completes_name) {
                let nearest = spelling::nearest(name, full_names.iter().map(String::as_str)).unwrap_or(base(name));
                bail!("bad --metrics: `{name}` has a suffix that ncu does not know; did you mean `{nearest}`?");
            }
        }
        Ok(())
    }
}

/// Whether `ncu --query-metrics` would list a valid metric of this `name`. That list leaves out expressions and some
/// families of metrics.
fn is_listed_by_ncu(name: &str) -> bool {
    name.contains("__") && !EXPRESSIONS.iter().chain(&UNLISTED).any(|prefix| name.starts_with(prefix))
}

fn find_ignoring_case(names: &[String], wanted: &str) -> Option<String> {
    names.iter().find(|name| name.eq_ignore_ascii_case(wanted)).cloned()
}

/// The hint for a `word` of `--metrics` that names nothing: the preset, set, section or metric that is spelt most like
/// it, or else the list of presets.
fn hint_for_unknown_word(word: &str, sets: &[String], sections: &[String], ncu: &Ncu) -> String {
    let presets = PRESETS.map(|preset| preset.name);
    let ncu_metrics = ncu.names(&["--query-metrics"]);
    let known_to_ncu = sets.iter().chain(sections).chain(&ncu_metrics).map(String::as_str);
    // Strip any suffix such as `.sum` and any prefix such as `set:` from the misspelt word, because the valid names
    // with which it is compared have neither.
    let without_suffix = word.split('.').next().unwrap_or(word);
    let bare_word = without_suffix.rsplit(':').next().unwrap_or(word);
    match spelling::nearest(bare_word, presets.into_iter().chain(known_to_ncu)) {
        Some(name) => format!("did you mean `{name}`?"),
        None => format!("the presets are {}", presets.join(", ")),
    }
}

/// The names of the metrics that ncu collects for each instruction, for its source view. The list is empty if ncu
/// cannot give it, as without a driver.
fn source_metrics(ncu: &Ncu) -> Vec<String> {
    let mut names = ncu.names(&["--query-metrics-collection", "source"]);
    names.retain(|name| name.contains('_'));
    names
}

/// Whether `word` may name one of ncu's source metrics, such as `inst_executed`, whose names need have no `__`. If ncu
/// cannot list those, any word of that shape is accepted, and left for ncu to judge.
fn may_be_source_metric(word: &str, ncu: &Ncu) -> bool {
    let known_names = source_metrics(ncu);
    if known_names.is_empty() {
        return word.contains('_') && word.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_');
    }
    known_names.iter().any(|known| known.eq_ignore_ascii_case(word))
}
