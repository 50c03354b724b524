//! `[serve]` of `qconv.toml`. Its keys become flags, so clap's definition of `serve` is the only one.

use std::ffi::OsString;

use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, CommandFactory, ValueHint};
use qconv_error::{Result, bail, ensure};
use qconv_runtime::location::expand_home;
use qconv_runtime::spelling::did_you_mean;
use serde_json::{Map, Value};

use super::{top_level_keys, wrong};
use crate::arguments::Arguments;

/// The key for the positional arguments.
pub const MODELS: &str = "models";
pub const DEFAULTS: &str = "defaults";

/// The flags and arguments of `qconv serve`, with those of every command.
pub struct Definition(Command);

/// One key of the table, with its values as they would be typed.
pub struct Setting {
    pub key: String,
    pub value: Value,
    pub texts: Vec<OsString>,
    pub arg: Arg,
}

/// What the table holds, with every key and value checked. The server checks the defaults.
#[derive(Default)]
pub struct Settings {
    /// Without the switches that are off and the lists that are empty.
    pub flags: Vec<Setting>,
    pub defaults: Map<String, Value>,
}

impl Definition {
    pub fn new() -> Self {
        let mut all = Arguments::command();
        all.build();
        Self(all.find_subcommand("serve").expect("a command of qconv's").clone())
    }

    /// Each argument with its key. All positional ones have the same.
    pub fn keys(&self) -> impl Iterator<Item = (String, &Arg)> {
        let settable = self.0.get_arguments().filter(|arg| arg.get_id() != "help");
        settable.map(|arg| (arg.get_long().map_or(MODELS.into(), |long| long.replace('-', "_")), arg))
    }

    /// The keys that the command line or the environment has a value for.
    pub fn given(&self, matches: &ArgMatches) -> Vec<String> {
        let source = |arg: &Arg| matches.value_source(arg.get_id().as_str());
        let given = self.keys().filter(|(_, arg)| source(arg).is_some_and(|it| it != ValueSource::DefaultValue));
        given.map(|(key, _)| key).collect()
    }

    pub fn conflict(&self, one: &str, other: &str) -> bool {
        let excludes = |one: &str, other: &str| {
            let own = self.keys().filter(|(key, _)| key == one);
            let mut excluded = own.flat_map(|(_, arg)| self.0.get_arg_conflicts_with(arg));
            excluded.any(|excluded| self.keys().any(|(key, arg)| key == other && arg == excluded))
        };
        excludes(one, other) || excludes(other, one)
    }

    pub fn read(&self, table: &toml::Table) -> Result<Settings> {
        let mut settings = Settings::default();
        for (key, value) in table {
            match (key.as_str(), to_json(value, &format!("serve.{key}"))?) {
                (DEFAULTS, Value::Object(fields)) => settings.defaults = fields,
                (DEFAULTS, _) => {
                    bail!(wrong("`serve.defaults` is not a table", "write a request's fields under `[serve.defaults]`"))
                }
                (_, value) => settings.flags.extend(self.setting(key, value)?),
            }
        }
        for Setting { key, .. } in &settings.flags {
            if let Some(other) = settings.flags.iter().find(|other| self.conflict(key, &other.key)) {
                bail!(wrong(format_args!("`serve.{key}` and `serve.{}` conflict", other.key), "keep one of them"));
            }
        }
        Ok(settings)
    }

    fn setting(&self, key: &str, value: Value) -> Result<Option<Setting>> {
        let Some((_, arg)) = self.keys().find(|(known, _)| known == key) else {
            bail!(wrong(format_args!("`[serve]` has no key `{}`", key.escape_debug()), self.advice_on_unknown(key)));
        };
        // The value may be a secret, so these errors leave it out.
        let expected = |kind: &str| wrong(format_args!("`serve.{key}` takes {kind}"), help(arg));
        let items = match &value {
            Value::Bool(false) if is_switch(arg) => return Ok(None),
            Value::Bool(true) if is_switch(arg) => &[][..],
            _ if is_switch(arg) => bail!(expected("true or false, without quotes")),
            Value::Array(_) if !takes_several(arg) => bail!(expected("one value, not a list")),
            Value::Array(items) if items.is_empty() => return Ok(None),
            Value::Array(items) => items,
            value => std::slice::from_ref(value),
        };
        let text = |item: &Value| match item {
            Value::String(path) if arg.get_value_hint() == ValueHint::AnyPath => Ok(expand_home(path).into()),
            Value::String(text) => Ok(text.into()),
            Value::Number(number) => Ok(number.to_string().into()),
            _ => Err(expected("text in quotes or a number")),
        };
        let texts = items.iter().map(text).collect::<Result<_, _>>()?;
        let setting = Setting { key: key.into(), value, texts, arg: arg.clone() };
        self.check(&setting).map(|()| Some(setting))
    }

    /// Has the flag's own parser read the values. What the flag needs beside it may be on the command line.
    fn check(&self, setting: &Setting) -> Result<()> {
        let words = [OsString::from("serve")].into_iter().chain(setting.words());
        let Err(error) = self.0.clone().try_get_matches_from(words) else { return Ok(()) };
        // The environment's values are parsed too, and may conflict with this one.
        let is_of_others = matches!(error.kind(), ErrorKind::MissingRequiredArgument | ErrorKind::ArgumentConflict);
        let hint = match (std::error::Error::source(&error), error.get(ContextKind::ValidValue)) {
            (Some(cause), _) => cause.to_string(),
            (_, Some(names)) if !names.to_string().is_empty() => format!("use one of {names}"),
            _ => help(&setting.arg),
        };
        ensure!(is_of_others, wrong(format_args!("`[serve]` cannot have {}", setting.shown()), hint));
        Ok(())
    }

    fn advice_on_unknown(&self, key: &str) -> String {
        if key != "model" && top_level_keys().iter().any(|known| known == key) {
            return "move the line above `[serve]`".into();
        }
        let keys = Vec::from_iter(self.keys().map(|(key, _)| key).chain([DEFAULTS.into()]));
        format!(
            "{}The keys are `models` and the flags of `qconv serve --help`, with `_` for `-`. A request's fields go \
             under `[serve.defaults]`",
            did_you_mean(key, keys.iter().map(String::as_str))
        )
    }
}

impl Setting {
    /// As on a command line, where positional arguments must come last.
    pub fn words(&self) -> Vec<OsString> {
        let Some(long) = self.arg.get_long() else { return [&["--".into()], &self.texts[..]].concat() };
        if is_switch(&self.arg) {
            return vec![format!("--{long}").into()];
        }
        self.texts.iter().map(|text| OsString::from_iter([format!("--{long}=").into(), text.clone()])).collect()
    }

    /// As in the file, but a secret only by name.
    pub fn shown(&self) -> String {
        if self.arg.is_hide_env_values_set() { self.key.clone() } else { format!("{} = {}", self.key, self.value) }
    }
}

pub fn is_switch(arg: &Arg) -> bool {
    !arg.get_action().takes_values()
}

pub fn takes_several(arg: &Arg) -> bool {
    arg.is_positional() || matches!(arg.get_action(), ArgAction::Append)
}

pub fn help(arg: &Arg) -> String {
    match arg.get_help() {
        Some(help) if !arg.is_positional() => help.to_string(),
        _ => "The models to serve: folders, GGUF files, repositories, or names that `qconv list` shows".into(),
    }
}

/// serde would turn `nan` into null, and a date into an object.
fn to_json(value: &toml::Value, place: &str) -> Result<Value> {
    use toml::Value::*;
    Ok(match value {
        String(text) => text.as_str().into(),
        Integer(number) => (*number).into(),
        Float(number) if number.is_finite() => (*number).into(),
        Float(number) => bail!(wrong(format_args!("`{place}` is {number}"), "write a finite number")),
        Boolean(flag) => (*flag).into(),
        Datetime(_) => bail!(wrong(format_args!("`{place}` is a date or a time"), "put it in quotes")),
        Array(items) => items.iter().map(|item| to_json(item, place)).collect::<Result<_>>()?,
        Table(fields) => {
            let field = |(key, value)| Ok((Clone::clone(key), to_json(value, &format!("{place}.{key}"))?));
            Value::Object(fields.iter().map(field).collect::<Result<_>>()?)
        }
    })
}
