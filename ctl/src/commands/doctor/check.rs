//! What one of `doctor`'s checks has found.

use anyhow::Result;
use serde::Serialize;

use crate::base::output;

/// The result of one check of this machine. The field names are the keys of `--format json`.
#[derive(Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Verdict,
    /// What the check has found, such as a version and a path, or else the error.
    pub found: String,
    /// What the user can do about a warning or a failure.
    pub fix: Option<String>,
    /// The numbers behind a check that has measured the built-in job, for a bug report.
    pub details: Option<serde_json::Value>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// Something may get in the way of profiling, or something is missing that only some commands need.
    Warning,
    Failed,
    Skipped,
}

impl Check {
    pub fn new(name: &'static str, status: Verdict, found: impl ToString) -> Check {
        Check { name, status, found: found.to_string(), fix: None, details: None }
    }

    pub fn with_fix(self, fix: impl ToString) -> Check {
        Check { fix: Some(fix.to_string()), ..self }
    }

    /// A check that has passed if `outcome` is a description of what was found, and otherwise has failed and advises
    /// `fix`.
    pub fn from_outcome(name: &'static str, outcome: Result<String>, fix: &str) -> Check {
        match outcome {
            Ok(found) => Check::new(name, Verdict::Ok, found),
            Err(error) => Check::new(name, Verdict::Failed, format!("{error:#}")).with_fix(fix),
        }
    }

    /// The verdict as a word, as `ok` or `failed`.
    pub fn status_word(&self) -> String {
        format!("{:?}", self.status).to_lowercase()
    }

    pub fn csv_row(&self) -> Vec<String> {
        vec![self.name.into(), self.status_word(), self.found.clone(), output::cell(self.fix.as_ref())]
    }
}
