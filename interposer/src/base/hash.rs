//! One hash for communicator ids and for the contents of ranges.

use std::hash::{DefaultHasher, Hash, Hasher};

/// Equal for equal values in every process that runs this build of the library.
pub fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
