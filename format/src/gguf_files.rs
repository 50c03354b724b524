//! Which GGUF files of a folder or a repository make up one model, going by the names that llama.cpp's tools give.

use std::collections::BTreeSet;

use crate::states_a_size;

/// A vision tower in the first of these loses nothing, and is the smallest that does.
const PROJECTOR_TYPES: [&str; 3] = ["BF16", "F16", "F32"];

/// The files of one model, by name or by path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GgufFiles<T> {
    /// The model's own file, or the parts that it is split into.
    pub parts: Vec<T>,
    /// The vision tower, which llama.cpp calls mmproj.
    pub projector: Option<T>,
    /// An MTP head in a file of its own.
    pub mtp_head: Option<T>,
}

impl<T> GgufFiles<T> {
    pub fn companions(&self) -> impl Iterator<Item = &T> {
        self.projector.iter().chain(&self.mtp_head)
    }

    pub fn map<U>(&self, change: impl Fn(&T) -> U) -> GgufFiles<U> {
        let [projector, mtp_head] = [&self.projector, &self.mtp_head].map(|file| file.as_ref().map(&change));
        GgufFiles { parts: self.parts.iter().map(change).collect(), projector, mtp_head }
    }
}

/// The first bytes of a file that has not been fetched.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileStart {
    pub bytes: Vec<u8>,
    /// Of the whole file.
    pub size: u64,
}

fn without_extension(name: &str) -> Option<&str> {
    name.rsplit_once('.').filter(|(_, extension)| extension.eq_ignore_ascii_case("gguf")).map(|(rest, _)| rest)
}

pub fn is_gguf_name(name: &str) -> bool {
    without_extension(name).is_some()
}

/// What comes before `-00002-of-00003.gguf`, and the number of parts.
fn split(name: &str) -> Option<(&str, u16)> {
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (whole, number) = rest.rsplit_once('-')?;
    let parse = |digits: &str| digits.parse::<u16>().ok().filter(|&value| digits.len() == 5 && value > 0);
    Some((whole, parse(number).and(parse(count))?))
}

/// The names of all parts, given that of any. A file that is not split is its only part.
pub fn gguf_parts(name: &str) -> Vec<String> {
    let Some((whole, count)) = split(name) else { return vec![name.to_owned()] };
    (1..=count).map(|number| format!("{whole}-{number:05}-of-{count:05}.gguf")).collect()
}

/// A file's name without its folder, its part's number and its extension.
pub fn gguf_title(name: &str) -> &str {
    let whole = split(name).map(|(whole, _)| whole).or(without_extension(name)).unwrap_or(name);
    whole.rsplit('/').next().unwrap_or(whole)
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Model,
    Projector,
    MtpHead,
    /// An imatrix, a draft model, or the dot file in which macOS keeps another file's attributes.
    Other,
}

struct Entry {
    /// Of its first part.
    name: String,
    kind: Kind,
    /// Such as `UD-Q4_K_XL`, in capitals.
    quant: Option<String>,
    /// Such as `4.5bit`, in the names that `publish` gives.
    size: Option<String>,
    /// The other words of its name, which are alike for all files of one model.
    stem: Vec<String>,
}

fn is_quant(word: &str) -> bool {
    let after_family = ["Q", "IQ", "TQ", "F", "BF", "FP", "MXFP", "NVFP"].map(|family| word.strip_prefix(family));
    after_family.into_iter().flatten().any(|rest| rest.starts_with(|next: char| next.is_ascii_digit()))
}

/// Takes the last label that states a size out of a name's words.
fn take_size(words: &mut Vec<&str>) -> Option<String> {
    let first = words.iter().rposition(|word| states_a_size(word))?;
    let last = (first..words.len()).rfind(|&last| states_a_size(&words[first..=last].join("-")))?;
    Some(Vec::from_iter(words.drain(first..=last)).join("-"))
}

impl Entry {
    fn new(name: String) -> Self {
        let mut words = Vec::from_iter(gguf_title(&name).split('-'));
        let size = take_size(&mut words);
        let mut stem = Vec::from_iter(words.iter().flat_map(|word| word.split('.')).map(str::to_ascii_uppercase));
        let mut quant = None;
        if let Some(last) = stem.iter().rposition(|word| is_quant(word)) {
            let first = last - usize::from(stem[..last].last().is_some_and(|word| word == "UD"));
            quant = Some(Vec::from_iter(stem.drain(first..=last)).join("-"));
        }
        // Some publishers mark the quants that were made with an imatrix, and not the projector.
        stem.retain(|word| word != "I1");
        let kind = if stem.first().is_some_and(|word| ["", "DFLASH", "EAGLE3", "DSPARK"].contains(&word.as_str())) {
            Kind::Other
        } else if stem.iter().any(|word| word.contains("MMPROJ")) {
            stem.retain(|word| !word.contains("MMPROJ"));
            Kind::Projector
        } else if stem.first().is_some_and(|word| word == "MTP") {
            stem.remove(0);
            Kind::MtpHead
        } else if quant.is_none() && stem.iter().any(|word| word.contains("IMATRIX")) {
            Kind::Other
        } else {
            Kind::Model
        };
        Self { name, kind, quant, size, stem }
    }

    fn is_named(&self, text: &str) -> bool {
        gguf_parts(&self.name).iter().any(|part| part.eq_ignore_ascii_case(text))
    }

    /// Its size or its quant, by either of which a model is picked.
    fn tags(&self) -> impl Iterator<Item = &String> {
        self.size.iter().chain(&self.quant).filter(|_| self.kind == Kind::Model)
    }

    fn has_tag(&self, text: &str) -> bool {
        self.tags().any(|tag| tag.eq_ignore_ascii_case(text))
    }

    /// Whether its name says nothing of a model, as `mmproj-F16.gguf` and `mmproj-model-f16.gguf` do.
    fn is_anonymous(&self) -> bool {
        self.stem.iter().all(|word| word == "MODEL")
    }
}

/// The GGUF files among some names, which have `/` between folders.
pub struct GgufListing(Vec<Entry>);

impl GgufListing {
    pub fn new<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        let first_part = |name: &str| gguf_parts(name).swap_remove(0);
        let firsts = BTreeSet::from_iter(names.into_iter().filter(|name| is_gguf_name(name)).map(first_part));
        Self(firsts.into_iter().map(Entry::new).collect())
    }

    fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Entry> + Clone {
        self.0.iter().filter(move |entry| entry.kind == kind)
    }

    /// For each model, the shortest text by which [`find`](Self::find) finds it, and the name of its first part.
    pub fn models(&self) -> impl Iterator<Item = (&str, &str)> {
        self.of_kind(Kind::Model).map(|entry| {
            let tag = entry.tags().find(|tag| self.find(tag) == Some(&entry.name));
            (tag.unwrap_or(&entry.name).as_str(), entry.name.as_str())
        })
    }

    /// The first part of the one file that `text` means: its name, size or quant, or its name's end, in any case.
    pub fn find(&self, text: &str) -> Option<&str> {
        let text = text.to_ascii_uppercase();
        let ends_so = |entry: &Entry| {
            let title = gguf_title(&entry.name).to_ascii_uppercase();
            let before = title.strip_suffix(&text).filter(|_| entry.kind == Kind::Model);
            before.is_some_and(|before| before.is_empty() || before.ends_with(['-', '.', '_']))
        };
        let tests: [&dyn Fn(&Entry) -> bool; 3] =
            [&|entry| entry.is_named(&text), &|entry| entry.has_tag(&text), &ends_so];
        let passing = tests.map(|test| Vec::from_iter(self.0.iter().filter(|entry| test(entry))));
        match passing.iter().find(|entries| !entries.is_empty())?[..] {
            [only] => Some(&only.name),
            _ => None,
        }
    }

    /// Whether `text` is a whole name, size or quant, so that files which the listing lacks cannot be a closer match.
    pub fn has_exactly(&self, text: &str) -> bool {
        self.0.iter().any(|entry| entry.is_named(text) || entry.has_tag(text))
    }

    /// The files that go with the model `name`.
    ///
    /// Another model's tower or head can fit this one and still be wrong. So unless the listing is known to be about
    /// one model, as a repository is, a companion must have the model's name, or be beside no other model.
    pub fn files_of(&self, name: &str, is_one_model: bool) -> GgufFiles<String> {
        let parts = gguf_parts(name);
        let model = Entry::new(parts[0].clone());
        let is_alone = self.of_kind(Kind::Model).all(|other| other.stem == model.stem);
        let companion = |kind, types: &[&str]| {
            let belongs = |entry: &&Entry| match (is_one_model, entry.is_anonymous()) {
                _ if entry.stem == model.stem => true,
                (true, true) => true,
                (true, false) | (false, true) => is_alone,
                (false, false) => false,
            };
            let rank = |entry: &&Entry| {
                let place = types.iter().position(|&quant| entry.quant.as_deref() == Some(quant));
                let differs = (entry.stem != model.stem, entry.size != model.size);
                (differs, place.unwrap_or(types.len()), entry.quant != model.quant)
            };
            let best = self.of_kind(kind).filter(belongs).min_by_key(rank);
            best.filter(|_| model.kind == Kind::Model).map(|entry| entry.name.clone())
        };
        let head_types = [model.quant.as_deref().unwrap_or_default(), "Q8_0"];
        let projector = companion(Kind::Projector, &PROJECTOR_TYPES);
        GgufFiles { parts, projector, mtp_head: companion(Kind::MtpHead, &head_types) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNSLOTH: [&str; 13] = [
        "README.md",
        "BF16/Q-35B-A3B-BF16-00001-of-00002.gguf",
        "BF16/Q-35B-A3B-BF16-00002-of-00002.gguf",
        "Q-35B-A3B-MXFP4_MOE.gguf",
        "Q-35B-A3B-Q4_K_M.gguf",
        "Q-35B-A3B-UD-Q4_K_M.gguf",
        "Q-35B-A3B-UD-IQ4_NL.gguf",
        "Q-35B-A3B-UD-IQ4_NL_XL.gguf",
        "imatrix_unsloth.gguf",
        "mmproj-BF16.gguf",
        "mmproj-F16.gguf",
        "mmproj-F32.gguf",
        "dflash-Q-35B-A3B-BF16.gguf",
    ];

    #[test]
    fn a_quant_means_one_file_or_none() {
        let listing = GgufListing::new(UNSLOTH);
        let quants = Vec::from_iter(listing.models().map(|(quant, _)| quant));
        assert_eq!(quants, ["BF16", "MXFP4_MOE", "Q4_K_M", "UD-IQ4_NL", "UD-IQ4_NL_XL", "UD-Q4_K_M"]);
        for (text, found) in [("bf16", 1), ("Q4_K_M", 4), ("ud-q4_k_m", 5), ("IQ4_NL", 6), (UNSLOTH[2], 1)] {
            assert_eq!(listing.find(text), Some(UNSLOTH[found]), "{text}");
        }
        assert_eq!(["F16", "Q4_K", "K_M", ""].map(|text| listing.find(text)), [None; 4]);
        let files = listing.files_of(UNSLOTH[2], true);
        assert_eq!(
            (files.parts, files.projector),
            (vec![UNSLOTH[1].into(), UNSLOTH[2].into()], Some(UNSLOTH[9].into()))
        );

        let twins = GgufListing::new(["a-Q8_0.gguf", "b-Q8_0.gguf", "c_q4_0.GGUF"]);
        assert!(twins.models().all(|(text, name)| text == name) && twins.find("Q8_0").is_none());
        assert_eq!(twins.find("Q4_0"), Some("c_q4_0.GGUF"));
    }

    #[test]
    fn a_size_picks_its_own_model_and_head_and_the_shared_tower() {
        let models = ["a-4.5bit-Q4_K.gguf", "a-4.5bit-fast-Q4_K.gguf", "a-5bit-Q4_K-00001-of-00002.gguf"];
        let heads = ["mtp-a-4.5bit-Q4_K.gguf", "mtp-a-4.5bit-fast-Q4_K.gguf", "mtp-a-5bit-Q4_K.gguf"];
        let listing = GgufListing::new(models.into_iter().chain(heads).chain(["mmproj-BF16.gguf"]));
        assert_eq!(Vec::from_iter(listing.models().map(|(tag, _)| tag)), ["4.5bit", "4.5bit-fast", "5bit"]);
        assert_eq!(["4.5BIT", "4.5bit-fast", "5bit"].map(|size| listing.find(size)), models.map(Some));
        assert_eq!(["Q4_K", "4bit", "fast"].map(|text| listing.find(text)), [None; 3]);
        for (model, head) in models.into_iter().zip(heads) {
            assert_eq!(Vec::from_iter(listing.files_of(model, false).companions()), ["mmproj-BF16.gguf", head]);
        }
    }

    #[test]
    fn a_folder_lends_no_model_the_tower_or_head_of_another() {
        let companions = |names: &[&str]| {
            let files = GgufListing::new(names.iter().copied()).files_of(names[0], false);
            Vec::from_iter(files.companions().cloned()).join(" ")
        };
        assert_eq!(companions(&["a-Q4_0.gguf", "a-Q8_0.gguf", "mmproj-F16.gguf"]), "mmproj-F16.gguf");
        assert_eq!(companions(&["a-Q4_0.gguf", "b-Q8_0.gguf", "mmproj-F16.gguf"]), "");
        assert_eq!(companions(&["a-Q4_0.gguf", "mmproj-b-F16.gguf", "mtp-b-Q8_0.gguf"]), "");
        assert_eq!(companions(&["a.gguf", "b.gguf", "mmproj-a.gguf", "mmproj-b.gguf"]), "mmproj-a.gguf");
        assert_eq!(companions(&["a.i1-Q4_0.gguf", "a.mmproj-f16.gguf"]), "a.mmproj-f16.gguf");
        assert_eq!(companions(&["a-Q4_0.gguf", "._a-Q4_0.gguf", "mmproj-F16.gguf"]), "mmproj-F16.gguf");
        let named = ["a.Q4_0.gguf", "b.gguf", "a.mmproj-Q8_0.gguf", "mtp-a-F16.gguf", "mtp-a-Q8_0.gguf"];
        assert_eq!(companions(&named), "a.mmproj-Q8_0.gguf mtp-a-Q8_0.gguf");
    }
}
