//! ECDSA P-256 keys in PEM files.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use p256::SecretKey;
use p256::ecdsa::signature::{Signer, Verifier};
use p256::ecdsa::{Signature, SigningKey, VerifyingKey};
use p256::elliptic_curve::Generate;
use p256::pkcs8::{DecodePrivateKey, DecodePublicKey, EncodePrivateKey, EncodePublicKey, LineEnding};
use qconv_error::{Result, bail, ensure, error};

use crate::checksums::hash_bytes;
use crate::files::{cannot_read, read_small};
use crate::output::write_error;
use crate::private;

/// A larger file is not looked into for a key.
pub const MAX_KEY_BYTES: u64 = 1 << 14;

/// It has no `Debug`, so that it cannot reach a log.
pub struct PrivateKey(SecretKey);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey(p256::PublicKey);

impl PrivateKey {
    pub fn generate() -> Result<Self> {
        let failed = |error| error!("the system gives no random numbers: {error}", hint = "try on another machine");
        Ok(SecretKey::try_generate().map(Self).map_err(failed)?)
    }

    /// Reads PKCS #8, or the SEC 1 form that `openssl ecparam -genkey` writes.
    pub fn read(path: &Path) -> Result<Self> {
        const HINT: &str = "give the private.pem that `qconv keygen` makes, or another unencrypted P-256 key";
        let text = pem_text(&read_small(path).map_err(cannot_read(path, HINT))?);
        let shown = path.display();
        ensure!(!text.contains("ENCRYPTED"), "`{shown}` is encrypted", hint = HINT);
        let key = match (pem_block(&text, "PRIVATE KEY"), pem_block(&text, "EC PRIVATE KEY")) {
            (Some(der), _) => SecretKey::from_pkcs8_der(&der).ok(),
            (_, Some(der)) => SecretKey::from_sec1_der(&der).ok(),
            _ if text.contains("PUBLIC KEY-----") => bail!("`{shown}` is a public key, which cannot sign", hint = HINT),
            _ => None,
        };
        Ok(key.map(Self).ok_or_else(|| error!("`{shown}` is not a P-256 private key in PEM form", hint = HINT))?)
    }

    /// Only its owner may read the file. An existing file is never replaced.
    pub fn write(&self, path: &Path) -> Result<()> {
        let pem = self.0.to_pkcs8_pem(LineEnding::LF).expect("a valid key encodes");
        private::write_new(path, pem.as_bytes()).map_err(|error| write_error(path, error))
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey(self.0.public_key())
    }

    /// In DER. The nonce follows from the key and the message, so signing again gives the same bytes.
    pub(super) fn sign(&self, message: &[u8]) -> Vec<u8> {
        let signature: Signature = SigningKey::from(&self.0).sign(message);
        signature.to_der().as_bytes().to_vec()
    }
}

impl PublicKey {
    pub fn read(path: &Path) -> Result<Self> {
        const HINT: &str = "give the publisher's public.pem, as `qconv keygen` makes it";
        let text = pem_text(&read_small(path).map_err(cannot_read(path, HINT))?);
        let shown = path.display();
        let key = Self::from_pem(&text);
        ensure!(key.is_some() || !holds_private_key(text.as_bytes()), "`{shown}` is a private key", hint = HINT);
        Ok(key.ok_or_else(|| error!("`{shown}` is not a P-256 public key in PEM form", hint = HINT))?)
    }

    pub fn to_pem(&self) -> String {
        self.0.to_public_key_pem(LineEnding::LF).expect("a valid key encodes")
    }

    /// The SHA-256 of [`to_pem`](Self::to_pem), by which a signature names its key.
    pub fn fingerprint(&self) -> String {
        hash_bytes(self.to_pem().as_bytes())
    }

    /// The key that a user saved in a file. Text around it is let pass only under a name that nothing runs.
    pub(crate) fn saved_as(name: &str, bytes: &[u8]) -> Option<Self> {
        let text = pem_text(bytes);
        let is_bare = |key: &Self| text.split_whitespace().eq(key.to_pem().split_whitespace());
        Self::from_pem(&text).filter(|key| name.ends_with(".pem") || is_bare(key))
    }

    fn from_pem(text: &str) -> Option<Self> {
        p256::PublicKey::from_public_key_der(&pem_block(text, "PUBLIC KEY")?).ok().map(Self)
    }

    pub(super) fn accepts(&self, message: &[u8], der: &[u8]) -> bool {
        Signature::from_der(der).is_ok_and(|signature| VerifyingKey::from(&self.0).verify(message, &signature).is_ok())
    }
}

/// Whether the bytes have the marker of a PEM private key, of any kind.
pub fn holds_private_key(bytes: &[u8]) -> bool {
    String::from_utf8_lossy(bytes).contains("PRIVATE KEY-----")
}

/// PEM is ASCII, so dropping NULs reads the UTF-16 that PowerShell's `>` writes.
fn pem_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace('\0', "")
}

/// Ignores what surrounds the block and how it is wrapped, since keys get pasted from web pages.
fn pem_block(text: &str, label: &str) -> Option<Vec<u8>> {
    let (_, rest) = text.split_once(&format!("-----BEGIN {label}-----"))?;
    let (body, _) = rest.split_once(&format!("-----END {label}-----"))?;
    BASE64_STANDARD.decode(body.split_whitespace().collect::<String>()).ok()
}
