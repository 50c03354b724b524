//! What a template tells about its model.

use serde_json::json;

use crate::{Files, fixture, real_templates};

const END_OF_TEXT: u32 = 1980;
const IM_START: u32 = 1981;
const IM_END: u32 = 1982;

/// A fine-tune that kept its base model's configs.
fn fine_tune() -> Files {
    let files = Files::of(&fixture()).with("tokenizer_config.json", json!({"eos_token": "<|endoftext|>"}));
    files.with("generation_config.json", json!({"eos_token_id": END_OF_TEXT}))
}

fn stop_tokens(files: &Files) -> Vec<u32> {
    files.tokenizer().stopping_at_end_of_turn(Some(&files.template())).stop_tokens().to_vec()
}

#[test]
fn a_reply_stops_at_the_end_of_turn_of_the_template() {
    assert_eq!(fine_tune().tokenizer().stop_tokens(), [END_OF_TEXT]);
    assert_eq!(stop_tokens(&fine_tune()), [END_OF_TEXT, IM_END]);
    for (turn, expected) in [
        ("{{ m.content }}\n<|im_end|>", &[END_OF_TEXT, IM_END][..]),
        ("{{ m.content }}{{ '<|im_end|>' if m.role == 'user' else eos_token }}", &[END_OF_TEXT]),
        ("<|im_start|>{{ m.role }}: {{ m.content }}\n", &[END_OF_TEXT, IM_START]),
        ("{{ m.content }} and <|im_end|>", &[END_OF_TEXT]),
        ("{{ raise_exception('No.') }}", &[END_OF_TEXT]),
    ] {
        let template = format!("{{% for m in messages %}}{turn}{{% endfor %}}");
        assert_eq!(stop_tokens(&fine_tune().with("chat_template.jinja", template)), expected, "{turn}");
    }
}

#[test]
fn thinking_is_on_unless_the_prompt_closes_the_block_or_has_none() {
    for (template, thinks) in [
        ("<think>\n", true),
        ("<think>\n{{ '\n</think>\n\n' if not enable_thinking }}", false),
        ("assistant\n{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}", true),
        ("{{ messages[0].content.split('</think>')[-1] }}assistant\n", false),
        ("{{ raise_exception('No.') }}", false),
    ] {
        let files = Files::of(&fixture()).with("chat_template.jinja", template);
        assert_eq!(files.template().thinks_by_default(), thinks, "{template}");
    }
}

#[test]
#[ignore = "needs QCONV_SHARED"]
fn the_real_templates_show_their_end_of_turn_and_whether_they_think() {
    for path in real_templates() {
        let files = fine_tune().with("chat_template.jinja", std::fs::read_to_string(&path).unwrap());
        assert_eq!(stop_tokens(&files), [END_OF_TEXT, IM_END], "{path:?}");
        assert_eq!(files.template().thinks_by_default(), !path.parent().unwrap().ends_with("Qwen3.5-0.8B"), "{path:?}");
    }
}
