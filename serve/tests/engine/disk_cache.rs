//! The prompt cache outlasts its engine, and nothing that happens to its folder changes a reply.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use qconv_format::{Family, TensorSource, bytes_in};
use qconv_kernels::{Cpu, KvType, Precision};
use qconv_model::{LoadOptions, Model};
use qconv_serve::engine::{CacheFolder, DiskCacheConfig, Draft, EngineConfig, Readout, Request};
use tempfile::tempdir;

use crate::placement::{by_tensor, load_placed, many_heads};
use crate::support::*;

const ROOMY: u64 = 1 << 30;
const PAGES: &str = "qconv-page";
const SNAPSHOTS: &str = "qconv-state";

fn on_disk(folder: &Path, bound: u64, config: EngineConfig) -> EngineConfig {
    let folder = CacheFolder::open(folder, bound).unwrap();
    EngineConfig { disk_cache: Some(DiskCacheConfig { folder, identity: "weights".into() }), ..config }
}

fn drafting(folder: &Path) -> EngineConfig {
    on_disk(folder, ROOMY, config(Draft::Fixed(2)))
}

/// Its header ends two tokens before the prompt does.
fn turn(prompt: &[u32]) -> Request {
    Request { save_points: vec![prompt.len() - 2], logprobs: Some(1), ..greedy(prompt, 20) }
}

fn text(seed: u64, length: usize) -> Vec<u32> {
    random_ids(&mut Rng::with_seed(seed), length)
}

/// On an engine that is started for it, and dropped afterwards.
fn run_once(model: &Arc<Model>, config: EngineConfig, request: &Request) -> Outcome {
    let outcome = run(&start(model, config), request);
    assert_eq!(outcome.failure, None);
    outcome
}

fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut paths = Vec::from_iter(paths.filter(|path| path.extension().is_some_and(|found| found == extension)));
    paths.sort();
    paths
}

fn pages(folder: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let read = |path: PathBuf| (path.file_name().unwrap().into(), fs::read(path).unwrap());
    files(folder, PAGES).into_iter().map(read).collect()
}

fn both_kinds() -> [Arc<Model>; 2] {
    [Family::Qwen35, Family::Llama].map(|family| load(&miniature(family, 64)))
}

/// Restarts before each of three turns: a tool's result after the reply, then a question that rewrites the reply.
fn check_restarts(model: &Arc<Model>, config: &EngineConfig, length: usize) -> Vec<f64> {
    let [restarted, steady] = [(); 2].map(|()| tempdir().unwrap());
    let plain = start(model, EngineConfig { draft: Draft::Fixed(0), prompt_cache_memory: Some(0), ..config.clone() });
    let engine = start(model, on_disk(steady.path(), ROOMY, config.clone()));
    let ask = |prompt: &[u32]| {
        let outcome = run_once(model, on_disk(restarted.path(), ROOMY, config.clone()), &turn(prompt));
        assert_eq!(outcome.content(), run(&plain, &turn(prompt)).content());
        let in_memory = run(&engine, &turn(prompt)).usage.cached;
        // Without a snapshot, only whole pages are kept.
        assert_eq!(outcome.usage.cached, if model.is_recurrent() { in_memory } else { in_memory / 16 * 16 });
        outcome
    };
    let first = text(1, length);
    let second = [&first[..], &ask(&first).tokens, &[1, 2, 3]].concat();
    let third = [&first[..length - 2], &[31, 5, 6, 7]].concat();
    let shares = [second, third].map(|prompt| ask(&prompt).usage.cached as f64 / prompt.len() as f64);
    drop(engine);
    // The MTP head's keys and values never show in a reply, but they are in the pages.
    let [restarted, steady] = [restarted.path(), steady.path()].map(pages);
    assert!(restarted.keys().eq(steady.keys()) && restarted.len() > length / 16);
    assert!(restarted == steady || model.device().memory().is_some());
    shares.into()
}

#[test]
fn a_conversation_resumes_after_each_restart_with_the_same_reply() {
    let [dense, llama] = both_kinds();
    let experts = many_heads(true);
    let two_devices = [Arc::new(Cpu::new(1)) as _, Arc::new(Cpu::new(1)) as _];
    let experts = load_placed(&two_devices, &by_tensor(experts.architecture(), &[(4, 2), (8, 3)]), &experts);
    // With a prompt of 210 tokens, the header ends a page.
    for (model, draft, kv_type, length) in [
        (&dense, Draft::Fixed(0), KvType::Bf16, 205),
        (&dense, Draft::Fixed(3), KvType::Q8, 210),
        (&experts, Draft::Fixed(2), KvType::Bf16, 105),
        (&llama, Draft::Auto, KvType::F32, 405),
    ] {
        let shares = check_restarts(model, &EngineConfig { kv_type, ..config(draft) }, length);
        assert!(shares.iter().all(|&share| share > 0.95), "{shares:?}");
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn a_conversation_resumes_on_a_gpu() {
    qconv_test_gpus::emulated("86:96").or_real(|mut gpus| {
        let model = load_on(Arc::new(gpus.remove(0)), &many_heads(false));
        let config = EngineConfig {
            parallel: 1,
            context: Some(64),
            prompt_cache_memory: Some(4 << 20),
            ..config(Draft::Fixed(2))
        };
        assert!(check_restarts(&model, &config, 21).iter().all(|&share| share > 0.8));
    });
}

#[test]
fn memory_for_one_snapshot_is_enough_and_equal_prompts_are_read_once() {
    let [model, _] = both_kinds();
    let folder = tempdir().unwrap();
    let tight = EngineConfig { prompt_cache_memory: Some(model.slot_bytes() * 3 / 2), ..drafting(folder.path()) };
    let request = turn(&text(1, 330));
    let first = run_once(&model, tight, &request);
    let engine = start(&model, drafting(folder.path()));
    for outcome in engine.submit(vec![request; 4]).unwrap().into_iter().map(read) {
        assert!(outcome.content() == first.content() && outcome.usage.cached >= 328, "{:?}", outcome.usage);
    }
    assert!(settle(&engine).pages.touched < 2 * 330 / 16);
}

#[test]
fn a_long_system_prompt_serves_another_conversation_and_short_messages_write_no_snapshots() {
    let [model, _] = both_kinds();
    let folder = tempdir().unwrap();
    let request = Request { save_points: vec![1030, 1060, 1090, 1118], ..turn(&text(1, 1120)) };
    run_once(&model, drafting(folder.path()), &request);
    assert_eq!(files(folder.path(), SNAPSHOTS).len(), 3, "the system prompt, the header and the reply");
    let other = turn(&[&request.prompt[..1030], &[31; 9]].concat());
    assert_eq!(run_once(&model, drafting(folder.path()), &other).usage.cached, 1030);
}

#[test]
fn a_prompt_that_is_scored_is_neither_written_nor_read() {
    let [_, model] = both_kinds();
    let folder = tempdir().unwrap();
    let plain = turn(&text(1, 40));
    let scored = Request { readout: Readout::Logprobs(0), ..plain.clone() };
    let cached =
        [&scored, &plain, &scored, &plain].map(|it| run_once(&model, drafting(folder.path()), it).usage.cached);
    assert_eq!(cached, [0, 0, 0, 32]);
}

#[test]
fn a_reply_that_a_stop_cuts_short_keeps_its_work() {
    for model in both_kinds() {
        let folder = tempdir().unwrap();
        let engine = start(&model, drafting(folder.path()));
        let request = turn(&text(1, 322));
        let mut reply = engine.submit_one(Request { max_tokens: None, ..request.clone() }).unwrap();
        reply.blocking_recv();
        drop(engine);
        assert_eq!(run_once(&model, drafting(folder.path()), &request).usage.cached, 320);
    }
}

#[cfg(unix)]
#[test]
fn a_growing_conversation_writes_each_page_once() {
    use std::os::unix::fs::MetadataExt;

    for model in both_kinds() {
        let folder = tempdir().unwrap();
        let prompt = text(1, 400);
        run_once(&model, drafting(folder.path()), &turn(&prompt[..300]));
        // An open file keeps its number from being used again.
        let open = |path: PathBuf| (File::open(&path).unwrap(), path);
        let earlier = Vec::from_iter(files(folder.path(), PAGES).into_iter().map(open));
        run_once(&model, drafting(folder.path()), &turn(&prompt));
        assert!(earlier.iter().all(|(file, path)| file.metadata().unwrap().ino() == path.metadata().unwrap().ino()));
        assert_eq!((earlier.len(), files(folder.path(), PAGES).len()), (319 / 16, 419 / 16 + 1));
    }
}

fn damage(rng: &mut Rng, path: &Path, other: &Path) {
    let mut bytes = fs::read(path).unwrap();
    let place = rng.usize(..bytes.len());
    match rng.usize(..6) {
        0 => bytes[place] ^= 1 << rng.usize(..8),
        1 => bytes.truncate(place),
        2 => bytes.push(0),
        3 => bytes = fs::read(other).unwrap(),
        4 => return File::options().write(true).open(path).unwrap().set_len(1 << 29).unwrap(),
        _ => return fs::remove_file(path).unwrap(),
    }
    fs::write(path, bytes).unwrap();
}

#[test]
fn a_damaged_file_is_a_miss_and_is_replaced() {
    for model in both_kinds() {
        let folder = tempdir().unwrap();
        let prompt = text(1, 130);
        let [earlier, request] = [50, 130].map(|length| Request { max_tokens: Some(3), ..turn(&prompt[..length]) });
        let whole = run_once(&model, config(Draft::Fixed(0)), &request);
        let mut rng = Rng::with_seed(2);
        let mut found = Vec::new();
        for round in 0..24 {
            fs::remove_dir_all(&folder).unwrap();
            let engine = start(&model, drafting(folder.path()));
            [&earlier, &request].into_iter().for_each(|request| drop(run(&engine, request)));
            drop(engine);
            let mut all = [files(folder.path(), PAGES), files(folder.path(), SNAPSHOTS)].concat();
            rng.shuffle(&mut all);
            let harmed = if round % 4 == 0 { all.len() - 1 } else { 1 };
            all.windows(2).take(harmed).for_each(|pair| damage(&mut rng, &pair[0], &pair[1]));
            let outcome = run_once(&model, drafting(folder.path()), &request);
            assert_eq!(outcome.content(), whole.content());
            found.push(outcome.usage.cached);
            assert_eq!(run_once(&model, drafting(folder.path()), &request).usage.cached, 128, "{:?}", all[0]);
        }
        // It falls back on what comes before the damage.
        assert!(found.contains(&0) && found.contains(&48), "{found:?}");
    }
}

#[test]
fn whatever_changes_a_bit_is_a_miss_and_takes_nothing_away() {
    let source = miniature(Family::Qwen35, 64);
    let model = load(&source);
    let mut stretched = Model::load(Arc::new(Cpu::new(1)), &source, LoadOptions::default()).unwrap();
    stretched.scale_rope(source.architecture().yarn(2.0)).unwrap();
    let exact = LoadOptions { precision: Precision::Full, ..LoadOptions::default() };
    let exact = Model::load(Arc::new(Cpu::new(1)), &source, exact).unwrap();
    let folder = tempdir().unwrap();
    let same = || drafting(folder.path());
    let mut other_weights = same();
    other_weights.disk_cache.as_mut().unwrap().identity = "others".into();
    let cases = [
        (model.clone(), same()),
        (model.clone(), other_weights),
        (model.clone(), EngineConfig { kv_type: KvType::Q8, ..same() }),
        (model.clone(), EngineConfig { draft: Draft::Fixed(0), ..same() }),
        (stretched.into(), same()),
        (exact.into(), same()),
    ];
    for expected in [0, 38] {
        for (index, (model, config)) in cases.iter().enumerate() {
            assert_eq!(run_once(model, config.clone(), &turn(&text(1, 40))).usage.cached, expected, "case {index}");
        }
    }
    let unrelated = EngineConfig { draft: Draft::Auto, parallel: 2, prefill_chunk: 7, context: Some(99), ..same() };
    assert_eq!(run_once(&model, unrelated, &turn(&text(1, 40))).usage.cached, 38);
}

#[test]
fn the_least_recently_used_goes_and_other_files_stay() {
    for model in both_kinds() {
        let folder = tempdir().unwrap();
        let ask = |seed, bound| {
            let request = Request { max_tokens: Some(1), ..turn(&text(seed, 98)) };
            run_once(&model, on_disk(folder.path(), bound, config(Draft::Fixed(2))), &request).usage.cached
        };
        ask(1, ROOMY);
        let entries = [files(folder.path(), PAGES), files(folder.path(), SNAPSHOTS)].concat();
        let one: u64 = entries.iter().map(|path| path.metadata().unwrap().len().next_multiple_of(4096)).sum();
        let bound = one * 5 / 2;
        let foreign = ["notes.txt", "mine.qconv-page"].map(|name| folder.path().join(name));
        foreign.iter().for_each(|path| File::create(path).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap());
        // What a killed write leaves, and the file of a clock that was wrong.
        fs::write(folder.path().join("qconv-cache.partial"), vec![0; 3 * one as usize]).unwrap();
        let future = File::create(folder.path().join(format!("{}.{PAGES}", "0".repeat(64)))).unwrap();
        future.set_len(one).unwrap();
        future.set_modified(SystemTime::now() + Duration::from_secs(1 << 20)).unwrap();
        for (seed, is_kept) in [(2, false), (1, true), (3, false), (1, true), (3, true), (2, false)] {
            assert_eq!(ask(seed, bound) == 96, is_kept, "conversation {seed}");
            assert!(bytes_in(folder.path()) <= bound);
        }
        // One that is too long keeps its beginning, if that is of any use.
        let kept = [ask(4, one / 2), ask(4, one / 2)];
        assert_eq!(kept, [0, if model.is_recurrent() { 0 } else { 32 }]);
        assert!(bytes_in(folder.path()) <= one / 2 && foreign.iter().all(|path| path.exists()));
    }
}

#[test]
fn engines_that_share_a_tight_folder_keep_its_bound_and_their_replies() {
    const BOUND: u64 = 600 << 10;
    let folder = tempdir().unwrap();
    let [hybrid, llama] = both_kinds();
    let converse = |model: &Arc<Model>, seed| {
        let mut rng = Rng::with_seed(seed);
        let plain = plain_engine(model);
        let tight = EngineConfig {
            context: Some(160),
            kv_memory: Some(model.page_bytes(KvType::Bf16) * 16),
            ..config(Draft::Fixed(2))
        };
        let mut cached = 0;
        for _ in 0..6 {
            let engine = start(model, on_disk(folder.path(), BOUND, tight.clone()));
            let requests = Vec::from_iter((0..4).map(|_| turn(&text(rng.u64(..3), 30 * rng.usize(1..5)))));
            let mut replies = engine.submit(requests.clone()).unwrap();
            // A client that leaves, perhaps while its pages are read.
            replies.pop();
            for (outcome, request) in replies.into_iter().map(read).zip(&requests) {
                assert_eq!(outcome.content(), run(&plain, request).content());
                cached += outcome.usage.cached;
            }
            settle(&engine);
        }
        assert!(cached > 0);
    };
    std::thread::scope(|scope| {
        for (model, seed) in [(&hybrid, 1), (&hybrid, 2), (&llama, 3)] {
            scope.spawn(move || converse(model, seed));
        }
    });
    assert!((BOUND / 4..=BOUND).contains(&bytes_in(folder.path())), "{}", bytes_in(folder.path()));
}

#[cfg(unix)]
#[test]
fn only_the_owner_can_read_it_even_after_it_was_deleted() {
    use std::os::unix::fs::PermissionsExt;

    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    let parent = tempdir().unwrap();
    let folder = parent.path().join("cache");
    fs::create_dir(&folder).unwrap();
    [parent.path(), &folder]
        .iter()
        .for_each(|path| fs::set_permissions(path, PermissionsExt::from_mode(0o755)).unwrap());
    let refusal = CacheFolder::open(parent.path(), ROOMY).unwrap_err().to_string();
    assert!(refusal.contains("other users can enter it") && mode(parent.path()) == 0o755, "{refusal}");

    let config = drafting(&folder);
    assert_eq!(mode(&folder), 0o700);
    fs::remove_dir(&folder).unwrap();
    run_once(&both_kinds()[0], config, &turn(&text(1, 40)));
    let modes = Vec::from_iter(folder.read_dir().unwrap().map(|entry| mode(&entry.unwrap().path())));
    assert_eq!((mode(&folder), modes), (0o700, vec![0o600; 6]));
}
