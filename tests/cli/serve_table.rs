//! `[serve]` in `qconv.toml`.

use serde_json::json;

use crate::server::Server;
use crate::*;

fn with_file(text: &str) -> User {
    let user = User::with_checkpoint();
    fs::write(user.path("qconv.toml"), text).unwrap();
    user
}

/// What `serve` says before it fails to find a model.
fn said(user: &User, arguments: &str) -> String {
    let [_, logged] = finish(&mut user.qconv(&format!("serve --port 0 {arguments}")), 2);
    assert!(logged.contains("absent"), "{logged}");
    logged
}

#[cfg(unix)]
#[test]
fn the_file_sets_up_a_server_and_the_command_line_and_the_environment_overrule_it() {
    let mut user = with_file(
        "[serve]\nmodels = ['~/tiny']\ncontext = 96\nport = 1\nthreads = 1\nskip_check = true\napi_key = 'of-file'\n\
         kv_cache = 'Q8'\nfull_draft_vocabulary = false\n[serve.defaults]\nmax_tokens = 3\nlogit_bias = { 64 = 100 }",
    );
    user.variables.push(("HOME", user.path("").display().to_string()));
    let request = json!({"prompt": "Hello"});
    let server = Server::start(&user, "");
    assert_eq!((&server.greeting["model"], &server.greeting["context"]), (&json!("tiny"), &json!(96)));
    assert_eq!(server.send("completions", &request).status(), 401);

    let server = Server::start(&user, "--context 64 --no-api-key --");
    assert_eq!(server.greeting["context"], 64);
    assert_eq!(server.post("completions", &request)["choices"][0]["text"], "aaa");

    fs::write(user.path("qconv.toml"), "[serve]\nno_api_key = true\nall = true\nskip_check = true").unwrap();
    user.variables.push(("QCONV_API_KEY", "of-environment".into()));
    assert_eq!(Server::start(&user, "tiny").send("completions", &request).status(), 401);
}

#[test]
fn what_is_taken_is_announced_and_a_secret_never_shown() {
    let user = with_file(
        "[serve]\nmodels = 'absent'\nadapter = 'absent-lora'\napi_key = 'hush'\nallow_origin = ['*']\nhost = 'localhost'\n\
         prompt_cache_dir = 'kept'\n[serve.defaults]\ntop_k = 5",
    );
    let logged = said(&user, "--prompt-cache-disk 1GiB");
    let taken =
        r#"taking models = "absent", adapter = "absent-lora", api_key, allow_origin = ["*"], host = "localhost""#;
    assert!(logged.contains(taken) && logged.contains("defaults.top_k from qconv.toml"), "{logged}");
    assert!(logged.contains("what it fetches, with allow_origin\n") && !logged.contains("hush"), "{logged}");

    assert!(said(&user, "absent").contains("absent-lora"));
    let logged = said(&user, "also-absent --allow-origin https://chat.example");
    assert!(logged.contains("leaving out adapter") && logged.contains("taking api_key, host"), "{logged}");
    assert!(!logged.contains("warning"), "{logged}");
}

#[test]
fn a_mistake_is_named_without_the_secret_beside_it() {
    let user = User::new();
    for (text, cause) in [
        ("[serve]\nkv-cache = 'q8'", "did you mean `kv_cache`?"),
        ("[serve]\nmodel = 'a'", "did you mean `models`?"),
        ("[serve]\napikey = 'hush'", "did you mean `api_key`?"),
        ("[serve]\nmax_tokens = 5", "under `[serve.defaults]`"),
        ("[serve]\nhelp = true", "has no key `help`"),
        ("[serve]\nbits = 4", "move the line above `[serve]`"),
        ("[server]\nport = 1", "did you mean `serve`?"),
        ("[defaults]\ntop_k = 1", "call that table `[serve.defaults]`"),
        ("api_key = 'hush'", "put a line `[serve]` above it"),
        ("[serve]\napi_key = hush", "line 2, column 11, `api_key`"),
        ("[serve]\napi_key = ['hush']", "takes one value"),
        ("[serve]\napi_key = 'hush'\nno_api_key = true", "conflict"),
        ("[serve]\nall = true\nmodels = ['a']", "conflict"),
        ("[serve]\nall = 'yes'", "takes true or false"),
        ("[serve]\nport = 70000", "cannot have port = 70000"),
        ("[serve]\nkv_cache = 'q9'", "use one of bf16, "),
        ("[serve]\nprompt_cache = 4", "needs a unit"),
        ("[serve]\nthreads = 0", "cannot have threads = 0"),
        ("[serve]\ndevice = 'tpu'", "not a device"),
        ("[serve]\nprompt_cache_disk = '1GiB'", "--prompt-cache-dir"),
        ("[serve]\ndefaults = 1", "is not a table"),
        ("[serve.defaults]\ntemperature = nan", "`serve.defaults.temperature` is NaN"),
    ] {
        fs::write(user.path("qconv.toml"), text).unwrap();
        user.refused("serve", 2, cause);
        assert!(!finish(&mut user.qconv("serve"), 2)[1].contains("hush"), "{text}");
    }
    fs::write(user.path("qconv.toml"), "broken").unwrap();
    assert!(user.run("serve --help")[0].contains("--port"));
}
