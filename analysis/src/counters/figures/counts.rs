//! A range's raw counts, each with the payload and the time of the work that it was counted for.

use rangeshim_protocol::metrics;

use crate::thresholds::{FEWEST_BYTES_IN_MEMORY, FEWEST_PAYLOAD_BYTES};

/// Counter values that were all taken over the same amount of work. A profiled range has one such set, or one for each
/// pass of counter collection if its calls' sizes vary.
#[derive(Clone, Default)]
pub struct CountedWork {
    /// Each metric's name and value.
    pub values: Vec<(String, f64)>,
    /// The payload of all ranks whose kernels were counted, in bytes.
    pub payload: Option<u64>,
    /// How long the kernel itself ran, if that is known and can be trusted.
    pub time_ns: Option<u64>,
}

/// One metric's value, and the work that it was counted for.
#[derive(Clone, Copy)]
pub struct Count<'a> {
    /// The metric's name, as this GPU spells it.
    pub name: &'a str,
    pub value: f64,
    work: &'a CountedWork,
}

impl CountedWork {
    /// The value of the metric that our built-in metric presets call `name`, under whichever name this GPU has for it.
    fn get(&self, name: &str) -> Option<Count<'_>> {
        let found = metrics::spellings(name).find_map(|name| self.values.iter().find(|(known, _)| *known == name));
        found.map(|(name, value)| Count { name, value: *value, work: self })
    }
}

impl Count<'_> {
    /// Whether the payload is so small that the kernel's own code and flags make up most of any count.
    pub fn has_tiny_payload(&self) -> bool {
        self.work.payload.is_some_and(|bytes| bytes < FEWEST_PAYLOAD_BYTES)
    }

    /// Whether this count of bytes is over `per_byte` for each byte of payload, by more than a kernel's flags can add.
    pub fn exceeds(&self, per_byte: f64) -> bool {
        self.work.payload.is_some_and(|bytes| self.value > per_byte * bytes as f64 + FEWEST_BYTES_IN_MEMORY)
    }

    pub fn per_payload_byte(&self) -> Option<f64> {
        self.work.payload.filter(|bytes| *bytes != 0).map(|bytes| self.value / bytes as f64)
    }

    pub fn per_ns(&self) -> Option<f64> {
        self.work.time_ns.filter(|time| *time != 0).map(|time| self.value / time as f64)
    }
}

/// The value of the metric `name`, from the first entry of `counted` that has it.
pub fn find<'a>(counted: &'a [CountedWork], name: &str) -> Option<Count<'a>> {
    counted.iter().find_map(|work| work.get(name))
}

/// Counts of all the metrics `names` for the same work, so that one may be divided by another.
pub fn together<'a, const N: usize>(counted: &'a [CountedWork], names: [&str; N]) -> Option<[Count<'a>; N]> {
    counted.iter().find_map(|work| Vec::from_iter(names.iter().filter_map(|name| work.get(name))).try_into().ok())
}
