//! Puts together a job's policy, which says what to profile. Flags override variables, which override the policy file.

use std::path::PathBuf;

use anyhow::Result;
use rangeshim_protocol::{Overrides, Policy, policy_file, vars};

use crate::cli::{Choice, PolicyAndJob};

impl PolicyAndJob {
    /// Returns the policy in the policy file, or `defaults` if there is no file, overridden by variables and then by flags.
    /// `flags` holds the flags that only this command has.
    pub fn policy_over(&self, defaults: Policy, flags: Overrides) -> Result<Policy> {
        self.policy_from(self.policy_in_file()?.unwrap_or(defaults), flags)
    }

    pub fn policy_in_file(&self) -> Result<Option<Policy>> {
        Ok(self.policy_file().map(|path| policy_file::read(&path)).transpose()?)
    }

    /// The path of the policy file, from `--policy` or else from the environment.
    pub fn policy_file(&self) -> Option<PathBuf> {
        self.policy.clone().or_else(|| vars::path(vars::POLICY))
    }

    /// Returns the policy `base`, overridden by variables and then by flags. `flags` holds the flags that only this command
    /// has; the selection, the ranks and the marker are added here.
    pub fn policy_from(&self, base: Policy, flags: Overrides) -> Result<Policy> {
        let Choice { ranks, marker, .. } = &self.choice;
        let flags = Overrides { select: self.choice.selection()?, ranks: ranks.clone(), marker: *marker, ..flags };
        Ok(base.overridden(flags.or_variables()?))
    }
}
