//! The stand-in job under real launchers, on loopback. `ci/outside` and `ci/slurm` install them and run these.
//! Other hosts exist only in an imitation of `mpirun`, which needs nothing installed.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::{Done, JOB, RANGESHIM, Sandbox};

const MPIRUN: &str = "mpirun --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo -np 3";
const PROFILE: &str = "ncu --ncu FAKE --format json --select reduce,skip=1";
const TWO_PASSES: [(&str, &str); 2] = [("FAKE_PASSES", "2"), ("FAKE_KILLS", "1")];

/// Debian's PyTorch, for two nodes with two ranks each. It fails under Python 3.11 unless output is redirected.
fn torchrun(node: &str, port: u16) -> String {
    format!(
        "/usr/bin/python3 -m torch.distributed.run --nnodes 2 --node_rank {node} --nproc_per_node 2 --monitor_interval 0.1 \
         --master_addr 127.0.0.1 --master_port {port} --redirects 1 --tee 1 --no_python"
    )
}

fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

#[track_caller]
fn assert_profiled(sandbox: &Sandbox, done: Done, rank: u32, source: &str, passes: u32) {
    let report = done.succeeded().json();
    assert_eq!(report["ranks"][0]["rank_source"], source);
    assert_eq!(report["ranges"][0]["label"], format!("reduce 4B float32 peer=0 comm=0 #1 rank={rank}"));
    assert!(report["ranges"][0]["passes"] == passes && (0..3).all(|rank| sandbox.launches(rank) == passes as usize));
    sandbox.assert_no_rank_is_left(&format!("{}/rank-{rank}", report["run"].as_str().unwrap()));
}

#[test]
#[ignore = "needs Open MPI"]
fn around_mpirun() {
    let sandbox = Sandbox::new();
    let mut command =
        sandbox.rangeshim_command(&format!("{PROFILE} --ranks 2 -- {MPIRUN} RANK JOB 3 reduce*2 await:never"));
    assert_profiled(&sandbox, sandbox.finish(command.env("FAKE_PASSES", "2")), 2, "OMPI_COMM_WORLD_RANK", 2);
}

#[test]
#[ignore = "needs Open MPI"]
fn as_each_task_of_mpirun() {
    let sandbox = Sandbox::new();
    let mut command =
        sandbox.line(&format!("{MPIRUN} {RANGESHIM} {PROFILE} --ranks 2 -- RANK JOB 3 reduce*2 await:never"));
    assert_profiled(&sandbox, sandbox.finish(command.env("FAKE_SAVING", "2")), 2, "OMPI_COMM_WORLD_RANK", 1);
}

#[test]
#[ignore = "needs PyTorch"]
fn around_two_agents_of_torchrun() {
    let (sandbox, port) = (Sandbox::new(), free_port());
    let nodes = ["0", "1"].map(|node| {
        let line = format!("{PROFILE} --ranks 3 --out run -- {} RANK JOB 4 reduce*2 await:never", torchrun(node, port));
        sandbox.start(sandbox.rangeshim_command(&line).envs(TWO_PASSES))
    });
    nodes.map(|node| node.wait()).into_iter().for_each(|done| assert_profiled(&sandbox, done, 3, "RANK", 2));
}

/// A sandbox with an `mpirun` that runs its command as Open MPI does on another host: with no variables but those of
/// `-x`. As in an installation of Open MPI, `ompi_info` is beside it. That in `elsewhere` could be of any MPI.
fn with_mpirun() -> Sandbox {
    let sandbox = Sandbox::new();
    let script = "#!/bin/bash\nwhile [[ $1 == -* ]]; do [[ $1 == -x ]] && given+=(\"$2\"); shift 2; done\n\
                  exec env -i \"${given[@]}\" \"$@\"";
    fs::create_dir(sandbox.path("elsewhere")).unwrap();
    for program in ["mpirun", "ompi_info", "elsewhere/mpirun"] {
        fs::write(sandbox.path(program), script).unwrap();
        fs::set_permissions(sandbox.path(program), fs::Permissions::from_mode(0o755)).unwrap();
    }
    fs::write(sandbox.path("hosts"), "# far slots=8\nlocalhost slots=2\nsecond slots=2\n").unwrap();
    fs::write(sandbox.path("here"), "localhost slots=2 # far\n").unwrap();
    sandbox
}

#[test]
fn ranks_on_other_hosts_of_mpirun_get_the_library_through_the_line_that_is_given() {
    let sandbox = with_mpirun();
    let done = sandbox.rangeshim(&format!("run --out run -- ./mpirun -H first,second {JOB} reduce"));
    let advice = done.succeeded().said_once("-x LD_PRELOAD=").err;
    assert!(sandbox.journals("run").is_empty());
    sandbox.finish(sandbox.command("bash").args(["-c", advice.lines().nth(1).unwrap()])).succeeded();
    assert_eq!(sandbox.journals("run").len(), 2);
}

#[test]
fn mpirun_gets_advice_only_if_its_ranks_on_other_hosts_will_lack_the_library() {
    let sandbox = with_mpirun();
    let explain = |job: &str| sandbox.rangeshim_command(&format!("explain --dry-run -- {job}"));
    for (job, advice) in [
        ("./mpirun -np 4 -H localhost:2,second:2 -mca pml ob1 -x PATH app", "-x RANGESHIM_EXPLAIN="),
        ("env A=1 ./mpirun --allow-run-as-root --bind-to none --hostfile hosts app", "`second`"),
        ("./mpirun -x LD_PRELOAD --host=second app", "-x RANGESHIM_DIR="),
        ("elsewhere/mpirun -H second app", "`second`"),
        ("./mpirun -np 1 app : -np 1 -H second app", "`second`"),
        ("./mpirun --mca mca_base_env_list PATH -H second app", "Add these to mca_base_env_list"),
    ] {
        sandbox.finish(&mut explain(job)).succeeded().said_once(advice);
    }
    for job in [
        "./mpirun -np 2 app",
        "./mpirun -H localhost:2,127.0.0.1 app",
        "./mpirun --hostfile here app",
        "./mpirun -np 2 python train.py --host second",
        "./mpirun -H second -x LD_PRELOAD -x RANGESHIM_DIR app",
        "./mpirun -H second --mca mca_base_env_list LD_PRELOAD;RANGESHIM_DIR app",
        "elsewhere/mpirun -host second app",
    ] {
        sandbox.finish(&mut explain(job)).succeeded().said_nothing();
    }
    sandbox.finish(explain("./mpirun -H second app").env("SLURM_JOB_ID", "1")).succeeded().said_nothing();
}

mod slurm {
    use super::*;

    fn srun(sandbox: &Sandbox, line: &str) -> std::process::Command {
        let mut command = sandbox.line(&format!("srun --kill-on-bad-exit {line}"));
        command.env("SLURM_CONF", std::env::var_os("SLURM_CONF").expect("ci/slurm sets SLURM_CONF"));
        command
    }

    #[test]
    #[ignore = "needs Slurm"]
    fn as_each_task_of_srun() {
        let sandbox = Sandbox::new();
        let mut command =
            srun(&sandbox, &format!("-n3 {RANGESHIM} {PROFILE} --ranks 1 -- RANK JOB 3 reduce*2 await:never"));
        assert_profiled(&sandbox, sandbox.finish(command.env("FAKE_SAVING", "2")), 1, "SLURM_PROCID", 1);
    }

    #[test]
    #[ignore = "needs Slurm"]
    fn between_srun_and_a_script_that_starts_torchrun() {
        let sandbox = Sandbox::new();
        let script = format!("{} \"$@\"", torchrun("$SLURM_PROCID", free_port()));
        fs::write(sandbox.path("node.sh"), script).unwrap();
        let line = format!("-n2 {RANGESHIM} {PROFILE} --nodes 2 -- bash node.sh RANK JOB 4 reduce*2 await:never");
        assert_profiled(&sandbox, sandbox.finish(srun(&sandbox, &line).envs(TWO_PASSES)), 0, "RANK", 2);
    }
}
