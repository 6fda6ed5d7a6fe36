//! The environment variables that the library reads.

pub const SELECT: &str = "RANGESHIM_SELECT";
pub const RANKS: &str = "RANGESHIM_RANKS";
pub const MARKER: &str = "RANGESHIM_MARKER";
pub const METRICS: &str = "RANGESHIM_METRICS";
pub const EACH: &str = "RANGESHIM_EACH";
pub const CUPTI: &str = "RANGESHIM_CUPTI";
pub const TIME: &str = "RANGESHIM_TIME";
pub const EXPLAIN: &str = "RANGESHIM_EXPLAIN";
pub const POLICY: &str = "RANGESHIM_POLICY";
pub const DIR: &str = "RANGESHIM_DIR";
pub const CALLS: &str = "RANGESHIM_CALLS";
pub const SITES: &str = "RANGESHIM_SITES";
pub const PLUGIN: &str = "RANGESHIM_PLUGIN";
pub const RANK: &str = "RANGESHIM_RANK";
pub const WAIT: &str = "RANGESHIM_WAIT";
pub const LOG: &str = "RANGESHIM_LOG";

/// A variable's value. Blank counts as unset, because that is how launch scripts clear one.
pub fn get(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

/// A variable that holds a path, which need not be UTF-8.
pub fn path(name: &str) -> Option<std::path::PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(Into::into)
}
