//! Turns the comparisons of a trial into a check's verdict and words. A check fails only if nothing but a fault of ours
//! explains its numbers. Whatever leaves that open is a warning.

use super::check::{Check, Verdict};
use super::comparison::{Agreement, Comparison};
use super::trial::{Ending, TrialResult};

const REPORT_IT: &str = "please report this, with the output of `rangeshim doctor --format json`";
const TRY_THE_JOB: &str = "`NCCL_DEBUG=WARN rangeshim demo-job --plain` runs a built-in job with no profiler";

/// The words of one check. Its sentence is `SUBJECT is 99.9% of REFERENCE`.
pub struct Wording {
    pub name: &'static str,
    pub subject: String,
    pub reference: &'static str,
    /// What else than a fault may explain a value that is out of bounds, where its expectation allows for that.
    pub excuse: &'static str,
}

/// The check `name`, if its trial was ended for another process's sake.
pub fn gave_way(name: &'static str) -> Check {
    Check::new(name, Verdict::Skipped, "another process began to use a GPU, so the built-in job was ended")
}

/// Concludes a check. A `doubt` is a reason why the expected values may not hold for this trial.
pub fn conclude(wording: Wording, result: &TrialResult, comparisons: &[Comparison], doubt: Option<String>) -> Check {
    let Wording { name, subject, reference, excuse } = wording;
    let cannot_tell = |why: &str| Check::new(name, Verdict::Warning, format!("cannot tell: {why}"));
    let with_messages = |why: &str| cannot_tell(&[vec![why], result.messages()].concat().join("\n"));
    match result.ending {
        Ending::GaveWay => return gave_way(name),
        Ending::TimedOut => {
            return with_messages("the built-in job did not end in time; --limit allows it longer")
                .with_fix(TRY_THE_JOB);
        }
        // The report's error is the cause if the job itself has run, as when the counters were refused.
        Ending::Failed => {
            return match result.report["errors"][0].as_str() {
                Some(error) if !result.own_times().is_empty() => cannot_tell(error),
                _ => with_messages("the built-in job failed").with_fix(TRY_THE_JOB),
            };
        }
        Ending::Succeeded => {}
    }
    let worst = comparisons.iter().rev().max_by_key(|comparison| comparison.agreement);
    let Some((worst, percentages)) = worst.zip(percentages(comparisons)) else {
        return with_messages("some measurements are missing").with_fix(REPORT_IT);
    };
    if let Some(doubt) = doubt {
        return cannot_tell(&format!("{doubt}, so the expected number of bytes is not known"));
    }
    let summary = format!("{subject} is {percentages} of {reference}");
    match worst.agreement {
        Agreement::Agrees => Check::new(name, Verdict::Ok, summary),
        _ if !result.had_gpus_alone => cannot_tell(&format!("{summary}, but other processes may have used the GPUs"))
            .with_fix("run this again when the GPUs are free"),
        Agreement::CannotTell => cannot_tell(&format!("{summary}; {excuse}")),
        Agreement::Disagrees => {
            let Comparison { rank, what, measured, expectation, .. } = worst;
            let measured = measured.unwrap_or_default();
            let allowed = format!("{} to {}", expectation.least, expectation.most);
            let found = format!("{summary}\n{what} of rank {rank} is {measured}, and should be {allowed}");
            Check::new(name, Verdict::Failed, found).with_fix(REPORT_IT)
        }
    }
}

/// The measured values as a share of the expected ones, as `99.5% to 100.2%`. It is `None` if any is missing.
fn percentages(comparisons: &[Comparison]) -> Option<String> {
    let mut all = comparisons.iter().map(Comparison::percent).collect::<Option<Vec<_>>>()?;
    all.sort_by(f64::total_cmp);
    let least = format!("{:.1}%", all.first()?);
    let most = format!("{:.1}%", all.last()?);
    Some(if least == most { least } else { format!("{least} to {most}") })
}
