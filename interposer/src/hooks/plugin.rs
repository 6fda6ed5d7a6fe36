//! Our NCCL profiler plugin, through which NCCL tells us the algorithm and protocol that it chose for a collective.
//! Versions 4 and 5 of the plugin interface serve NCCL 2.27 and later. The plugin asks only for the profiler events of
//! collectives, because enabling those for a kernel's channels can double a collective's time.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use rangeshim_protocol::{Choice, Dtype, Op};

use crate::base::guard;
use crate::control::plugin_slot;
use crate::cuda::nccl::Shape;
use crate::sources::choices::{self, LaunchedCollective};

const SUCCESS: c_int = 0;
/// `ncclProfileGroup`: the type of the profiler event for an NCCL group.
const GROUP: u8 = 1;
/// `ncclProfileColl`: the type of the profiler event for a collective.
const COLLECTIVE: u8 = 1 << 1;

type Ptr = usize;

/// `ncclProfiler_v4_t` or `ncclProfiler_v5_t`.
#[repr(C)]
struct Plugin<Init, Type> {
    name: &'static u8,
    init: Init,
    start_event: unsafe extern "C" fn(Ptr, &mut Ptr, *const EventDescription<Type>) -> c_int,
    stop_event: extern "C" fn(Ptr) -> c_int,
    record_state: extern "C" fn(Ptr, c_int, Ptr) -> c_int,
    finalize: extern "C" fn(Ptr) -> c_int,
}

/// NCCL's `ncclProfilerEventDescr_t`, with the fields that it has for a collective. Versions 4 and 5 differ only in
/// `Type`, the width of the first field.
#[repr(C)]
struct EventDescription<Type> {
    kind: Type,
    parent: Ptr,
    rank: c_int,
    sequence: u64,
    function: *const c_char,
    buffers: [Ptr; 2],
    count: usize,
    root: c_int,
    dtype: *const c_char,
    channels: u8,
    warps: u8,
    algorithm: *const c_char,
    protocol: *const c_char,
}

const fn plugin<Init, Type: Copy + Into<u64>>(init: Init) -> Plugin<Init, Type> {
    let name = &c"rangeshim".to_bytes()[0];
    Plugin { name, init, start_event, stop_event: ignore, record_state: ignore_state, finalize: ignore }
}

static V4: Plugin<extern "C" fn(&mut Ptr, &AtomicI32, Ptr, u64, c_int, c_int, c_int, Ptr) -> c_int, u8> =
    plugin(init_v4);
static V5: Plugin<extern "C" fn(&mut Ptr, u64, &AtomicI32, Ptr, c_int, c_int, c_int, Ptr) -> c_int, u64> =
    plugin(init_v5);

/// Returns the address of our plugin's struct if `name` is a symbol by which NCCL looks up a profiler plugin.
pub fn by_symbol(name: &CStr) -> Option<usize> {
    match name.to_bytes() {
        b"ncclProfiler_v4" => Some(&raw const V4 as usize),
        b"ncclProfiler_v5" => Some(&raw const V5 as usize),
        _ => None,
    }
}

/// The plugin's `init` in version 4 of NCCL's interface, which has the arguments of version 5 in another order.
extern "C" fn init_v4(
    context: &mut Ptr,
    events: &AtomicI32,
    name: Ptr,
    id: u64,
    nodes: c_int,
    nranks: c_int,
    rank: c_int,
    log: Ptr,
) -> c_int {
    init_v5(context, id, events, name, nodes, nranks, rank, log)
}

/// The plugin's `init`, which NCCL calls for each new communicator. It asks for the profiler events of collectives.
/// NCCL passes `context` back with each event, so we store the communicator's size there in place of a pointer.
extern "C" fn init_v5(
    context: &mut Ptr,
    _: u64,
    events: &AtomicI32,
    _: Ptr,
    _: c_int,
    nranks: c_int,
    _: c_int,
    _: Ptr,
) -> c_int {
    *context = nranks as Ptr;
    // `events` is NCCL's mask of the event types that the plugin wants.
    events.store(COLLECTIVE.into(), Relaxed);
    // NCCL has now loaded the plugin, so the `NCCL_PROFILER_PLUGIN` that we set is removed. Child processes then do not
    // inherit it.
    guard::contain(plugin_slot::withdraw_variable);
    SUCCESS
}

/// The plugin's `startEvent`: records the algorithm, protocol and channels that NCCL chose for a collective. Other
/// profiler events are ignored. We do not ask for any, but NCCL also sends the parent events of a collective, such as
/// its group, and any that have been enabled through its RAS service.
unsafe extern "C" fn start_event<Type: Copy + Into<u64>>(
    nranks: Ptr,
    handle: &mut Ptr,
    event: *const EventDescription<Type>,
) -> c_int {
    // SAFETY: NCCL's description of every type of profiler event starts with the field `kind`.
    let kind: u64 = unsafe { (*event).kind }.into();
    // A group's event gets the dummy handle 1, and others get null. NCCL 2.27 reports a collective to the plugin only
    // if the event of its group got a handle other than null.
    *handle = (kind == u64::from(GROUP)).into();
    if kind != u64::from(COLLECTIVE) {
        return SUCCESS;
    }
    // SAFETY: the event is a collective's, so its description has all the fields of `EventDescription`.
    let event = unsafe { &*event };
    // SAFETY: the string fields in NCCL's description of a collective are null or static C strings.
    let text = |name: *const c_char| unsafe { name.as_ref().and_then(|_| CStr::from_ptr(name).to_str().ok()) };
    // This closure converts NCCL's description of the collective into ours. The communicator's size, `nranks`, arrives
    // as the plugin's context pointer, where our `init` has stored it.
    let describe = || {
        let op = Op::parse(text(event.function)?)?;
        let shape = Shape::new(nranks as c_int, event.rank)?;
        let dtype = element_type(text(event.dtype)?);
        let size = op.size(event.count as u64, dtype, shape.nranks);
        let choice = Choice::new(text(event.algorithm)?, text(event.protocol)?, event.channels.into());
        Some(LaunchedCollective { op, size, dtype, shape, choice })
    };
    // Record the algorithm, protocol and channels for the NCCL call that enqueued this collective. The event is parsed,
    // by `describe`, only if some call is waiting for such a report.
    guard::contain(|| choices::report(describe));
    SUCCESS
}

/// The element type that NCCL calls `name`. Its `ncclDatatypeToString` knows every type but `ncclUint8`, which it calls
/// `Unknown`.
fn element_type(name: &str) -> Option<Dtype> {
    Dtype::parse(if name == "Unknown" { "ncclUint8" } else { name })
}

extern "C" fn ignore(_: Ptr) -> c_int {
    SUCCESS
}

extern "C" fn ignore_state(_: Ptr, _: c_int, _: Ptr) -> c_int {
    SUCCESS
}
