//! The policy of a job that is about to start, from its policy file, variables and flags.

use std::path::PathBuf;

use anyhow::Result;
use rangeshim_protocol::{Overrides, Policy, policy_file, vars};

use crate::cli::{Choice, PolicyAndJob};

impl PolicyAndJob {
    /// The policy from the file or else from `defaults`, overridden by variables and by flags, a command's own included.
    pub fn policy_over(&self, defaults: Policy, flags: Overrides) -> Result<Policy> {
        self.policy_from(self.policy_in_file()?.unwrap_or(defaults), flags)
    }

    pub fn policy_in_file(&self) -> Result<Option<Policy>> {
        Ok(self.policy_file().map(|path| policy_file::read(&path)).transpose()?)
    }

    pub fn policy_file(&self) -> Option<PathBuf> {
        self.policy.clone().or_else(|| vars::path(vars::POLICY))
    }

    /// `base`, overridden by variables and by flags, a command's own included.
    pub fn policy_from(&self, base: Policy, flags: Overrides) -> Result<Policy> {
        let Choice { ranks, marker, .. } = &self.choice;
        let flags = Overrides { select: self.choice.selection()?, ranks: ranks.clone(), marker: *marker, ..flags };
        Ok(base.overridden(flags.or_variables()?))
    }
}
