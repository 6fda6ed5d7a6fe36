//! Runs a made-up job as processes, under the library and over the stand-ins.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use rangeshim_protocol::vars;
use rustix::process::{self, Pid, Signal};

use super::job::{Act, Job};
use crate::analysis::hangs::Verdict;
use crate::analysis::status::Status;
use crate::analysis::status::lives::Lives;

pub struct Running {
    launcher: Child,
    folder: tempfile::TempDir,
}

impl Running {
    /// A rank that gets to its launch in `stops` takes the step `last_act` there.
    pub fn start(job: &Job, stops: &[usize], last_act: &str) -> Running {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new(concat!(env!("OUT_DIR"), "/standin-job"));
        command
            .env_clear()
            .env("LD_PRELOAD", concat!(env!("OUT_DIR"), "/librangeshim.so"))
            .env(vars::DIR, folder.path());
        command.args(["-n", &job.programs.len().to_string()]);
        command.args(job.cuts.iter().map(|(stride, size)| format!("cut:{stride}:{size}")));
        for (rank, stop) in stops.iter().enumerate().take(job.programs.len()) {
            command.args(script(job, rank, *stop, last_act).iter().map(|step| format!("{rank}/{step}")));
        }
        // Ranks that are done wait for the rest, as they do in a job's last barrier.
        command.args((!last_act.is_empty()).then_some("await:never"));
        Running { launcher: command.process_group(0).spawn().unwrap(), folder }
    }

    pub fn outcome(&mut self) -> Option<ExitStatus> {
        self.launcher.try_wait().unwrap()
    }

    pub fn verdicts(&self) -> Vec<Verdict> {
        Status::load(self.folder.path(), &[], &Lives::at_a_glance()).unwrap().verdicts
    }

    /// Returns once there is no objection to the verdicts, and fails if one lasts.
    pub fn look_until(&self, objection: impl Fn(&[Verdict]) -> Option<String>) {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            std::thread::sleep(Duration::from_secs(1));
            let Some(objection) = objection(&self.verdicts()) else { return };
            assert!(Instant::now() < deadline, "{objection}");
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.outcome().is_none() {
            _ = process::kill_process_group(Pid::from_child(&self.launcher), Signal::KILL);
            _ = self.launcher.wait();
        }
    }
}

fn script(job: &Job, rank: usize, stop: usize, last_act: &str) -> Vec<String> {
    let call = |&Act { op, group, size, peer }: &Act| {
        let comm = job.groups[..group].iter().filter(|members| members.contains(&rank)).count();
        let peer = job.groups[group].iter().position(|member| Some(*member) == peer).unwrap_or(0);
        [format!("use:{comm}"), format!("{}:{size}:{peer}", op.name())]
    };
    let mut steps = Vec::new();
    for launches in job.programs[rank][..stop.min(job.programs[rank].len())].chunk_by(|one, next| one.0 == next.0) {
        for (_, acts) in launches {
            let calls = acts.iter().flat_map(call);
            match acts.len() {
                1 => steps.extend(calls),
                _ => steps.extend(["(".into()].into_iter().chain(calls).chain([")".into()])),
            }
        }
        steps.push("sync".into());
    }
    steps.extend((stop != usize::MAX).then(|| last_act.into()));
    steps
}
