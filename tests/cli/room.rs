//! A model that is too large for any machine.

use crate::*;

#[test]
fn what_the_machine_has_no_room_for_is_refused_with_the_figures() {
    let user = User::new();
    vast::write_checkpoint(&user.path("vast"));
    for (command, status, what) in [
        ("export vast -o out", 1, "disk space"),
        ("export vast -o out --format compressed-tensors", 1, "disk space"),
        ("eval vast", 1, "memory"),
        ("quantize vast --type bf16 -o out --dry-run", 0, "memory"),
        ("quantize vast --type bf16 -o out --dry-run --overcommit", 0, "disk space"),
    ] {
        // The limits make a job that starts all the same fail, and not fill the machine.
        let script = format!("ulimit -f 100000; ulimit -d 8000000; \"$0\" {command}");
        let [_, logged] = finish(&mut user.shell(&script), status);
        assert!(logged.contains(&format!(" GiB of {what}, and ")) && logged.contains("is free\nhint: "), "{logged}");
    }
    assert!(!user.path("out").exists() && !user.path(".out.qconv-partial").exists());
}
