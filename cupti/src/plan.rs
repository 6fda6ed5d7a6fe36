//! From the metrics that are wanted to configurations that CUPTI accepts.

use std::collections::BTreeMap;

use rangeshim_protocol::metrics::{self, Wanted};
use rangeshim_protocol::spelling;

use crate::host::{HostObject, MetricKind};
use crate::{Chip, Error};

/// Ever finer ways to part metrics, because each try takes time. The counters of links are the ones
/// that CUPTI keeps apart from the rest; after those come hardware units, and single metrics.
type PartOf = fn(&str) -> &str;
const SPLITS: [PartOf; 3] = [
    |name| if ["pcie", "nvl", "ctc"].iter().any(|link| name.starts_with(link)) { "links" } else { "" },
    |name| name.split("__").next().unwrap_or(name),
    |name| name,
];

pub struct Plan {
    pub configurations: Vec<Configuration>,
    /// Every metric that will be collected, in the order asked for, and its unit.
    pub metrics: Vec<(String, String)>,
    /// Metrics of presets that this GPU lacks.
    pub dropped: Vec<String>,
    /// Metrics that take several passes, if each configuration is to be one.
    pub left_out: Vec<String>,
}

/// Metrics that are collected together. None has a value until all its passes are done.
pub struct Configuration {
    pub metrics: Vec<String>,
    pub passes: u32,
    pub(crate) image: Vec<u8>,
}

impl Plan {
    pub fn passes(&self) -> u32 {
        self.configurations.iter().map(|configuration| configuration.passes).sum()
    }
}

impl Chip {
    /// The full names of the metrics that this chip knows, and those of presets that it does not.
    pub fn spell_out(&self, wanted: &[Wanted]) -> Result<(Vec<Wanted>, Vec<String>), Error> {
        let (host, mut list, mut unknown) = (self.host()?, Vec::new(), Vec::new());
        let bases = host.base_metrics()?;
        for Wanted { name, from_preset } in wanted {
            let has = |name: &String| bases.iter().any(|(known, _)| known == metrics::base(name));
            let own = metrics::spellings(name).find(has).filter(|_| *from_preset);
            match full_names(&host, &bases, own.as_ref().unwrap_or(name)) {
                Ok(names) => names.iter().for_each(|name| metrics::add(&mut list, name, *from_preset)),
                Err(_) if *from_preset => unknown.push(name.clone()),
                Err(error) => return Err(error),
            }
        }
        Ok((list, unknown))
    }

    pub fn plan(&self, wanted: &[Wanted]) -> Result<Plan, Error> {
        let ((list, mut dropped), host, mut configurations) = (self.spell_out(wanted)?, self.host()?, Vec::new());
        let names: Vec<_> = list.iter().map(|metric| metric.name.clone()).collect();
        dropped.extend(self.place_in_parts(names, &SPLITS, &mut configurations)?);
        let (lacking, had): (Vec<_>, Vec<_>) = list.into_iter().partition(|metric| dropped.contains(&metric.name));
        if let Some(Wanted { name, .. }) = lacking.iter().find(|metric| !metric.from_preset || had.is_empty()) {
            return Err(Error::Metric(format!("this GPU does not give `{name}` here; leave it out, or use a preset")));
        }
        let with_unit = |Wanted { name, .. }| Ok((in_ncus_words(&host.unit(&name)?), name));
        let metrics = had.into_iter().map(with_unit).map(|pair| pair.map(|(unit, name)| (name, unit)));
        Ok(Plan { configurations, metrics: metrics.collect::<Result<_, Error>>()?, dropped, left_out: Vec::new() })
    }

    /// The metrics of `whole`, in configurations of one pass each, for work that differs from pass to pass.
    pub fn plan_single_passes(&self, whole: &Plan) -> Result<Plan, Error> {
        let (mut configurations, mut left_out) = (Vec::new(), Vec::new());
        let is_wanted = |name: &&str| whole.metrics.iter().any(|(known, _)| known == name);
        for (name, _) in &whole.metrics {
            let together =
                metrics::companion(name).filter(is_wanted).map(String::from).into_iter().chain([name.clone()]);
            if !self.place(&Vec::from_iter(together), 1, &mut configurations)? {
                left_out.push(name.clone());
            }
        }
        let metrics = whole.metrics.iter().filter(|(name, _)| !left_out.contains(name)).cloned().collect();
        Ok(Plan { configurations, metrics, dropped: whole.dropped.clone(), left_out })
    }

    /// Splits what is refused as a whole, and returns the metrics that are refused even alone.
    fn place_in_parts(
        &self,
        names: Vec<String>,
        splits: &[PartOf],
        into: &mut Vec<Configuration>,
    ) -> Result<Vec<String>, Error> {
        let Some((part_of, finer)) = splits.split_first() else { return Ok(names) };
        let (mut parts, mut refused) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        names.iter().for_each(|name| parts.entry(part_of(name)).or_default().push(name.clone()));
        for part in parts.into_values() {
            if !self.place(&part, u32::MAX, into)? {
                refused.extend(self.place_in_parts(part, finer, into)?);
            }
        }
        Ok(refused)
    }

    /// Adds metrics to the first configuration that takes them within `most_passes`, or to a new one, and says whether
    /// any did.
    fn place(
        &self,
        names: &[String],
        most_passes: u32,
        configurations: &mut Vec<Configuration>,
    ) -> Result<bool, Error> {
        for at in 0..=configurations.len() {
            let known = configurations.get(at).map_or(&[][..], |known| &known.metrics);
            let metrics =
                known.iter().chain(names.iter().filter(|name| !known.contains(name))).cloned().collect::<Vec<_>>();
            if let Ok((image, passes)) = self.host()?.configure(&metrics)
                && passes <= most_passes
            {
                let replaced = at..configurations.len().min(at + 1);
                configurations.splice(replaced, [Configuration { metrics, passes, image }]);
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// The full names that a name stands for. As in ncu, one without its suffixes means the usual ones.
fn full_names(host: &HostObject, bases: &[(String, MetricKind)], name: &str) -> Result<Vec<String>, Error> {
    let (base, suffix) = name.split_at(metrics::base(name).len());
    let Some((_, kind)) = bases.iter().find(|(known, _)| known == base) else {
        let hint = match spelling::nearest(
            base,
            bases.iter().map(|(known, _)| known.as_str()).filter(|known| !known.contains("sass")),
        ) {
            Some(near) => format!("did you mean `{near}{suffix}`?"),
            None => "`ncu --query-metrics` lists those it has".into(),
        };
        return Err(Error::Metric(format!("CUPTI knows no metric `{name}` for this GPU; {hint}")));
    };
    let rolled_up = |endings: &[&str]| -> Vec<String> {
        let rollups = ["avg", "max", "min", "sum"].into_iter();
        rollups.flat_map(|rollup| endings.iter().map(move |ending| format!("{base}.{rollup}{ending}"))).collect()
    };
    let percentages = [".pct_of_peak_sustained_active", ".pct_of_peak_sustained_elapsed"];
    let (usual, rarer) = match kind {
        MetricKind::Counter => {
            (rolled_up(&[""]), rolled_up(&[".per_second", ".per_cycle_active", percentages[0], percentages[1]]))
        }
        MetricKind::Ratio => (["max_rate", "pct", "ratio"].map(|ending| format!("{base}.{ending}")).into(), Vec::new()),
        MetricKind::Throughput => (rolled_up(&percentages), Vec::new()),
    };
    let fits = |full: &&String| full.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
    match usual.iter().filter(fits).cloned().collect::<Vec<_>>() {
        names if !names.is_empty() => Ok(names),
        _ if host.unit(name).is_ok() && !name.ends_with('.') => Ok(vec![name.into()]),
        _ => {
            let near = spelling::nearest(name, usual.iter().chain(&rarer).map(String::as_str)).unwrap_or(base);
            Err(Error::Metric(format!("`{name}` has a suffix that CUPTI does not know; did you mean `{near}`?")))
        }
    }
}

/// So that the results of both can stand side by side.
fn in_ncus_words(unit: &str) -> String {
    let word = |word| match word {
        "nanosecond" => "ns",
        "second" => "s",
        "percent" => "%",
        "instruction" => "inst",
        "unitless" => "",
        _ if word.ends_with("_sector") => "sector",
        _ if word.ends_with("_cycle") => "cycle",
        _ => word.rsplit("_cycle").next().unwrap_or(word),
    };
    unit.split('/').map(word).collect::<Vec<_>>().join("/")
}
