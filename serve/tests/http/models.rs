//! Several models behind one server.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use qconv_convert::Checkpoint;
use qconv_error::{Kind, Result, bail, error};
use qconv_serve::{Listing, LoadLimits, Loadable, Loader, Models, Service};
use serde_json::{Value, json};

use crate::client::Response;
use crate::server::{Listener, config, fixture, service_on, wait_until};
use crate::{CAPITAL, CHAT, MESSAGES, ask, endless, with};

const NAMES: [&str; 6] = ["a", "b", "org/c", "unreadable", "wrong", "greedy"];
const LIMITS: LoadLimits = LoadLimits { max_loaded: usize::MAX, idle_time: None, max_waiting: 8 };

/// Loads the fixture under each of the names, and has room for so many.
#[derive(Clone)]
struct Shelf {
    room: usize,
    /// The models that it began to load, and "-" for each time that memory was freed.
    history: Arc<Mutex<Vec<&'static str>>>,
}

impl Loader for Shelf {
    fn open(&self, model: usize) -> Result<Box<dyn Loadable + '_>> {
        if NAMES[model] == "unreadable" {
            bail!("its files are damaged");
        }
        Ok(Box::new(Opened(self, NAMES[model])))
    }

    fn after_unloading(&self) {
        self.history.lock().push("-");
    }
}

struct Opened<'a>(&'a Shelf, &'static str);

impl Loadable for Opened<'_> {
    fn fits_beside(&self, loaded: &[usize]) -> bool {
        loaded.len() < self.0.room
    }

    fn load(self: Box<Self>) -> Result<Service> {
        let Self(shelf, name) = *self;
        let is_first_try = !shelf.history.lock().contains(&name);
        shelf.history.lock().push(name);
        match name {
            "wrong" => panic!("a fault in a loader"),
            "greedy" if is_first_try => bail!(error!("no memory").with_kind(Kind::OutOfMemory)),
            _ => {}
        }
        let cpu = Arc::new(qconv_kernels::Cpu::new(1));
        Ok(service_on(cpu, &Checkpoint::open(fixture())?, 0, config()).named(name))
    }
}

fn serve(room: usize, limits: LoadLimits) -> (Listener, Shelf) {
    let shelf = Shelf { room, history: Arc::default() };
    let listing =
        |name: &str| Listing { name: name.into(), alias: Some(format!("./{name}")), description: None, service: None };
    let models = Models::new(NAMES.map(listing).into(), shelf.clone(), limits).unwrap();
    (Listener::start(models, Default::default()), shelf)
}

fn to(model: &str) -> Value {
    ask(CAPITAL, json!({"model": model, "max_tokens": 2}))
}

fn loaded(server: &Listener) -> Vec<String> {
    let list = server.get("/v1/models").json(200);
    let models = list["data"].as_array().unwrap().iter().filter(|model| model["loaded"] == true);
    models.map(|model| model["id"].as_str().unwrap().to_owned()).collect()
}

fn wait_for_waiting(server: &Listener, count: usize) {
    wait_until(|| server.get("/metrics").body().contains(&format!("qconv_requests_waiting {count}\n")));
}

#[test]
fn a_request_picks_its_model_and_the_least_recently_used_makes_room() {
    let (server, shelf) = serve(2, LIMITS);
    assert_eq!(server.get("/v1/models/org/c").json(200)["id"], "org/c");
    assert_eq!(server.get("/props?model=org%2Fc").json(200)["is_sleeping"], true);
    for (asked, answered) in [("b", "b"), ("a", "a"), ("", "a"), ("./b", "b"), ("org/c", "org/c")] {
        assert_eq!(server.post(CHAT, &to(asked)).json(200)["model"], answered);
    }
    assert_eq!(*shelf.history.lock(), ["b", "a", "-", "org/c"]);
    assert_eq!(loaded(&server), ["b", "org/c"]);

    for name in ["d", "../a", fixture().to_str().unwrap()] {
        let error = &server.post(CHAT, &to(name)).json(404)["error"];
        assert_eq!(error["code"], "model_not_found");
        assert!(error["message"].as_str().unwrap().contains("`a`, `b`, `org/c`"), "{error}");
    }
    assert_eq!(server.post(MESSAGES, &to("d")).json(404)["error"]["type"], "not_found_error");
    server.get("/v1/models/d").json(404);
    assert_eq!(server.post(CHAT, &json!({"model": 1})).json(400)["error"]["param"], "model");
    assert_eq!(shelf.history.lock().len(), 4);
}

#[test]
fn a_model_stays_under_a_running_request_and_takes_no_new_one_while_another_waits() {
    let (server, shelf) = serve(usize::MAX, LoadLimits { max_loaded: 1, max_waiting: 2, ..LIMITS });
    let mut running = server.post(CHAT, &with(endless(true), json!({"model": "a"})));
    running.chunk().unwrap();
    let for_b = server.begin(CHAT, &to("b"));
    wait_for_waiting(&server, 1);
    // It may slip in before the swap is decided, but not for ever.
    let for_a = loop {
        let request = server.begin(CHAT, &to("a"));
        request.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
        if request.peek(&mut [0]).is_err() && server.get("/metrics").body().contains("qconv_requests_waiting 2\n") {
            request.set_read_timeout(Some(crate::client::PATIENCE)).unwrap();
            break request;
        }
    };
    assert_eq!(server.post(CHAT, &to("b")).json(429)["error"]["code"], "queue_full");
    assert!(running.chunk().unwrap()["error"].is_null());
    assert_eq!(*shelf.history.lock(), ["a"]);

    drop(running);
    assert_eq!(Response::read(for_b).json(200)["model"], "b");
    assert_eq!(Response::read(for_a).json(200)["model"], "a");
    assert_eq!(*shelf.history.lock(), ["a", "-", "b", "-", "a"]);
}

#[test]
fn nothing_is_swapped_for_a_client_that_has_left() {
    let (server, shelf) = serve(1, LIMITS);
    let mut running = server.post(CHAT, &with(endless(true), json!({"model": "a"})));
    running.chunk().unwrap();
    let impatient = server.begin(CHAT, &to("b"));
    wait_for_waiting(&server, 1);
    drop(impatient);
    server.post(CHAT, &to("a")).json(200);
    assert_eq!(*shelf.history.lock(), ["a"]);
}

#[test]
fn a_model_that_fails_to_load_fails_only_its_own_requests() {
    let (server, shelf) = serve(2, LIMITS);
    server.post(CHAT, &to("a")).json(200);
    for name in ["unreadable", "wrong", "wrong"] {
        let error = &server.post(CHAT, &to(name)).json(500)["error"];
        assert!(error["code"] == "model_load_failed" && error["message"].as_str().unwrap().contains(name), "{error}");
    }
    assert_eq!(loaded(&server), ["a"]);
    assert_eq!(shelf.history.lock().iter().filter(|name| **name == "wrong").count(), 1);
    server.get("/health").json(200);

    // Its estimate was wrong, so it gets all the memory.
    server.post(CHAT, &to("greedy")).json(200);
    assert_eq!(loaded(&server), ["greedy"]);
}

#[test]
fn an_idle_model_is_unloaded_and_comes_back_with_the_same_reply() {
    let (server, shelf) = serve(1, LoadLimits { idle_time: Some(Duration::from_millis(1)), ..LIMITS });
    let first = server.post(CHAT, &to("a")).json(200);
    wait_until(|| *shelf.history.lock() == ["a", "-"]);
    assert!(!server.get("/metrics").body().contains("qconv_steps_total 0\n"));
    assert_eq!(server.post(CHAT, &to("a")).json(200)["choices"], first["choices"]);
}

#[test]
fn stopping_the_server_answers_those_who_wait_for_a_model() {
    let (server, _) = serve(1, LIMITS);
    let mut running = server.post(CHAT, &with(endless(true), json!({"model": "a"})));
    running.chunk().unwrap();
    let waiting = server.begin(CHAT, &to("b"));
    wait_for_waiting(&server, 1);
    server.shutdown.request();
    assert_eq!(Response::read(waiting).json(503)["error"]["code"], "shutting_down");
}
