//! Hash functions: one whose results all ranks agree on, for communicator ids, and one for use within a process, as for
//! the GPU work inside a profiler range.

use std::hash::{DefaultHasher, Hash, Hasher};

/// Returns a hash of `value` that may be compared only within this process.
pub fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Returns the FNV-1a hash of `bytes` followed by `numbers`. The hash is the same on every machine and in every build,
/// so ranks can use it as a shared id.
pub fn stable_id(bytes: &[u8], numbers: impl IntoIterator<Item = u64>) -> u64 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(bytes);
    for number in numbers {
        hasher.write(&number.to_le_bytes());
    }
    hasher.finish()
}

#[cfg(test)]
mod tests {
    #[test]
    fn ids_never_change() {
        assert_eq!(
            [super::stable_id(b"a", []), super::stable_id(b"a", [1])],
            [0xaf63_dc4c_8601_ec8c, 0xdedf_9f98_2e43_402d]
        );
    }
}
