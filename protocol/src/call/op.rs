//! The NCCL operations that enqueue GPU work, and the rules for each. [`Op`] is generated from the table in `table.rs`.

use super::dtype::Dtype;
use crate::text::spelling;

/// How a call's `count` becomes the size that nccl-tests would print.
enum SizeRule {
    /// The call's `count` is the number of elements in the whole buffer.
    Buffer,
    /// The call's `count` is one rank's share, so the size is that times the number of ranks.
    PerRank,
    /// The call carries no data.
    Empty,
}

/// What the rank argument of an NCCL call means, if the call has one.
#[derive(PartialEq)]
enum Partner {
    /// The call is a collective in which all ranks have the same role, such as an allreduce.
    Nobody,
    /// The call is a collective with a root rank, such as a broadcast.
    Root,
    /// The call is a send, and names the rank that receives.
    Destination,
    /// The call is a receive, and names the rank that sends.
    Source,
    /// The call is one-sided, so no peer makes a matching call.
    OneSided,
}

/// Defines the enum [`Op`] and its lookup methods from the table of NCCL's operations that `nccl_operations!` passes
/// in.
macro_rules! define_op {
    ($($op:ident $name:literal $size:ident $partner:ident { $($function:ident $arguments:tt)* })*) => {
        /// An NCCL operation that enqueues work.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub enum Op { $($op),* }

        impl Op {
            pub const ALL: &[Op] = &[$(Op::$op),*];

            /// Returns the operation's name as it appears in selectors, labels and reports, such as `allreduce`.
            pub const fn name(self) -> &'static str {
                match self { $(Op::$op => $name),* }
            }

            /// Returns the names of NCCL's C functions that perform this operation.
            pub const fn entry_points(self) -> &'static [&'static str] {
                match self { $(Op::$op => &[$(stringify!($function)),*]),* }
            }

            #[inline(always)]
            const fn size_rule(self) -> SizeRule {
                match self { $(Op::$op => SizeRule::$size),* }
            }

            #[inline(always)]
            const fn partner(self) -> Partner {
                match self { $(Op::$op => Partner::$partner),* }
            }
        }
    };
}

crate::nccl_operations!(define_op);

impl Op {
    /// Returns the size in bytes of a call with `count` elements, as nccl-tests counts it. Returns `None` if the
    /// element type is unknown, or the size overflows.
    #[inline(always)]
    pub fn size(self, count: u64, dtype: Option<Dtype>, nranks: u32) -> Option<u64> {
        // NCCL's `count` covers the whole buffer in a call such as an allreduce, but only one rank's share in a call
        // such as an allgather.
        let shares = match self.size_rule() {
            SizeRule::Empty => return Some(0),
            SizeRule::Buffer => 1,
            SizeRule::PerRank => u64::from(nranks),
        };
        count.checked_mul(dtype?.bytes())?.checked_mul(shares)
    }

    /// Whether every rank of the communicator makes this call.
    #[inline(always)]
    pub fn is_collective(self) -> bool {
        matches!(self.partner(), Partner::Nobody | Partner::Root)
    }

    /// Whether no rank can finish this call before every other has begun it.
    pub fn waits_for_all(self) -> bool {
        self.partner() == Partner::Nobody
    }

    /// Returns the factor by which nccl-tests turns this operation's algorithm bandwidth into bus bandwidth. It is the
    /// bytes that a ring of `nranks` moves over its busiest link, for each byte of the call's size.
    pub fn bus_factor(self, nranks: u32) -> f64 {
        let share_of_others = f64::from(nranks.saturating_sub(1)) / f64::from(nranks.max(1));
        // An operation is `PerRank` if NCCL's `count` argument is one rank's share of the data, and `Buffer` if it is
        // all the data. The allreduce is the only `Buffer` operation that `waits_for_all` ranks, since the others have
        // a root or a peer.
        match (self.size_rule(), self.waits_for_all()) {
            // An allgather, a reducescatter and the like move every rank's share once, except the rank's own.
            (SizeRule::PerRank, _) => share_of_others,
            // An allreduce moves the other ranks' shares twice: once to reduce them, and once to gather them.
            (SizeRule::Buffer, true) => 2.0 * share_of_others,
            // A broadcast, a reduce, a send and the like move the whole buffer once.
            _ => 1.0,
        }
    }

    /// Whether this operation is a send or a receive.
    #[inline]
    pub const fn is_point_to_point(self) -> bool {
        matches!(self.partner(), Partner::Destination | Partner::Source)
    }

    /// Whether NCCL chooses an algorithm and a protocol for this operation. NCCL runs other collectives as sends and
    /// receives.
    pub fn has_algorithm(self) -> bool {
        self.reduces() || matches!(self, Op::AllGather | Op::Broadcast)
    }

    /// Whether this operation combines the ranks' data, as the synchronisation of gradients does.
    pub fn reduces(self) -> bool {
        matches!(self, Op::AllReduce | Op::ReduceScatter | Op::Reduce)
    }

    /// Parses an operation's name as users write it: `all_reduce`, `All-Reduce`, `ncclAllReduce` and the like.
    pub fn parse(text: &str) -> Option<Op> {
        // `squash` puts the text in lower case and drops `_`, `-` and spaces.
        let word = spelling::squash(text);
        let word = match word.strip_prefix("nccl").unwrap_or(&word) {
            "receive" => "recv",
            other => other,
        };
        // The name of any NCCL C function that performs the operation is accepted too, so `bcast` finds `ncclBcast`.
        let is_typed_function = |function: &&str| function["nccl".len()..].eq_ignore_ascii_case(word);
        Op::ALL.iter().copied().find(|op| op.name() == word || op.entry_points().iter().any(is_typed_function))
    }
}

/// How a reducing call combines elements. Journals store the variants' numbers, so those must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reduction {
    Sum = 1,
    Prod,
    Max,
    Min,
    Avg,
    /// A reduction operator that the job has created. Its `ncclRedOp_t` value may differ between ranks, so that is not
    /// kept.
    Custom,
}

impl Reduction {
    const ALL: [Reduction; 6] = [Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg, Self::Custom];

    /// Converts an `ncclRedOp_t`. Any value that is not one of NCCL's built-in operators counts as custom.
    #[inline(always)]
    pub fn from_nccl(code: i32) -> Reduction {
        match code {
            0 => Reduction::Sum,
            1 => Reduction::Prod,
            2 => Reduction::Max,
            3 => Reduction::Min,
            4 => Reduction::Avg,
            _ => Reduction::Custom,
        }
    }

    /// Converts the number that a journal stores for a reduction. Returns `None` for 0 and for unknown numbers.
    pub(crate) fn from_code(code: u8) -> Option<Reduction> {
        Reduction::ALL.get(usize::from(code).checked_sub(1)?).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_follow_nccl_tests() {
        let size = |op: Op| op.size(1000, Dtype::parse("bf16"), 8);
        for op in [Op::AllReduce, Op::Broadcast, Op::Reduce, Op::Send, Op::Recv, Op::PutSignal] {
            assert_eq!(size(op), Some(2000), "{op:?}");
        }
        for op in [Op::AllGather, Op::ReduceScatter, Op::AllToAll, Op::Gather, Op::Scatter] {
            assert_eq!(size(op), Some(16000), "{op:?}");
        }
        assert_eq!(Op::Signal.size(0, None, 8), Some(0));
    }

    #[test]
    fn an_unknown_type_or_an_absurd_count_has_no_size() {
        assert_eq!(Op::AllReduce.size(4, None, 2), None);
        assert_eq!(Op::AllGather.size(u64::MAX, Dtype::parse("int8"), 2), None);
    }

    #[test]
    fn journal_codes_never_move() {
        let names: Vec<_> = Op::ALL.iter().take(13).map(|op| op.name()).collect();
        assert_eq!(
            names.join(" "),
            "allreduce allgather reducescatter broadcast reduce alltoall gather scatter send recv \
             putsignal signal waitsignal"
        );
    }
}
