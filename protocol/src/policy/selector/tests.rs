use proptest::prelude::*;

use super::*;

fn parse(text: &str) -> Selection {
    text.parse().unwrap_or_else(|error| panic!("{text:?}: {error}"))
}

#[test]
fn what_people_type_has_one_canonical_form() {
    for (typed, canonical) in [
        ("op=all_reduce", "op=allreduce"),
        ("All-Reduce", "op=allreduce"),
        ("ncclAllReduce", "op=allreduce"),
        ("op=ncclBcast", "op=broadcast"),
        ("op=ncclAllGatherConfig", "op=allgather"),
        ("all_to_all", "op=alltoall"),
        ("\u{feff} OP = Reduce Scatter , SKIP = 2 ,\r", "op=reducescatter,skip=2"),
        ("recv + send", "op=send+recv"),
        ("op=all", "count=1"),
        ("dtype=fp32", "dtype=float32"),
        ("dtype=torch.float32", "dtype=float32"),
        ("dtype=BF16+half", "dtype=float16+bfloat16"),
        ("dtype=torch.float8_e4m3fn", "dtype=float8e4m3"),
        ("size=0.5MiB", "size=512KiB"),
        ("size=1_048_576", "size=1MiB"),
        ("size=1 mib", "size=1MiB"),
        ("size=1M", "size=1MiB"),
        ("size=1MB", "size=1000000B"),
        ("size>=1MiB", "size=1MiB.."),
        ("size>1K", "size=1025B.."),
        ("size<1K", "size=..1023B"),
        ("size=..4KiB", "size=..4KiB"),
        ("size >= 1M, size <= 8M", "size=1MiB..8MiB"),
        ("size=0.5K..1.5K", "size=512B..1536B"),
        ("size=0.1K..0.2K", "size=103B..204B"),
        ("root=3,comm=2,nranks=8", "nranks=8,peer=3,comm=2"),
        ("Kernel = Gemm* + vllm::f<int? 8>", "kernel=Gemm*+vllm::f<int? 8>"),
        ("except=nccl*,skip=1,kernel=*", "kernel=*,except=nccl*,skip=1"),
        ("allreduce, Provider = vLLM", "provider=vllm,op=allreduce"),
        ("provider=Deep_EP+PyTorch+flash*", "provider=torch+flashinfer+deepep"),
        ("provider=all,barrier", "provider=*,op=barrier"),
        ("provider=nccl,send", "op=send"),
        ("kernel=*dispatch,provider=deepep,size=1K..", "provider=deepep,size=1KiB..,kernel=*dispatch"),
        ("Whole-Graph,kernel=gemm", "kernel=gemm,whole_graph"),
        ("Compute,kernel=*", "kernel=*,compute"),
        ("count=2, APP", "app,count=2"),
        ("count=ALL,span=4,every=1_000", "count=all,every=1000,span=4"),
        ("send;\r\n;recv,count=2;", "op=send;op=recv,count=2"),
    ] {
        assert_eq!(parse(typed).to_string(), canonical, "{typed:?}");
    }
}

#[test]
fn an_error_points_at_the_term_and_suggests_a_fix() {
    for (typed, term, hint) in [
        ("skip=1,op=allreduse", "op=allreduse", "did you mean `allreduce`?"),
        ("reduce_scater", "reduce_scater", "did you mean `reducescatter`?"),
        ("op=zzz", "op=zzz", "expected one of allreduce, allgather"),
        ("op=send+", "op=send+", "not an NCCL operation"),
        ("barrier", "barrier", "op=allreduce,size=4"),
        ("provider=vlm", "provider=vlm", "did you mean `vllm`?"),
        ("vllm", "vllm", "did you mean `provider=vllm`?"),
        ("provider=vllm,app", "app", "`app` cannot go with `provider`"),
        ("whole_graph=1", "whole_graph=1", "with no value"),
        ("app,whole_graph", "whole_graph", "`whole_graph` cannot go with `app`"),
        ("skpi=2", "skpi=2", "did you mean `skip`?"),
        ("skip:2", "skip:2", "did you mean `skip=2`?"),
        ("bf16", "bf16", "did you mean `dtype=bf16`?"),
        ("dtype=bfloat61", "dtype=bfloat61", "did you mean `bfloat16`?"),
        ("rank=1", "rank=1", "--ranks"),
        ("skip=-1", "skip=-1", "not a whole number"),
        ("skip=1 0", "skip=1 0", "not a whole number"),
        ("skip=", "skip=", "needs a value"),
        ("skip>2", "skip>2", "only `size`"),
        ("skip=99999999999999999999", "skip=99999999999999999999", "too large"),
        ("size>1K,kernel=gemm", "kernel=gemm", "`kernel` cannot go with `size`"),
        ("app,send", "send", "`op` cannot go with `app`"),
        ("app,span=2", "span=2", "`span` cannot go with `app`"),
        ("kernel=a+", "kernel=a+", "a glob such as"),
        ("kernel=f<int, 8>", "kernel=f<int", "write `?`"),
        ("count=0", "count=0", "1 or more"),
        ("span=0", "span=0", "1 or more"),
        ("send,recv", "recv", "op=send+recv"),
        ("op=send skip=2", "op=send skip=2", "comma"),
        ("size=1,048,576", "048", "1_048_576"),
        ("size=8M..1M", "size=8M..1M", "no size is at least 8MiB and at most 1MiB"),
        ("size=512K...8M", "size=512K...8M", "size=512K..8M"),
        ("size=1M-8M", "size=1M-8M", "size=1M..8M"),
        ("size=1MiBB", "size=1MiBB", "did you mean `MiB`?"),
        ("size=0.3", "size=0.3", "whole number of bytes"),
        ("size=99999999T", "size=99999999T", "too large"),
    ] {
        let message = typed.parse::<Selection>().unwrap_err().0;
        assert!(message.contains(&format!("term `{term}`")) && message.contains(hint), "{typed}: {message}");
    }
    assert!("except=a".parse::<Selection>().unwrap_err().0.contains("needs a `kernel` term"));
    assert!(" , ;".parse::<Selection>().unwrap_err().0.contains("empty"));
    assert!("send;".repeat(17).parse::<Selection>().unwrap_err().0.contains("the limit is 16"));
}

#[test]
fn every_term_must_hold() {
    let call =
        Call { op: Op::Reduce, size: Some(4096), dtype: Dtype::parse("bf16"), comm: 2, nranks: 8, peer: Some(3) };
    let matches = |text: &str, call: &Call| parse(text).selectors()[0].matches(call);
    for text in ["reduce+send,size=4K,dtype=bf16,nranks=8,peer=3,comm=2", "size=4K..", "size=..4K", "skip=9"] {
        assert!(matches(text, &call), "{text}");
    }
    for text in
        ["allreduce", "size>4K", "size<4K", "dtype=fp16", "nranks=4", "peer=0", "reduce,comm=0", "app", "kernel=*"]
    {
        assert!(!matches(text, &call), "{text}");
    }
    assert!(!matches("size=0..", &Call { size: None, ..call }));
    assert!(!matches("peer=0", &Call { peer: None, ..call }));
}

#[test]
fn only_a_provider_term_reaches_kernels_that_are_not_nccls() {
    let comm = Provider::Vllm.implied_comm(3);
    let custom = Call { op: Op::AllReduce, size: Some(4096), dtype: None, comm, nranks: 8, peer: None };
    let matches = |text: &str| {
        let selector = &parse(text).selectors()[0].clone();
        [(Call { comm: 0, ..custom }, "tp"), (custom, "vllm::reduce")]
            .map(|(call, name)| selector.matches(&call) && selector.matches_comm(call.comm, Some(name)))
    };
    assert_eq!(["allreduce", "provider=*,group=*"].map(matches), [[true, false]; 2]);
    assert_eq!(
        ["provider=vllm", "provider=*,kernel=reduce", "provider=*,kernel=vllm::*"].map(matches),
        [[false, true]; 3]
    );
    assert_eq!(
        ["provider=*", "provider=torch", "provider=*,kernel=tp"].map(matches),
        [[true; 2], [false; 2], [false; 2]]
    );
}

#[test]
fn ranges_add_up_over_selectors() {
    assert_eq!(parse("send,count=3;recv").total_ranges(), Some(4));
    assert_eq!(parse("send,count=all;recv").total_ranges(), None);
}

proptest! {
    #[test]
    fn no_text_panics(text in "((op|size|kernel|except|app|skip|dtype|send|[0-9]{1,25}|K|é)[=<>.,;+ _-]{0,2}){0,6}|\\PC{0,30}") {
        if let Ok(selection) = text.parse::<Selection>() {
            prop_assert_eq!(parse(&selection.to_string()), selection);
        }
    }

    #[test]
    fn the_canonical_form_reads_back_and_needs_no_quoting(
        ops in proptest::option::of(1u32..1 << Op::ALL.len()),
        dtypes in proptest::option::of(1u32..1 << 12),
        size in proptest::option::of((any::<u64>(), any::<u64>(), 0u32..64)),
        (peer, count) in (any::<Option<u32>>(), proptest::option::of(1u64..)),
        (providers, whole_graph) in (1..ALL_PROVIDERS, any::<bool>()),
        (skip, every, span) in (any::<u64>(), 1u64..4, 1u64..4),
    ) {
        let size = size.map(|(a, b, shift)| ((a << shift).min(b << shift), (a << shift).max(b << shift)));
        // NCCL alone has no barrier, nor a collective of unknown kind.
        let providers = if providers % 2 == 0 || ops >= Some(1 << Op::Barrier as u32) { providers | 2 } else { NCCL_ALONE };
        let selector = Selector { providers, ops, dtypes, size, peer, count, skip, every, span, whole_graph, ..Selector::FIRST_CALL };
        let text = selector.to_string();
        prop_assert!(text.chars().all(|c| c.is_ascii_alphanumeric() || "=,.+_".contains(c)));
        prop_assert_eq!(parse(&text), Selection(vec![selector]));
    }
}
