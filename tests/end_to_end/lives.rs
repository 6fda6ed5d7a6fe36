//! All commands agree on whether a rank is alive, on its own machine and on any other.

use std::fs;

use rangeshim_protocol::journal;
use rangeshim_protocol::process::Machine;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::support::{JOB, LIBRARY, Sandbox, eventually};

/// Rewrites the journals in `run`, so that this machine takes them for another's, as a login node would.
fn move_to_another_machine(sandbox: &Sandbox) {
    let here = Machine::this();
    for file in journal::files_in(&sandbox.path("run")).unwrap() {
        let mut bytes = fs::read(&file).unwrap();
        for name in [here.host.as_bytes(), &here.id.to_ne_bytes()] {
            let at = memchr::memmem::find(&bytes, name).unwrap();
            bytes[at] ^= 2;
        }
        fs::write(&file, bytes).unwrap();
        assert!(!here.has(&journal::read(&file).unwrap().process()));
    }
}

#[test]
fn a_killed_job_is_killed_on_a_login_node_too() {
    let sandbox = Sandbox::new();
    sandbox.rangeshim("run --out run --select send -- JOB -n 1 reduce kill");
    for _ in ["here", "elsewhere"] {
        let done = sandbox.rangeshim("report run").failed_with("measured nothing");
        assert!(!done.out.contains("still running"), "{done:?}");
        let status = sandbox.rangeshim("status run --format json").json();
        assert_eq!(status["ranks"][0]["state"], "killed, or left without `exit`");
        if Machine::this().has(&sandbox.journals("run")[0].process()) {
            move_to_another_machine(&sandbox);
        }
    }
}

#[test]
fn the_ages_of_copies_on_a_network_file_system_name_no_culprit() {
    let sandbox = Sandbox::new();
    let nfs = sandbox.compile("pretend_nfs.c", "nfs.so", &[]);
    fs::create_dir(sandbox.path("nfs")).unwrap();
    std::os::unix::fs::symlink("nfs", sandbox.path("run")).unwrap();
    let meeting = format!("lives-{}", std::process::id());
    // Each rank's journal is first copied when the rank starts, so rank 0's copy is the oldest.
    let ranks = [0, 1, 2].map(|rank: usize| {
        let settings = format!("dir=run RANK={rank} WORLD_SIZE=3 LD_PRELOAD={LIBRARY}:{}", nfs.display());
        let running = sandbox.start(sandbox.preloaded(JOB, &settings).args([
            "-n",
            "3",
            "-m",
            &meeting,
            "say:ready",
            "paced:100000",
        ]));
        eventually(|| sandbox.journals("run").len() > rank, || running.printed());
        std::thread::sleep(std::time::Duration::from_millis(300));
        running
    });
    ranks.iter().for_each(|rank| rank.wait_for("ready"));
    let journals = sandbox.journals("run");
    let culprit = journals.iter().find(|journal| journal.identity.rank == 2).unwrap();
    kill_process(Pid::from_raw(culprit.origin.pid as i32).unwrap(), Signal::KILL).unwrap();
    let culprits = || {
        let status = sandbox.rangeshim("status run --format json").json();
        Vec::from_iter(
            status["verdicts"].as_array().unwrap().iter().flat_map(|it| it["culprits"].as_array().unwrap().clone()),
        )
    };
    eventually(|| culprits() == [json!(2)], || format!("rank 2 among {:?}", culprits()));
    drop(ranks);
    assert_eq!(culprits(), [json!(2)], "the originals are still on this machine");

    journals.into_iter().for_each(|journal| fs::remove_file(journal.origin.original.unwrap()).unwrap());
    assert!(culprits().iter().all(|rank| rank == 2), "{:?}", culprits());
}
