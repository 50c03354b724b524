//! From a model's name to a loaded, checked model on any backend.
//!
//! ```text
//! Location (a path or a repository) -> OpenedModel (fetched and hashed) -> LoadedModel (placed and checked) -> Service
//! ```
//!
//! [`load()`] takes the first two steps. The crate prints nothing: each call is given its options and an
//! [`Observer`]. Models are independent of each other, and each gives its devices back when it is dropped.

pub mod artifact;
mod backend;
mod calibration;
pub mod catalog;
mod cores;
pub mod destination;
mod devices;
mod disk_cache;
pub mod doctor;
pub mod fetch;
mod load;
pub mod location;
mod observer;
mod options;
mod plan;
mod prequantized;
pub mod release;
mod shapes;
mod source;
pub mod spelling;
pub mod store;
mod text;
mod writer;

pub use backend::KernelSet;
pub use calibration::{PreparedText, prepare_text};
pub use devices::{Hardware, free_host_memory};
pub use load::{LoadedModel, load, load_opened, load_weights};
pub use location::Location;
pub use observer::Observer;
pub use options::ModelOptions;
pub use plan::{Fit, ModelOutline, PlannedModel, fits_of, fitting_bits, outline, plan};
pub use shapes::Shape;
pub use source::{Companions, OpenedModel};
pub use text::{evaluation_text, parse_text};
