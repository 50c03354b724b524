//! The flags of the commands that publish models and look after the disk.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use qconv_error::{Result, ensure, invalid};
use qconv_format::PublicKey;
use qconv_hub::{Licence, RepoId};
use qconv_runtime::release::Origin;

use crate::units::parse_size;

#[derive(Args)]
pub struct Publish {
    /// An artifact, or a ladder: a folder with an artifact in each subfolder
    pub model: Option<String>,
    /// A hub repository as owner/name[@branch], or a folder
    #[arg(long, value_name = "REPO|DIR")]
    pub to: String,
    /// Sign every file with this key, from `qconv keygen`
    #[arg(long, value_name = "PRIVATE.pem")]
    pub sign: Option<PathBuf>,
    /// Add the GGUF export
    #[arg(long, group = "exports")]
    pub gguf: bool,
    /// Publish only GGUF files, under names that carry their sizes
    #[arg(long, group = "exports")]
    pub gguf_only: bool,
    /// Split a larger GGUF model into parts [default: 49GB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, requires = "exports")]
    pub split_size: Option<u64>,
    /// Add this Markdown file to the model card, after its first paragraph
    #[arg(long, value_name = "FILE")]
    pub card_text: Option<PathBuf>,
    /// Create the repository as private, and refuse one that is public [default: as its owner's settings say]
    #[arg(long)]
    pub private: bool,
    #[command(flatten)]
    pub origin: OriginFlags,
    /// List what would be sent, and stop
    #[arg(long)]
    pub dry_run: bool,
    /// Publish even if that replaces another model or an edited file, or drops or breaks a signature
    #[arg(long)]
    pub force: bool,
}

#[derive(Args)]
pub struct OriginFlags {
    /// The licence's identifier on the hub, such as apache-2.0 [default: the source's]
    #[arg(long, alias = "licence", value_name = "ID")]
    license: Option<Licence>,
    /// The repository to name as the base model [default: the source's]
    #[arg(long, value_name = "REPO")]
    base_model: Option<RepoId>,
}

impl OriginFlags {
    pub fn read(&self) -> Result<Origin> {
        Ok(Origin {
            base_model: self.base_model.clone().map(whole_repository).transpose()?,
            licence: self.license.clone(),
        })
    }
}

pub fn whole_repository(repo: RepoId) -> Result<RepoId> {
    let whole = repo.with_quant(None);
    ensure!(
        repo == whole,
        invalid!("`{repo}` names a GGUF file or a size, not a repository", hint = "write `{whole}`")
    );
    Ok(repo)
}

#[derive(Args)]
pub struct Keygen {
    /// The folder for private.pem and public.pem [default: keys, under QCONV_HOME]
    #[arg(short, long, value_name = "DIR")]
    pub output: Option<PathBuf>,
}

#[derive(Args)]
pub struct Rm {
    /// As `qconv list` shows it, or its path
    #[arg(value_name = "NAME", required_unless_present = "unfinished")]
    pub names: Vec<String>,
    /// Remove only unfinished work: that of each NAME, or all of it
    #[arg(long)]
    pub unfinished: bool,
    /// List what would be removed, and stop
    #[arg(long)]
    pub dry_run: bool,
}

#[derive(Args)]
pub struct Trust {
    /// Refuse a model that this public key did not sign
    #[arg(long, value_name = "PUBLIC.pem")]
    pub key: Option<PathBuf>,
}

impl Trust {
    pub fn read(&self) -> Result<Option<PublicKey>> {
        self.key.as_deref().map(PublicKey::read).transpose()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum ExportFormat {
    /// One file, for llama.cpp
    Gguf,
    /// A checkpoint folder, for vLLM and SGLang; needs q4_0 or q8_0 matrices
    CompressedTensors,
}
