//! Copies the output of a job that we may end. Once we are ending the job, its output goes to a log file, so that the
//! pages of tracebacks that an interrupted launcher prints do not bury our report.

use std::fs::File;
use std::io::{self, PipeReader, Read, Write};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, OnceLock, RwLock};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use crate::base::{output, secrets};
use crate::rundir::RunDir;

/// How long one round of waiting for the end of a job's output lasts. The wait is bounded, because a process that has
/// outlived the job may hold the pipe open for ever.
const DRAIN_WAIT: Duration = Duration::from_millis(300);
/// How many rounds of [`DRAIN_WAIT`] we wait at most for the end of a job's output.
const DRAIN_ROUNDS: usize = 4;
/// The size of one read from the job's pipe, which is all that a pipe holds by default on Linux.
const READ_BYTES: usize = 64 << 10;

/// Where a job's standard output goes.
#[derive(Clone, Copy, PartialEq)]
pub enum JobOutput {
    /// The job writes to our standard output.
    Own,
    /// The job's standard output goes to our standard error, so that our standard output holds only our report.
    Merged,
}

/// Copies a job's output to our own streams, or to a log file once [`Relay::divert`] has been called.
pub struct Relay {
    log_path: PathBuf,
    /// The log file that takes the job's output once [`Relay::divert`] has been called. If the file could not be
    /// created, this holds `None`, and the output is still shown.
    log: Arc<OnceLock<Option<File>>>,
    /// A channel that carries nothing. It disconnects when every thread that copies the job's output has read its pipe
    /// to the end.
    output_ended: Receiver<()>,
    /// Each thread that copies the job's output holds this lock shared during a write, which can be slow if our own
    /// output is read slowly. Taking the lock exclusively waits for those writes to finish.
    writing: Arc<RwLock<()>>,
}

impl Relay {
    /// Gives `command` pipes for its standard output and error, and starts a thread that copies from each.
    pub fn attach(command: &mut Command, run: &RunDir, job_output: JobOutput) -> io::Result<Relay> {
        // Nothing is ever sent on this channel. Each copying thread holds a sender, so the channel disconnects once all
        // the job's output has been copied.
        let (alive, output_ended) = crossbeam_channel::bounded(0);
        let relay = Relay { log_path: run.ending_log(), log: Arc::default(), output_ended, writing: Arc::default() };
        let (stderr_reader, stderr_writer) = io::pipe()?;
        relay.spawn_copier(stderr_reader, io::stderr(), alive.clone());
        match job_output {
            JobOutput::Merged => {
                // The job's standard output joins its standard error, so that our standard output holds only our
                // report.
                command.stdout(stderr_writer.try_clone()?);
            }
            JobOutput::Own => {
                let (stdout_reader, stdout_writer) = io::pipe()?;
                relay.spawn_copier(stdout_reader, io::stdout(), alive);
                command.stdout(stdout_writer);
            }
        }
        command.stderr(stderr_writer);
        Ok(relay)
    }

    /// Starts a thread that copies the job's output from `pipe` to `our_stream`. After [`Relay::divert`] it copies to
    /// the log file instead, with secrets masked. The thread drops `alive` when it ends.
    fn spawn_copier(&self, mut pipe: PipeReader, mut our_stream: impl Write + Send + 'static, alive: Sender<()>) {
        let log = Arc::clone(&self.log);
        let writing = Arc::clone(&self.writing);
        std::thread::spawn(move || {
            let _alive = alive;
            let mut buffer = vec![0; READ_BYTES];
            // A secret that must be masked can be split between two reads from the pipe. So bytes that may be the start
            // of a secret wait here for the next read.
            let mut held_back = Vec::new();
            while let Ok(length @ 1..) = pipe.read(&mut buffer) {
                // Hold this lock while we write out a chunk of the job's output. After the job's end, `drain` takes the
                // lock exclusively, so that `rangeshim` does not exit in the middle of a slow write.
                let _writing = writing.read();
                // Once we begin to end the job, its output goes to a log file, so that its tracebacks do not bury our
                // report. Until then, or if that file could not be created, it goes to our own stdout or stderr.
                let written = match log.get().and_then(Option::as_ref) {
                    Some(mut file) => {
                        let mut masked = secrets::mask_own(&[&held_back, &buffer[..length]].concat());
                        held_back = masked.split_off(masked.len() - secrets::unfinished_at_end(&masked));
                        file.write_all(&masked)
                    }
                    None => our_stream.write_all(&buffer[..length]).and_then(|()| our_stream.flush()),
                };
                // Whoever reads our output has gone. Leaving the loop closes the job's pipe, so the job gets the broken
                // pipe that it would get without us.
                if written.is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
                    break;
                }
            }
            if let Some(mut file) = log.get().and_then(Option::as_ref) {
                _ = file.write_all(&held_back);
            }
        });
    }

    /// Sends the job's later output to the log file. Returns whether this call has done so: `false` means that the
    /// output was diverted before, or that the file cannot be created.
    pub fn divert(&self) -> bool {
        self.log.get().is_none() && self.log.get_or_init(|| File::create(&self.log_path).ok()).is_some()
    }

    /// Sends the job's later output to a log file, and tells the user the file's path.
    pub fn divert_and_announce(&self) {
        if self.divert() {
            output::say(format_args!("ending the job; what it prints from here on is in {}", self.log_path.display()));
        }
    }

    /// Waits until the output of a job that has ended has been copied. If a leftover process keeps the job's pipe open,
    /// this gives up after a short time, but it always lets a write that is under way finish.
    pub fn drain(&self) {
        for _ in 0..DRAIN_ROUNDS {
            // Nothing is ever sent on this channel. It disconnects once every thread that copies the output has
            // finished.
            if self.output_ended.recv_timeout(DRAIN_WAIT) != Err(RecvTimeoutError::Timeout) {
                return;
            }
            // A copying thread holds this lock shared while it writes, which is slow if our own output is read slowly.
            // Taking the lock exclusively, and releasing it at once, waits for that write.
            drop(self.writing.write());
        }
    }
}
