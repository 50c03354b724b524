//! A running `qconv serve`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use reqwest::blocking::{Client, Response};
use serde_json::Value;

use crate::User;

pub struct Server {
    pub process: Child,
    pub url: String,
    /// What it printed as it started.
    pub greeting: Value,
}

fn client() -> Client {
    #[allow(deprecated)]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Client::builder().no_proxy().timeout(None).build().unwrap()
}

impl Server {
    pub fn start(user: &User, arguments: &str) -> Self {
        Self::spawn(user.qconv(&format!("serve --port 0 --json {arguments}")))
    }

    pub fn spawn(mut command: Command) -> Self {
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(process.stdout.take().unwrap()).read_line(&mut line).unwrap();
        let greeting: Value = serde_json::from_str(&line).expect("the server did not start");
        Self { process, url: greeting["url"].as_str().unwrap().into(), greeting }
    }

    pub fn send(&self, route: &str, request: &Value) -> Response {
        client().post(format!("{}/{route}", self.url)).json(request).send().unwrap()
    }

    pub fn get(&self, route: &str) -> Value {
        client().get(format!("{}/{route}", self.url)).send().unwrap().error_for_status().unwrap().json().unwrap()
    }

    pub fn post(&self, route: &str, request: &Value) -> Value {
        self.send(route, request).error_for_status().unwrap().json().unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
