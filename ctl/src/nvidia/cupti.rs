//! Finds CUPTI, and asks it about metrics before any job is launched.

use std::path::Path;

use anyhow::{Result, bail};
use rangeshim_cupti::{Chip, Cupti, Error};
use rangeshim_protocol::Policy;
use rangeshim_protocol::spelling::counted;

use super::machine;
use crate::base::output;

const CHIPS: [&str; 6] = ["GH100", "GA100", "GB100", "AD102", "GB202", "TU104"];

/// CUPTI as a job that runs `python3` would be likely to find it.
pub fn find(given: Option<&Path>) -> Result<&'static Cupti, Error> {
    // Lazily, because starting Python is slow.
    let packages = std::iter::once(()).flat_map(|()| machine::python_path(Path::new("python3")).unwrap_or_default());
    Cupti::find(
        given,
        rangeshim_cupti::SearchPath::from_environment()
            .copies()
            .chain(packages.flat_map(|it| rangeshim_cupti::in_wheels(&it))),
    )
}

/// Refuses a misspelt metric, if a CUPTI can be found to ask. Which GPU the job gets is not known yet, so a name passes
/// if some recent chip has it.
pub fn check_metrics(policy: &Policy, show_passes: bool) -> Result<()> {
    let wanted = policy.mode.metrics().wanted();
    if !show_passes && policy.mode.cupti().is_none() && wanted.iter().all(|metric| metric.from_preset) {
        return Ok(());
    }
    let cupti = match find(policy.mode.cupti()) {
        Err(error) if policy.mode.cupti().is_some() => bail!("bad --cupti: {error}"),
        // The job may bring its own.
        Err(_) => return Ok(()),
        Ok(cupti) => cupti,
    };
    if let Err(why) = cupti.check_driver() {
        output::say(format_args!("the metrics are left for the job to check, since {why}"));
        return Ok(());
    }
    let mut refusal = None;
    for chip in CHIPS {
        let named = Chip::named(cupti, chip);
        match named.spell_out(&wanted).and_then(|_| show_passes.then(|| named.plan(&wanted)).transpose()) {
            Ok(Some(plan)) => {
                let (passes, metrics) = (plan.passes().into(), plan.metrics.len() as u64);
                let parts = counted(plan.configurations.len() as u64, "configuration", "configurations");
                let (passes, metrics) = (counted(passes, "pass", "passes"), counted(metrics, "metric", "metrics"));
                output::say(format_args!("on a {chip} this is {metrics}, in {passes} of {parts}"));
                return Ok(());
            }
            Ok(None) => return Ok(()),
            Err(Error::Metric(why)) => refusal = refusal.or(Some(why)),
            Err(_) => {}
        }
    }
    refusal.map_or(Ok(()), |why| bail!("bad --metrics: {}", why.replace(" for this GPU", "")))
}
