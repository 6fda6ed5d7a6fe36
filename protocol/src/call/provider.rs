//! Says whose kernel carries an operation: NCCL's, or that of another library with kernels that wait for peers.
//!
//! Such a library's kernels name no communicator. A rank therefore records each of them on an *implied communicator*,
//! which stands for the ranks that the kernel waits for. There is one for each kernel, and its launches are numbered in
//! order, as a real communicator's collectives are. Which ranks are its members is decided later, by the analysis.

/// Defines [`Provider`] with the name of each variant.
macro_rules! providers {
    ($($variant:ident $name:literal,)*) => {
        /// The library whose kernel carries an operation. Journals store the variants' numbers, so new ones go last.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Provider { $($variant),* }

        impl Provider {
            pub const ALL: &[Provider] = &[$(Provider::$variant),*];

            /// Returns the provider's name as it appears in selectors and reports, such as `vllm`.
            pub const fn name(self) -> &'static str {
                match self { $(Provider::$variant => $name),* }
            }
        }
    };
}

providers! {
    Nccl "nccl",
    User "user",
    Torch "torch",
    Vllm "vllm",
    Sglang "sglang",
    FlashInfer "flashinfer",
    TensorRtLlm "trtllm",
    DeepEp "deepep",
    DeepGemm "deepgemm",
    Pplx "pplx",
    NcclEp "ncclep",
    Nvshmem "nvshmem",
    Mscclpp "mscclpp",
    TransformerEngine "te",
    Xla "xla",
}

/// The index of an implied communicator has this bit set, so that real ones keep their numbers in order of creation.
/// The bits from `PROVIDER_SHIFT` up hold its provider, and those below count the rank's implied communicators.
const IMPLIED: u32 = 1 << 31;
const PROVIDER_SHIFT: u32 = 16;

impl Provider {
    /// Returns the index of a rank's `nth` implied communicator, whose kernel is this provider's.
    pub fn implied_comm(self, nth: u16) -> u32 {
        IMPLIED | (self as u32) << PROVIDER_SHIFT | u32::from(nth)
    }

    /// Returns the provider of the calls on the communicator with this `index`. One that only a later version of
    /// rangeshim knows counts as the user's.
    #[inline(always)]
    pub fn of_comm(index: u32) -> Provider {
        if index & IMPLIED == 0 {
            return Provider::Nccl;
        }
        let known = Provider::ALL.get(((index & !IMPLIED) >> PROVIDER_SHIFT) as usize).copied();
        known.filter(|provider| *provider != Provider::Nccl).unwrap_or(Provider::User)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_communicators_index_tells_its_provider() {
        assert_eq!([0, 5000, IMPLIED - 1].map(Provider::of_comm), [Provider::Nccl; 3]);
        for &provider in &Provider::ALL[1..] {
            assert_eq!([0, u16::MAX].map(|nth| Provider::of_comm(provider.implied_comm(nth))), [provider; 2]);
        }
        assert_eq!(Provider::of_comm(u32::MAX), Provider::User);
    }
}
