//! Who can use `qconv serve`, and what it stands up to.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use crate::server::Server;
use crate::*;

fn connect(server: &Server) -> TcpStream {
    let port = reqwest::Url::parse(&server.url).unwrap().port().unwrap();
    let socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    socket
}

fn status(server: &Server, header: &str) -> u16 {
    let mut socket = connect(server);
    write!(socket, "GET /v1/models HTTP/1.1\r\n{header}\r\n\r\n").unwrap();
    let mut line = [0; "HTTP/1.1 200".len()];
    socket.read_exact(&mut line).unwrap();
    std::str::from_utf8(&line[9..]).unwrap().parse().unwrap()
}

#[test]
fn beyond_loopback_a_key_is_made_and_kept_unless_the_server_is_opened() {
    let user = User::with_checkpoint();
    let start = |options: &str| Server::start(&user, &format!("tiny --image-tokens 0 {options}"));
    for (options, host, expected) in [
        ("--allow-host chat.example", "chat.example", 200),
        ("--host 0.0.0.0 --no-api-key", "qconv:8080", 200),
        ("--host 0.0.0.0 --api-key mine", "localhost", 401),
    ] {
        let server = start(options);
        assert_eq!(status(&server, &format!("Host: {host}")), expected, "{options}");
        assert!(server.greeting["api_key"].is_null() && !user.path("home/api-key").exists(), "{options}");
    }

    let [first, second] = [(); 2].map(|()| start("--host 0.0.0.0"));
    let key = first.greeting["api_key"].as_str().unwrap();
    assert!(key.len() > 32 && second.greeting["api_key"] == key);
    assert_eq!([status(&second, "Host: localhost"), status(&second, &format!("x-api-key: {key}"))], [401, 200]);
    #[cfg(unix)]
    {
        use std::os::unix::fs::PermissionsExt;
        assert_eq!(user.path("home/api-key").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    fs::write(user.path("home/api-key"), "\n").unwrap();
    user.refused("serve tiny --port 0 --host 0.0.0.0", 1, "does not hold an API key");
    fs::remove_file(user.path("home/api-key")).unwrap();
    assert_ne!(start("--host 0.0.0.0").greeting["api_key"], key);
    user.refused("serve tiny --port 0 --no-api-key --api-key mine", 2, "cannot be used with");
    user.refused("serve tiny --port 0 --allow-host https://chat.example", 2, "is not a host");
}

#[cfg(unix)]
#[test]
fn silent_connections_past_the_limit_on_files_are_logged_and_stop_no_reply() {
    let user = User::with_checkpoint();
    let server = Server::spawn(user.shell("ulimit -n 64; exec $0 serve tiny --port 0 --json 2>log"));
    let _silent: Vec<TcpStream> = (0..70).map(|_| connect(&server)).collect();
    let request = serde_json::json!({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 1});
    assert_eq!(server.post("chat/completions", &request)["usage"]["completion_tokens"], 1);
    let log = fs::read_to_string(user.path("log")).unwrap();
    for warning in ["cannot accept a connection", "closes the slowest"] {
        assert_eq!(log.matches(warning).count(), 1, "{log}");
    }
}
