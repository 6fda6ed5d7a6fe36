//! The library against software that building does not need. `ci/outside` installs it and runs these.

use std::collections::BTreeSet;
use std::path::PathBuf;

use rangeshim_protocol::Op;

use crate::support::{Done, Sandbox, fixture};

/// The `nvidia/nccl` folder of each wheel.
fn real_nccls() -> Vec<PathBuf> {
    std::env::split_paths(&std::env::var_os("REAL_NCCL").expect("ci/outside sets REAL_NCCL")).collect()
}

/// Runs a command without the library and with it, and expects no difference.
fn unchanged(sandbox: &Sandbox, program: &str, arguments: &[&str]) -> Done {
    let [alone, idle, armed] = ["LD_PRELOAD=", "", "select=count=all dir=run"]
        .map(|settings| sandbox.finish(sandbox.preloaded(program, settings).args(arguments)).succeeded());
    assert_eq!((&idle, &armed), (&alone, &alone));
    alone
}

#[test]
#[ignore = "needs git"]
fn git_behaves_as_without_the_library() {
    let script = "rm -rf repo; git init -q -b main repo; cd repo; echo text > file; git add file
        export GIT_AUTHOR_DATE=2020-01-01T00:00Z GIT_COMMITTER_DATE=2020-01-01T00:00Z
        git -c user.name=test -c user.email=test@example.org commit -qm First; git gc -q; git log --stat";
    assert!(unchanged(&Sandbox::new(), "bash", &["-ec", script]).out.contains("1 file changed"));
}

#[test]
#[ignore = "needs Python"]
fn python_with_fork_and_ctypes_behaves_as_without_the_library() {
    let done = unchanged(&Sandbox::new(), "python3", &[fixture("forks.py").to_str().unwrap()]);
    assert_eq!(done.out, "[1.0, 2.0, 3.0]\n[1.0, 2.0, 3.0]\nFalse False\n");
}

#[test]
#[ignore = "needs NCCL from PyPI"]
fn doctor_reads_the_version_of_a_real_wheel() {
    for nccl in real_nccls() {
        let (sandbox, packages) = (Sandbox::new(), nccl.ancestors().nth(2).unwrap());
        let done = sandbox.finish(sandbox.rangeshim_command("doctor --python python3").env("PYTHONPATH", packages));
        let version = packages.to_str().unwrap().rsplit('-').next().unwrap();
        assert!(done.out.contains(&format!("{version}, shared, at {}", nccl.display())), "{}", done.out);
    }
}

#[test]
#[ignore = "needs NCCL from PyPI"]
fn calls_and_error_codes_pass_through_to_the_real_nccl_in_local_scope() {
    for nccl in real_nccls() {
        let (sandbox, library) = (Sandbox::new(), nccl.join("lib/libnccl.so.2"));
        let flags = [&format!("-Wl,-rpath,{}/lib", nccl.display()), library.to_str().unwrap()];
        let client = sandbox.compile("real_nccl.c", "client.so", &flags);
        let host = sandbox.compile("host.c", "host", &[]);
        let steps =
            [&format!("open:{}", library.display()), &format!("open:{}", client.display()), "call:client.so:probe"];
        let results = unchanged(&sandbox, host.to_str().unwrap(), &steps).out;
        assert!(results.contains("ncclGroupEnd() 5\n") && results.contains("ncclGroupEnd() 0\n"), "{results}");
        assert!(
            results.lines().filter(|line| line.contains("NO_COMM") && line.ends_with(" 4")).count() >= 8,
            "{results}"
        );
        let bound = sandbox.finish(sandbox.preloaded(&host, "").args([steps[1], "call:client.so:binding"])).out;
        assert!(bound.ends_with("librangeshim.so\n"), "{bound}");
    }
}

/// Name and parameters of each function that a header declares.
fn declarations(header: &str) -> Vec<(String, Vec<String>)> {
    let code: String = header.split("/*").map(|part| part.split_once("*/").map_or(part, |(_, code)| code)).collect();
    let functions = code.split("ncclResult_t ").filter_map(|rest| {
        let (name, parameters) = rest.split_once(");")?.0.split_once('(')?;
        let parameters =
            parameters.split(',').map(|parameter| parameter.split_whitespace().collect::<Vec<_>>().join(" "));
        Some((name.trim().to_owned(), parameters.collect()))
    });
    functions.filter(|(name, _)| name.starts_with("nccl") && name.chars().all(char::is_alphanumeric)).collect()
}

macro_rules! signatures {
    ($($_op:ident $_name:literal $_size:ident $_partner:ident { $($function:ident($($_argument:ident: $role:ident),*))* })*) => {
        [$($((stringify!($function), vec![$(stringify!($role)),*]),)*)*]
    };
}

/// The role that the table must give a parameter of `nccl.h`.
fn role(parameter: &str) -> &'static str {
    match parameter.rsplit_once(' ').unwrap() {
        ("ncclComm_t", _) => "Handle",
        ("cudaStream_t", _) => "Queue",
        ("ncclDataType_t", _) => "Type",
        ("size_t", name) if name.ends_with("count") => "Count",
        ("int", "root" | "peer") => "Peer",
        ("ncclRedOp_t", _) => "Operator",
        ("int" | "unsigned int", _) => "Int",
        _ => "Ptr",
    }
}

#[test]
#[ignore = "needs NCCL from PyPI"]
fn the_table_has_every_function_of_nccl_h_that_enqueues_work_or_makes_a_communicator() {
    let table = rangeshim_protocol::nccl_operations!(signatures);
    let (sandbox, mut declared) = (Sandbox::new(), BTreeSet::new());
    let exports = sandbox.finish(sandbox.command("nm").args(["-D", "--defined-only", crate::support::LIBRARY])).out;
    for nccl in real_nccls() {
        for (name, parameters) in declarations(&std::fs::read_to_string(nccl.join("include/nccl.h")).unwrap()) {
            if parameters.iter().any(|parameter| parameter.contains("cudaStream_t")) {
                let row =
                    table.iter().find(|(known, _)| *known == name).unwrap_or_else(|| panic!("the table lacks {name}"));
                assert_eq!(row.1, parameters.iter().map(|parameter| role(parameter)).collect::<Vec<_>>(), "{name}");
                declared.insert(name);
            } else if parameters.iter().any(|parameter| parameter.replace(' ', "").starts_with("ncclComm_t*")) {
                assert!(exports.contains(&format!(" {name}\n")), "{name} makes a communicator, and has no hook");
            }
        }
    }
    assert_eq!(declared, Op::ALL.iter().flat_map(|op| op.entry_points()).map(|name| name.to_string()).collect());
}

#[test]
#[ignore = "needs CUPTI from PyPI"]
fn passes_are_planned_with_the_real_cupti() {
    let [newest, oldest, too_old] = ["13_0", "OLDEST", "TOO_OLD"]
        .map(|which| std::env::var(format!("CUPTI_{which}")).expect("ci/outside sets these"));
    let plan = |cupti: &str, metrics: &str| {
        Sandbox::new()
            .rangeshim(&format!("counters --dry-run --select send --cupti {cupti} --metrics {metrics} -- true"))
    };
    plan(&newest, "full").succeeded().said_once("52 metrics, in 15 passes of 2 configurations");
    plan(&newest, "dram,pcie").succeeded().said_once("6 metrics, in 2 passes of 2 configurations");
    plan(&too_old, "dram").failed_with("older than the CUPTI of CUDA 12.6");
    for cupti in [&newest, &oldest] {
        for (metrics, planned) in [
            ("dram__bytes_read", "4 metrics, in 1 pass"),
            ("lts__t_sector_hit_rate", "3 metrics"),
            ("sm__throughput.avg", "2 metrics, in 8 passes"),
            ("dram__bytes_read.sum.per_second", "1 metric, in 1 pass"),
            ("cache", "6 metrics, in 2 passes"),
            ("stalls", "11 metrics, in 3 passes"),
        ] {
            plan(cupti, metrics).succeeded().said_once(planned);
        }
        plan(cupti, "dram__byte_read.sum").failed_with("did you mean `dram__bytes_read.sum`?");
        plan(cupti, "dram__bytes_read.summ").failed_with("has a suffix that CUPTI does not know");
    }
}

#[test]
#[ignore = "needs CUPTI from PyPI"]
fn a_cupti_that_needs_a_driver_is_not_called_without_one() {
    for which in ["CUPTI_13_2", "CUPTI_NEWEST"] {
        let (sandbox, cupti) = (Sandbox::new(), std::env::var(which).expect("ci/outside sets these"));
        let run = |line: &str| sandbox.finish(sandbox.rangeshim_command(line).env("CUDA_VISIBLE_DEVICES", ""));
        let why = "answers nothing without a working driver";
        assert!(run(&format!("doctor --cupti {cupti}")).out.contains(why));
        run(&format!("counters --dry-run --select send --cupti {cupti} -- true")).succeeded().said_once(why);
        let done = run(&format!("counters --select reduce --cupti {cupti} -- JOB reduce*3 0/say:finished"));
        done.failed_with(why).said_once("finished");
        let steps = crate::explain::short_script(|_| crate::explain::STEP.into());
        let done = run(&format!("explain {} --cupti {cupti} -- JOB {steps}", crate::explain::BRIEFLY));
        assert!(done.succeeded().err.contains(why));
    }
}
