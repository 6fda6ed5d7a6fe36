//! Finds the modules in a thread's Python frames.
//!
//! A module is running while any of its methods is. That covers `module(x)`, whose `_call_impl` also runs the hooks in
//! which tensor parallelism communicates, and a direct call of `forward` or `generate`.

use std::collections::HashMap;

use crate::base::memory::{BlockReader, Trail};
use crate::sites::python::{self, ArgumentSlot, Code, Layout, OwnFrame, Table};

/// Each table of a [`FrameReader`] is emptied when it has more entries than this.
const MOST_REMEMBERED: usize = 1 << 14;

/// The functions in which a thread that Python started has its outermost frame. Autograd's threads begin elsewhere.
const THREAD_STARTS: [&str; 3] = ["<module>", "_run_module_as_main", "_bootstrap"];

/// The functions that start a backward pass, or that autograd calls during one. The modules outside such a frame are
/// not the parents of those inside it.
const BACKWARD_PASS: [&str; 4] = ["backward", "_engine_run_backward", "custom_backward", "unpack_hook"];

/// The folders of libraries that gather parameters ahead of their use, or in buckets. Their calls are not for the
/// module that happens to be running.
const SHARDING_LIBRARIES: [&str; 9] = [
    FSDP,
    "/torch/distributed/_composable/fsdp/",
    "/deepspeed/runtime/zero/",
    "/megatron/core/distributed/",
    "/megatron/core/optimizer/",
    "/megatron_fsdp/",
    "/apex/contrib/optimizers/",
    "/colossalai/zero/",
    "/fairscale/nn/data_parallel/",
];
const FSDP: &str = "/torch/distributed/fsdp/";

/// The functions of FSDP1 whose second argument, `handle`, holds the module that they communicate for.
const FSDP1_FUNCTIONS: [&str; 2] = ["_unshard", "_post_backward_hook"];

/// What the frames of one function tell about modules.
#[derive(Clone, Copy, Default)]
struct Role {
    /// Set if the function is a method. Holds where its `self` is.
    receiver: Option<ArgumentSlot>,
    /// Set for the [`FSDP1_FUNCTIONS`]. Holds where their `handle` is.
    fsdp1_handle: Option<ArgumentSlot>,
    shards_parameters: bool,
    is_backward_pass: bool,
    starts_thread: bool,
}

impl Role {
    fn of(layout: &Layout, code: &Code) -> Role {
        let (Some(file), Some(function)) = (code.file(layout), code.function(layout)) else { return Role::default() };
        let function = function.as_str();
        let has_handle = file.contains(FSDP) && FSDP1_FUNCTIONS.contains(&function);
        Role {
            receiver: code.argument(layout, 0, "self"),
            fsdp1_handle: if has_handle { code.argument(layout, 1, "handle") } else { None },
            shards_parameters: SHARDING_LIBRARIES.iter().any(|folder| file.contains(folder)),
            is_backward_pass: BACKWARD_PASS.contains(&function),
            starts_thread: THREAD_STARTS.contains(&function),
        }
    }
}

/// The modules that a thread is running.
pub struct Running {
    /// The modules' addresses, outermost first. The last is the one that the thread's present call is for.
    pub modules: Vec<usize>,
    /// Whether the job itself called the first module, which can then be a whole model. In a backward pass, the first
    /// module is any layer that is being recomputed.
    pub begins_at_model: bool,
}

#[derive(Default)]
pub struct FrameReader {
    roles: HashMap<Code, Role>,
    /// Whether a class is a module's. The method is in the key too, because another class can get a freed one's
    /// address.
    module_classes: HashMap<(Code, usize), bool>,
    /// The module of each of FSDP1's handles, with the memory that says so.
    handles: HashMap<usize, (usize, Trail)>,
}

impl FrameReader {
    /// Returns the modules in `frames`, which are innermost first. Returns `None` if there is none, or if the thread is
    /// working for an unknown module.
    pub fn running_modules(
        &mut self,
        layout: &Layout,
        frames: &[OwnFrame],
        reader: &mut BlockReader,
    ) -> Option<Running> {
        if self.roles.len().max(self.module_classes.len()).max(self.handles.len()) > MOST_REMEMBERED {
            *self = FrameReader::default();
        }
        let role_of = |frame: &OwnFrame| *self.roles.entry(frame.code).or_insert_with(|| Role::of(layout, &frame.code));
        let mut roles = Vec::from_iter(frames.iter().map(role_of));
        let backward_pass = roles.iter().position(|role| role.is_backward_pass);
        let begins_at_model = backward_pass.is_none() && roles.last()?.starts_thread;
        if let Some(depth) = backward_pass {
            roles.truncate(depth);
        }
        let receivers = self.receiving_modules(layout, frames, &roles, reader)?;
        let mut modules = Vec::from_iter(receivers.iter().rev().map(|(_, module)| *module));

        // The frames from the innermost module's method inwards show whether the call is that module's own.
        let inner_roles = receivers.first().map_or(&roles[..], |(depth, _)| &roles[..=*depth]);
        if inner_roles.iter().any(|role| role.shards_parameters) {
            let (frame, slot) = frames.iter().zip(inner_roles).find_map(|(it, role)| Some((it, role.fsdp1_handle?)))?;
            modules.push(self.module_of_handle(layout, slot.read(frame.address, reader)?)?);
        }
        modules.dedup();
        (!modules.is_empty()).then_some(Running { modules, begins_at_model })
    }

    /// Returns the depth and the `self` of each frame that runs a method of a module, innermost first.
    fn receiving_modules(
        &mut self,
        layout: &Layout,
        frames: &[OwnFrame],
        roles: &[Role],
        reader: &mut BlockReader,
    ) -> Option<Vec<(usize, usize)>> {
        let receiver = |depth: usize| Some((depth, roles[depth].receiver?.read(frames[depth].address, reader)?));
        let mut receivers = Vec::from_iter((0..roles.len()).filter_map(receiver));
        // A module's methods call each other, so one object is often the `self` of several frames in a row. The
        // innermost of them is kept.
        receivers.dedup_by_key(|(_, object)| *object);
        let classes = python::classes_of(&Vec::from_iter(receivers.iter().map(|(_, object)| *object)))?;
        let mut modules = Vec::new();
        for ((depth, object), class) in receivers.into_iter().zip(classes) {
            let is_module = self.module_classes.entry((frames[depth].code, class));
            if *is_module.or_insert_with(|| python::inherits_from(layout, class, c"Module")) {
                modules.push((depth, object));
            }
        }
        Some(modules)
    }

    /// Returns the module whose parameters the `FlatParamHandle` at `handle` holds.
    fn module_of_handle(&mut self, layout: &Layout, handle: usize) -> Option<usize> {
        if let Some((module, trail)) = self.handles.get(&handle)
            && trail.is_unchanged()
        {
            return Some(*module);
        }
        let mut trail = Trail::default();
        let module = Table::attribute(layout, handle, "_fully_sharded_module", &mut trail)?;
        self.handles.insert(handle, (module, trail));
        Some(module)
    }
}
