//! A rank's hold on its GPU's hardware counters, and the division of the wanted metrics into CUPTI passes on that GPU.

use rangeshim_cupti::{Chip, Configuration, Error, Partial, Plan, SearchPath, Session};
use rangeshim_protocol::Mode;

use crate::cuda::cupti::{self, CountingLease};
use crate::cuda::driver::{Context, Driver};
use crate::files::claim::GpuClaim;

/// How CUPTI divides the wanted metrics into passes on this GPU. It is worked out at the first pass.
pub struct PassPlans {
    pub chip: Chip,
    for_equal_work: Plan,
    for_varying_work: Option<Plan>,
}

impl PassPlans {
    pub fn new(mode: &Mode, search: &SearchPath, device: std::ffi::c_int) -> Result<PassPlans, Error> {
        let chip = Chip::of(cupti::load(mode.cupti(), search)?, device)?;
        Ok(PassPlans { for_equal_work: chip.plan(&mode.metrics().wanted())?, chip, for_varying_work: None })
    }

    /// Returns the GPU's chip, and the division of the metrics into CUPTI passes. If the measured work `varies` in
    /// size, only metrics that each fit in one pass are included.
    pub fn get(&mut self, varies: bool) -> Result<(&Chip, &Plan), Error> {
        let plan = match &mut self.for_varying_work {
            _ if !varies => &self.for_equal_work,
            Some(known) => known,
            none => none.insert(self.chip.plan_single_passes(&self.for_equal_work)?),
        };
        Ok((&self.chip, plan))
    }
}

/// A rank's hold on its GPU's counters. Dropping it releases the counters, which may wait for the GPU.
pub struct GpuCounters {
    pub context: Context,
    session: Option<Session>,
    _claim: GpuClaim,
    _lease: CountingLease,
}

impl GpuCounters {
    pub fn new(context: Context, claim: GpuClaim, lease: CountingLease) -> GpuCounters {
        GpuCounters { context, session: None, _claim: claim, _lease: lease }
    }

    pub fn has_session(&self) -> bool {
        self.session.is_some()
    }

    /// Returns the CUPTI session for the next pass. `earlier` is what previous passes of the same metrics have counted.
    /// An open session is reused only if it continues from `earlier`. The session's CUDA context must be current.
    pub fn session_for(
        &mut self,
        chip: &Chip,
        configuration: &Configuration,
        earlier: Option<&Partial>,
    ) -> Result<&mut Session, Error> {
        self.session.take_if(|session| !earlier.is_some_and(|partial| session.continues(partial)));
        Ok(match &mut self.session {
            Some(open) => open,
            // SAFETY: the caller has made this context current.
            none => none.insert(unsafe { Session::open(chip, self.context.address(), configuration, earlier) }?),
        })
    }

    /// Ends the running CUPTI pass, and returns what has been counted so far. The session's CUDA context must be
    /// current.
    pub fn end_pass(&mut self) -> Option<Result<Partial, Error>> {
        self.session.as_mut().map(Session::end_pass)
    }

    /// Leaks the CUPTI session, whose context has ended. Dropping the session would make CUPTI use that context.
    pub fn forget_session(&mut self) {
        std::mem::forget(self.session.take());
    }
}

impl Drop for GpuCounters {
    fn drop(&mut self) {
        if let (Some(driver), Some(session)) = (Driver::get(), self.session.take()) {
            driver.within(self.context, || drop(session));
        }
    }
}
