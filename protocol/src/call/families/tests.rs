//! Tests the table with kernels' names and arguments.

use crate::call::{KernelArguments, KernelName};

impl KernelArguments for Vec<Vec<u8>> {
    fn bytes(&self, index: usize) -> Option<&[u8]> {
        self.get(index).map(Vec::as_slice)
    }
}

#[test]
fn real_names_give_sizes() {
    let long = |value: u64| value.to_ne_bytes().to_vec();
    let int = |value: i32| value.to_ne_bytes().to_vec();
    let torch = KernelName::new(
        "_ZN64_GLOBAL__N__62167398_25_CUDASymmetricMemoryOps_cu_39041df9_1350726one_shot_all_reduce_kernelIN3c108BFloat16ELi16ELi4EEEvPPT_S4_S4_mmPPjmm",
    );
    let facts = torch.read_launch(&[0, 0, 0, 0, 100, 0, 3, 4].map(long).to_vec());
    assert_eq!((facts.size, facts.nranks, facts.member), (Some(200), Some(4), Some(3)), "{torch:?}");
    let vllm = KernelName::new(
        "_ZN4vllm26cross_device_reduce_1stageIfLi2EEEvPNS_8RankDataENS_11RankSignalsEPNS_6SignalEPT_ii",
    );
    let facts = vllm.read_launch(&vec![long(0), vec![0; 64], long(0), long(0), int(1), int(10)]);
    assert_eq!((facts.size, facts.nranks, facts.member), (Some(160), Some(2), Some(1)));
}
