//! Which launches of other providers' kernels get measured: under `--each`, under a policy that is set on a running
//! job, and as `--comm-kernel` names them.

use serde_json::{Value, json};

use crate::counters::{counters, with_cupti};
use crate::explain::{self, BRIEFLY, short_script, warns_of};
use crate::support::{JOB, Sandbox, eventually};
use crate::timing::on_virtual_clock;

/// The mangled name of `void ns::spin<float>(int, float*)`.
const SPIN: &str = "_ZN2ns4spinIfEEviPT_";

#[test]
fn each_gives_every_kernel_of_unknown_size_a_row_of_its_own() {
    let step = "customname:spin_a custom*2 customname:spin_b custom sync ".repeat(12);
    // With `-e` and `bare`, neither a launcher nor NCCL tells how many ranks the job has.
    for start in ["", "-e bare"] {
        let arguments = format!("--each --metrics dram --ranks local:0 --comm-kernel spin_* -- JOB {start} {step}");
        let sandbox = with_cupti();
        let report = counters(&sandbox, &[], &arguments).succeeded().json();
        let row = |it: &Value| json!([it["provider_kernel"], it["size"], it["counters"]["per_step"], it["passes"]]);
        let mut rows = Vec::from_iter(report["ranges"].as_array().unwrap().iter().map(row));
        rows.sort_by_key(Value::to_string);
        assert_eq!(rows, [json!(["spin_a", null, 2, 4]), json!(["spin_b", null, 1, 4])], "{start}");
        let table = sandbox.rangeshim("report").succeeded().out;
        assert!(table.contains("provider=user (spin_a)") && table.contains("provider=user (spin_b)"), "{table}");
    }
}

#[test]
fn each_pair_of_ranks_picks_one_launch_under_a_policy_that_is_set_while_the_job_runs() {
    // Ranks 1 and 3 start their libraries late, and so look at the policy file at other moments than their peers. Ranks
    // 2 and 3 are 2000 launches ahead of the other pair, which has fewer than that to make.
    let start =
        "-n 4 bare 1/sleep:250 3/sleep:250 custom:4:2 sync 2/custom:4:2*2000 3/custom:4:2*2000 sync meet say:ready";
    // Under the name `spin`, the kernel tells neither its number of ranks nor a rank's place among them.
    for name in ["", "customname:spin"] {
        let script =
            format!("{} {}", start.replace("bare", &format!("bare {name}")), "custom:4:2 sync sleep:20 ".repeat(1900));
        let sandbox = Sandbox::new();
        let mut command = sandbox.preloaded(JOB, "policy=policy dir=run comm_kernels=spin");
        let running = sandbox.start(command.args(script.split_whitespace()));
        running.wait_for("ready");
        // A rank must have looked at the file a few times to know how fast it launches the kernel.
        let launches = || sandbox.journals("run").iter().map(|it| it.implied_comms[0].collectives).min().unwrap();
        eventually(|| launches() > 100, || running.printed());
        sandbox.rangeshim("policy set policy --select provider=*,skip=2 --ranks all").succeeded();
        let report = || sandbox.rangeshim("report run --format json").json();
        eventually(|| report()["ranges"].as_array().unwrap().len() == 4, || report().to_string());
        let report = report();
        let picked = [0, 1, 2, 3].map(|rank| report["ranges"][rank]["sequence"].as_u64().unwrap());
        assert!(picked[0] == picked[1] && picked[2] == picked[3], "{name}: {picked:?}");
        assert!(picked[0] < 2000 && picked[2] > 2000, "{name}: {picked:?}");
    }
}

#[test]
fn a_name_works_as_it_is_pasted_from_a_profiler_or_from_list() {
    let sandbox = Sandbox::new();
    for glob in ["spin<float>", "spin()", "kernel=spin", "void ns::spin<float>(int, T1 *)"] {
        let mut command = sandbox.rangeshim_command("run --select provider=user --comm-kernel");
        command.args([glob, "--", JOB, &format!("customname:{SPIN}"), "custom"]);
        let done = sandbox.finish(&mut command).succeeded().said_once("1 range;");
        assert!(!done.err.contains("warning"), "{glob}: {}", done.err);
    }
    let job = format!("JOB customname:{SPIN} custom*9");
    let listing = sandbox.rangeshim(&format!("list --kernels --format json --comm-kernel spin -- {job}")).json();
    assert_eq!(listing["kernels"], json!([{"name": "spin", "selector": "kernel=spin"}]));
}

#[test]
fn only_a_glob_that_matches_no_kernel_on_any_rank_gets_a_warning() {
    let sandbox = Sandbox::new();
    // `cross_device*` matches a kernel that rangeshim knows already, and only rank 1 launches `spin`.
    let globs = "spin<float>+spin<half>+cross_device*";
    let job = format!("JOB custom customname:{SPIN} 1/custom:4:1 allreduce*9");
    let warning = "--comm-kernel `spin<half>` matched no kernel";
    for command in ["list", "run", "run --select allreduce"] {
        let done = sandbox.rangeshim(&format!("{command} --comm-kernel {globs} -- {job}"));
        done.succeeded().said_once(warning).said_once("matched no kernel");
    }
    let mut by_variable = sandbox.rangeshim_command(&format!("run --out run -- {job}"));
    sandbox.finish(by_variable.env("RANGESHIM_COMM_KERNELS", globs)).succeeded().said_once(warning);
    sandbox.rangeshim("report run").said_once(warning).said_once("matched no kernel");
    // This job has no journal at all, since it never communicates in a way that is known.
    let done = sandbox.rangeshim("list --comm-kernel spun -- JOB bare customname:spin custom");
    done.failed_with("--comm-kernel `spun` matched no kernel");
}

#[test]
fn a_job_that_may_yet_launch_the_kernel_gets_no_warning() {
    let sandbox = Sandbox::new();
    let line = "run --out run --comm-kernel spin -- JOB allreduce say:ready await:never";
    let running = sandbox.start(&mut sandbox.rangeshim_command(line));
    running.wait_for("ready");
    assert!(!warns_of(&sandbox.rangeshim("report run --format json").json(), "matched no kernel"));
    running.signal(rustix::process::Signal::INT);
    running.wait();
    assert!(warns_of(&sandbox.rangeshim("report run --format json").json(), "`spin` matched no kernel"));
}

#[test]
fn explain_warns_of_a_glob_that_has_matched_nothing_by_the_end_of_its_watch() {
    let sandbox = explain::with_cupti();
    let steps = short_script(|_| "0/sleep:60 busy:2 custom allgather sync".into());
    let job = format!("JOB customname:spin {steps} await:never");
    let line = format!("explain {BRIEFLY} --stop-after --comm-kernel spin+spun --format json -- {job}");
    let report = sandbox.finish(&mut on_virtual_clock(&sandbox, explain::command(&sandbox, &line))).succeeded().json();
    assert!(warns_of(&report, "`spun` matched no kernel") && !warns_of(&report, "`spin` matched"), "{report}");
}
