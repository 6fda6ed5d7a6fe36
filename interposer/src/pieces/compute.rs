//! Tells which kernels are sure to end by themselves. Any other kernel may be waiting for a peer, whatever its name.

use rangeshim_protocol::KernelName;

/// How the demangled names of kernels begin that only compute: those of ATen, Inductor, cuBLAS, cuDNN and
/// FlashAttention. Kernels that are written by hand in Triton or with CUTLASS are left out, since some of them wait.
const ONLY_COMPUTE: [&str; 22] = [
    "at::native::",
    "at_cuda_detail::",
    "triton_poi_",
    "triton_red_",
    "triton_per_",
    "triton_tem_",
    "triton_for_",
    "nvjet_",
    "ampere_",
    "sm80_xmma_",
    "sm90_xmma_",
    "cutlass::Kernel<cutlass_",
    "cutlass::Kernel2<cutlass_",
    "cublasLt::",
    "gemv2",
    "gemmk1_",
    "internal::gemvx::",
    "cudnn::",
    "cudnn_",
    "fmha_cutlass",
    "pytorch_flash::",
    "flash::",
];

pub fn only_computes(name: &KernelName) -> bool {
    !name.communicates() && ONLY_COMPUTE.iter().any(|start| name.demangled.starts_with(start))
}

/// Whether this kernel shows that even cuBLAS's kernels may wait in its graph. Transformer Engine can make a GEMM spin
/// on counters that its `userbuffers` kernels raise as data arrives.
pub fn may_feed_a_gemm(name: &KernelName) -> bool {
    name.base.contains("userbuffers")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_well_known_libraries_are_trusted_not_to_wait() {
        let trusted = |name| only_computes(&KernelName::new(name));
        assert!(trusted("triton_poi_fused_all_reduce_0") && trusted("nvjet_tst_128x8_64x12_2x1_v_bz_TNT"));
        assert!(trusted("_ZN2at6native29vectorized_elementwise_kernelILi4EEEvi"));
        assert!(!trusted("my_triton_all_reduce") && !trusted("ncclDevKernel_AllReduce_Sum_f32_RING_LL"));
    }
}
