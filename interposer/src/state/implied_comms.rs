//! A rank's implied communicators: one for each kernel that communicates and is not NCCL's.
//!
//! Such a kernel names no communicator, and one rank cannot tell whom it waits for. So its launches are only numbered
//! here, under an id that is the same on every rank that launches it. The analysis finds the members later.

use std::collections::HashMap;

use parking_lot::Mutex;
use rangeshim_protocol::{KernelName, Op};

use crate::base::hash::stable_id;

/// A rank follows at most this many distinct kernels, so that a glob that is far too wide cannot fill its journal.
pub const MOST_IMPLIED_COMMS: usize = 128;

pub struct ImpliedComms<Comm>(Mutex<Table<Comm>>);

struct Table<Comm> {
    by_id: HashMap<u64, Comm>,
    /// By the address of a kernel's name, and the number of ranks that the kernel has told. All instances of one
    /// template share a communicator.
    by_instance: HashMap<(usize, Option<u32>), Option<Comm>>,
}

impl<Comm: Copy> ImpliedComms<Comm> {
    pub fn new() -> Self {
        ImpliedComms(Mutex::new(Table { by_id: HashMap::new(), by_instance: HashMap::new() }))
    }

    pub fn is_empty(&self) -> bool {
        self.0.lock().by_id.is_empty()
    }

    pub fn all(&self) -> Vec<Comm> {
        self.0.lock().by_id.values().copied().collect()
    }

    /// Returns the communicator for a launch of the kernel `name`, which does `op` and may have told its `nranks`. At
    /// the first launch, `make` is given how many came before it, and its id. Returns `None` if the rank has too many.
    pub fn find_or_add(
        &self,
        name: &'static KernelName,
        op: Op,
        nranks: Option<u32>,
        make: impl FnOnce(u16, u64) -> Comm,
    ) -> Option<Comm> {
        let Table { by_id, by_instance } = &mut *self.0.lock();
        *by_instance.entry((std::ptr::from_ref(name) as usize, nranks)).or_insert_with(|| {
            let id = stable_id(name.qualified().as_bytes(), [op as u64, nranks.unwrap_or(0).into()]);
            let earlier = by_id.len();
            let has_room = earlier < MOST_IMPLIED_COMMS || by_id.contains_key(&id);
            has_room.then(|| *by_id.entry(id).or_insert_with(|| make(earlier as u16, id)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn instances_of_a_template_share_one_unless_their_numbers_of_ranks_differ_and_there_is_a_limit() {
        let comms = ImpliedComms::new();
        let nth = |name: &str, nranks| {
            comms.find_or_add(Box::leak(Box::new(KernelName::new(name))), Op::AllReduce, nranks, |nth, _| nth)
        };
        assert_eq!([nth("a<float>", None), nth("a<half>", None), nth("a<half>", Some(2))], [0, 0, 1].map(Some));
        assert_eq!((0..200).filter_map(|at| nth(&format!("b{at}"), None)).count(), MOST_IMPLIED_COMMS - 2);
        assert_eq!(nth("a<int>", Some(2)), Some(1));
    }
}
