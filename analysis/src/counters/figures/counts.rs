//! A range's raw counts, each with the payload and the time of the work that it was counted for.

use rangeshim_protocol::metrics;

/// Counts of equal work. A range has one sample, or one for each pass if its sizes vary.
#[derive(Clone, Default)]
pub struct Sample {
    pub values: Vec<(String, f64)>,
    /// Of all ranks whose kernels were counted.
    pub payload: Option<u64>,
    /// The kernel's own time, where that is sound.
    pub time_ns: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct Count<'a> {
    /// As this GPU spells it.
    pub name: &'a str,
    pub value: f64,
    pub sample: &'a Sample,
}

impl Sample {
    /// `name` is spelt as in the presets.
    pub fn get(&self, name: &str) -> Option<Count<'_>> {
        let found = metrics::spellings(name).find_map(|name| self.values.iter().find(|(known, _)| *known == name));
        found.map(|(name, value)| Count { name, value: *value, sample: self })
    }
}

impl Count<'_> {
    pub fn per_payload_byte(&self) -> Option<f64> {
        self.sample.payload.filter(|bytes| *bytes != 0).map(|bytes| self.value / bytes as f64)
    }

    pub fn per_ns(&self) -> Option<f64> {
        self.sample.time_ns.filter(|time| *time != 0).map(|time| self.value / time as f64)
    }
}

pub fn find<'a>(samples: &'a [Sample], name: &str) -> Option<Count<'a>> {
    samples.iter().find_map(|sample| sample.get(name))
}

/// Two counts of the same work, so that one may be divided by the other.
pub fn pair<'a>(samples: &'a [Sample], one: &str, other: &str) -> Option<(Count<'a>, Count<'a>)> {
    samples.iter().find_map(|sample| sample.get(one).zip(sample.get(other)))
}
