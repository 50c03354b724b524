//! The command line, with what `[serve]` of `qconv.toml` adds to it.

use std::ffi::OsString;
use std::net::IpAddr;

use clap::{ArgMatches, CommandFactory, Parser};
use qconv_error::Result;
use qconv_runtime::Location;

use super::serve::{DEFAULTS, Definition, MODELS, Setting, Settings};
use super::{FILE, RecipeFile, announce};
use crate::arguments::{Arguments, Command};
use crate::output::{note, warn};

/// These would make another model pass for the file's own, or change its replies.
const OF_OWN_MODELS: [&str; 6] = ["name", "chat_template", "mmproj", "mtp_from", "vision_from", "adapter"];

/// Exits after `--help`, and on a mistake in the command line.
pub fn arguments() -> Result<Arguments> {
    let mut words = Vec::from_iter(std::env::args_os());
    // A flag may need one that only the file has.
    let typed = Arguments::command().ignore_errors(true).try_get_matches_from(&words).ok();
    let Some(typed) = typed.as_ref().and_then(|matches| matches.subcommand_matches("serve")) else {
        return Ok(Arguments::parse());
    };
    let recipe = RecipeFile::read()?;
    let definition = Definition::new();
    let Settings { mut flags, defaults } = definition.read(&recipe.serve)?;

    let given = definition.given(typed);
    if has_other_models(typed, &given, &flags, &recipe) {
        let foreign = flags.extract_if(.., |setting| OF_OWN_MODELS.contains(&setting.key.as_str()));
        let keys = Vec::from_iter(foreign.map(|setting| setting.key).filter(|key| !given.contains(key)));
        if !keys.is_empty() {
            note(format_args!("leaving out {} from {FILE}, which names other models", keys.join(", ")));
        }
    }
    flags.retain(|setting| !given.iter().any(|key| *key == setting.key || definition.conflict(key, &setting.key)));

    let taken = flags.iter().map(Setting::shown).chain(defaults.keys().map(|key| format!("{DEFAULTS}.{key}")));
    announce(Vec::from_iter(taken).iter().map(|text| Some(text.as_str())).collect());
    let opening = Vec::from_iter(flags.iter().filter(|setting| opens(setting)).map(|setting| setting.key.as_str()));
    if !opening.is_empty() {
        warn(format_args!("{FILE} widens who can use the server or what it fetches, with {}", opening.join(", ")));
    }

    insert(&mut words, &flags);
    let mut arguments = Arguments::parse_from(words);
    if let Command::Serve(serve) = &mut arguments.command {
        serve.defaults.from_file = defaults;
    }
    Ok(arguments)
}

/// Whether both the command line and the file say which models to serve, and not the same ones.
fn has_other_models(typed: &ArgMatches, given: &[String], flags: &[Setting], recipe: &RecipeFile) -> bool {
    let place = |text: &str| Location::parse(text.trim()).map_or(text.into(), |place| place.without_revision());
    let own: Vec<String> = match flags.iter().find(|setting| setting.key == MODELS) {
        Some(models) => models.texts.iter().map(|text| place(&text.to_string_lossy())).collect(),
        None => recipe.model.as_deref().map(place).into_iter().collect(),
    };
    let named = ["model", "more_models"].into_iter().flat_map(|id| typed.get_many::<String>(id)).flatten();
    let chooses = given.iter().any(|key| key == MODELS || key == "all");
    chooses && !own.is_empty() && !named.map(|text| place(text)).eq(own)
}

/// The file may be someone else's, who then gains from these.
fn opens(Setting { key, value, .. }: &Setting) -> bool {
    let is_loopback = |host: &str| {
        host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
    };
    key.starts_with("allow_") || key == "no_api_key" || key == "host" && !value.as_str().is_some_and(is_loopback)
}

/// Flags go before any `--`, and models after it.
fn insert(words: &mut Vec<OsString>, settings: &[Setting]) {
    let (models, flags): (Vec<_>, Vec<_>) = settings.iter().partition(|setting| setting.key == MODELS);
    let end = words.iter().position(|word| word == "--").unwrap_or(words.len());
    let rest = words.split_off(end);
    words.extend(flags.into_iter().flat_map(Setting::words));
    words.extend(models.first().map_or(rest, |models| models.words()));
}
