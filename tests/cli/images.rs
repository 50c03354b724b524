//! Pictures on the command line.

use serde_json::json;

use crate::server::Server;
use crate::{User, finish, in_tests};

#[test]
fn run_and_serve_take_pictures() {
    let user = User::with_checkpoint();
    user.copy(&in_tests("fixtures/tiny-dense/expected"), "files");
    user.run("convert tiny -o stored");
    let mut run = user.qconv("run stored --image files/image_other.png --no-think --temperature 0");
    assert_eq!(finish(run.args(["--prompt", "What is in this picture?"]), 0)[0], "Green and yellow stripes.\n");

    let tokens = |options: &str| {
        user.json(&format!("run tiny --prompt a --max-tokens 1 {options}"))["usage"]["prompt_tokens"].as_u64().unwrap()
    };
    // Each is scaled down to 2 by 3 tokens, with one more on either side.
    assert_eq!(tokens("--image files/image.png --image files/image_other.png --image-tokens 8"), tokens("") + 16);
    user.refused("run tiny --prompt a --image nowhere.png", 1, "cannot read `nowhere.png`");
    user.refused("run tiny --prompt a --image files/tokens.json", 1, "not PNG");
    user.refused("run tiny --prompt a --image files/image.png --image-tokens 0", 2, "vision tower");
    user.refused("serve tiny --allow-image-host https://images.example", 2, "is not a host");

    // A tower that cannot be used takes nothing from the text.
    user.edit("tiny/preprocessor_config.json", |file| *file = br#"{"image_std": 0}"#.to_vec());
    let ask = |content| json!({"messages": [{"role": "user", "content": content}], "max_tokens": 1});
    let image = ask(json!([{"type": "image_url", "image_url": "data:,"}]));
    for (model, cause) in [("stored", "not base64"), ("tiny", "without the vision tower")] {
        let server = Server::start(&user, model);
        assert!(server.send("chat/completions", &image).text().unwrap().contains(cause));
        server.post("chat/completions", &ask(json!("Hello!")));
    }
}
