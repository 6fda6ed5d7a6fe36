//! Reads the command line of Open MPI's `mpirun`, to tell whether it starts ranks that lack our environment variables.
//!
//! Ranks on this host inherit the whole environment. Those that it starts over ssh get only the variables that `-x` or
//! the parameter `mca_base_env_list` names. The `mpirun` of MPICH and of Intel MPI passes on everything.

use std::net::IpAddr;

use rangeshim_protocol::vars;

use super::command_line::{base_name, value_of};
use crate::base::launcher::MPI_LAUNCHERS;

pub const VARIABLE_LIST: &str = "mca_base_env_list";

/// The options that take no value, without their dashes, of which Open MPI accepts one or two.
const SWITCHES: &str = "allow-run-as-root bynode byslot d debug-daemons display-allocation display-map do-not-launch \
    enable-recovery leave-session-attached merge-stderr-to-stdout nolocal nooversubscribe oversubscribe pernode q quiet \
    report-bindings tag-output timestamp-output use-hwthread-cpus v verbose xml";
/// The options that take a parameter's name and then its value.
const PARAMETER_OPTIONS: [&str; 5] = ["mca", "gmca", "omca", "prtemca", "pmixmca"];

/// What an `mpirun` line says about where its ranks run, and which variables they get there.
#[derive(Default)]
pub struct Mpirun {
    hosts: Vec<String>,
    /// The variables that are passed on, each as `NAME` or `NAME=value`.
    passed: Vec<String>,
    /// Whether `mca_base_env_list` is set, beside which Open MPI refuses `-x`.
    pub has_variable_list: bool,
    is_told_to_use_ssh: bool,
    /// Whether the line has an option that the launchers of other MPIs lack.
    has_option_of_open_mpi: bool,
}

impl Mpirun {
    /// Reads the command line `words`, or returns `None` if its program is not Open MPI's launcher.
    pub fn of(words: &[String]) -> Option<Mpirun> {
        let (program, arguments) = words.split_first()?;
        if !MPI_LAUNCHERS.contains(&base_name(program)) {
            return None;
        }
        let mut mpirun = Mpirun::default();
        for parameter in [VARIABLE_LIST, "plm"] {
            if let Some(value) = vars::get(&format!("OMPI_MCA_{parameter}")) {
                mpirun.take_parameter(parameter, &value);
            }
        }
        // A line may start several programs, with a colon between them and options before each.
        arguments.split(|word| word == ":").for_each(|part| mpirun.take_options(part));
        (mpirun.has_option_of_open_mpi || is_installed_with_open_mpi(program)).then_some(mpirun)
    }

    /// Takes the options at the start of `words`. They end at the ranks' program, whose own arguments are left alone.
    fn take_options(&mut self, mut words: &[String]) {
        while let Some(word) = words.first().filter(|word| word.starts_with('-') && *word != "--") {
            let option = word.split('=').next().unwrap_or(word);
            let name = option.trim_start_matches('-');
            let value = value_of(words, &[option]).unwrap_or_default();
            self.has_option_of_open_mpi |= ["H", "x", "mca"].contains(&name);
            match name {
                "H" | "host" => self.hosts.extend(value.split(',').map(String::from)),
                "hostfile" | "machinefile" | "default-hostfile" => self.hosts.extend(hosts_in_file(value)),
                "x" => self.passed.push(value.into()),
                _ => {}
            }
            let length = if PARAMETER_OPTIONS.contains(&name) {
                self.take_parameter(value, words.get(2).map_or("", String::as_str));
                3
            } else if word.contains('=') || SWITCHES.split(' ').any(|switch| switch == name) {
                1
            } else {
                2
            };
            words = words.get(length..).unwrap_or_default();
        }
    }

    fn take_parameter(&mut self, name: &str, value: &str) {
        if name == VARIABLE_LIST {
            self.has_variable_list = true;
            self.passed.extend(value.split(';').map(String::from));
        }
        self.is_told_to_use_ssh |= name == "plm" && ["rsh", "ssh"].contains(&value);
    }

    /// The first host on which ranks seem to be started over ssh. Inside an allocation of Slurm there is none, because
    /// Open MPI then has `srun` start its daemons, which passes on the whole environment.
    pub fn host_over_ssh(&self) -> Option<&str> {
        if vars::get("SLURM_JOB_ID").is_some() && !self.is_told_to_use_ssh {
            return None;
        }
        self.hosts.iter().map(|host| without_slots(host)).find(|host| !host.is_empty() && !is_this_host(host))
    }

    /// Whether ranks on other hosts get the environment variable `name`.
    pub fn passes_on(&self, name: &str) -> bool {
        self.passed.iter().any(|setting| setting.split('=').next() == Some(name))
    }
}

/// Whether the file of `program` is Open MPI's. Other MPIs have an `mpirun` too, but no `ompi_info` beside it.
fn is_installed_with_open_mpi(program: &str) -> bool {
    let Some(file) = which::which(program).ok().and_then(|link| link.canonicalize().ok()) else { return false };
    // Debian puts all MPIs in one folder. Its `mpirun` is a link to one of them, which for MPICH is `mpiexec.hydra`.
    let is_hydra = file.extension().is_some_and(|extension| extension == "hydra");
    file.with_file_name("ompi_info").exists() && !is_hydra
}

/// The hosts in a hostfile, which has lines like `node1 slots=8 # a comment`. A missing file has none.
fn hosts_in_file(path: &str) -> Vec<String> {
    let text = std::fs::read_to_string(path).unwrap_or_default();
    text.lines().filter_map(|line| line.split('#').next()?.split_whitespace().next()).map(String::from).collect()
}

/// `node1` for `node1:8`.
fn without_slots(host: &str) -> &str {
    host.split(':').next().unwrap_or(host)
}

/// Whether `host` is known to name this machine. No name is looked up, so another name of it is not recognised.
fn is_this_host(host: &str) -> bool {
    if let Ok(address) = host.parse::<IpAddr>() {
        return address.is_loopback();
    }
    let system = rustix::system::uname();
    let own_name = system.nodename().to_string_lossy();
    host == "localhost" || host.split('.').next() == own_name.split('.').next()
}
