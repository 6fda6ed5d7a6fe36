//! Names the `torch.nn.Module` that the calling thread is running, from copies of Python's memory alone.
//!
//! A module does not know its own name, so the name is put together from the stack and from the model. Take a thread
//! that is inside `model(x)`, `block(x)` and `proj(x)`:
//!
//! 1. `frames` finds those three modules, as the `self` of their methods' frames.
//! 2. `tree` looks for each of them below the one before. It finds `block` in a `ModuleList` of `model`, which is never
//!    called, and `proj` directly in `block`.
//! 3. `links` reads the keys under which each parent holds its child: `layers`, `12` and `proj`.
//!
//! `edges` remembers the results, so that a later call only checks that the memory they came from has not changed.

mod edges;
mod frames;
mod links;
mod tree;

use parking_lot::Mutex;

use self::frames::FrameReader;
use self::tree::Tree;
use super::python::Python;
use crate::base::memory::BlockReader;

/// What has been learnt about the job's functions and modules. Each lock is held across copies of memory only.
#[derive(Default)]
pub struct RunningModules {
    frames: Mutex<FrameReader>,
    tree: Mutex<Tree>,
}

impl RunningModules {
    /// Returns the dotted name of the module that the calling thread is running, if that is certain.
    pub fn name(&self, python: &Python) -> Option<String> {
        let mut reader = BlockReader::default();
        let frames = python.own_frames(&mut reader)?;
        let running = self.frames.lock().running_modules(python.layout, &frames, &mut reader)?;
        self.tree.lock().name(python.layout, &running.modules, running.begins_at_model)
    }
}
