//! The threads and streams that launch a rank's own kernels, as far as `rangeshim explain` has seen them. It hears of
//! only one launch between two samples, so the busiest are known first.

use std::cmp::Reverse;

use parking_lot::Mutex;

use crate::sites::{PythonThread, Stack};
use crate::state::streams::StreamSet;

const MOST_THREADS: usize = 4;
/// All counts of launches are halved when one reaches this, so that a thread that has stopped launching is overtaken.
const HIGHEST_COUNT: u32 = 512;

#[derive(Default)]
pub struct Launchers {
    pub streams: StreamSet,
    /// Each Python thread with its count of launches, the highest first. This lock is for memory only.
    threads: Mutex<Vec<(PythonThread, u32)>>,
    /// In a process without Python, the stack of the latest launch that the sampler has heard of.
    pub native_stack: Mutex<Option<&'static Stack>>,
}

impl Launchers {
    pub fn count_launch_by(&self, thread: PythonThread) {
        let mut threads = self.threads.lock();
        match threads.iter_mut().find(|(known, _)| *known == thread) {
            Some((_, count)) => *count += 1,
            None => {
                threads.truncate(MOST_THREADS - 1);
                threads.push((thread, 1));
            }
        }
        threads.sort_by_key(|(_, count)| Reverse(*count));
        if threads[0].1 >= HIGHEST_COUNT {
            threads.iter_mut().for_each(|(_, count)| *count /= 2);
        }
    }

    /// The threads that make a fair share of the launches, the busiest first. One that launches seldom, such as a
    /// logger's, is idle for reasons that do not hold the job up.
    pub fn busy_threads(&self) -> Vec<PythonThread> {
        let threads = self.threads.lock();
        let busy = threads.iter().filter(|(_, count)| 4 * count >= threads[0].1);
        busy.map(|(thread, _)| *thread).collect()
    }
}
