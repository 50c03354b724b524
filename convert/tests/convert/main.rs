//! Foreign layouts in and out, through the public interface.

mod checkpoint;
mod export;
