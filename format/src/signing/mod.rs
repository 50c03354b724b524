//! Signatures in the OpenSSF Model Signing format, in its key mode.

mod bundle;
mod folder;
mod keys;

pub(crate) use bundle::{Signed, sign, signer_of};
pub(crate) use folder::{DISTRUST_HINT, unsigned_entries};
pub use folder::{check_signature, check_signed_files};
pub use keys::{MAX_KEY_BYTES, PrivateKey, PublicKey, holds_private_key};
