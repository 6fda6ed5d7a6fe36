//! Reads how one module holds another: as an entry of the dict in its attribute `_modules`.

use crate::base::memory::Trail;
use crate::sites::python::{self, Layout, Table};

/// The keys under which wrappers hold a whole model: DDP and the like, `torch.compile`, and FSDP1.
const WRAPPED_MODEL_KEYS: [&str; 3] = ["module", "_orig_mod", "_fsdp_wrapped_module"];
/// A child with a longer key, in bytes, gets no name.
const LONGEST_KEY: usize = 256;

/// One part of a module's dotted name.
pub struct Link {
    pub key: String,
    /// Whether the parent only wraps the child.
    pub is_wrapping: bool,
    /// The memory that leads from the parent to the key and to the child. If the parent is alive and this is unchanged,
    /// then the link holds, even if the objects have been replaced by others at the same addresses.
    pub trail: Trail,
}

impl Link {
    /// Returns the link from `parent` to `child`, if the parent holds that child. As in `named_modules()`, a child
    /// that it holds twice has its first key.
    pub fn read(layout: &Layout, parent: usize, child: usize) -> Option<Link> {
        let mut trail = Trail::default();
        let dict = Table::attribute(layout, parent, "_modules", &mut trail)?;
        let table = Table::of_dict(layout, dict, &mut trail)?;
        let index = table.values()?.iter().position(|value| *value == child)?;
        let (key_object, value) = table.entry(index, &mut trail)?;
        let (key, characters) = python::locate_string(layout, key_object)?;
        if value != child || key.len() > LONGEST_KEY {
            return None;
        }
        // Another string can get the address of a freed key, so the characters belong in the trail too.
        trail.read(characters.start, &mut vec![0; characters.len()])?;
        let is_wrapping = WRAPPED_MODEL_KEYS.contains(&key.as_str()) && Table::count_items(dict, &mut trail)? == 1;
        Some(Link { key, is_wrapping, trail })
    }
}

/// Returns the modules that `parent` holds.
pub fn children(layout: &Layout, parent: usize) -> Option<Vec<usize>> {
    let mut trail = Trail::default();
    let dict = Table::attribute(layout, parent, "_modules", &mut trail)?;
    let mut values = Table::of_dict(layout, dict, &mut trail)?.values()?;
    // A deleted entry has a null value.
    values.retain(|value| *value != 0);
    Some(values)
}

/// Joins the keys of `links`, which lead down from a model, leaving out the wrappers around that model. Returns `None`
/// if no key is left.
pub fn dotted_name(links: &[&Link]) -> Option<String> {
    let keys = Vec::from_iter(links.iter().skip_while(|link| link.is_wrapping).map(|link| link.key.as_str()));
    (!keys.is_empty()).then(|| keys.join("."))
}
