//! NCCL's profiler plugin, in versions 4 and 5, which serve NCCL 2.27 and later. It asks for the events of collectives
//! alone: those of a kernel's channels can double a collective's time.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use rangeshim_protocol::{Choice, Dtype, Op};

use crate::base::guard;
use crate::control::plugin_slot;
use crate::cuda::nccl::Shape;
use crate::sources::choices::{self, LaunchedCollective};

const SUCCESS: c_int = 0;
const GROUP: u8 = 1;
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

/// An event's description, with the fields that it has for a collective. The versions differ in the width of the first.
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

/// The address of the plugin that NCCL asks `dlsym` for by this name.
pub fn by_symbol(name: &CStr) -> Option<usize> {
    match name.to_bytes() {
        b"ncclProfiler_v4" => Some(&raw const V4 as usize),
        b"ncclProfiler_v5" => Some(&raw const V5 as usize),
        _ => None,
    }
}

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

/// A communicator's context is no pointer, but its size.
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
    events.store(COLLECTIVE.into(), Relaxed);
    guard::contain(plugin_slot::withdraw_variable);
    SUCCESS
}

/// NCCL also sends the events that a collective's belongs to, and any that its RAS service has been told to.
unsafe extern "C" fn start_event<Type: Copy + Into<u64>>(
    nranks: Ptr,
    handle: &mut Ptr,
    event: *const EventDescription<Type>,
) -> c_int {
    // SAFETY: every description starts with its kind.
    let kind: u64 = unsafe { (*event).kind }.into();
    // NCCL 2.27 tells of a collective only if its group has a handle.
    *handle = (kind == u64::from(GROUP)).into();
    if kind != u64::from(COLLECTIVE) {
        return SUCCESS;
    }
    // SAFETY: it is a collective's, whose names are null or static C strings.
    let (event, text) =
        unsafe { (&*event, |name: *const c_char| name.as_ref().and_then(|_| CStr::from_ptr(name).to_str().ok())) };
    let describe = || {
        let (op, shape) = (Op::parse(text(event.function)?)?, Shape::new(nranks as c_int, event.rank)?);
        let dtype = Dtype::parse(text(event.dtype)?);
        let size = op.size(event.count as u64, dtype, shape.nranks);
        let (algorithm, protocol) = (text(event.algorithm)?.into(), text(event.protocol)?.into());
        Some(LaunchedCollective {
            op,
            size,
            dtype,
            shape,
            choice: Choice { algorithm, protocol, channels: event.channels.into() },
        })
    };
    guard::contain(|| choices::report(describe));
    SUCCESS
}

extern "C" fn ignore(_: Ptr) -> c_int {
    SUCCESS
}

extern "C" fn ignore_state(_: Ptr, _: c_int, _: Ptr) -> c_int {
    SUCCESS
}
