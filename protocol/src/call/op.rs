//! The operations that enqueue work, generated from the table.

use super::dtype::Dtype;
use crate::text::spelling;

/// How a call's `count` becomes the size that nccl-tests would print.
enum SizeRule {
    /// `count` is the whole buffer.
    Buffer,
    /// `count` is one rank's share.
    PerRank,
    /// The call carries no data.
    Empty,
}

/// Whom a call names besides its communicator.
#[derive(PartialEq)]
enum Partner {
    Nobody,
    Root,
    Destination,
    Source,
    OneSided,
}

macro_rules! define_op {
    ($($op:ident $name:literal $size:ident $partner:ident { $($function:ident $arguments:tt)* })*) => {
        /// An NCCL operation that enqueues work.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub enum Op { $($op),* }

        impl Op {
            pub const ALL: &[Op] = &[$(Op::$op),*];

            /// The name in selectors, labels and reports.
            pub const fn name(self) -> &'static str {
                match self { $(Op::$op => $name),* }
            }

            /// The C functions that perform this operation.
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
    /// Bytes as nccl-tests counts them, or `None` for an element type that is newer than this table.
    #[inline(always)]
    pub fn size(self, count: u64, dtype: Option<Dtype>, nranks: u32) -> Option<u64> {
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

    /// The bytes that a ring moves over its busiest link for each byte of the size, which is how
    /// nccl-tests gets from algorithm to bus bandwidth.
    pub fn bus_factor(self, nranks: u32) -> f64 {
        let others = f64::from(nranks.saturating_sub(1)) / f64::from(nranks.max(1));
        match (self.size_rule(), self.waits_for_all()) {
            (SizeRule::PerRank, _) => others,
            // Every rank's whole buffer is first scattered, and then gathered.
            (SizeRule::Buffer, true) => 2.0 * others,
            _ => 1.0,
        }
    }

    /// Whether this is one half of a send and its receive.
    #[inline]
    pub const fn is_point_to_point(self) -> bool {
        matches!(self.partner(), Partner::Destination | Partner::Source)
    }

    /// Whether NCCL chooses an algorithm and a protocol for it. It does the others as sends and receives.
    pub fn has_algorithm(self) -> bool {
        self.reduces() || matches!(self, Op::AllGather | Op::Broadcast)
    }

    /// Whether it combines the members' data, as a gradient's synchronisation does.
    pub fn reduces(self) -> bool {
        matches!(self, Op::AllReduce | Op::ReduceScatter | Op::Reduce)
    }

    /// Reads `all_reduce`, `All-Reduce`, `ncclAllReduce` and the like.
    pub fn parse(text: &str) -> Option<Op> {
        let word = spelling::squash(text);
        let word = match word.strip_prefix("nccl").unwrap_or(&word) {
            "receive" => "recv",
            other => other,
        };
        Op::ALL.iter().copied().find(|op| {
            op.name() == word || op.entry_points().iter().any(|name| name["nccl".len()..].eq_ignore_ascii_case(word))
        })
    }
}

/// How a reducing call combines elements. Journals store these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reduction {
    Sum = 1,
    Prod,
    Max,
    Min,
    Avg,
    /// One that the job has made, whose number may differ between ranks.
    Custom,
}

impl Reduction {
    const ALL: [Reduction; 6] = [Self::Sum, Self::Prod, Self::Max, Self::Min, Self::Avg, Self::Custom];

    /// From an `ncclRedOp_t`.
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
