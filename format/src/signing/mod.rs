//! Signatures in the OpenSSF Model Signing format, in its key mode.

mod bundle;
mod folder;
mod keys;

pub use folder::check_signature;
pub(crate) use folder::{DISTRUST_HINT, Signed, unsigned_entries};
pub(crate) use keys::holds_private_key;
pub use keys::{MAX_KEY_BYTES, PrivateKey, PublicKey};

pub(crate) use bundle::{sign, signer_of};
