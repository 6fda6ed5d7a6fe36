//! Puts together a job's policy, which says what to profile. Command-line flags override environment variables, which
//! override the policy file.

use std::path::PathBuf;

use anyhow::Result;
use rangeshim_protocol::{Overrides, Policy, policy_file, vars};

use crate::cli::{Choice, PolicyAndJob};

impl PolicyAndJob {
    /// Returns the policy, which says what to profile. It starts from the policy file, or from `defaults` if there is
    /// none. Environment variables override that, and command-line flags override both. `flags` holds the flags that
    /// only this subcommand has.
    pub fn policy_over(&self, defaults: Policy, flags: Overrides) -> Result<Policy> {
        self.policy_from(self.policy_in_file()?.unwrap_or(defaults), flags)
    }

    pub fn policy_in_file(&self) -> Result<Option<Policy>> {
        Ok(self.policy_file().map(|path| policy_file::read(&path)).transpose()?)
    }

    /// The path of the file that says what to profile, from `--policy` or else from the environment.
    pub fn policy_file(&self) -> Option<PathBuf> {
        self.policy.clone().or_else(|| vars::path(vars::POLICY))
    }

    /// Returns the profiling settings `base`, overridden by environment variables and then by command-line flags.
    /// `flags` holds the flags that only this subcommand has. The common flags for the selectors, the ranks and the
    /// profiler marker are added here.
    pub fn policy_from(&self, base: Policy, flags: Overrides) -> Result<Policy> {
        let Choice { ranks, marker, .. } = &self.choice;
        let flags = Overrides { select: self.choice.selection()?, ranks: ranks.clone(), marker: *marker, ..flags };
        Ok(base.overridden(flags.or_variables()?))
    }
}
