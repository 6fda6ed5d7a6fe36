//! Divides the wanted metrics into configurations: sets of metrics that CUPTI agrees to collect together.
//!
//! CUPTI refuses to combine some metrics, and does not say which. Each try takes time, so we offer CUPTI large parts of
//! the list first, and split further only a part that it refuses. For example, if a GPU lacks `nvltx__bytes`:
//!
//! ```text
//! part offered                    outcome
//! dram__bytes sm__cycles          the first configuration
//! nvltx__bytes pcie__read_bytes   refused in the first and in a new one, so it is split by hardware unit
//! nvltx__bytes                    refused even alone, so it is dropped
//! pcie__read_bytes                refused in the first configuration, so it makes a second
//! ```

use std::collections::BTreeMap;

use rangeshim_protocol::metrics::{self, Need, Wanted};

use crate::metric_names::{full_names, unit_as_in_ncu};
use crate::{Chip, Configuration, Error};

/// A way to split a list of metrics into parts. It maps a metric's name to a key, and metrics with one key form a part.
type PartOf = fn(&str) -> &str;

/// Ever finer ways to split a set of metrics that CUPTI may refuse to collect together.
const SPLITS: [PartOf; 3] = [
    // CUPTI will not collect the metrics of PCIe, NVLink and chip-to-chip links together with other metrics. So the
    // first split separates those from all the rest.
    |name| if ["pcie", "nvl", "ctc"].iter().any(|link| name.starts_with(link)) { "links" } else { "" },
    // The second split groups metrics by their hardware unit, such as `dram` in `dram__bytes`.
    |name| name.split("__").next().unwrap_or(name),
    // In the finest split, each metric is offered to CUPTI alone.
    |name| name,
];

/// The configurations that together collect a set of metrics on one chip, and the metrics that cannot be collected.
pub struct Plan {
    pub configurations: Vec<Configuration>,
    /// The name and the unit of every metric that will be collected, in the order in which they were asked for.
    pub metrics: Vec<(String, String)>,
    /// The metrics of presets that this GPU lacks, and that the user is warned of. Optional ones are not listed.
    pub dropped: Vec<String>,
    /// The metrics that [`Chip::plan_single_passes`] had to leave out, because each needs several passes of counter
    /// collection.
    pub left_out: Vec<String>,
}

impl Plan {
    /// Returns how many passes of counter collection all the metrics take. Each pass needs one occurrence of the
    /// collective that is measured.
    pub fn passes(&self) -> u32 {
        self.configurations.iter().map(|configuration| configuration.passes).sum()
    }
}

impl Chip {
    /// Expands the `wanted` metrics into their full names on this chip, such as `dram__bytes` into `dram__bytes.sum`
    /// and its like. Also returns the names that the chip does not know and that came from a preset (a named set of
    /// metrics). An unknown name that the user has typed is an error.
    pub fn spell_out(&self, wanted: &[Wanted]) -> Result<(Vec<Wanted>, Vec<Wanted>), Error> {
        let host = self.host()?;
        let bases = host.base_metrics()?;
        let is_on_chip = |name: &String| bases.iter().any(|known| known.name == metrics::base(name));
        let mut spelled_out = Vec::new();
        let mut unknown = Vec::new();
        for metric in wanted {
            let Wanted { name, need } = metric;
            let from_preset = *need != Need::Named;
            // A metric from a preset may have another name on this chip, so its known alternative names are tried too.
            let chips_spelling = if from_preset { metrics::spellings(name).find(is_on_chip) } else { None };
            match full_names(&host, &bases, chips_spelling.as_ref().unwrap_or(name)) {
                Ok(names) => names.iter().for_each(|name| metrics::add(&mut spelled_out, name, *need)),
                Err(_) if from_preset => unknown.push(metric.clone()),
                Err(error) => return Err(error),
            }
        }
        Ok((spelled_out, unknown))
    }

    /// Plans how to collect the `wanted` metrics on this chip, by dividing them into configurations: sets that CUPTI
    /// agrees to collect together. A metric that the chip does not know, or that CUPTI refuses, is dropped
    /// if it came from a preset (a named set of metrics), and is an error if the user has named it. It is also an error
    /// if CUPTI refuses every metric.
    pub fn plan(&self, wanted: &[Wanted]) -> Result<Plan, Error> {
        let (spelled_out, unknown) = self.spell_out(wanted)?;
        let host = self.host()?;
        let mut configurations = Vec::new();
        let names: Vec<_> = spelled_out.iter().map(|metric| metric.name.clone()).collect();
        // This divides the metrics into `configurations`, sets that CUPTI agrees to collect together. It returns the
        // metrics that CUPTI refuses even alone.
        let refused_names = self.place_in_parts(names, &SPLITS, &mut configurations)?;

        let (refused, placed): (Vec<_>, Vec<_>) =
            spelled_out.into_iter().partition(|metric| refused_names.contains(&metric.name));
        // A metric that CUPTI refuses to collect is only dropped if it came from a preset (a named set of metrics). It
        // is an error if the user has named it, or if CUPTI has refused every metric.
        if let Some(Wanted { name, .. }) = refused.iter().find(|metric| metric.need == Need::Named || placed.is_empty())
        {
            return Err(Error::Metric(format!("this GPU does not give `{name}` here; leave it out, or use a preset")));
        }
        let worth_a_warning = unknown.into_iter().chain(refused).filter(|metric| metric.need != Need::Optional);
        let dropped = worth_a_warning.map(|metric| metric.name).collect();
        let mut metrics = Vec::new();
        for Wanted { name, .. } in placed {
            let unit = unit_as_in_ncu(&host.unit(&name)?);
            metrics.push((name, unit));
        }
        // `left_out` is empty, because a metric may take any number of collection passes here. Only
        // `plan_single_passes` leaves metrics out for needing several.
        Ok(Plan { configurations, metrics, dropped, left_out: Vec::new() })
    }

    /// Regroups the metrics of the plan `whole` into sets that CUPTI can each collect in a single pass. A metric that
    /// needs several passes goes in `left_out`.
    ///
    /// This is for a collective whose size varies from call to call. Each pass measures another call, and counts from
    /// calls of different sizes cannot be combined.
    pub fn plan_single_passes(&self, whole: &Plan) -> Result<Plan, Error> {
        let mut configurations = Vec::new();
        let mut left_out = Vec::new();
        let is_wanted = |name: &&str| whole.metrics.iter().any(|(known, _)| known == name);
        for (name, _) in &whole.metrics {
            // Reports combine some metrics with a second one, their `companion`, as stalled warps are divided by active
            // warps. If both are wanted, they must be counted in one pass, over the same call.
            let companion = metrics::companion(name).filter(is_wanted).map(String::from);
            let together = Vec::from_iter(companion.into_iter().chain([name.clone()]));
            let most_passes = 1;
            // `place` adds the metrics to the first CUPTI configuration that can collect them too in a single pass, or
            // else to a new configuration. It returns false if they cannot be collected in one pass even by themselves.
            if !self.place(&together, most_passes, &mut configurations)? {
                left_out.push(name.clone());
            }
        }
        let metrics = whole.metrics.iter().filter(|(name, _)| !left_out.contains(name)).cloned().collect();
        Ok(Plan { configurations, metrics, dropped: whole.dropped.clone(), left_out })
    }

    /// Adds the metrics `names` to `configurations`, the sets of metrics that CUPTI agrees to collect together, and
    /// returns those that it refuses even alone. CUPTI does not say which metric of a set it refuses, and each try
    /// takes time. So large parts are tried first, and only a refused part is divided further.
    ///
    /// `splits` are the ways to divide, coarsest first. Each maps a name to a key, such as its hardware unit, and names
    /// with one key form a part. Once no way is left, all of `names` count as refused.
    fn place_in_parts(
        &self,
        names: Vec<String>,
        splits: &[PartOf],
        configurations: &mut Vec<Configuration>,
    ) -> Result<Vec<String>, Error> {
        let Some((part_of, finer_splits)) = splits.split_first() else { return Ok(names) };
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        for name in &names {
            parts.entry(part_of(name)).or_default().push(name.clone());
        }
        let mut refused = Vec::new();
        for part in parts.into_values() {
            // `place` returns whether CUPTI agreed to collect this group of metrics. `u32::MAX` allows any number of
            // collection passes.
            if !self.place(&part, u32::MAX, configurations)? {
                refused.extend(self.place_in_parts(part, finer_splits, configurations)?);
            }
        }
        Ok(refused)
    }

    /// Adds the metrics `names` to the first of `configurations` that then needs at most `most_passes` passes of
    /// counter collection, or else to a new configuration. Returns whether they were added anywhere.
    fn place(
        &self,
        names: &[String],
        most_passes: u32,
        configurations: &mut Vec<Configuration>,
    ) -> Result<bool, Error> {
        for configuration in configurations.iter_mut() {
            let new_names = names.iter().filter(|name| !configuration.metrics.contains(name));
            let together = configuration.metrics.iter().chain(new_names).cloned().collect();
            // `try_configure` gives `None` if CUPTI refuses to combine the metrics, or needs too many passes for them.
            if let Some(extended) = self.try_configure(together, most_passes)? {
                *configuration = extended;
                return Ok(true);
            }
        }
        let Some(separate) = self.try_configure(names.to_vec(), most_passes)? else { return Ok(false) };
        configurations.push(separate);
        Ok(true)
    }

    /// Makes a CUPTI configuration for `metrics`. Returns `None` if CUPTI refuses them, or needs more than
    /// `most_passes` passes to collect them.
    fn try_configure(&self, metrics: Vec<String>, most_passes: u32) -> Result<Option<Configuration>, Error> {
        let accepted = self.host()?.configure(metrics).ok();
        Ok(accepted.filter(|configuration| configuration.passes <= most_passes))
    }
}
