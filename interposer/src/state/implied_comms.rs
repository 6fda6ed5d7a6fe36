//! A rank's implied communicators: one for each kernel that communicates and is not NCCL's.
//!
//! Such a kernel names no communicator, and one rank cannot tell whom it waits for. So its launches are only numbered
//! here, under an id that is the same on every rank that launches it. The analysis finds the members later.

use std::collections::HashMap;

use parking_lot::Mutex;
use rangeshim_protocol::journal::Communicator;
use rangeshim_protocol::{Family, KernelName, LaunchFacts};

use crate::base::hash::stable_id;
use crate::cuda::nccl::Shape;
use crate::state::comm::Comm;
use crate::state::rank::Rank;

/// A rank follows at most this many distinct kernels, so that a glob that is far too wide cannot fill its journal.
pub const MOST_IMPLIED_COMMS: usize = 128;

#[derive(Default)]
pub struct ImpliedComms(Mutex<Table>);

#[derive(Default)]
struct Table {
    all: Vec<&'static Comm>,
    /// By the address of a kernel's name, and the number of ranks that the kernel has told. All instances of one template
    /// share a communicator.
    by_instance: HashMap<(usize, Option<u32>), Option<&'static Comm>>,
}

impl ImpliedComms {
    pub fn is_empty(&self) -> bool {
        self.0.lock().all.is_empty()
    }

    /// Returns the communicator of `rank` for a launch of the kernel `name`, and makes it at the first launch. Returns
    /// `None` if the rank has too many.
    pub fn find_or_add(
        &self,
        rank: &'static Rank,
        name: &'static KernelName,
        family: Family,
        facts: LaunchFacts,
    ) -> Option<&'static Comm> {
        let instance = (std::ptr::from_ref(name) as usize, facts.nranks);
        let Table { all, by_instance } = &mut *self.0.lock();
        *by_instance.entry(instance).or_insert_with(|| {
            let qualified = name.qualified();
            let id = stable_id(qualified.as_bytes(), [family.op as u64, facts.nranks.unwrap_or(0).into()]);
            if let Some(known) = all.iter().find(|comm| comm.id == id) {
                return Some(*known);
            }
            if all.len() == MOST_IMPLIED_COMMS {
                return None;
            }
            let numbers = rank.add_implied_comm(family.provider.implied_comm(all.len() as u16), id, &name.base);
            // The journal gets only what the kernel has told. Within the process, a kernel that does not tell its
            // number of ranks is taken to span the job.
            let member = facts.member.unwrap_or(Communicator::UNKNOWN_RANK);
            rank.journal().set_comm_shape(numbers.slot, facts.nranks.unwrap_or(0), member);
            let shape = Shape { nranks: facts.nranks.unwrap_or_else(|| rank.process.world_size()), rank: member };
            all.push(Comm::implied(rank, numbers, id, qualified, shape));
            all.last().copied()
        })
    }
}
