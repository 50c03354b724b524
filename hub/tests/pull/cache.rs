use std::fs;
use std::net::TcpListener;
use std::time::Duration;

use qconv_test_hub::Fault;

use crate::support::*;

#[test]
fn a_second_pull_downloads_nothing_and_an_offline_one_asks_nothing() {
    let mut world = World::new();
    let first = world.pull();
    world.hub.clear_requests();
    assert_eq!(world.pull(), first);
    assert!(world.hub.requests("/resolve/").is_empty());

    world.hub.clear_requests();
    world.config.offline = true;
    assert_eq!(world.pull(), first);
    world.refuses("acme/other", &["HF_HUB_OFFLINE", "acme/other", "not in the cache"]);
    assert!(world.hub.requests("").is_empty());
}

#[test]
fn a_damaged_or_lost_file_is_refused_offline_and_fetched_again_online() {
    [true, false].into_iter().for_each(damage_and_repair);
}

fn damage_and_repair(symlinks: bool) {
    let mut world = World::new();
    world.config.symlinks = symlinks;
    let online = world.pull();
    world.config.offline = true;
    assert_eq!(world.pull(), online);
    for name in [FIRST, "config.json", "tokenizer.json", INDEX] {
        let good = world.files[name].clone();
        let flipped = [&[good[0] ^ 1], &good[1..]].concat();
        for damage in [Some(&flipped[..]), Some(&good[..3]), None] {
            let blob = fs::canonicalize(world.entry(name)).unwrap();
            damage.map_or_else(|| fs::remove_file(&blob), |bytes| fs::write(&blob, bytes)).unwrap();
            world.config.offline = true;
            world.refuses(REPO, &[name, if damage.is_some() { "is damaged" } else { "lacks" }]);

            world.config.offline = false;
            world.hub.clear_requests();
            world.pull();
            assert_eq!(world.hub.requests("/resolve/").len(), 1);
            assert_eq!(world.progress.take_warnings().contains(&format!("`{name}` is damaged")), damage.is_some());
        }
    }
}

#[test]
fn without_links_a_new_commit_shares_its_unchanged_files_and_the_old_one_keeps_them() {
    for had_symlinks in [false, true] {
        let mut world = World::new();
        // Two files with one hash arrive at once.
        world.files.insert(SECOND, world.files[FIRST].clone());
        world.commit = world.hub.add_repo(REPO, world.files.clone());
        world.config.symlinks = had_symlinks;
        let old = (world.pull(), world.files.clone());

        world.config.symlinks = false;
        world.files.insert("tokenizer.json", b"changed".into());
        world.commit = world.hub.add_repo(REPO, world.files.clone());
        world.hub.clear_requests();
        world.pull();
        assert_eq!(world.hub.requests("/resolve/").len(), 1);
        assert!(world.files.keys().all(|name| !world.entry(name).is_symlink()));

        world.config.offline = true;
        world.pull();
        assert_holds(&world.pull_repo(&format!("{REPO}@{}", old.0.commit)).unwrap(), &old.1);
    }
}

#[test]
fn files_that_differ_only_in_case_are_refused() {
    let mut world = World::new();
    let twin = "Model-1.safetensors";
    world.files.extend([(INDEX, index(&[FIRST, twin])), (twin, b"other".into())]);
    world.hub.add_repo(REPO, world.files.clone());
    world.refuses(REPO, &[FIRST, twin, "only in case"]);
}

#[test]
fn an_unreachable_hub_falls_back_to_a_complete_cache_only() {
    let world = World::new();
    let outage = || world.hub.inject("/api/", Fault::Status(503), ALWAYS);
    outage();
    world.refuses(REPO, &["cannot reach", "503", "no complete copy"]);
    world.hub.clear_faults();
    let online = world.pull();

    outage();
    world.progress.take_warnings();
    assert_eq!(world.pull(), online);
    assert_mentions(&world.progress.take_warnings(), &["cannot reach", "using the cached"]);
    fs::write(world.entry(FIRST), "short").unwrap();
    world.refuses(REPO, &[FIRST, "is damaged"]);
    fs::remove_file(world.entry(FIRST)).unwrap();
    world.refuses(REPO, &["cannot reach", "no complete copy"]);
}

#[test]
fn a_hub_that_never_answers_falls_back_to_the_cache() {
    let mut world = World::new();
    let online = world.pull();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    world.config.endpoint = format!("http://{}", silent.local_addr().unwrap());
    world.config.idle_timeout = Duration::from_millis(50);
    assert_eq!(world.pull(), online);
    assert_mentions(&world.progress.take_warnings(), &[&world.config.endpoint, "using the cached"]);
}

#[test]
fn a_refusal_does_not_fall_back_to_the_cache() {
    let world = World::new();
    world.pull();
    world.hub.require_token("hf_madeUp");
    world.refuses(REPO, &["401"]);
}

#[test]
fn an_interrupted_update_leaves_the_previous_commit_in_use() {
    let mut world = World::new();
    world.pull();
    world.hub.add_repo(REPO, checkpoint(2));
    world.hub.inject(FIRST, Fault::Status(500), ALWAYS);
    world.hub.clear_requests();
    world.refuses(REPO, &[FIRST, "500"]);
    assert!(world.hub.requests("tokenizer.json").is_empty(), "commits share unchanged files");
    world.config.offline = true;
    assert_eq!(world.pull().commit, world.commit);
}

#[test]
fn a_ref_that_is_no_commit_is_not_followed() {
    let mut world = World::new();
    world.pull();
    fs::write(world.repo_folder().join("refs/main"), format!("../snapshots/{}", world.commit)).unwrap();
    world.config.offline = true;
    world.refuses(REPO, &["not in the cache"]);
}

#[test]
fn a_plain_file_in_a_snapshot_is_checked_against_the_hub() {
    let mut world = World::new();
    world.pull();
    fs::rename(fs::canonicalize(world.entry(FIRST)).unwrap(), world.entry(FIRST)).unwrap();
    world.config.offline = true;
    world.refuses(REPO, &[FIRST, "not a link"]);
    for offline in [false, true] {
        world.config.offline = offline;
        world.pull();
    }
    assert_eq!(world.hub.requests(FIRST).len(), 1);

    world.config.offline = false;
    fs::write(world.entry(FIRST), "edited").unwrap();
    world.pull();
}

#[cfg(unix)]
#[test]
fn a_blob_that_links_into_a_shared_store_is_read_but_never_written() {
    let mut world = World::new();
    world.pull();
    let blob = fs::canonicalize(world.entry(FIRST)).unwrap();
    let stored = world.home.path().join("stored");
    fs::rename(&blob, &stored).unwrap();
    std::os::unix::fs::symlink(&stored, &blob).unwrap();
    for offline in [true, false] {
        world.config.offline = offline;
        world.pull();
    }
    assert_eq!(world.hub.requests(FIRST).len(), 1);
    fs::write(&stored, "damaged").unwrap();
    world.pull();
    assert_eq!(fs::read(&stored).unwrap(), b"damaged");
}

#[test]
fn a_cache_that_is_no_folder_is_named() {
    let world = World::new();
    fs::write(&world.config.cache, "").unwrap();
    world.refuses(REPO, &[world.config.cache.to_str().unwrap(), "HF_HUB_CACHE"]);
}
