//! The table of the kernels that communicate and are not NCCL's. `docs/reference/providers.md` lists them for users,
//! with the versions whose source each row was checked against.
//!
//! A row gives its kernels' op, how much they compute, their names, and the [layouts](super::layout) of their
//! declaration. The op says whom a kernel waits for, since reports match a kernel's Nth launch across ranks and take
//! the shortest duration for the transfer:
//!
//! | The kernel | Its op |
//! |---|---|
//! | Is launched by all ranks, and waits for all | Its operation, `Barrier`, or `Collective` if that is unknown |
//! | Is launched by all ranks, and has a root | `Broadcast` or `Reduce` |
//! | Reads or writes peers' memory, and leaves the waiting to another kernel | `PutSignal` |
//! | Only sets a peer's flag | `Signal` |
//! | Waits for one peer, or for data that earlier kernels or copies have sent | `WaitSignal` |

use super::facts::Computing::{Little, Mostly, Nothing};
use super::layout::Parameter::{self, Any, Int, Long, Pointer, Rest, Struct};
use super::layout::Role::{Count, Member, Ranks, RowLength, Unused};
use super::layout::TemplateParameter::{AndMore, ElementType, Others, RankCount};
use super::layout::Unit::{Bytes, BytesPerRank, Elements, NoSize};
use super::layout::{Layout, layout};
use super::row::{Row, Section, row};
use crate::call::op::Op::{
    AllGather, AllReduce, AllToAll, Barrier, Broadcast, Collective, PutSignal, Reduce, ReduceScatter, Signal,
    WaitSignal,
};
use crate::call::provider::Provider;

pub const TABLE: &[&[Section]] = &[
    TORCH,
    VLLM,
    SGLANG,
    FLASHINFER,
    TENSORRT_LLM,
    DEEP_EP,
    DEEP_GEMM,
    PPLX,
    NCCL_EP,
    NVSHMEM,
    MSCCLPP,
    TRANSFORMER_ENGINE,
    XLA,
];

// PyTorch's symmetric memory. Its all-reduces have -1 for the number of ranks in their template unless it is 2, 4 or 8.

#[rustfmt::skip]
const TORCH_TWO_SHOT: &[Layout] = &[layout(&[ElementType, Others(1), RankCount, AndMore], Elements,
    &[Pointer, Pointer, Long(Unused), Long(Count), Pointer, Long(Member), Long(Ranks), Long(Unused)])];

const TORCH_SIGNAL: &[Layout] =
    &[layout(&[], NoSize, &[Pointer, Int(Unused), Int(Unused), Int(Member), Int(Ranks), Long(Unused)])];

#[rustfmt::skip]
const TORCH: &[Section] = &[
    Section { provider: Provider::Torch, namespaces: &[""], rows: &[
        row(AllReduce, Nothing, &["one_shot_all_reduce_kernel"], &[
            layout(&[ElementType, Others(1), RankCount], Elements,
                &[Pointer, Pointer, Pointer, Long(Unused), Long(Count), Pointer, Long(Member), Long(Ranks)])]),
        row(ReduceScatter, Nothing, &["two_shot_all_reduce_kernel"], TORCH_TWO_SHOT).if_template_argument(3, 1),
        row(AllReduce, Nothing, &["two_shot_all_reduce_kernel"], TORCH_TWO_SHOT),
        row(AllReduce, Nothing, &["two_shot_all_reduce_kernel_inplace"], &[
            layout(&[ElementType, Others(1), RankCount], Elements,
                &[Pointer, Long(Unused), Long(Count), Pointer, Long(Member), Long(Ranks)])]),
        row(AllReduce, Nothing, &["multimem_all_reduce_kernel"], &[
            layout(&[ElementType, Others(1)], Elements, &[Pointer, Long(Count), Pointer, Long(Member), Long(Ranks)])]),
        // An all-reduce launches the newer of these with each rank as its own root. A reduce launches it with one
        // root, but waits for all ranks just the same.
        row(AllReduce, Nothing, &["multimem_one_shot_reduce_kernel", "multimem_one_shot_all_reduce_kernel"], &[
            layout(&[ElementType, Others(1)], Elements,
                &[Pointer, Pointer, Long(Count), Pointer, Long(Member), Long(Ranks), Long(Unused)]),
            layout(&[ElementType, Others(1)], Elements,
                &[Pointer, Pointer, Long(Count), Pointer, Long(Member), Long(Ranks)])]),
        row(AllGather, Nothing, &["multimem_all_gather_kernel"], &[
            layout(&[Others(1)], BytesPerRank(1),
                &[Pointer, Pointer, Long(Count), Pointer, Long(Member), Long(Ranks)])]),
    ]},
    Section { provider: Provider::Torch, namespaces: &["c10d::symmetric_memory"], rows: &[
        row(Barrier, Nothing, &["barrier_kernel"], &[
            layout(&[], NoSize, &[Pointer, Int(Unused), Int(Member), Int(Ranks), Long(Unused)])]),
        row(Barrier, Nothing, &["multimem_barrier_kernel"], &[
            layout(&[], NoSize, &[Pointer, Pointer, Int(Unused), Int(Member), Int(Ranks), Long(Unused)])]),
        row(Signal, Nothing, &["put_signal_kernel"], TORCH_SIGNAL),
        row(WaitSignal, Nothing, &["wait_signal_kernel"], TORCH_SIGNAL),
    ]},
    Section { provider: Provider::Torch, namespaces: &["cutlass"], rows: &[
        // The GEMM of async tensor parallelism waits for each chunk of its input, which copy engines gather.
        row(WaitSignal, Mostly, &["device_kernel"], &[]).if_it_mentions("PersistentAsyncInputScheduler"),
    ]},
    Section { provider: Provider::Torch, namespaces: &["c10d::nvshmem_extension"], rows: &[
        // An all-to-all is two kernels. The first exchanges the sizes and ends with a barrier, and the second fetches.
        row(AllToAll, Nothing, &["exchangeSplitAndOffset", "exchangeSplitAndOffset_2d"], &[]),
        row(PutSignal, Nothing, &["allToAllV", "allToAllV_2d"], &[]),
        row(Reduce, Nothing, &["tile_reduce_kernel"], &[layout(&[ElementType], NoSize, &[Any(6)])]),
    ]},
    Section { provider: Provider::Torch, namespaces: &["c10d::nccl_extension"], rows: &[
        // These two have their ranks in an `ncclDevComm`, whose layout depends on NCCL's version.
        row(AllToAll, Nothing, &["all_to_all_lsa_kernel"], &[]),
        row(ReduceScatter, Nothing, &["reduce_scatter_offset_kernel"], &[
            layout(&[ElementType, Others(1)], NoSize, &[Any(6)])]),
        row(PutSignal, Nothing, &["lsa_put_kernel", "lsa_get_kernel"], &[
            layout(&[], Bytes(1), &[Pointer, Int(Unused), Long(Unused), Pointer, Long(Count)])]),
        row(PutSignal, Nothing, &["lsa_put_signal_kernel"], &[
            layout(&[], Bytes(1), &[Pointer, Pointer, Int(Unused), Long(Unused), Pointer, Long(Count), Any(2)])]),
        row(WaitSignal, Nothing, &["nccl_wait_for_signal_kernel"], &[]),
    ]},
];

// vLLM. SGLang has a copy of its all-reduce, and FlashInfer has one that keeps the namespace `vllm`.

const CROSS_DEVICE_PARAMETERS: &[Parameter] = &[Pointer, Any(1), Pointer, Pointer, Int(Member), Int(Count)];
const CROSS_DEVICE_REDUCE: &[Layout] = &[layout(&[ElementType, RankCount], Bytes(16), CROSS_DEVICE_PARAMETERS)];

#[rustfmt::skip]
const VLLM: &[Section] = &[
    Section { provider: Provider::Vllm, namespaces: &["vllm"], rows: &[
        row(AllReduce, Nothing, &["cross_device_reduce_1stage", "cross_device_reduce_2stage"], CROSS_DEVICE_REDUCE),
        row(AllGather, Nothing, &["cross_device_all_gather"], &[
            layout(&[RankCount], BytesPerRank(16), CROSS_DEVICE_PARAMETERS)]),
        row(ReduceScatter, Nothing, &["cross_device_reduce_scatter"], &[
            layout(&[ElementType, RankCount], BytesPerRank(16), CROSS_DEVICE_PARAMETERS)]),
        row(AllGather, Nothing, &["mnnvl_lamport_all_gather"], &[
            layout(&[ElementType, RankCount], BytesPerRank(16), &[Any(5), Int(Member), Int(Count), Int(Unused)])]),
        row(ReduceScatter, Nothing, &["mnnvl_lamport_reduce_scatter_kernel"], &[
            layout(&[ElementType, RankCount], BytesPerRank(16), &[Any(4), Int(Member), Int(Count), Int(Unused)])]),
        // This reduce-scatter waits for nobody. It runs between two launches of the barrier below.
        row(PutSignal, Nothing, &["mnnvl_multimem_reduce_scatter_kernel"], &[
            layout(&[ElementType, RankCount], BytesPerRank(16), &[Pointer, Pointer, Int(Member), Int(Count)])]),
        row(Barrier, Nothing, &["mnnvl_multimem_barrier_kernel"], &[
            layout(&[Others(1), RankCount], NoSize, &[Pointer, Pointer, Int(Member)])]),
    ]},
];

// SGLang.

const SGLANG_NVLINK_PUSH: &[Layout] = &[layout(
    &[ElementType, Others(2), RankCount, Others(1)],
    NoSize,
    &[Struct("NVLinkCommPushParams", &[(28, Int(Member))])],
)];
const SGLANG_NVLINK_PULL: &[Layout] = &[layout(
    &[ElementType, Others(4)],
    NoSize,
    &[Struct("NVLinkCommPullParams", &[(64, Int(Member)), (68, Int(Ranks))])],
)];

#[rustfmt::skip]
const SGLANG: &[Section] = &[
    Section { provider: Provider::Sglang, namespaces: &["sglang"], rows: &[
        row(AllReduce, Nothing, &["cross_device_reduce_1stage", "cross_device_reduce_2stage"], CROSS_DEVICE_REDUCE),
        row(AllReduce, Nothing, &["all_reduce_1shot_push_kernel", "all_reduce_2shot_push_kernel"], &[
            layout(&[ElementType, RankCount, Others(1)], Bytes(16),
                &[Struct("AllReducePushParams", &[(16, Int(Count)), (20, Int(Member))])])]),
        row(AllReduce, Nothing, &["all_reduce_1shot_pull_kernel", "all_reduce_2shot_pull_kernel"], &[
            layout(&[Others(1), ElementType, RankCount, Others(1)], Bytes(16),
                &[Struct("AllReducePullParams", &[(8, Int(Count)), (12, Int(Member))])])]),
        row(AllReduce, Little, &["all_reduce_rmsnorm_1shot_push_kernel", "all_reduce_rmsnorm_2shot_push_kernel"], &[
            layout(&[ElementType, RankCount, AndMore], Bytes(16),
                &[Struct("AllReduceRMSNormParams", &[(40, Int(Count)), (44, Int(Count)), (52, Int(Member))])])]),
        // A template argument chooses the operation. The ranks' shares may differ, so one rank's gives no size.
        row(ReduceScatter, Nothing, &["nvlink_push_kernel"], SGLANG_NVLINK_PUSH).if_template_argument(2, 1),
        row(AllGather, Nothing, &["nvlink_push_kernel"], SGLANG_NVLINK_PUSH).if_template_argument(2, 2),
        row(AllReduce, Nothing, &["nvlink_push_kernel"], SGLANG_NVLINK_PUSH).if_template_argument(2, 3),
        row(ReduceScatter, Nothing, &["nvlink_pull_kernel"], SGLANG_NVLINK_PULL).if_template_argument(2, 1),
        row(AllGather, Nothing, &["nvlink_pull_kernel"], SGLANG_NVLINK_PULL).if_template_argument(2, 2),
        row(AllReduce, Nothing, &["nvlink_pull_kernel"], SGLANG_NVLINK_PULL).if_template_argument(2, 3),
        row(Collective, Nothing, &["nvlink_push_kernel", "nvlink_pull_kernel"], &[]),
    ]},
    // The structs of these two start with the parameters of what is fused, so their offsets vary.
    Section { provider: Provider::Sglang, namespaces: &["sglang::device::distributed::push"], rows: &[
        row(AllReduce, Little, &["fused_all_reduce_1shot", "fused_all_reduce_2shot"], &[
            layout(&[RankCount, Others(8)], NoSize, &[Struct("PushParams", &[])])]),
    ]},
    Section { provider: Provider::Sglang, namespaces: &["sglang::device::distributed::pull"], rows: &[
        row(AllReduce, Little, &["fused_all_reduce_pull"], &[]),
    ]},
    // SGLang 0.5 has its all-reduces in an anonymous namespace.
    Section { provider: Provider::Sglang, namespaces: &[""], rows: &[
        row(AllReduce, Nothing, &["all_reduce_one_shot_push_kernel"], &[
            layout(&[ElementType, RankCount, Others(1)], Elements,
                &[Struct("AllReducePushData", &[(80, Int(Member)), (84, Int(Count))]), Struct("PushController", &[])]),
        ]).if_parameters_fit(),
        row(AllReduce, Nothing, &["all_reduce_one_shot_kernel", "all_reduce_two_shot_kernel"], &[
            layout(&[ElementType, RankCount, Others(1)], Elements, &[
                Pointer,
                Struct("AllReduceParams", &[(8, Int(Member)), (12, Int(Count))]),
                Struct("PullController", &[]),
            ]),
        ]).if_parameters_fit(),
    ]},
];

// FlashInfer, and TensorRT-LLM from which it has copied these kernels.

const MNNVL_STRUCT: &[Parameter] =
    &[Struct("AllReduceKernelParams", &[(64, Int(Ranks)), (68, Int(Member)), (72, Int(Count)), (76, Int(Count))])];
const MNNVL_ONE_SHOT: &[Layout] = &[
    layout(&[RankCount, ElementType, AndMore], Elements, MNNVL_STRUCT),
    layout(
        &[RankCount, ElementType, AndMore],
        Elements,
        &[Any(7), Int(Count), Int(Count), Any(1), Int(Member), Pointer],
    ),
];
const MNNVL_TWO_SHOT: &[Layout] = &[
    layout(&[RankCount, ElementType, AndMore], Elements, MNNVL_STRUCT),
    layout(
        &[RankCount, ElementType, AndMore],
        Elements,
        &[Any(4), Int(Count), Int(Count), Int(Member), Pointer, Any(1)],
    ),
];

const FLASHINFER_FUSION_STRUCT: Parameter =
    Struct("AllReduceFusionParams", &[(0, Int(Ranks)), (4, Int(Member)), (8, Int(Count)), (12, Int(RowLength))]);
const FLASHINFER_FUSION: &[Layout] =
    &[layout(&[Others(1), ElementType, RankCount, AndMore], Elements, &[FLASHINFER_FUSION_STRUCT, Rest])];

/// TensorRT-LLM's struct has the element type before the count, which FlashInfer's copy has dropped.
const TENSORRT_FUSION_STRUCT: Parameter =
    Struct("AllReduceFusionParams", &[(0, Int(Ranks)), (4, Int(Member)), (12, Int(Count)), (16, Int(RowLength))]);
const TENSORRT_FUSION: &[Layout] =
    &[layout(&[Others(1), ElementType, RankCount, AndMore], Elements, &[TENSORRT_FUSION_STRUCT, Rest])];

const FLASHINFER_OLD_STRUCT: &[Parameter] =
    &[Struct("AllReduceParams", &[(0, Long(Count)), (32, Long(Ranks)), (40, Long(Member))])];
const FLASHINFER_OLD: &[Layout] = &[layout(&[ElementType, RankCount, AndMore], Elements, FLASHINFER_OLD_STRUCT)];

const FUSION_NAMES: &[&str] = &["allreduce_fusion_kernel_oneshot_lamport", "allreduce_fusion_kernel_twoshot_sync"];
const MOE_FUSION_NAMES: &[&str] =
    &["moereduce_allreduce_fusion_kernel_oneshot_lamport", "moefinalize_allreduce_fusion_kernel_oneshot_lamport"];
const OLD_NAMES: &[&str] = &["oneShotAllReduceKernel", "twoShotAllReduceKernel"];
const OLD_NORM_NAMES: &[&str] = &["one_shot_all_reduce_norm_kernel", "one_shot_prenorm_all_reduce_norm_kernel"];

#[rustfmt::skip]
const MNNVL_ROWS: &[Row] = &[
    // The third template argument says whether a norm is fused.
    row(AllReduce, Nothing, &["oneshotAllreduceFusionKernel"], MNNVL_ONE_SHOT).if_template_argument(2, 0),
    row(AllReduce, Little, &["oneshotAllreduceFusionKernel"], MNNVL_ONE_SHOT),
    row(AllReduce, Nothing, &["twoshotAllreduceKernel"], MNNVL_TWO_SHOT),
    // This norm follows the two-shot kernel, and waits for the sums that the peers' two-shot kernels have sent.
    row(WaitSignal, Little, &["rmsNormLamport"], &[layout(&[ElementType, AndMore], NoSize, MNNVL_STRUCT)]),
];

#[rustfmt::skip]
const FLASHINFER: &[Section] = &[
    Section { provider: Provider::FlashInfer, namespaces: &["flashinfer::trtllm_mnnvl_allreduce"], rows: MNNVL_ROWS },
    Section { provider: Provider::FlashInfer, namespaces: &["flashinfer::trtllm_allreduce_fusion"], rows: &[
        // The first template argument says what is fused. Pattern 0 is a plain all-reduce.
        row(AllReduce, Nothing, FUSION_NAMES, FLASHINFER_FUSION).if_template_argument(0, 0),
        row(AllReduce, Little, FUSION_NAMES, FLASHINFER_FUSION),
    ]},
    Section { provider: Provider::FlashInfer, namespaces: &["flashinfer::trtllm_moe_allreduce_fusion"], rows: &[
        row(AllReduce, Little, MOE_FUSION_NAMES, &[
            layout(&[ElementType, RankCount, AndMore], Elements, &[FLASHINFER_FUSION_STRUCT])]),
    ]},
    Section { provider: Provider::FlashInfer, namespaces: &["flashinfer::allreduce_fusion_ws2"], rows: &[
        row(AllReduce, Little, &["ar_rmsnorm_ws2_kernel"], &[]),
    ]},
    Section { provider: Provider::FlashInfer, namespaces: &["flashinfer::trtllm_allreduce"], rows: &[
        row(AllReduce, Nothing, OLD_NAMES, FLASHINFER_OLD),
    ]},
    Section { provider: Provider::FlashInfer, namespaces: &["flashinfer::trtllm_allreduce::reduce_fusion"], rows: &[
        row(AllReduce, Little, OLD_NORM_NAMES, FLASHINFER_OLD),
        row(AllReduce, Little, &["lamport_style_one_shot_all_reduce_norm_kernel"], &[
            layout(&[Others(1), ElementType, RankCount, AndMore], Elements, FLASHINFER_OLD_STRUCT)]),
    ]},
    Section {
        provider: Provider::FlashInfer,
        namespaces: &["flashinfer::trtllm_alltoall", "flashinfer::nvlink_two_sided"],
        rows: &[row(AllToAll, Nothing, &["moeAllToAllKernel"], &[
            layout(&[], NoSize, &[Struct("MoeEpWorldInfo", &[(0, Int(Ranks)), (4, Int(Member))]), Any(4)])])],
    },
    Section { provider: Provider::FlashInfer, namespaces: &["flashinfer::moe_alltoall_sentinel"], rows: &[
        row(AllToAll, Nothing, &["moeA2ASentinelDispatchKernel"], &[]),
        row(AllToAll, Little, &["moeA2ASentinelCombineKernel"], &[]),
    ]},
];

#[rustfmt::skip]
const TENSORRT_LLM: &[Section] = &[
    Section { provider: Provider::TensorRtLlm, namespaces: &["tensorrt_llm::kernels::mnnvl"], rows: MNNVL_ROWS },
    Section { provider: Provider::TensorRtLlm, namespaces: &["tensorrt_llm::kernels::ar_fusion"], rows: &[
        row(AllReduce, Nothing, FUSION_NAMES, TENSORRT_FUSION).if_template_argument(0, 0),
        row(AllReduce, Little, FUSION_NAMES, TENSORRT_FUSION),
    ]},
    Section { provider: Provider::TensorRtLlm, namespaces: &["tensorrt_llm::kernels::ar_fusion::moe"], rows: &[
        row(AllReduce, Little, MOE_FUSION_NAMES, &[
            layout(&[ElementType, RankCount, AndMore], Elements, &[TENSORRT_FUSION_STRUCT])]),
    ]},
    Section { provider: Provider::TensorRtLlm, namespaces: &["tensorrt_llm::kernels"], rows: &[
        row(AllReduce, Nothing, OLD_NAMES, &[
            layout(&[ElementType, RankCount, AndMore], NoSize, &[Struct("AllReduceParams", &[])])]),
    ]},
    Section { provider: Provider::TensorRtLlm, namespaces: &["tensorrt_llm::kernels::reduce_fusion"], rows: &[
        row(AllReduce, Little, &["*_all_reduce_norm_kernel"], &[]),
    ]},
    // FlashInfer's copies of these kernels keep TensorRT-LLM's namespaces.
    Section {
        provider: Provider::TensorRtLlm,
        namespaces: &["tensorrt_llm::kernels::moe_comm", "tensorrt_llm::kernels::moe_alltoall"],
        rows: &[
            row(AllToAll, Nothing, &["moeA2ADispatchKernel", "moeA2ADispatchKernel_Cft"], &[
                layout(&[AndMore], NoSize, &[Any(5), Int(Member), Int(Ranks), Any(1)]),
                layout(&[AndMore], NoSize, &[Any(5), Int(Member), Int(Ranks), Any(2)]),
                layout(&[AndMore], NoSize, &[Any(5), Int(Member), Int(Ranks), Any(3)])]),
            row(AllToAll, Little, &["moeA2ACombineKernel", "moeA2ACombineKernel_Cft"], &[
                layout(&[ElementType, AndMore], NoSize, &[Any(4), Int(Member), Int(Ranks)]),
                layout(&[ElementType, AndMore], NoSize, &[Any(4), Int(Member), Int(Ranks), Any(1)]),
                layout(&[ElementType, AndMore], NoSize, &[Any(5), Int(Member), Int(Ranks), Any(2)])]),
            row(PutSignal, Nothing, &["moeA2ACombinePushKernel_Cft"], &[]),
        ],
    },
    Section { provider: Provider::TensorRtLlm, namespaces: &["tensorrt_llm::kernels::fused_moe_impl"], rows: &[
        row(AllToAll, Nothing, &["moeAllToAllKernel"], &[]),
    ]},
    Section { provider: Provider::TensorRtLlm, namespaces: &["tensorrt_llm::kernels::ub"], rows: &[
        row(AllReduce, Nothing, USERBUFFERS_ALL_REDUCE_NAMES, &[
            layout(&[ElementType, RankCount, AndMore], Bytes(16),
                &[Any(3), Int(Member), Int(Unused), Long(Unused), Int(Count), Pointer, Rest])]),
        // These fuse a norm, and some a quantisation. Their parameters differ after the rank.
        row(AllReduce, Little, &["userbuffers_fp16_sum_gpu_mc_rmsnorm*", "userbuffers_fp16_sum_inplace_gpu_mc_*"], &[
            layout(&[ElementType, AndMore], NoSize, &[Any(3), Int(Member), Rest])]),
    ]},
];

// Exchanges of tokens between experts. The routing decides their bytes on the GPU, so no argument tells a size.

#[rustfmt::skip]
const DEEP_EP: &[Section] = &[
    Section { provider: Provider::DeepEp, namespaces: &["deep_ep::intranode", "deep_ep::legacy::intranode"], rows: &[
        row(Barrier, Nothing, &["barrier"], &[layout(&[RankCount], NoSize, &[Pointer, Int(Member)])]),
        row(AllToAll, Nothing, &["notify_dispatch", "cached_notify_dispatch", "cached_notify_combine"], &[
            layout(&[RankCount], NoSize, &[Any(13), Pointer, Int(Member)]),
            layout(&[RankCount], NoSize, &[Any(3), Pointer, Int(Member)]),
            layout(&[RankCount], NoSize, &[Any(5), Pointer, Int(Member)])]),
        row(AllToAll, Nothing, &["dispatch"], &[
            layout(&[RankCount, Others(2)], NoSize, &[Any(21), Pointer, Int(Member), Any(2)])]),
        row(AllToAll, Little, &["combine"], &[
            layout(&[ElementType, RankCount, Others(2)], NoSize, &[Any(14), Pointer, Int(Member), Any(2)])]),
    ]},
    Section { provider: Provider::DeepEp, namespaces: &["deep_ep::internode", "deep_ep::legacy::internode"], rows: &[
        row(AllToAll, Nothing, &["notify_dispatch"], &[
            layout(&[AndMore], NoSize, &[Pointer, Pointer, Int(Ranks), Any(20), Pointer, Int(Member), Any(1)]),
            layout(&[AndMore], NoSize, &[Pointer, Pointer, Int(Ranks), Any(19), Pointer, Int(Member), Any(1)])]),
        row(AllToAll, Nothing, &["cached_notify"], &[
            layout(&[AndMore], NoSize, &[Any(12), Pointer, Int(Member), Int(Ranks), Any(2)])]),
        row(AllToAll, Nothing, &["dispatch"], &[
            layout(&[AndMore], NoSize, &[Any(29), Pointer, Any(2), Int(Member), Int(Ranks)]),
            layout(&[AndMore], NoSize, &[Any(28), Pointer, Any(2), Int(Member), Int(Ranks)])]),
        row(AllToAll, Little, &["combine"], &[
            layout(&[AndMore], NoSize, &[Any(20), Pointer, Any(2), Int(Member), Int(Ranks)])]),
    ]},
    // An argument can split each of these into a launch that only sends and one that only receives. All ranks split
    // alike, so their Nth launches still belong together.
    Section {
        provider: Provider::DeepEp,
        namespaces: &["deep_ep::internode_ll", "deep_ep::legacy::internode_ll"],
        rows: &[
            row(AllToAll, Little, &["dispatch"], &[
                layout(&[AndMore], NoSize, &[Any(15), Pointer, Any(5), Int(Member), Int(Ranks), Any(4)]),
                layout(&[AndMore], NoSize, &[Any(14), Pointer, Any(5), Int(Member), Int(Ranks), Any(4)])]),
            row(AllToAll, Little, &["combine"], &[
                layout(&[AndMore], NoSize, &[Any(13), Pointer, Any(5), Int(Member), Int(Ranks), Any(4)]),
                layout(&[AndMore], NoSize, &[Any(12), Pointer, Any(5), Int(Member), Int(Ranks), Any(4)])]),
        ],
    },
    Section { provider: Provider::DeepEp, namespaces: &["deep_ep::elastic"], rows: &[
        row(AllToAll, Nothing, &["dispatch_impl"], &[
            layout(&[Others(6), RankCount, Others(12)], NoSize, &[Any(17), Pointer, Int(Member)])]),
        row(AllToAll, Little, &["combine_impl"], &[
            layout(&[Others(5), RankCount, Others(11)], NoSize, &[Any(7), Pointer, Int(Member), Any(1)])]),
        row(AllToAll, Nothing, &["hybrid_dispatch_impl"], &[
            layout(&[Others(6), RankCount, RankCount, Others(19)], NoSize, &[Any(21)])]),
        row(AllToAll, Little, &["hybrid_combine_impl"], &[
            layout(&[Others(5), RankCount, RankCount, Others(19)], NoSize, &[Any(13)])]),
        row(Barrier, Nothing, &["barrier_impl"], &[
            layout(&[Others(3), RankCount, RankCount, Others(2)], NoSize, &[Any(5)])]),
        row(PutSignal, Nothing, &["pp_send_impl"], DEEP_EP_PIPELINE),
        row(WaitSignal, Nothing, &["pp_recv_impl"], DEEP_EP_PIPELINE),
        row(PutSignal, Nothing, &["engram_fetch_impl"], &[]),
        row(WaitSignal, Nothing, &["engram_fetch_wait_impl"], &[]),
    ]},
];

const DEEP_EP_PIPELINE: &[Layout] = &[layout(
    &[Others(1), RankCount, Others(2)],
    Bytes(1),
    &[Any(2), Pointer, Long(Count), Pointer, Pointer, Int(Member), Any(3)],
)];

#[rustfmt::skip]
const DEEP_GEMM: &[Section] = &[
    Section { provider: Provider::DeepGemm, namespaces: &["deep_gemm", "deep_gemm::fp8_fp4_ext"], rows: &[
        row(AllToAll, Mostly, &["sm*_mega_moe_impl", "sm*_mega_moe_ext_impl", "sm*_mega_moe_inference_impl"], &[]),
    ]},
];

const PPLX_DISPATCH: &[Layout] = &[
    layout(&[AndMore], NoSize, &[Any(18), Long(Unused), Int(Member), Int(Ranks), Int(Unused), Long(Unused), Any(14)]),
    layout(&[AndMore], NoSize, &[Any(18), Long(Unused), Int(Member), Int(Ranks), Int(Unused), Long(Unused), Any(15)]),
];
const PPLX_COMBINE: &[Layout] = &[layout(
    &[AndMore],
    NoSize,
    &[Any(13), Long(Unused), Int(Member), Int(Ranks), Int(Unused), Long(Unused), Any(11)],
)];

#[rustfmt::skip]
const PPLX: &[Section] = &[
    Section { provider: Provider::Pplx, namespaces: &[""], rows: &[
        row(PutSignal, Nothing, &["a2a_dispatch_send_kernel", "a2a_combine_send_kernel"], &[]),
        row(AllToAll, Nothing, &["a2a_dispatch_recv_kernel"], &[
            layout(&[AndMore], NoSize, &[Any(8), Long(Member), Long(Ranks), Pointer, Any(20)])]),
        row(AllToAll, Little, &["a2a_combine_recv_kernel"], &[
            layout(&[AndMore], NoSize, &[Any(4), Long(Member), Long(Ranks), Long(Unused), Pointer, Any(14)])]),
        // The last template argument of the older kernels says whether a launch receives, and so waits.
        row(PutSignal, Nothing, &["dispatchKernel"], PPLX_DISPATCH).if_parameters_fit().if_template_argument(2, 0),
        row(AllToAll, Nothing, &["dispatchKernel"], PPLX_DISPATCH).if_parameters_fit(),
        row(PutSignal, Nothing, &["combineKernel"], PPLX_COMBINE).if_parameters_fit().if_template_argument(4, 0),
        row(AllToAll, Little, &["combineKernel"], PPLX_COMBINE).if_parameters_fit(),
    ]},
];

#[rustfmt::skip]
const NCCL_EP: &[Section] = &[
    Section { provider: Provider::NcclEp, namespaces: &["nccl_ep::internode_ll"], rows: &[
        row(AllToAll, Little, &["dispatch"], &[
            layout(&[AndMore], NoSize, &[Any(24), Pointer, Any(4), Int(Member), Int(Ranks), Any(9)])]),
        row(AllToAll, Little, &["combine"], &[
            layout(&[AndMore], NoSize, &[Any(17), Pointer, Any(5), Int(Member), Int(Ranks), Any(9)])]),
    ]},
    Section { provider: Provider::NcclEp, namespaces: &[""], rows: &[
        row(AllToAll, Nothing, &["nccl_ep_jit_ht_dispatch_kernel"], &[]),
        row(AllToAll, Little, &["nccl_ep_jit_ht_combine_kernel"], &[]),
    ]},
];

// NVSHMEM. Its kernels name a team only by a handle, so they tell no ranks, and no size that counts all ranks' shares.

const NVSHMEM_SHARES: &[Layout] = &[layout(&[ElementType, AndMore], NoSize, &[Any(5)])];
const NVSHMEM_BUFFER: &[Layout] =
    &[layout(&[ElementType, AndMore], Elements, &[Int(Unused), Pointer, Pointer, Long(Count), Int(Unused), Rest])];

#[rustfmt::skip]
const NVSHMEM: &[Section] = &[
    Section { provider: Provider::Nvshmem, namespaces: &[""], rows: &[
        row(AllReduce, Nothing, &["rdxn_on_stream_kernel"], NVSHMEM_BUFFER),
        row(Broadcast, Nothing, &["broadcast_on_stream_kernel"], NVSHMEM_BUFFER),
        row(AllGather, Nothing, &["fcollect_on_stream_kernel"], NVSHMEM_SHARES),
        row(ReduceScatter, Nothing, &["reducescatter_on_stream_kernel"], NVSHMEM_SHARES),
        row(AllToAll, Nothing, &["alltoall_on_stream_kernel"], NVSHMEM_SHARES),
        row(Barrier, Nothing, &["barrier_on_stream_kernel_threadgroup", "sync_on_stream_kernel_threadgroup"], &[]),
        row(PutSignal, Nothing, &["nvshmemi_proxy_rma_entrypoint*", "nvshmemi_proxy_rma_signal_entrypoint*"], &[]),
        row(Signal, Nothing, &["nvshmemi_signal_op_kernel"], &[]),
        row(WaitSignal, Nothing, &[
            "nvshmemi_*_wait_until_on_stream_kernel",
            "nvshmemi_*_wait_until_all_on_stream_kernel",
            "nvshmemi_*_wait_until_all_vector_on_stream_kernel",
        ], &[]),
    ]},
];

// MSCCL++.

#[rustfmt::skip]
const MSCCLPP: &[Section] = &[
    Section { provider: Provider::Mscclpp, namespaces: &["mscclpp::collective"], rows: &[
        row(AllReduce, Nothing, &["allreduceAllPairs", "allreducePacket"], &[
            layout(&[Others(1), ElementType, AndMore], Elements,
                &[Any(5), Long(Unused), Int(Member), Int(Unused), Int(Ranks), Long(Count), Any(3)])]),
        row(AllReduce, Nothing, &["allreduceFullmesh", "allreduceRsAg", "allreduceRsAgPipeline"], &[
            layout(&[Others(1), ElementType, AndMore], Elements,
                &[Any(6), Int(Member), Int(Unused), Int(Ranks), Long(Count), Rest])]),
        row(AllReduce, Nothing, &["allreduceRsAgZeroCopy"], &[
            layout(&[RankCount, Others(1), ElementType, AndMore], Elements,
                &[Any(6), Int(Member), Int(Ranks), Long(Count)])]),
        row(AllReduce, Nothing, &["allreduceNvlsPacket"], &[
            layout(&[Others(1), ElementType, AndMore], Elements,
                &[Any(3), Pointer, Long(Count), Long(Unused), Int(Member), Int(Ranks), Any(2)])]),
        row(AllReduce, Nothing, &["allreduceNvls"], &[
            layout(&[ElementType, AndMore], Bytes(1), &[Any(4), Long(Unused), Long(Count), Int(Member), Int(Ranks)])]),
        row(AllReduce, Nothing, &["allreduceNvlsBlockPipeline", "allreduceNvlsWarpPipeline"], &[
            layout(&[ElementType, AndMore], Bytes(1),
                &[Any(4), Pointer, Long(Count), Long(Unused), Int(Member), Int(Ranks)])]),
        row(AllGather, Nothing, &["allgatherFullmesh"], &[
            layout(&[AndMore], BytesPerRank(4), &[Any(4), Int(Member), Int(Unused), Int(Ranks), Long(Count)])]),
        row(AllGather, Nothing, &["allgatherFullmesh2"], &[
            layout(&[AndMore], BytesPerRank(4), &[Any(3), Long(Member), Long(Ranks), Long(Unused), Long(Count)])]),
    ]},
    Section { provider: Provider::Mscclpp, namespaces: &["mscclpp"], rows: &[
        // This kernel runs a plan from the GPU's memory, which may be of any operation.
        row(Collective, Nothing, &["executionKernel"], &[
            layout(&[ElementType, AndMore], NoSize, &[Int(Member), Pointer, Rest])]),
    ]},
];

// Transformer Engine's user buffers, which count lines of 16 bytes. The `fp16` in their names covers bfloat16 too.

const USERBUFFERS_ALL_REDUCE_NAMES: &[&str] = &[
    "userbuffers_fp16_sum_inplace_gpu_rr",
    "userbuffers_fp16_sum_inplace_gpu_rw",
    "userbuffers_fp16_sum_inplace_gpu_mc",
];
const USERBUFFERS_PARAMETERS: &[Parameter] = &[Any(3), Int(Member), Int(Unused), Int(Unused), Int(Count), Rest];
const USERBUFFERS_SHARES: &[Layout] = &[layout(&[RankCount, AndMore], BytesPerRank(16), USERBUFFERS_PARAMETERS)];

#[rustfmt::skip]
const TRANSFORMER_ENGINE: &[Section] = &[
    Section { provider: Provider::TransformerEngine, namespaces: &[""], rows: &[
        row(AllReduce, Nothing, USERBUFFERS_ALL_REDUCE_NAMES, &[
            layout(&[RankCount], Bytes(16), USERBUFFERS_PARAMETERS)]),
        row(AllGather, Nothing, &["userbuffers_fp16_sum_inplace_gpu_*_ag"], USERBUFFERS_SHARES),
        // The atomic ones also wait for the chunks of a GEMM, and may count the lines of one chunk only.
        row(ReduceScatter, Nothing, &["userbuffers_fp16_sum_inplace_gpu_rr_rs_oop_*"], &[
            layout(&[RankCount, AndMore], NoSize, USERBUFFERS_PARAMETERS)]).if_it_mentions("atomic"),
        row(ReduceScatter, Nothing,
            &["userbuffers_fp16_sum_inplace_gpu_rr_rs*", "userbuffers_fp16_sum_inplace_gpu_mc_rs*"],
            USERBUFFERS_SHARES),
        // The steps of a ring. They count 0 lines if a copy engine carries the data.
        row(PutSignal, Nothing, &["kuserbuffers_pushsend"], &[layout(&[], Bytes(16), &[Any(4), Int(Count)])]),
        row(WaitSignal, Nothing, &["kuserbuffers_pushsendrecv", "kuserbuffers_pushsendrecv_atomic"], &[
            layout(&[], Bytes(16), &[Any(3), Pointer, Int(Count), Rest])]),
        row(WaitSignal, Nothing, &["kuserbuffers_pullrecv"], &[
            layout(&[], Bytes(16), &[Any(7), Pointer, Int(Count), Any(1)])]),
        row(WaitSignal, Nothing, &["kuserbuffers_pushrecv", "kuserbuffers_pushsendrecv_multiatomic"], &[]),
        row(Signal, Nothing, &["kuserbuffers_pullsend"], &[]),
    ]},
];

// XLA, as in JAX.

#[rustfmt::skip]
const XLA: &[Section] = &[
    Section { provider: Provider::Xla, namespaces: &["stream_executor::gpu"], rows: &[
        // Older versions of this struct have pointers at these offsets, which fail the check of the values.
        row(AllReduce, Nothing, &["AllReduceKernelImpl"], &[
            layout(&[ElementType, AndMore], Elements,
                &[Struct("AllReduceKernelParams", &[(24, Long(Member)), (32, Long(Ranks)), (40, Long(Count))])])]),
        row(Barrier, Nothing, &["MultiGpuBarrierKernelImpl", "MultiGpuBarrierWithNcclKernelImpl"], &[
            layout(&[AndMore], NoSize, &[Long(Member), Long(Ranks), Any(1), Pointer])]),
        row(AllToAll, Nothing, &["RaggedAllToAllDeviceKernelImpl"], &[]),
        // These all-to-alls wait for nobody. They run between two barriers.
        row(PutSignal, Nothing, &["RaggedAllToAllKernelImpl", "RaggedAllToAllWithSymmetricMemoryKernelImpl"], &[]),
    ]},
];
