//! Kernel names, in the forms that people know them by.

use cpp_demangle::{DemangleOptions, Symbol};

/// How the kernels of NCCL's collectives, sends and receives begin, in new and old versions.
const NCCL_PREFIXES: [&str; 4] = ["ncclDevKernel", "ncclSymDevKernel", "ncclSymkDevKernel", "ncclKernel"];

/// A kernel's name.
#[derive(Clone, Debug, PartialEq)]
pub struct KernelName {
    /// As the driver gives it.
    pub mangled: String,
    /// With namespaces and template arguments, and without the parameter list.
    pub demangled: String,
    /// The function's own name, with neither.
    pub base: String,
    /// With the return type and parameters too, as profilers print it.
    signature: String,
}

impl KernelName {
    pub fn new(mangled: &str) -> KernelName {
        let symbol = mangled.starts_with("_Z").then(|| Symbol::new(mangled).ok()).flatten();
        let demangle = |options: DemangleOptions| {
            symbol
                .as_ref()
                .and_then(|symbol| symbol.demangle_with_options(&options).ok())
                .unwrap_or_else(|| mangled.into())
        };
        let demangled = demangle(DemangleOptions::new().no_params().no_return_type());
        KernelName {
            mangled: mangled.into(),
            base: base(&demangled),
            demangled,
            signature: demangle(DemangleOptions::new()),
        }
    }

    /// Whether a glob, which ignores case, matches the whole of any form of the name.
    pub fn matches(&self, glob: &str) -> bool {
        let glob = wildmatch::WildMatch::new_case_insensitive(glob);
        [&self.base, &self.demangled, &self.signature, &self.mangled].iter().any(|form| glob.matches(form))
    }

    /// The base name, unless that is one of CUTLASS's wrappers, which only their template arguments tell apart.
    pub fn short(&self) -> &str {
        if matches!(&*self.base, "Kernel" | "Kernel2" | "device_kernel") { &self.demangled } else { &self.base }
    }

    pub fn is_nccl(&self) -> bool {
        NCCL_PREFIXES.iter().any(|prefix| self.base.starts_with(prefix))
    }
}

fn base(demangled: &str) -> String {
    let mut depth = 0u32;
    let outside_templates = demangled.chars().filter(|c| {
        depth += u32::from(*c == '<');
        let outside = depth == 0;
        depth = depth.saturating_sub(u32::from(*c == '>'));
        outside
    });
    let qualified: String = outside_templates.collect();
    qualified.rsplit("::").next().unwrap_or(&qualified).trim().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_glob_matches_any_whole_form_in_any_case() {
        let name = KernelName::new("_ZN4vllm12cross_reduceIfLi8EEEvPT_");
        assert_eq!((name.base.as_str(), name.demangled.as_str()), ("cross_reduce", "vllm::cross_reduce<float, 8>"));
        for glob in ["cross_reduce", "CROSS*", "vllm::*", "*<float? 8>", "_ZN4vllm*", "void vllm::*(float*)"] {
            assert!(name.matches(glob), "{glob}");
        }
        assert!(!name.matches("cross") && !name.matches("reduce*"));
    }

    #[test]
    fn a_short_name_is_the_functions_own_unless_that_says_nothing() {
        assert_eq!(KernelName::new("_ZN4vllm12cross_reduceIfLi8EEEvPT_").short(), "cross_reduce");
        assert_eq!(KernelName::new("_ZN7cutlass7Kernel2I4gemmEEvT_").short(), "cutlass::Kernel2<gemm>");
    }

    #[test]
    fn nccl_is_known_by_its_kernels_and_a_plain_name_stays() {
        let name =
            KernelName::new("_Z43ncclDevKernel_ReduceScatter_Sum_f32_RING_LL24ncclDevKernelArgsStorageILm4096EE");
        assert_eq!(name.demangled, "ncclDevKernel_ReduceScatter_Sum_f32_RING_LL");
        assert!(KernelName::new("ncclSymDevKernel_AllReduce_AGxLL_R_sum_f32").is_nccl());
        assert!(name.is_nccl() && !KernelName::new("my_ncclKernel").is_nccl());
        assert_eq!(KernelName::new("f").demangled, "f");
    }
}
