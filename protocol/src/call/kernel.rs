//! Gives a kernel's name in each of the forms that users may know it by.
//!
//! ```text
//! mangled     _ZN4vllm12cross_reduceIfLi8EEEvPT_
//! signature   void vllm::cross_reduce<float, 8>(float*)
//! demangled   vllm::cross_reduce<float, 8>
//! base        cross_reduce
//! ```

use cpp_demangle::{DemangleOptions, Symbol};

use super::families::{Family, KernelArguments, LaunchFacts, qualified_name_of_mangled, without_static_prefix};
use super::pasted::{self, without_templates};

/// The prefixes of the names of NCCL's kernels for collectives, sends and receives, in new and old versions of NCCL.
const NCCL_PREFIXES: [&str; 4] = ["ncclDevKernel", "ncclSymDevKernel", "ncclSymkDevKernel", "ncclKernel"];

/// The names of CUTLASS's wrapper kernels, which only their template arguments tell apart.
const CUTLASS_WRAPPERS: [&str; 3] = ["Kernel", "Kernel2", "device_kernel"];

/// A CUDA kernel's name, both mangled and in three demangled forms.
#[derive(Clone, Debug, PartialEq)]
pub struct KernelName {
    /// The kernel's name as the CUDA driver gives it.
    pub mangled: String,
    /// The kernel's name with its namespaces and template arguments, but without its parameter list.
    pub demangled: String,
    /// The kernel function's own name, without namespaces, template arguments or parameters.
    pub base: String,
    /// The kernel's whole signature, with its return type and parameters, as profilers print it.
    signature: String,
    /// Set if the kernel communicates and is not NCCL's.
    pub family: Option<Family>,
}

impl KernelName {
    /// Demangles a kernel's name. A name that is not a mangled C++ name is kept as it is, in every form. One that the
    /// demangler refuses still gives its namespaces and its base name.
    pub fn new(mangled: &str) -> KernelName {
        let unprefixed = without_static_prefix(mangled);
        let symbol = if unprefixed.starts_with("_Z") { Symbol::new(unprefixed).ok() } else { None };
        let demangle = |options: DemangleOptions| symbol.as_ref()?.demangle_with_options(&options).ok();
        // The demangler fails on some exotic template arguments and parameters, which come after the qualified name.
        let demangled = demangle(DemangleOptions::new().no_params().no_return_type())
            .or_else(|| qualified_name_of_mangled(unprefixed))
            .unwrap_or_else(|| unprefixed.into());
        let signature = demangle(DemangleOptions::new()).unwrap_or_else(|| unprefixed.into());
        let base = base_name(&demangled);
        KernelName { mangled: mangled.into(), family: Family::of(&signature), base, demangled, signature }
    }

    /// Returns this name as that of a kernel which waits for peers on the user's word, unless it is known to already.
    pub fn declared_by_user(self) -> KernelName {
        if self.communicates() {
            self
        } else {
            KernelName { family: Some(Family::of_users_kernel(&self.signature)), ..self }
        }
    }

    /// Whether the kernel is NCCL's, or of another [`Family`] that communicates.
    pub fn communicates(&self) -> bool {
        self.family.is_some() || self.is_nccl()
    }

    /// Reads the size and the like from the `arguments` of one launch of this kernel.
    pub fn read_launch(&self, arguments: &dyn KernelArguments) -> LaunchFacts {
        self.family.map_or_else(LaunchFacts::default, |family| family.read_launch(arguments))
    }

    /// The kernel's name with its namespaces, but without template arguments, as in `vllm::cross_reduce`.
    pub fn qualified(&self) -> String {
        without_templates(&self.demangled)
    }

    #[cfg(test)]
    pub(super) fn signature(&self) -> &str {
        &self.signature
    }

    /// Whether `glob` matches the whole of any form of the kernel's name. Case is ignored.
    pub fn matches(&self, glob: &str) -> bool {
        let glob = wildmatch::WildMatch::new_case_insensitive(glob);
        [&self.base, &self.demangled, &self.signature, &self.mangled].iter().any(|form| glob.matches(form))
    }

    /// Whether `glob` [matches](Self::matches) the kernel, or is its name as a profiler prints it or a user shortens
    /// it: with or without its return type, outer namespaces, template arguments and parameters.
    pub fn matches_as_pasted(&self, glob: &str) -> bool {
        let mut plain_glob = pasted::plain_glob(glob);
        // The demangler gives no template arguments if they are exotic. The glob's are then left out too.
        if !self.demangled.contains('<') && pasted::names_one_function(&plain_glob) {
            plain_glob = without_templates(&plain_glob);
        }
        let plain_glob = wildmatch::WildMatch::new_case_insensitive(&plain_glob);
        let demangled = pasted::plain_name(&self.demangled);
        let matches_form = |form: &str| pasted::with_fewer_namespaces(form).any(|name| plain_glob.matches(name));
        self.matches(glob) || matches_form(&demangled) || matches_form(&without_templates(&demangled))
    }

    /// Returns the name to show for the kernel. That is its base name, except that CUTLASS's wrappers keep their
    /// template arguments, which alone tell them apart.
    pub fn short(&self) -> &str {
        if CUTLASS_WRAPPERS.contains(&self.base.as_str()) { &self.demangled } else { &self.base }
    }

    pub fn is_nccl(&self) -> bool {
        NCCL_PREFIXES.iter().any(|prefix| self.base.starts_with(prefix))
    }
}

/// Strips template arguments and namespaces from a demangled name: `vllm::reduce<float, 8>` gives `reduce`.
fn base_name(demangled: &str) -> String {
    let qualified = without_templates(demangled);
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
    fn a_name_matches_as_each_profiler_prints_it() {
        let name = KernelName::new("_ZN4ours2ns4spinIfLj8ELb1EEEviPKT_");
        for glob in [
            "spin()",
            "ns::spin",
            "ours::ns::spin",
            "spin<float, 8, true>",
            "spin<float,*>",
            "void ours::ns::spin<float, 8u, true>(int, float const*)",
            "void ours::ns::spin<float, (unsigned int)8, (bool)1>(int, const T1 *)",
            "void ns::spin<float, 8, 1>(int, const T1 *)",
            "void ours::ns::spin<float, 8u, true>(int, fl...",
        ] {
            assert!(name.matches_as_pasted(glob), "{glob}");
        }
        for glob in
            ["spin<half, 8, true>", "spin<float, 16, true>", "s::spin", "other::spin", "ns", "spi()", "s*(char)"]
        {
            assert!(!name.matches_as_pasted(glob), "{glob}");
        }
        let hidden = KernelName::new("_ZN12_GLOBAL__N_14spinIfEEvPT_");
        for glob in
            ["spin<float>", "void <unnamed>::spin<float>(T1 *)", "void (anonymous namespace)::spin<float>(float*)"]
        {
            assert!(hidden.matches_as_pasted(glob), "{glob}");
        }
    }

    #[test]
    fn a_pasted_name_is_not_found_among_template_arguments_and_never_widens_to_every_kernel() {
        assert!(!KernelName::new("_Z4gemmIN2ns4spinEEvv").matches_as_pasted("spin*"));
        assert!(!KernelName::new("gemm").matches_as_pasted("*<float>"));
        assert!(!KernelName::new("gemm").matches_as_pasted("*e*<float>"));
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
