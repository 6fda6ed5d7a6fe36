//! The handle by which a kernel is launched.

/// A `CUfunction`, or the `CUkernel` that launches accept in its place.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(transparent)]
pub struct Function(pub usize);
