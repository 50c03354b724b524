//! `qconv inspect`, `verify` and `export`.

use qconv_convert::{Dequantized, ExportOptions, ExportedFile, export_compressed_tensors, export_gguf, mmproj_path};
use qconv_error::{Result, ensure, invalid};
use qconv_format::{
    Architecture, MTP_FROM, Manifest, Outcome, Provenance, PublicKey, SIGNATURE_FILE, TensorEntry, size,
};
use qconv_runtime::fetch::{self, Download};
use qconv_runtime::{Companions, Location, OpenedModel, artifact, destination, store};
use serde::Serialize;
use serde_json::{Value, json};

use super::{Common, summary};
use crate::arguments::{Export, ExportFormat, Inspect, Verify};
use crate::output::{note, print};
use crate::{own_program, progress, report, settings};

pub(super) fn inspect(common: &Common, arguments: Inspect) -> Result<()> {
    let mut location = settings::model(arguments.model.as_deref())?;
    let companions = arguments.companions.read();
    let is_gguf = fetch::is_gguf(&location, common)?;
    let (name, manifest, inputs) = if is_gguf {
        let model = OpenedModel::open_for_planning(location.clone(), &companions, common)?;
        let provenance = Provenance { repository: model.repository(), ..Provenance::default() };
        (model.name(), Manifest::outline(&*model.tensors, provenance), model.paths())
    } else {
        let misplaced = invalid!("parts from other files are for inspecting a GGUF model", hint = "leave them out");
        ensure!(companions == Companions::default(), misplaced);
        let folder = artifact::folder(&mut location, Download::Outline, common)?;
        let manifest = Manifest::read(&folder)?;
        let inputs = artifact::paths(&folder, &manifest);
        (artifact_name(&location, &manifest), manifest, inputs)
    };
    settings::remember_model(&location);
    summary::warn_of_damage(manifest.quality.as_ref());
    let page = || report::page(&name, &summary::traits(&manifest), &manifest);
    match arguments.html {
        Some(Some(path)) => {
            report::save(&path, &page(), &inputs, arguments.force)?;
            print(format_args!("{}\n", path.display()))
        }
        Some(None) => print(page()),
        None => {
            let summary = summary::of_artifact(&location.to_string(), &manifest);
            if is_gguf { common.print(gguf_fields(&manifest), summary) } else { common.print(&manifest, summary) }
        }
    }
}

/// A folder's own name stands beside its source's, since one source is made into many sizes.
fn artifact_name(location: &Location, manifest: &Manifest) -> String {
    let Location::Folder(path) = location else { return location.without_revision() };
    let folder = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy();
    manifest.provenance.own_repository().map_or_else(|| folder.to_string(), |source| format!("{source} ({folder})"))
}

/// Those of a manifest's fields that a GGUF model has too.
#[derive(Serialize)]
struct GgufFields<'a> {
    architecture: &'a Architecture,
    tensors: Vec<Value>,
}

fn gguf_fields(Manifest { architecture, tensors, .. }: &Manifest) -> GgufFields<'_> {
    let describe = |tensor: &TensorEntry| {
        let TensorEntry { name, section, role, shape, dtype, .. } = tensor;
        json!({"name": name, "section": section, "role": role, "shape": shape, "type": dtype})
    };
    GgufFields { architecture, tensors: tensors.iter().map(describe).collect() }
}

fn signed_by(signer: Option<&str>) -> String {
    signer.map(|signer| format!(", signed by {signer}")).unwrap_or_default()
}

/// A GGUF file holds no hashes. A repository's are checked, and a local file's are printed to be compared.
fn verify_gguf(common: &Common, location: Location, key: Option<&PublicKey>) -> Result<()> {
    let model = OpenedModel::open(location, key, &Companions::default(), common)?;
    let provenance = model.provenance(None, common)?;
    let mut hashes = provenance.source_files;
    let of_head = provenance.recipe.get(MTP_FROM).and_then(|origin| origin["source_files"].as_object());
    hashes.extend(of_head.into_iter().flatten().filter_map(|(name, hash)| Some((name.clone(), hash.as_str()?.into()))));
    let bytes = model.paths().iter().filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum();
    let location = &model.location;
    settings::remember_model(location);
    let count = hashes.len();
    let signer = key.map(PublicKey::fingerprint);
    let text = if provenance.commit.is_some() {
        format!("{location} is whole: {count} files, {}{}\n", size(bytes), signed_by(signer.as_deref()))
    } else {
        note(
            "every tensor is there, but a GGUF file has no hashes to check them by; compare these with its publisher's",
        );
        hashes.iter().map(|(name, hash)| format!("{hash}  {name}\n")).collect()
    };
    let path = model.gguf().map(|gguf| gguf.first_part().to_string_lossy().into_owned());
    common.print(json!({"path": path, "files": count, "bytes": bytes, "signed_by": signer, "sha256": hashes}), text)
}

pub(super) fn verify(common: &Common, arguments: Verify) -> Result<()> {
    let mut location = settings::model(arguments.model.as_deref())?;
    let key = arguments.trust.read()?;
    if fetch::is_gguf(&location, common)? {
        return verify_gguf(common, location, key.as_ref());
    }
    let folder = artifact::folder(&mut location, Download::Everything(key.as_ref()), common)?;
    let manifest = artifact::verify(&location, &folder, key.as_ref(), common)?;
    if key.is_none() && folder.join(SIGNATURE_FILE).exists() {
        note("its signature was not checked; --key does that");
    }
    settings::remember_model(&location);
    let files: Vec<_> = manifest.shards.iter().chain(&manifest.files).collect();
    let count = files.len();
    let bytes = files.iter().map(|file| file.bytes).sum();
    let signer = key.as_ref().map(PublicKey::fingerprint);
    let fields = json!({"path": folder.to_string_lossy(), "files": count, "bytes": bytes, "signed_by": signer});
    let signed = signed_by(signer.as_deref());
    common.print(fields, format!("{location} is whole: {count} files, {}{signed}\n", size(bytes)))
}

pub(super) fn export(common: &Common, arguments: Export) -> Result<()> {
    store::record_output(&arguments.output);
    let model =
        OpenedModel::open(settings::model(arguments.model.as_deref())?, None, &arguments.companions.read(), common)?;
    let dequantized = Dequantized(&*model.tensors);
    let tensors = if arguments.dequantize { &dequantized } else { &*model.tensors };
    own_program::isolate_templates();
    // A folder's name would make the bytes depend on where the model lies.
    let mut name = model.own_repository();
    let mut origin = arguments.origin.read()?;
    if arguments.format == ExportFormat::Gguf {
        let commit = match (model.manifest(), &model.location) {
            (Some(manifest), _) => manifest.provenance.commit.as_deref(),
            (None, Location::Repository { commit, .. }) => commit.as_deref(),
            (None, _) => None,
        };
        origin = origin.complete(tensors, (model.repository().as_deref(), commit), common)?;
        name = name.or_else(|| Some(arguments.output.file_stem()?.to_string_lossy().into_owned()));
    } else {
        let misplaced = invalid!("--license and --base-model are for a GGUF export", hint = "leave them out");
        ensure!(origin.licence.is_none() && origin.base_model.is_none(), misplaced);
    }
    let options = ExportOptions {
        mtp: !arguments.no_mtp,
        vision: true,
        name,
        credits: origin.credits(),
        max_file_bytes: None,
        end_of_turn: qconv_model::end_of_turn(tensors),
        force: arguments.force,
        progress: &progress::bytes("exporting"),
    };
    let path = arguments.output;
    let has_mmproj = arguments.format == ExportFormat::Gguf && tensors.architecture().vision.is_some();
    for output in [path.clone()].into_iter().chain(has_mmproj.then(|| mmproj_path(&path))) {
        destination::check(&output, &model.paths(), Some(arguments.force))?;
    }
    let files = match arguments.format {
        ExportFormat::Gguf => export_gguf(tensors, &path, options)?,
        ExportFormat::CompressedTensors => {
            vec![ExportedFile { outcome: export_compressed_tensors(tensors, &path, options)?, path }]
        }
    };
    settings::remember(&model);
    for file in files.iter().filter(|file| file.outcome == Outcome::AlreadyThere) {
        note(format_args!("{} is already there", file.path.display()));
    }
    let paths: Vec<_> = files.iter().map(|file| file.path.to_string_lossy()).collect();
    common.print(json!({"files": paths}), paths.join("\n") + "\n")
}
