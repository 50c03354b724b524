//! `qconv serve`.

use std::net::TcpListener;
use std::time::Duration;

use qconv_error::{Error, Kind, Result, error};
use qconv_runtime::{ModelOptions, store};
use qconv_serve::{ImageHosts, ServerOptions};
use serde_json::json;

use super::Common;
use crate::arguments::Serve;
use crate::output::{note, print};

pub(super) fn serve(common: &Common, arguments: Serve) -> Result<()> {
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
        ..limits.apply(flags.options(&common.hardware)?)
    };
    let service = common.start_service(flags.model.as_deref(), &model)?.fetch_images_from(image_hosts);
    let url = format!("http://{address}/v1");
    let name = service.name();
    let context = service.engine().context();
    print(match common.json {
        true => format!("{}\n", json!({"url": url, "model": name, "context": context, "api_key": key})),
        false => {
            let key = key.map(|key| format!("API key: {key}\n")).unwrap_or_default();
            format!("serving {name} with a context of {context} tokens at {url}\n{key}")
        }
    })?;
    if let Some(path) = key_file {
        note(format_args!("the key is kept in {}; --no-api-key opens the server to anyone", path.display()));
    }
    note(format_args!("chat with it at http://{address}/"));
    common.repeat_fallback_warning();
    qconv_serve::serve(service, listener, options)
}
