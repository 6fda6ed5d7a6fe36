//! How often a job's processes touch a run directory that they share, so that the load on a file server stays bounded
//! as the job grows. `docs/reference/nodes.md` gives the load that follows from these rules.

use std::time::Duration;

/// All of a job's processes together poll one shared file at most this often in a second, unless that would stretch
/// each one's interval past [`LONGEST_POLL`].
const LOOKS_A_SECOND: u32 = 1000;
const LONGEST_POLL: Duration = Duration::from_secs(5);

/// All ranks together copy their journals to a network file system this often in a second, as long as each rank's
/// interval stays between [`SHORTEST_COPY`] and [`LONGEST_COPY`].
const COPIES_A_SECOND: u32 = 200;
const SHORTEST_COPY: Duration = Duration::from_secs(5);
const LONGEST_COPY: Duration = Duration::from_secs(20);

/// Returns the least time that a process lets pass between two polls of a file that `watchers` processes poll.
pub fn poll_interval(watchers: u32) -> Duration {
    (Duration::from_secs(watchers.into()) / LOOKS_A_SECOND).min(LONGEST_POLL)
}

/// The time between two copies of a rank's journal to a network file system.
pub fn copy_interval(ranks: u32) -> Duration {
    (Duration::from_secs(ranks.into()) / COPIES_A_SECOND).clamp(SHORTEST_COPY, LONGEST_COPY)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_load_is_what_the_manual_says() {
        let a_second = |interval: fn(u32) -> Duration, ranks: u32| f64::from(ranks) / interval(ranks).as_secs_f64();
        assert_eq!([1000, 10_000].map(|ranks| a_second(poll_interval, ranks)), [1000.0, 2000.0]);
        assert_eq!([1000, 10_000].map(|ranks| a_second(copy_interval, ranks)), [200.0, 500.0]);
    }
}
