//! A call's *layer*: the model's own name for the place where the call is made, such as `layers.12`.

mod glob;
mod naming;
mod sets;

pub use self::glob::LayerGlob;
pub use self::naming::Layer;
pub use self::sets::LayerNames;
