//! Names of datasets, and which of a dataset's files hold a split.

use std::collections::BTreeMap;

use qconv_error::{Error, Result, bail, error, invalid};
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::file::is_contained;
use crate::repo::hub_path;
use crate::{HubConfig, RepoId};

/// What a dataset's name begins with, so that no mistyped path is taken for one.
pub const DATASET_PREFIX: &str = "hf:";
/// The kinds of file that can be read, the best first.
const ENDINGS: [&str; 5] = [".parquet", ".jsonl", ".ndjson", ".json", ".txt"];
const METADATA: [&str; 5] =
    ["dataset_infos.json", "dataset_info.json", "dataset_dict.json", "state.json", "config.json"];
const DEFAULT_CONFIG: &str = "default";
const MOST_LISTED: usize = 12;

impl HubConfig {
    /// Reads `hf:owner/name[@revision][:PART]`, or the URL of a dataset's page or file. The part becomes the
    /// [`quant`](RepoId::quant), and is a config, a split, `config/split` or a file.
    pub fn parse_dataset(&self, text: &str) -> Result<RepoId, Error> {
        let name = match text.strip_prefix("hf://").or_else(|| hub_path(text, Some(&self.endpoint))) {
            Some(path) => name_in_url(path),
            None => text.strip_prefix(DATASET_PREFIX).map(String::from),
        };
        let repo = name.and_then(|name| name.parse::<RepoId>().ok()).map(RepoId::into_dataset);
        repo.ok_or_else(|| {
            invalid!("`{}` does not name a dataset on the hub", text.escape_debug())
                .with_hint("write `hf:owner/name[@revision][:config/split]`, or the URL of the dataset's page")
        })
    }
}

fn name_in_url(path: &str) -> Option<String> {
    let path = path.split(['?', '#']).next()?.trim_end_matches('/');
    let segments: Vec<&str> = path.split('/').collect();
    let ["datasets", owner, name, page @ ..] = &segments[..] else { return None };
    let (revision, part) = match page {
        [] | ["viewer"] => ("", &[][..]),
        ["tree", revision] => (*revision, &[][..]),
        ["blob" | "resolve", revision, file @ ..] => (*revision, file),
        ["viewer", part @ ..] => ("", part),
        file => ("", file),
    };
    let after = |mark: &str, text: String| if text.is_empty() { text } else { format!("{mark}{text}") };
    Some(format!("{owner}/{name}{}{}", after("@", revision.replace("%2F", "/")), after(":", part.join("/"))))
}

/// What the hub says of one commit, which the cache keeps so that the same files are chosen offline.
#[derive(Serialize, Deserialize)]
pub(crate) struct Contents {
    pub names: Vec<String>,
    /// The `configs` of the dataset's card.
    pub configs: Value,
}

/// Files by config and split.
type Parts<'a> = BTreeMap<String, BTreeMap<String, Vec<&'a str>>>;

impl Contents {
    /// The name of the part that `repo` asks for, and its files in order. Without a split, it takes the first of
    /// `splits` that there is.
    pub fn choose(&self, repo: &RepoId, splits: &[&str]) -> Result<(String, Vec<&str>)> {
        let readable: Vec<&str> = self.names.iter().map(String::as_str).filter(|name| is_readable(name)).collect();
        if let Some(&file) = readable.iter().find(|&&name| Some(name) == repo.quant()) {
            return Ok((file.into(), vec![file]));
        }
        let name = repo.full_name();
        let parts = self.declared_parts(&readable).unwrap_or_else(|| parts_by_name(&readable));
        if parts.is_empty() {
            let hint = format!("try the hub's own conversion, `{DATASET_PREFIX}{name}@refs/convert/parquet`");
            bail!("the dataset `{name}` has no Parquet, JSON or text files", hint = hint);
        }
        let unclear = |trouble: String| {
            let all = parts.iter().flat_map(|(config, splits)| splits.keys().map(move |split| (config, split)));
            let mut all: Vec<_> = all.map(|(config, split)| format!("{config}/{split}")).collect();
            let example = format!("{DATASET_PREFIX}{name}:{}", all[0]);
            if all.len() > MOST_LISTED {
                all.splice(MOST_LISTED.., ["more".into()]);
            }
            let hint = format!("name a part, as in `{example}`; it has {}", all.join(", "));
            error!("the dataset `{name}` {trouble}", hint = hint.escape_debug())
        };
        let (config, split) = match repo.quant() {
            Some(config) if parts.contains_key(config) => (Some(config), None),
            Some(part) => {
                part.rsplit_once('/').map_or((None, Some(part)), |(config, split)| (Some(config), Some(split)))
            }
            None => (None, None),
        };
        let config = config.or_else(|| self.default_config(&parts));
        let config = config.ok_or_else(|| unclear("has several configs".into()))?;
        let found = parts.get(config).ok_or_else(|| unclear(format!("has no config `{config}`")))?;
        let split = split.or_else(|| default_split(found, splits));
        let split = split.ok_or_else(|| unclear("has several splits".into()))?;
        let files = found.get(split).ok_or_else(|| unclear(format!("has no split `{split}`")))?;
        Ok((format!("{config}/{split}"), files.clone()))
    }

    fn default_config<'a>(&'a self, parts: &'a Parts) -> Option<&'a str> {
        let marked = items(&self.configs).iter().find(|config| config["default"] == true);
        let named = marked.and_then(|config| config["config_name"].as_str());
        named.or(parts.contains_key(DEFAULT_CONFIG).then_some(DEFAULT_CONFIG)).or(only(parts.keys()))
    }

    /// `None` if the card declares no config.
    fn declared_parts<'a>(&self, names: &[&'a str]) -> Option<Parts<'a>> {
        let configs = Vec::from_iter(items(&self.configs).iter().filter(|config| config.is_object()));
        let mut parts = Parts::new();
        for config in &configs {
            let folder = config["data_dir"].as_str().map(|folder| format!("{}/", folder.trim_end_matches('/')));
            let folder = folder.unwrap_or_default();
            let matching = |patterns: &Value| -> Vec<&'a str> {
                let patterns =
                    items(patterns).iter().filter_map(|pattern| glob(&format!("{folder}{}", pattern.as_str()?)));
                let patterns: Vec<Regex> = patterns.collect();
                names.iter().copied().filter(|name| patterns.iter().any(|pattern| pattern.is_match(name))).collect()
            };
            let mut splits = match items(&config["data_files"]) {
                [] => splits_by_name(&matching(&"**".into())),
                [Value::String(_), ..] => [("train".into(), matching(&config["data_files"]))].into(),
                splits => {
                    splits.iter().map(|split| (label(&split["split"], "train"), matching(&split["path"]))).collect()
                }
            };
            splits.retain(|_, files| !files.is_empty());
            if !splits.is_empty() {
                parts.insert(label(&config["config_name"], DEFAULT_CONFIG), splits);
            }
        }
        (!configs.is_empty()).then_some(parts)
    }
}

/// YAML lets one value stand for a list of it.
fn items(value: &Value) -> &[Value] {
    match value {
        Value::Array(items) => items,
        Value::Null => &[],
        one => std::slice::from_ref(one),
    }
}

fn label(value: &Value, default: &str) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string(),
        _ => default.into(),
    }
}

fn only<'a>(mut names: impl Iterator<Item = &'a String>) -> Option<&'a str> {
    names.next().filter(|_| names.next().is_none()).map(String::as_str)
}

/// A split such as `train_sft` counts as `train` if it is the only one like that.
fn default_split<'a>(found: &'a BTreeMap<String, Vec<&str>>, wanted: &[&str]) -> Option<&'a str> {
    let like = |wanted: &'_ str| Vec::from_iter(found.keys().filter(|split| split.starts_with(wanted)));
    match wanted.iter().find(|wanted| !like(wanted).is_empty()) {
        Some(wanted) => found.get_key_value(*wanted).map(|(split, _)| &**split).or(only(like(wanted).into_iter())),
        None => only(found.keys()),
    }
}

fn is_readable(name: &str) -> bool {
    is_contained(name)
        && ENDINGS.iter().any(|ending| name.ends_with(ending))
        && !name.split('/').any(|part| part.starts_with('.') || METADATA.contains(&part))
}

fn glob(pattern: &str) -> Option<Regex> {
    let escaped = regex::escape(pattern.trim_start_matches("./"));
    let wildcards = [
        (r"\*\*/", "(.*/)?"),
        (r"\*\*", ".*"),
        (r"\*", "[^/]*"),
        (r"\?", "[^/]"),
        (r"\[", "["),
        (r"\]", "]"),
        (r"\-", "-"),
    ];
    Regex::new(&format!("^{}$", wildcards.iter().fold(escaped, |text, (from, to)| text.replace(from, to)))).ok()
}

/// Without a card's word, a top folder is a config, unless it is `data` or a split.
fn parts_by_name<'a>(names: &[&'a str]) -> Parts<'a> {
    let ending = ENDINGS.iter().find(|ending| names.iter().any(|name| name.ends_with(**ending)));
    let mut configs: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for &name in names.iter().filter(|name| ending.is_some_and(|ending| name.ends_with(ending))) {
        let folder = name.split_once('/').map(|(folder, _)| folder);
        let config = folder.filter(|&folder| folder != "data" && usual_split(folder).is_none());
        configs.entry(config.unwrap_or(DEFAULT_CONFIG)).or_default().push(name);
    }
    configs.into_iter().map(|(config, names)| (config.into(), splits_by_name(&names))).collect()
}

/// If no file names a split, all are `train`.
fn splits_by_name<'a>(names: &[&'a str]) -> BTreeMap<String, Vec<&'a str>> {
    let shard = Regex::new(r"(?:^|/)(\w+)-\d{5}-of-\d{5}[^/]*$").expect("a valid pattern");
    let mut splits: BTreeMap<String, Vec<&str>> = BTreeMap::new();
    for &name in names {
        let of_shard = shard.captures(name).and_then(|found| Some(found.get(1)?.as_str()));
        if let Some(split) = of_shard.or_else(|| name.rsplit(|c: char| !c.is_ascii_alphabetic()).find_map(usual_split))
        {
            splits.entry(split.into()).or_default().push(name);
        }
    }
    if splits.is_empty() { [("train".into(), names.into())].into() } else { splits }
}

fn usual_split(word: &str) -> Option<&'static str> {
    match word {
        "train" | "training" => Some("train"),
        "validation" | "valid" | "val" | "dev" => Some("validation"),
        "test" | "testing" | "eval" | "evaluation" => Some("test"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(text: &str) -> Result<RepoId, Error> {
        HubConfig::new("http://mirror.test", "").parse_dataset(text)
    }

    /// The part and its files, or the error.
    fn choose(names: &str, configs: &Value, part: &str) -> String {
        let contents = Contents { names: names.split(' ').map(String::from).collect(), configs: configs.clone() };
        match contents.choose(&parse(&format!("hf:a/b{part}")).unwrap(), &["train"]) {
            Ok((part, files)) => format!("{part}: {}", files.join(" ")),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn every_spelling_of_a_dataset_is_read() {
        for (text, name) in [
            ("hf:a/b", "a/b"),
            ("hf:a/b@refs/convert/parquet:en/test", "a/b@refs/convert/parquet:en/test"),
            ("hf://datasets/a/b/data/c.jsonl", "a/b:data/c.jsonl"),
            ("https://huggingface.co/datasets/a/b/?row=3", "a/b"),
            ("https://huggingface.co/datasets/a/b/viewer/en/test?p=2", "a/b:en/test"),
            ("http://mirror.test/datasets/a/b/blob/refs%2Fpr%2F1/c.txt", "a/b@refs/pr/1:c.txt"),
        ] {
            assert_eq!(parse(text).unwrap().to_string(), name);
        }
        for text in
            ["hf:", "hf:a", "hf:a/../b", "hf:a/b:../c", "https://huggingface.co/a/b", "https://a.test/datasets/a/b"]
        {
            assert!(parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn without_a_card_the_names_of_files_tell_the_parts() {
        let sharded = "README.md data/test-00000-of-00001.parquet data/train_sft-00000-of-00001-ab.parquet";
        let converted = "de/train/0000.parquet en/test/0000.parquet en/train/0000.parquet en/train/0001.parquet";
        for (names, part, expected) in [
            (sharded, "", "default/train_sft: data/train_sft-00000-of-00001-ab.parquet"),
            (sharded, ":test", "default/test: data/test-00000-of-00001.parquet"),
            (converted, ":en", "en/train: en/train/0000.parquet en/train/0001.parquet"),
            (converted, ":en/train/0001.parquet", "en/train/0001.parquet: en/train/0001.parquet"),
            ("LICENSE.txt dataset_infos.json latest.json ../x.json", "", "default/train: latest.json"),
            ("my_dev.jsonl my_train.jsonl", ":validation", "default/validation: my_dev.jsonl"),
        ] {
            assert_eq!(choose(names, &Value::Null, part), expected);
        }
        for (names, part, cause) in [
            (converted, "", "several configs\nhint: name a part, as in `hf:a/b:de/train`; it has de/train, en/test"),
            (converted, ":fr/train", "no config `fr`"),
            (converted, ":de/test", "no split `test`"),
            ("train.csv", "", "@refs/convert/parquet"),
        ] {
            let error = choose(names, &Value::Null, part);
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_card_s_configs_overrule_the_names() {
        let names = "all/x/0.parquet all/y/1.parquet extra/test.jsonl sample/10BT/0.parquet sample/10BT/a.parquet";
        let configs = json!([
            {"config_name": "all", "default": true, "data_files": "all/**/*.parquet"},
            {"config_name": "sample-10BT", "data_files": [{"split": "rest", "path": ["sample/10BT/[0-9]*"]}]},
            {"config_name": 2024, "data_dir": "extra"},
        ]);
        assert_eq!(choose(names, &configs, ""), "all/train: all/x/0.parquet all/y/1.parquet");
        assert_eq!(choose(names, &configs, ":sample-10BT"), "sample-10BT/rest: sample/10BT/0.parquet");
        assert_eq!(choose(names, &configs, ":2024"), "2024/test: extra/test.jsonl");
    }
}
