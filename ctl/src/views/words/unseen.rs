//! The warning that some ranks have left no journal, with the advice on how to reach them. Every command prints this.

use rangeshim_analysis::job::UnseenRanks;
use rangeshim_analysis::report::StartedBy;
use rangeshim_protocol::spelling::counted;

use super::names::Names;
use crate::rundir::{self, Manifest};

const VARIABLES: &str = "the variables that the job's rangeshim command prints with --dry-run";
const SHARED_PATHS: &str = "Every node must see the run directory (--out) and the library; \
                            `rangeshim lib-path --dir DIR` puts the library in a shared folder";

/// The warnings for the `unseen` ranks, which have left no journal.
pub fn sentences(unseen: &[UnseenRanks], names: Names, manifest: Option<&Manifest>) -> Vec<String> {
    let started_by = rundir::started_by(manifest);
    unseen.iter().map(|unseen| sentence(unseen, started_by, names)).collect()
}

pub fn sentence(unseen: &UnseenRanks, started_by: StartedBy, names: Names) -> String {
    let who = match unseen.numbers[..] {
        [] => format!("at least {} of the job's communicators", counted(unseen.count.into(), "rank", "ranks")),
        _ => names.ranks(unseen.ids()),
    };
    let them = if unseen.count == 1 { "it" } else { "them" };
    format!("{who} left no journal in the run directory, so rangeshim cannot see {them}. {}", advice(started_by))
}

/// Why ranks that were started in this way usually leave no journal, and what to do about it.
fn advice(started_by: StartedBy) -> String {
    match started_by {
        StartedBy::Mpirun => format!(
            "On other hosts, Open MPI's ranks get only the variables that -x names. Add `-x NAME` to mpirun for \
             each of {VARIABLES}, such as LD_PRELOAD. {SHARED_PATHS}"
        ),
        StartedBy::Ray => format!(
            "Ray's workers do not inherit LD_PRELOAD. Give them {VARIABLES}, as `env_vars` of Ray's runtime \
             environment. {SHARED_PATHS}"
        ),
        StartedBy::DeepSpeed => format!(
            "DeepSpeed starts other nodes over ssh, which drops LD_PRELOAD. Put {VARIABLES} in .deepspeed_env, one on \
             each line. {SHARED_PATHS}"
        ),
        StartedBy::Container => "A container has variables and files of its own. Run rangeshim inside each container, \
                                 in front of the job's command, with --out in a folder that all of them mount"
            .into(),
        StartedBy::RemoteShell => format!(
            "Ranks that srun or ssh starts on other nodes may lack LD_PRELOAD, or the files that it names. Run \
             rangeshim on those nodes, as in `srun rangeshim … -- JOB`. {SHARED_PATHS}"
        ),
        StartedBy::CommandOnEachNode => "Check that this rangeshim command runs on every node, and that --out names \
                                         one folder on a file system that all nodes share"
            .into(),
        StartedBy::Hand => format!(
            "Set LD_PRELOAD and RANGESHIM_DIR for every rank, on every node and in every container. {SHARED_PATHS}"
        ),
        StartedBy::Unknown => format!(
            "If the job is started on several nodes, run this command on each, with --nodes N and the same --out on a \
             shared file system. If a launcher or a container drops LD_PRELOAD, give its processes {VARIABLES}"
        ),
    }
}
