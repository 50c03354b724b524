//! `qconv serve`.

use std::net::TcpListener;
use std::time::Duration;

use anyhow::{Result, anyhow};
use qconv_quantize::WrongCall;
use qconv_serve::engine::EngineConfig;
use qconv_serve::{ImageHosts, Server, ServerOptions};
use serde_json::json;

use super::load::{self, Load};
use super::{Common, template_worker};
use crate::arguments::Serve;
use crate::devices;
use crate::output::{note, print, warn};

pub(super) fn serve(common: &Common, arguments: Serve) -> Result<()> {
    let Serve { decoding, length, host, port, api_key, .. } = arguments;
    let options = ServerOptions { api_key, shutdown_grace: Duration::from_secs(arguments.shutdown_grace.into()) };
    options.check()?;
    let server = Server::new(options.clone()).allow_origins(&arguments.allow_origin);
    let server = server.map_err(|error| WrongCall(error.to_string()))?;
    let image_hosts = ImageHosts::new(&arguments.allow_image_host).map_err(|error| WrongCall(error.to_string()))?;
    // Before the model, which can take minutes to load.
    let listener = TcpListener::bind((host.trim_matches(['[', ']']), port)).map_err(|error| {
        anyhow!("cannot listen on {host}, port {port}: {error}\nhint: choose another --host or --port")
    })?;
    let address = listener.local_addr()?;
    if !address.ip().is_loopback() && options.api_key.is_none() {
        warn("anyone who can reach this machine can use the server; --api-key prevents that");
    }

    let defaults = EngineConfig::default();
    let config = EngineConfig {
        queue_limit: arguments.queue.map_or(defaults.queue_limit, |count| count as usize),
        kv_memory: arguments.kv_memory.map(|bytes| bytes as usize),
        prompt_cache_memory: arguments.prompt_cache.map_or(defaults.prompt_cache_memory, |bytes| bytes as usize),
        full_draft_vocabulary: arguments.full_draft_vocabulary,
        ..defaults
    };
    let load = Load {
        parallel: arguments.parallel,
        prefill_chunk: arguments.prefill_chunk,
        image_tokens: arguments.images.image_tokens,
    };
    template_worker::isolate_templates();
    let service = load::service(common, &decoding, &length, load, config)?.fetch_images_from(image_hosts);
    let (url, name, context) = (format!("http://{address}/v1"), service.name(), service.engine().context());
    print(&match common.json {
        true => format!("{}\n", json!({"url": url, "model": name, "context": context})),
        false => format!("serving {name} with a context of {context} tokens at {url}\n"),
    })?;
    note(format_args!("chat with it at http://{address}/"));
    devices::repeat_fallback_warning();
    server.serve(service, listener)
}
