//! Files as editors save them, and values and paths as people type them.

use crate::publish::contents;
use crate::*;

const REPLY: &str = "run --prompt Hello --temperature 0 --max-tokens 6 --json";

fn as_on_windows(bytes: &mut Vec<u8>) {
    *bytes = format!("\u{feff}{}", String::from_utf8_lossy(bytes).replace('\n', "\r\n")).into();
}

#[test]
fn a_checkpoint_that_was_edited_on_windows_gives_the_same_prompts() {
    let user = User::with_checkpoint();
    let template = "{% for turn in messages %}\n<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}\n\
                    {{ '<|im_start|>assistant\n' }}\n";
    fs::write(user.path("tiny/chat_template.jinja"), template).unwrap();
    let expected = user.run(&format!("{REPLY} tiny --draft 0"))[0].clone();
    for name in
        ["chat_template.jinja", "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    {
        user.edit(&format!("tiny/{name}"), as_on_windows);
    }
    assert_eq!(user.run(&format!("{REPLY} tiny --draft 0"))[0], expected);

    for name in ["chat_template.jinja", "tokenizer_config.json", "config.json"] {
        user.edit(&format!("tiny/{name}"), |bytes| {
            *bytes = String::from_utf8_lossy(bytes).encode_utf16().flat_map(u16::to_le_bytes).collect();
        });
        user.refused(&format!("{REPLY} tiny"), 1, name);
        user.refused(&format!("{REPLY} tiny"), 1, "UTF-8");
    }
}

#[test]
fn values_are_read_in_any_letter_case() {
    let user = User::with_checkpoint();
    let plan = |options: &str| user.json(&format!("plan tiny {options}"));
    let options = "--gpu-memory 1gib,1g --kv-cache q8 --split layer --draft auto";
    assert_eq!(plan(&options.replace("q8", "Q8").replace("layer", "Layer").replace("auto", "AUTO")), plan(options));
    assert_ne!(plan(&options.replace("q8", "bf16")), plan(options));
    assert_eq!(
        user.json("quantize tiny --dry-run --type Q4_K --effort Fast --set attn_v=Q8_0"),
        user.json("quantize tiny --dry-run --type q4_k --effort fast --set attn_v=q8_0")
    );
    user.run("export tiny -o out.gguf --format GGUF");
}

#[cfg(unix)]
#[test]
fn paths_may_hold_spaces_other_scripts_links_and_a_tilde() {
    use std::os::unix::fs::symlink;
    let mut user = User::with_checkpoint();
    user.run(&format!("quantize tiny -o plain --type q8_0 {QUICKLY}"));
    fs::create_dir(user.path("мой диск")).unwrap();
    fs::rename(user.path("tiny"), user.path("мой диск/模型 (1)")).unwrap();
    symlink("мой диск/模型 (1)", user.path("a link")).unwrap();
    symlink("мой диск", user.path("disk")).unwrap();
    user.variables.push(("HOME", user.path("disk").display().to_string()));
    let mut recipe = Vec::from("source = 'a link/'\n\noutput = '~/ผล ลัพธ์'\ntype = 'Q8_0'\n");
    as_on_windows(&mut recipe);
    fs::write(user.path("qconv.toml"), recipe).unwrap();
    user.run(&format!("quantize {QUICKLY}"));
    assert!(contents(user.path("мой диск/ผล ลัพธ์")) == contents(user.path("plain")));

    finish(user.qconv("export -o").arg("disk/नया folder/ß 1.gguf"), 0);
    assert!(user.path("мой диск/नया folder/mmproj-ß 1.gguf").exists());
    finish(user.qconv("publish --to").arg("./disk/é, 'final'"), 0);
    finish(user.qconv("verify").arg("мой диск/é, 'final'"), 0);
    finish(user.qconv("rm").arg("disk/é, 'final'"), 0);
    assert!(!user.path("мой диск/é, 'final'").exists());
}

#[cfg(unix)]
#[test]
fn bash_completes_commands_flags_and_values() {
    let user = User::new();
    fs::write(user.path("qconv.bash"), &user.run("completions bash")[0]).unwrap();
    for (typed, expected) in [("qua", "quantize"), ("publish --si", "--sign"), ("serve --kv-cache q", "q8 q4")] {
        let script = format!(
            "source qconv.bash; COMP_WORDS=(qconv {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _qconv qconv \"${{COMP_WORDS[COMP_CWORD]}}\" \"${{COMP_WORDS[COMP_CWORD - 1]}}\"; echo ${{COMPREPLY[@]}}"
        );
        assert_eq!(finish(user.program("bash", "-c").arg(script), 0)[0].trim(), expected);
    }
}
