//! The one description of every NCCL call that enqueues work.

/// Passes the table of NCCL's operations to the macro `$consumer`, which generates code from its rows.
///
/// A row gives the [`Op`](crate::call::Op) variant, its name in selectors, how its `count` becomes a size, what its
/// integer rank argument means, and the C entry points that perform it. The preloaded library's hooks are built from
/// the entry points, and [`Op`](crate::call::Op) from the rest, so a new collective is one new row.
///
/// An argument's type names its role; the library defines each as a transparent wrapper of the C
/// type. Journals store an operation as its row number, so rows are only ever appended.
#[macro_export]
macro_rules! nccl_operations {
    ($consumer:ident) => {
        $consumer! {
            AllReduce "allreduce" Buffer Nobody {
                ncclAllReduce(send: Ptr, recv: Ptr, count: Count, dtype: Type, op: Operator, comm: Handle, stream: Queue)
                ncclAllReduceConfig(send: Ptr, recv: Ptr, count: Count, dtype: Type, op: Operator, comm: Handle, stream: Queue, config: Ptr)
            }
            AllGather "allgather" PerRank Nobody {
                ncclAllGather(send: Ptr, recv: Ptr, count: Count, dtype: Type, comm: Handle, stream: Queue)
                ncclAllGatherConfig(send: Ptr, recv: Ptr, count: Count, dtype: Type, comm: Handle, stream: Queue, config: Ptr)
            }
            ReduceScatter "reducescatter" PerRank Nobody {
                ncclReduceScatter(send: Ptr, recv: Ptr, count: Count, dtype: Type, op: Operator, comm: Handle, stream: Queue)
                ncclReduceScatterConfig(send: Ptr, recv: Ptr, count: Count, dtype: Type, op: Operator, comm: Handle, stream: Queue, config: Ptr)
            }
            Broadcast "broadcast" Buffer Root {
                ncclBroadcast(send: Ptr, recv: Ptr, count: Count, dtype: Type, root: Peer, comm: Handle, stream: Queue)
                ncclBroadcastConfig(send: Ptr, recv: Ptr, count: Count, dtype: Type, root: Peer, comm: Handle, stream: Queue, config: Ptr)
                ncclBcast(buffer: Ptr, count: Count, dtype: Type, root: Peer, comm: Handle, stream: Queue)
            }
            Reduce "reduce" Buffer Root {
                ncclReduce(send: Ptr, recv: Ptr, count: Count, dtype: Type, op: Operator, root: Peer, comm: Handle, stream: Queue)
                ncclReduceConfig(send: Ptr, recv: Ptr, count: Count, dtype: Type, op: Operator, root: Peer, comm: Handle, stream: Queue, config: Ptr)
            }
            AllToAll "alltoall" PerRank Nobody {
                ncclAlltoAll(send: Ptr, recv: Ptr, count: Count, dtype: Type, comm: Handle, stream: Queue)
                ncclAlltoAllConfig(send: Ptr, recv: Ptr, count: Count, dtype: Type, comm: Handle, stream: Queue, config: Ptr)
            }
            Gather "gather" PerRank Root {
                ncclGather(send: Ptr, recv: Ptr, count: Count, dtype: Type, root: Peer, comm: Handle, stream: Queue)
                ncclGatherConfig(send: Ptr, recv: Ptr, count: Count, dtype: Type, root: Peer, comm: Handle, stream: Queue, config: Ptr)
            }
            Scatter "scatter" PerRank Root {
                ncclScatter(send: Ptr, recv: Ptr, count: Count, dtype: Type, root: Peer, comm: Handle, stream: Queue)
                ncclScatterConfig(send: Ptr, recv: Ptr, count: Count, dtype: Type, root: Peer, comm: Handle, stream: Queue, config: Ptr)
            }
            Send "send" Buffer Destination {
                ncclSend(buffer: Ptr, count: Count, dtype: Type, peer: Peer, comm: Handle, stream: Queue)
            }
            Recv "recv" Buffer Source {
                ncclRecv(buffer: Ptr, count: Count, dtype: Type, peer: Peer, comm: Handle, stream: Queue)
            }
            PutSignal "putsignal" Buffer OneSided {
                ncclPutSignal(buffer: Ptr, count: Count, dtype: Type, peer: Peer, window: Ptr, offset: Ptr, signal: Int, context: Int, flags: Int, comm: Handle, stream: Queue)
            }
            Signal "signal" Empty OneSided {
                ncclSignal(peer: Peer, signal: Int, context: Int, flags: Int, comm: Handle, stream: Queue)
            }
            WaitSignal "waitsignal" Empty OneSided {
                ncclWaitSignal(descriptors: Int, list: Ptr, comm: Handle, stream: Queue)
            }
            // This row lists no NCCL function. `alltoallv` is our name for an all-to-all that the job makes as one NCCL
            // group of sends and receives, with all the ranks of a communicator.
            AllToAllV "alltoallv" PerRank Nobody {}
            // Only kernels that are not NCCL's do these two. A `collective` is one whose operation is not known.
            Barrier "barrier" Empty Nobody {}
            Collective "collective" Buffer Nobody {}
        }
    };
}
