//! Sorts what was captured into a CUDA graph into *units*. A unit is what the job would have launched at once without
//! the graph: an ungrouped call with its kernel, an NCCL group with its kernels, or a lone kernel. A range holds whole
//! units.
//!
//! ```text
//! captured   gemm   allreduce   its kernel   send (group 7)   fill   recv (group 7)   their kernel
//! units      [gemm] [allreduce, its kernel]  [fill] [send, recv, their kernel]
//! ```

/// One thing that we saw being captured.
#[derive(Clone, Copy)]
pub enum Captured {
    /// A call, with the number of its NCCL group or 0.
    Call {
        group: u16,
        is_nccl: bool,
    },
    /// A kernel that NCCL launched.
    NcclKernel,
    /// A kernel that communicates and is not NCCL's. It directly follows the call that stands for it.
    ProvidersKernel,
    OtherKernel,
}

/// The calls and the kernels of one unit, as indices into what was captured.
#[derive(Debug, Default, PartialEq)]
pub struct Unit {
    pub calls: Vec<usize>,
    pub kernels: Vec<usize>,
    pub is_group: bool,
}

/// Returns the units of `captured`, in the order in which the job would have launched them.
pub fn of(captured: impl Iterator<Item = Captured>) -> Vec<Unit> {
    let mut units = Vec::new();
    // A group launches at its end, so it stays here while the job launches kernels of its own inside it.
    let mut open_group: Option<(u16, Unit)> = None;
    // The index in `units` of the latest of NCCL's calls or groups, which owns the kernels that NCCL launches next.
    let mut latest_of_nccl = None;
    let mut follows_providers_call = false;
    for (at, item) in captured.enumerate() {
        let ends_group = |(number, _): &mut (u16, Unit)| match item {
            Captured::Call { group, is_nccl } => is_nccl && group != *number,
            Captured::NcclKernel => true,
            Captured::ProvidersKernel | Captured::OtherKernel => false,
        };
        if let Some((_, group)) = open_group.take_if(ends_group) {
            latest_of_nccl = Some(units.len());
            units.push(group);
        }
        let owner = match item {
            Captured::NcclKernel => latest_of_nccl,
            Captured::ProvidersKernel if follows_providers_call => units.len().checked_sub(1),
            _ => None,
        };
        match (item, owner) {
            (Captured::Call { group: group @ 1.., is_nccl: true }, _) => {
                open_group.get_or_insert((group, Unit { is_group: true, ..Unit::default() })).1.calls.push(at);
            }
            (Captured::Call { is_nccl, .. }, _) => {
                if is_nccl {
                    latest_of_nccl = Some(units.len());
                }
                units.push(Unit { calls: vec![at], ..Unit::default() });
            }
            (_, Some(owner)) => units[owner].kernels.push(at),
            (_, None) => units.push(Unit { kernels: vec![at], ..Unit::default() }),
        }
        follows_providers_call = matches!(item, Captured::Call { is_nccl: false, .. });
    }
    units.extend(open_group.map(|(_, group)| group));
    units
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A digit is a call of NCCL's in that group, `n` NCCL's kernel, `c` another provider's call, `p` its kernel, and
    /// `k` any other kernel.
    fn units(captured: &str) -> String {
        let item = |letter| match letter {
            b'n' => Captured::NcclKernel,
            b'p' => Captured::ProvidersKernel,
            b'k' => Captured::OtherKernel,
            b'c' => Captured::Call { group: 0, is_nccl: false },
            digit => Captured::Call { group: (digit - b'0').into(), is_nccl: true },
        };
        let letters = |unit: Unit| unit.calls.iter().chain(&unit.kernels).map(|at| &captured[*at..=*at]).collect();
        of(captured.bytes().map(item)).into_iter().map(letters).collect::<Vec<String>>().join(" ")
    }

    #[test]
    fn a_call_or_a_group_owns_the_kernels_that_it_launches() {
        assert_eq!(units("k0nk11nn22n0n"), "k 0n k 11nn 22n 0n");
        assert_eq!(units("cpkcp0n"), "cp k cp 0n");
    }

    #[test]
    fn what_is_launched_inside_a_group_comes_before_it() {
        assert_eq!(units("1k1cp1n"), "k cp 111n");
    }

    #[test]
    fn calls_may_lack_a_kernel_and_kernels_a_call() {
        assert_eq!(units("0k112"), "0 k 11 2");
        assert_eq!(units("nkp0np"), "n k p 0n p");
    }
}
