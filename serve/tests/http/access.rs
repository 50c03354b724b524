//! Requests from web pages.

use std::io::Write;
use std::net::TcpStream;

use qconv_convert::Checkpoint;
use qconv_serve::ServerOptions;

use crate::client::{Response, send};
use crate::server::{SHARED, Server, config, fixture, service};

const PREFLIGHT: &str = "Access-Control-Request-Method: POST\r\nAccess-Control-Request-Headers: authorization,x-a\r\n";

fn from(server: &Server, origin: &str, method: &str, headers: &str) -> Response {
    let headers = format!("Origin: {origin}\r\n{headers}");
    Response::read(send(server.address, &format!("{method} /tokenize"), &headers, r#"{"prompt": "a"}"#))
}

#[test]
fn by_default_only_the_servers_own_page_is_let_in() {
    for origin in [&format!("http://{}", SHARED.address), "chrome-extension://abc"] {
        let response = from(&SHARED, origin, "POST", "");
        assert!(response.status == 200 && !response.headers.contains_key("access-control-allow-origin"), "{origin}");
    }
    for (origin, method, headers) in [
        ("https://other.example", "POST", ""),
        ("https://other.example", "OPTIONS", PREFLIGHT),
        ("http://127.0.0.1:1", "POST", ""),
        ("null", "POST", ""),
        ("https://other.example", "POST", "Content-Type: text/plain; application/json\r\n"),
    ] {
        let error = &from(&SHARED, origin, method, headers).json(403)["error"];
        assert!(error["message"].as_str().unwrap().ends_with(&format!("`--allow-origin {origin}`")), "{error}");
    }
}

#[test]
fn json_through_a_proxy_is_let_in_but_not_from_a_name_pointed_at_the_server() {
    let (own, rebound) = (SHARED.address.to_string(), format!("rebound.example:{}", SHARED.address.port()));
    for (origin, host, status) in [
        ("https://chat.example", own.as_str(), 200),
        ("https://chat.example", "chat.example", 200),
        ("http://chat.example", "chat.example", 200),
        (&format!("http://{rebound}"), &rebound, 403),
    ] {
        let (mut socket, body) = (TcpStream::connect(SHARED.address).unwrap(), r#"{"prompt": "a"}"#);
        let headers = format!("Host: {host}\r\nOrigin: {origin}\r\nContent-Type: application/json");
        write!(socket, "POST /tokenize HTTP/1.1\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        let response = Response::read(socket);
        assert!(response.status == status && !response.headers.contains_key("access-control-allow-origin"), "{origin}");
    }
}

#[test]
fn an_allowed_origin_needs_the_key_but_not_for_a_preflight() {
    let start = |origin| {
        let options = ServerOptions { api_key: Some("secret".into()), ..ServerOptions::default() };
        Server::allowing(&[origin], service(&Checkpoint::open(fixture()).unwrap(), config()), options)
    };
    let (origin, key) = ("https://chat.example", "Authorization: Bearer secret\r\n");
    let [named, any] = ["https://Chat.example/", "*"].map(start);
    for server in [&named, &any] {
        for (method, headers, status) in [("OPTIONS", PREFLIGHT, 204), ("POST", "", 401), ("POST", key, 200)] {
            let response = from(server, origin, method, headers);
            assert_eq!((response.status, response.headers["access-control-allow-origin"].as_str()), (status, origin));
        }
        assert_eq!(
            from(server, origin, "OPTIONS", PREFLIGHT).headers["access-control-allow-headers"],
            "authorization,x-a"
        );
    }
    assert_eq!(from(&named, "https://chat.example.other", "POST", key).status, 403);
    assert_eq!(
        from(&named, "https://proxy.example", "POST", &format!("{key}Sec-Fetch-Site: same-origin\r\n")).status,
        200
    );
    let error = qconv_serve::Server::default().allow_origins(["chat.example"]).err().unwrap();
    assert!(error.to_string().contains("not a web origin"), "{error}");
}
