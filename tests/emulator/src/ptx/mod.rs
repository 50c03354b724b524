//! Reads PTX text. Whatever is not understood is refused, never skipped.

mod body;
mod declaration;
mod module;
mod slots;
mod types;

pub use body::{Body, Source, Special, Statement, Term};
pub use module::Module;
pub use slots::assign_slots;
pub use types::{Kind, Type};
