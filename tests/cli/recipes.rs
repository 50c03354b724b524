//! `qconv.toml` as a recipe.

use qconv_test_hub::TestHub;

use crate::publish::contents;
use crate::*;

#[test]
fn a_recipe_gives_what_its_flags_give_and_flags_overrule_it() {
    let user = User::with_checkpoint();
    user.run(&format!("quantize tiny -o by-flags --type q4_k --set attn_v=q8_0 {QUICKLY}"));
    let recipe = "source = 'tiny'\noutput = 'by-recipe'\ntype = 'Q4_K'\nset = ['attn_v=q8_0']\n\
                  effort = 'fast'\ncalibration_tokens = 256\neval_chunks = 1";
    fs::write(user.path("qconv.toml"), recipe).unwrap();
    user.run("quantize");
    assert!(contents(user.path("by-recipe")) == contents(user.path("by-flags")));

    let plan = |flags: &str| user.json(&format!("quantize --dry-run -o new {flags}"));
    let types = plan("./tiny --type q5_k --set blk.3.attn_v=q6_k")["types"].clone();
    assert!(types["q8_0"] == 1 && types["q6_k"] == 1 && types["q4_k"].is_null(), "{types}");
    assert!(plan("--effort normal")["core_seconds"].as_f64() > plan("")["core_seconds"].as_f64());
    user.copy(&user.path("tiny"), "other");
    assert!(plan("other")["calibration_tokens"].as_u64() > Some(256));
    assert_eq!(user.json("calibrate -o imatrix.gguf")["tokens"], plan("")["calibration_tokens"]);
}

#[test]
fn an_at_sign_in_a_folders_path_is_no_revision() {
    let user = User::new();
    for name in ["me@one", "me@two"] {
        user.copy(&in_tests("fixtures/tiny-dense"), name);
    }
    fs::write(user.path("qconv.toml"), "source = 'me@one'\ntype = 'q8_0'").unwrap();
    let takes_the_type = |name| user.json(&format!("quantize {name} --dry-run {QUICKLY}"))["types"]["q8_0"].is_u64();
    assert_eq!(["me@one", "me@two"].map(takes_the_type), [true, false]);
}

#[test]
fn a_mistake_in_a_recipe_is_named_and_a_misspelt_key_gets_a_suggestion() {
    let user = User::with_checkpoint();
    for (line, cause) in [
        ("bit = 4", "did you mean `bits`?"),
        ("calibration-tokens = 4", "did you mean `calibration_tokens`?"),
        ("Efort = 'max'", "did you mean `effort`?"),
        ("[quantize]\nbits = 4", "hint: The keys, which go in no table"),
        ("bits = 4\nsize = '1GiB'", "keep one of them"),
        ("size = '4 bits'", "`size` is \"4 bits\""),
        ("size = -1", "a size in quotes"),
        ("type = 'q4'", "`q4` is no type of qconv's; use one of"),
        ("set = ['attn_v']", "there is no `=`"),
        ("eval_chunks = 0", "line 2"),
        ("bits = nan", "is no size"),
    ] {
        fs::write(user.path("qconv.toml"), format!("source = 'tiny'\n{line}")).unwrap();
        user.refused("quantize --dry-run", 2, cause);
    }
}

pub fn examples() -> Vec<PathBuf> {
    let folders = in_tests("../examples").read_dir().unwrap().map(|entry| entry.unwrap().path().join("qconv.toml"));
    folders.filter(|recipe| recipe.exists()).collect()
}

#[test]
fn every_example_is_read() {
    assert!(examples().len() >= 4);
    for recipe in examples() {
        let user = User::new();
        fs::copy(recipe, user.path("qconv.toml")).unwrap();
        user.refused("quantize --dry-run", 1, "is not in the cache");
    }
}

#[test]
#[ignore = "needs QCONV_SHARED"]
fn the_qwen_examples_are_planned_on_the_real_configs() {
    let hub = TestHub::start();
    let shared = setting("QCONV_SHARED");
    let mut planned = 0;
    for recipe in examples() {
        let text = fs::read_to_string(&recipe).unwrap();
        let Some((_, name)) = text.split_once("source = \"Qwen/") else { continue };
        let name = name.split('"').next().unwrap();
        let mut files = contents(shared.join("reference/qwen35").join(name));
        files.retain(|name, _| name == "config.json");
        files.insert("tokenizer.json".into(), fs::read(in_tests("fixtures/tiny-dense/tokenizer.json")).unwrap());
        files.insert("model.safetensors".into(), b"never fetched".into());
        hub.add_repo(&format!("Qwen/{name}"), files);
        let user = User { variables: vec![("HF_ENDPOINT", hub.url().into())], ..User::new() };
        fs::copy(&recipe, user.path("qconv.toml")).unwrap();
        let plan = user.json("quantize --dry-run");
        println!("{}: {} bytes, {} bits", recipe.display(), plan["language_bytes"], plan["bits_per_weight"]);
        assert!((3.0..8.0).contains(&plan["bits_per_weight"].as_f64().unwrap()));
        planned += 1;
    }
    assert!(planned >= 3);
}

#[test]
#[ignore = "needs QCONV_PYTHON"]
fn the_schema_accepts_the_examples_and_rejects_mistakes() {
    let user = User::new();
    let check = |recipes: &[PathBuf], code| {
        let mut python = user.program(setting("QCONV_PYTHON"), "");
        finish(
            python.args(["peers/recipe_schema.py", "../schemas/recipe.schema.json"].map(in_tests)).args(recipes),
            code,
        );
    };
    check(&examples(), 0);
    let of_serve = ["[serve]\nprot = 1", "[serve]\nkv_cache = 'q9'", "[serve]\nport = [1]"];
    for mistake in ["bit = 4", "bits = 4\ntype = 'q4_k'", "effort = 'most'", "type = 'q4'"].into_iter().chain(of_serve)
    {
        fs::write(user.path("wrong.toml"), mistake).unwrap();
        check(&[user.path("wrong.toml")], 3);
    }
}
