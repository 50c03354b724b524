//! `qconv serve`.

use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use qconv_error::{Context, Error, Kind, Result, ensure, error, invalid};
use qconv_quantize::read_text;
use qconv_runtime::catalog::{Catalog, Choice, listed_models};
use qconv_runtime::destination::RECIPE_FILE;
use qconv_runtime::spelling::did_you_mean;
use qconv_runtime::{Location, ModelOptions, store};
use qconv_serve::engine::EngineConfig;
use qconv_serve::{ImageHosts, Listing, LoadLimits, Models, RequestDefaults, ServerOptions};
use serde_json::json;

use super::Common;
use crate::arguments::{ReplyDefaults, Serve};
use crate::output::{note, print};
use crate::{allocator, own_program, settings};

pub(super) fn serve(common: &Common, arguments: Serve) -> Result<()> {
    let choices = choices(common, &arguments)?;
    let Serve { flags, limits, host, port, .. } = arguments;
    let image_hosts =
        ImageHosts::new(&arguments.allow_image_host).map_err(|error| Error::from(error).with_kind(Kind::Invalid))?;
    // Before the model, which can take minutes to load.
    let listener = TcpListener::bind((host.trim_matches(['[', ']']), port)).map_err(|error| {
        error!("cannot listen on {host}, port {port}: {error}", hint = "choose another --host or --port")
    })?;
    let address = listener.local_addr()?;
    let mut options = ServerOptions {
        api_key: arguments.api_key,
        open: arguments.no_api_key,
        allowed_origins: arguments.allow_origin,
        allowed_hosts: arguments.allow_host,
        defaults: request_defaults(arguments.defaults)?,
        shutdown_grace: Duration::from_secs(arguments.shutdown_grace.into()),
        ..ServerOptions::default()
    };
    // Only a key that qconv made is ever shown.
    let (key, key_file) = options.needs_key(address).then(store::kept_api_key).transpose()?.unzip();
    options.api_key = options.api_key.or(key.clone());
    options.check(address).map_err(|error| Error::from(error).with_kind(Kind::Invalid))?;

    let model = ModelOptions {
        full_draft_vocabulary: arguments.full_draft_vocabulary,
        parallel: arguments.parallel,
        queue_limit: arguments.queue.map(|count| count as usize),
        prefill_chunk: arguments.prefill_chunk,
        kv_memory: arguments.kv_memory,
        prompt_cache: arguments.prompt_cache,
        prompt_cache_dir: arguments.prompt_cache_dir,
        prompt_cache_disk: arguments.prompt_cache_disk,
        chat_template: arguments.chat_template.as_deref().map(read_template).transpose()?,
        ..limits.apply(flags.options(&common.hardware)?)
    };
    model.cache_folder()?;
    own_program::isolate_templates();
    let mut catalog = Catalog::new(image_hosts, common.clone(), allocator::give_back_freed_memory);
    let listings = match <[Choice; 1]>::try_from(choices) {
        Ok([only]) => vec![catalog.add_only(only, &model, settings::remember)?],
        Err(several) => catalog.add_several(several, &model)?,
    };
    print(greeting(common, &listings, &format!("http://{address}/v1"), key))?;
    if let Some(path) = key_file {
        note(format_args!("the key is kept in {}; --no-api-key opens the server to anyone", path.display()));
    }
    note(format_args!("chat with it at http://{address}/"));
    common.repeat_fallback_warning();
    let EngineConfig { parallel, queue_limit, .. } = EngineConfig::default();
    let limits = LoadLimits {
        max_loaded: arguments.max_loaded.unwrap_or(usize::MAX),
        idle_time: arguments.idle_unload.map(|seconds| Duration::from_secs(seconds as u64)),
        max_waiting: model.parallel.unwrap_or(parallel) + model.queue_limit.unwrap_or(queue_limit),
    };
    qconv_serve::serve(Models::new(listings, catalog, limits)?, listener, options)
}

fn choices(common: &Common, Serve { flags, more_models, all, name: names, .. }: &Serve) -> Result<Vec<Choice>> {
    if *all {
        return listed_models(common);
    }
    let first = settings::model(flags.model.as_deref())?;
    let mut models = vec![(flags.model.clone().unwrap_or_else(|| first.to_string()), first)];
    for given in more_models {
        models.push((given.clone(), Location::parse(given)?));
    }
    ensure!(
        names.is_empty() || names.len() == models.len(),
        invalid!(
            "there are {} models and {} names",
            models.len(),
            names.len(),
            hint = "give one --name for each model"
        )
    );
    let is_usable = |name: &String| !name.trim().is_empty() && !name.contains(char::is_control);
    ensure!(names.iter().all(is_usable), invalid!("a --name is empty or has a control character", hint = "correct it"));
    let choice = |(index, (given, location))| Choice { location, given, name: names.get::<usize>(index).cloned() };
    Ok(models.into_iter().enumerate().map(choice).collect())
}

fn request_defaults(flags: ReplyDefaults) -> Result<RequestDefaults> {
    let given = json!({
        "enable_thinking": flags.reasoning.map(|switch| switch.eq_ignore_ascii_case("on")),
        "temperature": flags.temperature,
        "top_k": flags.top_k,
        "top_p": flags.top_p,
        "min_p": flags.min_p,
        "presence_penalty": flags.presence_penalty,
    });
    let unknown = flags.from_file.keys().find(|key| RequestDefaults::names().all(|name| name != *key));
    let guess = unknown.map(|key| did_you_mean(key, RequestDefaults::names())).unwrap_or_default();
    let with_guess = |error: Error| Error { hint: error.hint.map(|hint| guess + &hint), ..error };
    let from_file = RequestDefaults::new(flags.from_file).map_err(with_guess);
    let from_file = from_file.with_context(|| format!("[serve.defaults] in {RECIPE_FILE}"))?;
    Ok(RequestDefaults::new(serde_json::from_value(given)?)?.over(&from_file))
}

fn read_template(path: &Path) -> Result<String> {
    let hint = "give --chat-template a Jinja file that is saved as UTF-8";
    let text = read_text(path).map_err(|error| Error::from(error).with_hint(hint))?;
    ensure!(
        text.contains("messages"),
        invalid!("`{}` never reads `messages`, so it is no chat template", path.display(), hint = hint)
    );
    Ok(text)
}

fn greeting(common: &Common, listings: &[Listing], url: &str, key: Option<String>) -> String {
    let names = Vec::from_iter(listings.iter().map(|listing| listing.name.as_str()));
    let context = listings[0].description.as_ref().and_then(|description| description.context);
    if common.json {
        return format!(
            "{}\n",
            json!({"url": url, "model": names[0], "context": context, "models": names, "api_key": key})
        );
    }
    let key = key.map(|key| format!("API key: {key}\n")).unwrap_or_default();
    match (&names[..], context) {
        ([name], Some(context)) => format!("serving {name} with a context of {context} tokens at {url}\n{key}"),
        _ => format!("serving these models at {url}, each from its first request:\n  {}\n{key}", names.join("\n  ")),
    }
}
