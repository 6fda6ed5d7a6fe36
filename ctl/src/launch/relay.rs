//! Passes on the output of a job that we may end. What a launcher prints when it is interrupted, often pages of
//! tracebacks, then goes to a log, and does not bury the result.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, OnceLock, RwLock};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use crate::base::{output, secrets};
use crate::rundir::RunDir;

/// How long and how often the end of the output is waited for, which a process that has left the job may hold open.
const LINGER: Duration = Duration::from_millis(300);
const ROUNDS: usize = 4;

pub struct Relay {
    path: PathBuf,
    /// Set once the output is diverted. Without a file, it is still shown.
    log: Arc<OnceLock<Option<File>>>,
    /// Disconnected once all output has ended.
    ended: Receiver<()>,
    /// Shared while output is being passed on, which takes as long as our own reader does.
    writing: Arc<RwLock<()>>,
}

impl Relay {
    /// The job's standard output goes to ours, or `merges` with our standard error.
    pub fn attach(command: &mut Command, run: &RunDir, merges: bool) -> io::Result<Relay> {
        let (alive, ended) = crossbeam_channel::bounded(0);
        let relay = Relay { path: run.ending_log(), log: Arc::default(), ended, writing: Arc::default() };
        let (reader, writer) = io::pipe()?;
        relay.pass_on(reader, io::stderr(), alive.clone());
        if merges {
            command.stdout(writer.try_clone()?);
        } else {
            let (reader, writer) = io::pipe()?;
            relay.pass_on(reader, io::stdout(), alive);
            command.stdout(writer);
        }
        command.stderr(writer);
        Ok(relay)
    }

    fn pass_on(&self, mut pipe: PipeReader, mut shown: impl Write + Send + 'static, alive: Sender<()>) {
        let (log, writing) = (Arc::clone(&self.log), Arc::clone(&self.writing));
        std::thread::spawn(move || {
            let (_alive, mut buffer) = (alive, vec![0; 64 << 10]);
            // The end of the last read, if a secret may begin there.
            let mut held_back = Vec::new();
            while let Ok(length @ 1..) = pipe.read(&mut buffer) {
                let _writing = writing.read();
                let written = match log.get().and_then(Option::as_ref) {
                    Some(mut file) => {
                        let mut masked = secrets::mask_own(&[&held_back, &buffer[..length]].concat());
                        held_back = masked.split_off(masked.len() - secrets::unfinished_at_end(&masked));
                        file.write_all(&masked)
                    }
                    None => shown.write_all(&buffer[..length]).and_then(|()| shown.flush()),
                };
                // Closing the pipe tells the job, as it would be told without us.
                if written.is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
                    break;
                }
            }
            if let Some(mut file) = log.get().and_then(Option::as_ref) {
                _ = file.write_all(&held_back);
            }
        });
    }

    /// Sends all later output to the log. One of a job's tasks `announces` that.
    pub fn divert(&self, announces: bool) {
        if self.log.get().is_none() && self.log.get_or_init(|| File::create(&self.path).ok()).is_some() && announces {
            output::say(format_args!("ending the job; what it prints from here on is in {}", self.path.display()));
        }
    }

    /// The job has ended.
    pub fn drain(&self) {
        for _ in (0..ROUNDS).take_while(|_| self.ended.recv_timeout(LINGER) == Err(RecvTimeoutError::Timeout)) {
            drop(self.writing.write());
        }
    }
}
