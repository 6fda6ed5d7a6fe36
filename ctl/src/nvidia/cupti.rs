//! Finds CUPTI, and asks it about metrics before any job is launched.

use std::path::Path;

use anyhow::{Result, bail};
use rangeshim_cupti::{Chip, Cupti, Error, Plan};
use rangeshim_protocol::Policy;
use rangeshim_protocol::metrics::Need;
use rangeshim_protocol::spelling::counted;

use super::machine;
use crate::base::output;

/// The recent GPU chips against which the names of metrics are checked, in the order in which they are tried.
const CHIPS: [&str; 6] = ["GH100", "GA100", "GB100", "AD102", "GB202", "TU104"];

/// Loads the CUPTI at the `given` path. Without one, loads the CUPTI that a job run by `python3` would be likely to
/// find: one that the environment points to, or else one in Python's packages.
pub fn find(given: Option<&Path>) -> Result<&'static Cupti, Error> {
    // Starting Python is slow, so Python is asked for its package folders only if no CUPTI is found elsewhere.
    let python_folders =
        std::iter::once_with(|| machine::python_path(Path::new("python3")).unwrap_or_default()).flatten();
    let in_python_packages = python_folders.flat_map(|folder| rangeshim_cupti::in_wheels(&folder));
    Cupti::find(given, rangeshim_cupti::SearchPath::from_environment().copies().chain(in_python_packages))
}

/// Fails if a GPU metric that `policy` asks for is misspelt, provided that a CUPTI can be found to ask. Which GPU the
/// job gets is not known yet, so the names are accepted as soon as one of the recent `CHIPS` has them all. Otherwise
/// the error is the first chip's refusal of a name; if no chip could even be asked, the check passes. With
/// `show_passes`, this also tells the user how many passes of counter collection the metrics need on the chip that
/// accepts them.
pub fn check_metrics(policy: &Policy, show_passes: bool) -> Result<()> {
    let wanted = policy.mode.metrics().wanted();
    let given_cupti = policy.mode.cupti();
    // Loading CUPTI is needed only to check a metric name or a CUPTI path that the user has typed, or to show how many
    // collection passes the metrics need. Names from our built-in sets of metrics (presets) need no check.
    let has_user_input_to_check = given_cupti.is_some() || wanted.iter().any(|metric| metric.need == Need::Named);
    if !show_passes && !has_user_input_to_check {
        return Ok(());
    }
    let Some(cupti) = find_for_checking(given_cupti)? else { return Ok(()) };
    let mut first_refusal = None;
    for chip_name in CHIPS {
        let chip = Chip::named(cupti, chip_name);
        // Check that this GPU chip has all the requested metrics. `spell_out` fails at a name that the chip lacks, and
        // the full metric names that it returns are not needed here.
        let mut verdict = chip.spell_out(&wanted).map(drop);
        if verdict.is_ok() && show_passes {
            // A GPU counts only some metrics at once. Ask CUPTI how many passes the requested metrics need on this
            // chip, and tell the user.
            verdict = chip.plan(&wanted).map(|plan| say_passes(chip_name, &plan));
        }
        match verdict {
            Ok(()) => return Ok(()),
            Err(Error::Metric(why)) => first_refusal = first_refusal.or(Some(why)),
            // Any other error says nothing about the metrics' names: this CUPTI may just not know the chip. Try the
            // next chip.
            Err(_) => {}
        }
    }
    match first_refusal {
        // The message must not speak of "this GPU", since the metrics were checked against a list of chip names, and
        // not against a GPU of this machine.
        Some(why) => bail!("bad --metrics: {}", why.replace(" for this GPU", "")),
        None => Ok(()),
    }
}

/// Returns a CUPTI that can check the names of metrics on this machine, or `None` if they can be checked only once the
/// job runs. Fails only if the user has `given` a path that holds no usable CUPTI.
fn find_for_checking(given: Option<&Path>) -> Result<Option<&'static Cupti>> {
    let cupti = match find(given) {
        Ok(cupti) => cupti,
        Err(error) if given.is_some() => bail!("bad --cupti: {error}"),
        // Finding no CUPTI here is no error, because the job may bring its own.
        Err(_) => return Ok(None),
    };
    if let Err(why) = cupti.check_driver() {
        output::say(format_args!("the metrics will be checked only once the job runs, since {why}"));
        return Ok(None);
    }
    Ok(Some(cupti))
}

/// Tells the user how many metrics `plan` collects on the GPU chip `chip_name`, and how many passes of counter
/// collection and CUPTI counter configurations that takes.
fn say_passes(chip_name: &str, plan: &Plan) {
    let metrics = counted(plan.metrics.len() as u64, "metric", "metrics");
    let passes = counted(plan.passes().into(), "pass", "passes");
    let configurations = counted(plan.configurations.len() as u64, "configuration", "configurations");
    output::say(format_args!("on a {chip_name} this is {metrics}, in {passes} of {configurations}"));
}
