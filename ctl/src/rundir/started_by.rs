//! Tells from a run's manifest how its ranks were started, which decides the advice for ranks that left no journal.

use rangeshim_analysis::report::StartedBy;

use super::manifest::Manifest;
use crate::base::launcher::MPI_LAUNCHERS;

/// The words that give a launcher away, wherever they stand in a job's line. The first row that matches counts.
const TELLING_WORDS: [(&[&str], StartedBy); 6] = [
    (&MPI_LAUNCHERS, StartedBy::Mpirun),
    (&["horovodrun"], StartedBy::Mpirun),
    (&["ray"], StartedBy::Ray),
    (&["deepspeed", "ds", "--deepspeed_hostfile"], StartedBy::DeepSpeed),
    (&["docker", "podman", "apptainer", "singularity", "enroot", "--container-image"], StartedBy::Container),
    (&["srun", "ssh", "pdsh", "kubectl"], StartedBy::RemoteShell),
];

/// How the ranks of the run with this `manifest` were started. A directory that only the library has written has none.
pub fn started_by(manifest: Option<&Manifest>) -> StartedBy {
    let Some(manifest) = manifest else { return StartedBy::Hand };
    let job = manifest.job();
    let texts = job.iter().filter_map(|word| str::from_utf8(word).ok());
    // Both halves of `--distributed-executor-backend=ray` count as words, and so does the last part of a path.
    let words = Vec::from_iter(texts.flat_map(|text| text.split('=')).filter_map(|word| word.rsplit('/').next()));
    let launcher = TELLING_WORDS.iter().find(|(telling, _)| words.iter().any(|word| telling.contains(word)));
    match launcher {
        // DeepSpeed runs on each node under `--no_ssh`, and its workers then inherit the library.
        Some((_, StartedBy::DeepSpeed)) | None if manifest.has_several_commands() => StartedBy::CommandOnEachNode,
        Some((_, launcher)) => *launcher,
        None => StartedBy::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use rangeshim_protocol::Policy;

    use super::*;
    use crate::rundir::CommandName;

    #[test]
    fn the_launcher_is_found_anywhere_in_the_jobs_line() {
        for (line, nodes, expected) in [
            ("env A=1 /opt/mpi/bin/mpirun -H a,b docker run app", None, StartedBy::Mpirun),
            ("vllm serve model --distributed-executor-backend=ray", None, StartedBy::Ray),
            ("deepspeed train.py", None, StartedBy::DeepSpeed),
            ("deepspeed --no_ssh train.py", Some(2), StartedBy::CommandOnEachNode),
            ("srun --container-image=a.sqsh app", None, StartedBy::Container),
            ("srun -N 2 app", None, StartedBy::RemoteShell),
            ("torchrun --nnodes 2 train.py --deepspeed ds.json", Some(2), StartedBy::CommandOnEachNode),
            ("python array.py", Some(1), StartedBy::Unknown),
        ] {
            let job = Vec::from_iter(line.split(' ').map(Into::into));
            let mut manifest = Manifest::new(CommandName::Run, &job, &Policy::default());
            manifest.nodes = nodes;
            manifest.step = None;
            assert_eq!(started_by(Some(&manifest)), expected, "{line}");
        }
        assert_eq!(started_by(None), StartedBy::Hand);
    }
}
