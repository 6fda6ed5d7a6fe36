//! What we know of PyTorch's C++ objects. PyTorch promises no ABI, so everything here checks what it finds, and gives
//! nothing for a version that it does not know.

pub mod process_groups;
pub mod strings;
