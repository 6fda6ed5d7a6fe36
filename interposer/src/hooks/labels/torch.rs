//! The hooks for the C++ functions by which PyTorch opens and closes a `record_function`, and by which DDP reduces a
//! bucket. PyTorch calls them through the dynamic linker, even from inside its own library.
//!
//! A mangled name spells out the types of the function's arguments. So a version of PyTorch in which those differ never
//! reaches these hooks, and just gives no labels.

use std::ops::Range;

use once_cell::race::OnceBox;

use crate::base::switches::FOLLOWING_LABELS;
use crate::base::{guard, log};
use crate::loader::indirect_result::hook_with_indirect_result;
use crate::loader::{Hook, Route, hook, scope, trampoline};
use crate::sites::LabelKey;
use crate::sources::labels::{self, EnteredRecord};
use crate::torch::strings::StringLayout;

pub static HOOKS: &[&Hook] = &[&enter::HOOK, &enter_with_old_strings::HOOK, &end::HOOK, &run_comm_hook::HOOK];

/// Exports the `HOOK` of the current module under the mangled `$name`.
macro_rules! export {
    ($name:ident) => {
        trampoline!($name, route_call, HOOK);

        extern "C" fn route_call(_: usize, _: usize, caller: usize) -> Route {
            route(&HOOK, caller)
        }
    };
}

/// Defines a hook for `torch::autograd::profiler::record_function_enter_new(name, arguments)`, which returns a pointer
/// to a new object that holds a `RecordFunction`.
macro_rules! hook_enter {
    ($module:ident, $layout:expr, $name:ident) => {
        mod $module {
            use super::*;

            hook_with_indirect_result!($name; busy(&FOLLOWING_LABELS) |arguments, forward| {
                let returned = forward();
                let result = arguments.fits(returned).then_some(arguments.result);
                labels::enter_record(EnteredRecord { name: arguments.first, layout: $layout, result });
                returned
            });
            export!($name);
        }
    };
}

hook_enter!(
    enter,
    StringLayout::Cxx11,
    _ZN5torch8autograd8profiler25record_function_enter_newERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEERKSt8optionalIS7_E
);
hook_enter!(
    enter_with_old_strings,
    StringLayout::CopyOnWrite,
    _ZN5torch8autograd8profiler25record_function_enter_newERKSsRKSt8optionalISsE
);

/// `at::RecordFunction::end()`, which PyTorch also calls for many a `RecordFunction` that is no label.
mod end {
    use super::*;

    hook!(_ZN2at14RecordFunction3endEv(this: usize) -> usize; busy(&FOLLOWING_LABELS) |_, forward| {
        labels::close(LabelKey::Recorded(this));
        forward()
    });
    export!(_ZN2at14RecordFunction3endEv);
}

/// `c10d::Reducer::run_comm_hook(GradBucket &)`, which makes the bucket's collectives and returns a future.
mod run_comm_hook {
    use super::*;

    hook_with_indirect_result!(_ZN4c10d7Reducer13run_comm_hookERNS_10GradBucketE; busy(&FOLLOWING_LABELS) |arguments, forward| {
        labels::reduce_bucket(arguments.second, forward)
    });
    export!(_ZN4c10d7Reducer13run_comm_hookERNS_10GradBucketE);
}

/// Where the calls from one library go. PyTorch's libraries cannot be unloaded, so this holds for good.
struct LibraryRoutes {
    callers: Range<usize>,
    /// For each of [`HOOKS`], the thunk that forwards to the function which that library would have reached without us.
    thunks: Vec<Option<usize>>,
}

static ROUTES: [OnceBox<LibraryRoutes>; 16] = [const { OnceBox::new() }; 16];

/// Decides where a call of `hook`'s export from the code at `caller` goes. A process may hold two copies of PyTorch.
fn route(hook: &'static Hook, caller: usize) -> Route {
    let thunk = guard::contain(|| {
        let index = HOOKS.iter().position(|known| std::ptr::eq(*known, hook))?;
        let known = ROUTES.iter().map_while(OnceBox::get).find(|routes| routes.callers.contains(&caller));
        known.and_then(|routes| routes.thunks[index]).or_else(|| find_routes(caller)[index])
    });
    Route::jump(thunk.flatten().or_else(|| scope::linked_target(hook.name, caller)).unwrap_or_else(|| {
        // Without our export, the dynamic linker would have ended the job here.
        log::warn(format_args!("the job called {:?}, which no loaded library has", hook.name));
        std::process::abort()
    }))
}

/// Looks up all of PyTorch's functions at once for the library of `caller`. A DataLoader's forked worker then finds
/// them ready, and need not take the loader's lock, which another thread of its parent may have held.
#[cold]
fn find_routes(caller: usize) -> Vec<Option<usize>> {
    let callers = scope::object_extent(caller);
    let find = |hook: &&'static Hook| {
        let real = scope::linked_target(hook.name, caller)?;
        let thunk = hook.wrap(real);
        // Nearly all calls come from the library that has the function, so those get the export's one shortcut.
        if callers.contains(&real) {
            hook.shortcuts.open_for_callers_for_good(callers.clone(), thunk);
        }
        Some(thunk)
    };
    let thunks = Vec::from_iter(HOOKS.iter().map(find));
    if let Some(free) = ROUTES.iter().find(|routes| routes.get().is_none()) {
        _ = free.set(Box::new(LibraryRoutes { callers, thunks: thunks.clone() }));
    }
    thunks
}
