//! Tests the table with the kernels in `examples.txt`, with look-alikes, and with arguments that are not as expected.

use std::sync::LazyLock;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::declaration::Declaration;
use super::table::TABLE;
use super::{Computing, KernelArguments, LaunchFacts};
use crate::call::{Dtype, KernelName, Op, Provider};

/// The kernel that `ctl/standin/custom_allreduce.h` launches among two ranks.
const STANDIN: &str = "_ZN4vllm26cross_device_reduce_1stageIfLi2EEEvPNS_8RankDataENS_11RankSignalsEPNS_6SignalEPT_ii";

#[derive(Clone, Debug)]
struct Arguments(Vec<Vec<u8>>);

impl KernelArguments for Arguments {
    fn bytes(&self, index: usize) -> Option<&[u8]> {
        self.0.get(index).map(Vec::as_slice)
    }
}

impl Arguments {
    /// Makes arguments for the parameters in `signature`, with the `values` that `examples.txt` describes. All other
    /// bytes are 0x7f, so that a misread integer is implausible.
    fn new(signature: &str, values: &str) -> Arguments {
        let size = |name: &&str| match *name {
            "int" | "unsigned int" | "float" => 4,
            "long" | "unsigned long" => 8,
            _ if name.ends_with('*') => 8,
            _ => 128,
        };
        let types = Declaration::parse(signature).parameters.unwrap_or_default();
        let mut arguments: Vec<_> = types.iter().map(|name| vec![0x7f; size(name)]).collect();
        for assignment in values.split_whitespace() {
            let (place, value) = assignment.split_once('=').unwrap();
            let (index, offset) = place.split_once('+').unwrap_or((place, "0"));
            let argument = &mut arguments[index.parse::<usize>().unwrap()];
            let bytes = match value.strip_suffix('L') {
                Some(long) => long.parse::<i64>().unwrap().to_ne_bytes().to_vec(),
                None => value.parse::<i32>().unwrap().to_ne_bytes().to_vec(),
            };
            argument[offset.parse().unwrap()..][..bytes.len()].copy_from_slice(&bytes);
        }
        Arguments(arguments)
    }
}

struct Example {
    expected: &'static str,
    values: &'static str,
    name: &'static str,
}

fn examples() -> impl Iterator<Item = Example> {
    include_str!("examples.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(|line| {
        let columns: Vec<_> = line.split('|').map(str::trim).collect();
        Example { expected: columns[0], values: columns[1], name: columns[2] }
    })
}

static KERNELS: LazyLock<Vec<KernelName>> =
    LazyLock::new(|| examples().map(|example| KernelName::new(example.name)).collect());

/// Describes one launch of the kernel called `name`, as the first column of `examples.txt` does.
fn describe(name: &str, values: &str) -> String {
    let kernel = KernelName::new(name);
    let Some(family) = kernel.family else { return "compute".into() };
    let facts = kernel.read_launch(&Arguments::new(kernel.signature(), values));
    let words = [
        Some(format!("{} {}", family.provider.name(), family.op.name())),
        (family.computing != Computing::Nothing).then(|| format!("{:?}", family.computing).to_lowercase()),
        facts.dtype.map(|dtype| dtype.name().into()),
        facts.size.map(|size| format!("size={size}")),
        facts.nranks.map(|nranks| format!("nranks={nranks}")),
        facts.member.map(|member| format!("member={member}")),
    ];
    words.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

#[test]
fn each_example_reads_as_expected_both_mangled_and_demangled() {
    let mut mistakes = Vec::new();
    for example in examples() {
        for name in [example.name, KernelName::new(example.name).signature()] {
            let found = describe(name, example.values);
            if found != example.expected {
                mistakes.push(format!("expected `{}`, found `{found}`: {name}", example.expected));
            }
        }
    }
    assert!(mistakes.is_empty(), "{}", mistakes.join("\n"));
}

#[test]
fn each_row_and_each_of_its_layouts_has_an_example() {
    let declarations: Vec<_> = KERNELS.iter().map(|kernel| Declaration::parse(kernel.signature())).collect();
    let mut layouts_in_use = Vec::new();
    for section in TABLE.iter().copied().flatten() {
        for (index, row) in section.rows.iter().enumerate() {
            let of_row = KERNELS.iter().zip(&declarations).filter(|(kernel, declaration)| {
                section.find(kernel.signature(), declaration).is_some_and(|found| std::ptr::eq(found, row))
            });
            let of_row: Vec<_> = of_row.map(|(_, declaration)| declaration).collect();
            assert!(!of_row.is_empty(), "row {index} of {:?} in {:?}", section.provider, section.namespaces);
            for declaration in of_row {
                layouts_in_use.extend(row.layouts.iter().find(|layout| layout.fits(declaration)));
            }
        }
    }
    let rows = TABLE.iter().copied().flatten().flat_map(|section| section.rows);
    for layout in rows.flat_map(|row| row.layouts) {
        assert!(layouts_in_use.contains(&layout), "{layout:?}");
    }
}

#[test]
fn each_provider_has_rows_and_the_manual_lists_it() {
    let manual = include_str!("../../../../docs/reference/providers.md");
    for provider in Provider::ALL.iter().filter(|provider| ![Provider::Nccl, Provider::User].contains(provider)) {
        assert!(TABLE.iter().copied().flatten().any(|section| section.provider == *provider), "{provider:?}");
        assert!(manual.contains(&format!("| `{}` |", provider.name())), "{provider:?}");
    }
}

#[test]
fn plain_names_need_neither_template_arguments_nor_parameters() {
    assert_eq!(describe("vllm::cross_device_reduce_1stage", ""), "vllm allreduce");
    assert_eq!(describe("vllm::cross_device_reduce_2stage<__half, 8>", ""), "vllm allreduce float16 nranks=8");
    assert_eq!(describe("deep_ep::intranode::notify_dispatch", ""), "deepep alltoall");
    assert_eq!(describe("one_shot_all_reduce_kernel", ""), "torch allreduce");
    assert_eq!(describe("(anonymous namespace)::two_shot_all_reduce_kernel", ""), "torch allreduce");
    assert_eq!(describe("c10d::symmetric_memory::barrier_kernel", ""), "torch barrier");
}

#[test]
fn look_alikes_are_compute() {
    for name in [
        "triton_poi_fused_all_reduce_0",
        "dispatch",
        "combine",
        "barrier_kernel",
        "mine::barrier_kernel(unsigned int**, int, int, int, unsigned long)",
        "mine::one_shot_all_reduce_kernel",
        "mine::vllm::cross_device_reduce_1stage",
        "vllm::mine::cross_device_reduce_1stage",
        "vllm::cross_device_reduce_1stage_setup",
        "vllm::rms_norm_kernel<vllm::cross_device_reduce_1stage>",
        "deep_ep::dispatch",
        "deep_ep::layout::get_dispatch_layout",
        "deep_ep::elastic::dispatch_copy_epilogue_impl",
        "deep_gemm::sm100_fp8_gemm_1d1d_impl",
        "tile_reduce_kernel(float const*, float*, int)",
        "dispatchKernel",
        "void (anonymous namespace)::combineKernel<float>(float*, int)",
        "all_reduce_one_shot_kernel(float*, int)",
        "nccl_ep_jit_ht_scan_kernel",
        "kuserbuffers_inc",
        "_ZN7cutlass13device_kernelI4GemmEEvNT_6ParamsE",
        "_ZN2at6native14barrier_kernelEPPjiiim",
        "_Z43ncclDevKernel_ReduceScatter_Sum_f32_RING_LL24ncclDevKernelArgsStorageILm4096EE",
        "",
    ] {
        assert_eq!(describe(name, ""), "compute", "{name}");
    }
}

#[test]
fn a_name_that_the_demangler_refuses_is_known_but_tells_nothing_more() {
    let exotic = STANDIN.replace("IfLi2EE", "IfLi2E?E");
    let kernel = KernelName::new(&exotic);
    assert_eq!(kernel.family.map(|family| (family.provider, family.op)), Some((Provider::Vllm, Op::AllReduce)));
    assert_eq!(kernel.read_launch(&standin_arguments(1, 10)), LaunchFacts::default());
    // All instances of the template still share one name, by which their launches are numbered.
    assert_eq!(kernel.qualified(), "vllm::cross_device_reduce_1stage");
}

#[test]
fn nvccs_prefix_for_a_static_kernel_hides_nothing() {
    let name = "__nv_static_27__36317ce5_6_sym_cu_39041df9__ZN4c10d16symmetric_memory14barrier_kernelEPPjiiim";
    assert_eq!(describe(name, "2=1 3=2"), "torch barrier nranks=2 member=1");
    assert_eq!(KernelName::new(name).base, "barrier_kernel");
}

fn standin_arguments(member: i32, count: i32) -> Arguments {
    let integers = [member, count].map(|value| value.to_ne_bytes().to_vec());
    Arguments([8, 64, 8, 8].map(|size| vec![0; size]).into_iter().chain(integers).collect())
}

#[test]
fn arguments_of_another_number_or_size_tell_nothing() {
    let kernel = KernelName::new(STANDIN);
    let from_name = LaunchFacts { dtype: Dtype::parse("float32"), nranks: Some(2), ..LaunchFacts::default() };
    let expected = standin_arguments(1, 10);
    assert_eq!(kernel.read_launch(&expected), LaunchFacts { size: Some(160), member: Some(1), ..from_name });

    let changes: [fn(&mut Vec<Vec<u8>>); 4] = [
        |arguments| arguments.clear(),
        |arguments| arguments.truncate(5),
        |arguments| arguments.push(vec![0; 4]),
        |arguments| arguments[5].resize(8, 0),
    ];
    for change in changes {
        let mut arguments = expected.clone();
        change(&mut arguments.0);
        assert_eq!(kernel.read_launch(&arguments), from_name, "{arguments:?}");
    }
}

#[test]
fn a_changed_declaration_keeps_its_op_and_tells_nothing_more() {
    for changed in [
        "void vllm::cross_device_reduce_1stage<float, 2>(D*, S, S*, float*, int, long)",
        "void vllm::cross_device_reduce_1stage<float, 2>(D*, S, S*, float*, int, int, int)",
        "void vllm::cross_device_reduce_1stage<float, 4, 2>(D*, S, S*, float*, int, int)",
    ] {
        assert_eq!(describe(changed, "4=1 5=10"), "vllm allreduce", "{changed}");
    }
}

#[test]
fn implausible_values_are_unknown() {
    // A bad count leaves the ranks, since they decide with which other launches this one is numbered.
    assert_eq!(describe(STANDIN, "4=1 5=-1"), "vllm allreduce float32 nranks=2 member=1");
    assert_eq!(describe(STANDIN, "4=2 5=10"), "vllm allreduce float32 nranks=2");

    let fused = "void flashinfer::trtllm_allreduce_fusion::allreduce_fusion_kernel_oneshot_lamport\
                 <(Pattern)0, __half, 4, false>(AllReduceFusionParams<__half>)";
    let known = "flashinfer allreduce float16";
    assert_eq!(describe(fused, "0=4 0+4=3 0+8=8192 0+12=4096"), format!("{known} size=16384 nranks=4 member=3"));
    // TensorRT-LLM's struct, which has an element type where the count is expected.
    assert_eq!(describe(fused, "0=4 0+4=3 0+8=1 0+12=8192"), format!("{known} nranks=4 member=3"));
    // The struct contradicts the template's number of ranks.
    assert_eq!(describe(fused, "0=8 0+4=3 0+8=8192 0+12=4096"), format!("{known} nranks=4"));
}

#[test]
fn a_users_kernel_has_the_op_that_its_own_name_says() {
    for (name, op) in [
        ("my_all_reduce", Op::AllReduce),
        ("_ZN4mine16oneShotAllReduceIfEEvPT_", Op::AllReduce),
        ("fp8allgather_kernel", Op::AllGather),
        ("void mine::REDUCE_SCATTER<barrier>(int)", Op::ReduceScatter),
        ("moeAllToAllKernel", Op::AllToAll),
        ("NVLSAllGather", Op::AllGather),
        ("all2all", Op::AllToAll),
        ("gpu_barrier", Op::Barrier),
        ("allreduce::spin", Op::Collective),
        ("small_reduce", Op::Collective),
        ("SMALL_GATHER", Op::Collective),
        ("fused_allreduce_allgather", Op::Collective),
    ] {
        let family = KernelName::new(name).declared_by_user().family.unwrap();
        assert_eq!((family.provider, family.op), (Provider::User, op), "{name}");
    }
}

/// Returns bytes for one argument: mostly an integer that is extreme or small, and otherwise anything.
fn garbage() -> impl Strategy<Value = Vec<u8>> {
    let integer = prop_oneof![-2..10i64, any::<i64>(), Just(i64::from(i32::MAX)), Just(i64::MAX)];
    prop_oneof![
        vec(integer, 16).prop_map(|integers| integers.iter().flat_map(|integer| integer.to_ne_bytes()).collect()),
        vec(any::<u8>(), 0..140),
    ]
}

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(28), ..ProptestConfig::default() }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn garbage_arguments_give_only_plausible_facts(garbage in vec(garbage(), 40)) {
        for kernel in KERNELS.iter() {
            let mut arguments = Arguments::new(kernel.signature(), "");
            for (argument, bytes) in arguments.0.iter_mut().zip(&garbage) {
                *argument = bytes.iter().copied().take(argument.len()).collect();
            }
            let facts = kernel.read_launch(&arguments);
            prop_assert!(facts.size.is_none_or(|size| size <= 1 << 40), "{facts:?}");
            prop_assert!(facts.nranks.is_none_or(|nranks| facts.member.unwrap_or(0) < nranks), "{facts:?}");
        }
    }
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn a_damaged_name_is_never_another_providers(end in 0..400usize, damage in "[<>(),:0-9é]{0,3}") {
        let provider = |kernel: &KernelName| kernel.family.map(|family| family.provider);
        for kernel in KERNELS.iter() {
            for name in [&kernel.mangled, kernel.signature()] {
                let damaged = KernelName::new(&format!("{}{damage}", &name[..end % name.len()]));
                prop_assert!([None, provider(kernel)].contains(&provider(&damaged)), "{damaged:?}");
            }
        }
    }
}
