use std::path::{Component, Path};

use qconv_hub::{HubConfig, RepoId};

use crate::support::*;

#[test]
fn names_and_urls_are_understood() {
    for (text, expected) in [
        ("Qwen/Qwen3.5-0.8B", "Qwen/Qwen3.5-0.8B"),
        ("a/b@main", "a/b"),
        ("a/b@refs/pr/7", "a/b@refs/pr/7"),
        ("https://huggingface.co/a/b/", "a/b"),
        ("hf.co/a/b?library=transformers#usage", "a/b"),
        ("https://huggingface.co/a/b/tree/v1.0", "a/b@v1.0"),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F7", "a/b@refs/pr/7"),
        ("https://huggingface.co/a/b/tree/refs/pr/7", "a/b@refs/pr/7"),
        ("https://huggingface.co/a/b/blob/dev/config.json", "a/b@dev"),
    ] {
        assert_eq!(text.parse::<RepoId>().unwrap().to_string(), expected);
    }
    let mirror = HubConfig::new("https://mirror.test/hf/", "unused");
    assert_eq!(mirror.parse_repo("https://mirror.test/hf/a/b/tree/dev").unwrap().to_string(), "a/b@dev");
}

#[test]
fn other_text_is_refused_with_a_hint() {
    let names = ["", "gpt2", "a/", "/b", "a/b/c", "../b", "a/..", "a--x/b", "a/b c", "a\\x/b"];
    let revisions = ["a/b@", "a/b@../x", "a/b@/x", "a/b@x/../../y", "a/b@x\n", "hf.co/a/b/tree/..%2Fx"];
    let urls = ["https://other.test/a/b", "https://hf.co.test/a/b", "hf.co/datasets/a/b", "hf.co/a/b/tree/main/sub"];
    for text in names.iter().chain(&revisions).chain(&urls) {
        assert_mentions(&text.parse::<RepoId>().expect_err(text).to_string(), &["does not name", "\nhint: "]);
    }
}

#[test]
fn whatever_parses_stays_in_its_folder_and_parses_again() {
    let pieces = ["a", "b1", "x", "y", "/", "..", ".", "@", "-", "%2F", "\\", "é", "\0", "/tree/", "?"];
    let mut rng = fastrand::Rng::with_seed(7);
    let mut accepted = 0;
    for _ in 0..20_000 {
        let mut text = ["", "a/", "a/b@", "hf.co/a/b/tree/"][rng.usize(..4)].to_owned();
        text.extend((0..rng.usize(1..6)).map(|_| pieces[rng.usize(..pieces.len())]));
        let Ok(repo) = text.parse::<RepoId>() else { continue };
        accepted += 1;
        let path = Path::new(repo.owner()).join(repo.name()).join(repo.revision());
        assert!(path.components().all(|part| matches!(part, Component::Normal(_))), "{text}");
        assert_eq!(repo.to_string().parse::<RepoId>().unwrap(), repo);
    }
    assert!(accepted > 1000);
}

#[test]
fn an_endpoint_that_is_no_url_is_named() {
    let mut world = World::new();
    world.config.endpoint = "mirror".into();
    world.refuses(REPO, &["HF_ENDPOINT"]);
}
